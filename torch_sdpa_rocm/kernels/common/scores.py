"""What happens to `q.k` before the mask: scale, soft cap and bias."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Alibi, Bias, Dropout, Rows, Scoring, Sinks
from .softmax import LOG2_E


class Operands(NamedTuple):
    """The inputs of a portable kernel."""

    query: Rows
    key: Rows
    value: Rows
    bias: Bias
    scoring: Scoring
    dropout: Dropout
    alibi: Alibi
    sinks: Sinks


@triton.jit
def _soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(scores / cap)` without the branches of the device libraries' tanh."""
    x = scores * (1.0 / cap)
    tanh = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    # Near 0 that formula cancels, so a series for tanh(x) / x takes over.
    square = x * x
    series = 17.0 / 315.0 - square * (62.0 / 2835.0)
    series = 1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * series))
    return tl.where(square < 0.0625, scores * series, cap * tanh)


@triton.jit
def scale_scores(products: tl.tensor, scoring: Scoring, C: tl.constexpr) -> tl.tensor:
    """A folded scale is left to the softmax."""
    if C.scoring != "folded":
        products *= scoring.scale
    if C.scoring == "softcap":
        products = _soft_cap(products, scoring.softcap)
    return products


@triton.jit
def softmax_scale(scoring: Scoring, C: tl.constexpr) -> tl.tensor:
    return scoring.scale if C.scoring == "folded" else tl.full([], 1.0, tl.float32)


@triton.jit
def bias_of_head(bias: Bias, batch: tl.tensor, head: tl.tensor) -> Bias:
    data = bias.data + (batch * bias.batch_stride + head * bias.head_stride)
    return Bias(data, bias.batch_stride, bias.head_stride, bias.row_stride, bias.key_stride)


@triton.jit
def _add_bias(scores: tl.tensor, tile: tl.tensor) -> tl.tensor:
    if tile.dtype.is_int():
        scores = tl.where(tile != 0, scores, float("-inf"))
    else:
        scores += tile.to(tl.float32)
    return scores


@triton.jit
def apply_bias(
    scores: tl.tensor,
    bias: Bias,
    rows: tl.tensor,
    live: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    # Dividing and multiplying changes no first key, but shows the compiler its alignment.
    keys = first_key // C.key_alignment * C.key_alignment + tl.arange(0, C.tile_keys)
    # Reading whole vectors may pass the last visible key, though not the tensor's end. The mask
    # hides what is read there.
    BITS: tl.constexpr = bias.data.dtype.element_ty.primitive_bitwidth
    VECTOR: tl.constexpr = 128 // BITS if C.bias_layout == "aligned" else 1
    readable = keys < tl.cdiv(end_key, VECTOR) * VECTOR
    if C.bias_layout == "keys":
        tile = tl.load(bias.data + keys * bias.key_stride, mask=readable, other=0)[None, :]
    else:
        key_offsets = keys if C.bias_layout == "aligned" else keys * bias.key_stride
        addresses = (bias.data + rows * bias.row_stride)[:, None] + key_offsets[None, :]
        tile = tl.load(addresses, mask=live[:, None] & readable[None, :], other=0)
    return _add_bias(scores, tile)


@triton.jit
def apply_transposed_bias(
    scores: tl.tensor,
    bias: Bias,
    keys: tl.tensor,
    kept: tl.tensor,
    rows: tl.tensor,
    end_row: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    addresses = bias.data + (keys if C.bias_layout == "aligned" else keys * bias.key_stride)
    if C.bias_layout == "keys":
        tile = tl.load(addresses, mask=kept, other=0)[:, None]
    else:
        addresses = addresses[:, None] + (rows * bias.row_stride)[None, :]
        tile = tl.load(addresses, mask=kept[:, None] & (rows < end_row)[None, :], other=0)
    return _add_bias(scores, tile)

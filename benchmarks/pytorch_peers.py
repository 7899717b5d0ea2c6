"""The peers that come with PyTorch: stock SDPA, its flash kernels and FlexAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from torch_sdpa_rocm.kernels.common.padding import key_is_kept, row_is_live

from .runners import Runner, on_packed, takes_only, visible_keys
from .workloads import Inputs


def _needs_a_mask(inputs: Inputs) -> bool:
    """In stock SDPA, whose `is_causal` is top-left."""
    shape = inputs.workload
    return shape.padded or shape.bias or (shape.causal and shape.rows != shape.length)


def stock_sdpa(backends: list[SDPBackend], inputs: Inputs) -> Runner:
    """A padded batch becomes a dense mask, the only form that this entry takes."""
    takes_only(inputs, "dropout", "bias")
    shape = inputs.workload
    options: dict[str, Any] = {
        "enable_gqa": shape.heads != shape.key_heads,
        "dropout_p": shape.dropout,
    }
    if _needs_a_mask(inputs):
        bias = inputs.query.new_zeros(()) if inputs.bias is None else inputs.bias
        options["attn_mask"] = torch.where(visible_keys(inputs), bias, -torch.inf)
    else:
        options["is_causal"] = shape.causal

    def run() -> Tensor:
        with sdpa_kernel(backends):
            return torch.nn.functional.scaled_dot_product_attention(*inputs.tensors, **options)

    return Runner(run)


def packed_flash(inputs: Inputs) -> Runner:
    """PyTorch's own flash kernels: FlashAttention-2 on NVIDIA, AOTriton on ROCm."""
    takes_only(inputs, "dropout")
    if not _needs_a_mask(inputs):
        return stock_sdpa([SDPBackend.FLASH_ATTENTION], inputs)
    forward, shape = torch.ops.aten._flash_attention_forward, inputs.workload
    return on_packed(lambda *packed: forward(*packed, shape.dropout, shape.causal, False), inputs)


def flex(inputs: Inputs) -> Runner:
    takes_only(inputs, "bias", "softcap", "window_left", "sinks")
    shape, bias, sinks = inputs.workload, inputs.bias, inputs.sinks
    diagonal, cap = shape.length - shape.rows, shape.softcap

    def keeps(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        kept = key <= row + diagonal if shape.causal else key >= 0
        if shape.window_left is not None:
            kept = kept & (key >= row + diagonal - shape.window_left)
        if shape.padded:
            kept = kept & key_is_kept(key, 0, inputs.key_lengths[batch])
            kept = kept & row_is_live(row, inputs.query_lengths[batch])
        return kept

    def rescore(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        return score if bias is None else score + bias[0, head, row, key]

    blocks = None
    if shape.padded or shape.causal:
        batch = shape.batch if shape.padded else None
        sizes = shape.rows, shape.length
        blocks = create_block_mask(keeps, batch, None, *sizes, device=inputs.query.device)

    def attend(*tensors: Any, **options: Any) -> Any:
        if sinks is None:
            return flex_attention(*tensors, **options)
        output, extras = flex_attention(*tensors, **options, return_aux=AuxRequest(lse=True))
        assert extras.lse is not None
        return (output * (extras.lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)

    torch.compiler.reset()  # Past a few recompilations it would run uncompiled.
    compiled: Callable[..., Any] = torch.compile(attend, dynamic=False, fullgraph=True)
    options = {"score_mod": rescore, "block_mask": blocks, "enable_gqa": True}
    return Runner(partial(compiled, *inputs.tensors, **options))

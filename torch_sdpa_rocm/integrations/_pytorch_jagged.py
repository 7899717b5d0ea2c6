"""`F.scaled_dot_product_attention` on jagged nested tensors, as `varlen_attention`.

PyTorch serves those in Python, and so never reaches the operator that C++ overrides.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nested._internal import ops, sdpa
from torch.nested._internal.nested_tensor import (
    NestedTensor,
    nested_view_from_values_offsets_lengths,
)

from .._extension import native
from ..ops import varlen_attention

_is_routed = torch.ops._sdpa_rocm.varlen_attention_is_routed.default


def _is_by_head(tensor: Tensor) -> bool:
    """`[B, H, jagged, D]`."""
    return isinstance(tensor, NestedTensor) and tensor.dim() == 4 and tensor._ragged_idx == 2


def _longest(tensor: Any) -> int:
    """Finding it waits for the GPU once, as in PyTorch. A trace takes a bound instead."""
    if tensor._maybe_max_seqlen is None and is_fake(tensor.offsets()):
        return tensor._values.shape[1]
    return tensor._get_max_seqlen()


def _refusal(query: Any, key: Any, value: Any, is_causal: bool, enable_gqa: bool) -> str | None:
    if any(tensor.lengths() is not None for tensor in (query, key, value)):
        return "a jagged tensor has gaps between its sequences"
    if key.size(2) != value.size(2):
        return "the jagged key and value have offsets of their own"
    if is_causal and query.size(2) != key.size(2):
        return "is_causal is top-left, and the jagged query and key have offsets of their own"
    if query.size(1) != key.size(1) and not enable_gqa:
        return "the jagged query and key differ in heads, without enable_gqa"
    return None


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # PyTorch refuses a mask. It hands other layouts to the dense operator, or to its math kernel.
    if attn_mask is None and all(map(_is_by_head, (query, key, value))) and _may_route(query):
        query, key, value, _ = sdpa._autocast(query, key, value, None)
        tokens = [tensor.values().transpose(0, 1) for tensor in (query, key, value)]
        arguments: Any = *tokens, query.offsets(), key.offsets(), _longest(query), _longest(key)
        options: Any = {"is_causal": is_causal, "scale": scale, "dropout_p": dropout_p}
        refusal = _refusal(query, key, value, is_causal, enable_gqa)
        if _is_routed(*arguments, **options, refusal=refusal):
            return nested_view_from_values_offsets_lengths(
                varlen_attention(*arguments, **options)[0],
                query.offsets(),
                None,
                min_seqlen=query._maybe_min_seqlen,
                max_seqlen=query._maybe_max_seqlen,
            ).transpose(1, 2)
    return sdpa.jagged_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )


def _may_route(query: Any) -> bool:
    """A trace asks even when routing is off, since that gives it its guard."""
    return bool(native.routing_state()) or is_fake(query.offsets())


def install() -> None:
    ops.jagged_scaled_dot_product_attention = _attend

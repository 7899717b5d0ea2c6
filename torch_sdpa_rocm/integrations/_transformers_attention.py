"""The function that a model's attention layers call, and its registration."""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from .._merging import apply_sinks
from ..ops import attention
from ._transformers_masks import TAKE_BOOLEAN_MASKS, RangeMask, make_mask

NAME = "sdpa_rocm"
# Sparse layers hand these to any implementation that they do not know, in place of a mask.
REFUSED_KEYWORDS = ("indices", "block_indices")


def _with_position_bias(mask: Tensor | None, position_bias: Tensor | None) -> Tensor | None:
    if mask is None or position_bias is None:
        return position_bias if mask is None else mask
    if mask.dtype == torch.bool:
        return torch.where(mask, position_bias, -torch.inf)
    return position_bias + mask


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """A mask holds causality and the window, as for eager attention. Without one, flags do."""
    for name in REFUSED_KEYWORDS:
        if keywords.get(name) is not None:
            raise ValueError(
                f"sdpa_rocm: {type(module).__name__} selects keys by `{name}`, which is not "
                "supported; load this model with attn_implementation='sdpa' or 'eager'"
            )
    if keywords.get("output_attentions"):
        warnings.warn(
            "sdpa_rocm: attention weights are never formed; use attn_implementation='eager'",
            stacklevel=1,
        )

    options: dict[str, Any] = {"bias": attention_mask}
    if isinstance(attention_mask, RangeMask):
        options = attention_mask.arguments_for(query, key)
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal:
            # As with "sdpa": one query is the newest token, and several start at the first key.
            alignment = "bottom_right" if query.shape[2] == 1 else "top_left"
            window = None if sliding_window is None else sliding_window - 1
            options |= {"is_causal": True, "alignment": alignment, "window_left": window}
    bias = _with_position_bias(options.pop("bias", None), position_bias)
    if bias is not None and bias.dtype not in (torch.bool, query.dtype):
        bias = bias.float()
    if query.shape[0] != key.shape[0]:  # Learnt queries are shared by the batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    output, logsumexp = attention(
        query, key, value, bias=bias, scale=scaling, softcap=softcap, dropout_p=dropout, **options
    )
    sinks = keywords.get("s_aux", keywords.get("sinks"))
    if sinks is not None:
        output, _ = apply_sinks(output, logsumexp, sinks.flatten())
    return output.transpose(1, 2).contiguous(), None


def _computes_attention_itself(model: Any) -> bool:
    is_open = model._supports_sdpa or model._supports_attention_backend
    names = dir(sys.modules.get(type(model).__module__))
    has_own_table = any(name.endswith("ATTENTION_CLASSES") for name in names)
    return not is_open or has_own_table or not model._can_set_attn_implementation()


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    stock_check = PreTrainedModel.get_correct_attn_implementation

    # transformers takes any name with "sdpa" in it for PyTorch's. It would refuse the models with
    # a soft cap or sinks, and accept those that never call `attend`.
    @functools.wraps(stock_check)
    def check(model: Any, requested_attention: str | None, *rest: Any, **keywords: Any) -> str:
        if requested_attention != NAME:
            return stock_check(model, requested_attention, *rest, **keywords)
        if _computes_attention_itself(model):
            raise ValueError(
                f"sdpa_rocm: {type(model).__name__} computes attention by itself, so it cannot "
                f"use attn_implementation='{NAME}'. If it is part of a larger model, give a dict "
                f"with a choice for each part, such as {{'text_config': '{NAME}'}}."
            )
        if model._supports_sdpa:
            TAKE_BOOLEAN_MASKS.add(type(model.config))
        return NAME

    PreTrainedModel.get_correct_attn_implementation = check

"""The function that a model's attention layers call, and its registration."""

import functools
import re
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .._merging import apply_sinks
from ..ops import attention, varlen_attention
from ._transformers_documents import Documents, as_bias, from_labels, from_offsets, is_recorded
from ._transformers_keywords import refusal_of
from ._transformers_mask_tensor import RangeMask, ReadOnlyMask, arguments_of
from ._transformers_masks import TAKE_BOOLEAN_MASKS, make_mask

NAME = "sdpa_rocm"
BAND = ("is_causal", "window_left", "window_right")
# The configurations of larger models' image and audio encoders, which get the text's keywords too.
TOWERS: set[type] = set()


def _combined(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    if mask.dtype != torch.bool:
        return bias + mask
    return mask & bias if bias.dtype == torch.bool else torch.where(mask, bias, -torch.inf)


def _from_flags(
    is_causal: bool, window: int | tuple[int, int] | None, query: Tensor
) -> dict[str, Any]:
    options: dict[str, Any] = {"is_causal": True} if is_causal else {}
    if window is not None:
        reach = window if isinstance(window, tuple) else (window - 1, window - 1)
        for name, keys in zip(BAND[1 : 2 if is_causal else 3], reach, strict=False):
            if keys >= 0:
                options[name] = keys
    if options:
        # As with "sdpa": one query is the newest token, and several start at the first key.
        options["alignment"] = "top_left" if is_causal and query.shape[2] > 1 else "bottom_right"
    return options


def _from_mask(layer: str, mask: Tensor, query: Tensor, key: Tensor) -> dict[str, Any]:
    if not isinstance(mask, ReadOnlyMask):
        return {"bias": mask}
    if isinstance(mask, RangeMask) and not mask.requires_grad and not is_recorded():
        arguments = arguments_of(mask)
        scores = key.shape[0], 1, query.shape[2], key.shape[2]
        # One that hides nothing is None in eager attention, and so fits any keys.
        if not arguments or mask.shape == scores:
            return arguments
        if any(
            size != 1 and size != wanted for size, wanted in zip(mask.shape, scores, strict=True)
        ):
            raise ValueError(
                f"sdpa_rocm: the attention mask has shape {list(mask.shape)}, but {layer} has "
                f"{scores[0]} sequences of {scores[2]} queries and {scores[3]} keys"
            )
    return {"bias": mask.clone()}


def _documents_of(
    module: torch.nn.Module,
    keywords: dict[str, Any],
    mask: Tensor | None,
    query: Tensor,
    key: Tensor,
) -> Documents | None:
    """Those that the keywords tell of."""
    config = getattr(module, "config", None)
    if type(config) in TOWERS:
        return None
    documents = from_offsets(keywords, mask, query, key)
    if documents is None and isinstance(mask, RangeMask) and mask.may_be_packed:
        is_own = mask.shape == (key.shape[0], 1, query.shape[2], key.shape[2])
        documents = from_labels(keywords, mask) if is_own else None
    chunk = None if documents is None else getattr(config, "attention_chunk_size", None)
    if chunk is not None and key.shape[2] > chunk:
        raise ValueError(
            f"sdpa_rocm: {type(module).__name__} attends in chunks of {chunk}, which only its mask "
            "can start anew in each document; flatten the batch by position_ids alone, with "
            "use_cache=False"
        )
    return documents


def _end_to_end(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _with_sinks_of_rows(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """`[B, Hq, Sq, 1]`: each row counts as a head."""
    sinks = sinks.expand(*logsumexp.shape, 1).flatten()
    rows = output.flatten(0, 2)[None, :, None], logsumexp.flatten()[None, :, None]
    return apply_sinks(*rows, sinks)[0].view(output.shape)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """A mask holds causality and the window, as for eager attention. Without one, flags do."""
    given = [name for name, argument in keywords.items() if argument is not None]
    if refusal := refusal_of(type(module), *given):
        raise ValueError(refusal)
    if keywords.get("output_attentions"):
        warnings.warn(
            "sdpa_rocm: attention weights are never formed; use attn_implementation='eager'",
            stacklevel=1,
        )
    if query.shape[0] != key.shape[0]:  # Learnt queries are shared by the batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = _from_flags(bool(is_causal), sliding_window, query)
    else:
        options = _from_mask(type(module).__name__, attention_mask, query, key)
    documents = _documents_of(module, keywords, attention_mask, query, key)
    offsets = options.pop("cu_seqlens", None)
    if documents is None and offsets is not None:
        longest = attention_mask.extent.shape[0]  # type: ignore[union-attr]
        documents = Documents(offsets, offsets, longest, longest)
    bias = _combined(options.pop("bias", None), position_bias)
    if bias is not None and bias.dtype not in (torch.bool, query.dtype):
        bias = bias.float()

    # Eager attention drops nothing outside training, whatever the layer asks for.
    dropout = dropout if getattr(module, "training", True) else 0.0
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout_p": dropout}
    sinks = keywords["s_aux"] if "s_aux" in given else keywords.get("sinks")
    if sinks is not None and sinks.dim() != 4:
        scores["sinks"] = sinks.flatten().to(torch.promote_types(query.dtype, torch.float32))
    band = {}
    if documents is not None:  # Each has its own diagonal.
        band = {name: options.pop(name) for name in BAND if name in options}
        options.pop("alignment", None)
        options.pop("diagonal_offsets", None)
    if documents is not None and bias is None and not options:
        output, logsumexp = varlen_attention(
            _end_to_end(query),
            _end_to_end(key),
            _end_to_end(value),
            documents.cu_seqlens_q,
            documents.cu_seqlens_k,
            documents.max_seqlen_q,
            documents.max_seqlen_k,
            **band,
            **scores,
        )
        rows = query.shape[0], query.shape[2]
        output = output.unflatten(0, rows).transpose(1, 2)
        logsumexp = logsumexp.unflatten(1, rows).transpose(0, 1)
    else:
        if documents is not None:
            bias = _combined(as_bias(documents, band, query, key), bias)
        output, logsumexp = attention(query, key, value, bias=bias, **options, **scores)
    if sinks is not None and sinks.dim() == 4:
        output = _with_sinks_of_rows(output, logsumexp, sinks)
    return output.transpose(1, 2).contiguous(), None


def _computes_attention_itself(model: Any) -> bool:
    is_open = model._supports_sdpa or model._supports_attention_backend
    names = dir(sys.modules.get(type(model).__module__))
    has_own_table = any(name.endswith("ATTENTION_CLASSES") for name in names)
    return not is_open or has_own_table or not model._can_set_attn_implementation()


def _note_towers(config: Any) -> None:
    for name in config.sub_configs:
        part = getattr(config, name, None)
        family = getattr(part, "model_type", "")
        # A language model stays one, though some larger model may use it for sound.
        is_encoder = family and family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if re.search("vision|audio", name) and is_encoder:
            TOWERS.add(type(part))


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    stock_check = PreTrainedModel.get_correct_attn_implementation

    # transformers takes any name with "sdpa" in it for PyTorch's. It would refuse the models with
    # a soft cap or sinks, and accept those that never call `attend`.
    @functools.wraps(stock_check)
    def check(model: Any, requested_attention: str | None, *rest: Any, **keywords: Any) -> str:
        _note_towers(model.config)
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

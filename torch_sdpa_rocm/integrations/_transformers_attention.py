"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from .._merging import apply_sinks
from ..ops import attention, varlen_attention
from ._transformers_batching import KEYWORDS, attend_in_step, is_step
from ._transformers_deferred import Deferred
from ._transformers_documents import Documents, as_bias, from_labels, from_offsets, may_be_packed
from ._transformers_keywords import refusal_of
from ._transformers_mask_tensor import RangeMask, ReadOnlyMask, arguments_of
from ._transformers_tracing import can_defer, is_recorded
from ._transformers_weights import attention_with_weights, wants_weights

NAME = "sdpa_rocm"
BAND = ("is_causal", "window_left", "window_right")
# The configurations of larger models' image and audio encoders, which get the text's keywords too.
TOWERS: set[type] = set()


def _combined(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    if mask.dtype != torch.bool:
        return torch.where(bias, mask, -torch.inf) if bias.dtype == torch.bool else bias + mask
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


def _selected(layer: str, indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Sparse layers name each row's keys. An index that is no key's fills a place."""
    rows, keys = (query.shape[0], query.shape[2]), key.shape[2]
    if indices.dim() != 3 or indices.shape[:2] != rows or indices.is_floating_point():
        raise ValueError(
            f"sdpa_rocm: {layer} selects keys by `indices`, which must be integers of shape "
            f"[{rows[0]}, {rows[1]}, count], got {indices.dtype} of shape {list(indices.shape)}"
        )
    places = torch.where((indices >= 0) & (indices < keys), indices.long(), keys)
    kept = query.new_zeros((*rows, keys + 1), dtype=torch.bool).scatter(2, places, True)
    return kept[:, None, :, :keys]


def _documents_of(
    module: torch.nn.Module,
    keywords: dict[str, Any],
    mask: Any,
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
) -> Documents | None:
    """Those that the keywords tell of, or else the mask's, which are taken out of `options`."""
    of_mask = None
    if "cu_seqlens" in options:
        offsets, longest = options.pop("cu_seqlens"), mask.extent.shape[0]
        of_mask = Documents(offsets, offsets, longest, longest, options.pop("is_split", None))
    config = getattr(module, "config", None)
    if type(config) in TOWERS:
        return of_mask
    documents = from_offsets(keywords, mask, query, key)
    if documents is None:
        is_open = isinstance(mask, RangeMask) and may_be_packed(keywords, mask)
        is_own = is_open and mask.shape == (key.shape[0], 1, query.shape[2], key.shape[2])
        documents = from_labels(keywords, mask, of_mask) if is_own else of_mask
    chunk = getattr(config, "attention_chunk_size", None) if documents is not None else None
    if documents is None or of_mask is not None or chunk is None or key.shape[2] <= chunk:
        return documents
    refusal = (
        f"sdpa_rocm: {type(module).__name__} attends in chunks of {chunk}, which only its mask "
        "can start anew in each document; flatten the batch by position_ids alone, with "
        "use_cache=False"
    )
    if documents.is_split is None:
        raise ValueError(refusal)
    torch._assert_async(~documents.is_split, refusal)
    return None


def _in_documents(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output is `[B, Sq, Hq, Dv]`."""
    queries, keys, most_queries, most_keys, is_split = documents
    if is_split is not None and can_defer():
        queries = keys = Deferred(queries)
    q, k, v = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    output, logsumexp = varlen_attention(q, k, v, queries, keys, most_queries, most_keys, **options)
    return output.view(query.shape[0], query.shape[2], *output.shape[1:]), logsumexp


def _with_sinks_of_rows(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """`[B, Hq, Sq, 1]`: each row counts as a head. The output is `[B, Sq, Hq, Dv]`."""
    sinks = sinks.expand(*logsumexp.shape, 1).transpose(1, 2).flatten()
    rows = output.flatten(0, 2)[None, :, None], logsumexp.mT.flatten()[None, :, None]
    return apply_sinks(*rows, sinks)[0].view(output.shape)


def _of_heads(sinks: Tensor | None, query: Tensor) -> Tensor | None:
    """Those that the operators take: one for each head."""
    if sinks is None or sinks.dim() == 4:
        return None
    return sinks.flatten().to(torch.promote_types(query.dtype, torch.float32))


def _refuse_biases(
    module: torch.nn.Module,
    mask: Tensor | None,
    position_bias: Tensor | None,
    indices: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """In continuous batching. A mask of ours knows only the step's own tokens, and is not used."""
    for what, is_given in (
        ("a mask of its own", mask is not None and not isinstance(mask, ReadOnlyMask)),
        ("a position bias", position_bias is not None),
        ("selected keys", indices is not None),
        ("a sink for each row", sinks is not None and sinks.dim() == 4),
    ):
        if is_given:
            raise ValueError(
                f"sdpa_rocm: {type(module).__name__} attends with {what}, which continuous "
                "batching does not support; use generate()"
            )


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
) -> tuple[Tensor, Tensor | None]:
    """A mask holds causality and the window, as for eager attention. Without one, flags do."""
    given = [name for name, argument in keywords.items() if argument is not None]
    is_batched = is_step(module, attention_mask, keywords)
    if is_batched:
        given = [name for name in given if name not in KEYWORDS]
    if refusal := refusal_of(type(module), *given):
        raise ValueError(refusal)
    sinks = keywords["s_aux"] if "s_aux" in given else keywords.get("sinks")
    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if is_batched:
        _refuse_biases(module, attention_mask, position_bias, keywords.get("indices"), sinks)
        scores["sinks"] = _of_heads(sinks, query)
        return attend_in_step(module, query, key, value, keywords, **scores), None
    if query.shape[0] != key.shape[0]:  # Learnt queries are shared by the batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = _from_flags(bool(is_causal), sliding_window, query)
    else:
        options = _from_mask(type(module).__name__, attention_mask, query, key)
    documents = _documents_of(module, keywords, attention_mask, options, query, key)
    extra = position_bias
    if "indices" in given:
        extra = _combined(_selected(type(module).__name__, keywords["indices"], query, key), extra)
    is_deferred = options.pop("is_deferred", False) and extra is None and documents is None
    bias = _combined(options.pop("bias", None), extra)
    if bias is not None and bias.dtype not in (torch.bool, query.dtype):
        bias = bias.float()

    has_weights, band = wants_weights(module, keywords), {}
    if documents is not None:  # Each has its own diagonal.
        band = {name: options.pop(name) for name in BAND if name in options}
        options.pop("alignment", None)
        options.pop("diagonal_offsets", None)
        if has_weights or bias is not None or options:
            bias, documents = _combined(as_bias(documents, band, query, key), bias), None
    # Eager attention drops nothing outside training, whatever the layer asks for.
    scores["dropout_p"] = dropout if getattr(module, "training", True) else 0.0
    if has_weights:
        output, weights = attention_with_weights(
            type(module), query, key, value, options, bias, sinks, **scores
        )
        return output.transpose(1, 2).contiguous(), weights

    scores["sinks"] = _of_heads(sinks, query)
    if documents is not None:
        output, logsumexp = _in_documents(query, key, value, documents, **band, **scores)
    else:
        if bias is not None and is_deferred and can_defer():
            bias = Deferred(bias)
        output, logsumexp = attention(query, key, value, bias=bias, **options, **scores)
        output = output.transpose(1, 2).contiguous()
    if sinks is not None and sinks.dim() == 4:
        if documents is not None:
            logsumexp = logsumexp.unflatten(1, output.shape[:2]).transpose(0, 1)
        output = _with_sinks_of_rows(output, logsumexp, sinks)
    return output, None

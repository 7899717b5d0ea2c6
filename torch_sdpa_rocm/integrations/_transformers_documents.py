"""Flattened batches: where their documents lie, and attention that keeps them apart."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._transformers_deferred import all_offsets, deferred_offsets, read_offsets
from ._transformers_mask_tensor import RangeMask, within_band
from ._transformers_tracing import can_defer, can_read, is_recorded

MARKS = "sdpa_rocm_marks"


class Documents(NamedTuple):
    """As `varlen_attention` takes them, for a batch whose rows are laid end to end."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    # Only if the host could not look, and there is a sequence for each token: whether any row
    # has more than one document.
    is_split: Tensor | None = None


class Marks(NamedTuple):
    """What a model's caller gave to mark documents, if anything, and those that it marks.

    Layers cannot tell the model's own positions from the caller's, and compiled ones cannot share
    what they find. So this goes down to them among the keywords.
    """

    name: str
    labels: Tensor | None
    batch: int
    documents: Documents | None


def split_at(is_new: Tensor) -> Documents | None:
    """From `[B, S - 1]` booleans: which tokens after the first of each row begin a document."""
    offsets = deferred_offsets(is_new) if can_defer() else all_offsets(is_new)
    if not can_read(is_new):
        return Documents(offsets, offsets, is_new.shape[1] + 1, is_new.shape[1] + 1, is_new.any())
    count, longest = read_offsets(offsets)
    offsets = offsets[: count + 1].clone()
    return Documents(offsets, offsets, longest, longest) if count > is_new.shape[0] else None


def _once(mask: Tensor | None, find: Callable[..., Any], *arguments: Any) -> Any:
    """Waits for the GPU once per mask, not once per layer."""
    if torch.compiler.is_compiling() or not isinstance(mask, RangeMask):
        return find(*arguments)
    key = find, *(id(value) if isinstance(value, Tensor) else value for value in arguments)
    if key not in mask.found:
        mask.found[key] = find(*arguments), arguments  # Holding them keeps their ids theirs.
    return mask.found[key][0]


def _checked(queries: Tensor, keys: Tensor, *sizes: Any) -> Documents:
    """Models hand the same offsets to all their layers, whatever tokens those have."""
    places, longest = [], []
    for side, offsets, tokens, hint in zip(
        "qk", (queries, keys), sizes[:2], sizes[2:], strict=True
    ):
        rule = f"sdpa_rocm: cu_seq_lens_{side} must rise from 0 to the layer's count of tokens"
        if can_read(offsets):
            places.append(offsets.tolist())
            lengths = [end - start for start, end in pairwise(places[-1])]
            if places[-1][0] != 0 or places[-1][-1] != tokens or min(lengths) < 0:
                raise ValueError(f"{rule}, {tokens}; got {offsets}")
            longest.append(max(lengths))
        else:
            is_valid = (offsets[0] == 0) & (offsets[-1] == tokens) & (offsets.diff() >= 0).all()
            torch._assert_async(is_valid, rule)
            longest.append(tokens if hint is None or isinstance(hint, Tensor) else hint)
    if queries.shape != keys.shape:
        raise ValueError(
            "sdpa_rocm: cu_seq_lens_q and cu_seq_lens_k must count the same documents, got "
            f"{queries.shape[0] - 1} and {keys.shape[0] - 1}"
        )
    # One tensor for both sides saves launches in every call.
    are_alike = len(places) == 2 and places[0] == places[1]
    return Documents(queries, queries if are_alike else keys, longest[0], longest[1])


def _has_offsets(keywords: dict[str, Any]) -> bool:
    return keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None


def from_offsets(
    keywords: dict[str, Any], mask: Tensor | None, query: Tensor, key: Tensor
) -> Documents | None:
    if not _has_offsets(keywords):
        return None
    sides = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    for side, offsets in zip("qk", sides, strict=True):
        if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.shape[0] < 2:
            raise ValueError(
                f"sdpa_rocm: a flattened batch needs cu_seq_lens_{side} as a tensor of shape "
                f"[documents + 1], got {offsets}"
            )
    tokens = query.shape[0] * query.shape[2], key.shape[0] * key.shape[2]
    hints = keywords.get("max_length_q"), keywords.get("max_length_k")
    return _once(mask, _checked, *sides, *tokens, *hints)


def _restarts(name: str, labels: Tensor, batch: int) -> Documents | None:
    steps = labels.diff()
    is_new = steps != 0
    if name == "position_ids":
        # Positions that jump ahead or never start again, as an image's do, mark nothing.
        # A row's first document may have begun in the row before.
        is_first = (labels == labels[:, :1]) | (labels == labels.amin(1, keepdim=True))
        is_new = steps <= 0
        starts_again = (is_new & is_first[:, 1:]).any(1, keepdim=True)
        is_new = is_new & starts_again & (steps <= 1).all(1, keepdim=True)
    return split_at(is_new.expand(batch, -1))


def _labels_in(keywords: dict[str, Any]) -> tuple[str, Any]:
    name = "position_ids" if keywords.get("seq_idx") is None else "seq_idx"
    return name, keywords.get(name)


def _fit(labels: Any, batch: int, tokens: int) -> bool:
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.shape[1] != tokens:
        return False
    return labels.shape[0] == batch or labels.shape[0] == 1


def marks_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Marks | None:
    """From a call of a model. None leaves it to the layers."""
    given = [*arguments, keywords.get("input_ids"), keywords.get("inputs_embeds")]
    inputs = [tensor for tensor in given if isinstance(tensor, Tensor) and tensor.dim() >= 2]
    if len(arguments) > 1 or len(inputs) != 1 or inputs[0].shape[1] < 2 or is_recorded():
        return None
    if keywords.get("attention_mask") is not None or _has_offsets(keywords):
        return None
    (batch, tokens), (name, labels) = inputs[0].shape[:2], _labels_in(keywords)
    if labels is None:
        return Marks(name, None, 0, None)
    if not _fit(labels, batch, tokens):
        return None
    return Marks(name, labels, batch, _restarts(name, labels, batch))


def may_be_packed(keywords: dict[str, Any], mask: RangeMask) -> bool:
    """Some decoders make up a mask of ones, and only the marks tell that the caller gave none."""
    marks = keywords.get(MARKS)
    if mask.may_be_packed or marks is None or marks.documents is None:
        return mask.may_be_packed
    return ("is_causal", True) in mask.flags and mask.shape[2] == mask.shape[3]


def from_labels(
    keywords: dict[str, Any], mask: RangeMask, of_mask: Documents | None
) -> Documents | None:
    """transformers leaves these out of the mask when there is a cache, even an empty one."""
    batch, _, tokens, _ = mask.shape
    marks, (name, labels) = keywords.get(MARKS), _labels_in(keywords)
    if marks is not None and marks.labels is None:
        if of_mask is None or of_mask.is_split is None:
            return of_mask
        # While it is traced or captured, transformers takes every batch for a flattened one.
        rule = "sdpa_rocm: the model's own positions start again; pass them as position_ids"
        torch._assert_async(~of_mask.is_split, rule)
        return None
    # Not every decoder hands its positions to its layers. Cross-attention has no causal mask.
    is_causal = ("is_causal", True) in mask.flags or "bias" in mask.held
    if labels is None and marks is not None and is_causal:
        name, labels = marks.name, marks.labels
    if (of_mask is not None and name == "position_ids") or not _fit(labels, batch, tokens):
        return of_mask
    if marks is not None and marks.labels is labels and marks.batch == batch:
        return marks.documents
    return _once(mask, _restarts, name, labels, batch)


def as_bias(documents: Documents, band: dict[str, Any], query: Tensor, key: Tensor) -> Tensor:
    """The `[B, 1, Sq, Sk]` booleans of what `varlen_attention` would keep."""
    sides = []
    for offsets, tensor in ((documents.cu_seqlens_q, query), (documents.cu_seqlens_k, key)):
        batch, _, length, _ = tensor.shape
        tokens = torch.arange(batch * length, device=tensor.device).view(batch, 1, 1, length)
        offsets = offsets.to(tensor.device)
        following = torch.bucketize(tokens, offsets, right=True)
        sides.append((following, tokens - offsets[following]))
    (query_documents, rows), (key_documents, columns) = sides
    return (query_documents.mT == key_documents) & within_band(columns - rows.mT, band)

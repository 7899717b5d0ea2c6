"""Flattened batches: where their documents lie, and attention that keeps them apart."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ._transformers_mask_tensor import RangeMask, within_band


class Documents(NamedTuple):
    """As `varlen_attention` takes them, for a batch whose rows are laid end to end."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def is_recorded() -> bool:
    """By a tracer that would take one batch's padding for every batch's, or knows no subclasses."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.jit.is_tracing() or get_proxy_mode() is not None or active_fake_mode() is not None


def can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_recorded() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def split_at(is_new: Tensor) -> Documents:
    """From `[B, S - 1]` booleans: which tokens after the first of each row begin a document."""
    starts = torch.nn.functional.pad(is_new, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten().int()
    longest = int(offsets.diff().max())
    return Documents(offsets, offsets, longest, longest)


def _once(mask: Tensor | None, find: Callable[..., Any], *arguments: Any) -> Any:
    """Waits for the GPU once per mask, not once per layer."""
    if torch.compiler.is_compiling() or not isinstance(mask, RangeMask):
        return find(*arguments)
    key = find, *(id(value) if isinstance(value, Tensor) else value for value in arguments)
    if key not in mask.found:
        mask.found[key] = find(*arguments), arguments  # Holding them keeps their ids theirs.
    return mask.found[key][0]


def _checked(side: str, offsets: Tensor, hint: Any, tokens: int) -> tuple[Tensor, int]:
    """Models hand the same offsets to all their layers, whatever tokens those have."""
    rule = f"sdpa_rocm: cu_seq_lens_{side} must rise from 0 to the layer's count of tokens"
    if can_read(offsets):
        places = offsets.tolist()
        lengths = [end - start for start, end in pairwise(places)]
        if places[0] != 0 or places[-1] != tokens or min(lengths) < 0:
            raise ValueError(f"{rule}, {tokens}; got {offsets}")
        return offsets, max(lengths)
    is_valid = (offsets[0] == 0) & (offsets[-1] == tokens) & (offsets.diff() >= 0).all()
    torch._assert_async(is_valid, rule)
    return offsets, tokens if hint is None or isinstance(hint, Tensor) else hint


def from_offsets(
    keywords: dict[str, Any], mask: Tensor | None, query: Tensor, key: Tensor
) -> Documents | None:
    if keywords.get("cu_seq_lens_q") is None and keywords.get("cu_seq_lens_k") is None:
        return None
    sides = []
    for side, tensor in (("q", query), ("k", key)):
        offsets = keywords.get(f"cu_seq_lens_{side}")
        if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.shape[0] < 2:
            raise ValueError(
                f"sdpa_rocm: a flattened batch needs cu_seq_lens_{side} as a tensor of shape "
                f"[documents + 1], got {offsets}"
            )
        hint, tokens = keywords.get(f"max_length_{side}"), tensor.shape[0] * tensor.shape[2]
        sides.append(_once(mask, _checked, side, offsets, hint, tokens))
    (queries, most_queries), (keys, most_keys) = sides
    if queries.shape != keys.shape:
        raise ValueError(
            "sdpa_rocm: cu_seq_lens_q and cu_seq_lens_k must count the same documents, got "
            f"{queries.shape[0] - 1} and {keys.shape[0] - 1}"
        )
    return Documents(queries, keys, most_queries, most_keys)


def _restarts(name: str, labels: Tensor, batch: int) -> Documents | None:
    steps = labels.diff()
    is_new = steps != 0
    if name == "position_ids":
        # Positions that do anything but count and start again, as an image's do, mark nothing.
        is_new = labels[:, 1:] == labels[:, :1]
        is_new = is_new & (is_new | (steps == 1)).all()
    if can_read(labels):
        return split_at(is_new.expand(batch, -1)) if is_new.any() else None
    torch._assert_async(
        ~is_new.any(),
        f"sdpa_rocm: compiled or captured code cannot split a flattened batch by {name} alone; "
        "give cu_seq_lens_q and cu_seq_lens_k, or position_ids with use_cache=False",
    )
    return None


def from_labels(keywords: dict[str, Any], mask: RangeMask) -> Documents | None:
    """transformers leaves these out of the mask when there is a cache, even an empty one."""
    batch, _, tokens, _ = mask.shape
    name = "position_ids" if keywords.get("seq_idx") is None else "seq_idx"
    labels = keywords.get(name)
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.shape[1] != tokens:
        return None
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

"""Turns transformers' masks into lengths, once for each forward pass."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._transformers_deferred import deferred_row, ranges_of, read_padding
from ._transformers_documents import split_at
from ._transformers_mask_tensor import RangeMask
from ._transformers_patterns import MaskFunction, band_of, unpacked
from ._transformers_tracing import can_defer, can_read, is_recorded

# The configurations of models that are written for SDPA. Others may count on eager's additive mask.
TAKE_BOOLEAN_MASKS: set[type] = set()


def _padding_of(kept: Tensor, queries: int, is_static: bool) -> dict[str, Any]:
    """From `[B, Sk]` booleans. Gaps need a bias too, and finding out waits for the GPU once."""
    starts, ends = ranges_of(kept)
    arguments: dict[str, Any] = {"key_starts": starts, "key_lengths": ends}
    if can_defer() and queries > 1:  # A wait would cost a step of decoding more than the row does.
        return arguments | {"bias": deferred_row(kept), "is_deferred": True}
    arguments["bias"] = kept[:, None, None].clone()
    if not can_read(kept):
        return arguments
    needed = read_padding(kept, starts, ends)
    if is_static:  # Its steps may be compiled, and other arguments would mean another graph.
        needed[:2] = True, True
    return {
        name: arguments[name]
        for name, is_needed in zip(arguments, needed, strict=True)
        if is_needed
    }


def _mask_of(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
    arguments: dict[str, Any],
    may_be_packed: bool,
    longest: int = 0,
) -> Tensor:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    flags = tuple((name, value) for name, value in arguments.items() if name not in tensors)
    extent = torch.empty(longest, 0, dtype=dtype, device=device)
    # Branching settles a comparison of symbolic sizes.
    return RangeMask(shape, extent, tensors, flags, True if may_be_packed else False)  # noqa: SIM210


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **keywords: Any,
) -> Tensor | None:
    """Padded query rows are not skipped: right-padded generation reads them."""
    config = keywords.get("config")
    is_boolean = config is None or type(config) in TAKE_BOOLEAN_MASKS
    dtype = torch.bool if is_boolean else keywords.get("dtype", torch.float32)
    shape = batch_size, 1, q_length, kv_length
    is_whole = attention_mask is None and q_length == kv_length and q_length > 1
    is_whole = is_whole and not isinstance(q_offset, Tensor) and q_offset == kv_offset
    pattern, labels = unpacked(mask_function)
    arguments = band_of(pattern, kv_offset + kv_length)
    if (
        arguments is None
        or is_recorded()
        or kv_length == 0
        or (attention_mask is not None and attention_mask.shape[0] != batch_size)
        or (labels is not None and kv_length > 1 and not is_whole)
    ):
        # Layers must learn that nothing here has looked for documents. Where "sdpa" may give no
        # mask at all, no model counts on one that it can write to.
        is_wrapped = is_whole and keywords.get("allow_is_causal_skip") and not is_recorded()
        keywords |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        make_dense = (
            masking_utils.sdpa_mask if is_boolean or is_wrapped else masking_utils.eager_mask
        )
        dense = make_dense(
            batch_size,
            q_length,
            kv_length,
            q_offset,
            kv_offset,
            mask_function,
            attention_mask,
            device=device,
            **keywords,
        )
        return _mask_of(shape, dtype, device, {"bias": dense}, True) if is_wrapped else dense

    is_banded = bool(arguments)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        kept = padding[:, kv_offset : kv_offset + kv_length].bool()
        arguments |= _padding_of(kept, q_length, is_static=isinstance(q_offset, Tensor))
    if is_banded:
        # A static cache moves its offset in place, and this makes a copy.
        diagonal = q_offset - kv_offset
        if isinstance(diagonal, Tensor):
            arguments["diagonal_offsets"] = diagonal.reshape(-1).expand(batch_size)
        elif diagonal == 0:
            arguments["alignment"] = "top_left"
        elif diagonal == kv_length - q_length and "key_lengths" not in arguments:
            arguments["alignment"] = "bottom_right"
        else:
            arguments["diagonal_offsets"] = torch.full([batch_size], diagonal, device=device)
    documents = split_at(labels.diff() != 0) if labels is not None and is_whole else None
    if documents is None:
        return _mask_of(shape, dtype, device, arguments, is_whole)
    arguments["cu_seqlens"] = documents.cu_seqlens_q
    if documents.is_split is not None:
        arguments["is_split"] = documents.is_split
    return _mask_of(shape, dtype, device, arguments, True, documents.max_seqlen_q)

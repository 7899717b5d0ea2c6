"""Turns transformers' masks into lengths, once for each forward pass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._transformers_documents import can_read, is_recorded, split_at
from ._transformers_mask_tensor import RangeMask

MaskFunction = Callable[..., Any]
# The configurations of models that are written for SDPA. Others may count on eager's additive mask.
TAKE_BOOLEAN_MASKS: set[type] = set()
_AND = masking_utils.and_masks().__code__
_CAUSAL_WINDOW = masking_utils.sliding_window_overlay(0).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(0).__code__
_PACKING = masking_utils.packed_sequence_mask_function(None).__code__


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents


def _band_of(function: MaskFunction) -> dict[str, Any] | None:
    """None for anything but the four stock patterns. Packing and overlays come wrapped in more."""
    if function is masking_utils.causal_mask_function:
        return {"is_causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if torch.compiler.is_compiling():  # Dynamo cannot look into a closure.
        return None
    if getattr(function, "__code__", None) is not _AND or len(_captured(function)) != 2:
        return None
    overlay, base = _captured(function)
    code = getattr(overlay, "__code__", None)
    if code is _CAUSAL_WINDOW and base is masking_utils.causal_mask_function:
        return {"is_causal": True, "window_left": _captured(overlay) - 1}
    if code is _TWO_SIDED_WINDOW and base is masking_utils.bidirectional_mask_function:
        return {"window_left": _captured(overlay), "window_right": _captured(overlay)}
    return None


def _unpacked(function: MaskFunction) -> tuple[MaskFunction, Tensor | None]:
    """The pattern within each document, and each token's document if `position_ids` gave any."""
    if torch.compiler.is_compiling() or getattr(function, "__code__", None) is not _AND:
        return function, None
    parts = _captured(function)
    if len(parts) != 2 or getattr(parts[1], "__code__", None) is not _PACKING:
        return function, None
    pattern = parts[0]
    # Some versions measure by positions, whose distances within a document are the tokens' own.
    if getattr(pattern, "__qualname__", "").startswith("remap_positions_for_packed_sequence."):
        pattern = inspect.getclosurevars(pattern).nonlocals["mask_function"]
    return pattern, _captured(parts[1])


def _ranges_of(kept: Tensor, is_static: bool) -> dict[str, Any]:
    """From `[B, Sk]` booleans. Gaps need a bias too, and finding out waits for the GPU once."""
    keys = kept.shape[1]
    places = torch.arange(keys, device=kept.device)
    starts = torch.where(kept, places, keys).amin(1)
    ends = torch.where(kept, places + 1, 0).amax(1)
    arguments = {"key_starts": starts, "key_lengths": ends, "bias": kept[:, None, None].clone()}
    if not can_read(kept):
        return arguments
    needed = torch.stack([starts > 0, ends < keys, kept.sum(1) < ends - starts]).any(1).tolist()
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
    pattern, documents = _unpacked(mask_function)
    arguments = _band_of(pattern)
    if (
        arguments is None
        or is_recorded()
        or kv_length == 0
        or (attention_mask is not None and attention_mask.shape[0] != batch_size)
        or (documents is not None and not (is_whole and can_read(documents)))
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
        arguments |= _ranges_of(kept, is_static=isinstance(q_offset, Tensor))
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
    if documents is None:
        return _mask_of(shape, dtype, device, arguments, is_whole)
    offsets, _, longest, _ = split_at(documents.diff() != 0)
    return _mask_of(shape, dtype, device, arguments | {"cu_seqlens": offsets}, False, longest)

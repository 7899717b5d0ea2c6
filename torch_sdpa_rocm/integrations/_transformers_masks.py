"""Turns transformers' masks into lengths, once for each forward pass."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

MaskFunction = Callable[..., Any]
# The configurations of models that are written for SDPA. Others may count on eager's additive mask.
TAKE_BOOLEAN_MASKS: set[type] = set()
_AND = masking_utils.and_masks().__code__
_CAUSAL_WINDOW = masking_utils.sliding_window_overlay(0).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(0).__code__
_DESCRIBING = {"__get__", "__len__", "dim", "ndimension", "numel", "size", "is_floating_point"}
_DESCRIBING |= {"stride", "storage_offset"}
_IN_PLACE = re.compile(r"__setitem__|__i(and|or|xor|add|sub|mul)__|[a-z_]*[a-z]_")


class RangeMask(Tensor):
    """A `[B, 1, Sq, Sk]` mask, boolean or additive, that is kept as the arguments of `attention`.

    Models pass it on like any mask. One that computes with it gets the values, formed on the spot.
    """

    arguments: dict[str, Any]

    @staticmethod
    def of(
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device | str,
        arguments: dict[str, Any],
    ) -> Tensor:
        mask = torch.ones((), dtype=dtype, device=device).expand(shape).as_subclass(RangeMask)
        mask.arguments = arguments
        return mask

    def arguments_for(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        if self.shape != (key.shape[0], 1, query.shape[2], key.shape[2]):
            return {"bias": self.dense()}  # It may broadcast.
        return dict(self.arguments)

    def dense(self) -> Tensor:
        given = self.arguments
        _, _, queries, keys = self.shape
        columns = torch.arange(keys, device=self.device)
        diagonal = keys - queries if given.get("alignment") == "bottom_right" else 0
        if "diagonal_offsets" in given:
            diagonal = given["diagonal_offsets"].view(-1, 1, 1, 1)
        distance = columns - torch.arange(queries, device=self.device)[:, None] - diagonal
        kept = (distance >= -given.get("window_left", 2**62)) & (
            distance <= given.get("window_right", 2**62)
        )
        if given.get("is_causal"):
            kept = kept & (distance <= 0)
        if "key_lengths" in given:
            kept = kept & (columns < given["key_lengths"].view(-1, 1, 1, 1))
        if "key_starts" in given:
            kept = kept & (columns >= given["key_starts"].view(-1, 1, 1, 1))
        kept = kept & given.get("bias", True)
        if self.dtype != torch.bool:
            kept = torch.zeros_like(kept, dtype=self.dtype).masked_fill(
                ~kept, torch.finfo(self.dtype).min
            )
        return kept.expand(self.shape)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("contiguous", "detach"):
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING and not isinstance(answer := func(*args, **kwargs), Tensor):
                return answer
            if name == "to" and isinstance(args[0], RangeMask):
                moved = args[0].new_empty(0).to(*args[1:], **kwargs)
                if moved.dtype == args[0].dtype:
                    arguments = tree_map_only(
                        Tensor, lambda t: t.to(moved.device), args[0].arguments
                    )
                    return RangeMask.of(args[0].shape, moved.dtype, moved.device, arguments)
            if _IN_PLACE.fullmatch(name) and isinstance(args[0], RangeMask):
                raise RuntimeError(
                    f"sdpa_rocm: the attention mask cannot be changed in place by {name}; "
                    "clone it first"
                )
        args, kwargs = tree_map_only(RangeMask, RangeMask.dense, (args, kwargs))
        return func(*args, **kwargs)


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


def _ranges_of(kept: Tensor, is_static: bool) -> dict[str, Any]:
    """From `[B, Sk]` booleans. Gaps need a bias too, and finding out waits for the GPU once."""
    keys = kept.shape[1]
    places = torch.arange(keys, device=kept.device)
    starts = torch.where(kept, places, keys).amin(1)
    ends = torch.where(kept, places + 1, 0).amax(1)
    arguments = {"key_starts": starts, "key_lengths": ends, "bias": kept[:, None, None].clone()}
    if torch.compiler.is_compiling() or (kept.is_cuda and torch.cuda.is_current_stream_capturing()):
        return arguments
    needed = torch.stack([starts > 0, ends < keys, kept.sum(1) < ends - starts]).any(1).tolist()
    if is_static:  # Its steps may be compiled, and other arguments would mean another graph.
        needed[:2] = True, True
    return {
        name: arguments[name]
        for name, is_needed in zip(arguments, needed, strict=True)
        if is_needed
    }


def _is_recorded() -> bool:
    """By a tracer that would take one batch's padding for every batch's, or knows no subclasses."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch.jit.is_tracing() or get_proxy_mode() is not None or active_fake_mode() is not None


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
    arguments = _band_of(mask_function)
    if (
        arguments is None
        or _is_recorded()
        or kv_length == 0
        or (attention_mask is not None and attention_mask.shape[0] != batch_size)
    ):
        keywords |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        make_dense = masking_utils.sdpa_mask if is_boolean else masking_utils.eager_mask
        return make_dense(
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
    dtype = torch.bool if is_boolean else keywords.get("dtype", torch.float32)
    return RangeMask.of((batch_size, 1, q_length, kv_length), dtype, device, arguments)

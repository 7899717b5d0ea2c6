"""Recognises transformers' mask functions, which are closures within closures."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]
_FACTORIES = (
    "and_masks",
    "chunked_overlay",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)


def _labelling(name: str, factory: Callable[..., MaskFunction]) -> Callable[..., MaskFunction]:
    @functools.wraps(factory)
    def make(*arguments: Any, **keywords: Any) -> MaskFunction:
        function = factory(*arguments, **keywords)
        if torch.compiler.is_dynamo_compiling() and not keywords:
            function.sdpa_rocm_origin = name, arguments  # type: ignore[attr-defined]
        return function

    return make


def label_mask_functions() -> None:
    """Dynamo cannot look into a closure, so under it each is labelled with what it was made of."""
    for name in _FACTORIES:
        if hasattr(masking_utils, name):
            setattr(masking_utils, name, _labelling(name, getattr(masking_utils, name)))


def _origin(function: Any) -> tuple[str, tuple[Any, ...]]:
    """The name of the stock factory that made it, and that factory's leading arguments."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(function, "sdpa_rocm_origin", ("", ()))
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name not in _FACTORIES or function.__module__ != masking_utils.__name__:
        return "", ()
    captured = function.__closure__[0].cell_contents
    return name, captured if name == "and_masks" else (captured,)


def band_of(function: MaskFunction, end: int) -> dict[str, Any] | None:
    """For tokens before `end`. None if it is no band: packing and overlays come wrapped in more."""
    name, parts = _origin(function)
    if name == "and_masks" and len(parts) == 2:
        (overlay, sizes), base = _origin(parts[0]), band_of(parts[1], end)
        if overlay == "chunked_overlay" and base == {"is_causal": True} and end <= sizes[0]:
            return base
        if overlay == "sliding_window_overlay" and base == {"is_causal": True}:
            return {"is_causal": True, "window_left": sizes[0] - 1}
        if overlay == "sliding_window_bidirectional_overlay" and base == {}:
            return {"window_left": sizes[0], "window_right": sizes[0]}
        return None
    if function is masking_utils.causal_mask_function:
        return {"is_causal": True}
    return {} if function is masking_utils.bidirectional_mask_function else None


def unpacked(function: MaskFunction) -> tuple[MaskFunction, Tensor | None]:
    """The pattern within each document, and each token's document if `position_ids` gave any."""
    name, parts = _origin(function)
    if name != "and_masks" or len(parts) != 2:
        return function, None
    (inner, remapped), (outer, documents) = _origin(parts[0]), _origin(parts[1])
    if outer != "packed_sequence_mask_function":
        return function, None
    # Some versions measure by positions, whose distances within a document are the tokens' own.
    return remapped[0] if inner == "remap_positions_for_packed_sequence" else parts[0], documents[0]

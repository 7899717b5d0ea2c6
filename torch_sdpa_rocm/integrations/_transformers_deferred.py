"""Arguments that a compiled graph holds in their most general form, and narrows when it runs.

The graph cannot know whether padding has gaps, or how many documents there are. So it holds a bias
row, and a sequence for every token. The operators here read those once per mask, and give the
kernels only what the batch needs. While a CUDA graph is captured they narrow nothing.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._registration.schemas import BACKWARD_OF, WITH_RESIDUAL, by_name
from ._transformers_tracing import is_captured

_library = torch.library.Library("_sdpa_rocm_transformers", "DEF")
_operators = torch.ops._sdpa_rocm_transformers
# A CUDA graph would be left with all the empty sequences, so Inductor is to run these outside it.
_UNCAPTURED = (torch.Tag.cudagraph_unsafe,)
# Only for tensors that the two operators below have just made, which nothing writes to.
_readings: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()


def ranges_of(kept: Tensor) -> tuple[Tensor, Tensor]:
    """The `key_starts` and `key_lengths` of `[B, Sk]` booleans."""
    places = torch.arange(kept.shape[1], device=kept.device)
    return torch.where(kept, places, kept.shape[1]).amin(1), ((places + 1) * kept).amax(1)


def read_padding(kept: Tensor, starts: Tensor, ends: Tensor) -> list[int]:
    """Whether there is any on the left, on the right and in between."""
    kinds = starts > 0, ends < kept.shape[1], kept.sum(1) < ends - starts
    return torch.stack(kinds).any(1).tolist()


def all_offsets(is_new: Tensor) -> Tensor:
    """From `[B, S - 1]` booleans: which tokens after the first of each row begin a document.

    There is a sequence for each token, and those after the last document are empty.
    """
    numbers = torch.nn.functional.pad(is_new, (1, 0), value=True).flatten().cumsum(0)
    wanted = torch.arange(1, numbers.shape[0] + 2, device=numbers.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)


def read_offsets(offsets: Tensor) -> list[int]:
    """The count of documents, and the length of the longest."""
    lengths = offsets.diff()
    return torch.stack([lengths.count_nonzero(), lengths.max()]).tolist()


def _read_row(row: Tensor) -> list[int]:
    kept = row[:, 0, 0]
    return read_padding(kept, *ranges_of(kept))


def _noted(tensor: Tensor, read: Callable[[Tensor], list[int]]) -> Tensor:
    if not is_captured(tensor):
        _readings[tensor.untyped_storage()] = read(tensor)
    return tensor


def _reading(tensor: Tensor, read: Callable[[Tensor], list[int]]) -> list[int]:
    return _readings.get(tensor.untyped_storage()) or read(tensor)


def _row_of(kept: Tensor) -> Tensor:
    return kept[:, None, None].clone(memory_format=torch.contiguous_format)


def _may_precede_capture(tensor: Tensor) -> bool:
    """A capture is warmed up on a side stream, and that must load the kernels that it will use."""
    device = tensor.device
    return tensor.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)


def _noted_row(kept: Tensor) -> Tensor:
    return _row_of(kept) if _may_precede_capture(kept) else _noted(_row_of(kept), _read_row)


def _narrow_padding(named: dict[str, Any]) -> None:
    if _may_precede_capture(named["query"]):
        return
    has_left, has_right, has_gaps = _reading(named["bias"], _read_row)
    if not has_left:
        named["key_starts"] = None
    if not has_right:
        named["key_lengths"] = None
    # Given a mask, the tuned backward kernels leave out the last rows that have no gradient.
    if not has_gaps and not (has_right and "grad_output" in named):
        named["bias"] = None


def _narrow_offsets(named: dict[str, Any]) -> None:
    count, longest = _reading(named["cu_seqlens_q"], read_offsets)
    named["cu_seqlens_q"] = named["cu_seqlens_k"] = named["cu_seqlens_q"][: count + 1]
    named["max_seqlen_q"] = named["max_seqlen_k"] = longest


def _run(operator: Any, narrow: Callable[[dict[str, Any]], None], *arguments: Any) -> Any:
    named = by_name(operator, arguments)
    if not is_captured(named["query"]):
        narrow(named)
    return operator(*named.values())


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], tags: Any) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(_operators, name).default


def _narrowing_twin(operator: Any) -> Any:
    schema = str(operator._schema).partition("::")[2]
    narrow, tags = (_narrow_offsets, _UNCAPTURED) if "varlen" in schema else (_narrow_padding, ())
    real = functools.partial(_run, operator, narrow)
    strict = torch.Tag.needs_exact_strides
    return _define(schema, real, lambda *arguments: operator(*arguments), (strict, *tags))


deferred_row = _define("padding_row(Tensor kept) -> Tensor", _noted_row, _row_of, ())
deferred_offsets = _define(
    "document_offsets(Tensor is_new) -> Tensor",
    lambda is_new: _noted(all_offsets(is_new), read_offsets),
    lambda is_new: is_new.new_empty(is_new.shape[0] * (is_new.shape[1] + 1) + 1, dtype=torch.int32),
    _UNCAPTURED,
)
_TWINS = {
    operator: _narrowing_twin(operator)
    for operator in (*BACKWARD_OF, *BACKWARD_OF.values(), *WITH_RESIDUAL.values())
}


class Deferred(Tensor):
    """Wraps a result of `deferred_row` or `deferred_offsets`, to send a call to its twin.

    That happens below autograd, so the operator's own autograd kernel serves both passes.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    general: Tensor

    def __new__(cls, general: Tensor) -> "Deferred":
        like = {"dtype": general.dtype, "device": general.device, "strides": general.stride()}
        return Tensor._make_wrapper_subclass(cls, general.shape, **like)  # type: ignore[arg-type]

    def __init__(self, general: Tensor) -> None:
        self.general = general

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return Deferred(args[0].general)
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.general, (args, kwargs or {}))
        return _TWINS.get(func, func)(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.general!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["general"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return Deferred(tensors["general"])

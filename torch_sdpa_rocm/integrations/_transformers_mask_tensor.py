"""The mask that layers receive: a read-only tensor whose values are formed when they are read.

It stands in below autograd, where every operator passes, and has no memory for anything to misread.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
Flags = tuple[tuple[str, Any], ...]


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f"sdpa_rocm: the attention mask and its views {what}; clone it first")


def _mode_of(base: Tensor) -> AbstractContextManager[Any]:
    """A view of an ordinary tensor is one too, even in inference mode."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        return torch.inference_mode(False)
    return nullcontext()


class ReadOnlyMask(Tensor):
    """Operators read `formed()` in its place. Their results are plain tensors, unless views."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def formed(self) -> Tensor:
        raise NotImplementedError

    def moved(self, device: torch.device) -> Tensor:
        return MaskView(self.formed().to(device))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
        if any(isinstance(tensor, ReadOnlyMask) for tensor in tree_leaves(written)):
            _refuse(f"cannot be changed in place by {func}")
        if func.overloadpacket is _aten.set_:
            _refuse("have no memory to share")
        if func in (_aten.detach.default, _aten.alias.default):
            with _mode_of(args[0]):
                return args[0].moved(args[0].device)
        if func is _aten._to_copy.default and isinstance(args[0], RangeMask):
            target = func(args[0].extent, **kwargs)
            if target.dtype == args[0].dtype and target.device != args[0].device:
                return args[0].moved(target.device)
        # In inference mode `to` and `reshape` arrive whole, and may or may not give a view.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        base = args[0] if func.is_view else None
        args, kwargs = tree_map_only(ReadOnlyMask, lambda mask: mask.formed(), (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(base, ReadOnlyMask):
            return result
        with _mode_of(base):
            return tree_map_only(Tensor, MaskView, result)

    def __getitem__(self, index: Any) -> Tensor:
        # Dynamo cannot guard a subclass's slice at symbolic sizes while it knows the slice's base.
        part = super().__getitem__(index)
        return part if part.requires_grad else part.detach()

    # These reach for the memory without an operator.

    def data_ptr(self) -> NoReturn:
        _refuse("have no address")

    def share_memory_(self) -> NoReturn:
        _refuse("have no memory to share")

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("have no memory to share")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse("cannot be changed in place through `data`")
        super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"


def _without_memory(cls: type, shape: Any, like: Tensor, **layout: Any) -> Any:
    mask: Tensor = Tensor._make_wrapper_subclass(
        cls, shape, dtype=like.dtype, device=like.device, **layout
    )
    torch._C._set_throw_on_mutable_data_ptr(mask)
    return mask


class MaskView(ReadOnlyMask):
    """A view of a `RangeMask`. A write to it would not reach that mask, so it takes none."""

    viewed: Tensor

    def __new__(cls, viewed: Tensor) -> "MaskView":
        layout = {"strides": viewed.stride(), "storage_offset": viewed.storage_offset()}
        return _without_memory(cls, viewed.shape, viewed, **layout)

    def __init__(self, viewed: Tensor) -> None:
        self.viewed = viewed

    def formed(self) -> Tensor:
        return self.viewed

    def __reduce_ex__(self, protocol: Any) -> Any:
        return MaskView, (self.viewed,)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["viewed"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return MaskView(tensors["viewed"])


class RangeMask(ReadOnlyMask):
    """A `[B, 1, Sq, Sk]` mask, boolean or additive, that is kept as the operators' arguments.

    Attributes:
        held: Names its tensors, each an attribute: arguments of `attention`, with a boolean
            `bias`, or the `cu_seqlens` and `is_split` of `Documents`.
        flags: The other arguments of `attention`, and `is_deferred` for a `deferred_row`.
        extent: Empty, with the mask's dtype and device. Its length is the longest document's,
            which as a size can vary without a new graph.
        may_be_packed: Nobody gave a mask or a past, so the layers' keywords may tell of documents.
        found: What a layer has read from those keywords, so that the next need not wait again.
    """

    held: tuple[str, ...]
    flags: Flags
    extent: Tensor
    may_be_packed: bool
    found: dict[Any, Any]

    def __new__(cls, shape: Any, extent: Tensor, *_: Any) -> "RangeMask":
        return _without_memory(cls, shape, extent)

    def __init__(
        self,
        shape: Any,
        extent: Tensor,
        tensors: dict[str, Tensor],
        flags: Flags,
        may_be_packed: bool,
    ) -> None:
        self.held, self.flags, self.may_be_packed = tuple(tensors), flags, may_be_packed
        self.extent, self.found = extent, {}
        vars(self).update(tensors)

    def formed(self) -> Tensor:
        kept = kept_by(arguments_of(self), self.shape, self.extent).expand(self.shape).contiguous()
        if self.dtype == torch.bool:
            return kept
        return torch.zeros_like(kept, dtype=self.dtype).masked_fill(
            ~kept, torch.finfo(self.dtype).min
        )

    def moved(self, device: torch.device) -> Tensor:
        tensors = {name: getattr(self, name).to(device) for name in self.held}
        mask = RangeMask(
            self.shape, self.extent.to(device), tensors, self.flags, self.may_be_packed
        )
        mask.found = self.found
        return mask

    def __reduce_ex__(self, protocol: Any) -> Any:
        tensors = {name: getattr(self, name) for name in self.held}
        return RangeMask, (tuple(self.shape), self.extent, tensors, self.flags, self.may_be_packed)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["extent", *self.held], (self.held, self.flags, self.may_be_packed)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> Tensor:
        held, flags, may_be_packed = context
        arguments = {name: tensors[name] for name in held}
        return RangeMask(shape, tensors["extent"], arguments, flags, may_be_packed)


def arguments_of(mask: RangeMask) -> dict[str, Any]:
    """Not a method, since Dynamo takes a tensor's methods for operators."""
    return dict(mask.flags) | {name: getattr(mask, name) for name in mask.held}


def kept_by(given: dict[str, Any], shape: Any, like: Tensor) -> Tensor:
    """Booleans that broadcast to `[B, 1, Sq, Sk]`: the keys that a `RangeMask`'s arguments keep."""

    def count(size: int) -> Tensor:
        # Not `arange`: Dynamo replays a view on fake tensors with no fake mode to make them.
        return like.new_ones(size, dtype=torch.int64).cumsum(0) - 1

    batch, _, queries, keys = shape
    columns = count(keys)
    diagonal = keys - queries if given.get("alignment") == "bottom_right" else 0
    if "diagonal_offsets" in given:
        diagonal = given["diagonal_offsets"].view(-1, 1, 1, 1)
    kept = within_band(columns - count(queries)[:, None] - diagonal, given)
    if "key_lengths" in given:
        kept = kept & (columns < given["key_lengths"].view(-1, 1, 1, 1))
    if "key_starts" in given:
        kept = kept & (columns >= given["key_starts"].view(-1, 1, 1, 1))
    if "cu_seqlens" in given:
        tokens = count(batch * keys).view(batch, 1, 1, keys)
        documents = torch.bucketize(tokens, given["cu_seqlens"], right=True)
        kept = kept & (documents == documents.mT)
    return kept & given["bias"] if "bias" in given else kept


def within_band(distance: Tensor, band: dict[str, Any]) -> Tensor:
    """Which keys causality and the window keep, by how far each lies past the diagonal."""
    last = 0 if band.get("is_causal") else band.get("window_right", 2**62)
    return (distance >= -band.get("window_left", 2**62)) & (distance <= last)

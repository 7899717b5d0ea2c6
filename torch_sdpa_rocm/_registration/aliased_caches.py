"""Keeps compiled code right when it writes to caches that arrive as views of one tensor.

PyTorch joins such inputs into their base, and fixes their offsets in the graph without guarding
them. A function that is called for each layer of one pool would use the first layer's pages.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from .tracing import current_translator

_written: weakref.WeakSet[Any] = weakref.WeakSet()  # storages of fake tensors


def _bytes_of(tensor: Tensor) -> tuple[Any, Any]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    return tensor.storage_offset() * tensor.element_size(), last * tensor.element_size()


def _tag_caches(translator: Any, tag: str) -> None:
    """The keys of the compilers' caches leave offsets out too."""
    config, backend = torch.compiler.config, translator.output.compiler_fn

    @functools.wraps(backend)
    def tagged(*arguments: Any) -> Any:
        with config.patch(cache_key_tag=tag + config.cache_key_tag):  # type: ignore[attr-defined]
            return backend(*arguments)

    translator.output.compiler_fn = tagged


def guard_offsets(cache: Tensor, is_written: bool) -> None:
    """For a cache that a traced call takes. Views that do not interleave are never joined."""
    translator = current_translator()
    if translator is None or translator.output.should_exit:
        return
    storage = cache.untyped_storage()
    if is_written:
        _written.add(storage)
    if storage not in _written:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    views = [
        (each.source, *_bytes_of(each.fake))
        for each in translator.output.tracked_fakes
        if isinstance(each.fake, Tensor) and each.fake.untyped_storage() is storage
    ]
    joined = [
        (source, first)
        for source, first, last in views
        if any(other != source and begin <= last and first <= end for other, begin, end in views)
    ]
    for source, _ in joined:
        offset = CallFunctionNoArgsSource(AttrSource(source, "storage_offset"))
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    if joined:
        _tag_caches(translator, f"at {[first for _, first in joined]} ")

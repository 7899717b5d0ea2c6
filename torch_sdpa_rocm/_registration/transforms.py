"""`torch.func`, which cannot use a C++ autograd function. Other calls never come through here."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._extension import native
from .schemas import BACKWARD_OF, DIFFERENTIABLE, by_name, check_memory

Batched = tuple[tuple[Tensor, ...], tuple[int, ...]]


def _can_fold(named: dict[str, Any]) -> bool:
    """The batch index enters the dropout mask, the others may lack it, and packed calls do."""
    unfoldable = "dropout_seed", "bias", "sinks", "alibi_slopes"
    return "bias" in named and all(named[name] is None for name in unfoldable)


def _vmap(operator: Any, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Batched:
    count = info.batch_size
    if count == 0:
        raise RuntimeError("sdpa_rocm: vmap needs a mapped dimension of at least 1, got 0")
    check_memory(operator, by_name(operator, arguments))

    def mapped_first(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.expand(count, *argument.shape) if dim is None else argument.movedim(dim, 0)

    def call(pick: Any) -> Any:
        return operator(*(pick(a) if isinstance(a, Tensor) else a for a in arguments))

    arguments = tuple(map(mapped_first, arguments, in_dims))
    if _can_fold(by_name(operator, arguments)):
        folded = call(lambda tensor: tensor.flatten(0, 1))
        results = [result.unflatten(0, (count, len(result) // count)) for result in folded]
    else:
        calls = (call(lambda tensor, index=index: tensor[index]) for index in range(count))
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return tuple(results), (0,) * len(results)


def _exchange_overrides(stand_in: Any, backend: str | None) -> tuple[Any, str | None]:
    """What `testing.emulate` and `use_backend` have set on this thread."""
    return native.exchange_stand_in(*stand_in), native.exchange_forced_backend(backend)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(operator: Any, *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.operator, *arguments = inputs
        named = by_name(ctx.operator, tuple(arguments))
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        ctx.named, ctx.tensor_names = named | dict.fromkeys(tensors), list(tensors)
        ctx.save_for_backward(*output, *tensors.values())
        ctx.set_materialize_grads(False)
        ctx.overrides = _exchange_overrides((None, 0), None)
        _exchange_overrides(*ctx.overrides)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        output, logsumexp, *tensors = ctx.saved_tensors
        named = ctx.named | dict(zip(ctx.tensor_names, tensors, strict=True))
        needs = dict(zip(named, ctx.needs_input_grad[1:], strict=True))
        if needs["alibi_slopes"]:
            raise RuntimeError("sdpa_rocm: alibi_slopes has no gradient. Give a bias instead.")
        wanted = [needs.get(name, False) for name in DIFFERENTIABLE]
        outer = _exchange_overrides(*ctx.overrides)
        try:
            computed = BACKWARD_OF[ctx.operator](*grads, output, logsumexp, wanted, *named.values())
        finally:
            _exchange_overrides(*outer)
        gradients = dict(zip(DIFFERENTIABLE, computed, strict=True))
        return None, *(gradients[name] if needs[name] else None for name in named)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError("sdpa_rocm: forward AD is not supported; use backward")

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], operator: Any, *arguments: Any) -> Batched:
        return _vmap(operator, info, in_dims[1:], *arguments)


def _autocast(named: dict[str, Any]) -> dict[str, Any]:
    """As operators/autocast.cpp, which would run only after the inputs had been saved uncast."""
    device = named["query"].device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return named
    halves = torch.float16, torch.bfloat16
    for name in ("query", "key", "value"):
        if named[name].dtype in (*halves, torch.float32):
            named[name] = named[name].to(torch.get_autocast_dtype(device))
    for name in ("bias", "sinks"):
        given = named.get(name)
        if given is not None and given.dtype in halves and given.dtype != named["query"].dtype:
            named[name] = given.float()
    return named


def _under_transform(operator: Any, *arguments: Any) -> Any:
    named = by_name(operator, arguments)
    check_memory(operator, named)
    return _Attention.apply(operator, *_autocast(named).values())


_library = torch.library.Library("sdpa_rocm", "IMPL")
for _forward, _backward in BACKWARD_OF.items():
    _library.impl(_forward, partial(_under_transform, _forward), "FuncTorchDynamicLayerFrontMode")
    torch.library.register_vmap(_backward, partial(_vmap, _backward))
# Decomposed up here, its call of `attention` comes through the kernel above.
_composite = torch.ops.sdpa_rocm.scaled_dot_product_attention.default
_library.impl(_composite, _composite.decompose, "FuncTorchDynamicLayerFrontMode")

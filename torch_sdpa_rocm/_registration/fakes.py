"""The operators on fake and meta tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .aliased_caches import guard_offsets
from .schemas import BACKWARD_OF, DIFFERENTIABLE, PAGED, WITH_RESIDUAL, WRITERS, by_name

_MAY_BE_ON_CPU = {
    "key_lengths",
    "query_lengths",
    "key_starts",
    "diagonal_offsets",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "block_table",
    "slots",
}


def _checked(operator: Any, arguments: tuple[Any, ...], **keywords: Any) -> dict[str, Any]:
    """Only what the results' metadata needs; the real kernel checks the rest when it runs.

    A single meta tensor routes a call here, and real inputs must not get unwritten results.
    """
    named = by_name(operator, arguments, **keywords)
    for parameter in operator._schema.arguments:
        if named[parameter.name] is None and isinstance(parameter.type, torch.TensorType):
            raise RuntimeError(f"sdpa_rocm: {parameter.name} must be a tensor, got None")
    first = "query" if "query" in named else "key"
    device = named[first].device
    is_packed = named.get("cu_seqlens_q") is not None or "slots" in named
    ranks = dict.fromkeys(("query", "key", "value"), 3 if is_packed else 4)
    ranks |= {"key_cache": 4, "value_cache": 4}
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.device != device and not (name in _MAY_BE_ON_CPU and tensor.device.type == "cpu"):
            raise RuntimeError(
                f"sdpa_rocm: {name} must be on the {first}'s device, {device}, got {tensor.device}"
            )
        if (rank := ranks.get(name)) and tensor.dim() != rank:
            raise RuntimeError(
                f"sdpa_rocm: {name} must have {rank} dimensions, got shape {list(tensor.shape)}"
            )
    for name in ("key_cache", "value_cache"):
        if named.get(name) is not None:
            guard_offsets(named[name], is_written="slots" in named)
    return named


def _dense_like(tensor: Tensor, width: int) -> Tensor:
    shape = (*tensor.shape[:-1], width)
    if tensor.dim() == 4 and tensor.stride(1) < tensor.stride(2):
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=tensor.dtype, device=tensor.device)
    return tensor.new_empty(shape)


def _fake_forward(operator: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    named = _checked(operator, arguments)
    query = named["query"]
    rows = query.shape[:3] if query.dim() == 4 else (query.shape[1], query.shape[0])
    value = named["value" if "value" in named else "value_cache"]
    return _dense_like(query, value.shape[-1]), query.new_empty(rows, dtype=torch.float32)


def _fake_with_residual(operator: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    output, logsumexp = _fake_forward(operator, *arguments)
    residual = output.new_empty((*logsumexp.shape, output.shape[-1]), dtype=torch.int8)
    return output, logsumexp, residual


def _fake_backward(operator: Any, *arguments: Any) -> tuple[Tensor, ...]:
    named = _checked(operator, arguments)

    def gradient(name: str, is_wanted: bool) -> Tensor:
        if not is_wanted:
            return named["query"].new_empty(0)
        tensor = named[name]
        return (
            tensor.new_empty(tensor.shape)
            if name in ("bias", "sinks")
            else _dense_like(tensor, tensor.shape[-1])
        )

    return tuple(map(gradient, DIFFERENTIABLE, named["wanted"]))


def _fake_writer(operator: Any, *arguments: Any, **buffers: Tensor) -> None:
    _checked(operator, arguments, **buffers)


for _forward, _backward in BACKWARD_OF.items():
    torch.library.register_fake(_forward, partial(_fake_forward, _forward))
    torch.library.register_fake(WITH_RESIDUAL[_forward], partial(_fake_with_residual, _forward))
    torch.library.register_fake(_backward, partial(_fake_backward, _backward))
torch.library.register_fake(PAGED, partial(_fake_forward, PAGED))
for _writer in WRITERS:
    torch.library.register_fake(_writer, partial(_fake_writer, _writer))

"""The operators, for the registrations that treat them alike."""

from typing import Any

import torch

from .. import _extension  # noqa: F401  (defines the operators)

BACKWARD_OF = {
    torch.ops.sdpa_rocm.attention.default: torch.ops._sdpa_rocm.attention_backward.default,
    torch.ops.sdpa_rocm.varlen_attention.default: (
        torch.ops._sdpa_rocm.varlen_attention_backward.default
    ),
}
# Autograd calls these in their place where backward wants the output's residual, a third result.
WITH_RESIDUAL = {
    torch.ops.sdpa_rocm.attention.default: torch.ops._sdpa_rocm.attention_forward.default,
    torch.ops.sdpa_rocm.varlen_attention.default: (
        torch.ops._sdpa_rocm.varlen_attention_forward.default
    ),
}
PAGED = torch.ops.sdpa_rocm.paged_attention.default
# These write to their arguments, and return nothing.
WRITERS = (
    torch.ops.sdpa_rocm.attention.out,
    torch.ops.sdpa_rocm.paged_attention.out,
    torch.ops.sdpa_rocm.write_cache.default,
)
# In the order of `wanted` and of the gradients.
DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")


def check_memory(operator: Any, named: dict[str, Any]) -> None:
    """Refuses None, freed storage and a CausalBias by name, before any view or copy of them."""
    for parameter in operator._schema.arguments:
        argument = named[parameter.name]
        if isinstance(argument, torch.Tensor) or isinstance(parameter.type, torch.TensorType):
            torch.ops._sdpa_rocm.check_memory(parameter.name, argument)


def by_name(operator: Any, arguments: tuple[Any, ...], **keywords: Any) -> dict[str, Any]:
    """All the arguments in order. PyTorch leaves out trailing ones that have their default."""
    defaults = {parameter.name: parameter.default_value for parameter in operator._schema.arguments}
    return defaults | dict(zip(defaults, arguments, strict=False)) | keywords

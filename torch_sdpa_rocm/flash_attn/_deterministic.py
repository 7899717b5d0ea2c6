"""The operators with a backward pass that repeats bit for bit, whatever PyTorch's setting is.

That setting belongs to the process, so turning it on for one pass would reach other threads. But
every kernel that adds up dQ in no fixed order computes dK and dV with it, and is chosen only if all
three are wanted. So backward asks for dQ, and then for the other two.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._registration.schemas import BACKWARD_OF, by_name


class _SplitBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Any, *arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.operator, *arguments = inputs
        ctx.constants = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        output, logsumexp, *tensors = ctx.saved_tensors
        arguments = [c if x is None else x for x, c in zip(tensors, ctx.constants, strict=True)]
        gradients: list[Tensor | None] = [None] * len(arguments)
        for inputs in ([0], [1, 2]):
            asked = [index for index in inputs if ctx.needs_input_grad[1 + index]]
            if not asked:
                continue
            wanted = [index in asked for index in range(5)]
            found = BACKWARD_OF[ctx.operator](*grads, output, logsumexp, wanted, *arguments)
            for index in asked:
                gradients[index] = found[index]
        return None, *gradients


def _apply(operator: Any, *arguments: Any) -> Any:
    named = by_name(operator, arguments)
    slopes = named["alibi_slopes"]
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("sdpa_rocm: alibi_slopes has no gradient, but requires one. Detach it.")
    return _SplitBackward.apply(operator, *named.values())


_library = torch.library.Library("_sdpa_rocm", "FRAGMENT")


def _define(operator: Any) -> Any:
    """As an operator, since Dynamo refuses an autograd function that is given one tensor twice."""
    schema = str(operator._schema).replace("sdpa_rocm::", "deterministic_")
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _library.impl(name, partial(_apply, operator), key)
    return getattr(torch.ops._sdpa_rocm, name).default


attention = _define(torch.ops.sdpa_rocm.attention.default)
varlen_attention = _define(torch.ops.sdpa_rocm.varlen_attention.default)

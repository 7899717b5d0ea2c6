"""Holds a transformers model on "sdpa_rocm" to itself on eager attention."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sdpa_rocm._schemas import by_name

IMPLEMENTATIONS = ("sdpa_rocm", "eager")


class Calls(TorchDispatchMode):
    """The arguments of each call of `attention` that are not None, and the shapes of all results."""

    def __init__(self):
        super().__init__()
        self.arguments, self.shapes = [], set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.sdpa_rocm.attention.default:
            self.arguments.append(
                {k: v for k, v in by_name(operator, arguments).items() if v is not None}
            )
        result = operator(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.shapes.add(tuple(result.shape))
        return result


@contextlib.contextmanager
def running_on(model, implementation):
    # T5's stacks hold copies of the configuration.
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation(implementation)
    with Calls() as calls:
        yield calls
    assert bool(calls.arguments) == (implementation == "sdpa_rocm")


def check_training(model, live=None, tolerance=1e-4, **inputs):
    """Compares the outputs at the `live` positions, and the gradients of a loss on those."""
    live = inputs["attention_mask"].bool() if live is None else live
    outcomes = []
    for implementation in IMPLEMENTATIONS:
        model.zero_grad()
        with running_on(model, implementation) as calls:
            output = model(**inputs)[0][live]
        (output * torch.linspace(-1, 1, output.numel()).sin().view_as(output)).sum().backward()
        grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        outcomes.append((output.detach(), torch.cat(grads), calls))
    for found, expected in zip(outcomes[0][:2], outcomes[1][:2], strict=True):
        assert (found - expected).float().norm() <= tolerance * expected.float().norm()
    return outcomes[0][2]


def check_generation(model, tokens=6, tolerance=1e-4, **inputs):
    outcomes = []
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    for implementation in IMPLEMENTATIONS:
        with running_on(model, implementation) as calls:
            result = model.generate(**inputs, **options)
        outcomes.append((result.sequences, torch.stack(result.logits), calls))
    (found, logits, calls), (expected, expected_logits, _) = outcomes
    assert torch.equal(found, expected)
    assert (logits - expected_logits).norm() <= tolerance * expected_logits.norm()
    return calls

"""Holds an emulated test to the kernels that `explain` names for each of its calls.

A backward call must run the kernels for the wanted gradients, and no others.
"""

import contextlib
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sdpa_rocm import explain
from torch_sdpa_rocm._registration.schemas import BACKWARD_OF, PAGED, WITH_RESIDUAL

FORWARD_OPERATORS = {
    *WITH_RESIDUAL,
    *WITH_RESIDUAL.values(),
    PAGED,
    torch.ops.sdpa_rocm.attention.out,
    torch.ops.sdpa_rocm.paged_attention.out,
}


def _gradients_written_by(kernels):
    """Of query, key, value, bias and sinks."""
    writers = ("dq", "dkdv|dk", "dkdv|dv", "dbias", "dsinks")
    written = [any(re.match(f"bwd_({writer})_", name) for name in kernels) for writer in writers]
    if any(name.startswith(("aiter::fmha_bwd", "bwd_prepare")) for name in kernels):
        assert not any(written[:3])
        written[:3] = True, True, True
    return written


class _LaunchCheck(TorchDispatchMode):
    def __init__(self, emulation):
        super().__init__()
        self.emulation = emulation

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        earlier = len(self.emulation.launches)
        results = operator(*arguments, **keywords or {})
        ran = self.emulation.launches[earlier:]
        if operator in BACKWARD_OF.values():
            assert not ran or _gradients_written_by(ran) == arguments[4]
        if operator not in FORWARD_OPERATORS:
            return results
        name = operator.overloadpacket.__name__.removesuffix("_forward")
        names = [argument.name for argument in operator._schema.arguments]
        options = dict(zip(names[3:], arguments[3:], strict=False))
        with torch.set_grad_enabled(operator in WITH_RESIDUAL.values()):
            named = explain(*arguments[:3], name, **options).kernels
        assert list(dict.fromkeys(ran)) == named
        return results


@contextlib.contextmanager
def checking_launches(emulation, is_idle):
    with _LaunchCheck(emulation):
        yield
    assert (emulation.launches == []) == is_idle, emulation.launches

"""Holds an emulated test to the kernels that `explain` names for each of its calls.

A backward call must run the kernels for the wanted gradients, and no others.
"""

import contextlib
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sdpa_rocm import explain
from torch_sdpa_rocm._schemas import BACKWARD_OF, WITH_RESIDUAL

ATTENTION = torch.ops.sdpa_rocm.attention


def _gradients_written_by(kernels):
    """Of query, key, value and bias."""
    if any(name.startswith("aiter::fmha_bwd") for name in kernels):
        assert not any(re.match("backward_(?!asm_|redo_|deltas_)", name) for name in kernels)
        return [True, True, True, False]
    writers = ("query", "keys?", "keys|value", "bias")
    return [any(re.match(f"backward_({writer})_", name) for name in kernels) for writer in writers]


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
        is_training = operator is WITH_RESIDUAL[ATTENTION.default]
        if operator.overloadpacket is not ATTENTION and not is_training:
            return results
        names = [argument.name for argument in operator._schema.arguments]
        with torch.set_grad_enabled(is_training):
            named = explain(**dict(zip(names, arguments, strict=False))).kernels
        assert list(dict.fromkeys(ran)) == named
        return results


@contextlib.contextmanager
def checking_launches(emulation, is_idle):
    with _LaunchCheck(emulation):
        yield
    assert (emulation.launches == []) == is_idle, emulation.launches

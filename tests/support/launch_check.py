"""Holds an emulated test to the kernels that `explain` names for each of its calls."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sdpa_rocm import explain


class _LaunchCheck(TorchDispatchMode):
    def __init__(self, emulation):
        super().__init__()
        self.emulation = emulation

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.overloadpacket is not torch.ops.sdpa_rocm.attention:
            return operator(*arguments, **keywords or {})
        earlier = len(self.emulation.launches)
        results = operator(*arguments, **keywords)
        names = [argument.name for argument in operator._schema.arguments]
        named = explain(**dict(zip(names, arguments, strict=False))).kernels
        assert list(dict.fromkeys(self.emulation.launches[earlier:])) == named
        return results


@contextlib.contextmanager
def checking_launches(emulation, is_idle):
    with _LaunchCheck(emulation):
        yield
    assert (emulation.launches == []) == is_idle, emulation.launches

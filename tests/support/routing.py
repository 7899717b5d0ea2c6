"""Checks that hold a program under `integrations.pytorch.enable()` to itself on stock PyTorch."""

import contextlib

import pytest
import torch

from support.mock_hip import skip_unless_buildable
from torch_sdpa_rocm import record
from torch_sdpa_rocm.integrations.pytorch import enable
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EVERY_CHIP, ONE_CHIP = [*AMD_ARCHITECTURES, GPU], ["gfx950", GPU]


@contextlib.contextmanager
def on(chip):
    """Yields the device for tensors. A default device would turn PyTorch's fast paths off."""
    if chip == "gpu":
        yield "cuda"
    else:
        skip_unless_buildable(chip)
        with emulate(chip):
            yield "cpu"


def routed(run):
    with enable(), record() as passes:
        return run(), passes


def assert_ours(passes, *directions):
    assert {run.direction for run in passes} == set(directions), passes
    assert all(run.tier in ("tuned", "portable") for run in passes), passes


def assert_stock(passes, reason):
    assert passes and all(run.tier == "stock" for run in passes), passes
    assert all(reason in run.declined["sdpa_rocm"] for run in passes), passes


def assert_as_accurate(found, stock, exact):
    """Each of ours is within twice stock PyTorch's own distance from the result in fp32."""
    for ours, theirs, right in zip(found, stock, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error, allowed = ((x.float() - right).norm() for x in (ours, theirs))
        assert error <= 2 * allowed + 2**-9 * right.norm(), (error, allowed)


def with_gradients(output, inputs):
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    loss = (output.float() * weights).sum()
    return output.detach(), *torch.autograd.grad(loss, inputs)

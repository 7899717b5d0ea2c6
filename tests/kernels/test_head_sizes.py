"""Each head size that the tuned AMD kernels take is composed from other pieces."""

import pytest
import torch

from support.checks import check_call, check_gradients, random_inputs
from support.tuning import without_redoing
from torch_sdpa_rocm import record
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.kernels.registry import KINDS
from torch_sdpa_rocm.testing import emulate


def pytest_generate_tests(metafunc):
    tuned = KINDS["fwd_pingpong"].tuned
    cases = [(chip, *dims) for dims in tuned.head_dims for chip in tuned.chips]
    is_full = metafunc.config.getoption("full")
    metafunc.parametrize("chip, dim, value_dim", cases if is_full else [("gfx1250", 136, 136)])


@pytest.mark.skipif(triton_version() < (3, 7), reason="the kernels need Triton 3.7")
def test_both_passes(chip, dim, value_dim):
    inputs = random_inputs(1, 1, 270, 530, dim=dim, value_dim=value_dim)
    options = {"query_lengths": [259], "key_lengths": [301], "sinks": torch.tensor([2.0])}
    with emulate(chip) as emulation, without_redoing(emulation), record() as passes:
        check_call(*inputs, **options)
        check_gradients(*inputs, **options)
    assert {run.tier for run in passes} == {"tuned"}

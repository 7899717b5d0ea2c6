"""These tests run inside vLLM, by `./run test-vllm`. Without vLLM they fail, and never skip."""

import pytest

from support.vllm_platform import forget_process_groups, posing_as
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate


@pytest.fixture(params=AMD_ARCHITECTURES)
def chip(request):
    with posing_as(request.param), emulate(request.param, wave_order="to_barrier") as emulation:
        yield request.param
    assert emulation.launches


@pytest.fixture(autouse=True)
def _no_process_group_is_left():
    yield
    forget_process_groups()

"""Heads of over 256, which the portable kernels take in slices."""

import pytest
import torch

from support.checks import check_call, check_gradients, random_inputs
from support.packing import check_packed


def pytest_generate_tests(metafunc):
    if "sizes" in metafunc.fixturenames:
        cases = [(576, 512, torch.bfloat16)]
        if metafunc.config.getoption("full"):
            cases += [
                (512, 512, torch.float32),
                (259, 40, torch.float16),
                (64, 300, torch.bfloat16),
            ]
        metafunc.parametrize("sizes", cases, ids=str)


@pytest.mark.sampled
def test_both_passes(backend, sizes):
    dim, value_dim, dtype = sizes
    inputs = random_inputs(2, 2, 70, 80, key_heads=1, dim=dim, value_dim=value_dim, dtype=dtype)
    options = {"key_lengths": [80, 37], "query_lengths": [66, 70], "key_starts": [3, 0]}
    options |= {"is_causal": True, "alignment": "bottom_right"}
    check_call(*inputs, **options)
    check_gradients(*inputs, **options)
    check_call(inputs[0][:, :, :1], *inputs[1:], key_lengths=[80, 37], key_starts=[3, 0])


@pytest.mark.sampled
def test_with_all_that_acts_on_the_scores(backend):
    inputs = random_inputs(1, 2, 40, dim=320)
    bias = torch.randn(40, 40).index_fill_(0, torch.tensor(5), -torch.inf)
    options = {"bias": bias, "softcap": 9.0, "alibi_slopes": torch.rand(2) / 8}
    options |= {"dropout_p": 0.2, "dropout_seed": [3]}
    check_call(*inputs, **options, sinks=torch.randn(2))
    check_gradients(*inputs, **options)


@pytest.mark.gpu
def test_packed():
    with torch.device("cuda"):
        check_packed([150, 0, 9], [200, 5, 70], dim=512, is_causal=True)

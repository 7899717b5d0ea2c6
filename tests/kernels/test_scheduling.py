"""The order in which workgroups take the tiles changes no result."""

import pytest
import torch

from support.checks import assert_same, random_inputs
from support.mock_hip import MI300A, PARTITION, skip_unless_buildable
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradients_of
from torch_sdpa_rocm.testing._cycle_model import time_launches

ORDERING = "order_by_length"


def results_and_gradients(query, key, value, grad, lengths, starts):
    arguments = {"query": query, "key": key, "value": value, "key_starts": starts}
    arguments |= {"key_lengths": lengths, "query_lengths": lengths}
    grads = grad, torch.zeros(grad.shape[:3])
    return [
        *attention(**arguments),
        *gradients_of(attention, grads, ["query", "key", "value"], **arguments).values(),
    ]


def check_ordered_batch():
    """More sequences than the kernel ranks at once, with ties and empty ones."""
    inputs = random_inputs(70, 5, queries=256, keys=1152, key_heads=1)
    lengths, starts = torch.randint(9, (70,)), torch.randint(3, (70,))
    tensors = *inputs, torch.randn_like(inputs[0]), lengths, starts
    assert explain(*inputs, key_lengths=lengths).kernels[0] == ORDERING
    assert ORDERING not in explain(*(t[:10] for t in inputs), key_lengths=lengths[:10]).kernels
    parts = [results_and_gradients(*(t[i : i + 10] for t in tensors)) for i in range(0, 70, 10)]
    assert_same(results_and_gradients(*tensors), map(torch.cat, zip(*parts, strict=True)))


@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
def test_a_ranked_batch_on_the_emulator(chip):
    skip_unless_buildable(chip)
    with emulate(chip) as emulation:
        check_ordered_batch()
    assert emulation.launches.count(ORDERING) == 3


def test_the_longest_sequences_go_first():
    inputs, lengths = random_inputs(4, 160, 128, 1024, key_heads=1), torch.tensor([0, 128, 0, 0])
    with emulate("gfx942") as emulation:
        timings = time_launches(emulation, lambda: attention(*inputs, lengths))
    cycles = timings["fwd_narrow_bf16_d64"].workgroup_cycles
    assert min(cycles[:160]) > max(cycles[170:])


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "is_ragged"),
    [(1, 32, 8, False), (3, 16, 2, True), (4, 6, 2, False), (3, 24, 8, True), (2, 12, 1, False)],
)
def test_heads_that_share_keys_are_dealt_in_groups(batch, heads, key_heads, is_ragged):
    query, key, value = random_inputs(batch, heads, queries=260, keys=20, key_heads=key_heads)
    options = {"key_lengths": torch.randint(1, 21, (batch,))} if is_ragged else {}
    with emulate("gfx950"):
        results = attention(query, key, value, **options)
    torch.testing.assert_close(results, attention(query, key, value, **options), atol=0.02, rtol=0)


@pytest.mark.parametrize("device", [MI300A, PARTITION])
@pytest.mark.parametrize(("heads", "key_heads"), [(12, 6), (8, 2), (7, 7)])
def test_the_count_of_xcds_changes_no_bit(hip, device, heads, key_heads):
    inputs = random_inputs(2, heads, queries=260, keys=20, key_heads=key_heads)
    tensors = *inputs, torch.randn_like(inputs[0]), None, None
    with emulate("gfx942"):
        expected = results_and_gradients(*tensors)
    with hip.standing_in(device):
        assert_same(results_and_gradients(*tensors), expected)

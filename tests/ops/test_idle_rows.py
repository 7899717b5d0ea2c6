"""Beside a mask, the tuned backward drops each sequence's last rows if they add to no gradient."""

import contextlib

import pytest
import torch

from support.checks import INF, NAN, random_inputs, with_tensors
from support.tuning import without_redoing
from torch_sdpa_rocm import attention
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of

NAMES = ["query", "key", "value"]
ROWS, KEYS = 300, 200

pytestmark = pytest.mark.sampled


def masked_call(ends, keys=KEYS, dim=64):
    """The arguments, and a gradient of the output that is 0 from each sequence's end on."""
    inputs = random_inputs(len(ends), 2, ROWS, keys, key_heads=1, dim=dim)
    arguments = dict(zip(NAMES, inputs, strict=True), bias=torch.rand(len(ends), 1, 1, keys) > 0.2)
    is_idle = torch.arange(ROWS) >= torch.tensor(ends)[:, None]
    return arguments, torch.randn_like(inputs[0]).masked_fill(is_idle[:, None, :, None], 0)


def check(backend, arguments, grads, wanted=NAMES):
    is_tuned = backend.emulated_chip and triton_version() >= (3, 7)
    with without_redoing(backend.emulation) if is_tuned else contextlib.nullcontext():
        found = gradients_of(attention, grads, wanted, **arguments)
    assert gradient_inaccuracy(found, grads, **arguments) is None
    assert not is_tuned or "bwd_trim" in backend.emulation.launches
    return found


@pytest.mark.parametrize(("keys", "dim"), [(100, 64), (KEYS, 64), (600, 128), (KEYS, 256)])
def test_rows_without_a_gradient(backend, keys, dim):
    ends = [257, 0, 70, ROWS]
    arguments, grad_output = masked_call(ends, keys, dim)
    found = check(backend, arguments, (grad_output, None))["query"]
    for rows, end in zip(found, ends, strict=True):
        assert rows[:, :end].any(-1).all() and not rows[:, end:].any()


@pytest.mark.parametrize("row", [0, 127, 254, 255, 256, ROWS - 2, ROWS - 1])
@pytest.mark.parametrize("through", ["output", "logsumexp"])
def test_one_number_in_one_head_keeps_its_row(backend, row, through):
    arguments, grad_output = masked_call([0, 0])
    grad_logsumexp = torch.zeros(grad_output.shape[:3])
    (grad_output[..., -1] if through == "output" else grad_logsumexp)[1, 1, row] = -1
    found = check(backend, arguments, (grad_output, grad_logsumexp))["query"]
    assert found.any(-1).nonzero().tolist() == [[1, 1, row]]


@pytest.mark.parametrize(
    "diagonal",
    [
        {"is_causal": True, "alignment": "bottom_right", "query_lengths": [280, ROWS]},
        {"is_causal": True, "diagonal_offsets": [-20, 2**40]},
        {"alibi_slopes": [0.1, 0.02], "alignment": "bottom_right", "key_lengths": [KEYS, 190]},
    ],
    ids=["aligned", "given", "alibi"],
)
def test_the_diagonal_stays_where_it_was(backend, diagonal):
    arguments, grad_output = masked_call([180, 130])
    check(backend, arguments | with_tensors(diagonal), (grad_output, None))


def test_a_pass_that_is_redone_at_huge_scores(backend):
    arguments, grad_output = masked_call([170, 250])
    arguments |= {"is_causal": True, "alignment": "bottom_right", "scale": 1e4}
    grads = grad_output, None
    found = gradients_of(attention, grads, NAMES, **arguments)
    assert gradient_inaccuracy(found, grads, **arguments) is None


def test_the_bias_and_the_sinks_get_their_gradients(backend):
    """The second sequence's last rows see only their sink."""
    arguments, grad_output = masked_call([140, ROWS])
    bias = torch.randn(2, 1, ROWS, KEYS)
    bias[1, :, 200:] = -INF
    arguments |= {"bias": bias, "sinks": torch.randn(2)}
    grads = grad_output, grad_output[..., 0].float()
    check(backend, arguments, grads, [*NAMES, "bias", "sinks"])


@pytest.mark.parametrize("spoiled", ["query", "grad_output"])
def test_a_nan_in_the_last_rows_still_reaches_the_keys(backend, spoiled):
    arguments, grad_output = masked_call([10, 10])
    (arguments["query"] if spoiled == "query" else grad_output)[1, 0, 290, 3] = NAN
    found = gradients_of(attention, (grad_output, None), NAMES, **arguments)["key"]
    assert found[1].isnan().any() and found[0].isfinite().all()

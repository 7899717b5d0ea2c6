"""The tuned kernels skip what a mask hides. The emulator counts their matrix instructions."""

import pytest
import torch

from support.checks import INF, NAN, check_call, check_gradients, random_inputs
from support.tuning import without_redoing
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of

NAMES = ["query", "key", "value"]
SIZE = 768

pytestmark = pytest.mark.skipif(triton_version() < (3, 7), reason="the kernels need Triton 3.7")
every_chip = pytest.mark.parametrize("chip", AMD_ARCHITECTURES)


def pytest_generate_tests(metafunc):
    if "bias_dtype" in metafunc.fixturenames:
        others = [torch.bool, torch.bfloat16, torch.float32] * metafunc.config.getoption("full")
        metafunc.parametrize("bias_dtype", [torch.float16, *others], ids=str)


def products_with(chip, bias):
    """In forward and in backward."""
    inputs = random_inputs(queries=SIZE)
    with emulate(chip, wave_order="to_barrier") as emulation, without_redoing(emulation):
        check_call(*inputs, bias=bias)
        check_gradients(*inputs, NAMES, bias=bias)
    counts = {run.kernel[:12]: run.matrix_instructions for run in emulation._stream.launches}
    return torch.tensor([counts["fwd_pingpong"], counts["bwd_one_pass"]])


def _masks():
    blocks = torch.arange(SIZE) // 256
    return {
        "padding": (blocks[None] == 0, 1 / 3),
        "hole": (blocks[None] != 1, 2 / 3),
        "documents": (blocks[:, None] == blocks, 1 / 3),
        "causal blocks": (blocks[:, None] >= blocks, 2 / 3),
    }


@every_chip
@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.parametrize("name", _masks())
@pytest.mark.sampled
def test_a_mask_costs_what_it_keeps(chip, name, is_bool):
    kept, share = _masks()[name]
    masks = [m if is_bool else torch.where(m, 0, -INF).bfloat16() for m in (kept, kept | True)]
    found, whole = (products_with(chip, mask) for mask in masks)
    # Forward multiplies one more tile of keys than it weighs.
    assert (found / whole - share).abs().max() < 0.04


@every_chip
@pytest.mark.sampled
def test_backward_skips_the_last_rows_if_they_have_no_gradient(chip):
    inputs = random_inputs(queries=SIZE)
    arguments = dict(zip(NAMES, inputs, strict=True), bias=torch.ones(SIZE, dtype=torch.bool))

    def products(rows):
        grad_output = torch.randn_like(inputs[0])
        grad_output[:, :, rows:] = 0
        with emulate(chip) as emulation, without_redoing(emulation):
            gradients_of(attention, (grad_output, None), NAMES, **arguments)
        runs = emulation._stream.launches
        return sum(run.matrix_instructions for run in runs if "one_pass" in run.kernel)

    assert 3 * products(SIZE // 3) == products(SIZE) > 0


@every_chip
@pytest.mark.parametrize("layout", ["keys", "aligned", "strided"])
@pytest.mark.sampled
def test_each_kernel_that_packs(chip, layout, bias_dtype):
    dtype = torch.float16 if bias_dtype == torch.float16 else torch.bfloat16
    inputs = random_inputs(queries=SIZE - 16, dtype=dtype)
    kept = torch.rand(SIZE - 16, SIZE - 16) > 0.3
    kept[:, 128:320], kept[:, 384:640] = False, True
    bias = torch.where(kept, torch.randn(kept.shape), -INF).to(bias_dtype)
    bias = kept if bias_dtype == torch.bool else bias
    bias = {"keys": bias[:1], "aligned": bias, "strided": bias.T.contiguous().T}[layout]
    with emulate(chip) as emulation, without_redoing(emulation):
        check_call(*inputs, bias=bias)
        check_gradients(*inputs, NAMES, bias=bias, spoils_keyless_rows=False)
    packed = {run.kernel for run in emulation._stream.launches if "pack_bias" in run.kernel}
    assert len(packed) == 2 and all(layout in name for name in packed)


@every_chip
@pytest.mark.sampled
def test_long_sequences_have_granules_of_several_cells(chip):
    inputs = random_inputs(queries=130, keys=4400)
    kept = torch.ones(130, 4400, dtype=torch.bool)
    kept[:, 70:1000], kept[:, 1030:4290], kept[64:, 4350:] = False, False, False
    with emulate(chip) as emulation, without_redoing(emulation):
        check_call(*inputs, bias=kept, key_starts=[65])
        check_gradients(*inputs, bias=kept, key_starts=[65])
        inputs = random_inputs(queries=4400, keys=130)
        check_gradients(*inputs, bias=kept.T, spoils_keyless_rows=False)


@every_chip
@pytest.mark.sampled
def test_a_nan_in_a_row_that_the_mask_hides_reaches_no_gradient(chip):
    query, key, value = random_inputs(queries=SIZE)
    kept = torch.ones(SIZE, SIZE, dtype=torch.bool).index_fill_(0, torch.tensor(300), False)
    arguments = {"query": query, "key": key, "value": value, "bias": kept}
    grads = torch.randn_like(query), None
    with emulate(chip):
        check_gradients(**arguments)
        spoiled = query.index_fill(2, torch.tensor(300), NAN)
        found = gradients_of(attention, grads, NAMES, **arguments | {"query": spoiled})
        huge = grads[0].index_fill(2, torch.tensor(300), 3e38), None
        others = gradients_of(attention, huge, NAMES, **arguments)
    assert gradient_inaccuracy(found, grads, **arguments) is None
    assert gradient_inaccuracy(others, grads, **arguments) is None


@every_chip
@pytest.mark.parametrize("low", [-3e4, -1e7, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.sampled
def test_a_finite_mask_is_added_in_fp32(chip, low):
    """Rows that it hides whole keep the scores that survive the sum, and need no second pass."""
    inputs = random_inputs(queries=SIZE)
    bias = torch.zeros(SIZE, SIZE).index_fill_(0, torch.arange(9), low)
    grads = torch.randn_like(inputs[0]).index_fill_(2, torch.arange(9), 0), None
    arguments = dict(zip(NAMES, inputs, strict=True), bias=bias)
    with emulate(chip) as emulation, without_redoing(emulation):
        output = attention(**arguments)[0]
        found = gradients_of(attention, grads, NAMES, **arguments)
    torch.testing.assert_close(output, attention(**arguments)[0], atol=0.02, rtol=0.02)
    assert gradient_inaccuracy(found, grads, **arguments) is None


def test_a_bias_whose_copy_would_be_too_large_is_read_in_place():
    inputs, bias = random_inputs(queries=12000), torch.empty(12000, 12000, dtype=torch.bfloat16)
    with emulate("gfx950"):
        assert "larger than both 256 MiB" in explain(*inputs, bias=bias).declined["tuned"]
        assert explain(*inputs, bias=bias[:1]).tier == "tuned"
        assert explain(*inputs, bias=bias.view(torch.bool)[:, ::2]).tier == "tuned"

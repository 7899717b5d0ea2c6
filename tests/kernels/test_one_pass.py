"""The tuned backward kernel for AMD chips. The suite's longer calls reach it too."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch

from support.checks import check_gradients, deterministic, random_inputs
from support.compiler_faults import plant
from support.packing import check_packed
from support.tuning import without_redoing
from torch_sdpa_rocm import attention, explain, record, varlen_attention
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import compiler, installed_triton, store
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._emulation import WAVE_ORDERS
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

TUNED = KernelSpec("bf16", 128, 128, kind="bwd_one_pass")
NAMES = ["query", "key", "value"]

pytestmark = pytest.mark.skipif(
    installed_triton.triton_version() < (3, 7), reason="the kernel needs Triton 3.7"
)
every_chip = pytest.mark.parametrize("chip", AMD_ARCHITECTURES)


def pytest_generate_tests(metafunc):
    if "spec" in metafunc.fixturenames:
        specs = [TUNED, replace(TUNED, head_dim=64, value_dim=64)]
        specs += [replace(specs[1], kind="bwd_narrow")]
        if metafunc.config.getoption("full"):
            specs += [replace(TUNED, kind="bwd_narrow")]
            specs += [replace(spec, dtype="fp16") for spec in specs]
            specs += [replace(spec, packed=True) for spec in specs]
        metafunc.parametrize("spec", specs, ids=lambda spec: spec.name)


@contextlib.contextmanager
def on_the_tuned_kernel(chip, wave_order="to_barrier"):
    with emulate(chip, wave_order=wave_order) as emulation, without_redoing(emulation):
        yield emulation


@every_chip
def test_variant(chip, spec):
    reach = 530 if spec.kind == "bwd_one_pass" else 400
    for kind in ("bwd_prepare", spec.kind, "bwd_round_dq"):
        assert audit_kernel(store.find_kernel(chip, replace(spec, kind=kind)))["problems"] == []
    sizes = {"dim": spec.head_dim, "dtype": TORCH_DTYPES[spec.dtype]}
    for order in WAVE_ORDERS:
        with on_the_tuned_kernel(chip, order) as emulation:
            if spec.packed:
                check_packed([200, 0, 1], [reach, 9, 200], gaps=(5, 30), is_causal=True, **sizes)
            else:
                inputs = random_inputs(2, 2, queries=330, keys=600, key_heads=1, **sizes)
                lengths = {"key_lengths": [600, 333], "query_lengths": [321, 130]}
                check_gradients(*inputs, **lengths, key_starts=[3, 70], is_causal=True,
                                window_left=reach, alignment="bottom_right")  # fmt: skip
        assert spec.name in emulation.launches


@pytest.mark.skipif(installed_triton.triton_version() < (3, 8), reason="3.7 spills two for gfx950")
@every_chip
def test_its_loop_spills_nothing(chip, spec):
    target = find_chip(chip)
    assembly = compiler.run_triton(spec, target, choose_tiles(spec, target)).asm["amdgcn"]
    blocks = re.split(r"\n(?=\.LBB\d+_\d+:|; %bb\.)", assembly)
    loops = "".join(block for block in blocks if re.search("in Loop|Loop Header", block[:300]))
    assert "buffer_atomic_add" in loops and "scratch_" not in loops


@every_chip
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "alignment": "top_left"},
        {"is_causal": True, "alignment": "bottom_right"},
        {"is_causal": True, "diagonal_offsets": [-200, 77]},
        {"window_left": 40, "window_right": 9, "alignment": "top_left"},
        {"window_left": 0, "window_right": 300, "diagonal_offsets": [500, -3]},
        {"key_starts": [256, 549], "key_lengths": [512, 550], "query_lengths": [256, 257]},
        {"key_lengths": [0, 550], "query_lengths": [300, 1]},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_masks(chip, options):
    inputs = random_inputs(2, 3, queries=300, keys=550, key_heads=1)
    with on_the_tuned_kernel(chip):
        check_gradients(*inputs, **options)


@every_chip
@pytest.mark.parametrize("dim", [64, 128])
def test_without_aiter_both_passes_of_a_training_step_are_tuned(chip, dim):
    inputs = [tensor.requires_grad_() for tensor in random_inputs(2, queries=140, dim=dim)]
    lengths, offsets = torch.tensor([140, 33]), torch.tensor([0, 140, 280])
    tokens = [tensor.transpose(1, 2).flatten(0, 1) for tensor in inputs]
    with on_the_tuned_kernel(chip), record() as passes:
        for output, _ in (
            attention(*inputs, lengths, lengths),
            varlen_attention(*tokens, offsets, offsets, 140, 140, is_causal=True),
            attention(*inputs, is_causal=True, window_left=63),
        ):
            output.backward(torch.randn_like(output))
    assert [(run.direction, run.tier) for run in passes] == [("forward", "tuned")] * 3 + [
        ("backward", "tuned")
    ] * 3


@every_chip
def test_padded_keys_get_no_weight_when_all_scores_are_far_below_zero(chip):
    query, key, value = random_inputs(queries=130, keys=600)
    with on_the_tuned_kernel(chip):
        check_gradients(query / 4 + 4, key / 4 - 4, value, key_starts=[5], key_lengths=[570])


@every_chip
def test_a_nan_reaches_its_own_heads_gradients_and_no_others(chip):
    """gfx942 rounds by hand, and this one's payload would carry into its sign."""
    inputs = dict(zip(NAMES, random_inputs(2, 2, queries=130), strict=True))
    grads = torch.randn_like(inputs["query"]), torch.randn(2, 2, 130)
    grads[1].view(torch.int32)[0, 1, 129] = 0x7FFFFFFF
    with on_the_tuned_kernel(chip):
        found = gradients_of(attention, grads, NAMES, **inputs)
    assert found["query"].isnan().any(-1).nonzero().tolist() == [[0, 1, 129]]
    assert found["key"].isnan().all(-1).all(-1).tolist() == [[False, True], [False, False]]
    assert not found["value"].isnan().any()


@every_chip
def test_rows_that_span_over_4_gib(chip):
    compact = random_inputs(1, 2, queries=1100, keys=520, key_heads=1, dim=128)
    memory = torch.empty(1100, 2**21, dtype=torch.bfloat16)  # Untouched pages take no room.
    query, grad = (
        memory[:, first : first + 256].view(1, 1100, 2, 128).transpose(1, 2) for first in (0, 256)
    )
    query[:], grad[:] = compact[0], torch.randn_like(compact[0])
    inputs = dict(zip(NAMES, (query, *compact[1:]), strict=True))
    with on_the_tuned_kernel(chip, "lockstep"):
        found = gradients_of(attention, (grad, None), NAMES, **inputs)
    assert gradient_inaccuracy(found, (grad, None), **inputs) is None


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"queries": 129}, None),
        ({"queries": 65, "keys": 128}, None),
        ({"queries": 128, "keys": 129}, "Sq up to 128"),
        ({"queries": 129, "keys": 32}, "Sk up to 32"),
        ({"queries": 129, "dim": 100}, "takes D/Dv 32/32 to 128/128 in steps of 8, got 100/100"),
        ({"queries": 129, "dtype": torch.float32}, "takes no fp32"),
    ],
    ids=str,
)
def test_which_calls_it_serves(sizes, reason):
    inputs = [tensor.requires_grad_() for tensor in random_inputs(**sizes)]
    with emulate("gfx942"):
        backward = explain(*inputs).backward
    assert reason in backward.declined["tuned"] if reason else backward.tier == "tuned"


def test_deterministic_mode_keeps_the_portable_kernels():
    with emulate("gfx942") as emulation, deterministic():
        check_gradients(*random_inputs(queries=130))
    assert emulation.launches[1:] == ["bwd_dq_bf16_d64", "bwd_dkdv_bf16_d64"]


@every_chip
@pytest.mark.sampled
def test_wide_heads_add_nothing_by_atomics_and_so_stay_tuned(chip):
    inputs = random_inputs(1, 2, queries=200, key_heads=1, dim=192, value_dim=128)
    with on_the_tuned_kernel(chip) as emulation, deterministic():
        check_gradients(*inputs, is_causal=True, diagonal_offsets=[-20])
    assert emulation.launches[2:4] == [f"bwd_wide_{x}_bf16_d192_dv128" for x in ("dkdv", "dq")]


@every_chip
@pytest.mark.sampled
def test_with_few_keys_dq_is_stored_and_cleared_where_no_key_is_seen(chip):
    inputs = random_inputs(3, 2, queries=400, keys=77, key_heads=1)
    options = {"key_lengths": [77, 0, 40], "query_lengths": [400, 400, 129]}
    options |= {"diagonal_offsets": [-150, 0, 0], "is_causal": True, "window_left": 20}
    with on_the_tuned_kernel(chip) as emulation, deterministic():  # It fills new tensors with NaN.
        check_gradients(*inputs, **options)
    assert "bwd_few_keys_bf16_d64" in emulation.launches


def test_it_yields_to_ir_that_it_cannot_reorder(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    fault = (
        "from torch_sdpa_rocm.generator.amd_passes.interleaving import ROLES; del ROLES['atomic']"
    )
    plant(monkeypatch, tmp_path, fault)
    native.clear_plans()
    with emulate("gfx942") as emulation, pytest.warns(UserWarning, match="can be moved"):
        check_gradients(*random_inputs(queries=130))
    native.clear_plans()
    assert emulation.launches[1:] == ["bwd_dq_bf16_d64", "bwd_dkdv_bf16_d64"]

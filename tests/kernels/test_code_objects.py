"""Each variant of the compiled kernel: what its code holds, and that it runs on the emulator."""

import dataclasses
import itertools
import json
import re
from dataclasses import replace

import pytest
import torch

from support.checks import check_call, random_inputs
from support.mock_hip import skip_unless_buildable
from support.tuning import NEVER, tuned_from
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator.compiler import run_triton, to_kernel
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.generator.spec import (
    BIAS_LAYOUTS,
    DTYPES,
    KernelSpec,
)
from torch_sdpa_rocm.generator.store import find_kernel, kernel_for_dispatcher
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.kernels.registry import SCORINGS
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

MATRIX_INSTRUCTION = {"gfx942": "v_mfma", "gfx950": "v_mfma", "gfx1250": "v_wmma"}
LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10, "gfx1250": 320 << 10}
ELF_MACHINE = {"gfx942": 0x4C, "gfx950": 0x4F, "gfx1250": 0x49}

HOT = [KernelSpec(dtype, dim, dim) for dtype in ("bf16", "fp16") for dim in (64, 128)]
# The kernel that needs most of the chip, for each of the other rows of a tile table.
HEAVY = [
    KernelSpec(dtype, dim, dim, "softcap", "fp32", layout)
    for dtype, layout in (("bf16", "strided"), ("fp32", "aligned"))
    for dim in (64, 128, 256)
] + [KernelSpec("bf16", 256, 256)]


def every_variant(dtype, dim):
    yield from (KernelSpec(dtype, dim, dim, scoring) for scoring in SCORINGS)
    for scoring, bias, layout in itertools.product(SCORINGS, ("bool", dtype, "fp32"), BIAS_LAYOUTS):
        if scoring != "folded" or bias == "bool":
            yield KernelSpec(dtype, dim, dim, scoring, bias, layout)


def pytest_generate_tests(metafunc):
    if "trained" in metafunc.fixturenames:
        specs = HOT[:2]
        if metafunc.config.getoption("full"):
            specs = HOT + [replace(spec, dropout=True) for spec in HEAVY]
        metafunc.parametrize("trained", specs, ids=lambda spec: spec.name)
    if "spec" not in metafunc.fixturenames:
        return
    specs = HOT + HEAVY
    if metafunc.config.getoption("full"):
        for dtype, dims in itertools.product(DTYPES, [(1, 3), (20, 20), (96, 96), (192, 128)]):
            specs.append(KernelSpec(dtype, *dims))
        if "amd" in metafunc.function.__name__:
            specs += [
                variant for spec in HOT for variant in every_variant(spec.dtype, spec.head_dim)
            ]
    metafunc.parametrize("spec", list(dict.fromkeys(specs)), ids=lambda spec: spec.name)


def build(architecture, spec):
    skip_unless_buildable(architecture)
    target = find_chip(architecture)
    tiles = choose_tiles(spec, target)
    compiled = run_triton(spec, target, tiles)
    return to_kernel(compiled, spec, target, tiles), compiled.asm


def check_on_the_emulator(kernel, spec):
    """Makes a call that needs this variant, with interior, edge and padded tiles."""
    queries, keys = 70, 161 if spec.bias_layout == "strided" else 160
    dims = {"dim": spec.head_dim, "value_dim": spec.value_dim}
    inputs = random_inputs(2, 1, queries, keys, dtype=TORCH_DTYPES[spec.dtype], **dims)
    options = {"folded": {}, "scaled": {"scale": -0.1}, "softcap": {"softcap": 5.0}}[spec.scoring]
    if spec.bias_dtype != "none":
        bias = torch.randn(2, 1, 1 if spec.bias_layout == "keys" else queries, keys)
        options["bias"] = (
            bias > -1 if spec.bias_dtype == "bool" else bias.to(TORCH_DTYPES[spec.bias_dtype])
        )

    def hand_over(architecture, wanted):
        assert KernelSpec(**json.loads(wanted)) == spec
        return kernel

    native.clear_plans()
    native.set_kernel_source(hand_over)
    try:
        with emulate(kernel.architecture, wave_order="to_barrier") as chip, tuned_from(NEVER):
            check_call(*inputs, key_lengths=[keys, 77], query_lengths=[41, 70], **options)
    finally:
        native.set_kernel_source(kernel_for_dispatcher)
    assert chip.launches == [spec.name] * 2


@pytest.mark.parametrize("architecture", AMD_ARCHITECTURES)
@pytest.mark.sampled
def test_amd_kernel(architecture, spec):
    kernel, stages = build(architecture, spec)
    assembly = stages["amdgcn"]

    def note(name):
        return int(re.search(rf"\.{name}: +(\d+)", assembly)[1])

    assert kernel.code[:4] == b"\x7fELF" and kernel.code[48] == ELF_MACHINE[architecture]
    audit = audit_kernel(kernel)
    assert audit["problems"] == []
    assert audit["vector_registers"] == note("vgpr_count")
    assert audit["vector_spills"] == note("vgpr_spill_count")
    assert audit["scalar_spills"] == note("sgpr_spill_count")
    # The compiler's figure leaves out the LDS, which is allotted at launch.
    assert 0 < audit["waves_per_simd"] <= int(re.search(r"Occupancy: (\d+)", assembly)[1])
    assert all(
        name.startswith(MATRIX_INSTRUCTION[architecture]) for name in audit["matrix_instructions"]
    )
    products = {name.rpartition("_")[2] for name in audit["matrix_instructions"]}
    if (architecture, spec.dtype) == ("gfx1250", "fp32") and triton_version() < (3, 8):
        assert products == set()  # This compiler multiplies fp32 on the vector unit there.
    else:
        assert products == {spec.dtype.replace("fp", "f")}
    assert kernel.shared_bytes + note("group_segment_fixed_size") <= LDS_BYTES[architecture]
    assert kernel.threads == note("max_flat_workgroup_size")

    declared = re.findall(r"\.size: +(\d+)\n +\.value_kind: +(?:by_value|global_buffer)", assembly)
    assert [int(size) for size in declared] == [size for _, size in kernel.parameters]

    if spec.dtype != "fp32" and max(spec.head_dim, spec.value_dim) <= 128:
        assert (note("vgpr_spill_count"), note("private_segment_fixed_size")) == (0, 0)
    if spec in HOT:
        # Each wave owns whole rows, so the softmax and its weights stay out of LDS.
        if architecture != "gfx1250":
            assert set(re.findall(r"amd_mfma<.*warpsPerCTA = \[\d+, (\d+)\]", stages["ttgir"])) == {
                "1"
            }
        # Older compilers park a few scalars in spare vector lanes.
        assert note("sgpr_spill_count") == 0 or triton_version() < (3, 9)
    check_on_the_emulator(kernel, spec)


@pytest.mark.parametrize(
    ("architecture", "shared_kib", "instruction"),
    [("sm_90", 227, "wgmma"), ("sm_86", 99, "mma.sync")],
)
@pytest.mark.sampled
def test_nvidia_kernel(architecture, shared_kib, instruction, spec):
    kernel, stages = build(architecture, spec)
    assert kernel.shared_bytes <= shared_kib << 10
    assert (instruction in stages["ptx"]) == (spec.dtype != "fp32")
    assert "tf32" not in stages["ptx"]
    assert len(re.findall(rf"\.param .* {spec.name}_param_", stages["ptx"])) == len(
        kernel.parameters
    )


@pytest.mark.parametrize("architecture", [*AMD_ARCHITECTURES, "sm_90", "sm_86"])
def test_backward_kernels(architecture, trained):
    """Building one fails if it does not fit the chip's shared memory."""
    skip_unless_buildable(architecture)
    has_bias_gradient = trained.bias_dtype not in ("none", "bool")
    # The other kinds are parts of these.
    for kind in ["bwd_dq", "bwd_lse", "bwd_dkdv"] + ["bwd_dbias"] * has_bias_gradient:
        kernel = find_kernel(architecture, dataclasses.replace(trained, kind=kind))
        if architecture in AMD_ARCHITECTURES:
            audit = audit_kernel(kernel)
            assert audit["problems"] == []
            assert trained not in HOT or audit["scratch_bytes"] == 0

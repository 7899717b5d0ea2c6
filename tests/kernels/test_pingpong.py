"""The tuned forward kernel for AMD chips. The suite's longer calls reach it too."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from support.checks import INF, assert_same, check_call, random_inputs
from support.compiler_faults import plant
from support.packing import check_packed
from support.tuning import NEVER, tuned_from
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import compiler, installed_triton, store, triton_compat
from torch_sdpa_rocm.generator.amd_passes import pingpong_hints
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._emulation import WAVE_ORDERS
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

TUNED = KernelSpec("bf16", 128, 128, kind="fwd_pingpong")

pytestmark = pytest.mark.skipif(
    installed_triton.triton_version() < (3, 7), reason="the kernel needs Triton 3.7"
)
every_chip = pytest.mark.parametrize("chip", AMD_ARCHITECTURES)


def pytest_generate_tests(metafunc):
    if "spec" in metafunc.fixturenames:
        specs = [TUNED, replace(TUNED, head_dim=64, value_dim=64)]
        specs += [replace(spec, kind="fwd_narrow") for spec in specs]
        if metafunc.config.getoption("full"):
            specs += [replace(spec, dtype="fp16") for spec in specs]
            specs += [replace(spec, packed=True) for spec in specs]
        metafunc.parametrize("spec", specs, ids=lambda spec: spec.name)


@every_chip
def test_variant(chip, spec):
    audit = audit_kernel(store.find_kernel(chip, spec))
    assert (audit["problems"], audit["vector_spills"], audit["scratch_bytes"]) == ([], 0, 0)
    sizes = {"dim": spec.head_dim, "dtype": TORCH_DTYPES[spec.dtype]}
    reach = 700 if spec.kind == "fwd_pingpong" else 400
    for order in WAVE_ORDERS:
        with emulate(chip, wave_order=order) as emulation:
            if spec.packed:
                check_packed([300, 0, 1], [reach, 9, 200], gaps=(5, 30), is_causal=True, **sizes)
            else:
                inputs = random_inputs(2, queries=300, keys=900, **sizes)
                lengths = {"key_lengths": [900, 333], "query_lengths": [290, 130]}
                check_call(*inputs, **lengths, key_starts=[3, 70], is_causal=True, window_left=reach,
                           alignment="bottom_right")  # fmt: skip
        assert emulation.launches[0] == spec.name


@every_chip
def test_keys_that_span_over_4_gib(chip):
    query, *compact = random_inputs(queries=130, keys=1100, dim=128)
    memory = torch.empty(1100, 2**21, dtype=torch.bfloat16)  # Untouched pages take no room.
    key, value = (memory[None, None, :, first : first + 128] for first in (0, 128))
    key[:], value[:] = compact
    with emulate(chip) as emulation:
        assert_same(attention(query, key, value), attention(query, *compact))
    assert emulation.launches == [TUNED.name] * 2


@every_chip
def test_the_portable_kernel_can_take_its_place(chip):
    inputs = random_inputs(2, queries=300, keys=400, dim=128)
    with emulate(chip, wave_order="to_barrier") as emulation, tuned_from(NEVER):
        check_call(*inputs, key_lengths=[400, 333], is_causal=True, alignment="bottom_right")
    assert emulation.launches[0] == "fwd_bf16_d128"


@every_chip
@pytest.mark.parametrize("step", [-3, 0.01, 0.05, 3])
def test_scores_that_climb_along_the_keys(chip, step):
    """The kernel rescales only once the maximum has grown by 5.5: never, now and then or always."""
    query, key, value = random_inputs(queries=130, keys=600, dim=128)
    query[..., 0], key[..., 0] = torch.linspace(0, 8, 130), torch.arange(600) * step
    with emulate(chip) as emulation:
        check_call(query, key, value, scale=0.125)
    assert emulation.launches == [TUNED.name] * 2


@every_chip
@pytest.mark.sampled
def test_the_cap_leaves_no_offset_in_the_logsumexp(chip):
    """The loop's logits are too low by the cap, and a sink's is not."""
    query, key, value = random_inputs(2, queries=130, keys=600)
    query[:, :, :40] *= 1000  # The tanh of these is 1 or -1.
    with emulate(chip) as emulation:
        for softcap, sink in ((128.0, 5.0), (30.0, 31.0), (1 / 128, -INF)):
            sinks = torch.full(query.shape[1:2], sink)
            check_call(query, key, value, key_lengths=[600, 0], softcap=softcap, sinks=sinks)
    assert set(emulation.launches) == {"fwd_pingpong_bf16_d64_softcap"}


@pytest.mark.parametrize(
    ("sizes", "options", "kernel"),
    [
        ({"queries": 129, "keys": 513}, {}, "fwd_pingpong_bf16_d64"),
        ({"queries": 129, "keys": 512}, {}, "fwd_narrow_bf16_d64"),
        ({"queries": 128, "keys": 513}, {}, "fwd_narrow_bf16_d64"),
        ({"queries": 600}, {"window_left": 511, "is_causal": True}, "fwd_narrow_bf16_d64"),
        ({"queries": 64}, {}, "fwd_bf16_d64"),
        ({"queries": 129, "dim": 100}, {}, "fwd_bf16_d100"),
        ({"queries": 129, "value_dim": 128}, {}, "fwd_bf16_d64_dv128"),
        ({"queries": 129, "dtype": torch.float32}, {}, "fwd_fp32_d64"),
        ({"queries": 129}, {"softcap": 129.0}, "fwd_bf16_d64_softcap"),
    ],
    ids=str,
)
def test_which_calls_it_serves(sizes, options, kernel):
    with emulate("gfx950"):
        assert explain(*random_inputs(**sizes), **options).kernels == [kernel]


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    native.clear_plans()
    yield
    native.clear_plans()


def check_that_it_yields(reason):
    inputs = random_inputs(queries=200, keys=600)
    with emulate("gfx942") as emulation:
        with pytest.warns(UserWarning, match=f"(?s){reason}.*portable kernels"):
            check_call(*inputs)
        assert emulation.launches == explain(*inputs).kernels * 2 == ["fwd_bf16_d64"] * 2


@pytest.mark.parametrize("version", [(3, 6), (3, 10)])
def test_it_yields_on_another_triton(nothing_built, monkeypatch, version):
    monkeypatch.setattr(installed_triton, "triton_version", lambda: version)
    check_that_it_yields("builds on Triton 3.7 to 3.9")


def test_it_yields_if_triton_drops_its_stages(nothing_built, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "amd.passes.ttgpuir.add_warp_pipeline = lambda passes: None")
    check_that_it_yields("does not have a loop that is split into stages")


def test_it_yields_if_the_compiler_aborts(nothing_built, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, "before_llvm(lambda ir, options: 'pingpong' in ir and abort())")
    check_that_it_yields("crashed with 'Aborted'.*LLVM ERROR")


def test_a_failed_build_fails_any_test_that_does_not_expect_it(
    nothing_built, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "HIPBackend.make_llir = None")
    with emulate("gfx942"), pytest.raises(UserWarning, match="cannot build fwd_pingpong"):
        attention(*random_inputs(queries=200, keys=600))


@pytest.mark.parametrize("change", [{"stages": 2}, {"rows": 512}], ids=str)
def test_it_refuses_tiles_that_it_is_not_written_for(change):
    target = find_chip("gfx950")
    with pytest.raises(triton.CompilationError):
        compiler.run_triton(TUNED, target, replace(choose_tiles(TUNED, target), **change))


def test_its_hints_leave_other_threads_alone(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")

    @triton.jit
    def bystander(pointer):
        tl.store(pointer, 1.0)

    source = triton.compiler.ASTSource(bystander, {"pointer": "*fp32"})
    build = partial(
        triton.compile, source, GPUTarget("hip", "gfx942", 64), {"enable_fp_fusion": True}
    )
    hints = triton_compat.rewriting("llir", partial(pingpong_hints.with_hints, C=None))
    with hints, ThreadPoolExecutor() as pool:
        assert pool.submit(build).result().asm["hsaco"]
        with pytest.raises(triton.TritonError):
            build()
    assert triton.knobs.runtime.add_stages_inspection_hook is None


def test_the_emulator_would_notice_a_wait_too_few(nothing_built, monkeypatch, tmp_path):
    careless = "before_llvm(lambda ir, _: ir.replace('tensorcnt(i16 2)', 'tensorcnt(i16 6)'))"
    plant(monkeypatch, tmp_path, careless)
    with emulate("gfx1250", wave_order="to_barrier"), pytest.raises(RuntimeError, match="the copy"):
        attention(*random_inputs(queries=200, keys=600))

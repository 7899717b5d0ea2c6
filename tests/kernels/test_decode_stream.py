"""AMD's tuned decode kernels: their variants, the edges of their loops, and which calls they take."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.modelled import decode as modelled
from support.checks import assert_accurate, check_call, random_inputs
from support.mock_hip import skip_unless_buildable
from support.pages import check_paged, paginate
from support.steps import check_step
from torch_sdpa_rocm import explain, paged_attention
from torch_sdpa_rocm.generator.amd_passes import decode_hints
from torch_sdpa_rocm.generator.installed_triton import triton_version, why_not_buildable
from torch_sdpa_rocm.generator.spec import FP8_DTYPES, KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.testing import _emulator, emulate
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._emulation import standing_in
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

STREAM, FEW_HEADS, COMBINE = "decode_stream", "decode_few_heads", "decode_combine_rows"
BOTTOM_RIGHT = {"is_causal": True, "alignment": "bottom_right"}


@pytest.fixture(params=AMD_ARCHITECTURES)
def chip(request):
    skip_unless_buildable(request.param)
    if reason := why_not_buildable(KernelSpec("bf16", 128, 128, kind=STREAM)):
        pytest.skip(reason)
    return request.param


def kinds_of(names):
    return {name.partition("_bf16")[0].partition("_fp16")[0] for name in names}


@contextlib.contextmanager
def running(chip, *kinds, parts=1):
    """On one of so many parts of the chip."""
    device = _emulator.device_for_share(_emulator.DEVICES.index(chip), parts)
    with standing_in(device, "to_barrier") as emulation:
        yield
    assert kinds_of(emulation.launches) == set(kinds)


def own_fp8(chip):
    return TORCH_DTYPES[find_chip(chip).native_fp8]


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (3, 5), (7, 2), (16, 1)])
@pytest.mark.sampled
def test_groups_and_the_edges_of_runs_steps_and_turns(chip, group, queries):
    lengths = [0, 1, 15, 16, 17, 31, 32, 33, 127, 128, 129, 400]
    inputs = random_inputs(len(lengths), 2 * group, queries, 400, key_heads=2, dim=128)
    with running(chip, STREAM, COMBINE):
        check_call(*inputs, key_lengths=lengths, **BOTTOM_RIGHT)
        check_paged(*inputs, 48, key_lengths=lengths, window_left=200)


@pytest.mark.parametrize(
    ("dims", "dtype", "is_fp8"),
    [
        ((64, 64), torch.bfloat16, True),
        ((80, 80), torch.float16, False),
        ((112, 112), torch.float16, True),
        ((192, 128), torch.bfloat16, False),
        ((208, 208), torch.bfloat16, True),
        ((256, 256), torch.bfloat16, False),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_head_sizes(chip, dims, dtype, is_fp8):
    inputs = random_inputs(2, 4, 2, 300, key_heads=2, dim=dims[0], value_dim=dims[1], dtype=dtype)
    with running(chip, STREAM, COMBINE):
        check_paged(*inputs, 16, own_fp8(chip) if is_fp8 else None, key_lengths=[300, 45])


@pytest.mark.parametrize("keys", [700, 1500])
@pytest.mark.sampled
def test_a_step_with_all_that_acts_on_the_scores(chip, keys):
    options = {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4) / 64, "softcap": 20.0}
    options |= {"key_scale": [0.5, 2.0], "value_scale": [4.0], "window_left": keys - 150}
    with running(chip, "plan_step", STREAM if keys < 1024 else FEW_HEADS, COMBINE):
        check_step([1, 0, 3, 8], [keys, 9, 2, 333], cache=own_fp8(chip), padding=(1, 2), **options)


def test_a_split_that_outlasts_one_look_at_the_table(chip):
    """Missing pages lie in the first and last runs of a look, and in each wave's steps."""
    lengths, keys = torch.tensor([8500, 4097, 4096, 2049, 2048, 1, 0]), 8500
    query, key, value = random_inputs(len(lengths), 2, 1, keys, key_heads=1, dim=128)
    *caches, table = paginate(key, value, lengths, 16)
    is_kept = torch.ones(len(lengths), 1, 1, keys, dtype=torch.bool)
    for entry in (0, 3, 4, 7, 127, 128, 255, 256, 531):
        table[0, entry], is_kept[0, ..., 16 * entry : 16 * entry + 16] = -1, False
    with running(chip, STREAM, parts=512):
        results = paged_attention(query, *caches, table, lengths)
    assert_accurate(results, query, key, value, key_lengths=lengths, bias=is_kept)


@pytest.mark.parametrize(("kind", "dim", "keys"), [(FEW_HEADS, 128, 19000), (STREAM, 256, 4500)])
@pytest.mark.sampled
def test_more_splits_than_are_combined_at_once(chip, kind, dim, keys):
    """The last keys have the largest scores, so all that came before is rescaled."""
    query, key, value = random_inputs(1, 2, 1, keys, key_heads=1, dim=dim)
    key[:, :, -100:] *= 3
    with running(chip, kind, COMBINE):
        check_paged(query, key, value, key_lengths=[keys])


def test_which_calls_take_them(chip):
    def kind(batch=1, heads=4, queries=1, keys=1024, dim=128, stride=None, **options):
        query = torch.empty(batch, heads, queries, dim, dtype=torch.bfloat16)
        strides = 0, 0, dim if stride is None else stride, 1
        cache = torch.empty_strided((batch, 1, keys, dim), strides, dtype=torch.bfloat16)
        with emulate(chip):
            return kinds_of(explain(query, cache, cache, **options).kernels[:1]).pop()

    assert kind() == kind(batch=32) == kind(heads=16) == kind(queries=4) == FEW_HEADS
    assert kind(batch=39) == kind(keys=1023) == kind(dim=144) == STREAM
    assert kind(heads=17) == kind(queries=5) == kind(dim=72) == "decode"
    assert kind(bias=torch.zeros(1024)) == kind(stride=0) == "decode"
    assert kind(keys=65, stride=2**21 + 8) == "decode"  # Its offsets have 32 bits.


def test_only_a_barrier_that_parts_no_write_from_a_read_is_dropped():
    barrier = "  tail call void @llvm.amdgcn.s.barrier(), !dbg !1\n"
    write, read = "  store i32 0, ptr addrspace(3) %1\n", "  %2 = load i32, ptr addrspace(3) %3\n"
    assert decode_hints._without_barrier(barrier + write + read) == write + read
    for needed in (
        write + barrier + read,
        barrier + write + barrier + read,
        barrier + read + write,
    ):
        assert decode_hints._without_barrier(needed) == needed


def specs_to_audit(chip, is_full):
    plain = KernelSpec("bf16", 128, 128, "scaled", kind=STREAM, pages="bf16", rows=16)
    yield from (plain, replace(plain, kind=FEW_HEADS), KernelSpec("bf16", 128, 128, kind=COMBINE))
    if is_full:
        busiest = replace(plain, scoring="softcap", alibi=True, packed=True)
        dims = (64, 64), (128, 128), (192, 128), (256, 256)
        for (dim, value_dim), cache in itertools.product(dims, ("bf16", *FP8_DTYPES)):
            yield replace(busiest, head_dim=dim, value_dim=value_dim, pages=cache)
        yield replace(busiest, kind=FEW_HEADS, pages=find_chip(chip).native_fp8)
        for dim in (64, 256):
            yield KernelSpec("fp16", dim, dim, kind=COMBINE, packed=True)


def test_the_audit_is_clean_and_no_vector_register_spills(chip, request):
    """Older compilers do spill with another chip's fp8, and 3.7 with gfx1250's own at D 256."""
    spilling = []
    for spec in specs_to_audit(chip, request.config.getoption("full")):
        audit = audit_kernel(find_kernel(chip, spec))
        assert audit["problems"] == [], spec.name
        is_foreign = spec.pages in FP8_DTYPES and spec.pages != find_chip(chip).native_fp8
        is_tightest = (chip, spec.head_dim, spec.pages) == ("gfx1250", 256, "e4m3fn")
        fits_from = (3, 9) if is_foreign else (3, 8) if is_tightest else (3, 7)
        if audit["scratch_bytes"] and triton_version() >= fits_from:
            spilling.append(spec.name)
    assert spilling == []


@pytest.mark.sampled
def test_the_model_charges_a_stream_what_the_benchmark_says_hbm_takes(chip):
    workload = modelled.BY_NAME["decode-b1-64k"]
    figure = modelled.model(workload, "pages", chip)
    seconds = sum(figure.main.seconds.values()) - figure.main.seconds["launch"]
    assert seconds == pytest.approx(1.02 * figure.work / modelled.HBM[chip] / 1e12, rel=0.02)

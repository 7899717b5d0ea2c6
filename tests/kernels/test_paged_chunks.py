"""The tuned forward kernel for AMD chips, reading its keys and values from pages."""

import contextlib
from dataclasses import replace

import pytest
import torch

from support.checks import NAN, assert_same, random_inputs
from support.launch_check import checking_launches
from support.pages import check_paged
from support.steps import assert_call_accurate, make_step
from support.tuning import tuned_from
from torch_sdpa_rocm import paged_attention
from torch_sdpa_rocm.generator import installed_triton, store
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.kernels.registry import KINDS
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

pytestmark = [
    pytest.mark.skipif(
        installed_triton.triton_version() < (3, 7), reason="the kernel needs Triton 3.7"
    ),
    pytest.mark.parametrize("chip", AMD_ARCHITECTURES),
]
STEP = KernelSpec("bf16", 128, 128, kind="fwd_pingpong", packed=True, pages="bf16")
SMALL = replace(STEP, small_pages=True)
FP8 = [replace(STEP, pages=pages) for pages in ("e4m3fn", "e4m3fnuz")]
# The second spans two tiles of rows, and the last has fewer keys than rows.
ROWS, LENGTHS = [1, 270, 0, 17, 40], [90, 811, 40, 600, 21]


def pytest_generate_tests(metafunc):
    if "variant" not in metafunc.fixturenames:
        return
    narrow = replace(STEP, kind="fwd_narrow", head_dim=64, value_dim=64)
    specs = [
        narrow,
        replace(FP8[0], dtype="fp16", head_dim=72, value_dim=72, alibi=True),
        replace(STEP, head_dim=256, value_dim=256, scoring="softcap"),
        replace(SMALL, head_dim=192, pages="e4m3fnuz", scoring="scaled"),
    ]
    if metafunc.config.getoption("full"):
        # One head size for each row of the tile tables, with each way of reading pages.
        sizes = [("fwd_narrow", dim, dim) for dim in (40, 128)] + [("fwd_pingpong", 192, 128)]
        sizes += [("fwd_pingpong", dim, dim) for dim in (64, 88, 128, 136, 192, 256)]
        specs += [
            replace(spec, kind=kind, head_dim=head_dim, value_dim=value_dim)
            for spec in (STEP, replace(STEP, scoring="softcap", alibi=True), SMALL, *FP8)
            for kind, head_dim, value_dim in sizes
        ]
    metafunc.parametrize("variant", dict.fromkeys(specs), ids=lambda spec: spec.name)


@contextlib.contextmanager
def running(chip, spec):
    """With the checks for races and waits. Calls this small would be left to the decode kernels."""
    with emulate(chip, wave_order="to_barrier") as emulation, tuned_from(0):
        with checking_launches(emulation, False):
            yield
        chunks = [run for run in emulation._stream.launches if run.kernel.startswith("fwd")]
    assert {run.kernel for run in chunks} == {spec.name}
    assert any(run.matrix_instructions for run in chunks)


def step_for(spec, rows=ROWS, lengths=LENGTHS, **options):
    """Whatever no row sees is NaN or junk."""
    usual = {
        "heads": (2, 2),
        "dims": (spec.head_dim, spec.value_dim),
        "dtype": TORCH_DTYPES[spec.dtype],
        "cache": TORCH_DTYPES[spec.pages],
        "page_size": 5 if spec.small_pages else 16,
    }
    usual |= {"folded": {}, "scaled": {"scale": -0.1}, "softcap": {"softcap": 20.0}}[spec.scoring]
    if spec.alibi:
        usual["alibi_slopes"] = torch.rand(len(rows), 2) / 8
    return make_step(rows, lengths, **usual | options)


def check(chip, spec, call, dense, is_kept=None):
    with running(chip, spec):
        results = paged_attention(**call)
    assert_call_accurate(results, call, dense, is_kept=is_kept)
    return results


@pytest.mark.sampled
def test_variant(chip, variant):
    assert audit_kernel(store.find_kernel(chip, variant))["problems"] == []
    reach = 300 if KINDS[variant.kind].tuned.most_visible else 530
    options = {"sinks": torch.randn(2), "key_scale": [0.5, 2.0], "value_scale": [4.0]}
    call, dense = step_for(variant, window_left=reach, padding=(3, 20), **options)
    is_kept, size = torch.ones(len(ROWS), max(LENGTHS), dtype=torch.bool), call["key_cache"].size(2)
    call["block_table"][3, 400 // size] = -1
    is_kept[3, 400 : 400 + size] = False
    check(chip, variant, call, dense, is_kept)


@pytest.mark.sampled
@pytest.mark.parametrize("spec", [STEP, SMALL, *FP8], ids=lambda spec: spec.name)
def test_it_spills_nothing(chip, spec):
    audit = audit_kernel(store.find_kernel(chip, spec))
    # There, Triton 3.7 spills one register when K and V go through registers.
    may_spill = (chip, installed_triton.triton_version()) == ("gfx1250", (3, 7)) and spec != STEP
    assert audit["problems"] == [] and audit["vector_spills"] <= may_spill


@pytest.mark.sampled
@pytest.mark.parametrize("page_size", [1, 8, 16, 24, 48, 64, 528])
def test_page_sizes(chip, page_size):
    spec = SMALL if page_size % 16 else STEP
    check(chip, spec, *step_for(spec, page_size=page_size, heads=(4, 2), window_left=523))


@pytest.mark.sampled
def test_padded_queries(chip):
    inputs = random_inputs(3, queries=260, keys=700, dim=128)
    with running(chip, replace(STEP, packed=False)):
        check_paged(*inputs, key_lengths=[700, 0, 333], query_lengths=[260, 9, 100])


@pytest.mark.parametrize("spec", [STEP, SMALL], ids=lambda spec: spec.name)
def test_no_slot_is_read_that_no_row_sees(chip, spec):
    """Each place in a run is the window's first once, and once the sequence's last."""
    lengths = [600 + 13 * number for number in range(16)]
    check(chip, spec, *step_for(spec, [130] + [17] * 15, lengths, heads=(1, 1), window_left=520))


@pytest.mark.parametrize("spec", [STEP, SMALL], ids=lambda spec: spec.name)
def test_missing_pages_are_hidden(chip, spec):
    """At both ends, in the interior, far down a long row of the table, and all of a sequence's."""
    lengths = [811, 2700, 600, 700]
    call, dense = step_for(spec, [140, 17, 20, 17], lengths, heads=(1, 1))
    table, (pages, _, size, _) = call["block_table"].long(), call["key_cache"].shape
    bad_ids = [-1, pages, 2**32 + 1, 2**31, -(2**32), -(2**63)]
    missing = [(0, 0), (0, 300), (0, 316), (0, 810), (1, 2600)]
    missing += [(2, key) for key in range(0, 600, size)]
    is_kept = torch.ones(4, max(lengths), dtype=torch.bool)
    for turn, (sequence, key) in enumerate(missing):
        entry = key // size
        for name in ("key_cache", "value_cache"):
            call[name][table[sequence, entry]] = NAN
        table[sequence, entry] = bad_ids[turn % len(bad_ids)]
        is_kept[sequence, entry * size : (entry + 1) * size] = False
    check(chip, spec, call | {"block_table": table}, dense, is_kept)


def spread(cache):
    """Both a page's number and a place in it reach past 4 GiB. Untouched memory takes no room."""
    pages, _, size, _ = cache.shape
    row_stride = 2**21
    strides = (size * row_stride + 256, 128, row_stride, 1)
    assert min(size, pages * size // 2) * row_stride * cache.element_size() > 2**32
    return torch.empty_strided(cache.shape, strides, dtype=cache.dtype).copy_(cache)


@pytest.mark.parametrize("page_size", [1104, 1100])
def test_a_pool_past_4_gib(chip, page_size):
    spec = SMALL if page_size % 16 else STEP
    call, dense = step_for(spec, [130], [1150], heads=(1, 1), page_size=page_size)
    used = call["block_table"][0].long().flip(0)
    both = spread(torch.cat([call["key_cache"][used], call["value_cache"][used]], 1))
    call |= {"key_cache": both[:, :1], "value_cache": both[:, 1:]}
    check(chip, spec, call | {"block_table": torch.tensor([[1, 0]])}, dense)


@pytest.mark.sampled
@pytest.mark.parametrize("spec", [STEP, SMALL], ids=lambda spec: spec.name)
def test_strides_of_the_table_and_of_each_cache(chip, spec):
    call, dense = step_for(spec)
    expected = check(chip, spec, call, dense)
    call["block_table"] = call["block_table"].long().T.contiguous().T
    call["key_cache"] = call["key_cache"].transpose(0, 2).contiguous().transpose(0, 2)
    assert_same(check(chip, spec, call, dense), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("key_scale", [[-2.0, 0.0], [2.0**-110, 2.0**20]], ids=str)
def test_key_scales_that_cannot_be_folded(chip, key_scale):
    check(chip, STEP, *step_for(STEP, key_scale=key_scale, value_scale=[-0.5, 0.0]))


@pytest.mark.sampled
@pytest.mark.parametrize("spec", FP8, ids=lambda spec: spec.name)
def test_every_fp8_number_is_widened_exactly(chip, spec):
    """With one key, a row's output is that key's value."""
    call, _ = step_for(spec, [130, 17, 17], [600, 1, 1], heads=(1, 1))
    numbers = torch.arange(256, dtype=torch.uint8).view(TORCH_DTYPES[spec.pages]).view(2, 128)
    for page, row in zip(call["block_table"][1:, 0], numbers, strict=True):
        call["value_cache"][page, 0, 0] = row
    with running(chip, spec):
        output, _ = paged_attention(**call)
    found, expected = output[[146, 163], 0], numbers.bfloat16()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sampled
def test_the_modelled_comparison_runs_it(chip):
    from benchmarks.modelled.chunks import STEPS, Case, paged, table

    workload = replace(STEPS[0], heads=8, length=1024, queries=256)
    *_, unpaged, packed = table(workload, [chip], ["packed"])
    assert (unpaged[0], packed[0]) == ("unpaged", "packed")
    assert float(packed[1].split()[0]) < float(unpaged[1])
    kernel = paged(workload, Case(fp8_is_native=True), chip).main.kernel
    assert kernel == replace(STEP, pages=find_chip(chip).native_fp8).name

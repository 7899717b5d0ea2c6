"""The tuned MLA kernel for AMD chips. `tests/ops/test_mla.py` reaches it too."""

import contextlib
from dataclasses import replace

import pytest
import torch
import triton

from support.checks import NAN, assert_same
from support.steps import assert_call_accurate, check_step, make_step
from torch_sdpa_rocm import paged_attention
from torch_sdpa_rocm.generator import compiler, installed_triton, store
from torch_sdpa_rocm.generator.amd_passes import mla_hints
from torch_sdpa_rocm.generator.spec import FP8_DTYPES, KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.amd.mla import in_one_xcd
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.testing import _emulator
from torch_sdpa_rocm.testing._audit import audit_kernel
from torch_sdpa_rocm.testing._emulation import standing_in
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES

MLA = {"dims": (576, 512), "is_latent": True, "page_size": 64}
NARROW = KernelSpec("bf16", 576, 512, "scaled", kind="mla", packed=True, pages="bf16", rows=16)
WIDE = replace(NARROW, rows=64)

pytestmark = pytest.mark.skipif(
    installed_triton.triton_version() < (3, 7), reason="the kernel needs Triton 3.7"
)
every_chip = pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
every_tile = pytest.mark.parametrize("heads", [16, 64])


def pytest_generate_tests(metafunc):
    if "spec" in metafunc.fixturenames:
        specs = [NARROW, replace(NARROW, rows=32), WIDE]
        if metafunc.config.getoption("full"):
            fullest = replace(WIDE, dtype="fp16", scoring="softcap", alibi=True, small_pages=True)
            specs += [replace(WIDE, pages=cache) for cache in FP8_DTYPES]
            specs += [replace(fullest, pages="fp16"), replace(fullest, pages="e4m3fn", rows=32)]
        metafunc.parametrize("spec", specs, ids=lambda spec: spec.name)


@contextlib.contextmanager
def running(chip, spec, parts=64):
    """On so small a part of the chip that a split has many steps."""
    device = _emulator.device_for_share(_emulator.DEVICES.index(chip), parts)
    with standing_in(device, "to_barrier") as emulation:
        yield
    assert {name for name in emulation.launches if "_dv512" in name} == {spec.name}


def keys_of(call):
    """Of the first sequence, as an index of the cache."""
    size, keys = call["key_cache"].shape[2], torch.arange(int(call["key_lengths"][0]))
    return call["block_table"][0, keys // size].long(), 0, keys % size


@every_chip
@pytest.mark.sampled
def test_variant(chip, spec):
    kernel = store.find_kernel(chip, spec)
    assert audit_kernel(kernel)["problems"] == []
    code = _emulator.inspect_kernel(kernel.code, kernel.symbol, kernel.threads, kernel.shared_bytes)
    names = [text.split()[0] for text in code["instructions"]]
    products = [n for n, name in enumerate(names) if name.startswith(("v_mfma", "v_wmma"))]
    loop = names[products[0] : products[-1]]
    assert not [name for name in loop if name.startswith("s_cbranch")]
    # There Triton widens fp8 with up to 32 instructions for each number, and the wider tiles spill.
    is_old = (chip, installed_triton.triton_version()) == ("gfx1250", (3, 7))
    if not (is_old and spec.pages in FP8_DTYPES):
        assert not [name for name in loop if name.startswith(("scratch_", "v_writelane"))]

    options = MLA | {"dtype": TORCH_DTYPES[spec.dtype], "cache": TORCH_DTYPES[spec.pages]}
    options |= {"page_size": 3} if spec.small_pages else {}
    options |= {"softcap": 9.0} if spec.scoring == "softcap" else {}
    options |= {"alibi_slopes": torch.rand(spec.rows) / 8} if spec.alibi else {}
    options |= {"key_scale": [0.5, 2.0], "value_scale": [4.0, 0.25], "window_left": 333}
    with running(chip, spec):
        check_step([2, 1, 0], [500, 129, 7], heads=(spec.rows, 2), **options)


@every_chip
@every_tile
@pytest.mark.sampled
def test_maxima_that_move_late(chip, heads):
    """Each key outgrows one row, in whichever wave and lane. The other rows' bits stay."""
    call, _ = make_step([1, 0], [640, 0], heads=(heads, 1), **MLA)
    query, cache, places = call["query"], call["key_cache"], keys_of(call)
    keys = cache[places]
    keys[:, 512:], query[:, :, 512:] = 0, 0
    for row in range(0, heads, 2):
        keys[70 + 37 * row % 560, 512 + row] = 50
    cache[places] = keys
    with running(chip, replace(NARROW, rows=heads), parts=304):
        before = paged_attention(**call)
        for row in range(0, heads, 2):
            query[0, row, 512 + row] = (3.5, 6.0, 100.0, 1e20)[row // 2 % 4]
        after = paged_attention(**call)
    dense = keys[None, None], keys[None, None, :, :512]
    assert_call_accurate(after, call, lambda _: dense)
    assert_same([after[0][:, 1::2], after[1][1::2]], [before[0][:, 1::2], before[1][1::2]])


@every_chip
@pytest.mark.sampled
@pytest.mark.parametrize(("heads", "page_size"), [(16, 1), (64, 16)])
def test_missing_pages(chip, heads, page_size):
    """The kernel loads another page in their place, which here holds NaN."""
    call, dense = make_step([1, 1], [400, 40], heads=(heads, 1), **MLA | {"page_size": page_size})
    cache = torch.cat([call["key_cache"], torch.full_like(call["key_cache"][:1], NAN)])
    table, is_kept = call["block_table"].long(), torch.ones(2, 400, dtype=torch.bool)
    bad_ids = -1, len(cache), 2**32 + len(cache) - 1, 2**31, -(2**40)
    for key, bad_id in zip((0, 48, 112, 272, 399), bad_ids, strict=True):
        entry = key // page_size
        table[0, entry], is_kept[0, entry * page_size : (entry + 1) * page_size] = bad_id, False
    table[1], is_kept[1] = -1, False
    call |= {"key_cache": cache, "value_cache": cache[..., :512], "block_table": table}
    with running(chip, replace(NARROW, rows=heads, small_pages=page_size == 1)):
        results = paged_attention(**call)
    assert_call_accurate(results, call, dense, is_kept=is_kept)


@every_chip
@pytest.mark.sampled
def test_an_empty_pool(chip):
    call, _ = make_step([1, 0], [100, 0], heads=(16, 1), **MLA)
    cache = call["key_cache"][:0]
    with running(chip, NARROW):
        output, logsumexp = paged_attention(
            **call | {"key_cache": cache, "value_cache": cache[..., :512]}
        )
    assert not output.any() and logsumexp.isneginf().all()


@every_chip
@pytest.mark.sampled
def test_a_pool_past_4_gib(chip):
    call, _ = make_step([1, 0], [200, 0], heads=(16, 1), **MLA | {"page_size": 16})
    compact = call["key_cache"]
    memory = torch.empty(len(compact), 2**28, dtype=compact.dtype)  # Untouched, it takes no room.
    cache = memory[:, : compact[0].numel()].view(compact.shape).copy_(compact)
    with running(chip, NARROW):
        results = paged_attention(**call | {"key_cache": cache, "value_cache": cache[..., :512]})
        assert_same(results, paged_attention(**call))


@every_chip
@pytest.mark.sampled
def test_more_sequences_than_the_plan_takes_at_once(chip):
    """Their splits fill one round of workgroups, and so the workspace."""
    lengths = [1] * 128 + [1500, 700]
    call, dense = make_step([1] * 130, lengths, heads=(16, 1), **MLA)
    with running(chip, NARROW, parts=2 if chip == "gfx942" else 1):
        results = paged_attention(**call)
    assert_call_accurate(results, call, dense)


@pytest.mark.parametrize("reason", ["values of their own", "far slots"])
def test_the_plain_kernel_serves_the_rest(reason):
    call, dense = make_step([1, 0], [20, 0], heads=(16, 1), **MLA | {"page_size": 16})
    if reason == "far slots":
        memory = torch.empty(*call["key_cache"].shape[:3], 2**22, dtype=torch.bfloat16)
        cache = memory[..., :576].copy_(call["key_cache"])
        call |= {"key_cache": cache, "value_cache": cache[..., :512]}
    else:
        call["value_cache"] = call["value_cache"].clone()
    with running("gfx950", replace(NARROW, kind="decode")):
        results = paged_attention(**call)
    assert_call_accurate(results, call, dense)


@pytest.mark.parametrize(("count", "together"), [(256, 2), (304, 2), (100, 3), (7, 2), (64, 1)])
def test_tiles_that_share_keys_meet_in_one_xcd(count, together):
    xcds = _emulator.XCDS
    tiles = [in_one_xcd.fn(workgroup, count, together, xcds) for workgroup in range(count)]
    assert sorted(tiles) == list(range(count))
    whole = count - count % (xcds * together)
    places = {(tile // together, workgroup % xcds) for workgroup, tile in enumerate(tiles[:whole])}
    assert len(places) == whole // together


def test_ir_that_the_hints_were_not_written_for_fails_the_build():
    chip = find_chip("gfx950")
    constants = compiler.constants(WIDE, chip, choose_tiles(WIDE, chip))
    products = "loop:\n  %sum = call <4 x float> @llvm.amdgcn.mfma(<4 x i16> %a, <4 x i16> %b)\n"
    vote = "  %cast = call i1 @sdpa_vote(i1 %flag)\n"
    for llvm_ir, lack in [
        ("loop:\n", "one block of matrix products"),
        (products, "a vote"),
        (products + vote, "barriers and loads of keys"),
    ]:
        with pytest.raises(triton.TritonError, match=lack):
            mla_hints.with_hints(llvm_ir, constants)

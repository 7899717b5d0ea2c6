"""`paged_attention` gives what `attention` must give on the same keys, laid end to end."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity
from torch.utils.flop_counter import FlopCounterMode

from support.checks import assert_accurate, assert_same, random_inputs
from support.pages import check_paged, paginate
from torch_sdpa_rocm import paged_attention, use_backend
from torch_sdpa_rocm.testing import emulate

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


def dense_inputs(batch, keys, queries=1, dim=128, **options):
    return random_inputs(batch, 4, queries, keys, key_heads=2, dim=dim, **options)


def paged_call(lengths=(40, 7), dtype=None, **sizes):
    query, key, value = dense_inputs(len(lengths), max(lengths), **sizes)
    lengths = torch.tensor(lengths)
    names = "query", "key_cache", "value_cache", "block_table", "key_lengths"
    return dict(
        zip(names, (query, *paginate(key, value, lengths, 16, dtype), lengths), strict=True)
    )


@pytest.mark.parametrize("page_size", [1, 7, 8, 16, 48, 64, 1024])
@pytest.mark.sampled
def test_lengths_around_page_and_segment_edges(backend, page_size):
    lengths = [0, 1, 15, 16, 17, 63, 64, 65, 128, 129, 511, 513]
    check_paged(*dense_inputs(len(lengths), 513), page_size, key_lengths=lengths)


@pytest.mark.parametrize("window_left", [None, 37])
@pytest.mark.parametrize("queries", [4, 40])
def test_several_query_rows(backend, queries, window_left):
    options = {"key_lengths": [300, 2, 77, 50], "query_lengths": [queries, 4, 1, 0]}
    check_paged(*dense_inputs(4, 300, queries), window_left=window_left, scale=0.05, **options)


def test_entries_behind_the_window_may_be_minus_one(backend):
    query, key, value = random_inputs(queries=1, keys=190, dim=128)
    lengths = torch.tensor([190])
    *caches, table = paginate(key, value, lengths, 16)
    expected = paged_attention(query, *caches, table, lengths, window_left=31)
    table[:, :9] = -1
    assert_same(paged_attention(query, *caches, table, lengths, window_left=31), expected)


@pytest.mark.parametrize(
    ("page_size", "dtype"), [(8, None), (16, None), (64, None), (16, FP8[0])], ids=str
)
def test_slots_and_entries_behind_the_window_may_hold_anything(backend, page_size, dtype):
    """The windows begin at, just before and just after the edges of pages and of runs of 16."""
    options = {
        "key_lengths": [190, 162, 161, 163, 178, 50, 190, 190, 33, 2],
        "query_lengths": [3, 3, 3, 3, 3, 3, 1, 0, 1, 3],
    }
    check_paged(*dense_inputs(10, 190, 3), page_size, dtype, window_left=31, **options)


@pytest.mark.parametrize("window_left", [0, 300, 2**63 - 1])
def test_windows_over_one_and_several_segments(backend, window_left):
    check_paged(*dense_inputs(2, 700), key_lengths=[700, 411], window_left=window_left)


@pytest.mark.parametrize(("rows", "first_entry"), [(1, 10), (2, 9), (18, 8)])
@pytest.mark.parametrize("gpu_memory", [False, True])
def test_exactly_the_entries_that_a_row_sees_are_checked(
    hip, monkeypatch, gpu_memory, rows, first_entry
):
    monkeypatch.setenv("SDPA_ROCM_CHECK_LENGTHS", str(int(gpu_memory)))
    call = paged_call([192], queries=18)
    call |= {"query_lengths": torch.tensor([rows]), "window_left": 31}
    with hip.standing_in() if gpu_memory else contextlib.nullcontext(), use_backend("reference"):
        call["block_table"][0, :first_entry] = -1
        assert paged_attention(**call)[0].isfinite().all()
        call["block_table"][0, first_entry] = -1
        with pytest.raises(RuntimeError, match=rf"block_table\[0, {first_entry}\] must be"):
            paged_attention(**call)


@pytest.mark.gpu
def test_a_table_in_cpu_memory_beside_query_lengths_in_gpu_memory():
    call = paged_call([192], queries=18) | {"window_left": 31}
    expected, _ = paged_attention(**call, query_lengths=torch.tensor([1]))
    call["block_table"][0, :10] = -1
    call |= {name: call[name].cuda() for name in ("query", "key_cache", "value_cache")}
    output, _ = paged_attention(**call, query_lengths=torch.tensor([1]).cuda())
    torch.testing.assert_close(output.cpu(), expected, atol=2**-7, rtol=2**-7)


def allocated_bytes(call):
    """The sum of all allocations, which bounds both the peak and the work of filling them."""
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
        paged_attention(**call)
    events = profile.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def pooled_call(lengths, page_size=16):
    """Hq 8, Hk 2, D 128, over a pool of just the pages in use."""
    lengths = torch.tensor(lengths)
    counts = -(-lengths // page_size)
    table = (counts.cumsum(0) - counts)[:, None] + torch.arange(counts.max())
    caches = torch.randn(2, counts.sum(), 2, page_size, 128, dtype=torch.bfloat16)
    return {
        "query": torch.randn(len(lengths), 8, 1, 128, dtype=torch.bfloat16),
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_table": table.int(),
        "key_lengths": lengths,
    }


@pytest.mark.parametrize(
    ("page_size", "window_left", "tokens"),
    [(16, None, 9456), (1, None, 9456), (256, None, 9456), (16, 31, 1296)],
)
def test_cpu_memory_follows_the_visible_tokens(page_size, window_left, tokens):
    call = pooled_call([8192] + [16] * 79, page_size) | {"window_left": window_left}
    stored = tokens * 2 * (128 + 128) * 2
    # They are gathered once, and widened to fp32.
    assert stored < allocated_bytes(call) < 5 * stored


@pytest.mark.parametrize("dtype", [*FP8, None], ids=str)
def test_scales(backend, dtype):
    query, key, value = dense_inputs(3, 300, queries=2)
    scales = {
        "key_scale": torch.tensor([1.0, 0.25, 9, 2**-4])[1::2],
        "value_scale": torch.tensor(4.0),
    }
    check_paged(query, 8 * key, value, 16, dtype, key_lengths=[300, 0, 33], **scales)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_number(backend, dtype):
    """With one key, the output is its value and the logsumexp its score."""
    numbers = torch.arange(256).to(torch.uint8).view(dtype)
    cache = torch.zeros(258, 1, 16, 128, dtype=torch.uint8).view(dtype)
    cache[:256, 0, 0, 0] = numbers
    cache[256:, 0, 0] = numbers.view(2, 128)
    query = torch.ones(258, 1, 1, 128, dtype=torch.bfloat16)
    arguments = torch.arange(258)[:, None], torch.ones(258, dtype=torch.int32)
    zeros = torch.zeros_like(cache)
    _, logsumexp = paged_attention(query, cache, zeros, *arguments, scale=1.0)
    output, _ = paged_attention(query, zeros, cache, *arguments)
    for found in (logsumexp[:256], output[256:]):
        torch.testing.assert_close(
            found.float().flatten(), numbers.float(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_queries_beyond_the_range_of_fp16(backend, size):
    query, key, value = dense_inputs(1, 50)
    check_paged(query * size, key, value, 16, FP8[0], key_lengths=[50], scale=0.1 / size)


@pytest.mark.parametrize(
    ("dtype", "cache", "dims"),
    [(torch.float16, FP8[0], (64, 48)), (torch.float32, FP8[1], (20, 3))],
    ids=str,
)
def test_dtypes_and_head_dims(backend, dtype, cache, dims):
    inputs = dense_inputs(2, 100, dim=dims[0], value_dim=dims[1], dtype=dtype)
    check_paged(*inputs, 16, cache, key_lengths=[100, 19], softcap=4.0)


def far_apart(cache):
    """The last page lies past 4 GiB."""
    strides = (2**31 // (len(cache) - 1) // 8 * 8 + 2**20, *cache.stride()[1:])
    return torch.empty_strided(cache.shape, strides, dtype=cache.dtype).copy_(cache)


LAYOUTS = {
    "slots_first": lambda key, value, table: (key.transpose(0, 2).contiguous().transpose(0, 2), value, table),
    "one_tensor": lambda key, value, table: (*torch.stack([key, value], 3).unbind(3), table),
    "columns_apart": lambda key, value, table: (key, value.mT.contiguous().mT, table),
    "past_4_gib": lambda key, value, table: (far_apart(key), far_apart(value), table),
    "int64_table_by_column": lambda key, value, table: (key, value, table.long().T.contiguous().T),
    "int16_table": lambda key, value, table: (key, value, table.short()),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    check_paged(*dense_inputs(2, 96), rearrange=LAYOUTS[layout], key_lengths=[96, 81])


@pytest.mark.parametrize("page_size", [4, 16])
@pytest.mark.parametrize("bad_id", [-1, 99999, 2**32])
def test_a_page_out_of_range_is_hidden_in_gpu_memory_and_refused_on_the_cpu(
    backend, bad_id, page_size
):
    query, key, value = dense_inputs(2, 300)
    lengths = torch.tensor([300, 4])
    *caches, table = paginate(key, value, lengths, page_size)
    table, kept = table.long(), torch.ones(2, 1, 1, 300, dtype=torch.bool)
    table[0, 2], kept[0, ..., 2 * page_size : 3 * page_size] = bad_id, False
    table[1, 0], kept[1] = bad_id, False
    if backend.is_gpu_like:
        results = paged_attention(query, *caches, table, lengths)
        assert_accurate(results, query, key, value, key_lengths=lengths, bias=kept)
    else:
        with pytest.raises(RuntimeError, match=rf"block_table\[0, 2\] must be .* got {bad_id}"):
            paged_attention(query, *caches, table, lengths)


def test_no_pages(backend):
    cache, lengths = torch.ones(0, 2, 16, 128, dtype=torch.bfloat16), torch.tensor([0, 0])
    for entries in (0, 2):
        table = torch.zeros(2, entries, dtype=torch.int32)
        output, logsumexp = paged_attention(dense_inputs(2, 1)[0], cache, cache, table, lengths)
        assert not output.any() and logsumexp.isneginf().all()


def test_page_ids_in_gpu_memory_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("SDPA_ROCM_CHECK_LENGTHS", "1")
    call = paged_call()
    call["block_table"][1, 0] = 9
    with (
        emulate("gfx950"),
        pytest.raises(RuntimeError, match="below the 9 pages of key_cache, got 9"),
    ):
        paged_attention(**call)


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("key_cache", lambda t: t.half(), "float8_e4m3fnuz or the query's bfloat16, got float16"),
        ("key_cache", lambda t: t.to(torch.float8_e5m2), "got float8_e5m2"),
        ("value_cache", lambda t: t.to(FP8[0]), "must have the dtype of key_cache, bfloat16"),
        ("value_cache", lambda t: t[1:], r"\[pages, Hk, page_size, Dv\], got"),
        ("query", lambda t: t[:, :3], "a multiple of the heads of key, got 3 and 2"),
        ("query", lambda t: t.requires_grad_(), "paged_attention is not differentiable, but query"),
        ("block_table", lambda t: t[:1], r"block_table must have shape \[2, max_pages\]"),
        ("block_table", lambda t: t.float(), "block_table must have an integer dtype"),
        ("key_lengths", lambda t: t + 9, r"key_lengths\[0\] must lie in 0..48, got 49"),
        ("key_scale", lambda _: torch.ones(4), r"of shape \[2\], got float32 of shape \[4\]"),
        ("value_scale", lambda _: torch.ones(1).half(), "value_scale must be float32"),
        ("window_left", lambda _: -1, "window_left must be at least 0"),
    ],
)
def test_refusals(name, change, complaint):
    call = paged_call()
    with pytest.raises(RuntimeError, match=complaint):
        paged_attention(**call | {name: change(call.get(name))})


def test_pages_without_slots_are_refused():
    call = paged_call()
    with pytest.raises(RuntimeError, match=r"the page size, .* must be at least 1"):
        paged_attention(
            **call | {name: call[name][:, :, :0] for name in ("key_cache", "value_cache")}
        )


def test_the_asm_backend_refuses_it():
    with emulate("gfx950"), use_backend("asm"), pytest.raises(RuntimeError, match="take no pages"):
        paged_attention(**paged_call())


def test_opcheck_and_compile():
    call = paged_call(value_dim=24, queries=3)
    call["query"] = call["query"].transpose(1, 2).contiguous().transpose(1, 2)
    for name in ("key_cache", "value_cache"):
        call[name].nan_to_num_()  # opcheck takes a NaN for a change
    torch.library.opcheck(torch.ops.sdpa_rocm.paged_attention.default, (), call)
    call = paged_call(dtype=FP8[0])
    compiled = torch.compile(paged_attention, fullgraph=True, dynamic=True)
    assert_same(compiled(**call), paged_attention(**call))


def test_autocast_leaves_an_fp8_cache_alone():
    call = paged_call(dtype=FP8[1]) | {"key_scale": torch.tensor(0.3)}
    with emulate("gfx942") as chip, torch.autocast("cpu"):
        found = paged_attention(**call | {"query": call["query"].float()})
        assert_same(found, paged_attention(**call))
    (kernel,) = set(chip.launches)
    assert kernel.endswith("_bf16_d128_scaled_pages_e4m3fnuz_rows16")


@pytest.mark.parametrize(
    ("stored", "autocast"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)],
    ids=str,
)
def test_under_autocast_the_query_follows_the_caches(backend, stored, autocast):
    call = paged_call(dtype=stored, dim=128 if stored == torch.bfloat16 else 20)
    query = call["query"].float()
    output, logsumexp = paged_attention(**call | {"query": query.to(stored)})
    for given in (query, query.bfloat16()):
        with torch.autocast(backend.device, dtype=autocast):
            found = paged_attention(**call | {"query": given})
        assert found[0].dtype == autocast
        assert_same(found, (output.to(autocast), logsumexp))


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_copies_no_cache(stored):
    call = pooled_call([16, 8192])
    call["key_lengths"][1] = 16
    call |= {name: call[name].to(stored) for name in ("key_cache", "value_cache")}
    with torch.autocast("cpu"):
        assert 0 < allocated_bytes(call) < call["key_cache"].nbytes / 10


def test_autocast_compiles_and_serves_caches_of_two_dtypes():
    call = paged_call()
    wide = call | {name: call[name].float() for name in ("key_cache", "value_cache")}
    compiled = torch.compile(paged_attention, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        assert_same(compiled(**wide), paged_attention(**wide))
        mixed = paged_attention(**call | {"key_cache": wide["key_cache"]})
    assert_same(mixed, paged_attention(**call))


def test_flops_count_all_that_the_table_can_hold():
    with FlopCounterMode(display=False) as counter:
        paged_attention(**paged_call())
    assert counter.get_total_flops() == 2 * 2 * 4 * 48 * (128 + 128)

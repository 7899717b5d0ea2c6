"""`paged_attention` with packed queries: prompt chunks and single tokens in one call."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.checks import assert_same
from support.steps import assert_call_accurate, check_step, make_step
from torch_sdpa_rocm import explain, paged_attention, record
from torch_sdpa_rocm.testing import emulate

MIXED = [1, 150, 0, 3, 16, 17, 1, 1], [700, 333, 40, 3, 129, 17, 0, 1]


@pytest.mark.sampled
@pytest.mark.parametrize("page_size", [1, 12, 16, 48, 528])
def test_chunks_beside_single_tokens(backend, page_size):
    check_step(*MIXED, page_size=page_size, padding=(2, 20))


@pytest.mark.sampled
def test_single_tokens_are_split_by_their_own_lengths(backend):
    check_step([1] * 5, [3000, 5, 0, 600, 257], padding=(0, 3))


@pytest.mark.sampled
def test_so_many_rows_are_split_that_each_is_joined_whole(backend):
    check_step([16, 16, 9, 16], [300, 5, 700, 16], heads=(64, 2))


@pytest.mark.sampled
def test_more_rows_than_keys(backend):
    check_step([5, 140], [2, 30])


@pytest.mark.sampled
@pytest.mark.parametrize("window_left", [0, 37, 300])
def test_windows(backend, window_left):
    check_step([1, 140, 4, 20], [900, 500, 163, 61], window_left=window_left)


@pytest.mark.sampled
def test_sinks_alibi_and_a_soft_cap(backend):
    options = {"sinks": torch.randn(4), "alibi_slopes": torch.rand(8, 4) / 8, "softcap": 20.0}
    check_step(*MIXED, padding=(1, 1), **options)


@pytest.mark.sampled
@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_fp8(backend, cache):
    check_step(*MIXED, cache=cache, key_scale=[0.5, 2.0], value_scale=[4.0])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dims", "dtype"),
    [((576, 512), torch.bfloat16), ((264, 576), torch.float16), ((320, 40), torch.float32)],
    ids=str,
)
def test_wide_heads_with_values_of_their_own(backend, dims, dtype):
    check_step([1, 3], [300, 20], dims=dims, dtype=dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("dims", [(64, 64), (72, 72), (192, 128), (256, 256)], ids=str)
def test_chunks_of_other_head_sizes(backend, dims):
    check_step([140, 1], [300, 50], dims=dims, window_left=200)


@pytest.mark.sampled
def test_more_sequences_than_the_plan_takes_at_once(backend):
    rows, lengths = torch.randint(3, [300]), torch.randint(40, [300])
    lengths[[5, 290]] = 600
    check_step(rows.tolist(), lengths.tolist(), heads=(2, 1))


@pytest.mark.parametrize(
    ("rows", "padding", "options"),
    [
        (1, (0, 0), {}),
        (0, (1, 1), {}),
        (3, (4, 1), {"window_left": 300}),
        (2, (11, 3), {"heads": (16, 2), "window_left": 5}),
        (3, (2, 1), {"heads": (16, 1), "dims": (576, 512), "is_latent": True, "window_left": 700}),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_a_lone_sequence_needs_no_plan(backend, rows, padding, options):
    """The rows before it must not widen its window, behind which the slots hold NaN."""
    heads = options.get("heads", (4, 2))[0]
    options = options | {"sinks": torch.randn(heads), "alibi_slopes": torch.rand(1, heads) / 64}
    call, dense = make_step([rows], [1100], padding=padding, **options)
    call["max_seqlen_q"] = None
    with record() as passes:
        assert_call_accurate(paged_attention(**call), call, dense)
    assert "plan_step" not in passes[0].kernels


def test_no_sequences(backend):
    call, _ = make_step([1], [5], padding=(0, 2))
    call |= {name: call[name][:0] for name in ("block_table", "key_lengths")}
    call["alibi_slopes"] = torch.ones(0, 4)
    output, logsumexp = paged_attention(**call | {"cu_seqlens_q": call["cu_seqlens_q"][:1]})
    assert output.shape == (3, 4, 128) and not output.any() and logsumexp.isneginf().all()


@pytest.mark.parametrize("hint", [0, 1, 20, None, 10**9])
@pytest.mark.sampled
def test_the_longest_is_only_a_hint_in_gpu_memory(backend, hint):
    call, dense = make_step(*MIXED)
    call["max_seqlen_q"] = hint
    if backend.is_gpu_like or hint not in (0, 1, 20):
        assert_call_accurate(paged_attention(**call), call, dense)
    else:
        with pytest.raises(RuntimeError, match="max_seqlen_q must be at least"):
            paged_attention(**call)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([0, 5, 2, 150], [0, 5, 5, 150]),
        ([-7, 1, 2**40, 3], [0, 1, 160, 160]),
        ([160, 0, 0, 0], [160] * 4),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_bad_offsets_never_give_a_token_to_two_sequences(backend, given, meant):
    call, dense = make_step([40, 40, 80], [300, 200, 170])
    call |= {"cu_seqlens_q": torch.tensor(given), "max_seqlen_q": 160}
    if backend.is_gpu_like:
        assert_call_accurate(paged_attention(**call), call, dense, meant)
    else:
        with pytest.raises(RuntimeError, match=r"cu_seqlens_q.* must (lie in|not decrease)"):
            paged_attention(**call)


@pytest.mark.parametrize(
    ("given", "meant"), [([3, 1], [3, 3]), ([-7, 2**40], [0, 4]), ([9, 9], [4, 4])], ids=str
)
@pytest.mark.sampled
def test_bad_offsets_of_a_lone_sequence(backend, given, meant):
    call, dense = make_step([4], [300])
    call["cu_seqlens_q"] = torch.tensor(given)
    if backend.is_gpu_like:
        assert_call_accurate(paged_attention(**call), call, dense, meant)
    else:
        with pytest.raises(RuntimeError, match=r"cu_seqlens_q.* must (lie in|not decrease)"):
            paged_attention(**call)


@pytest.mark.parametrize("bad_id", [-1, 2**32])
@pytest.mark.sampled
def test_a_page_out_of_range_is_hidden_from_chunks_too(backend, bad_id):
    call, dense = make_step([150, 1, 140], [700, 300, 140])
    table, is_kept = call["block_table"].long(), torch.ones(3, 700, dtype=torch.bool)
    for sequence, entry in [(0, 0), (0, 19), (0, 43), (1, 7)]:
        table[sequence, entry], is_kept[sequence, 16 * entry : 16 * entry + 16] = bad_id, False
    call["block_table"] = table
    if backend.is_gpu_like:
        assert_call_accurate(paged_attention(**call), call, dense, is_kept=is_kept)
    else:
        with pytest.raises(RuntimeError, match=r"block_table\[0, 0\] must be"):
            paged_attention(**call)


def test_the_launches_do_not_depend_on_the_lengths():
    launches = []
    for rows, lengths in [([1, 199], [900, 200]), ([100, 100], [100, 900])]:
        call, _ = make_step(rows, lengths)
        with emulate("gfx950") as chip:
            paged_attention(**call | {"max_seqlen_q": 200})
        launches.append(chip.launches)
    assert launches[0] == launches[1] and launches[0][0] == "plan_step"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"query_lengths": torch.ones(2, dtype=torch.int32)}, "give only one"),
        ({"cu_seqlens_q": None}, "max_seqlen_q is for packed queries"),
        ({"cu_seqlens_q": None, "max_seqlen_q": None}, r"must have shapes \[B, Hq, Sq, D\]"),
        ({"query": torch.ones(2, 4, 3, 128).bfloat16()}, r"must have shapes \[T, Hq, D\]"),
        ({"cu_seqlens_q": torch.tensor([[0, 1, 4]])}, r"must have shape \[B \+ 1\]"),
        ({"cu_seqlens_q": torch.tensor([0, 4])}, r"block_table must have shape \[1, max_pages\]"),
        ({"cu_seqlens_q": torch.tensor([0.0, 1, 4])}, "must have an integer dtype"),
        ({"key_lengths": torch.tensor([4])}, r"key_lengths must have shape \[2\]"),
        ({"alibi_slopes": torch.ones(1, 4)}, r"of shape \[4\] or \[2, 4\]"),
        ({"max_seqlen_q": -1}, "max_seqlen_q must be at least 0"),
    ],
)
def test_refusals(change, complaint):
    call, _ = make_step([1, 3], [40, 7])
    with pytest.raises(RuntimeError, match=complaint):
        paged_attention(**call | change)


def test_out_checks_its_buffers_and_writes_through_strides():
    call, _ = make_step([1, 3], [40, 7])
    expected, out = paged_attention(**call), torch.ops.sdpa_rocm.paged_attention.out
    buffers = {
        "output": torch.empty(4, 4, 256).bfloat16()[..., ::2],
        "logsumexp": torch.empty(4, 4).T,
    }
    out(**call, **buffers)
    assert_same(buffers.values(), expected)
    with pytest.raises(RuntimeError, match=r"output must have shape \[4, 4, 128\]"):
        out(**call, **buffers | {"output": buffers["output"][None]})
    with pytest.raises(RuntimeError, match="output must not share memory with query"):
        out(**call, **buffers | {"output": call["query"]})


def test_opcheck_compile_and_flops():
    call, _ = make_step([1, 3], [40, 7], dims=(64, 24))
    for name in ("key_cache", "value_cache"):
        call[name].nan_to_num_()  # opcheck takes a NaN for a change
    expected = paged_attention(**call)
    torch.library.opcheck(torch.ops.sdpa_rocm.paged_attention.default, (), call)
    buffers = dict(zip(("output", "logsumexp"), map(torch.zeros_like, expected), strict=True))
    torch.library.opcheck(torch.ops.sdpa_rocm.paged_attention.out, (), call | buffers)
    assert_same(torch.compile(paged_attention, fullgraph=True, dynamic=True)(**call), expected)
    with FlopCounterMode(display=False) as counter:
        paged_attention(**call)
    assert counter.get_total_flops() == 2 * 4 * 4 * 48 * (64 + 24)


@pytest.mark.parametrize(
    ("rows", "length", "options", "reason"),
    [
        (3, 300, {}, None),
        (200, 300, {}, None),
        (200, 2000, {}, "the chunks have too few tiles to fill the chip"),
        (40, 300, {}, "is not expected to be faster for Sq up to"),
        (200, 300, {"dtype": torch.float32}, "takes no fp32"),
        (1, 300, {"dims": (576, 512), "is_latent": True}, None),
        (1, 300, {"dims": (576, 512)}, "needs values that are part of the keys"),
    ],
)
def test_explain_says_why_a_general_decode_kernel_runs(rows, length, options, reason):
    call, _ = make_step([rows], [length], **options)
    inputs = [call.pop(name) for name in ("query", "key_cache", "value_cache")]
    with emulate("gfx950"):
        explained = explain(*inputs, operator="paged_attention", **call)
    assert explained.tier == "tuned"
    assert reason in explained.declined["tuned"] if reason else "tuned" not in explained.declined

"""Bad calls get an error that names the cause, before anything is written."""

import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checks import INF, NAN, random_inputs

attention = torch.ops.sdpa_rocm.attention


def messages(operator, usual, changes):
    lines = []
    for change in changes:
        with pytest.raises(RuntimeError) as raised:
            operator(**usual | change)
        lines.append(str(raised.value).removeprefix("sdpa_rocm: "))
    return "\n".join(lines)


@pytest.fixture
def call():
    inputs = random_inputs(2, 4, queries=3, keys=5, key_heads=2, dim=8)
    return dict(zip(("query", "key", "value"), inputs, strict=True))


def test_tensors(call):
    query, key, value = call.values()
    changes = [
        {"query": query.int()},
        {"key": key.half()},
        {"value": value.float()},
        {"query": query[0]},
        {"value": value[None]},
        {"query": query[..., :0], "key": key[..., :0]},
        {"key": key[:1]},
        {"key": key[..., :4]},
        {"value": value[:, :, :4]},
        {"query": query[:, :3]},
        {"key": key[:, :0], "value": value[:, :0]},
        {"key": key.to("meta")},
        {"bias": torch.zeros(5).half()},
        {"bias": torch.zeros(2, 3, 5)},
        {"bias": torch.zeros(1, 1, 1, 1, 1)},
    ]
    assert_expected_inline(
        messages(attention.default, call, changes),
        """\
query must be bfloat16, float16 or float32 (or float64 on the CPU), got int32
key must have the query's dtype, bfloat16, got float16
value must have the query's dtype, bfloat16, got float32
query must have the 4 dimensions [B, Hq, Sq, D], got shape [4, 3, 8]
value must have the 4 dimensions [B, Hk, Sk, Dv], got shape [1, 2, 2, 5, 8]
query must have a head dimension of at least 1, got shape [2, 4, 3, 0]
key must have shape [2, Hk, Sk, 8] to match query [2, 4, 3, 8], got [1, 2, 5, 8]
key must have shape [2, Hk, Sk, 8] to match query [2, 4, 3, 8], got [2, 2, 5, 4]
value must have shape [2, 2, 5, Dv] to match key [2, 2, 5, 8], got [2, 2, 4, 8]
the heads of query must be a multiple of the heads of key, got 3 and 2
the heads of query must be a multiple of the heads of key, got 4 and 0
key must be on the query's device, cpu, got meta
bias must be bool, float32 or the query's bfloat16, got float16
bias must broadcast to [B, Hq, Sq, Sk] = [2, 4, 3, 5], got shape [2, 3, 5]
bias must broadcast to [B, Hq, Sq, Sk] = [2, 4, 3, 5], got shape [1, 1, 1, 1, 1]""",
    )


def test_per_batch_tensors(call):
    changes = [
        {"key_lengths": torch.tensor([1.0, 2.0])},
        {"key_lengths": torch.tensor([True, True])},
        {"query_lengths": torch.tensor([1])},
        {"key_starts": torch.tensor([[1], [2]])},
        {"diagonal_offsets": torch.tensor(1)},
        {"key_lengths": torch.tensor([5, 6])},
        {"query_lengths": torch.tensor([4, 0])},
        {"key_starts": torch.tensor([0, -1], dtype=torch.int8)},
        {"key_lengths": torch.tensor([-1, 0]).view(torch.uint64)},
        {"key_lengths": torch.tensor([1, 2], device="meta")},
    ]
    assert_expected_inline(
        messages(attention.default, call, changes),
        """\
key_lengths must have an integer dtype, got float32
key_lengths must have an integer dtype, got bool
query_lengths must have shape [2] or [2, 1, 1, 1], one value per batch element, got [1]
key_starts must have shape [2] or [2, 1, 1, 1], one value per batch element, got [2, 1]
diagonal_offsets must have shape [2] or [2, 1, 1, 1], one value per batch element, got []
key_lengths[1] must lie in 0..5, got 6
query_lengths[0] must lie in 0..3, got 4
key_starts[1] must lie in 0..5, got -1
key_lengths[0] must lie in 0..5, got 18446744073709551615
key_lengths must be on the query's device, cpu, got meta""",
    )


@pytest.mark.parametrize(
    "fault",
    [{"is_causal": True}, {"window_left": -1}, {"bias": torch.zeros(7)}, {"query_lengths": [1]}],
    ids=lambda fault: next(iter(fault)),
)
def test_a_refusal_keeps_the_count_of_references(call, fault):
    tensors = call | {name: torch.tensor([1, 2]) for name in ("key_lengths", "key_starts")}
    fault = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in fault.items()}
    views = [tensor[:] for tensor in tensors.values()]  # They hold it, should a count fall.
    before = [tensor._use_count() for tensor in tensors.values()]
    messages(attention.default, tensors, [fault])
    assert [view._base._use_count() for view in views] == before


def test_options(call):
    changes = [
        {"is_causal": True},
        {"alignment": "bottom-right"},
        {"alignment": "top_left", "diagonal_offsets": torch.tensor([0, 0])},
        {"window_left": -1},
        {"window_right": -2, "is_causal": True},
        {"scale": NAN},
        {"scale": 1e39},
        {"softcap": 0.0},
        {"softcap": INF},
        {"dropout_p": 1.0},
        {"dropout_p": NAN},
        {"dropout_seed": torch.tensor([1, 2])},
    ]
    assert_expected_inline(
        messages(attention.default, call, changes),
        """\
a causal or windowed call with Sq != Sk (3 and 5) needs an alignment. alignment='top_left' lines the first query up with the first key, as PyTorch's is_causal does. alignment='bottom_right' lines the last query up with the last key, as decoding with a cache needs. Or give diagonal_offsets.
alignment must be 'top_left', 'bottom_right' or None, got 'bottom-right'
alignment and diagonal_offsets both place the diagonal; give only one
window_left must be at least 0, or None for no limit, got -1
window_right must be at least 0, or None for no limit, got -2
scale must be finite in float32, got nan
scale must be finite in float32, got 1e+39
softcap must be positive and finite in float32, or None for no cap, got 0
softcap must be positive and finite in float32, or None for no cap, got inf
dropout_p must be at least 0 and below 1, got 1
dropout_p must be at least 0 and below 1, got nan
dropout_seed must be one int64, got int64 of shape [2]""",
    )


@pytest.mark.parametrize("window", ["window_left", "window_right"])
def test_a_window_needs_an_alignment_too(call, window):
    with pytest.raises(RuntimeError, match="needs an alignment"):
        attention(**call, **{window: 1})


def test_out_buffers(call):
    memory = torch.full((1000,), 7.0)
    output = memory[:96].view(torch.bfloat16).view(2, 4, 3, 8)
    logsumexp = memory[100:124].view(2, 4, 3)
    changes = [
        {"logsumexp": memory[100:112].view(torch.float16).view(2, 4, 3)},
        {"output": output.half()},
        {"output": output[..., :7]},
        {"logsumexp": logsumexp[..., None]},
        {"logsumexp": logsumexp.to("meta")},
        {"output": output[:1].expand(2, 4, 3, 8)},
        {"logsumexp": memory[95:119].view(2, 4, 3)},
        {"query": output},
        {"bias": memory[123:128]},
        {"diagonal_offsets": memory[94:96].view(torch.int32)},
        {"key_lengths": torch.tensor([6, 0])},
        {"value": call["value"].clone().requires_grad_()},
        {"output": output.clone().requires_grad_()},
    ]
    text = messages(attention.out, call | {"output": output, "logsumexp": logsumexp}, changes)
    assert (memory == 7).all() and memory._version == 0
    assert_expected_inline(
        text,
        """\
logsumexp must be float32 whatever the inputs are, got float16
output must have the query's dtype, bfloat16, got float16
output must have shape [2, 4, 3, 8], got [2, 4, 3, 7]
logsumexp must have shape [2, 4, 3], got [2, 4, 3, 1]
logsumexp must be on the query's device, cpu, got meta
output must not overlap itself, got strides [0, 24, 8, 1] for shape [2, 4, 3, 8]
output must not share memory with logsumexp
output must not share memory with query
logsumexp must not share memory with bias
output must not share memory with diagonal_offsets
key_lengths[0] must lie in 0..5, got 6
attention.out is not differentiable, but value wants a gradient; call it under torch.no_grad()
attention.out is not differentiable, but output wants a gradient; call it under torch.no_grad()""",
    )


def test_a_bad_setting(call, hip, monkeypatch):
    monkeypatch.setenv("SDPA_ROCM_CHECK_LENGTHS", "yes")
    with hip.standing_in(), pytest.raises(RuntimeError, match="must be 0 or 1, got 'yes'"):
        attention(**call, key_lengths=torch.tensor([1, 1]))


@settings(max_examples=500)
@given(st.data())
def test_overlap_is_judged_exactly(data):
    memory = torch.zeros(400)

    def view(shape):
        strides = data.draw(st.tuples(*[st.integers(0, 24)] * len(shape)))
        offset = data.draw(st.integers(0, 60))
        indices = itertools.product(*map(range, shape))
        places = [
            offset + sum(i * s for i, s in zip(index, strides, strict=True)) for index in indices
        ]
        return memory.as_strided(shape, strides, offset), places

    query, read = view((1, 2, 3, 2))
    output, written = view((1, 2, 3, 2))
    key = torch.zeros(1, 2, 1, 2)
    try:
        attention.out(query, key, key, output=output, logsumexp=torch.empty(1, 2, 3))
        refusal = None
    except RuntimeError as error:
        refusal = str(error)

    if len(set(written)) < len(written):
        assert "must not overlap itself" in refusal
    elif set(written) & set(read):
        assert "must not share memory with query" in refusal
    else:
        assert refusal is None


def test_lazily_negated_inputs_are_resolved_and_such_buffers_refused():
    negated = torch.randn(1, 1, 4, 8, dtype=torch.complex64).conj().imag
    plain = negated.resolve_neg()
    buffers = {"output": torch.empty_like(plain), "logsumexp": torch.empty(1, 1, 4)}
    attention.out(plain, negated, negated, **buffers)
    assert torch.equal(buffers["output"], attention(plain, plain, plain)[0])
    with pytest.raises(RuntimeError, match="output must be a plain tensor"):
        attention.out(plain, plain, plain, **buffers | {"output": negated})

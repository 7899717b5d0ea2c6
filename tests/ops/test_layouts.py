"""How tensors may lie in memory, on every backend."""

import pytest
import torch

from support.checks import NAN, assert_accurate, assert_same, check_call, random_inputs
from torch_sdpa_rocm import attention

attention_out = torch.ops.sdpa_rocm.attention.out


def permuted(order):
    return lambda shape: torch.empty_permuted(shape, order, dtype=torch.bfloat16)


def sliced(padding, *index):
    def make(shape):
        larger = [size * 2 + padding for size in shape]
        view = torch.full(larger, NAN, dtype=torch.bfloat16)[index]
        return view[tuple(slice(size) for size in shape)]

    return make


LAYOUTS = {
    "bshd": permuted((0, 2, 1, 3)),
    "sbhd": permuted((2, 0, 1, 3)),
    "bhds": permuted((0, 1, 3, 2)),
    "aligned_slice": sliced(8, ..., slice(3, None), slice(8, None)),
    "odd_offset": sliced(8, ..., slice(1, None)),
    "odd_strides": sliced(1, ...),
    "every_other": sliced(0, ..., slice(None, None, 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tensor", range(3), ids=["query", "key", "value"])
def test_input_layouts(backend, layout, tensor):
    inputs = list(random_inputs(2, 2, queries=9, keys=70))
    inputs[tensor] = LAYOUTS[layout](inputs[tensor].shape).copy_(inputs[tensor])
    check_call(*inputs, key_lengths=[70, 33])


@pytest.mark.parametrize("dim", range(4))
def test_broadcast_inputs(backend, dim):
    inputs = [t.narrow(dim, 0, 1).expand(t.shape) for t in random_inputs(2, 2, queries=9, keys=70)]
    assert_accurate(attention(*inputs), *inputs)


def test_fused_projection_with_the_output_inside_it(backend):
    fused = torch.randn(2, 33, 4, 3, 64, dtype=torch.bfloat16)
    *inputs, output = fused.permute(2, 0, 3, 1, 4)
    logsumexp = torch.empty(2, 3, 33)
    expected = attention(*inputs, is_causal=True)
    attention_out(*inputs, is_causal=True, output=output, logsumexp=logsumexp)
    assert_same((output, logsumexp), expected)
    assert_accurate(expected, *inputs, is_causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_writes_its_elements_and_no_others(backend, layout):
    inputs = random_inputs(2, 2, queries=4, keys=257)
    lengths = torch.tensor([4, 1])
    output = LAYOUTS[layout]((2, 2, 4, 64)).fill_(NAN)
    around = torch.full((3, 2, 2, 4), NAN)
    logsumexp = around[1] if layout == "bshd" else around.view(4, 3, 2, 2)[:, 1].permute(1, 2, 0)
    attention_out(*inputs, query_lengths=lengths, output=output, logsumexp=logsumexp)

    assert_same((output, logsumexp), attention(*inputs, query_lengths=lengths))
    storage = output.new_empty(0).set_(output.untyped_storage())
    assert (~storage.isnan()).sum() == output.numel()
    assert (~around.isnan()).sum() == logsumexp.numel()


@pytest.mark.parametrize("dim", [20, 80])
def test_out_leaves_the_columns_beyond_the_head_dim(backend, dim):
    inputs = random_inputs(queries=5, dim=dim)
    wide = torch.full((1, 1, 7, 128), NAN, dtype=torch.bfloat16)
    output = wide[:, :, 1:6, :dim]
    attention_out(*inputs, output=output, logsumexp=torch.empty(1, 1, 5))
    assert torch.equal(output, attention(*inputs)[0])
    assert (~wide.isnan()).sum() == output.numel()


@pytest.mark.parametrize(
    ("order", "strides"), [((0, 1, 2, 3), (960, 320, 64, 1)), ((0, 2, 1, 3), (960, 64, 192, 1))]
)
def test_output_follows_the_query(backend, order, strides):
    query, key, value = random_inputs(2, 3, queries=5)
    output, logsumexp = attention(permuted(order)(query.shape).copy_(query), key, value)
    assert output.stride() == strides
    assert logsumexp.stride() == (15, 5, 1)


@pytest.mark.parametrize("tensor", range(3), ids=["query", "key", "value"])
def test_row_stride_of_2_to_the_30(backend, tensor):
    inputs = list(random_inputs(queries=3))
    expected = attention(*inputs)
    # On the CPU, only the pages that are touched take memory.
    spread = torch.empty_strided((1, 1, 3, 64), (0, 0, 2**30, 1), dtype=torch.bfloat16)
    inputs[tensor] = spread.copy_(inputs[tensor])
    assert_same(attention(*inputs), expected)


@pytest.mark.parametrize("strides", [(2**31 + 64, 0, 64, 1), (192, 0, 2**21, 1)], ids=str)
def test_offsets_past_32_bits_are_read_in_place(backend, strides):
    rows = 3 if strides[2] == 64 else 1030
    inputs = random_inputs(2, queries=rows)
    memory = torch.empty(2**31 + 2**24, dtype=torch.bfloat16)
    query, key, value, output = (
        memory.as_strided(inputs[0].shape, strides, offset).copy_(tensor)
        for offset, tensor in zip(range(0, 4096, 1024), [*inputs, inputs[0]], strict=True)
    )
    logsumexp = torch.empty(2, 1, rows)
    attention_out(
        query, key, value, window_left=40, is_causal=True, output=output, logsumexp=logsumexp
    )
    assert_accurate((output, logsumexp), *inputs, window_left=40, is_causal=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_bias_layouts(backend, transposed):
    bias = torch.randn(2, 1, 81, 81, dtype=torch.bfloat16)[:, :, 1:, 1:]
    inputs = random_inputs(2, 2, queries=80)
    check_call(*inputs, bias=bias.mT if transposed else bias, key_starts=[0, 5])


INTEGERS = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_per_batch_dtypes_and_strides(backend, dtype):
    inputs = random_inputs(3, queries=20, keys=130)
    table = torch.tensor([[127, 20, 3, 9], [0, 7, 0, 0], [64, 1, 60, 100]])
    names = ["key_lengths", "query_lengths", "key_starts", "diagonal_offsets"]
    expected = check_call(
        *inputs, is_causal=True, **dict(zip(names, table.T.contiguous(), strict=True))
    )
    for columns in (table.to(dtype).T, table.to(dtype).T[:, :, None, None, None]):
        options = dict(zip(names, columns, strict=True))
        assert_same(attention(*inputs, is_causal=True, **options), expected)


def test_negative_int32_and_huge_uint64_offsets(backend):
    inputs = random_inputs(2, queries=6)
    check_call(*inputs, is_causal=True, diagonal_offsets=torch.tensor([-2]).int().expand(2))
    check_call(*inputs, is_causal=True, diagonal_offsets=torch.tensor([-1, 1]).view(torch.uint64))

"""`attention` with few query rows, which a GPU serves with the decode kernels."""

import pytest
import torch

from support.checks import INF, NAN, assert_same, check_call, check_gradients, random_inputs
from support.processes import ROOT, run
from support.tuning import NEVER, tuned_from
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm.testing import _emulator, emulate
from torch_sdpa_rocm.testing._emulation import standing_in

BOTTOM_RIGHT = {"is_causal": True, "alignment": "bottom_right"}


def decode_inputs(batch, keys, queries=1, heads=4, key_heads=2, dim=128, **options):
    return random_inputs(batch, heads, queries, keys, key_heads=key_heads, dim=dim, **options)


@pytest.mark.parametrize("keys", [129, 1025], ids=["one_segment", "eight"])
def test_lengths_around_tile_and_segment_edges(backend, keys):
    lengths = [min(length, keys) for length in (0, 1, 31, 32, 33, 64, 65, 255, 256, 257, 512, 1025)]
    check_call(*decode_inputs(len(lengths), keys), key_lengths=lengths)


@pytest.mark.parametrize(("queries", "heads"), [(5, 6), (3, 14), (16, 10)])
def test_a_few_rows_of_grouped_heads(backend, queries, heads):
    """These take a narrow tile, a wide one, and two."""
    inputs = decode_inputs(4, 300, queries, heads)
    options = {"key_lengths": [300, 2, 161, 99], "query_lengths": [queries, 3, 1, 0]}
    check_call(*inputs, **options, **BOTTOM_RIGHT)


@pytest.mark.parametrize("window_left", [None, 0, 290])
def test_left_padding_and_windows(backend, window_left):
    options = {"key_starts": [0, 333, 699, 700], "diagonal_offsets": [690, 500, 698, 2**62]}
    check_call(
        *decode_inputs(4, 700, queries=2), window_left=window_left, window_right=1, **options
    )


@pytest.mark.parametrize("has_bias", [False, True])
def test_keys_before_the_start_or_behind_the_window_are_not_read(backend, has_bias):
    query, key, value = decode_inputs(4, 304, queries=2)
    options = {"key_starts": torch.tensor([0, 3, 275, 299]), "window_left": 31, **BOTTOM_RIGHT}
    options["key_lengths"] = torch.tensor([304, 190, 304, 304])
    if has_bias:
        options |= {"bias": torch.randn(4, 1, 1, 304), "softcap": 3.0}
    expected = attention(query, key, value, **options)
    for batch, first in enumerate([271, 157, 275, 299]):
        key[batch, :, :first] = value[batch, :, :first] = NAN
        if has_bias:
            options["bias"][batch, ..., :first] = NAN
    assert_same(attention(query, key, value, **options), expected)


def test_softcap_and_a_bias_that_hides_whole_segments(backend):
    bias = torch.randn(3, 1, 1, 600)
    bias[0, ..., :450], bias[1, ..., 100:], bias[2] = -INF, -INF, -INF
    check_call(*decode_inputs(3, 600), bias=bias, softcap=3.0, key_lengths=[590, 600, 600])


def test_a_bias_for_each_head(backend):
    inputs = decode_inputs(2, 300, key_heads=4)
    check_call(*inputs, bias=torch.randn(4, 1, 300), softcap=3.0, scale=-0.2)


def test_segments_are_weighed_rightly_under_a_huge_bias(backend):
    """A logsumexp would lose each segment's count of keys there."""
    query, key, value = decode_inputs(1, 300)
    output, _ = attention(query * 0, key, value, bias=torch.full([300], -1e30), softcap=3.0)
    mean = value.float().mean(2, keepdim=True).repeat_interleave(2, 1)
    torch.testing.assert_close(output.float(), mean, atol=1e-3, rtol=2**-8)


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"), [(torch.float16, 192, 128), (torch.float32, 20, 3)], ids=str
)
def test_dtypes_and_head_dims(backend, dtype, dim, value_dim):
    inputs = decode_inputs(2, 300, queries=2, dim=dim, value_dim=value_dim, dtype=dtype)
    check_call(*inputs, key_lengths=[300, 77], **BOTTOM_RIGHT)


def test_more_segments_than_one_step_of_the_join_takes(backend):
    check_call(*decode_inputs(1, 9000, heads=2, key_heads=1))


def test_layouts_change_no_bit(backend):
    inputs = decode_inputs(2, 300, queries=3)
    expected = attention(*inputs)
    by_row = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    by_column = [tensor.mT.contiguous().mT for tensor in inputs]
    for layout in (by_row, by_column):
        if backend.name == "generated":
            assert_same(attention(*layout), expected)
        check_call(*layout)


def test_gradients_after_it(backend):
    check_gradients(*decode_inputs(2, 300, queries=2), key_lengths=[300, 40])


def test_which_calls_take_it():
    """Where no tuned kernel does. tests/kernels/test_decode_stream.py has AMD's."""

    def kernels(queries, keys, **options):
        with emulate("gfx950"), tuned_from(NEVER):
            names = explain(*decode_inputs(1, keys, queries), **options).kernels
        return [name.partition("_bf16")[0] + name.partition("scaled")[2] for name in names]

    assert kernels(1, 65) == kernels(8, 255) == ["decode_rows16"]
    assert kernels(9, 256) == kernels(16, 9000) == ["decode_rows64", "decode_combine"]
    assert kernels(1, 9000, window_left=99, **BOTTOM_RIGHT) == ["decode_rows16"]
    assert kernels(17, 256) == kernels(1, 64) == ["fwd"]
    assert kernels(1, 256, bias=torch.ones(4, 1, 256, dtype=torch.bool)) == ["fwd"]
    assert kernels(1, 256, dropout_p=0.1, dropout_seed=torch.tensor([1])) == ["fwd"]


@pytest.mark.parametrize("fewest_tuned_rows", [0, NEVER], ids=["tuned", "plain"])
def test_heads_that_share_keys_share_the_matrix_work(fewest_tuned_rows):
    """On one compute unit, so that each split is many steps long."""

    def matrix_instructions(heads, length):
        unit = _emulator.device_for_share(_emulator.DEVICES.index("gfx950"), 256)
        with standing_in(unit, "to_barrier") as chip, tuned_from(fewest_tuned_rows):
            attention(*decode_inputs(1, 2048, heads=heads, key_heads=1), torch.tensor([length]))
        return chip._stream.launches[0].matrix_instructions

    assert matrix_instructions(16, 2048) == matrix_instructions(1, 2048)
    assert matrix_instructions(1, 2048) == 8 * matrix_instructions(1, 256) > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example(device):
    settings = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = run(ROOT / "examples/decode_loop.py", **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("one captured graph" in result.stdout) == (device == "cuda")

"""Inputs at which the softmax's gradient cancels, or a logsumexp is too coarse. Default settings.

Each runs on the suite's backends, and with AITER's files both by default and forced.
"""

import contextlib

import pytest
import torch

from support.asm import emulating
from support.checks import assert_accurate, random_inputs, with_tensors
from torch_sdpa_rocm import attention, use_backend, varlen_attention
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of, plain_attention

NAMES = ["query", "key", "value"]
WITH_AITER = [
    ("wheel", "gfx950", "default"),
    ("wheel", "gfx950", "forced"),
    *(("checkout", chip, "default") for chip in ("gfx942", "gfx950", "gfx1250")),
    *(("checkout", chip, "forced") for chip in ("gfx942", "gfx1250")),
]


@pytest.fixture(params=WITH_AITER, ids="-".join)
def asm(request, monkeypatch, tmp_path):
    source, chip, choice = request.param
    with (
        emulating(source, chip, 128, monkeypatch, tmp_path) as asm,
        use_backend("asm") if choice == "forced" else contextlib.nullcontext(),
    ):
        yield asm


def with_a_sink(strength, place=0, value_size=1, *, rows=256, heads=1, **options):
    query, key, value = inputs = random_inputs(1, heads, rows, key_heads=1, **options)
    strength *= (query.shape[3] / 64) ** 0.25  # so that its logit does not depend on D
    query[..., 0], key[..., 0], key[:, :, place, 0] = strength, 0, strength
    value[:, :, place] *= value_size
    return inputs


def check(inputs, wanted=NAMES, attend=attention, **options):
    """A gradient of the logsumexp would widen the allowance and hide the error."""
    arguments = dict(zip(NAMES, inputs, strict=True), **with_tensors(options))
    grads = torch.randn_like(inputs[0]), None
    found = gradients_of(attend, grads, wanted, **arguments)
    assert gradient_inaccuracy(found, grads, **arguments) is None
    return found


def query_gradient(inputs, **options):
    arguments = dict(zip(NAMES, inputs, strict=True), **with_tensors(options))
    return gradients_of(attention, (torch.randn_like(inputs[0]), None), NAMES, **arguments)["query"]


def products_by_kernel(asm):
    return {
        launch.kernel.partition("_bf16")[0]: launch.matrix_instructions
        for launch in asm.emulation._stream.launches
    }


def was_redone(asm):
    products = products_by_kernel(asm)
    assert products["aiter::fmha_bwd_hd128"] > 0
    assert (products["bwd_redo_dq"] > 0) == (products["bwd_redo_dkdv"] > 0)
    return products["bwd_redo_dq"] > 0


# A late sink meets a running maximum that may lag. Trained models give a sink small values.
SINKS = [(8, 0, 1), (8, 150, 1), (9, 150, 0.1), (11, 255, 1)]


@pytest.mark.parametrize("sink", SINKS, ids=str)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.sampled
def test_a_sink(backend, dim, sink):
    for _ in range(3):
        check(with_a_sink(*sink, dim=dim))


@pytest.mark.parametrize("sink", SINKS, ids=str)
def test_a_sink_with_aiter(asm, sink):
    for is_causal in (False, False, True):
        check(with_a_sink(*sink, dim=128, heads=2), is_causal=is_causal)
        assert not was_redone(asm)


def test_a_sink_in_fp16(backend):
    check(with_a_sink(10, 150, dim=128, dtype=torch.float16))


@pytest.mark.parametrize("wanted", [NAMES, ["key"]], ids="+".join)
@pytest.mark.parametrize(
    ("queries", "keys", "sink"),
    [(5, 1, 0), (1, 2, 0), (3, 3, 0), (200, 2, 0), (100, 100, 7), (200, 200, 8)],
)
@pytest.mark.sampled
def test_a_key_that_takes_most_of_the_weight(backend, queries, keys, sink, wanted):
    for _ in range(6):
        query, key, _ = inputs = random_inputs(1, 1, queries, keys)
        if sink:
            query[..., 0], key[..., 0], key[:, :, 0, 0] = sink, 0, sink
        check(inputs, wanted)


def packed(query, key, value):
    offsets, rows = torch.tensor([0, query.shape[2]]), query.shape[2]
    tokens = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output, logsumexp = varlen_attention(*tokens, offsets, offsets, rows, rows)
    return output.transpose(0, 1)[None], logsumexp[None]


def test_a_sink_in_a_packed_batch(backend):
    check(with_a_sink(8, 150, heads=2), attend=packed)


def with_a_zero_in_the_sinks_value(dim):
    """That element of the output is inexact, though rounding takes nothing that matters."""
    _, _, value = inputs = with_a_sink(16, dim=dim)
    value[:, :, 0, 5] = 0
    return inputs


def check_few_keys(dim):
    for _ in range(6):
        _, key, _ = inputs = random_inputs(queries=200, dim=dim)
        key[:, :, 1] = key[:, :, 0]
        assert query_gradient(inputs, key_lengths=[2]).abs().max() <= 1e-6
    for length in (2, 2, 2, 1):
        check(random_inputs(queries=200, dim=dim), key_lengths=[length])


def test_few_keys_in_a_long_batch(backend):
    check_few_keys(64)


def test_few_keys_with_aiter(asm):
    if asm.takes_lengths:
        check_few_keys(128)
    for inputs in (with_a_sink(32, dim=128), with_a_zero_in_the_sinks_value(128)):
        check(inputs)
        assert was_redone(asm)


@pytest.mark.parametrize("strength", [13, 16, 32])
def test_a_key_that_takes_all_the_weight(backend, strength):
    check(with_a_sink(strength, 150))
    check(with_a_zero_in_the_sinks_value(64))


@pytest.mark.parametrize("dim", [64, 128])
def test_identical_keys_give_no_gradient_to_the_query(backend, dim):
    for _ in range(4):
        _, key, _ = inputs = random_inputs(queries=64, keys=2, dim=dim)
        key[:, :, 1] = key[:, :, 0]
        # What the CPU's fp32 sums leave is below any gradient's last bit.
        assert query_gradient(inputs).abs().max() <= (0 if backend.name == "generated" else 1e-6)


def with_common_parts(dim):
    query, key, value = random_inputs(queries=256, dim=dim)
    return query / 4, key + 8 * torch.randn(dim).bfloat16(), value + 4


def test_keys_and_values_with_a_large_common_part(backend):
    check(with_common_parts(64))


def test_a_large_common_part_with_aiter(asm):
    check(with_common_parts(128))
    assert not was_redone(asm)


@pytest.mark.parametrize("lowest", [-1e4, -1e9, "minimum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_that_a_finite_mask_hides_whole(backend, dtype, lowest):
    """The bias absorbs the scores in fp32, so plain PyTorch is the measure here, and fp64 is not."""
    inputs = random_inputs(
        queries=40, keys=150, dim=32 if dtype == torch.float32 else 64, dtype=dtype
    )
    bias = torch.zeros(40, 150)
    bias[:, :130] = bias[:3] = torch.finfo(dtype).min if lowest == "minimum" else lowest
    arguments = dict(zip(NAMES, inputs, strict=True), bias=bias)
    widened = {name: tensor.float() for name, tensor in arguments.items()}
    grads = torch.randn_like(inputs[0]), None
    tolerance = 2**-6 if dtype == torch.bfloat16 else 1e-3 if lowest == -1e4 else 1e-5

    def assert_close(found, expected):
        assert (found - expected).abs().max() <= tolerance * expected.abs().max()

    assert_close(attention(**arguments)[0], plain_attention(**widened)[0])
    for wanted in ([*NAMES, "bias"], ["value"]):
        expected = gradients_of(plain_attention, grads, wanted, **widened)
        for name, gradient in gradients_of(attention, grads, wanted, **arguments).items():
            assert_close(gradient, expected[name])


def test_a_finite_mask_is_added_in_fp32_where_the_cpu_sums_in_fp64():
    query, key, value = random_inputs(dtype=torch.float32)
    torch.set_float32_matmul_precision("medium")
    try:
        output, _ = attention(query, key, value, bias=torch.tensor(-1e9))
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(output, value.mean(2, keepdim=True).expand_as(output))


def check_huge_scores(rows, dim):
    query, key, value = inputs = random_inputs(queries=rows, dim=dim)
    query.fill_(133120), key.fill_(133120)
    output, logsumexp = attention(*inputs)
    torch.testing.assert_close(output, value.mean(2, keepdim=True).expand_as(output))
    assert_accurate((output, logsumexp), *inputs)
    check(inputs)

    # Only some rows are huge, and each of those is one-hot.
    query, key, value = inputs = random_inputs(queries=rows, dim=dim)
    query[:, :, 130:140] *= 2.0**30
    assert_accurate(attention(*inputs, is_causal=True), *inputs, is_causal=True)
    check(inputs, is_causal=True)


def test_huge_values_under_a_late_key_that_outweighs_the_earlier_ones(backend):
    """A kernel that keeps an earlier maximum weighs them by more than 1, which may overflow."""
    query, key, value = random_inputs(1, 1, queries=160, keys=300, dim=64)
    query.zero_(), key.zero_(), value.fill_(2.0**110)
    query[..., 0], key[:, :, 290, 0] = torch.linspace(0, 20, 160), 1
    output, _ = attention(query, key, value, scale=1.0)
    torch.testing.assert_close(output, value[:, :, :160])


@pytest.mark.parametrize("factor", [0, 50, torch.nan, torch.inf])
def test_a_row_s_bits_do_not_depend_on_its_neighbours(backend, factor):
    """The tuned kernels decide for a whole wave whether to look for the rows' maxima."""
    query, key, value = random_inputs(1, 1, queries=160, keys=600, dim=64)
    key *= torch.linspace(0.2, 5, 600)[:, None]
    factors = torch.where(torch.arange(160) % 7 == 0, 1.0, factor).to(query.dtype)
    calls = (attention(rows, key, value) for rows in (query, query * factors[:, None]))
    for alone, beside in zip(*calls, strict=True):
        assert torch.equal(alone[:, :, ::7], beside[:, :, ::7])


def test_huge_scores(backend):
    check_huge_scores(160, 128)


def test_huge_scores_with_aiter(asm):
    check_huge_scores(160 if asm.takes_lengths else 256, 128)
    assert was_redone(asm)


def test_huge_negative_scores_before_ordinary_ones(asm):
    """In a few rows AITER's sum of weights stays finite, and its sum of values does not."""
    for _ in range(3):
        query, key, _ = inputs = random_inputs(queries=256, keys=512, dim=128)
        query[..., 0], query[..., 1] = 1.3e5 + 6e4 * torch.rand(256), 1000 * torch.rand(256)
        key[..., :2], key[:, :, :256, 0] = 0, -2.8e5
        key[:, :, 0, :2] = torch.tensor([-1.4e5, -1000])
        assert_accurate(attention(*inputs), *inputs)


def test_ordinary_inputs_cost_the_kernels_that_redo_no_product(asm):
    inputs = random_inputs(2, 2, 256, dim=128)
    attention(*inputs, is_causal=True)
    check(inputs, is_causal=True)
    assert not was_redone(asm) and products_by_kernel(asm)["asm_finish"] == 0

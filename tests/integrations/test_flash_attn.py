"""`torch_sdpa_rocm.flash_attn` keeps FlashAttention-2's conventions, held to the fp64 oracle."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.aiter import chip_directory
from support.asm import without_estimates
from support.checks import INF, assert_accurate, assert_same, random_grads, random_inputs
from support.mock_hip import skip_unless_buildable
from support.pages import paginate
from support.processes import run_python
from torch_sdpa_rocm import flash_attn, record
from torch_sdpa_rocm.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from torch_sdpa_rocm.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from torch_sdpa_rocm.ops import _draw_seed
from torch_sdpa_rocm.reference import dense_attention_reference
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of
from torch_sdpa_rocm.testing._packing import Packing

NAMES = ["query", "key", "value"]
CAUSAL = {"is_causal": True}
SLOPES = torch.tensor([[0.01, 0.02, 0.05, 0.1], [0.2, 0.0, 0.03, 0.07], [0.04, 0.3, 0.06, 0.08]])
# FlashAttention's arguments, and what they mean to the oracle.
CONVENTIONS = {
    "defaults": ({}, {}),
    "causal": ({"causal": True}, CAUSAL),
    "window": ({"window_size": (9, 3)}, {"window_left": 9, "window_right": 3}),
    "causal_window": ({"causal": True, "window_size": (9, 3)}, CAUSAL | {"window_left": 9}),
    "left_side": ({"window_size": [0, -1]}, {"window_left": 0}),
    "right_side": ({"window_size": (-1, 0)}, CAUSAL),
    "negatives": ({"window_size": (-7, -2), "softcap": -1.0}, {}),
    "tensor_window": ({"window_size": torch.tensor([5, 2])}, {"window_left": 5, "window_right": 2}),
    "numpy_window": ({"window_size": np.array([-1, 2])}, {"window_right": 2}),
    "scale": ({"softmax_scale": 0.3}, {"scale": 0.3}),
    "zero_scale": ({"softmax_scale": 0.0}, {"scale": 0.0}),
    "softcap": ({"softcap": 1.5}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": SLOPES[0]}, {"alibi_slopes": SLOPES[0]}),
    "alibi_by_batch": ({"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES}),
    "deterministic": ({"causal": True, "deterministic": True}, CAUSAL),
}
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Dense:
    """Calls in the oracle's layout and with its -inf, so that the usual checks apply."""

    def __init__(self, queries=20, keys=31, **sizes):
        self.inputs = random_inputs(3, 4, queries, keys, key_heads=2, **sizes)
        self.meaning = {"alignment": "bottom_right"}

    def call(self, *inputs, function=flash_attn_func, **arguments):
        q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in inputs)
        output, logsumexp, matrix = function(q, k, v, return_attn_probs=True, **arguments)
        assert output.is_contiguous() and logsumexp.is_contiguous()
        return output.transpose(1, 2), logsumexp, matrix

    def results(self, query, key, value, **arguments):
        output, logsumexp, _ = self.call(query, key, value, **arguments)
        assert not logsumexp.isneginf().any()
        return output, logsumexp.masked_fill(logsumexp == INF, -INF)

    def check_forward(self, arguments, meaning):
        results = self.results(*self.inputs, **arguments)
        assert_accurate(results, *self.inputs, **self.meaning, **meaning)

    def check_backward(self, arguments, meaning, wanted=NAMES):
        inputs = dict(zip(NAMES, self.inputs, strict=True))
        oracle = inputs | self.meaning | meaning
        grads = random_grads(**oracle)
        if "dropout_p" in arguments:
            torch.manual_seed(1)
        found = gradients_of(self.results, grads, wanted, **inputs, **arguments)
        assert gradient_inaccuracy(found, grads, **oracle) is None

    def check(self, arguments, meaning):
        self.check_forward(arguments, meaning)
        self.check_backward(arguments, meaning)


class Packed(Dense):
    """The tokens before and after the sequences are NaN."""

    def __init__(self, queries=(20, 0, 33), keys=(31, 5, 12), **sizes):
        super().__init__(max(queries), max(keys), **sizes)
        self.rows, self.keys = Packing(list(queries), 2, 3), Packing(list(keys), 1, 0)
        self.meaning |= {"query_lengths": self.rows.lengths, "key_lengths": self.keys.lengths}
        self.sequences = self.rows.offsets, self.keys.offsets, max(queries), max(keys)

    def stored(self, key, value):
        return self.keys.pack(key), self.keys.pack(value), {}

    def call(self, query, key, value, function=flash_attn_varlen_func, **arguments):
        q, (k, v, table) = self.rows.pack(query), self.stored(key, value)
        output, logsumexp, matrix = function(
            q, k, v, *self.sequences, return_attn_probs=True, **table, **arguments
        )
        assert output.is_contiguous() and logsumexp.is_contiguous()
        return self.rows.unpack(output), self.rows.unpack(logsumexp.T, INF), matrix


class Paged(Packed):
    page_size = 16

    def stored(self, key, value):
        *caches, table = paginate(key, value, self.keys.lengths, self.page_size)
        return *(cache.transpose(1, 2).contiguous() for cache in caches), {"block_table": table}


def leaves(*shape, count=3, **options):
    return [torch.randn(shape, **options, requires_grad=True) for _ in range(count)]


def operators_of(passes):
    return [run.operator for run in passes]


def test_signatures():
    shared = (
        "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "alibi_slopes=None, deterministic=False, return_attn_probs=False"
    )
    sequences = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    for function, expected in {
        flash_attn_func: f"q, k, v, {shared}",
        flash_attn_kvpacked_func: f"q, kv, {shared}",
        flash_attn_qkvpacked_func: f"qkv, {shared}",
        flash_attn_varlen_func: f"q, k, v, {sequences}, {shared}, block_table=None",
        flash_attn_varlen_kvpacked_func: f"q, kv, {sequences}, {shared}",
        flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {shared}",
    }.items():
        parameters = inspect.signature(function).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == expected
        assert getattr(flash_attn.flash_attn_interface, function.__name__) is function


def test_the_package_brings_it_and_no_top_level_module():
    result = run_python("""
        import sys, torch_sdpa_rocm
        print(torch_sdpa_rocm.flash_attn.bert_padding.pad_input.__name__, "flash_attn" in sys.modules)
    """)
    assert result.stdout == "pad_input False\n", result.stderr


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("form", [Dense, lambda: Dense(31, 20), Packed, Paged])
def test_conventions(form, convention):
    form().check_forward(*CONVENTIONS[convention])
    refuses_others = form is Paged and convention == "deterministic"
    form().check_backward(*CONVENTIONS[convention], ["query"] if refuses_others else NAMES)


@pytest.mark.sampled
@pytest.mark.parametrize("convention", ["window", "causal_window", "deterministic"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_on_each_backend(backend, is_packed, convention):
    form = Packed((140, 0, 70), (150, 9, 30)) if is_packed else Dense(140, 150)
    form.check(*CONVENTIONS[convention])


def test_the_diagonal_is_bottom_right_and_an_empty_row_has_infinity():
    q, k, v = torch.zeros(1, 4, 1, 2), torch.zeros(1, 2, 1, 2), torch.eye(2).view(1, 2, 1, 2)
    output, logsumexp, matrix = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert output[0, :, 0].tolist() == [[0, 0], [0, 0], [1, 0], [0.5, 0.5]]
    torch.testing.assert_close(logsumexp, torch.tensor([[[INF, INF, 1, 2]]]).log())
    assert (matrix.shape, matrix.dtype) == ((0,), q.dtype)


@pytest.mark.parametrize("slopes", [SLOPES[0], SLOPES], ids=["by_head", "by_batch"])
@pytest.mark.parametrize(
    ("arguments", "left", "is_by_key"),
    [
        ({"causal": True}, None, True),
        ({"window_size": (-1, 0)}, None, True),
        ({"causal": True, "window_size": (31, -1)}, 31, True),
        ({"causal": True, "window_size": (30, -1)}, 30, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", [Dense, Packed, Paged])
def test_the_logsumexp_of_causal_alibi_counts_from_the_first_key(
    form, arguments, left, is_by_key, slopes
):
    """Unless there is a window shorter than the keys."""
    by_key = {"bias": slopes[..., None, None] * torch.arange(31)}
    meaning = CAUSAL | {"window_left": left} | (by_key if is_by_key else {"alibi_slopes": slopes})
    form(dtype=torch.float32).check_forward(arguments | {"alibi_slopes": slopes}, meaning)


@pytest.mark.parametrize("is_varlen", [False, True])
@pytest.mark.parametrize("together", [2, 3])
def test_packed_forms_pass_every_argument_on(together, is_varlen):
    offsets = torch.tensor([0, 4, 9, 18], dtype=torch.int32)
    tokens = (18,) if is_varlen else (3, 6)
    q, k, v = inputs = leaves(*tokens, 4, 8)
    stacked = [q, torch.stack([k, v], -3)] if together == 2 else [torch.stack(inputs, -3)]
    sequences = (offsets, offsets, 9, 9) if is_varlen else ()
    plain, *packed = (
        (flash_attn_varlen_func, flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func)
        if is_varlen
        else (flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func)
    )

    def run(function, *arguments):
        torch.manual_seed(1)
        results = function(*arguments, 0.2, 0.7, True, (3, 1), 2.0, SLOPES, True, True)
        with record() as passes:
            gradients = torch.autograd.grad(results[0].square().sum(), inputs)
        assert len(passes) == 2
        return *results, *gradients

    found = run(packed[together - 2], *stacked, *sequences[:: together - 1])
    assert_same(found, run(plain, *inputs, *sequences))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (3, 2, 1, 0)], ids=str)
def test_the_output_can_be_viewed_whatever_the_strides(order):
    inputs = leaves(2, 5, 3, 8)
    strided = [tensor.permute(order).contiguous().permute(order) for tensor in inputs]
    expected = flash_attn_func(*inputs).view(10, 24)
    torch.testing.assert_close(flash_attn_func(*strided).view(10, 24), expected)
    offsets, tokens = torch.tensor([0, 5]), [tensor[0] for tensor in strided]
    output = flash_attn_varlen_func(*tokens, offsets, offsets, torch.tensor(5), np.int32(5))
    torch.testing.assert_close(output.view(5, 24), expected[:5])


def seeded_dropout(p):
    """The seed that the next call draws."""
    torch.manual_seed(1)
    seed = _draw_seed(torch.empty(0))
    torch.manual_seed(1)
    return {"dropout_p": p, "dropout_seed": seed}


@pytest.mark.parametrize("convention", ["causal", "window", "softcap", "alibi_by_batch", "scale"])
@pytest.mark.parametrize("form", [Dense, Packed])
def test_s_dmask_holds_the_weights_and_which_were_dropped(form, convention):
    form, (arguments, meaning) = form(dtype=torch.float32), CONVENTIONS[convention]
    query, key, _ = form.inputs
    dropout = seeded_dropout(0.3)
    matrix = form.call(*form.inputs, dropout_p=0.3, **arguments)[2]
    assert (matrix.shape, matrix.dtype) == ((3, 4, 128, 128), query.dtype)

    def weights(**options):
        identity = torch.eye(31).expand(3, 2, 31, 31)
        found, _ = dense_attention_reference(
            query, key, identity, **form.meaning, **meaning, **options
        )
        return torch.nn.functional.pad(found, (0, 128 - 31, 0, 128 - query.shape[2]))

    every = weights()
    assert torch.equal(matrix < 0, (every > 0) & (weights(**dropout) == 0))
    expected = (every / every.amax(-1, keepdim=True)).nan_to_num(0)
    torch.testing.assert_close(matrix.abs(), expected.float())


def test_a_dropped_weight_is_negative_however_small():
    q, k, v = torch.randn(3, 1, 64, 2, 8).half()
    matrices = []
    for scale in (0.0, 100.0):
        torch.manual_seed(1)
        matrices.append(flash_attn_func(q, k, v, 0.5, scale, return_attn_probs=True)[2])
    assert matrices[0].min() == -1 and torch.equal(matrices[0] < 0, matrices[1] < 0)


@pytest.mark.sampled
@pytest.mark.parametrize("deterministic", [False, True])
def test_dropout_on_each_backend(backend, deterministic):
    form = Packed((40, 0, 60), (90, 3, 33))
    arguments = {"dropout_p": 0.3, "deterministic": deterministic}
    form.check(arguments, seeded_dropout(0.3))


class _NotingTheSetting(TorchDispatchMode):
    was_on = False

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.was_on |= torch.are_deterministic_algorithms_enabled()
        return operator(*arguments, **keywords or {})


def backward_tiers(function, device="cpu", **arguments):
    inputs = leaves(1, 256, 1, 128, dtype=torch.bfloat16, device=device)
    output = function(*inputs, **arguments)
    with record() as passes:
        output.sum().backward()
    return {run.tier for run in passes}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_deterministic_avoids_aiters_backward_for_that_call_alone(is_compiled, monkeypatch):
    skip_unless_buildable("gfx942")
    monkeypatch.setenv("AITER_ASM_DIR", str(chip_directory("wheel", "gfx942")))
    function = flash_attn_func
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with without_estimates(), emulate("gfx942"):
        assert backward_tiers(function, deterministic=True) == {"portable"}
        assert backward_tiers(function) == {"asm"}


@pytest.mark.gpu
def test_deterministic_holds_in_compiled_code_on_the_gpu():
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_func, fullgraph=True)
    assert backward_tiers(compiled, "cuda", deterministic=True) == {"portable"}
    assert backward_tiers(compiled, "cuda") == backward_tiers(flash_attn_func, "cuda")


@pytest.mark.sampled
def test_deterministic_keeps_to_kernels_without_atomics_and_sets_nothing(backend):
    inputs = leaves(1, 300, 2, 64, dtype=torch.bfloat16)
    with _NotingTheSetting() as mode, record() as passes:
        output = flash_attn_func(*inputs, deterministic=True)
        grad = torch.randn_like(output)
        runs = [torch.autograd.grad(output, inputs, grad, retain_graph=True) for _ in range(2)]
    assert_same(*runs)
    assert {run.tier for run in passes[1:]} in ({"portable"}, {"cpu"}, {"reference"})
    assert not mode.was_on and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("wanted", [["query"], ["value"], ["query", "key"]], ids=str)
def test_deterministic_computes_only_the_wanted_gradients(wanted):
    with record() as passes:
        Dense().check_backward({"deterministic": True}, {}, wanted)
    assert len(passes) == 1 + len(wanted)


def test_deterministic_under_checkpointing_threads_and_torch_func():
    (x,) = leaves(2, 9, 2, 8, count=1)

    def loss(x, deterministic=True):
        return flash_attn_func(x, x, x, causal=True, deterministic=deterministic).square().sum()

    (expected,) = torch.autograd.grad(loss(x, False), x)
    checkpointed = torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(
            pool.submit(torch.autograd.grad, checkpointed, x).result()[0], expected
        )
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x[:, None])[:, 0], expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("queries", "convention"), [((40, 0, 7), "causal_window"), ((1, 1, 0), "defaults")], ids=str
)
def test_pages_are_read_in_place(backend, queries, convention):
    with record() as passes:
        Paged(queries, (300, 2, 77), dim=128).check_forward(*CONVENTIONS[convention])
    assert operators_of(passes) == ["paged_attention"]


@pytest.mark.sampled
def test_pages_are_gathered_for_other_masks_and_for_gradients(backend):
    with record() as passes:
        Paged().check(*CONVENTIONS["window"])
    assert operators_of(passes) == ["attention"] * 3


@pytest.mark.parametrize(("page_size", "dim"), [(768, 8), (16, 264)])
def test_pages_and_heads_of_any_size_are_read_in_place(page_size, dim):
    form = Paged(dim=dim)
    form.page_size = page_size
    with record() as passes:
        form.check_forward(*CONVENTIONS["causal"])
    assert operators_of(passes) == ["paged_attention"]


@pytest.mark.parametrize("form", [Packed, Paged])
@pytest.mark.parametrize("lengths", [((0, 0, 0), (3, 1, 2)), ((3, 1, 2), (0, 0, 0))], ids=str)
def test_no_queries_or_no_keys(form, lengths):
    form(*lengths).check_forward({"causal": True, "alibi_slopes": SLOPES}, CAUSAL)
    form(*lengths).check_forward({}, {})


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ([torch.float16] * 3, torch.float16),
        ([torch.float32] * 3, torch.bfloat16),
        ([torch.float32, torch.float32, torch.bfloat16], torch.bfloat16),
    ],
    ids=str,
)
def test_autocast_casts_only_what_flash_attention_would_refuse(dtypes, expected, deterministic):
    inputs = [torch.randn(1, 9, 2, 8, dtype=dtype, requires_grad=True) for dtype in dtypes]
    offsets = torch.tensor([0, 9])

    def both(q, k, v):
        sequences = q[0], k[0], v[0], offsets, offsets, 9, 9
        dense = flash_attn_func(q, k, v, deterministic=deterministic)
        return dense + flash_attn_varlen_func(*sequences, deterministic=deterministic)

    wanted = both(*(tensor.to(expected) for tensor in inputs))
    for function in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            output = function(*inputs)
        assert output.dtype == expected and torch.equal(output, wanted)
        gradients = (
            torch.autograd.grad(x.sum(), inputs, retain_graph=True) for x in (output, wanted)
        )
        torch.testing.assert_close(*gradients)
    torch.compiler.reset()


@on_each_device
@pytest.mark.parametrize("deterministic", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_new_lengths(device, deterministic):
    def loss(qkv, offsets, longest):
        options = {"causal": True, "window_size": (5, -1), "deterministic": deterministic}
        dense = flash_attn_qkvpacked_func(qkv[None], **options)
        packed, logsumexp, _ = flash_attn_varlen_qkvpacked_func(
            qkv, offsets, longest, return_attn_probs=True, **options
        )
        return (dense.view(-1) * packed.view(-1)).sum() + logsumexp.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for ends, longest in [([0, 9, 15, 21], 12), ([0, 7, 7, 20, 30], 13)]:
        (qkv,) = leaves(ends[-1], 3, 2, 64, count=1, device=device)
        arguments = qkv, torch.tensor(ends, dtype=torch.int32, device=device), longest
        with record() as passes:
            found = torch.autograd.grad(compiled(*arguments), qkv)
        assert len(passes) == (6 if deterministic else 4)
        expected = torch.autograd.grad(loss(*arguments), qkv)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("form", "arguments", "dynamic"),
    [
        (Dense, {"dropout_p": 0.3, "causal": True}, False),
        (Dense, {"window_size": (40, 0)}, True),
        (Packed, {"dropout_p": 0.3, "causal": True}, False),
        (Paged, {"causal": True}, True),
        (Paged, {"window_size": (9, 3), "softcap": 2.0}, False),
    ],
)
def test_every_path_compiles_whole(form, arguments, dynamic):
    function = flash_attn_func if form is Dense else flash_attn_varlen_func
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    form, runs = form(), []
    for each in (function, compiled):
        torch.manual_seed(1)
        runs.append(form.call(*form.inputs, function=each, alibi_slopes=SLOPES, **arguments))
    assert_same(*runs)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_max_seqlen_may_be_a_tensor_in_compiled_code():
    def attend(qkv, offsets):
        return flash_attn_varlen_qkvpacked_func(qkv, offsets, offsets.diff().max(), causal=True)

    arguments = torch.randn(9, 3, 2, 8), torch.tensor([0, 4, 9])
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), attend(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_a_paged_call_is_captured_and_replays_with_new_lengths(causal):
    with torch.device("cuda"):
        q, (k, v) = torch.randn(9, 4, 128).bfloat16(), torch.randn(2, 4, 16, 2, 128).bfloat16()
        rows, keys = torch.tensor([[0, 4, 9], [0, 20, 50]], dtype=torch.int32)
        table, later = torch.tensor([[3, 1], [0, 2]]).int(), torch.tensor([[0, 6, 8], [0, 31, 33]])

    def call():
        return flash_attn_varlen_func(q, k, v, rows, keys, 8, 32, causal=causal, block_table=table)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call()
    rows.copy_(later[0])
    keys.copy_(later[1])
    graph.replay()
    assert torch.equal(output, call())


def paged_arguments(**changes):
    offsets = torch.tensor([0, 2, 6])
    arguments = {"q": torch.ones(6, 2, 8), "k": torch.ones(2, 4, 2, 8), "v": torch.ones(2, 4, 2, 8)}
    arguments |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    arguments |= {"max_seqlen_q": 4, "max_seqlen_k": 4, "block_table": torch.tensor([[1], [0]])}
    return arguments | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(1, 6, 2, 8)}, r"q must be \[Tq, Hq, D\], got shape \[1, 6, 2, 8\]"),
        ({"v": None}, r"v must be \[pages, page_size, Hk, Dv\], got NoneType"),
        ({"block_table": None}, r"k must be \[Tk, Hk, D\], got shape \[2, 4, 2, 8\]"),
        ({"block_table": torch.tensor([1, 0])}, r"block_table must be \[B, max_pages\]"),
        ({"cu_seqlens_k": torch.tensor([0, 2])}, r"cu_seqlens_k must have shape \[3\]"),
        ({"window_size": (3,)}, r"window_size must be \(left, right\), got \(3,\)"),
        ({"window_size": (2.5, 0)}, r"window_size\[0\] must be an integer, got 2.5"),
        ({"max_seqlen_k": None}, "max_seqlen_k must be an integer, got None"),
        ({"dropout_p": 0.1}, "dropout_p must be 0 with a block_table, got 0.1"),
        ({"max_seqlen_q": 3}, "max_seqlen_q is less than the longest sequence"),
        ({"max_seqlen_q": 1}, "max_seqlen_q is less than the longest sequence"),
        ({"block_table": torch.tensor([[1], [-1]])}, "block_table points outside the cache"),
        ({"max_seqlen_k": 3}, "max_seqlen_k is less than the longest sequence"),
        ({"k": leaves(2, 4, 2, 8)[0], "deterministic": True}, "are not deterministic"),
    ],
)
def test_refusals_of_a_paged_call(changes, message):
    with pytest.raises(RuntimeError, match=message):
        flash_attn_varlen_func(**paged_arguments(**changes))


@pytest.mark.parametrize("deterministic", [False, True])
def test_refusals_of_a_dense_call(deterministic):
    qkv = torch.ones(1, 5, 3, 2, 8)
    for arguments, message in [
        ({"qkv": qkv[:, :, :2]}, r"qkv must be \[B, S, 3, H, D\], got shape \[1, 5, 2, 2, 8\]"),
        ({"dropout_p": 1.0}, "dropout_p must be"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes must be float32, of shape"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes has no gradient"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            flash_attn_qkvpacked_func(**{"qkv": qkv} | arguments, deterministic=deterministic)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_padding_helpers(dtype):
    (states,) = leaves(3, 4, 2, count=1)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]], dtype=dtype)
    tokens, indices, offsets, longest, used = unpad_input(states, mask)
    assert (indices.tolist(), offsets.tolist()) == ([0, 1, 9, 10, 11], [0, 2, 2, 5])
    assert (longest, type(longest), used.tolist()) == (3, int, [2, 0, 3])
    assert offsets.dtype == used.dtype == torch.int32
    assert torch.equal(tokens, index_first_axis(states.flatten(0, 1), indices))

    restored, kept = pad_input(tokens, indices, 3, 4), mask[..., None].expand(3, 4, 2).float()
    assert torch.equal(restored, states * kept)
    assert torch.equal(torch.autograd.grad(restored.sum(), states)[0], kept)

    unused = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=dtype)
    _, _, offsets, longest, used = unpad_input(states, mask, unused)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 5, 8], 4, [2, 0, 3])

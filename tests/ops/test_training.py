"""Backward as PyTorch sees it: compilation, transforms, counters, and where it runs."""

import re

import pytest
import torch
import torch.utils.checkpoint
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from support.aiter import chip_directory
from support.checks import assert_same, random_inputs
from support.processes import ROOT, run
from torch_sdpa_rocm import attention, scaled_dot_product_attention, use_backend, varlen_attention
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm._registration.schemas import BACKWARD_OF, WITH_RESIDUAL
from torch_sdpa_rocm.generator.store import kernel_for_dispatcher
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of

ops = torch.ops.sdpa_rocm
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def leaves(*sizes, **options):
    return [tensor.requires_grad_() for tensor in random_inputs(*sizes, **options)]


def loss(query, key, value, lengths=None, bias=None):
    output, logsumexp = attention(query, key, value, lengths, bias=bias, is_causal=True)
    return output.float().square().sum() + logsumexp.nan_to_num(neginf=0).sum()


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(packed):
    offsets = torch.tensor([0, 1, 4])
    operator = ops.varlen_attention.default if packed else ops.attention.default
    inputs = [
        t[0] if packed else t.transpose(1, 2) for t in random_inputs(2, 4, queries=4, value_dim=24)
    ]
    rest = (
        (offsets, offsets, 3, 3)
        if packed
        else (torch.tensor([4, 1]), None, None, None, torch.randn(4))
    )
    options = {"dropout_p": 0.5, "dropout_seed": torch.tensor([3])}
    results = operator(*inputs, *rest, **options)
    for wanted in ([True, True, True, not packed, False], [False, True, False, False, False]):
        arguments = *map(torch.randn_like, results), *results, wanted, *inputs, *rest
        torch.library.opcheck(BACKWARD_OF[operator], arguments, options)
    for tensor in (*inputs, *rest[4:]):
        tensor.requires_grad_()
    torch.library.opcheck(operator, (*inputs, *rest), options)


@on_each_device
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_new_lengths_and_shapes(device):
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for size, lengths in [(16, [16, 3]), (16, [0, 9]), (21, [20, 1, 7])]:
        with torch.device(device):
            inputs, lengths = leaves(len(lengths), 4, queries=size), torch.tensor(lengths)
        found, expected = (
            torch.autograd.grad(f(*inputs, lengths), inputs) for f in (compiled, loss)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_lengths_and_no_sync():
    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    with torch.device("cuda"):
        inputs, batches = leaves(2, 4), torch.tensor([[16, 3], [0, 9], [5, 5], [1, 16], [7, 0]])
    for step, lengths in enumerate(batches):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        try:
            found, expected = (
                torch.autograd.grad(f(*inputs, lengths), inputs) for f in (compiled, loss)
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(found, expected)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_compiled_autograd_after_an_eager_forward():
    inputs, lengths = leaves(2, 2), torch.tensor([16, 3])
    expected = torch.autograd.grad(loss(*inputs, lengths), inputs)
    with emulate("gfx950") as chip:
        total = loss(*inputs, lengths)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    torch.testing.assert_close([t.grad for t in inputs], list(expected), atol=0.05, rtol=0.02)
    assert chip.launches[1:] == ["bwd_dq_bf16_d64", "bwd_dkdv_bf16_d64"]


def test_export_keeps_the_operator():
    class Model(torch.nn.Module):
        forward = staticmethod(lambda query, key, value, lengths: loss(query, key, value, lengths))

    inputs = leaves(2, 2)
    program = torch.export.export(Model(), (*inputs, torch.tensor([16, 3])))
    assert "sdpa_rocm.attention" in str(program)
    lengths = torch.tensor([0, 9])
    assert_same(
        *(torch.autograd.grad(f(*inputs, lengths), inputs) for f in (program.module(), loss))
    )


def test_autocast_gives_gradients_in_the_inputs_dtype():
    inputs = leaves(dtype=torch.float32)
    with torch.autocast("cpu"):
        found = torch.autograd.grad(loss(*inputs), inputs)
    assert_same(found, torch.autograd.grad(loss(*(tensor.bfloat16() for tensor in inputs)), inputs))


@pytest.mark.parametrize("bias", [None, torch.linspace(0, 1, 5)], ids=["folded", "looped"])
def test_vmap_of_grad(bias):
    queries = torch.randn(2, 3, 2, 5, 8)  # mapped over dimension 1
    key, value = torch.randn(2, 2, 1, 5, 8)
    lengths = torch.tensor([[5, 2], [0, 3], [1, 5]])
    wanted = (0, 2) if bias is None else (0, 2, 4)
    per_sample = torch.func.vmap(torch.func.grad(loss, wanted), (1, None, None, 0, None))
    found = per_sample(queries, key, value, lengths, bias)
    for index in range(3):
        arguments = [queries[:, index], key, value, lengths[index], bias]
        for place in wanted:
            arguments[place] = arguments[place].clone().requires_grad_()
        expected = torch.autograd.grad(loss(*arguments), [arguments[place] for place in wanted])
        torch.testing.assert_close([gradient[index] for gradient in found], list(expected))


def test_transforms_of_packed_calls_and_of_dropout():
    def packed(tokens):
        return varlen_attention(tokens, tokens, tokens, *[torch.tensor([0, 2, 5])] * 2, 3, 3)[
            0
        ].sum()

    tokens = torch.randn(3, 5, 2, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(map(packed, tokens)), tokens)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(packed))(tokens), expected)

    same = torch.randn(1, 1, 9, 8).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        dropped = torch.func.vmap(
            lambda x: attention(x, x, x, dropout_p=0.5)[0], randomness=randomness
        )
        assert torch.equal(*dropped(same)) == (randomness == "same")


def test_transforms_of_the_drop_in():
    def per_sample(function):
        return torch.func.vmap(
            torch.func.grad(lambda x: function(x, x, x, is_causal=True).square().sum())
        )

    samples = torch.randn(3, 2, 5, 8)
    stock = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(
        per_sample(scaled_dot_product_attention)(samples), per_sample(stock)(samples)
    )
    with pytest.raises(RuntimeError, match="mapped dimension of at least 1"):
        per_sample(scaled_dot_product_attention)(samples[:0])


def test_grad_under_autocast():
    inputs, bias = leaves(dtype=torch.float32), torch.randn(16).half()
    with torch.autocast("cpu"):
        found = torch.func.grad(loss, (0, 1, 2))(*inputs, None, bias)
        assert_same(found, torch.autograd.grad(loss(*inputs, None, bias), inputs))


def test_vjp_runs_where_its_forward_ran():
    with emulate("gfx950") as chip:
        _, on_the_chip = torch.func.vjp(loss, *random_inputs())
        with use_backend("reference"):
            _, forced = torch.func.vjp(loss, *random_inputs())
    for pull_back in (on_the_chip, forced):
        pull_back(torch.tensor(1.0))
    assert chip.launches[1:] == ["bwd_dq_bf16_d64", "bwd_dkdv_bf16_d64"]


def test_double_backward_raises():
    inputs = leaves()
    gradient, *_ = torch.autograd.grad(loss(*inputs), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative for _sdpa_rocm::attention_backward is not"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="derivative for _sdpa_rocm::attention_backward is not"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q, *inputs[1:]).sum())(inputs[0])


def test_lengths_changed_before_backward_are_an_error():
    lengths = torch.tensor([9])
    total = loss(*leaves(), lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_flops_are_counted_as_for_stock_attention():
    inputs = leaves(2, 4, queries=5, keys=7, key_heads=2, dim=8, value_dim=16)
    per_column = 2 * 2 * 4 * 5 * 7
    with FlopCounterMode(display=False) as counter:
        output, _ = attention(*inputs)
        assert counter.get_total_flops() == per_column * (8 + 16)
        output.sum().backward()
    assert counter.get_total_flops() == per_column * (8 + 16 + 3 * 8 + 2 * 16)
    with FlopCounterMode(display=False) as counter:
        varlen_attention(*torch.ones(3, 6, 2, 8), *[torch.tensor([0, 3, 6])] * 2, 3, 3)
    assert counter.get_total_flops() == 2 * 2 * 2 * 3 * 3 * (8 + 8)


def test_backward_runs_where_its_forward_ran():
    inputs = leaves()
    with emulate("gfx950") as chip:
        on_the_chip = loss(*inputs)
        with use_backend("reference"):
            forced = loss(*inputs)
    on_the_cpu = loss(*inputs)
    with emulate("gfx942") as idle:
        for total in (on_the_chip, forced, on_the_cpu):
            total.backward()
    assert idle.launches == []
    assert chip.launches == [f"{kind}_bf16_d64" for kind in ("fwd", "bwd_dq", "bwd_dkdv")]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_compiled_backward_runs_where_its_forward_ran(is_packed):
    def packed_loss(*inputs):
        tokens, offsets = (tensor[0].transpose(0, 1) for tensor in inputs), torch.tensor([0, 16])
        return varlen_attention(*tokens, offsets, offsets, 16, 16)[0].float().sum()

    compiled, inputs = torch.compile(packed_loss if is_packed else loss, fullgraph=True), leaves()
    with emulate("gfx950") as chip:
        on_the_chip = compiled(*inputs)
        with use_backend("reference"):
            forced = compiled(*inputs)
    with emulate("gfx942") as idle:
        on_the_chip.backward()
        forced.backward()
    kinds, variant = ("fwd", "bwd_dq", "bwd_dkdv"), "_packed" * is_packed
    assert (chip.launches, idle.launches) == ([f"{k}_bf16_d64{variant}" for k in kinds], [])


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_gpus_backward_keeps_the_forced_backend(is_compiled):
    def recomputed(*inputs):
        return torch.utils.checkpoint.checkpoint(loss, *inputs, use_reentrant=False)

    def refuse(architecture, spec):
        raise AssertionError(f"{spec} was asked for")

    plain, saving = (torch.compile(f) if is_compiled else f for f in (loss, recomputed))
    with torch.device("cuda"):
        inputs = leaves()
    torch.cuda.synchronize()
    native.clear_plans()
    native.set_kernel_source(refuse)
    try:
        with use_backend("reference"):
            totals = saving(*inputs), plain(*inputs)
        torch.testing.assert_close(*(torch.autograd.grad(total, inputs) for total in totals))
    finally:
        native.set_kernel_source(kernel_for_dispatcher)


@pytest.mark.parametrize("is_packed", [False, True])
def test_opcheck_with_a_residual(is_packed):
    inputs, offsets = random_inputs(1, 2, queries=4), torch.tensor([0, 1, 4])
    operator = WITH_RESIDUAL[ops.varlen_attention.default if is_packed else ops.attention.default]
    packed = (*(tensor[0].transpose(0, 1) for tensor in inputs), offsets, offsets, 3, 3)
    torch.library.opcheck(operator, packed if is_packed else inputs)


def test_backward_does_not_trust_the_residual_of_a_forward_that_keeps_none(monkeypatch):
    query, key, _ = inputs = random_inputs(queries=256, dim=128)
    query[..., 0], key[..., 0], key[:, :, 0, 0] = 10, 0, 10
    arguments = dict(zip(("query", "key", "value"), inputs, strict=True))
    monkeypatch.setenv("AITER_ASM_DIR", str(chip_directory("wheel", "gfx950")))

    def on_aiter(**arguments):
        with monkeypatch.context() as patch:
            patch.setenv("SDPA_ROCM_BACKEND", "asm")
            return attention(**arguments)

    compiled, grads = torch.compile(attention, fullgraph=True), (torch.randn_like(query), None)
    for attend, redoes in ((compiled, False), (on_aiter, True)):
        with emulate("gfx950") as chip:
            found = gradients_of(attend, grads, list(arguments), **arguments)
        assert gradient_inaccuracy(found, grads, **arguments) is None
        assert not any("deltas" in name for name in chip.launches)
        assert (chip._stream.launches[-1].matrix_instructions > 0) == redoes


@pytest.mark.parametrize("how", ["eager", "reentrant", "compiled"])
def test_a_checkpoint_is_recomputed_where_it_first_ran(how):
    def saving(*inputs):
        return torch.utils.checkpoint.checkpoint(loss, *inputs, use_reentrant=how == "reentrant")

    step = torch.compile(saving, backend="aot_eager") if how == "compiled" else saving
    inputs = leaves(queries=130, dim=128)  # These save a residual.
    with emulate("gfx950") as chip:
        on_the_chip = step(*inputs)
        with use_backend("reference"):
            forced = step(*inputs)
    (on_the_chip + forced).backward()
    kinds = ["fwd_narrow"] * 2 + ["bwd_prepare", "bwd_narrow", "bwd_round_dq"]
    kinds += ["bwd_redo_dq", "bwd_redo_dkdv"]
    assert chip.launches == [f"{kind}_bf16_d128" for kind in kinds]


def test_a_traced_graph_that_saves_a_residual_is_differentiable():
    inputs = leaves(queries=130, dim=128)
    graph = make_fx(lambda *inputs: loss(*inputs))(*inputs)
    assert "attention_forward" in graph.code
    assert_same(*(torch.autograd.grad(f(*inputs), inputs) for f in (graph, loss)))


def test_cpu_memory_is_linear_in_the_length():
    def largest_allocation(length):
        total = loss(*leaves(queries=length, dim=8), bias=torch.zeros(length, requires_grad=True))
        with torch.profiler.profile(profile_memory=True) as profile:
            total.backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(4096) <= 4 * largest_allocation(1024)


@on_each_device
def test_the_example_follows_the_loss_curve_of_stock_attention(device):
    result = run(
        ROOT / "examples/train_transformer.py",
        **{"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    first, last = map(float, re.search(r"from (\S+) to (\S+)\. ", result.stdout).groups())
    assert last < first / 2

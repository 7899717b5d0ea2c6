"""`enable()` under `torch.compile` and `torch.export`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import fresh_cache
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from support.processes import run_python
from support.routing import ONE_CHIP, assert_ours, assert_stock, on, routed, with_gradients
from torch_sdpa_rocm import record
from torch_sdpa_rocm.integrations.pytorch import enable


@pytest.fixture(params=ONE_CHIP)
def device(request):
    torch.compiler.reset()
    with on(request.param) as name:
        yield name


def inputs_of(device, length=136, dtype=torch.bfloat16):
    tokens = torch.randn(3, 2, 2, length, 64, dtype=dtype, device=device)
    mask = torch.arange(length) < torch.tensor([[length], [50]])
    return [x.clone().requires_grad_() for x in tokens], mask[:, None, None].to(device)


def attend(query, key, value, mask):
    return sdpa(query, key, value, mask)


def step(function, inputs, mask):
    return with_gradients(function(*inputs, mask), inputs)


def test_inductor_follows_the_setting_whatever_it_has_cached(device):
    inputs, mask = inputs_of(device)
    compiled = torch.compile(attend, fullgraph=True)
    eager = routed(lambda: step(attend, inputs, mask))[0]
    with fresh_cache():
        stock = compiled(*inputs, mask)
        for forgets in (False, True):
            found, passes = routed(lambda: step(compiled, inputs, mask))
            assert_ours(passes, "forward", "backward")
            assert found[0].equal(eager[0])
            torch.testing.assert_close(found, eager)
            if forgets:  # Then only the caches on disk are left.
                torch.compiler.reset()
            with record() as passes:
                assert compiled(*inputs, mask).equal(stock)
            assert not passes


def test_new_lengths_and_switching_back_and_forth_compile_nothing(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for length in (56, 136, 200):
        inputs, mask = inputs_of(device, length)
        found, passes = routed(lambda: step(compiled, inputs, mask))  # noqa: B023
        assert_ours(passes, "forward", "backward")
        torch.testing.assert_close(found[0], compiled(*inputs, mask), atol=0.02, rtol=0.02)
    assert counter.frame_count == 2


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_call_that_stays_is_recorded_and_leaves_nothing_in_the_graph_otherwise(device, compiler):
    def block(*arguments):
        return checkpoint(attend, *arguments, use_reentrant=False)

    inputs, mask = inputs_of(device, dtype=torch.float32)
    compiled = torch.compile(block, backend=compiler, fullgraph=True)
    with enable():
        stock = step(compiled, inputs, mask)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(compiled, inputs, mask)
    assert not any("sdpa_rocm" in event.name for event in profile.events())
    for _ in range(2):
        found, passes = routed(lambda: step(compiled, inputs, mask))
        assert_stock(passes, "float32")
        assert passes[0].sizes == (2, 136, 136)
        torch.testing.assert_close(found, stock)


@pytest.mark.parametrize("kind", ["heads", "unbacked"])
def test_other_dynamic_sizes(device, kind):
    inputs = torch.randn(3, 2, 4, 136, 64, dtype=torch.bfloat16, device=device).unbind()
    mask = inputs_of(device)[1][1, 0]

    def some(kept, *inputs):
        chosen = kept.nonzero()[:, 0] if kind == "unbacked" else slice(None)
        return attend(*(tensor[chosen] for tensor in inputs), mask)

    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 1)
    arguments = torch.ones(2, dtype=torch.bool, device=device), *inputs
    compiled = torch.compile(some, backend="aot_eager", fullgraph=True)
    found, passes = routed(lambda: compiled(*arguments))
    assert [run.tier for run in passes] == ["stock" if kind == "unbacked" else "tuned"]
    torch.testing.assert_close(found, some(*arguments), atol=0.02, rtol=0.02)


def test_in_the_place_of_the_math_kernel(device):
    def doubled(*inputs):
        return sdpa(*(tensor[0] for tensor in inputs)).mul_(2)

    inputs, _ = inputs_of(device)
    compiled = torch.compile(doubled, backend="aot_eager", fullgraph=True)
    found, passes = routed(lambda: with_gradients(compiled(*inputs), inputs))
    assert_ours(passes, "forward", "backward")
    with enable():
        torch.testing.assert_close(found, with_gradients(doubled(*inputs), inputs))
        expected = torch.autograd.grad(doubled(*inputs).sum(), inputs)
        loss = doubled(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs], expected)


def test_inference_mode(device):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        inputs, mask = inputs_of(device)
        found, passes = routed(lambda: compiled(*inputs, mask))
        assert_ours(passes, "forward")
        assert found.equal(routed(lambda: attend(*inputs, mask))[0])


def test_multi_head_attention(device):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True).to(device, torch.bfloat16)
    tokens = torch.randn(2, 136, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    hidden = ~inputs_of(device)[1][:, 0, 0]

    def run(module):
        output, _ = module(tokens, tokens, tokens, key_padding_mask=hidden, need_weights=False)
        return with_gradients(output, [tokens])

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    found, passes = routed(lambda: run(compiled))
    assert_ours(passes, "forward", "backward")
    torch.testing.assert_close(found, routed(lambda: run(layer))[0])


def test_an_exported_program_holds_nothing_of_ours(device):
    class Attend(torch.nn.Module):
        def forward(self, *arguments):
            return attend(*arguments)

    inputs, mask = inputs_of(device)
    with enable():
        program = torch.export.export(Attend(), (*inputs, mask)).run_decompositions()
    assert "sdpa_rocm." not in program.graph_module.code


@pytest.mark.gpu
def test_a_captured_graph():
    with on("gpu") as device, enable(), torch.no_grad():
        inputs, mask = inputs_of(device)
        attend(*inputs, mask)
        graph = torch.cuda.CUDAGraph()
        with record() as passes, torch.cuda.graph(graph):
            output = attend(*inputs, mask)
        assert_ours(passes, "forward")
        mask[1, ..., :90] = True
        graph.replay()
        assert output.equal(attend(*inputs, mask))


def test_code_compiled_before_the_first_enable_follows_too():
    result = run_python("""
        import torch, torch_sdpa_rocm
        attend = torch.compile(
            lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x), backend="aot_eager"
        )
        with torch_sdpa_rocm.testing.emulate("gfx950"), torch_sdpa_rocm.record() as passes:
            for _ in range(2):
                attend(torch.ones(1, 1, 136, 64).bfloat16())
                torch_sdpa_rocm.integrations.pytorch.enable()
        print([run.tier for run in passes])
    """)
    assert result.stdout == "['tuned']\n", result.stderr

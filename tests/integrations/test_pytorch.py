"""`F.scaled_dot_product_attention` under `enable()`: what comes to us, and what stays."""

import contextlib
import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from support.processes import WITHOUT_TRITON, run_python
from support.routing import (
    EVERY_CHIP,
    ONE_CHIP,
    assert_as_accurate,
    assert_ours,
    assert_stock,
    on,
    routed,
    with_gradients,
)
from torch_sdpa_rocm import record, use_backend
from torch_sdpa_rocm.integrations.pytorch import disable, enable

S = 136
PLAIN = 2, 2, S, 64


@pytest.fixture(params=ONE_CHIP)
def device(request):
    with on(request.param) as name:
        yield name


def tensors(device, *shapes, dtype=torch.bfloat16):
    shapes = (*shapes, shapes[-1], shapes[-1])[:3] if shapes else [PLAIN] * 3
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def padding(device):
    return (torch.arange(S) < torch.tensor([[S], [50]]))[:, None, None].to(device)


def check(attend, inputs):
    """Ours runs both passes, and gives what stock PyTorch does."""
    found, passes = routed(lambda: with_gradients(attend(*inputs), inputs))
    assert_ours(passes, "forward", "backward")
    stock = with_gradients(attend(*inputs), inputs)
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    assert_as_accurate(found, stock, with_gradients(attend(*wide), wide))
    return found, stock, passes


CALLS = {
    "plain": ((), lambda device: {}),
    "causal": (((2, 2, S, 64), (2, 2, 200, 64)), lambda device: {"is_causal": True, "scale": 0.2}),
    "padding": ((), lambda device: {"attn_mask": padding(device)}),
    "hidden_rows": ((), lambda device: {"attn_mask": padding(device) & padding(device).mT}),
    "causal_bias": ((), lambda device: {"attn_mask": causal_upper_left(S, S)}),
    "grouped": (((2, 4, S, 64), PLAIN), lambda device: {"enable_gqa": True}),
    "shared_keys": ((PLAIN, (1, 1, S, 64)), lambda device: {}),
    "3d": (((3, S, 64),), lambda device: {}),
    "5d": (((2, 1, 2, S, 64),), lambda device: {}),
    "short": (((2, 2, 49, 64),), lambda device: {}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("chip", EVERY_CHIP)
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(chip, name):
    shapes, options = CALLS[name]
    with on(chip) as device:
        arguments = options(device)
        inputs = tensors(device, *shapes)
        if name == "hidden_rows":  # cuDNN leaves junk in such rows, where the others give 0.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
                check(lambda *qkv: sdpa(*qkv, **arguments), inputs)
        else:
            check(lambda *qkv: sdpa(*qkv, **arguments), inputs)


def test_a_learnt_mask_gets_its_gradient(device):
    check(sdpa, [*tensors(device), tensors(device, (1, 2, S, S))[0]])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
@pytest.mark.parametrize("kernel", ["default", "efficient", "math"])
def test_the_output_has_the_stock_strides(device, order, kernel):
    def attend():
        return sdpa(query, key, value[:1] if kernel == "math" else value, padding(device))

    query, key, value = (
        torch.empty_permuted(PLAIN, order, dtype=torch.bfloat16, device=device).normal_()
        for _ in range(3)
    )
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels + [SDPBackend.CUDNN_ATTENTION] * (kernel != "efficient")):
        found, passes = routed(attend)
        assert_ours(passes, "forward")
        assert found.stride() == attend().stride()


def test_autocast_and_inference_mode(device):
    inputs = tensors(device, dtype=torch.float32)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        found, passes = routed(lambda: sdpa(*inputs, padding(device)))
        stock = sdpa(*inputs, padding(device))
    assert_ours(passes, "forward")
    assert_as_accurate([found], [stock], [sdpa(*inputs, padding(device)).detach()])


def test_dropout_follows_the_generator(device):
    query, key, _ = tensors(device)
    ones = torch.ones_like(query, requires_grad=True)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        output, passes = routed(lambda: sdpa(query, key, ones, dropout_p=0.25))
        assert_ours(passes, "forward")
        outputs.append(output)
    assert outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])
    assert abs(outputs[0].float().mean() - 1) < 0.02


def test_where_pytorch_would_run_its_math_kernel_a_gradient_penalty_works(device):
    def penalty(tokens):
        output = sdpa(tokens, tokens, tokens).mul_(2)
        (gradient,) = torch.autograd.grad(output.float().sin().sum(), tokens, create_graph=True)
        return gradient

    inputs = tensors(device, (2, S, 64))[:1]
    inputs[0].data.mul_(0.3)
    check(penalty, inputs)


def _with_tangent(query, key, value):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(query[0], torch.ones_like(query[0]))
        return forward_ad.unpack_dual(sdpa(dual, key[0], value[0])).tangent


def _on_math(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*inputs)


STAYING = {
    "float32": lambda *qkv: sdpa(*(x.float() for x in qkv)),
    "float64": lambda *qkv: sdpa(*(x.double() for x in qkv)),
    "at most 576": lambda *qkv: sdpa(*(x.repeat(1, 1, 1, 10) for x in qkv)),
    "takes D/Dv": lambda *qkv: sdpa(*(x[..., :16] for x in qkv)),
    "not all are wanted": lambda q, k, v: sdpa(q, k.detach(), v),
    "scale must be finite": lambda *qkv: sdpa(*(x[0] for x in qkv), scale=1e39).isnan(),
    "mask with is_causal": lambda *qkv: sdpa(*qkv, padding(qkv[0].device), is_causal=True),
    "second derivative with dropout": lambda *qkv: sdpa(*(x[0] for x in qkv), dropout_p=0.5),
    "is empty": lambda q, k, v: sdpa(q[:, :, :0], k, v),
    "fused kernel off": _on_math,
    "forward AD": _with_tangent,
    "torch.func": lambda q, k, v: torch.func.grad(lambda q: sdpa(q, k, v).sum())(q[:, :, :1]),
    "subclass": lambda *qkv: sdpa(*(TwoTensor(x.detach(), -x.detach()) for x in qkv)).a,
}


@pytest.mark.parametrize("reason", STAYING)
def test_a_call_that_stays_has_the_stock_bits_and_a_reason(device, reason):
    inputs = tensors(device)
    torch.manual_seed(1)
    found, passes = routed(lambda: STAYING[reason](*inputs))
    assert_stock(passes, reason)
    assert "not sdpa_rocm: " in repr(passes)
    torch.manual_seed(1)
    assert found.equal(STAYING[reason](*inputs))


def test_cpu_tensors_stay():
    _, passes = routed(lambda: sdpa(*tensors("cpu", (3, 2, 5, 8), (3, 2, 7, 8))))
    assert_stock(passes, "not on a GPU")
    assert (passes[0].call, passes[0].sizes) == ("bfloat16 D=8 H=2/2", (3, 5, 7))


def test_a_bad_call_gets_pytorchs_error(device):
    query, key, value = tensors(device)
    for arguments in [(query, key.half(), value), (query, key[[0, 1, 0]], value)]:
        with pytest.raises(RuntimeError) as stock:
            sdpa(*arguments)
        with enable(), pytest.raises(RuntimeError) as found:
            sdpa(*arguments)
        assert str(found.value) == str(stock.value)


def test_a_forced_backend_takes_the_slower_calls_too(device):
    inputs = tensors(device, (1, 1, 70, 16), dtype=torch.float32)
    with use_backend("generated"):
        found, passes = routed(lambda: sdpa(*inputs))
    assert_ours(passes, "forward")
    torch.testing.assert_close(found, sdpa(*inputs))


@pytest.mark.gpu
def test_cudnn_keeps_inference_with_no_mask():
    inputs = [tensor.detach() for tensor in tensors("cuda")]
    if torch._fused_sdp_choice(*inputs) != SDPBackend.CUDNN_ATTENTION.value:
        pytest.skip("PyTorch does not choose cuDNN on this GPU")
    assert_stock(routed(lambda: sdpa(*inputs))[1], "cuDNN is as fast")


def test_enable_nests_and_holds_on_every_thread_and_disable_restores_the_bits(device):
    inputs = *tensors(device), padding(device)
    stock = sdpa(*inputs)
    enable()
    try:
        with enable():
            pass
        with record() as passes:
            assert not sdpa(*inputs).equal(stock)
            thread = threading.Thread(target=sdpa, args=tensors("cpu"))
            thread.start()
            thread.join()
        assert [run.tier for run in passes] == ["tuned", "stock"]
    finally:
        disable()
    with record() as passes:
        assert sdpa(*inputs).equal(stock)
    assert not passes


@pytest.mark.parametrize("was_on", [True, False])
def test_a_checkpoint_runs_again_as_it_first_did(device, was_on):
    inputs = tensors(device)
    with enable():
        if not was_on:
            disable()
        output = checkpoint(sdpa, *inputs, use_reentrant=False)
    with enable(), record() as passes:
        if was_on:
            disable()
        output.sum().backward()
    assert [run.direction for run in passes] == ["forward", "backward"] * was_on


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("kind", ["fused", "math", "learnt_mask", "enabled_within"])
def test_a_checkpoint_draws_the_same_dropout_again(device, kind, use_reentrant):
    def attend(*given):
        with enable() if kind == "enabled_within" else contextlib.nullcontext():
            output = sdpa(*given, dropout_p=0.5)
        return output.float().mul(2).relu() - output.float().mul(-2).relu()

    inputs = tensors(device, (2, S, 64) if kind == "math" else PLAIN)
    inputs += tensors(device, (1, 2, S, S))[: kind == "learnt_mask"]
    with contextlib.nullcontext() if kind == "enabled_within" else enable():
        output = checkpoint(attend, *inputs, use_reentrant=use_reentrant)
        output.backward(output.detach())
    # The output is linear in the values, so these agree only under one mask.
    through_values = (inputs[2].float() * inputs[2].grad).sum()
    torch.testing.assert_close(through_values, output.square().sum(), rtol=0.02, atol=0)


@pytest.mark.parametrize("shape", [PLAIN, (2, S, 64)], ids=["fused", "math"])
def test_what_pytorch_does_not_save_may_be_changed(device, shape):
    def attend(query, key, value):
        with torch.inference_mode():
            mask = (torch.arange(S, device=device) % 3 > 0).expand(S, S)
        key = key.clone()
        output = sdpa(query, key, value, mask)
        if len(shape) == 3:
            key.zero_()
        return output

    check(attend, tensors(device, shape))


@pytest.mark.parametrize("mask", [None, (2, 1, 1, S), (2, 2, S, S), (S, S), (2, 1, S, S)], ids=str)
def test_tensors_stored_with_the_sequence_first(device, mask):
    def attend(*inputs):
        return sdpa(*(tensor.permute(1, 2, 0, 3) for tensor in inputs), kept)

    kept = mask and torch.rand(mask, device=device) > 0.3
    found, _, _ = check(attend, tensors(device, (S, 2, 2, 64)))
    assert found[1].is_contiguous() == (mask != (2, 1, S, S))


def test_a_remembered_route_follows_the_settings(device):
    def is_stock(*inputs):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sdpa(*inputs, padding(device))
        return not any(event.name == "sdpa_rocm::attention" for event in profile.events())

    query, key, value = tensors(device)
    wide = tensors(device, dtype=torch.float32)
    with enable():
        for _ in range(2):
            assert not is_stock(query, key, value)
            assert is_stock(query, key.detach(), value) and is_stock(*wide)
            with torch.no_grad():
                assert not is_stock(query, key.detach(), value)
            with use_backend("generated"):
                assert not is_stock(query, key.detach(), value)


def test_blocks_may_end_in_any_order():
    first, second = enable(), enable()
    for block, count in ((first, 1), (second, 0)):
        block.__exit__()
        with record() as passes:
            sdpa(*tensors("cpu"))
        assert len(passes) == count


def test_without_triton_every_call_stays_and_the_first_enable_is_silent():
    program = """
import torch, torch_sdpa_rocm
torch_sdpa_rocm.integrations.pytorch.enable()
with torch_sdpa_rocm.testing.emulate("gfx942"), torch_sdpa_rocm.record() as passes:
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 20, 64).bfloat16())
print(passes)
"""
    result = run_python(WITHOUT_TRITON + program)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert "stock" in result.stdout and "Triton is not installed" in result.stdout


def jagged(tokens, offsets, **options):
    return torch.nested.nested_tensor_from_jagged(tokens, offsets, **options).transpose(1, 2)


@pytest.mark.parametrize("kind", ["causal", "cross", "compiled"])
def test_jagged_tensors_run_on_varlen_attention(device, kind):
    rows = torch.tensor([0, 140, 143, 200], device=device)
    keys = torch.tensor([0, 9, 170, 200], device=device) if kind == "cross" else rows

    def attend(*nested):
        return sdpa(*nested, is_causal=kind != "cross").transpose(1, 2).values()

    def one_by_one(*inputs):
        parts = [
            x.split(o.diff().tolist()) for x, o in zip(inputs, (rows, keys, keys), strict=True)
        ]
        each = [[x.transpose(0, 1)[None] for x in part] for part in zip(*parts, strict=True)]
        return torch.cat([sdpa(*x, is_causal=kind != "cross")[0] for x in each], 1).transpose(0, 1)

    if kind == "compiled":
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    inputs = tensors(device, (200, 2, 64))
    nested = list(map(jagged, inputs, (rows, keys, keys)))
    found, passes = routed(lambda: with_gradients(attend(*nested), inputs))
    assert_ours(passes, "forward", "backward")
    assert {run.operator for run in passes} == {"varlen_attention"}
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    stock, exact = (with_gradients(one_by_one(*x), x) for x in (inputs, wide))
    assert_as_accurate(found, stock, exact)


@pytest.mark.parametrize("reason", ["gaps", "top-left", "key and value", "enable_gqa"])
def test_jagged_tensors_that_varlen_attention_would_misread(device, reason):
    tokens = torch.randn(200, 2, 64, dtype=torch.bfloat16, device=device)
    rows, others = (torch.tensor([0, end, 200], device=device) for end in (140, 60))
    plain, other = jagged(tokens, rows), jagged(tokens, others)
    inputs = {
        "gaps": [jagged(tokens, rows, lengths=rows.diff() - 1)] * 3,
        "top-left": [plain, other, other],
        "key and value": [plain, plain, other],
        "enable_gqa": [jagged(tokens.repeat(1, 2, 1), rows), plain, plain],
    }[reason]
    # Whether PyTorch then serves or refuses them depends on its kernel.
    with enable(), record() as passes, contextlib.suppress(RuntimeError):
        sdpa(*inputs, is_causal=reason == "top-left")
    assert_stock(passes, reason)


def test_jagged_tensors_with_dropout_take_one_route_with_gradients_or_without(device):
    """A reentrant checkpoint runs both ways. With so few keys only forward has a tuned kernel."""
    query, key, value = tensors(device, (200, 2, 64), (20, 2, 64))
    rows, keys = (torch.tensor(ends, device=device) for ends in ([0, 140, 200], [0, 9, 20]))
    tiers = []
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            nested = list(map(jagged, (query, key, value), (rows, keys, keys)))
            tiers.append(routed(lambda: sdpa(*nested, dropout_p=0.5))[1][0].tier)  # noqa: B023
    assert tiers[0] == tiers[1]


def test_jagged_tensors_that_stay(device):
    tokens = torch.randn(200, 2, 64, device=device)
    nested = [jagged(tokens, torch.tensor([0, 140, 200], device=device))] * 3
    found, passes = routed(lambda: sdpa(*nested))
    assert_stock(passes, "float32")
    assert found.values().equal(sdpa(*nested).values())

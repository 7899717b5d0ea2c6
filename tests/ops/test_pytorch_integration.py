"""The operators as PyTorch sees them: schemas, fake kernels, compilation, autocast, autograd."""

import inspect

import pytest
import torch
from expecttest import assert_expected_inline
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import torch_sdpa_rocm
from support.checks import assert_same, random_inputs
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm.reference import dense_attention_reference

ops = torch.ops.sdpa_rocm


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_schemas():
    overloads = ops.attention.default, ops.attention.out, ops.scaled_dot_product_attention.default
    overloads += (ops.varlen_attention.default,)
    assert_expected_inline(
        "\n".join(str(overload._schema) for overload in overloads),
        """\
sdpa_rocm::attention(Tensor query, Tensor key, Tensor value, Tensor? key_lengths=None, Tensor? query_lengths=None, Tensor? key_starts=None, Tensor? diagonal_offsets=None, Tensor? bias=None, bool is_causal=False, str? alignment=None, SymInt? window_left=None, SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0., Tensor? dropout_seed=None, Tensor? sinks=None, Tensor? alibi_slopes=None) -> (Tensor output, Tensor logsumexp)
sdpa_rocm::attention.out(Tensor query, Tensor key, Tensor value, Tensor? key_lengths=None, Tensor? query_lengths=None, Tensor? key_starts=None, Tensor? diagonal_offsets=None, Tensor? bias=None, bool is_causal=False, str? alignment=None, SymInt? window_left=None, SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0., Tensor? dropout_seed=None, Tensor? sinks=None, Tensor? alibi_slopes=None, *, Tensor(a!) output, Tensor(b!) logsumexp) -> ()
sdpa_rocm::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, float? scale=None, bool enable_gqa=False, Tensor? key_lengths=None, Tensor? query_lengths=None) -> Tensor
sdpa_rocm::varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, bool is_causal=False, SymInt? window_left=None, SymInt? window_right=None, float? scale=None, float? softcap=None, float dropout_p=0., Tensor? dropout_seed=None, Tensor? sinks=None, Tensor? alibi_slopes=None) -> (Tensor output, Tensor logsumexp)""",
    )


def test_python_signatures_follow_the_schemas():
    def from_schema(operator):
        return [
            (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty)
            for a in operator.default._schema.arguments
        ]

    def from_function(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert from_function(attention) == from_schema(ops.attention)
    assert from_function(torch_sdpa_rocm.varlen_attention) == from_schema(ops.varlen_attention)
    assert from_function(dense_attention_reference) == [
        *from_schema(ops.attention),
        ("invert_scale", False),
    ]
    assert from_function(torch_sdpa_rocm.scaled_dot_product_attention) == from_schema(
        ops.scaled_dot_product_attention
    )


def buffers_for(inputs):
    output, logsumexp = attention(*inputs)
    return {"output": torch.zeros_like(output), "logsumexp": torch.zeros_like(logsumexp)}


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(transposed):
    inputs = random_inputs(2, 4, queries=4, key_heads=4, value_dim=24)
    inputs = [tensor.transpose(1, 2) if transposed else tensor for tensor in inputs]
    options = {"key_lengths": torch.tensor([4, 1]), "window_left": 2, "bias": torch.randn(4)}
    torch.library.opcheck(ops.attention.default, tuple(inputs), options)
    torch.library.opcheck(ops.attention.out, tuple(inputs), options | buffers_for(inputs))


@pytest.mark.parametrize(
    "shape", [(1, 32, 1, 128), (2, 1, 5, 8), (2, 3, 5, 8), (2, 3, 0, 8)], ids=str
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["bhsd", "bshd"])
def test_eager_fake_meta_and_compiled_layouts_agree(shape, order):
    def layouts(function, device="cpu"):
        query = torch.empty_permuted(shape, order, device=device).zero_()
        return [(r.shape, r.stride(), r.dtype) for r in function(query, query, query)]

    eager = layouts(attention)
    assert eager[1][0] == shape[:3]
    with FakeTensorMode():
        assert layouts(attention) == eager
    assert layouts(attention, "meta") == eager
    assert layouts(torch.compile(attention, fullgraph=True)) == eager


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_new_lengths_and_shapes():
    def model(query, key, value, lengths):
        window = key.shape[2] - 3
        return attention(query, key, value, lengths, window_left=window, alignment="bottom_right")

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for keys, lengths in [(16, [16, 3]), (16, [0, 9]), (21, [20, 1, 7])]:
        inputs = *random_inputs(len(lengths), 4, queries=keys - 9, keys=keys), torch.tensor(lengths)
        assert_same(compiled(*inputs), model(*inputs))


def test_out_compiles_and_bumps_versions():
    inputs = random_inputs(2, 3)
    for operator in (
        ops.attention.out,
        torch.compile(lambda *a, **k: ops.attention.out(*a, **k), fullgraph=True),
    ):
        buffers = buffers_for(inputs)
        assert operator(*inputs, **buffers) is None
        assert_same(buffers.values(), attention(*inputs))
        assert all(buffer._version > 0 for buffer in buffers.values())


def test_out_bumps_versions_when_a_kernel_writes(hip):
    inputs = random_inputs()
    buffers = buffers_for(inputs)
    with hip.standing_in():
        ops.attention.out(*inputs, **buffers)
    assert [buffer._version for buffer in buffers.values()] == [1, 1]


def test_inference_mode():
    inputs = random_inputs()
    with torch.inference_mode():
        buffers = buffers_for(inputs)
        ops.attention.out(*inputs, **buffers)
    assert_same(buffers.values(), attention(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_inputs_and_not_the_bias(hip, dtype):
    inputs = random_inputs(2, 2, dtype=torch.float32)
    cast = [tensor.to(dtype) for tensor in inputs]
    for bias in (torch.randn(16), torch.randn(16).half(), torch.randn(16).bfloat16()):
        expanded = bias.expand(2, 2, 16, 16)
        with torch.autocast("cpu", dtype=dtype):
            results = attention(*inputs, bias=expanded)
            with hip.standing_in():
                (kernel,) = explain(*inputs, bias=expanded).kernels
        assert_same(results, attention(*cast, bias=bias.float()))
        assert "_fp32_d" not in kernel and kernel.endswith("keys")


def test_autocast_does_not_expand_shared_keys(hip):
    query, key, value = random_inputs(dtype=torch.float32)
    with hip.standing_in(), torch.autocast("cpu"):
        attention(query.repeat(3, 1, 1, 1), key.expand(3, 1, 16, 64), value.expand(3, 1, 16, 64))
    assert hip.launches[0].arguments["key.batch_stride"] == 0


def test_out_is_never_autocast():
    inputs = random_inputs(dtype=torch.float32)
    buffers = buffers_for(inputs)
    with torch.autocast("cpu"):
        ops.attention.out(*inputs, **buffers)
    assert_same(buffers.values(), attention(*inputs))


def test_forward_mode_raises():
    query, key, value = inputs = random_inputs()
    buffers = buffers_for(inputs)
    with pytest.raises(RuntimeError, match="forward AD"):
        torch.func.jvp(attention, inputs, inputs)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward AD"):
        attention(forward_ad.make_dual(query, query), key, value)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="query wants a gradient"):
        ops.attention.out(forward_ad.make_dual(query, query), key, value, **buffers)


def test_cpu_memory_is_linear_in_the_length():
    def largest_allocation(length):
        inputs = random_inputs(queries=length, dim=8)
        with torch.profiler.profile(profile_memory=True) as profile:
            attention(*inputs, is_causal=True)
        return max(event.cpu_memory_usage for event in profile.events())

    assert 0 < largest_allocation(4096) <= 4 * largest_allocation(1024)

"""None, and storage that was freed or shrunk as FSDP does, are refused by name."""

import contextlib

import pytest
import torch

import torch_sdpa_rocm
from support.checks import random_inputs

ops = torch.ops.sdpa_rocm
QKV = "query", "key", "value"


def per_head():
    return {"sinks": torch.zeros(2), "alibi_slopes": torch.ones(2)}


def padded_call():
    return dict(zip(QKV, random_inputs(2, 2), strict=True)) | {
        "key_lengths": torch.tensor([16, 5]),
        "query_lengths": torch.tensor([16, 5]),
        "key_starts": torch.tensor([0, 1]),
        "diagonal_offsets": torch.tensor([0, 1]),
        "bias": torch.randn(16, 16, dtype=torch.bfloat16),
        "dropout_p": 0.5,
        "dropout_seed": torch.tensor([1]),
        **per_head(),
    }


def out_call():
    output = torch.full((2, 2, 16, 64), 7, dtype=torch.bfloat16)
    return padded_call() | {"output": output, "logsumexp": torch.full((2, 2, 16), 7.0)}


def packed_call():
    return {name: torch.randn(16, 2, 64, dtype=torch.bfloat16) for name in QKV} | {
        "cu_seqlens_q": torch.tensor([0, 5, 16]),
        "cu_seqlens_k": torch.tensor([0, 5, 16]),
        "max_seqlen_q": 11,
        "max_seqlen_k": 11,
        "dropout_p": 0.5,
        "dropout_seed": torch.tensor([1]),
        **per_head(),
    }


def paged_call():
    return dict(zip(("query", "key_cache", "value_cache"), random_inputs(2, 2), strict=True)) | {
        "block_table": torch.tensor([[1], [0]]),
        "key_lengths": torch.tensor([16, 5]),
        "query_lengths": torch.tensor([16, 5]),
        "key_scale": torch.ones(2),
        "value_scale": torch.ones(()),
        "cu_seqlens_q": torch.tensor([0, 16, 21]),  # Memory is checked before the two clash.
        **per_head(),
    }


def write_call():
    call = {
        name: tensor
        for name, tensor in paged_call().items()
        if "_cache" in name or "_scale" in name
    }
    rows = {name: torch.randn(3, 2, 64, dtype=torch.bfloat16) for name in ("key", "value")}
    return call | rows | {"slots": torch.arange(3)}


def composite_call():
    """Five dimensions and unevenly grouped heads, so that the inputs are viewed and copied."""
    return {
        name: torch.randn(2, 1, heads, 16, 64) for name, heads in zip(QKV, (6, 2, 3), strict=True)
    } | {
        "attn_mask": torch.randn(6, 16, 16),
        "enable_gqa": True,
        "key_lengths": torch.tensor([16, 5]),
        "query_lengths": torch.tensor([16, 5]),
    }


def backward_call(call, rows):
    return call | {
        "grad_output": torch.randn_like(call["query"]),
        "grad_logsumexp": torch.randn(rows),
        "output": torch.randn_like(call["query"]),
        "logsumexp": torch.randn(rows),
        "residual": torch.zeros((*rows, call["value"].shape[-1]), dtype=torch.int8),
        "wanted": [True, True, True, False, False],
    }


CALLS = {
    ops.attention.default: padded_call,
    ops.attention.out: out_call,
    ops.varlen_attention.default: packed_call,
    ops.paged_attention.default: paged_call,
    ops.paged_attention.out: lambda: (
        paged_call() | {name: out_call()[name] for name in ("output", "logsumexp")}
    ),
    ops.write_cache.default: write_call,
    ops.scaled_dot_product_attention.default: composite_call,
    torch.ops._sdpa_rocm.attention_backward.default: lambda: backward_call(
        padded_call(), (2, 2, 16)
    ),
    torch.ops._sdpa_rocm.varlen_attention_backward.default: lambda: backward_call(
        packed_call(), (2, 16)
    ),
}


def tensor_names(operator):
    return [a.name for a in operator._schema.arguments if "Tensor" in str(a.type)]


@contextlib.contextmanager
def refusing(name, tensor, kept_bytes=0):
    """The storage comes back afterwards, since a failing test prints its tensors."""
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(kept_bytes)
    try:
        with pytest.raises(RuntimeError, match=f"the storage of {name} was freed or shrunk"):
            yield
    finally:
        storage.resize_(size)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_every_tensor_argument(backend, operator):
    for name in tensor_names(operator):
        for is_freed, has_autocast in [(True, False), (False, False), (True, True)]:
            call = CALLS[operator]()
            with (
                torch.autocast(backend.device, dtype=torch.float16, enabled=has_autocast),
                refusing(name, call[name], 0 if is_freed else call[name].nbytes - 1),
            ):
                operator(**call)
            if operator is ops.attention.out:
                assert all((call[b] == 7).all() for b in {"output", "logsumexp"} - {name})


@pytest.mark.launches_nothing
@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_none_for_every_required_tensor(backend, operator):
    for name in (a.name for a in operator._schema.arguments if str(a.type) == "Tensor"):
        for has_autocast in (False, True):
            with (
                torch.autocast(backend.device, enabled=has_autocast),
                pytest.raises(RuntimeError, match=f": {name} must be a tensor, got None"),
            ):
                operator(**CALLS[operator]() | {name: None})


@pytest.mark.parametrize("name", QKV)
@pytest.mark.parametrize(
    ("wrapper", "make"),
    [(torch_sdpa_rocm.attention, padded_call), (torch_sdpa_rocm.varlen_attention, packed_call)],
)
def test_none_in_a_training_step_with_dropout(wrapper, make, name):
    call = make() | {"dropout_seed": None}
    for input_name in QKV:
        call[input_name].requires_grad_()
    with pytest.raises(RuntimeError, match=f": {name} must be a tensor, got None"):
        wrapper(**call | {name: None})


@pytest.mark.parametrize("is_packed", [False, True])
def test_storage_freed_between_forward_and_backward(backend, is_packed):
    call = packed_call() if is_packed else padded_call()
    call |= {"dropout_p": 0.0} | ({} if is_packed else {"bias": None})
    operator = ops.varlen_attention if is_packed else ops.attention
    lengths = "cu_seqlens_k" if is_packed else "key_lengths"
    call["query"].requires_grad_()
    results = operator(**call)
    grads = [torch.ones_like(result) for result in results]
    tensors = {name: call[name] for name in ("key", lengths)}
    tensors |= zip(("output", "logsumexp"), results, strict=True)
    tensors |= zip(("grad_output", "grad_logsumexp"), grads, strict=True)
    for name, tensor in tensors.items():
        values = tensor.detach().clone()
        with refusing(name, tensor):
            torch.autograd.backward(results, grads, retain_graph=True)
        tensor.data.copy_(values)
    assert call["query"].grad is None


def test_a_view_needs_only_the_bytes_that_it_reaches():
    memory = torch.randn(4, 1, 1, 16, 8)
    query, key = memory[0], memory[1, :, :, :1].expand(1, 1, 16, 8)
    empty, last = memory[3, :, :, :0], memory[3]
    expected, _ = ops.attention(query, key, key)
    reach = (16 * 8 + 8) * 4
    with refusing("value", memory, reach):
        assert torch.equal(ops.attention(query, key, key)[0], expected)
        assert not ops.attention(query, empty, empty)[0].any()
        ops.attention(query, key, last)
    with refusing("key", memory, reach - 1):
        ops.attention(query, key, key)


def test_a_lazily_negated_view():
    plain = torch.randn(1, 1, 4, 8)
    negated = torch.randn(1, 1, 4, 8, dtype=torch.complex64).conj().imag
    assert torch.equal(
        ops.attention(plain, negated, plain)[0],
        ops.attention(plain, negated.resolve_neg(), plain)[0],
    )
    with refusing("key", negated):
        ops.attention(plain, negated, plain)


@pytest.mark.parametrize("name", QKV)
def test_none_beside_meta_tensors(name):
    call = dict.fromkeys(QKV, torch.empty(1, 1, 4, 8, device="meta"))
    with pytest.raises(RuntimeError, match=f": {name} must be a tensor, got None"):
        ops.attention(**call | {name: None})


@pytest.mark.parametrize("has_autocast", [False, True])
def test_under_torch_func(has_autocast):
    query, key, value = random_inputs(dtype=torch.float32)

    def loss(query, key):
        return ops.attention(query, key, value)[0].sum()

    with torch.autocast("cpu", enabled=has_autocast):
        with refusing("key", key):
            torch.func.grad(lambda query: loss(query, key))(query)
        with refusing("key", key):
            torch.func.vmap(loss, (0, None))(query[None], key)
        with pytest.raises(RuntimeError, match="query must be a tensor, got None"):
            torch.func.grad(lambda key: loss(None, key))(key)

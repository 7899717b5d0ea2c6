"""PyTorch's CausalBias objects: the wrappers serve them, and no operator reads their memory."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import _disable_current_modes

from support.checks import assert_accurate, assert_same, probe_inputs, random_inputs
from torch_sdpa_rocm import attention, explain, scaled_dot_product_attention
from torch_sdpa_rocm.reference import dense_attention_reference

ops = torch.ops.sdpa_rocm
pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")
VARIANTS = [causal_upper_left, causal_lower_right]
REFUSAL = "must hold its values, got a CausalBias"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def made_outside_modes(variant, queries, keys):
    """PyTorch cannot make one under a dispatch mode, such as the emulated backends' launch check."""
    with _disable_current_modes():
        return variant(queries, keys)


def values_of(variant, queries, keys):
    diagonal = keys - queries if variant is causal_lower_right else 0
    return torch.ones(queries, keys, dtype=torch.bool).tril(diagonal)


@pytest.mark.parametrize(
    ("variant", "means"), [(causal_lower_right, [2.5, 3]), (causal_upper_left, [1, 1.5])]
)
def test_known_values(backend, variant, means):
    inputs, mask = probe_inputs(2, 5), made_outside_modes(variant, 2, 5)
    for output in (
        scaled_dot_product_attention(*inputs, mask),
        attention(*inputs, bias=mask)[0],
        dense_attention_reference(*inputs, bias=mask)[0],
    ):
        assert output[0, 0, :, 0].tolist() == pytest.approx(means, abs=1e-12)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("queries", "keys"), [(20, 33), (33, 20), (20, 20)])
def test_lengths_do_not_move_the_diagonal(backend, variant, queries, keys):
    inputs, mask = random_inputs(2, 1, queries, keys), made_outside_modes(variant, queries, keys)
    lengths = {"key_lengths": torch.tensor([keys, 17]), "query_lengths": torch.tensor([9, queries])}
    for names in (["key_lengths"], ["query_lengths"]):
        options = {name: lengths[name] for name in names}
        results = attention(*inputs, bias=mask, **options)
        assert_accurate(results, *inputs, bias=values_of(variant, queries, keys), **options)
        assert torch.equal(scaled_dot_product_attention(*inputs, mask, **options), results[0])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("queries", "keys"), [(4, 7), (7, 4), (4, 4)])
@pytest.mark.parametrize("leading", [(), (2,), (2, 3), (2, 3, 2)], ids=str)
def test_matches_pytorch_with_gradients(variant, queries, keys, leading):
    inputs = [torch.randn(*leading, rows, 8, requires_grad=True) for rows in (queries, keys, keys)]
    mask, values = variant(queries, keys), values_of(variant, queries, keys)
    found = scaled_dot_product_attention(*inputs, mask)
    expected = functional.scaled_dot_product_attention(*inputs, mask)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (found, expected)))

    lengths = torch.tensor([3, 4] if leading else [3])
    for options in ({"is_causal": True}, {"key_lengths": lengths}):
        torch.testing.assert_close(
            *(scaled_dot_product_attention(*inputs, m, **options) for m in (mask, values))
        )


def test_sizes_that_do_not_match():
    inputs = random_inputs(queries=2, keys=5, dtype=torch.float32)
    for mask in (causal_upper_left(3, 9), causal_lower_right(4, 4)):
        torch.testing.assert_close(
            scaled_dot_product_attention(*inputs, mask),
            functional.scaled_dot_product_attention(*inputs, mask),
        )
    with pytest.raises(RuntimeError, match=r"attn_mask must be causal_lower_right\(2, 5\)"):
        scaled_dot_product_attention(*inputs, causal_lower_right(2, 6))
    with pytest.raises(RuntimeError, match=r"bias must be .*, got causal_lower_right\(3, 5\)"):
        attention(*inputs, bias=causal_lower_right(3, 5))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "alignment": "bottom_right", "key_lengths": torch.tensor([5])},
        {"window_left": 1, "diagonal_offsets": torch.tensor([2])},
        {"window_right": 1, "alignment": "top_left"},
        {"key_starts": torch.tensor([1]), "scale": 0.3, "softcap": 2.0},
        {"dropout_p": 0.5, "dropout_seed": torch.tensor([3])},
    ],
    ids="-".join,
)
def test_beside_the_other_arguments_of_attention(variant, options):
    inputs = random_inputs(queries=4, keys=7, dtype=torch.float32)
    torch.testing.assert_close(
        attention(*inputs, bias=variant(4, 7), **options),
        attention(*inputs, bias=values_of(variant, 4, 7), **options),
    )


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled(dynamic):
    def model(query, key, value, mask, lengths):
        return (
            scaled_dot_product_attention(query, key, value, mask, key_lengths=lengths),
            attention(query, key, value, lengths, bias=mask)[0],
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for variant, *sizes in [(VARIANTS[1], 3, 7), (VARIANTS[0], 3, 7), (VARIANTS[1], 4, 9)]:
        arguments = *random_inputs(2, 1, *sizes), variant(*sizes), torch.tensor([7, 5])
        assert_same(compiled(*arguments), model(*arguments))


def test_under_torch_func():
    query, key, value = random_inputs(3, 2, 4, 7, dtype=torch.float32)

    def gradients(mask):
        def loss(query):
            return scaled_dot_product_attention(query, key[0], value[0], mask).square().sum()

        return torch.func.vmap(torch.func.grad(loss))(query)

    torch.testing.assert_close(
        gradients(causal_lower_right(4, 7)), gradients(values_of(causal_lower_right, 4, 7))
    )


def test_explain_takes_one(hip):
    inputs = random_inputs(queries=20, keys=33)
    with hip.standing_in():
        expected = explain(*inputs, is_causal=True, alignment="bottom_right")
        assert explain(*inputs, bias=causal_lower_right(20, 33)) == expected


@torch.inference_mode()
def test_no_mapped_operator_reads_one():
    """In inference mode, a view does not know its base."""
    query, mask = torch.randn(3, 1, 2, 4, 8), causal_lower_right(4, 4)
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.func.vmap(lambda query: ops.attention(query, query, query, bias=mask))(query)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_operator_reads_one(backend, variant):
    """Its shape is [1 or 2, Sq, Sk], which broadcasts to the scores here."""
    inputs, mask = random_inputs(2, 2), made_outside_modes(variant, 16, 16)
    buffers = {"output": torch.empty_like(inputs[0]), "logsumexp": torch.empty(2, 2, 16)}
    for call in (
        lambda: ops.attention(*inputs, bias=mask),
        lambda: ops.attention.out(*inputs, bias=mask, **buffers),
        lambda: ops.scaled_dot_product_attention(*inputs, mask),
        lambda: ops.scaled_dot_product_attention(*(tensor[0] for tensor in inputs), mask),
        lambda: ops.attention(inputs[0].detach().requires_grad_(), *inputs[1:], bias=mask),
        lambda: attention(*inputs, bias=mask[None]),
        lambda: attention(*inputs, bias=mask.bfloat16()),
        lambda: scaled_dot_product_attention(*inputs, mask.to(backend.device, copy=True)),
    ):
        with pytest.raises(RuntimeError, match=REFUSAL):
            call()
        with torch.autocast(backend.device), pytest.raises(RuntimeError, match=REFUSAL):
            call()


@pytest.mark.parametrize("leading", [(2,), (2, 2)], ids=str)
def test_no_compiled_operator_reads_one(leading):
    def model(query, mask):
        return ops.scaled_dot_product_attention(query, query, query, mask)

    query, real = torch.randn(*leading, 16, 8), torch.randn(2, 16, 16)
    compiled = torch.compile(model, fullgraph=True)
    assert torch.equal(compiled(query, real), model(query, real))
    # On a graph's first run, PyTorch's own checks of custom operators may object before ours.
    with pytest.raises((RuntimeError, TypeError), match=f"{REFUSAL}|Multiple dispatch failed"):
        compiled(query, causal_lower_right(16, 16))

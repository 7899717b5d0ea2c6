"""`sinks`: one more logit in each row's softmax."""

import pytest
import torch

from support.checks import INF, NAN, check_call, check_gradients, random_inputs
from support.packing import check_packed
from torch_sdpa_rocm import apply_sinks, attention, paged_attention
from torch_sdpa_rocm.reference import dense_attention_reference
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of, inaccuracy

NAMES = ["query", "key", "value", "sinks"]


def test_the_oracle_agrees_with_apply_sinks():
    inputs, sinks = random_inputs(2, 3, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    options = {"is_causal": True, "diagonal_offsets": torch.tensor([-4, 2])}
    expected = apply_sinks(*dense_attention_reference(*inputs, **options), sinks)
    torch.testing.assert_close(dense_attention_reference(*inputs, sinks=sinks, **options), expected)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("queries", "dtype"), [(3, torch.bfloat16), (50, torch.float32), (300, torch.bfloat16)]
)
def test_rows_with_keys_without_keys_and_padded(backend, queries, dtype):
    inputs = random_inputs(3, 4, queries, 600, key_heads=2)
    options = {"key_lengths": [600, 0, 400], "query_lengths": [queries, 2, queries - 1]}
    options |= {"is_causal": True, "diagonal_offsets": [590 - queries, 0, -2]}
    sinks = torch.tensor([0, 7, 0, -3, 0, 30, 0, -INF], dtype=dtype)[1::2]
    output, logsumexp = check_call(*inputs, sinks=sinks, **options)
    assert not output[1].any()
    assert torch.equal(logsumexp[1, :, 1], sinks.float()) and logsumexp[1, :, 2:].isneginf().all()
    check_gradients(*inputs, sinks=sinks, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("queries", [40, 200])
def test_a_row_without_keys_gives_its_sink_only_the_logsumexps_gradient(backend, queries):
    arguments = dict(zip(NAMES, (*random_inputs(1, 2, queries), torch.randn(2)), strict=True))
    arguments |= {"is_causal": True, "diagonal_offsets": torch.tensor([-9])}
    grads = torch.randn_like(arguments["query"]), torch.randn(1, 2, queries)
    spoiled = grads[0].clone().index_fill_(2, torch.arange(9), NAN), grads[1]
    found = gradients_of(attention, spoiled, NAMES, **arguments)
    assert gradient_inaccuracy(found, grads, **arguments) is None


@pytest.mark.sampled
def test_the_sinks_alone_may_want_a_gradient(backend):
    check_gradients(*random_inputs(2, 2, 40), ["sinks"], sinks=torch.randn(2))


@pytest.mark.sampled
def test_beside_huge_scores(backend):
    query, key, value = random_inputs(1, 2, 140)
    sinks = torch.tensor([2.0**15, 0])
    check_call(query * 2**14, key, value, sinks=sinks)
    check_gradients(query * 2**14, key, value, sinks=sinks)


@pytest.mark.sampled
def test_beside_a_finite_mask_as_low_as_the_sink(backend):
    """The logsumexp absorbs the 41 weights, which are all alike."""
    sinks = torch.tensor([-1e9], requires_grad=True)
    _, logsumexp = attention(*random_inputs(queries=40), bias=torch.full([40], -1e9), sinks=sinks)
    assert torch.autograd.grad(logsumexp.sum(), sinks)[0].item() == pytest.approx(40 / 41, rel=1e-3)


@pytest.mark.sampled
def test_with_no_keys_at_all(backend):
    inputs, sinks = random_inputs(2, 2, 20, 0), torch.randn(2)
    check_call(*inputs, sinks=sinks, query_lengths=[20, 7])
    check_gradients(*inputs, sinks=sinks, query_lengths=[20, 7])


@pytest.mark.sampled
def test_packed(backend):
    check_packed([150, 0, 9, 3], [200, 5, 0, 70], gaps=(4, 7), is_causal=True, sinks=torch.randn(4))


@pytest.mark.sampled
def test_over_pages_with_alibi(backend):
    query, key, value = random_inputs(2, 4, 2, 1024, key_heads=2)
    caches = [t.unflatten(2, (-1, 16)).transpose(1, 2).flatten(0, 1) for t in (key, value)]
    options = {"key_lengths": torch.tensor([1000, 1]), "sinks": torch.randn(4) + 3}
    options["alibi_slopes"] = torch.rand(2, 4) / 50
    results = paged_attention(query, *caches, torch.arange(128).view(2, 64), **options)
    causal = {"is_causal": True, "alignment": "bottom_right"}
    assert inaccuracy(results, query, key, value, **options, **causal) is None


def test_compiled_transformed_and_autocast():
    query, key, value = random_inputs(2, 2, dtype=torch.float32)
    sinks, slopes = torch.randn(2, requires_grad=True), torch.rand(2)

    def loss(sinks, attend=attention):
        return attend(query, key, value, sinks=sinks, alibi_slopes=slopes)[0].square().sum()

    (expected,) = torch.autograd.grad(loss(sinks, dense_attention_reference), sinks)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(sinks), sinks)[0], expected)
    mapped = torch.vmap(torch.func.grad(loss))(sinks.detach().expand(3, 2))
    torch.testing.assert_close(mapped, expected.expand(3, 2))
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(sinks.half()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "sinks", [torch.zeros(3), torch.zeros(1, 2), torch.zeros(2).half()], ids=str
)
def test_others_are_refused(sinks):
    with pytest.raises(RuntimeError, match=r"sinks must be float32 or .*bfloat16, of shape \[2\]"):
        attention(*random_inputs(heads=2), sinks=sinks)

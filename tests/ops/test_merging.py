"""`merge_attention` and `apply_sinks`."""

import pytest
import torch

from support.checks import INF, NAN, assert_same, random_inputs
from torch_sdpa_rocm import apply_sinks, attention, merge_attention, varlen_attention


def leaves(*sizes, **options):
    return [t.requires_grad_() for t in random_inputs(*sizes, dtype=torch.float32, **options)]


def assert_same_function(found, expected, inputs):
    grads = [torch.randn_like(result) for result in expected]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(r, inputs, grads) for r in (found, expected)))


def test_parts_merge_into_the_whole():
    inputs, lengths = leaves(3, 2, queries=5, keys=30), torch.tensor([30, 12, 0])
    parts = [
        attention(*inputs, lengths.clamp_max(start + 10), key_starts=torch.full((3,), start))
        for start in (0, 10, 20)
    ]
    assert_same_function(
        merge_attention(*zip(*parts, strict=True)), attention(*inputs, lengths), inputs
    )


def test_packed_results_merge_too():
    query, key, value = torch.randn(3, 7, 2, 8)
    parts = [
        varlen_attention(query, key, value, torch.tensor([0, 7]), torch.tensor(keys), 7, 7)
        for keys in ([0, 3], [3, 7], [0, 7])
    ]
    torch.testing.assert_close(merge_attention(*zip(*parts[:2], strict=True)), parts[2])


@pytest.mark.parametrize("keys", [0, 16])
def test_an_empty_part_changes_nothing(keys):
    whole = attention(*random_inputs())
    empty = attention(*random_inputs(keys=keys), key_lengths=torch.tensor([0]))
    assert_same(merge_attention(*zip(empty, whole, strict=True)), whole)


def test_two_empty_parts_stay_empty_and_pass_no_gradient():
    outputs = torch.zeros(2, 1, 1, 3, 4, requires_grad=True)
    logsumexps = torch.full((2, 1, 1, 3), -INF, requires_grad=True)
    output, logsumexp = results = merge_attention(outputs.unbind(), logsumexps.unbind())
    assert not output.any() and logsumexp.isneginf().all()
    torch.autograd.backward(results, [torch.full_like(result, NAN) for result in results])
    assert not outputs.grad.any() and not logsumexps.grad.any()


def test_a_sink_is_a_key_without_a_value():
    query, key, value = inputs = leaves(2, 3, queries=4, keys=6)
    sinks, lengths = torch.randn(3, requires_grad=True), torch.tensor([6, 0])
    bias = torch.nn.functional.pad(sinks[:, None, None], (0, 6))
    extended = [torch.nn.functional.pad(tensor, (0, 0, 1, 0)) for tensor in (key, value)]
    expected = attention(query, *extended, lengths + 1, bias=bias)
    assert_same_function(
        apply_sinks(*attention(*inputs, lengths), sinks), expected, [*inputs, sinks]
    )


def test_refusals():
    output, logsumexp = attention(*random_inputs(heads=2))
    for call, complaint in [
        (lambda: merge_attention([], []), "at least one"),
        (lambda: merge_attention([output], [logsumexp] * 2), "1 outputs and 2 logsumexps"),
        (lambda: merge_attention([output], [logsumexp.mT]), "must have shapes"),
        (lambda: merge_attention([output, output.float()], [logsumexp] * 2), "must be alike"),
        (lambda: apply_sinks(output, logsumexp, torch.zeros(1)), r"of shape \[2\], one per head"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            call()

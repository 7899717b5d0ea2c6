"""`alibi_slopes`: a bias that grows with the distance from the diagonal."""

import pytest
import torch

from support.checks import check_call, check_gradients, random_inputs
from support.packing import check_packed
from torch_sdpa_rocm import attention
from torch_sdpa_rocm.reference import dense_attention_reference


def test_the_oracle_adds_the_documented_bias():
    inputs, slopes = random_inputs(2, 3, 5, 9), torch.rand(2, 3)
    diagonals = torch.tensor([4, -1])
    distances = torch.arange(5)[:, None] + diagonals.view(2, 1, 1, 1) - torch.arange(9)
    lengths = {"key_starts": torch.tensor([2, 0])}
    torch.testing.assert_close(
        dense_attention_reference(
            *inputs, **lengths, diagonal_offsets=diagonals, alibi_slopes=slopes
        ),
        dense_attention_reference(
            *inputs, **lengths, bias=-slopes[..., None, None] * distances.abs()
        ),
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (4, {"alignment": "bottom_right", "is_causal": True}),
        (50, {"alignment": "top_left"}),
        (200, {"alignment": "bottom_right", "is_causal": True}),
        (200, {"diagonal_offsets": [-30, 400], "key_starts": [7, 0]}),
    ],
    ids=str,
)
def test_each_way_to_place_the_diagonal(backend, queries, options):
    inputs = random_inputs(2, 4, queries, 300, key_heads=2)
    options = options | {"key_lengths": [300, 222], "query_lengths": [queries - 1, queries]}
    slopes = torch.rand(4, 2).T / 8 if queries == 200 else 2.0 ** -torch.arange(1, 9, 2)
    check_call(*inputs, alibi_slopes=slopes, **options)
    check_gradients(*inputs, alibi_slopes=slopes, **options)


@pytest.mark.sampled
def test_a_diagonal_beyond_32_bits(backend):
    options = {"diagonal_offsets": [2**40, -(2**33)], "alibi_slopes": torch.tensor([2.0**-36])}
    check_call(*random_inputs(2, queries=50), **options)


@pytest.mark.sampled
def test_huge_distances_still_weigh_by_their_differences(backend):
    query, key, value = random_inputs(queries=50)
    options = {"diagonal_offsets": torch.tensor([2**23]), "alibi_slopes": torch.tensor([0.5])}
    output, _ = attention(query * 0, key, value, **options)
    expected, _ = dense_attention_reference(query * 0, key, value, **options)
    assert (output - expected).abs().max() < 0.02


@pytest.mark.sampled
def test_packed(backend):
    check_packed([150, 0, 9], [200, 5, 70], gaps=(4, 7), alibi_slopes=torch.rand(3, 4) / 8)


@pytest.mark.parametrize(
    ("slopes", "keys", "message"),
    [
        (torch.zeros(3), 16, r"alibi_slopes must be float32, of shape \[2\] or \[1, 2\]"),
        (torch.zeros(2).bfloat16(), 16, "alibi_slopes must be float32.*got bfloat16"),
        (
            torch.zeros(2),
            20,
            r"a call with alibi_slopes with Sq != Sk \(16 and 20\) needs an align",
        ),
        (torch.zeros(2, requires_grad=True), 16, "alibi_slopes has no gradient"),
    ],
)
def test_refusals(slopes, keys, message):
    with pytest.raises(RuntimeError, match=message):
        attention(*random_inputs(heads=2, keys=keys), alibi_slopes=slopes)


def test_torch_func_refuses_their_gradient_too():
    inputs = random_inputs()
    with pytest.raises(RuntimeError, match="alibi_slopes has no gradient"):
        torch.func.grad(lambda x: attention(*inputs, alibi_slopes=x)[1].sum())(torch.ones(1))

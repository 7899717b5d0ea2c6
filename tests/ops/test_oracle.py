"""The oracle against PyTorch, and against the two predicates that state the padding mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from support.checks import INF, assert_accurate, random_inputs
from torch_sdpa_rocm import attention
from torch_sdpa_rocm.kernels.common.padding import key_is_kept, row_is_live
from torch_sdpa_rocm.reference import dense_attention_reference


@given(st.lists(st.tuples(*[st.integers(-2, 9)] * 3), min_size=1, max_size=4))
def test_the_predicates_reproduce_the_oracle(sequences):
    query, key, value = random_inputs(len(sequences), 2, queries=5, keys=7, dtype=torch.float64)
    mask = torch.tensor(
        [
            [
                [row_is_live(i, rows) and key_is_kept(j, start, end) for j in range(7)]
                for i in range(5)
            ]
            for end, rows, start in sequences
        ]
    )
    scores = (query @ key.mT / 8).masked_fill(~mask[:, None], -INF)
    expected = scores.softmax(-1).nan_to_num(0) @ value, scores.logsumexp(-1)
    results = dense_attention_reference(query, key, value, *torch.tensor(sequences).T)
    torch.testing.assert_close(results, expected)


def test_oracle_matches_pytorch():
    inputs = random_inputs(2, 6, queries=5, keys=9, key_heads=2, value_dim=3, dtype=torch.float64)
    bias = torch.randn(6, 5, 9, dtype=torch.float64)
    for ours, theirs in [
        ({"is_causal": True, "alignment": "top_left"}, {"is_causal": True}),
        ({"bias": bias, "scale": 0.3}, {"attn_mask": bias, "scale": 0.3}),
        ({"scale": 4.0, "invert_scale": True}, {"scale": 0.25}),
    ]:
        expected = scaled_dot_product_attention(*inputs, enable_gqa=True, **theirs)
        torch.testing.assert_close(dense_attention_reference(*inputs, **ours)[0], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"alignment": "centre"},
        {"alignment": "top_left", "diagonal_offsets": torch.tensor([0])},
        {"dropout_p": 0.5},
    ],
    ids=str,
)
def test_oracle_refuses_what_it_cannot_answer(options):
    with pytest.raises(ValueError, match=r"alignment|dropout"):
        dense_attention_reference(*random_inputs(keys=3), **options)


@pytest.mark.parametrize(("result", "error"), [(0, 0.05), (0, torch.nan), (1, 1e-3), (1, -INF)])
def test_the_accuracy_rule_notices_one_wrong_element(result, error):
    inputs = random_inputs()
    results = attention(*inputs)
    results[result].view(-1)[5] += error
    with pytest.raises(AssertionError):
        assert_accurate(results, *inputs)

"""`scaled_dot_product_attention` against PyTorch's."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.checks import random_inputs
from torch_sdpa_rocm import attention, scaled_dot_product_attention

# The leading sizes of query, key and value, and enable_gqa.
LEADING = {
    "2d": ((), (), (), False),
    "3d": ((3,), (3,), (3,), False),
    "4d": ((2, 3), (2, 3), (2, 3), False),
    "5d": ((2, 3, 2), (2, 3, 2), (2, 3, 2), False),
    "shared_keys": ((2, 3), (1, 1), (3,), False),
    "shared_query": ((1, 1), (2, 3), (2, 3), False),
    "one_key_head": ((2, 3), (2, 1), (2, 1), False),
    "grouped": ((2, 6), (2, 2), (2, 2), True),
    "grouped_3d": ((6,), (2,), (2,), True),
    "grouped_5d": ((2, 3, 4), (2, 1, 2), (2, 3, 2), True),
    "grouped_unevenly": ((2, 6), (2, 2), (2, 3), True),
}


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize("name", LEADING)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_matches_pytorch_with_gradients(device, name, masking):
    *leading, enable_gqa = LEADING[name]
    shapes = [(4, 8), (7, 8), (7, 5)]
    with torch.device(device):
        inputs = [torch.randn(*sizes, *shape) for sizes, shape in zip(leading, shapes, strict=True)]
        options = {
            "none": {"scale": 0.7},
            "causal": {"is_causal": True},
            "bool": {"attn_mask": torch.randn(4, 7) > 0.8},
            "float": {"attn_mask": torch.randn(*leading[0], 1, 7)},
        }[masking] | {"enable_gqa": enable_gqa}
    leaves = [
        t.requires_grad_() for t in inputs + [options.get("attn_mask")] * (masking == "float")
    ]
    with sdpa_kernel(SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(*inputs, **options)
    found, grad = scaled_dot_product_attention(*inputs, **options), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, grad) for x in (found, expected)))


@pytest.mark.parametrize("leading", [(3,), (2, 3), (2, 3, 2)], ids=["3d", "4d", "5d"])
def test_dropout_is_pytorchs_given_the_same_mask(leading):
    """Identity values lay the mask bare, and PyTorch's math function takes one."""
    query, key, value = leaves = [t.requires_grad_() for t in torch.randn(3, *leading, 32, 32)]
    outputs = []
    for values in (torch.eye(32).expand_as(value), value):
        torch.manual_seed(1)
        outputs.append(scaled_dot_product_attention(query, key, values, dropout_p=0.25))
    kept = outputs[0] != 0
    assert abs(kept.float().mean() - 0.75) < 0.03 and not torch.equal(kept[0], kept[1])
    expected, _ = torch.ops.aten._scaled_dot_product_attention_math(
        *leaves, dropout_p=0.25, dropout_mask=kept
    )
    torch.testing.assert_close(outputs[1], expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), leaves) for x in (outputs[1], expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_lengths_follow_the_first_dimension(backend):
    inputs = random_inputs(2, 6)
    lengths = {"key_lengths": torch.tensor([16, 5]), "query_lengths": torch.tensor([2, 16])}
    expected, _ = attention(*inputs, is_causal=True, **lengths)
    for reshape in (lambda t: t, lambda t: t[:, 0], lambda t: t.unflatten(1, (2, 3))):
        output = scaled_dot_product_attention(*map(reshape, inputs), is_causal=True, **lengths)
        torch.testing.assert_close(output, reshape(expected))


def test_compiles_with_dynamic_shapes_and_follows_autocast():
    compiled = torch.compile(
        scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for queries in (5, 9):
        inputs = random_inputs(3, 4, queries, key_heads=2, dtype=torch.float32)
        with torch.autocast("cpu"):
            output = compiled(*inputs, torch.ones(queries, queries).bool(), enable_gqa=True)
        assert torch.equal(output, attention(*(tensor.bfloat16() for tensor in inputs))[0])


def test_refusals():
    query, key, value = random_inputs(1, 4, key_heads=2)
    lines = []
    for arguments, options in [
        ((query, key, value), {}),
        ((query[:, :3], key, value), {"enable_gqa": True}),
        ((query[0, 0, 0], key, value), {}),
        ((query[0], query[0], query[0]), {"attn_mask": torch.zeros(1, 1, 16, 16)}),
        ((query, query, query), {"attn_mask": torch.zeros(16, 16).int()}),
        ((query[0, :, None], key[0, :, None], value[0, :, None]), {}),
        ((query, query, query), {"dropout_p": 1.5}),
    ]:
        with pytest.raises(RuntimeError) as raised:
            scaled_dot_product_attention(*arguments, **options)
        lines.append(str(raised.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
sdpa_rocm: key has 2 heads and query has 4; grouped heads need enable_gqa=True
sdpa_rocm: the heads of query must be a multiple of the heads of key, got 3 and 2
sdpa_rocm: query, key and value must have at least 2 dimensions, got shapes [64], [1, 2, 16, 64] and [1, 2, 16, 64]
sdpa_rocm: attn_mask must broadcast to the scores, [4, 16, 16], got shape [1, 1, 16, 16]
sdpa_rocm: attn_mask must be bool or floating, got int32
sdpa_rocm: the leading sizes of key must broadcast with [4, 1], got [2, 1]
sdpa_rocm: dropout_p must be at least 0 and below 1, got 1.5""",
    )

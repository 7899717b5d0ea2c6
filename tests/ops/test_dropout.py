"""Dropout's mask depends on the seed and the indices alone, on every backend."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.checks import assert_same, check_call, check_gradients, random_inputs
from torch_sdpa_rocm import attention, scaled_dot_product_attention
from torch_sdpa_rocm.reference import _kept, _mix


def test_the_oracle_gives_murmurhash3s_known_answers():
    """Those for no input, which are its finaliser of the seed."""
    assert [_mix(seed) for seed in (0, 1, 0xFFFFFFFF)] == [0, 0x514E28B7, 0x81F16F39]


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_weights_of_a_block_are_independent_though_they_share_one_draw(p):
    dropped = ~_kept(11, p, 0, 4, 2048, range(1024))
    blocks = dropped.view(-1, 16, 64, 16).transpose(1, 2).reshape(-1, 256).double()
    count, variance = len(blocks), p * (1 - p)
    assert (blocks.mean(0) - p).abs().max() < 4.5 * (variance / count) ** 0.5
    assert blocks.T.corrcoef().triu(1).abs().max() < 5 / count**0.5
    # How many of a block, of a row and of a column are dropped is binomial.
    for counts, size in ((blocks.sum(1), 256), (dropped.sum(2), 1024), (dropped.sum(1), 2048)):
        scaled = (counts.double().flatten() - size * p) / (size * variance) ** 0.5
        skew = (1 - 2 * p) / (size * variance) ** 0.5
        for power, expected, spread in ((2, 1, 2), (3, skew, 15), (4, 3, 96)):
            assert abs(scaled.pow(power).mean() - expected) < 4.5 * (spread / len(scaled)) ** 0.5


def test_masks_are_fair_and_independent():
    masks = [_kept(seed, 0.25, b, 2, 128, range(128)) for seed in (0, 1, 2**32) for b in (0, 1)]
    masks = torch.cat(masks).float()
    assert (masks.mean((1, 2)) - 0.75).abs().max() < 0.015
    others = (
        masks[:1].roll(1, 1),
        masks[:1].roll(1, 2),
        masks[:1].roll((1, 1), (1, 2)),
        masks[:1].mT,
    )
    assert torch.cat([masks, *others]).flatten(1).corrcoef().triu(1).abs().max() < 0.04


@pytest.mark.parametrize("seed", [5, -(2**62) - 12345])
def test_the_mask_is_the_documented_one(backend, seed):
    query, key, value = random_inputs(2, 3, queries=150, keys=64)
    value[:] = torch.eye(64)
    output, logsumexp = attention(
        query * 0, key, value, dropout_p=0.5, dropout_seed=torch.tensor(seed)
    )
    expected = torch.stack([_kept(seed, 0.5, b, 3, 150, range(64)) for b in range(2)])
    assert torch.equal(output.cpu().float(), expected * 2 / 64)
    assert torch.equal(logsumexp, attention(query * 0, key, value, dropout_p=1e-9)[1])


def test_forward_and_backward_agree_on_it(backend):
    inputs = random_inputs(2, 4, queries=140, keys=170, key_heads=2)
    options = {"key_starts": [0, 37], "key_lengths": [170, 150], "diagonal_offsets": [30, 9]}
    options |= {"is_causal": True, "dropout_p": 0.2, "dropout_seed": [2**40 + 3]}
    check_call(*inputs, **options)
    check_gradients(*inputs, **options)


def test_tiles_that_begin_inside_a_block_read_nothing_before_it(backend):
    """Key 36 is padding and row 26 has no key, so both hold NaN. Their blocks have others."""
    inputs = random_inputs(1, 2, queries=140, keys=170)
    options = {"key_starts": [37], "diagonal_offsets": [10], "is_causal": True, "window_left": 50}
    options |= {"dropout_p": 0.2, "dropout_seed": [7]}
    check_call(*inputs, **options)
    check_gradients(*inputs, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(45,), (40, 36)], ids=str)
def test_the_bias_gradient_agrees_too(backend, shape):
    """The second is read in vectors, and ends inside one of dropout's blocks."""
    inputs = random_inputs(2, 2, queries=40, keys=shape[-1])
    check_gradients(*inputs, ["bias"], bias=torch.randn(shape), dropout_p=0.5, dropout_seed=[1])


@pytest.mark.parametrize(
    "function", [lambda *a, **k: attention(*a, **k)[0], scaled_dot_product_attention]
)
def test_a_missing_seed_comes_from_pytorchs_generator(function):
    inputs, outputs = random_inputs(), []
    for seed in (1, 1, None):
        if seed:
            torch.manual_seed(seed)
        outputs.append(function(*inputs, dropout_p=0.5))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[1], outputs[2])


def test_the_operator_itself_needs_a_seed():
    with pytest.raises(RuntimeError, match="dropout_p above 0 needs a dropout_seed"):
        torch.ops.sdpa_rocm.attention(*random_inputs(), dropout_p=0.1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(reentrant):
    inputs = random_inputs(dtype=torch.float32)

    def layer(*inputs):
        return attention(*inputs, dropout_p=0.5)[0].square()

    def gradients(function):
        torch.manual_seed(1)
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        function(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_same(
        gradients(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), gradients(layer)
    )


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_new_mask_that_backward_shares():
    with torch.device("cuda"):
        query, key, value = random_inputs(queries=1, keys=64)
        value = (value * 0 + torch.eye(64, dtype=value.dtype)).requires_grad_()

    def step():
        output, _ = attention(query * 0, key, value, dropout_p=0.5)
        return output, torch.autograd.grad(output.sum(), value)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        output, gradient = step()
    for _ in range(2):
        graph.replay()
        assert torch.equal(output[0, 0, 0], gradient[0, 0, :, 0])
        masks.append(output.clone())
    assert not torch.equal(*masks)

"""Checks samples of a contender's results against the fp64 oracle."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_sdpa_rocm.reference import dense_attention_reference

from .workloads import Inputs

CHECKED_ROWS = 32
ROWS_AT_ONCE = 512  # of the oracle's gradients, which hold several fp64 copies of the scores
# bf16 attention lands near 0.003; a wrong mask or length lands far above.
LARGEST_RELATIVE_ERROR = 0.01
DROPOUT_NOISE_SHARES = (0.6, 1.5)

Block = tuple[slice, slice, slice]
# Parts of a `[B, H, S, D]` tensor, and what each should hold.
Samples = list[tuple[Block, Tensor]]


def _oracle(inputs: Inputs, block: Block, diagonal: int, *tensors: Tensor) -> Tensor:
    """`tensors` are the block's queries, and its sequence's keys and values."""
    shape, (_, heads, rows), (query, key, value) = inputs.workload, block, tensors
    output, logsumexp = dense_attention_reference(
        query,
        key,
        value,
        diagonal_offsets=torch.tensor([diagonal + rows.start]),
        bias=None if inputs.bias is None else inputs.bias[:, heads, rows, : key.shape[2]],
        is_causal=shape.causal,
        window_left=shape.window_left,
        softcap=shape.softcap,
    )
    if inputs.sinks is None:
        return output
    return output * (logsumexp - inputs.sinks.detach()[heads, None]).sigmoid()[..., None]


def sampled_output(inputs: Inputs) -> Samples:
    """The first and last live rows of every batch element."""
    samples = []
    lengths = zip(inputs.query_lengths.tolist(), inputs.key_lengths.tolist(), strict=True)
    for index, (rows, keys) in enumerate(lengths):
        batch = slice(index, index + 1)
        key, value = inputs.key[batch, :, :keys], inputs.value[batch, :, :keys]
        for first in {0, max(rows - CHECKED_ROWS, 0)}:
            block = batch, slice(None), slice(first, min(first + CHECKED_ROWS, rows))
            expected = _oracle(inputs, block, keys - rows, inputs.query[block], key, value)
            samples.append((block, expected))
    return samples


def sampled_gradients(inputs: Inputs, grad_output: Tensor) -> list[Samples]:
    """Of Q, K and V in the shortest sequence: its first key head, and the heads that share it."""
    index, shape = int(inputs.key_lengths.argmin()), inputs.workload
    rows, keys = int(inputs.query_lengths[index]), int(inputs.key_lengths[index])
    batch, heads = slice(index, index + 1), slice(shape.heads // shape.key_heads)
    blocks = [(batch, heads, slice(rows)), *[(batch, slice(1), slice(keys))] * 2]
    query, key, value = leaves = [
        tensor.detach()[block].double().requires_grad_()
        for tensor, block in zip(inputs.tensors, blocks, strict=True)
    ]
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    for first in range(0, rows, ROWS_AT_ONCE):
        block = batch, heads, slice(first, min(first + ROWS_AT_ONCE, rows))
        output = _oracle(inputs, block, keys - rows, query[:, :, block[2]], key, value)
        parts = torch.autograd.grad(output, leaves, grad_output[block].double())
        gradients = [total + part for total, part in zip(gradients, parts, strict=True)]
    return [[sample] for sample in zip(blocks, gradients, strict=True)]


def relative_error(results: Sequence[Tensor], samples: Sequence[Samples]) -> float:
    """The worst, or NaN."""
    errors = [
        (result.detach()[block] - expected).norm() / expected.norm()
        for result, of_result in zip(results, samples, strict=True)
        for block, expected in of_result
    ]
    return float(torch.stack(errors).max())


def require_exact(error: float) -> None:
    if not error <= LARGEST_RELATIVE_ERROR:
        raise RuntimeError(f"wrong result, relative error {error:.3g}")


def require_dropout(error: float, chance: float) -> None:
    """`error` is against no dropout. On random inputs it is the noise of one kept weight."""
    noise = math.sqrt(chance / (1 - chance))
    lowest, highest = DROPOUT_NOISE_SHARES
    if not lowest * noise <= error <= highest * noise:
        raise RuntimeError(f"wrong result, dropout moves it by {error:.3g} and not by {noise:.3g}")

"""Inputs for the forward suite, and the checks on each of its calls."""

import contextlib
import math

import torch

from torch_sdpa_rocm import attention
from torch_sdpa_rocm._registration.schemas import DIFFERENTIABLE
from torch_sdpa_rocm.reference import dense_attention_reference
from torch_sdpa_rocm.testing._accuracy import (
    fill_padding,
    gradient_inaccuracy,
    gradients_of,
    inaccuracy,
    padding_of,
)

INF = math.inf
NAN = math.nan


def random_inputs(
    batch=1,
    heads=1,
    queries=16,
    keys=None,
    *,
    key_heads=None,
    dim=64,
    value_dim=None,
    dtype=torch.bfloat16,
):
    keys = queries if keys is None else keys
    key_heads = heads if key_heads is None else key_heads
    return (
        torch.randn(batch, heads, queries, dim, dtype=dtype),
        torch.randn(batch, key_heads, keys, dim, dtype=dtype),
        torch.randn(batch, key_heads, keys, dim if value_dim is None else value_dim, dtype=dtype),
    )


def probe_inputs(queries, keys):
    """A row's output is the mean of its visible j + 1, and its logsumexp the log of their count."""
    query, key, value = (tensor.zero_() for tensor in random_inputs(queries=queries, keys=keys))
    return query, key, value + torch.arange(1, keys + 1, dtype=value.dtype)[:, None]


def with_tensors(options):
    return {
        name: torch.tensor(value) if isinstance(value, list) else value
        for name, value in options.items()
    }


def assert_accurate(results, query, key, value, **options):
    assert inaccuracy(results, query, key, value, **options) is None


def check_call(query, key, value, **options):
    """Calls both operators with NaN in the padding, and `.out` with NaN in its buffers."""
    options = with_tensors(options)
    fill_padding(query, key, value, options)
    results = attention(query, key, value, **options)
    assert_accurate(results, query, key, value, **options)

    output, logsumexp = (torch.full_like(result, NAN) for result in results)
    torch.ops.sdpa_rocm.attention.out(
        query, key, value, **options, output=output, logsumexp=logsumexp
    )
    assert_same((output, logsumexp), results)
    return results


def random_grads(query, key, value, spoils_keyless_rows=True, **options):
    """For the output and the logsumexp, with NaN in every row that is padded or sees no key."""
    output, logsumexp = dense_attention_reference(query, key, value, **options)
    is_empty = logsumexp.isneginf()
    if not spoils_keyless_rows:  # Beside a bias, those would make the portable kernels redo a pass.
        is_empty = padding_of(query, key, options)[0][..., 0]
    return (
        torch.randn_like(output).to(query.dtype).masked_fill(is_empty[..., None], NAN),
        torch.randn_like(logsumexp).float().masked_fill(is_empty, NAN),
    )


def check_gradients(query, key, value, wanted=None, spoils_keyless_rows=True, **options):
    """With NaN in the padding, and a gradient for both results."""
    options = with_tensors(options)
    fill_padding(query, key, value, options)
    arguments = {"query": query, "key": key, "value": value, **options}
    given = (name for name in DIFFERENTIABLE if arguments.get(name) is not None)
    wanted = wanted or [name for name in given if arguments[name].is_floating_point()]
    grads = random_grads(**arguments, spoils_keyless_rows=spoils_keyless_rows)
    gradients = gradients_of(attention, grads, wanted, **arguments)
    assert gradient_inaccuracy(gradients, grads, **arguments) is None
    return gradients


@contextlib.contextmanager
def deterministic(is_on=True, warn_only=False):
    torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result, wanted)

"""Inputs for the forward suite, and the accuracy rule that every backend is held to."""

import math

import torch

from torch_sdpa_rocm import attention
from torch_sdpa_rocm.reference import dense_attention_reference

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


def _column(options, name, default, batch):
    values = options.get(name)
    return [default] * batch if values is None else values.reshape(batch).tolist()


def padding_of(query, key, options):
    """Padded rows `[B, 1, Sq, 1]` and padded keys `[B, 1, Sk, 1]`."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    rows = torch.ones(batch, 1, queries, 1, dtype=torch.bool, device=query.device)
    columns = torch.ones(batch, 1, keys, 1, dtype=torch.bool, device=query.device)
    ranges = zip(
        _column(options, "query_lengths", queries, batch),
        _column(options, "key_starts", 0, batch),
        _column(options, "key_lengths", keys, batch),
        strict=True,
    )
    for b, (length, start, end) in enumerate(ranges):
        rows[b, :, : max(length, 0)] = False
        columns[b, :, max(start, 0) : max(end, 0)] = False
    return rows, columns


def fill_padding(query, key, value, options, junk=NAN):
    """In place, so that layouts stay. A bias is filled where it has an element of its own."""
    rows, columns = padding_of(query, key, options)
    query.masked_fill_(rows, junk)
    key.masked_fill_(columns, junk)
    value.masked_fill_(columns, junk)
    bias = options.get("bias")
    if bias is not None and bias.is_floating_point() and bias.dim() == 4:
        unused = rows | columns.mT
        for dim in range(4):
            if bias.shape[dim] == 1:
                unused = unused.all(dim, keepdim=True)
        bias.masked_fill_(unused, junk)


def _hidden_scores(query, key, options):
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    rows, columns = padding_of(query, key, options)
    hidden = rows | columns.mT
    diagonals = _column(options, "diagonal_offsets", 0, batch)
    distance = (
        torch.arange(keys, device=key.device) - torch.arange(queries, device=key.device)[:, None]
    )
    left = options.get("window_left")
    right = 0 if options.get("is_causal") else options.get("window_right")
    for b, diagonal in enumerate(diagonals):
        if options.get("alignment") == "bottom_right":
            end = min(max(_column(options, "key_lengths", keys, batch)[b], 0), keys)
            diagonal = end - int((~rows[b]).sum())
        if left is not None:
            hidden[b] |= distance < float(diagonal - left)
        if right is not None:
            hidden[b] |= distance > float(diagonal + right)
    return hidden


def plain_attention(query, key, value, **options):
    """Textbook attention with every step in the inputs' dtype: the yardstick of the rule."""
    group = query.shape[1] // key.shape[1]
    value = value.masked_fill(padding_of(query, key, options)[1], 0)
    scale = options.get("scale")
    scores = query @ key.repeat_interleave(group, 1).mT
    scores = scores * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    hidden = _hidden_scores(query, key, options)
    if (bias := options.get("bias")) is not None:
        if bias.dtype == torch.bool:
            hidden = hidden | ~bias
        else:
            scores = (scores + bias).to(query.dtype)
    weights = scores.masked_fill(hidden, -INF).softmax(-1).nan_to_num(0)
    return weights @ value.repeat_interleave(group, 1)


def assert_accurate(results, query, key, value, **options):
    output, logsumexp = results
    expected, expected_logsumexp = dense_attention_reference(query, key, value, **options)
    assert (output.shape, output.dtype) == (expected.shape, query.dtype)
    assert (logsumexp.shape, logsumexp.dtype) == (expected_logsumexp.shape, torch.float32)

    is_empty = expected_logsumexp.isneginf()
    assert torch.equal(logsumexp.isneginf(), is_empty)
    error = (logsumexp - expected_logsumexp)[~is_empty].abs()
    assert (error <= 1e-4 * expected_logsumexp[~is_empty].abs().clamp_min(1)).all()
    assert (output[is_empty] == 0).all()
    if output.numel() == 0:
        return

    largest = expected.abs().max().item()
    if query.dtype == torch.float32:
        margin = 1e-5 * largest
    elif query.dtype == torch.float64:
        margin = 1e-13 * largest  # the oracle's own rounding
    else:
        margin = (
            torch.finfo(query.dtype).eps * 2 ** math.floor(math.log2(largest)) if largest else 0
        )
    plain_error = (plain_attention(query, key, value, **options) - expected).abs().max().item()
    assert (output - expected).abs().max().item() <= 2 * plain_error + margin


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


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result, wanted)

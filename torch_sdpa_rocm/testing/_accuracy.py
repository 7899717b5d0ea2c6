"""The accuracy rule that every backend is held to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import _kept, dense_attention_reference

Options = dict[str, Any]
Grads = tuple[Tensor | None, Tensor | None]


def _column(options: Options, name: str, default: int, batch: int) -> list[int]:
    values = options.get(name)
    return [default] * batch if values is None else values.reshape(batch).tolist()


def padding_of(query: Tensor, key: Tensor, options: Options) -> tuple[Tensor, Tensor]:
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


def fill_padding(
    query: Tensor, key: Tensor, value: Tensor, options: Options, junk: float = math.nan
) -> None:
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


def _distances(query: Tensor, key: Tensor, options: Options) -> Tensor:
    """`j - i - d` in float64, `[B, 1, Sq, Sk]`."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    diagonals = _column(options, "diagonal_offsets", 0, batch)
    if options.get("alignment") == "bottom_right":
        ends = _column(options, "key_lengths", keys, batch)
        rows = _column(options, "query_lengths", queries, batch)
        diagonals = [
            min(max(end, 0), keys) - min(max(count, 0), queries)
            for end, count in zip(ends, rows, strict=True)
        ]
    main = torch.tensor(list(map(float, diagonals)), dtype=torch.float64, device=key.device)
    i, j = (torch.arange(size, device=key.device) for size in (queries, keys))
    return j - i[:, None] - main.view(batch, 1, 1, 1)


def _hidden_scores(query: Tensor, key: Tensor, options: Options) -> Tensor:
    rows, columns = padding_of(query, key, options)
    hidden, distances = rows | columns.mT, _distances(query, key, options)
    if (left := options.get("window_left")) is not None:
        hidden |= distances < -float(left)
    if (right := 0 if options.get("is_causal") else options.get("window_right")) is not None:
        hidden |= distances > float(right)
    return hidden


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Textbook attention with every step in the inputs' dtype: the yardstick of the rule."""
    batch, heads, queries, dim = query.shape
    rows, columns = padding_of(query, key, options)
    key, value = (
        tensor.masked_fill(columns, 0).repeat_interleave(heads // key.shape[1], 1)
        for tensor in (key, value)
    )
    scale = options.get("scale")
    scores = query.masked_fill(rows, 0) @ key.mT * (dim**-0.5 if scale is None else scale)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    hidden = _hidden_scores(query, key, options)
    if (bias := options.get("bias")) is not None:
        if bias.dtype == torch.bool:
            hidden = hidden | ~bias
        else:
            scores = (scores + bias).to(query.dtype)
    if (slopes := options.get("alibi_slopes")) is not None:
        alibi = -slopes[..., None, None] * _distances(query, key, options).abs().float()
        scores = (scores + alibi).to(query.dtype)
    scores = scores.masked_fill(hidden, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    without_keys = scores.new_full(is_empty.shape, -math.inf)
    if (sinks := options.get("sinks")) is not None:
        logits = sinks.to(query.dtype)[:, None, None]
        without_keys = torch.where(rows | logits.isneginf(), without_keys, logits)
        scores = torch.cat([scores, without_keys], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].nan_to_num(0)
    if p := options.get("dropout_p"):
        seed, keys = int(options["dropout_seed"]), range(key.shape[2])
        kept = torch.stack([_kept(seed, p, b, heads, queries, keys) for b in range(batch)])
        weights = weights * kept.to(weights.device) / (1 - p)
    logsumexp = torch.where(is_empty[..., 0], without_keys[..., 0], scores.logsumexp(-1))
    return (weights @ value).masked_fill(is_empty, 0), logsumexp


def _margin(dtype: torch.dtype, largest: float) -> float:
    if dtype == torch.float32:
        return 1e-5 * largest
    if dtype == torch.float64:
        return 1e-13 * largest  # the oracle's own rounding
    return torch.finfo(dtype).eps * 2 ** math.floor(math.log2(largest)) if largest else 0


def _excess(
    name: str, found: Tensor, plain: Tensor, expected: Tensor, dtype: torch.dtype
) -> str | None:
    allowed = 2 * (plain - expected).abs().max().item() + _margin(
        dtype, expected.abs().max().item()
    )
    worst = (found - expected).abs().max().item()
    return None if worst <= allowed else f"{name} is off by {worst:.3g}; {allowed:.3g} is allowed"


def inaccuracy(
    results: Sequence[Tensor], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> str | None:
    """How an output and a logsumexp break the rule, if they do."""
    output, logsumexp = results
    expected, expected_logsumexp = dense_attention_reference(query, key, value, **options)
    found = output.shape, output.dtype, logsumexp.shape, logsumexp.dtype
    if found != (expected.shape, query.dtype, expected_logsumexp.shape, torch.float32):
        return f"the results have the wrong shapes or dtypes: {found}"

    is_empty = expected_logsumexp.isneginf()
    if not torch.equal(logsumexp.isneginf(), is_empty) or not (output[is_empty] == 0).all():
        return "the rows with output 0 and logsumexp -inf are not those without keys"
    error = (logsumexp - expected_logsumexp)[~is_empty].abs()
    if not (error <= 1e-4 * expected_logsumexp[~is_empty].abs().clamp_min(1)).all():
        return f"the logsumexp is off by {error.max().item():.3g}"
    if output.numel() == 0:
        return None

    return _excess(
        "the output",
        output,
        plain_attention(query, key, value, **options)[0],
        expected,
        query.dtype,
    )


def gradients_of(
    attend: Callable[..., Any], grads: Grads, wanted: Sequence[str], **arguments: Any
) -> dict[str, Tensor]:
    """`grads` are for the output and the logsumexp; either may be None."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
    used = [
        (result, grad.to(result.dtype))
        for result, grad in zip(attend(**arguments | leaves), grads, strict=True)
        if grad is not None and result.requires_grad
    ]
    if not used:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, seeds = zip(*used, strict=True)
    found = torch.autograd.grad(results, list(leaves.values()), seeds, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def gradient_inaccuracy(gradients: dict[str, Tensor], grads: Grads, **arguments: Any) -> str | None:
    """How the gradients of these arguments break the rule, if they do."""
    doubled = {name: arguments[name].double() for name in gradients}
    expected = gradients_of(
        dense_attention_reference, grads, list(gradients), **arguments | doubled
    )
    plain = gradients_of(plain_attention, grads, list(gradients), **arguments)
    rows, columns = padding_of(arguments["query"], arguments["key"], arguments)
    for name, gradient in gradients.items():
        if (gradient.shape, gradient.dtype) != (arguments[name].shape, arguments[name].dtype):
            return f"the gradient of {name} is {gradient.dtype} of shape {gradient.shape}"
        padding = {"query": rows, "key": columns, "value": columns}.get(name)
        if padding is not None and gradient.masked_select(padding).any():
            return f"the gradient of {name} is not 0 in the padding"
        if gradient.numel() and (
            excess := _excess(
                f"the gradient of {name}",
                gradient,
                plain[name],
                expected[name],
                arguments["query"].dtype,
            )
        ):
            return excess
    return None

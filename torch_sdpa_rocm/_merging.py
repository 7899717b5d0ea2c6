"""Joining attention results by their logsumexps."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _per_row(values: Tensor, output: Tensor) -> Tensor:
    """From the layout of a logsumexp to one that broadcasts against the output."""
    return (values.mT if output.dim() == 3 else values).unsqueeze(-1)


def _check_pair(output: Tensor, logsumexp: Tensor) -> None:
    rows = (output.shape[1], output.shape[0]) if output.dim() == 3 else tuple(output.shape[:-1])
    if output.dim() not in (3, 4) or logsumexp.shape != rows:
        raise RuntimeError(
            "sdpa_rocm: an output and its logsumexp must have shapes [B, H, S, Dv] and [B, H, S], "
            f"or [T, H, Dv] and [H, T], got {list(output.shape)} and {list(logsumexp.shape)}"
        )


def _shares(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax and logsumexp over dimension 0: zeros and -inf where all the logits are -inf."""
    is_absent = logits.isneginf()
    is_empty = is_absent.all(0)
    # Selecting, unlike multiplying by 0, also stops a NaN in the gradient of an empty row.
    logits = torch.where(is_absent, -torch.inf, logits).masked_fill(is_empty, 0)
    total = logits.logsumexp(0).masked_fill(is_empty, -torch.inf)
    return logits.softmax(0).masked_fill(is_absent, 0), total


def _weighted(output: Tensor, logsumexp: Tensor, share: Tensor) -> Tensor:
    return output.masked_fill(_per_row(logsumexp, output).isneginf(), 0) * _per_row(share, output)


def merge_attention(
    outputs: Sequence[Tensor], logsumexps: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Joins the results of the same queries over disjoint ranges of keys. Differentiable.

    They may come from `attention` or from `varlen_attention`. A part whose logsumexp is -inf adds
    nothing to that row. Returns the output and the logsumexp over all the keys.
    """
    if len(outputs) != len(logsumexps) or len(outputs) == 0:
        raise RuntimeError(
            "sdpa_rocm: merge_attention needs one logsumexp per output, and at least one; got "
            f"{len(outputs)} outputs and {len(logsumexps)} logsumexps"
        )
    for output, logsumexp in zip(outputs, logsumexps, strict=True):
        _check_pair(output, logsumexp)
        if (output.shape, output.dtype) != (outputs[0].shape, outputs[0].dtype):
            raise RuntimeError(
                f"sdpa_rocm: the outputs must be alike, got {outputs[0].dtype} of shape "
                f"{list(outputs[0].shape)} and {output.dtype} of shape {list(output.shape)}"
            )
    shares, total = _shares(torch.stack(list(logsumexps)))
    merged = _weighted(outputs[0], logsumexps[0], shares[0])
    for index in range(1, len(outputs)):
        merged = merged + _weighted(outputs[index], logsumexps[index], shares[index])
    return merged.to(outputs[0].dtype), total


def apply_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a logit per head, `[Hq]`, to the softmax's denominator. Differentiable.

    Returns the output and the logsumexp. A row without keys gets 0 and its sink.
    """
    _check_pair(output, logsumexp)
    if sinks.shape != output.shape[1:2] or not sinks.is_floating_point():
        raise RuntimeError(
            f"sdpa_rocm: sinks must be floating, of shape [{output.shape[1]}], one per head; got "
            f"{sinks.dtype} of shape {list(sinks.shape)}"
        )
    per_row = sinks.to(logsumexp.dtype)[:, None].expand_as(logsumexp)
    shares, total = _shares(torch.stack([logsumexp, per_row]))
    return _weighted(output, logsumexp, shares[0]).to(output.dtype), total

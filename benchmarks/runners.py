"""What a contender is, and the forms in which one can be handed a workload's inputs.

Masks, block tables, graphs and packed copies are made beforehand and are not timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .workloads import Inputs

FEATURES = ("dropout", "bias", "softcap", "window_left", "sinks", "latent")


@dataclass(frozen=True)
class Layout:
    """Converts a `[B, H, S, D]` tensor to a contender's own form, and back."""

    pack: Callable[[Tensor], Tensor] = lambda tensor: tensor
    unpack: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Runner:
    run: Callable[[], Tensor]
    tensors: Sequence[Tensor] = ()  # its own Q, K and V, if it has them
    rows: Layout = Layout()
    keys: Layout = Layout()


Contender = Callable[[Inputs], Runner]


class NotApplicable(Exception):
    """The peer has no form for this workload. Unlike a failure, that is expected."""


def takes_only(inputs: Inputs, *features: str) -> None:
    for feature in FEATURES:
        if getattr(inputs.workload, feature) and feature not in features:
            raise NotApplicable(f"it takes no {feature}")


def _output_of(function: Callable[..., Tensor | Sequence[Tensor]], *arguments: object) -> Tensor:
    result = function(*arguments)
    return result if isinstance(result, Tensor) else result[0]


def on_transposed(function: Callable[..., Tensor | Sequence[Tensor]], inputs: Inputs) -> Runner:
    """`function` takes q, k and v as `[B, S, H, D]` views."""
    swap = partial(torch.transpose, dim0=1, dim1=2)
    tensors, layout = [swap(tensor) for tensor in inputs.tensors], Layout(swap, swap)
    return Runner(partial(_output_of, function, *tensors), tensors, layout, layout)


def _packed_layout(live: Tensor) -> Layout:
    def unpack(packed: Tensor) -> Tensor:
        padded = packed.new_zeros((*live.shape, *packed.shape[1:]))
        padded[live] = packed
        return padded.transpose(1, 2)

    return Layout(lambda padded: padded.transpose(1, 2)[live], unpack)


def offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def on_packed(function: Callable[..., Tensor | Sequence[Tensor]], inputs: Inputs) -> Runner:
    """`function` takes q, k, v, both offset arrays and both largest lengths."""
    rows, keys = _packed_layout(inputs.live_rows()), _packed_layout(inputs.live_keys())
    packed = [
        layout.pack(tensor.detach()).requires_grad_(tensor.requires_grad)
        for tensor, layout in zip(inputs.tensors, (rows, keys, keys), strict=True)
    ]
    starts = offsets(inputs.query_lengths), offsets(inputs.key_lengths)
    longest = inputs.workload.rows, inputs.workload.length
    return Runner(partial(_output_of, function, *packed, *starts, *longest), packed, rows, keys)


def on_packed_queries(function: Callable[..., Tensor | Sequence[Tensor]], inputs: Inputs) -> Runner:
    """`function` takes q and its offsets, and has the keys and values."""
    rows = _packed_layout(inputs.live_rows())
    query, starts = rows.pack(inputs.query), offsets(inputs.query_lengths)
    return Runner(partial(_output_of, function, query, starts), rows=rows)


def shuffled_pages(inputs: Inputs, heads_first: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """K and V as `[pages, Hk, page_size, D]`, or `[pages, page_size, Hk, D]`, and their table."""
    (batch, _, keys, _), page_size = inputs.key.shape, inputs.workload.page_size
    order = torch.randperm(batch * keys // page_size, device=inputs.key.device)
    key, value = (
        tensor.unflatten(2, (-1, page_size))
        .movedim(1, 2 if heads_first else 3)
        .flatten(0, 1)[order]
        .contiguous()
        for tensor in (inputs.key, inputs.value)
    )
    return key, value, order.argsort().view(batch, -1).int()


def visible_keys(inputs: Inputs) -> Tensor:
    """A bool `[B, 1, Sq, Sk]`, with one row unless the workload is causal."""
    shape = inputs.workload
    keep = inputs.live_keys()[:, None, None, :]
    if shape.causal:
        keep = keep.expand(-1, 1, shape.rows, -1).tril(shape.length - shape.rows)
    return keep

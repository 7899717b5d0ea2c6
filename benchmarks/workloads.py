"""The shapes that are timed, and what counts as useful work in them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from torch_sdpa_rocm.kernels.common.padding import row_is_live

# From a sequence's rank, between 0 and 1, to its share of S.
LENGTH_SHARES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "even": lambda rank: (1 + 7 * rank) / 8,
    "long-tail": lambda rank: 64 ** (rank - 1),
    "one-long": lambda rank: torch.where(rank < 1, 1 / 16, 1.0),
    "nearly-full": lambda rank: (9 + rank) / 10,
}


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    key_heads: int
    length: int
    head_dim: int
    padded: bool = False
    causal: bool = False  # aligned at the bottom right
    queries: int | None = None  # If given, every sequence has this many, and only keys are padded.
    value_dim: int | None = None  # if not `head_dim`
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = False  # stored as BHSD, and not as BSHD
    lengths: str = "even"  # a key of `LENGTH_SHARES`
    dropout: float = 0.0
    bias: bool = False  # [1, H, S, S], with no gradient
    softcap: float | None = None
    window_left: int | None = None
    sinks: bool = False
    alibi: bool = False  # No peer is given it, so it is only modelled.
    # How our operator learns of the sequences. Each peer is told in the way that suits it.
    given_as: Literal["lengths", "mask", "packed", "pages"] = "lengths"
    masks_rows: bool = False  # Else our mask hides only keys, and padded rows are computed.
    page_size: int = 16
    single_tokens: int = 0  # So many sequences have one query. The others are then not padded.
    latent: bool = False  # V is the first columns of K.

    @property
    def decode(self) -> bool:
        return self.queries == 1

    @property
    def rows(self) -> int:
        return self.queries or self.length

    @property
    def unit(self) -> str:
        """With many heads to a key, decode too is bound by its products."""
        return "TB/s" if self.decode and self.heads < 64 * self.key_heads else "TFLOP/s"

    def shrunk(self) -> "Workload":
        """The window and the cap shrink too, so that a contender that ignores them is caught."""
        length = min(self.length, 128)
        return replace(
            self,
            batch=min(self.batch, 3),
            heads=self.heads // self.key_heads * 2,
            key_heads=2,
            length=length,
            single_tokens=min(self.single_tokens, 2),
            queries=self.queries and min(self.queries, 64),
            softcap=self.softcap and 1.0,
            window_left=self.window_left and 15,
        )


WORKLOADS = (
    Workload("dense-4k", 4, 32, 32, 4096, 128),
    Workload("causal-8k-gqa", 2, 32, 8, 8192, 128, causal=True),
    Workload("pad-encoder-512", 64, 12, 12, 512, 64, padded=True),
    Workload("pad-2k", 16, 16, 16, 2048, 128, padded=True),
    Workload("pad-causal-4k-gqa", 8, 32, 8, 4096, 128, padded=True, causal=True),
    Workload("decode-b32-8k", 32, 32, 8, 8192, 128, padded=True, queries=1),
    Workload("decode-b1-64k", 1, 32, 8, 65536, 128, queries=1),
)
PREFILL = tuple(workload for workload in WORKLOADS if not workload.decode)


@dataclass(frozen=True)
class Inputs:
    """`[B, H, S, D]` tensors, and int32 lengths on the same device."""

    workload: Workload
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_lengths: torch.Tensor
    key_lengths: torch.Tensor
    bias: torch.Tensor | None
    sinks: torch.Tensor | None

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    def live_rows(self) -> torch.Tensor:
        return _live(self.query_lengths, self.workload.rows)

    def live_keys(self) -> torch.Tensor:
        return _live(self.key_lengths, self.workload.length)

    def new_output(self) -> torch.Tensor:
        """Zeros, stored as the query is."""
        shape = self.workload
        return _stored(shape, self.query.new_zeros, shape.rows, shape.heads, self.value.shape[3])

    def random_grad_output(self) -> torch.Tensor:
        """A loss ignores padded rows, so it is 0 there."""
        return self.new_output().normal_().masked_fill_(~self.live_rows()[:, None, :, None], 0)

    def useful_work(self) -> float:
        """FLOPs on the visible scores; for decode, the bytes of valid K and V."""
        shape = self.workload
        dims = self.key.shape[3] + self.value.shape[3]
        keys = self.key_lengths.long()[:, None]
        if shape.unit == "TB/s":
            stored = shape.head_dim if shape.latent else dims
            return shape.key_heads * stored * self.key.element_size() * float(keys.sum())
        rows = torch.arange(shape.rows, device=keys.device)
        seen = keys - self.query_lengths[:, None] + rows + 1 if shape.causal else keys
        if shape.window_left is not None:
            seen = seen.clamp(max=shape.window_left + 1)
        return 2 * shape.heads * dims * float((seen * self.live_rows()).sum())


def _live(lengths: torch.Tensor, size: int) -> torch.Tensor:
    return row_is_live(torch.arange(size, device=lengths.device), lengths[:, None])


def _stored(
    workload: Workload, make: Callable[..., torch.Tensor], rows: int, heads: int, dim: int
) -> torch.Tensor:
    tensor = make((workload.batch, rows, heads, dim)).transpose(1, 2)
    return tensor.contiguous() if workload.heads_first else tensor


def padded_lengths(batch: int, length: int, distribution: str = "even") -> torch.Tensor:
    shares = LENGTH_SHARES[distribution](torch.linspace(0, 1, batch))
    return (shares * length).round()[torch.randperm(batch)]


def make_inputs(shape: Workload, device: torch.device) -> Inputs:
    torch.manual_seed(0)
    random = partial(torch.randn, dtype=shape.dtype, device=device)
    lengths = torch.full([shape.batch], shape.length)
    if shape.padded:
        count = shape.single_tokens or shape.batch
        lengths[:count] = padded_lengths(count, shape.length, shape.lengths)
    lengths = lengths.to(device, torch.int32)
    rows = torch.full_like(lengths, shape.queries) if shape.queries else lengths
    rows[: shape.single_tokens] = 1
    value_dim = shape.value_dim or shape.head_dim
    query = _stored(shape, random, shape.rows, shape.heads, shape.head_dim)
    key = _stored(shape, random, shape.length, shape.key_heads, shape.head_dim)
    if shape.latent:
        value = key[..., :value_dim]
    else:
        value = _stored(shape, random, shape.length, shape.key_heads, value_dim)
    return Inputs(
        shape,
        query=query,
        key=key,
        value=value,
        query_lengths=rows,
        key_lengths=lengths,
        bias=random(1, shape.heads, shape.rows, shape.length) if shape.bias else None,
        sinks=torch.randn(shape.heads, device=device) if shape.sinks else None,
    )

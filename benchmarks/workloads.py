"""The shapes that are timed, and what counts as useful work in them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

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
    causal: bool = False
    decode: bool = False  # one query row
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = False  # stored as BHSD, and not as BSHD
    lengths: str = "even"  # a key of `LENGTH_SHARES`

    @property
    def unit(self) -> str:
        return "TB/s" if self.decode else "TFLOP/s"

    def shrunk(self) -> "Workload":
        return replace(
            self,
            batch=min(self.batch, 3),
            heads=self.heads // self.key_heads * 2,
            key_heads=2,
            length=128,
        )


WORKLOADS = (
    Workload("dense-4k", 4, 32, 32, 4096, 128),
    Workload("causal-8k-gqa", 2, 32, 8, 8192, 128, causal=True),
    Workload("pad-encoder-512", 64, 12, 12, 512, 64, padded=True),
    Workload("pad-2k", 16, 16, 16, 2048, 128, padded=True),
    Workload("pad-causal-4k-gqa", 8, 32, 8, 4096, 128, padded=True, causal=True),
    Workload("decode-b32-8k", 32, 32, 8, 8192, 128, padded=True, decode=True),
    Workload("decode-b1-64k", 1, 32, 8, 65536, 128, decode=True),
)


@dataclass(frozen=True)
class Inputs:
    """`[B, H, S, D]` tensors, and int32 lengths on the same device."""

    workload: Workload
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_lengths: torch.Tensor
    key_lengths: torch.Tensor

    def useful_work(self) -> float:
        """FLOPs on the unpadded, unmasked scores; for decode, the bytes of valid K and V."""
        shape = self.workload
        keys = self.key_lengths.double()
        if shape.decode:
            return (
                2 * shape.key_heads * shape.head_dim * self.key.element_size() * float(keys.sum())
            )
        scores = float((keys * self.query_lengths).sum()) / (2 if shape.causal else 1)
        return 4 * shape.heads * shape.head_dim * scores


def padded_lengths(batch: int, length: int, distribution: str = "even") -> torch.Tensor:
    shares = LENGTH_SHARES[distribution](torch.linspace(0, 1, batch))
    return (shares * length).round()[torch.randperm(batch)]


def make_inputs(workload: Workload, device: torch.device) -> Inputs:
    """Queries and keys have the same lengths."""
    torch.manual_seed(0)

    def random(rows: int, heads: int) -> torch.Tensor:
        shape = (workload.batch, rows, heads, workload.head_dim)
        tensor = torch.randn(shape, dtype=workload.dtype, device=device).transpose(1, 2)
        return tensor.contiguous() if workload.heads_first else tensor

    lengths = torch.full([workload.batch], workload.length)
    if workload.padded:
        lengths = padded_lengths(workload.batch, workload.length, workload.lengths)
    lengths = lengths.to(device, torch.int32)
    return Inputs(
        workload,
        query=random(1 if workload.decode else workload.length, workload.heads),
        key=random(workload.length, workload.key_heads),
        value=random(workload.length, workload.key_heads),
        query_lengths=torch.ones_like(lengths) if workload.decode else lengths,
        key_lengths=lengths,
    )

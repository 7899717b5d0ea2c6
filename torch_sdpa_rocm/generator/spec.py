"""What is fixed when a kernel is compiled. Everything else is a run-time argument."""

from dataclasses import dataclass

from ..kernels.registry import KINDS, MLA_DIMS

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "bool": 1, "e4m3fn": 1, "e4m3fnuz": 1}
FP8_DTYPES = ("e4m3fn", "e4m3fnuz")
PAGE_RUN = 16
DTYPES = ("bf16", "fp16", "fp32")
BIAS_LAYOUTS = ("keys", "aligned", "strided")
LARGEST_HEAD_DIM = 576


@dataclass(frozen=True)
class KernelSpec:
    """The dispatcher derives one from each problem (`csrc/hip/select/kernel_spec.cpp`).

    scoring
        "folded": a positive scale that is folded into the softmax's exponent.
        "scaled": any scale, applied to each score, as a floating bias needs.
        "softcap": any scale, then the soft cap.
    bias_layout
        "keys": the same for every row.
        "aligned": dense rows that are read in 16-byte vectors.
        "strided": anything else.
        "cells": packed for a tuned kernel (`kernels/common/bias_cells.py`).
    kind
        The name of a record in `kernels/registry.py`.
    packed
        The sequences lie end to end, as in `varlen_attention`; with pages, only their queries.
    pages
        The dtype of the caches of `paged_attention`.
    small_pages
        Their size is no multiple of `PAGE_RUN`.
    extras
        For a kernel that writes deltas: the call has a bias, dropout or sinks.
    rows
        Of a decode kernel's tile.
    """

    dtype: str
    head_dim: int
    value_dim: int
    scoring: str = "folded"
    bias_dtype: str = "none"
    bias_layout: str = "none"
    kind: str = "fwd"
    dropout: bool = False
    packed: bool = False
    pages: str = "none"
    small_pages: bool = False
    rows: int = 0
    alibi: bool = False
    extras: bool = False

    @property
    def key_dtype(self) -> str:
        return self.dtype if self.pages == "none" else self.pages

    @property
    def adds_bias(self) -> bool:
        return self.bias_dtype not in ("none", "bool")

    @property
    def is_tuned(self) -> bool:
        return KINDS[self.kind].tuned is not None

    @property
    def is_plain(self) -> bool:
        plain = KernelSpec(
            self.dtype, self.head_dim, self.value_dim, kind=self.kind, packed=self.packed
        )
        return self == plain and self.dtype != "fp32"

    @property
    def writers(self) -> list["KernelSpec"]:
        """They fill the caches that this one reads. MLA's keys come whole, or in two parts."""
        sizes = [(self.head_dim, self.value_dim)]
        if sizes == [MLA_DIMS]:
            sizes = [(self.head_dim, 0), (self.value_dim, self.head_dim - self.value_dim)]
        return [
            KernelSpec(self.dtype, *dims, kind="write_cache", pages=self.pages) for dims in sizes
        ]

    @property
    def name(self) -> str:
        parts = [self.kind, self.dtype, f"d{self.head_dim}"] if self.head_dim else [self.kind]
        if self.value_dim != self.head_dim:
            parts.append(f"dv{self.value_dim}")
        if self.scoring != "folded":
            parts.append(self.scoring)
        if self.bias_dtype != "none":
            parts += ["bias", self.bias_dtype, self.bias_layout]
        parts += (
            ["extras"] * self.extras
            + ["alibi"] * self.alibi
            + ["dropout"] * self.dropout
            + ["packed"] * self.packed
        )
        if self.pages != "none":
            parts += ["small"] * self.small_pages + ["pages", self.pages]
        if self.rows:
            parts.append(f"rows{self.rows}")
        return "_".join(parts)

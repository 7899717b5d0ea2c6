"""The arguments of the kernels, as records.

Each run-time field is annotated with its Triton type; `*element` is a pointer to the tensor's own
type. The dispatcher fills the fields by name (`csrc/hip/backends/kernel_arguments.h`). Strides
are in elements.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

Elements = Annotated[Any, "*element"]
Bytes = Annotated[Any, "*i8"]
Words = Annotated[Any, "*i32"]
Floats = Annotated[Any, "*fp32"]
Int32 = Annotated[Any, "i32"]
Int64 = Annotated[Any, "i64"]
Float32 = Annotated[Any, "fp32"]


class Rows(NamedTuple):
    """A `[B, H, S, D]` tensor whose last stride is 1."""

    data: Elements
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int32


class Residual(NamedTuple):
    """A contiguous `[B, H, Sq, Dv]` tensor, or null."""

    data: Bytes


class Grades(NamedTuple):
    """One for each workgroup that wrote the terms of a one-pass backward kernel."""

    data: Bytes
    count: Int32


class Cache(NamedTuple):
    """A `[pages, H, page size, D]` tensor whose last stride is 1. fp8 comes as its bits."""

    data: Elements
    page_stride: Int64
    head_stride: Int64
    row_stride: Int64


class BlockTable(NamedTuple):
    """`[B, max_pages]` int32 or int64, addressed in 32-bit words."""

    data: Words
    batch_stride: Int64
    stride: Int32
    words: Int32
    pages: Int32  # of the caches
    shift: Int32  # log2 of the page size


class HeadScale(NamedTuple):
    data: Floats
    stride: Int64
    is_given: Int32


class Partials(NamedTuple):
    """The softmax's state for each row and segment: `[B, H, Sq, segments, tile width + 4]`.

    The weighted values come first, then the maximum and the sum.
    """

    data: Floats
    segments: Int32


class Bias(NamedTuple):
    """A `[B, H, Sq, Sk]` tensor; a broadcast dimension has stride 0."""

    data: Elements
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64
    key_stride: Int64


class PerBatch(NamedTuple):
    """One int32 or int64 per batch element, addressed in 32-bit words."""

    data: Words
    stride: Int32
    words: Int32  # per value: 1 or 2, and 0 if the tensor is absent


class Shape(NamedTuple):
    heads: Int32
    heads_per_key_head: Int32
    queries: Int32
    keys: Int32
    batch: Int32  # sequences, if packed


class Band(NamedTuple):
    """Row i sees keys `i + d - left` to `i + d + right`, on the sides that are bounded."""

    left: Int64
    right: Int64
    bounded_left: Int32
    bounded_right: Int32
    bottom_right: Int32


class Scoring(NamedTuple):
    scale: Float32
    softcap: Float32


class Dropout(NamedTuple):
    seed: Words
    threshold: Int32  # unsigned: a weight whose random number is below it is dropped
    rescale: Float32


class Slice(NamedTuple):
    """The run of (batch, head) pairs that one launch covers."""

    first_batch: Int64
    first_head: Int32
    pairs: Int32
    heads_per_die: Int32  # neighbours that share K and V; it divides `pairs`
    dies: Int32  # AMD's XCDs
    order: Words  # the batch elements, longest first; null for their own order


class Queue(NamedTuple):
    taken: Words  # how many jobs have been handed out


class Tally(NamedTuple):
    """How far a backward pass with a queue has come."""

    jobs: Words  # `[B, Hq, 2]`: a key head's jobs that are done, and its first job's steps
    rows: Words  # for each workgroup: the first of its tiles of dQ that it did not round
    workgroups: Int32


class Groups(NamedTuple):
    """The `[3, 4, batch + 1]` numbers that AITER's grouped kernels read.

    The three serve the causal forward kernel, the plain one, and backward.
    The four are running sums of the query and key lengths, and the first query and key rows.
    """

    data: Words
    batch: Int32
    query_rows: Int32  # from one element's first row to the next one's
    key_rows: Int32


class Packing(NamedTuple):
    """For the kernels around AITER's, which serve padded and packed batches alike."""

    is_packed: Int32
    most_queries: Int32  # of one sequence: the grids of AITER's kernels reach no further
    most_keys: Int32


class FloatRows(NamedTuple):
    """`Rows` of fp32."""

    data: Floats
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int32


class RowValues(NamedTuple):
    """A `[B, H, S]` tensor whose last stride is 1."""

    data: Floats
    batch_stride: Int64
    head_stride: Int64


class StridedValues(NamedTuple):
    """Any `[B, H, S]` tensor, or none."""

    data: Floats
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64
    is_given: Int32


class BiasGradient(NamedTuple):
    """A contiguous tensor with the bias's own sizes, each 1 or that of the scores."""

    data: Elements
    batch: Int32
    heads: Int32
    queries: Int32
    keys: Int32
    first_tile: Int32  # of this launch


@dataclass(frozen=True)
class Constants:
    """The compile-time arguments. The generator derives them from a spec and its tiles."""

    name: str  # becomes the symbol, so that profilers tell the variants apart
    kind: str
    chip: str
    waves: int
    head_dim: int
    value_dim: int
    scoring: str
    fused_exponent: bool
    has_residual: bool  # whether it may be given one
    bias_layout: str
    dropout: bool
    packed: bool
    paged: bool
    fp8: str
    fp8_is_native: bool
    paired_values: bool
    queries_in_fp16: bool
    key_alignment: int  # of the first key, or row, of each tile in a loop
    tile_rows: int
    tile_keys: int
    stages: int
    loops: int
    descriptors: bool

    @property
    def is_amd(self) -> bool:
        return self.chip.startswith("gfx")

    @property
    def as_packed(self) -> "Constants":
        return replace(self, packed=True)

    @property
    def for_redoing(self) -> "Constants":
        """Registers for more rows at a time would slow the calls that redo nothing."""
        return replace(self, tile_rows=16 * self.waves)

    @property
    def transposed(self) -> "Constants":
        return replace(self, tile_rows=self.tile_keys, tile_keys=self.tile_rows)


def symbol_of(specialization: Any) -> str:
    return str(specialization.constants["C"].name)

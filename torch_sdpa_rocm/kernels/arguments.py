"""The arguments of the kernels, declared once: the build makes the C++ structs from this file.

A kernel takes any of `Arguments`, under their names. Each field is annotated with its Triton type;
`*element` is a pointer to the tensor's own type. Strides are in elements.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, get_type_hints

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


class RedoFlags(NamedTuple):
    """One for each workgroup that wrote the LSE and delta for a one-pass backward kernel."""

    data: Bytes
    count: Int32


class Cache(NamedTuple):
    """A `[pages, H, page size, D]` tensor whose last stride is 1. fp8 comes as its bits."""

    data: Elements
    page_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Pool(NamedTuple):
    """The pages of the caches. `common/pages.py` divides by their size with the last two."""

    pages: Int32
    page_size: Int32
    reciprocal: Int32  # unsigned
    shift: Int32


class BlockTable(NamedTuple):
    """`[B, max_pages]` int32 or int64, addressed in 32-bit words."""

    data: Words
    batch_stride: Int64
    stride: Int32
    words: Int32
    pool: Pool


class HeadScale(NamedTuple):
    data: Floats
    stride: Int64
    is_given: Int32


class Partials(NamedTuple):
    """The softmax's state for each sequence that is split: `[H, rows, splits, tile width + 4]`.

    The weighted values come first, then the maximum and the sum.
    """

    data: Floats
    splits: Int32  # of every sequence, unless the queries are packed
    takes_whole_rows: Int32  # whether a workgroup that joins them does


class Bias(NamedTuple):
    """A `[B, H, Sq, Sk]` tensor; a broadcast dimension has stride 0."""

    data: Elements
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64
    key_stride: Int64


class BiasCells(NamedTuple):
    """The bias as the next tuned kernel reads it. `common/bias_cells.py` gives the layout."""

    data: Elements
    granules: Bytes
    batch: Int32  # These four are 1 where the bias is broadcast.
    heads: Int32
    runs: Int32
    steps: Int32
    shift: Int32  # log2 of a granule's length
    first_workgroup: Int64  # of this launch of the kernel that packs it


class Sinks(NamedTuple):
    """One for each head, in fp32 or the query's dtype; or null."""

    data: Elements
    stride: Int64
    is_fp32: Int32


class Alibi(NamedTuple):
    slopes: Floats
    batch_stride: Int64
    head_stride: Int64


class PerBatch(NamedTuple):
    """One int32 or int64 per batch element, addressed in 32-bit words."""

    data: Words
    stride: Int32
    words: Int32  # per value: 1 or 2, and 0 if the tensor is absent


class Slots(NamedTuple):
    """Where `write_cache` stores each token."""

    numbers: PerBatch
    tokens: Int32
    heads: Int32
    pool: Pool


class Step(NamedTuple):
    """What `decode/plan.py` divides a call with packed queries over pages by."""

    offsets: PerBatch  # as the caller gave them
    most_decoded: Int32  # rows of a run; a longer one is a chunk
    chunk_rows: Int32  # of a tile of each kernel
    decode_rows: Int32
    decode_tiles: Int32  # of one key head, at most
    # How many splits of one key head fill the chip, and how many keep it balanced beyond that
    filling: Int32
    balancing: Int32
    shortest: Int32  # keys of a split


class Seqlens(NamedTuple):
    """The sequences of the queries, or of the keys. With no tensor given they are dense."""

    lengths: PerBatch
    starts: PerBatch
    offsets: Words  # if they are packed: `Shape.batch + 1` rising ones
    longest: Int32  # by the caller's word: the grids of AITER's kernels reach no further


class Shape(NamedTuple):
    heads: Int32
    heads_per_key_head: Int32
    queries: Int32
    keys: Int32
    batch: Int32  # if packed: the sequences, and a run of padding at each end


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


class Grid(NamedTuple):
    """The run of (batch, head) pairs that one launch covers."""

    first_batch: Int64
    first_head: Int32
    pairs: Int32
    heads_per_xcd: Int32  # neighbours whose tiles start together; it divides `pairs`
    xcds: Int32
    order: Words  # the batch elements, longest first; null for their own order


class Batch(NamedTuple):
    """All that places a work tile."""

    keys: Seqlens
    queries: Seqlens
    diagonal_offsets: PerBatch
    band: Band
    shape: Shape
    grid: Grid


class Queue(NamedTuple):
    taken: Words  # how many work tiles have been handed out


class Progress(NamedTuple):
    """How far a backward pass with a queue has come."""

    work_tiles: Words  # `[B, Hq, 2]`: a key head's that are done, and the steps of its first
    rows: Words  # for each workgroup: the first of its tiles of dQ that it did not round
    workgroups: Int32


class Trimmed(NamedTuple):
    """Where the rows end that add to a gradient."""

    ends: Words  # `[B, tiles]`
    tiles: Int32  # of one batch element, in all its heads
    sequences: Words  # `[B, 2]` int64: the query length, and the diagonal


class Groups(NamedTuple):
    """The `[3, 4, batch + 1]` numbers that AITER's grouped kernels read.

    The three serve the causal forward kernel, the plain one, and backward.
    The four are running sums of the query and key lengths, and the first query and key rows.
    """

    data: Words
    batch: Int32
    query_rows: Int32  # from one element's first row to the next one's
    key_rows: Int32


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


class Arguments(NamedTuple):
    query: Rows
    key: Rows
    value: Rows
    key_cache: Cache
    value_cache: Cache
    block_table: BlockTable
    key_scale: HeadScale
    value_scale: HeadScale
    batch: Batch
    scoring: Scoring
    bias: Bias
    bias_cells: BiasCells
    sinks: Sinks
    alibi: Alibi
    dropout: Dropout
    output: Rows
    logsumexp: Floats
    residual: Residual
    grad_output: Rows
    grad_logsumexp: StridedValues
    grad_query: Rows
    grad_key: Rows
    grad_value: Rows
    grad_bias: BiasGradient
    grad_sinks: Floats
    partials: Partials
    step: Step
    slots: Slots
    lse_delta: Floats  # `[B, Hq, 3, Sq]`, between the portable backward kernels
    # Around a one-pass backward kernel
    shifts: RowValues  # the logsumexp as that kernel takes it
    deltas: RowValues
    dq_accum: FloatRows
    redo_flags: RedoFlags
    trimmed: Trimmed
    queue: Queue
    progress: Progress
    # Around AITER's kernels
    groups: Groups
    written: RowValues  # their logsumexp
    key_parts: Rows  # dK for each head of the query
    value_parts: Rows
    # Triton appends these two to every kernel.
    global_scratch: Bytes
    profile_scratch: Bytes


def leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The path and the Triton type of each scalar in a record, in order."""
    for name, kind in get_type_hints(record, include_extras=True).items():
        if hasattr(kind, "_fields"):
            yield from leaves(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind.__metadata__[0]


def cpp_header() -> str:
    """Each record as a struct, and where each scalar lies in `Arguments`."""
    scalars = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}
    structs: dict[str, str] = {}

    def declared(kind: Any) -> str:
        if not hasattr(kind, "_fields"):
            return scalars.get(kind.__metadata__[0], "const void*")
        hints = get_type_hints(kind, include_extras=True)
        fields = "".join(f"  {declared(hint)} {name};\n" for name, hint in hints.items())
        structs[kind.__name__] = f"struct {kind.__name__} {{\n{fields}}};\n"
        return str(kind.__name__)

    declared(Arguments)
    places = "".join(
        f'  {{"{path}", offsetof(Arguments, {path}), sizeof(Arguments{{}}.{path})}},\n'
        for path, _ in leaves(Arguments)
    )
    return (
        "// Made from torch_sdpa_rocm/kernels/arguments.py.\n#pragma once\n"
        "#include <cstddef>\n#include <cstdint>\n#include <string_view>\n"
        f"namespace sdpa_rocm::kernel {{\n{''.join(structs.values())}"
        "struct Field { std::string_view name; size_t offset, bytes; };\n"
        f"inline constexpr Field kFields[] = {{\n{places}}};\n}}\n"
    )


def symbol_of(specialization: Any) -> str:
    return str(specialization.constants["C"].name)

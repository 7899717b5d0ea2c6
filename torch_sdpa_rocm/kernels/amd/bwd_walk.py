"""The rows of a backward step: their way from memory into LDS, and that of their dQ back out."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from ..arguments import FloatRows, Rows, RowValues
from ..common.bias_cells import Granules, next_shown
from ..common.bounds import KeySpan
from ..common.one_pass import negated, sums_stride
from ..common.schedule import WorkTile, key_rows, query_rows, values_of_head
from ..common.tiles import Matrix, within
from . import bwd_layouts as layouts


class Places(NamedTuple):
    """For each tensor that a step touches: an address in it, or a distance between two."""

    query: gl.tensor
    grad_output: gl.tensor
    shifts: gl.tensor
    query_grads: gl.tensor


class Step(NamedTuple):
    first: gl.tensor  # row
    head: gl.tensor
    places: Places  # of that row


class Walk(NamedTuple):
    """Over the rows of `span`, for each head of the group in turn."""

    span: KeySpan
    granules: Granules
    first_head: gl.tensor
    row_strides: Places
    to_next_head: Places  # from a head's last step; with a bias, from its first
    to_deltas: gl.tensor  # from a row's shift. Both lie in one tensor.


class Fetched(NamedTuple):
    queries: gl.tensor
    grads: gl.tensor
    shifts_and_deltas: gl.tensor


class Buffers(NamedTuple):
    """The first half of a step reads these, while it writes `queries_by_row` and `score_grads`.

    The second half does the opposite. Q and dO each have a copy for either way of summing.
    """

    queries: gl.shared_memory_descriptor
    grads: gl.shared_memory_descriptor
    grads_by_row: gl.shared_memory_descriptor
    shifts_and_deltas: gl.shared_memory_descriptor  # negated
    queries_by_row: gl.shared_memory_descriptor
    score_grads: gl.tuple  # by part


@gluon.jit
def _buffer(
    DTYPE: gl.constexpr, WIDTH: gl.constexpr, SUMMED: gl.constexpr, C: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = layouts.in_lds(C.tile_keys, WIDTH, SUMMED, C)
    return gl.allocate_shared_memory(DTYPE, [C.tile_keys, WIDTH], LAYOUT)


@gluon.jit
def allocate_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    score_grads = gl.tuple([])
    for _ in gl.static_range(layouts.parts(C)):
        score_grads += (
            gl.allocate_shared_memory(
                DTYPE, [C.part_rows, C.tile_keys], layouts.score_grads_in_lds(C)
            ),
        )
    return Buffers(
        _buffer(DTYPE, C.head_width, "columns", C),
        _buffer(DTYPE, C.value_width, "columns", C),
        _buffer(DTYPE, C.value_width, "rows", C),
        gl.allocate_shared_memory(gl.float32, [2 * C.tile_keys], PLAIN),
        _buffer(DTYPE, C.head_width, "rows", C),
        score_grads,
    )


@gluon.jit
def _first_row(
    tensor: Rows, work: WorkTile, head: gl.tensor, span: KeySpan, C: gl.constexpr
) -> gl.tensor:
    if C.is_over_keys:
        matrix = query_rows(tensor, work, head, span.begin, span.end)
    else:
        matrix = key_rows(tensor, work, head, span.begin, span.end)
    return matrix.data


@gluon.jit
def start_walk(
    query: Rows,
    grad_output: Rows,
    shifts: RowValues,
    deltas: RowValues,
    query_grads: FloatRows,
    work: WorkTile,
    head: gl.tensor,
    span: KeySpan,
    granules: Granules,
    C: gl.constexpr,
) -> tuple[Walk, Step]:
    """Each step's addresses follow from the last one's, which takes few scalar instructions."""
    places = Places(
        _first_row(query, work, head, span, C),
        _first_row(grad_output, work, head, span, C),
        values_of_head(shifts, work, head) + span.begin,
        _first_row(query_grads, work, head, span, C),
    )
    one = gl.to_tensor(1)
    of_grads = one * sums_stride(C) if C.adds_dq else query_grads.row_stride
    strides = Places(query.row_stride, grad_output.row_stride, one, of_grads)
    walked = 0 if C.has_bias else ((span.end - span.begin - 1) // C.tile_keys).to(gl.int64)
    tensors, jumps = (query, grad_output, shifts, query_grads), gl.tuple([])
    for index in gl.static_range(len(tensors)):
        jumps += (tensors[index].head_stride - walked * C.tile_keys * strides[index],)
    to_deltas = ((deltas.data.to(gl.int64) - shifts.data.to(gl.int64)) >> 2).to(gl.int32)
    return Walk(span, granules, head, strides, Places(*jumps), to_deltas), Step(
        span.begin, head, places
    )


@gluon.jit
def step_after(step: Step, walk: Walk, C: gl.constexpr) -> Step:
    first = next_shown(walk.granules, step.first + C.tile_keys, walk.span.end, C)
    wraps = first >= walk.span.end
    first = gl.where(wraps, walk.span.begin, first)
    places = gl.tuple([])
    for index in gl.static_range(len(step.places)):
        stride, jump = walk.row_strides[index].to(gl.int64), walk.to_next_head[index]
        if C.has_bias:
            distance = stride * (first - step.first) + gl.where(wraps, jump, 0)
        else:
            distance = gl.where(wraps, jump, stride * C.tile_keys)
        places += (step.places[index] + distance,)
    return Step(first, step.head + wraps.to(gl.int32), Places(*places))


@gluon.jit
def _fetch_tile(
    matrix: Matrix, unseen: gl.tensor, DIM: gl.constexpr, WIDTH: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = layouts.in_flight(C.tile_keys, WIDTH, "columns", C)
    rows = gl.arange(0, C.tile_keys, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    mask = rows < matrix.rows
    if C.key_alignment > 1:
        mask &= rows >= unseen
    return cdna3.buffer_load(
        matrix.data, rows * matrix.row_stride + columns, within(mask, columns, DIM)
    )


@gluon.jit
def fetch(step: Step, walk: Walk, exists: gl.tensor, C: gl.constexpr) -> Fetched:
    """Rows outside the span are zeros."""
    places, strides, unseen = step.places, walk.row_strides, walk.span.first - step.first
    count = gl.where(exists, walk.span.end - step.first, 0)
    queries = Matrix(places.query, strides.query, count)
    grads = Matrix(places.grad_output, strides.grad_output, count)
    both = gl.arange(0, 2 * C.tile_keys, gl.BlockedLayout([1], [C.chip.wave_size], [C.waves], [0]))
    rows = both % C.tile_keys
    return Fetched(
        _fetch_tile(queries, unseen, C.head_dim, C.head_width, C),
        _fetch_tile(grads, unseen, C.value_dim, C.value_width, C),
        cdna3.buffer_load(places.shifts, both // C.tile_keys * walk.to_deltas + rows, rows < count)
        if C.is_over_keys
        else count,
    )


@gluon.jit
def land_by_row(tile: gl.tensor, buffer: gl.shared_memory_descriptor, C: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = layouts.in_flight(tile.shape[0], tile.shape[1], "rows", C)
    buffer.store(gl.convert_layout(tile, LAYOUT, assert_trivial=True))


@gluon.jit
def land(fetched: Fetched, buffers: Buffers, rescale: gl.tensor, C: gl.constexpr) -> None:
    buffers.queries.store(fetched.queries)
    buffers.grads.store(fetched.grads)
    if C.is_over_keys:
        land_by_row(fetched.grads, buffers.grads_by_row, C)
        both = fetched.shifts_and_deltas
        are_shifts = gl.arange(0, 2 * C.tile_keys, both.type.layout) < C.tile_keys
        buffers.shifts_and_deltas.store(negated(both, are_shifts, rescale, C))


@gluon.jit
def read_negated(buffers: Buffers, NAME: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """The "shifts" or the "deltas", to go with the scores."""
    FIRST: gl.constexpr = 0 if NAME == "shifts" else C.tile_keys
    return buffers.shifts_and_deltas.slice(FIRST, C.tile_keys).load(layouts.along(1, C))[None, :]


@gluon.jit
def send_query_grads(
    grads: gl.tensor, step: Step, walk: Walk, scale: gl.tensor, C: gl.constexpr
) -> None:
    rows = gl.arange(0, C.tile_keys, gl.SliceLayout(1, grads.type.layout))[:, None]
    columns = gl.arange(0, C.head_width, gl.SliceLayout(0, grads.type.layout))[None, :]
    place, count = step.places.query_grads, walk.span.end - step.first
    if C.adds_dq:
        STRIDE: gl.constexpr = sums_stride(C)
        # A lane's columns lie whole rounds apart, which the instruction adds for nothing.
        ROUND: gl.constexpr = layouts.BLOCK * layouts.WAVES_ACROSS
        # Rows past the end add their zeros to the last one, which costs less than a mask.
        offsets = (gl.minimum(rows, count - 1) * STRIDE + (columns & ROUND - 1)) + (
            columns & -ROUND
        )
        mask = columns < STRIDE if C.head_width > STRIDE else None
        cdna3.buffer_atomic_add(place, offsets, grads, mask, sem="relaxed")
    else:
        rounded = (grads * scale).to(place.dtype.element_ty)
        offsets = rows * walk.row_strides.query_grads + columns
        cdna3.buffer_store(rounded, place, offsets, within(rows < count, columns, C.head_dim))

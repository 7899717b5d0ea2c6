"""Forward with two waves on each SIMD, half a step apart: one multiplies while the other weighs.

A step has two stages, with a barrier after each. The second half of the waves starts one stage
late. So a buffer may be refilled only two stages after its last read, and a copy must be waited for
two stages before its first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3, gfx1250, warp_pipeline_stage

from ..arguments import Band, PerBatch, Residual, Rows, Scoring, Shape, Slice, symbol_of
from ..bounds import key_span
from ..gluon_softmax import masked, scale_rows, sums_by_lane
from ..mask import row_is_live
from ..residual import is_given, residual_of, residual_rows
from ..schedule import find_place, key_rows, logsumexps_of_tile, query_rows
from ..softmax import Frame, Softmax, finish_softmax, lagging_frame, largest_weight, weights_in
from ..tiles import Matrix
from . import layouts
from .feed import await_copies, land, open_feed, read, refill, start_copy


@gluon.jit
def _product(left: gl.tensor, right: gl.tensor, total: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if C.chip == "gfx1250":
        total = gfx1250.wmma(left, right, total)
    else:
        total = cdna3.mfma(left, right, total)
    return total


@gluon.jit
def _zeros(WIDTH: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.full([C.tile_rows, WIDTH], 0.0, gl.float32, layouts.results(C))


@gluon.jit
def _offsets_and_mask(
    matrix: Matrix, LAYOUT: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.arange(0, C.tile_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, C.head_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows * matrix.row_stride + columns, rows < matrix.rows


@gluon.jit
def _narrow(weights: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    if C.chip == "gfx942" and DTYPE.is_bf16():
        # It has no instruction for this. Ties may round up, and a NaN shows in the row's sum.
        bits = (weights.to(gl.uint32, bitcast=True) + 0x8000) >> 16
        narrowed = bits.to(gl.uint16).to(DTYPE, bitcast=True)
    else:
        narrowed = weights.to(DTYPE)
    return narrowed


@gluon.jit
def _sums_by_lane(weights: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return sums_by_lane(weights, 2, 8 if C.chip == "gfx1250" else 4)


@gluon.jit
def _decayed(state: Softmax, frame: Frame, C: gl.constexpr) -> Softmax:
    gl.static_assert(C.tile_rows == 32 * C.waves, "a lane must hold at most two rows")
    total = scale_rows(state.weighted_values, frame.decay, layouts.held_by_lane(C.head_dim, C))
    BY_ROW: gl.constexpr = gl.SliceLayout(1, state.row_sum.type.layout)
    decay = gl.convert_layout(frame.decay, BY_ROW, assert_trivial=True)
    return Softmax(frame.row_max, state.row_sum * decay[:, None], total)


@gluon.jit(repr=symbol_of)
def forward_pingpong(
    query: Rows,
    key: Rows,
    value: Rows,
    output: Rows,
    logsumexp: gl.tensor,
    residual: Residual,
    key_lengths: PerBatch,
    query_lengths: PerBatch,
    key_starts: PerBatch,
    diagonal_offsets: PerBatch,
    band: Band,
    scoring: Scoring,
    shape: Shape,
    work: Slice,
    C: gl.constexpr,
) -> None:
    place = find_place(
        key_lengths, query_lengths, key_starts, diagonal_offsets, band, shape, work, False, C
    )
    sequence, head, first_row = place.sequence, place.head, place.first
    span = key_span(sequence, first_row, C.tile_rows, C.tile_keys, 1)
    rows = first_row + gl.arange(0, C.tile_rows, layouts.along(0, C))
    state = Softmax(
        gl.full([C.tile_rows], float("-inf"), gl.float32, layouts.along(0, C)),
        gl.zeros_like(_sums_by_lane(_zeros(C.tile_keys, C), C)),
        _zeros(C.head_dim, C),
    )

    top = state.row_max  # That one lags.

    if span.begin != span.end:
        source = query_rows(query, place, head, first_row, sequence.query_length)
        places, live = _offsets_and_mask(source, layouts.operand("queries", C), C)
        key_head = head // shape.heads_per_key_head
        keys = open_feed(key_rows(key, place, key_head, span.begin, span.end), "keys", C)
        values = open_feed(key_rows(value, place, key_head, span.begin, span.end), "values", C)
        first_keys = start_copy(keys, 0, "keys", C)
        queries = cdna3.buffer_load(source.data, places, live)
        second_keys = start_copy(keys, 1, "keys", C)
        third_keys = start_copy(keys, 2, "keys", C)
        first_values = start_copy(values, 0, "values", C)
        held_values = start_copy(values, 1, "values", C)
        held_keys = start_copy(keys, 3, "keys", C)
        land(keys, 0, first_keys, C)
        land(keys, 1, second_keys, C)
        land(keys, 2, third_keys, C)
        land(values, 0, first_values, C)
        await_copies(2, C)
        gl.barrier()
        scores = _product(queries, read(keys, 0, "keys", C), _zeros(C.tile_keys, C), C)
        # Where weighing is the longer stage, it does no work on memory.
        LEAN: gl.constexpr = C.loops == 2
        if LEAN:
            key_tile = read(keys, 1, "keys", C)

        for tile in range(gl.cdiv(span.end - span.begin, C.tile_keys)):
            with warp_pipeline_stage("weigh", priority=0):
                if not LEAN:
                    held_values = refill(values, tile + 2, held_values, "values", C)
                scores = masked(scores, sequence, span, rows, span.begin + tile * C.tile_keys)
                tile_max = gl.max(scores, 1)
                top = gl.maximum(top, tile_max)
                frame = lagging_frame(state.row_max, tile_max, scoring.scale)
                state = _decayed(state, frame, C)
                if not LEAN:
                    key_tile = read(keys, tile + 1, "keys", C)
                weights = weights_in(frame, scores, True)
                row_sum = state.row_sum + _sums_by_lane(weights, C)
                used = gl.convert_layout(
                    _narrow(weights, queries.dtype, C), layouts.operand("weights", C)
                )
            with warp_pipeline_stage("multiply", priority=1):
                scores = _product(queries, key_tile, _zeros(C.tile_keys, C), C)
                if LEAN:
                    held_values = refill(values, tile + 2, held_values, "values", C)
                held_keys = refill(keys, tile + 4, held_keys, "keys", C)
                total = _product(used, read(values, tile, "values", C), state.weighted_values, C)
                if LEAN:
                    key_tile = read(keys, tile + 2, "keys", C)
                state = Softmax(state.row_max, row_sum, total)
            await_copies(2, C)
        await_copies(0, C)
        gl.barrier()  # The output goes through the rings' memory.

    joined = gl.convert_layout(gl.sum(state.row_sum, 1), layouts.along(0, C), assert_trivial=True)
    state = Softmax(state.row_max, joined, state.weighted_values)
    DTYPE: gl.constexpr = output.data.dtype.element_ty
    largest = largest_weight(top, state.row_max, scoring.scale)
    surplus = _narrow(largest, DTYPE, C).to(gl.float32) - largest
    is_live = row_is_live(rows, sequence.query_length)
    exact, row_logsumexps = finish_softmax(state, scoring.scale, is_live, surplus)
    outputs = query_rows(output, place, head, first_row, place.queries)
    rounded = exact.to(DTYPE)
    result = gl.convert_layout(rounded, layouts.in_rows(C))
    offsets, mask = _offsets_and_mask(outputs, result.type.layout, C)
    cdna3.buffer_store(result, outputs.data, offsets, mask)
    logsumexps = logsumexps_of_tile(logsumexp, place, shape)
    gl.store(logsumexps + (rows - first_row), row_logsumexps, rows < place.queries)
    if is_given(residual):
        kept = residual_rows(residual, place, first_row, shape, C)
        steps = gl.convert_layout(residual_of(exact, rounded), layouts.in_rows(C))
        kept_offsets, kept_mask = _offsets_and_mask(kept, steps.type.layout, C)
        cdna3.buffer_store(steps, kept.data, kept_offsets, kept_mask)

"""Joins the splits of `decode_stream`. One wave takes a whole row, and loads its splits at once."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from ..arguments import Batch, Partials, Rows, Shape, symbol_of
from ..common.softmax import Softmax, finish_softmax, rescale_to
from ..constants import Constants
from ..decode.combine import combine_rows
from ..decode.work import Share, logsumexp_offsets, records_of, row_addresses

GROUP = gl.constexpr(8)  # splits that are loaded or skipped together


@gluon.constexpr_function
def _of_groups(C: Constants) -> gl.constexpr:
    """`[splits, columns]`"""
    across = min(C.value_width // 4, C.chip.wave_size)
    down = C.chip.wave_size // across
    return gl.BlockedLayout([GROUP.value // down, 4], [down, across], [1, 1], [1, 0])


@gluon.jit
def _with_groups(
    total: gl.tensor,
    records: gl.tensor,
    count: gl.tensor,
    weights: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    """Adds the splits from the `FIRST` on. Each group's loads start before any is waited for."""
    LAYOUT: gl.constexpr = _of_groups(C)
    RECORD: gl.constexpr = C.value_width + 4
    splits = gl.arange(0, GROUP, gl.SliceLayout(1, LAYOUT))[:, None]
    offsets = splits * RECORD + gl.arange(0, C.value_width, gl.SliceLayout(0, LAYOUT))[None, :]
    group = cdna3.buffer_load(records + FIRST * RECORD, offsets, splits < count - FIRST)
    if C.tile_keys > FIRST + GROUP:  # noqa: SIM102  (the outer test is at compile time)
        if count > FIRST + GROUP:
            total = _with_groups(total, records, count, weights, FIRST + GROUP, C)
    group *= weights.slice(FIRST, GROUP).load(gl.SliceLayout(1, LAYOUT))[:, None]
    return total + gl.sum(
        group.reshape([total.shape[0], GROUP // total.shape[0], C.value_width]), 1
    )


@gluon.jit
def _combine_row(
    output: Rows,
    logsumexp: gl.tensor,
    partials: Partials,
    shape: Shape,
    share: Share,
    head: gl.tensor,
    row: gl.tensor,
    first_column: gl.tensor,
    COLUMNS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The weights are formed a split to a lane, and reach the lanes of its columns through LDS."""
    BY_SPLIT: gl.constexpr = gl.BlockedLayout([1], [C.chip.wave_size], [1], [0])
    IN_LDS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    RECORD: gl.constexpr = C.value_width + 4
    DOWN: gl.constexpr = _of_groups(C).threads_per_warp[0]
    splits = gl.arange(0, C.tile_keys, BY_SPLIT)
    offsets = splits * (RECORD // 2) + C.value_width // 2
    row_max, sums = gl.to_tensor(float("-inf")), gl.full([C.tile_keys], 0.0, gl.float32, BY_SPLIT)
    zeros = gl.full([GROUP, C.value_width], 0.0, gl.float32, _of_groups(C))
    total = gl.sum(zeros.reshape([DOWN, GROUP // DOWN, C.value_width]), 1)
    for first in range(0, share.splits, C.tile_keys):
        records = gl.multiple_of(records_of(partials, share, head, row, first, C), 16)
        count = share.splits - first
        pairs = cdna3.buffer_load(records.to(gl.pointer_type(gl.int64)), offsets, splits < count)
        own_sums = (pairs >> 32).to(gl.int32).to(gl.float32, bitcast=True)
        maxima = pairs.to(gl.int32).to(gl.float32, bitcast=True)
        maxima = gl.where(splits < count, maxima, float("-inf"))
        rescale = rescale_to(gl.maximum(row_max, gl.max(maxima, 0)), row_max, 1.0, False)
        weights = gl.exp2((maxima - rescale.shift) * rescale.scale)
        row_max, sums = rescale.row_max, sums * rescale.alpha + own_sums * weights
        in_lds = gl.allocate_shared_memory(gl.float32, [C.tile_keys], IN_LDS, weights)
        total = _with_groups(total * rescale.alpha, records, count, in_lds, 0, C)

    total = gl.sum(total, 0).reshape([1, C.value_width])
    only_row = gl.arange(0, 1, gl.SliceLayout(1, total.type.layout))
    none = only_row.to(gl.float32)
    state = Softmax(none + row_max, none + gl.sum(sums, 0), total)
    results, logsumexps = finish_softmax(state, 1.0, True)
    columns = gl.arange(0, C.value_width, gl.SliceLayout(0, total.type.layout))[None, :]
    addresses = row_addresses(output, share, head, row) + columns
    gl.store(addresses, results.to(output.data.dtype.element_ty), columns < C.value_dim)
    gl.store(logsumexp + logsumexp_offsets(share, shape, head, row) + only_row, logsumexps)


@gluon.jit(repr=symbol_of)
def decode_combine_rows(
    output: Rows, logsumexp: gl.tensor, partials: Partials, batch: Batch, C: gl.constexpr
) -> None:
    combine_rows(_combine_row, output, logsumexp, partials, batch, C.value_width, C)

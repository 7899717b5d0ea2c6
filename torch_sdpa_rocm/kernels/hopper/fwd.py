"""Forward, in persistent workgroups: a warp each schedules, loads and clears the padding."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

from ..arguments import (
    Alibi,
    Batch,
    BiasCells,
    BlockTable,
    Dropout,
    Queue,
    Residual,
    Rows,
    Scoring,
    Sinks,
    symbol_of,
)
from ..common.gluon_scores import Modifiers
from ..common.mask import row_is_live
from ..common.schedule import logsumexps_of_tile, query_rows, work_per_head
from ..common.sinks import sink_of_head
from .channel import along_lanes
from .dependent_launch import await_earlier_kernel
from .fwd_loader import GROUP_ROWS, close_buffers, load_paged_values, load_tiles, open_buffers
from .fwd_results import Results
from .fwd_rows import compute_rows
from .scheduler import (
    GROUP_REGISTERS,
    HELPER_REGISTERS,
    clear_tile,
    is_empty,
    queued_tile_at,
    schedule_tiles,
)


@gluon.jit
def _clear_padding(batch: Batch, cells: BiasCells, results: Results, C: gl.constexpr) -> None:
    await_earlier_kernel()
    tiles = work_per_head(batch, False, C)
    for index in range(gl.program_id(0), batch.grid.pairs * tiles, gl.num_programs(0)):
        queued = queued_tile_at(index, batch, cells, False, C)
        if is_empty(queued):
            work = queued.work
            output = query_rows(results.output, work, work.head, work.first, work.queries)
            clear_tile(output, C.value_dim, C)
            rows = gl.arange(0, C.tile_rows, along_lanes(1))
            logsumexps = logsumexps_of_tile(results.logsumexp, work, batch.shape) + rows
            live = row_is_live(work.first + rows, work.sequence.query_length)
            of_sinks = gl.where(live, sink_of_head(results.sinks, work.head), float("-inf"))
            gl.store(logsumexps, of_sinks, work.first + rows < work.queries)


@gluon.jit
def _in_order(index: gl.tensor, batch: Batch, C: gl.constexpr) -> gl.tensor:
    return index


@builtin
def _specialize(
    groups: Any, is_paged: Any, *roles: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """The second group and the last helper are left out where they have no work."""
    first, second, *helpers = ((role[0], role[1]) for role in roles)
    later_groups, helpers = [second][: int(groups) - 1], helpers[: 3 + bool(is_paged)]
    warps = [4] * len(later_groups) + [1] * len(helpers)
    registers = [GROUP_REGISTERS] * len(later_groups) + [HELPER_REGISTERS] * len(helpers)
    gl.warp_specialize(
        [first, *later_groups, *helpers],
        warps,
        registers,
        _semantic=_semantic,
        _generator=_generator,
    )


@gluon.jit(repr=symbol_of)
def fwd_hopper(
    query: Rows,
    key: Rows,
    value: Rows,
    block_table: BlockTable,
    output: Rows,
    logsumexp: gl.tensor,
    residual: Residual,
    batch: Batch,
    scoring: Scoring,
    queue: Queue,
    bias_cells: BiasCells,
    dropout: Dropout,
    alibi: Alibi,
    sinks: Sinks,
    C: gl.constexpr,
) -> None:
    ORDER: gl.constexpr = _in_order
    buffers = open_buffers(query.data.dtype.element_ty, C)
    results, shape = Results(output, logsumexp, residual, sinks), batch.shape
    of = Modifiers(scoring, bias_cells, alibi, dropout)
    GROUPS: gl.constexpr = C.tile_rows // GROUP_ROWS
    _specialize(
        GROUPS,
        C.paged,
        (compute_rows, (buffers, results, of, batch, 0, C)),
        (compute_rows, (buffers, results, of, batch, 1, C)),
        (load_tiles, (buffers, query, key, value, block_table, shape, C)),
        (schedule_tiles, (buffers.work_tiles, batch, bias_cells, queue, ORDER, False, C)),
        (_clear_padding, (batch, bias_cells, results, C)),
        (load_paged_values, (buffers, value, block_table, shape, C)),
    )
    close_buffers(buffers)

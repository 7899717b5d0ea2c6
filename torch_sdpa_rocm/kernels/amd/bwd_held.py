"""What a backward workgroup holds: K and V as its products take them, and dK and dV.

Each is a tuple with one item for each part of the tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from ..arguments import Rows
from ..common.mask import key_is_kept, row_is_live
from ..common.schedule import WorkTile, key_rows, query_rows
from ..common.tiles import Matrix, within
from . import bwd_layouts as layouts


class Keys(NamedTuple):
    """An item of the first two is a tensor, or a buffer if registers are short."""

    for_scores: gl.tuple
    for_query_grads: gl.tuple
    for_weight_grads: gl.tuple  # V


@gluon.jit
def own_indices(
    work: WorkTile, PART: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Within the tile, and whether each is kept."""
    own = PART * C.part_rows + gl.arange(0, C.part_rows, gl.SliceLayout(1, LAYOUT))
    sequence = work.sequence
    if C.is_over_keys:
        is_kept = key_is_kept(
            own, sequence.key_start - work.first, sequence.key_length - work.first
        )
    else:
        is_kept = row_is_live(own, sequence.query_length - work.first)
    return own, is_kept


@gluon.jit
def _own_rows(tensor: Rows, work: WorkTile, C: gl.constexpr) -> Matrix:
    if C.is_over_keys:
        matrix = key_rows(tensor, work, work.head, work.first, work.keys)
    else:
        matrix = query_rows(tensor, work, work.head, work.first, work.queries)
    return matrix


@gluon.jit
def _load_parts(
    tensor: Rows, work: WorkTile, DIM: gl.constexpr, WIDTH: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """dQ mixes the keys, so padded ones must be zeros."""
    LAYOUT: gl.constexpr = layouts.operand(0, "columns", C)
    matrix, parts = _own_rows(tensor, work, C), gl.tuple([])
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for part in gl.static_range(layouts.parts(C)):
        own, is_kept = own_indices(work, part, LAYOUT, C)
        offsets = own[:, None] * matrix.row_stride + columns
        parts += (cdna3.buffer_load(matrix.data, offsets, within(is_kept[:, None], columns, DIM)),)
    return parts


@gluon.jit
def load_keys(key: Rows, value: Rows, work: WorkTile, C: gl.constexpr) -> Keys:
    loaded = _load_parts(key, work, C.head_dim, C.head_width, C)
    values = _load_parts(value, work, C.value_dim, C.value_width, C)
    if not C.writes_dq and layouts.holds_keys_for("columns", C):
        others = loaded
    elif layouts.holds_keys_for("keys", C):
        others = [gl.convert_layout(keys, layouts.operand(1, "keys", C)) for keys in loaded]
    else:
        IN_LDS: gl.constexpr = layouts.keys_in_lds(C)
        others = [gl.allocate_shared_memory(k.dtype, k.shape, IN_LDS, k) for k in loaded]
    return Keys(loaded if layouts.holds_keys_for("columns", C) else others, others, values)


@gluon.jit
def keys_for(keys: Keys, PART: gl.constexpr, SUMMED: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    held = keys.for_query_grads[PART] if SUMMED == "keys" else keys.for_scores[PART]
    if layouts.holds_keys_for(SUMMED, C):
        return held
    else:
        return held.load(layouts.operand(1 if SUMMED == "keys" else 0, SUMMED, C))


@gluon.jit
def zero_totals(WIDTH: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    totals = gl.tuple([])
    for _ in gl.static_range(layouts.parts(C)):
        totals += (gl.full([C.part_rows, WIDTH], 0.0, gl.float32, layouts.by_key(C)),)
    return totals


@gluon.jit
def store_totals(
    gradient: Rows,
    totals: gl.tuple,
    scale: gl.tensor,
    work: WorkTile,
    DIM: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Keys do not mix here, so whatever a padded key has gathered stays in its row until now."""
    WIDTH: gl.constexpr = totals[0].shape[1]
    LAYOUT: gl.constexpr = layouts.in_flight(C.part_rows, WIDTH, "columns", C)
    matrix = _own_rows(gradient, work, C)
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    for part in gl.static_range(layouts.parts(C)):
        rounded = (totals[part] * scale).to(matrix.data.dtype.element_ty)
        own, is_kept = own_indices(work, part, LAYOUT, C)
        result = gl.convert_layout(rounded, LAYOUT)
        result = gl.where(is_kept[:, None], result, gl.zeros_like(result))
        offsets = own[:, None] * matrix.row_stride + columns
        cdna3.buffer_store(
            result, matrix.data, offsets, within(own[:, None] < matrix.rows, columns, DIM)
        )

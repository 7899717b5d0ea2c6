"""Which tile of which head a workgroup computes."""

import triton
import triton.language as tl

from .arguments import Shape, Slice

# AMD chips deal workgroups in turn to 8 dies, each with its own L2. With 8 heads on the fastest
# axis, all tiles of a head meet on one die, and any chip has few heads' K and V in cache at once.
HEADS_IN_FLIGHT = tl.constexpr(8)


@triton.jit
def locate_tile(
    work: Slice, shape: Shape, TILE_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns batch, head and first row. Last rows go first: if causal, they take longest."""
    tiles = tl.cdiv(shape.queries, TILE_M)
    first_pair = tl.program_id(0) // (tiles * HEADS_IN_FLIGHT) * HEADS_IN_FLIGHT
    place = tl.program_id(0) - first_pair * tiles
    pairs = tl.minimum(HEADS_IN_FLIGHT, work.pairs - first_pair)
    pair = work.first_head + first_pair + place % pairs
    first_row = (tiles - 1 - place // pairs) * TILE_M
    return work.first_batch + pair // shape.heads, pair % shape.heads, first_row

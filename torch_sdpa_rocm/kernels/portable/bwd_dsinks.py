"""The gradient of the sinks: one workgroup sums all the rows of one head."""

import triton
import triton.language as tl

from ..arguments import Batch, Scoring, Sinks, symbol_of
from ..common.gradients import lse_delta_of_head
from ..common.scores import softmax_scale
from ..common.seqlens import padded_info
from ..common.sinks import sink_of_head
from ..common.softmax import LOG2_E
from ..common.tiles import zero_tile


@triton.jit(repr=symbol_of)
def bwd_dsinks(
    logsumexp: tl.tensor,
    lse_delta: tl.tensor,
    sinks: Sinks,
    grad_sinks: tl.tensor,
    batch: Batch,
    scoring: Scoring,
    C: tl.constexpr,
) -> None:
    """A sink has no value, so its gradient in a row is `-P * delta`."""
    shape, head = batch.shape, tl.program_id(0)
    sink, scale = sink_of_head(sinks, head), softmax_scale(scoring, C)
    total = zero_tile(C.tile_keys, C.tile_rows)
    count = 1 if C.packed else shape.batch
    for first_element in range(0, count, C.tile_keys):
        elements = first_element + tl.arange(0, C.tile_keys)[:, None].to(tl.int64)
        logsumexps = logsumexp + (elements * shape.heads + head) * shape.queries
        shifts = lse_delta_of_head(lse_delta, elements, head, shape)
        # Rows that were trimmed off have a logsumexp, but no delta.
        queries = padded_info(batch.queries, shape.queries, tl.minimum(elements, count - 1), False)
        for first_row in range(0, shape.queries, C.tile_rows):
            rows = first_row + tl.arange(0, C.tile_rows)[None, :]
            exists = (elements < count) & (rows < queries.length)
            sums = tl.load(logsumexps + rows, exists, float("-inf"))
            is_live = sums != float("-inf")
            # A huge logsumexp has been formed anew in two parts.
            log2_sums = tl.load(shifts + shape.queries + rows, is_live, 0.0)
            from_shifts = tl.div_rn(sink, scale) - tl.load(shifts + rows, log2_sums != 0.0, 0.0)
            logits = tl.where(log2_sums != 0.0, from_shifts * scale, sink - sums)
            deltas = tl.load(shifts + 2 * shape.queries + rows, is_live)
            shares = tl.exp2(logits * LOG2_E - log2_sums) * deltas
            total -= tl.where(is_live, shares, 0.0)
    tl.store(grad_sinks + head, tl.sum(total))

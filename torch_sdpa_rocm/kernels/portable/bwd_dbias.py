"""The gradient of the bias: one workgroup sums all the scores that one tile of it is added to."""

import triton
import triton.language as tl

from ..arguments import Alibi, Batch, Bias, BiasGradient, Dropout, Rows, Scoring, symbol_of
from ..common.alibi import add_alibi, alibi_of_head
from ..common.dropout import dropout_of_head, through_dropout
from ..common.gradients import load_lse_delta, lse_delta_of_head, recompute_weights
from ..common.mask import mask_scores, row_is_live
from ..common.scores import apply_bias, bias_of_head, scale_scores, softmax_scale
from ..common.seqlens import padded_sequence
from ..common.slices import hold, read_slice, row_products
from ..common.tiles import Matrix, matrix_of, zero_tile


@triton.jit
def _covered(
    index: tl.tensor, size: tl.tensor, step: tl.tensor, extent: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of the scores that an index of the bias covers, in a dimension of this size."""
    return index, tl.where(size == 1, extent, index + step)


@triton.jit
def _products(rows: Matrix, keys: Matrix, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    tile = read_slice(keys, 0, 0, WIDTH, C, True)
    return row_products(hold(rows, WIDTH, C), tile, keys, 0, WIDTH, C)


@triton.jit(repr=symbol_of)
def bwd_dbias(
    query: Rows,
    key: Rows,
    value: Rows,
    grad_output: Rows,
    lse_delta: tl.tensor,
    batch: Batch,
    scoring: Scoring,
    bias: Bias,
    grad_bias: BiasGradient,
    dropout: Dropout,
    alibi: Alibi,
    C: tl.constexpr,
) -> None:
    shape = batch.shape
    index = grad_bias.first_tile + tl.program_id(0)
    key_tiles = tl.cdiv(grad_bias.keys, C.tile_keys)
    row_tiles = tl.cdiv(grad_bias.queries, C.tile_rows)
    own_key = index % key_tiles * C.tile_keys
    own_row = index // key_tiles % row_tiles * C.tile_rows
    pair = index // key_tiles // row_tiles
    first_batch, end_batch = _covered(
        (pair // grad_bias.heads).to(tl.int64), grad_bias.batch, 1, shape.batch
    )
    first_head, end_head = _covered(pair % grad_bias.heads, grad_bias.heads, 1, shape.heads)
    begin_row, end_row = _covered(own_row, grad_bias.queries, C.tile_rows, shape.queries)
    begin_key, end_key = _covered(own_key, grad_bias.keys, C.tile_keys, shape.keys)

    total = zero_tile(C.tile_rows, C.tile_keys)
    for element in range(first_batch, end_batch):
        sequence = padded_sequence(batch, element)
        for first_row in range(begin_row, tl.minimum(end_row, sequence.query_length), C.tile_rows):
            rows = first_row + tl.arange(0, C.tile_rows)
            live = row_is_live(rows, sequence.query_length)
            lowest = tl.maximum(sequence.key_start, first_row + sequence.band_low)
            highest = tl.minimum(sequence.key_length, first_row + C.tile_rows + sequence.band_high)
            start = tl.maximum(begin_key, lowest // C.tile_keys * C.tile_keys)
            stop = tl.where(lowest < highest, tl.minimum(end_key, highest), start)
            for first_key in range(start, stop, C.tile_keys):
                for head in range(first_head, end_head):
                    key_head = head // shape.heads_per_key_head
                    queries = matrix_of(query, element, head, first_row, sequence.query_length)
                    grads = matrix_of(grad_output, element, head, first_row, sequence.query_length)
                    keys = matrix_of(key, element, key_head, first_key, highest)
                    values = matrix_of(value, element, key_head, first_key, highest)
                    products = _products(queries, keys, C.head_dim, C)
                    weight_grads = _products(grads, values, C.value_dim, C)
                    of_head = lse_delta_of_head(lse_delta, element, head, shape)
                    of_rows = load_lse_delta(
                        of_head, first_row, sequence.query_length, shape, C.tile_rows, True
                    )
                    scores = scale_scores(products, scoring, C)
                    scores = apply_bias(
                        scores, bias_of_head(bias, element, head), rows, live, first_key, highest, C
                    )
                    slope = alibi_of_head(
                        alibi, batch, sequence, element, head, softmax_scale(scoring, C), C
                    )
                    scores = add_alibi(scores, slope, rows, first_key, tl.arange(0, C.tile_keys), C)
                    scores = tl.where(
                        live[:, None], mask_scores(scores, sequence, rows, first_key), float("-inf")
                    )
                    weights = recompute_weights(scores, of_rows, scoring, 1, C)
                    head_dropout = dropout_of_head(dropout, element, head, C)
                    weight_grads = through_dropout(weight_grads, head_dropout, rows, first_key, C)
                    score_grads = weights * (weight_grads - of_rows.delta[:, None])
                    total += tl.where(scores == float("-inf"), 0.0, score_grads)

    total = tl.where(grad_bias.queries == 1, tl.sum(total, 0)[None, :], total)
    total = tl.where(grad_bias.keys == 1, tl.sum(total, 1)[:, None], total)
    own_rows = own_row + tl.arange(0, C.tile_rows)[:, None]
    own_keys = own_key + tl.arange(0, C.tile_keys)[None, :]
    row_numbers = pair.to(tl.int64) * grad_bias.queries + own_rows
    addresses = grad_bias.data + row_numbers * grad_bias.keys + own_keys
    inside = (own_rows < grad_bias.queries) & (own_keys < grad_bias.keys)
    tl.store(addresses, total.to(grad_bias.data.dtype.element_ty), inside)

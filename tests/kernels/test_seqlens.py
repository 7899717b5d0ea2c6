"""Queries and keys are described apart, so packed queries can meet paged keys."""

import torch
import triton
import triton.language as tl

from support.probes import launch_probe
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.kernels.arguments import symbol_of
from torch_sdpa_rocm.kernels.common.schedule import work_tile_at
from torch_sdpa_rocm.kernels.registry import Tiles

ROWS = 4


@triton.jit(repr=symbol_of)
def _note_last_keys(logsumexp, batch, C: tl.constexpr):
    work = work_tile_at(tl.program_id(0), batch, batch.grid, False, C)
    rows = work.first + tl.arange(0, C.tile_rows)
    last_keys = tl.minimum(rows + work.sequence.band_high, work.sequence.key_length - 1)
    notes = tl.where(rows < work.sequence.query_length, 1000 * work.number + last_keys, -1)
    tl.store(logsumexp + work.query_origin + rows, notes.to(tl.float32), rows < work.queries)


def test_packed_queries_over_paged_keys():
    # A token of padding, a chunk of 6, an idle sequence, one token, and two of padding.
    # As `plan_step` would list them if all were chunks: the first token, and the first tile.
    offsets = torch.tensor([[0, 1, 7, 7, 8, 10], [0, 1, 3, 3, 4, 5]], dtype=torch.int32)
    lengths, notes = torch.tensor([20, 5, 300], dtype=torch.int32), torch.zeros(10)
    values = {
        "logsumexp": notes.data_ptr(),
        "batch.queries.offsets": offsets.data_ptr(),
        "batch.keys.lengths.data": lengths.data_ptr(),
        **{f"batch.keys.lengths.{name}": 1 for name in ("stride", "words")},
        **{f"batch.band.{name}": 1 for name in ("bounded_right", "bottom_right")},
        **{f"batch.grid.{name}": 1 for name in ("pairs", "heads_per_xcd", "xcds")},
        **{f"batch.shape.{name}": 1 for name in ("heads", "heads_per_key_head")},
        **{"batch.shape.queries": 10, "batch.shape.keys": 512, "batch.shape.batch": 5},
    }
    launch_probe(
        _note_last_keys,
        KernelSpec("bf16", 64, 64, packed=True, pages="bf16"),
        Tiles(ROWS, 0, 1, 1, 0, 0, 1),
        values,
        inputs={"offsets": offsets, "lengths": lengths},
        outputs={"notes": notes},
        grid=(5, 1, 1),
    )
    assert notes.tolist() == [-1, 14, 15, 16, 17, 18, 19, 2299, -1, -1]

"""The kernel visits only tiles that hold a visible key, and masks only the edge ones."""

import pytest

from support.checks import random_inputs, with_tensors
from support.tuning import NEVER, tuned_from
from torch_sdpa_rocm import attention
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing import emulate

# Two products of 128 x 64 x 64 multiplications each, in instructions of 32 x 32 x 8.
MATRIX_INSTRUCTIONS_PER_TILE = 128


def executed(queries, keys, **options):
    tiles = choose_tiles(KernelSpec("bf16", 64, 64), find_chip("gfx942"))
    assert (tiles.rows, tiles.keys) == (128, 64)
    with emulate("gfx942") as emulation, tuned_from(NEVER):
        attention(*random_inputs(queries=queries, keys=keys), **with_tensors(options))
    (launch,) = emulation._stream.launches
    assert launch.kernel == "fwd_bf16_d64"
    return launch


@pytest.mark.parametrize(
    ("options", "visited"),
    [
        ({}, 4 * 8),
        ({"key_lengths": [65], "query_lengths": [129]}, 2 * 2),
        ({"key_starts": [383]}, 4 * 3),
        ({"key_lengths": [0]}, 0),
        ({"is_causal": True}, 2 + 4 + 6 + 8),
        ({"is_causal": True, "window_left": 10}, 2 + 3 * 3),
    ],
    ids=str,
)
def test_tiles_visited(options, visited):
    launch = executed(512, 512, **options)
    assert launch.matrix_instructions == visited * MATRIX_INSTRUCTIONS_PER_TILE


@pytest.mark.parametrize(
    "options", [{"key_starts": [3]}, {"is_causal": True, "alignment": "bottom_right"}], ids=str
)
def test_only_edge_tiles_pay_for_the_mask(options):
    def cost_of_more_keys(count, **options):
        return (
            executed(128, 512 + count, **options).instructions
            - executed(128, 512, **options).instructions
        )

    assert cost_of_more_keys(64, **options) == cost_of_more_keys(64) < cost_of_more_keys(63)

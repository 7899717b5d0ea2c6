"""The kernel visits only tiles that hold a visible key, and masks only the edge ones."""

from unittest import mock

import pytest

from support.checks import random_inputs, with_tensors
from torch_sdpa_rocm import attention
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.targets import find_target
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels import forward


@pytest.mark.parametrize(
    ("options", "visited", "masked"),
    [
        ({}, 4 * 8, 0),
        ({"key_lengths": [65], "query_lengths": [129]}, 2 * 2, 2),
        ({"key_starts": [383]}, 4 * 3, 4),
        ({"key_lengths": [0]}, 0, 0),
        ({"is_causal": True}, 2 + 4 + 6 + 8, 4 * 2),
        ({"is_causal": True, "window_left": 10}, 2 + 3 * 3, 2 + 3 * 3),
    ],
    ids=str,
)
def test_tiles_visited_and_masked(hip, options, visited, masked):
    tiles = choose_tiles(KernelSpec("bf16", 64, 64), find_target("gfx942"))
    assert (tiles.rows, tiles.keys) == (128, 64)
    inputs = random_inputs(queries=512)
    with hip.standing_in():
        attention(*inputs, **with_tensors(options))  # Compiles before the sources are patched.
        with (
            mock.patch.object(forward, "add_values", side_effect=forward.add_values) as visits,
            mock.patch.object(forward, "mask_scores", side_effect=forward.mask_scores) as masks,
        ):
            attention(*inputs, **with_tensors(options))
    assert (visits.call_count, masks.call_count) == (visited, masked)

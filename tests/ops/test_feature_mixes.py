"""Seeded random combinations of head sizes, masks and all that acts on the scores."""

import contextlib
import random

import pytest
import torch

from support.checks import check_call, check_gradients, random_inputs
from support.packing import check_packed
from support.tuning import without_redoing
from torch_sdpa_rocm import record
from torch_sdpa_rocm.generator.installed_triton import triton_version

DIMS = [(dim, dim) for dim in (72, 64, 256, 96, 128, 160, 80, 112, 32, 192, 224)] + [(192, 128)]
# One for each of the tuned kernels' tiles.
SIZES = [(290, 600), (150, 128), (270, 333), (200, 577)]


def pytest_generate_tests(metafunc):
    is_thorough = metafunc.config.getoption("full") or torch.cuda.is_available()
    metafunc.parametrize("seed", range(len(DIMS) * (3 if is_thorough else 1)))


def _bias(draw, shape, dtype):
    """With whole cells that are plain and whole ones that are hidden, and a row that sees nothing."""
    shape = [size if draw.random() < 0.7 else 1 for size in shape[:3]] + [shape[3]]
    cells = torch.randint(4, (*shape[:2], -(-shape[2] // 256), -(-shape[3] // 64)))
    cells[..., 0] = 3
    cells = cells.repeat_interleave(256, 2).repeat_interleave(64, 3)[..., : shape[2], : shape[3]]
    kept = (cells == 1) | ((cells > 1) & (torch.rand(shape) > 0.2))
    kept[..., 17:18, :] = False
    kind = draw.choice([torch.bool, torch.bool, dtype, torch.float32])
    if kind == torch.bool:
        return kept
    return (torch.randn(shape) * (cells > 1)).masked_fill(~kept, -torch.inf).to(kind)


@pytest.mark.sampled
def test_a_mix(backend, seed):
    draw = random.Random(seed)
    dim, value_dim = DIMS[seed % len(DIMS)]
    queries, keys = SIZES[(seed + seed // len(DIMS)) % len(SIZES)]
    keys = max(keys, 140) if dim > 128 else keys
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16])
    is_packed = dim == value_dim and keys > 128 and draw.random() < 0.2
    heads = 4 if is_packed else 2
    features = [
        {"is_causal": True},
        {"window_left": draw.randrange(30, 700)},
        {"softcap": draw.choice([2.0, 50.0])},
        {"dropout_p": 0.15, "dropout_seed": [seed]},
        {"sinks": torch.randn(heads) + 2},
        {"alibi_slopes": torch.rand(2, heads) / 16},
    ]
    options = {name: x for each in features if draw.random() < 0.45 for name, x in each.items()}
    lengths = [[size, draw.randrange(1, size)] for size in (queries, keys)]
    is_tuned = backend.emulated_chip and triton_version() >= (3, 7)

    with (
        record() as passes,
        without_redoing(backend.emulation) if is_tuned else contextlib.nullcontext(),
    ):
        if is_packed:
            check_packed(*lengths, dim=dim, dtype=dtype, gaps=(3, 20), **options)
        else:
            sizes = {"key_heads": draw.choice([1, 2]), "dim": dim, "value_dim": value_dim}
            inputs = random_inputs(2, heads, queries, keys, dtype=dtype, **sizes)
            options |= {"query_lengths": lengths[0], "key_lengths": lengths[1][::-1]}
            options |= {"key_starts": [0, draw.randrange(70)], "alignment": "bottom_right"}
            if draw.random() < 0.6:
                options["bias"] = _bias(draw, (2, heads, queries, keys), dtype)
            check_call(*inputs, **options)
            check_gradients(*inputs, **options, spoils_keyless_rows="bias" not in options)
    assert not is_tuned or {run.tier for run in passes} == {"tuned"}

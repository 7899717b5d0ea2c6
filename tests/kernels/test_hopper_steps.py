"""The order of the steps of Hopper's backward kernel. It is scalar code, so it runs emulated."""

import random

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from support.probes import launch_probe
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.kernels.arguments import symbol_of
from torch_sdpa_rocm.kernels.common.bias_cells import Granules, shown_part
from torch_sdpa_rocm.kernels.common.bounds import KeySpan
from torch_sdpa_rocm.kernels.common.schedule import WorkTile
from torch_sdpa_rocm.kernels.hopper.bwd_order import count_steps, first_step, step_after
from torch_sdpa_rocm.kernels.hopper.scheduler import QueuedTile
from torch_sdpa_rocm.kernels.registry import Tiles

STEP, HEADS, KEY_HEAD, MOST = 64, gl.constexpr(2), gl.constexpr(3), gl.constexpr(512)


@gluon.jit(repr=symbol_of)
def _note_steps(logsumexp, bias_cells, C: gl.constexpr):
    case = bias_cells.granules.to(gl.pointer_type(gl.uint64)) + 4 * gl.program_id(0)
    shift, begin = gl.load(case + 1).to(gl.int32), gl.load(case + 2).to(gl.int32)
    granules, zero = Granules(gl.load(case), gl.load(case), shift), shift * 0
    span = KeySpan(begin, begin, begin, begin, gl.load(case + 3).to(gl.int32))
    span, steps = shown_part(span, granules, C)
    work = WorkTile(zero, zero, zero + KEY_HEAD, zero, zero, zero, zero, zero, zero)
    queued = QueuedTile(work, span, granules, steps)
    step = first_step(queued, HEADS, C)
    for number in range(count_steps(queued, HEADS, C)):
        gl.store(logsumexp + MOST * gl.program_id(0) + number, step.row + step.head)
        step = step_after(step, queued, HEADS, C)


def _case(draw):
    """A dimension that is broadcast is one granule."""
    shift, density = draw.choice([7, 8, 30]), draw.choice([0.05, 0.5, 1.0])
    shown = sum(1 << bit for bit in range(64) if draw.random() < density)
    rows = 64 << min(shift, 8)
    end = draw.choice([rows, draw.randrange(1, rows)])
    return shown, shift, draw.choice([0, draw.randrange(0, end, STEP)]), end


@pytest.mark.parametrize("bias", [(), ("bool", "cells")], ids=["plain", "masked"])
def test_each_shown_step_comes_once_from_the_last_up(bias):
    draw = random.Random(0)
    cases = [_case(draw) for _ in range(200)]
    table, notes = torch.tensor(cases, dtype=torch.uint64), torch.zeros(len(cases), MOST.value)
    launch_probe(
        _note_steps,
        KernelSpec("bf16", 64, 64, "folded", *bias),
        Tiles(128, STEP, 1, 1, 0, 0, 1),
        {"logsumexp": notes.data_ptr(), "bias_cells.granules": table.data_ptr()},
        inputs={"table": table.view(torch.int64)},
        outputs={"notes": notes},
        grid=(len(cases), 1, 1),
    )
    heads = range(KEY_HEAD.value * HEADS.value, (KEY_HEAD.value + 1) * HEADS.value)
    for (shown, shift, begin, end), found in zip(cases, notes, strict=True):
        rows = [row for row in range(begin, end, STEP) if not bias or shown >> (row >> shift) & 1]
        assert found[found != 0].tolist() == [row + head for row in rows[::-1] for head in heads]

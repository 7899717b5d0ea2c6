"""Models MLA decode on AMD chips, with every kernel of a call counted. Nothing here is measured.

TB/s counts the bytes of K once. The roofline is the longer of the times that HBM and the matrix
units need for the useful work.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial

import torch

from torch_sdpa_rocm import paged_attention
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.kernels.registry import MLA_DIMS
from torch_sdpa_rocm.testing._whole_chip import Modelled, Share

from ..runners import shuffled_pages
from ..serve import STEPS
from ..workloads import Workload, make_inputs
from .decoding import HBM, KERNELS, checked_launches, native_fp8
from .markdown import print_heading, print_row

BY_NAME = {step.name: step for step in STEPS if step.latent}
RAGGED = {f"{name}-ragged": replace(step, padded=True) for name, step in BY_NAME.items()}
# TFLOP/s, from csrc/emulator/model/rates.h
MATRIX = {"gfx942": 751.5, "gfx950": 1541.4, "gfx1250": 3565.2}
# The batch is run in so many equal parts, of which each has a whole number of compute units.
# Each needs two sequences or more: a lone one would skip the plan that the whole batch runs.
PARTS = {"gfx942": 16, "gfx950": 32, "gfx1250": 32}
RAGGED_PARTS = 8


def model(
    workload: Workload, chip: str, cache: str, queries: str, kernel: str
) -> tuple[int, list[Modelled]]:
    """The batch's keys and launches. One part is run, and checked against the CPU backend."""
    parts = RAGGED_PARTS if workload.padded else PARTS[chip]
    batch = workload.batch // parts
    inputs = make_inputs(replace(workload, batch=batch), torch.device("cpu"))
    key, _, table = shuffled_pages(inputs)
    if cache == "fp8":
        key = key.to(native_fp8(chip))
    pages = key, key[..., : workload.value_dim], table, inputs.key_lengths
    call = partial(paged_attention, inputs.query, *pages)
    if queries == "packed":
        offsets = torch.arange(batch + 1, dtype=torch.int32)
        tokens = inputs.query[:, :, 0]
        call = partial(paged_attention, tokens, *pages, cu_seqlens_q=offsets, max_seqlen_q=1)
    launches = checked_launches(call, chip, Share(1, 1, parts), kernel)
    return parts * int(inputs.key_lengths.sum()), launches


def _figures(
    workload: Workload, chip: str, cache: str, keys: int, launches: list[Modelled]
) -> list[str]:
    times = [sum(launch.seconds.values()) for launch in launches]
    keys_per_picosecond = keys / sum(times) / 1e12
    bandwidth = keys_per_picosecond * workload.head_dim * (1 if cache == "fp8" else 2)
    rate = keys_per_picosecond * 2 * workload.heads * sum(MLA_DIMS)
    share = max(bandwidth / HBM[chip], rate / MATRIX[chip])
    each = " + ".join(f"{seconds * 1e6:.1f}" for seconds in times)
    return [each, f"{bandwidth:.2f}", f"{rate:.0f}", f"{share:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.modelled.mla", description=__doc__)
    choices = {
        "arch": AMD_ARCHITECTURES,
        "workload": tuple(BY_NAME),
        "cache": ("bf16", "fp8"),
        "queries": ("packed", "padded"),
    }
    for name, values in choices.items():
        others = RAGGED if name == "workload" else ()
        parser.add_argument(f"--{name}", nargs="+", choices=(*values, *others), default=values)
    parser.add_argument("--kernel", choices=KERNELS, default="tuned")
    arguments = parser.parse_args()

    names = "Chip", "Workload", "Cache", "Queries", "Launches, µs", "TB/s", "TFLOP/s", "Of roofline"
    print_heading(*names)
    for case in itertools.product(*(getattr(arguments, name) for name in choices)):
        chip, name, cache, queries = case
        workload = (BY_NAME | RAGGED)[name]
        keys, launches = model(workload, chip, cache, queries, arguments.kernel)
        print_row(*case, *_figures(workload, chip, cache, keys, launches))


if __name__ == "__main__":
    main()

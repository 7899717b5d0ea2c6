"""Models decode on AMD chips, as a share of HBM's bandwidth, with every kernel of a call counted.

Only the bytes of valid K and V count as work. Nothing that it prints was measured.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torch_sdpa_rocm import attention, paged_attention
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing._whole_chip import Share

from ..runners import shuffled_pages
from ..workloads import WORKLOADS, Inputs, Workload, make_inputs
from .decoding import HBM, KERNELS, checked_launches, native_fp8
from .markdown import print_heading, print_row
from .passes import Figure

CACHES = ("contiguous", "pages", "fp8 pages", "packed", "fp8 packed")
BY_NAME = {workload.name: workload for workload in WORKLOADS if workload.decode}


def _call_of(inputs: Inputs, cache: str, chip: str) -> Callable[[], tuple[Tensor, Tensor]]:
    lengths = inputs.key_lengths
    if cache == "contiguous":
        given = lengths if inputs.workload.padded else None
        return partial(attention, *inputs.tensors, key_lengths=given)
    key, value, table = shuffled_pages(inputs)
    if cache.startswith("fp8"):
        dtype = native_fp8(chip)
        key, value = key.to(dtype), value.to(dtype)
    if cache.endswith("pages"):
        return partial(paged_attention, inputs.query, key, value, table, lengths)
    offsets = torch.arange(len(lengths) + 1, dtype=torch.int32)
    tensors = inputs.query[:, :, 0], key, value, table, lengths
    return partial(paged_attention, *tensors, cu_seqlens_q=offsets, max_seqlen_q=1)


def model(workload: Workload, cache: str, chip: str, kernel: str = "tuned") -> Figure:
    """One key head is run, and its results are checked against the CPU backend's."""
    shape = replace(workload, heads=workload.heads // workload.key_heads, key_heads=1)
    inputs = make_inputs(shape, torch.device("cpu"))
    call = _call_of(inputs, cache, chip)
    launches = checked_launches(call, chip, Share(workload.batch, workload.key_heads), kernel)
    work = inputs.useful_work() * workload.key_heads / (2 if cache.startswith("fp8") else 1)
    return Figure(work, launches, 0)


def _rows_of(workload: Workload, chip: str, arguments: argparse.Namespace) -> None:
    seconds = {}
    for cache in (cache for cache in CACHES if cache in arguments.cache):
        figure = model(workload, cache, chip, arguments.kernel)
        seconds[cache] = figure.seconds
        in_bf16 = seconds.get(cache.removeprefix("fp8 ")) if cache.startswith("fp8") else None
        print_row(
            chip,
            workload.name,
            f"{workload.heads}/{workload.key_heads}, {workload.head_dim}",
            cache,
            " + ".join(f"{sum(launch.seconds.values()) * 1e6:.1f}" for launch in figure.launches),
            f"{figure.rate:.2f}",
            f"{figure.rate / HBM[chip]:.2f}",
            f"{in_bf16 / figure.seconds:.2f}" if in_bf16 else "",
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.modelled.decode", description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=AMD_ARCHITECTURES, default=AMD_ARCHITECTURES)
    parser.add_argument("--workload", nargs="+", choices=BY_NAME, default=BY_NAME)
    parser.add_argument("--cache", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--group", nargs="+", type=int, default=[4], help="heads to a key head")
    parser.add_argument("--head-dim", nargs="+", type=int, default=[128])
    parser.add_argument("--kernel", choices=KERNELS, default="tuned")
    arguments = parser.parse_args()

    names = "Chip", "Workload", "Hq/Hk, D", "Cache", "Launches, µs", "TB/s", "Of HBM", "Of bf16"
    print_heading(*names)
    for chip in arguments.arch:
        for workload in (BY_NAME[name] for name in arguments.workload):
            for dim in arguments.head_dim:
                for group in arguments.group:
                    shape = replace(workload, heads=group * workload.key_heads, head_dim=dim)
                    _rows_of(shape, chip, arguments)


if __name__ == "__main__":
    main()

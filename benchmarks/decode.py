"""Times decode over contiguous, paged and fp8 caches, and writes decode.md, .json and .png."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

import torch_sdpa_rocm

from . import harness, peers
from .forward import compare_on
from .peers import OURS, Runner
from .workloads import WORKLOADS, Inputs, Workload, make_inputs

PAGE_SIZE = 16
SWEEP = [(batch, length) for batch in (1, 8, 64) for length in (1024, 8192, 65536)]
MOST_TOKENS = 2**20
ONE_SEQUENCE = WORKLOADS[-1]


def native_fp8(device: torch.device) -> torch.dtype:
    is_gfx942 = (
        torch.version.hip and "gfx942" in torch.cuda.get_device_properties(device).gcnArchName
    )
    return torch.float8_e4m3fnuz if is_gfx942 else torch.float8_e4m3fn


def paged(dtype: torch.dtype, inputs: Inputs) -> Runner:
    """The pages are shuffled, and each is stored as `[Hk, page_size, D]`."""
    batch, _, keys, _ = inputs.key.shape
    order = torch.randperm(batch * keys // PAGE_SIZE, device=inputs.key.device)
    key, value = (
        tensor.unflatten(2, (-1, PAGE_SIZE))
        .transpose(1, 2)
        .flatten(0, 1)[order]
        .contiguous()
        .to(dtype)
        for tensor in (inputs.key, inputs.value)
    )
    table = order.argsort().view(batch, -1).int()
    call = partial(
        torch_sdpa_rocm.paged_attention, inputs.query, key, value, table, inputs.key_lengths
    )
    return Runner(lambda: call()[0])


def contenders(device: torch.device) -> dict[str, peers.Contender]:
    field = peers.contenders(device)
    field.pop("FlexAttention", None)  # It is far behind at decode, and compiles for each shape.
    ours: dict[str, peers.Contender] = {
        OURS: peers.ours,
        f"{OURS}, paged": partial(paged, torch.bfloat16),
        f"{OURS}, paged fp8": partial(paged, native_fp8(device)),
    }
    return ours | field


def benchmark(
    workload: Workload, field: dict[str, peers.Contender], device: torch.device, rounds: int
) -> dict[str, Any]:
    """K and V hold numbers that fp8 can hold too, so all contenders compute the same."""
    inputs = make_inputs(workload, device)
    for tensor in (inputs.key, inputs.value):
        tensor.copy_(tensor.to(native_fp8(device)))
    return compare_on(inputs, field, device, rounds)


if __name__ == "__main__":
    workloads = [workload for workload in WORKLOADS if workload.decode] + [
        replace(
            ONE_SEQUENCE,
            name=f"b{batch}-{length // 1024}k",
            batch=batch,
            length=length,
            padded=batch > 1,
        )
        for batch, length in SWEEP
        if batch * length <= MOST_TOKENS and (batch, length) != (1, ONE_SEQUENCE.length)
    ]
    harness.main("decode", __doc__, workloads, contenders, benchmark)

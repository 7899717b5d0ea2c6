"""Times decode over contiguous, paged and fp8 caches, and writes decode.md, .json and .png."""

from dataclasses import replace
from functools import partial

import torch

from . import harness
from .comparison import Pass
from .forward import ForwardTask
from .ours import OURS, ours, ours_paged
from .peers import DECODE_PEERS, PEERS, vendor
from .runners import Contender
from .workloads import WORKLOADS, Workload

SWEEP = [(batch, length) for batch in (1, 8, 64) for length in (1024, 8192, 65536)]
MOST_TOKENS = 2**20
ONE_SEQUENCE = WORKLOADS[-1]


def native_fp8(device: torch.device) -> torch.dtype:
    is_gfx942 = (
        vendor(device) == "amd" and "gfx942" in torch.cuda.get_device_properties(device).gcnArchName
    )
    return torch.float8_e4m3fnuz if is_gfx942 else torch.float8_e4m3fn


def contenders(device: torch.device) -> dict[str, Contender]:
    peers = PEERS[vendor(device)] | DECODE_PEERS[vendor(device)]
    peers.pop("FlexAttention", None)  # It is far behind at decode, and compiles for each shape.
    return {
        OURS: ours,
        f"{OURS}, paged": partial(ours_paged, torch.bfloat16),
        f"{OURS}, paged fp8": partial(ours_paged, native_fp8(device)),
        **peers,
    }


def task(workload: Workload, device: torch.device) -> ForwardTask:
    """K and V hold numbers that fp8 can hold too, so all contenders compute the same."""
    forward = ForwardTask(workload, device)
    for tensor in (forward.inputs.key, forward.inputs.value):
        tensor.copy_(tensor.to(native_fp8(device)))
    return forward


DECODE = Pass("decode", task, contenders)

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
    harness.main("decode", __doc__, [(DECODE, workload) for workload in workloads])

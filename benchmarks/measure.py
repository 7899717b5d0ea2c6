"""Timing and memory, done alike for every contender."""

import statistics
import time
from collections.abc import Callable

import torch

import torch_sdpa_rocm

# Larger than any last-level cache.
FLUSH_BYTES = 1 << 30
REST_SECONDS = 0.1
# 10 ms for the host to queue a burst in. Autograd can take longer to launch a call than it runs.
HEAD_START_CYCLES = 20_000_000

Call = Callable[[], object]


def _wall_seconds(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _gpu_seconds(call: Call, flush: torch.Tensor, repeats: int) -> list[float]:
    # Power limits lower the clock after heavy work, so each burst starts from a rested chip.
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    torch.cuda._sleep(HEAD_START_CYCLES)
    events = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        call()
        end.record()
        events.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


def median_seconds(
    calls: dict[str, Call], device: torch.device, rounds: int, repeats: int = 10
) -> dict[str, float]:
    """Contenders take turns, so that drift in the clocks reaches all of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)
    for call in calls.values():
        call()  # The allocator may have to grow.
    for _ in range(rounds):
        for name, call in calls.items():
            if device.type == "cpu":
                samples[name].append(_wall_seconds(call))
            else:
                samples[name] += _gpu_seconds(call, flush, repeats)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def peak_bytes(call: Call) -> int:
    """GPU memory that a call requests, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def host_microseconds(device: torch.device, rounds: int) -> dict[str, float]:
    """Host time of a warm call so small that the GPU keeps up with it."""
    query, key, value = torch.randn(3, 1, 1, 16, 64, dtype=torch.bfloat16, device=device)
    lengths = torch.tensor([16], dtype=torch.int32, device=device)
    calls: dict[str, Call] = {
        "sdpa_rocm": lambda: torch_sdpa_rocm.attention(query, key, value),
        "sdpa_rocm with lengths": lambda: torch_sdpa_rocm.attention(
            query, key, value, key_lengths=lengths, query_lengths=lengths
        ),
        "stock SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(query, key, value),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(4 * rounds):
        for name, call in calls.items():
            call()
            if device.type != "cpu":
                torch.cuda.synchronize()
            samples[name].append(_wall_seconds(call, repeats=200))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in samples.items()}

"""Checking, timing and memory, done alike for every contender."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

import torch_sdpa_rocm
from torch_sdpa_rocm.reference import dense_attention_reference

from .workloads import Inputs

CHECKED_ROWS = 32
# bf16 attention lands near 0.003; a wrong mask or length lands far above.
LARGEST_RELATIVE_ERROR = 0.01
# Larger than any last-level cache.
FLUSH_BYTES = 1 << 30
REST_SECONDS = 0.1
# 10 ms for the host to queue a burst in. Autograd can take longer to launch a call than it runs.
HEAD_START_CYCLES = 20_000_000

Call = Callable[[], object]


def relative_error(inputs: Inputs, output: torch.Tensor) -> float:
    """The worst, against FP64, of the first and last live rows of every batch element."""
    errors = []
    lengths = zip(inputs.query_lengths.tolist(), inputs.key_lengths.tolist(), strict=True)
    for batch, (rows, keys) in enumerate(lengths):
        for first in {0, max(rows - CHECKED_ROWS, 0)}:
            block = (
                slice(batch, batch + 1),
                slice(None),
                slice(first, min(first + CHECKED_ROWS, rows)),
            )
            expected, _ = dense_attention_reference(
                inputs.query[block],
                inputs.key[batch : batch + 1, :, :keys],
                inputs.value[batch : batch + 1, :, :keys],
                is_causal=inputs.workload.causal,
                diagonal_offsets=torch.tensor([first]),
            )
            errors.append((output[block] - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())


def _sample(inputs: Inputs, tensor: torch.Tensor) -> torch.Tensor:
    """The live rows of the shortest sequence, in the first key head or the heads that share it."""
    batch = int(inputs.key_lengths.argmin())
    heads = tensor.shape[1] // inputs.workload.key_heads
    return tensor[batch : batch + 1, :heads, : int(inputs.key_lengths[batch])].detach()


def sampled_gradients(inputs: Inputs, grad_output: torch.Tensor) -> Sequence[torch.Tensor]:
    tensors = inputs.query, inputs.key, inputs.value
    query, key, value = leaves = [_sample(inputs, t).double().requires_grad_() for t in tensors]
    output, _ = dense_attention_reference(query, key, value, is_causal=inputs.workload.causal)
    return torch.autograd.grad(output, leaves, _sample(inputs, grad_output).double())


def gradient_error(
    inputs: Inputs, gradients: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> float:
    pairs = zip(gradients, expected, strict=True)
    return float(torch.stack([(_sample(inputs, a) - b).norm() / b.norm() for a, b in pairs]).max())


def _wall_seconds(call: Call, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _gpu_seconds(call: Call, flush: torch.Tensor, repeats: int) -> list[float]:
    # Power limits lower the clock after heavy work, so each burst starts from a rested chip.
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

"""Times whole transformers models on padded batches, and writes models.md and .json."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from torch_sdpa_rocm import integrations

from . import harness, report
from .workloads import padded_lengths

IMPLEMENTATIONS = ("sdpa_rocm", "sdpa")
DECODED_TOKENS = 16
# Rounding in 32 bf16 layers moves the logits by a few percent; a wrong mask moves them wholly.
LARGEST_DISAGREEMENT = 0.15

Step = Callable[[], object]


def _llama(width: int, hidden: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return {"model_type": "llama", "vocab_size": 128256, **sizes, **heads}


BERT_BASE = {"model_type": "bert"}
LLAMA_1B = _llama(2048, 8192, 16)
LLAMA_8B = _llama(4096, 14336, 32)


@dataclass(frozen=True)
class Job:
    name: str
    config: dict[str, Any]
    task: str
    batch: int
    length: int

    def shrunk(self) -> "Job":
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 8, "vocab_size": 99}
        return replace(self, config=self.config | sizes | heads, batch=3, length=32)


JOBS = (
    Job("bert-base-training", BERT_BASE, "training", 64, 512),
    Job("llama-1b-prefill", LLAMA_1B, "prefill", 8, 4096),
    Job("llama-1b-decode", LLAMA_1B, "decode", 8, 4096),
    Job("llama-8b-prefill", LLAMA_8B, "prefill", 8, 4096),
    Job("llama-8b-decode", LLAMA_8B, "decode", 8, 4096),
)


def _training(model: Any, tokens: Tensor, mask: Tensor) -> tuple[Step, Tensor]:
    """fp32 weights, bf16 autocast and the model's own dropout of 0.1."""
    autocast = torch.autocast(tokens.device.type, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    labels = tokens.masked_fill(mask == 0, -100)

    def step() -> None:
        with autocast:
            loss = model(tokens, mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad(), autocast:
        logits = model.eval()(tokens, mask).logits[:, 0].clone()
    model.train()
    return step, logits


def _prefill(model: Any, tokens: Tensor, mask: Tensor) -> tuple[Callable[[], Any], Tensor]:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    step = torch.no_grad()(lambda: model(tokens, mask, positions, logits_to_keep=1))
    return step, step().logits


def _decode(model: Any, tokens: Tensor, mask: Tensor) -> tuple[Step, Tensor]:
    cache = _prefill(model, tokens, mask)[0]().past_key_values

    @torch.no_grad()
    def step() -> Tensor:
        for index in range(DECODED_TOKENS):
            longer = torch.nn.functional.pad(mask, (0, index + 1), value=1)
            positions = longer.sum(1, keepdim=True) - 1
            logits = model(tokens[:, index, None], longer, positions, cache).logits
        cache.crop(-DECODED_TOKENS)
        return logits

    return step, step()


TASKS = {"training": _training, "prefill": _prefill, "decode": _decode}


def _seconds(step: Step, device: torch.device) -> float:
    """On the host's clock, since the host is part of a model's time."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def _peak_bytes(task: Callable[[], tuple[Step, Tensor]]) -> int:
    """All that the job holds at its peak: weights, optimizer state and cache too."""
    step, _ = task()
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def benchmark(job: Job, device: torch.device, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    is_training = job.task == "training"
    with device:
        kind = AutoModelForMaskedLM if is_training else AutoModelForCausalLM
        dtype = torch.float32 if is_training else torch.bfloat16
        model = kind.from_config(AutoConfig.for_model(**job.config), dtype=dtype).eval()
        tokens = torch.randint(model.config.vocab_size, (job.batch, job.length))
        mask = (torch.arange(job.length) < padded_lengths(job.batch, job.length)[:, None]).long()
    mask = mask if is_training else mask.flip(1)

    def task() -> tuple[Step, Tensor]:
        return TASKS[job.task](model, tokens, mask)

    peaks, steps, logits = {}, {}, []
    if device.type != "cpu":
        for name in IMPLEMENTATIONS:
            model.set_attn_implementation(name)
            peaks[name] = _peak_bytes(task)
    for name in IMPLEMENTATIONS:
        model.set_attn_implementation(name)
        steps[name], result = task()
        logits.append(result.float())
    disagreement = float((logits[0] - logits[1]).norm() / logits[1].norm())
    if not disagreement <= LARGEST_DISAGREEMENT:
        raise RuntimeError(f"{job.name}: wrong result, the logits differ by {disagreement:.3g}")

    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            model.set_attn_implementation(name)
            samples[name].append(_seconds(step, device))
    count = DECODED_TOKENS if job.task == "decode" else 1
    seconds = {name: statistics.median(times) / count for name, times in samples.items()}
    return {"name": job.name, "seconds": seconds, "peak_bytes": peaks, "disagreement": disagreement}


def main() -> None:
    parser = harness.make_parser("models", __doc__, [job.name for job in JOBS])
    arguments, device = harness.parse(parser)
    integrations.transformers.register()
    results = harness.heading("models", device, IMPLEMENTATIONS)
    for job in JOBS:
        if job.name in arguments.workload:
            print(job.name, file=sys.stderr, flush=True)
            shape = job.shrunk() if arguments.dry_run else job
            results["workloads"].append(benchmark(shape, device, arguments.rounds))
            harness.save(results, arguments.output)
    report.write(results, arguments.output)


if __name__ == "__main__":
    main()

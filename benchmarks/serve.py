"""Times the steps of a server over shuffled pages, and writes serve.md and serve.json."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from . import harness, measure
from .comparison import Pass
from .decode import native_fp8, task
from .ours import OURS, ours_on_a_step
from .peers import SERVING_PEERS, vendor
from .runners import Contender
from .workloads import Workload

_CHUNKS = Workload(
    "serve-chunk-1k", 4, 32, 8, 8192, 128, causal=True, queries=1024, given_as="pages"
)
_MLA = replace(
    _CHUNKS,
    batch=64,
    key_heads=1,
    head_dim=576,
    value_dim=512,
    queries=1,
    page_size=64,
    latent=True,
)
STEPS = (
    _CHUNKS,
    replace(_CHUNKS, name="serve-mixed", batch=66, padded=True, single_tokens=64),
    replace(_CHUNKS, name="serve-tokens", batch=32, padded=True, queries=1),
    replace(_MLA, name="serve-mla-16", heads=16),
    replace(_MLA, name="serve-mla-128", heads=128),
)


def contenders(device: torch.device) -> dict[str, Contender]:
    return {
        OURS: partial(ours_on_a_step, torch.bfloat16),
        f"{OURS}, fp8": partial(ours_on_a_step, native_fp8(device)),
        **SERVING_PEERS[vendor(device)],
    }


def copy_rate(device: torch.device, rounds: int) -> dict[str, Any]:
    """Counting the bytes read and the bytes written."""
    source = torch.randn(2**20 if device.type == "cpu" else 2**28, device=device)
    calls: dict[str, measure.Call] = {"copy": partial(torch.empty_like(source).copy_, source)}
    seconds = measure.median_seconds(calls, device, rounds)["copy"]
    return {"copy_rate": 2 * source.nbytes / seconds / 1e12}


SERVE = Pass("serve", task, contenders)

if __name__ == "__main__":
    harness.main("serve", __doc__, [(SERVE, step) for step in STEPS], copy_rate)

"""Times both passes over many shapes beside their peers, and writes sweep.md and sweep.json."""

from dataclasses import replace

import torch

from . import harness
from .backward import BACKWARD
from .forward import FORWARD
from .workloads import PREFILL, Workload

TOKENS = 32768
WIDTH = 2048  # of all heads together
LENGTHS = {"256": 256, "2k": 2048, "32k": 32768}
_DENSE, _, _ENCODER, _PADDED, _PADDED_CAUSAL = PREFILL

SWEEP = (
    *(
        Workload(
            f"d{dim}-{label}" + "-causal" * causal,
            TOKENS // length,
            WIDTH // dim,
            WIDTH // dim,
            length,
            dim,
            causal=causal,
        )
        for dim in (64, 128, 256)
        for label, length in LENGTHS.items()
        for causal in (False, True)
    ),
    *(replace(w, name=f"{w.name}-fp16", dtype=torch.float16) for w in (_DENSE, _ENCODER)),
    *(replace(w, name=f"{w.name}-bhsd", heads_first=True) for w in (_DENSE, _PADDED_CAUSAL)),
    *(
        replace(_PADDED, name=f"pad-2k-{lengths}", lengths=lengths)
        for lengths in ("long-tail", "one-long", "nearly-full")
    ),
    replace(_PADDED, name="pad-2k-d256", heads=8, key_heads=8, head_dim=256),
)

if __name__ == "__main__":
    harness.main("sweep", __doc__, [(timed, w) for w in SWEEP for timed in (FORWARD, BACKWARD)])

"""Times both passes over many shapes beside their peers, and writes sweep.md and sweep.json."""

import sys
from dataclasses import replace

import torch

from . import backward, forward, harness, report
from .backward_peers import backward_contenders
from .peers import contenders
from .workloads import WORKLOADS, Workload

TOKENS = 32768
WIDTH = 2048  # of all heads together
LENGTHS = {"256": 256, "2k": 2048, "32k": 32768}
_DENSE, _, _ENCODER, _PADDED, _PADDED_CAUSAL = WORKLOADS[:5]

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


def main() -> None:
    names = [workload.name for workload in SWEEP]
    arguments, device = harness.parse_command_line("sweep", __doc__, names)
    forwards, backwards = contenders(device), backward_contenders(device)
    results = harness.heading("sweep", device, list(forwards))
    for workload in SWEEP:
        if workload.name in arguments.workload:
            print(workload.name, file=sys.stderr, flush=True)
            shape = workload.shrunk() if arguments.dry_run else workload
            passes = {
                "forward": forward.benchmark(shape, forwards, device, arguments.rounds),
                "backward": backward.benchmark(shape, backwards, device, arguments.rounds),
            }
            results["workloads"].append({"name": workload.name, "passes": passes})
    harness.write(results, report.sweep_table(results), arguments.output)


if __name__ == "__main__":
    main()

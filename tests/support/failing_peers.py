"""A benchmark whose contenders go wrong in each way that a run must outlive."""

import os
import signal

from benchmarks import harness
from benchmarks.comparison import Pass
from benchmarks.forward import ForwardTask
from benchmarks.ours import OURS, ours
from benchmarks.workloads import PREFILL


def task(workload, device):
    if workload.name == "dense-4k":
        raise ValueError("no inputs")
    return ForwardTask(workload, device)


def crashes(inputs):
    os.kill(os.getpid(), signal.SIGKILL)


def raises(inputs):
    raise RuntimeError("refused\nat length")


def contenders(device):
    return {OURS: ours, "raises": raises, "crashes": crashes, "sound": ours}


if __name__ == "__main__":
    harness.main("forward", __doc__, [(Pass("forward", task, contenders), w) for w in PREFILL[:2]])

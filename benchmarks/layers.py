"""Times the attention layers of real models beside the peers, and writes layers.md and .json."""

from dataclasses import replace

from . import harness
from .backward import BACKWARD
from .forward import FORWARD
from .workloads import PREFILL, Workload

_, _, _ENCODER, _PADDED, _PADDED_CAUSAL = PREFILL
LAYERS = (
    replace(_ENCODER, name="model-dropout", dropout=0.1),
    Workload("model-bias", 16, 12, 12, 1024, 64, padded=True, bias=True),
    Workload("model-softcap-256", 4, 16, 8, 4096, 256, causal=True, softcap=50.0),
    Workload("model-window-sinks", 4, 64, 8, 4096, 64, causal=True, window_left=127, sinks=True),
    Workload("model-vision-72", 32, 16, 16, 1024, 72),
    Workload("model-96", 4, 32, 32, 4096, 96, causal=True),
    Workload("model-192-128", 2, 32, 32, 4096, 192, causal=True, value_dim=128),
    Workload("model-cross-77", 8, 20, 20, 77, 64, queries=4096),
    Workload("model-short-128", 256, 12, 12, 128, 64, padded=True),
    replace(_PADDED, name="model-key-mask", queries=_PADDED.length, given_as="mask"),
    replace(_PADDED_CAUSAL, name="model-dense-mask", given_as="mask"),
    replace(_PADDED_CAUSAL, name="model-dense-mask-rows", given_as="mask", masks_rows=True),
    replace(_PADDED_CAUSAL, name="model-packed", batch=16, given_as="packed"),
)
JOBS = [(timed, layer) for layer in LAYERS for timed in (FORWARD, BACKWARD)]

if __name__ == "__main__":
    harness.main("layers", __doc__, JOBS)

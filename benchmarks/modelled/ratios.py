"""What a head size or a feature costs: our rate with it, as a share of our rate without."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..layers import LAYERS
from ..workloads import Workload


class Ratio(NamedTuple):
    workload: Workload
    baseline: Workload


def _layer(name: str, **changes: Any) -> Workload:
    return replace(next(layer for layer in LAYERS if layer.name == name), **changes)


def _against(workload: Workload, **changes: Any) -> Ratio:
    return Ratio(workload, replace(workload, **changes))


_CAUSAL_128 = _layer("model-96", head_dim=128)
RATIOS = {
    "d72": _against(_layer("model-vision-72"), head_dim=128),
    "d96": _against(_layer("model-96"), head_dim=128),
    "d192-128": _against(_layer("model-192-128"), head_dim=128),
    "d256": _against(_layer("model-softcap-256", softcap=None), head_dim=128),
    "softcap-256": _against(_layer("model-softcap-256"), softcap=None),
    "softcap-128": _against(replace(_CAUSAL_128, softcap=50.0), softcap=None),
    "alibi": _against(replace(_CAUSAL_128, alibi=True), alibi=False),
    "sinks": _against(_layer("model-window-sinks"), sinks=False),
    "bias": _against(_layer("model-bias"), bias=False),
    "dropout": _against(_layer("model-dropout"), dropout=0.0),
    "key-mask": _against(_layer("model-key-mask"), given_as="lengths"),
    "dense-mask": _against(_layer("model-dense-mask-rows"), given_as="lengths"),
}

"""The rows of the table: a model, its task and batch, and the two contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from . import networks, tasks
from .contenders import AGAINST_FLASH, AGAINST_SDPA, AGAINST_STOCK, Pair
from .networks import Scale
from .tasks import Task


@dataclass(frozen=True)
class Job:
    contenders: Pair
    build: Callable[[Scale], Task]
    is_compiled: bool = False


def _batch(scale: Scale, batch: int, length: int) -> tuple[int, int]:
    return (3, 32) if scale == "tiny" else (batch, length)


def _bert(scale: Scale) -> Task:
    return tasks.masked_training(networks.bert_model(scale), *_batch(scale, 64, 512))


def _llama(
    contenders: Pair,
    widths: str,
    layers: int,
    task: Callable[..., Task],
    batch: int,
    length: int,
    **options: bool,
) -> Job:
    def build(scale: Scale) -> Task:
        model = networks.llama_model(scale, widths, layers, torch.bfloat16)
        return task(model, *_batch(scale, batch, length), **options)

    return Job(contenders, build, options.get("compiled", False))


def _network(name: str, task: Callable[[networks.Network], Task], batch: int, size: int) -> Job:
    def build(scale: Scale) -> Task:
        if scale == "tiny":
            return task(networks.tiny(name))
        return task(networks.NETWORKS[name][0](scale, batch, size, torch.bfloat16))

    return Job(AGAINST_STOCK, build)


_padded = partial(_llama, AGAINST_SDPA)
_compiled = partial(_llama, AGAINST_SDPA, compiled=True)
_packed = partial(_llama, AGAINST_FLASH)
_enabled = partial(_llama, AGAINST_STOCK, "1b", 16)

JOBS = {
    "bert-base-training": Job(AGAINST_SDPA, _bert),
    "llama-1b-prefill": _padded("1b", 16, tasks.prefill, 8, 4096),
    "llama-1b-decode": _padded("1b", 16, tasks.decode, 8, 4096),
    "llama-8b-prefill": _padded("8b", 32, tasks.prefill, 8, 4096),
    "llama-8b-decode": _padded("8b", 32, tasks.decode, 8, 4096),
    "packed-llama-1b-training": _packed("1b", 16, tasks.packed_training, 12, 4096),
    "packed-llama-1b-short-training": _packed("1b", 16, tasks.packed_training, 48, 1024),
    "packed-llama-8b-8-layers-training": _packed("8b", 8, tasks.packed_training, 12, 4096),
    "compiled-llama-1b-8-layers-training": _compiled("1b", 8, tasks.causal_training, 8, 4096),
    "compiled-llama-1b-prefill": _compiled("1b", 16, tasks.prefill, 8, 4096),
    "enable-encoder-training": _network("encoder", tasks.regression, 64, 512),
    "enable-encoder-inference": _network("encoder", tasks.inference, 64, 512),
    "enable-unet-training": _network("unet", tasks.regression, 8, 64),
    "enable-unet-inference": _network("unet", tasks.inference, 8, 64),
    "enable-dit-training": _network("dit", tasks.regression, 32, 32),
    "enable-dit-inference": _network("dit", tasks.inference, 32, 32),
    "enable-vae-training": _network("vae", tasks.regression, 8, 256),
    "enable-vae-inference": _network("vae", tasks.inference, 4, 512),
    "enable-vit-training": _network("vit", tasks.regression, 128, 224),
    "enable-vit-inference": _network("vit", tasks.inference, 256, 224),
    "enable-llama-1b-training": _enabled(tasks.causal_training, 4, 2048),
    "enable-llama-1b-prefill": _enabled(tasks.prefill, 8, 4096),
    "enable-llama-1b-decode": _enabled(tasks.decode, 8, 4096),
    # With no mask, stock SDPA has its fastest kernels.
    "enable-llama-1b-unpadded-training": _enabled(tasks.causal_training, 2, 4096, padded=False),
    "enable-llama-1b-unpadded-prefill": _enabled(tasks.prefill, 4, 4096, padded=False),
}

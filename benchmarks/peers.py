"""Who takes part on each kind of device."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend

from .aiter_peers import aiter_flash, aiter_paged, aiter_unified
from .cudnn_peer import cudnn_given_lengths
from .flash_peers import flash_3, flash_3_on_a_cache, flash_4, flash_4_in_place, flash_4_paged
from .ours import OURS, ours
from .pytorch_peers import flex, packed_flash, stock_sdpa
from .runners import Contender

AOTRITON = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
PEERS: dict[str, dict[str, Contender]] = {
    "cpu": {"SDPA": partial(stock_sdpa, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])},
    "amd": {
        "SDPA on AOTriton": partial(stock_sdpa, AOTRITON),
        "FlexAttention": flex,
        "AOTriton, packed": packed_flash,
        "AITER, packed": aiter_flash,
    },
    "nvidia": {
        "SDPA on cuDNN": partial(stock_sdpa, [SDPBackend.CUDNN_ATTENTION]),
        "cuDNN given lengths": cudnn_given_lengths,
        "FlexAttention": flex,
        "FlashAttention-2, packed": packed_flash,
        "FlashAttention-3, packed": flash_3,
        "FlashAttention-4, packed": flash_4,
        "FlashAttention-4, in place": flash_4_in_place,
    },
}
DECODE_PEERS: dict[str, dict[str, Contender]] = {
    "cpu": {},
    "amd": {"AITER, paged": aiter_paged, "AITER's Triton, paged": aiter_unified},
    "nvidia": {"FlashAttention-3, in place": flash_3_on_a_cache},
}
SERVING_PEERS: dict[str, dict[str, Contender]] = {
    "cpu": {},
    "amd": {"AITER's Triton, paged": aiter_unified},
    # FlashAttention-3's wheel is built without pages, so it gets the keys end to end.
    "nvidia": {"FlashAttention-4, paged": flash_4_paged, "FlashAttention-3, no pages": flash_3},
}


def vendor(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "amd" if torch.version.hip else "nvidia"


def contenders(device: torch.device) -> dict[str, Contender]:
    return {OURS: ours, **PEERS[vendor(device)]}

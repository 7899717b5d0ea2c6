"""What the models of decode and of MLA share."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing._trial_calls import TORCH_DTYPES
from torch_sdpa_rocm.testing._whole_chip import Modelled, Share, model_call

from ..accuracy import LARGEST_RELATIVE_ERROR
from . import contenders

HBM = {"gfx942": 4.177, "gfx950": 6.3, "gfx1250": 18.5}  # TB/s, as in csrc/emulator/model/rates.h
KERNELS = {"tuned": contenders.ours, "plain": contenders.portable}


def native_fp8(chip: str) -> torch.dtype:
    return TORCH_DTYPES[str(find_chip(chip).native_fp8)]


def checked_launches(
    call: Callable[[], tuple[Tensor, Tensor]], chip: str, share: Share, kernel: str
) -> list[Modelled]:
    """Raises unless the output is that of the CPU backend."""
    results: list[Tensor] = []
    with KERNELS[kernel](chip):
        launches = model_call(chip, share, lambda: results.extend(call()))
    expected = call()[0].float()
    if not (error := (results[0] - expected).norm() / expected.norm()) <= LARGEST_RELATIVE_ERROR:
        raise RuntimeError(f"wrong result on {chip}, off by {error:.3g}")
    return launches

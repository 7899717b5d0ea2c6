"""Times the emulator itself, on the CPU. This says nothing about the speed of a chip."""

import timeit
from functools import partial

import torch

from torch_sdpa_rocm import attention
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate


def main() -> None:
    call = partial(attention, *torch.randn(3, 1, 1, 512, 128, dtype=torch.bfloat16))
    print("Seconds to emulate B 1, H 1, S 512, D 128 in bf16, once loaded (median of 5):")
    for arch in AMD_ARCHITECTURES:
        for wave_order in ("lockstep", "to_barrier"):
            with emulate(arch, wave_order=wave_order):
                call()
                seconds = sorted(timeit.repeat(call, number=1, repeat=5))[2]
            print(f"{arch:<8} {wave_order:<11} {seconds:.3f}")


if __name__ == "__main__":
    main()

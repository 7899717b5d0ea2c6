"""What each chip has. Other code asks for these capabilities, and never for a chip's name."""

import re
from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Chip:
    architecture: str
    tile_table: str
    wave_size: int
    shared_bytes: int  # LDS or shared memory that one workgroup may use
    matrix: str  # its instruction: "mfma", "wmma" or "mma"
    matrix_version: int = 0
    matrix_shape: tuple[int, int, int] = (16, 8, 16)  # for 16-bit operands
    # From memory to LDS: "none" (through registers), "direct", or "tensor" (whole clipped tiles)
    async_copies: str = "none"
    transposes_reads: bool = False  # of 16-bit elements from LDS, at no cost
    transposes_bytes: bool = False  # likewise
    rounds_to_bf16: bool = True  # in one instruction
    native_fp8: str | None = "e4m3fn"  # the format that an instruction widens
    # The first release to use that instruction. Earlier ones widen NaN to bf16's 480.
    fp8_triton: tuple[int, int] = (3, 6)
    interleaves_residual: bool = False  # see common/residual.py
    oldest_triton: tuple[int, int] = (3, 6)
    # The release whose builds by AMD abort on some pipelined loops, and get others wrong
    # (ROCm/aiter PR 4163).
    faulty_amd_triton: tuple[int, int] | None = None

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")


# fmt: off
CHIPS = (
    Chip("gfx942",  "gfx942",  64,  64 * KIB, "mfma", 3, (32, 32,  8),
         rounds_to_bf16=False, native_fp8="e4m3fnuz"),
    Chip("gfx950",  "gfx950",  64, 160 * KIB, "mfma", 4, (32, 32, 16), "direct",
         transposes_reads=True, fp8_triton=(3, 7), faulty_amd_triton=(3, 7)),
    Chip("gfx1250", "gfx1250", 32, 320 * KIB, "wmma", 3, (16, 16, 32), "tensor",
         transposes_reads=True, transposes_bytes=True, fp8_triton=(3, 8), oldest_triton=(3, 7)),
    Chip("sm_90",   "sm_90",   32, 227 * KIB, "mma", interleaves_residual=True),
)
# fmt: on
# Every other NVIDIA GPU from this one on, with the least shared memory that any of them has.
OLDEST_NVIDIA = Chip("sm_80", "sm_80", 32, 99 * KIB, "mma", native_fp8=None)
AMD_ARCHITECTURES = tuple(chip.architecture for chip in CHIPS if chip.is_amd)


def find_chip(architecture: str) -> Chip:
    for chip in CHIPS:
        if chip.architecture == architecture:
            return chip
    nvidia = re.fullmatch(r"sm_(\d+)", architecture)
    if nvidia and int(nvidia[1]) >= int(OLDEST_NVIDIA.architecture.removeprefix("sm_")):
        return replace(OLDEST_NVIDIA, architecture=architecture)
    raise ValueError(
        f"there are no kernels for {architecture!r}; the architectures are "
        f"{', '.join(AMD_ARCHITECTURES)}, and NVIDIA's {OLDEST_NVIDIA.architecture} and later"
    )

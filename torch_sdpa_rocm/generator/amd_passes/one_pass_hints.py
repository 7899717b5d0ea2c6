"""What the tuned AMD backward kernel has to tell LLVM, and Gluon has no words for."""

import re

from ...kernels.constants import Constants
from .interleaving import ROLES, Pace, interleaved
from .llvm_ir import UNPACKED, expect, finished, with_names

# By the version of the matrix instruction. These are the fastest on the cycle model.
PACES = {
    ("mfma", 3): Pace(gap=2, result=2, read=6, cover=4),
    ("mfma", 4): Pace(gap=3, result=1, read=3, cover=2),
    ("wmma", 3): Pace(gap=4, result=3, read=4, cover=2, linger=1),
}
# A wave that has its SIMD to itself must hide all of a read's latency, and a step's stores all
# follow its last barrier.
PACES_OF_WIDE = {
    ("mfma", 3): Pace(gap=2, result=3, read=5, cover=10),
    ("mfma", 4): Pace(gap=2, result=3, read=7, cover=16),
    ("wmma", 3): Pace(gap=3, result=2, read=8, cover=12),
}


def _with_stores_of_high_halves(llvm_ir: str) -> str:
    """LDS takes the high half of a register for nothing, but LLVM sees that only in scalar code."""
    shifts = dict(re.findall(r"(%\d+) = lshr <2 x i32> (%\d+), splat \(i32 16\)", llvm_ir))
    pairs = dict(re.findall(r"(%\d+) = trunc nuw <2 x i32> (%\d+) to <2 x i16>", llvm_ir))

    def scalar(found: re.Match[str]) -> str:
        name, pair, index = found.groups()
        if (words := shifts.get(pairs.get(pair, ""))) is None:
            return found[0]
        return (
            f"%word{name} = extractelement <2 x i32> {words}, {index}\n"
            f"  %high{name} = lshr i32 %word{name}, 16\n"
            f"  %{name} = trunc i32 %high{name} to i16"
        )

    return re.sub(r"%(\d+) = extractelement <2 x i16> (%\d+), (i\d+ \d)", scalar, llvm_ir)


def _interleaved_block(block: str, pace: Pace) -> str:
    label, *lines, branch = block.split("\n")
    phis = [line for line in lines if " = phi " in line]
    return "\n".join([label, *phis, *interleaved(lines[len(phis) :], pace), branch])


def with_hints(llvm_ir: str, C: Constants) -> str:
    pace = (PACES if C.writes_dq else PACES_OF_WIDE)[C.chip.matrix, C.chip.matrix_version]
    blocks = with_names(_with_stores_of_high_halves(llvm_ir)).split("\n\n")
    places = [n for n, block in enumerate(blocks) if re.search(f"call .*{ROLES['product']}", block)]
    expect(places, "a block of matrix products")
    for place in places:
        blocks[place] = _interleaved_block(blocks[place], pace)
    return finished("\n\n".join(blocks), UNPACKED | {"amdgpu-sched-strategy": None})

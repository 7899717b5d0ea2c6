"""What the tuned AMD forward kernel has to tell LLVM, and Gluon has no words for.

They steer scheduling and register allocation. LLVM still guards every hazard itself. Each rewrite
checks what it found, so IR that it was not written for fails the build.
"""

import re

import triton

from ...kernels.constants import Constants
from ..installed_triton import triton_version
from .interleaving import ROLES, Pace, interleaved
from .llvm_ir import UNPACKED, expect, with_attributes, with_names

# LLVM's classes of instructions, for `sched.group.barrier`.
SCALAR, MATRIX, LDS_READ, TRANSCENDENTAL = 0x4, 0x8, 0x100, 0x400
GROUP = "llvm.amdgcn.sched.group.barrier"
REGION_END = re.compile(r"^(?=.*call void @llvm\.amdgcn\.sched\.barrier|  br )", re.MULTILINE)
READ, COPY, PRODUCT, EXPONENTIAL = (
    re.compile(f"^  .*(?:{ROLES[role]})", re.MULTILINE)
    for role in ("read", "fetch", "product", "exponential")
)
PACE = Pace(gap=3, result=1, read=5, cover=3)  # the fastest on the cycle model
PACE_OF_WIDE = Pace(gap=3, result=1, read=2, cover=1)  # Earlier reads would spill.
LATE, ALONE = 3, 4  # as in kernels/amd/fwd_pingpong.py
PACES_ALONE = {
    ("mfma", 3): Pace(gap=6, result=1, read=4, cover=1),
    ("mfma", 4): Pace(gap=5, result=1, read=4, cover=1),
    ("wmma", 3): Pace(gap=4, result=3, read=12, cover=2),
}


def _share(total: int, steps: int, step: int) -> int:
    return total * (step + 1) // steps - total * step // steps


def _groups(region: str) -> list[tuple[int, int]]:
    """LLVM puts LDS reads in one burst or just before their use, and either stalls the wave."""
    reads, products, exponentials = (len(p.findall(region)) for p in (READ, PRODUCT, EXPONENTIAL))
    if exponentials >= reads > 0:
        return [(TRANSCENDENTAL, exponentials // reads), (LDS_READ, 1)] * reads
    if not (reads and products):
        return []
    # The first quarter of the products hides the copies, and the last eighth a read's latency.
    lead, tail = products // 4, products // 8
    groups, gaps = [(MATRIX, 1), (SCALAR, 7)] * lead, products - lead - tail
    for step in range(gaps):
        count = _share(reads, gaps, step)
        groups += [(MATRIX, 1), (LDS_READ, count)] if count else [(MATRIX, 1)]
    return groups + [(MATRIX, 1)] * tail


def _without_order_barriers(llvm_ir: str) -> str:
    """Triton 3.9 keeps a stage's memory instructions in order, which would undo the groups."""
    llvm_ir, count = re.subn(r".*call void @llvm\.amdgcn\.sched\.barrier\(i32 1\).*\n", "", llvm_ir)
    expect(count or triton_version() < (3, 9), "the barriers that order a stage's memory accesses")
    masks = set(re.findall(r"call void @llvm\.amdgcn\.sched\.barrier\(i32 (\d+)", llvm_ir))
    expect(masks == {"0"}, "full scheduling barriers, and no others, between the stages")
    return llvm_ir


def _without_barrier(stage: str) -> str:
    """Triton parts a ring's read from its refill, though they take different buffers."""
    expect(stage.count("@llvm.amdgcn.s.barrier(") == 1, "one barrier among the products")
    return re.sub(r"^  (fence |.*@llvm\.amdgcn\.s\.barrier\().*\n", "", stage, flags=re.MULTILINE)


def _scheduled(llvm_ir: str, C: Constants) -> str:
    chip = C.chip
    regions = REGION_END.split(llvm_ir)
    # Each stage ends by setting the priority of the other.
    weighs = [r for r in regions if "setprio(i16 1)" in r]
    multiplies = [r for r in regions if "setprio(i16 0)" in r and PRODUCT.search(r)]
    expect(len(weighs) == 1, "one stage that weighs")
    expect(len(multiplies) == 1, "one stage of matrix products")
    expect(READ.search(multiplies[0]), "LDS reads among the products")
    expect(COPY.search(multiplies[0]) or chip.async_copies == "tensor", "copies among the products")

    pace = PACE_OF_WIDE if C.value_dim > 160 else PACE
    if C.loops == ALONE:
        pace = PACES_ALONE[chip.matrix, chip.matrix_version]

    def hinted(region: str) -> str:
        multiplies_here = region is multiplies[0]
        if multiplies_here and C.loops >= LATE:
            region = _without_barrier(region)
        # Between WMMAs, LLVM's own scheduler does better with the groups than with a fixed order.
        if multiplies_here and (chip.matrix == "mfma" or C.loops == ALONE):
            first, *lines, last = region.splitlines()
            return "\n".join([first, *interleaved(lines, pace), last, ""])
        calls = (f"  call void @{GROUP}(i32 {k}, i32 {n}, i32 0)\n" for k, n in _groups(region))
        return region + "".join(calls)

    return "".join(map(hinted, regions)) + f"\ndeclare void @{GROUP}(i32, i32, i32)\n"


def _attributes(llvm_ir: str, C: Constants) -> dict[str, str | None]:
    chip, attributes = C.chip, dict(UNPACKED)
    if C.loops != ALONE:  # Accumulator registers would only add moves.
        attributes["amdgpu-agpr-alloc"] = "0"
    if (chip.matrix, triton_version()) == ("wmma", (3, 8)):  # Its scheduler would spill.
        is_off = getattr(triton.knobs.amd, "use_coexec_scheduler", None) is False
        expect('"coexec"' in llvm_ir or is_off, "the choice of the coexec scheduler")
        attributes["amdgpu-sched-strategy"] = None
    if chip.matrix == "mfma":  # Else each operand of a maximum would first be made a quiet NaN.
        attributes["amdgpu-ieee"] = "false"
    return attributes


def with_hints(llvm_ir: str, C: Constants) -> str:
    # A Triton that gives up on the stages says nothing, and leaves the barriers out of step.
    expect("llvm.amdgcn.s.setprio" in llvm_ir, "a loop that is split into stages")
    if C.chip.async_copies == "tensor":
        waits = sorted(re.findall(r"call .*wait\.tensorcnt\(i16 (\d+)", llvm_ir))
        expect(waits == ["0", "2", "2"], "the kernel's own counts in its waits for copies")
    llvm_ir = _scheduled(with_names(_without_order_barriers(llvm_ir)), C)
    return with_attributes(llvm_ir, _attributes(llvm_ir, C))

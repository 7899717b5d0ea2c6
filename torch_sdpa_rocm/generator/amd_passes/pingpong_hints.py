"""What the tuned AMD forward kernel has to tell LLVM, and Gluon has no words for.

They give it a ballot, and steer scheduling and register allocation. LLVM still guards every hazard
itself. Each rewrite checks what it found, so IR that it was not written for fails the build.
"""

import re
from dataclasses import replace

import triton

from ...kernels.constants import ALONE, EARLY, Constants
from ..installed_triton import triton_version
from .interleaving import ROLES, Pace, interleaved
from .llvm_ir import UNPACKED, expect, finished, with_names

REGION_END = re.compile(r"^(?=.*call void @llvm\.amdgcn\.sched\.barrier|  br )", re.MULTILINE)
READ, COPY, PRODUCT = (
    re.compile(f"^  .*(?:{ROLES[role]})", re.MULTILINE) for role in ("read", "fetch", "product")
)
VOTE = re.compile(r"^  .* call i1 @sdpa_vote\(i1 (%[^)]+)\).*\n", re.MULTILINE)
TALLY = re.compile(r"^  (%\S+) = .*call i1 @sdpa_tally\(.*", re.MULTILINE)
# One counter covers scalar loads and LDS, so the first wait for an operand would be for them all.
AWAIT_LOOKUP = "  call void @llvm.amdgcn.s.waitcnt(i32 49279)"  # lgkmcnt(0)


def _pace(C: Constants) -> Pace:
    """The fastest on the cycle model."""
    if C.chip.matrix == "wmma":
        return Pace(gap=3, result=2, read=10, cover=2, linger=1)
    if C.loops == ALONE:
        return Pace(gap=6, result=1, read=6, cover=1)
    if C.value_dim > 160:  # Earlier reads would spill.
        return Pace(gap=3, result=1, read=2, cover=1)
    if C.tile_keys == 32 and C.value_dim <= 64:  # On Triton 3.7, so would these.
        return Pace(gap=3, result=1, read=4, cover=3)
    return Pace(gap=3, result=1, read=5, cover=3)


def _without_order_barriers(llvm_ir: str) -> str:
    """Triton 3.9 keeps a stage's memory instructions in order, which would undo ours."""
    llvm_ir, count = re.subn(r".*call void @llvm\.amdgcn\.sched\.barrier\(i32 1\).*\n", "", llvm_ir)
    expect(count or triton_version() < (3, 9), "the barriers that order a stage's memory accesses")
    masks = set(re.findall(r"call void @llvm\.amdgcn\.sched\.barrier\(i32 (\d+)", llvm_ir))
    expect(masks == {"0"}, "full scheduling barriers, and no others, between the stages")
    return llvm_ir


def with_ballot(llvm_ir: str, C: Constants) -> str:
    """In the place of the markers of `in_any_lane`."""
    flags = VOTE.findall(llvm_ir)
    expect(0 < len(flags) <= 2, "a vote for each of a lane's rows")
    lanes = f"i{C.chip.wave_size}"
    ballot = (
        f"  %vote = or i1 {flags[0]}, {flags[-1]}\n"
        f"  %votes = call {lanes} @llvm.amdgcn.ballot.{lanes}(i1 %vote)\n"
        rf"  \1 = icmp ne {lanes} %votes, 0"
    )
    llvm_ir, count = TALLY.subn(ballot, VOTE.sub("", llvm_ir))
    expect(count == 1, "one tally of the votes")
    return llvm_ir


def _with_scalar_lookups(llvm_ir: str) -> str:
    """The kernel writes no integers. Not knowing that, LLVM would read the table lane by lane."""
    load = r"^(  %\S+ = load (?:<\d x )?i32>?, ptr addrspace\(1\) [^,]+, align 4)"
    llvm_ir, count = re.subn(load, r"\1, !amdgpu.noclobber !{}", llvm_ir, flags=re.MULTILINE)
    expect(count, "loads from the table of pages")
    return llvm_ir


def _without_barrier(stage: str) -> str:
    """Triton may part a ring's read from its refill, though they take different buffers."""
    expect(stage.count("@llvm.amdgcn.s.barrier(") <= 1, "at most one barrier among the products")
    return re.sub(r"^  (fence |.*@llvm\.amdgcn\.s\.barrier\().*\n", "", stage, flags=re.MULTILINE)


def _scheduled(llvm_ir: str, C: Constants) -> str:
    regions = REGION_END.split(llvm_ir)
    # Each stage ends by setting the priority of the other.
    expect(sum("setprio(i16 1)" in r for r in regions) == 1, "one stage that weighs")
    places = [n for n, r in enumerate(regions) if "setprio(i16 0)" in r and PRODUCT.search(r)]
    expect(len(places) == 1, "one stage of matrix products")
    stage = regions[places[0]]
    expect(READ.search(stage), "LDS reads among the products")
    expect(COPY.search(stage) or C.copies == "tensor", "copies among the products")
    if C.loops != EARLY or C.copies == "none":
        stage = _without_barrier(stage)
    first, *lines, last = stage.splitlines()
    pace = _pace(C)
    if C.paged and C.copies == "none" and not C.lands_early:
        is_deep = C.chip.matrix_shape[2] > 8  # Then half as many products hide the same work.
        pace = replace(pace, gap=max(pace.gap, 5) if is_deep else pace.gap, refills=True)
    lines = interleaved(lines, pace)
    if C.paged and not C.has_small_pages and C.chip.matrix == "mfma":
        lines.insert(0, AWAIT_LOOKUP)
    regions[places[0]] = "\n".join([first, *lines, last, ""])
    return "".join(regions)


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


def _check_tensor_copies(llvm_ir: str, C: Constants) -> None:
    waits = sorted(re.findall(r"call .*wait\.tensorcnt\(i16 (\d+)", llvm_ir))
    expect(waits == ["0", "2", "2"], "the kernel's own counts in its waits for copies")
    if C.paged:  # A wave knows only its own page. A descriptor's fifth word counts its rows.
        rows = re.findall(r"insertelement <8 x i32> <(?:i32 [-\w]+, ){4}i32 (\w+),", llvm_ir)
        expect(set(rows) == {str(C.tile_keys // C.waves)}, "copies that waves share by rows")


def with_hints(llvm_ir: str, C: Constants) -> str:
    # A Triton that gives up on the stages says nothing, and leaves the barriers out of step.
    expect("llvm.amdgcn.s.setprio" in llvm_ir, "a loop that is split into stages")
    if C.copies == "tensor":
        _check_tensor_copies(llvm_ir, C)
    if C.paged:
        llvm_ir = _with_scalar_lookups(llvm_ir)
    llvm_ir = _scheduled(with_ballot(with_names(_without_order_barriers(llvm_ir)), C), C)
    return finished(llvm_ir, _attributes(llvm_ir, C))

"""What the tuned AMD kernel has to tell LLVM, and Gluon has no words for.

They steer scheduling and register allocation. LLVM still guards every hazard itself. Each rewrite
checks what it found, so IR that it was not written for fails the build.
"""

import re

import triton

from ...kernels.chips import Chip
from ..installed_triton import triton_version

# LLVM's classes of instructions, for `sched.group.barrier`.
VECTOR, SCALAR, MATRIX, MEMORY, LDS_READ, TRANSCENDENTAL = 0x2, 0x4, 0x8, 0x10, 0x100, 0x400
GROUP = "llvm.amdgcn.sched.group.barrier"
REGION_END = re.compile(r"^(?=.*call void @llvm\.amdgcn\.sched\.barrier|  br )", re.MULTILINE)
READ = re.compile(r"= load .* addrspace\(3\)|call .*@llvm\.amdgcn\.ds\.(read|load)\.tr")
COPY = re.compile(r"call .*@llvm\.amdgcn\.raw\.ptr\.buffer\.load")
PRODUCT = re.compile(r"call .*@llvm\.amdgcn\.(mfma|wmma)")
EXPONENTIAL = re.compile(r"call .*@llvm\.(amdgcn\.)?exp2")
# An instruction on two fp32 values cannot issue while the matrix pipe is busy, and accumulator
# registers would only add moves.
ATTRIBUTES = '"target-features"="-packed-fp32-ops" "amdgpu-agpr-alloc"="0"'


def _share(total: int, steps: int, step: int) -> int:
    return total * (step + 1) // steps - total * step // steps


def _groups(region: str) -> list[tuple[int, int]]:
    """LLVM puts LDS reads in one burst or just before their use, and either stalls the wave."""
    reads, products, exponentials = (len(p.findall(region)) for p in (READ, PRODUCT, EXPONENTIAL))
    if exponentials >= reads > 0:
        return [(TRANSCENDENTAL, exponentials // reads), (LDS_READ, 1)] * reads
    if not (reads and products):
        return []
    # The first quarter of the products hides the copies and their addresses, the rest the reads.
    copies, lead, groups = len(COPY.findall(region)), max(products // 4, 1), []
    for step in range(lead):
        groups += [(MATRIX, 1), (SCALAR, 7)]
        groups += [(VECTOR, 2), (MEMORY, 1)] * _share(copies, lead, step)
    gaps = products - lead - 2  # The last two cover the latency of the last reads.
    for step in range(products - lead):
        groups.append((MATRIX, 1))
        if step < gaps and (count := _share(reads, gaps, step)):
            groups.append((LDS_READ, count))
    return groups


def _expect(is_found: object, what: str) -> None:
    if not is_found:
        raise triton.TritonError(f"the LLVM IR does not have {what}")


def _without_order_barriers(llvm_ir: str) -> str:
    """Triton 3.9 keeps a stage's memory instructions in order, which would undo the groups."""
    llvm_ir, count = re.subn(r".*call void @llvm\.amdgcn\.sched\.barrier\(i32 1\).*\n", "", llvm_ir)
    _expect(count or triton_version() < (3, 9), "the barriers that order a stage's memory accesses")
    masks = set(re.findall(r"call void @llvm\.amdgcn\.sched\.barrier\(i32 (\d+)", llvm_ir))
    _expect(masks == {"0"}, "full scheduling barriers, and no others, between the stages")
    return llvm_ir


def _with_groups(llvm_ir: str, chip: Chip) -> str:
    regions = REGION_END.split(llvm_ir)
    # Each stage ends by setting the priority of the other.
    weighs = [r for r in regions if "setprio(i16 1)" in r and EXPONENTIAL.search(r)]
    multiplies = [r for r in regions if "setprio(i16 0)" in r and PRODUCT.search(r)]
    _expect(len(weighs) == 1, "one stage that ends with exponentials")
    _expect(len(multiplies) == 1, "one stage of matrix products")
    _expect(READ.search(multiplies[0]), "LDS reads among the products")
    _expect(
        COPY.search(multiplies[0]) or chip.async_copies == "tensor", "copies among the products"
    )

    def hinted(region: str) -> str:
        calls = (f"  call void @{GROUP}(i32 {k}, i32 {n}, i32 0)\n" for k, n in _groups(region))
        return region + "".join(calls)

    return "".join(map(hinted, regions)) + f"\ndeclare void @{GROUP}(i32, i32, i32)\n"


def _with_attributes(llvm_ir: str, chip: Chip) -> str:
    numbers = re.findall(r"^define amdgpu_kernel .*\) .*?#(\d+)", llvm_ir, re.MULTILINE)
    _expect(len(numbers) == 1, "one kernel")
    start = f"\nattributes #{numbers[0]} = {{"
    before, is_found, rest = llvm_ir.partition(start)
    _expect(is_found, "the kernel's attributes")
    own, _, after = rest.partition("\n")
    own = re.sub(r' "amdgpu-agpr-alloc"="[\d,]+"', "", own)
    _expect(not re.search("agpr-alloc|target-features", own), "room for our attributes")
    if (chip.matrix, triton_version()) == ("wmma", (3, 8)):  # Its scheduler would spill.
        own, count = re.subn(' "amdgpu-sched-strategy"="coexec"', "", own)
        is_off = getattr(triton.knobs.amd, "use_coexec_scheduler", None) is False
        _expect(count or is_off, "the choice of the coexec scheduler")
    return f"{before}{start} {ATTRIBUTES}{own}\n{after}"


def with_hints(llvm_ir: str, chip: Chip) -> str:
    # A Triton that gives up on the stages says nothing, and leaves the barriers out of step.
    _expect("llvm.amdgcn.s.setprio" in llvm_ir, "a loop that is split into stages")
    if chip.async_copies == "tensor":
        waits = sorted(re.findall(r"call .*wait\.tensorcnt\(i16 (\d+)", llvm_ir))
        _expect(waits == ["0", "2", "2"], "the kernel's own counts in its waits for copies")
    llvm_ir = _with_groups(_without_order_barriers(llvm_ir), chip)
    return _with_attributes(llvm_ir, chip)

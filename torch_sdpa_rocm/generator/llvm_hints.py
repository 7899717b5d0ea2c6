"""What the tuned AMD kernel has to tell LLVM, and Gluon has no words for.

They steer scheduling and register allocation, and restore the count of one wait, which the emulator
checks. LLVM still guards every hazard itself.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import triton
from triton._C.libtriton import amd, ir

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


def with_hints(llvm_ir: str) -> str:
    def hinted(region: str) -> str:
        calls = (f"  call void @{GROUP}(i32 {k}, i32 {n}, i32 0)\n" for k, n in _groups(region))
        return region + "".join(calls)

    # Triton keeps a stage's memory instructions in order with these, which would undo the groups.
    llvm_ir = re.sub(r".*call void @llvm\.amdgcn\.sched\.barrier\(i32 1\).*\n", "", llvm_ir)
    llvm_ir = "".join(map(hinted, REGION_END.split(llvm_ir)))
    # Between stages Triton waits for every tensor copy, whatever count the kernel gave.
    llvm_ir = re.sub(r"(sched\.barrier\(i32 0\).*\n.*wait\.tensorcnt\(i16) 0", r"\1 2", llvm_ir)
    if triton.__version__.startswith("3.8."):  # Its scheduler for gfx1250 would spill.
        llvm_ir = llvm_ir.replace(' "amdgpu-sched-strategy"="coexec"', "")
    (number,) = re.findall(r"^define amdgpu_kernel .*\) .*?#(\d+)", llvm_ir, re.MULTILINE)
    start = f"attributes #{number} = {{"
    llvm_ir = re.sub(r' "amdgpu-agpr-alloc"="[\d,]+"', "", llvm_ir)
    llvm_ir = llvm_ir.replace(start, f"{start} {ATTRIBUTES}")
    return f"{llvm_ir}\ndeclare void @{GROUP}(i32, i32, i32)\n"


def _lower(lower: Any, architecture: str, module: Any, metadata: Any) -> str:
    if triton.__version__.startswith("3.7."):  # It would first make the wait into one it refuses.
        passes = ir.pass_manager(module.context)
        amd.passes.ttgpuir.add_warp_pipeline_conversion(passes, architecture)
        passes.run(module, "stages")
    llvm_ir = lower(module, metadata)
    # A Triton that gives up on the stages says nothing, and leaves the barriers out of step.
    if "llvm.amdgcn.s.setprio" not in llvm_ir:
        raise triton.TritonError("it did not split the loop into stages")
    return with_hints(llvm_ir)


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """To what this thread compiles. Triton's hook is one for the whole process."""
    knobs, thread = triton.knobs.runtime, threading.get_ident()
    earlier = knobs.add_stages_inspection_hook

    def hook(*given: Any) -> Any:
        if given and threading.get_ident() == thread:
            _, stages, options, *_ = given
            stages["llir"] = partial(_lower, stages["llir"], options.arch)
        # With no arguments, it is asked what to add to a cache key.
        return earlier(*given) if earlier else ("", "")

    knobs.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        knobs.add_stages_inspection_hook = earlier

"""Takes needless waits out of AMD's decode kernels, which are so brief that each one shows."""

import re

from ...kernels.constants import Constants
from .interleaving import ROLES
from .llvm_ir import expect, finished, with_arguments_at

PRODUCT = f"call .*{ROLES['product']}"
# Triton 3.7 writes gfx1250's as a signal and a wait.
BARRIER = re.compile(
    r"^.*call void @llvm\.amdgcn\.s\.barrier(\.signal\(.*\n.*\.barrier\.wait)?\(.*\n", re.MULTILINE
)
LDS_ACCESS = re.compile(f"{ROLES['read']}|(?P<write>{ROLES['write']})", re.MULTILINE)
END = "\n}\n"


def _without_barrier(loop: str) -> str:
    """With none between K's writes to LDS and its reads, each wave has a part to itself.

    Triton still parts one step from the next, so the waves would all want LDS at the same time.
    """
    barriers, access = list(BARRIER.finditer(loop)), LDS_ACCESS.search(loop)
    if len(barriers) == 1 and access and access["write"] and barriers[0].start() < access.start():
        return BARRIER.sub("", loop)
    return loop


def with_hints(llvm_ir: str, C: Constants) -> str:
    products = list(re.finditer(PRODUCT, llvm_ir))
    if not products:  # It joins the splits.
        return finished(llvm_ir, {}, END)
    found = BARRIER.search(llvm_ir, products[-1].end())
    expect(found, "a barrier after its products")
    assert found
    merge = found.start()
    llvm_ir = with_arguments_at(llvm_ir, merge, llvm_ir.index(END, merge))
    return finished(_without_barrier(llvm_ir[:merge]) + llvm_ir[merge:], {}, PRODUCT)

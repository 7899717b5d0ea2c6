"""On Hopper a kernel can start while the one before it still runs, which hides its launch."""

import triton
import triton.language as tl


@triton.jit
def let_next_kernel_start() -> None:
    START: tl.constexpr = "griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(START, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_earlier_kernel() -> None:
    """Returns once that one has ended and its writes can be seen."""
    WAIT: tl.constexpr = "griddepcontrol.wait; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(WAIT, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)

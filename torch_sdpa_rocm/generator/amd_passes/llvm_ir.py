"""What the rewrites of LLVM's IR share. Each checks what it found, so other IR fails the build."""

import re

import triton

NAME = re.compile(r"%[-\w.$]+")
TILE_LOAD = r"\.(ptr\.buffer|tensor)\.load"
# An instruction on two fp32 values cannot issue while the matrix pipe is busy.
UNPACKED: dict[str, str | None] = {"target-features": "-packed-fp32-ops"}


def expect(is_found: object, what: str) -> None:
    if not is_found:
        raise triton.TritonError(f"the LLVM IR does not have {what}")


def with_names(llvm_ir: str) -> str:
    """Numbered results must stand in order, and named ones can be moved."""
    numbered = set(re.findall(r"^  (%\d+) = ", llvm_ir, re.MULTILINE))
    return NAME.sub(lambda name: f"%v{name[0][1:]}" if name[0] in numbered else name[0], llvm_ir)


def _with_attributes(llvm_ir: str, attributes: dict[str, str | None]) -> str:
    """Of the kernel. They replace Triton's, and None removes one."""
    numbers = re.findall(r"^define amdgpu_kernel .*\) .*?#(\d+)", llvm_ir, re.MULTILINE)
    expect(len(numbers) == 1, "one kernel")
    start = f"\nattributes #{numbers[0]} = {{"
    before, is_found, rest = llvm_ir.partition(start)
    expect(is_found, "the kernel's attributes")
    own, _, after = rest.partition("\n")
    expect("target-features" not in own, "room for our attributes")
    for name, value in attributes.items():
        own = re.sub(f' "{name}"="[^"]*"', "", own)
        own = own if value is None else f' "{name}"="{value}"{own}'
    return f"{before}{start}{own}\n{after}"


def _with_declarations(llvm_ir: str) -> str:
    """Of what the rewrites call."""
    wanted = "declare void @llvm.fake.use(...)", "declare void @llvm.amdgcn.sched.barrier(i32)"
    missing = (line for line in wanted if line.partition("(")[0] + "(" not in llvm_ir)
    return "\n".join([llvm_ir, *missing, ""])


def _with_early_arguments(llvm_ir: str, load: str) -> str:
    """Those that place the first tile. LLVM would load each at its use, one wait after another."""
    header = r"^define amdgpu_kernel [^(]*\((.*){\n"
    found = re.search(f"{header}((?s:.*?)){load}", llvm_ir, re.MULTILINE)
    expect(found, "a kernel that loads a tile")
    assert found
    parameters = re.findall(r"(ptr addrspace\(1\)|i32|i64|float)[^,]* (%\d+)[,)]", found[1])
    used = set(NAME.findall(found[2])) & {name for _, name in parameters}
    expect(used, "arguments that place its tile")
    uses = (f"  call void (...) @llvm.fake.use({t} {n})\n" for t, n in parameters if n in used)
    return "".join([llvm_ir[: found.start(2)], *uses, llvm_ir[found.start(2) :]])


def finished(llvm_ir: str, attributes: dict[str, str | None], load: str = TILE_LOAD) -> str:
    """The rewrites that every tuned kernel ends with. `load` matches its loads of tiles."""
    return _with_declarations(_with_early_arguments(_with_attributes(llvm_ir, attributes), load))

"""What the rewrites of LLVM's IR share. Each checks what it found, so other IR fails the build."""

import re

import triton

NAME = re.compile(r"%[-\w.$]+")
KERNEL = re.compile(r"^define amdgpu_kernel [^(]*\((.*){\n", re.MULTILINE)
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
    wanted = (
        "declare void @llvm.fake.use(...)",
        "declare void @llvm.amdgcn.sched.barrier(i32)",
        "declare i32 @llvm.amdgcn.ballot.i32(i1)",
        "declare i64 @llvm.amdgcn.ballot.i64(i1)",
    )
    declared = re.findall(r"^declare .*?(@[\w.]+\()", llvm_ir, re.MULTILINE)
    missing = (line for line in wanted if not any(name in line for name in declared))
    return "\n".join([llvm_ir, *missing, ""])


def with_arguments_at(llvm_ir: str, begin: int, end: int) -> str:
    """Loads at once those that this span uses. LLVM would wait for each at its use, in turn."""
    header = KERNEL.search(llvm_ir)
    assert header
    parameters = re.findall(r"(ptr addrspace\(1\)|i32|i64|float)[^,]* (%\d+)[,)]", header[1])
    used = set(NAME.findall(llvm_ir, begin, end)) & {name for _, name in parameters}
    expect(used, "arguments to load")
    uses = (f"  call void (...) @llvm.fake.use({t} {n})\n" for t, n in parameters if n in used)
    return "".join([llvm_ir[:begin], *uses, llvm_ir[begin:]])


def finished(llvm_ir: str, attributes: dict[str, str | None], load: str = TILE_LOAD) -> str:
    """The rewrites that every tuned kernel ends with. Arguments used before `load` come early."""
    llvm_ir = _with_attributes(llvm_ir, attributes)
    header = KERNEL.search(llvm_ir)
    first = header and re.compile(load).search(llvm_ir, header.end())
    expect(first, "a kernel that loads a tile")
    assert header and first
    return _with_declarations(with_arguments_at(llvm_ir, header.end(), first.start()))

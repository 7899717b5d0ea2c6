"""Inserts the `v_nop`s that LLVM leaves out after a WMMA on gfx1250.

A WMMA goes on executing beside the vector instructions that follow it, so one that shares its
registers must keep a distance. The LLVM in Triton 3.7 overlooks dual and transcendental
instructions. Up to 3.9 it also counts copies into LDS as distance, and can miss the shortest of
several paths. This works on assembly text; the audit checks the binary with code of its own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# Vector instructions that must lie between a WMMA and a dependent (WMMA, other instruction).
SPACING = {
    "v_wmma_f32_16x16x32_bf16": (5, 4),
    "v_wmma_f32_16x16x32_f16": (5, 4),
    "v_wmma_f32_16x16x4_f32": (1, 0),
}
NO_FALL_THROUGH = ("s_branch", "s_endpgm", "s_set_pc")


def _registers(operand: str) -> set[int]:
    # Past v255, the true numbers are in a comment after the encoded ones.
    found = re.findall(r"\bv\[?(\d+)(?::(\d+))?", operand)
    return set(range(int(found[-1][0]), int(found[-1][1] or found[-1][0]) + 1)) if found else set()


@dataclass
class _Line:
    code: str
    nops_before: int = 0

    @property
    def is_vector(self) -> bool:
        return self.code.startswith("v_")

    @property
    def is_wmma(self) -> bool:
        return self.code.startswith(("v_wmma", "v_swmmac"))

    def operations(self) -> Iterator[list[set[int]]]:
        """The vector registers of each operand, for each half of a dual instruction."""
        for half in self.code.split("::"):
            yield [_registers(operand) for operand in half.split(",")]

    def depends_on(self, wmma: "_Line") -> bool:
        result, a, b, *_ = next(wmma.operations())
        for operands in self.operations():
            if self.is_wmma:
                return bool(result & (operands[1] | operands[2]))
            written = set().union(*operands[: 2 if "_swap" in self.code else 1])
            if written & (a | b) or result & set().union(*operands):
                return True
        return False


def _pad_after(start: int, lines: list[_Line], labels: dict[str, int]) -> None:
    wmma = lines[start]
    mnemonic = wmma.code.split()[0]
    if mnemonic not in SPACING:
        raise RuntimeError(f"sdpa_rocm: the hazards of {mnemonic} are not known")
    before_wmma, before_other = SPACING[mnemonic]

    shortest: dict[int, int] = {}
    pending = [(start + 1, 0)]
    while pending:
        index, distance = pending.pop()
        if index == len(lines) or distance >= shortest.get(index, before_wmma):
            continue
        shortest[index] = distance
        line = lines[index]
        if line.is_vector and line.depends_on(wmma):
            needed = before_wmma if line.is_wmma else before_other
            line.nops_before = max(line.nops_before, needed - distance)
        distance += line.nops_before + line.is_vector
        if line.code.startswith("s_"):  # Branches, long ones too, name their chip.
            pending += [(labels[name], distance) for name in re.findall(r"\.LBB\w+", line.code)]
        if not line.code.startswith(NO_FALL_THROUGH):
            pending.append((index + 1, distance))


def with_wmma_spacing(assembly: str) -> str:
    texts = assembly.splitlines(keepends=True)
    lines = [_Line(text.partition(";")[0].strip()) for text in texts]
    labels = {line.code[:-1]: index for index, line in enumerate(lines) if line.code.endswith(":")}
    for index, line in enumerate(lines):
        if line.is_wmma:
            _pad_after(index, lines, labels)
    return "".join(
        "\tv_nop\n" * line.nops_before + text for line, text in zip(lines, texts, strict=True)
    )

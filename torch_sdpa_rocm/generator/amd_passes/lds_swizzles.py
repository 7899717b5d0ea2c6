"""Swizzles the tiles that a portable kernel for gfx1250 reads transposed from LDS.

Triton leaves them plain. The rows that one such read takes then lie in the same banks: eight
neighbours of 16-bit elements, or in fp32 two with another between them.
"""

import re

PLAIN = re.compile(
    r"^(#\w+) = #ttg\.swizzled_shared<\{vec = 1, perPhase = 1, maxPhase = 1, order = \[(\d), \d\]",
    re.MULTILINE,
)
TILE = re.compile(r"(?<=memdesc<)((?:\d+x)?(\d+)x(\d+)xb?f(16|32), )(#\w+)")
RUN = 16  # the elements that a read takes of each row
LINE_BITS = 2048  # what all the banks hold


def with_swizzles(ttgir: str) -> str:
    contiguous_axes = {name: int(axis) for name, axis in PLAIN.findall(ttgir)}

    def swizzled(found: re.Match[str]) -> str:
        start, *sides, bits, layout = found.groups()
        if (axis := contiguous_axes.get(layout)) is None:
            return found[0]
        line = LINE_BITS // int(bits)
        width = min(int(sides[axis]), line)
        alike = max(line // width, int(bits) // 16)  # neighbouring rows that share a phase
        phases = f"perPhase = {alike}, maxPhase = {max(width // RUN, 1)}"
        return f"{start}#ttg.swizzled_shared<{{vec = {RUN}, {phases}, order = {[axis, 1 - axis]}}}>"

    # Triton cannot read back what it prints for a single wave.
    return TILE.sub(swizzled, ttgir).replace("ctaLayout = {}", "ctaLayout = {warp = []}")

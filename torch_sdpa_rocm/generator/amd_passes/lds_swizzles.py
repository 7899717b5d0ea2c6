"""Swizzles the tiles that a portable kernel for gfx1250 reads transposed from LDS.

Triton leaves them plain. The eight rows that one such read takes then lie in the same banks.
"""

import re

PLAIN = re.compile(
    r"^(#\w+) = #ttg\.swizzled_shared<\{vec = 1, perPhase = 1, maxPhase = 1, order = \[(\d), \d\]",
    re.MULTILINE,
)
TILE = re.compile(r"(?<=memdesc<)((?:\d+x)?(\d+)x(\d+)xb?f16, )(#\w+)")
# In 16-bit elements: what a read takes of each row, and what all the banks hold.
RUN, LINE = 16, 128


def with_swizzles(ttgir: str) -> str:
    contiguous_axes = {name: int(axis) for name, axis in PLAIN.findall(ttgir)}

    def swizzled(found: re.Match[str]) -> str:
        start, *sides, layout = found.groups()
        if (axis := contiguous_axes.get(layout)) is None:
            return found[0]
        width = min(int(sides[axis]), LINE)
        phases = f"perPhase = {LINE // width}, maxPhase = {max(width // RUN, 1)}"
        return f"{start}#ttg.swizzled_shared<{{vec = {RUN}, {phases}, order = {[axis, 1 - axis]}}}>"

    # Triton cannot read back what it prints for a single wave.
    return TILE.sub(swizzled, ttgir).replace("ctaLayout = {}", "ctaLayout = {warp = []}")

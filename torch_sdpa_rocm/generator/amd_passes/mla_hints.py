"""What the AMD MLA kernel has to tell LLVM, and Gluon has no words for."""

import re

from ...kernels.amd.mla_layouts import block
from ...kernels.constants import Constants
from .interleaving import ROLES, Instruction, Pace, Schedule, parse
from .llvm_ir import UNPACKED, expect, finished, with_names
from .pingpong_hints import VOTE, with_ballot

PRODUCT = f"call .*{ROLES['product']}"
ROW_LOAD = re.compile(r"= load <[2-9] x \w+>, ptr addrspace\(1\)")
IN_LDS = re.compile(
    r"  (?P<name>%\S+) = (?P<step>getelementptr .*i8, ptr addrspace\(3\)) (?P<base>%\S+), "
    r"i32 (?P<offset>\d+)"
)
NARROW = re.compile(r"<\d+ x (i16|half|bfloat)>")
LDS_REACH = 1 << 16
# On gfx1250 an access to memory waits for all the vector work before it, unless its operands were
# made this many products ago.
OPERAND_LEAD = 8
# And a load waits for all writes to LDS, if one has yet to read its registers. So it comes this
# many writes late.
LOAD_LAG = 4


def _pace(C: Constants) -> Pace:
    """The fastest on the cycle model that leave room in the registers."""
    blocks = C.tile_rows // 16  # that share each operand from LDS
    if C.chip.matrix == "wmma":
        return Pace(gap=4, result=2, read=2 * blocks + 2, cover=4 * blocks - 2, linger=1)
    if block(C) == 32:
        return Pace(gap=6, result=2, read=4, cover=4)
    return Pace(gap=2, result=2, read=6 + blocks, cover=3 * blocks + 2)


def _spread(instructions: list[Instruction], begin: int, end: int) -> set[Instruction]:
    for place, each in enumerate(instructions):
        each.deadline = begin + max(end - begin, 0) * place // len(instructions)
    return set(instructions)


def _widening_of(write: Instruction) -> set[Instruction]:
    found: set[Instruction] = set()
    left = [write]
    while left:
        sources = {each for each in left.pop().inputs if " = getelementptr " not in each.text}
        left += sources - found
        found |= sources
    return found


class _Phases(Schedule):
    """What no product of its own phase needs is spread over that phase, and not done at once."""

    def __init__(self, instructions: list[Instruction], C: Constants) -> None:
        first = [each for each in instructions if each.section == 0]
        keys = {s for each in first if each.role == "product" for s in each.sources(("renaming",))}
        self.value_reads = [each for each in first if each.role == "read" and each not in keys]
        if C.stages == 3:  # The second phase refills another buffer, which Triton cannot tell.
            for read in self.value_reads:
                read.section = 1
            self.value_reads = []
        self.lead = OPERAND_LEAD if C.chip.matrix == "wmma" else 0
        super().__init__(instructions, _pace(C))
        expect(len(self.barriers) == 2, "two barriers in its loop")

    def _transpositions(self) -> list[Instruction]:
        """Of the values that came from the step before. They free the registers for the next."""
        operands = (each for p in self.products if p.section == 1 for each in p.inputs)
        renamings = (each for each in dict.fromkeys(operands) if each.role == "renaming")
        found = [r for r in renamings if not r.sources(("renaming",)) and NARROW.search(r.text)]
        for each in found:
            each.role = "arithmetic"
        return found

    def _hasten(self, deadline: int) -> None:
        """The sums, which free registers; and the table's load, lest its wait be the keys' too."""
        of_products: set[Instruction] = set(self.products)
        of_weights: set[Instruction] = set()
        for each in self.instructions:
            if not of_products.isdisjoint(each.inputs):
                of_products.add(each)
            elif each.role == "exponential" or not of_weights.isdisjoint(each.inputs):
                of_weights.add(each)
            if each in of_weights or (each.role == "fetch" and not ROW_LOAD.search(each.text)):
                each.deadline = min(each.deadline, deadline)

    def _spread_reads_for_later(self) -> set[Instruction]:
        middle, end = (barrier.deadline - self.pace.read for barrier in self.barriers)
        transpositions = self._transpositions()
        begin = middle // 2 if transpositions else 0
        refills = [each for each in self.instructions if ROW_LOAD.search(each.text)]
        punctual = _spread(transpositions, 0, begin) | _spread(self.value_reads, begin, middle)
        punctual |= _spread(refills, self.barriers[0].deadline + 1, end)
        last_reads = [i for i in self.instructions if (i.role, i.section) == ("read", 2)]
        punctual |= _spread(last_reads, self.barriers[1].deadline, len(self.products))
        for refill in refills:  # Any sooner, these would wait for their loads.
            for each in _widening_of(refill):
                each.deadline = min(each.deadline, refill.deadline)
                punctual.add(each)
        self._hasten(self.barriers[0].deadline)
        for each in reversed(self.instructions):
            lead = self.lead if each.role in ("read", "write", "fetch") else 0
            for source in each.inputs:
                if source.role in ("arithmetic", "renaming"):
                    latest = each.deadline - max(lead, source.role == "arithmetic")
                    source.deadline = min(source.deadline, latest)
        return punctual


def _with_paired_loads(lines: list[str], lag: int) -> list[str]:
    """Each load of keys follows the write that frees its registers, and moves with a write."""
    barriers = [n for n, line in enumerate(lines) if re.search(ROLES["barrier"], line)]
    loads = [n for n, line in enumerate(lines) if ROW_LOAD.search(line)]
    expect(barriers and loads, "barriers and loads of keys in its loop")
    writes = [n for n in range(barriers[0], loads[0]) if re.search(ROLES["write"], lines[n])]
    expect(len(writes) == len(loads), "a write to LDS for each load of keys")
    runs = {loads[0]: [*writes[: lag + 1], loads[0]]}
    for place, load in enumerate(loads[1:], lag + 1):
        write = writes[place : place + 1]
        runs[load] = [load, *write] if lag else [*write, load]
    kept = (runs.get(n, [n]) for n in range(len(lines)) if n not in writes)
    return ["\n".join(lines[n] for n in run) for run in kept]


def _with_far_bases(lines: list[str]) -> list[str]:
    """An LDS instruction's offset has 16 bits. Past those, LLVM would add for each access anew."""
    found: list[str] = []
    for line in lines:
        if (access := IN_LDS.match(line)) and (offset := int(access["offset"])) >= LDS_REACH:
            far, step = f"{access['base']}.{offset // LDS_REACH}", access["step"]
            start = f"  {far} = {step} {access['base']}, i32 {offset - offset % LDS_REACH}"
            found += [start] * (start not in found)
            line = f"  {access['name']} = {step} {far}, i32 {offset % LDS_REACH}"
        found.append(line)
    return found


def _interleaved_block(text: str, C: Constants) -> str:
    vote = VOTE.search(text)
    expect(vote, "a vote at the end of its products")
    assert vote
    label, *lines = text[: vote.start()].splitlines()
    phis = [line for line in lines if " = phi " in line]
    lag = LOAD_LAG if C.chip.matrix == "wmma" else 0
    instructions = parse(_with_paired_loads(_with_far_bases(lines[len(phis) :]), lag))
    return "\n".join([label, *phis, *_Phases(instructions, C).run(), text[vote.start() :]])


def with_hints(llvm_ir: str, C: Constants) -> str:
    blocks = with_names(llvm_ir).split("\n\n")
    places = [n for n, text in enumerate(blocks) if re.search(PRODUCT, text)]
    expect(len(places) == 1, "one block of matrix products")
    blocks[places[0]] = _interleaved_block(blocks[places[0]], C)
    attributes = UNPACKED | {"amdgpu-sched-strategy": None}
    if C.chip.matrix == "mfma":  # Else each operand of a maximum would first be made a quiet NaN.
        attributes["amdgpu-ieee"] = "false"
    return finished(with_ballot("\n\n".join(blocks), C), attributes, ROW_LOAD.pattern)

"""Puts the instructions of a loop in an order that keeps the matrix pipe busy, and pins them there.

A product leaves its wave a few issue slots. LLVM fills them poorly, and at the limit of the
registers it reads operands so early that it spills. So each block of products is reordered here:
operands are read just in time, and all else is dealt to the gaps by its deadline.

Between two barriers, a kernel must not both read and write one place in LDS or in memory.
"""

import re
from dataclasses import dataclass, field

from .llvm_ir import NAME, expect

PIN = "  call void @llvm.amdgcn.sched.barrier(i32 0)"
# The first that matches an instruction gives its role.
ROLES = {
    "product": r"@llvm\.amdgcn\.(mfma|wmma)",
    "barrier": r"^  fence |@llvm\.amdgcn\.s\.(barrier|wait)",
    "read": r"= load .* addrspace\(3\)|@llvm\.amdgcn\.ds\.(read|load)\.tr",
    "write": r"^  store .* addrspace\(3\)",
    "copy": r"@llvm\.amdgcn\.(.*\.lds|asyncmark)\b",
    "fetch": r"@llvm\.amdgcn\.raw\.ptr\.buffer\.load|= load .* addrspace\(1\)",
    "atomic": r"@llvm\.amdgcn\.raw\.ptr\.buffer\.(atomic|store)",
    "exponential": r"@llvm\.(amdgcn\.)?(exp2|rcp)",
    "renaming": r"= (insertelement|extractelement|extractvalue|shufflevector)"
    r"|= (bitcast|fneg|trunc|freeze|lshr)|= getelementptr .*, i32 \d+(,|$)",
    "arithmetic": r"= (?!load|atomic|cmpxchg|(tail )?call)"
    r"|@llvm\.(fma|fabs|c(tpop|ttz)|fsh[lr]|[su]m(in|ax)|maxnum)"
    r"|@llvm\.amdgcn\.(make|cvt|permlane|ds\.bpermute)",
}


@dataclass(frozen=True)
class Pace:
    """The first is in issue slots, and the others in products."""

    gap: int  # that one product hides
    result: int  # until a product's result can be used
    read: int  # until an LDS access is done
    cover: int  # so many come after a barrier or the last read, to hide the wait
    linger: int = 0  # until a product's operands may be overwritten without a wait
    # Whether fetches take the registers of the writes before them, and have a whole step to arrive
    refills: bool = False


@dataclass(eq=False)
class Instruction:
    text: str
    role: str
    section: int  # how many barriers come before it
    inputs: list["Instruction"]
    users: list["Instruction"] = field(default_factory=list)
    deadline: int = 0  # Gap n comes before product n.
    gap: int | None = None

    def sources(self, through: tuple[str, ...]) -> set["Instruction"]:
        """Its inputs, with those of these roles replaced by their own."""
        found: set[Instruction] = set()
        for source in self.inputs:
            found |= source.sources(through) if source.role in through else {source}
        return found

    def is_used(self) -> bool:
        return any(user.role != "renaming" or user.is_used() for user in self.users)

    def slots(self) -> float:
        if "maxnum" in self.text:  # Two make one instruction.
            return 0.5
        if self.role != "arithmetic":
            return {"renaming": 0, "exponential": 2}.get(self.role, 1)
        vector = re.search(r"<(\d+) x", self.text)
        return max(int(vector[1]) // (1 + ("fptrunc" in self.text)), 1) if vector else 1


def parse(lines: list[str], refills: bool = False) -> list[Instruction]:
    instructions: list[Instruction] = []
    by_name: dict[str, Instruction] = {}
    section = 0
    for line in lines:
        role = next((role for role, form in ROLES.items() if re.search(form, line)), "")
        expect(role, f"only instructions that can be moved in its loop, but: {line.strip()}")
        if role == "barrier" and instructions and instructions[-1].role == "barrier":
            instructions[-1].text += f"\n{line}"
            continue
        result, _, operands = line.partition(" = ") if line.startswith("  %") else ("", "", line)
        inputs = [by_name[name] for name in NAME.findall(operands) if name in by_name]
        if role == "copy":  # Waits count them, so they stay in order.
            inputs += [each for each in instructions if each.role == role][-1:]
        if role == "fetch" and refills:
            inputs += [each for each in instructions if each.role == "write"]
        by_name[result.strip()] = instruction = Instruction(line, role, section, inputs)
        for source in inputs:
            source.users.append(instruction)
        instructions.append(instruction)
        section += role == "barrier"
    return instructions


def _order_of_products(instructions: list[Instruction]) -> list[Instruction]:
    """What was read from LDS is used up before more is read."""
    left = [each for each in instructions if each.role == "product"]
    reads = {p: {s for s in p.sources(("renaming",)) if s.role == "read"} for p in left}
    earlier = {p: p.sources(tuple(set(ROLES) - {"product"})) for p in left}
    order: list[Instruction] = []
    held: set[Instruction] = set()

    def urgency(product: Instruction) -> tuple[int, bool]:
        must_wait = not earlier[product].isdisjoint(order[-1:])
        if not reads[product] & held:
            return len(instructions), must_wait and not reads[product]
        return len(reads[product] - held), must_wait

    while left:
        section, waiting = left[0].section, set(left)
        ready = (p for p in left if p.section == section and not earlier[p] & waiting)
        order.append(min(ready, key=urgency))
        left.remove(order[-1])
        held |= reads[order[-1]]
    return order


class Schedule:
    def __init__(self, instructions: list[Instruction], pace: Pace) -> None:
        self.pace, self.instructions = pace, instructions
        self.products = _order_of_products(instructions)
        self.barriers = [each for each in instructions if each.role == "barrier"]
        self.lines: list[str] = []
        self._set_deadlines()

    def _set_deadlines(self) -> None:
        pace, end = self.pace, len(self.products)
        for place, product in enumerate(self.products):
            product.deadline = place
        for barrier in self.barriers:
            before = sum(product.section <= barrier.section for product in self.products)
            barrier.deadline = max(before - pace.cover, 0)
        writes = [each for each in self.instructions if each.role == "write" and pace.refills]
        landing: set[Instruction] = set()
        for each in reversed(self.instructions):
            if each.role in ("product", "barrier"):
                continue
            each.deadline = min((user.deadline for user in each.users), default=end)
            if each.role in ("fetch", "copy"):
                each.deadline = min(each.deadline, end * 7 // 8 if pace.refills else end // 2)
            closing = [b.deadline for b in self.barriers[each.section : each.section + 1]]
            if each in writes:  # One at a time, each with all that leads to it, to spare registers
                turn = end * 3 // 4 * (writes.index(each) + 1) // len(writes)
                each.deadline = min([turn, *closing])
                landing.add(each)
            elif each.role != "read" and each.users and landing.issuperset(each.users):
                landing.add(each)
            elif each.role in ("read", "write"):
                each.deadline = min([each.deadline, *closing]) - pace.read
            elif each.role != "renaming":
                each.deadline -= 1

    def _spread_reads_for_later(self) -> set[Instruction]:
        """Over the second half, since the first frees their registers."""
        reads = [i for i in self.instructions if i.role == "read" and not i.is_used()]
        begin, end = len(self.products) // 2, len(self.products) - self.pace.cover
        for place, read in enumerate(reads):
            read.deadline = begin + (end - begin) * place // len(reads)
        return set(reads)

    def _is_ready(self, each: Instruction, gap: int, is_due: bool) -> bool:
        """One that is due does not wait for latencies to pass."""
        is_fenced = each.role in ("read", "write", "barrier") and each.section > 0
        if is_fenced and self.barriers[each.section - 1].gap is None:
            return False
        if each.role == "barrier":
            own = (i for i in self.instructions if i.section == each.section)
            return all(i.gap is not None for i in own if i.role in ("read", "write"))
        latencies = {"product": 1 + self.pace.result, "read": self.pace.read}
        latencies["fetch"] = len(self.products) // 2
        return all(
            source.gap is not None and (is_due or source.gap + latencies.get(source.role, 0) <= gap)
            for source in each.sources(("renaming",))
        )

    def _place(self, each: Instruction, gap: int) -> None:
        if each.gap is None:
            for source in each.inputs:
                self._place(source, gap)
            each.gap = gap
            self.lines.append(each.text)

    def _keep_operands(self, product: Instruction) -> None:
        """Else the next read takes their registers, and must first wait for the product to end."""
        for operand in re.findall(r"<\d+ x \w+> %[-\w.$]+", product.text)[:2]:
            self.lines.append(f"  call void (...) @llvm.fake.use({operand})")

    def _is_operand(self, each: Instruction) -> bool:
        return each.role == "product" or (
            each.role in ("read", "renaming") and any(map(self._is_operand, each.users))
        )

    def run(self) -> list[str]:
        for_later = self._spread_reads_for_later()
        others = (i for i in self.instructions if i.role not in ("product", "renaming"))
        left = sorted(others, key=lambda each: each.deadline)
        # These would only hold registers, or hold the wave up, if they came sooner.
        punctual = for_later | {i for i in left if i.role == "barrier" or self._is_operand(i)}
        for gap in range(len(self.products) + 1):
            room: float = self.pace.gap
            while chosen := next(
                (
                    each
                    for each in left
                    if (each.deadline <= gap or (room > 0 and each not in punctual))
                    and self._is_ready(each, gap, each.deadline <= gap)
                ),
                None,
            ):
                self._place(chosen, gap)
                left.remove(chosen)
                room -= chosen.slots()
            for product in self.products[gap : gap + 1]:
                expect(self._is_ready(product, gap, True), "operands that can be had in time")
                self.lines.append(PIN)
                self._place(product, gap)
                self.lines.append(PIN)
            if self.pace.linger and gap >= self.pace.linger:
                self._keep_operands(self.products[gap - self.pace.linger])
        expect(not left, "an order for all the instructions of its loop")
        for each in self.instructions:
            self._place(each, len(self.products))
        return self.lines


def interleaved(lines: list[str], pace: Pace) -> list[str]:
    return Schedule(parse(lines, pace.refills), pace).run()

"""The order that the instructions of a loop are given."""

import pytest
import triton

from torch_sdpa_rocm.generator.amd_passes.interleaving import PIN, Pace, interleaved

PACE = Pace(gap=2, result=1, read=2, cover=1)
BARRIER = "  call void @llvm.amdgcn.s.barrier()"


def read(name):
    return f"  %{name} = load <4 x i16>, ptr addrspace(3) %place"


def write(name):
    return f"  store <4 x float> %{name}, ptr addrspace(3) %place"


def product(name, operand):
    return f"  %{name} = call <4 x float> @llvm.amdgcn.mfma(<4 x i16> %{operand}, <4 x i16> %held)"


def order(lines, pace=PACE):
    found = [line for line in interleaved(lines, pace) if line != PIN]
    assert sorted(line for line in found if "fake.use" not in line) == sorted(lines)
    return found


def products_before(line, lines):
    return sum("mfma" in other for other in lines[: lines.index(line)])


def test_operands_are_read_just_in_time():
    reads = [read(f"a{n}") for n in range(6)]
    found = order([*reads, *(product(f"p{n}", f"a{n}") for n in range(6))])
    assert [products_before(line, found) for line in reads] == [0, 0, 0, 1, 2, 3]


def test_reads_for_the_next_step_wait_for_the_second_half():
    reads = [read("k0"), read("k1")]
    found = order([*reads, *(product(f"p{n}", "old") for n in range(8))])
    assert [products_before(line, found) for line in reads] == [4, 5]


def test_products_pass_a_barrier_and_lds_accesses_do_not():
    first = [product(f"p{n}", "old") for n in range(4)]
    second = [read("a"), *(product(f"q{n}", "a") for n in range(4)), write("p0")]
    found = order([*first, write("p1"), BARRIER, *second])
    assert products_before(BARRIER, found) == 3
    assert found.index(write("p1")) < found.index(BARRIER) < found.index(read("a"))
    assert found.index(BARRIER) < found.index(write("p0"))


def test_writes_that_are_spread_out_still_precede_their_barrier():
    first = [product(f"p{n}", "old") for n in range(2)]
    second = [read("a"), *(product(f"q{n}", "a") for n in range(14))]
    writes = [write(f"w{n}") for n in range(8)]
    found = order([*first, *writes, BARRIER, *second], Pace(1, 1, 2, 1, refills=True))
    assert max(map(found.index, writes)) < found.index(BARRIER)


def test_copies_keep_their_order():
    address = ["  %x = add i32 %n, 1", "  %y = mul i32 %x, 3"]
    copies = [
        "  call void @llvm.amdgcn.load.async.lds(i32 %y)",
        "  call void @llvm.amdgcn.asyncmark()",
    ]
    found = order([*address, *copies, *(product(f"p{n}", "old") for n in range(8))])
    assert [line for line in found if "mfma" not in line] == address + copies


def test_operands_linger_if_asked():
    lines = [read("a"), product("p0", "a"), product("p1", "old"), product("p2", "old")]
    found = order(lines, Pace(2, 1, 2, 1, linger=1))
    assert products_before("  call void (...) @llvm.fake.use(<4 x i16> %a)", found) == 2


@pytest.mark.parametrize(
    "line", ["  store i32 %n, ptr addrspace(1) %p", "  %v = call i32 @other()"]
)
def test_an_instruction_whose_effects_are_unknown_is_refused(line):
    with pytest.raises(triton.TritonError, match="only instructions that can be moved"):
        interleaved([line, product("p", "a")], PACE)

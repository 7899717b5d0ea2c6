"""Each rewrite of the tuned AMD forward kernel's LLVM IR takes effect, or refuses the IR."""

import functools
import re

import pytest
import triton

from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.generator.amd_passes import pingpong_hints
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip

pytestmark = pytest.mark.skipif(triton_version() < (3, 7), reason="the kernel needs Triton 3.7")
COEXEC = ' "amdgpu-sched-strategy"="coexec"'


@functools.cache
def unhinted(chip, pages="none"):
    """The IR, and the constants."""

    def stop(llvm_ir, C):
        raise LookupError(llvm_ir, C)

    spec, target = KernelSpec("bf16", 64, 64, kind="fwd_pingpong", pages=pages), find_chip(chip)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(LookupError) as stopped:
        patch.setattr(pingpong_hints, "with_hints", stop)
        compiler.run_triton(spec, target, choose_tiles(spec, target))
    return stopped.value.args


def kernel_group(llvm_ir):
    """Of attributes. Its number depends on what is declared before the kernel."""
    return re.search(r"define amdgpu_kernel .*(#\d+)", llvm_ir)[1]


@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
def test_the_rewrites_take_effect(chip):
    hinted = pingpong_hints.with_hints(*unhinted(chip))
    assert "sched.barrier(i32 1)" not in hinted
    assert len(re.findall(r"call i\d+ @llvm\.amdgcn\.ballot", hinted)) == 1
    pinned = re.findall(r"amdgcn\.(mfma|wmma).*\n.*sched\.barrier\(i32 0\)", hinted)
    assert len(pinned) == 32  # those of one step
    barriers = [
        text.count("call void @llvm.amdgcn.s.barrier(") for text in (unhinted(chip)[0], hinted)
    ]
    assert barriers[0] - barriers[1] in {"gfx942": [1], "gfx950": [0], "gfx1250": [0, 1]}[chip]
    entry = hinted.partition("define amdgpu_kernel")[2].splitlines()[1:31]
    assert all(re.search(r"fake\.use\(.* %\d+\)", line) for line in entry)
    (attributes,) = re.findall(rf"^attributes {kernel_group(hinted)} .*", hinted, re.MULTILINE)
    assert re.findall(r'agpr-alloc"="(.*?)"', attributes) == ["0"]
    assert "-packed-fp32-ops" in attributes
    assert ('"amdgpu-ieee"="false"' in attributes) == (chip != "gfx1250")
    assert (COEXEC in attributes) == (chip == "gfx1250" and triton_version() >= (3, 9))


@pytest.mark.parametrize(
    ("chip", "found", "changed", "complaint"),
    [
        ("gfx950", "s.setprio", "s.other", "split into stages"),
        ("gfx950", "sched.barrier(i32 0)", "sched.barrier(i32 2)", "full scheduling barriers"),
        ("gfx942", "setprio(i16 1)", "setprio(i16 2)", "one stage that weighs"),
        (
            "gfx942",
            "amdgcn.s.barrier()",
            "amdgcn.s.barrier() @llvm.amdgcn.s.barrier()",
            "one barrier",
        ),
        ("gfx942", "amdgcn.mfma", "amdgcn.other", "stage of matrix products"),
        ("gfx1250", "amdgcn.wmma", "amdgcn.other", "stage of matrix products"),
        ("gfx942", "addrspace(3)", "addrspace(9)", "LDS reads"),
        ("gfx950", "raw.ptr.buffer.load", "other", "copies among"),
        ("gfx1250", "tensorcnt(i16 2)", "tensorcnt(i16 0)", "waits for copies"),
        ("gfx1250", "@sdpa_vote", "@other", "a vote for each"),
        ("gfx950", "@sdpa_tally", "@other", "one tally"),
        ("gfx950", "amdgpu_kernel", "other", "one kernel"),
        ("gfx942", " inreg ", " inreg, ", "arguments to load"),
        ("gfx950", "attributes #N", "attributes #99", "the kernel's attributes"),
        ("gfx950", "= getelementptr", "= call ptr @other", "instructions that can be moved"),
        ("gfx950", "#N = {", '#N = { "target-features"="+xnack"', "room for"),
    ],
)
def test_other_ir_is_refused(chip, found, changed, complaint):
    llvm_ir, constants = unhinted(chip)
    found, changed = (text.replace("#N", kernel_group(llvm_ir)) for text in (found, changed))
    with pytest.raises(triton.TritonError, match=complaint):
        pingpong_hints.with_hints(llvm_ir.replace(found, changed), constants)


@pytest.mark.parametrize(
    ("found", "changed", "complaint"),
    [
        (r"(insertelement <8 x i32> <(?:[^,]+, ){4}i32) 16", r"\1 64", "share by rows"),
        (r"i32>?, ptr addrspace\(1\)", "i32, ptr addrspace(9)", "from the table"),
    ],
)
def test_other_ways_to_read_pages_are_refused(found, changed, complaint):
    llvm_ir, constants = unhinted("gfx1250", "bf16")
    assert "!amdgpu.noclobber" in pingpong_hints.with_hints(llvm_ir, constants)
    with pytest.raises(triton.TritonError, match=complaint):
        pingpong_hints.with_hints(re.sub(found, changed, llvm_ir), constants)


@pytest.mark.parametrize(
    ("version", "missing", "complaint"),
    [((3, 9), r".*sched\.barrier\(i32 1\).*\n", "barriers that order"), ((3, 8), COEXEC, "coexec")],
)
def test_what_one_release_emits_must_be_there(monkeypatch, version, missing, complaint):
    llvm_ir, constants = unhinted("gfx1250")
    monkeypatch.setattr(pingpong_hints, "triton_version", lambda: version)
    with pytest.raises(triton.TritonError, match=complaint):
        pingpong_hints.with_hints(re.sub(missing, "", llvm_ir), constants)

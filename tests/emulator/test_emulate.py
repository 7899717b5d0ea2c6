"""`testing.emulate` as its users meet it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import assert_accurate, assert_same, random_inputs
from support.processes import run_python
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.testing import _disassembler, emulate


def test_launches_lists_the_kernels_in_order():
    with emulate("gfx950") as chip:
        assert chip.launches == []
        for dim in (128, 64, 128):
            attention(*random_inputs(dim=dim))
    attention(*random_inputs())
    assert chip.launches == ["fwd_bf16_d128", "fwd_bf16_d64", "fwd_bf16_d128"]


def test_it_nests_and_ends_with_its_block():
    inputs = random_inputs()
    with emulate("gfx942") as outer:
        with pytest.raises(KeyError), emulate("gfx950") as inner:
            attention(*inputs)
            raise KeyError
        attention(*inputs, scale=-1.0)
    assert (inner.launches, outer.launches) == (["fwd_bf16_d64"], ["fwd_bf16_d64_scaled"])
    assert explain(*inputs).backend == "cpu"


def test_each_thread_has_its_own_chip_and_launches():
    inputs = random_inputs(2, queries=100)
    native.clear_plans()

    def repeat(arch):
        assert explain(*inputs).backend == "cpu"
        with emulate(arch) as chip:
            results = [attention(*inputs) for _ in range(5)]
        assert chip.launches == ["fwd_narrow_bf16_d64"] * 5
        return results

    with emulate("gfx942") as idle, ThreadPoolExecutor(4) as pool:
        for first, *others in pool.map(repeat, ["gfx942", "gfx950"] * 2):
            assert_accurate(first, *inputs)
            for results in others:
                assert_same(results, first)
    assert idle.launches == []


def test_a_compiled_function_runs_on_the_chip():
    inputs, lengths = random_inputs(2), torch.tensor([16, 3])
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    with emulate("gfx942") as chip:
        assert_same(compiled(*inputs, lengths), attention(*inputs, lengths))
    assert chip.launches == ["fwd_bf16_d64"] * 2


def test_the_hosts_flushing_of_denormals_does_not_reach_the_chip():
    query, key, value = random_inputs(queries=1, dtype=torch.float32)
    value.fill_(1e-40)
    with emulate("gfx942"):
        assert torch.set_flush_denormal(True)
        try:
            output, _ = attention(query, key, value)
            assert (value * 1).view(torch.int32).count_nonzero() == 0
        finally:
            torch.set_flush_denormal(False)
    assert torch.equal(output, value)


@pytest.mark.parametrize(
    ("arch", "wave_order", "complaint"),
    [
        ("sm_90", "lockstep", "arch must be one of gfx942, gfx950, gfx1250, got 'sm_90'"),
        ("gfx942", "random", "wave_order must be one of lockstep, paced, to_barrier, got 'random'"),
    ],
)
def test_bad_arguments(arch, wave_order, complaint):
    with pytest.raises(ValueError, match=complaint), emulate(arch, wave_order=wave_order):
        pass


def test_an_old_disassembler_is_passed_over(tmp_path, monkeypatch):
    real, old = str(_disassembler.find_disassembler()), tmp_path / "llvm-objdump"
    old.write_text("#!/bin/sh\necho LLVM version 19.1.7 amdgcn")
    old.chmod(0o755)
    monkeypatch.setattr(_disassembler, "_candidates", lambda: [str(old), real])
    assert str(_disassembler.find_disassembler()) == real
    monkeypatch.setattr(_disassembler, "_candidates", lambda: [str(old)])
    with pytest.raises(RuntimeError, match=r"LLVM 22 or later.*llvm-tools=22"), emulate("gfx942"):
        pass


def test_ctrl_c_stops_a_long_launch():
    program = """
        import signal, torch
        from torch_sdpa_rocm import attention, testing
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        query = torch.ones(1, 1, 2**17, 64, dtype=torch.bfloat16)
        with testing.emulate("gfx942") as chip:
            attention(*[query[:, :, :1]] * 3)
            signal.alarm(1)
            try:
                attention(query, query, query)
            except KeyboardInterrupt:
                print(len(chip.launches))
    """
    result = run_python(program)
    assert result.stdout == "1\n", result.stderr

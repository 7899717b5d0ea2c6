"""The HIP side of the dispatcher, against the mock runtime."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import assert_accurate, check_call, random_inputs
from support.mock_hip import (
    DEVICES,
    GLOBAL_CAPTURE_MODE,
    MI300A,
    PARTITION,
    architecture,
    device_of,
    skip_unless_buildable,
)
from support.native import compile_cpp
from support.processes import run_python
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm._commands import info
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import _emulator


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", AMD_ARCHITECTURES)
def test_each_target_runs_what_explain_names(hip, name, dim):
    skip_unless_buildable(name)
    inputs = random_inputs(2, queries=300, dim=dim)
    with hip.standing_in(device_of(name)):
        check_call(*inputs, key_lengths=[300, 131], query_lengths=[17, 290], is_causal=True)
        assert {launch.kernel for launch in hip.launches} == set(explain(*inputs).kernels)


@pytest.mark.parametrize("is_hip_6", [False, True])
def test_the_count_of_xcds(hip, tmp_path, is_hip_6):
    library = tmp_path / "libhip.so"  # A GPU is opened once for each path.
    library.symlink_to(hip.library)
    hip.failing = {"hipDeviceGetAttribute"} if is_hip_6 else set()
    devices = 0, MI300A, PARTITION, 5, 6
    assert [native.open_stand_in(str(library), index).xcds for index in devices] == [8, 6, 1, 4, 1]
    assert hip.calls["hipGetLastError"] == len(devices) * is_hip_6


def test_the_emulator_stands_for_whole_chips():
    assert [native.open_stand_in(_emulator.__file__, index).xcds for index in range(3)] == [8] * 3


def test_another_device_is_current_only_during_the_call(hip):
    inputs = random_inputs()
    for device in (0, 4, 0, 4):
        with hip.standing_in(device):
            assert_accurate(attention(*inputs), *inputs)
        assert hip.current_device == 0
    assert [launch.device for launch in hip.launches] == [0, 4, 0, 4]
    assert sorted(device for _, _, device in hip.modules.values()) == [0, 4]
    native.clear_plans()
    assert (hip.modules, hip.calls["hipModuleUnload"], hip.faults) == ({}, 2, [])


def test_changing_shapes_share_one_plan(hip):
    hip.most_workgroups = 0
    with hip.standing_in():
        for step in range(1, 51):
            inputs = random_inputs(step % 3 + 1, step % 4 + 1, queries=step % 5 + 1, keys=step)
            lengths = torch.full(
                (len(inputs[0]),), step, dtype=[torch.int32, torch.int64][step % 2]
            )
            options = {"is_causal": step % 2 == 0, "alignment": "bottom_right", "scale": 1 / step}
            attention(*inputs, key_lengths=lengths, window_left=step, **options)
    assert (hip.calls["hipModuleLoadData"], len(hip.launches)) == (1, 50)


@pytest.mark.parametrize("dim", [5, 64])
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "fused"])
def test_usual_layouts_are_used_in_place(hip, layout, dim):
    inputs = {
        "bhsd": torch.randn(3, 2, 4, 9, dim).bfloat16(),
        "bshd": torch.randn(3, 2, 9, 4, dim).bfloat16().transpose(2, 3),
        "fused": torch.randn(2, 9, 3, 4, dim).bfloat16().permute(2, 0, 3, 1, 4),
    }[layout]
    lengths, bias = torch.tensor([9, 2]), torch.randn(9)
    with hip.standing_in():
        results = attention(*inputs, key_lengths=lengths, bias=bias)
    (launch,) = hip.launches
    names = [
        "query.data",
        "key.data",
        "value.data",
        "output.data",
        "logsumexp",
        "batch.keys.lengths.data",
        "bias.data",
    ]
    pointers = [tensor.data_ptr() for tensor in (*inputs, *results, lengths, bias)]
    assert [launch.arguments[name] for name in names] == pointers


@pytest.mark.parametrize(("offset", "gap"), [(1, 8), (0, 1), (4, 4), (8, 8)])
def test_alignment_promises_are_kept(hip, offset, gap):
    """The mock checks them, since a GPU that forgives a misaligned access would not tell."""
    *inputs, bias = torch.randn(4, 2, 2, 64, 64 + gap).bfloat16()[..., offset : offset + 64]
    with hip.standing_in():
        check_call(*inputs, bias=bias)


def test_a_batch_past_the_grid_limit_takes_several_launches(hip):
    query, key, value = random_inputs(400_000, 3, queries=1, keys=1, dim=1)
    hip.most_workgroups = 8
    output = torch.zeros_like(value)
    with hip.standing_in():
        torch.ops.sdpa_rocm.attention.out(
            query, key, value, output=output, logsumexp=torch.empty(400_000, 3, 1)
        )
    first, second = (launch.workgroups for launch in hip.launches)
    assert first + second == 1_200_000
    written = [*range(8), *range(first, first + 8)]
    assert output.flatten().nonzero().flatten().tolist() == written
    assert torch.equal(output.flatten()[written], value.flatten()[written])


@pytest.mark.parametrize("capturing", [False, True])
def test_threads_that_miss_together_keep_one_module(hip, capturing):
    hip.most_workgroups = 0
    hip.capturing = capturing
    all_missed = threading.Barrier(4, timeout=120)

    def find_kernel(*request):
        all_missed.wait()  # It could not be reached by all four if a lock were held.
        return hip.find_kernel(*request)

    def call(_):
        with hip.standing_in():
            attention(*random_inputs())
        assert hip.capture_mode == GLOBAL_CAPTURE_MODE

    native.set_kernel_source(find_kernel)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert (hip.calls["hipModuleLoadData"], len(hip.modules), len(hip.launches)) == (4, 1, 4)


@pytest.mark.parametrize(
    "function",
    [
        "hipGetDevice",
        "hipSetDevice",
        "hipModuleLoadData",
        "hipModuleGetFunction",
        "hipModuleLaunchKernel",
    ],
)
def test_a_failing_runtime_call_raises_and_leaks_nothing(hip, function):
    inputs = random_inputs()
    with hip.standing_in(4):
        hip.failing = {function}
        with pytest.raises(RuntimeError, match=f"{function} failed with hipErrorInvalidValue"):
            attention(*inputs)
        assert (hip.current_device, hip.calls["hipGetLastError"]) == (0, 1)
        hip.failing = set()
        assert_accurate(attention(*inputs), *inputs)
    assert len(hip.modules) == 1


def test_a_failing_unload_is_reported(hip, capfd):
    with hip.standing_in():
        attention(*random_inputs())
    hip.failing = {"hipModuleUnload"}
    native.clear_plans()
    assert "hipModuleUnload failed" in capfd.readouterr().err
    hip.modules.clear()


def test_an_error_of_the_generator_reaches_the_caller(hip):
    def refuse(*request):
        raise FileNotFoundError("no compiler")

    native.set_kernel_source(refuse)
    with hip.standing_in(), pytest.raises(FileNotFoundError, match="no compiler"):
        attention(*random_inputs())


def test_a_kernel_with_an_unknown_parameter_is_not_loaded(hip):
    def mismatched(*request):
        kernel = hip.find_kernel(*request)
        kernel.parameters[0] = ("query.data", 4)
        return kernel

    native.set_kernel_source(mismatched)
    with hip.standing_in(), pytest.raises(RuntimeError, match=r"'query\.data' of 4 bytes"):
        attention(*random_inputs())
    assert hip.calls["hipModuleLoadData"] == 0


def test_checking_lengths_in_gpu_memory_is_opt_in(hip, monkeypatch):
    inputs, lengths = random_inputs(), torch.tensor([17])
    monkeypatch.setenv("SDPA_ROCM_CHECK_LENGTHS", "1")
    with hip.standing_in():
        with pytest.raises(RuntimeError, match=r"key_lengths\[0\] must lie in 0..16, got 17"):
            attention(*inputs, key_lengths=lengths)
        hip.capturing = True
        with pytest.raises(RuntimeError, match="cannot read key_lengths during graph capture"):
            attention(*inputs, key_lengths=lengths)
    assert hip.launches == []


def test_log_has_one_line_per_new_plan(hip, monkeypatch, capfd):
    monkeypatch.setenv("SDPA_ROCM_LOG", "1")
    with hip.standing_in():
        for dim in (64, 64, 128, 64):
            attention(*random_inputs(dim=dim))
    lines = [line for line in capfd.readouterr().err.splitlines() if ": compiling " not in line]
    assert [line.split(",")[0] for line in lines] == [
        f"sdpa_rocm: new plan on device 0 (gfx942): fwd_bf16_d{dim}" for dim in (64, 128)
    ]


def test_exit_with_live_plans_is_clean(hip):
    # By then the mock's Python half is gone, so an unload would crash.
    result = run_python(f"""
        from support.checks import random_inputs
        from support.mock_hip import MockHip
        from torch_sdpa_rocm import attention
        with MockHip({hip.library!r}).standing_in() as hip:
            attention(*random_inputs())
        print(len(hip.modules))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")


@pytest.mark.skipif(torch.version.hip is not None, reason="the real libc10_hip is loaded")
def test_the_hip_runtime_is_the_one_behind_pytorch(hip, tmp_path):
    c10_hip = tmp_path / "libc10_hip.so"
    built = compile_cpp(
        "-shared", "-Wl,-soname,libc10_hip.so,--no-as-needed", hip.library, "-o", c10_hip
    )
    assert built.returncode == 0, built.stderr
    result = run_python(f"""
        import ctypes
        from support.mock_hip import MockHip
        from torch_sdpa_rocm._extension import native
        hip = MockHip({hip.library!r})
        ctypes.CDLL({str(c10_hip)!r})
        print(*(native.open_gpu(index).architecture for index in range({len(DEVICES)})))
    """)
    assert result.stdout.split() == [architecture(device) for device in range(len(DEVICES))]


def test_info_reports_a_device_that_pytorch_counts_and_hip_lacks(hip, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(native, "open_gpu", lambda _: native.open_stand_in(hip.library, 99))
    hip.failing = {"hipGetDevicePropertiesR0600"}
    report = info.run(argparse.Namespace())
    assert (report["ok"], report["gpus"]) == (False, [])
    text = info.describe(report)
    assert "PyTorch counts device 0, which cannot be opened: sdpa_rocm: hipGetDevice" in text
    assert "ROCR_VISIBLE_DEVICES=-1" in text

"""Which backend and kernel serve a call, and how to force the choice."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline

from support.checks import assert_accurate, random_inputs
from support.mock_hip import device_of
from support.processes import run_python
from torch_sdpa_rocm import attention, explain, use_backend


def outcome(hip, chip, forced, inputs, **options):
    with contextlib.ExitStack() as stack:
        if chip != "cpu":
            stack.enter_context(hip.standing_in(device_of(chip)))
        if forced:
            stack.enter_context(use_backend(forced))
        try:
            explanation = explain(*inputs, **options)
        except RuntimeError as error:
            return str(error)
    return " ".join([explanation.backend, *explanation.kernels])


def test_backend_table(hip):
    rows = [
        f"{chip}, D {dim}, forced {forced}: {outcome(hip, chip, forced, random_inputs(dim=dim))}"
        for chip, dim in [
            ("cpu", 300),
            ("gfx942", 64),
            ("gfx950", 64),
            ("gfx1250", 64),
            ("gfx942", 577),
            ("gfx90a", 64),
        ]
        for forced in (None, "asm", "generated", "reference")
    ]
    assert_expected_inline(
        "\n".join(rows),
        """\
cpu, D 300, forced None: cpu
cpu, D 300, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: the tensors are on the CPU
cpu, D 300, forced generated: sdpa_rocm: backend 'generated' was forced but cannot serve this call: the tensors are on the CPU
cpu, D 300, forced reference: reference
gfx942, D 64, forced None: generated fwd_bf16_d64
gfx942, D 64, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: AITER has no kernel for D 64 and Dv 64 on gfx942
gfx942, D 64, forced generated: generated fwd_bf16_d64
gfx942, D 64, forced reference: reference
gfx950, D 64, forced None: generated fwd_bf16_d64
gfx950, D 64, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: AITER has no kernel for D 64 and Dv 64 on gfx950
gfx950, D 64, forced generated: generated fwd_bf16_d64
gfx950, D 64, forced reference: reference
gfx1250, D 64, forced None: generated fwd_bf16_d64
gfx1250, D 64, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: there is no /gfx1250/fmha_fwd_bf16/fmha_bf16_pertokenBf16_hd64_128x256.co
gfx1250, D 64, forced generated: generated fwd_bf16_d64
gfx1250, D 64, forced reference: reference
gfx942, D 577, forced None: sdpa_rocm: the head dimensions of query and value must be at most 576 on a GPU, got 577 and 577
gfx942, D 577, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: AITER has no kernel for D 577 and Dv 577 on gfx942
gfx942, D 577, forced generated: sdpa_rocm: backend 'generated' was forced but cannot serve this call: the head dimensions of query and value must be at most 576 on a GPU, got 577 and 577
gfx942, D 577, forced reference: reference
gfx90a, D 64, forced None: sdpa_rocm: device 3 is gfx90a; the supported AMD GPUs are gfx942, gfx950, gfx1250
gfx90a, D 64, forced asm: sdpa_rocm: backend 'asm' was forced but cannot serve this call: device 3 is gfx90a; the supported AMD GPUs are gfx942, gfx950, gfx1250
gfx90a, D 64, forced generated: sdpa_rocm: backend 'generated' was forced but cannot serve this call: device 3 is gfx90a; the supported AMD GPUs are gfx942, gfx950, gfx1250
gfx90a, D 64, forced reference: reference""",
    )
    assert hip.calls["hipModuleLoadData"] == 0


def test_kernel_table(hip):
    usual = random_inputs()
    square = torch.zeros(16, 16)
    calls = {
        "lengths and band": (usual, {"key_lengths": torch.tensor([3]), "window_left": 2}),
        "fp16, wide values": (random_inputs(dtype=torch.float16, value_dim=200), {}),
        "fp32": (random_inputs(dtype=torch.float32, dim=7), {}),
        "no rows": (random_inputs(queries=0), {}),
        "negative scale": (usual, {"scale": -1.0}),
        "softcap": (usual, {"softcap": 30.0}),
        "key mask": (usual, {"bias": square[0].bool()}),
        "dense bias": (usual, {"bias": square.bfloat16()}),
        "dense bias, key starts": (usual, {"bias": square, "key_starts": torch.tensor([3])}),
        "transposed bias": (usual, {"bias": square.T}),
        "too many keys": ([t[:, :, :1].expand(1, 1, 2**28 + 1, 64) for t in usual], {}),
    }
    rows = [
        f"{name}: {outcome(hip, 'gfx950', None, inputs, **options)}"
        for name, (inputs, options) in calls.items()
    ]
    assert_expected_inline(
        "\n".join(rows),
        """\
lengths and band: generated fwd_bf16_d64
fp16, wide values: generated fwd_fp16_d64_dv200
fp32: generated fwd_fp32_d7
no rows: generated
negative scale: generated fwd_bf16_d64_scaled
softcap: generated fwd_bf16_d64_softcap
key mask: generated fwd_bf16_d64_bias_bool_keys
dense bias: generated fwd_bf16_d64_scaled_bias_bf16_aligned
dense bias, key starts: generated fwd_bf16_d64_scaled_bias_fp32_aligned
transposed bias: generated fwd_bf16_d64_scaled_bias_fp32_strided
too many keys: sdpa_rocm: Hq, Sq and Sk must be at most 268435456 on a GPU, got 1, 268435457 and 268435457""",
    )


def test_explanation_prints_well(hip):
    with hip.standing_in():
        explanation = explain(*random_inputs())
    assert list(explanation.declined) == ["asm", "tuned", "reference"]
    assert_expected_inline(
        str(explanation),
        """\
backend:  generated
tier:     portable
kernels:  fwd_bf16_d64
declined: asm (AITER has no kernel for D 64 and Dv 64 on gfx942)
declined: tuned (fwd_narrow is not expected to be faster for Sq up to 64; decode is not expected to be faster for Sk up to 64)
declined: reference (it runs only when forced)""",
    )


def test_an_unsupported_gpu_is_served_only_by_the_reference(hip):
    inputs = random_inputs()
    with hip.standing_in(device_of("gfx90a")):
        with pytest.raises(RuntimeError, match=r"is gfx90a; .* are gfx942, gfx950, gfx1250"):
            attention(*inputs)
        with use_backend("reference"):
            assert_accurate(attention(*inputs), *inputs)
    assert hip.launches == []


def chosen():
    return explain(*random_inputs()).backend


def test_use_backend_nests_unwinds_and_stays_on_its_thread():
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="'asm' was forced"), use_backend("asm"):
            chosen()
        assert (chosen(), pool.submit(chosen).result()) == ("reference", "cpu")
    assert chosen() == "cpu"


def test_the_setting_is_read_at_each_call_and_yields_to_use_backend(monkeypatch):
    monkeypatch.setenv("SDPA_ROCM_BACKEND", "reference")
    assert chosen() == "reference"
    monkeypatch.setenv("SDPA_ROCM_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"SDPA_ROCM_BACKEND must be .* got 'fastest'"):
        chosen()
    with use_backend("reference"):
        assert chosen() == "reference"
    monkeypatch.delenv("SDPA_ROCM_BACKEND")
    assert chosen() == "cpu"


@pytest.mark.parametrize("name", ["cpu", "", "ASM"])
def test_unknown_backend_names(name):
    with pytest.raises(ValueError, match="'asm', 'generated' or 'reference'"), use_backend(name):
        pass


def test_a_compiled_graph_reads_the_choice_when_it_runs():
    inputs = random_inputs()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    compiled(*inputs)
    with use_backend("asm"), pytest.raises(RuntimeError, match="'asm' was forced"):
        compiled(*inputs)


def test_calls_survive_a_thread_that_grows_the_environment():
    result = run_python(
        """
        import os, threading, torch, torch_sdpa_rocm
        inputs = torch.ones(3, 0, 1, 1, 8)
        def call():
            while not done:
                torch_sdpa_rocm.attention(*inputs)
        done = False
        thread = threading.Thread(target=call)
        thread.start()
        for index in range(20_000):
            os.environ[f"FILLER_{index}"] = "1"
        done = True
        thread.join()
        print(torch_sdpa_rocm.explain(*inputs).backend)
        """,
        SDPA_ROCM_BACKEND="reference",
    )
    assert (result.returncode, result.stdout) == (0, "reference\n")

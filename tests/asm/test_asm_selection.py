"""Which calls reach AITER's kernels, and the reason for each that does not."""

import contextlib
import re

import pytest
import torch
from expecttest import assert_expected_inline

from support.aiter import wheel_directory
from support.asm import without_estimates
from support.checks import check_call, check_gradients, random_inputs, with_tensors
from support.mock_hip import device_of
from torch_sdpa_rocm import explain, use_backend
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm.files import AsmFile
from torch_sdpa_rocm.testing import emulate


@pytest.fixture(autouse=True)
def _the_wheel(monkeypatch):
    monkeypatch.setenv("AITER_ASM_DIR", str(wheel_directory()))


def shaped(batch=2, heads=2, queries=300, keys=300, dim=128, dtype=torch.bfloat16):
    """Never read, so they take no memory."""
    return [torch.empty(batch, heads, rows, dim, dtype=dtype) for rows in (queries, keys, keys)]


def strided(*strides):
    return torch.empty_strided((2, 2, 300, 128), strides, dtype=torch.bfloat16)


@without_estimates()
def test_table():
    usual = query, key, value = shaped()
    lengths = torch.tensor([300, 7])
    causal = {"is_causal": True}
    calls = {
        "dense": (usual, {}),
        "causal": (usual, causal),
        "top left, Sq > Sk": (shaped(keys=200), {**causal, "alignment": "top_left"}),
        "bottom right, Sq > Sk": (shaped(keys=200), {**causal, "alignment": "bottom_right"}),
        "key_lengths": (usual, {"key_lengths": lengths}),
        "key_lengths, causal": (usual, {"key_lengths": lengths, **causal}),
        "both lengths, causal": (
            usual,
            {"key_lengths": lengths, "query_lengths": lengths, **causal},
        ),
        "key_starts, causal": (usual, {"key_starts": lengths, **causal}),
        "diagonal_offsets": (usual, {"diagonal_offsets": lengths, **causal}),
        "a window that hides nothing": (usual, {"window_left": 299, **causal}),
        "a window": (usual, {"window_left": 298, **causal}),
        "a window with offsets": (usual, {"window_left": 999, "diagonal_offsets": lengths}),
        "fp16": (shaped(dtype=torch.float16), {}),
        "D 64": (shaped(dim=64), {}),
        "bias": (usual, {"bias": torch.zeros(300)}),
        "softcap": (usual, {"softcap": 30.0}),
        "scale 0": (usual, {"scale": 0.0}),
        "huge scale": (usual, {"scale": 1e9}),
        "no keys": (shaped(keys=0), {}),
        "short": (shaped(queries=128), {}),
        "many heads": (shaped(1, 65536, 1, 1), {}),
        "misaligned": ([query, shaped(dim=129)[1][..., 1:], value], {}),
        "repeated rows": ([query, key, value[:, :, :1].expand(value.shape)], {}),
        "rows far apart": ([strided(0, 0, 2**20 + 8, 1), key, value], {}),
        "heads far apart": ([query, strided(0, 2**31, 128, 1), value], {}),
        "unlike K and V": ([query, key, strided(76800, 128, 256, 1)], {"key_lengths": lengths}),
    }
    rows = []
    for name, (inputs, options) in calls.items():
        with emulate("gfx950"):
            explanation = explain(*inputs, **options)
        kernels = " ".join(explanation.kernels).replace("aiter::fmha_fwd_hd128_", "")
        rows.append(f"{name}: {explanation.declined.get('asm', kernels)}")
    with emulate("gfx1250"):
        rows.append(f"gfx1250: {explain(*usual, key_lengths=lengths).declined['asm']}")
    assert_expected_inline(
        "\n".join(rows),
        """\
dense: bf16 asm_finish_bf16_d128
causal: bf16_causal asm_finish_bf16_d128
top left, Sq > Sk: bf16_causal bf16 asm_finish_bf16_d128
bottom right, Sq > Sk: bf16_causal asm_finish_bf16_d128
key_lengths: asm_prepare bf16_group asm_finish_bf16_d128
key_lengths, causal: asm_prepare bf16_causal_group bf16_group asm_finish_bf16_d128
both lengths, causal: asm_prepare bf16_causal_group asm_finish_bf16_d128
key_starts, causal: asm_prepare bf16_causal_group asm_finish_bf16_d128
diagonal_offsets: asm_prepare bf16_causal_group bf16_group asm_finish_bf16_d128
a window that hides nothing: bf16_causal asm_finish_bf16_d128
a window: AITER's kernels take no window_left
a window with offsets: AITER's kernels take no window_left
fp16: AITER's kernels take bfloat16, got float16
D 64: AITER has no kernel for D 64 and Dv 64 on gfx950
bias: AITER's kernels take no bias
softcap: AITER's kernels take no softcap
scale 0: AITER's kernels need a scale from 1e-30 to 1000, got 0
huge scale: AITER's kernels need a scale from 1e-30 to 1000, got 1e+09
no keys: there are no queries or no keys
short: it is not expected to be faster for Sq up to 128
many heads: Hq or Sq is too large for the grids of AITER's kernels
misaligned: the rows of key are not dense, apart and 16-byte aligned
repeated rows: the rows of value are not dense, apart and 16-byte aligned
rows far apart: the rows of query are over 2 MiB apart
heads far apart: one batch element of key spans about 4 GiB or more
unlike K and V: these strides would split the batch into launches too small to be faster
gfx1250: AITER's kernels for gfx1250 cannot read a padded batch in place""",
    )


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("options", [{}, {"key_lengths": [200, 0], "is_causal": True}], ids=str)
def test_asm_is_chosen_unasked(chip, options):
    inputs = random_inputs(2, queries=200, dim=128)
    with emulate(chip) as emulation:
        check_call(*inputs, **options)
        explanation = explain(*inputs, **with_tensors(options))
    assert explanation.backend == "asm" and emulation.launches == explanation.kernels * 2
    assert explanation.declined["generated"] == "the ASM kernels are expected to be faster"


@without_estimates()
def test_what_the_tagged_files_for_gfx1250_would_get_wrong_is_declined(hip):
    def as_tagged(kernel):
        quirks = frozenset(["near_keys", *["whole_key_tiles"] * (not kernel.is_causal)])
        return AsmFile(kernel, "trusted", "", quirks=quirks)

    def declined(inputs, **options):
        with emulate("gfx1250"):
            return explain(*inputs, **options).declined.get("asm")

    native.set_asm_source(as_tagged)
    assert declined(shaped(keys=512)) is None and declined(shaped(), is_causal=True) is None
    assert "multiple of 256" in declined(shaped())
    assert "multiple of 256" in declined(shaped(keys=200), is_causal=True, alignment="top_left")
    query, key, _ = shaped(1, 1, keys=1280)
    far = torch.empty_strided(key.shape, (0, 0, 2**20, 1), dtype=key.dtype)
    assert "2 GiB" in declined([query, far, key]) and "2 GiB" in declined([query, key, far])


class WentGenerated(Exception):
    """Saves compiling the generated kernels."""


def only_asm_helpers(hip, architecture, spec):
    if not re.search("asm|redo|delta", spec):
        raise WentGenerated
    return hip.find_kernel(architecture, spec)


def backward_of(hip, capfd, inputs, options, chip="gfx950", wanted=(True, True, True)):
    """The launches, which are not executed, or the logged reason against ASM."""
    hip.most_workgroups, hip.launches = 0, []
    output, logsumexp = torch.empty_like(inputs[0]), torch.empty(inputs[0].shape[:3])
    native.set_kernel_source(lambda *request: only_asm_helpers(hip, *request))
    with hip.standing_in(device_of(chip)), contextlib.suppress(WentGenerated):
        torch.ops._sdpa_rocm.attention_backward(
            output, None, output, logsumexp, [*wanted, False, False], *inputs, **options
        )
    reason = capfd.readouterr().err.partition("backward declined asm: ")[2].strip()
    ran = " ".join(launch.kernel for launch in hip.launches)
    return reason or re.sub(
        r"aiter::fmha_bwd_hd128_|_a32\w*pssk(ddv)?|(asm_)?bwd_|_bf16_d128", "", ran
    )


@without_estimates()
def test_backward_table(hip, capfd, monkeypatch):
    monkeypatch.setenv("SDPA_ROCM_LOG", "1")
    usual = query, key, value = shaped()
    lengths, causal = torch.tensor([300, 7]), {"is_causal": True}
    calls = {
        "dense": (usual, {}),
        "causal": (usual, causal),
        "grouped heads": ([query, key[:, :1], value[:, :1]], {}),
        "top left, Sq > Sk": (shaped(keys=200), {**causal, "alignment": "top_left"}),
        "top left, Sq < Sk": (shaped(keys=400), {**causal, "alignment": "top_left"}),
        "key_lengths": (usual, {"key_lengths": lengths}),
        "key_lengths, causal": (usual, {"key_lengths": lengths, **causal}),
        "both lengths, causal": (
            usual,
            {"key_lengths": lengths, "query_lengths": lengths, **causal},
        ),
        "diagonal_offsets": (usual, {"diagonal_offsets": lengths, **causal}),
        "fp32": (shaped(dtype=torch.float32), {}),
        "D 32": (shaped(dim=32), {}),
        "D 100": (shaped(dim=100), {}),
        "a window": (usual, {"window_left": 9, **causal}),
        "a window, gfx942": (shaped(queries=320, keys=320), {"window_left": 9, **causal}, "gfx942"),
        "a window in part steps": (usual, {"window_left": 9, **causal}, "gfx942"),
        "softcap": (usual, {"softcap": 30.0}),
        "one row": (shaped(queries=1), {}),
        "few rows": (shaped(queries=128), {}),
        "few keys": (shaped(keys=128), {}),
        "large": (shaped(1, 64, 2**17, 129), {}),
        "no dV": (usual, {}, "gfx950", (True, True, False)),
        "gfx1250": (usual, {}, "gfx1250"),
    }
    rows = [f"{name}: {backward_of(hip, capfd, *call)}" for name, call in calls.items()]
    torch.use_deterministic_algorithms(True)
    try:
        with use_backend("asm"):
            rows.append(f"deterministic: {backward_of(hip, capfd, usual, {})}")
    finally:
        torch.use_deterministic_algorithms(False)
    with use_backend("generated"):
        assert backward_of(hip, capfd, usual, {}) == ""
    assert_expected_inline(
        "\n".join(rows),
        """\
dense: delta preprocess bf16 dq_convert redo_dq redo_dkdv
causal: delta preprocess bf16_causal_br dq_convert redo_dq redo_dkdv
grouped heads: delta preprocess bf16 dq_convert dkdv_reduce redo_dq redo_dkdv
top left, Sq > Sk: delta preprocess bf16_causal dq_convert redo_dq redo_dkdv
top left, Sq < Sk: delta preprocess bf16_causal_br dq_convert dkdv_reduce redo_dq redo_dkdv
key_lengths: delta preprocess asm_prepare bf16_group dq_convert dkdv_reduce redo_dq redo_dkdv
key_lengths, causal: delta preprocess asm_prepare bf16_causal_group dq_convert dkdv_reduce redo_dq redo_dkdv
both lengths, causal: delta preprocess asm_prepare bf16_causal_br_group dq_convert dkdv_reduce redo_dq redo_dkdv
diagonal_offsets: AITER's backward kernels need a diagonal through the first key or the last
fp32: AITER has no backward kernel for float32 with D 128 and Dv 128 on gfx950
D 32: AITER has no backward kernel for bfloat16 with D 32 and Dv 32 on gfx950
D 100: AITER has no backward kernel for bfloat16 with D 100 and Dv 100 on gfx950
a window: AITER's kernels take no window_left
a window, gfx942: delta preprocess bf16_swa dq_convert redo_dq redo_dkdv
a window in part steps: AITER's kernel takes a window_left only in a dense batch with Sq = Sk, a multiple of 16
softcap: AITER's kernels take no softcap
one row: AITER's backward kernels need more than one row
few rows: it is not expected to be faster for Sq up to 128
few keys: it is not expected to be faster for Sk up to 128
large: the gradients of one batch element are beyond the reach of 32-bit offsets
no dV: AITER's kernels compute all of dQ, dK and dV, and not all are wanted
gfx1250: AITER's backward kernels for gfx1250 need Sq = Sk, a multiple of 128
deterministic: AITER's kernels add up dQ in no fixed order, and deterministic algorithms are on""",
    )


# Triton 3.6 builds no tuned kernel, and says so. The portable forward then keeps the residual.
@pytest.mark.filterwarnings("error", r"ignore:sdpa_rocm. fwd_.* found 3\.6")
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_the_wheel_trains(chip):
    with without_estimates(), emulate(chip) as emulation:
        check_gradients(*random_inputs(queries=200, dim=128))
    assert emulation.launches[2].startswith("aiter::fmha_bwd_hd128_bf16_a32")
    assert emulation._stream.launches[-1].matrix_instructions == 0  # Forward kept a residual.

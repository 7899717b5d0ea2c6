"""`explain` names the kernels that then launch, and `record` those that did."""

import collections
import contextlib
import dataclasses
import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_sdpa_rocm
from support import aiter
from support.asm import trusting_faulty_files
from support.checks import deterministic, random_inputs
from support.mock_hip import device_of
from torch_sdpa_rocm import attention, explain, record, use_backend
from torch_sdpa_rocm.generator import installed_triton
from torch_sdpa_rocm.generator.compiler import parameters_of
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import CHIPS, find_chip
from torch_sdpa_rocm.kernels.registry import KINDS
from torch_sdpa_rocm.testing import emulate

ANY = {
    "dtype": [torch.bfloat16] * 4 + [torch.float16, torch.float32],
    "dims": [(128, 128)] * 5 + [(64, 64), (256, 256), (192, 128), (40, 0)],
    "feature": [None] * 8 + ["bias", "mask", "softcap", "dropout", "scale", "window"],
}


@st.composite
def calls(draw, choices=ANY):
    """The operator, its inputs and its other arguments, on the default device."""

    def pick(*values):
        return draw(st.sampled_from(values))

    operator = pick("attention", "attention", "varlen_attention", "paged_attention")
    dtype, (dim, value_dim), feature = (pick(*values) for values in choices.values())
    batch, (heads, key_heads) = pick(2, 1, 5), pick((2, 2), (16, 2))
    queries, keys = pick(
        (256, 256), (300, 300), (1024, 1024), (300, 144), (1, 1024), (9, 48), (0, 16), (200, 0)
    )
    inputs = [
        torch.zeros(batch, count, rows, width, dtype=dtype)
        for count, rows, width in [
            (heads, queries, dim),
            (key_heads, keys, dim),
            (key_heads, keys, value_dim),
        ]
    ]
    options = {
        "softcap": {"softcap": 20.0},
        "scale": {"scale": -0.1},
        "window": {"window_left": 7},
    }.get(feature, {})
    lengths = torch.full([batch], keys)
    if operator == "paged_attention":
        size = 4 if keys % 16 else pick(4, 16)
        pages = keys // size
        caches = [x.unflatten(2, (pages, size)).transpose(1, 2).flatten(0, 1) for x in inputs[1:]]
        table = torch.arange(batch * pages).view(batch, pages)
        if draw(st.booleans()):
            inputs[0] = inputs[0].transpose(1, 2).flatten(0, 1)
            options |= {"cu_seqlens_q": torch.arange(batch + 1) * queries, "max_seqlen_q": queries}
        return (
            operator,
            [inputs[0], *caches],
            options | {"block_table": table, "key_lengths": lengths},
        )

    options["is_causal"] = draw(st.booleans())
    if feature == "dropout":
        options["dropout_p"] = 0.1
    if operator == "varlen_attention":
        inputs = [tensor.transpose(1, 2).flatten(0, 1) for tensor in inputs]
        for side, longest in (("q", queries), ("k", keys)):
            options[f"cu_seqlens_{side}"] = torch.arange(batch + 1) * longest
            options[f"max_seqlen_{side}"] = longest
    else:
        options["alignment"] = pick("bottom_right", "top_left")
        options |= pick({}, {"key_lengths": lengths})
        if feature in ("bias", "mask"):
            options["bias"] = torch.ones(keys, dtype=dtype if feature == "bias" else torch.bool)
            options["bias"].requires_grad_(feature == "bias" and draw(st.booleans()))
    for tensor, name in zip(inputs, "qkv", strict=True):
        tensor.requires_grad_(name in pick("qkv", "qkv", "qkv", "qkv", "qkv", "", "", "k", "v"))
    return operator, inputs, options


def check_call(call, launches_of):
    """Returns the explanation of each pass."""
    operator, inputs, options = call
    try:
        expected = explain(*inputs, operator, **options)
    except RuntimeError as refusal:
        with pytest.raises(RuntimeError, match=re.escape(str(refusal))):
            getattr(torch_sdpa_rocm, operator)(*inputs, **options)
        return []
    results = []
    with record() as recorded:
        run = functools.partial(getattr(torch_sdpa_rocm, operator), *inputs, **options)
        assert launches_of(lambda: results.extend(run())) == expected.kernels
        assert results[0].requires_grad == (expected.backward is not None)
        if expected.backward:
            grad = torch.zeros_like(results[0])
            assert launches_of(lambda: results[0].backward(grad)) == expected.backward.kernels
    passes = [dataclasses.replace(expected, backward=None), *filter(None, [expected.backward])]
    assert recorded == passes
    for run in passes:
        is_only_decoded = not any(name.startswith(("fwd", "mla")) for name in run.kernels)
        has_chunks = operator == "paged_attention" and run.sizes[1] > 16 and run.tier == "tuned"
        assert ("tuned" in run.declined) == (
            run.tier == "portable" or (has_chunks and is_only_decoded)
        )
    return passes


@functools.cache
def hollow_kernel(architecture, spec_json):
    """It takes the real one's arguments and tiles, and no time to compile."""
    spec = KernelSpec(**json.loads(spec_json))
    return dataclasses.replace(
        find_kernel("gfx942", KernelSpec("bf16", 0, 0, kind="order_by_length")),
        name=spec.name,
        architecture=architecture,
        parameters=parameters_of(spec),
        tile_rows=choose_tiles(spec, find_chip(architecture)).rows,
        shared_bytes=1 << 16,
    )


@pytest.mark.parametrize("chip", [chip.architecture for chip in CHIPS])
def test_the_kernels_named_are_those_that_launch(hip, chip, monkeypatch):
    """Nothing executes here. Every emulated test holds the real kernels to `explain` as well."""
    monkeypatch.setenv("AITER_ASM_DIR", aiter.CHOSEN_DIRECTORY or str(aiter.wheel_directory()))
    monkeypatch.setattr(installed_triton, "triton_version", lambda: (3, 9))
    hip.kernel_source, hip.most_workgroups = hollow_kernel, 0
    seen = collections.defaultdict(set)

    def launches_of(run):
        hip.launches.clear()
        run()
        return [launch.kernel for launch in hip.launches]

    @settings(max_examples=400)
    @given(calls(), st.sampled_from([None] * 6 + ["asm", "generated"]), st.integers(0, 7))
    def check(call, forced, mode):
        with use_backend(forced) if forced else contextlib.nullcontext(), deterministic(mode == 7):
            for run in check_call(call, launches_of):
                seen[run.operator, run.direction].add(run.tier)

    with trusting_faulty_files(monkeypatch), hip.standing_in(device_of(chip)):
        check()
    has_asm = {"gfx942": ["forward"], "gfx950": ["forward", "backward"]}.get(chip, [])
    for operator in ("attention", "varlen_attention"):
        for direction in ("forward", "backward"):
            tiers = {"portable"} | ({"asm"} if direction in has_asm else set())
            tiers |= {"tuned"} if direction == "forward" or chip == "sm_90" else set()
            assert seen[operator, direction] >= tiers, (operator, direction)
    assert "tuned" in seen["paged_attention", "forward"]


@pytest.mark.gpu
def test_the_kernels_named_are_those_that_the_profiler_sees():
    def launches_of(run):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
            torch.cuda.synchronize()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events if event.name.startswith((*KINDS, "aiter::"))]

    @settings(max_examples=60)
    @given(calls({"dtype": [torch.bfloat16], "dims": [(128, 128)], "feature": [None]}))
    def check(call):
        check_call(call, launches_of)

    with torch.device("cuda"):
        check()


def test_why_no_tuned_kernel_runs(hip):
    def why(chip="sm_90", wanted=3, dim=128, queries=300, keys=300, **options):
        dtype = options.pop("dtype", torch.bfloat16)
        inputs = random_inputs(1, 4, queries, keys, key_heads=2, dim=dim, dtype=dtype)
        for tensor in inputs[:wanted]:
            tensor.requires_grad_()
        with hip.standing_in(device_of(chip)):
            forward = explain(*inputs, **options)
        return " | ".join(run.declined.get("tuned", "runs") for run in (forward, forward.backward))

    with deterministic():
        in_order = why()
    lines = [
        why(),
        why("gfx950", dim=100),
        why(dim=264),
        why(dtype=torch.float32),
        why(softcap=500.0),
        why(scale=-1e35),
        why(keys=32),
        why(queries=1, bias=torch.zeros(4, 1, 300)),
        why(queries=0),
        why(wanted=2),
        in_order,
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
runs | runs
fwd_pingpong takes D/Dv 32/32 to 256/256 in steps of 8 or 192/128, got 100/100 | bwd_one_pass takes D/Dv 32/32 to 128/128 in steps of 8, got 100/100; bwd_wide_dkdv takes D/Dv 136/136 to 256/256 in steps of 8 or 192/128, got 100/100
fwd_hopper takes D/Dv 32/32 to 256/256 in steps of 8 or 192/128, got 264/264 | bwd_hopper takes D/Dv 32/32 to 256/256 in steps of 8 or 192/128, got 264/264
fwd_hopper takes no fp32 | bwd_hopper takes no fp32
fwd_hopper takes a soft cap from 1/128 to 128, got 500 | bwd_hopper takes a soft cap from 1/128 to 128, got 500
fwd_hopper takes no scale of -1e+35 | bwd_hopper takes no scale of -1e+35
runs | bwd_hopper is not expected to be faster for Sk up to 32
fwd_hopper is not expected to be faster for Sq up to 64; decode takes one row of bias for each key head | bwd_hopper is not expected to be faster for Sq up to 64
there are no queries or no keys | there are no queries or no keys
runs | bwd_hopper computes all of dQ, dK and dV, and not all are wanted
runs | bwd_hopper adds up dQ in no fixed order, and deterministic algorithms are on""",
    )


def test_a_tuned_kernel_that_cannot_be_had_is_not_named(hip, monkeypatch):
    inputs = random_inputs(queries=600)
    hip.kernel_source = lambda chip, spec: (
        "it broke" if "pingpong" in spec else hollow_kernel(chip, spec)
    )
    hip.most_workgroups = 0
    with hip.standing_in():
        monkeypatch.setattr(installed_triton, "triton_version", lambda: (3, 10))
        assert "builds on Triton 3.7 to 3.9" in explain(*inputs).declined["tuned"]
        attention(*inputs)
        assert explain(*inputs).declined["tuned"] == "fwd_pingpong cannot be had: it broke"
        assert explain(*inputs).kernels == [launch.kernel for launch in hip.launches]


def test_backward_is_explained_only_if_a_gradient_is_wanted():
    inputs, bias = random_inputs(), torch.zeros(16, requires_grad=True)
    assert explain(*inputs).backward is None
    with torch.no_grad():
        assert explain(*inputs, bias=bias).backward is None
    backward = explain(*inputs, bias=bias).backward
    assert (backward.operator, backward.direction) == ("attention", "backward")
    assert (backward.backend, backward.tier, backward.backward) == ("cpu", "cpu", None)


@pytest.mark.parametrize("wants_more", [False, True])
def test_under_torch_func(hip, wants_more):
    hip.kernel_source, hip.most_workgroups, expected = hollow_kernel, 0, []

    def loss(*inputs):
        expected.append(explain(*inputs))
        return attention(*inputs)[0].sum()

    inputs = [tensor.requires_grad_(wants_more) for tensor in random_inputs(queries=200)]
    with hip.standing_in(device_of("sm_90")):
        torch.func.grad(loss, (0, 1, 2))(*inputs)
    (forward,) = expected
    assert forward.kernels + forward.backward.kernels == [launch.kernel for launch in hip.launches]
    assert "needs a residual" in forward.backward.declined["tuned"]


@pytest.mark.filterwarnings("error")
def test_recording_leaves_aiters_files_alone_under_another_backend(monkeypatch, tmp_path):
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path / "missing"))
    with emulate("gfx942"), use_backend("reference"), record() as recorded:
        attention(*random_inputs(queries=256, dim=128))
    assert recorded[0].declined["asm"] == "another backend was forced"


def test_dropout_needs_no_seed_and_draws_none():
    inputs = random_inputs()
    state = torch.get_rng_state()
    with emulate("gfx942"):
        assert explain(*inputs, dropout_p=0.5).kernels == ["fwd_bf16_d64_dropout"]
    assert torch.equal(state, torch.get_rng_state())


def test_a_paged_call_follows_autocast_and_refuses_gradients():
    query, cache = torch.zeros(1, 1, 1, 64), torch.zeros(1, 1, 16, 64, dtype=torch.float16)
    options = {"block_table": torch.tensor([[0]]), "key_lengths": torch.tensor([5])}
    with emulate("gfx942"), torch.autocast("cpu"):
        (kernel,) = explain(query, cache, cache, "paged_attention", **options).kernels
        assert kernel.endswith("_fp16_d64_scaled_pages_fp16_rows16")
        with pytest.raises(RuntimeError, match="paged_attention is not differentiable, but query"):
            explain(query.requires_grad_(), cache, cache, "paged_attention", **options)


@pytest.mark.parametrize("operator", ["scaled_dot_product_attention", torch.tensor([3])])
def test_an_unknown_operator(operator):
    with pytest.raises(ValueError, match="operator must be one of attention, varlen_attention"):
        explain(*random_inputs(), operator)


def test_record_sees_other_threads_and_compiled_code():
    inputs = [tensor.requires_grad_() for tensor in random_inputs()]
    compiled = torch.compile(attention, fullgraph=True)
    with record() as outer:
        with record() as inner, ThreadPoolExecutor(1) as pool:
            pool.submit(attention, *inputs).result()
        with emulate("gfx942") as chip:
            compiled(*inputs)[0].sum().backward()
        explain(*inputs)
    attention(*inputs)
    assert [run.tier for run in inner] == ["cpu"]
    assert [(run.direction, run.tier) for run in outer[1:]] == [
        ("forward", "portable"),
        ("backward", "portable"),
    ]
    assert outer[1].kernels + outer[2].kernels == chip.launches


def test_a_refused_call_is_not_recorded_and_ends_the_recording():
    with pytest.raises(RuntimeError, match="was forced"), record() as recorded, use_backend("asm"):
        attention(*random_inputs())
    attention(*random_inputs())
    assert recorded == []


def test_a_recording_prints_as_a_table():
    with emulate("gfx942"), record() as recorded:
        for keys in (100, 101, 102):
            attention(*random_inputs(2, 4, 1, keys, key_heads=2), torch.tensor([5, 9]))
        inputs = [tensor.requires_grad_() for tensor in random_inputs(queries=20)]
        attention(*inputs, is_causal=True, window_left=4)[0].sum().backward()
    assert_expected_inline(
        str(recorded),
        """\
Count  Operator   Pass      Call                               B  Sq  Sk       Tier
3      attention  forward   bfloat16 D=64 H=4/2 padded         2  1   100-102  tuned
    not asm: AITER has no kernel for D 64 and Dv 64 on gfx942
1      attention  forward   bfloat16 D=64 H=1/1 causal window  1  20  20       portable
    not asm: AITER has no kernel for D 64 and Dv 64 on gfx942
    not tuned: fwd_narrow is not expected to be faster for Sq up to 64
1      attention  backward  bfloat16 D=64 H=1/1 causal window  1  20  20       portable
    not asm: AITER's kernels take no window_left
    not tuned: bwd_few_keys is not expected to be faster for Sq up to 64""",
    )

"""AITER's backward kernels behind the dispatcher meet the contract."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.asm import (
    BOTTOM_RIGHT,
    MASKS,
    TOP_LEFT,
    by_row,
    emulating,
    in_a_longer_buffer,
    on,
    sequence_first,
)
from support.bundles import bundle_specs
from support.checks import NAN, check_gradients, random_grads, with_tensors
from support.mock_hip import skip_unless_buildable
from torch_sdpa_rocm import attention, use_backend
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.testing._accuracy import fill_padding, gradient_inaccuracy, gradients_of
from torch_sdpa_rocm.testing._audit import audit_kernel

GFX9 = [(source, chip, 128) for source in ("wheel", "checkout") for chip in ("gfx942", "gfx950")]
GFX950 = [place for place in GFX9 if "gfx950" in place]
EVERY = [*GFX9, ("checkout", "gfx1250", 128)]
NAMES = ("query", "key", "value")
WITH_DTYPES = pytest.mark.parametrize(
    ("asm", "dtype"),
    [(place, torch.bfloat16) for place in GFX9] + [(place, torch.float16) for place in GFX950],
    ids=str,
    indirect=["asm"],
)


@pytest.fixture
def asm(request, monkeypatch, tmp_path):
    with emulating(*request.param, monkeypatch, tmp_path) as asm:
        yield asm


def backward_launches(asm):
    return [launch for launch in asm.launches if "_bwd_" in launch.kernel]


def differentiate(asm, grads, arguments, launches=1):
    """The backward operator alone, so that ASM can be forced whatever forward would take."""
    with use_backend("reference"):
        saved = attention(**arguments)
    earlier = len(backward_launches(asm))
    with use_backend("asm"):
        found = torch.ops._sdpa_rocm.attention_backward(
            *grads, *saved, [True, True, True, False, False], **arguments
        )
    assert len(backward_launches(asm)) - earlier == launches
    return dict(zip(NAMES, found, strict=False))


def check(asm, inputs, *, uses=(True, True), layout=None, launches=1, **options):
    """With NaN in the padding. `uses` says which of the output and the logsumexp the loss uses."""
    options = with_tensors(options)
    fill_padding(*inputs, options)
    arguments = dict(zip(NAMES, inputs, strict=True), **options)
    grad_output, grad_logsumexp = random_grads(**arguments)
    grads = (
        (layout(grad_output) if layout else grad_output) if uses[0] else None,
        grad_logsumexp if uses[1] else None,
    )
    gradients = differentiate(asm, grads, arguments, launches)
    assert gradient_inaccuracy(gradients, grads, **arguments) is None


@WITH_DTYPES
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled
def test_dense(asm, mask, dtype):
    for queries, keys in [(641, 641), (70, 530), (530, 33)]:
        check(asm, asm.inputs(1, 1, queries, keys, dtype=dtype), **MASKS[mask])


@on([("checkout", "gfx950", 128)])
def test_the_file_that_overruns_a_part_tile_gets_only_whole_ones(asm):
    for queries, keys in [(512, 512), (200, 200), (300, 300), (400, 300)]:
        check(asm, asm.inputs(2, 4, queries, keys, key_heads=2), **BOTTOM_RIGHT)
    assert [launch.kernel.endswith("group") for launch in asm.launches] == [False] * 2 + [True] * 2


@on(EVERY)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("uses", [(True, False), (False, True), (True, True)], ids=str)
def test_gradients_from_either_result(asm, uses, is_causal):
    check(asm, asm.inputs(1, 1, 384), uses=uses, is_causal=is_causal)


@on(EVERY)
@pytest.mark.parametrize("is_heads_last", [False, True], ids=["bhsd", "bshd"])
@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2)])
def test_dense_heads(asm, heads, key_heads, is_heads_last):
    inputs = asm.inputs(2, heads, 128, 256, key_heads=key_heads, heads_last=is_heads_last)
    check(asm, inputs, uses=(True, False), **TOP_LEFT)


@on(GFX9)
@pytest.mark.parametrize("keys", [1, 40])
def test_dense_rows_without_keys(asm, keys):
    check(asm, asm.inputs(2, 4, 107, keys, key_heads=2), **BOTTOM_RIGHT)


@WITH_DTYPES
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled
def test_padded(asm, mask, dtype):
    lengths = {
        "query_lengths": [530, 0, 257, 513, 1, 530],
        "key_lengths": [530, 64, 0, 193, 257, 1],
    }
    check(asm, asm.inputs(6, 1, 530, dtype=dtype), **lengths, **MASKS[mask])


@on(GFX9)
@pytest.mark.parametrize(
    "options",
    [
        {"key_lengths": [270, 77, 0]},
        {"key_lengths": [270, 77, 0], "is_causal": True},
        {"query_lengths": [270, 77, 0], "is_causal": True},
        {"key_starts": [0, 77, 270], "is_causal": True},
        {"key_starts": [260, 1, 9], "key_lengths": [270, 140, 8], "is_causal": True},
        {"key_starts": [3, 100, 9], "query_lengths": [9, 270, 0], **BOTTOM_RIGHT},
        {"key_lengths": [2**32 + 3, -1, 271], "query_lengths": [2**40, 9, -5]},
    ],
    ids=lambda options: "+".join(options),
)
def test_training_chooses_asm_unasked(asm, options):
    inputs, options = asm.inputs(3, 2, 270, key_heads=1, heads_last=True), with_tensors(options)
    arguments = dict(zip(NAMES, inputs, strict=True)) | {
        name: value.clamp(0, 270) if name.endswith("lengths") else value
        for name, value in options.items()
    }
    fill_padding(*inputs, arguments)
    grads = random_grads(**arguments)[0], None
    gradients = gradients_of(attention, grads, NAMES, **arguments | options)
    assert gradient_inaccuracy(gradients, grads, **arguments) is None
    assert len(backward_launches(asm)) == 1


@on([(*place[:2], dim) for place in GFX9 for dim in (64, 72, 136)])
@pytest.mark.sampled
def test_other_head_sizes(asm):
    """With NaN between the rows, which a kernel that is wider than D must not read."""

    def among_nan(tensor):
        return torch.cat([tensor, torch.full_like(tensor, NAN)], 3)[..., : asm.dim]

    inputs = [among_nan(tensor) for tensor in asm.inputs(2, 2, 150, 270, key_heads=1)]
    check(asm, inputs, layout=among_nan)
    check(asm, inputs, key_lengths=[270, 9], query_lengths=[150, 70], **BOTTOM_RIGHT)


@on([(*place[:2], 72) for place in GFX9])
def test_a_narrower_head_trains_on_them_with_a_residual(asm):
    check_gradients(*asm.inputs(1, 1, 130), is_causal=True)
    assert asm.emulation.launches[:2] == ["fwd_narrow_bf16_d72", "asm_bwd_preprocess_bf16_d72"]
    assert len(backward_launches(asm)) == 1
    assert asm.emulation._stream.launches[-1].matrix_instructions == 0  # Nothing is redone.


@on([(*place[:2], 192) for place in GFX950])
def test_values_narrower_than_the_keys(asm):
    check(asm, asm.inputs(2, 2, 270, 200, key_heads=1, heads_last=True), **TOP_LEFT)
    check(asm, asm.inputs(1, 1, 200, 200), is_causal=True)


@on([place for place in GFX9 if "gfx942" in place])
@pytest.mark.parametrize(("left", "right"), [(0, 0), (127, 0), (30, 200), (250, None)])
def test_a_window(asm, left, right):
    inputs = asm.inputs(2, 2, 400, key_heads=1)
    check(asm, inputs, window_left=left, window_right=right, alignment="top_left")
    assert "_swa_" in asm.launches[-1].kernel


@on([place for place in GFX9 if "gfx942" in place])
def test_a_window_takes_no_nan_from_the_next_head(asm):
    arguments = dict(zip(NAMES, asm.inputs(1, 2, 208), strict=True), is_causal=True, window_left=40)
    grad = torch.randn_like(arguments["query"])
    grad[0, 1] = NAN
    found = differentiate(asm, (grad, None), arguments)
    assert all(each[0, 0].isfinite().all() and each[0, 1].isnan().all() for each in found.values())


@on(GFX950)
def test_fp16_follows_a_generated_forward(asm):
    check_gradients(*asm.inputs(1, 1, 130, dtype=torch.float16), is_causal=True)
    forward, _, backward, *_ = asm.emulation.launches
    assert forward == "fwd_narrow_fp16_d128"
    assert backward.startswith("aiter::fmha_bwd_hd128_fp16")


def fused(*inputs):
    return by_row(torch.cat(inputs, 1)).split([tensor.shape[1] for tensor in inputs], 1)


def each(*layouts):
    return lambda *inputs: [f(t) if f else t for f, t in zip(layouts, inputs, strict=True)]


# The inputs, dO, and how many of the four a padded call copies.
LAYOUTS = {
    "bhsd": (each(None, None, None), None, 0),
    "bshd": (each(*[by_row] * 3), by_row, 0),
    "fused": (fused, by_row, 0),
    "only_q_by_row": (each(by_row, None, None), by_row, 0),
    "unlike_values": (each(None, None, by_row), by_row, 2),
    "sliced": (each(*[in_a_longer_buffer] * 3), None, 3),
    "sbhd": (each(*[sequence_first] * 3), sequence_first, 4),
    "transposed_grad": (each(None, None, None), lambda t: t.mT.contiguous().mT, 1),
}


@on(GFX9)
@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sampled
def test_layouts(asm, name, heads):
    arrange, layout, copies = LAYOUTS[name]
    inputs = arrange(*asm.inputs(2, heads, 40, key_heads=2))
    check(asm, inputs, layout=layout)
    check(asm, inputs, layout=layout, key_lengths=[9, 33])

    arguments = dict(zip(NAMES, inputs, strict=True), key_lengths=torch.tensor([9, 33]))
    saved, grad = attention(**arguments), (layout or torch.clone)(inputs[0].contiguous())
    with use_backend("asm"), torch.profiler.profile() as profile:
        torch.ops._sdpa_rocm.attention_backward(
            grad, None, *saved, [True, True, True, False, False], **arguments
        )
    assert sum(event.name == "aten::copy_" for event in profile.events()) == copies


@on(EVERY)
@pytest.mark.parametrize(
    "strides",
    [(2**16, 128, 128, 1), (128, 2**16, 128, 1), (2**30, 2**16, 128, 1)],
    ids=["heads_overlap", "elements_overlap", "elements_2_gib_apart"],
)
def test_a_query_whose_strides_the_kernels_would_misjudge(asm, strides):
    query, key, value = asm.inputs(2, 2, 128)
    spread = torch.empty_strided(query.shape, strides, dtype=query.dtype).normal_()
    check(asm, [spread, key, value])


@on(EVERY)
@pytest.mark.parametrize(
    ("batch", "rows", "strides", "launches"),
    [(4, 128, (2**29 + 2**28 - 2**20, 0, 1024, 1), 2), (1, 1408, (0, 0, 2**20, 1), 1)],
    ids=["batch_past_4_gib", "rows_2_mib_apart"],
)
def test_offsets_near_32_bits(asm, batch, rows, strides, launches):
    memory = torch.empty(2**31 + 2**29, dtype=torch.bfloat16)  # Only touched pages take memory.
    offsets = iter(range(0, 2048, 128))

    def spread(tensor):
        return memory.as_strided(tensor.shape, strides, next(offsets)).copy_(tensor)

    inputs = [spread(tensor) for tensor in asm.inputs(batch, 1, rows)]
    for lengths in [None] + [torch.tensor([rows - 1] * batch)] * asm.takes_lengths:
        options = {"is_causal": True, "key_lengths": lengths, "query_lengths": lengths}
        check(asm, inputs, layout=spread, launches=launches, **options)


@WITH_DTYPES
@pytest.mark.parametrize("mask", MASKS)
def test_keys_past_the_end_get_no_weight_when_all_scores_are_far_below_zero(asm, mask, dtype):
    for options in ({}, {"key_lengths": [27]}):
        query, key, value = asm.inputs(1, 1, 50, 37, dtype=dtype)
        check(asm, [query / 4 + 4, key / 4 - 4, value], **options, **MASKS[mask])


@on(EVERY)
def test_a_logsumexp_of_minus_infinity_in_a_live_row_gives_no_nan(asm):
    inputs = asm.inputs(1, 1, 128)
    output, logsumexp = attention(*inputs)
    grad, logsumexp[0, 0, 5] = torch.randn_like(output), -torch.inf
    with use_backend("asm"):
        found = torch.ops._sdpa_rocm.attention_backward(
            grad, None, output, logsumexp, [True, True, True, False, False], *inputs
        )
    assert backward_launches(asm) and not found[0][0, 0, 5].any()
    assert all(gradient.isfinite().all() for gradient in found)


@on(GFX9)
def test_work_follows_the_true_lengths(asm):
    def work(padded, length):
        lengths = torch.tensor([length])
        check(asm, asm.inputs(1, 1, padded), key_lengths=lengths, query_lengths=lengths)
        return asm.launches[-1].matrix_instructions

    assert work(192, 192) == work(1024, 192) < work(1024, 576) / 3


@on(GFX9)
def test_random_calls(asm):
    @settings(max_examples=12)
    @given(st.data())
    def check_drawn(data):
        draw = data.draw
        batch, key_heads, group = (draw(st.integers(1, limit)) for limit in (3, 2, 2))
        queries, keys = draw(st.integers(2, 400)), draw(st.integers(1, 560))
        torch.manual_seed(queries)
        sizes = batch, key_heads * group, queries, keys
        inputs = asm.inputs(*sizes, key_heads=key_heads, heads_last=draw(st.booleans()))

        def per_batch(highest):
            return st.lists(st.integers(0, highest), min_size=batch, max_size=batch)

        optional = {
            "key_lengths": per_batch(keys),
            "query_lengths": per_batch(queries),
            "key_starts": per_batch(keys // 2),
        }
        options = draw(st.fixed_dictionaries({}, optional=optional))
        check(asm, inputs, **options, **MASKS[draw(st.sampled_from(list(MASKS)))])

    check_drawn()


@pytest.mark.parametrize(("chip", "count"), [("gfx942", 6), ("gfx950", 9), ("gfx1250", 3)])
def test_a_bundle_for_training_holds_the_helpers_and_they_pass_the_audit(chip, count):
    skip_unless_buildable(chip)
    helpers = [spec for spec in bundle_specs(chip, "--backward") if spec.kind.startswith("asm_bwd")]
    assert len(helpers) == count
    for spec in helpers:
        report = audit_kernel(find_kernel(chip, spec))
        assert (report["problems"], report["vector_spills"]) == ([], 0)

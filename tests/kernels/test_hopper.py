"""The kernels for Hopper. As `gpu_tuned`, the suite runs forward too, and backward if long."""

import json
import re

import pytest
import torch

from support.bundles import bundle_specs
from support.checks import check_call, check_gradients, deterministic, random_inputs
from support.packing import check_packed
from torch_sdpa_rocm import attention, explain
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import compiler, installed_triton, store
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.tile_table import choose_tiles
from torch_sdpa_rocm.kernels.chips import find_chip

FORWARD = {"open_queue", "fwd_hopper"}
ONE_PASS = FORWARD | {
    "bwd_preprocess",
    "bwd_hopper",
    "bwd_postprocess",
    "bwd_redo_dq",
    "bwd_redo_dkdv",
}
TWO_PASSES = {"bwd_dq", "bwd_dkdv"}
DIMS = [64, 96, 128, 160, 256]
SIZES = [{"dim": dim} for dim in DIMS] + [{"dim": 192, "value_dim": 128}]
each_size = pytest.mark.parametrize("size", SIZES, ids=lambda s: "/".join(map(str, s.values())))


@pytest.fixture
def loaded():
    """The kinds of the kernels that a test loads."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is no Hopper")
    kinds = set()

    def note(architecture, spec):
        kernel = store.kernel_for_dispatcher(architecture, spec)
        if not isinstance(kernel, str):
            kinds.add(json.loads(spec)["kind"])
        return kernel

    torch.cuda.synchronize()
    native.clear_plans()
    native.set_kernel_source(note)
    with torch.device("cuda"):
        yield kinds
    torch.cuda.synchronize()
    native.set_kernel_source(store.kernel_for_dispatcher)
    native.clear_plans()


def pytest_generate_tests(metafunc):
    if "forward" in metafunc.fixturenames:
        specs = [KernelSpec("bf16", 128, 128), KernelSpec("fp16", 64, 64, packed=True)]
        specs += [KernelSpec("bf16", 256, 256)] * metafunc.config.getoption("full")
        metafunc.parametrize("forward", specs, ids=lambda spec: spec.name)


def test_they_build(forward):
    options = f"--dtype {forward.dtype} --head-dim {forward.head_dim} --backward --varlen"
    specs = [
        spec
        for spec in bundle_specs("sm_90", options)
        if spec.kind in ONE_PASS and (spec.packed == forward.packed or spec.head_dim == 0)
    ]
    assert {spec.kind for spec in specs} == ONE_PASS
    kernels = {spec.kind: store.find_kernel("sm_90", spec) for spec in specs}
    # The dispatcher tells from this how many workgroups are resident.
    resident = {
        kind: (227 << 10) // kernels[kind].shared_bytes for kind in kernels if "hopper" in kind
    }
    assert resident == {"fwd_hopper": 3 if forward.head_dim == 64 else 1, "bwd_hopper": 1}


def test_the_kernels_that_trim_a_masked_pass_build():
    specs = bundle_specs("sm_90", "--dtype bf16 --head-dim 64 --backward --bias bool")
    trimming = [spec for spec in specs if spec.kind in ("bwd_find_ends", "bwd_trim")]
    built = [store.find_kernel("sm_90", spec).name for spec in trimming]
    assert built == ["bwd_find_ends_bf16_d64", "bwd_trim"]


@pytest.mark.parametrize(("kind", "dim"), [("fwd_hopper", 64), ("bwd_hopper", 256)])
def test_every_barrier_keeps_its_memory_to_the_end(kind, dim):
    spec, target = KernelSpec("bf16", dim, dim, kind=kind), find_chip("sm_90")
    ptx = compiler.run_triton(spec, target, choose_tiles(spec, target)).asm["ptx"]
    assert ptx.count("mbarrier.init") == ptx.count("mbarrier.inval") > 0


@pytest.mark.parametrize(
    ("kind", "dims", "widths"),
    [
        ("fwd_hopper", (72, 72), {72, 128}),
        ("fwd_hopper", (160, 160), {64, 160}),
        ("bwd_hopper", (96, 96), {64, 96}),
        ("bwd_hopper", (192, 128), {32, 64, 128}),
    ],
)
def test_products_are_no_wider_than_the_head(kind, dims, widths):
    """The other widths are those of the scores, and of a group's share of dQ."""
    spec, target = KernelSpec("bf16", *dims, kind=kind), find_chip("sm_90")
    ptx = compiler.run_triton(spec, target, choose_tiles(spec, target)).asm["ptx"]
    assert set(map(int, re.findall(r"wgmma\.mma_async\S+\.m64n(\d+)", ptx))) == widths


def test_no_barrier_lies_where_a_group_s_warps_may_part():
    """Each decides for itself whether to look for the maximum. Triton takes them to agree."""
    spec, target = KernelSpec("bf16", 64, 64, kind="fwd_hopper"), find_chip("sm_90")
    ptx = compiler.run_triton(spec, target, choose_tiles(spec, target)).asm["ptx"]
    runs = re.findall(r"\.loc\s[^\n]*?// (\w+)\.py[^\n]*(.*?)(?=\.loc\s|\Z)", ptx, re.DOTALL)
    assert [file for file, code in runs if "vote.sync.any" in code] == ["fwd_softmax"] * 2
    with_barriers = {file for file, code in runs if re.search(r"bar(rier)?\.(cta\.)?sync", code)}
    assert "channel" in with_barriers
    assert not with_barriers & {"fwd_softmax", "gluon_softmax", "softmax", "standard"}


def test_they_yield_to_the_portable_kernels_on_a_newer_triton(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(installed_triton, "triton_version", lambda: (3, 10))
    spec = '{"dtype": "bf16", "head_dim": 64, "value_dim": 64, "kind": "bwd_hopper"}'
    with pytest.warns(UserWarning, match=r"(?s)Triton 3.6 to 3.9.*portable kernels"):
        assert store.kernel_for_dispatcher("sm_90", spec).startswith(
            "bwd_hopper_bf16_d64 builds on"
        )


@pytest.mark.gpu
def test_a_call_without_them_runs_the_portable_kernels(loaded, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    monkeypatch.setattr(installed_triton, "triton_version", lambda: (3, 10))
    with pytest.warns(UserWarning, match="portable kernels"):
        check_gradients(*random_inputs(queries=200))
    assert loaded == {"fwd"} | TWO_PASSES


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
@each_size
def test_more_work_tiles_than_workgroups(loaded, size, is_deterministic):
    inputs = random_inputs(24, 8, queries=600, keys=700, key_heads=4, **size)
    options = {
        "query_lengths": torch.randint(601, (24,)),
        "key_lengths": torch.randint(701, (24,)),
        "key_starts": torch.randint(300, (24,)),
    }
    options |= {"window_left": 400, "is_causal": True, "alignment": "top_left"}
    with deterministic(is_deterministic, warn_only=True):
        check_call(*inputs, **options)
        check_gradients(*inputs, **options)
    assert loaded == (FORWARD | TWO_PASSES if is_deterministic else ONE_PASS)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "rows"), [(64, 1000), (3, 3000), (1100, 200)])
@each_size
def test_every_row_of_a_long_call_is_rounded_from_whole_sums(loaded, size, batch, rows):
    """One work tile stores them and others add. Two kernels round them, as their timing decides."""
    inputs = random_inputs(batch, 8, queries=rows, key_heads=4, **size)
    lengths = torch.randint(8, rows + 1, (batch,))
    leaves = [tensor.requires_grad_() for tensor in inputs]
    output, _ = attention(*leaves, key_lengths=lengths, query_lengths=lengths.flip(0))
    grad = torch.randn_like(output)
    with deterministic(warn_only=True):
        expected = torch.autograd.grad(output, leaves, grad, retain_graph=True)
    for _ in range(10):
        # The next call is given this memory, so a row that it skips shows.
        poison = [torch.full_like(leaf, torch.nan) for leaf in (*leaves, leaves[0].float())]
        del poison
        found = torch.autograd.grad(output, leaves, grad, retain_graph=True)
        for gradient, wanted in zip(found, expected, strict=True):
            errors = (gradient - wanted).float().norm(dim=-1)
            assert (errors <= 0.02 * wanted.float().norm(dim=-1) + 0.002 * size["dim"] ** 0.5).all()
    assert loaded == ONE_PASS | TWO_PASSES


@pytest.mark.gpu
@each_size
@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_whose_first_keys_miss_some_rows(loaded, size, is_causal):
    """Only their sums are cleared beforehand. The others lie just on the other side of that."""
    inputs = random_inputs(8, 4, queries=300, keys=1100, key_heads=2, **size)
    options = {
        "query_lengths": [300, 300, 300, 300, 257, 300, 0, 300],
        "key_lengths": [1100, 1100, 1100, 1100, 129, 0, 1100, 700],
        "key_starts": [0, 0, 0, 1, 0, 0, 0, 0],
        "diagonal_offsets": [0, -1, 1, 0, 43, 0, 0, 600],
    }
    for _ in range(2):
        torch.full_like(inputs[0], torch.nan, dtype=torch.float32)  # The sums get this memory.
        check_gradients(*inputs, **options, window_left=299, is_causal=is_causal)
    assert loaded == ONE_PASS


@pytest.mark.gpu
@each_size
def test_a_job_does_not_reach_the_next(loaded, size):
    """A workgroup runs many in one pipeline."""
    query, key, value = random_inputs(40, 16, queries=300, **size)
    expected = attention(query, key, value, is_causal=True)
    for tensor in (query, key, value):
        tensor[:, ::2] = torch.nan
    found = attention(query, key, value, is_causal=True)
    for result, wanted in zip(found, expected, strict=True):
        assert torch.equal(result[:, 1::2], wanted[:, 1::2])
    assert loaded == FORWARD


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_late_key_that_outweighs_the_earlier_ones(loaded, dim, dtype):
    """By every margin: within what the weights may hold, just beyond it, and beyond fp32."""
    query, key, value = random_inputs(2, 2, queries=300, keys=700, dim=dim, dtype=dtype)
    key[..., 0], query[..., 0] = 0, 0
    key[:, :, [300, 650], 0] = torch.tensor([0.5, 1.0], dtype=dtype) * dim**0.5
    quiet = attention(query, key, value)
    query[:, :, ::3, 0] = torch.logspace(0, 2.5, 100)
    loud = check_call(query, key, value)
    for found, expected in zip(loud, quiet, strict=True):
        assert torch.equal(found[:, :, 1::3], expected[:, :, 1::3])
    check_gradients(query, key, value)
    assert loaded == ONE_PASS


@pytest.mark.gpu
@each_size
@pytest.mark.parametrize(("queries", "keys"), [(65, 33), (128, 77), (100, 300), (500, 128)])
def test_short_sequences_with_modifiers(loaded, size, queries, keys):
    inputs = random_inputs(3, 4, queries, keys, key_heads=2, **size)
    options = {"query_lengths": [queries, 1, 40], "key_lengths": [keys, keys - 1, 20]}
    options |= {"sinks": torch.randn(4), "dropout_p": 0.1, "dropout_seed": [1]}
    options |= {"bias": torch.rand(3, 1, queries, keys) > 0.2}
    check_call(*inputs, **options)
    check_gradients(*inputs, **options, spoils_keyless_rows=False)
    assert loaded >= ONE_PASS


@pytest.mark.gpu
def test_a_batch_that_is_ranked_by_its_mask(loaded):
    inputs = random_inputs(24, 2, queries=200, keys=1100)
    bias = (torch.arange(1100) < torch.randint(1101, (24, 1)))[:, None, None]
    check_call(*inputs, bias=bias)
    check_gradients(*inputs, bias=bias, spoils_keyless_rows=False)
    assert loaded >= ONE_PASS


@pytest.mark.gpu
def test_part_tiles_at_both_ends_of_a_mapping(loaded):
    """Rows lie 4 MiB apart, so a copy that strays by a few leaves the allocation."""
    torch.cuda.empty_cache()
    memory = torch.randn(200, 1 << 21, dtype=torch.bfloat16)
    query, key, value = memory[:, :384].unflatten(1, (3, 1, 1, 128)).permute(1, 2, 3, 0, 4)
    for length in (200, 3):
        check_call(query, key, value, key_lengths=[length], query_lengths=[length])
        check_gradients(query, key, value, key_lengths=[length], query_lengths=[length])
    assert loaded == ONE_PASS


@pytest.mark.gpu
def test_two_streams_share_the_gpu(loaded):
    """Some workgroups then start only when others have ended."""
    leaves = [tensor.requires_grad_() for tensor in random_inputs(8, 16, queries=1024, dim=128)]

    def gradients():
        return torch.autograd.grad(attention(*leaves)[0], leaves, leaves[2].detach())

    expected, found = gradients(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            found.append(gradients())
    torch.cuda.synchronize()
    torch.testing.assert_close(found, [expected] * 8, atol=1e-3, rtol=2**-7)
    assert loaded == ONE_PASS


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "dim", "options", "kernels"),
    [
        (129, 256, {}, "open_queue fwd_hopper_bf16_d256"),
        (64, 64, {}, "fwd_bf16_d64"),
        (65, 64, {}, "open_queue fwd_hopper_bf16_d64"),
        (129, 96, {}, "open_queue fwd_hopper_bf16_d96"),
        (129, 136, {}, "open_queue fwd_hopper_bf16_d136"),
        (129, 100, {}, "fwd_bf16_d100"),
        (129, 64, {"softcap": 5.0}, "open_queue fwd_hopper_bf16_d64_softcap"),
        (129, 64, {"softcap": 500.0}, "fwd_bf16_d64_softcap"),
    ],
)
def test_selection(loaded, rows, dim, options, kernels):
    assert explain(*random_inputs(queries=rows, dim=dim), **options).kernels == kernels.split()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_fused_projection_and_broadcast_keys(loaded, dtype):
    query, key, value = torch.randn(2, 300, 3, 4, 128, dtype=dtype).permute(2, 0, 3, 1, 4)
    check_gradients(query, key, value, key_lengths=[300, 129])
    query, key, value = random_inputs(2, 4, queries=300, dim=128, dtype=dtype)
    leaves = [t.requires_grad_() for t in (query, key[:1, :1].expand_as(key), value)]
    copies = [t.detach().contiguous().requires_grad_() for t in leaves]
    found, expected = (torch.autograd.grad(attention(*x)[0], x, value) for x in (leaves, copies))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=2**-7)
    assert loaded == ONE_PASS


@pytest.mark.gpu
@pytest.mark.parametrize("dim", DIMS)
def test_a_packed_batch(loaded, dim):
    check_packed([300, 0, 1, 515], [129, 9, 200, 600], dim=dim, gaps=(5, 300), is_causal=True)
    assert loaded == ONE_PASS


@pytest.mark.gpu
def test_a_replayed_graph_starts_from_an_empty_accumulator(loaded):
    def gradients():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(attention(*leaves, lengths)[0], leaves, inputs[2])

    inputs, lengths = random_inputs(2, 2, queries=300), torch.tensor([300, 200])
    gradients()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients()
    for _ in range(2):
        lengths -= 50
        graph.replay()
        torch.testing.assert_close(found, gradients(), atol=1e-3, rtol=2**-7)
    assert loaded == ONE_PASS

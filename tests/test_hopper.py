"""The one-pass backward kernel for Hopper. The suite's longer calls reach it too."""

import pytest
import torch

from support.checks import check_gradients, deterministic, random_inputs
from support.packing import check_packed
from torch_sdpa_rocm import attention
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.generator import compiler, store
from torch_sdpa_rocm.generator.spec import KernelSpec, hopper_specs

ONE_PASS = ["begin", "hopper", "end"]
TWO_PASSES = ["query", "keys"]


@pytest.fixture
def loaded():
    """The kinds of the backward kernels that a test loads."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is no Hopper")
    kinds = []

    def note(architecture, spec):
        kernel = store.kernel_for_dispatcher(architecture, spec)
        if kernel and kernel.name.startswith("backward"):
            kinds.append(kernel.name.split("_")[1])
        return kernel

    torch.cuda.synchronize()
    native.clear_plans()
    native.set_kernel_source(note)
    with torch.device("cuda"):
        yield kinds
    torch.cuda.synchronize()
    native.set_kernel_source(store.kernel_for_dispatcher)
    native.clear_plans()


@pytest.mark.parametrize(
    "forward", [KernelSpec("bf16", 128, 128), KernelSpec("fp16", 64, 64, packed=True)], ids=str
)
def test_it_builds(forward):
    for spec in hopper_specs("sm_90", forward):
        assert store.find_kernel("sm_90", spec).shared_bytes <= 227 << 10


def test_it_yields_to_the_portable_kernels_on_a_newer_triton(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "triton_version", lambda: (3, 10))
    spec = '{"dtype": "bf16", "head_dim": 64, "value_dim": 64, "kind": "backward_hopper"}'
    with pytest.warns(UserWarning, match=r"(?s)Triton 3.6 to 3.9.*portable kernels"):
        assert store.kernel_for_dispatcher("sm_90", spec) is None


@pytest.mark.gpu
def test_a_call_without_it_runs_the_portable_kernels(loaded, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    monkeypatch.setattr(compiler, "triton_version", lambda: (3, 10))
    with pytest.warns(UserWarning, match="portable kernels"):
        check_gradients(*random_inputs(queries=200))
    assert loaded == TWO_PASSES


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_more_jobs_than_workgroups(loaded, dim, is_deterministic):
    inputs = random_inputs(24, 8, queries=600, keys=700, key_heads=4, dim=dim)
    options = {
        "query_lengths": torch.randint(601, (24,)),
        "key_lengths": torch.randint(701, (24,)),
        "key_starts": torch.randint(300, (24,)),
    }
    with deterministic(is_deterministic, warn_only=True):
        check_gradients(*inputs, **options, window_left=400, is_causal=True, alignment="top_left")
    assert sorted(loaded) == sorted(TWO_PASSES if is_deterministic else ONE_PASS)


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
    assert sorted(loaded) == sorted(ONE_PASS)


@pytest.mark.gpu
def test_a_packed_batch(loaded):
    check_packed([300, 0, 1, 515], [129, 9, 200, 600], dim=128, gaps=(5, 300), is_causal=True)
    assert sorted(loaded) == sorted(ONE_PASS)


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
    assert sorted(loaded) == sorted(ONE_PASS)

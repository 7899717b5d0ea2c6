"""Streams, graphs, threads and sizes that take a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import assert_accurate, assert_same, probe_inputs, random_inputs
from torch_sdpa_rocm import attention, use_backend
from torch_sdpa_rocm._extension import native

pytestmark = pytest.mark.gpu
BUSY_CYCLES = 200_000_000


@pytest.fixture(autouse=True)
def _tensors_on_the_gpu():
    with torch.device("cuda"):
        yield


def test_runs_on_the_current_stream():
    query, key, value = random_inputs(2, 4, queries=300, dim=128)
    expected = attention(query, key, value)
    late_value = torch.zeros_like(value)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream, the kernel would read the values before they arrive.
        torch.cuda._sleep(BUSY_CYCLES)
        results = attention(query, key, late_value.copy_(value))
    torch.cuda.synchronize()
    assert_same(results, expected)


@pytest.mark.parametrize("name", ["generated", "reference"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_never_waits_for_the_gpu(name, device):
    inputs = random_inputs(2, queries=40)
    lengths = torch.tensor([40, 7], dtype=torch.int16, device=device)
    with use_backend(name):
        expected = attention(*inputs, key_lengths=lengths)
        torch.cuda.synchronize()
        torch.cuda._sleep(5 * BUSY_CYCLES)
        results = attention(*inputs, key_lengths=lengths)
        assert not torch.cuda.current_stream().query()
    lengths.zero_()  # The call has its own copy of lengths in CPU memory.
    assert_same(results, expected)


def test_lengths_in_cpu_memory_are_checked():
    with pytest.raises(RuntimeError, match=r"key_lengths\[1\] must lie in 0..16, got 17"):
        attention(*random_inputs(2), key_lengths=torch.tensor([3, 17], device="cpu"))


def test_lengths_in_gpu_memory_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("SDPA_ROCM_CHECK_LENGTHS", "1")
    with pytest.raises(RuntimeError, match=r"key_starts\[0\] must lie in 0..16, got -1"):
        attention(*random_inputs(), key_starts=torch.tensor([-1]))


def test_other_tensors_must_be_on_the_gpu():
    query, key, value = random_inputs()
    with pytest.raises(RuntimeError, match="key must be on the query's device, cuda:0, got cpu"):
        attention(query, key.cpu(), value)
    with pytest.raises(RuntimeError, match="key_lengths must be on the CPU or the query's device"):
        attention(query.cpu(), key.cpu(), value.cpu(), key_lengths=torch.tensor([3]))


@pytest.mark.parametrize("dim", [64, 128])
def test_graph_replay_sees_new_lengths(dim):
    inputs = [tensor.repeat(1, 1, 1, dim // 64) for tensor in probe_inputs(1, 8)]
    lengths = torch.tensor([8])
    attention(*inputs, key_lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, _ = attention(*inputs, key_lengths=lengths)
    graph.replay()
    assert (output == 4.5).all()
    lengths.fill_(3)
    graph.replay()
    assert (output == 2).all()


def test_capture_refuses_lengths_in_cpu_memory():
    inputs = probe_inputs(1, 8)
    attention(*inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        attention(*inputs)
        with pytest.raises(
            RuntimeError, match="key_lengths must be on cuda:0 during graph capture"
        ):
            attention(*inputs, key_lengths=torch.tensor([8], device="cpu"))


def test_threads_with_their_own_streams_and_a_cold_plan_cache():
    calls = [
        (random_inputs(2, 2, queries=100 + index, dim=dim), torch.tensor([100, index]))
        for index, dim in enumerate([64, 128] * 4)
    ]
    expected = [attention(*inputs, key_lengths=lengths) for inputs, lengths in calls]
    torch.cuda.synchronize()
    native.clear_plans()

    def repeat(call):
        inputs, lengths = call
        with torch.cuda.stream(torch.cuda.Stream()):
            return [attention(*inputs, key_lengths=lengths) for _ in range(50)]

    with ThreadPoolExecutor(len(calls)) as pool:
        outcomes = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for repeats, wanted in zip(outcomes, expected, strict=True):
        for results in repeats:
            assert_same(results, wanted)


@pytest.mark.parametrize("dim", [64, 128])
def test_tensors_over_4_gib(dim):
    batch = 2**31 // (8 * 256 * dim) + 8
    query, key, value = (t.transpose(1, 2) for t in random_inputs(batch, 256, queries=8, dim=dim))
    assert query.nbytes > 2**32
    lengths = torch.randint(1, 257, (batch,))
    results = attention(query, key, value, key_lengths=lengths)
    for part in (slice(0, 4), slice(batch // 2 - 8, batch // 2 + 8), slice(batch - 16, batch)):
        inputs = query[part], key[part], value[part]
        assert_accurate([result[part] for result in results], *inputs, key_lengths=lengths[part])


@pytest.mark.parametrize(("batch", "heads"), [(400_000, 3), (1, 1_100_000)])
def test_more_heads_than_one_grid_takes(batch, heads):
    query, key, value = random_inputs(batch, heads, queries=1, keys=2, dim=128)
    lengths = torch.ones(batch, dtype=torch.int32)
    output, _ = attention(query, key, value, key_lengths=lengths)
    assert torch.equal(output, value[:, :, :1])


def test_autocast():
    inputs = random_inputs(dtype=torch.float32)
    with torch.autocast("cuda", dtype=torch.float16):
        results = attention(*inputs)
    assert_same(results, attention(*(tensor.half() for tensor in inputs)))


def test_compiles_with_lengths_in_either_memory():
    inputs = random_inputs(2)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for device in ("cuda", "cpu"):
        lengths = torch.tensor([16, 3], device=device)
        assert_same(compiled(*inputs, lengths), attention(*inputs, lengths))

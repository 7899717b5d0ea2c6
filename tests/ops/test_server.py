"""A simulated server gets the oracle's results at every step."""

import pytest
import torch

from support.server import Server
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate

GQA = {"heads": (4, 2), "dims": (128, 128)}
MODELS = {
    "gqa": GQA | {"page_size": 16},
    "fp8_window": GQA | {"page_size": 48, "cache": torch.float8_e4m3fn, "window_left": 100},
    "mla": {"heads": (2, 1), "dims": (576, 512), "page_size": 16, "is_latent": True},
}
EVENTS = {"idle slot", "chunk", "draft", "shared prefix", "freed page"}


def serve(server, attend, steps):
    for _ in range(steps):
        server.schedule()
        attend()
        server.check_and_retire()
    assert server.events >= EVENTS


@pytest.mark.parametrize("model", MODELS)
def test_on_the_cpu(model):
    server = Server(0, **MODELS[model])
    serve(server, server.attend, 40)


@pytest.mark.parametrize("chip", AMD_ARCHITECTURES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sampled
def test_on_an_emulated_chip(model, chip):
    server = Server(1, **MODELS[model])
    with emulate(chip) as emulation:
        serve(server, server.attend, 14)
    assert emulation.launches.count("plan_step") == 14


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_from_one_captured_graph(model, seed):
    with torch.device("cuda"):
        server, graph = Server(seed, **MODELS[model]), torch.cuda.CUDAGraph()
        server.schedule()
        server.attend()
        server.check_and_retire()
        with torch.cuda.graph(graph):
            server.attend()
        serve(server, graph.replay, 60)

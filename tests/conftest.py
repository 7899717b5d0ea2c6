import contextlib
import os
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_sdpa_rocm
from support import aiter
from support.launch_check import checking_launches
from support.mock_hip import MockHip, skip_unless_buildable
from support.native import build_mock_hip
from support.sampling import left_out
from support.tuning import NEVER, tuned_from
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._emulation import WAVE_ORDERS

pytest.register_assert_rewrite(
    "support.checks",
    "support.packing",
    "support.pages",
    "support.models",
    "support.steps",
    "support.server",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@dataclass(frozen=True)
class Backend:
    """Where a test of the suite runs."""

    name: str
    device: str
    emulated_chip: str | None = None
    wave_order: str | None = None
    fewest_tuned_rows: int | None = None  # if not the dispatcher's own number
    emulation: object = None

    @property
    def is_gpu_like(self):
        return self.emulated_chip is not None or self.device == "cuda"


BACKENDS = {
    "cpu": Backend("cpu", "cpu"),
    "cpu_reference": Backend("reference", "cpu"),
    **{
        f"{kind}_{chip}_{order}": Backend("generated", "cpu", chip, order, rows)
        for kind, rows in (("emulated", None), ("tuned", 0))
        for chip in AMD_ARCHITECTURES
        for order in WAVE_ORDERS
    },
    "gpu_generated": Backend("generated", "cuda", fewest_tuned_rows=NEVER),
    "gpu_tuned": Backend("generated", "cuda", fewest_tuned_rows=0),
    "gpu_reference": Backend("reference", "cuda"),
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole matrix of kernel variants")
    parser.addoption("--every-target", action="store_true", help="run each case on every target")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "launches_nothing: every call is refused or empty")
    config.addinivalue_line("markers", "sampled: a plain run takes each case on one target")
    for name in ("SDPA_ROCM_BACKEND", "SDPA_ROCM_CHECK_LENGTHS", "SDPA_ROCM_LOG"):
        os.environ.pop(name, None)
    # Tests choose AITER's files themselves, whatever is installed.
    os.environ["TESTED_AITER_DIR"] = aiter.CHOSEN_DIRECTORY
    os.environ["AITER_ASM_DIR"] = "/"  # It exists, and holds none.


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        choices = [
            pytest.param(name, marks=[pytest.mark.gpu] if backend.device == "cuda" else [])
            for name, backend in BACKENDS.items()
            if metafunc.config.getoption("full") or not name.startswith("tuned")
        ]
        metafunc.parametrize("backend", choices, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("full") or config.getoption("every_target")):
        sampled = {item.nodeid for item in items if item.get_closest_marker("sampled")}
        left = left_out([item.nodeid for item in items], sampled)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left])
        items[:] = [item for item in items if item.nodeid not in left]
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaving_gpu_memory():
    """Parallel workers share the GPU, and would each keep the blocks of their largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SDPA_ROCM_BUNDLE_DIR", raising=False)
    native.clear_plans()
    yield
    native.clear_plans()


@pytest.fixture(scope="session")
def _mock_hip(tmp_path_factory):
    return MockHip(build_mock_hip(tmp_path_factory.mktemp("hip") / "libmock_hip.so"))


@pytest.fixture
def hip(_mock_hip):
    _mock_hip.reset()
    yield _mock_hip
    _mock_hip.reset()


@pytest.fixture
def backend(request):
    """Makes tensors on the backend's device by default, and sends calls to the backend."""
    backend = BACKENDS[request.param]
    with contextlib.ExitStack() as stack:
        if chip := backend.emulated_chip:
            skip_unless_buildable(chip)
            emulation = stack.enter_context(emulate(chip, wave_order=backend.wave_order))
            backend = replace(backend, emulation=emulation)
            is_idle = request.node.get_closest_marker("launches_nothing") is not None
            stack.enter_context(checking_launches(emulation, is_idle))
        if backend.fewest_tuned_rows is not None:
            stack.enter_context(tuned_from(backend.fewest_tuned_rows))
        if backend.name == "reference":
            stack.enter_context(torch_sdpa_rocm.use_backend("reference"))
        stack.enter_context(torch.device(backend.device))
        assert torch_sdpa_rocm.explain(*torch.ones(3, 1, 1, 1, 8)).backend == backend.name
        yield backend

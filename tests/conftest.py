import contextlib
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_sdpa_rocm
from support.mock_hip import MockHip, device_of, skip_unless_buildable
from support.native import build_mock_hip

pytest.register_assert_rewrite("support.checks")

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
    """Where a test of the suite runs. `interpreted` means the mock HIP runtime."""

    name: str
    device: str
    interpreted: bool = False

    @property
    def is_gpu_like(self):
        return self.interpreted or self.device == "cuda"


BACKENDS = {
    "cpu": Backend("cpu", "cpu"),
    "cpu_reference": Backend("reference", "cpu"),
    "interpreted_gfx942": Backend("generated", "cpu", interpreted=True),
    "interpreted_gfx950": Backend("generated", "cpu", interpreted=True),
    "interpreted_gfx1250": Backend("generated", "cpu", interpreted=True),
    "gpu_generated": Backend("generated", "cuda"),
    "gpu_reference": Backend("reference", "cuda"),
}
ONLY_IN_FULL = {"interpreted_gfx950", "interpreted_gfx1250"}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole matrix of kernel variants")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    for name in ("SDPA_ROCM_BACKEND", "SDPA_ROCM_CHECK_LENGTHS", "SDPA_ROCM_LOG"):
        os.environ.pop(name, None)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        full = metafunc.config.getoption("full")
        choices = [
            pytest.param(name, marks=[pytest.mark.gpu] if backend.device == "cuda" else [])
            for name, backend in BACKENDS.items()
            if full or name not in ONLY_IN_FULL
        ]
        metafunc.parametrize("backend", choices, indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
        if backend.interpreted:
            chip = request.param.removeprefix("interpreted_")
            skip_unless_buildable(chip)
            stack.enter_context(request.getfixturevalue("hip").standing_in(device_of(chip)))
        if backend.name == "reference":
            stack.enter_context(torch_sdpa_rocm.use_backend("reference"))
        stack.enter_context(torch.device(backend.device))
        assert torch_sdpa_rocm.explain(*torch.ones(3, 1, 1, 1, 8)).backend == backend.name
        yield backend

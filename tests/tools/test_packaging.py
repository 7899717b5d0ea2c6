"""The package as users get it: built by pip in isolation, and run outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest

from support.environments import ROCM_STACKS, Environment, call, offline_pip
from support.processes import ROOT, run, run_python
from torch_sdpa_rocm import integrations

SHIPPED = [
    "csrc",
    "torch_sdpa_rocm",
    "run",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
]
BUILT = shutil.ignore_patterns("*.so", "_built_with.*", "__pycache__")
PIP = sys.executable, "-m", "pip"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return offline_pip(tmp_path_factory.mktemp("index"))


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    copy.mkdir()
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=BUILT)
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def wheel(request, project, tmp_path):
    """With `--full` from a git URL. Otherwise from the checkout, whose object files are built."""
    build = *PIP, "wheel", "--no-deps"
    if request.config.getoption("full"):
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            call(*git, *arguments, cwd=project)
        call(*build, f"git+{project.as_uri()}", cwd=tmp_path)
        shutil.rmtree(project)
    else:
        # What an earlier build left in the checkout must not get into the wheel.
        folders = tmp_path / "folders.cfg"
        folders.write_text(f"[build]\nbuild_base={tmp_path}\n[egg_info]\negg_base={tmp_path}\n")
        call(*build, ROOT, cwd=tmp_path, DIST_EXTRA_CONFIG=folders)
    (built,) = tmp_path.glob("*.whl")
    return built


def test_installed_package_runs_a_padded_batch(wheel, tmp_path, index):
    site = tmp_path / "site"
    call(*PIP, "install", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    rocm = Environment(tmp_path / "rocm", index, ROCM_STACKS["pin_not_met"])
    with rocm.untouched():
        rocm.pip("install", f"{wheel}[triton,transformers]")

    example = run(ROOT / "examples/padded_batch.py", root=site)
    assert example.returncode == 0 and "largest error" in example.stdout, example.stderr
    where = run_python("import torch_sdpa_rocm; print(torch_sdpa_rocm.__file__)", root=site)
    assert where.stdout.startswith(str(site))
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    (plugin,) = installed.entry_points.select(group="vllm.general_plugins")
    assert plugin.load() is integrations.vllm.register
    arguments = "--arch", "gfx942", "--dtype", "bf16", "--head-dim", "64", "--output", tmp_path
    bundle = run("-m", "torch_sdpa_rocm", "precompile", *arguments, root=site)
    assert "Built 13 kernels." in bundle.stdout, bundle.stderr
    emulated = run(ROOT / "examples/emulated_chip.py", "gfx950", root=site)
    assert emulated.returncode == 0 and "gfx950" in emulated.stdout, emulated.stderr


@pytest.mark.parametrize("stack", ROCM_STACKS)
def test_pip_leaves_a_rocm_pytorch_and_its_triton_alone(project, tmp_path, index, stack):
    rocm = Environment(tmp_path / "rocm", index, ROCM_STACKS[stack])
    with rocm.untouched():
        rocm.pip("install", f"{project}[triton,transformers,test,benchmark]")
    assert (rocm.packages / "torch_sdpa_rocm/ops.py").exists()


def test_the_triton_extra_adds_one_to_a_cpu_build(project, tmp_path, index):
    cpu = Environment(tmp_path / "cpu", index, [("torch", "2.13.0+cpu")])
    cpu.pip("install", f"{project}[triton]")
    assert cpu.versions() == "2.13.0+cpu 99"


def test_run_uses_a_rocm_pytorch_and_a_triton_in_another_folder(project, tmp_path, index):
    rocm = Environment(tmp_path / "rocm", index, ROCM_STACKS["pin_not_met"])
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for path in rocm.packages.glob("triton*"):
        path.rename(elsewhere / path.name)
    (rocm.packages / "elsewhere.pth").write_text(str(elsewhere))
    (project / "examples").mkdir()
    (project / "examples/padded_batch.py").write_text(Environment.PRINT_VERSIONS)
    with rocm.untouched():
        printed = call("./run", "example", cwd=project, PYTHON=rocm.python, **index)
    assert printed.strip() == rocm.versions()
    assert not list(project.glob(".venv/lib/*/site-packages/triton*"))


@pytest.mark.parametrize("has_torchvision", [False, True])
def test_run_gets_timm_without_another_pytorch(project, tmp_path, index, has_torchvision):
    rocm = Environment(tmp_path / "rocm", index, ROCM_STACKS["pin_not_met"])
    if has_torchvision:
        (rocm.packages / "torchvision.py").write_text("__version__ = '0.26.0+rocm7.2'")
    (project / "benchmarks").mkdir()
    for name in ("forward", "backward", "decode", "serve", "layers", "sweep"):
        (project / f"benchmarks/{name}.py").touch()
    (project / "benchmarks/models.py").write_text(
        f"import timm, torchvision; print(torchvision.__version__)\n{Environment.PRINT_VERSIONS}"
    )
    with rocm.untouched():
        printed = call("./run", "benchmark", cwd=project, PYTHON=rocm.python, **index)
    assert printed.splitlines() == ["0.26.0" + "+rocm7.2" * has_torchvision, rocm.versions()]


ROCM_PYTORCH = "lib/python3.12/site-packages/torch/lib/libtorch_hip.so"
PCI_DEVICE = "sys/bus/pci/devices/0000:05:00.0"
# The files and the variables of each. The machine's root stands for {}.
AMD_MACHINES = {
    "driver": ({"dev/kfd": ""}, {}),
    "container": ({"sys/module/amdgpu/refcnt": ""}, {}),
    "no_driver": ({f"{PCI_DEVICE}/vendor": "0x1002", f"{PCI_DEVICE}/class": "0x120000"}, {}),
    "wsl": ({"usr/lib/wsl/drivers/u04.inf_amd64/amdxc64.so": ""}, {}),
    "login_node": ({"opt/rocm-7.2.0/bin/hipcc": ""}, {}),
    "distribution": ({"usr/lib/x86_64-linux-gnu/libamdhip64.so.6": ""}, {}),
    "module": ({}, {"ROCM_PATH": "/software/rocm"}),
    "tools": ({"bin/rocminfo": ""}, {}),
    "image_venv": ({f"opt/venv/{ROCM_PYTORCH}": ""}, {}),
    "on_the_path": ({"bin/python": "", ROCM_PYTORCH: ""}, {}),
    "active_conda": ({f"env/{ROCM_PYTORCH}": ""}, {"CONDA_PREFIX": "{}/env"}),
    "idle_conda": ({f"env/{ROCM_PYTORCH}": "", ".conda/environments.txt": "{}/env\n"}, {}),
}
NVIDIA_MACHINE = {f"{PCI_DEVICE}/vendor": "0x10de", f"{PCI_DEVICE}/class": "0x030200"}, {}


def run_on(machine, has_venv, project, tmp_path):
    """Runs ./run with no PyTorch and a pip that has no index, under another root."""
    root, (files, variables) = tmp_path / "root", machine
    (root / "tools").mkdir(parents=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text.format(root))
        (root / name).chmod(0o755)
    for name in ("bash", "cat", "dirname", "grep", "sed"):
        (root / "tools" / name).symlink_to(shutil.which(name))
    script = (project / "run").read_text()
    assert script.count('amd_sign ""') == 1
    (project / "run").write_text(script.replace('amd_sign ""', f'amd_sign "{root}"'))
    bare = Environment(project / ".venv" if has_venv else tmp_path / "bare", {}, [])
    settings = {"PYTHON": str(bare.python), "HOME": str(root), "PATH": f"{root}/bin:{root}/tools"}
    settings |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    settings |= {name: value.format(root) for name, value in variables.items()}
    command = [project / "run", "example"]
    return subprocess.run(command, env=settings, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("machine", "has_venv"), [*((name, False) for name in AMD_MACHINES), ("driver", True)]
)
def test_run_installs_no_pytorch_on_an_amd_machine(project, tmp_path, machine, has_venv):
    result = run_on(AMD_MACHINES[machine], has_venv, project, tmp_path)
    assert result.returncode == 1 and "cannot use an AMD GPU" in result.stderr
    assert "Installing" not in result.stderr and (project / ".venv").exists() == has_venv


def test_run_installs_pytorch_on_another_machine(project, tmp_path):
    assert "Installing PyTorch" in run_on(NVIDIA_MACHINE, True, project, tmp_path).stderr


def test_import_names_a_missing_or_mismatched_build(project):
    assert "has not been built" in run_python("import torch_sdpa_rocm", root=project).stderr
    (project / f"torch_sdpa_rocm/_built_with.{sys.implementation.cache_tag}.txt").write_text(
        "2.4.0+rocm6.1"
    )
    error = run_python("import torch_sdpa_rocm", root=project).stderr
    assert "ImportError: torch_sdpa_rocm was built against PyTorch 2.4.0+rocm6.1, but" in error

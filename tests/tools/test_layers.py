"""Imports and includes point down the layers, never up."""

import ast
import importlib.util
import re

import pytest

from support.processes import ROOT, WITHOUT_TRITON, run_python

PACKAGE = ROOT / "torch_sdpa_rocm"
PYTHON_LAYERS = [
    "reference",
    "kernels",
    "generator",
    "_C",
    "asm",
    "_extension",
    "_registration",
    "ops",
    "_merging",
    "_backends",
    "_explanations",
    "flash_attn",
    "integrations",
    "testing",
    "__init__",
    "_commands",
    "__main__",
]
KERNEL_FOLDERS = {
    "common": [],
    "portable": [],
    "decode": [],
    "amd": ["decode"],
    "hopper": ["decode"],
    "aiter_glue": ["portable"],
}
CPP_LAYERS = ["runtime", "problem", "select", "launch", "backends", "operators"]


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_python_imports(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    allowed = PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]
    for name in imports_of(path):
        top, _, rest = name.partition(".")
        if top == "torch_sdpa_rocm":
            imported = rest.partition(".")[0].replace("__version__", "__init__")
            assert imported in allowed, name
            # The oracle shares no code with a backend.
            assert imported != "reference" or layer in ("__init__", "testing"), name
        assert top != "torch" or layer not in ("kernels", "generator"), name
        assert top not in ("tests", "support", "benchmarks"), name


@pytest.mark.parametrize("layer", CPP_LAYERS)
def test_cpp_includes(layer):
    assert sorted(path.name for path in (ROOT / "csrc/hip").iterdir()) == sorted(CPP_LAYERS)
    for path in (ROOT / "csrc/hip" / layer).rglob("*.*"):
        source = path.read_text()
        for folder in re.findall(r'#include "(\w+)/', source):
            below = CPP_LAYERS[: CPP_LAYERS.index(layer) + 1]
            assert folder in below + ["asm_loader"] * ("select" in below), path
        assert "pybind11" not in source or path.name == "python_module.cpp", path


def test_the_selector_reads_no_setting_and_launches_nothing():
    for path in (ROOT / "csrc/hip/select").iterdir():
        assert not re.search(
            r"settings\.h|asm_file\(|asm_plan\(|launch\(\{|at::empty", path.read_text()
        )


@pytest.mark.parametrize("folder", KERNEL_FOLDERS)
def test_kernels_use_only_what_they_share(folder):
    for path in (PACKAGE / "kernels" / folder).glob("*.py"):
        used = {name.split(".")[2] for name in imports_of(path) if name.startswith("torch_sdpa")}
        assert used <= {"arguments", "constants", "common", folder, *KERNEL_FOLDERS[folder]}, path


def test_only_the_tables_name_a_chip():
    tables = {"chips.py", "registry.py"}
    for path in [*PACKAGE.rglob("*.py"), *(ROOT / "csrc").glob("[ah]*/**/*.*")]:
        # HIP 6 cannot tell an MI308 from the other gfx942s, so the runtime does.
        if path.name not in tables | {"hip_gpu.cpp"}:
            assert not re.search(r'(==|!=| in) \(?"(gfx|sm_)\d', path.read_text()), path


def test_nothing_depends_on_the_emulator():
    for path in (ROOT / "csrc").rglob("*.*"):
        included = re.findall(r'#include "(\w+)/', path.read_text())
        assert "emulator" not in included, path
        if not path.is_relative_to(ROOT / "csrc/hip"):
            assert set(included) <= {"code_object", "runtime", "instructions", "model"}, path


def test_import_starts_no_gpu_runtime_and_loads_no_compiler():
    result = run_python("""
        import sys, torch, torch_sdpa_rocm
        print(torch.cuda.is_initialized(), "torch_sdpa_rocm.generator.compiler" in sys.modules)
    """)
    assert result.stdout == "False False\n", result.stderr


def test_works_without_triton():
    result = run_python(
        WITHOUT_TRITON
        + "import runpy; runpy.run_path('examples/padded_batch.py', run_name='__main__')",
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.returncode == 0 and "backend:  cpu" in result.stdout, result.stderr

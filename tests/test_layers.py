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
    "_schemas",
    "_fakes",
    "_flops",
    "_transforms",
    "ops",
    "_merging",
    "_backends",
    "integrations",
    "testing",
    "__init__",
    "_commands",
    "__main__",
]
CPP_LAYERS = ["runtime", "problem", "backends", "operators"]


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
    for path in (ROOT / "csrc/hip" / layer).iterdir():
        source = path.read_text()
        for folder in re.findall(r'#include "(.*)/', source):
            below = CPP_LAYERS[: CPP_LAYERS.index(layer)]
            assert folder in below + ["asm_loader"] * ("problem" in below), path
        assert "pybind11" not in source or path.name == "python_module.cpp", path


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

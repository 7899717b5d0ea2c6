"""What docs/architecture.md says that a new kernel or family takes, done in a copy of the package."""

import hashlib
import shutil
from dataclasses import replace

import pytest

from support import aiter
from support.processes import ROOT, run
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.kernels.chips import CHIPS, OLDEST_NVIDIA
from torch_sdpa_rocm.kernels.registry import KINDS

PRELUDE = """
import torch
from torch_sdpa_rocm import attention, record
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._accuracy import gradient_inaccuracy, gradients_of, inaccuracy
torch.manual_seed(0)
def inputs(dim, value_dim):
    sizes = {"query": (2, 384, dim), "key": (1, 384, dim), "value": (1, 384, value_dim)}
    return {name: torch.randn(1, *size).bfloat16() for name, size in sizes.items()}
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "torch_sdpa_rocm", tmp_path / "torch_sdpa_rocm", ignore=ignored)


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def run_in(package, *arguments, **settings):
    folders = {"SDPA_ROCM_CACHE_DIR": package.parent / "cache", "SDPA_ROCM_BUNDLE_DIR": ""}
    result = run(*arguments, root=package.parent, **folders, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_tuned_kernel_is_one_record_and_its_tiles(package):
    registry = package / "kernels/registry.py"
    serves = (
        'Tuned(("gfx942",), ((3, 6), (3, 9)), ((24, 24),), ("bf16",), ("softcap",), ("softcap",))'
    )
    record = f'Kind("fwd_capped", "portable.fwd:fwd", "tiles", "fwd_capped", tuned={serves}),'
    registry.write_text(registry.read_text().replace("_RECORDS = [", f"_RECORDS = [{record}"))
    append(package / "generator/tiles/gfx942.csv", "fwd_capped, 2, 32, 1, 64, 32, 2, 1, 2, 0, 2")

    program = """
import argparse
from torch_sdpa_rocm._commands import kernel_batch
arguments = inputs(24, 24) | {"softcap": 9.0}
with emulate("gfx942") as chip, record() as runs:
    print(inaccuracy(attention(**arguments), **arguments), runs[0].tier, chip.launches)
parser = argparse.ArgumentParser()
kernel_batch.add_kernel_arguments(parser)
options = parser.parse_args("--head-dim 24 --scoring softcap".split())
print([spec.name for spec in kernel_batch.specs_for("gfx942", options) if spec.is_tuned])
"""
    name = "['fwd_capped_bf16_d24_softcap']"
    assert run_in(package, "-c", PRELUDE + program) == f"None tuned {name}\n{name}\n"
    options = "selftest", "--emulate", "gfx942", "--only", "fwd_capped"
    assert "1 passed, 0 failed" in run_in(package, "-m", "torch_sdpa_rocm", *options)


def test_a_tuned_backward_kernel_must_say_what_writes_its_deltas():
    kind = KINDS["bwd_hopper"]
    kind = replace(kind, tuned=replace(kind.tuned, before=()))
    with pytest.raises(RuntimeError, match="bwd_hopper needs a kind before it"):
        native.set_tables(CHIPS, OLDEST_NVIDIA, [kind], [], [])


def test_a_family_of_aiters_is_table_rows(package):
    stem = "fmha_v3_bwd/bwd_hd64_fp16{mask}_a32_pssk"
    family = "gfx942, 0, backward, fp16, 64, 64, 64, 192, 256, backward, pairs, , _causal, "
    append(package / "kernels/aiter_families.csv", f"{family}, fmha_{{}}, {stem}")
    path = aiter.wheel_directory() / "gfx942" / f"{stem.format(mask='')}.co"
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    computes = "gfx942 d64/64 plain dense fp16 backward"
    append(package / "asm/known_files.csv", f"wheel, {computes}, none, {path.name}, {digest}")

    program = """
arguments = {name: tensor.half() for name, tensor in inputs(64, 64).items()}
grads = torch.randn(1, 2, 64, 384).half().mT, None
with emulate("gfx942") as chip:
    gradients = gradients_of(attention, grads, list(arguments), **arguments)
print(gradient_inaccuracy(gradients, grads, **arguments), chip.launches[2])
"""
    printed = run_in(package, "-c", PRELUDE + program, AITER_ASM_DIR=aiter.wheel_directory())
    assert printed == f"None aiter::fmha_{path.stem}\n"

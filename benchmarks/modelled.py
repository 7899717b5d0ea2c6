"""Models the forward pass on AMD chips, and checks the model against AITER's published figures.

It needs no GPU, but AITER's files. Nothing that it prints was measured.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from unittest import mock

import torch

from torch_sdpa_rocm import attention, use_backend
from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm.files import AsmFile, file_for_dispatcher
from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.generator.kernel import Kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import find_kernel
from torch_sdpa_rocm.kernels.aiter_families import AsmKernel
from torch_sdpa_rocm.kernels.chips import AMD_ARCHITECTURES, find_chip
from torch_sdpa_rocm.kernels.registry import Tiles
from torch_sdpa_rocm.testing import emulate
from torch_sdpa_rocm.testing._cycle_model import describe_timing, seconds_on_chip, time_launches
from torch_sdpa_rocm.testing._trial_calls import serving

from .plain_forward import plain_forward

HEAD_DIM = 128
PORTABLE = KernelSpec("bf16", HEAD_DIM, HEAD_DIM)
TUNED = KernelSpec("bf16", HEAD_DIM, HEAD_DIM, kind="fwd_pingpong")
# Our grid interleaves 8 key heads, each with the 4 or more query heads that share it.
HEADS_ABREAST = 32
LARGEST_MISS = 0.25
PLAIN_SHARES = (0.55, 0.85)
PLAIN_TILES = {
    "gfx942": Tiles(128, 32, 4, 1, 2, 0, 1),
    "gfx950": Tiles(128, 64, 4, 2, 2, 0, 1),
    "gfx1250": Tiles(128, 64, 4, 1, 1, 0, 1),
}


@dataclass(frozen=True)
class Case:
    length: int
    is_causal: bool
    heads: int  # of the whole batch
    published: dict[str, int]  # TFLOP/s, from op_tests/cpp/mha/README.md in ROCm/aiter


CASES = (
    Case(4096, False, 128, {"gfx942": 577, "gfx950": 1343}),
    Case(4096, True, 128, {"gfx942": 487, "gfx950": 1130}),
    Case(8192, False, 256, {"gfx942": 592, "gfx950": 1408}),
    Case(8192, True, 256, {"gfx942": 541, "gfx950": 1319}),
    Case(16384, False, 64, {"gfx942": 548, "gfx950": 1438}),
    Case(16384, True, 64, {"gfx942": 542, "gfx950": 1392}),
)


@dataclass(frozen=True)
class Figure:
    teraflops: float
    matrix_utilisation: float
    lds_conflict_share: float


def plain_kernel(chip: str) -> Kernel:
    target, tiles = find_chip(chip), PLAIN_TILES[chip]
    with mock.patch.object(compiler, "source_of", return_value=plain_forward):
        compiled = compiler.run_triton(PORTABLE, target, tiles)
        return compiler.to_kernel(compiled, PORTABLE, target, tiles)


@contextlib.contextmanager
def aiters_default_kernels() -> Iterator[None]:
    """On gfx942 we load the files that round ties to even (rtne), and AITER the faster rtna."""

    def source(kernel: AsmKernel) -> AsmFile:
        file = file_for_dispatcher(kernel)
        if file.refusal or not file.path or "_rtne" not in file.path.name:
            return file
        path = file.path.with_name(file.path.name.replace("_rtne", "_rtna"))
        # The dispatcher looks the kernel up under the name of ours, which is as long.
        return replace(file, path=path, code=path.read_bytes().replace(b"_rtna", b"_rtne"))

    native.clear_plans()
    native.set_asm_source(source)
    try:
        with use_backend("asm"):
            yield
    finally:
        native.set_asm_source(file_for_dispatcher)
        native.clear_plans()


def model(chip: str, case: Case, choice: contextlib.AbstractContextManager[None]) -> Figure:
    """Of the kernel that `choice` has run, without the small ones that we run around AITER's."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, case.length, HEAD_DIM, dtype=torch.bfloat16)
    outputs = []
    with choice, emulate(chip) as emulation:
        timings = time_launches(
            emulation,
            lambda: outputs.append(attention(query, key, value, is_causal=case.is_causal)[0]),
        )
    expected, _ = attention(query, key, value, is_causal=case.is_causal)
    torch.testing.assert_close(outputs[0], expected, atol=0.02, rtol=0.02)

    name, timing = max(timings.items(), key=lambda item: item[1].matrix_cycles)
    seconds = seconds_on_chip(
        timing, case.heads, 1 if name.startswith("aiter::") else HEADS_ABREAST
    )
    work = 4 * case.heads * HEAD_DIM * case.length**2 / (2 if case.is_causal else 1)
    shares = describe_timing(timing)
    return Figure(work / seconds / 1e12, shares["matrix_utilisation"], shares["lds_conflict_share"])


def validation_failure(chip: str, case: Case, aiter: Figure, plain: Figure | None) -> str | None:
    published = case.published.get(chip)
    if published and abs(aiter.teraflops / published - 1) > LARGEST_MISS:
        return f"AITER's kernel is modelled at {aiter.teraflops:.0f}, and published at {published}"
    lowest, highest = PLAIN_SHARES if published else (0, 1)
    if plain and not lowest <= plain.teraflops / (published or aiter.teraflops) <= highest:
        return f"plain Triton, at {plain.teraflops:.0f}, is not at {lowest} to {highest} of AITER"
    return None


def _report(chip: str, case: Case) -> str | None:
    aiter, ours = model(chip, case, aiters_default_kernels()), {}
    if case.length == CASES[0].length:
        kernels = {"tuned": find_kernel(chip, TUNED), "portable": find_kernel(chip, PORTABLE)}
        if not case.is_causal:
            kernels["plain Triton"] = plain_kernel(chip)
        ours = {name: model(chip, case, serving(kernel)) for name, kernel in kernels.items()}
        if chip == "gfx942":
            ours["AITER's rtne"] = model(chip, case, use_backend("asm"))
    for name, figure in ({"AITER": aiter} | ours).items():
        published = case.published.get(chip, "") if figure is aiter else ""
        print(
            f"| {chip} | {case.length}{', causal' * case.is_causal} | {name} | {published} "
            f"| {figure.teraflops:.0f} | {figure.teraflops / aiter.teraflops:.2f} "
            f"| {figure.matrix_utilisation:.0%} | {figure.lds_conflict_share:.1%} |",
            flush=True,
        )
    return validation_failure(chip, case, aiter, ours.get("plain Triton"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    lengths = sorted({case.length for case in CASES})
    parser.add_argument("--arch", nargs="+", choices=AMD_ARCHITECTURES, default=AMD_ARCHITECTURES)
    parser.add_argument("--length", nargs="+", type=int, choices=lengths, default=lengths)
    arguments = parser.parse_args()
    print("| Chip | S | Kernel | Published | Modelled | Of AITER | Matrix pipe | Conflicts |")
    print("| --- | --- | --- |" + " --: |" * 5)
    failures = [
        f"{chip}, S {case.length}: {failure}"
        for chip in arguments.arch
        for case in CASES
        if case.length in arguments.length and (chip in case.published or case in CASES[:2])
        if (failure := _report(chip, case))
    ]
    if failures:
        sys.exit("\n".join(["The model fails its validation:", *failures]))


if __name__ == "__main__":
    main()

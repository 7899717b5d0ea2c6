"""The file in which `record()` names the kernels that a program ran, for `precompile`."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

from ..kernels.chips import find_chip
from .kernel import source_digest
from .spec import KernelSpec

Job = tuple[str, KernelSpec]  # with its architecture


def write_kernel_list(path: Path, jobs: Iterable[Job]) -> None:
    kernels = [
        {"architecture": architecture, "spec": dataclasses.asdict(spec)}
        for architecture, spec in dict.fromkeys(jobs)
    ]
    text = json.dumps({"sources": source_digest(), "kernels": kernels}, indent=1)
    path.write_text(text + "\n", encoding="utf-8")


def read_kernel_list(path: Path) -> list[Job]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["sources"] != source_digest():
            raise RuntimeError(
                f"sdpa_rocm: {path} was recorded with other kernel sources; record it again"
            )
        return [
            (find_chip(kernel["architecture"]).architecture, KernelSpec(**kernel["spec"]))
            for kernel in saved["kernels"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"sdpa_rocm: {path} is not a file that a recording's save() wrote ({error!r})"
        ) from None

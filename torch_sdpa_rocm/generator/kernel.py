"""A compiled kernel, and the file that holds it in a cache or a bundle.

The file is the SHA-256 of the rest, a line of JSON, and the code object, joined by newlines.
"""

import dataclasses
import functools
import hashlib
import json
import uuid
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    architecture: str
    sources: str  # their digest
    compiler: str
    symbol: str
    parameters: list[tuple[str, int]]  # name and bytes, in the kernel's order
    tile_rows: int
    threads: int
    shared_bytes: int
    scratch_bytes: int  # of global memory, per workgroup
    has_residual: bool  # whether it reads or writes one, if given one
    has_inline_assembly: bool
    lds_reduction_steps: int | None  # None if the compiler gave no line table
    code: bytes = dataclasses.field(repr=False)
    pipelining_failure: str | None = None  # why it was built without its pipeline of loads


class UnusableKernelFile(Exception):
    pass


@functools.cache
def source_digest() -> str:
    """Covers all that shapes a kernel, apart from its spec, its chip and the compiler."""
    digest = hashlib.sha256()
    for pattern in ("kernels/**/*.py", "kernels/*.csv", "generator/**/*.py", "generator/*/*.csv"):
        for path in sorted(PACKAGE.glob(pattern)):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def kernel_path(directory: Path, architecture: str, name: str) -> Path:
    return directory / architecture / f"{name}.kernel"


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def write_kernel(directory: Path, kernel: Kernel) -> Path:
    """Publishes by renaming, so that readers and rival writers never meet half a file."""
    header = dataclasses.asdict(kernel)
    code = header.pop("code")
    body = json.dumps(header).encode() + b"\n" + code
    path = kernel_path(directory, kernel.architecture, kernel.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_checksum(body) + b"\n" + body)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def read_kernel(path: Path) -> Kernel:
    checksum, _, body = path.read_bytes().partition(b"\n")
    if checksum != _checksum(body):
        raise UnusableKernelFile(f"{path} is damaged")
    line, _, code = body.partition(b"\n")
    header = json.loads(line)
    if header["sources"] != source_digest():
        raise UnusableKernelFile(f"{path} is stale: it was built from other kernel sources")
    header["parameters"] = [tuple(parameter) for parameter in header["parameters"]]
    kernel = Kernel(**header, code=code)
    if path != kernel_path(path.parents[1], kernel.architecture, kernel.name):
        raise UnusableKernelFile(f"{path} holds {kernel.name} for {kernel.architecture}")
    return kernel

"""The program that `compiler_process.py` runs. It compiles one kernel for each request on stdin."""

import os
import resource
import sys
import threading
import time
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any


def _end_with(parent: int) -> None:
    # The kernel's own signal for this follows the thread that started us, and not its process.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _describe(error: BaseException) -> str:
    """Triton gives the place in each calling kernel, and what went wrong only in the last cause."""
    text = str(error)
    if text.startswith("sdpa_rocm: "):
        return text.removeprefix("sdpa_rocm: ")
    cause = f"\n{_describe(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {text}{cause}"


def _compile(spec: Any, chip: Any, tiles: Any) -> Any:
    try:
        from torch_sdpa_rocm.generator.compiler import run_triton, to_kernel

        return to_kernel(run_triton(spec, chip, tiles), spec, chip, tiles)
    except Exception as error:
        return _describe(error)


def main() -> None:
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    # Takes the place of the package's __init__, which would import PyTorch.
    package = sys.modules["torch_sdpa_rocm"] = ModuleType("torch_sdpa_rocm")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    try:
        sys.path[:] = parent.recv()
        while True:
            environment, *request = parent.recv()
            os.environ.clear()
            os.environ.update(environment)
            parent.send(_compile(*request))
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()

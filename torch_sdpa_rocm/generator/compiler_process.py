"""Runs Triton in a child process, since it reports some failures by aborting.

One child serves all the threads of a process, in turn. It starts with the first kernel to compile.
"""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Pipe
from multiprocessing.spawn import get_executable
from pathlib import Path

from ..kernels.chips import Chip
from ..kernels.registry import Tiles
from .kernel import Kernel
from .spec import KernelSpec

WORKER = Path(__file__).absolute().with_name("worker.py")
# These may be read only as a process starts or imports Triton.
STARTUP_VARIABLES = ("PYTHON", "LD_", "TRITON_")
FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
LOG_LINES = 6
LOG_WIDTH = 300


class CompilerFailed(RuntimeError):
    """Triton raised an error, or crashed."""


class CompilerKilled(RuntimeError):
    """By a signal from outside, which says nothing about the kernel."""


def _startup_state() -> tuple[object, ...]:
    variables = {k: v for k, v in os.environ.copy().items() if k.startswith(STARTUP_VARIABLES)}
    # Unlike getcwd, this names a deleted folder too.
    return list(sys.path), variables, os.readlink("/proc/self/cwd")


def _with_last_lines(reason: str, log: str) -> str:
    """A failed pass prints its complaint among the whole of the IR."""
    lines = [line[:LOG_WIDTH] for line in log.splitlines() if line.strip()]
    complaints = [line for line in lines if "error" in line.lower() or "***" in line]
    return "\n  ".join([reason, *(complaints or lines)[-LOG_LINES:]])


class _Child:
    def __init__(self) -> None:
        self.state = _startup_state()
        self.is_new = True
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.connection, theirs = Pipe()
        with theirs:
            # In a session of its own, a Ctrl-C that the program survives does not end it.
            self.process = subprocess.Popen(
                [get_executable(), "-u", WORKER, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,
            )

    def ask(self, *request: object) -> Kernel | str:
        if self.is_new:
            self.connection.send([entry for entry in sys.path if isinstance(entry, str)])
            self.is_new = False
        self.connection.send((os.environ.copy(), *request))
        return self.connection.recv()

    def take_log(self) -> str:
        self.log.seek(0)
        text = self.log.read().decode(errors="replace")
        self.log.seek(0)
        self.log.truncate()
        return text

    def cause_of_death(self) -> RuntimeError:
        status = self.process.wait()
        ending = f"status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
        if status < 0 and -status not in FAULTS:
            return CompilerKilled(f"sdpa_rocm: the compiler was ended from outside, with {ending}")
        return CompilerFailed(_with_last_lines(f"it crashed with {ending}", self.take_log()))

    def let_go(self) -> None:
        self.connection.close()
        self.log.close()
        self.process.poll()  # After a fork, this tells Popen that the child is not ours.


_child: _Child | None = None
_requesting = threading.Lock()
# A fork waits for this, or it would copy pipes that it does not know to close.
_changing_child = threading.RLock()


def _stop() -> None:
    global _child
    with _changing_child:
        child, _child = _child, None
        if child:
            child.process.kill()
            child.process.wait()
            child.let_go()


def _running_child() -> _Child:
    global _child
    with _changing_child:
        if _child is None or _child.process.poll() is not None or _child.state != _startup_state():
            _stop()
            _child = _Child()
        return _child


def _after_fork() -> None:
    global _child, _requesting
    child, _child, _requesting = _child, None, threading.Lock()
    _changing_child.release()
    if child:
        child.let_go()


def _at_exit() -> None:
    # A daemon thread that is still compiling would only start another. That child ends itself.
    if not _requesting.locked():
        _stop()


os.register_at_fork(
    before=_changing_child.acquire,
    after_in_parent=_changing_child.release,
    after_in_child=_after_fork,
)
atexit.register(_at_exit)


def _request(spec: KernelSpec, chip: Chip, tiles: Tiles) -> Kernel:
    with _requesting:
        child = _running_child()
        try:
            try:
                answer = child.ask(spec, chip, tiles)
            except (EOFError, ConnectionError):
                raise child.cause_of_death() from None
        except BaseException:
            _stop()  # After an interrupt, its late answer would be taken for the next kernel.
            raise
        log = child.take_log()
    if isinstance(answer, str):
        raise CompilerFailed(_with_last_lines(answer, log))
    if log:  # Triton's warnings, and the dumps that its settings ask for.
        print(log, end="", file=sys.stderr)
    return answer


def compile_in_child(spec: KernelSpec, chip: Chip, tiles: Tiles) -> Kernel:
    try:
        return _request(spec, chip, tiles)
    except CompilerKilled:  # A job scheduler signals every process, and the program may go on.
        return _request(spec, chip, tiles)

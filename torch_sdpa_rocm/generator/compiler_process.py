"""Runs Triton in a child process, since it reports some failures by aborting.

The threads of a process take turns. Children start as they are needed, one for each kernel that is
compiled at once.
"""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Pipe, wait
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
# Each holds a few hundred MB, and no pass has more slow kernels than this.
MOST_CHILDREN = 4

Request = tuple[KernelSpec, Chip, Tiles]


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

    def ask(self, request: Request) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` then finds it dead.
            if self.is_new:
                self.connection.send([entry for entry in sys.path if isinstance(entry, str)])
                self.is_new = False
            self.connection.send((os.environ.copy(), *request))

    def answer(self) -> Kernel | RuntimeError:
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            return self.cause_of_death()
        log = self.take_log()
        if isinstance(answer, str):
            return CompilerFailed(_with_last_lines(answer, log))
        if log:  # Triton's warnings, and the dumps that its settings ask for.
            print(log, end="", file=sys.stderr)
        return answer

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


_children: list[_Child] = []
_requesting = threading.Lock()
# A fork waits for this, or it would copy pipes that it does not know to close.
_changing_children = threading.RLock()


def _stop(children: Sequence[_Child]) -> None:
    with _changing_children:
        for child in list(children):
            _children.remove(child)
            child.process.kill()
            child.process.wait()
            child.let_go()


def _idle_child(busy: Sequence[_Child]) -> _Child:
    with _changing_children:
        for child in [child for child in _children if child not in busy]:
            if child.process.poll() is None and child.state == _startup_state():
                return child
            _stop([child])
        _children.append(_Child())
        return _children[-1]


def _after_fork() -> None:
    global _requesting
    _requesting = threading.Lock()
    _changing_children.release()
    while _children:
        _children.pop().let_go()


def _at_exit() -> None:
    # A daemon thread that is still compiling would only start another. Its children end themselves.
    if not _requesting.locked():
        _stop(_children)


os.register_at_fork(
    before=_changing_children.acquire,
    after_in_parent=_changing_children.release,
    after_in_child=_after_fork,
)
atexit.register(_at_exit)


def compile_side_by_side(requests: Sequence[Request]) -> list[Kernel | RuntimeError]:
    """Each one's kernel or failure. They start in the order given."""
    most = min(len(os.sched_getaffinity(0)), MOST_CHILDREN)
    waiting = list(enumerate(requests))
    busy: dict[_Child, int] = {}
    answers = {}
    with _requesting:
        try:
            while waiting or busy:
                while waiting and len(busy) < most:
                    child = _idle_child(list(busy))
                    busy[child], request = waiting.pop(0)
                    child.ask(request)
                ready = wait([child.connection for child in busy])
                for child in [child for child in busy if child.connection in ready]:
                    answers[busy.pop(child)] = child.answer()
        except BaseException:
            _stop(_children)  # After an interrupt, a late answer would be taken for another kernel.
            raise
    return [answers[index] for index in range(len(requests))]


def compile_in_child(spec: KernelSpec, chip: Chip, tiles: Tiles) -> Kernel:
    (answer,) = compile_side_by_side([(spec, chip, tiles)])
    # A job scheduler signals every process, and the program may go on.
    if isinstance(answer, CompilerKilled):
        (answer,) = compile_side_by_side([(spec, chip, tiles)])
    if isinstance(answer, RuntimeError):
        raise answer
    return answer

"""The process that compiles: its crashes, its lifetime, and what it sees of its parent."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.checks import check_call, random_inputs
from support.compiler_faults import ABORT_IF_PIPELINED, plant
from support.processes import finish, run_python, start
from torch_sdpa_rocm.generator import compiler_process, installed_triton, store
from torch_sdpa_rocm.generator.kernel import write_kernel
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import build_kernel, find_kernel
from torch_sdpa_rocm.testing import emulate

PIPELINED = KernelSpec("bf16", 64, 64)
ORDERING, OPENING = (KernelSpec("bf16", 0, 0, kind=k) for k in ("order_by_length", "open_queue"))
IMPORTS = """
import os, signal, sys, threading, time
from torch_sdpa_rocm.generator import compiler_process, store
from torch_sdpa_rocm.generator.spec import KernelSpec
ORDERING = KernelSpec("bf16", 0, 0, kind="order_by_length")
"""

pytestmark = pytest.mark.usefixtures("nothing_built")


def compiler_pid():
    return compiler_process._children[0].process.pid


def wait_until(condition):
    """The limit only keeps a failure from hanging the suite."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture
def stalled(monkeypatch, tmp_path):
    """The first compilation writes its process's id to this file, and waits while that exists."""
    mark = tmp_path / "stalled"
    program = f"""
        def stall(llvm_ir, options, mark={str(mark)!r}):
            if not os.path.exists(mark + ".once"):
                with open(mark + ".once", "w") as file:
                    file.write(str(os.getpid()))
                os.link(mark + ".once", mark)
                while os.path.exists(mark):
                    time.sleep(0.02)
        before_llvm(stall)
    """
    plant(monkeypatch, tmp_path, program)
    yield mark
    mark.unlink(missing_ok=True)


def test_a_pipelined_build_that_aborts_gives_way_to_one_without(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, ABORT_IF_PIPELINED)
    reason = "(?s)fwd_bf16_d64 for gfx950 with pipelined loads.*Aborted.*machine code errors"
    with emulate("gfx950") as chip, pytest.warns(UserWarning, match=reason):
        check_call(*random_inputs(2, queries=60, keys=300), key_lengths=[300, 77])
    assert chip.launches == [PIPELINED.name] * 2

    # Neither the cache nor a bundle hides it, and the suite takes it for an error.
    plant(monkeypatch, tmp_path, "abort()")
    with pytest.warns(UserWarning, match=reason):
        write_kernel(tmp_path / "bundle", find_kernel("gfx950", PIPELINED))
    monkeypatch.setenv("SDPA_ROCM_BUNDLE_DIR", str(tmp_path / "bundle"))
    monkeypatch.setenv("SDPA_ROCM_CACHE_DIR", str(tmp_path / "empty"))
    with pytest.raises(UserWarning, match=reason):
        find_kernel("gfx950", PIPELINED)


@pytest.mark.parametrize(("version", "stages"), [("3.7.0+amd.rocm7.0.0", 1), ("3.7.0", 2)])
def test_amds_triton_gets_no_pipelined_loop_for_gfx950(monkeypatch, tmp_path, version, stages):
    (metadata := tmp_path / f"triton-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: triton\nVersion: {version}\n")
    monkeypatch.setattr(
        installed_triton, "_folder_and_release", lambda: (tmp_path / "triton", "3.7.0")
    )
    monkeypatch.setattr(store, "compile_in_child", lambda spec, target, tiles: tiles)
    assert store._compile("gfx950", PIPELINED).stages == stages


@pytest.mark.parametrize(
    ("fault", "spec", "reason"),
    [
        ("abort()", PIPELINED, "crashed with 'Aborted'\n  LLVM ERROR: Found 1"),
        ("signal.raise_signal(signal.SIGSEGV)", ORDERING, "crashed with 'Segmentation fault'"),
        ("os._exit(1)", ORDERING, "crashed with status 1"),
        ("1 / 0", ORDERING, "ZeroDivisionError"),
    ],
    ids=["abort", "segfault", "exit", "exception"],
)
def test_a_failure_with_no_way_round_is_an_error(monkeypatch, tmp_path, fault, spec, reason):
    program = f"before_llvm(lambda llvm_ir, options: options.arch == 'gfx950' and {fault})"
    plant(monkeypatch, tmp_path, program)
    with pytest.raises(RuntimeError, match=f"cannot build {spec.name} for gfx950: .*{reason}"):
        find_kernel("gfx950", spec)
    assert not (tmp_path / "cache").exists()
    if spec == PIPELINED:
        assert find_kernel("gfx942", ORDERING).architecture == "gfx942"


def test_a_compiler_that_is_killed_is_replaced_and_not_blamed(stalled):
    with ThreadPoolExecutor() as pool:
        kernel = pool.submit(build_kernel, "gfx950", ORDERING)
        wait_until(stalled.exists)
        os.kill(int(stalled.read_text()), signal.SIGTERM)
    assert kernel.result().name == ORDERING.name


def test_an_interrupt_leaves_no_answer_for_the_next_request(stalled):
    def interrupt():
        wait_until(stalled.exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            build_kernel("gfx950", ORDERING)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert has_ended(stalled.read_text())
    assert build_kernel("gfx942", ORDERING).architecture == "gfx942"


def test_one_compiler_without_pytorch_serves_every_thread():
    build_kernel("gfx942", ORDERING)
    first = compiler_pid()
    requests = [("gfx942", ORDERING), ("gfx950", ORDERING), ("sm_90", OPENING)]
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(build_kernel, *zip(*requests, strict=True)))
    assert [(k.architecture, k.name) for k in kernels] == [(a, s.name) for a, s in requests]
    libraries = Path(f"/proc/{first}/maps").read_text()
    assert compiler_pid() == first and "libtriton" in libraries and "libtorch" not in libraries


def test_it_follows_the_environment_and_the_module_path(monkeypatch, tmp_path, capsys):
    program = "before_llvm(lambda *_: print(os.environ.get('PROBE'), sys.path[0]))"
    plant(monkeypatch, tmp_path, program)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PROBE", "set")
    build_kernel("gfx942", ORDERING)
    monkeypatch.delenv("PROBE")
    build_kernel("gfx942", ORDERING)
    monkeypatch.syspath_prepend(tmp_path / "later")
    build_kernel("gfx942", ORDERING)
    assert capsys.readouterr().err == f"set {tmp_path}\nNone {tmp_path}\nNone {tmp_path}/later\n"


def test_a_fork_while_another_thread_compiles(stalled, tmp_path):
    """The child is daemonic, as a DataLoader's is, and the program has no `__main__` guard."""
    program = f"""
import multiprocessing, torch, torch_sdpa_rocm

def attend():
    with torch_sdpa_rocm.testing.emulate("gfx942"):
        tokens = torch.ones(1, 1, 20, 16).bfloat16()
        assert torch_sdpa_rocm.attention(tokens, tokens, tokens)[0].equal(tokens)
    print("attended", flush=True)

torch.set_num_threads(1)
thread = threading.Thread(target=attend)
thread.start()
while thread.is_alive() and not os.path.exists({str(stalled)!r}):
    time.sleep(0.02)
first = compiler_process._children[0].process.pid
child = multiprocessing.get_context("fork").Process(target=attend, daemon=True)
child.start()
child.join(300)
print(child.exitcode, flush=True)
os.remove({str(stalled)!r})
thread.join()
print(compiler_process._children[0].process.pid == first, "torch_sdpa_rocm.kernels.common" in sys.modules)
"""
    (tmp_path / "program.py").write_text(IMPORTS + program)
    result = finish(start("-W", "ignore:This process", tmp_path / "program.py"))
    assert (result.stdout, result.stderr) == ("attended\n0\nattended\nTrue False\n", "")


def test_it_ends_with_a_parent_that_is_killed(stalled):
    with start("-c", IMPORTS + "store.build_kernel('gfx942', ORDERING)") as parent:
        wait_until(stalled.exists)
        parent.kill()
    wait_until(lambda: has_ended(stalled.read_text()))


def test_it_outlives_its_thread_and_a_ctrl_c_and_exits_in_silence():
    program = """
os.setsid()
signal.signal(signal.SIGINT, lambda *_: None)
thread = threading.Thread(target=store.build_kernel, args=("gfx942", ORDERING))
thread.start()
thread.join()
first = compiler_process._children[0].process.pid
os.killpg(0, signal.SIGINT)
store.build_kernel("sm_90", KernelSpec("bf16", 64, 64, kind="fwd_hopper"))
assert compiler_process._children[0].process.pid == first
print(first)
"""
    result = run_python(IMPORTS + program, PYTHONWARNINGS="error::ResourceWarning")
    assert (result.returncode, result.stderr) == (0, "")
    assert has_ended(int(result.stdout))

"""Faults for the compiler's process, which a test's own patches do not reach."""

import os
import tempfile
import textwrap
from pathlib import Path

# Wraps the step of Triton's AMD backend that runs LLVM, which is where AMD's builds abort.
PRELUDE = """
import os, signal, sys, time
from triton._C.libtriton import amd
from triton.backends.amd.compiler import HIPBackend

def before_llvm(fault, original=HIPBackend.make_amdgcn):
    def make_amdgcn(llvm_ir, metadata, options):
        return original(fault(llvm_ir, options) or llvm_ir, metadata, options)
    HIPBackend.make_amdgcn = staticmethod(make_amdgcn)

def abort():
    os.write(2, b"LLVM ERROR: Found 1 machine code errors.\\n")
    os.abort()
"""
ABORT_IF_PIPELINED = "before_llvm(lambda llvm_ir, options: options.num_stages > 1 and abort())"


def plant(monkeypatch, tmp_path, program):
    """Each compiler that starts from now on runs this first, in child interpreters too."""
    folder = tempfile.mkdtemp(dir=tmp_path)
    body = textwrap.indent(PRELUDE + textwrap.dedent(program), "    ")
    guard = "import sys\nif any(word.endswith('generator/worker.py') for word in sys.orig_argv):"
    Path(folder, "sitecustomize.py").write_text(guard + body)
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)

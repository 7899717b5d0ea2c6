"""Runs a kernel's Triton source on CPU memory, with the raw arguments of a real launch.

This checks the source and the dispatcher together. It says nothing about the compiled code.
"""

import contextlib
import ctypes
import functools
import warnings
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.kernels.forward import attention_forward

Handle = interpreter.TensorHandle
builder = interpreter.interpreter_builder
NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}


# Triton's interpreter keeps bf16 as uint16, truncates to it, and cannot multiply it.
def _widen(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _cast(source, target, original=builder.cast_impl):
    if target.scalar == tl.bfloat16:
        rounded = torch.tensor(_widen(source)).bfloat16()
        return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        return original(Handle(_widen(source), tl.float32), target)
    return original(source, target)


def _dot(left, right, total, *options):
    return Handle(_widen(left) @ _widen(right) + total.data, tl.float32)


def _fma(x, y, z):
    return Handle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)


@functools.cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting():
    with contextlib.ExitStack() as stack:
        # Between them, the globals of these two hold `tl` and `tl.core`.
        for function in (attention_forward.fn, tl.standard.zeros.fn):
            stack.callback(interpreter._patch_lang(function).restore)

        def call(self, *arguments, **keywords):
            return _as_python(self.fn)(*arguments, **keywords)

        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(
            mock.patch.multiple(builder, cast_impl=_cast, create_dot=_dot, create_fma=_fma)
        )
        # Before Triton 3.9, a tensor could neither bound a loop nor divide a constexpr here.
        stack.enter_context(
            mock.patch.object(tl.tensor, "__index__", lambda t: t.handle.data.item())
        )
        stack.enter_context(
            mock.patch.object(tl.constexpr, "__truediv__", lambda c, x: c.value / x)
        )
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "All-NaN slice")
        yield


def _read_argument(kind, address):
    numpy_type = np.dtype(NUMPY_TYPES.get(kind, np.uint64))
    data = np.frombuffer(ctypes.string_at(address, numpy_type.itemsize), numpy_type).copy()
    triton_type = tl.str_to_ty(kind, None)
    return tl.tensor(Handle(data, triton_type), triton_type)


def read_arguments(spec, addresses):
    """`addresses` holds one pointer per flat parameter. Checks the compiler's alignment promises."""
    remaining = iter(addresses)
    arguments = []
    for kind in compiler.signature(spec).values():
        if isinstance(kind, tuple):
            arguments.append(type(kind)(*(_read_argument(k, next(remaining)) for k in kind)))
        elif kind != "constexpr":
            arguments.append(_read_argument(kind, next(remaining)))
    for (record, field), [[_, multiple]] in compiler.alignment_promises(spec).items():
        assert arguments[record][field].handle.data.item() % multiple == 0
    return arguments


def run(spec, tiles, arguments, workgroups):
    with _interpreting():
        builder.set_grid_dim(max(workgroups) + 1, 1, 1)
        for index in workgroups:
            builder.set_grid_idx(index, 0, 0)
            attention_forward(*arguments, compiler.constants(spec, tiles))

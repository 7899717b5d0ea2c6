"""Launches any code object on the emulator, through the HIP calls that it exports."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from typing import Any

from torch import Tensor

from . import _emulator
from ._emulation import emulate

runtime = ctypes.CDLL(_emulator.__file__)
runtime.hipGetErrorString.restype = c_char_p


class LaunchTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("element_bytes", c_int64),
        ("rank", c_int64),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("is_written", c_bool),
    )


def call(function: str, *arguments: Any) -> None:
    if status := getattr(runtime, function)(*arguments):
        raise RuntimeError(runtime.hipGetErrorString(status).decode())


def _describe(name: str, tensor: Tensor, is_written: bool) -> LaunchTensor:
    sizes, strides = ((c_int64 * tensor.dim())(*row) for row in (tensor.shape, tensor.stride()))
    return LaunchTensor(
        name.encode(), tensor.data_ptr(), tensor.itemsize, tensor.dim(), sizes, strides, is_written
    )


def declare(inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
    tensors = [_describe(*item, False) for item in inputs.items()]
    tensors += [_describe(*item, True) for item in outputs.items()]
    runtime.sdpa_rocm_declare_tensors(
        (LaunchTensor * len(tensors))(*tensors), c_size_t(len(tensors))
    )


@contextlib.contextmanager
def loaded(chip: str, image: bytes, symbol: str) -> Iterator[c_void_p]:
    module, function = c_void_p(), c_void_p()
    with contextlib.ExitStack() as stack:
        call("hipSetDevice", _emulator.DEVICES.index(chip))
        stack.callback(call, "hipSetDevice", 0)
        call("hipModuleLoadData", byref(module), image)
        stack.callback(call, "hipModuleUnload", module)
        call("hipModuleGetFunction", byref(function), module, symbol.encode())
        yield function


def _emulation_after(
    chip: str,
    image: bytes,
    symbol: str,
    arguments: Any,
    *,
    inputs: dict[str, Tensor],
    outputs: dict[str, Tensor],
    grid: tuple[int, int, int] = (1, 1, 1),
    block: tuple[int, int, int] = (64, 1, 1),
    lds_bytes: int = 0,
    wave_order: str = "lockstep",
    is_timed: bool = False,
) -> Any:
    """`arguments` is their buffer, or a list with the bytes of each."""
    forms: tuple[Any, Any]
    if isinstance(arguments, list):
        forms = (c_char_p * len(arguments))(*arguments), None
    else:
        buffer, size = ctypes.create_string_buffer(bytes(arguments)), c_size_t(len(arguments))
        forms = None, (c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 3)
    with emulate(chip, wave_order=wave_order) as emulation, loaded(chip, image, symbol) as function:
        emulation._stream.is_timed = is_timed
        declare(inputs, outputs)
        call(
            "hipModuleLaunchKernel",
            function,
            *grid,
            *block,
            lds_bytes,
            c_void_p(emulation._stream.handle),
            *forms,
        )
    return emulation


def launch(*arguments: Any, **options: Any) -> list[str]:
    """Returns the kernels that ran."""
    return _emulation_after(*arguments, **options).launches


def timed_launch(*arguments: Any, **options: Any) -> Any:
    return _emulation_after(*arguments, is_timed=True, **options)._stream.launches[0].timing

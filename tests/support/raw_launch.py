"""Launches any code object on the emulator, through the HIP calls that it exports."""

import contextlib
import ctypes
from ctypes import POINTER, byref, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from unittest import mock

from torch_sdpa_rocm.generator import compiler
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing import _emulator, emulate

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


def call(function, *arguments):
    if status := getattr(runtime, function)(*arguments):
        raise RuntimeError(runtime.hipGetErrorString(status).decode())


def _describe(name, tensor, is_written):
    sizes, strides = ((c_int64 * tensor.dim())(*row) for row in (tensor.shape, tensor.stride()))
    return LaunchTensor(
        name.encode(), tensor.data_ptr(), tensor.itemsize, tensor.dim(), sizes, strides, is_written
    )


def declare(inputs, outputs):
    tensors = [_describe(*item, False) for item in inputs.items()]
    tensors += [_describe(*item, True) for item in outputs.items()]
    runtime.sdpa_rocm_declare_tensors(
        (LaunchTensor * len(tensors))(*tensors), c_size_t(len(tensors))
    )


@contextlib.contextmanager
def loaded(chip, image, symbol):
    module, function = c_void_p(), c_void_p()
    with contextlib.ExitStack() as stack:
        call("hipSetDevice", _emulator.DEVICES.index(chip))
        stack.callback(call, "hipSetDevice", 0)
        call("hipModuleLoadData", byref(module), image)
        stack.callback(call, "hipModuleUnload", module)
        call("hipModuleGetFunction", byref(function), module, symbol.encode())
        yield function


def _emulation_after(
    chip,
    image,
    symbol,
    arguments,
    *,
    inputs,
    outputs,
    grid=(1, 1, 1),
    block=(64, 1, 1),
    lds_bytes=0,
    wave_order="lockstep",
    is_timed=False,
):
    """`arguments` is their buffer, or a list with the bytes of each."""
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


def launch(*arguments, **options):
    """Returns the kernels that ran."""
    return _emulation_after(*arguments, **options).launches


def timed_launch(*arguments, **options):
    return _emulation_after(*arguments, is_timed=True, **options)._stream.launches[0].timing


def launch_probe(function, spec, tiles, values, **options):
    """A test's own kernel on gfx942, built as `spec` would be. Arguments not in `values` are 0."""
    built = spec, find_chip("gfx942"), tiles
    with mock.patch.object(compiler, "source_of", lambda _: function):
        kernel = compiler.to_kernel(compiler.run_triton(*built), *built)
    arguments = [values.get(name, 0).to_bytes(size, "little") for name, size in kernel.parameters]
    launch("gfx942", kernel.code, kernel.symbol, arguments, **options)

"""A HIP runtime with no GPU behind it. The real dispatcher loads real code objects into it.

It keeps books on modules and devices, and passes launches on to the emulator.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import re
import threading
from dataclasses import dataclass

import pytest

from torch_sdpa_rocm._extension import native
from torch_sdpa_rocm.asm.files import file_for_dispatcher
from torch_sdpa_rocm.generator.compiler import alignment_promises, signature
from torch_sdpa_rocm.generator.installed_triton import triton_version
from torch_sdpa_rocm.generator.spec import KernelSpec
from torch_sdpa_rocm.generator.store import kernel_for_dispatcher
from torch_sdpa_rocm.kernels.chips import find_chip
from torch_sdpa_rocm.testing import _emulator
from torch_sdpa_rocm.testing import _raw_launch as raw_launch

DEVICES = [
    "gfx942:sramecc+:xnack-",
    "gfx950:sramecc+:xnack-",
    "gfx1250",
    "gfx90a:sramecc+:xnack-",
    "gfx942",
    "gfx942",
    "gfx942",
    "gfx942",
    "gfx942",
    "sm_90",  # Nothing executes on it, but the dispatcher makes Hopper's launches.
]
MI300A, PARTITION = 7, 8
# The name, the compute units and the XCDs.
USUAL_PRODUCT = "AMD Instinct", 304, 8
PRODUCTS = {
    5: ("", 80, 4),
    6: ("AMD Instinct MI308X", 20, 1),
    MI300A: ("AMD Instinct MI300A", 228, 6),
    PARTITION: ("AMD Instinct MI300X", 38, 1),
}
INVALID_VALUE = 1
GLOBAL_CAPTURE_MODE, RELAXED_CAPTURE_MODE = 0, 2
Handler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
)


@dataclass
class Launch:
    kernel: str
    device: int
    workgroups: int
    arguments: dict | bytes


@dataclass
class AsmCode:
    name: str
    file: str
    architecture: str
    symbol: str
    code: bytes


def architecture(device):
    return DEVICES[device].partition(":")[0]


def device_of(name):
    return [architecture(device) for device in range(len(DEVICES))].index(name)


def skip_unless_buildable(name):
    if triton_version() < find_chip(name).oldest_triton:
        pytest.skip(f"Triton {triton_version()} cannot build for {name}")


def check_alignment_promises(spec, target, values):
    records = list(signature(spec).items())
    for (record, field), [[_, multiple]] in alignment_promises(spec, target).items():
        name, types = records[record]
        assert values[f"{name}.{types._fields[field]}"] % multiple == 0


class MockHip:
    def __init__(self, library):
        self.library = str(library)
        self._handler = Handler(self._handle)
        ctypes.CDLL(self.library).set_handler(self._handler)
        self._thread = threading.local()
        self._handles = itertools.count(1)
        self.modules = {}
        self.reset()

    def reset(self):
        native.clear_plans()
        native.set_kernel_source(self.find_kernel)
        native.set_asm_source(self.find_asm_file)
        self.kernel_source = kernel_for_dispatcher
        self._offered = []  # all that the dispatcher may load
        self.calls = collections.Counter()
        self.launches = []
        self.failing = set()
        self.capturing = False
        self.most_workgroups = 2**32  # of a launch, to execute
        self.faults = []

    @contextlib.contextmanager
    def standing_in(self, device=0):
        """CPU tensors count as this device's memory. A broken rule of HIP's is raised on exit."""
        previous = native.exchange_stand_in(native.open_stand_in(self.library, device), 0)
        try:
            yield self
        finally:
            native.exchange_stand_in(*previous)
            if self.faults:
                raise self.faults.pop()

    @property
    def current_device(self):
        return getattr(self._thread, "device", 0)

    @property
    def capture_mode(self):
        return getattr(self._thread, "capture_mode", GLOBAL_CAPTURE_MODE)

    def find_kernel(self, architecture, spec_json):
        kernel = self.kernel_source(architecture, spec_json)
        if not isinstance(kernel, str):
            self._offered.append((kernel, KernelSpec(**json.loads(spec_json))))
        return kernel

    def find_asm_file(self, kernel):
        file = file_for_dispatcher(kernel)
        if file.refusal is None:
            (symbol,) = set(re.findall(rb"_ZN5aiter\w+E", file.code))
            name = f"aiter::{kernel.function}"
            self._offered.append(
                (AsmCode(name, kernel.file, kernel.architecture, symbol.decode(), file.code), None)
            )
        return file

    def _handle(self, function, words, count):
        name = function.decode()
        self.calls[name] += 1
        if name in self.failing:
            return INVALID_VALUE
        try:
            getattr(self, name)(*words[:count])
        except Exception as fault:
            self.faults.append(fault)
            return INVALID_VALUE
        return 0

    def sdpa_rocm_declare_tensors(self, tensors, count):
        raw_launch.runtime.sdpa_rocm_declare_tensors(
            ctypes.c_void_p(tensors), ctypes.c_size_t(count)
        )

    def hipGetLastError(self):
        pass

    def hipGetDevice(self, result):
        ctypes.c_int.from_address(result).value = self.current_device

    def hipSetDevice(self, device):
        self._thread.device = device

    def hipGetDevicePropertiesR0600(self, name, product, units, device):
        product_name, count, _ = PRODUCTS.get(device, USUAL_PRODUCT)
        (ctypes.c_char * 256).from_address(product).value = product_name.encode()
        ctypes.c_int.from_address(units).value = count
        (ctypes.c_char * 256).from_address(name).value = DEVICES[device].encode()

    def hipDeviceGetAttribute(self, xcds, device):
        ctypes.c_int.from_address(xcds).value = PRODUCTS.get(device, USUAL_PRODUCT)[2]

    def hipStreamIsCapturing(self, stream, result):
        ctypes.c_int.from_address(result).value = self.capturing

    def hipThreadExchangeStreamCaptureMode(self, address):
        mode = ctypes.c_int.from_address(address)
        mode.value, self._thread.capture_mode = self.capture_mode, mode.value

    def hipModuleLoadData(self, result, image):
        header = ctypes.string_at(image, 64)  # It gives the file's size.
        kernel, spec = next(
            (kernel, spec)
            for kernel, spec in reversed(self._offered)
            if kernel.code.startswith(header)
            and ctypes.string_at(image, len(kernel.code)) == kernel.code
        )
        assert kernel.architecture == architecture(self.current_device)
        handle = next(self._handles)
        self.modules[handle] = kernel, spec, self.current_device
        ctypes.c_uint64.from_address(result).value = handle

    def _module_on_current_device(self, handle):
        kernel, spec, device = self.modules[handle]
        assert device == self.current_device
        return kernel, spec

    def hipModuleUnload(self, handle):
        self._module_on_current_device(handle)
        is_allowed = not self.capturing or self.capture_mode == RELAXED_CAPTURE_MODE
        assert is_allowed, "the unload invalidated a graph capture"
        del self.modules[handle]

    def hipModuleGetFunction(self, result, handle, symbol):
        kernel, _ = self._module_on_current_device(handle)
        assert ctypes.string_at(symbol) + b".kd\0" in kernel.code
        ctypes.c_uint64.from_address(result).value = handle

    def hipModuleLaunchKernel(
        self, handle, x, y, z, threads, block_yz, shared_bytes, parameters, extra
    ):
        kernel, spec = self._module_on_current_device(handle)
        assert block_yz == 1 and 0 < x * threads < 2**32
        assert 0 < y <= 2**16 and 0 < z <= 2**16
        assert bool(parameters) != bool(extra)
        if spec is None:
            _, buffer, _, size, _ = (ctypes.c_uint64 * 5).from_address(extra)
            values = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        else:
            assert (y, z, threads, shared_bytes) == (1, 1, kernel.threads, kernel.shared_bytes)
            addresses = (ctypes.c_uint64 * len(kernel.parameters)).from_address(parameters)
            values = {
                name: int.from_bytes(ctypes.string_at(address, size), "little")
                for (name, size), address in zip(kernel.parameters, addresses, strict=True)
            }
            check_alignment_promises(spec, find_chip(kernel.architecture), values)
        self.launches.append(Launch(kernel.name, self.current_device, x * y * z, values))
        if count := min(x, self.most_workgroups):
            chip = kernel.architecture
            stream = ctypes.c_void_p(_emulator.Stream(_emulator.WaveOrder.lockstep).handle)
            forms = ctypes.c_void_p(parameters), ctypes.c_void_p(extra)
            with raw_launch.loaded(chip, kernel.code, kernel.symbol) as function:
                shape = count, y, z, threads, 1, 1, shared_bytes
                raw_launch.call("hipModuleLaunchKernel", function, *shape, stream, *forms)

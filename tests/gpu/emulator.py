"""An emulator of the part of CuPy that device.py calls. Kernels are the shipped text, built with emulator.h.

It rejects what CuPy accepts silently: an argument of the wrong type, a strided array, an array on another
device. It cannot show speed, races between blocks, or how real tensor cores round.
"""

import ctypes
import hashlib
import operator
import os
import re
import subprocess
import threading
import weakref
from collections import Counter
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

HEADERS = [Path(__file__).with_name(name) for name in ("emulator.h", "emulator_tensor.h")]
FLAGS = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",
    "-shared",
    "-fPIC",
    "-w",
]
GUARD = 256
_one_kernel_at_a_time = threading.Lock()


@cache
def build_library(code, directory):
    code += "".join(f"\nEXPORT({name})" for name in re.findall(r"^KERNEL (?:__launch.*\n)?(\w+)", code, re.M))
    digest = hashlib.sha256(f"{code}{[each.read_text() for each in HEADERS]}{FLAGS}".encode()).hexdigest()[
        :20
    ]
    path = Path(directory, f"{digest}.so")
    if not path.exists():
        temporary = path.with_suffix(f".{os.getpid()}")  # other test processes may share the directory
        command = ["g++", *FLAGS, "-include", HEADERS[-1], "-o", temporary, "-x", "c++", "-"]
        subprocess.run(command, input=code, text=True, check=True)
        temporary.replace(path)
    return ctypes.CDLL(str(path))


class Memory:
    """One allocation, full of NaN, between guard bytes that show a stray write."""

    def __init__(self, cupy, size):
        self.device_index = cupy.current
        cupy.charge(self, size)
        self.raw = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        cupy.allocations.add(self)

    def is_intact(self):
        return self.raw[:GUARD].tobytes() == self.raw[-GUARD:].tobytes() == b"\xff" * GUARD


class AllocationSet:
    """Weak references to the live allocations, which several threads add to."""

    def __init__(self):
        self._references = set()

    def add(self, memory):
        self._references.add(weakref.ref(memory, self._references.discard))

    def copy(self):
        return [memory for reference in self._references.copy() if (memory := reference())]


class Array:
    """Device memory. The host can read it only through `get`, which is counted."""

    __array_ufunc__ = None

    def __init__(self, cupy, memory, values):
        self.cupy, self.memory, self.values, self.device = cupy, memory, values, memory.device_index
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        self.ndim, self.size = values.ndim, values.size

    @property
    def data(self):
        assert self.values.flags.c_contiguous and self.device == self.cupy.current
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def reshape(self, shape):
        return self._view(self.values.reshape(shape))

    @property
    def T(self):
        return self._view(self.values.T)

    def any(self):
        return self.__array_namespace__().any(self)

    def argsort(self):
        return self.cupy.create(self.values.argsort(kind="stable"))

    def __getitem__(self, index):
        return self._view(np.asarray(self.values[index]))

    def __setitem__(self, index, other):
        self.values[index] = self.__array_namespace__().copy(other).values

    def __bool__(self):
        return bool(self.get())

    def _view(self, values):
        return type(self)(self.cupy, self.memory, values)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_namespace__(self, api_version=None):
        return self.cupy.namespaces[type(self)]

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, dl_device=None, **options):
        assert dl_device == (1, 0)
        return self.get().__dlpack__(**options)

    def get(self, stream=None, out=None):
        self.cupy.downloaded += self.nbytes
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self.values
        return out

    def set(self, values, stream=None):
        assert type(values) is np.ndarray and (values.shape, values.dtype) == (self.shape, self.dtype)
        assert self.values.flags.c_contiguous and self.device == self.cupy.current
        self.cupy.uploaded += self.nbytes
        self.cupy.transfer_count += 1
        self.values[...] = values

    def astype(self, dtype):
        return self.cupy.create(self.values.astype(dtype))

    def copy(self):
        return self.astype(self.dtype)


def _make_operator(name, is_reflected=False):
    def apply_operator(self, *others):
        operands = (*others, self) if is_reflected else (self, *others)
        return self.__array_namespace__().call(getattr(operator, name), *operands)

    return apply_operator


for _name in "add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge", "invert":
    setattr(Array, f"__{_name}__", _make_operator(_name))
    if hasattr(np.ndarray, f"__r{_name}__"):
        setattr(Array, f"__r{_name}__", _make_operator(_name, is_reflected=True))


class Tensor(Array):
    """Another library's array, which CuPy reads through DLPack. Its arithmetic runs on its own device."""


class Float32Tensor(Tensor):
    """The same for a library without 64-bit types, such as JAX."""


class Namespace(ModuleType):
    """The array API for one array class. NumPy computes each function, which counts as an operation."""

    def __init__(self, cupy, array_class):
        super().__init__(f"emulated_{array_class.__name__}")
        self._cupy, self._array_class = cupy, array_class

    def __array_namespace_info__(self):
        names = [] if self._array_class is Float32Tensor else ["float64", "int64", "uint64"]
        return SimpleNamespace(dtypes=lambda device: dict.fromkeys(names))

    def __getattr__(self, name):
        value = getattr(np, name)
        return partial(self.call, value) if callable(value) and not isinstance(value, type) else value

    def asarray(self, values, dtype=None, device=None, copy=None):
        if not isinstance(values, Array):
            return self._wrap(self._cupy.to_device(np.asarray(values, dtype), device or 0))
        assert type(values) is self._array_class and device in (None, values.device)
        if not copy and dtype in (None, values.dtype):
            return values
        return self.call(np.array, values, dtype, device=values.device)

    def from_dlpack(self, array):
        self._cupy.dlpack_count += type(array) is not self._array_class
        return self._wrap(array)

    def call(self, function, *arguments, device=None, **options):
        cupy, operands = self._cupy, []

        def unwrap(argument):
            if type(argument) is list:
                return list(map(unwrap, argument))
            if not isinstance(argument, Array | np.ndarray):
                return argument
            assert type(argument) is self._array_class, "an operand of another library"
            operands.append(argument)
            return argument.values

        values = np.asarray(function(*map(unwrap, arguments), **options))
        if device is None:  # CuPy computes on the current device, wherever the operands are
            device = cupy.current if self._array_class is Array else operands[0].device
        assert all(each.device == device for each in operands), "an operand on another device"
        for operand in operands:
            if np.may_share_memory(values, operand.values):
                return operand._view(values)
        cupy.array_operation_count += 1
        with cupy.cuda.Device(device):
            return self._wrap(cupy.create(values))

    def _wrap(self, array):
        return self._array_class(self._cupy, array.memory, array.values)


class Kernel:
    max_dynamic_shared_size_bytes = 48 << 10
    shared_size_bytes = 0

    def __init__(self, cupy, library, name):
        self.cupy, self.name, self.device_index = cupy, name, cupy.current
        self.launch, signature = (getattr(library, f"{verb}_{name}") for verb in ("launch", "signature"))
        self.launch.restype = signature.restype = ctypes.c_char_p
        self.signature = signature().decode().split()
        self.library = library

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert self.device_index == self.cupy.current and all(type(size) is int for size in grid)
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        cells = [np.array(np.uint64(a.data.ptr) if isinstance(a, Array) else a) for a in args]
        assert all(cell.size == 1 for cell in cells)
        words = ["P" if cell.dtype == np.uint64 else f"{cell.dtype.kind}{cell.itemsize}" for cell in cells]
        assert words == self.signature, f"{self.name} takes {self.signature}, not {words}"
        pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
        with _one_kernel_at_a_time:
            self.cupy.launches[self.name] += 1
            self.cupy.devices_used.add(self.device_index)
            mode = self.cupy.launches[self.name] % 2 + (2 if self.name.startswith("filter_") else 0)
            fault = self.launch(pointers, *(*grid, 1)[:2], block[0], shared_mem, mode)
            self.cupy.warp_operation_count += self.library.take_exchange_count()
        if fault or not all(each.is_intact() for each in self.cupy.allocations.copy()):
            raise RuntimeError(f"{self.name}: {fault or 'wrote outside an array'}")


class EmulatedCupy:
    __version__ = "emulated"

    def __init__(self, directory, device_count=2, major=8):
        self.directory, self.device_count, self.major = directory, device_count, major
        self.memory_bytes = self.reported_bytes = 1 << 32
        self.multiprocessor_count = 1
        self.should_fail_allocation = lambda size: False
        self.edit = lambda code: code
        self.used, self.cached, self._local = Counter(), Counter(), threading.local()
        self.allocations = AllocationSet()
        self.reset_counters()
        runtime = SimpleNamespace(
            getDeviceCount=lambda: self.device_count,
            getDevice=lambda: self.current,
            getDeviceProperties=self._properties,
            memGetInfo=lambda: (
                self.reported_bytes - (self.used + self.cached)[self.current],
                self.reported_bytes,
            ),
        )
        stream = SimpleNamespace(synchronize=self._synchronize)
        self.cuda = SimpleNamespace(
            runtime=runtime,
            Device=self._device,
            get_current_stream=lambda: stream,
            Stream=SimpleNamespace(ptds=stream),
            alloc_pinned_memory=bytearray,
        )
        self.namespaces = {each: Namespace(self, each) for each in (Array, Tensor, Float32Tensor)}

    def reset_counters(self):
        """Reset the counts of launches and transfers."""
        self.launches, self.devices_used = Counter(), set()
        self.warp_operation_count = self.array_operation_count = 0
        self.synchronization_count = self.dlpack_count = 0
        self.uploaded = self.downloaded = self.transfer_count = self.peak = self.failed_allocation_count = 0

    def to_device(self, values, device=0):
        if isinstance(values, Array):
            assert values.device == device
            return values
        with self._device(device):
            result = self.empty(values.shape, values.dtype)
            result.set(values)
        return result

    @property
    def current(self):
        return getattr(self._local, "device_index", 0)

    def charge(self, owner, size):
        if self.used[owner.device_index] + size > self.memory_bytes or self.should_fail_allocation(size):
            self.failed_allocation_count += 1
            raise MemoryError(f"Out of memory allocating {size} bytes")
        self.used.update({owner.device_index: size})
        self.peak = max(self.peak, self.used[owner.device_index])
        self.cached[owner.device_index] = max(0, self.cached[owner.device_index] - size)
        weakref.finalize(owner, self._free, {owner.device_index: size})

    def _synchronize(self):
        self.synchronization_count += 1

    def _free(self, sizes):
        self.used.subtract(sizes)
        self.cached.update(sizes)

    def _device(self, number):
        cupy = self

        class Device:
            def __enter__(self):
                self.previous, cupy._local.device_index = cupy.current, number

            def use(self):
                cupy._local.device_index = number

            def __exit__(self, *error):
                cupy._local.device_index = self.previous

        return Device()

    def _properties(self, number):
        assert number < self.device_count
        return {
            "name": b"Emulator",
            "totalGlobalMem": self.reported_bytes,
            "multiProcessorCount": self.multiprocessor_count,
            "major": self.major,
            "sharedMemPerBlockOptin": {7: 64, 9: 227}.get(self.major, 99) << 10,
        }

    def get_default_memory_pool(self):
        return SimpleNamespace(
            free_bytes=lambda: self.cached[self.current],
            free_all_blocks=lambda: self.cached.pop(self.current),
        )

    def empty(self, shape, dtype):
        memory = Memory(self, int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return Array(self, memory, memory.raw[GUARD:-GUARD].view(dtype).reshape(shape))

    def create(self, values):
        """Return a device array of `values` without counting a transfer."""
        result = self.empty(values.shape, values.dtype)
        result.values[...] = values
        return result

    def from_dlpack(self, array):
        assert array.device == self.current
        return self.namespaces[Array].from_dlpack(array)

    def ascontiguousarray(self, array):
        return array if array.values.flags.c_contiguous else array.copy()

    def concatenate(self, arrays):
        return self.create(np.concatenate([a.values for a in arrays]))

    def RawModule(self, *, code, options):
        library = build_library(self.edit(code), self.directory)
        return SimpleNamespace(get_function=lambda name: Kernel(self, library, name))

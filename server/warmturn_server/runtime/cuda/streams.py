"""The few calls of the CUDA runtime that ONNX Runtime does not offer: streams, pinned memory and free memory."""

import ctypes
import functools
import weakref
from enum import IntEnum
from typing import Any

import numpy as np

from warmturn_server.models.compiled_model import Device
from warmturn_server.runtime.batch import Bytes

LIBRARY = "libcudart.so.13"
_NON_BLOCKING = 1

# A block is copied in a small piece for each tensor, and winning the GIL back after each would take far longer.
_copy_holding_gil = ctypes.PyDLL(None).memmove
_copy_holding_gil.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class CudaError(RuntimeError):
    """A call of the CUDA runtime failed."""


class Direction(IntEnum):
    """The values of cudaMemcpyKind."""

    TO_DEVICE = 1
    TO_HOST = 2
    ON_DEVICE = 3


class Stream:
    """A queue of work for a device. This base class is the CPU's, which does everything at once."""

    handle = 0

    def copy(self, target: int, source: int, size: int, direction: Direction) -> None:
        """Queues a copy between two addresses. The host's side must be memory from `pinned`."""
        _copy_holding_gil(target, source, size)

    def zero(self, target: int, size: int) -> None:
        """Queues the zeroing of device memory."""
        ctypes.memset(target, 0, size)

    def wait(self) -> None:
        """Blocks until all that was queued has run."""

    def pinned(self, size: int) -> Bytes:
        """Allocates host memory that the device can copy to and from while the host does other work."""
        return np.empty(size, np.uint8)


class _CudaStream(Stream):
    def __init__(self) -> None:
        handle = ctypes.c_void_p()
        _check(_runtime().cudaStreamCreateWithFlags(ctypes.byref(handle), _NON_BLOCKING))
        self.handle = handle.value or 0

    def copy(self, target: int, source: int, size: int, direction: Direction) -> None:
        _check(_runtime().cudaMemcpyAsync(target, source, size, direction, self.handle))

    def zero(self, target: int, size: int) -> None:
        _check(_runtime().cudaMemsetAsync(target, 0, size, self.handle))

    def wait(self) -> None:
        _check(_runtime(ctypes.CDLL).cudaStreamSynchronize(self.handle))

    def pinned(self, size: int) -> Bytes:
        pointer = ctypes.c_void_p()
        _check(_runtime().cudaHostAlloc(ctypes.byref(pointer), size, 0))
        memory = (ctypes.c_ubyte * size).from_address(pointer.value or 0)
        weakref.finalize(memory, _runtime().cudaFreeHost, pointer).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)


@functools.cache
def compute_stream(device: Device) -> Stream:
    """Returns the stream on which a step's inputs, model, sampler and outputs run in order."""
    return _CudaStream() if device is Device.CUDA else Stream()


@functools.cache
def copy_stream(device: Device) -> Stream:
    """Returns the stream that moves caches, beside whatever the compute stream is running."""
    return _CudaStream() if device is Device.CUDA else Stream()


def free_gpu_memory() -> int:
    """Returns the bytes that the first visible GPU has free."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _check(_runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)))
    return free.value


@functools.cache
def _runtime(loader: type[ctypes.CDLL] = ctypes.PyDLL) -> Any:
    """By default calls keep the GIL, since they return at once and winning it back can take milliseconds."""
    library, pointer, size = loader(LIBRARY), ctypes.c_void_p, ctypes.c_size_t
    library.cudaMemcpyAsync.argtypes = [pointer, pointer, size, ctypes.c_int, pointer]
    library.cudaMemsetAsync.argtypes = [pointer, ctypes.c_int, size, pointer]
    library.cudaStreamSynchronize.argtypes = [pointer]
    library.cudaHostAlloc.argtypes = [pointer, size, ctypes.c_uint]
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def _check(status: int) -> None:
    if status:
        _runtime().cudaGetLastError()  # clears it, or ONNX Runtime would blame its own next kernel
        raise CudaError(f"CUDA error {status}: {_runtime().cudaGetErrorString(status).decode()}")

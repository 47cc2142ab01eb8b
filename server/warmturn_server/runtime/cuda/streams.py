"""The few calls of CUDA's driver that ONNX Runtime does not offer: streams, events, memory and loading kernels."""

import ctypes
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from warmturn_server.models.compiled_model import Device
from warmturn_server.runtime.batch import Bytes

_NUM_EVENTS = 4  # more than the steps that can be in flight
_this_thread = threading.local()


class CudaError(RuntimeError):
    """A call of CUDA's driver failed."""


class Stream:
    """A queue of work for a device. This base class is the CPU's, which does everything at once."""

    handle = 0

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy between two addresses. One on the host must be in memory from `pinned`."""
        _keeping_gil(None, "memmove", 3)(target, source, size)

    def zero(self, target: int, size: int) -> None:
        """Queues the zeroing of device memory."""
        ctypes.memset(target, 0, size)

    def wait(self) -> None:
        """Blocks until all that was queued has run."""

    def mark(self) -> Callable[[], object]:
        """Returns a function that blocks until all that is queued now has run."""
        return self.wait

    def pinned(self, size: int) -> Bytes:
        """Allocates host memory that the device can copy to and from while the host does other work."""
        return np.empty(size, np.uint8)

    def time(self, queue_work: Callable[[], object], rounds: int = 10) -> float:
        """Returns the seconds that the device takes for some work, as the best of three means."""
        times = []
        for _ in range(3):
            self.wait()
            started_at = time.perf_counter()
            for _ in range(rounds):
                queue_work()
            self.wait()
            times.append((time.perf_counter() - started_at) / rounds)
        return min(times)


class _CudaStream(Stream):
    def __init__(self) -> None:
        self.handle = int(*_call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING))
        untimed = driver().CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._events = itertools.cycle([_call("cuEventCreate", untimed)[0] for _ in range(_NUM_EVENTS)])

    def copy(self, target: int, source: int, size: int) -> None:
        self._queue("cuMemcpyAsync", target, source, size)

    def zero(self, target: int, size: int) -> None:
        self._queue("cuMemsetD8Async", target, 0, size)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self.handle)

    def mark(self) -> Callable[[], object]:
        self._queue("cuEventRecord", int(event := next(self._events)))
        return functools.partial(_call, "cuEventSynchronize", event)

    def pinned(self, size: int) -> Bytes:
        (address,) = _call("cuMemHostAlloc", size, 0)
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, driver().cuMemFreeHost, address).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    def _queue(self, name: str, *arguments: int) -> None:
        _enter_context()
        if status := _keeping_gil("libcuda.so.1", name, len(arguments) + 1)(*arguments, self.handle):
            checked(driver().CUresult(status))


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
    return int(_call("cuMemGetInfo")[0])


def device_attribute(name: str) -> int:
    """Returns a CU_DEVICE_ATTRIBUTE of the first visible GPU."""
    attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(*checked(*driver().cuDeviceGetAttribute(attribute, 0)))


def compute_capability() -> tuple[int, int]:
    """Returns that of the first visible GPU."""
    return device_attribute("COMPUTE_CAPABILITY_MAJOR"), device_attribute("COMPUTE_CAPABILITY_MINOR")


def load_function(cubin: bytes, name: str, shared_bytes: int) -> int:
    """Loads a compiled kernel for good, and returns its handle."""
    (function,) = _call("cuModuleGetFunction", *_call("cuModuleLoadData", cubin), name.encode())
    limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, limit, shared_bytes)
    return int(function)


@functools.cache
def driver() -> Any:
    """Returns the driver's bindings, which only the `gpu` extra installs."""
    import cuda.bindings.driver

    return cuda.bindings.driver


def checked(status: Any, *results: Any) -> tuple[Any, ...]:
    """Returns the results of a call of the driver, or raises its error."""
    if status:
        raise CudaError(f"CUDA error {int(status)}: {status.name}")
    return results


def _call(name: str, *arguments: object) -> tuple[Any, ...]:
    _enter_context()
    return checked(*getattr(driver(), name)(*arguments))


def _enter_context() -> None:
    """Makes the first GPU's primary context, which ONNX Runtime uses too, this thread's."""
    if not hasattr(_this_thread, "context"):
        checked(*driver().cuInit(0))
        (context,) = checked(*driver().cuDevicePrimaryCtxRetain(0))
        checked(*driver().cuCtxSetCurrent(context))
        _this_thread.context = context


@functools.cache
def _keeping_gil(library: str | None, name: str, num_arguments: int) -> Any:
    """A step queues many small things. Beside a busy event loop, each release of the GIL costs 1 ms."""
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * num_arguments)((name, ctypes.PyDLL(library)))

"""Finds this machine's GPU, CPU cores and memory."""

import contextlib
import ctypes
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device
from warmturn_server.runtime.cuda.streams import checked, compute_capability, device_attribute, driver
from warmturn_server.runtime.providers import CUDA_PROVIDER, open_smallest_session
from warmturn_server.util import cgroup

_PROVIDER_LIBRARIES = ("libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
_OLDEST_CAPABILITY, _OLDEST_DRIVER = (7, 5), 13000


class NoGpuError(Exception):
    """CUDA cannot be used. The message says why."""


@dataclass(frozen=True)
class GpuInfo:
    """A GPU, and the software that drives it."""

    name: str
    capability: tuple[int, int]
    driver_version: int
    runtime_version: str
    is_exclusive: bool = False  # only one process at a time may use it

    @property
    def has_bf16(self) -> bool:
        """Whether it computes in bfloat16."""
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies in fp8."""
        return self.capability >= (8, 9)

    @property
    def has_flash_attention(self) -> bool:
        """Whether prefill reads the paged cache in place."""
        return self.capability >= (8, 0)


def find_gpu() -> GpuInfo:
    """Returns the first visible GPU, or raises. It runs a kernel, since the GPU wheel lists CUDA on any machine."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise NoGpuError("the installed onnxruntime is the CPU build; the `gpu` extra installs onnxruntime-gpu")
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional libraries
        ort.preload_dlls()
    gpu = _describe_gpu()
    if gpu.capability < _OLDEST_CAPABILITY:
        major, minor = gpu.capability
        raise NoGpuError(f"{gpu.name} has compute capability {major}.{minor}, and onnxruntime-gpu needs 7.5 or later")
    # For a missing library, ONNX Runtime's own error speaks only of the CPU fallback.
    for library in _PROVIDER_LIBRARIES:
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise NoGpuError(f"a CUDA 13 library is missing ({error}); the `gpu` extra installs it") from error
    try:
        session = open_smallest_session(Device.CUDA)
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise NoGpuError(f"ONNX Runtime cannot use {gpu.name}: {error}") from error
    try:  # the wheel holds machine code for some GPUs and no PTX, which only a kernel launch shows
        session.run(None, {"x": np.zeros(1, np.float32)})
    except Exception as error:
        raise NoGpuError(
            f"onnxruntime-gpu {ort.__version__} cannot run a kernel on {gpu.name}, and probably has no code for its "
            f"compute capability {'.'.join(map(str, gpu.capability))}. Install a build that has: {error}"
        ) from error
    return gpu


def _describe_gpu() -> GpuInfo:
    try:
        cuda = driver()
        checked(*cuda.cuInit(0))
        (name,), (version,) = checked(*cuda.cuDeviceGetName(256, 0)), checked(*cuda.cuDriverGetVersion())
        capability, is_exclusive = compute_capability(), bool(device_attribute("COMPUTE_MODE"))
    except ImportError as error:
        raise NoGpuError("cuda-bindings is missing; the `gpu` extra installs it") from error
    except RuntimeError as error:  # also where there is no driver
        raise NoGpuError(f"CUDA finds no usable GPU ({error}); it needs an NVIDIA driver for CUDA 13") from error
    if version < _OLDEST_DRIVER:
        raise NoGpuError(f"the NVIDIA driver is for CUDA {version // 1000}, and onnxruntime-gpu needs one for 13")
    return GpuInfo(name.partition(b"\0")[0].decode(), capability, version, ort.__version__, is_exclusive)


def default_threads() -> int:
    """Returns the physical cores within the container's CPU quota. More would have them all throttled."""
    quota = cgroup.cpu_limit()
    return min(_physical_cores(), max(1, int(quota))) if quota else _physical_cores()


def _physical_cores() -> int:
    """Counts the physical cores that this process may use. A second hardware thread only slows the first."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in cpus})
    except OSError:
        return len(cpus)


def physical_memory() -> int:
    """Returns the machine's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_memory() -> int:
    """Returns the machine's memory, or the container's limit if that is lower."""
    return min(physical_memory(), cgroup.memory_limit() or physical_memory())

"""Gives freed heap memory back to the system, and keeps the garbage collector's pauses short and rare."""

import asyncio
import ctypes
import gc
import os
import time
from pathlib import Path
from typing import BinaryIO

_GROWTH_BYTES = 16 << 20
_CPU_SECONDS_BETWEEN_TRIMS = 2
_POLL_SECONDS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_KEPT_BYTES_PER_THREAD, _LARGEST_IN_HEAP = 4 << 20, 32 << 20


def calm_collector() -> None:
    """Call it once the model is loaded. A full collection stalls every stream, for 100 ms with many open calls."""
    gc.freeze()
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, 100)


async def keep_trimmed() -> None:
    """Trims the heap whenever the process has grown or done some work, until cancelled.

    glibc keeps what a thread has freed for that thread, so each worker would keep the peak of its largest job.
    """
    libc, statm = ctypes.CDLL(None), Path("/proc/self/statm")
    if not hasattr(libc, "malloc_trim") or not statm.exists():
        return
    # malloc_trim leaves the top of a thread's heap, which by default may reach 64 MiB.
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES_PER_THREAD)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    with statm.open("rb") as file:  # kept open, since the process may run out of descriptors
        while True:
            grown, worked = _resident_bytes(file) + _GROWTH_BYTES, time.process_time() + _CPU_SECONDS_BETWEEN_TRIMS
            while _resident_bytes(file) < grown and time.process_time() < worked:
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(libc.malloc_trim, 0)


def _resident_bytes(statm: BinaryIO) -> int:
    return int(os.pread(statm.fileno(), 256, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")

"""Gives freed heap memory back to the system."""

import asyncio
import ctypes
import os
import time
from pathlib import Path
from typing import BinaryIO

_GROWTH_BYTES = 16 << 20
_CPU_SECONDS_BETWEEN_TRIMS = 2
_POLL_SECONDS = 0.25


async def keep_trimmed() -> None:
    """Trims the heap whenever the process has grown or done some work, until cancelled.

    glibc keeps what a thread has freed for that thread, so each worker would keep the peak of its largest job.
    """
    trim, statm = getattr(ctypes.CDLL(None), "malloc_trim", None), Path("/proc/self/statm")
    if not trim or not statm.exists():
        return
    with statm.open("rb") as file:  # kept open, since the process may run out of descriptors
        while True:
            grown, worked = _resident_bytes(file) + _GROWTH_BYTES, time.process_time() + _CPU_SECONDS_BETWEEN_TRIMS
            while _resident_bytes(file) < grown and time.process_time() < worked:
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(trim, 0)


def _resident_bytes(statm: BinaryIO) -> int:
    return int(os.pread(statm.fileno(), 256, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")

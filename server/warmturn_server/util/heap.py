"""Gives freed heap memory back to the system."""

import asyncio
import ctypes
import os
import time
from pathlib import Path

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
    while True:
        grown, worked = _resident_bytes(statm) + _GROWTH_BYTES, time.process_time() + _CPU_SECONDS_BETWEEN_TRIMS
        while _resident_bytes(statm) < grown and time.process_time() < worked:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(trim, 0)


def _resident_bytes(statm: Path) -> int:
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

"""Gives freed heap memory back to the system."""

import asyncio
import ctypes
import os
from pathlib import Path

_GROWTH_BYTES = 32 << 20
_POLL_SECONDS = 0.25


async def keep_trimmed() -> None:
    """Trims the heap whenever the process has grown, until cancelled.

    glibc keeps what a thread has freed for that thread, so each worker would keep the peak of its largest job.
    """
    trim, statm = getattr(ctypes.CDLL(None), "malloc_trim", None), Path("/proc/self/statm")
    if not trim or not statm.exists():
        return
    lowest = _resident_bytes(statm)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        lowest = min(lowest, resident := _resident_bytes(statm))
        if resident > lowest + _GROWTH_BYTES:
            await asyncio.to_thread(trim, 0)
            # Memory that is still in use may be freed later, so the mark rises only by halves.
            lowest = (lowest + _resident_bytes(statm)) // 2


def _resident_bytes(statm: Path) -> int:
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

"""The memory and CPU time of a server, which is two processes."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def both(server):
    """Returns its own process and the engine's, which is its first child."""
    process = psutil.Process(server.process.pid)
    return process, min(process.children(), key=lambda child: (child.create_time(), child.pid))


def helpers(server):
    """Returns the processes that compile its grammars. Until one execs, it shows its parent's memory."""
    process, found = psutil.Process(server.process.pid), []
    for child in process.children():
        with suppress(psutil.Error):
            found += [child] * (child.cmdline() != process.cmdline())
    return found


def resident_mb(server):
    total = 0
    for process in (*both(server), *helpers(server)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def peak_mb(server, reset=False):
    """Returns the sum of both processes' peaks, in which the pages that they share count twice."""
    folders = [Path("/proc", str(process.pid)) for process in both(server)]
    for folder in folders if reset else ():
        (folder / "clear_refs").write_text("5")
    return sum(int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) for folder in folders) * 1024 / 1e6


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in both(server))

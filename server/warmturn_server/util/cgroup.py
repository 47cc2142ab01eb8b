"""The limits of this process's container, from version 1 or 2 of cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_limit(root: Path = Path("/")) -> float | None:
    """Returns the CPU quota in cores, if there is one."""
    limits = []
    for folder in _folders(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    """Returns the memory limit in bytes, if there is one. Version 1 spells no limit as a huge one."""
    files = (folder / name for folder in _folders(root, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for path in files for word in _words(path) if word.isdecimal()), default=None)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the process's group and those above it. A container may see its own group as the topmost."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for mount in {controllers, controllers and controller}:
                    yield from (root / "sys/fs/cgroup" / mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []

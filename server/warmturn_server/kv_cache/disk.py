"""The disk tier: a file for each cache, within a budget."""

import itertools
import logging
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from warmturn_server.kv_cache.snapshot import Snapshot, SnapshotFormat

log = logging.getLogger(__name__)

_SUFFIX = ".kv"
# Caches are disposable, and the transcripts on the same disk are not.
_MOST_LEFT_FREE = 1 << 30


class DiskTier:
    """Keeps snapshots as files, and evicts the least recently used. Only one thread may change it.

    Servers that share `root` each take a numbered folder in it.
    """

    def __init__(self, root: Path, budget: int, snapshot_format: SnapshotFormat) -> None:
        self.budget = budget
        self._format = snapshot_format
        self._is_failing = False
        self.num_evictions = self.num_failures = 0
        self.path, self._lock = _claim(root)
        for unfinished in self.path.glob("*.partial"):
            unfinished.unlink()
        files = sorted(
            ((path.stat(), path.stem) for path in self.path.glob(f"*{_SUFFIX}")), key=lambda f: f[0].st_mtime_ns
        )
        self._sizes = OrderedDict((name, status.st_size) for status, name in files)  # oldest first
        self.size = sum(self._sizes.values())
        self._make_room(0)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._sizes

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._sizes))

    def read(self, name: str) -> Snapshot:
        """Reads and verifies a snapshot."""
        with self._file(name).open("rb", buffering=0) as file:
            data, filled = np.empty(min(os.fstat(file.fileno()).st_size, self.budget), np.uint8).data, 0
            while count := file.readinto(data[filled:]):
                filled += count
        self.mark_used([name])
        return self._format.decode(data[:filled])

    def write(self, name: str, snapshot: Snapshot) -> None:
        """Saves a snapshot, or logs why it cannot. It needs no fsync, since the checksum catches a damaged file."""
        pieces = list(self._format.encode(snapshot))
        size, partial = sum(map(len, pieces)), self._file(name).with_suffix(".partial")
        if size > self.budget:
            return
        try:
            self.remove(name)
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not self._make_room(size):
                raise OSError("the disk is nearly full")
            with partial.open("wb") as file:
                file.writelines(pieces)
            partial.replace(self._file(name))
        except OSError as error:
            if not self._is_failing:
                log.warning("cannot save caches in %s, so they will be computed again: %s", self.path, error)
            self._is_failing = True
            self.num_failures += 1
            with suppress(OSError):
                partial.unlink()
            return
        self._sizes[name], self._is_failing = size, False
        self.size += size

    def remove(self, name: str) -> None:
        """Deletes a snapshot's file, if there is one."""
        if name in self._sizes:
            self.size -= self._sizes.pop(name)
            try:
                self._file(name).unlink(missing_ok=True)
            except OSError as error:
                log.warning("cannot remove a cache file: %s", error)

    def mark_used(self, names: Iterable[str]) -> None:
        """Marks snapshots as used, the last most recently. The files' times carry the order over a restart."""
        now = time.time_ns()
        for index, name in enumerate(name for name in names if name in self._sizes):
            self._sizes.move_to_end(name)
            with suppress(OSError):
                os.utime(self._file(name), ns=(now + 1000 * index,) * 2)

    def close(self) -> None:
        """Lets another server take the folder."""
        self._lock.release()

    def _file(self, name: str) -> Path:
        return self.path / (name + _SUFFIX)

    def _make_room(self, size: int) -> bool:
        def fits() -> bool:
            disk = shutil.disk_usage(self.path)
            return self.size + size <= self.budget and disk.free - size >= min(_MOST_LEFT_FREE, disk.total // 10)

        while self._sizes and not fits():
            self.remove(next(iter(self._sizes)))
            self.num_evictions += 1
        return fits()


def _claim(root: Path) -> tuple[Path, FileLock]:
    for number in itertools.count():
        (path := root / str(number)).mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return path, lock

"""The tiers for evicted caches: host memory, and then the disk. Each has a budget, and drops its oldest."""

import logging
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from warmturn_server.kv_cache.disk import DiskTier
from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError, Snapshot

log = logging.getLogger(__name__)

Fetched = tuple[Snapshot, CacheSource] | CacheMiss

# Past this much that waits for a slow disk, caches are dropped: the engine never waits.
_MAX_BACKLOG_BYTES = 256 << 20


class _Write(NamedTuple):
    key: Hashable
    size: int
    future: Future[None]


class Tiers:
    """Holds snapshots by cache key, for the engine thread. One worker thread does the disk's work, in order."""

    def __init__(self, host_budget: int = 0, disk: DiskTier | None = None) -> None:
        self._host_budget = host_budget
        self._disk = disk
        self._host: OrderedDict[Hashable, Snapshot] = OrderedDict()
        self._worker = ThreadPoolExecutor(1, "cache-disk")
        self._backlog: deque[_Write] = deque()
        self._room_at_closing: int | None = None
        self._num_host_evictions = self._num_dropped = 0
        self.host_bytes = 0
        self.is_hurried = False  # any thread may set it, to cut `closing` short

    @property
    def disk_bytes(self) -> int:
        """The bytes in use on the disk."""
        return self._disk.size if self._disk is not None else 0

    @property
    def num_evictions(self) -> dict[str, int]:
        """How many snapshots each tier has given up for room."""
        return {"host": self._num_host_evictions, "disk": self._disk.num_evictions if self._disk is not None else 0}

    @property
    def num_dropped(self) -> int:
        """How many snapshots have left the tiers for room, or could not be written."""
        return self._num_dropped + (self._disk.num_evictions + self._disk.num_failures if self._disk is not None else 0)

    @property
    def budgets(self) -> dict[str, int]:
        """The most bytes that each tier may hold."""
        return {"host": self._host_budget, "disk": self._disk.budget if self._disk is not None else 0}

    def __contains__(self, key: Hashable) -> bool:
        is_coming = any(write.key == key for write in self._unwritten())
        return is_coming or key in self._host or (self._disk is not None and key in self._disk)

    def keys(self) -> set[Hashable]:
        """Returns the keys of all snapshots, including those that are being written."""
        return {*(write.key for write in self._unwritten()), *self._host, *(self._disk or ())}

    def tier_of(self, key: Hashable) -> CacheSource:
        """Returns the tier from which `fetch` would try to read a snapshot."""
        return CacheSource.HOST if key in self._host else CacheSource.DISK

    def can_hold(self, size: int) -> bool:
        """Returns whether a snapshot of this size would be kept."""
        if self._room_at_closing is not None:
            return size <= self._room_at_closing and not self.is_hurried
        return size <= max(self.budgets.values())

    def put(self, key: Hashable, snapshot: Snapshot) -> None:
        """Stores a snapshot in host memory, pushing the oldest to the disk. One that is too large goes to the disk."""
        self.moved_up(key)
        if snapshot.size > self._host_budget or self._room_at_closing is not None:
            self._write(key, snapshot)
            return
        self._host[key] = snapshot
        self.host_bytes += snapshot.size
        while self.host_bytes > self._host_budget:
            self._write_oldest()

    def fetch(self, key: Hashable, imported: Snapshot | None = None) -> Future[Fetched]:
        """Starts reading a snapshot, or returns `imported` at once. The result may be the reason for a miss."""
        if (snapshot := imported or self._host.get(key)) is None:
            return self._worker.submit(self._read, key)
        ready: Future[Fetched] = Future()
        ready.set_result((snapshot, CacheSource.HOST))
        return ready

    def touch(self, key: Hashable) -> None:
        """Marks a snapshot in host memory as recently used."""
        if key in self._host:
            self._host.move_to_end(key)

    def moved_up(self, key: Hashable) -> None:
        """Drops the host copy of a cache that is back on the device. A file stays, for use after a crash."""
        if snapshot := self._host.pop(key, None):
            self.host_bytes -= snapshot.size

    def remove(self, key: Hashable) -> None:
        """Deletes a cache from both tiers."""
        self.moved_up(key)
        if self._disk is not None and key in self:
            self._worker.submit(self._disk.remove, str(key))

    @contextmanager
    def closing(self, on_device: Sequence[Hashable]) -> Iterator[None]:
        """Saves to disk at a shutdown. In the block `put` writes and waits, and host memory follows if there is room.

        `on_device` has the keys of the caches on the device, least recently used first.
        """
        by_age = [*self._host, *on_device]
        self._room_at_closing = self.budgets["disk"]
        yield
        for key, snapshot in reversed(self._host.items()):
            if self.can_hold(snapshot.size):
                self._write(key, snapshot)
        self._worker.shutdown()
        if self._disk is not None:
            self._disk.mark_used(map(str, by_age))
            self._disk.close()

    def _unwritten(self) -> deque[_Write]:
        while self._backlog and self._backlog[0].future.done():
            self._backlog.popleft()
        return self._backlog

    def _write_oldest(self) -> None:
        key, snapshot = next(iter(self._host.items()))
        self.moved_up(key)
        self._write(key, snapshot)
        self._num_host_evictions += 1
        self._num_dropped += key not in self

    def _write(self, key: Hashable, snapshot: Snapshot) -> None:
        if self._disk is None or snapshot.size > self._disk.budget:
            return
        if self._room_at_closing is not None:
            self._room_at_closing -= snapshot.size
            self._worker.submit(self._disk.write, str(key), snapshot).result()
        elif sum(write.size for write in self._unwritten()) < _MAX_BACKLOG_BYTES:
            future = self._worker.submit(self._disk.write, str(key), snapshot)
            self._backlog.append(_Write(key, snapshot.size, future))

    def _read(self, key: Hashable) -> Fetched:
        if self._disk is None or key not in self._disk:
            return CacheMiss.ABSENT
        try:
            return self._disk.read(str(key)), CacheSource.DISK
        except FileNotFoundError:
            miss = CacheMiss.ABSENT
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except (CorruptSnapshotError, OSError, MemoryError) as error:
            log.warning("the cache file of %s is unusable (%r); computing it again", key, error)
            miss = CacheMiss.CORRUPT
        self._disk.remove(str(key))
        return miss

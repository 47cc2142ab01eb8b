"""The tiers for evicted caches: host memory, and then the disk. Each has a budget, and drops its oldest."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from warmturn_server.kv_cache.disk import DiskTier
from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, ScratchKey
from warmturn_server.kv_cache.manifest import Manifest, chunk_names
from warmturn_server.kv_cache.piece_index import PieceIndex
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError, Snapshot
from warmturn_server.runtime.batch import Bytes

if TYPE_CHECKING:
    from warmturn_server.kv_cache.remote import RemoteTier

log = logging.getLogger(__name__)

Fetched = tuple[Snapshot, CacheSource] | CacheMiss

# Past this much that waits for a slow disk, caches are dropped: the engine never waits.
_MAX_BACKLOG_BYTES = 256 << 20


@dataclass(eq=False)
class Saving:
    """A cache on its way off the device. Only the chunks that its tier lacks are copied into its snapshot."""

    key: str
    manifest: Manifest
    snapshot: Snapshot
    missing_chunks: list[int]
    is_for_host: bool


class _Write(NamedTuple):
    key: str
    size: int
    future: Future[None]


class Tiers:
    """Holds caches by key, for the engine thread. One worker thread does the disk's work, in order."""

    def __init__(self, host_budget: int = 0, disk: DiskTier | None = None, *, saves_sessionless: bool = False) -> None:
        """Caches that no session owns go no further than host memory, without `saves_sessionless`."""
        self._saves_sessionless = saves_sessionless
        self.remote: RemoteTier | None = None  # which is written behind turns, and not at evictions
        self._host_budget = host_budget
        self._disk = disk
        self._host = PieceIndex()
        self._host_manifests: dict[str, Manifest] = {}
        self._host_pieces: dict[str, list[Bytes]] = {}
        self._worker = ThreadPoolExecutor(1, "cache-disk")
        self._backlog: deque[_Write] = deque()
        self._room_at_closing: int | None = None
        self._saved_at_closing: set[str] = set()
        self._num_host_evictions = self._num_dropped = 0
        self.is_hurried = False  # any thread may set it, to cut `closing` short

    @property
    def host_bytes(self) -> int:
        """The bytes in use in host memory."""
        return self._host.size

    @property
    def disk_bytes(self) -> int:
        """The bytes in use on the disk."""
        return self._disk.index.size if self._disk is not None else 0

    @property
    def num_evictions(self) -> dict[str, int]:
        """How many caches each tier has given up for room."""
        return {"host": self._num_host_evictions, "disk": self._disk.num_evictions if self._disk is not None else 0}

    @property
    def num_dropped(self) -> int:
        """How many caches have left the tiers for room, or could not be written."""
        return self._num_dropped + (self._disk.num_evictions + self._disk.num_failures if self._disk is not None else 0)

    @property
    def budgets(self) -> dict[str, int]:
        """The most bytes that each tier may hold."""
        return {"host": self._host_budget, "disk": self._disk.budget if self._disk is not None else 0}

    def __contains__(self, key: Hashable) -> bool:
        """Returns whether host memory or the disk has a cache, or is about to. Any thread may call it."""
        name = str(key)
        is_coming = any(write.key == name and not write.future.done() for write in list(self._backlog))
        return is_coming or name in self._host.keys or (self._disk is not None and name in self._disk)

    def keys(self) -> set[Hashable]:
        """Returns the keys of the caches that must go unless a session owns them, with those that are being written."""
        return {*self._owned((*(write.key for write in self._unwritten()), *self._host.keys, *(self._disk or ())))}

    def sweep_unclaimed(self, gone: Callable[[list[str]], list[str]], *, has_removals: bool) -> None:
        """Deletes the caches that are `gone` from stopped servers' folders, on the calling thread."""
        if self._disk is not None:
            self._disk.sweep_unclaimed(lambda keys: gone(self._owned(keys)), has_removals=has_removals)

    def find(self, scope: str, token_ids: Sequence[int], chunk_size: int) -> tuple[str | None, int]:
        """Returns the key of the cache that has the most of these tokens' chunks, and how many tokens those are."""
        indexes = [self._host, *([] if self._disk is None else [self._disk.index])]
        found = [index.find(chunk_names(scope, token_ids, chunk_size)) for index in indexes if index.keys]
        key, count = max(found, key=lambda match: match[1], default=(None, 0))
        return key, min(count * chunk_size, len(token_ids))

    def tier_of(self, key: Hashable) -> CacheSource:
        """Returns the tier from which `fetch` would try to read a cache."""
        return CacheSource.HOST if str(key) in self._host.keys else CacheSource.DISK

    def can_hold(self, key: Hashable, size: int) -> bool:
        """Returns whether a cache of this size would be kept."""
        if self._room_at_closing is not None:
            return size <= min(self._room_at_closing, self._disk_budget_for(key)) and not self.is_hurried
        return size <= max(self._host_budget, self._disk_budget_for(key))

    def begin(self, key: Hashable, manifest: Manifest) -> Saving:
        """Chooses a cache's tier, and keeps the pieces that it has already. `put` or `abandon` must follow."""
        is_for_host = manifest.size <= self._host_budget and self._room_at_closing is None
        saving = Saving(str(key), manifest, Snapshot(manifest.token_ids), [], is_for_host)
        names = [piece.name for piece in manifest.pieces]
        if is_for_host:
            present = self._host_pieces.keys() & names
        else:
            present = set() if self._disk is None else self._disk.index.hold_present(saving, names)
        missing = {piece.index for piece in manifest.pieces if piece.name not in present}
        saving.missing_chunks = sorted(missing)
        if is_for_host:
            for piece in (piece for piece in manifest.pieces if piece.index not in missing):
                piece.add_to(saving.snapshot, self._host_pieces[piece.name])
        return saving

    def put(self, saving: Saving) -> None:
        """Stores a cache in host memory, pushing the oldest to the disk. One that is too large goes to the disk."""
        self.moved_up(key := saving.key)
        if not saving.is_for_host:
            self._write(key, saving.manifest, saving.snapshot)
            self.abandon(saving)
            return
        for piece in saving.manifest.pieces:
            self._host_pieces.setdefault(piece.name, piece.parts_in(saving.snapshot) or [])
        self._host_manifests[key] = saving.manifest
        self._host.add(key, {piece.name: piece.size for piece in saving.manifest.pieces})
        while self.host_bytes > self._host_budget:
            self._write_oldest()

    def abandon(self, saving: Saving) -> None:
        """Lets go of the pieces that `begin` kept."""
        if self._disk is not None and not saving.is_for_host:
            self._worker.submit(self._disk.remove, saving)

    def fetch(self, key: Hashable, wanted: Sequence[int], start: int) -> Future[Fetched]:
        """Starts reading a cache, for a sequence that has `start` of its `wanted` tokens. It may give a miss."""
        if str(key) in self._host.keys:
            return fetched((self._from_host(str(key)), CacheSource.HOST))
        return self._worker.submit(self._read, str(key), wanted, start)

    def touch(self, key: Hashable) -> None:
        """Marks a cache in host memory as recently used."""
        if str(key) in self._host.keys:
            self._host.keys.move_to_end(str(key))

    def moved_up(self, key: Hashable) -> None:
        """Drops the host copy of a cache that is back on the device. A file stays, for use after a crash."""
        self._host_manifests.pop(str(key), None)
        for name in self._host.remove(str(key)):
            del self._host_pieces[name]

    def remove(self, key: Hashable) -> None:
        """Deletes a cache from every tier."""
        self.moved_up(key)
        if self.remote and isinstance(key, str):
            self.remote.remove(key)
        if self._disk is not None and key in self:
            self._worker.submit(self._disk.remove, str(key))

    @contextmanager
    def closing(self, on_device: Sequence[Hashable]) -> Iterator[None]:
        """Saves to disk at a shutdown. In the block `put` writes and waits, and host memory follows if there is room.

        `on_device` has the keys of the caches on the device, least recently used first.
        """
        by_age = [*self._host.keys, *map(str, on_device)]
        self._room_at_closing = self.budgets["disk"]
        yield
        for key in reversed(self._host.keys):
            if self.can_hold(key, (manifest := self._host_manifests[key]).size):
                self._write(key, manifest, self._from_host(key))
        self._worker.shutdown()
        if self._disk is not None:
            self._disk.mark_used(by_age)
            self._disk.close()

    def _disk_budget_for(self, key: Hashable) -> int:
        may_be_written = self._saves_sessionless or not str(key).startswith(ScratchKey.PREFIX)
        return self.budgets["disk"] if may_be_written else 0

    def _owned(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not (self._saves_sessionless and key.startswith(ScratchKey.PREFIX))]

    def _unwritten(self) -> deque[_Write]:
        while self._backlog and self._backlog[0].future.done():
            self._backlog.popleft()
        return self._backlog

    def _from_host(self, key: str) -> Snapshot:
        snapshot = Snapshot((manifest := self._host_manifests[key]).token_ids)
        for piece in manifest.pieces:
            piece.add_to(snapshot, self._host_pieces[piece.name])
        return snapshot

    def _write_oldest(self) -> None:
        key = next(iter(self._host.keys))
        self._write(key, self._host_manifests[key], self._from_host(key))
        self.moved_up(key)
        self._num_host_evictions += 1
        self._num_dropped += key not in self

    def _write(self, key: str, manifest: Manifest, snapshot: Snapshot) -> None:
        if self._disk is None or manifest.size > self._disk_budget_for(key):
            return
        if self._room_at_closing is not None:
            new = [piece for piece in manifest.pieces if piece.name not in self._saved_at_closing]
            self._saved_at_closing.update(piece.name for piece in new)
            self._room_at_closing -= sum(piece.size for piece in new)
            self._worker.submit(self._disk.write, key, manifest, snapshot).result()
        elif sum(write.size for write in self._unwritten()) < _MAX_BACKLOG_BYTES:
            future = self._worker.submit(self._disk.write, key, manifest, snapshot)
            self._backlog.append(_Write(key, snapshot.size, future))

    def _read(self, key: str, wanted: Sequence[int], start: int) -> Fetched:
        if self._disk is None or key not in self._disk:
            return CacheMiss.ABSENT
        try:
            return self._disk.read(key, wanted, start), CacheSource.DISK
        except FileNotFoundError:
            miss = CacheMiss.ABSENT
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except (CorruptSnapshotError, OSError, MemoryError) as error:
            log.warning("the cache file of %s is unusable (%r); computing it again", key, error)
            miss = CacheMiss.CORRUPT
        self._disk.remove(key)
        return miss


def fetched(result: Fetched) -> Future[Fetched]:
    """Returns a fetch that is done already."""
    ready: Future[Fetched] = Future()
    ready.set_result(result)
    return ready

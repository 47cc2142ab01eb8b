"""The tier on a local disk."""

import logging
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, ScratchKey
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError
from warmturn_server.kv_cache.tiers.folder import CacheFolder
from warmturn_server.kv_cache.tiers.tier import Fetched, Orphans, Saving, Tier, Wanted

log = logging.getLogger(__name__)

# Past this much that waits for a slow disk, caches are dropped: the engine never waits.
_MAX_BACKLOG_BYTES = 256 << 20


class _Write(NamedTuple):
    key: str
    size: int
    future: Future[None]


class DiskTier(Tier):
    """Gives a folder's work to one thread, which does it in order."""

    source = CacheSource.DISK

    def __init__(self, folder: CacheFolder, *, saves_sessionless: bool = False) -> None:
        """It takes only sessions' caches, without `saves_sessionless`."""
        self._folder, self._saves_sessionless = folder, saves_sessionless
        self.index, self.budget = folder.index, folder.budget
        self._worker = ThreadPoolExecutor(1, "cache-disk")
        self._backlog: deque[_Write] = deque()
        self._room = folder.budget  # it shrinks only at the closing, so that later caches evict no earlier ones
        self._saved_at_closing: set[str] | None = None  # the names of pieces

    def __contains__(self, key: str) -> bool:
        return any(own.key == key and not own.future.done() for own in list(self._backlog)) or key in self._folder

    def keys(self) -> Collection[str]:
        return self._owned((*(write.key for write in self._unwritten()), *list(self.index.keys)))

    def can_hold(self, key: str, size: int) -> bool:
        may_be_written = self._saves_sessionless or not key.startswith(ScratchKey.PREFIX)
        return may_be_written and size <= self._room and not self.is_hurried

    def begin(self, saving: Saving) -> Collection[int]:
        present = self.index.hold_present(saving, [piece.name for piece in saving.manifest.pieces])
        return {piece.index for piece in saving.manifest.pieces if piece.name not in present}

    def put(self, saving: Saving) -> None:
        if self._saved_at_closing is not None:
            new = [piece for piece in saving.manifest.pieces if piece.name not in self._saved_at_closing]
            self._saved_at_closing.update(piece.name for piece in new)
            self._room -= sum(piece.size for piece in new)
            self._worker.submit(self._write, saving).result()
        elif sum(write.size for write in self._unwritten()) < _MAX_BACKLOG_BYTES:
            self._backlog.append(_Write(saving.key, saving.snapshot.size, self._worker.submit(self._write, saving)))
        self.abandon(saving)

    def abandon(self, saving: Saving) -> None:
        self._worker.submit(self._folder.remove, saving)

    def fetch(self, wanted: Wanted) -> Future[Fetched]:
        return self._worker.submit(self._read, wanted)

    def remove(self, key: str) -> None:
        if key in self:
            self._worker.submit(self._folder.remove, key)

    def sweep_unclaimed(self, orphans: Orphans, *, has_removals: bool) -> None:
        self._folder.sweep_unclaimed(lambda keys: orphans(self._owned(keys)), has_removals=has_removals)

    def begin_closing(self) -> None:
        self._saved_at_closing = set()

    def close(self, by_age: Sequence[str]) -> None:
        self._worker.shutdown()
        self._folder.mark_used(by_age)
        self._folder.close()

    def _owned(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not (self._saves_sessionless and key.startswith(ScratchKey.PREFIX))]

    def _unwritten(self) -> deque[_Write]:
        while self._backlog and self._backlog[0].future.done():
            self._backlog.popleft()
        return self._backlog

    def _write(self, saving: Saving) -> None:
        self._folder.write(saving.key, saving.manifest, saving.snapshot)
        self.num_evictions = self._folder.num_evictions
        self.num_dropped = self.num_evictions + self._folder.num_failures

    def _read(self, wanted: Wanted) -> Fetched:
        if (key := wanted.keys[0]) not in self._folder:
            return CacheMiss.ABSENT
        try:
            return self._folder.read(key, wanted.prompt, wanted.start)
        except FileNotFoundError:
            miss = CacheMiss.ABSENT
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except (CorruptSnapshotError, OSError, MemoryError) as error:
            log.warning("the cache file of %s is unusable (%r); computing it again", key, error)
            miss = CacheMiss.CORRUPT
        self._folder.remove(key)
        return miss

"""Moves caches between the device and snapshots, a slice at a time so that the steps between stay regular."""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, CacheUser
from warmturn_server.kv_cache.prefix_index import common_length
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.kv_cache.tiers import Fetched, Tiers
from warmturn_server.runtime.batch import SequenceCache
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

_SLICE_BYTES = 4 << 20


def _blocks_in_a_slice(runner: Runner) -> int:
    return max(1, _SLICE_BYTES // runner.saved_block_bytes)


class SnapshotCopy:
    """Copies a cache into a snapshot, a slice at a time. The cache must not change meanwhile."""

    def __init__(self, runner: Runner, cache: SequenceCache) -> None:
        self._runner = runner
        self._num_copied = 0
        self.snapshot = Snapshot.empty_for(runner, cache)

    def advance(self, cache: SequenceCache) -> bool:
        """Copies the next slice, and returns whether the snapshot is complete."""
        end = min(self._num_copied + _blocks_in_a_slice(self._runner), len(self.snapshot.blocks))
        self.snapshot.read_from(self._runner, cache, range(self._num_copied, end))
        self._num_copied = end
        return end == len(self.snapshot.blocks)


class Saver:
    """Hands idle caches to the lower tiers, one at a time."""

    def __init__(self, runner: Runner, tiers: Tiers) -> None:
        self._runner = runner
        self._tiers = tiers
        self._current: tuple[SequenceCache, SnapshotCopy] | None = None

    def wants(self, cache: SequenceCache) -> bool:
        """Returns whether a cache has tokens that no tier holds yet, and would fit in one."""
        # One that is half restored would replace a longer copy.
        is_news = cache.is_worth_saving and cache.is_restored and not cache.is_saved
        block_bytes = self._runner.saved_block_bytes
        return is_news and self._tiers.can_hold(-(-len(cache.token_ids) // self._runner.block_size) * block_bytes)

    def save_slice(self, cache: SequenceCache) -> bool:
        """Copies the next slice of a cache that needs saving. Returns whether there was anything to do."""
        if not self.wants(cache):
            return False
        try:
            if not self._current or self._current[0] is not cache:
                self._current = cache, SnapshotCopy(self._runner, cache)
            if not self._current[1].advance(cache):
                return True
            self._tiers.put(cache.key, self._current[1].snapshot)
        except Exception:
            log.exception("could not save a cache; it will be computed again")
        cache.is_saved, self._current = True, None
        return True

    def save(self, cache: SequenceCache) -> None:
        """Saves all of a cache now, if it needs saving."""
        while self.save_slice(cache):
            pass

    def abandon(self, cache: SequenceCache) -> None:
        """Drops a half-made copy of a cache. Call it before the cache changes."""
        if self._current and self._current[0] is cache:
            self._current = None

    def save_to_disk(self, caches: Sequence[SequenceCache]) -> None:
        """Saves caches at a shutdown, the most recently used first in case the process is killed early."""
        with self._tiers.closing([cache.key for cache in caches]):
            for cache in reversed(caches):
                self.save(cache)


@dataclass
class _Restore:
    request: CacheUser
    cache: SequenceCache
    key: Hashable | None
    fetched: Future[Fetched]


class Restorer:
    """Fills pinned caches from their saved copies, one at a time, so that few snapshots are in memory."""

    def __init__(
        self, runner: Runner, tiers: Tiers, saved_key: Callable[[CacheUser], Hashable | None], wake: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._tiers = tiers
        self._saved_key = saved_key
        self._wake = wake
        self._current: _Restore | None = None

    def advance(self, running: Collection[tuple[CacheUser, SequenceCache]]) -> bool:
        """Restores the next slice of a running request's cache. False if there is none, or it is not read yet."""
        restore = self._current
        if not restore or (restore.request, restore.cache) not in running:
            restore = self._current = next((self._begin(*item) for item in running if not item[1].is_restored), None)
        if not restore or not restore.fetched.done():
            return False
        request, cache, fetched = restore.request, restore.cache, restore.fetched.result()
        try:
            if isinstance(fetched, CacheMiss):
                request.cache_hit.miss = fetched
            elif not self._load(request, cache, *fetched, is_alone=len(running) == 1):
                return True
        except Exception:
            log.exception("could not restore a cache; computing it")
            self._runner.truncate(cache, len(cache.token_ids))
        if restore.key == request.cache_query.key:
            self._tiers.moved_up(restore.key)
        cache.is_restored, self._current = True, None
        return True

    def _begin(self, request: CacheUser, cache: SequenceCache) -> _Restore:
        imported = request.cache_query.imported_snapshot
        key = None if imported else self._saved_key(request)
        fetched = self._tiers.fetch(key, imported)
        fetched.add_done_callback(lambda _: self._wake())
        return _Restore(request, cache, key, fetched)

    def _load(
        self, request: CacheUser, cache: SequenceCache, snapshot: Snapshot, source: CacheSource, *, is_alone: bool
    ) -> bool:
        runner = self._runner
        request.cache_hit.held_length = max(request.cache_hit.held_length, len(snapshot.token_ids))
        length = snapshot.resumable(runner, common_length(snapshot.token_ids, request.cacheable_ids))
        if length > len(cache.token_ids):
            end = (len(cache.token_ids) // runner.block_size + _blocks_in_a_slice(runner)) * runner.block_size
            snapshot.write_to(runner, cache, length if is_alone else min(end, length))
            request.cache_hit.latest_source = source
        return len(cache.token_ids) >= length

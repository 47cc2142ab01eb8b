"""Moves caches between the device and snapshots, a slice at a time so that the steps between stay regular."""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, CacheUser
from warmturn_server.kv_cache.prefix_index import common_length
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.kv_cache.tiers import Fetched, Tiers
from warmturn_server.runtime.batch import SequenceCache
from warmturn_server.runtime.runner import Runner
from warmturn_server.runtime.window_blocks import WindowBlocks

log = logging.getLogger(__name__)

_SLICE_BYTES = 4 << 20
# A GPU moves its slices while a step runs, so they can be this many times as large.
_OVERLAPPED_SLICES = 16
_RESTORES_AT_ONCE = 4
# A restore is skipped only if that saves this long, and timed only if it is large enough to show the speed.
_SECONDS_WORTH_SAVING = 0.05
_SMALLEST_TIMED_BYTES = 4 << 20


def _blocks_in_a_slice(runner: Runner) -> int:
    block_bytes = runner.saved_block_bytes + runner.group_row_bytes * isinstance(runner.group, WindowBlocks)
    return max(1, _SLICE_BYTES * (_OVERLAPPED_SLICES if runner.is_asynchronous else 1) // block_bytes)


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
        runner = self._runner
        num_rows = len(runner.group.held.get(cache, ())) if runner.group else 0
        size = -(-len(cache.token_ids) // runner.block_size) * runner.saved_block_bytes
        return is_news and self._tiers.can_hold(size + num_rows * runner.group_row_bytes)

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
    key: Hashable | None
    fetched: Future[Fetched]
    read_seconds: float = 0
    copy_seconds: float = 0
    num_tokens: int = 0  # copied so far


class Restorer:
    """Fills pinned caches from their saved copies. A few go at once, so that a slow file holds up no other."""

    def __init__(
        self, runner: Runner, tiers: Tiers, saved_key: Callable[[CacheUser], Hashable | None], wake: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._tiers = tiers
        self._saved_key = saved_key
        self._wake = wake
        self._restores: dict[SequenceCache, _Restore] = {}
        self._token_seconds: dict[CacheSource, float] = {}  # what restoring a token from each tier has cost

    def advance(self, running: Collection[tuple[CacheUser, SequenceCache]], prefill_token_seconds: float) -> bool:
        """Restores the next slice of the running requests' caches. Returns False if none is left, or none is read yet.

        `prefill_token_seconds` is what computing a token costs instead, or 0 if that is not known.
        """
        unrestored = {cache: request for request, cache in running if not cache.is_restored}
        self._restores = {key: item for key, item in self._restores.items() if unrestored.get(key) is item.request}
        has_advanced = False
        for cache, request in unrestored.items():
            if cache not in self._restores and len(self._restores) < _RESTORES_AT_ONCE:
                self._begin(request, cache, prefill_token_seconds)
                has_advanced |= cache.is_restored
        # Alone in the batch, a request holds no other up, so it is restored in one go.
        num_blocks = _blocks_in_a_slice(self._runner) if len(running) > 1 else self._runner.num_blocks
        for cache, restore in list(self._restores.items()):
            if num_blocks > 0 and restore.fetched.done():
                num_blocks -= self._load(cache, restore, num_blocks)
                has_advanced = True
        return has_advanced

    def _begin(self, request: CacheUser, cache: SequenceCache, prefill_token_seconds: float) -> None:
        imported = request.cache_query.imported_snapshot
        key = None if imported else self._saved_key(request)
        num_tokens = len(request.token_ids) - len(cache.token_ids)
        if not imported and self._is_slower_than_prefill(self._tiers.tier_of(key), num_tokens, prefill_token_seconds):
            self._end(request, cache, key)
            return
        began_at = monotonic()
        restore = self._restores[cache] = _Restore(request, key, self._tiers.fetch(key, imported))

        def on_read(_: object) -> None:
            restore.read_seconds = monotonic() - began_at
            self._wake()

        restore.fetched.add_done_callback(on_read)

    def _is_slower_than_prefill(self, tier: CacheSource, num_tokens: int, prefill_token_seconds: float) -> bool:
        """Only a GPU can prefill faster than a disk reads."""
        excess = self._token_seconds.get(tier, 0) - prefill_token_seconds
        if self._runner.is_asynchronous and prefill_token_seconds and excess * num_tokens > _SECONDS_WORTH_SAVING:
            self._token_seconds[tier] *= 0.9  # so that a tier that was slow for a while gets measured again
            return True
        return False

    def _load(self, cache: SequenceCache, restore: _Restore, num_blocks: int) -> int:
        """Copies up to `num_blocks` to the device, and returns how many it did."""
        runner, hit, fetched = self._runner, restore.request.cache_hit, restore.fetched.result()
        if isinstance(fetched, CacheMiss):
            hit.miss = fetched
            self._end(restore.request, cache, restore.key)
            return 0
        (snapshot, tier), start, started_at = fetched, len(cache.token_ids), monotonic()
        hit.held_length = max(hit.held_length, len(snapshot.token_ids))
        length = snapshot.resumable(runner, common_length(snapshot.token_ids, restore.request.cacheable_ids))
        end = min(length, (start // runner.block_size + num_blocks) * runner.block_size)
        try:
            if end > start:
                snapshot.write_to(runner, cache, end)
                hit.latest_source = tier
                restore.num_tokens += end - start
                restore.copy_seconds += monotonic() - started_at
        except Exception:
            log.exception("could not restore a cache; computing it")
            runner.truncate(cache, len(cache.token_ids))
            length = restore.num_tokens = 0
        if end >= length:
            if restore.num_tokens * runner.saved_block_bytes >= _SMALLEST_TIMED_BYTES * runner.block_size:
                cost = restore.read_seconds / len(snapshot.token_ids) + restore.copy_seconds / restore.num_tokens
                self._token_seconds[tier] = (cost + self._token_seconds.get(tier, cost)) / 2
            self._end(restore.request, cache, restore.key)
        return max(0, -(-end // runner.block_size) - start // runner.block_size) if end > start else 0

    def _end(self, request: CacheUser, cache: SequenceCache, key: Hashable | None) -> None:
        if key == request.cache_query.key:
            self._tiers.moved_up(key)
        cache.is_restored = True
        self._restores.pop(cache, None)

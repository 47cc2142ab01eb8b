"""Moves caches between the device and snapshots, a slice at a time so that the steps between stay regular."""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, CacheUser
from warmturn_server.kv_cache.manifest import Manifest, Piece, scope_of
from warmturn_server.kv_cache.prefix_index import common_length
from warmturn_server.kv_cache.snapshot import Snapshot, SnapshotFormat, chunk_size
from warmturn_server.kv_cache.tiers import Fetched, Saving, Tiers, fetched
from warmturn_server.runtime.batch import Bytes, SequenceCache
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
_REMOTE_SECONDS = 2  # that a read may take while the speed of computing is not known yet


def _blocks_in_a_slice(runner: Runner) -> int:
    block_bytes = runner.saved_block_bytes + runner.group_row_bytes * isinstance(runner.group, WindowBlocks)
    return max(1, _SLICE_BYTES * (_OVERLAPPED_SLICES if runner.is_asynchronous else 1) // block_bytes)


def manifest_of(runner: Runner, cache: SequenceCache, length: int) -> Manifest:
    """Returns the manifest of a cache's first `length` tokens: the content hashes of their chunks and states."""
    saved_as, token_ids = SnapshotFormat.of(runner), cache.token_ids[:length]
    state_keys = [key for key in runner.group.held.get(cache, ()) if key <= length] if runner.group else []
    return Manifest.of(saved_as, scope_of(saved_as, cache.prefix_namespace, cache.key), token_ids, state_keys)


def copy_piece(runner: Runner, cache: SequenceCache | None, manifest: Manifest, piece: Piece) -> list[Bytes] | None:
    """Copies one piece off the device, unless the cache has since lost it. The cache may have grown, and be running."""
    end = min((piece.index + 1) * (size := chunk_size(runner.block_size)), len(manifest.token_ids))
    if not cache or cache.token_ids[:end] != manifest.token_ids[:end]:
        return None
    snapshot, num_blocks = Snapshot(manifest.token_ids), size // runner.block_size
    try:
        snapshot.read_from(runner, cache, range(piece.index * num_blocks, (piece.index + 1) * num_blocks))
    except Exception:
        log.exception("could not copy a cache for --kv-shared")
        return None
    return piece.parts_in(snapshot)


class SnapshotCopy:
    """Copies a cache into a snapshot, a slice at a time. The cache must not change meanwhile."""

    def __init__(
        self,
        runner: Runner,
        cache: SequenceCache,
        snapshot: Snapshot | None = None,
        chunks: Iterable[int] | None = None,
    ) -> None:
        """Copies the given `chunks` into `snapshot`. By default it copies all chunks into a new one."""
        self._runner = runner
        self.snapshot = snapshot or Snapshot(list(cache.token_ids))
        size = runner.block_size
        step, end = chunk_size(size) // size, -(-len(self.snapshot.token_ids) // size)
        starts = range(0, end, step) if chunks is None else (index * step for index in chunks)
        self._blocks = deque(range(start, min(start + step, end)) for start in starts)

    def advance(self, cache: SequenceCache) -> bool:
        """Copies the next slice, and returns whether the snapshot is complete."""
        room = _blocks_in_a_slice(self._runner)
        while self._blocks and room > 0:
            blocks = self._blocks.popleft()
            self.snapshot.read_from(self._runner, cache, blocks[:room])
            if blocks[room:]:
                self._blocks.appendleft(blocks[room:])
            room -= len(blocks)
        return not self._blocks


class Saver:
    """Hands idle caches to the lower tiers, one at a time."""

    def __init__(self, runner: Runner, tiers: Tiers, length_of: Callable[[SequenceCache], int]) -> None:
        """`length_of` returns how many of a cache's tokens may be saved."""
        self._length_of = length_of
        self._runner = runner
        self._tiers = tiers
        self._current: tuple[SequenceCache, Saving, SnapshotCopy] | None = None

    def wants(self, cache: SequenceCache) -> bool:
        """Returns whether a cache has tokens that no tier holds yet, and would fit in one."""
        # One that is half restored would replace a longer copy.
        is_news = cache.is_worth_saving and cache.is_restored and not cache.is_saved
        runner, length = self._runner, self._length_of(cache)
        num_rows = len(runner.group.held.get(cache, ())) if runner.group else 0
        size = -(-length // runner.block_size) * runner.saved_block_bytes
        return is_news and length > 0 and self._tiers.can_hold(cache.key, size + num_rows * runner.group_row_bytes)

    def save_slice(self, cache: SequenceCache) -> bool:
        """Copies the next slice of a cache that needs saving. Returns whether there was anything to do."""
        if not self.wants(cache):
            return False
        try:
            if not self._current or self._current[0] is not cache:
                self._abandon_current()
                saving = self._tiers.begin(cache.key, manifest_of(self._runner, cache, self._length_of(cache)))
                self._current = cache, saving, SnapshotCopy(self._runner, cache, saving.snapshot, saving.missing_chunks)
            _, saving, copy = self._current
            if not copy.advance(cache):
                return True
            self._tiers.put(saving)
            self._current = None
        except Exception:
            log.exception("could not save a cache; it will be computed again")
            self._abandon_current()
        cache.is_saved = True
        return True

    def save(self, cache: SequenceCache) -> None:
        """Saves all of a cache now, if it needs saving."""
        while self.save_slice(cache):
            pass

    def abandon(self, cache: SequenceCache) -> None:
        """Drops a half-made copy of a cache. Call it before the cache changes."""
        if self._current and self._current[0] is cache:
            self._abandon_current()

    def save_to_disk(self, caches: Sequence[SequenceCache]) -> None:
        """Saves caches at a shutdown, the most recently used first in case the process is killed early."""
        self._abandon_current()  # it may be meant for host memory
        with self._tiers.closing([cache.key for cache in caches]):
            for cache in reversed(caches):
                self.save(cache)

    def _abandon_current(self) -> None:
        if self._current:
            self._tiers.abandon(self._current[1])
        self._current = None


@dataclass
class _Restore:
    request: CacheUser
    key: Hashable | None
    tier: CacheSource
    fetched: Future[Fetched]
    read_seconds: float = 0
    copy_seconds: float = 0
    num_tokens: int = 0  # copied so far


class Restorer:
    """Fills pinned caches from their saved copies. A few go at once, so that a slow file holds up no other.

    A cache that is still behind its session after this replica's own tiers goes on with the one that replicas share.
    """

    def __init__(
        self,
        runner: Runner,
        tiers: Tiers,
        saved_key: Callable[[CacheUser], Hashable | None],
        note_saved: Callable[[Hashable, int], None],
        wake: Callable[[], None],
    ) -> None:
        """`saved_key` finds a request's saved cache, and `note_saved` is told how many tokens came from its own."""
        self._runner = runner
        self._tiers = tiers
        self._saved_key = saved_key
        self._note_saved = note_saved
        self._wake = wake
        self._restores: dict[SequenceCache, _Restore] = {}
        self._prefill_token_seconds = 0.0
        self._token_seconds: dict[CacheSource, float] = {}  # what restoring a token from each tier has cost

    def advance(self, running: Collection[tuple[CacheUser, SequenceCache]], prefill_token_seconds: float) -> bool:
        """Restores the next slice of the running requests' caches. Returns False if none is left, or none is read yet.

        `prefill_token_seconds` is what computing a token costs instead, or 0 if that is not known.
        """
        self._prefill_token_seconds = prefill_token_seconds
        unrestored = {cache: request for request, cache in running if not cache.is_restored}
        self._restores = {key: item for key, item in self._restores.items() if unrestored.get(key) is item.request}
        has_advanced = False
        for cache, request in unrestored.items():
            if cache not in self._restores and len(self._restores) < _RESTORES_AT_ONCE:
                self._begin(request, cache)
                has_advanced |= cache.is_restored
        # Alone in the batch, a request holds no other up, so it is restored in one go.
        num_blocks = _blocks_in_a_slice(self._runner) if len(running) > 1 else self._runner.num_blocks
        for cache, restore in list(self._restores.items()):
            if num_blocks > 0 and restore.fetched.done():
                num_blocks -= self._load(cache, restore, num_blocks)
                has_advanced = True
        return has_advanced

    def _begin(self, request: CacheUser, cache: SequenceCache) -> None:
        if imported := request.cache_query.imported_snapshot:
            self._await(cache, _Restore(request, None, CacheSource.HOST, fetched((imported, CacheSource.HOST))))
            return
        key = self._saved_key(request)
        tier = self._tiers.tier_of(key)
        if key is None or self._is_slower_than_prefill(tier, request, cache):
            self._begin_remote(request, cache, key)
        else:
            reading = self._tiers.fetch(key, request.cacheable_ids, len(cache.token_ids))
            self._await(cache, _Restore(request, key, tier, reading))

    def _begin_remote(self, request: CacheUser, cache: SequenceCache, local_key: Hashable | None) -> None:
        query, remote, start = request.cache_query, self._tiers.remote, len(cache.token_ids)
        if local_key == query.key:
            self._tiers.moved_up(local_key)
        if not (remote and is_behind(request, start)) or self._is_slower_than_prefill(
            CacheSource.REMOTE, request, cache
        ):
            self._end(cache)
            return
        keys = [key for key in (query.key, query.parent_key) if isinstance(key, str)]
        scope = scope_of(SnapshotFormat.of(self._runner), query.prefix_namespace, query.key)
        prefill_seconds = self._prefill_token_seconds * (query.expected_length - start)
        seconds = prefill_seconds / 2 if self._prefill_token_seconds else _REMOTE_SECONDS
        reading = remote.fetch(keys, scope, request.cacheable_ids, start, seconds)
        self._await(cache, _Restore(request, None, CacheSource.REMOTE, reading))

    def _await(self, cache: SequenceCache, restore: _Restore) -> None:
        self._restores[cache], began_at = restore, monotonic()
        # A future keeps its callbacks, so a strong reference would keep the snapshot until the next garbage collection.
        reference = weakref.ref(restore)

        def on_read(_: object) -> None:
            if unfinished := reference():
                unfinished.read_seconds = monotonic() - began_at
            self._wake()

        restore.fetched.add_done_callback(on_read)

    def _is_slower_than_prefill(self, tier: CacheSource, request: CacheUser, cache: SequenceCache) -> bool:
        """Returns whether computing would be quicker. Only a GPU can prefill faster than its own disk reads."""
        excess = self._token_seconds.get(tier, 0) - self._prefill_token_seconds
        can_be_slower = self._prefill_token_seconds and (self._runner.is_asynchronous or tier is CacheSource.REMOTE)
        if can_be_slower and excess * (len(request.token_ids) - len(cache.token_ids)) > _SECONDS_WORTH_SAVING:
            self._token_seconds[tier] *= 0.9  # so that a tier that was slow for a while gets measured again
            return True
        return False

    def _load(self, cache: SequenceCache, restore: _Restore, num_blocks: int) -> int:
        """Copies up to `num_blocks` to the device, and returns how many it did."""
        runner, hit, result = self._runner, restore.request.cache_hit, restore.fetched.result()
        if isinstance(result, CacheMiss):
            hit.miss = hit.miss if result is CacheMiss.ABSENT and restore.tier is CacheSource.REMOTE else result
            self._try_next_tier(cache, restore)
            return 0
        (snapshot, tier), start, started_at = result, len(cache.token_ids), monotonic()
        if restore.key in (None, restore.request.cache_query.key, restore.request.cache_query.parent_key):
            hit.held_length = max(hit.held_length, len(snapshot.token_ids))
        length = snapshot.resumable(runner, common_length(snapshot.token_ids, restore.request.cacheable_ids))
        if restore.key == cache.key:
            self._note_saved(cache.key, length)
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
                cost = (restore.read_seconds + restore.copy_seconds) / restore.num_tokens
                self._token_seconds[tier] = (cost + self._token_seconds.get(tier, cost)) / 2
            self._try_next_tier(cache, restore)
        return max(0, -(-end // runner.block_size) - start // runner.block_size) if end > start else 0

    def _try_next_tier(self, cache: SequenceCache, restore: _Restore) -> None:
        if restore.key is None:  # it was an import's, or the last tier
            self._end(cache)
        else:
            self._begin_remote(restore.request, cache, restore.key)

    def _end(self, cache: SequenceCache) -> None:
        cache.is_restored = True
        self._restores.pop(cache, None)


def is_behind(request: CacheUser, length: int) -> bool:
    """Returns whether a request with `length` cached tokens lacks some that its session has computed elsewhere."""
    expected = min(request.cache_query.expected_length, len(request.cacheable_ids))
    # A cache that held that many is current, and its prompt has changed.
    return max(length, request.cache_hit.held_length) < expected

"""Moves caches between the device and snapshots, a slice at a time so that the steps between stay regular."""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource, CacheUser
from warmturn_server.kv_cache.snapshot import Snapshot, SnapshotFormat, chunk_size
from warmturn_server.kv_cache.tiers.manifest import Manifest, Piece, scope_of
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.kv_cache.tiers.tier import Fetched, Saving, Tier, Wanted, fetched
from warmturn_server.runtime.batch import Bytes, SequenceCache
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

_SLICE_BYTES = 4 << 20
# A GPU moves its slices while a step runs, so they can be this many times as large.
_OVERLAPPED_SLICES = 16
_RESTORES_AT_ONCE = 4
# A restore is skipped only if that saves this long, and timed only if it is large enough to show the speed.
_SECONDS_WORTH_SAVING = 0.05
_SMALLEST_TIMED_BYTES = 4 << 20
_UNTIMED_SECONDS = 2  # that a read may take while the speed of computing is not known yet


def _blocks_in_a_slice(runner: Runner) -> int:
    spacing = runner.group.tokens_per_saved_row
    block_bytes = runner.saved_block_bytes + (runner.group.row_bytes * runner.block_size // spacing if spacing else 0)
    return max(1, _SLICE_BYTES * (_OVERLAPPED_SLICES if runner.is_asynchronous else 1) // block_bytes)


def manifest_of(runner: Runner, cache: SequenceCache, length: int) -> Manifest:
    """Returns the manifest of a cache's first `length` tokens: the content hashes of their chunks and states."""
    saved_as, state_keys = SnapshotFormat.of(runner), [key for key in runner.group.keys_of(cache) if key <= length]
    return Manifest.of(
        saved_as, scope_of(saved_as, cache.prefix_namespace, cache.key), cache.prompt.prefix(length), state_keys
    )


def copy_piece(runner: Runner, cache: SequenceCache | None, manifest: Manifest, piece: Piece) -> list[Bytes] | None:
    """Copies one piece off the device, unless the cache has since lost it. The cache may have grown, and be running."""
    end = min((piece.index + 1) * (size := chunk_size(runner.block_size)), len(manifest.prompt.token_ids))
    if not cache or cache.prompt.common_length(manifest.prompt) < end:
        return None
    snapshot, num_blocks = Snapshot(manifest.prompt), size // runner.block_size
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
        self.snapshot = snapshot or Snapshot(cache.prompt.prefix(len(cache.token_ids)))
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
        self._current: tuple[SequenceCache, Tier, Saving, SnapshotCopy] | None = None

    def tier_for(self, cache: SequenceCache) -> Tier | None:
        """Returns the tier that would take a cache, if it has tokens that none holds yet."""
        # One that is half restored would replace a longer copy.
        is_news = cache.is_worth_saving and cache.is_restored and not cache.is_saved
        runner, length = self._runner, self._length_of(cache)
        size = -(-length // runner.block_size) * runner.saved_block_bytes
        size += len(runner.group.keys_of(cache)) * runner.group.row_bytes
        return self._tiers.taking(cache.key, size) if is_news and length else None

    def save_slice(self, cache: SequenceCache) -> bool:
        """Copies the next slice of a cache that needs saving. Returns whether there was anything to do."""
        if not (tier := self.tier_for(cache)):
            return False
        try:
            if not self._current or self._current[0] is not cache:
                self._abandon_current()
                manifest = manifest_of(self._runner, cache, self._length_of(cache))
                saving = Saving(str(cache.key), manifest, Snapshot(manifest.prompt))
                copy = SnapshotCopy(self._runner, cache, saving.snapshot, sorted(tier.begin(saving)))
                self._current = cache, tier, saving, copy
            _, tier, saving, copy = self._current
            if not copy.advance(cache):
                return True
            self._tiers.moved_up(cache.key)  # an older copy
            tier.put(saving)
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
            self._current[1].abandon(self._current[2])
        self._current = None


@dataclass
class _Restore:
    request: CacheUser
    key: Hashable | None  # of the saved cache, unless it is an import or is asked of a shared tier
    source: CacheSource
    fetched: Future[Fetched]
    later_tiers: Sequence[Tier] = ()
    read_seconds: float = 0
    copy_seconds: float = 0
    num_tokens: int = 0  # copied so far


class Restorer:
    """Fills pinned caches from their saved copies. A few go at once, so that a slow file holds up no other.

    A cache that is still behind its session after this replica's own tiers goes on with those that replicas share.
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
            self._await(cache, _Restore(request, None, CacheSource.HOST, fetched(imported)))
        else:
            key = self._saved_key(request)
            self._try_tiers(request, cache, key, [*self._tiers.holding(key), *self._tiers.shared])

    def _try_tiers(self, request: CacheUser, cache: SequenceCache, key: Hashable | None, tiers: Sequence[Tier]) -> None:
        """Starts reading from the first of these tiers that may save time, or else ends the restore."""
        query, start = request.cache_query, len(cache.token_ids)
        for index, tier in enumerate(tiers, 1):
            if (tier.is_shared and not is_behind(request, start)) or self._is_slower_than_prefill(tier, request, cache):
                continue
            own = [own for own in (query.key, query.parent_key) if isinstance(own, str)]
            scope = scope_of(SnapshotFormat.of(self._runner), query.prefix_namespace, query.key)
            seconds = self._prefill_token_seconds * (query.expected_length - start) / 2 or _UNTIMED_SECONDS
            reading = tier.fetch(
                Wanted(own if tier.is_shared else [str(key)], scope, request.cacheable, start, seconds)
            )
            self._await(cache, _Restore(request, None if tier.is_shared else key, tier.source, reading, tiers[index:]))
            return
        self._tiers.moved_up(query.key)
        cache.is_restored = True
        self._restores.pop(cache, None)

    def _await(self, cache: SequenceCache, restore: _Restore) -> None:
        self._restores[cache], began_at = restore, monotonic()
        # A future keeps its callbacks, so a strong reference would keep the snapshot until the next garbage collection.
        reference = weakref.ref(restore)

        def on_read(_: object) -> None:
            if unfinished := reference():
                unfinished.read_seconds = monotonic() - began_at
            self._wake()

        restore.fetched.add_done_callback(on_read)

    def _is_slower_than_prefill(self, tier: Tier, request: CacheUser, cache: SequenceCache) -> bool:
        """Returns whether computing would be quicker. Only a GPU can prefill faster than its own disk reads."""
        excess = self._token_seconds.get(tier.source, 0) - self._prefill_token_seconds
        can_be_slower = self._prefill_token_seconds and (self._runner.is_asynchronous or tier.is_shared)
        if can_be_slower and excess * (len(request.token_ids) - len(cache.token_ids)) > _SECONDS_WORTH_SAVING:
            self._token_seconds[tier.source] *= 0.9  # so that a tier that was slow for a while gets measured again
            return True
        return False

    def _load(self, cache: SequenceCache, restore: _Restore, num_blocks: int) -> int:
        """Copies up to `num_blocks` to the device, and returns how many it did."""
        runner, hit, result = self._runner, restore.request.cache_hit, restore.fetched.result()
        if isinstance(result, CacheMiss):
            hit.miss = hit.miss if result is CacheMiss.ABSENT and restore.key is None else result
            self._try_tiers(restore.request, cache, None, restore.later_tiers)
            return 0
        snapshot, tier, start, started_at = result, restore.source, len(cache.token_ids), monotonic()
        if restore.key in (None, restore.request.cache_query.key, restore.request.cache_query.parent_key):
            hit.held_length = max(hit.held_length, len(snapshot.token_ids))
        length = runner.group.resumable(snapshot.states, snapshot.prompt.common_length(restore.request.cacheable))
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
            self._try_tiers(restore.request, cache, None, restore.later_tiers)
        return max(0, -(-end // runner.block_size) - start // runner.block_size) if end > start else 0


def is_behind(request: CacheUser, length: int) -> bool:
    """Returns whether a request with `length` cached tokens lacks some that its session has computed elsewhere."""
    expected = min(request.cache_query.expected_length, len(request.cacheable.token_ids))
    # A cache that held that many is current, and its prompt has changed.
    return max(length, request.cache_hit.held_length) < expected

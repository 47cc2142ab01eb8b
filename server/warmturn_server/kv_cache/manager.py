"""Gives each request its cache on the device: its own from before, or a prefix of another's. Evicts idle ones."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from warmturn_server.kv_cache.block_pool import BlockPool
from warmturn_server.kv_cache.lookup import CacheSource, CacheUser, ScratchKey
from warmturn_server.kv_cache.prefix_index import STEP, PrefixIndex
from warmturn_server.kv_cache.snapshot import SnapshotFormat, chunk_size
from warmturn_server.kv_cache.tiers.manifest import Piece, scope_of
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.kv_cache.transfers import Saver, copy_piece, is_behind, manifest_of
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Bytes, SequenceCache
from warmturn_server.runtime.layer_group import Demand
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

BetweenSteps = Callable[[Callable[[], Any]], Future[Any]]

# Caches that are kept only for their prefix. They may own no block alone, so the budget would not bound them.
_MAX_DISPOSABLE = 256


class CacheManager:
    """Owns the device's caches. A cache is pinned while a request runs on it, and idle otherwise.

    Caches share blocks. A pinned one only appends, and copies a shared block before it appends to that block.

    Only the *committed* tokens of a session's cache, whose text the store holds, are ever copied to a lower tier.
    """

    def __init__(self, runner: Runner, tiers: Tiers, between_steps: BetweenSteps | None = None) -> None:
        """`between_steps` lets the tier that replicas share copy from the device."""
        self._runner = runner
        self._between_steps = between_steps
        self._chunk_size = chunk_size(runner.block_size)
        self._tiers = tiers
        self._saver = Saver(runner, tiers, self._committed_length)
        self._index = PrefixIndex()
        self._disposable: OrderedDict[Hashable, None] = OrderedDict()
        self._num_committed: dict[Hashable, int] = {}  # a cache that is not here has only committed tokens
        self._held: set[Hashable] = set()  # see `hold`
        self._awaits_saving = False
        self.block_size = runner.block_size
        self.num_evictions = self.num_dropped = 0
        self.blocks = BlockPool(runner.num_blocks)
        self.pinned: dict[Hashable, SequenceCache] = {}
        self.idle: OrderedDict[Hashable, SequenceCache] = OrderedDict()  # least recently used first
        runner.group.evict = self._evict_if_any

    @property
    def used_bytes(self) -> int:
        """The part of the device's budget that caches hold."""
        runner = self._runner
        return (runner.num_blocks - len(self.blocks.free_blocks)) * runner.block_bytes + runner.group.used_bytes

    def best_source(self, request: CacheUser) -> tuple[SequenceCache | None, int]:
        """Returns the cache on the device that saves a request the most work, and how many tokens it gives."""
        wanted, group = request.cacheable, self._runner.group

        def gives(cache: SequenceCache) -> int:
            return group.resumable(group.keys_of(cache), cache.prompt.common_length(wanted))

        own = self.idle.get(request.cache_query.key)
        length = gives(own) if own else 0
        if request.cache_query.prefix_namespace is None or length == len(wanted.token_ids):
            return own, length
        for cache in self.pinned.values():
            self._index.update(cache)
        other = max(self._index.candidates(request.cache_query.prefix_namespace, wanted), key=gives, default=None)
        # A few tokens are not worth a copy.
        if other and gives(other) >= min(length + STEP, len(wanted.token_ids)):
            return other, gives(other)
        return own, length

    def saved_key(self, request: CacheUser) -> Hashable | None:
        """Returns the key of a copy in a lower tier that may hold more of a request's prompt than the device."""
        query = request.cache_query
        for key in (query.key, query.parent_key):
            if (cache := self.idle.get(key) or self.pinned.get(key)) and cache.is_restored:
                return None
            if key is not None and key in self._tiers:
                return key
        if query.prefix_namespace is None:
            return None
        scope = scope_of(SnapshotFormat.of(self._runner), query.prefix_namespace, query.key)
        found, length = self._tiers.find(scope, request.cacheable, self._chunk_size)
        if found is None:
            return None
        on_device = len(own.token_ids) if (own := self.pinned.get(query.key)) else self.best_source(request)[1]
        return found if length >= on_device + self._chunk_size else None

    def has_room(self, request: CacheUser) -> bool:
        """Returns whether a request's tokens would fit beside the pinned caches."""
        return self._fits(request, *self.best_source(request))

    def pin(self, request: CacheUser, *, may_stall: bool = True) -> SequenceCache | None:
        """Returns a request's cache, with its longest known prefix and blocks for the rest. None if there is no room
        yet.

        Without `may_stall`, it does not save idle caches in one go to make room, but leaves them to `save_ahead`.
        """
        runner, key = self._runner, request.cache_query.key
        (source, length), own = self.best_source(request), self.idle.get(key)
        needed = runner.blocks_for(len(request.token_ids))
        kept = self._whole_blocks(source, length)
        if not self._fits(request, source, length):
            return None
        self.touch(key)
        if source:
            self.touch(source.key)
        if not may_stall and not self._free_saved(needed - max(len(kept), len(own.blocks) if own else 0), own, source):
            return None

        is_restored = request.cache_query.imported_snapshot is None and self.saved_key(request) is None
        cache = self.pinned[key] = self.idle.pop(
            key, SequenceCache(key=key, prefix_namespace=request.cache_query.prefix_namespace)
        )
        self._disposable.pop(key, None)
        self._saver.abandon(cache)
        if request.cache_query.awaits_commit:
            num_unchanged = cache.prompt.common_length(request.prompt)
            self._num_committed[key] = min(self._committed_length(cache), num_unchanged)
        else:
            self._num_committed.pop(key, None)
        request.cache_hit.held_length = len(cache.token_ids)
        cache.checkpoint_positions = request.cache_query.checkpoint_positions[-MAX_CHECKPOINTS:]
        cache.is_restored = is_restored
        self._truncate(cache, cache.prompt.common_length(request.cacheable))
        cache.prompt = replace(request.prompt, token_ids=cache.token_ids)
        source = None if source is cache else source
        if runner.shares_blocks:
            self._take_blocks(cache, source, length, needed, appends=length < len(request.token_ids))
        else:
            self._take_tensors(cache, source, length, needed)
        while len(self.idle) + len(self.pinned) > runner.num_blocks:
            self._evict_oldest()
        is_borrowed = source is not None and len(cache.token_ids) == length
        if source and is_borrowed and self._is_outgrown(source, length):
            self.idle.move_to_end(source.key, last=False)
            if source.key in self._disposable:
                self._disposable.move_to_end(source.key, last=False)
        request.cache_hit.latest_source = CacheSource.SHARED if is_borrowed else CacheSource.DEVICE
        if self._tiers.shared and is_behind(request, len(cache.token_ids)):
            cache.is_restored = False
        if len(cache.token_ids) < len(request.token_ids):
            cache.is_worth_saving = not isinstance(key, ScratchKey) or self._can_be_found_again(key, request)
            cache.is_saved = False
        return cache

    def extend(self, cache: SequenceCache, num_tokens: int) -> bool:
        """Gives a pinned cache blocks for `num_tokens` tokens. Returns False if other pinned caches hold them all."""
        needed = self._runner.blocks_for(num_tokens)
        if needed - len(cache.blocks) > self.blocks.num_unpinned:
            return False
        if needed > len(cache.blocks) and not self._group_has_room(self._demand(cache, needed), instead_of=cache):
            return False
        self._grow(cache, needed)
        return True

    def extend_for_draft(self, cache: SequenceCache, count: int) -> int:
        """Makes room for a pinned cache's next token and a draft after it. Returns how many draft tokens fit."""
        if not self.extend(cache, cache.length + 1 + count):
            return 0
        pinned = (self._demand(own, len(own.blocks)) for own in self.pinned.values())
        return self._runner.group.reserve_for_draft(cache, count, pinned)

    def step_limit(self, cache: SequenceCache) -> int | None:
        """Returns the most tokens that a pinned cache may take in its next step, if there is a limit."""
        return self._runner.group.step_limit(cache)

    def rewind(self, cache: SequenceCache, length: int) -> None:
        """Cuts a pinned cache back to `length` after a draft, or further where a recurrent state was not kept."""
        self._truncate(cache, length)

    def take_back(self, cache: SequenceCache) -> None:
        """Drops a pinned cache's tokens in flight, once their steps no longer write to blocks that may be freed."""
        if cache.num_in_flight:
            self._runner.wait()
            cache.num_in_flight = 0
            self._truncate(cache, len(cache.token_ids))

    def unpin(self, key: Hashable) -> None:
        """Makes a cache idle, and frees its blocks beyond the tokens that were computed."""
        if key in self._held:
            return
        cache = self.idle[key] = self.pinned.pop(key)
        self.blocks.unpin(cache.blocks)
        self._cut(key, len(cache.token_ids))
        if key in self.idle and not cache.is_worth_saving:
            self._disposable[key] = None
            if len(self._disposable) > _MAX_DISPOSABLE:
                self._cut(next(iter(self._disposable)), 0)

    def hold(self, key: Hashable) -> None:
        """Puts off the next `unpin` until `release`. An eviction before the commit would lose the new tokens."""
        if key in self.pinned:
            self._held.add(key)

    def release(self, key: Hashable) -> None:
        """Makes a held cache idle."""
        if key in self._held:
            self._held.remove(key)
            self.unpin(key)

    def commit(self, key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """Lets an idle cache's common prefix with `stored` be saved, and queues that for shared tiers.

        With a `new_key` that differs, only that prefix stays, under that key, and all saved copies are deleted.
        """
        self.release(key)
        if own := self.idle.get(key):  # the store holds text, whichever adapter read it
            stored = replace(stored, adapter=own.prompt.adapter)
        if new_key != key:
            is_taken = new_key in self.idle or new_key in self.pinned
            self.trim(key, Prompt() if is_taken else stored)
            if key not in self.idle:
                return
            self._rename(key, new_key)
        if cache := self.idle.get(new_key):
            self._saver.abandon(cache)
            self._num_committed[new_key], cache.is_saved = cache.prompt.common_length(stored), False
            self.publish(new_key)

    def note_saved(self, key: Hashable, length: int) -> None:
        """Records that a pinned cache's first tokens are those of its saved copy, and so are committed."""
        if key in self._num_committed:
            self._num_committed[key] = max(self._num_committed[key], length)

    def publish(self, key: Hashable) -> None:
        """Queues a session's idle cache for the shared tiers, even if all its tokens came from a shared prefix."""
        shared, between_steps, cache = self._tiers.shared, self._between_steps, self.idle.get(key)
        if not (shared and between_steps and isinstance(key, str) and cache and cache.is_restored):
            return
        if not (length := self._committed_length(cache)):
            return
        manifest = manifest_of(self._runner, cache, length)

        def copy(piece: Piece) -> list[Bytes] | None:
            return copy_piece(self._runner, self.idle.get(key) or self.pinned.get(key), manifest, piece)

        for tier in shared:
            tier.publish(key, manifest, lambda piece: between_steps(lambda: copy(piece)))

    def touch(self, key: Hashable) -> None:
        """Marks a cache as recently used, in every tier."""
        self._tiers.touch(key)
        if key in self.idle:
            self.idle.move_to_end(key)

    def trim(self, key: Hashable, keep: Prompt) -> None:
        """Cuts an idle cache back to its common prefix with `keep`, and deletes its saved copies.

        A cache that a request is running on stays whole, but is not saved again.
        """
        self.release(key)
        self._tiers.remove(key)
        if key in self.pinned:
            self._num_committed[key] = 0
        if cache := self.idle.get(key):
            cache.is_saved = False
            self._cut(key, cache.prompt.common_length(keep))

    def save_ahead(self) -> bool:
        """While blocks are short, saves a slice of the next cache to be evicted. Returns whether it did."""
        is_short = self._awaits_saving or len(self.blocks.free_blocks) <= self._runner.num_blocks // 16
        is_short |= self._runner.group.is_short
        self._awaits_saving = False
        return bool(is_short and self.idle and self._saver.save_slice(next(iter(self.idle.values()))))

    def save_all(self) -> None:
        """Writes the idle caches to disk and waits for that, at a shutdown."""
        for key in list(self._held):
            self.release(key)
        self._saver.save_to_disk(list(self.idle.values()))

    def _committed_length(self, cache: SequenceCache) -> int:
        length = len(cache.token_ids)
        return min(length, self._num_committed.get(cache.key, length))

    def _rename(self, key: Hashable, new_key: Hashable) -> None:
        cache = self.idle[new_key] = self.idle.pop(key)
        cache.key, cache.is_restored, cache.is_worth_saving = new_key, True, True  # no tier has it under that key
        self._disposable.pop(key, None)
        self._num_committed.pop(key, None)

    def _can_be_found_again(self, key: ScratchKey, request: CacheUser) -> bool:
        is_shared = key.may_be_saved and request.cache_query.prefix_namespace is not None
        return is_shared and len(request.token_ids) > self._chunk_size and bool(self._tiers.taking(key, 1))

    def _is_outgrown(self, source: SequenceCache, length: int) -> bool:
        """Returns whether a cache is an earlier turn of a history that was sent again with `length` of its tokens.

        Those are evicted first, or one busy agent's turns would push every other conversation out.
        """
        is_turn = isinstance(source.key, ScratchKey) and source.key in self.idle
        return is_turn and 0 < sorted((0, 0, *source.checkpoint_positions))[-2] <= length

    def _whole_blocks(self, source: SequenceCache | None, length: int) -> list[int]:
        return source.blocks[: length // self._runner.block_size] if source and self._runner.shares_blocks else []

    def _fits(self, request: CacheUser, source: SequenceCache | None, length: int) -> bool:
        needed = self._runner.blocks_for(len(request.token_ids))
        has_blocks = needed - self.blocks.count_pinned(self._whole_blocks(source, length)) <= self.blocks.num_unpinned
        checkpoints = request.cache_query.checkpoint_positions[-MAX_CHECKPOINTS:]
        demand = Demand(length - length % self.block_size, needed * self.block_size, checkpoints)  # if a copy fails
        return has_blocks and len(self.pinned) < self._runner.num_blocks and self._group_has_room(demand)

    def _group_has_room(self, demand: Demand, instead_of: SequenceCache | None = None) -> bool:
        """Returns whether evicting idle caches would always find the pinned ones their windows or states."""
        others = (self._demand(cache, len(cache.blocks)) for cache in self.pinned.values() if cache is not instead_of)
        return self._runner.group.has_room(demand, others)

    def _demand(self, cache: SequenceCache, num_blocks: int) -> Demand:
        num_held = len(self._runner.group.keys_of(cache))
        return Demand(cache.length, num_blocks * self.block_size, cache.checkpoint_positions, num_held)

    def _take_blocks(
        self, cache: SequenceCache, source: SequenceCache | None, length: int, needed: int, *, appends: bool
    ) -> None:
        runner, blocks = self._runner, self.blocks
        if source:
            self._truncate(cache, 0)
        self._shrink(cache, runner.blocks_for(len(cache.token_ids)))
        if source:
            cache.blocks = blocks.share(source.blocks[: runner.blocks_for(length)])
            runner.borrow(cache, source, length)
        if appends and length % runner.block_size:
            last = cache.blocks[-1]
            while blocks.ref_counts[last] > 1 and not blocks.free_blocks:
                self._evict_oldest()
            if blocks.ref_counts[last] > 1:
                cache.blocks[-1] = blocks.allocate()
                try:
                    runner.copy_block(last, cache.blocks[-1])
                except Exception:
                    log.exception("could not copy a shared block; computing its tokens")
                    self._truncate(cache, length - length % runner.block_size)
                blocks.free([last])
        blocks.pin(cache.blocks)
        self._grow(cache, needed)

    def _take_tensors(self, cache: SequenceCache, source: SequenceCache | None, length: int, needed: int) -> None:
        self._shrink(cache, needed)
        self.blocks.pin(cache.blocks)
        self._grow(cache, needed)
        if source and source.token_ids:  # making room may have evicted it
            self._truncate(cache, 0)
            try:
                self._runner.borrow(cache, source, length)
            except Exception:
                log.exception("could not copy a shared prefix; computing it")
                self._truncate(cache, 0)

    def _free_saved(self, num_blocks: int, *spared: SequenceCache | None) -> bool:
        """Evicts towards `num_blocks` free ones, and returns False on meeting a cache that must be saved first."""
        while len(self.blocks.free_blocks) < num_blocks and self.idle:
            if (oldest := next(iter(self.idle.values()))) in spared:
                break
            if self._saver.tier_for(oldest):
                self._awaits_saving = True
                return False
            self._evict_oldest()
        return True

    def _evict_if_any(self) -> bool:
        if has_any := bool(self.idle):
            self._evict_oldest()
        return has_any

    def _evict_oldest(self) -> None:
        key, cache = next(iter(self.idle.items()))
        self._saver.save(cache)
        self.num_evictions += 1
        self.num_dropped += cache.is_worth_saving and key not in self._tiers
        self._cut(key, 0)

    def _cut(self, key: Hashable, length: int) -> None:
        """Shortens an idle cache and frees the blocks that it no longer needs. An empty cache is forgotten."""
        cache = self.idle[key]
        self._saver.abandon(cache)
        self._truncate(cache, length)
        self._shrink(cache, self._runner.blocks_for(len(cache.token_ids)))
        if not cache.blocks:
            del self.idle[key]
            self._num_committed.pop(key, None)
            self._disposable.pop(key, None)

    def _truncate(self, cache: SequenceCache, length: int) -> None:
        self._runner.truncate(cache, length)
        self._index.update(cache)

    def _grow(self, cache: SequenceCache, num_blocks: int) -> None:
        while len(cache.blocks) < num_blocks:
            if self.blocks.free_blocks:
                cache.blocks.append(self.blocks.allocate())
                self.blocks.pin(cache.blocks[-1:])
            else:
                self._evict_oldest()

    def _shrink(self, cache: SequenceCache, num_blocks: int) -> None:
        if len(cache.blocks) <= num_blocks:
            return
        self.blocks.free(cache.blocks[num_blocks:])
        del cache.blocks[num_blocks:]
        try:
            self._runner.shrink(cache)
        except Exception:
            if not num_blocks:
                raise
            log.exception("could not move a cache into less memory; dropping it")
            self._truncate(cache, 0)
            self._shrink(cache, 0)

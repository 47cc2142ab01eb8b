"""Gives jobs their caches: from their own past, from others with the same prefix, and at the cost of idle ones."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from warmturn_server.engine.request import CacheSource, Job, Scratch
from warmturn_server.kv_cache.block_pool import BlockPool
from warmturn_server.kv_cache.prefix_index import STEP, PrefixIndex, common_length
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.kv_cache.transfers import Saver
from warmturn_server.runtime.batch import MAX_LANDMARKS, KvCache
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

# Caches that are kept only for their prefix. They may own no block alone, so the budget would not bound them.
_MAX_DISPOSABLE = 256


class CacheManager:
    """A cache is pinned while a job runs on it, and idle otherwise.

    Caches share blocks. A pinned one only appends, and gets its own copy of a shared block that it appends to.
    """

    def __init__(self, runner: Runner, tiers: Tiers) -> None:
        self._runner = runner
        self._tiers = tiers
        self._saver = Saver(runner, tiers)
        self._index = PrefixIndex()
        self._disposable: OrderedDict[Hashable, None] = OrderedDict()
        self._awaits_saving = False
        self.blocks = BlockPool(runner.num_blocks)
        self.pinned: dict[Hashable, KvCache] = {}
        self.idle: OrderedDict[Hashable, KvCache] = OrderedDict()  # least recently used first

    def best_source(self, job: Job) -> tuple[KvCache | None, int]:
        """The cache that saves `job` the most work, and how many tokens it gives."""
        wanted = job.cacheable_ids

        def gives(cache: KvCache) -> int:
            return self._runner.resumable(cache, common_length(cache.token_ids, wanted))

        own = self.idle.get(job.cache_key)
        length = gives(own) if own else 0
        if job.scope is None or length == len(wanted):
            return own, length
        for cache in self.pinned.values():
            self._index.update(cache)
        other = max(self._index.candidates(job.scope, wanted), key=gives, default=None)
        # A few tokens are not worth a copy.
        if other and gives(other) >= min(length + STEP, len(wanted)):
            return other, gives(other)
        return own, length

    def saved_key(self, job: Job) -> Hashable | None:
        """Of a copy in the lower tiers that may hold more for `job` than the device does."""
        for key in (job.cache_key, job.parent_key):
            if (cache := self.idle.get(key) or self.pinned.get(key)) and cache.is_restored:
                return None
            if key in self._tiers:
                return key
        return None

    def has_room(self, job: Job) -> bool:
        """Beside the pinned caches."""
        return self._fits(self._runner.blocks_for(len(job.token_ids)), self._whole_blocks(*self.best_source(job)))

    def pin(self, job: Job, *, may_stall: bool = True) -> KvCache | None:
        """Keeps or borrows a prefix of the job's tokens, and reserves room for the rest; None if there is none yet.

        Unless it `may_stall`, it leaves idle caches to `save_ahead` instead of saving them at one go.
        """
        runner, key = self._runner, job.cache_key
        (source, length), own = self.best_source(job), self.idle.get(key)
        needed = runner.blocks_for(len(job.token_ids))
        kept = self._whole_blocks(source, length)
        if not self._fits(needed, kept):
            return None
        self.touch(key)
        if source:
            self.touch(source.key)
        if not may_stall and not self._free_saved(needed - max(len(kept), len(own.blocks) if own else 0), own, source):
            return None

        is_restored = job.given is None and self.saved_key(job) is None
        cache = self.pinned[key] = self.idle.pop(key, KvCache(key=key, scope=job.scope))
        self._disposable.pop(key, None)
        self._saver.abandon(cache)
        job.held_length = len(cache.token_ids)
        cache.landmarks, cache.is_restored = job.landmarks[-MAX_LANDMARKS:], is_restored
        self._truncate(cache, common_length(cache.token_ids, job.cacheable_ids))
        lender = None if source is cache else source
        if runner.shares_blocks:
            self._take_blocks(cache, lender, length, needed, appends=length < len(job.token_ids))
        else:
            self._take_tensors(cache, lender, length, needed)
        while len(self.idle) + len(self.pinned) > runner.max_caches:
            self._evict_oldest()
        is_borrowed = lender is not None and len(cache.token_ids) == length
        job.found_in = CacheSource.SHARED if is_borrowed else CacheSource.DEVICE
        if len(cache.token_ids) < len(job.token_ids):
            cache.is_worth_saving = not isinstance(key, Scratch)
            cache.is_saved = False
        return cache

    def extend(self, cache: KvCache, num_tokens: int) -> bool:
        """Makes room in a pinned cache, unless other pinned caches hold it."""
        needed = self._runner.blocks_for(num_tokens)
        if needed - len(cache.blocks) > self.blocks.num_unpinned:
            return False
        self._grow(cache, needed)
        return True

    def unpin(self, key: Hashable) -> None:
        cache = self.idle[key] = self.pinned.pop(key)
        self.blocks.unpin(cache.blocks)
        self._cut(key, len(cache.token_ids))
        if key in self.idle and not cache.is_worth_saving:
            self._disposable[key] = None
            if len(self._disposable) > _MAX_DISPOSABLE:
                self._cut(next(iter(self._disposable)), 0)

    def touch(self, key: Hashable) -> None:
        self._tiers.touch(key)
        if key in self.idle:
            self.idle.move_to_end(key)

    def trim(self, key: Hashable, token_ids: Sequence[int]) -> None:
        """Forgets all of an idle cache but its common prefix with `token_ids`, and every saved copy."""
        self._tiers.remove(key)
        if cache := self.idle.get(key):
            cache.is_saved = False
            self._cut(key, common_length(cache.token_ids, token_ids))

    def save_ahead(self) -> bool:
        """While blocks are short, saves a slice of the next cache to be evicted. Returns whether it did."""
        is_short = self._awaits_saving or len(self.blocks.free) <= self._runner.num_blocks // 16
        self._awaits_saving = False
        return bool(is_short and self.idle and self._saver.save_slice(next(iter(self.idle.values()))))

    def save_all(self) -> None:
        """Waits for the disk."""
        self._saver.save_to_disk(list(self.idle.values()))

    def _whole_blocks(self, source: KvCache | None, length: int) -> list[int]:
        return source.blocks[: length // self._runner.block_size] if source and self._runner.shares_blocks else []

    def _fits(self, needed: int, kept: Sequence[int]) -> bool:
        has_blocks = needed - self.blocks.count_pinned(kept) <= self.blocks.num_unpinned
        return has_blocks and len(self.pinned) < self._runner.max_caches

    def _take_blocks(self, cache: KvCache, lender: KvCache | None, length: int, needed: int, *, appends: bool) -> None:
        runner, blocks = self._runner, self.blocks
        if lender:
            self._truncate(cache, 0)
        self._shrink(cache, runner.blocks_for(len(cache.token_ids)))
        if lender:
            cache.blocks = blocks.share(lender.blocks[: runner.blocks_for(length)])
            runner.borrow(cache, lender, length)
        if appends and length % runner.block_size:
            last = cache.blocks[-1]
            while blocks.users[last] > 1 and not blocks.free:
                self._evict_oldest()
            if blocks.users[last] > 1:
                cache.blocks[-1] = blocks.take()
                runner.copy_block(last, cache.blocks[-1])
                blocks.release([last])
        blocks.pin(cache.blocks)
        self._grow(cache, needed)

    def _take_tensors(self, cache: KvCache, lender: KvCache | None, length: int, needed: int) -> None:
        self._shrink(cache, needed)
        self.blocks.pin(cache.blocks)
        self._grow(cache, needed)
        if lender and lender.token_ids:  # making room may have evicted it
            self._truncate(cache, 0)
            try:
                self._runner.borrow(cache, lender, length)
            except Exception:
                log.exception("could not copy a shared prefix; computing it")
                self._truncate(cache, 0)

    def _free_saved(self, num_blocks: int, *spared: KvCache | None) -> bool:
        """Evicts towards `num_blocks` free ones, and returns False on meeting a cache that must be saved first."""
        while len(self.blocks.free) < num_blocks and self.idle:
            if (oldest := next(iter(self.idle.values()))) in spared:
                break
            if self._saver.wants(oldest):
                self._awaits_saving = True
                return False
            self._evict_oldest()
        return True

    def _evict_oldest(self) -> None:
        key, cache = next(iter(self.idle.items()))
        self._saver.save(cache)
        self._cut(key, 0)

    def _cut(self, key: Hashable, length: int) -> None:
        """Of an idle cache."""
        cache = self.idle[key]
        self._saver.abandon(cache)
        self._truncate(cache, length)
        self._shrink(cache, self._runner.blocks_for(len(cache.token_ids)))
        if not cache.blocks:
            del self.idle[key]
            self._disposable.pop(key, None)

    def _truncate(self, cache: KvCache, length: int) -> None:
        self._runner.truncate(cache, length)
        self._index.update(cache)

    def _grow(self, cache: KvCache, num_blocks: int) -> None:
        while len(cache.blocks) < num_blocks:
            if self.blocks.free:
                cache.blocks.append(self.blocks.take())
                self.blocks.pin(cache.blocks[-1:])
            else:
                self._evict_oldest()

    def _shrink(self, cache: KvCache, num_blocks: int) -> None:
        if len(cache.blocks) <= num_blocks:
            return
        self.blocks.release(cache.blocks[num_blocks:])
        del cache.blocks[num_blocks:]
        try:
            self._runner.shrink(cache)
        except Exception:
            if not num_blocks:
                raise
            log.exception("could not move a cache into less memory; dropping it")
            self._truncate(cache, 0)
            self._shrink(cache, 0)

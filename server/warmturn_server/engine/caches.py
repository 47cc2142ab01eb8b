"""Accounts for every block of the KV budget, and evicts idle caches when they run out."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from warmturn_server.runtime.cache import MAX_LANDMARKS, KvCache
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)


class CacheManager:
    """A cache is pinned while a job runs on it, and idle otherwise."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # A stack, so that the same memory is used again before fresh pages are touched.
        self.free_blocks = list(reversed(range(runner.num_blocks)))
        self.pinned: dict[Hashable, KvCache] = {}
        self.idle: OrderedDict[Hashable, KvCache] = OrderedDict()  # least recently used first

    def pin(
        self, key: Hashable, token_ids: Sequence[int], landmarks: Sequence[int] = (), num_rows: int = 0
    ) -> KvCache | None:
        """Keeps the cached prefix of `token_ids` and reserves room for the rest; None if there is no room yet."""
        needed = self._runner.blocks_for(len(token_ids))
        if needed > self._unpinned_blocks():
            return None
        cache = self.pinned[key] = self.idle.pop(key, KvCache())
        cache.landmarks = landmarks[-MAX_LANDMARKS:]
        # Output comes only from tokens that are fed, so the last `num_rows` are fed even if they are cached.
        self._keep_prefix(cache, token_ids[: len(token_ids) - num_rows])
        self._shrink(cache, needed)
        self._grow(cache, needed)
        return cache

    def extend(self, cache: KvCache, num_tokens: int) -> bool:
        """Makes room in a pinned cache, unless other pinned caches hold it."""
        needed = self._runner.blocks_for(num_tokens)
        if needed > len(cache.blocks) and needed - len(cache.blocks) > self._unpinned_blocks():
            return False
        self._grow(cache, needed)
        return True

    def unpin(self, key: Hashable) -> None:
        self.idle[key] = self.pinned.pop(key)
        self._release_spare(key)

    def touch(self, key: Hashable) -> None:
        if key in self.idle:
            self.idle.move_to_end(key)

    def trim(self, key: Hashable, token_ids: Sequence[int]) -> None:
        """Frees all of an idle cache but its common prefix with `token_ids`."""
        if key in self.idle:
            self._keep_prefix(self.idle[key], token_ids)
            self._release_spare(key)

    def _unpinned_blocks(self) -> int:
        return self._runner.num_blocks - sum(len(cache.blocks) for cache in self.pinned.values())

    def _release_spare(self, key: Hashable) -> None:
        cache = self.idle[key]
        self._shrink(cache, self._runner.blocks_for(len(cache.token_ids)))
        if not cache.blocks:
            del self.idle[key]

    def _grow(self, cache: KvCache, num_blocks: int) -> None:
        while len(cache.blocks) < num_blocks:
            if self.free_blocks:
                cache.blocks.append(self.free_blocks.pop())
            else:
                self.trim(next(iter(self.idle)), ())

    def _shrink(self, cache: KvCache, num_blocks: int) -> None:
        if len(cache.blocks) <= num_blocks:
            return
        self.free_blocks += reversed(cache.blocks[num_blocks:])
        del cache.blocks[num_blocks:]
        try:
            self._runner.shrink(cache)
        except Exception:
            if not num_blocks:
                raise
            log.exception("could not move a cache into less memory; dropping it")
            self._runner.truncate(cache, 0)
            self._shrink(cache, 0)

    def _keep_prefix(self, cache: KvCache, token_ids: Sequence[int]) -> None:
        pairs = enumerate(zip(cache.token_ids, token_ids, strict=False))
        shared = next((index for index, (held, wanted) in pairs if held != wanted), len(token_ids))
        self._runner.truncate(cache, shared)

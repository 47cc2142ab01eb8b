"""Layers that keep only part of the past, in pools of their own beside the main group's blocks.

A cache holds such a group's rows for its end and for its checkpoint positions. So it can go on only from some lengths,
and a cut goes back to the nearest of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from warmturn_server.runtime.batch import Bytes, SequenceCache
from warmturn_server.runtime.pools import Pools

ZEROS = 0  # the row that no cache owns or writes


class Demand(NamedTuple):
    """The lengths of a running cache, from which admission bounds the window blocks or states that it may need."""

    num_computed: int
    num_tokens: int  # that it may grow to
    checkpoint_positions: Sequence[int]
    num_held: int = 0  # rows. Those that its last step outdated are freed only as its next begins


class LayerGroup(ABC):
    """Allocates rows to caches, which share them by reference count.

    A cache's rows are indexed by the sequence length that first needs them.
    """

    tokens_per_saved_row: int | None  # a bound on how closely a cache's keys follow each other, if it has many

    def __init__(self, pools: Pools, num_rows: int) -> None:
        self.pools = pools
        self.num_rows = num_rows
        self.free_rows = list(range(num_rows - 1, ZEROS, -1))
        self.held: dict[SequenceCache, dict[int, int]] = {}  # rows by key
        self._ref_counts = [0] * num_rows
        # Evicts an idle cache, and returns whether there was one. The cache manager supplies it.
        self.evict: Callable[[], bool] = lambda: False

    @abstractmethod
    def resumable(self, keys: Collection[int], length: int) -> int:
        """Returns the longest prefix, up to `length`, from which the rows with these keys can go on."""

    @abstractmethod
    def most_rows(self, demands: Sequence[Demand]) -> int:
        """Returns a bound on the rows that these caches hold at once, during steps too."""

    @abstractmethod
    def step_limit(self, cache: SequenceCache) -> int | None:
        """Returns the most tokens that the cache's next step may add, if there is a limit."""

    @abstractmethod
    def _wanted(self, keys: Collection[int], length: int, checkpoint_positions: Sequence[int]) -> set[int]:
        """Returns those of `keys` that a cache of this length keeps."""

    def rewind(self, cache: SequenceCache) -> None:
        """Cuts the cache back to the last length from which it can go on."""
        del cache.token_ids[self.resumable(self.held.get(cache, ()), len(cache.token_ids)) :]
        self._release_unwanted(cache, len(cache.token_ids))

    def borrow(self, cache: SequenceCache, source: SequenceCache) -> None:
        """Shares the rows of `source` with a cache that has just taken a prefix of it."""
        self.held[cache] = dict(self.held[source])
        for row in self.held[cache].values():
            self._ref_counts[row] += 1
        self._release_unwanted(cache, len(cache.token_ids))

    def save(self, cache: SequenceCache, positions: range) -> dict[int, Bytes]:
        """Returns copies of the rows that begin with the tokens at `positions`."""
        held = {key: row for key, row in self.held[cache].items() if key - 1 in positions}
        return dict(zip(held, self.pools.read(list(held.values())), strict=True))

    def load(self, cache: SequenceCache, saved: Mapping[int, Bytes], positions: range) -> None:
        """Writes saved rows for a cache that is about to take the tokens at `positions`."""
        self._release_unwanted(cache, positions.stop)
        held = self.held.setdefault(cache, {})
        for key in self._wanted(saved, positions.stop, cache.checkpoint_positions):
            if key - 1 in positions and key not in held:
                row = self._allocate()
                try:
                    self.pools.write([row], saved[key][np.newaxis])
                except BaseException:
                    self._release(row)
                    raise
                held[key] = row

    def _allocate(self) -> int:
        while not self.free_rows:
            if not self.evict():
                raise MemoryError("the running requests hold all window blocks or recurrent states")
        self._ref_counts[row := self.free_rows.pop()] = 1
        return row

    def _release(self, row: int) -> None:
        self._ref_counts[row] -= 1
        if not self._ref_counts[row]:
            self.free_rows.append(row)

    def _release_unwanted(self, cache: SequenceCache, length: int) -> None:
        held = self.held.get(cache, {})
        for key in held.keys() - self._wanted(held, length, cache.checkpoint_positions):
            self._release(held.pop(key))
        if not held:
            self.held.pop(cache, None)

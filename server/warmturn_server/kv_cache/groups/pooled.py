"""Layers that keep only part of the past, in pools of their own beside the main group's blocks.

A cache holds such a group's rows for its end and for its checkpoint positions. So it can go on only from some lengths,
and a cut goes back to the nearest of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Bytes, SequenceCache
from warmturn_server.runtime.layer_group import Demand, LayerGroup
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.pools import Pools

ZEROS = 0  # the row that no cache owns or writes


class PooledGroup(LayerGroup, ABC):
    """Allocates rows to caches, which share them by reference count."""

    pools: Pools

    def __init__(
        self, memory: CacheMemory, num_rows: int, shapes: Mapping[str, Sequence[int]], kind: FloatType
    ) -> None:
        self.pools = Pools(memory, num_rows, shapes, kind)
        self.num_rows, self.row_bytes = num_rows, self.pools.row_bytes
        self.free_rows = list(range(num_rows - 1, ZEROS, -1))
        self.held: dict[SequenceCache, dict[int, int]] = {}  # rows by key
        self._ref_counts = [0] * num_rows
        self.evict = lambda: False

    @property
    def used_bytes(self) -> int:
        return (self.num_rows - 1 - len(self.free_rows)) * self.row_bytes

    @property
    def is_short(self) -> bool:
        return len(self.free_rows) <= max(MAX_CHECKPOINTS, self.num_rows // 16)

    def keys_of(self, cache: SequenceCache) -> Collection[int]:
        return self.held.get(cache, ())

    def has_room(self, demand: Demand, others: Iterable[Demand]) -> bool:
        return self._most_rows([demand, *others]) < self.num_rows

    @abstractmethod
    def _most_rows(self, demands: Sequence[Demand]) -> int:
        """Returns a bound on the rows that these caches hold at once."""

    @abstractmethod
    def _wanted(self, keys: Collection[int], length: int, checkpoint_positions: Sequence[int]) -> set[int]:
        """Returns those of `keys` that a cache of this length keeps."""

    def rewind(self, cache: SequenceCache) -> None:
        del cache.token_ids[self.resumable(self.held.get(cache, ()), len(cache.token_ids)) :]
        self._release_unwanted(cache, len(cache.token_ids))

    def borrow(self, cache: SequenceCache, source: SequenceCache) -> None:
        self.held[cache] = dict(self.held[source])
        for row in self.held[cache].values():
            self._ref_counts[row] += 1
        self._release_unwanted(cache, len(cache.token_ids))

    def save(self, cache: SequenceCache, positions: range) -> dict[int, Bytes]:
        held = {key: row for key, row in self.held[cache].items() if key - 1 in positions}
        return dict(zip(held, self.pools.read(list(held.values())), strict=True))

    def load(self, cache: SequenceCache, saved: Mapping[int, Bytes], positions: range) -> None:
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

"""The KV blocks of sliding-window layers in the paged layout. A block that no window covers any more is freed."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from warmturn_server.kv_cache.groups.pooled import ZEROS, PooledGroup
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Bytes, Inputs, ScheduledTokens, SequenceCache
from warmturn_server.runtime.layer_group import Demand
from warmturn_server.runtime.ort_model import OrtModel

# A step's blocks exist beside its window's, so this bounds what a prompt holds. It is no less than a usual chunk.
_BLOCKS_PER_STEP = 16
# Short sessions need a window block for each main block, and long ones few. This is between the two.
_MAIN_BLOCKS_PER_WINDOW_BLOCK = 4


class WindowBlocks(PooledGroup):
    """Holds each cache's sliding-window blocks, keyed by their first position plus one, and builds their table."""

    def __init__(self, ort_model: OrtModel, kv_bytes: int) -> None:
        """Takes its share of `kv_bytes`: enough for any one sequence that the rest can hold."""
        shape, block_size = ort_model.model.shape, ort_model.model.target.block_size
        self._size = self.tokens_per_saved_row = block_size
        self._window = shape.window
        self._window_blocks = -(-shape.window // block_size) + 1
        own = ort_model.window_bytes_per_token * block_size
        main, spare = ort_model.main_bytes_per_token * block_size, max(0, kv_bytes - own)
        for_one = (MAX_CHECKPOINTS + 1) * self._window_blocks + _BLOCKS_PER_STEP
        share = spare // (main * _MAIN_BLOCKS_PER_WINDOW_BLOCK + own)
        num_rows = 1 + min(max(share, for_one), spare // (main + own))
        # With too few rows for a long sequence, the main group must not hold more tokens than they do.
        self.most_tokens = block_size * (kv_bytes // main if num_rows > for_one else num_rows - 1)
        shapes = {name: dims[1:] for name, dims in ort_model.input_shapes.items() if name.startswith("past_window.")}
        super().__init__(ort_model.memory, num_rows, shapes, ort_model.kv_type)

    def resumable(self, keys: Collection[int], length: int) -> int:
        size = self._size
        while length > 0:
            needed = self._keys(length + 1 - self._window, length)
            if not (missing := next((key for key in needed if key not in keys), 0)):
                return length
            length = max((min(key - 1 + size, missing - 1) for key in keys if 0 < key < missing), default=0)
        return 0

    def _most_rows(self, demands: Sequence[Demand]) -> int:
        return sum(max(demand.num_held, self._most_rows_of(demand)) for demand in demands)

    def step_limit(self, cache: SequenceCache) -> int:
        return _BLOCKS_PER_STEP * self._size

    def inputs(self, batch: Sequence[ScheduledTokens], table_width: int, *, is_trial: bool = False) -> Inputs:
        """Gives each sequence blocks of its own for its new tokens, and returns the block table.

        Freed places name the block of zeros, since kernels read whole tiles and only mask what lies before the window.
        """
        table = np.full((len(batch), table_width), ZEROS, np.int32)
        batch = () if is_trial else batch  # whose sequences are made up, and own no blocks
        for scheduled in batch:
            self._release_unwanted(scheduled.cache, scheduled.positions.start)
        for table_row, scheduled in zip(table, batch, strict=False):
            held, positions = self.held.setdefault(scheduled.cache, {}), scheduled.positions
            for key in self._keys(positions.start, positions.stop):
                held[key] = self._own_copy(held[key]) if key in held else self._allocate()
            visible = self._keys(positions.start + 1 - self._window, positions.stop)
            table_row[visible.start // self._size :][: len(visible)] = [held[key] for key in visible]
        return {"window_block_table": table}

    def inputs_to_read(self, caches: Sequence[SequenceCache], table_width: int) -> Inputs:
        table = np.full((len(caches), table_width), ZEROS, np.int32)
        for table_row, cache in zip(table, caches, strict=True):
            for key in self._keys(cache.length - self._window, cache.length):
                table_row[key // self._size] = self.held[cache][key]
        return {"window_block_table": table}

    def save(self, cache: SequenceCache, positions: range) -> dict[int, Bytes]:
        saved = super().save(cache, positions)
        # A cache that has grown since may no longer hold that block.
        if (filled := positions.stop % self._size) and (key := positions.stop - filled + 1) in saved:
            self.pools.zero_tokens_from(filled, saved[key])
        return saved

    def load(self, cache: SequenceCache, saved: Mapping[int, Bytes], positions: range) -> None:
        if partly_filled := self.held.get(cache, {}).pop(positions.start + 1, None):
            self._release(partly_filled)
        super().load(cache, saved, positions)

    def _wanted(self, keys: Collection[int], length: int, checkpoint_positions: Sequence[int]) -> set[int]:
        # One token more than going on needs, so that the last one can be run again.
        windows = (self._keys(end - self._window, min(end, length)) for end in {length, *checkpoint_positions})
        return set[int]().union(*windows).intersection(keys)

    def _keys(self, start: int, stop: int) -> range:
        """Returns the keys of the blocks that hold the tokens from `start` up to `stop`."""
        start = max(0, start)
        return range(start - start % self._size + 1, stop + 1 if stop > start else 0, self._size)

    def _own_copy(self, row: int) -> int:
        while self._ref_counts[row] > 1 and not self.free_rows and self.evict():
            pass
        if self._ref_counts[row] == 1:
            return row
        copy = self._allocate()
        try:
            self.pools.wait_for_steps()  # one in flight may write the block, or read the copy's place
            self.pools.copy(row, copy)
        except BaseException:
            self._release(copy)
            raise
        self._release(row)
        return copy

    def _most_rows_of(self, demand: Demand) -> int:
        kept = [self._keys(at - self._window, min(at, demand.num_tokens)) for at in demand.checkpoint_positions]
        to_the_end = self._count([*kept, self._keys(demand.num_computed - self._window, demand.num_tokens)])
        return min(to_the_end, self._count(kept) + self._window_blocks + _BLOCKS_PER_STEP)

    def _count(self, spans: Iterable[range]) -> int:
        """Returns the number of different keys in these ranges."""
        count = end = 0
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            count += len(range(max(span.start, end), span.stop, self._size))
            end = max(end, span[-1] + self._size)
        return count

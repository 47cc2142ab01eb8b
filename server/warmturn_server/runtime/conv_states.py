"""The states of a model's convolutions, in one pool of slots per layer.

A state cannot be truncated as keys and values can. So a cache keeps the states at its end, at its checkpoint positions
and at regular intervals, and a cut goes back to the nearest. models/compiler/convolution.py builds the nodes that use
them.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import TOKENS_PER_STATE, present_name
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Bytes, ScheduledTokens, SequenceCache
from warmturn_server.runtime.ort_model import Inputs, OrtModel
from warmturn_server.runtime.pools import Pools

INTERVAL = 2 * TOKENS_PER_STATE
_ZEROS = 0  # the slot of the state before a first token
# Beside one state for each interval of the pool, a cache needs its checkpoints, the state that a step reads, the one
# that it writes, and one for the interval in which it parts from the caches that it shares blocks with.
_STATES_PER_CACHE = MAX_CHECKPOINTS + 3
SMALLEST_CAPACITY = _STATES_PER_CACHE * INTERVAL


class ConvStates:
    """Allocates state slots to caches. A slot is never overwritten, so caches with the same prefix share it."""

    def __init__(self, ort_model: OrtModel, capacity: int) -> None:
        self._memory = ort_model.memory
        self.num_slots = capacity // TOKENS_PER_STATE
        # With no more caches than this, slots never run out. The first parts from none, which pays for `_ZEROS`.
        self.max_caches = (self.num_slots - capacity // INTERVAL) // _STATES_PER_CACHE
        self.free_slots = list(range(self.num_slots - 1, _ZEROS, -1))
        self.held: dict[SequenceCache, dict[int, int]] = {}  # the slot of the state after so many tokens
        self._ref_counts = [0] * self.num_slots
        shapes = {name: shape[1:] for name, shape in ort_model.input_shapes.items() if name.startswith("past_conv.")}
        self._history: int = next(iter(shapes.values()))[0]
        self._pools = Pools(self._memory, self.num_slots, shapes, ort_model.state_type)
        self.state_bytes = self._pools.row_bytes

    def bind(self, binding: ort.IOBinding) -> None:
        """Binds each pool as both an input and its output, so that the graph updates it in place."""
        for name, pool in self._pools.tensors.items():
            self._memory.bind(binding, pool, name, present_name(name))

    def resumable(self, cache: SequenceCache, length: int) -> int:
        """Returns the longest prefix, up to `length`, at whose end the cache has a state."""
        return max((at for at in self.held.get(cache, ()) if at <= length), default=0)

    def rewind(self, cache: SequenceCache) -> None:
        """Cuts the cache back to its last state."""
        del cache.token_ids[self.resumable(cache, len(cache.token_ids)) :]
        self._release_unwanted(cache)

    def borrow(self, cache: SequenceCache, source: SequenceCache) -> None:
        """Shares the states of `source` with a cache that has just taken a prefix of it."""
        self.held[cache] = dict(self.held[source])
        for slot in self.held[cache].values():
            self._ref_counts[slot] += 1
        self._release_unwanted(cache)

    def save(self, cache: SequenceCache, positions: range) -> dict[int, Bytes]:
        """Returns copies of the states that follow the tokens at `positions`."""
        held = {at: slot for at, slot in self.held[cache].items() if at - 1 in positions}
        return dict(zip(held, self._pools.read(list(held.values())), strict=True))

    def load(self, cache: SequenceCache, states: Mapping[int, Bytes], end: int) -> None:
        """Writes saved states for a cache that is about to grow to `end` tokens."""
        self._release_unwanted(cache)
        for at, state in states.items():
            if len(cache.token_ids) < at <= end and (at == end or _is_kept(cache, at)):
                self._pools.write([slot := self._allocate_slot()], state[np.newaxis])
                self.held.setdefault(cache, {})[at] = slot

    def inputs(self, batch: Sequence[ScheduledTokens]) -> Inputs:
        """Returns the indices that a run reads and writes. New states get fresh slots, so a failed run is harmless."""
        history = self._history
        read_slots, write_slots, saved_rows, windows = [], [], [], []
        first_new_row = history * len(batch)
        for index, scheduled in enumerate(batch):
            self._release_unwanted(scheduled.cache)
            held, start, count = (
                self.held.setdefault(scheduled.cache, {}),
                scheduled.positions.start,
                len(scheduled.token_ids),
            )
            read_slots.append(held[start] if start else _ZEROS)
            rows = [*range(index * history, (index + 1) * history), *range(first_new_row, first_new_row + count)]
            first_new_row += count
            # The rows that precede each new token, and last the state after them all.
            before = [rows[offset : offset + history] for offset in range(count + 1)]
            windows += before[:-1]
            for offset in range(1, count + 1):
                if offset == count or _is_kept(scheduled.cache, start + offset):
                    held[start + offset] = self._allocate_slot()
                    write_slots.append([held[start + offset]])
                    saved_rows.append(before[offset])
        lags = {f"conv_lag_rows.{lag}": [window[-lag] for window in windows] for lag in range(1, history + 1)}
        values = {"conv_read_slots": read_slots, "conv_write_slots": write_slots, "conv_saved_rows": saved_rows, **lags}
        return {name: np.array(value, np.int64) for name, value in values.items()}

    def _allocate_slot(self) -> int:
        self._ref_counts[slot := self.free_slots.pop()] = 1
        return slot

    def _release_unwanted(self, cache: SequenceCache) -> None:
        held, length = self.held.get(cache, {}), len(cache.token_ids)
        for at in [at for at in held if at > length or (at < length and not _is_kept(cache, at))]:
            self._ref_counts[slot := held.pop(at)] -= 1
            if not self._ref_counts[slot]:
                self.free_slots.append(slot)
        if not held:
            self.held.pop(cache, None)


def _is_kept(cache: SequenceCache, length: int) -> bool:
    return length % INTERVAL == 0 or length in cache.checkpoint_positions

"""The states of a model's convolutions, in one pool of slots per layer.

A state cannot be truncated as keys and values can. So a cache keeps the states at its end, at its landmarks and at
regular intervals, and goes back to the nearest. compiler/convolution.py builds the nodes that use them.
"""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.compiled_model import TOKENS_PER_STATE, present_name
from warmturn_server.runtime.cache import MAX_LANDMARKS, Feed, KvCache
from warmturn_server.runtime.session import Inputs, ModelSession

INTERVAL = 2 * TOKENS_PER_STATE
_ZEROS = 0  # the slot of the state before a first token
# Beside those at intervals: the landmarks, the state that a step reads, the one that it writes, and `_ZEROS`.
_OTHER_STATES = MAX_LANDMARKS + 3
# From this length on, a cache's own tokens buy all the states that it needs.
SMALLEST_CAPACITY = _OTHER_STATES * INTERVAL


def tokens_to_own(num_tokens: int) -> int:
    """Slots come with blocks. If every cache owns blocks for this many tokens, slots never run out."""
    return num_tokens and max(num_tokens, (num_tokens // INTERVAL + _OTHER_STATES) * TOKENS_PER_STATE)


class ConvStates:
    def __init__(self, session: ModelSession, capacity: int) -> None:
        self._memory = session.memory
        self.num_slots = capacity // TOKENS_PER_STATE
        self.free_slots = list(range(self.num_slots - 1, _ZEROS, -1))
        self.held: dict[KvCache, dict[int, int]] = {}  # the slot of the state after so many tokens
        shapes = {name: shape[1:] for name, shape in session.input_shapes.items() if name.startswith("past_conv.")}
        self._history: int = next(iter(shapes.values()))[0]
        self._pools = {
            name: self._memory.zeros([self.num_slots, *shape], session.state_type) for name, shape in shapes.items()
        }

    def bind(self, binding: ort.IOBinding) -> None:
        for name, pool in self._pools.items():
            self._memory.bind(binding, pool, name, present_name(name))

    def rewind(self, cache: KvCache) -> None:
        """Cuts the cache back to its last state."""
        length = len(cache.token_ids)
        del cache.token_ids[max((at for at in self.held.get(cache, ()) if at <= length), default=0) :]
        self._release_unwanted(cache)

    def inputs(self, feeds: Sequence[Feed]) -> Inputs:
        """New states go to fresh slots, so that a failed run leaves the old ones as they were."""
        history = self._history
        read_slots, write_slots, saved_rows, windows = [], [], [], []
        first_new_row = history * len(feeds)
        for index, feed in enumerate(feeds):
            self._release_unwanted(feed.cache)
            held, start, count = self.held.setdefault(feed.cache, {}), feed.positions.start, len(feed.token_ids)
            read_slots.append(held[start] if start else _ZEROS)
            rows = [*range(index * history, (index + 1) * history), *range(first_new_row, first_new_row + count)]
            first_new_row += count
            # The rows that precede each new token, and last the state after them all.
            before = [rows[offset : offset + history] for offset in range(count + 1)]
            windows += before[:-1]
            for offset in range(1, count + 1):
                if offset == count or _is_kept(feed.cache, start + offset):
                    held[start + offset] = self.free_slots.pop()
                    write_slots.append([held[start + offset]])
                    saved_rows.append(before[offset])
        lags = {f"conv_lag_rows.{lag}": [window[-lag] for window in windows] for lag in range(1, history + 1)}
        values = {"conv_read_slots": read_slots, "conv_write_slots": write_slots, "conv_saved_rows": saved_rows, **lags}
        return {name: np.array(value, np.int64) for name, value in values.items()}

    def _release_unwanted(self, cache: KvCache) -> None:
        held, length = self.held.get(cache, {}), len(cache.token_ids)
        for at in [at for at in held if at > length or (at < length and not _is_kept(cache, at))]:
            self.free_slots.append(held.pop(at))
        if not held:
            self.held.pop(cache, None)


def _is_kept(cache: KvCache, length: int) -> bool:
    return length % INTERVAL == 0 or length in cache.landmarks

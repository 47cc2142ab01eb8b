"""The states of a model's recurrent layers: convolutions, and gated delta nets.

A state's key is the number of tokens that it follows. A row is never overwritten, so a failed run spoils nothing, and
caches with the same prefix share it. runtime/recurrent.py builds the nodes that use them.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.kv_cache.groups.pooled import ZEROS, PooledGroup
from warmturn_server.models.compiled_model import TOKENS_PER_STATE
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Inputs, ScheduledTokens, SequenceCache
from warmturn_server.runtime.layer_group import Demand
from warmturn_server.runtime.ort_model import OrtModel

_INTERVAL = 2 * TOKENS_PER_STATE
_ROWS_OF_A_STEP = 2  # the one that it reads, and the one that it writes
# With the row of zeros, and one for the interval in which a cache parts from those that it shares blocks with.
FEWEST_STATES = MAX_CHECKPOINTS + _ROWS_OF_A_STEP + 2


class RecurrentStates(PooledGroup):
    """Holds each cache's recurrent states, and builds the indices that a run reads and writes them by.

    A model with only convolutions has small states, which are also kept at intervals and saved in mid-step. The
    state before each draft token is kept too, so that a rejection computes nothing again.
    """

    def __init__(self, ort_model: OrtModel, kv_bytes: int) -> None:
        """Takes its share of `kv_bytes`, or more if one sequence needs that."""
        kinds = "past_conv.", "past_matrices."
        shapes = {name: shape[1:] for name, shape in ort_model.input_shapes.items() if name.startswith(kinds)}
        self._history: int = next(shape[0] for name, shape in shapes.items() if name.startswith(kinds[0]))
        self._interval = self.tokens_per_saved_row = None if ort_model.model.shape.matrix_state_size else _INTERVAL
        capacity = self.most_tokens = kv_bytes // ort_model.bytes_per_token
        self._num_intervals = capacity // self._interval if self._interval else 0
        row_bytes = sum(map(prod, shapes.values())) * ort_model.state_type.dtype.itemsize
        share = (kv_bytes - capacity * ort_model.main_bytes_per_token) // row_bytes
        num_rows = max(share, self._num_intervals + FEWEST_STATES)
        super().__init__(ort_model.memory, num_rows, shapes, ort_model.state_type)
        self._has_token_slots = "state_write_slots" in ort_model.input_shapes
        # ONNX Runtime's operator gives a state only after a sequence's last token. The rows come from idle caches.
        self.most_draft_tokens = num_rows // 4 if self._interval or self._has_token_slots else 0
        self._draft_rows: dict[SequenceCache, int] = {}

    def resumable(self, keys: Collection[int], length: int) -> int:
        return max((at for at in keys if 0 < at <= length), default=0)

    def _most_rows(self, demands: Sequence[Demand]) -> int:
        own = sum(len({*demand.checkpoint_positions} - {0}) + _ROWS_OF_A_STEP for demand in demands)
        own += sum(self._draft_rows.values())
        if not self._interval:
            return own
        # Caches that share blocks share the states among them too.
        return own + min(sum(d.num_tokens // self._interval for d in demands), self._num_intervals + len(demands))

    def reserve_for_draft(self, cache: SequenceCache, count: int, pinned: Iterable[Demand]) -> int:
        self._draft_rows.pop(cache, None)
        unused = self.num_rows - 1 - self._most_rows(list(pinned))
        self._draft_rows[cache] = max(0, min(count, unused, self.most_draft_tokens - sum(self._draft_rows.values())))
        return self._draft_rows[cache]

    def rewind(self, cache: SequenceCache) -> None:
        self._draft_rows.pop(cache, None)
        super().rewind(cache)

    def step_limit(self, cache: SequenceCache) -> int | None:
        start = cache.length
        ahead = [at - start for at in cache.checkpoint_positions if at > start]
        return None if self._interval else min(ahead, default=None)

    def inputs(self, batch: Sequence[ScheduledTokens], table_width: int, *, is_trial: bool = False) -> Inputs:
        """Returns the indices that a run reads and writes. A sequence that pads a batch writes its state again."""
        for scheduled in batch:
            self._release_unwanted(scheduled.cache, scheduled.positions.start)
        read_slots, write_slots, token_slots, saves = [], list[int](), list[int](), []
        for index, scheduled in enumerate(batch):
            positions = scheduled.positions
            if is_trial:  # its tokens are made up, and no cache has a row yet
                read_slots.append(ZEROS)
                written = {positions.stop: self.free_rows[index % len(self.free_rows)]}
            else:
                held = self.held.setdefault(scheduled.cache, {})
                read_slots.append(held[positions.start] if positions.start else ZEROS)
                possible = range(positions.start + 1, positions.stop + 1) if self._interval else [positions.stop]
                wanted = self._wanted(possible, positions.stop, scheduled.cache.checkpoint_positions)
                wanted |= {*range(positions.stop - scheduled.num_draft_tokens, positions.stop)}
                for at in wanted - held.keys():
                    held[at] = self._allocate()
                written = {at: held[at] for at in sorted(wanted)}
            write_slots += written.values()
            for begin, end in pairwise([positions.start, *written]) if self._has_token_slots else ():
                token_slots += [written[end]] * (end - begin)
            saves += [(index, at - positions.start) for at in written]
        history, counts = self._history, [len(scheduled.token_ids) for scheduled in batch]
        starts = np.cumsum([0, *counts], dtype=np.int32)

        def rows_before(sequences: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
            """Returns the rows that precede these offsets among the sequences' new tokens, oldest first."""
            own, earlier = sequences[:, np.newaxis], offsets[:, np.newaxis] + np.arange(-history, 0)
            return np.asarray(earlier + np.where(earlier < 0, history * (own + 1), history * len(batch) + starts[own]))

        sequences = np.repeat(np.arange(len(batch)), counts)
        windows = rows_before(sequences, np.arange(starts[-1]) - starts[sequences])
        inputs = {
            "conv_read_slots": np.array(read_slots, np.int64),
            "conv_write_slots": np.array(write_slots, np.int64)[:, np.newaxis],
            "conv_saved_rows": rows_before(*np.array(saves, np.int64).T),
            **{f"conv_lag_rows.{lag}": windows[:, -lag].copy() for lag in range(1, history + 1)},
        }
        if self._has_token_slots:
            inputs["state_write_slots"] = np.array(token_slots, np.int64)
        return inputs if self._interval else inputs | {"state_starts": starts}

    def _wanted(self, keys: Collection[int], length: int, checkpoint_positions: Sequence[int]) -> set[int]:
        marks, interval = {length, *checkpoint_positions}, self._interval
        return {at for at in keys if 0 < at <= length and (at in marks or (interval and at % interval == 0))}

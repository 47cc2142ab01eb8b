"""The table of biases and penalties that a GPU's sampler applies."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.runtime.cuda import sampling_graphs
from warmturn_server.runtime.cuda.sampling_graphs import Adjustment
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.memory import CacheMemory, StagedInputs
from warmturn_server.runtime.providers import launch_options, open_small_session
from warmturn_server.runtime.row_sampling import RowSampling

NEUTRAL_SLOT = 0
_LARGEST_VALUE = 1e30

SampledRow = tuple[RowSampling, int]  # with the number of draft tokens before it


class AdjustmentTable:
    """A sequence keeps its slot from step to step, so only what has changed is sent. Draft rows get copies."""

    def __init__(self, memory: CacheMemory, num_token_ids: int, max_rows: int) -> None:
        self._memory, self._width, self._slot_size = memory, num_token_ids, len(Adjustment) * num_token_ids
        self._stream = compute_stream(memory.device)
        self._session = open_small_session(sampling_graphs.update_graph(), memory.device, self._stream)
        self._updates = StagedInputs(memory)
        self.tensor = memory.zeros([len(Adjustment) * (max_rows + 1), num_token_ids], FloatType.FP32)
        self.slots: dict[SampledRow, int] = {}
        self._free_slots = list(range(max_rows, NEUTRAL_SLOT, -1))

    def update(self, samplings: Sequence[RowSampling]) -> None:
        """Gives each row of these samplings a slot if it needs one, and queues the changes to the slots."""
        adjusted = [
            own
            for own in samplings
            if own.penalty_window or own.reply_penalties or (own.bias and (own.draft or (own, 0) not in self.slots))
        ]
        rows = [(own, index) for own in adjusted for index in range(len(own.randoms))]
        if sum([row not in self.slots for row in rows]) > len(self._free_slots):
            unused = self.slots.keys() - rows - {(own, 0) for own in samplings}
            self._free_slots += [self.slots.pop(row) for row in unused]
        indices: list[int] = []
        values: list[float] = []
        try:
            for sampling in adjusted:
                changes = self._changes(sampling)
                for index in range(len(sampling.randoms)):
                    if index:
                        changes |= self._draft_changes(sampling, index)
                    start = self._slot_size * self.slots[sampling, index]
                    indices += [start + offset for offset in changes]
                    values += changes.values()
            if indices:
                self._scatter(indices, values)
        except Exception:  # some changes are lost, so these slots must be filled anew
            self._free_slots += [self.slots.pop(row) for row in rows if row in self.slots]
            raise

    def _changes(self, sampling: RowSampling) -> dict[int, float]:
        """Returns the values to write for a sequence's first row, by their offset in its slot."""
        changes: dict[int, float] = {}
        if is_new := (sampling, 0) not in self.slots:
            if not all(0 <= token_id < self._width for token_id in sampling.bias):  # CUDA would not notice
                raise IndexError("a biased token is outside the vocabulary")
            self._stream.zero(self._address(sampling, 0), 4 * self._slot_size)
            changes |= sampling.bias
        if window := sampling.penalty_window:
            window.advance(sampling.history)
            repeated = dict.fromkeys(window.ids.tolist(), True) if is_new else window.changes
            changes |= {Adjustment.IS_REPEATED * self._width + token_id: is_in for token_id, is_in in repeated.items()}
            window.changes.clear()
        if penalties := sampling.reply_penalties:
            counted = penalties.counts if is_new else penalties.changed
            changes |= {
                Adjustment.REPLY_PENALTY * self._width + token_id: penalties.of(token_id) for token_id in counted
            }
            penalties.changed.clear()
        return changes

    def _draft_changes(self, sampling: RowSampling, index: int) -> dict[int, float]:
        """Copies the first row's slot for a later row, and returns what the draft tokens before that one change."""
        self._stream.copy(self._address(sampling, index), self._address(sampling, 0), 4 * self._slot_size)
        draft, changes = sampling.draft[:index], dict[int, float]()
        if window := sampling.penalty_window:
            for token_id, is_in in window.changes_after(sampling.history, draft).items():
                changes[Adjustment.IS_REPEATED * self._width + token_id] = is_in
        if penalties := sampling.reply_penalties:
            for token_id, count in Counter(draft).items():
                changes[Adjustment.REPLY_PENALTY * self._width + token_id] = penalties.of(token_id, count)
        return changes

    def _address(self, sampling: RowSampling, index: int) -> int:
        if (sampling, index) not in self.slots:
            self.slots[sampling, index] = self._free_slots.pop()
        return int(self.tensor.data_ptr()) + 4 * self._slot_size * self.slots[sampling, index]

    def _scatter(self, indices: Sequence[int], values: Sequence[float]) -> None:
        binding, bounded = self._session.io_binding(), np.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE)
        self._updates.upload({"indices": np.array(indices, np.int64), "values": bounded.astype(np.float32)}, binding)
        self._memory.bind(binding, self.tensor, "table", "updated", shape=[int(np.prod(self.tensor.shape()))])
        self._session.run_with_iobinding(binding, launch_options())

"""Samples a batch's tokens where its logits are, so that four bytes a token come back to the host."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.runtime.cuda import sampling_graphs
from warmturn_server.runtime.cuda.sampling_graphs import Method, Setting
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.memory import CacheMemory, StagedInputs
from warmturn_server.runtime.providers import launch_options, open_session
from warmturn_server.runtime.row_sampling import PenaltyWindow, RowSampling

# Rows in one run. The graphs hold several copies of their rows, so this bounds their memory.
_CHUNK = 64
_NEUTRAL_SLOT = 0
_LARGEST_BIAS = 1e30


class DeviceSampler:
    """Queues sampling on the compute stream, behind the model that fills `logits`.

    Biases and penalties live in a table on the device. A sequence has a slot there, and each step sends only the
    tokens that entered or left its penalty window.
    """

    def __init__(self, memory: CacheMemory, logits: ort.OrtValue, num_token_ids: int, max_batch: int) -> None:
        self._memory, self._logits, self._width = memory, logits, num_token_ids
        self._stream, self._options = compute_stream(memory.device), launch_options()
        vocab_size = logits.shape()[1]
        graphs: dict[Method | bool, bytes] = {
            **{method: sampling_graphs.sampling_graph(method, num_token_ids) for method in Method},
            **{flag: sampling_graphs.gather_graph(vocab_size, num_token_ids, adjusts=flag) for flag in (False, True)},
        }
        self._sessions = {kind: self._open(graph) for kind, graph in graphs.items()}
        self._bindings: dict[tuple[Method | bool, int], ort.IOBinding] = {}
        self._update_session = self._open(sampling_graphs.update_graph())
        self._updates = StagedInputs(memory)
        self._table = memory.zeros([2 * (max_batch + 1), num_token_ids], FloatType.FP32)
        self._slots: dict[RowSampling, int] = {}
        self._free_slots = list(range(max_batch, _NEUTRAL_SLOT, -1))
        chunk = min(_CHUNK, max_batch)
        self._rows, self._settings, self._token_ids = (
            memory.zeros([chunk, width], FloatType.FP32) for width in (num_token_ids, len(Setting), 1)
        )
        # Each row of a launch takes the next place in a ring, so that the last step's tokens outlast this one's.
        num_places, self._next_place = 4 * max(_CHUNK, max_batch), 0
        self._sampled = memory.zeros([num_places], FloatType.FP32)
        self._host_settings = (
            self._stream.pinned(num_places * len(Setting) * 4).view(np.float32).reshape(num_places, -1)
        )
        self._host_token_ids = self._stream.pinned(num_places * 4).view(np.float32)
        self._feed_session = self._open(sampling_graphs.feed_graph())

    def launch(self, samplings: Mapping[int, RowSampling]) -> Callable[[], dict[int, int]]:
        """Starts sampling these rows of the logits.

        The result, once the stream has got there, gives each row's token. It leaves out those that were not sampled.
        """
        if not samplings:
            return dict
        by_method: dict[Method, list[int]] = {}
        for row, sampling in samplings.items():
            by_method.setdefault(sampling.method, []).append(row)
        ordered = {row: samplings[row] for rows in by_method.values() for row in rows}
        self._update_table([item for item in samplings.values() if item.bias or item.penalty_window])
        end = self._next_place if self._next_place + len(ordered) <= len(self._host_token_ids) else 0
        places, self._next_place = slice(end, end + len(ordered)), end + len(ordered)
        self._host_settings[places] = [
            (
                row,
                self._slots.get(item, _NEUTRAL_SLOT),
                item.place if item.is_ahead else -1,
                item.random,
                *item.settings,
            )
            for row, item in ordered.items()
        ]
        for place, item in enumerate(ordered.values(), end):
            item.place = place
        for method, rows in by_method.items():
            start, end = end, end + len(rows)
            for first in range(start, end, _CHUNK):
                self._launch_chunk(method, slice(first, min(first + _CHUNK, end)))
        token_ids = self._host_token_ids[places]
        self._stream.copy(token_ids.ctypes.data, self._sampled.data_ptr() + 4 * places.start, token_ids.nbytes)
        return lambda: {
            row: int(id_) for row, id_ in zip(ordered, token_ids.tolist(), strict=True) if 0 <= id_ < self._width
        }

    def feed(self, address: int, count: int) -> None:
        """Queues the filling in of `count` input ids on the device. Each negative one is `IN_FLIGHT` less a place."""
        binding = self._feed_session.io_binding()
        self._memory.bind(binding, self._sampled, "sampled")
        for bind, name in ((binding.bind_input, "input_ids"), (binding.bind_output, "fed")):
            bind(name, self._memory.device.value, 0, np.int64, [count], address)
        self._feed_session.run_with_iobinding(binding, self._options)

    def warm_up(self) -> None:
        """Runs every graph at its largest size, so that none needs more memory later."""
        settings = (1.0,) * (len(Setting) - Setting.REPEAT_PENALTY)
        for method in Method:
            for bias in ({}, {0: 1.0}):
                rows = range(self._rows.shape()[0])
                self.launch({row: RowSampling(method, settings, bias, None, 0.5) for row in rows})
                self._stream.wait()

    def _launch_chunk(self, method: Method, span: slice) -> None:
        settings = self._host_settings[span]
        self._stream.copy(self._settings.data_ptr(), settings.ctypes.data, settings.nbytes)
        for kind in (bool(settings[:, Setting.SLOT].any()), method):
            self._sessions[kind].run_with_iobinding(self._binding(kind, len(settings)), self._options)
        self._stream.copy(self._sampled.data_ptr() + 4 * span.start, self._token_ids.data_ptr(), 4 * len(settings))

    def _binding(self, kind: Method | bool, count: int) -> ort.IOBinding:
        if (kind, count) not in self._bindings:
            bind, binding = self._memory.bind, self._sessions[kind].io_binding()
            bind(binding, self._settings, "settings", shape=[count, len(Setting)])
            if isinstance(kind, Method):
                bind(binding, self._rows, "rows", shape=[count, self._width])
                bind(binding, self._token_ids, as_output="token_ids", shape=[count, 1])
            else:
                bind(binding, self._logits, "logits")
                bind(binding, self._rows, as_output="rows", shape=[count, self._width])
                if kind:
                    bind(binding, self._table, "table")
                    bind(binding, self._sampled, "sampled")
            self._bindings[kind, count] = binding
        return self._bindings[kind, count]

    def _update_table(self, samplings: Sequence[RowSampling]) -> None:
        """Gives each sequence a slot, and brings the slot up to date."""
        indices: list[int] = []
        values: list[float] = []
        try:
            self._free_slots_for(samplings)
            for sampling in samplings:
                if window := sampling.penalty_window:
                    window.advance(sampling.history, sampling.is_ahead)
                changes = self._changes(sampling, window)
                indices += changes
                values += changes.values()
            if indices:
                self._scatter(np.array(indices, np.int64), np.clip(values, -_LARGEST_BIAS, _LARGEST_BIAS))
        except Exception:  # some changes are lost, so these slots must be filled anew
            self._free_slots += [self._slots.pop(item) for item in samplings if item in self._slots]
            raise

    def _changes(self, sampling: RowSampling, window: PenaltyWindow | None) -> dict[int, float]:
        """Returns the values to write for one sequence, by their index in the flattened table."""
        is_new = sampling not in self._slots
        if is_new:
            self._slots[sampling] = self._free_slots.pop()
        bias_start = 2 * self._width * self._slots[sampling]
        changes: dict[int, float] = {}
        if is_new:
            if not all(0 <= token_id < self._width for token_id in sampling.bias):  # CUDA would not notice
                raise IndexError("a biased token is outside the vocabulary")
            self._stream.zero(self._table.data_ptr() + 4 * bias_start, 2 * 4 * self._width)
            changes = {bias_start + token_id: bias for token_id, bias in sampling.bias.items()}
        if window:
            seen = dict.fromkeys(window.ids.tolist(), True) if is_new else window.changes
            changes |= {bias_start + self._width + token_id: is_in for token_id, is_in in seen.items()}
            window.changes.clear()
        return changes

    def _free_slots_for(self, samplings: Sequence[RowSampling]) -> None:
        """If slots are short, takes them from the sequences that are not in this batch."""
        if sum(item not in self._slots for item in samplings) > len(self._free_slots):
            self._free_slots += [self._slots.pop(item) for item in self._slots.keys() - samplings]

    def _scatter(self, indices: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        binding = self._update_session.io_binding()
        self._updates.upload({"indices": indices, "values": values.astype(np.float32)}, binding)
        self._memory.bind(binding, self._table, "table", "updated", shape=[int(np.prod(self._table.shape()))])
        self._update_session.run_with_iobinding(binding, self._options)

    def _open(self, graph: bytes) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
        return open_session(graph, self._memory.device, options, stream=self._stream)

"""Samples a batch's tokens and computes log-probabilities where its logits are, so that no row comes to the host."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.runtime.batch import IN_FLIGHT, Rows, StepOutput
from warmturn_server.runtime.cuda import sampling_graphs
from warmturn_server.runtime.cuda.adjustments import NEUTRAL_SLOT, AdjustmentTable
from warmturn_server.runtime.cuda.sampling_graphs import Setting
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.providers import launch_options, open_small_session
from warmturn_server.runtime.row_sampling import Method, RowSampling

# Rows in one run. The graphs hold several copies of their rows, so this bounds their memory.
_CHUNK = 64


class _Stage(Enum):
    """The graphs beside those of the methods."""

    GATHER = auto()
    ADJUST = auto()  # which gathers too
    MASK = auto()
    LOGPROBS = auto()


class DeviceSampler:
    """Queues sampling on the compute stream, behind the model that fills `logits`.

    Its buffers hold one step: the results of the last must have been read before `launch` or `score` is called again.
    """

    def __init__(self, memory: CacheMemory, logits: ort.OrtValue, num_token_ids: int, max_rows: int) -> None:
        """It samples up to `max_rows` at once, and scores as many as `logits` has."""
        self._memory, self._logits, self._width = memory, logits, num_token_ids
        self._stream, self._options = compute_stream(memory.device), launch_options()
        num_rows, vocab_size = logits.shape()
        graphs: dict[Method | _Stage, bytes] = {
            **{method: sampling_graphs.sampling_graph(method, num_token_ids) for method in Method},
            _Stage.GATHER: sampling_graphs.gather_graph(vocab_size, num_token_ids, adjusts=False),
            _Stage.ADJUST: sampling_graphs.gather_graph(vocab_size, num_token_ids, adjusts=True),
            _Stage.MASK: sampling_graphs.mask_graph(num_token_ids),
            _Stage.LOGPROBS: sampling_graphs.logprobs_graph(vocab_size, num_token_ids),
        }
        self._sessions = {
            kind: open_small_session(graph, memory.device, self._stream) for kind, graph in graphs.items()
        }
        self._feed_session = open_small_session(sampling_graphs.feed_graph(), memory.device, self._stream)
        self._bindings: dict[tuple[Method | _Stage, int], ort.IOBinding] = {}
        self._table = AdjustmentTable(memory, num_token_ids, max_rows)
        self.logprobs_width, mask_bytes = sampling_graphs.logprobs_width(num_token_ids), -(-num_token_ids // 8)
        self._chunk = min(_CHUNK, max_rows)
        self._rows, self._settings, self._token_ids, self._wanted, self._logprobs = (
            memory.zeros([self._chunk, width], FloatType.FP32)
            for width in (num_token_ids, len(Setting), 1, 2, self.logprobs_width)
        )
        self._bits = memory.zeros([self._chunk, mask_bytes], FloatType.FP8)
        self._sampled = memory.zeros([max_rows], FloatType.FP32)
        self._host_settings, self._host_token_ids = (self._pinned(max_rows, width) for width in (len(Setting), 1))
        self._host_wanted, self._host_logprobs = (self._pinned(num_rows, width) for width in (2, self.logprobs_width))
        self._host_bits = self._stream.pinned(max_rows * mask_bytes).reshape(max_rows, mask_bytes)

    def launch(self, samplings: Mapping[int, RowSampling]) -> Callable[[], dict[int, StepOutput]]:
        """Starts sampling, from each sequence's first row of the logits on.

        The result, once the stream has got there, gives their outputs by that row.
        """
        if not (samplings := {first: own for first, own in samplings.items() if own.randoms}):
            return dict
        self._table.update(list(samplings.values()))
        groups: dict[tuple[Method, bool], list[tuple[int, RowSampling]]] = {}
        for first, own in samplings.items():
            groups.setdefault((own.method, bool(own.masks)), []).append((first, own))
        end, slots = 0, self._table.slots
        for (method, is_masked), group in groups.items():
            start, settings = end, []
            for first, own in group:
                own.place = end
                for index, random in enumerate(own.randoms):
                    settings.append((first + index, slots.get((own, index), NEUTRAL_SLOT), random, *own.settings))
                    if is_masked:
                        self._host_bits[end] = np.packbits(own.masks[index])
                    end += 1
            self._host_settings[start:end] = settings
            for at in range(start, end, self._chunk):
                self._launch_chunk(method, slice(at, min(at + self._chunk, end)), is_masked)
        self._stream.copy(self._host_token_ids.ctypes.data, self._sampled.data_ptr(), 4 * end)
        places = {first: range(own.place, own.place + len(own.randoms)) for first, own in samplings.items()}
        for own in samplings.values():  # so that a request that leaves its next step before then is not sampled in it
            own.randoms = ()
        logprobs = {
            first: self._host_logprobs[first : first + len(places[first])]
            for first, own in samplings.items()
            if own.wants_logprobs
        }
        self.score({first: [IN_FLIGHT - place for place in places[first]] for first in logprobs})

        def outputs() -> dict[int, StepOutput]:
            values, results = self._host_token_ids[:end, 0].tolist(), {}
            for first, span in places.items():
                token_ids = []
                for place in span:
                    if not 0 <= values[place] < self._width:  # NaN, for a row that could not be sampled
                        break
                    token_ids.append(int(values[place]))
                results[first] = StepOutput(None, token_ids, logprobs[first].copy() if first in logprobs else None)
            return results

        return outputs

    def score(self, token_ids: Mapping[int, Sequence[int]]) -> Rows:
        """Queues the log-probabilities of a token in each row, from each first row on.

        Returns the host's memory that will have them, with a row for each row of the logits.
        """
        wanted = [(row, token_id) for first, own in token_ids.items() for row, token_id in enumerate(own, first)]
        row_bytes = self._host_logprobs[0].nbytes
        for row, token_id in wanted:
            self._host_wanted[row] = row, token_id
        for at in range(0, len(wanted), self._chunk):
            runs = _runs([row for row, _ in wanted[at : at + self._chunk]])
            for offset, first, count in runs:
                self._stream.copy(self._wanted.data_ptr() + 8 * offset, self._host_wanted[first].ctypes.data, 8 * count)
            self._run(_Stage.LOGPROBS, sum(count for *_, count in runs))
            for offset, first, count in runs:
                source = self._logprobs.data_ptr() + offset * row_bytes
                self._stream.copy(self._host_logprobs[first].ctypes.data, source, count * row_bytes)
        return self._host_logprobs

    def feed(self, address: int, count: int) -> None:
        """Queues the filling in of `count` input ids on the device. Each negative one is `IN_FLIGHT` less a place."""
        binding = self._feed_session.io_binding()
        self._memory.bind(binding, self._sampled, "sampled")
        for bind, name in ((binding.bind_input, "input_ids"), (binding.bind_output, "fed")):
            bind(name, self._memory.device.value, 0, np.int64, [count], address)
        self._feed_session.run_with_iobinding(binding, self._options)

    def warm_up(self) -> None:
        """Runs every graph at its largest size, so that none needs more memory later."""
        settings, allows_all = (1.0,) * (len(Setting) - Setting.REPEAT_PENALTY), np.zeros(self._width, np.bool_)
        for method in Method:
            for more in ({}, {"bias": {0: 1.0}, "masks": [allows_all], "wants_logprobs": True}):
                self.launch({row: RowSampling(method, settings, randoms=[0.5], **more) for row in range(self._chunk)})  # type: ignore[arg-type]
                self._stream.wait()

    def _launch_chunk(self, method: Method, span: slice, is_masked: bool) -> None:
        settings, count = self._host_settings[span], span.stop - span.start
        self._stream.copy(self._settings.data_ptr(), settings.ctypes.data, settings.nbytes)
        self._run(_Stage.ADJUST if settings[:, Setting.SLOT].any() else _Stage.GATHER, count)
        if is_masked:
            self._stream.copy(self._bits.data_ptr(), self._host_bits[span].ctypes.data, self._host_bits[span].nbytes)
            self._run(_Stage.MASK, count)
        self._run(method, count)
        self._stream.copy(self._sampled.data_ptr() + 4 * span.start, self._token_ids.data_ptr(), 4 * count)

    def _run(self, kind: Method | _Stage, count: int) -> None:
        session = self._sessions[kind]
        if (kind, count) not in self._bindings:
            binding = self._bindings[kind, count] = session.io_binding()
            whole = {"logits": self._logits, "table": self._table.tensor, "sampled": self._sampled}
            by_row = {"settings": self._settings, "rows": self._rows, "masked": self._rows, "bits": self._bits}
            by_row |= {"token_ids": self._token_ids, "wanted": self._wanted, "logprobs": self._logprobs}
            for role, items in (("as_input", session.get_inputs()), ("as_output", session.get_outputs())):
                for name in (item.name for item in items):
                    tensor = (whole | by_row)[name]
                    shape = tensor.shape() if name in whole else [count, tensor.shape()[1]]
                    self._memory.bind(binding, tensor, **{role: name}, shape=shape)
        session.run_with_iobinding(self._bindings[kind, count], self._options)

    def _pinned(self, num_rows: int, width: int) -> Rows:
        return self._stream.pinned(4 * num_rows * width).view(np.float32).reshape(num_rows, width)


def _runs(rows: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns each run of consecutive rows as its index in `rows`, its first row and its length."""
    starts = [index for index, row in enumerate(rows) if not index or row != rows[index - 1] + 1]
    return [(start, rows[start], end - start) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]

"""Runs decode steps as CUDA graphs. A replay ignores new shapes, pointers and host inputs, so each has fixed ones."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType, Output
from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.ort_model import Inputs, OrtModel

LARGEST_BATCH = 64
_SHORTEST_LENGTH = 512
_ALIGNMENT = 256
_BOUNDS = "attention_metadata"  # on the host, and upper bounds for every replay


@dataclass(frozen=True)
class _Graph:
    id: int
    binding: ort.IOBinding
    inputs: ort.OrtValue  # all of them, so that one copy sets them
    offsets: dict[str, int]


class CudaGraphRunner:
    """Rounds batch sizes and lengths up to powers of two, and captures a graph for each pair."""

    def __init__(self, ort_model: OrtModel, block_size: int, new_binding: Callable[[], ort.IOBinding]) -> None:
        self._ort_model = ort_model
        self._block_size = block_size
        self._new_binding = new_binding
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._outputs: dict[Output, ort.OrtValue] = {
            output: ort_model.memory.zeros([LARGEST_BATCH, width], FloatType.FP32)
            for output, width in ort_model.output_widths.items()
            if output is not Output.HIDDEN_STATES
        }

    def can_run(self, inputs: Inputs, outputs: Iterable[Output]) -> bool:
        """Returns whether a batch has one token for each sequence, and is small enough."""
        count = len(inputs["past_seqlens"])
        return len(inputs["input_ids"]) == count <= LARGEST_BATCH and all(item in self._outputs for item in outputs)

    def run(
        self, inputs: Inputs, outputs: Iterable[Output], while_running: Callable[[], None] | None
    ) -> dict[Output, Rows]:
        """Replays the batch's graph, capturing it first if need be. Returns a row for each sequence."""
        count, memory = len(inputs["input_ids"]), self._ort_model.memory
        size, length = _round_up(count), _round_up(max(int(inputs["past_seqlens"].max()) + 1, _SHORTEST_LENGTH))
        padded = self._pad(inputs, size, length)
        if (size, length) not in self._graphs:
            self._graphs[size, length] = self._prepare(padded, size, length)
        graph = self._graphs[size, length]
        staged = np.zeros(graph.inputs.tensor_size_in_bytes(), np.uint8)
        for name, array in padded.items():
            staged[graph.offsets[name] :][: array.nbytes] = array.reshape(-1).view(np.uint8)
        memory.write(graph.inputs, 0, staged)
        self._ort_model.run(graph.binding, {}, graph.id, while_running)
        results = {}
        for output in outputs:
            data = memory.read(self._outputs[output], 0, count * self._ort_model.output_widths[output] * 4)
            results[output] = np.array(data.view(np.float32)).reshape(count, -1)
        return results

    def _pad(self, inputs: Inputs, size: int, length: int) -> Inputs:
        """Pads the batch with copies of its last sequence, which write the same values to the same cache slots."""
        rows = np.minimum(np.arange(size), len(inputs["input_ids"]) - 1)
        padded = {name: inputs[name][rows] for name in ("input_ids", "position_ids", "past_seqlens") if name in inputs}
        table = np.full((size, length // self._block_size), -1, np.int32)
        width = min(table.shape[1], inputs["block_table"].shape[1])
        table[:, :width] = inputs["block_table"][rows, :width]
        starts = np.arange(size + 1, dtype=np.int32)
        return padded | {
            "block_table": table,
            "cumulative_sequence_length": starts,
            "logit_rows": np.arange(size, dtype=np.int64),
        }

    def _prepare(self, inputs: Inputs, size: int, length: int) -> _Graph:
        ort_model, binding, offsets, end = self._ort_model, self._new_binding(), {}, 0
        for name, array in inputs.items():
            offsets[name], end = end, end + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        buffer = ort_model.memory.zeros([end // 4], FloatType.FP32)
        for name, array in inputs.items():
            binding.bind_input(
                name, ort_model.device.value, 0, array.dtype, array.shape, buffer.data_ptr() + offsets[name]
            )
        if _BOUNDS in ort_model.input_shapes:
            binding.bind_cpu_input(_BOUNDS, np.array([1, length], np.int32))
        for output, tensor in self._outputs.items():
            ort_model.memory.bind(
                binding, tensor, as_output=output.value, shape=[size, ort_model.output_widths[output]]
            )
        return _Graph(len(self._graphs) + 1, binding, buffer, offsets)


def _round_up(number: int) -> int:
    return 1 << (number - 1).bit_length()

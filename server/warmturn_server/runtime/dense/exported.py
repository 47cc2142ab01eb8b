"""Runs another tool's export on the dense layout."""

from collections.abc import Sequence

import numpy as np

from warmturn_server.models.compiled_model import ExportedGraph, Output
from warmturn_server.runtime.batch import Rows, ScheduledTokens
from warmturn_server.runtime.dense.runner import DenseRunner
from warmturn_server.runtime.dense.tensors import AppendedTensor, ConcatenatedTensor, DenseTensor
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel


class ExportRunner(DenseRunner):
    """Adapts the dense layout to an export's inputs, and to exports that take or give one token at a time."""

    def __init__(self, ort_model: OrtModel, kv_bytes: int, export: ExportedGraph) -> None:
        super().__init__(ort_model, kv_bytes, LayerGroup())
        self._export = export
        self._last_row_only: set[Output] = set()  # a graph's shapes do not always tell, so a run does

    def output_at(self, scheduled: ScheduledTokens, rows: Sequence[int]) -> Rows:
        takes_many = not self._export.is_stepwise or (
            "use_cache_branch" in self._export.step_inputs and scheduled.positions.start == 0
        )
        if takes_many and scheduled.output not in self._last_row_only:
            count = len(scheduled.token_ids) - rows[0]
            if len(result := self._run_tokens(scheduled, slice(None), count)) == count:
                return result[np.subtract(rows, rows[0])]
            self._last_row_only.add(scheduled.output)
        # A run ends at each of `rows`.
        results, start = [], 0
        for row in rows:
            while start <= row:
                end = row + 1 if not self._export.is_stepwise or (takes_many and start == 0) else start + 1
                result, start = self._run_tokens(scheduled, slice(start, end), 1), end
            results.append(result)
        return np.concatenate(results)

    def _new_tensor(self, name: str) -> DenseTensor:
        kind = AppendedTensor if self._export.appends_in_place else ConcatenatedTensor
        return kind(self._ort_model, name, *self._export.cache_shapes[name])

    def _run_tokens(self, scheduled: ScheduledTokens, piece: slice, num_rows: int) -> Rows:
        binding, positions = self._new_binding(), scheduled.positions[piece]
        # Most exports give a row for every token. Those that are not wanted stay on the device.
        binding.bind_output(scheduled.output.value, self._ort_model.device.value)
        self._bind_cache(binding, scheduled.cache, positions)
        values = {
            "input_ids": scheduled.token_ids[piece],
            "attention_mask": np.ones(positions.stop),
            "position_ids": positions,
            "num_logits_to_keep": num_rows,
            "use_cache_branch": positions.start > 0,
        }
        inputs = {
            name: np.array(values[name], kind, ndmin=rank) for name, (kind, rank) in self._export.step_inputs.items()
        }
        self._ort_model.run(binding, inputs)
        return self._ort_model.memory.last_rows(
            binding.get_outputs()[0], self._export.output_types[scheduled.output], num_rows
        )

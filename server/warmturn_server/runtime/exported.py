"""Runs another tool's export on the dense layout."""

from collections.abc import Sequence

import numpy as np

from warmturn_server.compiled_model import ExportedGraph
from warmturn_server.runtime.cache import Feed, KvCache, Logits
from warmturn_server.runtime.dense import DenseRunner
from warmturn_server.runtime.dense_tensors import AppendedTensor, ConcatenatedTensor, DenseTensor
from warmturn_server.runtime.session import ModelSession


class ExportRunner(DenseRunner):
    def __init__(self, session: ModelSession, kv_bytes: int, export: ExportedGraph) -> None:
        super().__init__(session, kv_bytes)
        self._export = export

    def logits_at(self, feed: Feed, rows: Sequence[int]) -> Logits:
        """A run ends at each of `rows`, since some exports give only the last token's logits."""
        results, start = [], 0
        for row in rows:
            while start <= row:
                takes_many = not self._export.is_stepwise or (
                    "use_cache_branch" in self._export.step_inputs and feed.positions[start] == 0
                )
                piece = slice(start, row + 1 if takes_many else start + 1)
                logits, start = self._run_tokens(feed.cache, feed.token_ids[piece], feed.positions[piece]), piece.stop
            results.append(logits)
        return np.stack(results)

    def _new_tensor(self, name: str) -> DenseTensor:
        kind = AppendedTensor if self._export.appends_in_place else ConcatenatedTensor
        return kind(self._session, name, *self._export.cache_shapes[name])

    def _run_tokens(self, cache: KvCache, token_ids: Sequence[int], positions: range) -> Logits:
        binding = self._new_binding()
        # Most exports give logits for every token. They stay on the device, but for the last row.
        binding.bind_output("logits", self._session.device.value)
        self._bind_cache(binding, cache, positions)
        values = {
            "input_ids": token_ids,
            "attention_mask": np.ones(positions.stop),
            "position_ids": positions,
            "num_logits_to_keep": 1,
            "use_cache_branch": positions.start > 0,
        }
        inputs = {
            name: np.array(values[name], kind, ndmin=rank) for name, (kind, rank) in self._export.step_inputs.items()
        }
        self._session.run(binding, inputs)
        return self._session.memory.last_row(binding.get_outputs()[0], self._export.logits_type)

"""The paged layout: one pool of blocks per layer, and every sequence in one run."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import KEPT_STATES, Layout, Output
from warmturn_server.runtime.batch import Bytes, Inputs, Rows, ScheduledTokens, SequenceCache
from warmturn_server.runtime.binding import RowsBinding
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.pools import Pools
from warmturn_server.runtime.runner import Runner


class PagedRunner(Runner):
    """Runs a whole batch at once, with PagedAttention over a shared pool of blocks."""

    layout = Layout.PAGED
    shares_blocks = True

    def __init__(self, ort_model: OrtModel, kv_bytes: int, group: LayerGroup, pools: Pools | None = None) -> None:
        """Given another runner's `pools`, it allocates none."""
        block_size = ort_model.model.target.block_size
        super().__init__(ort_model, kv_bytes, group, block_size, ort_model.main_bytes_per_token * block_size)
        shapes = {name: ort_model.input_shapes[name][1:] for name in ort_model.cache_names}
        self.pools = pools or Pools(ort_model.memory, self.num_blocks, shapes, ort_model.kv_type)
        self._bindings: dict[frozenset[Output], RowsBinding] = {}
        self._table: tuple[list[list[int]], NDArray[np.int32]] = [], np.empty((0, 0), np.int32)

    def shrink(self, cache: SequenceCache) -> None:
        """Does nothing, since blocks go back to a pool that stays allocated."""

    def copy_block(self, source: int, target: int) -> None:
        self.pools.copy(source, target)

    def are_finite(self, rows: Bytes) -> bool:
        return self.pools.are_finite(rows)

    def run(self, batch: Sequence[ScheduledTokens]) -> Sequence[Rows]:
        inputs, spans = self._inputs(batch)
        outputs = frozenset([scheduled.output for scheduled in batch])
        if outputs not in self._bindings:
            self._bindings[outputs] = RowsBinding(self._ort_model, self._new_binding(), outputs)
        results = self._bindings[outputs].run(inputs)
        return [results[scheduled.output][span] for scheduled, span in zip(batch, spans, strict=True)]

    def kept_states(self, cache: SequenceCache, positions: range) -> Rows:
        """Returns the hidden states of tokens that a cache has computed, in a model that has a draft head."""
        pool, size, dtype, parts = self.pools.tensors[KEPT_STATES], self.block_size, self.kv_type.dtype, []
        row_bytes = pool.shape()[-1] * dtype.itemsize
        for first in range(positions.start - positions.start % size, positions.stop, size):
            start, stop = max(first, positions.start), min(first + size, positions.stop)
            row = cache.blocks[first // size] * size + start - first
            parts.append(self._ort_model.memory.read(pool, row * row_bytes, (stop - start) * row_bytes))
        return np.concatenate(parts).view(dtype).astype(np.float32).reshape(len(positions), -1)

    def _inputs(self, batch: Sequence[ScheduledTokens], table_width: int = 0) -> tuple[Inputs, list[slice]]:
        """Returns the graph's inputs, and the span of output rows that belongs to each sequence."""
        starts, past, spans = [0], [], []
        rows: list[int] = []
        for scheduled in batch:
            starts.append(end := starts[-1] + len(scheduled.token_ids))
            past.append(scheduled.cache.length)
            spans.append(slice(len(rows), len(rows) + scheduled.num_rows))
            rows += range(end - scheduled.num_rows, end)
        width = table_width or max([len(scheduled.cache.blocks) for scheduled in batch])
        inputs = self._token_inputs(batch, width)
        inputs["logit_rows"] = np.array(rows or [0], np.int64)  # not every kernel takes an empty batch
        inputs["cumulative_sequence_length"] = np.array(starts, np.int32)
        inputs["past_seqlens"] = np.array(past, np.int32)
        inputs["block_table"] = self._block_table(batch, width)
        if KEPT_STATES in self._ort_model.input_shapes:
            size = self.block_size
            places = [(item.cache.blocks[at // size], at % size) for item in batch for at in item.positions]
            inputs["kept_places"], inputs["kept_rows"] = np.array(places, np.int64), np.arange(len(places))
        return inputs, spans

    def _block_table(self, batch: Sequence[ScheduledTokens], width: int) -> NDArray[np.int32]:
        """Returns each sequence's blocks, padded with -1. Most steps have the same as the step before."""
        rows, (last_rows, table) = [scheduled.cache.blocks for scheduled in batch], self._table
        if rows != last_rows or table.shape[1] != width:
            table = np.full((len(rows), width), -1, np.int32)
            for table_row, blocks in zip(table, rows, strict=True):
                table_row[: len(blocks)] = blocks[:width]
            self._table = list(map(list, rows)), table
        return table

    @property
    def saved_block_bytes(self) -> int:
        return self.pools.row_bytes

    def _read(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        self.pools.read_into(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)
        if filled := positions.stop % self.block_size:
            self.pools.zero_tokens_from(filled, rows[-1])

    def _write(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        self.pools.write(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)

    def _new_binding(self) -> ort.IOBinding:
        binding = super()._new_binding()
        self.pools.bind(binding, self._ort_model.input_shapes, self._ort_model.output_names)
        return binding

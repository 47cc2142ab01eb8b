"""The paged layout: one pool of blocks per layer, and every sequence in one run."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device, Layout, Output
from warmturn_server.runtime.batch import Bytes, Rows, ScheduledTokens, SequenceCache
from warmturn_server.runtime.binding import RowsBinding
from warmturn_server.runtime.cuda_graphs import CudaGraphRunner
from warmturn_server.runtime.ort_model import Inputs, OrtModel
from warmturn_server.runtime.pools import Pools
from warmturn_server.runtime.runner import Runner


class PagedRunner(Runner):
    """Runs a whole batch at once, with PagedAttention over a shared pool of blocks."""

    layout = Layout.PAGED
    shares_blocks = True

    def __init__(self, ort_model: OrtModel, kv_bytes: int) -> None:
        block_size = ort_model.model.target.block_size
        super().__init__(ort_model, kv_bytes, block_size, ort_model.bytes_per_token * block_size)
        shapes = {name: ort_model.input_shapes[name][1:] for name in ort_model.cache_names}
        self._pools = Pools(ort_model.memory, self.num_blocks, shapes, ort_model.kv_type)
        self._bindings: dict[frozenset[Output], RowsBinding] = {}
        captures = ort_model.gpu_options.cuda_graphs
        self._cuda_graphs = CudaGraphRunner(ort_model, block_size, self._new_binding) if captures else None

    def shrink(self, cache: SequenceCache) -> None:
        """Does nothing, since blocks go back to a pool that stays allocated."""

    def copy_block(self, source: int, target: int) -> None:
        self._pools.copy(source, target)

    def run(self, batch: Sequence[ScheduledTokens], while_running: Callable[[], None] | None = None) -> list[Rows]:
        inputs, spans = self._inputs(batch)
        outputs = frozenset([scheduled.output for scheduled in batch])
        if self._cuda_graphs and spans[-1].stop == len(batch) and self._cuda_graphs.can_run(inputs, outputs):
            results = self._cuda_graphs.run(inputs, outputs, while_running)
        else:
            if outputs not in self._bindings:
                self._bindings[outputs] = RowsBinding(self._ort_model, self._new_binding(), outputs)
            results = self._bindings[outputs].run(inputs, while_running)
        return [results[scheduled.output][span] for scheduled, span in zip(batch, spans, strict=True)]

    def _inputs(self, batch: Sequence[ScheduledTokens]) -> tuple[Inputs, list[slice]]:
        """Returns the graph's inputs, and the span of output rows that belongs to each sequence."""
        width = max([len(scheduled.cache.blocks) for scheduled in batch])
        starts, past, table, spans = [0], [], [], []
        rows: list[int] = []
        for scheduled in batch:
            starts.append(end := starts[-1] + len(scheduled.token_ids))
            past.append(len(scheduled.cache.token_ids))
            table += scheduled.cache.blocks + [-1] * (width - len(scheduled.cache.blocks))
            spans.append(slice(len(rows), len(rows) + scheduled.num_rows))
            rows += range(end - scheduled.num_rows, end)
        inputs = self._token_inputs(batch)
        inputs["logit_rows"] = np.array(rows or [0], np.int64)  # not every kernel takes an empty batch
        inputs["cumulative_sequence_length"] = np.array(starts, np.int32)
        inputs["past_seqlens"] = np.array(past, np.int32)
        inputs["block_table"] = np.array(table, np.int32).reshape(len(batch), width)
        if "attention_metadata" in self._ort_model.input_shapes:
            fresh = np.diff(starts)
            inputs["attention_metadata"] = np.array([fresh.max(), (fresh + past).max()], np.int32)
        return inputs, spans

    @property
    def saved_block_bytes(self) -> int:
        return self._pools.row_bytes

    def _read(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        self._pools.read_into(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)
        if filled := positions.stop % self.block_size:
            for name, (tensor, part) in zip(self._pools.tensors, self._pools.parts(rows[-1:]), strict=True):
                token_axis = 0 if self._ort_model.device is Device.CUDA else 2 if name.endswith(".key") else 1
                np.moveaxis(part[0].reshape(*tensor.shape()[1:], -1), token_axis, 0)[filled:] = 0

    def _write(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        self._pools.write(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)

    def _new_binding(self) -> ort.IOBinding:
        binding = super()._new_binding()
        for name, pool in self._pools.tensors.items():
            self._ort_model.memory.bind(binding, pool, name)
        return binding

"""The paged layout: one pool of blocks per layer, and every sequence in one run."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.kv_cache.snapshot import Bytes
from warmturn_server.models.compiled_model import Device, Layout, Output
from warmturn_server.runtime.batch import Feed, KvCache, Rows
from warmturn_server.runtime.binding import RowsBinding
from warmturn_server.runtime.cuda_graphs import CapturedSteps
from warmturn_server.runtime.ort_model import Inputs, ModelSession
from warmturn_server.runtime.pools import Pools
from warmturn_server.runtime.runner import Runner


class PagedRunner(Runner):
    layout = Layout.PAGED
    shares_blocks = True

    def __init__(self, session: ModelSession, kv_bytes: int) -> None:
        block_size = session.model.target.block_size
        super().__init__(session, kv_bytes, block_size, session.bytes_per_token * block_size)
        shapes = {name: session.input_shapes[name][1:] for name in session.cache_names}
        self._pools = Pools(session.memory, self.num_blocks, shapes, session.kv_type)
        self._bindings: dict[frozenset[Output], RowsBinding] = {}
        captures = session.shortcuts.captures_graphs
        self._captured = CapturedSteps(session, block_size, self._new_binding) if captures else None

    def shrink(self, cache: KvCache) -> None:
        """The pool outlives its users."""

    def copy_block(self, source: int, target: int) -> None:
        self._pools.copy(source, target)

    def run(self, feeds: Sequence[Feed]) -> list[Rows]:
        inputs, spans = self._inputs(feeds)
        outputs = frozenset([feed.output for feed in feeds])
        if self._captured and spans[-1].stop == len(feeds) and self._captured.can_run(inputs, outputs):
            results = self._captured.run(inputs, outputs)
        else:
            if outputs not in self._bindings:
                self._bindings[outputs] = RowsBinding(self._session, self._new_binding(), outputs)
            results = self._bindings[outputs].run(inputs)
        return [results[feed.output][span] for feed, span in zip(feeds, spans, strict=True)]

    def _inputs(self, feeds: Sequence[Feed]) -> tuple[Inputs, list[slice]]:
        """Also gives each feed's rows of the output."""
        width = max([len(feed.cache.blocks) for feed in feeds])
        starts, past, table, spans = [0], [], [], []
        rows: list[int] = []
        for feed in feeds:
            starts.append(end := starts[-1] + len(feed.token_ids))
            past.append(len(feed.cache.token_ids))
            table += feed.cache.blocks + [-1] * (width - len(feed.cache.blocks))
            spans.append(slice(len(rows), len(rows) + feed.num_rows))
            rows += range(end - feed.num_rows, end)
        inputs = self._token_inputs(feeds)
        inputs["logit_rows"] = np.array(rows or [0], np.int64)  # not every kernel takes an empty batch
        inputs["cumulative_sequence_length"] = np.array(starts, np.int32)
        inputs["past_seqlens"] = np.array(past, np.int32)
        inputs["block_table"] = np.array(table, np.int32).reshape(len(feeds), width)
        if "attention_metadata" in self._session.input_shapes:
            fresh = np.diff(starts)
            inputs["attention_metadata"] = np.array([fresh.max(), (fresh + past).max()], np.int32)
        return inputs, spans

    def _saved_block_bytes(self) -> int:
        return self._pools.row_bytes

    def _read(self, cache: KvCache, positions: range, rows: Bytes) -> None:
        self._pools.read_into(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)
        if filled := positions.stop % self.block_size:
            for name, (tensor, part) in zip(self._pools.tensors, self._pools.parts(rows[-1:]), strict=True):
                token_axis = 0 if self._session.device is Device.CUDA else 2 if name.endswith(".key") else 1
                np.moveaxis(part[0].reshape(*tensor.shape()[1:], -1), token_axis, 0)[filled:] = 0

    def _write(self, cache: KvCache, positions: range, rows: Bytes) -> None:
        self._pools.write(cache.blocks[positions.start // self.block_size :][: len(rows)], rows)

    def _new_binding(self) -> ort.IOBinding:
        binding = super()._new_binding()
        for name, pool in self._pools.tensors.items():
            self._session.memory.bind(binding, pool, name)
        return binding

"""The paged layout: one pool of blocks per layer, and every sequence in one run."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnxruntime as ort

from warmturn_server.compiled_model import Device, Layout, Output
from warmturn_server.runtime.cache import Feed, KvCache, Rows
from warmturn_server.runtime.captured import CapturedSteps
from warmturn_server.runtime.pools import Pools
from warmturn_server.runtime.runner import Runner
from warmturn_server.runtime.session import Inputs, ModelSession
from warmturn_server.runtime.snapshot import Bytes


class PagedRunner(Runner):
    layout = Layout.PAGED
    shares_blocks = True

    def __init__(self, session: ModelSession, kv_bytes: int) -> None:
        block_size = session.model.target.block_size
        super().__init__(session, kv_bytes, block_size, session.bytes_per_token * block_size)
        shapes = {name: session.input_shapes[name][1:] for name in session.cache_names}
        self._pools = Pools(session.memory, self.num_blocks, shapes, session.kv_type)
        self._bindings: dict[frozenset[Output], ort.IOBinding] = {}
        captures = session.shortcuts.captures_graphs
        self._captured = CapturedSteps(session, block_size, self._new_binding) if captures else None

    def shrink(self, cache: KvCache) -> None:
        """The pool outlives its users."""

    def copy_block(self, source: int, target: int) -> None:
        self._pools.copy(source, target)

    def run(self, feeds: Sequence[Feed]) -> list[Rows]:
        fresh = [len(feed.token_ids) for feed in feeds]
        past = [len(feed.cache.token_ids) for feed in feeds]
        starts = [0, *accumulate(fresh)]
        rows = [start + row for start, feed in zip(starts, feeds, strict=False) for row in feed.rows]
        table = np.full((len(feeds), max(len(feed.cache.blocks) for feed in feeds)), -1, np.int32)
        for row, feed in zip(table, feeds, strict=True):
            row[: len(feed.cache.blocks)] = feed.cache.blocks
        inputs: Inputs = {
            **self._token_inputs(feeds),
            "logit_rows": np.array(rows or [0], np.int64),  # not every kernel takes an empty batch
            "cumulative_sequence_length": np.array(starts, np.int32),
            "past_seqlens": np.array(past, np.int32),
            "block_table": table,
        }
        if "attention_metadata" in self._session.input_shapes:
            inputs["attention_metadata"] = np.array([max(fresh), np.add(past, fresh).max()], np.int32)
        outputs = frozenset(feed.output for feed in feeds)
        if self._captured and len(rows) == len(feeds) and self._captured.can_run(inputs, outputs):
            results = self._captured.run(inputs, outputs)
        else:
            # An output cannot be unbound alone, so each set of them has its own binding.
            if outputs not in self._bindings:
                self._bindings[outputs] = self._new_binding()
            results = self._session.run_for_rows(self._bindings[outputs], inputs, outputs)
        ends = accumulate(feed.num_rows for feed in feeds)
        return [results[feed.output][end - feed.num_rows : end] for feed, end in zip(feeds, ends, strict=True)]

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

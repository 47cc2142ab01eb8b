"""The paged layout: one pool of blocks per layer, and every sequence in one run."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.runner import Feed, KvCache, Logits, blocks_in_budget
from warmturn_server.runtime.session import ModelSession


class PagedRunner:
    def __init__(self, session: ModelSession, kv_bytes: int) -> None:
        self._session = session
        self.block_size = session.model.target.block_size
        self.num_blocks = blocks_in_budget(kv_bytes, session.kv_bytes_per_token * self.block_size)
        self._pools = {name: session.new_cache_tensor(name, self.num_blocks) for name in session.cache_names}
        self._binding = session.binding()
        for name, pool in self._pools.items():
            session.memory.bind(self._binding, pool, name)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def shrink(self, cache: KvCache) -> None:
        """The pool outlives its users."""

    def run(self, feeds: Sequence[Feed]) -> Logits:
        fresh = [len(feed.token_ids) for feed in feeds]
        past = [len(feed.cache.token_ids) for feed in feeds]
        ends = list(accumulate(fresh))
        rows = [end - 1 for end, feed in zip(ends, feeds, strict=True) if feed.wants_logits]
        table = np.full((len(feeds), max(len(feed.cache.blocks) for feed in feeds)), -1, np.int32)
        for row, feed in zip(table, feeds, strict=True):
            row[: len(feed.cache.blocks)] = feed.cache.blocks
        inputs: dict[str, NDArray[Any]] = {
            "input_ids": np.array([token for feed in feeds for token in feed.token_ids], np.int64),
            "logit_rows": np.array(rows or [0], np.int64),  # not every kernel takes an empty batch
            "cumulative_sequence_length": np.array([0, *ends], np.int32),
            "past_seqlens": np.array(past, np.int32),
            "block_table": table,
        }
        if "attention_metadata" in self._session.input_shapes:
            inputs["attention_metadata"] = np.array([max(fresh), np.add(past, fresh).max()], np.int32)
        return self._session.run(self._binding, inputs)[: len(rows)]

"""The dense layout: each sequence has its own tensors, grown by doubling, and its own run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.runtime.runner import Feed, KvCache, Logits, blocks_in_budget
from warmturn_server.runtime.session import ModelSession


@dataclass
class _Storage:
    binding: ort.IOBinding
    tensors: dict[str, ort.OrtValue] = field(default_factory=dict)
    capacity: int | None = None  # None while the tensors differ


class DenseRunner:
    """Blocks are only units of the budget here: a cache's tensors are as large as the blocks that it owns."""

    block_size = 16

    def __init__(self, session: ModelSession, kv_bytes: int) -> None:
        self._session = session
        self._memory = session.memory
        block_bytes = session.kv_bytes_per_token * self.block_size
        # While a cache is resized, one of its tensors exists twice.
        self.num_blocks = blocks_in_budget(kv_bytes, block_bytes + block_bytes // len(session.cache_names))
        self._most_blocks = min(self.num_blocks, -(-session.model.shape.context_length // self.block_size))
        self._storage: dict[KvCache, _Storage] = {}

    def blocks_for(self, num_tokens: int) -> int:
        needed = -(-num_tokens // self.block_size)
        doubled = 1 << (needed - 1).bit_length() if needed else 0
        return max(needed, min(doubled, self._most_blocks))

    def shrink(self, cache: KvCache) -> None:
        if cache in self._storage and cache.blocks:
            self._fit(cache)
        elif cache in self._storage:
            del self._storage[cache]
            self._memory.return_unused()

    def run(self, feeds: Sequence[Feed]) -> Logits:
        rows = [self._run_one(feed) for feed in feeds]
        return np.concatenate(rows)[[feed.wants_logits for feed in feeds]]

    def _run_one(self, feed: Feed) -> Logits:
        total = len(feed.cache.token_ids) + len(feed.token_ids)
        if total > len(feed.cache.blocks) * self.block_size:  # on CUDA the write would go unnoticed
            raise ValueError(f"{total} tokens do not fit in a cache of {len(feed.cache.blocks)} blocks")
        binding = self._fit(feed.cache).binding
        inputs: dict[str, NDArray[Any]] = {
            "input_ids": np.array(feed.token_ids, np.int64),
            "logit_rows": np.array([len(feed.token_ids) - 1], np.int64),
            "seqlens_k": np.array([total - 1], np.int32),
            "total_sequence_length": np.array([total], np.int32),
        }
        return self._session.run(binding, inputs)

    def _fit(self, cache: KvCache) -> _Storage:
        if cache not in self._storage:
            self._storage[cache] = _Storage(self._session.binding())
        storage, capacity = self._storage[cache], len(cache.blocks) * self.block_size
        if storage.capacity != capacity:
            storage.capacity = None
            for name in self._session.cache_names:
                tensor = self._session.new_cache_tensor(name, capacity)
                if name in storage.tensors:
                    self._memory.copy_tokens(storage.tensors[name], tensor, len(cache.token_ids))
                storage.tensors[name] = tensor
                self._memory.return_unused()
                # With past and present in one buffer, the kernel appends instead of copying.
                self._memory.bind(storage.binding, tensor, name, name.replace("past_key_values", "present"))
            storage.capacity = capacity
        return storage

"""The dense layout: each sequence has its own tensors, grown by doubling, and its own run."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Layout
from warmturn_server.runtime.batch import Bytes, Inputs, Rows, ScheduledTokens, SequenceCache
from warmturn_server.runtime.binding import RowsBinding
from warmturn_server.runtime.dense.tensors import AppendedTensor, DenseTensor
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.runner import Runner

_BLOCK_SIZE = 16


class DenseRunner(Runner):
    """Runs one sequence at a time. Blocks only measure the budget: a cache's tensors are as large as its blocks."""

    layout = Layout.DENSE
    shares_blocks = False

    def __init__(self, ort_model: OrtModel, kv_bytes: int, group: LayerGroup) -> None:
        block_bytes = ort_model.main_bytes_per_token * _BLOCK_SIZE
        spare = block_bytes // len(ort_model.cache_names)  # while a cache is resized, one of its tensors exists twice
        super().__init__(ort_model, kv_bytes, group, _BLOCK_SIZE, block_bytes + spare)
        self._most_blocks = min(self.num_blocks, -(-ort_model.model.shape.context_length // _BLOCK_SIZE))
        self._tensors: dict[SequenceCache, list[DenseTensor]] = {}

    def blocks_for(self, num_tokens: int) -> int:
        needed = super().blocks_for(num_tokens)
        doubled = 1 << (needed - 1).bit_length() if needed else 0
        return max(needed, min(doubled, self._most_blocks))

    def borrow(self, cache: SequenceCache, source: SequenceCache, length: int) -> None:
        for tensor, original in zip(self._fit(cache, 0), self._fit(source, len(source.token_ids)), strict=True):
            tensor.copy_from(original, length)
        super().borrow(cache, source, length)

    def shrink(self, cache: SequenceCache) -> None:
        if cache in self._tensors and cache.blocks:
            self._fit(cache, len(cache.token_ids))
        elif cache in self._tensors:
            del self._tensors[cache]
            self._ort_model.memory.return_unused()

    def run(self, batch: Sequence[ScheduledTokens]) -> Sequence[Rows]:
        for scheduled in batch:
            if (total := scheduled.positions.stop) > len(scheduled.cache.blocks) * _BLOCK_SIZE:  # CUDA would not notice
                raise ValueError(f"{total} tokens do not fit in a cache of {len(scheduled.cache.blocks)} blocks")
        return [
            self.output_at(scheduled, scheduled.rows or [len(scheduled.token_ids) - 1])[: scheduled.num_rows]
            for scheduled in batch
        ]

    def output_at(self, scheduled: ScheduledTokens, rows: Sequence[int]) -> Rows:
        """Runs one sequence, and returns the output for its tokens at `rows`, which end with its last token."""
        binding = self._new_binding()
        self._bind_cache(binding, scheduled.cache, scheduled.positions)
        inputs: Inputs = {
            **self._token_inputs([scheduled]),
            "logit_rows": np.array(rows, np.int64),
            "seqlens_k": np.array([scheduled.positions[-1]], np.int32),
            "total_sequence_length": np.array([scheduled.positions.stop], np.int32),
        }
        return RowsBinding(self._ort_model, binding, [scheduled.output]).run(inputs)[scheduled.output]

    @property
    def saved_block_bytes(self) -> int:
        return sum(self._new_tensor(name).bytes_per_token for name in self._ort_model.cache_names) * _BLOCK_SIZE

    def _read(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        for tensor, part in _parts(self._fit(cache, len(cache.token_ids)), rows):
            tensor.read(positions, part)

    def _write(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        for tensor, part in _parts(self._fit(cache, len(cache.token_ids)), rows):
            tensor.write(positions, part)

    def _new_tensor(self, name: str) -> DenseTensor:
        _, heads, _, head_size = self._ort_model.input_shapes[name]
        return AppendedTensor(self._ort_model, name, heads, head_size)

    def _bind_cache(self, binding: ort.IOBinding, cache: SequenceCache, positions: range) -> None:
        for tensor in self._fit(cache, positions.start):
            tensor.bind(binding, positions)

    def _fit(self, cache: SequenceCache, length: int) -> list[DenseTensor]:
        if cache not in self._tensors:
            self._tensors[cache] = [self._new_tensor(name) for name in self._ort_model.cache_names]
        for tensor in self._tensors[cache]:
            tensor.fit(length, len(cache.blocks) * _BLOCK_SIZE)
        return self._tensors[cache]


def _parts(tensors: Sequence[DenseTensor], rows: Bytes) -> Iterator[tuple[DenseTensor, Bytes]]:
    """Yields each tensor with its columns of `rows`, as [blocks, heads, bytes]."""
    start = 0
    for tensor in tensors:
        end = start + tensor.bytes_per_token * _BLOCK_SIZE
        yield tensor, rows[:, start:end].reshape(len(rows), tensor.heads, -1)
        start = end

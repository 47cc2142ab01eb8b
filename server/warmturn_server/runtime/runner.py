"""The interface that the engine runs a model through, and what the KV layouts have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import onnxruntime as ort

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import Layout
from warmturn_server.runtime.batch import (
    Bytes,
    Collect,
    Inputs,
    Rows,
    ScheduledTokens,
    SequenceCache,
    StepOutput,
    StepResult,
)
from warmturn_server.runtime.cuda.streams import CudaError, compute_stream
from warmturn_server.runtime.image_inputs import image_inputs
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel


class Runner(ABC):
    """Runs batches, and owns the device memory of their caches. The cache manager decides who gets which block."""

    layout: Layout
    shares_blocks: bool  # or else a borrowed prefix is a copy
    is_asynchronous = False  # the device runs while the host works, and samples the rows that have `sampling`
    _is_trial = False  # the sequences of this run are made up

    def __init__(
        self, ort_model: OrtModel, kv_bytes: int, group: LayerGroup, block_size: int, block_bytes: int
    ) -> None:
        self._ort_model = ort_model
        self.output_widths = ort_model.output_widths
        self.adapters = ort_model.adapters
        self.sees_whole_images = "last_visible" in ort_model.input_shapes  # so no step may end inside one
        self.context_length = ort_model.model.shape.context_length
        self.block_size = block_size
        self.block_bytes = block_bytes  # of the budget
        self.group = group
        group_bytes = group.num_rows * group.row_bytes
        self.num_blocks = min(group.most_tokens // block_size, (kv_bytes - group_bytes) // block_bytes)
        if self.num_blocks < 1:
            least = block_bytes + group_bytes + group.row_bytes
            raise StartupError(f"--kv-memory of {kv_bytes} bytes is less than this model's smallest cache, of {least}")
        self.capacity = self.num_blocks * block_size  # tokens
        self.max_length = min(self.capacity, self.context_length)  # of one sequence
        self.budget_bytes = self.num_blocks * block_bytes + group_bytes
        self.kv_type = ort_model.kv_type
        # Saved caches can be exchanged only between runners with the same signature.
        parts = ort_model.model.fingerprint, ort_model.device, self.layout, self.kv_type, block_size
        self.signature = "/".join(map(str, parts))

    @property
    def run_seconds(self) -> float:
        """The total time spent inside ONNX Runtime."""
        return self._ort_model.run_seconds

    def blocks_for(self, num_tokens: int) -> int:
        """Returns how many blocks a cache of this length must own."""
        return -(-num_tokens // self.block_size)

    def truncate(self, cache: SequenceCache, length: int) -> None:
        """Drops the tokens from `length` on, and earlier ones too if the model cannot resume there."""
        del cache.token_ids[length:]
        self.group.rewind(cache)

    def borrow(self, cache: SequenceCache, source: SequenceCache, length: int) -> None:
        """Gives an empty cache a resumable prefix of `source`. If blocks are shared, it already owns the right ones."""
        cache.token_ids = source.token_ids[:length]
        self.group.borrow(cache, source)

    def copy_block(self, source: int, target: int) -> None:
        """Copies one block to another. Only a layout that shares blocks has it."""
        raise NotImplementedError

    def probe(self, free_blocks: Sequence[int]) -> None:
        """Runs two tokens in blocks that no cache owns, and raises if the model cannot."""
        with self.scratch_cache(free_blocks, 2) as cache:
            for _ in range(2):  # with no past, and with one
                self.run([ScheduledTokens(cache, [0], num_rows=1)])
                cache.token_ids.append(0)

    @contextmanager
    def scratch_cache(self, free_blocks: Sequence[int], num_tokens: int) -> Iterator[SequenceCache]:
        """Lends an empty cache for a trial run, in blocks that no cache owns."""
        cache = SequenceCache(blocks=list(free_blocks[-self.blocks_for(num_tokens) :]))
        try:
            yield cache
        finally:
            self.truncate(cache, 0)
            cache.blocks.clear()
            self.shrink(cache)

    def read(self, cache: SequenceCache, positions: range, rows: Bytes) -> dict[int, Bytes]:
        """Copies the blocks at `positions` into `rows`, and returns the other group's rows among them by key."""
        self._read(cache, positions, rows)
        return self.group.save(cache, positions)

    def write(self, cache: SequenceCache, positions: range, rows: Bytes, states: Mapping[int, Bytes]) -> None:
        """Copies what `read` gave into blocks that the cache owns. The caller then extends `cache.token_ids`."""
        self._write(cache, positions, rows)
        self.group.load(cache, states, positions)

    def are_finite(self, rows: Bytes) -> bool:
        """Returns whether blocks that `read` gave hold no NaN or infinity. Any thread may call it."""
        return bool(np.isfinite(rows.view(self.kv_type.dtype)).all())

    @abstractmethod
    def shrink(self, cache: SequenceCache) -> None:
        """Frees the memory of blocks that `cache` no longer owns."""

    @abstractmethod
    def run(self, batch: Sequence[ScheduledTokens]) -> Sequence[Rows]:
        """Runs the model, and returns the wanted rows of each sequence.

        The caller extends `cache.token_ids` afterwards, so a failed run can be repeated.
        """

    def launch(self, batch: Sequence[ScheduledTokens]) -> Collect:
        """Starts a step. A CPU does all of it here, and a GPU returns at once, even with the last step running."""
        started_at = time.monotonic()
        result = StepResult(list(map(StepOutput, self.run(batch))), time.monotonic() - started_at)
        return lambda: result

    def sample(self) -> None:  # noqa: B027
        """Has a GPU sample the step that was launched last. Until then, that step's `RowSampling`s may change.

        So the model can run on tokens that the host has not seen, while penalties and grammars have seen them all.
        """

    def wait(self) -> None:
        """Blocks until the launched steps have run, or failed."""
        with suppress(CudaError):  # `Collect` reports it
            compute_stream(self._ort_model.device).wait()

    @property
    @abstractmethod
    def saved_block_bytes(self) -> int:
        """The size of one block, with all its layers, once it is copied off the device."""

    @abstractmethod
    def _read(self, cache: SequenceCache, positions: range, rows: Bytes) -> None:
        """Copies out `positions`, which start a block. Zeroes the last block's tail, which may hold others' tokens."""

    @abstractmethod
    def _write(self, cache: SequenceCache, positions: range, rows: Bytes) -> None: ...

    def _new_binding(self) -> ort.IOBinding:
        binding = self._ort_model.binding()
        if self.group.pools:
            self.group.pools.bind(binding, self._ort_model.input_shapes, self._ort_model.output_names)
        return binding

    def _token_inputs(self, batch: Sequence[ScheduledTokens], table_width: int = 0) -> Inputs:
        """Returns the inputs of our own graphs that do not depend on the layout."""
        inputs = self.group.inputs(batch, table_width, is_trial=self._is_trial)
        inputs["input_ids"] = np.array([token for scheduled in batch for token in scheduled.token_ids], np.int64)
        if "position_ids" in self._ort_model.input_shapes:
            inputs["position_ids"] = np.array(
                [position for scheduled in batch for position in scheduled.positions], np.int64
            )
        inputs |= image_inputs(
            batch, inputs["input_ids"], self._ort_model.input_shapes, self._ort_model.model.shape.images
        )
        return inputs | self.adapters.inputs(batch) if self.adapters else inputs

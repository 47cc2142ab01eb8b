"""The one interface over the KV layouts, and what they have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnxruntime as ort

from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.snapshot import Bytes, Snapshot, SnapshotFormat
from warmturn_server.models.compiled_model import Layout
from warmturn_server.runtime import conv_states
from warmturn_server.runtime.batch import Feed, KvCache, Rows
from warmturn_server.runtime.ort_model import Inputs, ModelSession


class Runner(ABC):
    layout: Layout
    shares_blocks: bool  # or else a borrowed prefix is a copy

    def __init__(self, session: ModelSession, kv_bytes: int, block_size: int, block_bytes: int) -> None:
        self._session = session
        self.output_widths = session.output_widths
        self.context_length = session.model.shape.context_length
        self.block_size = block_size
        self.block_bytes = block_bytes  # of the budget
        self.num_blocks = kv_bytes // block_bytes
        self.capacity = self.num_blocks * block_size  # tokens
        has_states = session.model.shape.state_size > 0
        fewest_tokens = conv_states.SMALLEST_CAPACITY if has_states else 1
        if self.capacity < fewest_tokens:
            least = -(-fewest_tokens // block_size) * block_bytes
            raise StartupError(f"--kv-memory of {kv_bytes} bytes is less than this model's smallest cache, of {least}")
        self._states = conv_states.ConvStates(session, self.capacity) if has_states else None
        self.max_caches = self._states.max_caches if self._states else self.num_blocks

    @property
    def run_seconds(self) -> float:
        """In all, inside ONNX Runtime."""
        return self._session.run_seconds

    def call_before_runs(self, callback: Callable[[], None]) -> None:
        """At the last moment before a run gives up the interpreter's lock."""
        self._session.before_run = callback

    @cached_property
    def snapshot_format(self) -> SnapshotFormat:
        session, block_bytes = self._session, self._saved_block_bytes()
        parts = session.model.fingerprint, session.device, self.layout, session.kv_type, self.block_size
        signature, state_bytes = "/".join(map(str, parts)), self._states.state_bytes if self._states else 0
        return SnapshotFormat(signature, self.block_size, block_bytes, session.kv_type, state_bytes, session.state_type)

    def blocks_for(self, num_tokens: int) -> int:
        """How many blocks a cache of this length must own."""
        return -(-num_tokens // self.block_size)

    def resumable(self, cache: KvCache, length: int) -> int:
        """The longest prefix, up to `length`, that the model can go on from."""
        return self._states.resumable(cache, length) if self._states else length

    def resumable_in(self, snapshot: Snapshot, length: int) -> int:
        return max((at for at in snapshot.states if at <= length), default=0) if self._states else length

    def truncate(self, cache: KvCache, length: int) -> None:
        """Drops the tokens from `length` on, and earlier ones too if the model cannot resume there."""
        del cache.token_ids[length:]
        if self._states:
            self._states.rewind(cache)

    def borrow(self, cache: KvCache, lender: KvCache, length: int) -> None:
        """Gives a resumable prefix to a cache with no tokens. Where blocks are shared, it has the lender's already."""
        cache.token_ids = lender.token_ids[:length]
        if self._states:
            self._states.borrow(cache, lender)

    def copy_block(self, source: int, target: int) -> None:
        """Only where blocks are shared."""
        raise NotImplementedError

    def begin_snapshot(self, cache: KvCache) -> Snapshot:
        shape = -(-len(cache.token_ids) // self.block_size), self.snapshot_format.block_bytes
        return Snapshot(list(cache.token_ids), np.empty(shape, np.uint8))

    def save(self, cache: KvCache, snapshot: Snapshot, blocks: range) -> None:
        """Fills in these rows of the snapshot."""
        positions = range(blocks.start * self.block_size, min(blocks.stop * self.block_size, len(cache.token_ids)))
        self._read(cache, positions, snapshot.blocks[blocks.start : blocks.stop])
        if self._states:
            snapshot.states |= self._states.save(cache, positions)

    def load(self, cache: KvCache, snapshot: Snapshot, end: int) -> None:
        """Extends a cache that holds a prefix of the snapshot to `end` tokens. It owns the blocks that they go in."""
        first = len(cache.token_ids) // self.block_size
        self._write(cache, range(first * self.block_size, end), snapshot.blocks[first : -(-end // self.block_size)])
        if self._states:
            self._states.load(cache, snapshot.states, end)
        cache.token_ids += snapshot.token_ids[len(cache.token_ids) : end]

    @abstractmethod
    def shrink(self, cache: KvCache) -> None:
        """Frees the memory of blocks that `cache` no longer owns."""

    @abstractmethod
    def run(self, feeds: Sequence[Feed]) -> list[Rows]:
        """Returns the rows that each feed wants.

        The caller extends `cache.token_ids` afterwards, so a failed run can be repeated.
        """

    @abstractmethod
    def _saved_block_bytes(self) -> int: ...

    @abstractmethod
    def _read(self, cache: KvCache, positions: range, rows: Bytes) -> None:
        """`positions` start a block. The rest of the last row becomes zero: the device has others' tokens there."""

    @abstractmethod
    def _write(self, cache: KvCache, positions: range, rows: Bytes) -> None: ...

    def _new_binding(self) -> ort.IOBinding:
        binding = self._session.binding()
        if self._states:
            self._states.bind(binding)
        return binding

    def _token_inputs(self, feeds: Sequence[Feed]) -> Inputs:
        """The inputs of our own graphs that do not depend on the layout."""
        inputs = self._states.inputs(feeds) if self._states else {}
        inputs["input_ids"] = np.array([token for feed in feeds for token in feed.token_ids], np.int64)
        if "position_ids" in self._session.input_shapes:
            inputs["position_ids"] = np.array([position for feed in feeds for position in feed.positions], np.int64)
        return inputs

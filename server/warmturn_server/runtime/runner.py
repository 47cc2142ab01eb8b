"""The one interface over the KV layouts, and what they have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.errors import StartupError
from warmturn_server.runtime import conv_states
from warmturn_server.runtime.cache import Feed, KvCache, Rows
from warmturn_server.runtime.session import Inputs, ModelSession


class Runner(ABC):
    def __init__(self, session: ModelSession, kv_bytes: int, block_size: int, block_bytes: int) -> None:
        self._session = session
        self.output_widths = session.output_widths
        self.block_size = block_size
        self.num_blocks = kv_bytes // block_bytes
        self.capacity = self.num_blocks * block_size  # tokens
        has_states = session.model.shape.state_size > 0
        fewest_tokens = conv_states.SMALLEST_CAPACITY if has_states else 1
        if self.capacity < fewest_tokens:
            least = -(-fewest_tokens // block_size) * block_bytes
            raise StartupError(f"--kv-memory of {kv_bytes} bytes is less than this model's smallest cache, of {least}")
        self._states = conv_states.ConvStates(session, self.capacity) if has_states else None

    def blocks_for(self, num_tokens: int) -> int:
        """How many blocks a cache of this length must own."""
        return -(-(conv_states.tokens_to_own(num_tokens) if self._states else num_tokens) // self.block_size)

    def truncate(self, cache: KvCache, length: int) -> None:
        """Drops the tokens from `length` on, and earlier ones too if the model cannot resume there."""
        del cache.token_ids[length:]
        if self._states:
            self._states.rewind(cache)

    @abstractmethod
    def shrink(self, cache: KvCache) -> None:
        """Frees the memory of blocks that `cache` no longer owns."""

    @abstractmethod
    def run(self, feeds: Sequence[Feed]) -> list[Rows]:
        """Returns the rows that each feed wants.

        The caller extends `cache.token_ids` afterwards, so a failed run can be repeated.
        """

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

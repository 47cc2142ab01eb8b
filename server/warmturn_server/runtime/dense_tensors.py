"""One layer's keys or values for one sequence, as [1, heads, tokens, head size]."""

from abc import ABC, abstractmethod

import onnxruntime as ort

from warmturn_server.compiled_model import present_name
from warmturn_server.runtime.session import ModelSession


class DenseTensor(ABC):
    def __init__(self, session: ModelSession, name: str, heads: int, head_size: int) -> None:
        self._memory = session.memory
        self._kv_type = session.kv_type
        self._name = name
        self._heads = heads
        self._head_size = head_size
        self._capacity = 0
        self._buffer: ort.OrtValue | None = None

    @abstractmethod
    def fit(self, length: int, capacity: int) -> None:
        """Keeps the first `length` tokens, in memory for `capacity`."""

    @abstractmethod
    def bind(self, binding: ort.IOBinding, positions: range) -> None:
        """For a run that adds the tokens at `positions`."""

    def _shape(self, num_tokens: int) -> list[int]:
        return [1, self._heads, num_tokens, self._head_size]

    def _allocate(self, capacity: int) -> ort.OrtValue:
        return self._memory.zeros(self._shape(capacity), self._kv_type)

    def _copy(self, target: ort.OrtValue, length: int, source_stride: int, target_stride: int) -> None:
        """A stride is the count of tokens from the start of one head to the next."""
        size = self._head_size * self._kv_type.dtype.itemsize
        for head in range(self._heads if length else 0):
            offsets = head * source_stride * size, head * target_stride * size
            self._memory.copy(self._buffer, target, *offsets, length * size)


class AppendedTensor(DenseTensor):
    """Past and present are one buffer, so that GroupQueryAttention appends instead of copying."""

    def fit(self, length: int, capacity: int) -> None:
        if capacity != self._capacity:
            buffer = self._allocate(capacity)
            self._copy(buffer, length, self._capacity, capacity)
            self._buffer, self._capacity = buffer, capacity
            self._memory.return_unused()

    def bind(self, binding: ort.IOBinding, positions: range) -> None:
        self._memory.bind(binding, self._buffer, self._name, present_name(self._name))


class ConcatenatedTensor(DenseTensor):
    """For a graph that copies its past into a longer present. Two buffers take turns, each filled without gaps."""

    _length = 0
    _spare: ort.OrtValue | None = None
    _spare_length = 0  # of what the last run was to write there

    def fit(self, length: int, capacity: int) -> None:
        if length > self._length:  # so that run succeeded
            self._buffer, self._spare, self._length = self._spare, self._buffer, self._spare_length
        if capacity != self._capacity:
            self._spare = None
            self._memory.return_unused()
            buffer = self._allocate(capacity)
            self._copy(buffer, length, self._length, length)
            self._buffer, self._length, self._capacity = buffer, length, capacity
            self._memory.return_unused()
        if self._spare is None:
            self._spare = self._allocate(capacity)
        if length != self._length:
            self._copy(self._spare, length, self._length, length)
            self._buffer, self._spare, self._length = self._spare, self._buffer, length

    def bind(self, binding: ort.IOBinding, positions: range) -> None:
        self._spare_length = positions.stop
        self._memory.bind(binding, self._buffer, as_input=self._name, shape=self._shape(positions.start))
        self._memory.bind(binding, self._spare, as_output=present_name(self._name), shape=self._shape(positions.stop))

"""One layer's keys or values for one sequence, as [1, heads, tokens, head size]."""

from abc import ABC, abstractmethod

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import present_name
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.ort_model import OrtModel


class DenseTensor(ABC):
    """A cache tensor that can be resized, bound, and copied to and from the host."""

    def __init__(self, ort_model: OrtModel, name: str, heads: int, head_size: int) -> None:
        self._memory = ort_model.memory
        self._kv_type = ort_model.kv_type
        self._name = name
        self._readers = ort_model.reader_outputs(name)
        self.heads = heads
        self._head_size = head_size
        self._head_bytes = head_size * self._kv_type.dtype.itemsize
        self.bytes_per_token = heads * self._head_bytes
        self._capacity = 0
        self._buffer: ort.OrtValue | None = None

    @abstractmethod
    def fit(self, length: int, capacity: int) -> None:
        """Resizes the memory to `capacity` tokens, keeping the first `length`."""

    @abstractmethod
    def bind(self, binding: ort.IOBinding, positions: range) -> None:
        """Binds it as past and present, for a run that adds the tokens at `positions`."""

    def read(self, positions: range, blocks: Bytes) -> None:
        """Copies tokens into `blocks`, which is [blocks, heads, bytes], with zeros after the last token."""
        size, padded = len(positions) * self._head_bytes, np.zeros(blocks[:, 0].size, np.uint8)
        for head in range(self.heads):
            padded[:size] = self._memory.read(self._buffer, self._offset(head, positions.start), size)
            blocks[:, head] = padded.reshape(len(blocks), -1)

    def write(self, positions: range, blocks: Bytes) -> None:
        """Copies tokens from what `read` gave."""
        self._lengthen(positions.stop)
        for head in range(self.heads):
            data = blocks[:, head].reshape(-1)[: len(positions) * self._head_bytes]
            self._memory.write(self._buffer, self._offset(head, positions.start), data)

    def copy_from(self, source: "DenseTensor", length: int) -> None:
        """Copies the first `length` tokens of another tensor."""
        self._lengthen(length)
        source._copy(self._buffer, length, source._stride, self._stride)

    @property
    def _stride(self) -> int:
        """The count of tokens from the start of one head to the next."""
        return self._capacity

    @abstractmethod
    def _lengthen(self, length: int) -> None:
        """Prepares, after `fit`, for tokens up to `length` that a copy will write instead of a run."""

    def _offset(self, head: int, position: int) -> int:
        return (head * self._stride + position) * self._head_bytes

    def _shape(self, num_tokens: int) -> list[int]:
        return [1, self.heads, num_tokens, self._head_size]

    def _allocate(self, capacity: int) -> ort.OrtValue:
        return self._memory.zeros(self._shape(capacity), self._kv_type)

    def _copy(self, target: ort.OrtValue, length: int, source_stride: int, target_stride: int) -> None:
        size = self._head_bytes
        for head in range(self.heads if length else 0):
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
        for output in self._readers:
            self._memory.bind(binding, self._buffer, as_output=output)

    def _lengthen(self, length: int) -> None:
        """Does nothing, since each token's place does not depend on the length."""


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

    @property
    def _stride(self) -> int:
        return self._length

    def _lengthen(self, length: int) -> None:
        self._copy(self._spare, self._length, self._length, length)
        self._buffer, self._spare, self._length = self._spare, self._buffer, length

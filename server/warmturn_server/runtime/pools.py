"""A pool is a device tensor with a row for each block or slot. A model has several, which are copied together."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.memory import CacheMemory


class Pools:
    """The pools of all layers. On the host, one row holds that row of every pool, side by side."""

    def __init__(
        self, memory: CacheMemory, num_rows: int, row_shapes: Mapping[str, Sequence[int]], float_type: FloatType
    ) -> None:
        self._memory = memory
        self.tensors = {name: memory.zeros([num_rows, *shape], float_type) for name, shape in row_shapes.items()}
        self._widths = [prod(shape) * float_type.dtype.itemsize for shape in row_shapes.values()]
        self.row_bytes = sum(self._widths)

    def read(self, indices: Sequence[int]) -> Bytes:
        """Returns a copy of the rows at `indices`."""
        rows = np.empty((len(indices), self.row_bytes), np.uint8)
        self.read_into(indices, rows)
        return rows

    def read_into(self, indices: Sequence[int], rows: Bytes) -> None:
        """Copies the rows at `indices` into `rows`."""
        for tensor, part in self.parts(rows):
            self._memory.read_rows(tensor, indices, part)

    def write(self, indices: Sequence[int], rows: Bytes) -> None:
        """Copies `rows` to the rows at `indices`."""
        for tensor, part in self.parts(rows):
            self._memory.write_rows(tensor, indices, part)

    def copy(self, source: int, target: int) -> None:
        """Copies one row to another, on the device."""
        for tensor, width in zip(self.tensors.values(), self._widths, strict=True):
            self._memory.copy(tensor, tensor, source * width, target * width, width)

    def parts(self, rows: Bytes) -> Iterator[tuple[ort.OrtValue, Bytes]]:
        """Yields each pool with its columns of `rows`."""
        start = 0
        for tensor, width in zip(self.tensors.values(), self._widths, strict=True):
            yield tensor, rows[:, start : start + width]
            start += width

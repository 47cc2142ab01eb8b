"""A pool is a device tensor with a row for each block or slot. A model has several, which are copied together."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import KEPT_STATES, Device, FloatType, present_name
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.cuda.streams import compute_stream, copy_stream
from warmturn_server.runtime.memory import CacheMemory

_STAGING_BYTES = 64 << 20


class Pools:
    """The pools of all layers. On the host, one row holds that row of every pool, side by side."""

    def __init__(
        self, memory: CacheMemory, num_rows: int, row_shapes: Mapping[str, Sequence[int]], float_type: FloatType
    ) -> None:
        self._memory, self._float_type = memory, float_type
        self.tensors = {name: memory.zeros([num_rows, *shape], float_type) for name, shape in row_shapes.items()}
        self._widths = [prod(shape) * float_type.dtype.itemsize for shape in row_shapes.values()]
        self.row_bytes = sum(self._widths)
        self._stream = copy_stream(memory.device)
        self.wait_for_steps = compute_stream(memory.device).wait

    def read(self, indices: Sequence[int]) -> Bytes:
        """Returns a copy of the rows at `indices`."""
        rows = np.empty((len(indices), self.row_bytes), np.uint8)
        self.read_into(indices, rows)
        return rows

    def read_into(self, indices: Sequence[int], rows: Bytes) -> None:
        """Copies the rows at `indices` into `rows`."""
        if self._memory.device is Device.CPU:
            for tensor, part in self.parts(rows):
                part[:] = self._view(tensor)[indices]
            return
        for start in range(0, len(rows), len(self._staging)):
            staged = self._copy_staged(indices[start : start + len(self._staging)], to_host=True)
            rows[start : start + len(staged)] = staged

    def write(self, indices: Sequence[int], rows: Bytes) -> None:
        """Copies `rows` to the rows at `indices`."""
        if self._memory.device is Device.CPU:
            for tensor, part in self.parts(rows):
                self._view(tensor)[indices] = part
            return
        for start in range(0, len(rows), len(self._staging)):
            some = rows[start : start + len(self._staging)]
            self._staging[: len(some)] = some
            self._copy_staged(indices[start : start + len(some)], to_host=False)

    def copy(self, source: int, target: int) -> None:
        """Copies one row to another, on the device."""
        for tensor, width in zip(self.tensors.values(), self._widths, strict=True):
            start = tensor.data_ptr()
            self._stream.copy(start + target * width, start + source * width, width)
        self._stream.wait()

    def bind(self, binding: ort.IOBinding, inputs: Container[str], outputs: Container[str]) -> None:
        """Binds the pools that a graph has as `inputs`, also as the `outputs` that continue them in place."""
        for name, pool in self.tensors.items():
            if name in inputs:
                self._memory.bind(binding, pool, name, present_name(name) if present_name(name) in outputs else None)

    def zero_tokens_from(self, first: int, row: Bytes) -> None:
        """Clears the end of a KV block on the host, which may hold another sequence's tokens."""
        for name, (tensor, part) in zip(self.tensors, self.parts(row[np.newaxis]), strict=True):
            is_by_head = self._memory.device is Device.CPU and name != KEPT_STATES
            token_axis = 0 if not is_by_head else 2 if name.endswith(".key") else 1
            np.moveaxis(part[0].reshape(*tensor.shape()[1:], -1), token_axis, 0)[first:] = 0

    def are_finite(self, rows: Bytes) -> bool:
        """Returns whether rows on the host hold no NaN or infinity. In an fp8 cache, only the scales could."""
        return all(
            np.isfinite(part.view((FloatType.BF16 if name.endswith(".scales") else self._float_type).dtype)).all()
            for name, (_, part) in zip(self.tensors, self.parts(rows), strict=True)
        )

    def parts(self, rows: Bytes) -> Iterator[tuple[ort.OrtValue, Bytes]]:
        """Yields each pool with its columns of `rows`."""
        start = 0
        for tensor, width in zip(self.tensors.values(), self._widths, strict=True):
            yield tensor, rows[:, start : start + width]
            start += width

    def _view(self, tensor: ort.OrtValue) -> Bytes:
        return self._memory.read(tensor, 0, tensor.tensor_size_in_bytes()).reshape(tensor.shape()[0], -1)

    @cached_property
    def _staging(self) -> Bytes:
        """Pinned rows. A GPU copies to those at the full speed of its link, and beside its other work."""
        return self._stream.pinned(max(1, _STAGING_BYTES // self.row_bytes) * self.row_bytes).reshape(
            -1, self.row_bytes
        )

    def _copy_staged(self, indices: Sequence[int], *, to_host: bool) -> Bytes:
        """Copies between the pools' rows at `indices` and the first staging rows, and returns those."""
        staged = self._staging[: len(indices)]
        try:
            for tensor, part in self.parts(staged):
                width = part.shape[1]
                for index, row in zip(indices, part, strict=True):
                    ends = row.ctypes.data, tensor.data_ptr() + index * width
                    target, source = ends if to_host else ends[::-1]
                    self._stream.copy(target, source, width)
        finally:
            self._stream.wait()
        return staged

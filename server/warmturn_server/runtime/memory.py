"""Allocates, copies and frees cache tensors on a device."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import Device, FloatType
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.providers import open_smallest_session

# A block is copied in a small piece for each tensor, and winning the GIL back after each would take far longer.
_copy_holding_gil = ctypes.PyDLL(None).memmove
_copy_holding_gil.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class CacheMemory:
    """Allocates through a tiny session of its own, so that its arena holds caches and nothing else."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._session = open_smallest_session(device)

    def zeros(self, shape: Sequence[int], float_type: FloatType) -> ort.OrtValue:
        """Allocates a zeroed tensor. Attention multiplies masked positions by zero, so they must not hold NaN."""
        size, element_type = float_type.dtype.itemsize, onnx.helper.np_dtype_to_tensor_dtype(float_type.dtype)
        # A private mapping takes no memory until it is written, and all of it returns when it is dropped.
        host = np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * size, mmap.MAP_PRIVATE), np.uint8)
        if self._device is Device.CPU:
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(host.view(f"u{size}").reshape(shape), element_type)
        tensor = self._session.create_ortvalue_from_shape_and_type(shape, element_type, self._device.value)
        self._bytes(tensor, 0, host.size).update_inplace(host)
        return tensor

    def bind(
        self,
        binding: ort.IOBinding,
        tensor: ort.OrtValue,
        as_input: str | None = None,
        as_output: str | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        """Binds a tensor, or its start if given a `shape`. The caller must keep the tensor alive."""
        place = (self._device.value, 0, tensor.element_type(), shape or tensor.shape(), tensor.data_ptr())
        if as_input:
            binding.bind_input(as_input, *place)
        if as_output:
            binding.bind_output(as_output, *place)

    def copy(
        self, source: ort.OrtValue, target: ort.OrtValue, source_offset: int, target_offset: int, size: int
    ) -> None:
        """Copies bytes, on the tensors' device."""
        if self._device is Device.CPU:
            _copy_holding_gil(target.data_ptr() + target_offset, source.data_ptr() + source_offset, size)
        else:
            self._bytes(target, target_offset, size).update_inplace(self._bytes(source, source_offset, size))

    def read(self, tensor: ort.OrtValue, offset: int, size: int) -> Bytes:
        """Returns bytes of a tensor: a copy from a GPU, and a view on the CPU."""
        if self._device is Device.CPU:
            return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr() + offset)), np.uint8)
        copy: Bytes = self._bytes(tensor, offset, size).numpy()
        return copy

    def write(self, tensor: ort.OrtValue, offset: int, data: Bytes) -> None:
        """Copies bytes into a tensor."""
        if self._device is Device.CPU:
            self.read(tensor, offset, data.size).reshape(data.shape)[:] = data
        else:
            self._bytes(tensor, offset, data.size).update_inplace(np.ascontiguousarray(data).reshape(-1))

    def read_rows(self, tensor: ort.OrtValue, indices: Sequence[int], rows: Bytes) -> None:
        """Copies a tensor's rows at `indices` into `rows`."""
        width = rows.shape[1]
        if self._device is Device.CPU:
            rows[:] = self.read(tensor, 0, tensor.tensor_size_in_bytes()).reshape(-1, width)[indices]
        else:
            for index, row in zip(indices, rows, strict=True):
                row[:] = self.read(tensor, index * width, width)

    def write_rows(self, tensor: ort.OrtValue, indices: Sequence[int], rows: Bytes) -> None:
        """Copies `rows` into a tensor's rows at `indices`."""
        width = rows.shape[1]
        if self._device is Device.CPU:
            self.read(tensor, 0, tensor.tensor_size_in_bytes()).reshape(-1, width)[indices] = rows
        else:
            for index, row in zip(indices, rows, strict=True):
                self.write(tensor, index * width, row)

    def last_rows(self, tensor: ort.OrtValue, float_type: FloatType, count: int) -> NDArray[np.float32]:
        """Returns up to `count` of a tensor's last rows in fp32, copying no others to the host."""
        width, total = tensor.shape()[-1], tensor.tensor_size_in_bytes()
        size = min(total, count * width * float_type.dtype.itemsize)
        rows = self._bytes(tensor, total - size, size).numpy()
        return np.array(rows.view(float_type.dtype), np.float32).reshape(-1, width)

    def return_unused(self) -> None:
        """Hands dropped tensors' memory back to the driver. An arena does so only at the end of a run."""
        if self._device is Device.CUDA:
            options = ort.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
            self._session.run(None, {"x": np.zeros(1, np.float32)}, options)

    def _bytes(self, tensor: ort.OrtValue, offset: int, length: int) -> ort.OrtValue:
        """Returns a view of part of a tensor. Binding a pointer is the only way that the Python API makes one."""
        binding = self._session.io_binding()
        binding.bind_output("y", self._device.value, 0, np.uint8, [length], tensor.data_ptr() + offset)
        return binding.get_outputs()[0]

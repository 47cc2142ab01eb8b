"""Allocates, copies and frees cache tensors on a device."""

import ctypes
import itertools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import Device, FloatType
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.cuda.streams import compute_stream, copy_stream
from warmturn_server.runtime.providers import open_smallest_session

_INPUT_ALIGNMENT = 16  # the widest load of a CUDA thread


class CacheMemory:
    """Allocates through a tiny session of its own, so that its arena holds caches and nothing else."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._session = open_smallest_session(device)
        self._stream = copy_stream(device)

    def zeros(self, shape: Sequence[int], float_type: FloatType) -> ort.OrtValue:
        """Allocates a zeroed tensor. Attention multiplies masked positions by zero, so they must not hold NaN."""
        size, element_type = float_type.dtype.itemsize, onnx.helper.np_dtype_to_tensor_dtype(float_type.dtype)
        if self.device is Device.CPU:
            # A private mapping takes no memory until it is written, and all of it returns when it is dropped.
            host = np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * size, mmap.MAP_PRIVATE), np.uint8)
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(host.view(f"u{size}").reshape(shape), element_type)
        tensor = self._session.create_ortvalue_from_shape_and_type(shape, element_type, self.device.value)
        self._stream.zero(tensor.data_ptr(), tensor.tensor_size_in_bytes())
        self._stream.wait()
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
        place = (self.device.value, 0, tensor.element_type(), shape or tensor.shape(), tensor.data_ptr())
        if as_input:
            binding.bind_input(as_input, *place)
        if as_output:
            binding.bind_output(as_output, *place)

    def copy(
        self, source: ort.OrtValue, target: ort.OrtValue, source_offset: int, target_offset: int, size: int
    ) -> None:
        """Copies bytes, on the tensors' device."""
        self._stream.copy(target.data_ptr() + target_offset, source.data_ptr() + source_offset, size)
        self._stream.wait()

    def read(self, tensor: ort.OrtValue, offset: int, size: int) -> Bytes:
        """Returns bytes of a tensor: a copy from a GPU, and a view on the CPU."""
        if self.device is Device.CPU:
            return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr() + offset)), np.uint8)
        copy: Bytes = self._bytes(tensor, offset, size).numpy()
        return copy

    def write(self, tensor: ort.OrtValue, offset: int, data: Bytes) -> None:
        """Copies bytes into a tensor."""
        if self.device is Device.CPU:
            self.read(tensor, offset, data.size).reshape(data.shape)[:] = data
        else:
            self._bytes(tensor, offset, data.size).update_inplace(np.ascontiguousarray(data).reshape(-1))

    def last_rows(self, tensor: ort.OrtValue, float_type: FloatType, count: int) -> NDArray[np.float32]:
        """Returns up to `count` of a tensor's last rows in fp32, copying no others to the host."""
        width, total = tensor.shape()[-1], tensor.tensor_size_in_bytes()
        size = min(total, count * width * float_type.dtype.itemsize)
        rows = self._bytes(tensor, total - size, size).numpy()
        return np.array(rows.view(float_type.dtype), np.float32).reshape(-1, width)

    def return_unused(self) -> None:
        """Hands dropped tensors' memory back to the driver. An arena does so only at the end of a run."""
        if self.device is Device.CUDA:
            options = ort.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
            self._session.run(None, {"x": np.zeros(1, np.float32)}, options)

    def _bytes(self, tensor: ort.OrtValue, offset: int, length: int) -> ort.OrtValue:
        """Returns a view of part of a tensor. Binding a pointer is the only way that the Python API makes one."""
        binding = self._session.io_binding()
        binding.bind_output("y", self.device.value, 0, np.uint8, [length], tensor.data_ptr() + offset)
        return binding.get_outputs()[0]


class StagedInputs:
    """Brings all of a run's inputs to the device in one asynchronous copy. The same shapes get the same addresses."""

    def __init__(self, memory: CacheMemory, capacity: int = 1 << 20, *, can_grow: bool = True) -> None:
        """The inputs of CUDA graphs must not move, so their memory cannot grow."""
        self._memory, self._can_grow = memory, can_grow
        self._stream = compute_stream(memory.device)
        self._allocate(capacity)

    def upload(self, inputs: Mapping[str, NDArray[Any]], binding: ort.IOBinding | None = None) -> dict[str, int]:
        """Queues the copy, points `binding` at the inputs, and returns their addresses.

        The copy before the last must have run.
        """
        sizes = [-(-array.nbytes // _INPUT_ALIGNMENT) * _INPUT_ALIGNMENT for array in inputs.values()]
        if sum(sizes) > self._tensor.tensor_size_in_bytes():
            assert self._can_grow
            self._stream.wait()  # a run may still read the old memory
            self._allocate(2 * sum(sizes))
        host, start, offset, addresses = next(self._hosts), self._tensor.data_ptr(), 0, {}
        for (name, array), size in zip(inputs.items(), sizes, strict=True):
            host.data[offset : offset + array.nbytes] = array.data.tobytes()  # numpy would hand over the GIL
            addresses[name] = start + offset
            if binding:
                binding.bind_input(name, self._memory.device.value, 0, array.dtype, array.shape, start + offset)
            offset += size
        self._stream.copy(start, host.ctypes.data, offset)
        return addresses

    def _allocate(self, capacity: int) -> None:
        self._tensor = self._memory.zeros([-(-capacity // 4)], FloatType.FP32)
        self._hosts = itertools.cycle([self._stream.pinned(self._tensor.tensor_size_in_bytes()) for _ in range(2)])

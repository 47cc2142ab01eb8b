"""Allocates, copies and frees cache tensors on a device."""

import mmap
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.compiled_model import Device, FloatType
from warmturn_server.runtime.providers import open_smallest_session


class CacheMemory:
    """Has a session of its own, because sessions own arenas: this one holds caches and nothing else."""

    def __init__(self, device: Device, kv_type: FloatType) -> None:
        self._device = device
        self._dtype = kv_type.dtype
        self._element_type = onnx.helper.np_dtype_to_tensor_dtype(self._dtype)
        self._session = open_smallest_session(device)

    def zeros(self, shape: Sequence[int]) -> ort.OrtValue:
        """Zeroed, because attention multiplies masked positions by zero, and they must not hold NaN."""
        # A private mapping takes no memory until it is written, and all of it returns when it is dropped.
        host = np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * self._dtype.itemsize, mmap.MAP_PRIVATE), np.uint8)
        if self._device is Device.CPU:
            elements = host.view(f"u{self._dtype.itemsize}").reshape(shape)
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(elements, self._element_type)
        tensor = self._session.create_ortvalue_from_shape_and_type(shape, self._element_type, self._device.value)
        self._bytes(tensor, 0, host.size).update_inplace(host)
        return tensor

    def bind(self, binding: ort.IOBinding, tensor: ort.OrtValue, as_input: str, as_output: str | None = None) -> None:
        """The binding borrows the tensor: the caller keeps it alive."""
        place = (self._device.value, 0, self._element_type, tensor.shape(), tensor.data_ptr())
        binding.bind_input(as_input, *place)
        if as_output:
            binding.bind_output(as_output, *place)

    def copy_tokens(self, source: ort.OrtValue, target: ort.OrtValue, count: int) -> None:
        """Copies the first tokens between two [1, heads, capacity, head_size] tensors, on their device."""
        _, heads, _, head_size = source.shape()
        length = count * head_size * self._dtype.itemsize
        for head in range(heads if count else 0):
            into, out_of = (self._bytes(t, head * t.tensor_size_in_bytes() // heads, length) for t in (target, source))
            into.update_inplace(out_of)

    def return_unused(self) -> None:
        """Hands dropped tensors' memory back to the driver. An arena does so only at the end of a run."""
        if self._device is Device.CUDA:
            options = ort.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
            self._session.run(None, {"x": np.zeros(1, np.float32)}, options)

    def _bytes(self, tensor: ort.OrtValue, offset: int, length: int) -> ort.OrtValue:
        """A view of part of a tensor. Binding a pointer is the only way that the Python API makes one."""
        binding = self._session.io_binding()
        binding.bind_output("y", self._device.value, 0, np.uint8, [length], tensor.data_ptr() + offset)
        return binding.get_outputs()[0]

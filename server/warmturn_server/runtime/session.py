"""One of a compiled model's graphs, loaded on its device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.compiled_model import CompiledModel, Device, FloatType, Layout
from warmturn_server.runtime import cpu_operator
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.providers import open_session
from warmturn_server.runtime.runner import Logits


class ModelSession:
    def __init__(self, model: CompiledModel, layout: Layout, kv_type: FloatType, threads: int, lean: bool) -> None:
        device = model.target.device
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # it would remember a plan for every batch shape ever seen
        if lean:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if device is Device.CPU and layout is Layout.PAGED:
            options.register_custom_ops_library(str(cpu_operator.LIBRARY))
        self._session = open_session(str(model.graph(layout, kv_type)), device, options)
        self.model = model
        self.memory = CacheMemory(device, kv_type)
        self.kv_bytes_per_token = model.shape.kv_bytes_per_token(kv_type)
        self.input_shapes = {item.name: item.shape for item in self._session.get_inputs()}
        self.cache_names = [name for name in self.input_shapes if name.startswith("past_key_values.")]

    def binding(self) -> ort.IOBinding:
        return self._session.io_binding()

    def new_cache_tensor(self, name: str, size: int) -> ort.OrtValue:
        """In the shape of the input `name`, with `size` as its one free dimension."""
        return self.memory.zeros([size if isinstance(extent, str) else extent for extent in self.input_shapes[name]])

    def run(self, binding: ort.IOBinding, inputs: Mapping[str, NDArray[Any]]) -> Logits:
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((len(inputs["logit_rows"]), self.model.shape.vocab_size), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits

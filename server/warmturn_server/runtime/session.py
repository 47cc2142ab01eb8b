"""One of a model's graphs, loaded on its device."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from warmturn_server.compiled_model import REFERENCE_GRAPH, CompiledModel, Device, FloatType, Layout, Model, Output
from warmturn_server.runtime import cpu_operator
from warmturn_server.runtime.cache import Rows
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.providers import open_session, operators_left_to_the_cpu

log = logging.getLogger(__name__)

Inputs = dict[str, NDArray[Any]]


class ModelSession:
    """A reference session runs the same weights on the CPU: in fp32 for our own graphs, as it is for an export."""

    def __init__(self, model: Model, layout: Layout, kv_type: FloatType, threads: int, *, is_reference: bool) -> None:
        self.model, self.kv_type, self.state_type = model, kv_type, model.target.activations
        self.device = Device.CPU if is_reference else model.target.device
        is_ours, graph = isinstance(model, CompiledModel), model.graph(layout, kv_type)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # it would remember a plan for every batch shape ever seen
        if is_ours and is_reference:
            graph, self.state_type = graph.with_name(REFERENCE_GRAPH), FloatType.FP32
            _widen_one_weight_at_a_time(options)
        if self.device is Device.CPU and layout is Layout.PAGED:
            options.register_custom_ops_library(str(cpu_operator.LIBRARY))
        self._session = open_session(str(graph), self.device, options, may_share_with_cpu=not is_ours)
        if self.device is Device.CUDA and not is_ours and (operators := operators_left_to_the_cpu(self._session)):
            log.warning("CUDA leaves these of the export's operators to the CPU: %s", ", ".join(operators))
        self.memory = CacheMemory(self.device)
        self.bytes_per_token = model.bytes_per_token(kv_type)
        self.input_shapes = {item.name: item.shape for item in self._session.get_inputs()}
        self.cache_names = [name for name in self.input_shapes if name.startswith("past_key_values.")]
        widths = {item.name: item.shape[-1] for item in self._session.get_outputs() if item.shape}
        self.output_widths = {Output.LOGITS: model.shape.vocab_size}
        if isinstance(width := widths.get(Output.HIDDEN_STATES), int):
            self.output_widths[Output.HIDDEN_STATES] = width

    def binding(self) -> ort.IOBinding:
        return self._session.io_binding()

    def run(self, binding: ort.IOBinding, inputs: Inputs) -> None:
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding)

    def run_for_rows(self, binding: ort.IOBinding, inputs: Inputs, outputs: Iterable[Output]) -> dict[Output, Rows]:
        """For our own graphs, which give the rows that `logit_rows` asks for. `binding` always gets these `outputs`."""
        count = len(inputs["logit_rows"])
        results = {output: np.empty((count, self.output_widths[output]), np.float32) for output in outputs}
        for output, rows in results.items():
            binding.bind_output(output.value, "cpu", 0, np.float32, rows.shape, rows.ctypes.data)
        self.run(binding, inputs)
        return results


def _widen_one_weight_at_a_time(options: ort.SessionOptions) -> None:
    """Slow, but the weights stay in their file, and the whole model never exists in fp32."""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the order in which the nodes were written
    options.add_session_config_entry("session.disable_prepacking", "1")

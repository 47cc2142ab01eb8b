"""Loads one of a model's graphs into an ONNX Runtime session, and runs it."""

import logging
import time
from math import prod

import onnxruntime as ort

from warmturn_server.models.compiled_model import (
    REFERENCE_GRAPH,
    CompiledModel,
    Device,
    FloatType,
    Layout,
    Model,
    Output,
    Target,
    present_name,
)
from warmturn_server.runtime.adapters import AdapterPool, Sites
from warmturn_server.runtime.backend import Backend
from warmturn_server.runtime.batch import Bytes, Inputs
from warmturn_server.runtime.cpu.backend import CpuBackend
from warmturn_server.runtime.cuda.backend import CudaBackend
from warmturn_server.runtime.cuda.kernels import Kernels
from warmturn_server.runtime.cuda.streams import compute_stream
from warmturn_server.runtime.dense.backend import DenseBackend
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.providers import launch_options, open_session, operators_left_to_the_cpu

log = logging.getLogger(__name__)


class OrtModel:
    """A graph on its device, with its input shapes and output widths.

    A reference model runs the same weights on the CPU: in fp32 for our own graphs, and unchanged for an export.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        kv_type: FloatType,
        threads: int,
        *,
        cuda_graphs: bool,
        kernels: Kernels,
        is_reference: bool,
        shares_cores: bool,
        adapter_ranks: int = 0,
    ) -> None:
        """`shares_cores` is for a model that takes turns with another. With `adapter_ranks`, it takes adapters."""
        self.model, self.kv_type, self.state_type = model, kv_type, model.target.activations
        self.layout = layout
        self.device = Device.CPU if is_reference else model.target.device
        is_ours, graph = isinstance(model, CompiledModel), model.graph(layout, kv_type)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # it would remember a plan for every batch shape ever seen
        if shares_cores:  # or else its threads would spin on through the other's run
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if is_ours and is_reference:
            graph, self.state_type = graph.with_name(REFERENCE_GRAPH), FloatType.FP32
            _widen_one_weight_at_a_time(options)
        if layout is Layout.PAGED and self.device is Device.CUDA:
            self.state_type = model.target.compute_type(kv_type)
        if model.shape.matrix_state_size:
            self.state_type = FloatType.FP32
        self.run_seconds = 0.0  # spent in ONNX Runtime, or waiting for the device
        self._more_inputs: dict[str, Bytes] = {}
        source: str | bytes = str(graph)
        sites = Sites(adapter_ranks) if adapter_ranks else None
        if is_ours:
            backend = new_backend(model.target, layout, kv_type, options, kernels, is_reference=is_reference)
            backend.adapter_sites = sites
            source, self._more_inputs = backend.load(graph).SerializeToString(), backend.more_inputs
        stream = compute_stream(self.device) if layout is Layout.PAGED else None
        self._session = open_session(
            source, self.device, options, may_share_with_cpu=not is_ours, cuda_graphs=cuda_graphs, stream=stream
        )
        if self.device is Device.CUDA and not is_ours and (operators := operators_left_to_the_cpu(self._session)):
            log.warning("CUDA leaves these of the export's operators to the CPU: %s", ", ".join(operators))
        self.memory = CacheMemory(self.device)
        floats = model.target.compute_type(kv_type) if layout is Layout.PAGED else model.target.activations
        self.adapters = AdapterPool(sites, self.memory, floats) if sites and (sites.packed or sites.pooled) else None
        self.input_shapes = {item.name: item.shape for item in self._session.get_inputs()}
        main_extra, window_extra = (self._extra_bytes(prefix) for prefix in ("past_key_values.", "past_window."))
        self.bytes_per_token = model.bytes_per_token(kv_type) + main_extra + window_extra
        self.frees_window_blocks = layout is Layout.PAGED and model.shape.window > 0
        main_size = model.shape.kv_size - self.frees_window_blocks * model.shape.window_kv_size
        # Of the layers that keep every token.
        self.main_bytes_per_token = main_size * kv_type.dtype.itemsize + main_extra if is_ours else self.bytes_per_token
        self.window_bytes_per_token = model.shape.window_kv_size * kv_type.dtype.itemsize + window_extra
        self.cache_names = [name for name in self.input_shapes if name.startswith("past_key_values.")]
        self.output_names = {item.name for item in self._session.get_outputs()}
        widths = {item.name: item.shape[-1] for item in self._session.get_outputs() if item.shape}
        self.output_widths = {Output.LOGITS: model.shape.vocab_size}
        for output in Output.HIDDEN_STATES, Output.DRAFT:
            if isinstance(width := widths.get(output), int):
                self.output_widths[output] = width

    def reader_outputs(self, cache_name: str) -> list[str]:
        """Returns the outputs through which later layers use an earlier one's dense cache."""
        prefix = f"{present_name(cache_name)}."
        return [name for name in self.output_names if name.startswith(prefix)]

    def binding(self) -> ort.IOBinding:
        """Returns a new IOBinding, with any packed weights and pools of adapters bound."""
        binding = self._session.io_binding()
        for name, array in self._more_inputs.items():
            binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        if self.adapters:
            self.adapters.bind(binding)
        return binding

    def run(self, binding: ort.IOBinding, inputs: Inputs) -> None:
        """Binds `inputs`, and runs to the end."""
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        started_at = time.monotonic()
        self._session.run_with_iobinding(binding)
        self.run_seconds += time.monotonic() - started_at

    def launch(self, binding: ort.IOBinding, graph_id: int) -> None:
        """Queues a run on the compute stream. A `graph_id` replays that CUDA graph, capturing it the first time."""
        self._session.run_with_iobinding(binding, launch_options(graph_id))

    def _extra_bytes(self, prefix: str) -> int:
        """Returns what a token takes beside its keys and values: an fp8 cache's scales, or its hidden state."""
        pools = (
            name for name in self.input_shapes if name.startswith(prefix) and name.endswith((".scales", ".hidden"))
        )
        return sum(prod(self.input_shapes[name][2:]) for name in pools) * self.kv_type.dtype.itemsize


def new_backend(
    target: Target,
    layout: Layout,
    kv_type: FloatType,
    options: ort.SessionOptions,
    kernels: Kernels = frozenset(),
    *,
    is_reference: bool = False,
) -> Backend:
    """Returns the backend for one load of a compiled graph."""
    if layout is Layout.DENSE:
        return DenseBackend(target, kv_type, options, is_reference=is_reference)
    if target.device is Device.CUDA:
        return CudaBackend(target, kv_type, options, kernels)
    return CpuBackend(target, kv_type, options)


def _widen_one_weight_at_a_time(options: ort.SessionOptions) -> None:
    """Keeps the weights in their file, so that the whole model never exists in fp32. It is slow."""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the order in which the nodes were written
    options.add_session_config_entry("session.disable_prepacking", "1")

"""Loads a model in one of the KV layouts, and allocates its caches: a runner's blocks, and a layer group's rows."""

from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.groups.recurrent_states import RecurrentStates
from warmturn_server.kv_cache.groups.window_blocks import WindowBlocks
from warmturn_server.models.compiled_model import Device, ExportedModel, FloatType, Layout, Model
from warmturn_server.runtime.cuda.kernels import Kernels
from warmturn_server.runtime.cuda.runner import GpuOptions, GpuRunner
from warmturn_server.runtime.dense.exported import ExportRunner
from warmturn_server.runtime.dense.runner import DenseRunner
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.runner import Runner


def load_model(
    model: Model,
    layout: Layout,
    kv_type: FloatType,
    threads: int,
    *,
    cuda_graphs: bool = False,
    kernels: Kernels = frozenset(),
    is_reference: bool = False,
    shares_cores: bool = False,
    adapter_ranks: int = 0,
) -> OrtModel:
    """Loads a model's weights onto its device, or with `is_reference` onto the CPU for comparisons."""
    try:
        return OrtModel(
            model,
            layout,
            kv_type,
            threads,
            cuda_graphs=cuda_graphs,
            kernels=kernels,
            is_reference=is_reference,
            shares_cores=shares_cores,
            adapter_ranks=adapter_ranks,
        )
    except Exception as error:  # the runtime's exceptions share no narrower base
        device = "cpu, as the reference" if is_reference else model.target.device
        raise StartupError(f"ONNX Runtime cannot load {model.graph(layout, kv_type)} on {device}: {error}") from error


def new_runner(ort_model: OrtModel, kv_bytes: int, gpu_options: GpuOptions | None = None) -> Runner:
    """Allocates `kv_bytes` of KV cache for a loaded model."""
    model, device = ort_model.model, ort_model.device
    try:
        if isinstance(model, ExportedModel):
            return ExportRunner(ort_model, kv_bytes, model.export)
        group = LayerGroup()
        if model.shape.state_size or ort_model.frees_window_blocks:  # no architecture has both
            group = (RecurrentStates if model.shape.state_size else WindowBlocks)(ort_model, kv_bytes)
        if ort_model.layout is Layout.DENSE:
            return DenseRunner(ort_model, kv_bytes, group)
        if gpu_options or device is Device.CUDA:
            return GpuRunner(ort_model, kv_bytes, group, gpu_options or GpuOptions(model.shape.vocab_size))
        return PagedRunner(ort_model, kv_bytes, group)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot allocate --kv-memory of {kv_bytes} bytes on {device}: {error}") from error


def open_runner(
    model: Model,
    layout: Layout,
    kv_type: FloatType,
    kv_bytes: int,
    threads: int,
    gpu_options: GpuOptions | None = None,
    *,
    is_reference: bool = False,
) -> Runner:
    """Loads a model, allocates `kv_bytes` of KV cache for it, and captures any CUDA graphs."""
    graphs, kernels = (gpu_options.cuda_graphs, gpu_options.kernels) if gpu_options else (False, Kernels())
    ort_model = load_model(
        model, layout, kv_type, threads, cuda_graphs=graphs, kernels=kernels, is_reference=is_reference
    )
    runner = new_runner(ort_model, kv_bytes, gpu_options)
    if isinstance(runner, GpuRunner):
        runner.capture_graphs()
    return runner

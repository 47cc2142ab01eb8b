"""Loads a model in one of the KV layouts."""

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import ExportedModel, FloatType, Layout, Model
from warmturn_server.runtime.dense import DenseRunner
from warmturn_server.runtime.exported import ExportRunner
from warmturn_server.runtime.gpu_options import GpuOptions
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.runner import Runner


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
    """Loads a model and allocates `kv_bytes` of cache. `is_reference` runs it on the CPU, for comparisons."""
    if gpu_options and gpu_options.cuda_graphs and (layout is not Layout.PAGED or model.shape.state_size):
        raise StartupError("--cuda-graphs needs --kv-cache paged, and a model without convolutions")
    device = "cpu, as the reference" if is_reference else model.target.device
    # The runtime's exceptions share no base but Exception.
    try:
        ort_model = OrtModel(model, layout, kv_type, threads, gpu_options or GpuOptions(), is_reference=is_reference)
    except Exception as error:
        raise StartupError(f"ONNX Runtime cannot load {model.graph(layout, kv_type)} on {device}: {error}") from error
    try:
        if isinstance(model, ExportedModel):
            return ExportRunner(ort_model, kv_bytes, model.export)
        return PagedRunner(ort_model, kv_bytes) if layout is Layout.PAGED else DenseRunner(ort_model, kv_bytes)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot allocate --kv-memory of {kv_bytes} bytes on {device}: {error}") from error

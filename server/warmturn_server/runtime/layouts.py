"""Loads a model in one of the KV layouts."""

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import ExportedModel, FloatType, Layout, Model
from warmturn_server.runtime.dense import DenseRunner
from warmturn_server.runtime.exported import ExportRunner
from warmturn_server.runtime.gpu_options import Shortcuts
from warmturn_server.runtime.ort_model import ModelSession
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.runner import Runner


def open_runner(
    model: Model,
    layout: Layout,
    kv_type: FloatType,
    kv_bytes: int,
    threads: int,
    shortcuts: Shortcuts | None = None,
    *,
    is_reference: bool = False,
) -> Runner:
    if shortcuts and shortcuts.captures_graphs and (layout is not Layout.PAGED or model.shape.state_size):
        raise StartupError("--cuda-graphs needs --kv-cache paged, and a model without convolutions")
    device = "cpu, as the reference" if is_reference else model.target.device
    # The runtime's exceptions share no base but Exception.
    try:
        session = ModelSession(model, layout, kv_type, threads, shortcuts or Shortcuts(), is_reference=is_reference)
    except Exception as error:
        raise StartupError(f"ONNX Runtime cannot load {model.graph(layout, kv_type)} on {device}: {error}") from error
    try:
        if isinstance(model, ExportedModel):
            return ExportRunner(session, kv_bytes, model.export)
        return PagedRunner(session, kv_bytes) if layout is Layout.PAGED else DenseRunner(session, kv_bytes)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot allocate --kv-memory of {kv_bytes} bytes on {device}: {error}") from error

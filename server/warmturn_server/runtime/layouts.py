"""Loads a compiled model in one of the KV layouts."""

from warmturn_server.compiled_model import CompiledModel, FloatType, Layout
from warmturn_server.errors import StartupError
from warmturn_server.runtime.dense import DenseRunner
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.runner import Runner
from warmturn_server.runtime.session import ModelSession


def open_runner(
    model: CompiledModel, layout: Layout, kv_type: FloatType, kv_bytes: int, threads: int, *, lean: bool = False
) -> Runner:
    """A `lean` runner is slower, but leaves the weights in their file instead of in memory."""
    device = model.target.device
    # The runtime's exceptions share no base but Exception.
    try:
        session = ModelSession(model, layout, kv_type, threads, lean)
    except Exception as error:
        raise StartupError(f"ONNX Runtime cannot load {model.graph(layout, kv_type)} on {device}: {error}") from error
    try:
        return PagedRunner(session, kv_bytes) if layout is Layout.PAGED else DenseRunner(session, kv_bytes)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"cannot allocate --kv-memory of {kv_bytes} bytes on {device}: {error}") from error

"""Opens ONNX Runtime sessions that stay on the device they were asked for."""

import functools

import onnx
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device
from warmturn_server.runtime.cuda.streams import Stream

CUDA_PROVIDER = "CUDAExecutionProvider"
NO_GRAPH = -1
_WARNINGS, _ERRORS = 2, 3


def open_session(
    graph: str | bytes,
    device: Device,
    options: ort.SessionOptions,
    *,
    may_share_with_cpu: bool = False,
    cuda_graphs: bool = False,
    stream: Stream | None = None,
) -> ort.InferenceSession:
    """Opens a session. Unless it `may_share_with_cpu`, a node that CUDA cannot run is an error."""
    if device is Device.CPU:
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    # Left alone, ONNX Runtime falls back to the CPU for single nodes or the whole graph, and tells no one.
    entry = "session.record_ep_graph_assignment_info" if may_share_with_cpu else "session.disable_cpu_ep_fallback"
    options.add_session_config_entry(entry, "1")
    # The default arena rounds each allocation up to a power of two, which would break the KV budget.
    settings = {"arena_extend_strategy": "kSameAsRequested", "enable_cuda_graph": str(int(cuda_graphs))}
    if stream:
        settings |= {"has_user_compute_stream": "1", "user_compute_stream": str(stream.handle)}
    # Outside the session's log, a ScatterND warns that its indices must not repeat. Ours repeat only with their data.
    options.log_severity_level = _WARNINGS
    ort.set_default_logger_severity(_ERRORS)
    try:
        session = ort.InferenceSession(graph, options, providers=[(CUDA_PROVIDER, settings)], enable_fallback=False)
    finally:
        ort.set_default_logger_severity(_WARNINGS)
    if session.get_providers()[0] != CUDA_PROVIDER:
        raise RuntimeError("ONNX Runtime could not load its CUDA provider")
    return session


@functools.cache
def launch_options(graph_id: int = NO_GRAPH) -> ort.RunOptions:
    """Returns options under which a run returns once its kernels are queued, or once that CUDA graph is."""
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    options.add_run_config_entry("gpu_graph_id", str(graph_id))  # a run that names no graph would be captured
    return options


def operators_left_to_the_cpu(session: ort.InferenceSession) -> list[str]:
    """Returns the operators that a CUDA session with `may_share_with_cpu` runs on the CPU."""
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != CUDA_PROVIDER)
    return sorted({node.op_type for part in parts for node in part.get_nodes()})


def open_small_session(graph: bytes, device: Device, stream: Stream | None = None) -> ort.InferenceSession:
    """Opens a session for a graph without weights, which needs no threads of its own."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    return open_session(graph, device, options, stream=stream)


def open_smallest_session(device: Device) -> ort.InferenceSession:
    """Opens a session that computes y = -x on one float."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    return open_small_session(model.SerializeToString(), device)

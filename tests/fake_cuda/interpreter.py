"""Makes the stand-in GPU compute, under an unchanged server. This checks arithmetic and launches, and is no GPU.

The CUDA backend's graph runs on ONNX Runtime's CPU provider (cpu_graph.py). Our operator launches its kernels through
the stand-in driver, which hands each grid and its arguments to Triton's interpreter.

FAKE_CUDA_FAULT      `KERNEL:crash`, or `KERNEL:wrong` for one that skips its last thread blocks
FAKE_CUDA_SLOW       `own` or `runtime`: whose kernels take longer by the clock of the first-start check
FAKE_CUDA_GRAPH_LOG  a file that gets a line for each run of a model: `capture`, `replay` or `eager`
"""

import ctypes
import functools
import itertools
import os
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

import warmturn_server  # noqa: F401  (it turns ONNX Runtime's telemetry off)

# isort: split
import onnx
import onnxruntime as ort

from tests.fake_cuda import cpu_graph
from warmturn_server.runtime.cpu.kernels import LIBRARY
from warmturn_server.runtime.cuda import runner
from warmturn_server.runtime.cuda.kernels import launch

LAUNCH_FAILED = 719
variants = [None]  # by their handles
device = SimpleNamespace(launches=[], executes=True, num_own_launches=0)
real_session = ort.InferenceSession


def install():
    ctypes.c_char_p.in_dll(ctypes.CDLL(str(LIBRARY)), "warmturn_launch_provider").value = CPU_PROVIDER
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "interpret").value = ctypes.cast(run, ctypes.c_void_p).value
    launch.compile_kernel, ort.InferenceSession = register, open_session
    real_time_step = runner.GpuRunner.time_step

    def time_step(self, step):
        """Launches as usual, but computes nothing, and gives the time that the test asks for."""
        device.executes, before = False, device.num_own_launches
        real_time_step(self, step, rounds=1)
        device.executes = True
        sign = 1 if os.environ.get("FAKE_CUDA_SLOW") == "own" else -1
        return 1000 + sign * (device.num_own_launches - before)

    runner.GpuRunner.time_step = time_step


CPU_PROVIDER = b"CPUExecutionProvider"
_registering = threading.Lock()


def register(variant, capability, most_shared_bytes):
    with _registering:
        variants.append(variant)
        return launch.Binary((len(variants) - 1).to_bytes(8, "little"), variant.kernel, 0)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.POINTER(ctypes.c_long)))
def run(handle, x, y, z, arguments):
    variant = variants[handle]
    values = {name: arguments[index][0] for index, (name, _) in enumerate(variant.types)}
    device.launches.append((handle, x, y, z, [values[name] for name, kind in variant.types if kind == "i32"]))
    is_runtimes = variant.kernel in cpu_graph.KERNELS
    device.num_own_launches += not is_runtimes
    kernel, _, fault = os.environ.get("FAKE_CUDA_FAULT", "").partition(":")
    if kernel == variant.kernel and fault == "crash":
        os.abort()
    try:
        if device.executes and is_runtimes:
            cpu_graph.KERNELS[variant.kernel](**values, **dict(variant.constants))
        elif device.executes:
            interpret(variant, (x, y - (kernel == variant.kernel), z), values)
    except Exception:
        traceback.print_exc()
        return LAUNCH_FAILED
    return 0


def interpret(variant, grid, values):
    tl, interpreter = triton_interpreter()
    function, arguments = launch.kernel_function(variant.kernel).rewrite(), dict(variant.constants)
    for name, kind in variant.types:
        handle = interpreter.TensorHandle(
            np.array([values[name]], np.int32 if kind == "i32" else np.uint64), tl.str_to_ty(kind, None)
        )
        arguments[name] = tl.tensor(handle, handle.dtype)
    interpreter.interpreter_builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):
        for index in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*index)
            function(**arguments)


@functools.cache
def triton_interpreter():
    """Its own conversions truncate to bf16 and lose fp8's carries, and its matmul reads bf16 as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = {tl.float32: np.float32, tl.float16: np.float16, tl.bfloat16: ml_dtypes.bfloat16}
    types[tl.float8e4nv] = ml_dtypes.float8_e4m3fn

    def convert(data, source, target, rounding=None):
        return np.asarray(data).view(types[source]).astype(np.float32).astype(types[target])

    def dot(self, left, right, total, *precision):
        product = np.matmul(*(convert(own.data, own.dtype.scalar, tl.float32) for own in (left, right)))
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter._patch_lang(launch.kernel_function("fp8.quantize").fn)
    return tl, interpreter


def open_session(graph, options, providers, **more):
    if providers == ["CPUExecutionProvider"] or not isinstance(graph, bytes):
        return real_session(graph, options, providers, **more)
    model = onnx.load_from_string(graph)
    if model.graph.name == "negate":  # it allocates the stand-in's memory, which the CPU can read
        return real_session(graph, options, providers, **more)
    return Session(model, options, providers[0][1]["enable_cuda_graph"] == "1")


class Binding:
    def __init__(self):
        self.bound = {}

    def bind_input(self, name, device_type, *place):
        self.bound[name] = "bind_input", "cpu", *place

    def bind_output(self, name, device_type, *place):
        self.bound[name] = "bind_output", "cpu", *place

    def bind_cpu_input(self, name, array):
        self.bound[name] = "bind_cpu_input", array.copy()


class Session:
    """Replays a CUDA graph as a GPU does: with the addresses, shapes and host inputs that it was captured with."""

    def __init__(self, model, cuda_options, captures):
        options, self._is_model = ort.SessionOptions(), "logit_rows" in {item.name for item in model.graph.input}
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if any(tensor.external_data for tensor in model.graph.initializer):
            folder = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder, cuda_options.get_session_config_entry(folder))
            options.register_custom_ops_library(str(LIBRARY))
            model = cpu_graph.for_the_cpu(model)
        self._session = real_session(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self.get_inputs, self.get_outputs = self._session.get_inputs, self._session.get_outputs
        self.run, self.io_binding = self._session.run, Binding
        self._captures, self._graphs = captures, {}

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def run_with_iobinding(self, binding, run_options=None):
        graph_id = int(run_options.get_run_config_entry("gpu_graph_id")) if self._captures and run_options else -1
        key = threading.get_ident(), graph_id
        kind = "eager" if graph_id < 0 else "replay" if key in self._graphs else "capture"
        if self._is_model and (log := os.environ.get("FAKE_CUDA_GRAPH_LOG")):
            with Path(log).open("a") as file:
                print(kind, file=file)
        if kind == "replay":
            bound, launches = self._graphs[key]
            assert self._run(bound) == launches
        elif kind == "capture":
            device.executes = False
            self._graphs[key] = dict(binding.bound), self._run(binding.bound)
            device.executes = True
        else:
            self._run(binding.bound)

    def _run(self, bound):
        binding, device.launches = self._session.io_binding(), []
        for name, (method, *arguments) in bound.items():
            getattr(binding, method)(name, *arguments)
        self._session.run_with_iobinding(binding)
        return device.launches

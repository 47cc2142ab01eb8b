"""The wheels ship no C header, so our own declarations in ort_api.h are held to what the library does."""

import ctypes
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from warmturn_server.models.compiler.graph import Graph, element_type
from warmturn_server.runtime.cpu.kernels.build import SOURCES

PROBE = Path(__file__).with_name("ort_api_probe.c")
DTYPES = [np.float32, np.uint8, np.int32, np.float16, ml_dtypes.bfloat16, np.int64]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", SOURCES, PROBE, "-o", path], check=True)
    return str(path)


def findings(library, dtype=np.float32, shape=(3, 5), **attributes):
    graph, options = Graph(), ort.SessionOptions()
    inputs = [graph.input("matrix", dtype, shape), graph.input("vector", np.int32, [4])]
    graph.node("warmturn::Probe", inputs, [graph.output("findings", np.float32, [1, 7])], **attributes)
    options.register_custom_ops_library(library)
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(graph.serialize(), options, ["CPUExecutionProvider"], enable_fallback=False)
    bits = np.zeros(shape, f"u{np.dtype(dtype).itemsize}")
    matrix = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type(dtype))
    return session.run(None, {"matrix": matrix, "vector": np.array([0, -77, 0, 0], np.int32)})[0][0].tolist()


def test_inputs_attributes_outputs_and_the_parallel_loop(library):
    codes = (ctypes.c_int * len(DTYPES)).in_dll(ctypes.CDLL(library), "type_codes")
    for dtype, code in zip(DTYPES, codes, strict=True):
        assert findings(library, dtype, num_tasks=100) == [code, 3, 5, codes[2], 4, -77, 5050]


def test_statuses_keep_their_code_and_message(library):
    with pytest.raises(Fail, match="a plain failure"):
        findings(library, num_tasks=-1)
    with pytest.raises(InvalidArgument, match="Probe: an input has the wrong number of dimensions"):
        findings(library, shape=(2, 2, 2), num_tasks=1)
    with pytest.raises(Exception, match="num_tasks"):
        findings(library)

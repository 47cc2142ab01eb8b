"""PackedMatMul beside numpy, on a graph as the compiler writes it. Also run under the sanitizers."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.compiled_model import WEIGHTS_FILE, FloatType
from warmturn_server.compiler import quantize
from warmturn_server.compiler.graph import Graph
from warmturn_server.compiler.weights import WeightFile
from warmturn_server.runtime import cpu_operator, packed_weights

# The input's width and the output's, then the bits, and whether it is gated.
CASES = list(itertools.product([(32, 32), (80, 7), (200, 49), (1536, 130)], [8, 4], [False, True]))


class Product:
    def __init__(self, shape, bits, is_gated, library=cpu_operator.LIBRARY):
        (self.width, columns), random, graph = shape, np.random.default_rng(0), Graph()
        x, self._matrices, products = graph.input("x", np.float32, ["rows", self.width]), [], []
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, WEIGHTS_FILE).open("wb") as file:
                weights = WeightFile(file, print)
                for name in ("gate", "value")[: 1 + is_gated]:
                    matrix = random.normal(0, self.width**-0.5, (columns, self.width)).astype(np.float32)
                    matrix[1], matrix[2] = 0, matrix[2] * 1e-9
                    levels, scales = quantize.quantize(matrix, bits, FloatType.FP32)
                    bias = random.normal(0, 1, columns).astype(np.float32)
                    for part, array in {"levels": levels, "scales": scales, "bias": bias}.items():
                        weights._write(f"{name}.{part}", array.shape, array.dtype, [array])
                        graph.weight(weights._written[f"{name}.{part}"])
                    inputs = [x, f"{name}.levels", f"{name}.scales", "", "", f"{name}.bias"]
                    products.append(
                        graph.node("com.microsoft::MatMulNBits", inputs, K=self.width, N=columns, bits=bits)
                    )
                    steps = levels if bits == 8 else np.stack([levels & 15, levels >> 4], -1).reshape(columns, -1, 32)
                    self._matrices.append(
                        (((steps - 2.0 ** (bits - 1)) * scales[..., None]).reshape(columns, -1), bias)
                    )
            if is_gated:
                products = [
                    graph.node("Mul", [graph.node("com.microsoft::QuickGelu", products[:1], alpha=1.0), products[1]])
                ]
            graph.node("Identity", products, [graph.output("y", np.float32, ["rows", columns])])
            model = onnx.load_from_string(graph.serialize())
            self.packed = packed_weights.pack_weights(model, Path(folder, WEIGHTS_FILE)).copy()
        assert [node.op_type for node in model.graph.node] == ["PackedMatMul", "Identity"]
        model.opset_import.append(onnx.helper.make_opsetid("warmturn", 1))
        model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "size"
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(library))
        options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 2
        self._session = ort.InferenceSession(model.SerializeToString(), options)

    def run(self, x):
        return self._session.run(None, {"x": x, packed_weights.INPUT: self.packed})[0]

    def check(self):
        x = np.random.default_rng(1).normal(0, 3, (41, self.width)).astype(np.float32)
        x[3] = 0
        blocks = np.pad(x, ((0, 0), (0, -self.width % 32))).reshape(41, -1, 32)
        largest = np.abs(blocks).max(axis=2, keepdims=True).clip(1e-30)
        rounded = (np.rint(blocks * (np.float32(127) / largest)) * largest / 127).reshape(41, -1)
        expected, *value = (rounded @ matrix.T + bias for matrix, bias in self._matrices)
        expected = expected / (1 + np.exp(-expected)) * value[0] if value else expected
        whole = self.run(x)
        np.testing.assert_allclose(whole, expected, atol=3e-2 if value else 4e-3)  # from the scales' 11 bits
        for count in range(14):
            np.testing.assert_array_equal(self.run(x[:count]), whole[:count])

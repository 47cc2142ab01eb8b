"""MatMulChain beside numpy, on graphs as the compiler writes them. Also run under the sanitizers."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.models.compiled_model import WEIGHTS_FILE, FloatType
from warmturn_server.models.compiler import quantize
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.compiler.weights import WeightFile
from warmturn_server.runtime import chains, kernels

# The input's width and the output's, then the bits, and whether it is gated.
CASES = list(itertools.product([(32, 32), (80, 7), (200, 49), (1536, 130)], [8, 4], [False, True]))


class Rewritten:
    """`_build` adds nodes after the input x, and returns the outputs by their widths."""

    def __init__(self, width, bits, library=kernels.LIBRARY, threads=2):
        self.width, self._bits, self._random, self._graph = width, bits, np.random.default_rng(0), Graph()
        self._matrices, graph = [], self._graph
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, WEIGHTS_FILE).open("wb") as file:
                self._weights = WeightFile(file, print)
                for value, size in self._build(graph.input("x", np.float32, ["rows", width])).items():
                    graph.node("Identity", [value], [graph.output(f"{value}.out", np.float32, ["rows", size])])
            model = onnx.load_from_string(graph.serialize())
            packed = chains.chain_matmuls(model, Path(folder, WEIGHTS_FILE), threads)
        self.packed = packed.copy()  # exactly its size, for the sanitizer
        self.chain_lengths = [a.i for node in model.graph.node for a in node.attribute if a.name == "count"]
        assert {node.op_type for node in model.graph.node} == {"MatMulChain", "Identity"}
        model.opset_import.append(onnx.helper.make_opsetid("warmturn", 1))
        model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "size"
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(library))
        options.enable_cpu_mem_arena, options.intra_op_num_threads = False, threads
        self._session = ort.InferenceSession(model.SerializeToString(), options)

    def run(self, x):
        return self._session.run(None, {"x": x, chains.WEIGHTS_INPUT: self.packed})

    def _weight(self, array):
        self._weights._write(name := f"weight.{len(self._weights._written)}", array.shape, array.dtype, [array])
        return self._graph.weight(self._weights._written[name])

    def _matmul(self, x, width, columns):
        bits, matrix = self._bits, self._random.normal(0, width**-0.5, (columns, width)).astype(np.float32)
        matrix[1], matrix[2] = 0, matrix[2] * 1e-9
        qweight, scales = quantize.quantize(matrix, bits, FloatType.FP32)
        bias = self._random.normal(0, 1, columns).astype(np.float32)
        steps = qweight if bits == 8 else np.stack([qweight & 15, qweight >> 4], -1).reshape(columns, -1, 32)
        self._matrices.append((((steps - 2.0 ** (bits - 1)) * scales[..., None]).reshape(columns, -1), bias))
        inputs = [x, self._weight(qweight), self._weight(scales), "", "", self._weight(bias)]
        return self._graph.node("com.microsoft::MatMulNBits", inputs, K=width, N=columns, bits=bits)

    def _gated(self, x, width, columns):
        gate, value = (self._matmul(x, width, columns) for _ in range(2))
        return self._graph.node("Mul", [self._graph.node("com.microsoft::QuickGelu", [gate], alpha=1.0), value])

    def _multiply(self, x, *matrices):
        blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
        largest = np.abs(blocks).max(axis=2, keepdims=True).clip(1e-30)
        rounded = (np.rint(blocks * (np.float32(127) / largest)) * largest / 127).reshape(len(x), -1)
        result, *value = (rounded @ matrix.T + bias for matrix, bias in matrices)
        return result / (1 + np.exp(-result)) * value[0] if value else result

    def _checked_in_any_batch(self):
        x = np.random.default_rng(1).normal(0, 3, (41, self.width)).astype(np.float32)
        x[3] = 0
        whole = self.run(x)
        for count in range(14):
            for part, all_rows in zip(self.run(x[:count]), whole, strict=True):
                np.testing.assert_array_equal(part, all_rows[:count])
        return x, whole


class QuantizedLinear(Rewritten):
    def __init__(self, shape, bits, is_gated, library=kernels.LIBRARY):
        self._columns, self._is_gated = shape[1], is_gated
        super().__init__(shape[0], bits, library)

    def _build(self, x):
        return {(self._gated if self._is_gated else self._matmul)(x, self.width, self._columns): self._columns}

    def check(self):
        x, (actual,) = self._checked_in_any_batch()
        tolerance = 3e-2 if self._is_gated else 4e-3  # from the scales' 11 bits
        np.testing.assert_allclose(actual, self._multiply(x, *self._matrices), atol=tolerance)


class Layer(Rewritten):
    """What lies between two attentions. It outputs its end, the residual stream, and the values named in `taps`."""

    def __init__(self, *arguments, taps=(), **options):
        self._taps, self._gains = taps, []
        super().__init__(*arguments, **options)

    def _build(self, x):
        width, mixed = self.width, self._matmul(x, self.width, self.width)
        normalized, first_sum = self._add_norm(mixed, x)
        gated = self._gated(normalized, width, 3 * width)
        normalized, last_sum = self._add_norm(self._matmul(gated, 3 * width, width), first_sum)
        tapped = {"mixed": (mixed, width), "first_sum": (first_sum, width), "gated": (gated, 3 * width)}
        return {self._matmul(normalized, width, 50): 50, last_sum: width} | dict(map(tapped.get, self._taps))

    def _add_norm(self, x, residual):
        self._gains.append(gain := self._random.normal(1, 0.3, self.width).astype(np.float32))
        outputs = [self._graph.fresh_name("normalized"), "", "", self._graph.fresh_name("sum")]
        operator = "com.microsoft::SkipSimplifiedLayerNormalization"
        self._graph.node(operator, [x, residual, self._weight(gain)], outputs, epsilon=0.5)
        return outputs[0], outputs[3]

    def check(self):
        def norm(x, gain):
            return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 0.5) * gain

        (x, actual), (mix, gate, up, down, last) = self._checked_in_any_batch(), self._matrices
        stream = x + self._multiply(x, mix)
        stream += self._multiply(self._multiply(norm(stream, self._gains[0]), gate, up), down)
        for mine, expected in zip(actual, (self._multiply(norm(stream, self._gains[1]), last), stream), strict=False):
            np.testing.assert_allclose(mine, expected, atol=0.1)  # a level of an input may round the other way
            assert np.abs(mine - expected).mean() < 5e-3
        return actual[:2]

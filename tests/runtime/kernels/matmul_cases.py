"""MatMulChain and Experts beside numpy, on graphs as the compiler writes them. Also run under the sanitizers."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import WEIGHTS_FILE, Device, FloatType, Precision, Target
from warmturn_server.models.compiler import experts, nodes
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.compiler.weights import WeightFile
from warmturn_server.models.formats.tensors import Codes, Packing, Tensor
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.backend import WEIGHTS_INPUT, CpuBackend

# The input's width and the output's, then the bits, and the gate.
CASES = list(itertools.product([(32, 32), (80, 7), (200, 49), (1536, 130)], [8, 4], [None, Gate.SILU, Gate.TANH_GELU]))
# The forms that only quantized files bring.
PACKINGS = [Packing(4, True), Packing(6), Packing(6, True), Packing(8, True)]
CASES += itertools.product([(32, 7), (1536, 130)], PACKINGS, [None, Gate.SILU])
# The bits, and the experts. The last have several tasks each.
MIXTURES = [
    (8, experts.Experts(5, 1, 32, 32)),
    (4, experts.Experts(8, 3, 64, 96, Gate.TANH_GELU, normalizes=False)),
    (8, experts.Experts(4, 4, 96, 32, Gate.CLAMPED_SILU)),
    (Packing(4, True), experts.Experts(4, 2, 64, 96)),
    (Packing(6), experts.Experts(4, 2, 96, 160)),
    (8, experts.Experts(3, 2, 512, 608)),
]
GATES = {
    Gate.SILU: lambda x, value: x * (1 + np.tanh(x / 2)) / 2 * value,
    Gate.TANH_GELU: lambda x, value: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2 * value,
    Gate.CLAMPED_SILU: lambda x, value: GATES[Gate.SILU](1.702 * x.clip(None, 7), value.clip(-7, 7) + 1) / 1.702,
}


def _rows(piece, rows):
    return Codes(piece.codes[rows], piece.scales[rows], piece.offsets[rows])


class Expanded:
    """`_build` adds nodes after the input x, and returns the outputs by their widths."""

    operators = ("MatMulChain",)
    _gate = Gate.SILU

    def __init__(self, width, bits, library=kernels.LIBRARY, threads=2):
        self.width, self._random, self._graph = width, np.random.default_rng(0), Graph()
        self._packing = bits if isinstance(bits, Packing) else Packing(bits)
        self._matrices, graph = [], self._graph
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, WEIGHTS_FILE).open("wb") as file:
                self._weights = WeightFile(file, int)
                for value, size in self._build(graph.input("x", np.float32, ["rows", width])).items():
                    graph.node("Identity", [value], [graph.output(f"{value}.out", np.float32, ["rows", size])])
            options = ort.SessionOptions()
            options.enable_cpu_mem_arena, options.intra_op_num_threads = False, threads
            backend = CpuBackend(Target(Device.CPU, Precision.INT8), FloatType.FP32, options)
            model = backend.expand(graph.proto(), Path(folder, WEIGHTS_FILE))
        self.packed = backend.more_inputs[WEIGHTS_INPUT].copy()  # exactly its size, for the sanitizer
        self.chain_lengths = [a.i for node in model.graph.node for a in node.attribute if a.name == "count"]
        assert {node.op_type for node in model.graph.node} == {*self.operators, "Identity"}
        model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "size"
        options.register_custom_ops_library(str(library))
        self._session = ort.InferenceSession(model.SerializeToString(), options)

    def run(self, x):
        return self._session.run(None, {"x": x, WEIGHTS_INPUT: self.packed})

    def _weight(self, array):
        self._weights._write(name := f"weight.{len(self._weights._written)}", array.shape, array.dtype, [array])
        return self._graph.weight(self._weights._written[name])

    def _matrix(self, width, columns):
        packing, matrix = self._packing, self._random.normal(0, width**-0.5, (columns, width)).astype(np.float32)
        matrix[1], matrix[2] = 0, matrix[2] * 1e-9
        groups = np.pad(matrix, ((0, 0), (0, -width % 32))).reshape(columns, -1, packing.group_size)
        offsets, middle = groups.mean(axis=2) * packing.has_offsets, 2 ** (packing.bits - 1)
        scales = np.abs(groups).max(axis=2) / middle
        scales[0, 0] *= not packing.has_offsets  # a group of only its offset
        steps = np.rint((groups - offsets[..., None]) / scales[..., None].clip(1e-30)).clip(-middle, middle - 1)
        codes = Codes(steps.astype(np.int8).reshape(columns, -1), scales, offsets)
        bias = self._random.normal(0, 1, columns).astype(np.float32)
        self._matrices.append((codes.floats(), bias))
        tensor = Tensor(Path(), f"matrix.{len(self._matrices)}", matrix.shape, lambda rows: _rows(codes, rows), packing)
        _, *parts = self._weights.quantized([tensor], packing, FloatType.FP32)
        qweight, scales, offsets = (self._graph.weight(part) if part else "" for part in parts)
        return nodes.Matrix(width, columns, qweight, self._weight(bias), packing.bits, scales, offsets)

    def _add(self, kind, *fields):
        return nodes.add(self._graph, kind(self._graph.fresh_name("output"), *fields))

    def _matmul(self, x, width, columns):
        return self._add(nodes.Linear, x, self._matrix(width, columns))

    def _gated(self, x, width, columns):
        return self._add(nodes.GatedLinear, x, self._matrix(width, columns), self._matrix(width, columns), self._gate)

    def _multiply(self, x, *matrices):
        blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
        largest = np.abs(blocks).max(axis=2, keepdims=True).clip(1e-30)
        rounded = (np.rint(blocks * (np.float32(127) / largest)) * largest / 127).reshape(len(x), -1)
        result, *value = (rounded @ matrix.T + bias for matrix, bias in matrices)
        return GATES[self._gate](result, *value) if value else result

    def _checked_in_any_batch(self):
        x = np.random.default_rng(1).normal(0, 3, (131, self.width)).astype(np.float32)
        x[3] = 0
        whole = self.run(x)
        for count in range(14):
            for part, all_rows in zip(self.run(x[:count]), whole, strict=True):
                np.testing.assert_array_equal(part, all_rows[:count])
        return x, whole


class QuantizedLinear(Expanded):
    def __init__(self, shape, bits, gate, library=kernels.LIBRARY):
        self._columns, self._gate = shape[1], gate
        super().__init__(shape[0], bits, library)

    def _build(self, x):
        return {(self._gated if self._gate else self._matmul)(x, self.width, self._columns): self._columns}

    def check(self):
        x, (actual,) = self._checked_in_any_batch()
        tolerance = 3e-2 if self._gate else 4e-3  # from the scales' 11 bits
        np.testing.assert_allclose(actual, self._multiply(x, *self._matrices), atol=tolerance)


class Layer(Expanded):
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
        total = self._graph.fresh_name("sum")
        return self._add(nodes.AddNorm, total, x, residual, self._weight(gain), 0.5), total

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


class Mixture(Expanded):
    """A router and its experts. It outputs the mixture and the router's logits."""

    operators = ("MatMulChain", "Experts")

    def __init__(self, bits, spec, *arguments, **options):
        self._spec, self._gate = spec, spec.gate
        super().__init__(spec.width, bits, *arguments, **options)

    def _build(self, x):
        spec, logits = self._spec, self._matmul(x, self.width, self._spec.count)
        up, down = (
            replace(self._matrix(width, spec.count * columns), columns=columns)
            for width, columns in ((spec.width, 2 * spec.inner_width), (spec.inner_width, spec.width))
        )
        mixed = self._add(nodes.Mixture, x, logits, spec, up, down)
        return {mixed: spec.width, logits: spec.count}

    def check(self):
        (x, (actual, logits)), spec = self._checked_in_any_batch(), self._spec
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = weights * (weights >= np.sort(weights)[:, [-spec.top_k]])
        chosen /= (chosen if spec.normalizes else weights).sum(axis=1, keepdims=True)
        expected = np.zeros_like(x)
        parts = (np.split(part, spec.count) for pair in self._matrices[1:] for part in pair)
        for weight, up, up_bias, down, down_bias in zip(chosen.T, *parts, strict=True):
            inner = self._multiply(x, (up[0::2], up_bias[0::2]), (up[1::2], up_bias[1::2])).astype(np.float32)
            expected += weight[:, None] * self._multiply(inner, (down, down_bias))
        np.testing.assert_allclose(actual, expected, atol=0.15)  # a level of an input may round the other way
        assert np.abs(actual - expected).mean() < 0.01
        return actual

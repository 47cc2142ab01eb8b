"""The layers that architectures are made of. Activations are [tokens, width]: all sequences in one row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import Device, FloatType, Layout, Output, Target
from warmturn_server.models.compiler import attention, convolution, quantize
from warmturn_server.models.compiler.attention import Heads
from warmturn_server.models.compiler.graph import Graph, element_type
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.compiler.weights import WeightFile
from warmturn_server.models.formats.checkpoint import Checkpoint, Tensor

# Even in int4: the head's errors reach the logits undamped, and a tied embedding shares its weights.
_VOCABULARY_BITS = 8


@dataclass(frozen=True)
class Variant:
    """One of the graphs over a target's weights."""

    layout: Layout
    kv_type: FloatType
    is_reference: bool = False  # computes in fp32, whatever the weights are stored as


class Layers:
    """Adds layers to one graph. Methods take the checkpoint's module names, without `.weight`."""

    def __init__(self, checkpoint: Checkpoint, weights: WeightFile, target: Target, variant: Variant) -> None:
        self.graph = Graph()
        self.checkpoint = checkpoint
        self._weights = weights
        self._target = target
        self._variant = variant
        self._stored = target.activations
        self._floats = FloatType.FP32 if variant.is_reference else self._stored

    def embed(self, module: str, vocab_size: int, width: int) -> str:
        """Adds the token embedding, and the `input_ids` input."""
        graph, table = self.graph, self.checkpoint.tensor(f"{module}.weight", vocab_size, width)
        ids = graph.input("input_ids", np.int64, ["tokens"])
        if not self._target.precision.bits:
            return self._look_up(self._weights.floats([table], self._stored), ids)
        qweight, scales = (
            self._look_up(part, ids) for part in self._weights.quantized([table], _VOCABULARY_BITS, self._stored)
        )
        zero = self._computed("zero_level", lambda: np.array([quantize.zero_point(_VOCABULARY_BITS)]))
        scales = graph.node("Unsqueeze", [scales, graph.integers(2)])
        padded_width = quantize.num_blocks(width) * quantize.BLOCK_SIZE
        rows = graph.reshape(graph.node("Mul", [graph.node("Sub", [qweight, zero]), scales]), padded_width)
        return rows if padded_width == width else graph.split(rows, width, padded_width - width)[0]

    def embed_positions(self, module: str, context_length: int, width: int) -> str:
        """Adds a learned position embedding, and the `position_ids` input."""
        table = self._weights.floats([self.checkpoint.tensor(f"{module}.weight", context_length, width)], self._stored)
        return self._look_up(table, self.graph.input("position_ids", np.int64, ["tokens"]))

    def linear(
        self, x: str, in_width: int, modules: Mapping[str, int], *, transposed: bool = False, scale: float = 1
    ) -> str:
        """Adds one matmul for all `modules`, which maps names to output widths. Their outputs are side by side.

        `scale` multiplies the result, at no cost: it goes into the weights.
        """
        read = self.checkpoint.transposed if transposed else self.checkpoint.tensor
        parts = [replace(read(f"{module}.weight", width, in_width), scale=scale) for module, width in modules.items()]
        return self._matmul(x, parts, self._bias(modules, scale), self._target.precision.bits)

    def linear_halves(self, x: str, in_width: int, module: str, width: int) -> list[str]:
        """Adds a matmul for each half of a module without a bias that stacks two, each `width` wide."""
        whole = self.checkpoint.tensor(f"{module}.weight", 2 * width, in_width)
        return [self._matmul(x, [whole.rows(first, width)], [], self._target.precision.bits) for first in (0, width)]

    def scale(self, x: str, factor: float) -> str:
        """Multiplies by a constant. A factor of 1 adds no node."""
        if factor == 1:
            return x
        return self.graph.node("Mul", [x, self._computed(f"scale.{factor}", lambda: np.array([factor]))])

    def output_logits(self, x: str, module: str, vocab_size: int, width: int, scale: float = 1) -> None:
        """Adds the head. The graph outputs its logits for `x` times `scale`, and `x` as the final hidden states."""
        head = self.checkpoint.tensor(f"{module}.weight", vocab_size, width)
        bits = self._target.precision.bits and _VOCABULARY_BITS
        scores = self._matmul(self.scale(x, scale), [head], self._bias({module: vocab_size}), bits)
        for value, name, size in ((scores, Output.LOGITS, vocab_size), (x, Output.HIDDEN_STATES, width)):
            output = self.graph.output(name.value, np.float32, ["rows", size])
            self.graph.node("Cast", [value], [output], to=element_type(np.float32))

    def rms_norm(self, x: str, module: str, width: int, epsilon: float) -> str:
        """Adds an RMS norm."""
        gain = self._vector(f"{module}.weight", width)
        return self.graph.node("SimplifiedLayerNormalization", [x, gain], epsilon=epsilon, axis=-1)

    def add_rms_norm(self, x: str, residual: str, module: str, width: int, epsilon: float) -> tuple[str, str]:
        """Adds `x` to the residual stream. Returns the RMS-normalized sum, and the sum."""
        inputs = [x, residual, self._vector(f"{module}.weight", width)]
        return self._add_and_normalize("SkipSimplifiedLayerNormalization", inputs, epsilon)

    def add_layer_norm(self, x: str, residual: str, module: str, width: int, epsilon: float) -> tuple[str, str]:
        """Adds `x` to the residual stream. Returns the layer-normalized sum, and the sum."""
        inputs = [x, residual, self._vector(f"{module}.weight", width), self._vector(f"{module}.bias", width)]
        return self._add_and_normalize("SkipLayerNormalization", inputs, epsilon)

    def gated_silu(self, gate: str, up: str) -> str:
        """Returns silu(gate) * up."""
        return self.graph.node("Mul", [self.graph.node("com.microsoft::QuickGelu", [gate], alpha=1.0), up])

    def tanh_gelu(self, x: str) -> str:
        """Adds GELU in its tanh approximation."""
        return self.graph.node("com.microsoft::FastGelu", [x])

    def normalize_heads(self, qkv: str, modules: Sequence[str], heads: Heads, epsilon: float) -> str:
        """RMS-normalizes each query head with the first of `modules`, and each key head with the second."""
        graph, widths = self.graph, (heads.q_width, heads.kv_width)
        *parts, values = graph.split(qkv, *widths, heads.kv_width)
        normalized = [
            graph.reshape(self.rms_norm(graph.reshape(part, heads.size), module, heads.size, epsilon), width)
            for part, module, width in zip(parts, modules, widths, strict=True)
        ]
        return graph.node("Concat", [*normalized, values], axis=1)

    def attend(self, qkv: str, layer: int, heads: Heads, rotary: Rotary, window: int | None = None) -> str:
        """Adds causal attention with rotary embedding over the layer's KV cache. `qkv` has all three side by side."""
        tables = [self._computed(f"rotary.{wave.__name__}", partial(rotary.table, wave)) for wave in (np.cos, np.sin)]
        site = attention.Site(self.graph, self._target, self._variant.kv_type, heads, layer, window, qkv, tables)
        mixed = attention.kernel(self._target.device, self._variant.layout)(site)
        return self.graph.declare(mixed, self._floats.dtype, ["tokens", heads.q_width])

    def convolve(self, x: str, layer: int, module: str, width: int, length: int) -> str:
        """Adds a causal depthwise convolution over `length` tokens, with its state."""
        kernel = self.checkpoint.tensor(f"{module}.weight", width, 1, length)

        def tap(lag: int) -> NDArray[Any]:
            return np.concatenate(list(kernel.pieces()))[:, 0, -1 - lag]

        taps = [self._computed(f"{kernel.name}.{lag}", partial(tap, lag)) for lag in range(length)]
        total = convolution.convolve(self.graph, x, layer, width, self._floats, taps)
        bias = self._bias({module: width})
        return self.graph.node("Add", [total, *bias]) if bias else total

    def wanted_rows(self, x: str) -> str:
        """Keeps the rows whose logits were asked for."""
        return self.graph.node("Gather", [x, self.graph.input("logit_rows", np.int64, ["rows"])])

    def _matmul(self, x: str, parts: Sequence[Tensor], bias: list[str], bits: int | None) -> str:
        if not bits:
            weight = self._constant(self._weights.floats(parts, self._stored))
            return self.graph.node("Gemm", [x, weight, *bias], transB=1)
        qweight, scales = self._weights.quantized(parts, bits, self._stored)
        multiplies_in_int8 = self._target.device is Device.CPU and not self._variant.is_reference
        return self.graph.node(
            "com.microsoft::MatMulNBits",
            [x, self.graph.weight(qweight), self._constant(scales), *(["", "", *bias] if bias else [])],
            K=parts[0].shape[1],
            N=qweight.dims[0],
            bits=bits,
            block_size=quantize.BLOCK_SIZE,
            accuracy_level=4 if multiplies_in_int8 else 0,
        )

    def _add_and_normalize(self, operator: str, inputs: Sequence[str], epsilon: float) -> tuple[str, str]:
        normalized, total = self.graph.fresh_name("normalized"), self.graph.fresh_name("residual")
        self.graph.node(f"com.microsoft::{operator}", inputs, [normalized, "", "", total], epsilon=epsilon)
        return normalized, total

    def _bias(self, modules: Mapping[str, int], scale: float = 1) -> list[str]:
        """Returns the modules' stacked bias, if any. It goes by the tensors, since configs often lack the flag."""
        if not any(f"{module}.bias" in self.checkpoint for module in modules):
            return []

        def stack() -> NDArray[Any]:
            pieces: list[NDArray[np.float32]] = []
            for module, width in modules.items():
                name = f"{module}.bias"
                present = name in self.checkpoint
                pieces += self.checkpoint.tensor(name, width).pieces() if present else [np.zeros(width, np.float32)]
            return np.concatenate(pieces) * np.float32(scale)

        return [self._computed("+".join(modules) + ".bias", stack)]

    def _vector(self, name: str, width: int) -> str:
        return self._constant(self._weights.floats([self.checkpoint.tensor(name, width)], self._stored))

    def _computed(self, name: str, compute: Callable[[], NDArray[Any]]) -> str:
        return self._constant(self._weights.computed(name, compute, self._stored))

    def _constant(self, weight: onnx.TensorProto) -> str:
        return self._as_floats(self.graph.weight(weight), weight)

    def _look_up(self, table: onnx.TensorProto, rows: str) -> str:
        return self._as_floats(self.graph.node("Gather", [self.graph.weight(table), rows]), table)

    def _as_floats(self, x: str, origin: onnx.TensorProto) -> str:
        wanted = element_type(self._floats.dtype)
        return x if origin.data_type == wanted else self.graph.node("Cast", [x], to=wanted)

"""The layers that architectures are made of. Activations are [tokens, width]: all sequences in one row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn_server.compiled_model import FloatType, Layout, ModelShape, Precision, Target
from warmturn_server.compiler import attention, quantize
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.compiler.graph import Graph, element_type
from warmturn_server.compiler.weights import WeightFile


class Layers:
    """Adds layers to one graph. Methods take the checkpoint's module names, without `.weight`."""

    def __init__(
        self, checkpoint: Checkpoint, weights: WeightFile, target: Target, layout: Layout, kv_type: FloatType
    ) -> None:
        self.graph = Graph()
        self.checkpoint = checkpoint
        self._weights = weights
        self._target = target
        self._layout = layout
        self._kv_type = kv_type
        self._floats = target.activations

    def embed(self, module: str, vocab_size: int, width: int) -> str:
        table = self.checkpoint.tensor(f"{module}.weight", vocab_size, width)
        stored = self._floats
        if self._target.precision is Precision.INT8:
            # Only the rows in use are ever read, so 16 bits cost little and keep the input exact.
            stored = FloatType.BF16 if table.float_type is FloatType.BF16 else FloatType.FP16
        weight = self.graph.weight(self._weights.floats(table.name, [table], stored))
        rows = self.graph.node("Gather", [weight, self.graph.input("input_ids", np.int64, ["tokens"])])
        return rows if stored is self._floats else self.graph.node("Cast", [rows], to=element_type(self._floats.dtype))

    def linear(self, x: str, in_width: int, modules: Mapping[str, int]) -> str:
        """One product for all `modules` (name to output width), with their outputs side by side."""
        parts = [self.checkpoint.tensor(f"{module}.weight", width, in_width) for module, width in modules.items()]
        name = "+".join(part.name for part in parts)
        bias = self._bias(modules)
        if self._target.precision is not Precision.INT8:
            weight = self.graph.weight(self._weights.floats(name, parts, self._floats))
            return self.graph.node("Gemm", [x, weight, *bias], transB=1)
        levels, scales = map(self.graph.weight, self._weights.int8(name, parts))
        return self.graph.node(
            "com.microsoft::MatMulNBits",
            [x, levels, scales, *(["", "", *bias] if bias else [])],
            K=in_width,
            N=sum(modules.values()),
            bits=8,
            block_size=quantize.BLOCK_SIZE,
            accuracy_level=4,  # multiplies in int8
        )

    def rms_norm(self, x: str, module: str, width: int, epsilon: float) -> str:
        return self.graph.node("SimplifiedLayerNormalization", [x, self._gain(module, width)], epsilon=epsilon, axis=-1)

    def add_rms_norm(self, x: str, residual: str, module: str, width: int, epsilon: float) -> tuple[str, str]:
        """Returns the normalized sum, and the sum."""
        normalized, total = self.graph.fresh_name("normalized"), self.graph.fresh_name("residual")
        inputs = [x, residual, self._gain(module, width)]
        operator = "com.microsoft::SkipSimplifiedLayerNormalization"
        self.graph.node(operator, inputs, [normalized, "", "", total], epsilon=epsilon)
        return normalized, total

    def gated_silu(self, gate: str, up: str) -> str:
        return self.graph.node("Mul", [self.graph.node("com.microsoft::QuickGelu", [gate], alpha=1.0), up])

    def attend(self, qkv: str, layer: int, shape: ModelShape, frequencies: NDArray[np.float32]) -> str:
        def table(name: str, wave: Callable[[NDArray[Any]], NDArray[Any]]) -> str:
            def compute() -> NDArray[Any]:
                angles = np.outer(np.arange(shape.context_length, dtype=np.float32), frequencies)
                return wave(angles).astype(self._floats.dtype)

            return self.graph.weight(self._weights.computed(name, compute))

        rotary = [table("rotary.cos", np.cos), table("rotary.sin", np.sin)]
        add_attention = attention.kernel(self._target.device, self._layout)
        mixed = add_attention(attention.Site(self.graph, self._target, self._kv_type, shape, layer, qkv, rotary))
        return self.graph.declare(mixed, self._floats.dtype, ["tokens", shape.num_heads * shape.head_size])

    def wanted_rows(self, x: str) -> str:
        """Keeps the rows whose logits were asked for."""
        return self.graph.node("Gather", [x, self.graph.input("logit_rows", np.int64, ["rows"])])

    def output_logits(self, x: str, vocab_size: int) -> None:
        logits = self.graph.output("logits", np.float32, ["rows", vocab_size])
        self.graph.node("Cast", [x], [logits], to=element_type(np.float32))

    def _gain(self, module: str, width: int) -> str:
        gain = self.checkpoint.tensor(f"{module}.weight", width)
        return self.graph.weight(self._weights.floats(gain.name, [gain], self._floats))

    def _bias(self, modules: Mapping[str, int]) -> list[str]:
        """Goes by the tensors, because configurations often lack the flag."""
        if not any(f"{module}.bias" in self.checkpoint for module in modules):
            return []

        def stack() -> NDArray[Any]:
            pieces: list[NDArray[np.float32]] = []
            for module, width in modules.items():
                name = f"{module}.bias"
                present = name in self.checkpoint
                pieces += self.checkpoint.tensor(name, width).pieces() if present else [np.zeros(width, np.float32)]
            return np.concatenate(pieces).astype(self._floats.dtype)

        return [self.graph.weight(self._weights.computed("+".join(modules) + ".bias", stack))]

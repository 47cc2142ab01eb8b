"""The activations of MLPs."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.config import Config

CLAMP_LIMIT, CLAMPED_SLOPE = 7.0, 1.702
# By transformers' names: the operator, and its attributes.
_PLAIN: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("com.microsoft::Gelu", {}),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), ("com.microsoft::FastGelu", {})),
    **dict.fromkeys(("silu", "swish"), ("com.microsoft::QuickGelu", {"alpha": 1.0})),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
}


def named_in(config: Config, key: str, default: str = "gelu") -> Callable[[Graph, str], str]:
    """Returns what adds the activation that a key of config.json names."""
    config.require(key, *_PLAIN)
    operator, attributes = _PLAIN[str(config.get(key, default))]
    return lambda graph, x: graph.node(operator, [x], **attributes)


class Gate(IntEnum):
    """How an MLP combines its gate and its value. runtime/cpu/kernels/matmul.h has the same numbers."""

    SILU = 1
    TANH_GELU = 2
    CLAMPED_SILU = 3  # gpt-oss's, which is only for fp32 here: on CUDA its experts' operator has it
    SQUARED_RELU = 4

    @property
    def num_parts(self) -> int:
        """2 where a gate and a value have a matrix each, and 1 where they are the same."""
        return 1 if self is Gate.SQUARED_RELU else 2

    def apply(self, graph: Graph, gate: str, value: str) -> str:
        """Adds the activation of `gate`, times `value`."""
        if self is Gate.SQUARED_RELU:
            return graph.node("Mul", [graph.node("Relu", [gate]), value])
        if self is Gate.TANH_GELU:
            return graph.node("Mul", [graph.node("com.microsoft::FastGelu", [gate]), value])
        slope = 1.0
        if self is Gate.CLAMPED_SILU:
            slope, low, high = CLAMPED_SLOPE, graph.scalar(-CLAMP_LIMIT), graph.scalar(CLAMP_LIMIT)
            gate = graph.node("Min", [gate, high])
            value = graph.node("Add", [graph.node("Clip", [value, low, high]), graph.scalar(1)])
        return graph.node("Mul", [graph.node("com.microsoft::QuickGelu", [gate], alpha=slope), value])

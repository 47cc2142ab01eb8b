"""The whole nodes of a compiled graph. They say what a layer computes, and a backend says how, as the graph loads.

Each is stored as an ONNX node in our own domain, with its fields as JSON. So fields may be added with a default, but
not renamed. A field of type `str` is the name of a value or an initializer, and is empty if there is none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args

import msgspec
import onnx

from warmturn_server.models.cache_specs import Heads
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.graph import LAYERS_DOMAIN, Graph
from warmturn_server.models.formats.tensors import Packing

_OUTPUT_FIELDS = "output", "sum"


@dataclass(frozen=True)
class MatrixPart:
    """Columns of a matmul that are rows of one of the checkpoint's modules, so that an adapter can change them."""

    runs: tuple[tuple[int, int], ...]  # of those rows, as the first and a count
    module: str = ""  # empty if no adapter can
    module_rows: int = 0
    scale: float = 1


@dataclass(frozen=True)
class Matrix:
    """The weights of a matmul: floats, or integer or fp8 codes with their scales and perhaps offsets."""

    width: int
    columns: int
    weight: str
    bias: str = ""
    bits: int = 0  # 0 for floats
    scales: str = ""
    offsets: str = ""
    fp8_group: int = 0  # if its codes are fp8, the inputs that share a scale
    parts: tuple[MatrixPart, ...] = ()  # empty if adapters can change none of it

    @property
    def packing(self) -> Packing:
        """The form of its codes."""
        return Packing(self.bits, bool(self.offsets), fp8_group=self.fp8_group)


@dataclass(frozen=True)
class Linear:
    """Multiplies `x` by a matrix."""

    output: str
    x: str
    matrix: Matrix


@dataclass(frozen=True)
class GatedLinear:
    """The first half of a gated MLP: the activation of `x` times one matrix, times `x` times another of its form."""

    output: str
    x: str
    gate: Matrix
    value: Matrix
    activation: Gate


@dataclass(frozen=True)
class GatedHalves:
    """The activation of the first `width` columns of `x`, times the other `width`."""

    output: str
    x: str
    width: int
    activation: Gate


@dataclass(frozen=True)
class AddNorm:
    """Adds `x` to the residual stream, and RMS-normalizes that `sum`."""

    output: str
    sum: str
    x: str
    residual: str
    gain: str
    epsilon: float


@dataclass(frozen=True)
class HeadNorms:
    """The gains of the RMS norms of each query head and each key head."""

    query: str
    key: str
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """Causal attention over a KV cache, with its norms and rotary embedding. `qkv` has all three side by side."""

    output: str
    qkv: str
    heads: Heads
    layer: int
    cache_layer: int  # whose cache it uses. If that is an earlier one, a kernel may write its keys and values again
    window: int | None
    is_in_window_group: bool  # a paged cache frees the blocks that its window has left
    cos: str
    sin: str
    sinks: str = ""
    norms: HeadNorms | None = None
    sees_whole_image: bool = False  # a token sees up to its position in the input `last_visible`
    rotary_axes: tuple[int, ...] = ()  # for each frequency, the column of the input `rotary_positions` that turns it


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts. The initializers of each matrix are [experts, columns, ...]."""

    output: str
    x: str
    router_logits: str
    experts: Experts
    up: Matrix  # if it is gated, gate rows and value rows alternate
    down: Matrix


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution, whose recurrent state is its last inputs."""

    output: str
    x: str
    taps: tuple[str, ...]  # `taps[lag]` weighs the input of `lag` tokens earlier
    layer: int
    width: int
    has_fp32_state: bool


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net over a recurrent state."""

    output: str
    qkv: str
    decay: str  # for each value head, before its activation
    beta: str  # the same, for the rate of the update
    gate: str  # each head's result is normalized, and multiplied by the SiLU of this
    a_log: str
    dt_bias: str
    gain: str
    epsilon: float
    layer: int
    state_shape: tuple[int, ...]  # heads, value size, key size
    key_heads: int = 0  # a folder without it also has its convolutions in plain operators


@dataclass(frozen=True)
class Mamba:
    """Mamba-2's scan. Its state is like a delta net's, but each token only adds to it, and nothing is normalized."""

    output: str
    qkv: str  # C, B and x
    decay: str  # each head's time step, before its activation
    a_log: str
    dt_bias: str
    layer: int
    state_shape: tuple[int, ...]  # heads, head size, state size
    key_heads: int  # Mamba's groups


@dataclass(frozen=True)
class KeptStates:
    """Writes each token's hidden state to its place in the paged cache, from where a draft head reads it."""

    output: str
    x: str
    width: int


Node = Linear | GatedLinear | GatedHalves | AddNorm | Attention | Mixture | Convolution | DeltaNet | Mamba | KeptStates
_KINDS = {kind.__name__: kind for kind in get_args(Node)}


def add(graph: Graph, node: Node) -> str:
    """Adds a whole node to a graph, and returns its output."""
    outputs = [getattr(node, name) for name in _OUTPUT_FIELDS if hasattr(node, name)]
    operator = f"{LAYERS_DOMAIN}::{type(node).__name__}"
    return graph.node(operator, list(_inputs(node)), outputs, fields=msgspec.json.encode(node))


def read(stored: onnx.NodeProto) -> Node | None:
    """Returns the whole node that an ONNX node holds, or None if it is a plain operator."""
    if stored.domain != LAYERS_DOMAIN:
        return None
    node: Node = msgspec.json.decode(stored.attribute[0].s, type=_KINDS[stored.op_type])
    return node


def _inputs(part: Any) -> Iterator[str]:
    for field in fields(part):
        if is_dataclass(value := getattr(part, field.name)):
            yield from _inputs(value)
        elif field.name not in _OUTPUT_FIELDS:
            yield from (
                name for name in (value if isinstance(value, tuple) else [value]) if name and isinstance(name, str)
            )

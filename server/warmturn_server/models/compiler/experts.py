"""A mixture of experts: its weights, ONNX Runtime's operator on CUDA, and a loop over the chosen experts on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
import onnx

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import quantize
from warmturn_server.models.compiler.activations import CLAMP_LIMIT, CLAMPED_SLOPE, Gate
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.tensors import Packing, Tensor, concatenate

METADATA_KEY = "experts"


@dataclass(frozen=True)
class Experts:
    """The sizes and the rules of one layer's experts. A row's experts are weighed by a softmax of its router logits."""

    count: int
    top_k: int
    width: int
    inner_width: int
    gate: Gate = Gate.SILU
    normalizes: bool = True  # the softmax is over the chosen experts alone

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise StartupError(f"config.json: a token cannot choose {self.top_k} of {self.count} experts")
        if self.width % quantize.BLOCK_SIZE or self.inner_width % quantize.BLOCK_SIZE:
            raise StartupError(f"config.json: the widths of experts must be multiples of {quantize.BLOCK_SIZE}")


@dataclass(frozen=True)
class ExpertWeights:
    """The matrices of all experts, one above the other. In `up`, gate rows and value rows alternate."""

    up: Tensor
    down: Tensor
    biases: tuple[Tensor, ...] = ()  # for both, or neither


@dataclass(frozen=True)
class Matrices:
    """The initializers of one matmul of all experts, as [experts, columns, ...]."""

    weight: str
    scales: str = ""
    bias: str = ""
    offsets: str = ""
    bits: int = 0  # if they are not the mixture's

    def packing(self, mixture: "Mixture") -> Packing:
        """Returns the form of quantized matrices."""
        return Packing(self.bits or mixture.bits or 0, bool(self.offsets))


@dataclass(frozen=True)
class Mixture:
    """One layer's experts in a graph. A loop carries this as metadata, for runtime/chains.py."""

    experts: Experts
    x: str
    router_logits: str
    up: Matrices
    down: Matrices
    bits: int | None


def read_gated(
    checkpoint: Checkpoint,
    module: str,
    experts: Experts,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    output_scale: Callable[[int], float] = lambda _: 1,
    stacked_names: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> ExpertWeights:
    """Finds experts that are stored in two stacked tensors, or each in three of its own with these `names`."""
    count, width, inner = experts.count, experts.width, experts.inner_width
    if f"{module}.{stacked_names[0]}" in checkpoint:
        ups = [checkpoint.tensor(f"{module}.{stacked_names[0]}", count, 2 * inner, width)]
        downs = [checkpoint.tensor(f"{module}.{stacked_names[1]}", count, width, inner)]
    else:
        ups = [
            checkpoint.tensor(f"{module}.{i}.{name}.weight", inner, width) for i in range(count) for name in names[:2]
        ]
        downs = [checkpoint.tensor(f"{module}.{i}.{names[2]}.weight", width, inner) for i in range(count)]
    alternating = np.arange(count * 2 * inner).reshape(count, 2, inner).swapaxes(1, 2).ravel()
    scales = np.array([output_scale(index) for index in range(count)], np.float32).repeat(width)
    up, down = concatenate(ups, f"{module}.up"), concatenate(downs, f"{module}.down")
    return ExpertWeights(up.take(alternating), down.scaled(scales))


def read_transposed(checkpoint: Checkpoint, module: str, experts: Experts) -> ExpertWeights:
    """Finds experts as gpt-oss stores them: stacked, with inputs before outputs, interleaved, and with biases."""
    count, width, inner = experts.count, experts.width, experts.inner_width
    shapes = {f"{module}.gate_up_proj": (width, 2 * inner), f"{module}.down_proj": (inner, width)}
    up, down = (
        concatenate([checkpoint.tensor(name, count, *shape).transposed()], name) for name, shape in shapes.items()
    )
    biases = tuple(checkpoint.tensor(f"{name}_bias", count, shape[1]) for name, shape in shapes.items())
    return ExpertWeights(up, down, biases)


def by_expert(tensor: onnx.TensorProto, count: int) -> onnx.TensorProto:
    """Returns a stacked initializer as [experts, columns, the rest]."""
    shaped = onnx.TensorProto()
    shaped.CopyFrom(tensor)
    shaped.dims[:] = count, tensor.dims[0] // count, int(np.prod(tensor.dims[1:]))
    return shaped


def fused(graph: Graph, mixture: Mixture) -> str:
    """Adds ONNX Runtime's operator for CUDA."""
    experts, up, down = mixture.experts, mixture.up, mixture.down
    activation = {
        Gate.SILU: {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0},
        Gate.TANH_GELU: {"activation_type": "geglu"},
        Gate.CLAMPED_SILU: {
            "activation_type": "swiglu",
            "activation_alpha": CLAMPED_SLOPE,
            "activation_beta": 1.0,
            "swiglu_limit": CLAMP_LIMIT,
        },
    }
    routing = {"k": experts.top_k, "normalize_routing_weights": int(experts.normalizes), "swiglu_fusion": 1}
    attributes = {**routing, **activation[experts.gate]}  # type: ignore[dict-item]
    if not mixture.bits:
        inputs = [mixture.x, mixture.router_logits, up.weight, up.bias, down.weight, down.bias]
        return graph.node("com.microsoft::MoE", inputs, (), **attributes)
    inputs = [mixture.x, mixture.router_logits, up.weight, up.scales, up.bias, down.weight, down.scales, down.bias]
    blocks = {"expert_weight_bits": mixture.bits, "block_size": quantize.BLOCK_SIZE, "weights_prepacked": 0}
    return graph.node("com.microsoft::QMoE", inputs, (), **attributes, **blocks)


def loop(graph: Graph, mixture: Mixture, stored: FloatType) -> str:
    """Adds a loop, in fp32 and standard operators, that runs each chosen expert on the rows that chose it."""
    experts, logits = mixture.experts, mixture.router_logits
    scores, choices = graph.fresh_name("scores"), graph.fresh_name("choices")
    ranked = logits if experts.normalizes else graph.node("Softmax", [logits])
    graph.node("TopK", [ranked, graph.integers(experts.top_k)], [scores, choices])
    weights = graph.node("Softmax", [scores]) if experts.normalizes else scores
    chosen = graph.node("Unique", [choices])
    zeros = graph.node("ConstantOfShape", [graph.node("Shape", [mixture.x])])

    body = Graph(prefix := graph.fresh_name("loop") + ".")
    expert = body.node("Gather", [chosen, body.input(f"{prefix}step", np.int64, [])])
    body.node("Identity", [body.input(f"{prefix}on", np.bool_, [])], [body.output(f"{prefix}goes_on", np.bool_, [])])
    total = body.input(f"{prefix}total", np.float32, [f"{prefix}rows", experts.width])
    places = body.node("Transpose", [body.node("NonZero", [body.node("Equal", [choices, expert])])])
    rows = body.node("Gather", [places, body.integers(0)], axis=1)

    def multiply(x: str, matrices: Matrices, width: int) -> str:
        def own(name: str) -> str:
            return body.cast(body.node("Gather", [name, expert]), stored.dtype, np.float32)

        packing = matrices.packing(mixture)
        matrix = _dequantize(body, matrices, expert, packing, own) if mixture.bits else own(matrices.weight)
        bias = [own(matrices.bias)] if matrices.bias else []
        return body.node("Gemm", [x, body.reshape(matrix, width), *bias], transB=1)

    both = multiply(body.node("GatherND", [mixture.x, rows]), mixture.up, experts.width)
    gate, value = (body.reshape(part, experts.inner_width) for part in body.split(body.reshape(both, 2), 1, 1))
    result = multiply(experts.gate.apply(body, gate, value), mixture.down, experts.inner_width)
    weighed = body.node("Mul", [result, body.reshape(body.node("GatherND", [weights, places]), 1)])
    output = body.output(f"{prefix}sum", np.float32, [f"{prefix}rows", experts.width])
    body.node("ScatterND", [total, rows, weighed], [output], reduction="add")

    mixed = graph.node("Loop", [graph.node("Size", [chosen]), graph.scalar(1, np.bool_), zeros], body=body.proto())
    graph.describe_last_node(METADATA_KEY, msgspec.json.encode(mixture).decode())
    return mixed


def _dequantize(body: Graph, matrices: Matrices, expert: str, packing: Packing, own: Callable[[str], str]) -> str:
    codes, bits = body.node("Gather", [matrices.weight, expert]), packing.stored_bits
    if bits == 4:
        codes, low_bits, shift = body.reshape(codes, 1), body.scalar(15, np.uint8), body.scalar(4, np.uint8)
        nibbles = body.node("BitwiseAnd", [codes, low_bits]), body.node("BitShift", [codes, shift], direction="RIGHT")
        codes = body.node("Concat", nibbles, axis=1)
    blocks = body.cast(body.reshape(codes, packing.group_size), np.uint8, np.float32)
    steps = body.node("Sub", [blocks, body.scalar(quantize.zero_point(bits))])
    scaled = body.node("Mul", [steps, body.reshape(own(matrices.scales), 1)])
    return body.node("Add", [scaled, body.reshape(own(matrices.offsets), 1)]) if matrices.offsets else scaled

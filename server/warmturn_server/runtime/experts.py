"""A mixture of experts in ONNX Runtime's operators: its own on CUDA, and a loop over the chosen experts on a CPU."""

from collections.abc import Callable

import numpy as np

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import quantize
from warmturn_server.models.compiler.activations import CLAMP_LIMIT, CLAMPED_SLOPE, Gate
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.compiler.nodes import Matrix, Mixture


def fused(graph: Graph, mixture: Mixture) -> str:
    """Adds ONNX Runtime's operator for CUDA."""
    experts, up, down = mixture.experts, mixture.up, mixture.down
    activation = {
        Gate.SILU: {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0},
        Gate.TANH_GELU: {"activation_type": "geglu"},
        Gate.SQUARED_RELU: {"activation_type": "relu2", "swiglu_fusion": 0},
        Gate.CLAMPED_SILU: {
            "activation_type": "swiglu",
            "activation_alpha": CLAMPED_SLOPE,
            "activation_beta": 1.0,
            "swiglu_limit": CLAMP_LIMIT,
        },
    }
    routing = {"k": experts.top_k, "normalize_routing_weights": int(experts.normalizes), "swiglu_fusion": 1}
    attributes = {**routing, **activation[experts.gate]}  # type: ignore[dict-item]
    if not up.bits:
        inputs = [mixture.x, mixture.router_logits, up.weight, up.bias, down.weight, down.bias]
        return graph.node("com.microsoft::MoE", inputs, (), **attributes)
    inputs = [mixture.x, mixture.router_logits, up.weight, up.scales, up.bias, down.weight, down.scales, down.bias]
    blocks = {"expert_weight_bits": up.bits, "block_size": quantize.BLOCK_SIZE, "weights_prepacked": 0}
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

    def multiply(x: str, matrices: Matrix) -> str:
        def own(name: str) -> str:
            return body.cast(body.node("Gather", [name, expert]), stored.dtype, np.float32)

        matrix = _dequantize(body, matrices, expert, own) if matrices.bits else own(matrices.weight)
        bias = [own(matrices.bias)] if matrices.bias else []
        return body.node("Gemm", [x, body.reshape(matrix, matrices.width), *bias], transB=1)

    both = multiply(body.node("GatherND", [mixture.x, rows]), mixture.up)
    gate = value = both
    if experts.gate.num_parts == 2:
        gate, value = (body.reshape(part, experts.inner_width) for part in body.split(body.reshape(both, 2), 1, 1))
    result = multiply(experts.gate.apply(body, gate, value), mixture.down)
    weighed = body.node("Mul", [result, body.reshape(body.node("GatherND", [weights, places]), 1)])
    output = body.output(f"{prefix}sum", np.float32, [f"{prefix}rows", experts.width])
    body.node("ScatterND", [total, rows, weighed], [output], reduction="add")

    return graph.node("Loop", [graph.node("Size", [chosen]), graph.scalar(1, np.bool_), zeros], body=body.proto())


def _dequantize(body: Graph, matrices: Matrix, expert: str, own: Callable[[str], str]) -> str:
    codes, bits = body.node("Gather", [matrices.weight, expert]), matrices.packing.stored_bits
    if bits == 4:
        codes, low_bits, shift = body.reshape(codes, 1), body.scalar(15, np.uint8), body.scalar(4, np.uint8)
        nibbles = body.node("BitwiseAnd", [codes, low_bits]), body.node("BitShift", [codes, shift], direction="RIGHT")
        codes = body.node("Concat", nibbles, axis=1)
    blocks = body.cast(body.reshape(codes, matrices.packing.group_size), np.uint8, np.float32)
    steps = body.node("Sub", [blocks, body.scalar(quantize.zero_point(bits))])
    scaled = body.node("Mul", [steps, body.reshape(own(matrices.scales), 1)])
    return body.node("Add", [scaled, body.reshape(own(matrices.offsets), 1)]) if matrices.offsets else scaled

"""Recurrent layers in ONNX Runtime's operators, over packed sequences whose states live in pools on the device.

A convolution's state is the last few inputs before some position. The step's *rows* are each sequence's starting
state, followed by the new tokens; kv_cache/groups/recurrent_states.py says which to read and which to save.
"""

import numpy as np

from warmturn_server.models.compiled_model import FloatType, present_name
from warmturn_server.models.compiler.graph import Graph, Shape
from warmturn_server.models.compiler.nodes import Convolution, DeltaNet, Mamba


def convolve(graph: Graph, node: Convolution, floats: FloatType) -> str:
    """Adds a convolution."""
    x, taps, width, history = node.x, node.taps, node.width, len(node.taps) - 1
    stored = FloatType.FP32 if node.has_fp32_state else floats
    pool_shape: Shape = ["slots", history, width]
    pool = graph.input(f"past_conv.{node.layer}", stored.dtype, pool_shape)
    states = graph.node("Gather", [pool, graph.input("conv_read_slots", np.int64, ["sequences"])])
    rows = graph.node("Concat", [graph.cast(graph.reshape(states, width), stored.dtype, floats.dtype), x], axis=0)

    saved = graph.node("Gather", [rows, graph.input("conv_saved_rows", np.int64, ["saves", history])])
    _save_states(graph, pool, pool_shape, stored, graph.cast(saved, floats.dtype, stored.dtype))

    total = graph.node("Mul", [x, taps[0]])
    for lag in range(1, len(taps)):
        earlier = graph.node("Gather", [rows, graph.input(f"conv_lag_rows.{lag}", np.int64, ["tokens"])])
        total = graph.node("Add", [total, graph.node("Mul", [earlier, taps[lag]])])
    return total


def scan(graph: Graph, node: DeltaNet | Mamba, floats: FloatType) -> str:
    """Adds the recurrence of a gated delta net or of Mamba, between a gather and a scatter of its states."""
    num_heads, value_size, key_size = node.state_shape
    if isinstance(node, DeltaNet):
        qkv, beta, rule = node.qkv, node.beta, {"beta_activation": "sigmoid", "qk_l2_norm": 1}
    else:  # the operator takes values that are multiplied by their time steps already
        both, values = graph.split(node.qkv, 2 * node.key_heads * key_size, num_heads * value_size)
        times = graph.node("Add", [graph.cast(node.decay, floats.dtype, np.float32), node.dt_bias])
        steps = graph.reshape(graph.cast(graph.node("Softplus", [times]), np.float32, floats.dtype), 1)
        values = graph.reshape(graph.node("Mul", [graph.reshape(values, value_size), steps]), num_heads * value_size)
        qkv, beta, rule = graph.node("Concat", [both, values], axis=1), "", {"update_rule": "gated", "scale": 1.0}
    pool_shape: Shape = ["slots", *node.state_shape]
    pool = graph.input(f"past_matrices.{node.layer}", np.float32, pool_shape)
    states = graph.node("Gather", [pool, graph.input("conv_read_slots", np.int64, ["sequences"])])
    starts = graph.input("state_starts", np.int32, ["sequences_and_one"])
    mixed, final = graph.fresh_name("mixed"), graph.fresh_name("state")
    graph.node(
        "com.microsoft::GatedDeltaNet",
        [qkv, "", "", starts, node.decay, beta, states, node.a_log, node.dt_bias],
        [mixed, final],
        gate_activation="softplus",
        **rule,
    )
    _save_states(graph, pool, pool_shape, FloatType.FP32, final)
    return graph.reshape(mixed, num_heads * value_size)


def _save_states(graph: Graph, pool: str, shape: Shape, stored: FloatType, states: str) -> None:
    """Writes states into their pool. The output is bound to the pool itself, so only their slots are touched."""
    slots = graph.input("conv_write_slots", np.int64, ["saves", 1])
    graph.node("ScatterND", [pool, slots, states], [graph.output(present_name(pool), stored.dtype, shape)])

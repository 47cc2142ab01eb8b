"""Recurrent layers over packed sequences, whose states live in pools on the device.

A convolution's state is the last few inputs before some position. The step's *rows* are each sequence's starting
state, followed by the new tokens; runtime/recurrent_states.py says which rows to read and which to save.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmturn_server.models.compiled_model import FloatType, present_name
from warmturn_server.models.compiler.graph import Graph, Shape


def convolve(
    graph: Graph, x: str, layer: int, width: int, floats: FloatType, stored: FloatType, taps: Sequence[str]
) -> str:
    """Adds the convolution of `x`. `taps[lag]` weighs the input of `lag` tokens earlier."""
    history = len(taps) - 1
    pool_shape: Shape = ["slots", history, width]
    pool = graph.input(f"past_conv.{layer}", stored.dtype, pool_shape)
    states = graph.node("Gather", [pool, graph.input("conv_read_slots", np.int64, ["sequences"])])
    rows = graph.node("Concat", [graph.cast(graph.reshape(states, width), stored.dtype, floats.dtype), x], axis=0)

    saved = graph.node("Gather", [rows, graph.input("conv_saved_rows", np.int64, ["saves", history])])
    _save(graph, pool, pool_shape, stored, graph.cast(saved, floats.dtype, stored.dtype))

    total = graph.node("Mul", [x, taps[0]])
    for lag in range(1, len(taps)):
        earlier = graph.node("Gather", [rows, graph.input(f"conv_lag_rows.{lag}", np.int64, ["tokens"])])
        total = graph.node("Add", [total, graph.node("Mul", [earlier, taps[lag]])])
    return total


class DeltaNet(NamedTuple):
    """The values that go into one layer's gated delta net. It gives a sequence's state only after its last token."""

    qkv: str
    decay: str  # for each value head, before its activation
    beta: str  # the same, for the rate of the update
    gate: str  # each head's result is normalized, and multiplied by the SiLU of this
    a_log: str
    dt_bias: str
    gain: str
    epsilon: float


def delta_net(graph: Graph, net: DeltaNet, layer: int, matrices: Sequence[int]) -> str:
    """Adds ONNX Runtime's operators, between a gather and a scatter of the states."""
    pool_shape: Shape = ["slots", *matrices]
    pool = graph.input(f"past_matrices.{layer}", np.float32, pool_shape)
    states = graph.node("Gather", [pool, graph.input("conv_read_slots", np.int64, ["sequences"])])
    starts = graph.input("state_starts", np.int32, ["sequences_and_one"])
    mixed, final = graph.fresh_name("mixed"), graph.fresh_name("state")
    graph.node(
        "com.microsoft::GatedDeltaNet",
        [net.qkv, "", "", starts, net.decay, net.beta, states, net.a_log, net.dt_bias],
        [mixed, final],
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )
    _save(graph, pool, pool_shape, FloatType.FP32, final)
    inputs = [graph.reshape(mixed, matrices[0] * matrices[1]), net.gain, net.gate]
    return graph.node("com.microsoft::GatedRMSNorm", inputs, epsilon=net.epsilon, activation="silu")


def delta_net_in_place(graph: Graph, net: DeltaNet, layer: int, matrices: Sequence[int]) -> str:
    """Adds our own CPU operator, which works in the pool and keeps each matrix transposed."""
    heads, value_size, key_size = matrices
    places = [
        graph.input(f"past_matrices.{layer}", np.float32, ["slots", heads, key_size, value_size]),
        graph.input("state_starts", np.int32, ["sequences_and_one"]),
        graph.input("conv_read_slots", np.int64, ["sequences"]),
        graph.input("conv_write_slots", np.int64, ["saves", 1]),
    ]
    weights = net.a_log, net.dt_bias, net.gain, graph.scalar(net.epsilon)
    mixed = graph.node("warmturn::DeltaNet", [net.qkv, net.decay, net.beta, net.gate, *places, *weights])
    return graph.declare(mixed, np.float32, ["tokens", heads * value_size])


def _save(graph: Graph, pool: str, shape: Shape, stored: FloatType, states: str) -> None:
    """The output is bound to the pool itself, so that only the written slots are touched."""
    slots = graph.input("conv_write_slots", np.int64, ["saves", 1])
    graph.node("ScatterND", [pool, slots, states], [graph.output(present_name(pool), stored.dtype, shape)])

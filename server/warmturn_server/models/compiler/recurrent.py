"""Recurrent layers over packed sequences, whose states live in pools on the device.

A convolution's state is the last few inputs before some position. The step's *rows* are each sequence's starting
state, followed by the new tokens; kv_cache/groups/recurrent_states.py says which to read and which to save.
"""

from collections.abc import Sequence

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
    save_states(graph, pool, pool_shape, stored, graph.cast(saved, floats.dtype, stored.dtype))

    total = graph.node("Mul", [x, taps[0]])
    for lag in range(1, len(taps)):
        earlier = graph.node("Gather", [rows, graph.input(f"conv_lag_rows.{lag}", np.int64, ["tokens"])])
        total = graph.node("Add", [total, graph.node("Mul", [earlier, taps[lag]])])
    return total


def save_states(graph: Graph, pool: str, shape: Shape, stored: FloatType, states: str) -> None:
    """Writes states into their pool. The output is bound to the pool itself, so only their slots are touched."""
    slots = graph.input("conv_write_slots", np.int64, ["saves", 1])
    graph.node("ScatterND", [pool, slots, states], [graph.output(present_name(pool), stored.dtype, shape)])

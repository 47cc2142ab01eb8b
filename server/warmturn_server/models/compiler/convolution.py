"""A causal depthwise convolution over packed sequences, whose states live in a pool on the device.

A state is the last few inputs before some position. The step's *rows* are each sequence's starting state, followed by
the new tokens; runtime/conv_states.py says which rows to read and which to save.
"""

from collections.abc import Sequence

import numpy as np

from warmturn_server.models.compiled_model import FloatType, present_name
from warmturn_server.models.compiler.graph import Graph, Shape


def convolve(graph: Graph, x: str, layer: int, width: int, floats: FloatType, taps: Sequence[str]) -> str:
    """Adds the convolution of `x`. `taps[lag]` weighs the input of `lag` tokens earlier."""
    history = len(taps) - 1
    pool_shape: Shape = ["slots", history, width]
    pool = graph.input(f"past_conv.{layer}", floats.dtype, pool_shape)
    states = graph.node("Gather", [pool, graph.input("conv_read_slots", np.int64, ["sequences"])])
    rows = graph.node("Concat", [graph.reshape(states, width), x], axis=0)

    # The output is bound to the pool itself, so that only the written slots are touched.
    saved = graph.node("Gather", [rows, graph.input("conv_saved_rows", np.int64, ["saves", history])])
    slots = graph.input("conv_write_slots", np.int64, ["saves", 1])
    graph.node("ScatterND", [pool, slots, saved], [graph.output(present_name(pool), floats.dtype, pool_shape)])

    total = graph.node("Mul", [x, taps[0]])
    for lag in range(1, len(taps)):
        earlier = graph.node("Gather", [rows, graph.input(f"conv_lag_rows.{lag}", np.int64, ["tokens"])])
        total = graph.node("Add", [total, graph.node("Mul", [earlier, taps[lag]])])
    return total

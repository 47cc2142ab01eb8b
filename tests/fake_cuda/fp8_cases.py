"""Prints, as JSON, how far the fp8 kernels are from numpy with the same rounding. Run it in the interpreter."""

import json

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.models.cache_specs import Heads
from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.compiler.quantize import to_fp8
from warmturn_server.runtime.cpu.kernels import LIBRARY
from warmturn_server.runtime.cuda import attention_plan, operators
from warmturn_server.runtime.devices import find_gpu

BF16, random = FloatType.BF16, np.random.default_rng(0)


def in_bf16(values):
    return values.astype(BF16.dtype).astype(np.float32)


def constant(graph, values):
    return graph.weight(onnx.numpy_helper.from_array(values, graph.fresh_name(f"constant{random.integers(1e9)}")))


def error_of(graph, result, expected, inputs):
    graph.node("Cast", [result], [graph.output("y", np.float32, [None, None])], to=onnx.TensorProto.FLOAT)
    (options := ort.SessionOptions()).register_custom_ops_library(str(LIBRARY))
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (actual,) = ort.InferenceSession(graph.serialize(), options, ["CPUExecutionProvider"]).run(None, inputs)
    return float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def matmul_error(num_rows, width, group):
    graph, depth = Graph(), min(group, operators.FP8_DEPTH)
    x, bias = (
        in_bf16(random.normal(size=(num_rows, width)) * random.lognormal(size=width)),
        in_bf16(random.normal(size=150)),
    )
    weight = to_fp8(
        (random.normal(size=(150 * width // group, group)) * random.lognormal(size=(150 * width // group, 1))).astype(
            np.float32
        )
    )
    rounded = (
        to_fp8(np.pad(x, ((0, 0), (0, -width % depth))).reshape(-1, depth)).floats().reshape(num_rows, -1)[:, :width]
    )
    codes, scales = (constant(graph, own.reshape(150, -1)) for own in (weight.codes, weight.scales))
    matrix = nodes.Matrix(width, 150, codes, constant(graph, bias.astype(BF16.dtype)), 8, scales, fp8_group=group)
    result = operators.fp8_matmul(graph, constant(graph, x.astype(BF16.dtype)), matrix, BF16)
    return error_of(graph, result, rounded @ weight.floats().reshape(150, -1).T + bias, {})


def cache_error(num_tokens=40, size=48):
    """Values of very different sizes, which fp8 without scales would flush to zero or clip."""
    graph, qkv = Graph(), random.normal(size=(num_tokens, 3, size))
    qkv = in_bf16(qkv * np.array([1e-3, 1e3, 1e-4])[:, None])
    scales = in_bf16(np.abs(qkv).max(axis=2, keepdims=True)) / 15.5
    _, keys, values = ((qkv / scales).astype(ml_dtypes.float8_e3m4).astype(np.float32) * scales).transpose(1, 0, 2)
    weights = np.tril(np.exp(qkv[:, 0] @ keys.T * size**-0.5))
    x, cos, sin = (
        constant(graph, own.astype(BF16.dtype))
        for own in (qkv.reshape(num_tokens, -1), np.ones((256, 8)), np.zeros((256, 8)))
    )
    node = nodes.Attention("", x, Heads(1, 1, size), 0, 0, None, False, cos, sin)
    inputs = {name: own.copy() for name, own in attention_plan.plan([num_tokens], [0], 1).items()}
    for name, width in {"key": size, "value": size, "scales": 4}.items():  # as NaN, which must not be read
        inputs[f"past_key_values.0.{name}"] = np.full((1, 256, 1, width), 255, np.uint8)
    result = operators.attention(graph, node, BF16, FloatType.FP8, 256, 8)
    expected = weights @ values / weights.sum(axis=1, keepdims=True)
    return error_of(graph, result, expected, inputs | {"block_tables": np.zeros((1, 1, 2), np.int32)})


if __name__ == "__main__":
    find_gpu()
    cases = [(rows, *sizes) for rows in (3, 17, 130, 520) for sizes in ((208, 208), (256, 64 if rows < 100 else 128))]
    print(json.dumps({str(case): matmul_error(*case) for case in cases} | {"cache": cache_error()}))

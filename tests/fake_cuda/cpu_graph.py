"""Lets the CPU provider run the CUDA backend's graph: what only CUDA has is replaced by its definition.

So the runtime's own CUDA kernels are not checked here, only how we feed them.
"""

import ctypes

import ml_dtypes
import numpy as np
import onnx

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.experts import Experts
from warmturn_server.models.compiler.graph import Graph
from warmturn_server.models.compiler.nodes import Matrix, Mixture
from warmturn_server.runtime import experts
from warmturn_server.runtime.cuda.kernels.launch import Launch, Pointer, Result, Size, add_node

FLOAT = onnx.TensorProto.FLOAT
SIXTEEN_BITS = {onnx.TensorProto.FLOAT16: np.float16, onnx.TensorProto.BFLOAT16: ml_dtypes.bfloat16}
TESTS = {"Equal", "GreaterOrEqual"}
MOVES_DATA = {"Cast", "Concat", "Gather", "Launch", "Reshape", "ScatterND", "Split", "Squeeze", "Unsqueeze", "Identity"}


def for_the_cpu(model):
    """Each operator computes in fp32 and rounds its outputs to the type of its first input, as CUDA's do."""
    graph, tensors = Graph("cpu."), {tensor.name: tensor for tensor in model.graph.initializer}
    graph.adopt_values(model.graph)
    types = {item.name: item.type.tensor_type.elem_type for item in model.graph.input}
    types |= {name: tensor.data_type for name, tensor in tensors.items()}
    for node in model.graph.node:
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type in MOVES_DATA:
            graph.adopt_node(node)
            if node.op_type != "Launch":
                types |= dict.fromkeys(node.output, attributes.get("to") or types.get(node.input[0], FLOAT))
        elif node.op_type == "PagedAttention":
            add_paged_attention(graph, node, attributes, model, tensors, SIXTEEN_BITS[types[node.input[3]]])
        else:
            is_float = [name and types.get(name, FLOAT) in (FLOAT, *SIXTEEN_BITS) for name in node.input]
            inputs = [
                graph.node("Cast", [name], to=FLOAT) if own else name
                for name, own in zip(node.input, is_float, strict=True)
            ]
            outputs = [
                name and (name if at and node.op_type in ("TopK", "GatedDeltaNet") else f"{name}.fp32")
                for at, name in enumerate(node.output)
            ]
            add_in_fp32(graph, node, inputs, outputs, attributes, tensors)
            for wide, name in zip(outputs, node.output, strict=True):
                if wide != name:
                    is_test = node.op_type in TESTS
                    like = [] if is_test else [node.input[node.op_type == "Where"]]
                    graph.node("Identity" if is_test else "CastLike", [wide, *like], [name])
            if node.op_type in TESTS:
                types[node.output[0]] = onnx.TensorProto.BOOL
    return graph.model()


def add_in_fp32(graph, node, inputs, outputs, attributes, tensors):
    if node.op_type == "SwiGLU":
        gate, value = graph.fresh_name("gate"), graph.fresh_name("value")
        graph.node("Split", inputs, [gate, value], axis=1, num_outputs=2)
        graph.node("Mul", [graph.node("Mul", [gate, graph.node("Sigmoid", [gate])]), value], outputs)
    elif node.op_type in ("MoE", "QMoE"):
        x, router_logits, *rest = inputs
        bits, half = attributes.get("expert_weight_bits", 0), len(rest) // 2
        (count, num_rows, _), (_, width, _) = (tensors[node.input[2 + at]].dims for at in (0, half))
        kinds = {b"geglu": Gate.TANH_GELU, b"relu2": Gate.SQUARED_RELU, b"swiglu": Gate.SILU}
        gate = Gate.CLAMPED_SILU if "swiglu_limit" in attributes else kinds[attributes["activation_type"]]
        inner = num_rows // (1 + attributes["swiglu_fusion"])
        up, down = (
            Matrix(depth, columns, own[0], own[-1], bits, own[1] if bits else "")
            for depth, columns, own in ((width, num_rows, rest[:half]), (inner, width, rest[half:]))
        )
        spec = Experts(count, attributes["k"], width, inner, gate, bool(attributes["normalize_routing_weights"]))
        graph.node(
            "Identity", [experts.loop(graph, Mixture("", x, router_logits, spec, up, down), FloatType.FP32)], outputs
        )
    elif node.op_type == "MatMulBlockQuantizedFp8Weight":
        x, codes, scales, *rest = inputs
        groups = graph.reshape(graph.node("Cast", [codes], to=FLOAT), attributes["block_size"])
        weight = graph.reshape(graph.node("Mul", [groups, graph.reshape(scales, 1)]), tensors[codes].dims[1])
        graph.node("Gemm", [x, weight, *rest[1:]], outputs, transB=1)
    else:
        graph.node(f"{node.domain}::{node.op_type}", inputs, outputs, **attributes)


def add_paged_attention(graph, node, attributes, model, tensors, floats):
    names = dict(
        zip(
            (0, 3, 4, 8, 9, 11, 12, 13),
            ("qkv", "keys", "values", "cos", "sin", "sinks", "q_gain", "k_gain"),
            strict=True,
        )
    )
    arguments = {name: Pointer(node.input[at], floats) if node.input[at] else None for at, name in names.items()}
    arguments |= {
        name: Pointer(node.input[at], np.int32)
        for at, name in {5: "starts", 6: "past", 7: "table", 16: "bounds"}.items()
    }
    arguments |= {"out": Pointer(node.output[0], floats), "count": Size(node.input[6]), "width": Size(node.input[7], 1)}
    pool = next(item for item in model.graph.input if item.name == node.input[3])
    *_, block, kv_heads, size = (dim.dim_value for dim in pool.type.tensor_type.shape.dim)
    half = attributes["do_rotary"] and (tensors.get(node.input[8]) or tensors[f"{node.input[8]}.fp16"]).dims[1]
    shape = attributes["num_heads"], kv_heads, size, block, half, attributes["local_window_size"]
    constants = {"shape": shape, "epsilon": attributes.get("qk_norm_epsilon"), "floats": floats}
    result = Result(arguments["out"], Size(node.input[0]), attributes["num_heads"] * size)
    add_node(graph, [result], [Launch("PagedAttention", (1, 1, 1), arguments, constants)])


def at(address, dtype, *shape, index=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address + int(index) * size), dtype).reshape(shape)


def paged_attention(
    *,
    qkv,
    keys,
    values,
    cos,
    sin,
    sinks,
    q_gain,
    k_gain,
    starts,
    past,
    table,
    bounds,
    out,
    count,
    width,
    shape,
    epsilon,
    floats,
):
    heads, kv_heads, size, block, half, window = shape
    starts, past, table = at(starts, np.int32, count + 1), at(past, np.int32, count), at(table, np.int32, count, width)
    most_new, longest, at_least = at(bounds, np.int32, 3)
    assert np.diff(starts).max() <= most_new
    assert at_least <= (past + np.diff(starts)).max() <= longest
    for first, end, before, blocks in zip(starts, starts[1:], past, table, strict=False):
        length = before + end - first
        x = at(qkv, floats, starts[-1], heads + 2 * kv_heads, size)[first:end].astype(np.float32)
        q, k, v = np.split(x, [heads, heads + kv_heads], axis=1)
        c, s = (at(own, floats, length, 1, half)[before:].astype(np.float32) if half else 0 for own in (cos, sin))
        for own, gain in ((q, q_gain), (k, k_gain)):
            if gain:
                own *= at(gain, floats, size).astype(np.float32) / np.sqrt((own**2).mean(2, keepdims=True) + epsilon)
            left, right = own[..., :half], own[..., half : 2 * half]
            left[:], right[:] = left * c - right * s, right * c + left * s
        cached = []
        for pool, new in ((keys, k), (values, v)):
            pages = [at(pool, floats, block, kv_heads, size, index=own) for own in blocks[: -(-length // block)]]
            for position, row in enumerate(new, before):
                pages[position // block][position % block] = row
            cached.append(
                np.concatenate(pages)[:length].astype(np.float32).repeat(heads // kv_heads, 1).transpose(1, 0, 2)
            )
        age = np.arange(before, length)[:, None] - np.arange(length)
        scores = q.transpose(1, 0, 2) @ cached[0].transpose(0, 2, 1) * size**-0.5
        scores = np.where((age >= 0) & ((window < 0) | (age < window)), scores, -np.inf)
        weights = np.exp(scores - (top := scores.max(2, keepdims=True)))
        total = weights.sum(2, keepdims=True) + (
            np.exp(at(sinks, floats, heads, 1, 1).astype(np.float32) - top) if sinks else 0
        )
        at(out, floats, starts[-1], heads, size)[first:end] = (weights / total @ cached[1]).transpose(1, 0, 2)


KERNELS = {"PagedAttention": paged_attention}

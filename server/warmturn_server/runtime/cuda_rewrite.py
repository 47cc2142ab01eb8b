"""Tunes a compiled CUDA graph as it loads, so that folders from every earlier compiler get the same kernels."""

import onnx

from warmturn_server.runtime.chains import drop_unused

METADATA_INPUT = "attention_metadata"

_QUERY_NORM, _KEY_NORM, _BIAS = 12, 13, 5  # input indices of PagedAttention and MatMulNBits
_FUSED_TILE = 64
_NORMALIZED_HEADS = ["Reshape", "Reshape", "Split"]


def session_entries(graph: onnx.GraphProto) -> dict[str, str]:
    """Returns the session settings that go with a tuned graph."""
    depths = [onnx.helper.get_node_attr_value(node, "K") for node in graph.node if node.op_type == "MatMulNBits"]
    return {
        # Quantized matmuls otherwise expand their whole weight to 16 bits in every step of more than a few rows.
        # The runtime also accepts a K of whole blocks that is not whole tiles, and then has no kernel for it.
        "ep.cuda.fpa_intb_gemm": str(int(all(depth % _FUSED_TILE == 0 for depth in depths))),
        # In the arena, the first copy of each weight that those matmuls repack would never go back to the device.
        "session.use_device_allocator_for_initializers": "1",
        # It would fold the Add of `_split_off_biases` back into the matmul.
        "optimization.disable_specified_optimizers": "MatMulNBitsFusion",
        # Saves three kernels a layer. The block tables that they would clamp come from our own cache manager.
        "session.paged_attention.skip_input_sanitizer": "1",
    }


def tune(graph: onnx.GraphProto) -> None:
    """Rewrites a paged graph for split-KV decode, fused quantized matmuls, and q/k norm inside the attention."""
    for item in graph.input:
        if item.name == METADATA_INPUT:  # flash attention splits a long sequence only if given a third entry
            item.type.tensor_type.shape.dim[0].dim_value = 3
    _fuse_head_norms(graph)
    _split_off_biases(graph)
    drop_unused(graph)


def convert_to_bf16(graph: onnx.GraphProto) -> None:
    """Makes an fp16 graph compute in bf16. ONNX Runtime folds the casts of its weights as it loads."""
    fp16, bf16 = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    for item in (*graph.input, *graph.output, *graph.value_info):
        if item.type.tensor_type.elem_type == fp16:
            item.type.tensor_type.elem_type = bf16
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == fp16:
            node.attribute[0].i = bf16
    for tensor in graph.initializer:
        if tensor.data_type == fp16:
            name, tensor.name = tensor.name, f"{tensor.name}.fp16"
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=bf16))


def _fuse_head_norms(graph: onnx.GraphProto) -> None:
    """Replaces the Split, norms and Concat of `Layers.normalize_heads` with two inputs of the attention."""
    makers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        # Other graphs join their queries, keys and values too, but not with values straight from the projection.
        joined = makers[node.input[0]].input if node.op_type == "PagedAttention" else []
        if len(joined) == 3 and [makers[name].op_type for name in joined if name in makers] == _NORMALIZED_HEADS:
            query_norm, key_norm = (makers[makers[name].input[0]] for name in joined[:2])
            node.input[0] = makers[joined[2]].input[0]
            node.input[_QUERY_NORM], node.input[_KEY_NORM] = query_norm.input[1], key_norm.input[1]
            epsilon = onnx.helper.get_node_attr_value(query_norm, "epsilon")
            node.attribute.append(onnx.helper.make_attribute("qk_norm_epsilon", epsilon))


def _split_off_biases(graph: onnx.GraphProto) -> None:
    """A quantized matmul with a bias would not get the fused kernel."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "MatMulNBits" and len(node.input) > _BIAS:
            bias, output = node.input[_BIAS], node.output[0]
            del node.input[3:]
            node.output[0] = f"{output}.unbiased"
            graph.node.insert(index + 1, onnx.helper.make_node("Add", [node.output[0], bias], [output]))

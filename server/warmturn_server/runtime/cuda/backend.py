"""The graph of the paged layout on a GPU."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType, Target
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.runtime.backend import Backend, attention_attributes
from warmturn_server.runtime.cpu.kernels import LIBRARY
from warmturn_server.runtime.cuda import operators
from warmturn_server.runtime.cuda.kernels import Kernel, Kernels

# Bounds on a step's lengths. Without them on the host, the attention synchronises with the device in every layer.
METADATA_INPUT = "attention_metadata"

_FUSED_TILE = 64
_SESSION_ENTRIES = {
    # In the arena, the first copy of each weight that the fused matmuls repack would never go back to the device.
    "session.use_device_allocator_for_initializers": "1",
    # It would fold a bias back into its matmul.
    "optimization.disable_specified_optimizers": "MatMulNBitsFusion",
    # Saves three kernels a layer. The block tables that they would clamp come from our own cache manager.
    "session.paged_attention.skip_input_sanitizer": "1",
}


class CudaBackend(Backend):
    """Expands a graph for the chosen `kernels`, and elsewhere for flash attention and fused quantized matmuls."""

    def __init__(self, target: Target, kv_type: FloatType, options: ort.SessionOptions, kernels: Kernels) -> None:
        super().__init__(target, kv_type, options)
        self._kernels, self._compute_type = kernels, target.compute_type(kv_type)
        if kernels - {Kernel.CUDNN_ATTENTION}:
            options.register_custom_ops_library(str(LIBRARY))
        # A session reads it as it opens.
        os.environ["ORT_ENABLE_CUDNN_FLASH_ATTENTION"] = str(int(Kernel.CUDNN_ATTENTION in kernels))

    def expand(self, compiled: onnx.GraphProto, weights: Path) -> onnx.ModelProto:
        model = super().expand(compiled, weights)
        if self._compute_type is not self.target.activations:
            _convert_to_bf16(model.graph)
        # Quantized matmuls otherwise expand their whole weight to 16 bits in every step of more than a few rows.
        # The runtime also accepts a K of whole blocks that is not whole tiles, and then has no kernel for it.
        depths = [onnx.helper.get_node_attr_value(n, "K") for n in model.graph.node if n.op_type == "MatMulNBits"]
        fuses = all(depth % _FUSED_TILE == 0 for depth in depths)
        for name, value in (_SESSION_ENTRIES | {"ep.cuda.fpa_intb_gemm": str(int(fuses))}).items():
            self.options.add_session_config_entry(name, value)
        return model

    def attention(self, node: nodes.Attention) -> str:
        if Kernel.ATTENTION in self._kernels:
            sizes = self.target.block_size, self.tensors[node.cos].dims[1]
            for_images = self.last_visible(node), self.angle_rows(node)
            return operators.attention(self.graph, node, self._compute_type, self.kv_type, *sizes, *for_images)
        if node.rotary_axes:
            node = replace(node, qkv=self.rotated_heads(node), cos="", sin="", norms=None)
        block, norms = [self.target.block_size, node.heads.kv_count, node.heads.size], node.norms
        # Flash attention splits a long sequence only if it is given a third bound.
        bounds = self.graph.input(METADATA_INPUT, np.int32, [3])
        inputs = [node.qkv, "", "", *self.paged_cache(node, block, block), node.cos, node.sin, "", node.sinks]
        inputs += [*((norms.query, norms.key) if norms else ("", "")), "", "", bounds]
        attributes = attention_attributes(node) | ({"qk_norm_epsilon": norms.epsilon} if norms else {})
        return self.graph.node("com.microsoft::PagedAttention", inputs, (), do_rotary=int(bool(node.cos)), **attributes)

    def gated_halves(self, node: nodes.GatedHalves) -> str:
        if node.activation is Gate.SILU:
            return self.graph.node("com.microsoft::SwiGLU", [node.x])
        return super().gated_halves(node)

    def convolution(self, node: nodes.Convolution) -> str:
        if Kernel.RECURRENT in self._kernels:
            return operators.convolution(self.graph, node, self._compute_type)
        return super().convolution(node)

    def scan(self, node: nodes.DeltaNet | nodes.Mamba) -> str:
        if Kernel.RECURRENT in self._kernels and node.key_heads:
            return operators.scan(self.graph, node, self._compute_type)
        return super().scan(node)

    def multiply(self, x: str, matrix: nodes.Matrix) -> str:
        if matrix.fp8_group and Kernel.FP8_MATMUL in self._kernels:
            return operators.fp8_matmul(self.graph, x, matrix, self._compute_type)
        if matrix.fp8_group or not (matrix.bits and matrix.bias):
            return super().multiply(x, matrix)
        # With its bias, it would not get the fused kernel.
        return self.graph.node("Add", [super().multiply(x, replace(matrix, bias="")), matrix.bias])


def _convert_to_bf16(graph: onnx.GraphProto) -> None:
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

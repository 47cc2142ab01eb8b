"""Expands a compiled graph's whole nodes into operators as it loads, so that one folder suits any machine."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.models.compiled_model import KEPT_STATES, FloatType, Target
from warmturn_server.models.compiler import nodes, rotary
from warmturn_server.models.compiler.graph import Graph, Shape
from warmturn_server.runtime import experts, recurrent
from warmturn_server.runtime.adapters import OWNERS_INPUT, TOKENS_INPUT, Sites, pool_names
from warmturn_server.runtime.batch import Bytes


class Backend(ABC):
    """Expands one graph into ONNX Runtime's own operators. A subclass has the attention, and any faster kernels.

    The method for a whole node adds operators to `graph`, and returns the last one's output or the node's own.
    """

    def __init__(
        self, target: Target, kv_type: FloatType, options: ort.SessionOptions, *, is_reference: bool = False
    ) -> None:
        """Loading adds the graph's settings to the session's `options`. With `is_reference`, it computes in fp32."""
        self.target, self.kv_type, self.options = target, kv_type, options
        self.floats = FloatType.FP32 if is_reference else target.activations
        self._multiplies_in_int8 = target.activations is FloatType.FP32 and not is_reference
        self.graph = Graph("expanded.")
        self.num_readers = Counter[str]()  # of each value in the compiled graph
        self.tensors: dict[str, onnx.TensorProto] = {}  # the compiled graph's initializers
        self.more_inputs: dict[str, Bytes] = {}  # that each run must be given
        self.adapter_sites: Sites | None = None  # set it before loading, for a graph that takes adapters
        self._wanted_rows = {"logit_rows"}  # the values that have only the rows whose output is wanted
        self._angle_rows: dict[tuple[int, ...], str] = {}
        self._adapter_values: dict[tuple[bool, int], str] = {}

    def load(self, path: Path) -> onnx.ModelProto:
        """Reads a compiled graph, and returns the model to run."""
        compiled = onnx.load(path, load_external_data=False).graph
        places = [entry for tensor in compiled.initializer for entry in tensor.external_data if entry.key == "location"]
        # The runtime refuses weights that are a link out of their folder, as those in the Hub's cache are.
        weights = path.with_name(places[0].value).resolve()
        for place in places:
            place.value = weights.name
        self.options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(weights.parent)
        )
        return self.expand(compiled, weights)

    def expand(self, compiled: onnx.GraphProto, weights: Path) -> onnx.ModelProto:
        """Returns a model with operators in place of the whole nodes. `weights` is the file of its initializers."""
        self.graph.adopt_values(compiled)
        self.tensors = {tensor.name: tensor for tensor in compiled.initializer}
        self.num_readers.update(name for stored in compiled.node for name in stored.input)
        self.num_readers.update(output.name for output in compiled.output)
        for stored in compiled.node:
            if not self._wanted_rows.isdisjoint(stored.input):
                self._wanted_rows.update(filter(None, stored.output))
            if not (node := nodes.read(stored)):
                self.graph.adopt_node(stored)
            elif self._expand_node(node) != node.output:
                self.graph.name_last_output(node.output)
        self.finish(weights)
        return self.graph.model()

    def finish(self, weights: Path) -> None:  # noqa: B027
        """Adds the operators of the nodes that a subclass has deferred in order to fuse them."""

    def _expand_node(self, node: nodes.Node) -> str:
        match node:
            case nodes.Linear():
                return self.linear(node)
            case nodes.GatedLinear():
                return self.gated_linear(node)
            case nodes.GatedHalves():
                return self.gated_halves(node)
            case nodes.AddNorm():
                return self.add_norm(node)
            case nodes.Attention():
                return self.attention(node)
            case nodes.Mixture():
                return self.mixture(node)
            case nodes.Convolution():
                return self.convolution(node)
            case nodes.DeltaNet():
                return self.delta_net(node)
            case nodes.Mamba():
                return self.scan(node)
            case nodes.KeptStates():
                return self.kept_states(node)

    @abstractmethod
    def attention(self, node: nodes.Attention) -> str:
        """Adds an attention, and the inputs of its cache."""

    def linear(self, node: nodes.Linear) -> str:
        """Adds a matmul."""
        return self._adapted(node.x, node.matrix)

    def gated_linear(self, node: nodes.GatedLinear) -> str:
        """Adds two matmuls and their activation."""
        return node.activation.apply(self.graph, self._adapted(node.x, node.gate), self._adapted(node.x, node.value))

    def gated_halves(self, node: nodes.GatedHalves) -> str:
        """Adds the activation of a matmul that has both a gate and a value."""
        return node.activation.apply(self.graph, *self.graph.split(node.x, node.width, node.width))

    def add_norm(self, node: nodes.AddNorm) -> str:
        """Adds a residual sum and its norm."""
        inputs, outputs = [node.x, node.residual, node.gain], [node.output, "", "", node.sum]
        return self.graph.node("com.microsoft::SkipSimplifiedLayerNormalization", inputs, outputs, epsilon=node.epsilon)

    def mixture(self, node: nodes.Mixture) -> str:
        """Adds a mixture of experts."""
        if self.floats is FloatType.FP32:
            return experts.loop(self.graph, node, self.target.activations)
        return experts.fused(self.graph, node)

    def convolution(self, node: nodes.Convolution) -> str:
        """Adds a convolution, and the inputs of its state."""
        return recurrent.convolve(self.graph, node, self.floats)

    def delta_net(self, node: nodes.DeltaNet) -> str:
        """Adds a gated delta net with the norm of its heads."""
        inputs = [self.scan(node), node.gain, node.gate]
        return self.graph.node("com.microsoft::GatedRMSNorm", inputs, epsilon=node.epsilon, activation="silu")

    def scan(self, node: nodes.DeltaNet | nodes.Mamba) -> str:
        """Adds the recurrence of a gated delta net or of Mamba, and the inputs of its state."""
        return recurrent.scan(self.graph, node, self.floats)

    def kept_states(self, node: nodes.KeptStates) -> str:
        """Adds a scatter into a pool of blocks, whose output is bound to the pool itself."""
        graph, dtype = self.graph, self.kv_type.dtype
        shape: Shape = ["blocks", self.target.block_size, node.width]
        rows = graph.node("Gather", [node.x, graph.input("kept_rows", np.int64, ["kept"])])
        pool, places = graph.input(KEPT_STATES, dtype, shape), graph.input("kept_places", np.int64, ["kept", 2])
        updates = graph.cast(rows, self.floats.dtype, dtype)
        return graph.node("ScatterND", [pool, places, updates], [graph.output(node.output, dtype, shape)])

    def multiply(self, x: str, matrix: nodes.Matrix) -> str:
        """Adds the operators of one matmul."""
        graph, packing, bias = self.graph, matrix.packing, [matrix.bias] if matrix.bias else []
        if not matrix.bits:
            return graph.node("Gemm", [x, matrix.weight, *bias], transB=1)
        if matrix.fp8_group and self.floats is not FloatType.FP32:  # it multiplies in 16 bits
            inputs = [x, matrix.weight, matrix.scales, *(["", *bias] if bias else [])]
            return graph.node("com.microsoft::MatMulBlockQuantizedFp8Weight", inputs, block_size=matrix.fp8_group)
        if matrix.fp8_group:
            codes = graph.reshape(graph.node("Cast", [matrix.weight], to=onnx.TensorProto.FLOAT), matrix.fp8_group)
            weight = graph.reshape(graph.node("Mul", [codes, graph.reshape(matrix.scales, 1)]), matrix.width)
            return graph.node("Gemm", [x, weight, *bias], transB=1)
        product = graph.node(
            "com.microsoft::MatMulNBits",
            [x, matrix.weight, matrix.scales, *(["", "", *bias] if bias else [])],
            K=matrix.width,
            N=matrix.columns,
            bits=packing.stored_bits,
            block_size=packing.group_size,
            accuracy_level=4 if self._multiplies_in_int8 else 0,
        )
        if not matrix.offsets:
            return product
        # The operator's own float zero points are 100 times slower on a CPU, and 8 bits have none. So the offsets
        # multiply the sums of the inputs' groups.
        size = packing.group_size
        ones = graph.weight(onnx.numpy_helper.from_array(np.ones((1, size), self.floats.dtype), f"ones.1x{size}"))
        sums = graph.reshape(graph.node("Gemm", [graph.reshape(x, size), ones], transB=1), matrix.width // size)
        return graph.node("Gemm", [sums, matrix.offsets, product], transB=1)

    def adapters_of(self, x: str, num_parts: int = 0) -> str:
        """Returns the adapter of each row of `x`, or with `num_parts`, a mask of its ranks in a site's pools."""
        graph, key = self.graph, (x in self._wanted_rows, num_parts)
        assert self.adapter_sites is not None
        if key in self._adapter_values:
            return self._adapter_values[key]
        if num_parts:
            count = self.adapter_sites.num_ranks
            ranks = onnx.numpy_helper.from_array(np.arange(count).repeat(num_parts), f"adapter_ranks.{num_parts}")
            owners = graph.node("Gather", [graph.input(OWNERS_INPUT, np.int64, [count]), graph.weight(ranks)])
            value = graph.cast(
                graph.node("Equal", [graph.reshape(self.adapters_of(x), 1), owners]), bool, self.floats.dtype
            )
        else:
            value = graph.input(TOKENS_INPUT, np.int64, ["tokens"])
            value = graph.node("Gather", [value, "logit_rows"]) if key[0] else value
        return self._adapter_values.setdefault(key, value)

    def _adapted(self, x: str, matrix: nodes.Matrix) -> str:
        """Adds a matmul, and each row's delta from the pools of adapters."""
        graph, product, sites = self.graph, self.multiply(x, matrix), self.adapter_sites
        if not (sites and matrix.parts):
            return product
        mask, num_rows = self.adapters_of(x, len(matrix.parts)), sites.num_ranks * len(matrix.parts)
        names, sizes = pool_names(len(sites.pooled)), (matrix.width, matrix.columns)
        down, up = (graph.input(name, self.floats.dtype, [num_rows, n]) for name, n in zip(names, sizes, strict=True))
        sites.pooled.append(matrix)
        return graph.node("Gemm", [graph.node("Mul", [graph.node("Gemm", [x, down], transB=1), mask]), up, product])

    def normalized_heads(self, node: nodes.Attention) -> str:
        """Returns an attention's `qkv` after its norms, for an operator that lacks those."""
        if not (norms := node.norms):
            return node.qkv
        graph, heads = self.graph, node.heads

        def normalized(x: str, gain: str, width: int) -> str:
            inputs = [graph.reshape(x, heads.size), gain]
            return graph.reshape(
                graph.node("SimplifiedLayerNormalization", inputs, epsilon=norms.epsilon, axis=-1), width
            )

        queries, keys, values = graph.split(node.qkv, heads.q_width, heads.kv_width, heads.kv_width)
        parts = normalized(queries, norms.query, heads.q_width), normalized(keys, norms.key, heads.kv_width), values
        return graph.node("Concat", parts, axis=1)

    def angle_rows(self, node: nodes.Attention) -> str:
        """Returns each token's row of the rotary tables for each frequency, unless those are all its position."""
        if (axes := node.rotary_axes) and axes not in self._angle_rows:
            positions = self.graph.input("rotary_positions", np.int64, ["tokens", 3])
            self._angle_rows[axes] = self.graph.node("Gather", [positions, self.graph.integers(*axes)], axis=1)
        return self._angle_rows.get(axes, "")

    def last_visible(self, node: nodes.Attention) -> str:
        """Returns the last position that each token sees, unless that is always its own."""
        return self.graph.input("last_visible", np.int32, ["tokens"]) if node.sees_whole_image else ""

    def rotated_heads(self, node: nodes.Attention) -> str:
        """Returns an attention's `qkv` after its norms and its `rotary_axes`, for an operator that lacks those."""
        graph, heads = self.graph, node.heads
        waves = [graph.node("GatherElements", [table, self.angle_rows(node)]) for table in (node.cos, node.sin)]
        turning, values = graph.split(self.normalized_heads(node), heads.q_width + heads.kv_width, heads.kv_width)
        turned = rotary.rotate(graph, turning, waves, heads.count + heads.kv_count, heads.size, len(node.rotary_axes))
        return graph.node("Concat", [turned, values], axis=1)

    def paged_cache(self, node: nodes.Attention, key_block: Shape, value_block: Shape) -> list[str]:
        """Adds the inputs of an attention's two pools, whose blocks have these shapes, and of the batch in them."""
        graph, dtype = self.graph, self.kv_type.dtype
        pool, group = ("past_window", "window_") if node.is_in_window_group else ("past_key_values", "")
        return [
            graph.input(f"{pool}.{node.cache_layer}.key", dtype, [f"{group}blocks", *key_block]),
            graph.input(f"{pool}.{node.cache_layer}.value", dtype, [f"{group}blocks", *value_block]),
            graph.input("cumulative_sequence_length", np.int32, ["sequences_and_one"]),
            graph.input("past_seqlens", np.int32, ["sequences"]),
            graph.input(f"{group}block_table", np.int32, ["sequences", "table_width"]),
        ]


def attention_attributes(node: nodes.Attention) -> dict[str, int]:
    """Returns the attributes that every attention operator takes."""
    return {"num_heads": node.heads.count, "kv_num_heads": node.heads.kv_count, "local_window_size": node.window or -1}

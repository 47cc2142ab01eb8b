"""The graph of the dense layout, which runs one sequence and needs none of our kernels."""

import numpy as np

from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Shape
from warmturn_server.runtime.backend import Backend, attention_attributes


class DenseBackend(Backend):
    """Expands a graph into ONNX Runtime's own operators, for either device."""

    def attention(self, node: nodes.Attention) -> str:
        graph, dtype, layer = self.graph, self.kv_type.dtype, node.cache_layer
        cache: Shape = [1, node.heads.kv_count, "capacity", node.heads.size]
        reader = "" if node.layer == layer else f".{node.layer}"
        past = [graph.input(f"past_key_values.{layer}.{part}", dtype, cache) for part in ("key", "value")]
        present = [graph.output(f"present.{layer}.{part}{reader}", dtype, cache) for part in ("key", "value")]
        lengths = [graph.input("seqlens_k", np.int32, [1]), graph.input("total_sequence_length", np.int32, [1])]
        rotates = not node.rotary_axes
        qkv = self.normalized_heads(node) if rotates else self.rotated_heads(node)
        inputs = [graph.node("Unsqueeze", [qkv, graph.integers(0)]), "", "", *past, *lengths]
        inputs += [node.cos, node.sin] if rotates else ["", ""]
        inputs += ["", "", node.sinks] if node.sinks else []
        outputs, attributes = [graph.fresh_name("attention"), *present], attention_attributes(node)
        mixed = graph.node("com.microsoft::GroupQueryAttention", inputs, outputs, do_rotary=int(rotates), **attributes)
        return graph.node("Squeeze", [mixed, graph.integers(0)])

    def kept_states(self, node: nodes.KeptStates) -> str:
        """Adds nothing: only the paged layout runs draft heads."""
        return node.output

"""An excerpt of a compiled model: one whole node of each form, side by side, for checking a device quickly.

Each node reads random inputs that the token ids look up, and has the model's own matrices. Its other weights are made
up, since trained ones can magnify rounding until it looks like a fault. The excerpt's "logits" are a few random
projections of each node's output.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, RecurrentSpec, model_shape, window_group
from warmturn_server.models.compiled_model import (
    LAYERS_GRAPH,
    REFERENCE_GRAPH,
    WEIGHTS_FILE,
    CompiledModel,
    FloatType,
    Output,
)
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.graph import Graph, element_type

NUM_TOKEN_IDS = 64
NUM_PROJECTIONS = 64  # of each node
_LONGEST_CONTEXT = 8448


class Excerpt(NamedTuple):
    """A compiled folder, and the nodes whose projections its logits hold, in order."""

    model: CompiledModel
    nodes: list[nodes.Node]


def write(model: CompiledModel, folder: Path) -> Excerpt:
    """Writes a model's excerpt into a folder."""
    compiled = onnx.load(model.folder / LAYERS_GRAPH, load_external_data=False).graph
    tensors, chosen = {tensor.name: tensor for tensor in compiled.initializer}, list(_one_of_each_form(compiled))
    length, specs = min(model.shape.context_length, _LONGEST_CONTEXT), list(map(_cache_spec, chosen))
    by_layer = [spec or RecurrentSpec(1, 0) for spec in specs]  # the others keep nothing
    windowed = window_group(by_layer, length)
    for name, floats in ((LAYERS_GRAPH, model.target.activations), (REFERENCE_GRAPH, FloatType.FP32)):
        builder = _Builder(tensors, model.target.activations, floats, length)
        outputs = [builder.add(node, layer, layer in windowed) for layer, node in enumerate(chosen)]
        (folder / name).write_bytes(builder.finish(outputs))
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)
    (folder / WEIGHTS_FILE).symlink_to((model.folder / WEIGHTS_FILE).resolve())
    shape = model_shape(by_layer, NUM_PROJECTIONS * len(chosen), length)
    return Excerpt(replace(model, folder=folder, shape=shape), chosen)


def _one_of_each_form(compiled: onnx.GraphProto) -> Iterator[nodes.Node]:
    def of_matrix(matrix: nodes.Matrix) -> object:
        return matrix.width, matrix.columns, matrix.packing, bool(matrix.bias)

    forms: set[object] = set()
    all_nodes = list(filter(None, map(nodes.read, compiled.node)))
    head = [node for node in all_nodes if isinstance(node, nodes.Linear)][-1]  # it is large, and like the others
    for node in all_nodes:
        match node:
            case nodes.Linear() if node is not head:
                form = of_matrix(node.matrix)
            case nodes.Attention():
                form = node.heads, node.window, node.cos, bool(node.sinks), bool(node.norms)
            case nodes.Linear() | nodes.GatedLinear() | nodes.DeltaNet(key_heads=0) | nodes.KeptStates():
                continue
            case _:  # a model has one form of each
                form = type(node)
        if form not in forms:
            forms.add(form)
            yield node


def _cache_spec(node: nodes.Node) -> CacheSpec | None:
    match node:
        case nodes.Attention():
            return AttentionSpec(node.heads, node.window)
        case nodes.Convolution():
            return RecurrentSpec(len(node.taps), node.width)
        case nodes.DeltaNet() | nodes.Mamba():
            heads, value_size, key_size = node.state_shape
            return RecurrentSpec(1, 0, (heads, value_size, key_size))
    return None


class _Builder:
    """Builds one graph of an excerpt. It computes in `floats`, from values that the `stored` type holds exactly."""

    def __init__(self, tensors: dict[str, onnx.TensorProto], stored: FloatType, floats: FloatType, length: int) -> None:
        self._tensors, self._stored, self._floats, self._length = tensors, stored, floats, length
        self._graph, self._random, self._num_constants = Graph(), np.random.default_rng(0), 0

    def add(self, node: nodes.Node, layer: int, is_windowed: bool) -> str:
        """Adds a node with new inputs, and returns the projections of its output."""
        graph = self._graph
        match node:
            case nodes.Linear(matrix=matrix):
                node, width = replace(node, x=self._input(matrix.width), matrix=self._matrix(matrix)), matrix.columns
            case nodes.GatedHalves(width=width):
                node = replace(node, x=self._input(2 * width))
            case nodes.AddNorm():
                width = self._tensors[node.gain].dims[0]
                node = replace(node, x=self._input(width), residual=self._input(width), gain=self._near_one(width))
            case nodes.Attention(heads=heads):
                width, angles = (
                    heads.q_width,
                    np.outer(np.arange(self._length), self._normal(self._tensors[node.cos].dims[1])),
                )
                norms = node.norms and replace(
                    node.norms, query=self._near_one(heads.size), key=self._near_one(heads.size)
                )
                node = replace(node, layer=layer, cache_layer=layer, is_in_window_group=is_windowed, norms=norms)
                node = replace(node, cos=self._constant(np.cos(angles)), sin=self._constant(np.sin(angles)))
                sinks = node.sinks and self._constant(4 + self._normal(heads.count))
                node = replace(node, qkv=self._input(width + 2 * heads.kv_width), sinks=sinks)
            case nodes.Mixture(experts=experts):
                # No two experts tie, so that every device chooses the same.
                ranks = self._random.permuted(np.tile(np.arange(experts.count), (NUM_TOKEN_IDS, 1)), axis=1)
                width, router_logits = experts.width, self._look_up((ranks - experts.count // 2) / 16)
                up, down = (self._matrix(matrix, is_cast=False) for matrix in (node.up, node.down))
                node = replace(node, x=self._input(width), router_logits=router_logits, up=up, down=down)
            case nodes.Convolution(width=width):
                node = replace(
                    node, x=self._input(width), layer=layer, taps=tuple(self._near_one(width) for _ in node.taps)
                )
            case nodes.DeltaNet() | nodes.Mamba():
                count, value_size, key_size = node.state_shape
                width, rates = count * value_size, (self._normal(count) / 4 - 3, self._normal(count) / 4)
                a_log, dt_bias = (graph.weight(self._tensor(values.astype(np.float32))) for values in rates)
                node = replace(node, layer=layer, a_log=a_log, dt_bias=dt_bias, decay=self._input(count))
                qkv = self._normal(NUM_TOKEN_IDS, 2 * node.key_heads * key_size + width)
                if isinstance(node, nodes.DeltaNet):
                    node = replace(node, gain=self._near_one(value_size), gate=self._input(width))
                    node = replace(node, qkv=self._look_up(qkv), beta=self._input(count))
                else:  # no norm follows, so its output is kept about as large as the others'
                    node = replace(node, qkv=self._look_up(qkv / (10 * key_size) ** (1 / 6)))
        output = graph.declare(nodes.add(graph, node), self._floats.dtype, [None, width])
        return graph.node("Gemm", [output, self._constant(self._normal(NUM_PROJECTIONS, width) / width**0.5)], transB=1)

    def finish(self, outputs: list[str]) -> bytes:
        """Returns the graph, with these projections as its logits."""
        graph = self._graph
        rows = graph.node(
            "Gather", [graph.node("Concat", outputs, axis=1), graph.input("logit_rows", np.int64, ["rows"])]
        )
        logits = graph.output(Output.LOGITS.value, np.float32, ["rows", NUM_PROJECTIONS * len(outputs)])
        graph.node("Cast", [rows], [logits], to=element_type(np.float32))
        return graph.serialize()

    def _matrix(self, matrix: nodes.Matrix, *, is_cast: bool = True) -> nodes.Matrix:
        def own(name: str) -> str:
            if not name:
                return ""
            is_float = self._tensors[name].data_type == element_type(self._stored.dtype)
            weight = self._graph.weight(self._tensors[name])
            return self._graph.cast(weight, self._stored.dtype, self._floats.dtype) if is_float and is_cast else weight

        names = {name: own(getattr(matrix, name)) for name in ("weight", "bias", "scales", "offsets")}
        return replace(matrix, **names)  # type: ignore[arg-type]

    def _input(self, width: int) -> str:
        return self._look_up(self._normal(NUM_TOKEN_IDS, width))

    def _look_up(self, table: NDArray[Any]) -> str:
        return self._graph.node("Gather", [self._constant(table), self._graph.input("input_ids", np.int64, ["tokens"])])

    def _near_one(self, size: int) -> str:
        return self._constant(1 + self._normal(size) / 4)

    def _normal(self, *shape: int) -> NDArray[np.float32]:
        return self._random.standard_normal(shape, np.float32)

    def _constant(self, values: NDArray[Any]) -> str:
        # Through bf16, since a quantized model's fp16 graph may be converted to that as it loads.
        return self._graph.weight(self._tensor(values.astype(FloatType.BF16.dtype).astype(self._floats.dtype)))

    def _tensor(self, values: NDArray[Any]) -> onnx.TensorProto:
        self._num_constants += 1
        return onnx.numpy_helper.from_array(values, f"made_up.{self._num_constants}")

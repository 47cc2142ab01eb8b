"""The layers that architectures are made of. Activations are [tokens, width]: all sequences in one row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.cache_specs import AttentionSpec, CacheSpec, Heads, RecurrentSpec, SharedSpec, window_group
from warmturn_server.models.compiled_model import (
    KEPT_STATES,
    Device,
    FloatType,
    Output,
    Precision,
    Target,
    present_name,
)
from warmturn_server.models.compiler import experts, nodes, quantize
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.graph import Graph, Shape, element_type
from warmturn_server.models.compiler.rotary import Rotary
from warmturn_server.models.compiler.weights import WeightFile, packing_for
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.models.formats.tensors import Packing, Tensor
from warmturn_server.models.image_format import ImageFormat, WholeImageLayers

# Even in int4: the head's errors reach the logits undamped, and a tied embedding shares its weights. fp8 has too few
# digits for them, so there they stay in bf16.
_VOCABULARY_BITS = 8


class Layers:
    """Adds layers to one graph. Methods take the checkpoint's module names, without `.weight`."""

    def __init__(
        self, checkpoint: Checkpoint, weights: WeightFile, target: Target, floats: FloatType, specs: Sequence[CacheSpec]
    ) -> None:
        """The graph computes in `floats`, whatever the weights are stored as."""
        self._specs = specs
        self._rotaries: dict[tuple[bytes, float], int] = {}  # numbered, so that layers share their tables
        self.norm_offset = 0.0  # is added to the gains of RMS norms, in models that store them around zero
        self.plain_norms: set[str] = set()  # the modules that it is not added to
        self.images: ImageFormat | None = None  # set it for a decoder that takes images
        self.drops_rows = True  # or else `wanted_rows` keeps all
        self.layer_inputs: list[str] = []  # the residual stream before each block
        self.graph = Graph()
        self.checkpoint = checkpoint
        self._weights = weights
        self.target = target
        self._stored = target.activations
        self.floats = floats

    def embed(self, module: str, vocab_size: int, width: int) -> str:
        """Adds the token embedding, and the `input_ids` input."""
        graph, table = self.graph, self.checkpoint.tensor(f"{module}.weight", vocab_size, width)
        ids = graph.input("input_ids", np.int64, ["tokens"])
        if not self.target.precision.bits:
            return self._gather(self._weights.floats([table], self._stored), ids)
        if table.packing and table.packing.input_order:
            raise StartupError(
                f"{table.file}: the embedding {module} is quantized in activation order, which is not supported"
            )
        weight = self._weights.quantized(
            [table], packing_for(table, _VOCABULARY_BITS, self.target.device), self._stored
        )
        codes, bits = self._gather(weight.qweight, ids), weight.packing.stored_bits
        zero = self.computed(f"zero_level.{bits}", lambda: np.array([quantize.zero_point(bits)]))

        def by_group(values: onnx.TensorProto) -> str:
            return graph.node("Unsqueeze", [self._gather(values, ids), graph.integers(2)])

        steps = graph.node("Sub", [self._nibbles(codes, weight.scales.dims[1]) if bits == 4 else codes, zero])
        groups = graph.node("Mul", [steps, by_group(weight.scales)])
        groups = graph.node("Add", [groups, by_group(weight.offsets)]) if weight.offsets else groups
        padded_width = quantize.num_blocks(width) * quantize.BLOCK_SIZE
        rows = graph.reshape(groups, padded_width)
        return rows if padded_width == width else graph.split(rows, width, padded_width - width)[0]

    def with_images(self, embedded: str, width: int) -> str:
        """Replaces the embeddings of images' tokens, if the model takes any. Their rows count from the end."""
        if not self.images:
            return embedded
        graph, given = self.graph, self.graph.input("image_embeddings", np.float32, ["image_tokens", width])
        both = graph.node("Concat", [embedded, graph.cast(given, np.float32, self.floats.dtype)], axis=0)
        return graph.node("Gather", [both, graph.input("embedding_rows", np.int64, ["tokens"])])

    def embed_positions(self, module: str, context_length: int, width: int) -> str:
        """Adds a learned position embedding, and the `position_ids` input."""
        return self.look_up(self.checkpoint.tensor(f"{module}.weight", context_length, width), "position_ids")

    def look_up(self, table: Tensor, indices: str, shape: Shape = ("tokens",)) -> str:
        """Adds an input of indices, and gives their rows of a table that is never quantized."""
        return self._gather(self._weights.floats([table], self._stored), self.graph.input(indices, np.int64, shape))

    def linear(
        self,
        x: str,
        in_width: int,
        modules: Mapping[str, int],
        *,
        transposed: bool = False,
        scale: float = 1,
        is_qkv: bool = False,
    ) -> str:
        """Adds one matmul for all `modules`, which maps names to output widths. Their outputs are side by side.

        `scale` multiplies the result, at no cost: it goes into the weights.
        """
        read = self.checkpoint.transposed if transposed else self.checkpoint.tensor
        parts = [read(f"{module}.weight", width, in_width).scaled(scale) for module, width in modules.items()]
        return self._matmul(x, parts, self._bias(modules, scale), self._precision(is_qkv))

    def matmul(self, x: str, *parts: Tensor, is_qkv: bool = False) -> str:
        """Adds one matmul by these matrices, stacked."""
        return self._matmul(x, parts, "", self._precision(is_qkv))

    def exact_linear(self, x: str, in_width: int, modules: Mapping[str, int]) -> str:
        """Like `linear`, but never quantized: for routers and gates, which are small and decide much."""
        parts = [self.checkpoint.tensor(f"{module}.weight", width, in_width) for module, width in modules.items()]
        return self._matmul(x, parts, self._bias(modules), None)

    def gated_mlp(self, x: str, width: int, modules: Sequence[str], inner: int, gate: Gate, scale: float = 1) -> str:
        """Adds an MLP whose `modules` are its gate, its value and its output."""
        parts = [self.checkpoint.tensor(f"{module}.weight", inner, width) for module in modules[:2]]
        gated = self._gated_linear(x, parts, modules[:2], gate)
        return self.linear(gated, inner, {modules[2]: width}, scale=scale)

    def mix_experts(self, x: str, router_logits: str, spec: experts.Experts, weights: experts.ExpertWeights) -> str:
        """Adds a mixture of experts."""
        graph, precision, stored = self.graph, self.target.precision, self._stored
        bits = 8 if precision is Precision.FP8 else precision.bits  # no kernel has experts in fp8
        if bits and self.target.device is Device.CUDA and (spec.width % 64 or spec.inner_width % 64):
            raise StartupError("on CUDA, quantized experts need widths that are multiples of 64: use --precision bf16")
        matrices = []
        for tensor, bias in zip_longest((weights.up, weights.down), weights.biases):
            sizes = tensor.shape[1], tensor.shape[0] // spec.count
            bias_name = graph.weight(self._weights.floats([bias], stored)) if bias else ""
            if not bits:
                floats = experts.by_expert(self._weights.floats([tensor], stored), spec.count)
                matrices.append(nodes.Matrix(*sizes, graph.weight(floats), bias_name))
                continue
            packing = packing_for(tensor, bits, self.target.device)
            if self.target.device is Device.CUDA or packing.input_order:  # QMoE has one width, and no offsets
                packing = Packing(bits)
            _, *parts = self._weights.quantized([tensor], packing, stored)
            qweight, scales, offsets = (graph.weight(experts.by_expert(p, spec.count)) if p else "" for p in parts)
            matrices.append(nodes.Matrix(*sizes, qweight, bias_name, packing.bits, scales, offsets))
        mixed = nodes.add(graph, nodes.Mixture(graph.fresh_name("experts"), x, router_logits, spec, *matrices))
        return graph.declare(mixed, self.floats.dtype, [graph.fresh_name("rows"), spec.width])

    def sigmoid_routing(self, logits: str, bias: str | None, spec: experts.Experts, groups: Sequence[int] = ()) -> str:
        """Returns logits under which `mix_experts` chooses by sigmoid plus `bias`, and weighs by sigmoid alone.

        With `groups`, a count and a top k, it chooses only within the groups whose two best experts rank highest.
        """
        graph, floats = self.graph, self.floats.dtype

        def best(x: str, count: int) -> str:
            return graph.node("TopK", [x, graph.integers(count)], [graph.fresh_name(n) for n in ("best", "places")])

        def is_among_best(x: str, count: int) -> str:
            return graph.node("GreaterOrEqual", [x, graph.node("Gather", [best(x, count), graph.integers(-1)], axis=1)])

        never = graph.scalar(-1e4)
        ranked = scores = graph.node("Sigmoid", [graph.cast(logits, floats, np.float32)])
        if bias:
            ranked = graph.node("Add", [scores, self._fp32_vector(bias, spec.count)])
        if groups:
            grouped = graph.reshape(ranked, spec.count // groups[0])
            totals = graph.reshape(graph.node("ReduceSum", [best(grouped, 2), graph.integers(1)]), groups[0])
            is_open = graph.reshape(is_among_best(totals, groups[1]), 1)
            ranked = graph.reshape(graph.node("Where", [is_open, grouped, never]), spec.count)
        logs = graph.node("Log", [graph.node("Max", [scores, graph.scalar(1e-30)])])
        return graph.cast(graph.node("Where", [is_among_best(ranked, spec.top_k), logs, never]), np.float32, floats)

    def gated_halves(self, x: str, in_width: int, module: str, width: int, gate: Gate) -> str:
        """Adds the first half of an MLP from a module without a bias that stacks its gate and its value."""
        whole = self.checkpoint.tensor(f"{module}.weight", 2 * width, in_width)
        return self._gated_linear(x, [whole.rows(first, width) for first in (0, width)], (), gate)

    def scale(self, x: str, factor: float) -> str:
        """Multiplies by a constant. A factor of 1 adds no node."""
        if factor == 1:
            return x
        return self.graph.node("Mul", [x, self.computed(f"scale.{factor}", lambda: np.array([factor]))])

    def scale_by_weight(self, x: str, name: str, width: int, factor: float = 1) -> str:
        """Multiplies each row by the tensor of this full name, and by a constant."""
        weight = self.checkpoint.tensor(name, width).scaled(factor)
        return self.graph.node("Mul", [x, self._constant(self._weights.floats([weight], self._stored))])

    def scale_by_position(self, x: str, name: str, factors: Callable[[], NDArray[Any]]) -> str:
        """Multiplies each row by the factor for its position, and adds the `position_ids` input."""
        table = self._weights.computed(name, lambda: factors()[:, np.newaxis], self._stored)
        return self.graph.node("Mul", [x, self._gather(table, self.graph.input("position_ids", np.int64, ["tokens"]))])

    def output_logits(
        self, x: str, module: str, vocab_size: int, width: int, scale: float = 1, cap: float | None = None
    ) -> None:
        """Adds the head. The graph outputs its logits for `x` times `scale`, and `x` as the final hidden states.

        A `cap` bends the logits by tanh, so that they stay below it.
        """
        graph, head = self.graph, self.checkpoint.tensor(f"{module}.weight", vocab_size, width)
        precision = Precision.INT8 if self.target.precision.bits else None
        logits = graph.output(Output.LOGITS.value, np.float32, ["rows", vocab_size])
        # A cast from fp32 to fp32 would copy them.
        is_direct = self.floats is FloatType.FP32 and not cap
        scaled, bias = self.scale(x, scale / (cap or 1)), self._bias({module: vocab_size})
        scores = self._matmul(scaled, [replace(head, origin=None)], bias, precision, logits if is_direct else "")
        if cap:
            bent = graph.node("Tanh", [graph.cast(scores, self.floats.dtype, np.float32)])
            graph.node("Mul", [bent, graph.scalar(cap)], [logits])
        elif not is_direct:
            graph.node("Cast", [scores], [logits], to=element_type(np.float32))
        hidden_states = graph.output(Output.HIDDEN_STATES.value, np.float32, ["rows", width])
        graph.node("Cast", [x], [hidden_states], to=element_type(np.float32))

    def rms_norm(self, x: str, module: str | None, width: int, epsilon: float) -> str:
        """Adds an RMS norm. Without a module, it has no gain."""
        gain = self._gain(module, width) if module else self.filled(width, 1)
        return self.graph.node("SimplifiedLayerNormalization", [x, gain], epsilon=epsilon, axis=-1)

    def add_rms_norm(self, x: str, residual: str, module: str, width: int, epsilon: float) -> tuple[str, str]:
        """Adds `x` to the residual stream. Returns the RMS-normalized sum, and the sum."""
        gain = self._gain(module, width)
        node = nodes.AddNorm(*self._norm_outputs(), x, residual, gain, epsilon)
        return nodes.add(self.graph, node), node.sum

    def add_layer_norm(self, x: str, residual: str, module: str, width: int, epsilon: float) -> tuple[str, str]:
        """Adds `x` to the residual stream. Returns the layer-normalized sum, and the sum."""
        inputs = [x, residual, self.vector(f"{module}.weight", width), self.vector(f"{module}.bias", width)]
        normalized, total = self._norm_outputs()
        self.graph.node("com.microsoft::SkipLayerNormalization", inputs, [normalized, "", "", total], epsilon=epsilon)
        return normalized, total

    def layer_norm(self, x: str, module: str, width: int, epsilon: float) -> str:
        """Adds a layer norm, with a bias if the module has one."""
        inputs = [x, self.vector(f"{module}.weight", width), *filter(None, [self._bias({module: width})])]
        return self.graph.node("LayerNormalization", inputs, epsilon=float(epsilon), axis=-1)

    def tanh_gelu(self, x: str) -> str:
        """Adds GELU in its tanh approximation."""
        return self.graph.node("com.microsoft::FastGelu", [x])

    def rms_norm_each(self, x: str, module: str | None, size: int, width: int, epsilon: float) -> str:
        """RMS-normalizes every `size` columns, such as each head, apart."""
        return self.graph.reshape(self.rms_norm(self.graph.reshape(x, size), module, size, epsilon), width)

    def head_norms(self, modules: Sequence[str], heads: Heads, epsilon: float) -> nodes.HeadNorms:
        """Returns, for `attend`, the RMS norms of each query head and each key head, which are the two `modules`."""
        return nodes.HeadNorms(self._gain(modules[0], heads.size), self._gain(modules[1], heads.size), epsilon)

    def attend(
        self, qkv: str, layer: int, rotary: Rotary, sinks: str | None = None, norms: nodes.HeadNorms | None = None
    ) -> str:
        """Adds causal attention with rotary embedding over the layer's KV cache. `qkv` has all three side by side.

        `sinks` is the full name of a tensor with a score for each head, which joins the softmax and has no value.
        """
        owner = own.source if isinstance(own := self._specs[layer], SharedSpec) else layer
        spec = self._specs[owner]
        assert isinstance(spec, AttentionSpec)
        number = self._rotaries.setdefault((rotary.frequencies.tobytes(), rotary.amplitude), len(self._rotaries))
        cos, sin = (
            self.computed(f"rotary{number or ''}.{f.__name__}", partial(rotary.table, f)) for f in (np.cos, np.sin)
        )
        scores = self.vector(sinks, spec.heads.count) if sinks else ""
        node = nodes.Attention(
            *(self.graph.fresh_name("attention"), qkv, spec.heads, layer, owner, spec.window),
            *(owner in window_group(self._specs, rotary.context_length), cos, sin, scores, norms),
        )
        if images := self.images:
            sees_ahead = WholeImageLayers.ALL, *[WholeImageLayers.SLIDING] * bool(spec.window)
            axes = rotary.axes(images.rotary_sections) if images.rotary_sections else ()
            node = replace(node, sees_whole_image=images.whole_image_layers in sees_ahead, rotary_axes=axes)
        return self.graph.declare(nodes.add(self.graph, node), self.floats.dtype, ["tokens", spec.heads.q_width])

    def convolve(self, x: str, layer: int, module: str) -> str:
        """Adds a causal depthwise convolution, with its state."""
        spec = self._specs[layer]
        assert isinstance(spec, RecurrentSpec)
        kernel = self.checkpoint.tensor(f"{module}.weight", spec.conv_width, 1, spec.conv_length)

        def tap(lag: int) -> NDArray[Any]:
            return kernel.read()[:, 0, -1 - lag]

        taps = tuple(self.computed(f"{kernel.label}.{lag}", partial(tap, lag)) for lag in range(spec.conv_length))
        node = nodes.Convolution(
            self.graph.fresh_name("convolved"), x, taps, layer, spec.conv_width, bool(spec.matrices)
        )
        total = nodes.add(self.graph, node)
        bias = self._bias({module: spec.conv_width})
        return self.graph.node("Add", [total, bias]) if bias else total

    def delta_net(self, qkv: str, decay: str, beta: str, gate: str, layer: int, module: str, epsilon: float) -> str:
        """Adds a gated delta net with its state, then the norm of each head, times silu(gate)."""
        spec = self._specs[layer]
        assert isinstance(spec, RecurrentSpec)
        assert spec.matrices
        gain = self.vector(f"{module}.norm.weight", spec.matrices[1])
        values = self.graph.fresh_name("delta_net"), qkv, decay, beta, gate, *self._rates(module, spec.matrices[0])
        return nodes.add(self.graph, nodes.DeltaNet(*values, gain, epsilon, layer, spec.matrices, spec.key_heads))

    def mamba_scan(self, qkv: str, time_steps: str, layer: int, module: str) -> str:
        """Adds Mamba-2's scan with its state. `qkv` has C, B and x side by side."""
        spec = self._specs[layer]
        assert isinstance(spec, RecurrentSpec)
        assert spec.matrices
        values = self.graph.fresh_name("scanned"), qkv, time_steps, *self._rates(module, spec.matrices[0])
        return nodes.add(self.graph, nodes.Mamba(*values, layer, spec.matrices, spec.key_heads))

    def wanted_rows(self, x: str) -> str:
        """Keeps the rows whose logits were asked for."""
        return (
            self.graph.node("Gather", [x, self.graph.input("logit_rows", np.int64, ["rows"])]) if self.drops_rows else x
        )

    def keep_states(self, x: str, width: int) -> None:
        """Keeps each token's row of `x` in the cache, for a draft head."""
        nodes.add(self.graph, nodes.KeptStates(present_name(KEPT_STATES), x, width))

    def _matmul(self, x: str, parts: Sequence[Tensor], bias: str, precision: Precision | None, output: str = "") -> str:
        """Adds a linear for each run of `parts` that have one packing."""
        graph = self.graph
        runs = [list(run) for _, run in groupby(parts, partial(self._packing, precision=precision))]
        if len(runs) > 1:
            joined = graph.node("Concat", [self._matmul(x, run, "", precision) for run in runs], axis=1)
            return graph.node("Add", [joined, bias]) if bias else joined
        if (packing := self._packing(parts[0], precision)) and packing.input_order:
            x = graph.node("Gather", [x, graph.array(np.frombuffer(packing.input_order, np.int32))], axis=1)
        matrix = self._matrix(parts, bias, packing)
        return nodes.add(graph, nodes.Linear(output or graph.fresh_name("linear"), x, matrix))

    def _gated_linear(self, x: str, parts: Sequence[Tensor], modules: Sequence[str], gate: Gate) -> str:
        """`parts` are the gate and the value, and `modules` their names if they may have biases."""
        graph, precision, inner = self.graph, self.target.precision, parts[0].shape[0]
        if self.target.device is Device.CUDA:  # where one large matmul is faster than two
            both = self._matmul(x, parts, self._bias(dict.fromkeys(modules, inner)), precision)
            return nodes.add(graph, nodes.GatedHalves(graph.fresh_name("gated"), both, inner, gate))
        pairs = list(zip(parts, [self._bias({module: inner}) for module in modules] or ["", ""], strict=True))
        packing, other = (self._packing(part, precision) for part in parts)
        if packing != other or (packing and packing.input_order):
            return gate.apply(graph, *(self._matmul(x, [part], bias, precision) for part, bias in pairs))
        gates, values = (self._matrix([part], bias, packing) for part, bias in pairs)
        return nodes.add(graph, nodes.GatedLinear(graph.fresh_name("gated"), x, gates, values, gate))

    def _precision(self, is_qkv: bool) -> Precision | None:
        """Returns the precision to round a matrix to, or None to leave it in 16 bits."""
        # Queries, keys and values take a tenth of the weights, and would cause over a third of fp8's error.
        stays_whole = is_qkv and self.target.precision is Precision.FP8 and not self.checkpoint.is_fp8
        return None if stays_whole else self.target.precision

    def _packing(self, tensor: Tensor, precision: Precision | None) -> Packing | None:
        if precision is not Precision.FP8:
            return packing_for(tensor, precision.bits, self.target.device) if precision and precision.bits else None
        if tensor.shape[1] % 16:  # kernels load that many at once
            return None
        if self.checkpoint.is_fp8:  # what its maker left unrounded stays so
            return tensor.packing if tensor.packing and tensor.packing.fp8_group else None
        return Packing(8, fp8_group=tensor.shape[1])

    def _matrix(self, parts: Sequence[Tensor], bias: str, packing: Packing | None) -> nodes.Matrix:
        is_adaptable = any(part.origin for part in parts) and not (packing and packing.input_order)
        return replace(self._stored_matrix(parts, bias, packing), parts=tuple(map(_part_of, parts)) * is_adaptable)

    def _stored_matrix(self, parts: Sequence[Tensor], bias: str, packing: Packing | None) -> nodes.Matrix:
        sizes = parts[0].shape[1], sum(part.shape[0] for part in parts)
        if not packing:
            return nodes.Matrix(*sizes, self._constant(self._weights.floats(parts, self._stored)), bias)
        if packing.fp8_group:
            codes, by_group = map(self.graph.weight, self._weights.fp8(parts, packing))
            return nodes.Matrix(*sizes, codes, bias, packing.bits, by_group, fp8_group=packing.fp8_group)
        _, qweight, scales, offsets = self._weights.quantized(parts, packing, self._stored)
        factors = self._constant(scales), self._constant(offsets) if offsets else ""
        return nodes.Matrix(*sizes, self.graph.weight(qweight), bias, packing.bits, *factors)

    def _nibbles(self, pairs: str, num_groups: int) -> str:
        """Unpacks bytes that are given as floats into [rows, groups, 32]. CUDA has no bit operators."""
        graph, pairs = self.graph, self.graph.reshape(pairs, 1)
        high = graph.node("Floor", [self.scale(pairs, 1 / 16)])
        both = graph.node("Concat", [graph.node("Sub", [pairs, self.scale(high, 16)]), high], axis=1)
        return graph.node("Reshape", [both, graph.integers(-1, num_groups, quantize.BLOCK_SIZE)])

    def _norm_outputs(self) -> tuple[str, str]:
        return self.graph.fresh_name("normalized"), self.graph.fresh_name("residual")

    def _bias(self, modules: Mapping[str, int], scale: float = 1) -> str:
        """Returns the modules' stacked bias, if any. It goes by the tensors, since configs often lack the flag."""
        if not any(f"{module}.bias" in self.checkpoint for module in modules):
            return ""

        def stack() -> NDArray[Any]:
            pieces: list[NDArray[np.float32]] = []
            for module, width in modules.items():
                name = f"{module}.bias"
                present = name in self.checkpoint
                pieces.append(self.checkpoint.tensor(name, width).read() if present else np.zeros(width, np.float32))
            return np.concatenate(pieces) * np.float32(scale)

        return self.computed("+".join(modules) + ".bias", stack)

    def _gain(self, module: str, width: int) -> str:
        offset = 0 if module in self.plain_norms else self.norm_offset
        gain = self.checkpoint.tensor(f"{module}.weight", width).mapped(lambda stored: stored + offset)
        return self._constant(self._weights.floats([gain], self._stored))

    def _rates(self, module: str, num_heads: int) -> tuple[str, str]:
        return self._fp32_vector(f"{module}.A_log", num_heads), self._fp32_vector(f"{module}.dt_bias", num_heads)

    def _fp32_vector(self, name: str, width: int) -> str:
        return self.graph.weight(self._weights.floats([self.checkpoint.tensor(name, width)], FloatType.FP32))

    def vector(self, name: str, width: int) -> str:
        """Adds the tensor of this full name as a constant."""
        return self._constant(self._weights.floats([self.checkpoint.tensor(name, width)], self._stored))

    def computed(self, name: str, compute: Callable[[], NDArray[Any]]) -> str:
        """Adds a constant, which is computed only if no graph has it yet."""
        return self._constant(self._weights.computed(name, compute, self._stored))

    def filled(self, width: int, value: float) -> str:
        """Adds a constant vector of one value."""
        return self.computed(f"{width}_times.{value}", lambda: np.full(width, value))

    def _constant(self, weight: onnx.TensorProto) -> str:
        return self._as_floats(self.graph.weight(weight), weight)

    def _gather(self, table: onnx.TensorProto, rows: str) -> str:
        return self._as_floats(self.graph.node("Gather", [self.graph.weight(table), rows]), table)

    def _as_floats(self, x: str, origin: onnx.TensorProto) -> str:
        wanted = element_type(self.floats.dtype)
        return x if origin.data_type == wanted else self.graph.node("Cast", [x], to=wanted)


def _part_of(matrix: Tensor) -> nodes.MatrixPart:
    if not (origin := matrix.origin):
        return nodes.MatrixPart(((0, matrix.shape[0]),))
    rows = np.arange(matrix.shape[0]) if origin.rows is None else origin.rows
    runs = tuple((int(run[0]), len(run)) for run in np.split(rows, 1 + np.flatnonzero(np.diff(rows) != 1)))
    return nodes.MatrixPart(runs, origin.module, origin.module_rows, origin.scale)

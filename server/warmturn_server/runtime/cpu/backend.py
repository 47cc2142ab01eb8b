"""The graph of the paged layout on a CPU, with the operators of our own library (kernels/)."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from warmturn_server.models.compiled_model import FloatType, Output, Target
from warmturn_server.models.compiler import nodes
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.runtime.backend import Backend, attention_attributes
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cpu.packed_weights import Norm, QuantizedLinear, QuantizedMatrix, pack

WEIGHTS_INPUT = "packed_weights"

_MAX_LINEARS = 4


@dataclass(frozen=True)
class _Chain:
    """Quantized linears that feed each other. They run as one MatMulChain, in one parallel loop."""

    linears: list[QuantizedLinear]
    input: str
    # The residual stream, if a linear normalizes its input.
    residual: str = ""
    sum: str = ""


class CpuBackend(Backend):
    """Expands a graph for our paged attention and delta net, and for our quantized matmuls where they run.

    A linear may take in the norm and the chain before it. So those wait in this object, and are added last.
    """

    def __init__(self, target: Target, kv_type: FloatType, options: ort.SessionOptions) -> None:
        super().__init__(target, kv_type, options)
        self._has_matmul = kernels.has_matmul()
        self._chains: dict[str, _Chain] = {}  # by their outputs
        self._norms: dict[str, nodes.AddNorm] = {}
        self._mixtures: list[nodes.Mixture] = []
        self._sites: dict[str, int] = {}  # of adapters, by the name of a linear's first weights

    def load(self, path: Path) -> onnx.ModelProto:
        self.options.register_custom_ops_library(str(kernels.LIBRARY))
        return super().load(path)

    def expand(self, compiled: onnx.GraphProto, weights: Path) -> onnx.ModelProto:
        for stored in compiled.node:
            if (stored.domain, stored.op_type) == ("warmturn", "DeltaNet"):  # format 2 has the operator itself
                qkv, decay, beta, gate, pool, starts, read_slots, _, a_log, dt_bias, *norm = stored.input
                stored.input[:] = qkv, decay, pool, starts, read_slots, self._write_slots(), a_log, dt_bias, beta, gate
                stored.input.extend(norm)
        model = super().expand(compiled, weights)
        for node in model.graph.node:  # the runtime does not tell an operator how many threads its pool has
            if node.op_type in ("PagedAttention", "MatMulChain"):
                node.attribute.append(onnx.helper.make_attribute("threads", self.options.intra_op_num_threads))
        if self.more_inputs:  # or else the runtime would hold the packed weights a second time
            needed = {name for node in model.graph.node for name in node.input}
            kept = [tensor for tensor in model.graph.initializer if tensor.name in needed]
            model.graph.ClearField("initializer")
            model.graph.initializer.extend(kept)
        return model

    def attention(self, node: nodes.Attention) -> str:
        heads, size, block = node.heads.kv_count, node.heads.size, self.target.block_size
        cache = self.paged_cache(node, [heads, size, block], [heads, block, size])
        qkv = self.normalized_heads(node)
        if node.layer != node.cache_layer:  # given only queries, the operator writes nothing
            qkv, _ = self.graph.split(qkv, node.heads.q_width, 2 * node.heads.kv_width)
        inputs = [qkv, *cache, node.cos, node.sin, node.sinks]
        inputs += [self.last_visible(node), self.angle_rows(node)]
        return self.graph.node("warmturn::PagedAttention", inputs, (), **attention_attributes(node))

    def delta_net(self, node: nodes.DeltaNet) -> str:
        return self.scan(node)  # which has the norm in it

    def scan(self, node: nodes.DeltaNet | nodes.Mamba) -> str:
        """Adds our own operator, which works in the pool and keeps each matrix transposed."""
        graph, (heads, value_size, key_size) = self.graph, node.state_shape
        places = [
            graph.input(f"past_matrices.{node.layer}", np.float32, ["slots", heads, key_size, value_size]),
            graph.input("state_starts", np.int32, ["sequences_and_one"]),
            graph.input("conv_read_slots", np.int64, ["sequences"]),
            self._write_slots(),
        ]
        inputs = [node.qkv, node.decay, *places, node.a_log, node.dt_bias]
        if isinstance(node, nodes.DeltaNet):
            inputs += [node.beta, node.gate, node.gain, graph.scalar(node.epsilon)]
        graph.declare(node.output, np.float32, ["tokens", heads * value_size])
        return graph.node("warmturn::DeltaNet", inputs)

    def _write_slots(self) -> str:
        return self.graph.input("state_write_slots", np.int64, ["tokens"])

    def linear(self, node: nodes.Linear) -> str:
        return self._chain(node, [node.matrix]) if self._packs(node.matrix) else super().linear(node)

    def gated_linear(self, node: nodes.GatedLinear) -> str:
        if not self._packs(node.gate):
            return super().gated_linear(node)
        return self._chain(node, [node.gate, node.value], node.activation)

    def add_norm(self, node: nodes.AddNorm) -> str:
        self._norms[node.output] = node
        return node.output

    def mixture(self, node: nodes.Mixture) -> str:
        if not self._packs(node.up):
            return super().mixture(node)
        self._mixtures.append(node)
        return node.output

    def finish(self, weights: Path) -> None:
        for norm in self._norms.values():
            super().add_norm(norm)
        linears = [linear for chain in self._chains.values() for linear in chain.linears]
        linears += [linear for mixture in self._mixtures for linear in self._expert_linears(mixture)]
        if not linears:
            return
        self.more_inputs[WEIGHTS_INPUT], offsets = pack(linears, weights)
        self.graph.input(WEIGHTS_INPUT, np.uint8, self.more_inputs[WEIGHTS_INPUT].shape)
        unplaced = iter(offsets)
        for output, chain in self._chains.items():
            self._add_chain(chain, output, list(islice(unplaced, len(chain.linears))))
        for mixture in self._mixtures:
            first, *_ = islice(unplaced, 2 * mixture.experts.count)
            self._add_experts(mixture, first)

    def _packs(self, matrix: nodes.Matrix) -> bool:
        return self._has_matmul and matrix.bits > 0

    def _chain(
        self, node: nodes.Linear | nodes.GatedLinear, matrices: list[nodes.Matrix], gate: Gate | None = None
    ) -> str:
        """Starts a chain with a linear, or continues the one before it if no other node needs a value between them."""
        linear = QuantizedLinear([self._rows(matrix, range(matrix.columns)) for matrix in matrices], gate)
        if self.adapter_sites and any(matrix.parts for matrix in matrices):
            self._sites[linear.matrices[0].qweight.name] = len(self.adapter_sites.packed)
            self.adapter_sites.packed.append(matrices)
        chain, readers = _Chain([linear], node.x), self.num_readers
        if node.x in self._norms and readers[node.x] == 1:
            norm = self._norms.pop(node.x)
            linear = replace(linear, norm=Norm(self.tensors[norm.gain], norm.epsilon))
            chain = _Chain([linear], norm.x, norm.residual, norm.sum)
        if (before := self._chains.get(chain.input)) and readers[chain.input] == 1:
            passes_stream = before.sum == chain.residual and readers[before.sum] == 1
            if (passes_stream or not (before.sum and chain.sum)) and len(before.linears) < _MAX_LINEARS:
                del self._chains[chain.input]
                stream = before.residual or chain.residual, chain.sum or before.sum
                chain = _Chain([*before.linears, linear], before.input, *stream)
        self._chains[node.output] = chain
        return node.output

    def _rows(self, matrix: nodes.Matrix, rows: range) -> QuantizedMatrix:
        tensors = self.tensors
        parts = tensors[matrix.weight], tensors[matrix.scales], tensors.get(matrix.bias)
        return QuantizedMatrix(*parts, matrix.width, matrix.packing, rows, tensors.get(matrix.offsets))

    def _expert_linears(self, node: nodes.Mixture) -> Iterator[QuantizedLinear]:
        """Yields the two linears of each expert."""
        for index in range(node.experts.count):
            up, down = (range(matrix.columns * index, matrix.columns * (index + 1)) for matrix in (node.up, node.down))
            gate, num_parts = node.experts.gate, node.experts.gate.num_parts
            parts = [self._rows(node.up, up[part::num_parts]) for part in range(num_parts)]
            yield QuantizedLinear(parts, gate if num_parts == 2 else None)
            yield QuantizedLinear([self._rows(node.down, down)])

    def _add_chain(self, chain: _Chain, output: str, offsets: list[int]) -> None:
        attributes = {"count": len(chain.linears)}
        for index, (linear, offset) in enumerate(zip(chain.linears, offsets, strict=True)):
            first = linear.matrices[0]
            own = {"offset": offset, "width": first.width, "columns": linear.columns}
            own |= {"bits": first.packing.bits, "has_offsets": int(first.packing.has_offsets)}
            own |= {"gate": int(linear.gate or 0), "normalizes": int(linear.norm is not None)}
            own["site"] = self._sites.get(first.qweight.name, -1)
            attributes |= {f"{name}_{index}": value for name, value in own.items()}
        outputs = [output, chain.sum or f"{output}.no_sum"]
        inputs = [chain.input, chain.residual or chain.input, WEIGHTS_INPUT]
        inputs += [self.adapters_of(chain.input)] if self.adapter_sites else []
        self.graph.node("warmturn::MatMulChain", inputs, outputs, **attributes)
        for name, width in zip(outputs, (chain.linears[-1].columns, None), strict=True):
            if name != Output.LOGITS:
                self.graph.declare(name, np.float32, [None, width])

    def _add_experts(self, node: nodes.Mixture, offset: int) -> None:
        attributes = {name: int(value) for name, value in asdict(node.experts).items()} | {"offset": offset}
        for name, matrix in ("up", node.up), ("down", node.down):
            attributes |= {f"{name}_bits": matrix.bits, f"{name}_has_offsets": int(bool(matrix.offsets))}
        self.graph.node("warmturn::Experts", [node.x, node.router_logits, WEIGHTS_INPUT], [node.output], **attributes)

"""Replaces MatMulNBits and loops over experts with our own CPU operators (kernels/chain.h) as a graph loads."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import msgspec
import onnx

from warmturn_server.models.compiled_model import Output
from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.compiler.experts import Matrices, Mixture
from warmturn_server.models.formats.tensors import Packing
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.packed_weights import Norm, QuantizedLinear, QuantizedMatrix, pack

WEIGHTS_INPUT = "packed_weights"

_MAX_LINEARS = 4
_BITS = {(4, 32): 4, (8, 16): 6, (8, 32): 8}  # by the bits and the block size of MatMulNBits


@dataclass(frozen=True)
class _Chain:
    linears: list[QuantizedLinear]
    input: str
    # The residual stream, if a layer normalizes.
    residual: str = ""
    sum: str = ""


def chain_matmuls(model: onnx.ModelProto, file: Path, threads: int) -> Bytes | None:
    """Rewrites one of our quantized CPU graphs, and returns the value for its new `WEIGHTS_INPUT`."""
    graph = model.graph
    chains = (finder := _Finder(graph)).chains()
    if not chains:
        return None
    loops = [node for node in graph.node if node.op_type == "Loop"]
    mixtures = [msgspec.json.decode(node.metadata_props[0].value, type=Mixture) for node in loops]
    linears = [linear for chain in chains.values() for linear in chain.linears]
    linears += [linear for mixture in mixtures for linear in finder.expert_linears(mixture)]
    packed, offsets = pack(linears, file)
    unplaced, sums = iter(offsets), {chain.sum for chain in chains.values() if chain.sum}
    for node in graph.node:
        if chain := chains.get(output := node.output[0]):
            node.CopyFrom(_node(chain, output, unplaced, threads))
            graph.value_info.extend(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, width])
                for name, width in zip(node.output, (chain.linears[-1].columns, None), strict=True)
                if name != Output.LOGITS
            )
        elif sums.intersection(node.output):
            del node.output[:]  # a chain gives that now
    for node, mixture in zip(loops, mixtures, strict=True):
        first, *_ = islice(unplaced, 2 * mixture.experts.count)
        node.CopyFrom(_experts_node(mixture, node.output[0], first))
    graph.input.append(onnx.helper.make_tensor_value_info(WEIGHTS_INPUT, onnx.TensorProto.UINT8, [packed.size]))
    drop_unused(graph)
    return packed


def _node(chain: _Chain, output: str, offsets: Iterator[int], threads: int) -> onnx.NodeProto:
    attributes = {"count": len(chain.linears), "threads": threads}
    for index, linear in enumerate(chain.linears):
        first = linear.matrices[0]
        own = {"offset": next(offsets), "width": first.width, "columns": linear.columns}
        own |= {"bits": first.packing.bits, "has_offsets": int(first.packing.has_offsets)}
        own |= {"gate": int(linear.gate or 0), "normalizes": int(linear.norm is not None)}
        attributes |= {f"{name}_{index}": value for name, value in own.items()}
    inputs = [chain.input, chain.residual or chain.input, WEIGHTS_INPUT]
    outputs = [output, chain.sum or f"{output}.no_sum"]
    return onnx.helper.make_node("MatMulChain", inputs, outputs, None, None, "warmturn", None, **attributes)


def _experts_node(mixture: Mixture, output: str, offset: int) -> onnx.NodeProto:
    attributes = {name: int(value) for name, value in asdict(mixture.experts).items()}
    attributes["offset"] = offset
    for name, packing in ("up", mixture.up.packing(mixture)), ("down", mixture.down.packing(mixture)):
        attributes |= {f"{name}_bits": packing.bits, f"{name}_has_offsets": int(packing.has_offsets)}
    inputs = [mixture.x, mixture.router_logits, WEIGHTS_INPUT]
    return onnx.helper.make_node("Experts", inputs, [output], None, None, "warmturn", None, **attributes)


class _Finder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {node.output[0]: node for node in graph.node}
        self._uses = Counter(name for node in graph.node for name in node.input)
        self._uses.update(output.name for output in graph.output)

    def chains(self) -> dict[str, _Chain]:
        """Returns the graph's chains by the name of their output, in the graph's order."""
        chains: dict[str, _Chain] = {}
        for output, node in self._makers.items():
            if output == Output.LOGITS and node.op_type == "Cast" and node.input[0] in chains:
                chains[output] = chains.pop(node.input[0])  # the runtime would copy them, from fp32 to fp32
            elif node.op_type == "MatMulNBits":
                chains[output] = _Chain([QuantizedLinear([self._matrix(node)])], node.input[0])
            elif node.op_type == "Gemm" and node.input[-1] in chains:  # it adds a matmul's offsets
                chain = chains.pop(node.input[-1])
                (matrix,), offsets = chain.linears[0].matrices, self._weights[node.input[1]]
                matrix = replace(matrix, packing=Packing(matrix.packing.bits, has_offsets=True), offsets=offsets)
                chains[output] = _Chain([QuantizedLinear([matrix])], chain.input)
                self._uses[chain.input] -= 1
            elif pair := self._gated_pair(node, chains):
                gate, value = map(chains.pop, pair)
                kind = Gate.TANH_GELU if self._makers[node.input[0]].op_type == "FastGelu" else Gate.SILU
                matrices = gate.linears[0].matrices + value.linears[0].matrices
                chains[output] = _Chain([QuantizedLinear(matrices, kind)], gate.input)
                self._uses[gate.input] -= 1
        for output in list(chains):
            chain = chains[output] = self._with_norm(chains[output])
            if (before := chains.get(chain.input)) and self._can_join(before, chain):
                del chains[chain.input]
                stream = before.residual or chain.residual, chain.sum or before.sum
                chains[output] = _Chain(before.linears + chain.linears, before.input, *stream)
        return chains

    def expert_linears(self, mixture: Mixture) -> Iterator[QuantizedLinear]:
        """Yields the two matmuls of each expert."""

        def matrix(names: Matrices, width: int, rows: range) -> QuantizedMatrix:
            parts = self._weights[names.weight], self._weights[names.scales], self._weights.get(names.bias)
            return QuantizedMatrix(*parts, width, names.packing(mixture), rows, self._weights.get(names.offsets))

        width, inner = mixture.experts.width, mixture.experts.inner_width
        for index in range(mixture.experts.count):
            both = range(2 * inner * index, 2 * inner * (index + 1))
            yield QuantizedLinear([matrix(mixture.up, width, both[half::2]) for half in (0, 1)], mixture.experts.gate)
            yield QuantizedLinear([matrix(mixture.down, inner, range(width * index, width * (index + 1)))])

    def _matrix(self, node: onnx.NodeProto) -> QuantizedMatrix:
        weights, numbers = self._weights, {attribute.name: attribute.i for attribute in node.attribute}
        bias = weights[node.input[5]] if len(node.input) > 5 else None
        if any(node.input[3:5]) or not (bits := _BITS.get((numbers["bits"], numbers["block_size"]))):
            raise ValueError(f"{node.name} has zero points or a block size that the compiler does not write")
        sizes = numbers["K"], Packing(bits), range(numbers["N"])
        return QuantizedMatrix(weights[node.input[1]], weights[node.input[2]], bias, *sizes)

    def _gated_pair(self, node: onnx.NodeProto, chains: dict[str, _Chain]) -> tuple[str, str] | None:
        curve = self._makers.get(node.input[0]) if node.op_type == "Mul" else None
        if not curve or not (
            curve.op_type == "FastGelu" or (curve.op_type == "QuickGelu" and curve.attribute[0].f == 1)
        ):
            return None
        gate, value = pair = curve.input[0], node.input[1]
        if not all(name in chains and self._uses[name] == 1 for name in pair):
            return None
        is_alike = chains[gate].linears[0].matrices[0].packing == chains[value].linears[0].matrices[0].packing
        return pair if is_alike and chains[gate].input == chains[value].input else None

    def _with_norm(self, chain: _Chain) -> _Chain:
        node = self._makers.get(chain.input)
        if not node or node.op_type != "SkipSimplifiedLayerNormalization" or self._uses[chain.input] > 1:
            return chain
        x, residual, gain = node.input
        norm = Norm(self._weights[gain], node.attribute[0].f)
        return _Chain([replace(chain.linears[0], norm=norm)], x, residual, node.output[3])

    def _can_join(self, before: _Chain, chain: _Chain) -> bool:
        """Returns whether two chains can be one: no other node may need a value that passes between them."""
        passes_stream = before.sum == chain.residual and self._uses[before.sum] == 1
        has_one_stream = passes_stream or not (before.sum and chain.sum)
        return has_one_stream and self._uses[chain.input] == 1 and len(before.linears) < _MAX_LINEARS


def drop_unused(graph: onnx.GraphProto) -> None:
    """Removes the nodes and initializers that no output depends on."""
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(filter(None, graph.node[index].input))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]

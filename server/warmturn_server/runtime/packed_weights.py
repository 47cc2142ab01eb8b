"""Puts our own kernel in place of MatMulNBits as a graph loads. cpu_operator/matmul.h describes the layout."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.runtime.snapshot import Bytes

INPUT = "packed_weights"

_BLOCK, _HALF = 32, 16
_HEADER_BYTES = 2 * 2 * _HALF * 4
_PIECE_BYTES = 2 << 20


@dataclass(frozen=True)
class _Matrix:
    levels: onnx.TensorProto
    scales: onnx.TensorProto
    bias: onnx.TensorProto | None
    width: int
    bits: int

    def read(self, file: Path, first: int, count: int) -> tuple[Bytes, NDArray[np.float32], NDArray[np.float32]]:
        """Output columns past the last are zero."""
        bias = _rows(file, self.bias, np.float32, first, count) if self.bias else np.zeros(count, np.float32)
        levels = _rows(file, self.levels, np.uint8, first, count)
        if self.bits == 4:
            levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(count, -1, _BLOCK)
        return levels, _rows(file, self.scales, np.float32, first, count), bias


@dataclass(frozen=True)
class _Product:
    matrices: Sequence[_Matrix]  # one, or a gate and its value

    @property
    def columns(self) -> int:
        return int(self.matrices[0].levels.dims[0])

    @property
    def columns_per_strip(self) -> int:
        return 2 * _HALF // len(self.matrices)

    @property
    def shape(self) -> tuple[int, int]:
        """Strips, and the bytes of each."""
        first = self.matrices[0]
        block_bytes = 2 * _HALF * (_BLOCK * first.bits // 8 + 2)
        return -(-self.columns // self.columns_per_strip), _HEADER_BYTES + first.levels.dims[1] * block_bytes

    def pack(self, file: Path, strips: Bytes) -> None:
        step = max(1, _PIECE_BYTES // strips.shape[1])
        for start in range(0, len(strips), step):
            out = strips[start : start + step]
            span = start * self.columns_per_strip, len(out) * self.columns_per_strip
            levels, scales, bias = (
                np.concatenate([part.reshape(len(out), self.columns_per_strip, -1) for part in parts], axis=1)
                for parts in zip(*(matrix.read(file, *span) for matrix in self.matrices), strict=True)
            )
            largest = np.abs(scales).max(axis=2, keepdims=True)
            out[:, :_HEADER_BYTES] = np.concatenate([largest, bias], axis=1)[:, :, 0].view(np.uint8)
            # As [strip, block, group of four inputs, half, column].
            groups: NDArray[Any] = (
                levels.view(np.uint32).reshape(len(out), 2, _HALF, -1, _BLOCK // 4).transpose(0, 3, 4, 1, 2)
            )
            if self.matrices[0].bits == 4:
                groups = groups[:, :, :, 0] | groups[:, :, :, 1] << 4
            fractions = (scales / np.where(largest == 0, 1, largest)).astype(np.float16).transpose(0, 2, 1)
            blocks = [np.ascontiguousarray(part).view(np.uint8) for part in (groups, fractions)]
            blocks = [part.reshape(len(out), scales.shape[2], -1) for part in blocks]
            out[:, _HEADER_BYTES:] = np.concatenate(blocks, axis=2).reshape(len(out), -1)


def pack_weights(model: onnx.ModelProto, file: Path) -> Bytes | None:
    """Rewrites one of our quantized CPU graphs, and returns the value for its new `INPUT`."""
    graph, products, size = model.graph, [], 0
    for node, product in list(_find_products(graph)):
        first = product.matrices[0]
        attributes = {"offset": size, "width": first.width, "columns": product.columns, "bits": first.bits}
        attributes["is_gated"] = len(product.matrices) - 1
        inputs, outputs = [node.input[0], INPUT], list(node.output)
        node.CopyFrom(
            onnx.helper.make_node("PackedMatMul", inputs, outputs, node.name, None, "warmturn", None, **attributes)
        )
        graph.value_info.append(
            onnx.helper.make_tensor_value_info(outputs[0], onnx.TensorProto.FLOAT, [None, product.columns])
        )
        products.append((size, product))
        size += prod(product.shape)
    if not products:
        return None
    spare = np.empty(size + 64, np.uint8)
    packed = spare[-spare.ctypes.data % 64 :][:size]  # so that no vector straddles two cache lines
    for offset, product in products:
        product.pack(file, packed[offset : offset + prod(product.shape)].reshape(product.shape))
    graph.input.append(onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, [size]))
    _drop_unused(graph)
    return packed


def _find_products(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, _Product]]:
    """Each with the node to replace, which has the product's input first and gives its output."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    uses = Counter(name for node in graph.node for name in node.input)
    matrices = {}
    for name, node in makers.items():
        if node.op_type == "MatMulNBits":
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            bias = weights[node.input[5]] if len(node.input) > 5 else None
            matrices[name] = _Matrix(
                weights[node.input[1]], weights[node.input[2]], bias, numbers["K"], numbers["bits"]
            )
    for node in graph.node:
        silu = makers.get(node.input[0]) if node.op_type == "Mul" else None
        if silu and silu.op_type == "QuickGelu" and silu.attribute[0].f == 1:
            gate, value = silu.input[0], node.input[1]
            is_pair = all(name in matrices and uses[name] == 1 for name in (gate, value))
            if is_pair and makers[gate].input[0] == makers[value].input[0]:
                node.input[0] = makers[gate].input[0]
                yield node, _Product([matrices.pop(gate), matrices.pop(value)])
    yield from ((makers[name], _Product([matrix])) for name, matrix in matrices.items())


def _drop_unused(graph: onnx.GraphProto) -> None:
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(filter(None, graph.node[index].input))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _rows(file: Path, tensor: onnx.TensorProto, dtype: type[np.generic], first: int, count: int) -> NDArray[Any]:
    """Read, not mapped, so that the file does not stay in this process's memory."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    rows = np.zeros((count, *tensor.dims[1:]), dtype)
    wanted = rows[: tensor.dims[0] - first]
    with file.open("rb") as stream:
        stream.seek(int(place["offset"]) + first * rows[:1].nbytes)
        if stream.readinto(wanted.data) != wanted.nbytes:
            raise ValueError(f"{file} ends inside {tensor.name}")
    return rows

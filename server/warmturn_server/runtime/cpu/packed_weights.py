"""Repacks quantized weights for our own kernel. kernels/matmul.h describes the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from warmturn_server.models.compiler.activations import Gate
from warmturn_server.models.formats.tensors import Packing
from warmturn_server.runtime.batch import Bytes

_BLOCK, _HALF, _LINE = 32, 16, 64
_HEADER_BYTES = 2 * 2 * _HALF * 4
_PIECE_BYTES = 2 << 20


@dataclass(frozen=True)
class QuantizedMatrix:
    """The initializers of one quantized matrix, or some of their rows."""

    qweight: onnx.TensorProto
    scales: onnx.TensorProto
    bias: onnx.TensorProto | None
    width: int
    packing: Packing
    rows: range  # its output columns
    offsets: onnx.TensorProto | None = None

    @property
    def num_blocks(self) -> int:
        """The quantization blocks along its input."""
        return -(-self.width // _BLOCK)

    def read(self, file: Path, first: int, count: int) -> tuple[Bytes, NDArray[np.float32], NDArray[np.float32]]:
        """Returns the weights, factors and biases of `count` output columns. Columns past the last are zero.

        A block's factors are its scales, and then its offsets as the kernel takes them.
        """
        span, packing = (self.rows[first : first + count], count), self.packing
        bias = _rows(file, self.bias, np.float32, 1, *span) if self.bias else np.zeros(count, np.float32)
        qweight = _rows(file, self.qweight, np.uint8, self.num_blocks * _BLOCK * packing.stored_bits // 8, *span)
        if packing.bits == 4:
            qweight = np.stack([qweight & 15, qweight >> 4], axis=-1).reshape(count, -1, _BLOCK)
        elif packing.bits == 6:
            qweight[: len(span[0])] -= 128 - 32
            if qweight.max() > 63:
                raise ValueError(f"{self.qweight.name} has groups of 16, but more than 6 bits")
        num_groups = self.num_blocks * _BLOCK // packing.group_size
        factors = [_rows(file, self.scales, np.float32, num_groups, *span)]
        if self.offsets:
            factors.append(_rows(file, self.offsets, np.float32, num_groups, *span) / -(1 << (packing.bits - 1)))
        return qweight, np.concatenate([part.reshape(count, self.num_blocks, -1) for part in factors], axis=2), bias


@dataclass(frozen=True)
class Norm:
    """An RMS norm before a linear layer, of the sum of its input and the residual stream."""

    gain: onnx.TensorProto
    epsilon: float


@dataclass(frozen=True)
class QuantizedLinear:
    """A linear layer, or a gated pair of them, with the norm before it if there is one."""

    matrices: list[QuantizedMatrix]  # one, or a gate and its value
    gate: Gate | None = None
    norm: Norm | None = None

    @property
    def columns(self) -> int:
        """Its output width."""
        return len(self.matrices[0].rows)

    @property
    def columns_per_strip(self) -> int:
        """The output columns of one strip. A gated strip has half as many."""
        return 2 * _HALF // len(self.matrices)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of strips, and the bytes of each."""
        first = self.matrices[0]
        num_factors = _BLOCK // first.packing.group_size * (1 + first.packing.has_offsets)
        block_bytes = 2 * _HALF * (_BLOCK * first.packing.bits // 8 + 2 * num_factors)
        return -(-self.columns // self.columns_per_strip), _HEADER_BYTES + first.num_blocks * block_bytes

    @property
    def num_bytes(self) -> int:
        """Its packed size."""
        return self._norm_bytes + prod(self.shape)

    def write(self, file: Path, out: Bytes) -> None:
        """Reads its weights from `file`, and packs them into `out`."""
        if self.norm:
            values = out[: self._norm_bytes].view(np.float32)
            values[:] = _rows(file, self.norm.gain, np.float32, 1, range(self.matrices[0].width), len(values))[:, 0]
            values[-1] = self.norm.epsilon
        self._write_strips(file, out[self._norm_bytes :].reshape(self.shape))

    @property
    def _norm_bytes(self) -> int:
        return self.matrices[0].num_blocks * _BLOCK * 4 + _LINE if self.norm else 0

    def _write_strips(self, file: Path, strips: Bytes) -> None:
        step = max(1, _PIECE_BYTES // strips.shape[1])
        for start in range(0, len(strips), step):
            out = strips[start : start + step]
            span = start * self.columns_per_strip, len(out) * self.columns_per_strip
            qweight, factors, bias = (
                np.concatenate([part.reshape(len(out), self.columns_per_strip, -1) for part in parts], axis=1)
                for parts in zip(*(matrix.read(file, *span) for matrix in self.matrices), strict=True)
            )
            largest = np.abs(factors).max(axis=2, keepdims=True)
            out[:, :_HEADER_BYTES] = np.concatenate([largest, bias], axis=1)[:, :, 0].view(np.uint8)
            # As [strip, block, group of four inputs, half, column].
            groups = qweight.view(np.uint32).reshape(len(out), 2, _HALF, -1, _BLOCK // 4).transpose(0, 3, 4, 1, 2)
            fractions = (factors / np.where(largest == 0, 1, largest)).astype(np.float16).transpose(0, 2, 1)
            parts = (*_bit_planes(groups, self.matrices[0].packing.bits), fractions)
            blocks = [np.ascontiguousarray(part).view(np.uint8).reshape(*groups.shape[:2], -1) for part in parts]
            out[:, _HEADER_BYTES:] = np.concatenate(blocks, axis=2).reshape(len(out), -1)


def _bit_planes(groups: NDArray[Any], bits: int) -> list[NDArray[Any]]:
    """Packs the weights of a strip's two halves, which are a byte each, into the parts of a block."""
    left, right = groups[:, :, :, 0], groups[:, :, :, 1]
    if bits != 6:
        return [groups if bits == 8 else left | right << 4]
    tops = left >> 4 & 0x03030303 | right >> 2 & 0x0C0C0C0C
    return [left & 0x0F0F0F0F | right << 4 & 0xF0F0F0F0, tops[:, :, 0::2] | tops[:, :, 1::2] << 4]


def pack(linears: Sequence[QuantizedLinear], file: Path) -> tuple[Bytes, list[int]]:
    """Returns the packed weights of all the layers, and the offset of each."""
    *offsets, size = accumulate((linear.num_bytes for linear in linears), initial=0)
    spare = np.empty(size + _LINE, np.uint8)
    packed = spare[-spare.ctypes.data % _LINE :][:size]  # so that no vector straddles two cache lines
    for offset, linear in zip(offsets, linears, strict=True):
        linear.write(file, packed[offset : offset + linear.num_bytes])
    return packed, offsets


def _rows(
    file: Path, tensor: onnx.TensorProto, dtype: type[np.generic], width: int, wanted: range, count: int
) -> NDArray[Any]:
    """Reads rows of a tensor, padded to `count`. Mapping the file would count it as this process's memory."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    rows = np.zeros((count * wanted.step, width), dtype)
    span = rows[: wanted[-1] + 1 - wanted.start]
    with file.open("rb") as stream:
        stream.seek(int(place["offset"]) + wanted.start * rows[0].nbytes)
        if stream.readinto(span.data) != span.nbytes:
            raise ValueError(f"{file} ends inside {tensor.name}")
    return rows[:: wanted.step]

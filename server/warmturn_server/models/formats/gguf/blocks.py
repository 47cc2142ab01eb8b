"""Unpacks GGUF's quantized blocks into codes, scales and offsets, so that their values are kept."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES
from numpy.typing import NDArray

from warmturn_server.errors import StartupError
from warmturn_server.models.formats.gguf.header import StoredTensor
from warmturn_server.models.formats.quantized import mxfp4_codes
from warmturn_server.models.formats.tensors import Codes, Floats, Indices, Packing, Piece, Tensor

Blocks = NDArray[np.uint8]  # a row for each

FLOAT_TYPES = ("F32", "F16", "BF16")
_IQ4_VALUES = np.array(quants.IQ4_NL.kvalues, np.int8)


def open_tensor(stored: StoredTensor) -> Tensor:
    """Returns a tensor with its codes if the runtime can multiply by those, and otherwise as floats."""
    data, kind = stored.rows, stored.kind
    packing, unpack = TYPES.get(kind.name, (None, None))

    def fetch(rows: Indices) -> Piece:
        with np.errstate(all="ignore"):  # a damaged scale is reported once it is seen not to be finite
            if packing and unpack:
                piece = unpack(data[rows].reshape(-1, GGML_QUANT_SIZES[kind][1])).in_groups_of(packing.group_size)
                return Codes(*(part.reshape(len(rows), -1) for part in vars(piece).values()))
            try:
                return quants.dequantize(data[rows], kind)
            except NotImplementedError:
                raise StartupError(
                    f"{data.file}: {data.name} has the type {kind.name}, which is not supported"
                ) from None

    return Tensor(data.file, data.name, stored.shape, fetch, packing)


def _fields(data: Blocks, bits: int, run: int) -> Blocks:
    """Unpacks fields of `bits`. Of each `run` of bytes, all the lowest fields come first, then all the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _half(blocks: Blocks, start: int) -> Floats:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _codes(unsigned: NDArray[Any], middle: int, scales: Floats, lowest: Floats | None = None) -> Codes:
    """Centers unsigned codes on `middle`. With `lowest`, code 0 has that value; otherwise `middle` means zero."""
    offsets = np.zeros_like(scales) if lowest is None else lowest + np.float32(middle) * scales
    return Codes(unsigned.view(np.int8) - np.int8(middle), scales, offsets)


def _five_bits(data: Blocks) -> Blocks:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << np.uint8(4)


def _k_scales(blocks: Blocks) -> tuple[Floats, Floats]:
    """Returns the scale and the lowest value of each group in Q4_K and Q5_K. Both are 6-bit multiples of a float."""
    first, last = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    both = np.stack([first & 63, last | first >> 6 << 4], axis=1)
    scales, minimums = (both[:, :, at : at + 4].reshape(-1, 8) for at in (0, 4))
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q2_k(blocks: Blocks) -> Codes:
    scales, lowest = _half(blocks, 80) * (blocks[:, :16] & 15), -_half(blocks, 82) * (blocks[:, :16] >> 4)
    return _codes(_fields(blocks[:, 16:80], 2, 32), 2, scales, lowest)


def _q3_k(blocks: Blocks) -> Codes:
    multiples = (_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4).view(np.int8) - 32
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    return _codes(codes, 4, _half(blocks, 108) * multiples)


def _q5_k(blocks: Blocks) -> Codes:
    return _codes(_fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, 16, *_k_scales(blocks))


def _q6_k(blocks: Blocks) -> Codes:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _codes(codes, 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Blocks) -> Codes:
    multiples = (_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4).view(np.int8) - 32
    return _codes(_IQ4_VALUES[_fields(blocks[:, 8:], 4, 16)], 0, _half(blocks, 0) * multiples)


TYPES: dict[str, tuple[Packing, Callable[[Blocks], Codes]]] = {
    "Q4_0": (Packing(4), lambda b: _codes(_fields(b[:, 2:], 4, 16), 8, _half(b, 0))),
    "Q4_1": (Packing(4, True), lambda b: _codes(_fields(b[:, 4:], 4, 16), 8, _half(b, 0), _half(b, 2))),
    "Q5_0": (Packing(6), lambda b: _codes(_five_bits(b[:, 2:]), 16, _half(b, 0))),
    "Q5_1": (Packing(6, True), lambda b: _codes(_five_bits(b[:, 4:]), 16, _half(b, 0), _half(b, 2))),
    "Q8_0": (Packing(8), lambda b: _codes(b[:, 2:], 0, _half(b, 0))),
    "Q2_K": (Packing(6, True), _q2_k),
    "Q3_K": (Packing(6), _q3_k),
    "Q4_K": (Packing(4, True), lambda b: _codes(_fields(b[:, 16:], 4, 32), 8, *_k_scales(b))),
    "Q5_K": (Packing(6, True), _q5_k),
    "Q6_K": (Packing(6), _q6_k),
    "IQ4_NL": (Packing(8), lambda b: _codes(_IQ4_VALUES[_fields(b[:, 2:], 4, 16)], 0, _half(b, 0))),
    "IQ4_XS": (Packing(8), _iq4_xs),
    "MXFP4": (Packing(6), lambda b: mxfp4_codes(_fields(b[:, 1:], 4, 16), b[:, :1])),
}

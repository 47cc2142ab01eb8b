"""Block-wise int8 and int4 weights, in the form that MatMulNBits reads."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.formats.tensors import FP8_MAX, Codes, Floats, Tensor

# Blocks of 64 are faster, but nearly double the KL divergence from fp32.
BLOCK_SIZE = 32
# Where a block's largest weight may fall on the int4 scale, whose levels run from -8 to 7.
_INT4_REACHES = (-7.0, -7.4, -7.8, -8.2, -8.6, -9.0, 6.8, 7.3)
# With an offset: over how many levels a block's range may spread, and the level at its middle.
_INT4_SPREADS = ((14.0, -1.0), (14.5, -0.5), (15.0, -0.5), (15.5, -0.5), (16.0, -0.5))
_SAMPLED_ROWS = 2048


def num_blocks(width: int) -> int:
    """Returns the number of quantization blocks in a row."""
    return -(-width // BLOCK_SIZE)


def zero_point(bits: int) -> int:
    """Returns the quantized value that stands for zero."""
    return 1 << (bits - 1)


def quantize(rows: Floats, bits: int, scale_type: FloatType) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Returns packed weights [rows, blocks, BLOCK_SIZE * bits / 8] around `zero_point`, and scales [rows, blocks]."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK_SIZE))).reshape(-1, BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=1) / np.float32(127) if bits == 8 else _best_int4_scales(blocks)
    scales = scales.astype(scale_type.dtype)
    zero = zero_point(bits)
    steps = _divide(blocks, scales.astype(np.float32)[:, None])
    qweight = pack(np.rint(steps).clip(-zero, zero - 1).astype(np.int8), bits)
    return qweight.reshape(len(rows), -1, qweight.shape[1]), scales.reshape(len(rows), -1)


def column_importance(matrix: Tensor) -> Floats:
    """Estimates how much the rounding of each column matters, from the weights alone.

    That depends on the size of its input, and training leaves small weights where inputs are large. The fourth power
    gave the lowest KL divergence of those tried on SmolLM2.
    """
    sample = matrix.take(np.arange(0, matrix.num_rows, -(-matrix.num_rows // _SAMPLED_ROWS)))
    squares = np.zeros(matrix.shape[-1], np.float32)
    for rows in sample.pieces():
        own = np.square(_divide(rows, np.abs(rows).max(axis=1, keepdims=True)))
        squares += _divide(own, own.mean(axis=1, keepdims=True)).sum(axis=0)
    return np.asarray(_divide(squares, np.median(squares, keepdims=True)).clip(1 / 64, 64) ** -2, np.float32)


def quantize_with_offsets(rows: Floats, importance: Floats) -> Codes:
    """Returns 4-bit codes for rows of whole blocks, with the scales and offsets that leave the least weighted error.

    Each block is rounded at several spreads, and the best fit is rounded and fitted once more.
    """
    # As [place in the block, row, block], so that a block's sums run down whole vectors.
    values = np.ascontiguousarray(rows.reshape(len(rows), -1, BLOCK_SIZE).transpose(2, 0, 1))
    shares = importance.reshape(-1, BLOCK_SIZE).T[:, np.newaxis]
    shares = np.ascontiguousarray(shares / shares.sum(axis=0))
    lowest, highest = values.min(axis=0), values.max(axis=0)
    middle, size = (lowest + highest) / 2, highest - lowest
    values = _divide(values - middle, size)
    mean = (values * shares).sum(axis=0)
    centred = values - mean

    def fit(steps: Floats) -> Floats:
        """Returns the scale and offset for these steps once rounded, and how much of the variance they explain."""
        codes = np.rint(steps, out=steps).clip(-8, 7, out=steps)
        weighted = codes * shares
        mean_code, overlap = weighted.sum(axis=0), np.einsum("ijk,ijk->jk", weighted, centred)
        scale = overlap / np.maximum(np.einsum("ijk,ijk->jk", weighted, codes) - mean_code**2, np.float32(1e-6))
        return np.stack([scale, mean - scale * mean_code, scale * overlap])

    def steps_at(line: Floats) -> Floats:
        return _divide(values - line[1], line[0])

    fits = np.stack([fit(values * np.float32(spread) + np.float32(centre)) for spread, centre in _INT4_SPREADS])
    best = fit(steps_at(np.take_along_axis(fits, fits[:, 2:].argmax(axis=0, keepdims=True), axis=0)[0]))
    codes = np.rint(steps_at(best)).clip(-8, 7).astype(np.int8).transpose(1, 2, 0).reshape(rows.shape)
    return Codes(codes, best[0] * size, best[1] * size + middle)


def pack(codes: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    """Returns rows of signed codes as bytes around `zero_point`. In 4 bits, the low nibble comes first."""
    qweight = codes.view(np.uint8) + np.uint8(zero_point(bits))
    return qweight[:, 0::2] | qweight[:, 1::2] << np.uint8(4) if bits == 4 else qweight


def _best_int4_scales(blocks: Floats) -> Floats:
    """Rounds each block at several scales, refits each by least squares, and keeps the closest."""
    columns = np.ascontiguousarray(blocks.T)  # so that a block's sums run down whole vectors
    lowest, highest = columns.min(axis=0), columns.max(axis=0)
    extremes = np.where(highest > -lowest, highest, lowest)
    columns = _divide(columns, extremes)
    best_fit, best_scale = np.zeros_like(extremes), np.zeros_like(extremes)
    for reach in _INT4_REACHES:
        qweight = np.rint(columns * np.float32(reach)).clip(-8, 7)
        overlap = np.einsum("ij,ij->j", qweight, columns)
        scale = _divide(overlap, np.einsum("ij,ij->j", qweight, qweight))
        fit = overlap * scale  # the block's squared length, less the squared error
        best_scale = np.where(fit > best_fit, scale, best_scale)
        best_fit = np.maximum(fit, best_fit)
    return np.asarray(best_scale * extremes)


def _divide(values: Floats, by: Floats) -> Floats:
    """Divides, but leaves a block of zeros as it is."""
    return np.asarray(values / np.where(by == 0, np.float32(1), by))


def to_fp8(rows: NDArray[np.float32]) -> Codes:
    """Rounds to fp8, with a scale for each row. Smaller groups gain little, since fp8 has exponents of its own."""
    scales = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-20) / np.float32(FP8_MAX)
    codes = (rows / scales).clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
    return Codes(codes, scales, np.zeros_like(scales))

from pathlib import Path

import numpy as np
import pytest

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler.quantize import column_importance, quantize, quantize_with_offsets
from warmturn_server.models.formats.tensors import Tensor


def restored(rows, bits, scale_type=FloatType.FP32):
    qweight, scales = quantize(rows, bits, scale_type)
    if bits == 4:
        qweight = np.stack([qweight & 15, qweight >> 4], axis=3).reshape(len(rows), -1, 32)
    values = (qweight.astype(np.float32) - 2 ** (bits - 1)) * scales[:, :, None]
    return values.reshape(len(rows), -1)[:, : rows.shape[1]]


@pytest.mark.parametrize("scale_type", [FloatType.FP32, FloatType.FP16])
@pytest.mark.parametrize(("bits", "limit"), [(8, 0.006), (4, 0.083)])
def test_the_error_on_normal_weights(bits, limit, scale_type):
    """Scaling int4 by the largest weight alone gives 0.086."""
    rows = np.random.default_rng(0).normal(0, 0.02, (200, 200)).astype(np.float32)
    assert (restored(rows, bits, scale_type) - rows).std() < limit * 0.02


@pytest.mark.parametrize("scale_type", [FloatType.FP32, FloatType.FP16])
@pytest.mark.parametrize("bits", [8, 4])
def test_blocks_of_zeros_constants_and_specks(bits, scale_type):
    rows = np.repeat(np.array([[0], [3], [-3], [1e-42], [1e-9]], np.float32), 40, axis=1)
    with np.errstate(divide="raise", invalid="raise"):
        np.testing.assert_allclose(restored(rows, bits, scale_type), rows, rtol=1e-3, atol=1e-8)


def restored_with_offsets(rows):
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        codes = quantize_with_offsets(rows, column_importance(Tensor(Path(), "matrix", rows.shape, rows.__getitem__)))
    assert (codes.codes.min() >= -8, codes.codes.max() <= 7, codes.scales.dtype) == (True, True, np.float32)
    return codes.floats()


@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_the_error_with_offsets(size):
    """From the lowest weight to the highest, with no search, gives 0.078."""
    rows = np.random.default_rng(0).normal(0, size, (3000, 64)).astype(np.float32)
    assert ((restored_with_offsets(rows) - rows) / size).std() < 0.074


def test_a_column_of_small_weights_is_kept_more_exactly():
    rows = np.random.default_rng(0).normal(0, 1, (500, 64)).astype(np.float32)
    rows[:, 7] /= 5
    errors = (restored_with_offsets(rows) - rows).std(axis=0)
    assert errors[7] < 0.1 * np.median(errors) < 0.009


def test_offsets_keep_zeros_constants_and_specks():
    rows = np.repeat(np.array([[0], [3], [-3], [1e-42], [1e-9]], np.float32), 64, axis=1)
    rows[1, 3] = 0
    for matrix in rows, rows[:1]:
        np.testing.assert_allclose(restored_with_offsets(matrix), matrix, rtol=1e-5, atol=1e-5)

import numpy as np
import pytest

from warmturn_server.models.compiled_model import FloatType
from warmturn_server.models.compiler.quantize import quantize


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

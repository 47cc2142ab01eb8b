import numpy as np
import pytest

from tests.runtime.matmul_cases import CASES, Product
from tests.support.logits import compile_model, logits_after_chunks, runner_for
from warmturn_server.device_check import compare_logits
from warmturn_server.runtime import cpu_operator

pytestmark = pytest.mark.skipif(not cpu_operator.has_matmul(), reason="this processor lacks AVX-512 VNNI")


def test_it_matches_numpy_and_a_row_is_the_same_in_any_batch():
    for case in CASES:
        Product(*case).check()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_reaches_its_own_row_alone(bad):
    x = np.ones((2, 80), np.float32)
    x[0, 70] = bad
    assert np.isfinite(Product((80, 7), 8, False).run(x)).sum(axis=1).tolist() == [0, 7]


def test_weights_that_are_too_short_are_refused():
    product = Product((80, 7), 8, False)
    product.packed = product.packed[:-1]
    with pytest.raises(Exception, match="the weights are too short"):
        product.run(np.ones((1, 80), np.float32))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_architecture_agrees_with_the_runtimes_own_kernel(families, data_dir, monkeypatch, precision):
    def logits(model, vectors):
        monkeypatch.setenv("WARMTURN_CPU_VECTORS", vectors)
        runner = runner_for(model)
        assert ("packed_weights" in runner._session.input_shapes) == (vectors == "avx512")
        return logits_after_chunks(runner, list(range(60)), [40, 1, 7, 12])

    for family, folder in families.items():
        model = compile_model(folder, data_dir, precision)
        assert compare_logits(None, logits(model, "avx2"), logits(model, "avx512")).logit_error < 0.05, family

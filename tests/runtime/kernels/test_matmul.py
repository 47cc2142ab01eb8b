import itertools

import numpy as np
import pytest

from tests.runtime.kernels.matmul_cases import CASES, MIXTURES, PACKINGS, Layer, Mixture, QuantizedLinear
from tests.support.logits import compile_model, logits_after_chunks, runner_for
from warmturn_server.kv_cache.allocation import open_runner
from warmturn_server.models.compiled_model import FloatType, Layout
from warmturn_server.models.compiler import layers
from warmturn_server.models.formats.tensors import Packing
from warmturn_server.runtime.cpu import kernels
from warmturn_server.startup.device_check import compare_logits

PATHS = kernels.vector_paths()[:-1]
pytestmark = pytest.mark.skipif(not PATHS, reason="this processor lacks AVX2")


@pytest.fixture(params=PATHS)
def vector_path(request, monkeypatch):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", request.param)


def test_it_matches_numpy_and_a_row_is_the_same_in_any_batch(vector_path):
    for case in CASES:
        QuantizedLinear(*case).check()


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize("level", [0, 255])
def test_the_largest_sums_do_not_saturate(vector_path, bits, level):
    linear = QuantizedLinear((32, 32), bits, None)
    header, qweight, scales = np.split(linear.packed, [256, 256 + 128 * bits])
    header.view(np.float32)[:], qweight[:], scales.view(np.float16)[:] = np.repeat([1, 0], 32), level, 1
    weight = level % 2**bits - 2 ** (bits - 1)
    for inputs in [127], [-127], [127, -127], [127, -127] * 4:  # each number of rows has a kernel of its own
        (actual,) = linear.run(np.repeat(np.float32(inputs)[:, None], 32, axis=1))
        assert actual.tolist() == [[32 * value * weight] * 32 for value in inputs]


@pytest.mark.parametrize("bits", [8, 4, *PACKINGS])
def test_a_layer_is_one_chain_with_the_same_result_on_any_path_and_threads(monkeypatch, bits):
    results = []
    for path, threads in itertools.product(PATHS, [1, 2, 7, 32]):
        monkeypatch.setenv("WARMTURN_CPU_VECTORS", path)
        layer = Layer(200 if bits in (8, 4) else 192, bits, threads=threads)
        assert layer.chain_lengths == [4]
        results.append(np.concatenate(layer.check(), axis=1))
    np.testing.assert_array_equal(results, [results[0]] * len(results))


@pytest.mark.parametrize(("tap", "lengths"), [("mixed", [1, 3]), ("gated", [2, 2]), ("first_sum", [3, 1])])
def test_a_chain_ends_at_a_value_that_is_needed_elsewhere(tap, lengths):
    layer = Layer(80, 8, taps=[tap])
    assert layer.chain_lengths == lengths
    np.testing.assert_equal(layer.check(), Layer(80, 8).check())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_reaches_its_own_row_alone(vector_path, bad):
    x = np.ones((2, 80), np.float32)
    x[0, 70] = bad
    assert np.isfinite(QuantizedLinear((80, 7), 8, None).run(x)[0]).sum(axis=1).tolist() == [0, 7]
    assert np.isfinite(Layer(80, 8).run(x)[0]).sum(axis=1).tolist() == [0, 50]


def test_weights_that_are_too_short_are_refused():
    for layer in Layer(80, 8), Mixture(*MIXTURES[0]):
        layer.packed = layer.packed[:-1]
        with pytest.raises(Exception, match="the weights are too short"):
            layer.run(np.ones((1, layer.width), np.float32))


@pytest.mark.parametrize("case", MIXTURES)
def test_experts_match_numpy_with_the_same_result_on_any_path_and_threads(monkeypatch, case):
    results = []
    for path, threads in itertools.product(PATHS, [1, 7]):
        monkeypatch.setenv("WARMTURN_CPU_VECTORS", path)
        results.append(Mixture(*case, threads=threads).check())
    np.testing.assert_array_equal(results, [results[0]] * len(results))


def test_experts_read_only_the_chosen_weights_and_keep_a_nan_to_its_row():
    mixture, x = Mixture(*MIXTURES[0]), np.ones((2, 32), np.float32)
    expected, logits = mixture.run(x)
    strip_bytes = 256 + 32 * 34  # the router has one strip, and each expert three
    by_expert = mixture.packed[strip_bytes:].reshape(5, 3 * strip_bytes)
    by_expert[np.arange(5) != logits[0].argmax()] = 255  # NaN
    np.testing.assert_array_equal(mixture.run(x)[0], expected)
    x[0, 3] = np.nan
    np.testing.assert_array_equal(mixture.run(x)[0], [[np.nan] * 32, expected[1]])


def logits_with(vectors, model, monkeypatch):
    monkeypatch.setenv("WARMTURN_CPU_VECTORS", vectors)
    runner = runner_for(model)
    assert ("packed_weights" in runner._ort_model.input_shapes) == (vectors != "portable")
    return logits_after_chunks(runner, list(range(60)), [40, 1, 7, 12])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_architecture_agrees_with_the_runtimes_own_kernel(families, tmp_path, monkeypatch, precision):
    """With int4 as earlier compilers wrote it, so it also holds that their folders run."""
    monkeypatch.setattr(layers, "packing_for", lambda tensor, bits, device: Packing(bits))
    for family, folder in families.items():
        model = compile_model(folder, tmp_path, precision)
        theirs, ours = (logits_with(vectors, model, monkeypatch) for vectors in ("portable", PATHS[0]))
        assert compare_logits(None, theirs, ours).logit_error < 0.05, family


def test_with_offsets_both_kernels_agree_with_fp32(families, data_dir, monkeypatch):
    """The runtime multiplies offsets by inputs that are not rounded, so the two kernels' errors are independent."""
    errors = {}
    for family, folder in families.items():
        model = compile_model(folder, data_dir, "int4")
        exact = open_runner(model, Layout.DENSE, FloatType.FP32, 1 << 24, 1, is_reference=True)
        expected = logits_after_chunks(exact, list(range(60)), [40, 1, 7, 12])
        for vectors in "portable", PATHS[0]:
            errors[family, vectors] = compare_logits(
                None, expected, logits_with(vectors, model, monkeypatch)
            ).logit_error
    assert max(errors.values()) < 0.08, errors  # as in test_quantized_graphs

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.engine import sampling as sampling_module
from warmturn_server.engine.sampling import Sampler, SamplingParams, penalize


@pytest.fixture(autouse=True, scope="module", params=["C", "numpy"])
def implementation(request):
    assert sampling_module._native_sampler()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(sampling_module, "_native_sampler", lambda: None)
        yield


def floats(*values):
    return np.array(values, np.float32)


def draws(logits, count=1, history=(), **sampling):
    sampler = Sampler(SamplingParams(**sampling))
    return [sampler.sample(logits.copy(), history) for _ in range(count)]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1e-40},
        {"temperature": 5e-324},
        {"temperature": 9, "top_p": 1e-9},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "min_p": 1},
    ],
)
def test_extremes_give_the_top_token(sampling):
    assert set(draws(floats(1, 3, 2.9), 50, **sampling)) == {1}


def test_the_penalty_counts_a_token_once():
    logits = floats(-2, -3, 4)
    penalize(logits, [0, 0, 2], 2)
    assert logits.tolist() == [-4, -3, 2]


@pytest.mark.parametrize(("window", "token"), [(0, 0), (1, 0), (2, 1), (3, 2), (99, 2), (None, 2)])
def test_the_penalty_sees_only_its_window(window, token):
    assert draws(floats(4, 3.9, 3.8, 0), history=[1, 0, 3], repeat_penalty=2, repeat_window=window) == [token]


def test_bias_bans_and_forces():
    assert draws(floats(5, 1, 0), token_bias={0: -100}) == [1]
    assert set(draws(floats(5, 1, 0), 50, temperature=1, token_bias={2: 100})) == {2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("penalty", [1e-308, 1e308])
@pytest.mark.parametrize("temperature", [1e-6, 1, 1e308])
def test_huge_finite_settings_still_sample(penalty, temperature):
    settings = {"token_bias": {0: 3e38, 1: -3e38}, "repeat_penalty": penalty, "temperature": temperature, "top_p": 0.9}
    assert set(draws(floats(2, -2, 0), 20, history=[0, 1], **settings)) <= {0, 1, 2}


def test_draws_follow_the_distribution():
    counts = np.bincount(draws(np.log(floats(0.5, 0.3, 0.2)), 20_000, temperature=0.5, seed=1))
    np.testing.assert_allclose(counts / 20_000, np.array([25, 9, 4]) / 38, atol=0.01)


def test_a_seed_decides_the_draws():
    first, again, other = (draws(np.zeros(100, np.float32), 20, temperature=1, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 2}, {"temperature": 1, "token_bias": {1: -100}}]
)
def test_logits_that_are_not_finite_are_an_error(bad, sampling):
    with pytest.raises(FloatingPointError):
        draws(floats(1, bad, 2, 0), **sampling)


@pytest.mark.integration
@given(st.integers(0, 999), st.floats(0.2, 3), st.integers(0, 600), st.floats(0.01, 1), st.floats(0, 0.5))
def test_filters_match_transformers(seed, temperature, top_k, top_p, min_p):
    import torch
    import transformers

    logits = np.random.default_rng(seed).normal(0, 3, 500).astype(np.float32)
    scores = torch.tensor(logits[None]).double() / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or 500),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy()
    ids = np.sort(np.argsort(logits)[-(top_k or 500) :])
    kept, weights = sampling_module.candidates(logits[ids], 1 / temperature, top_p, min_p)
    np.testing.assert_allclose(np.bincount(ids[kept], weights / weights.sum(), minlength=500), expected, atol=1e-5)

    numbers, ends = np.random.default_rng(seed).random(30), expected.cumsum()
    drawn = draws(logits, 30, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    assert expected[drawn].all()
    assert (np.abs(ends[drawn] - expected[drawn] / 2 - numbers) <= expected[drawn] / 2 + 1e-5).all()


def test_presence_and_frequency_penalties_count_only_the_replys_own_tokens():
    logits, prompt = floats(3, 1.9, 0), [0, 0, 0]
    assert draws(logits, 5, prompt, presence_penalty=1) == [0] * 5
    assert draws(logits, 5, prompt, presence_penalty=2) == [0, 1, 0, 0, 0]
    assert draws(logits, 7, prompt, frequency_penalty=0.9) == [0, 0, 1, 0, 1, 0, 1]

"""The device's sampling graphs, on the CPU provider, against the host's sampler."""

import functools
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.engine.sampling import Logprobs, Sampler, SamplingParams, logprobs_of
from warmturn_server.models.compiled_model import Device, FloatType
from warmturn_server.runtime.cuda.sampler import DeviceSampler
from warmturn_server.runtime.memory import CacheMemory
from warmturn_server.runtime.row_sampling import PenaltyWindow

MAX_BATCH, PADDING = 70, 3


@functools.cache
def device(num_token_ids):
    memory = CacheMemory(Device.CPU)
    tensor = memory.zeros([MAX_BATCH, num_token_ids + PADDING], FloatType.FP32)
    return memory, tensor, DeviceSampler(memory, tensor, num_token_ids, MAX_BATCH)


def outputs_of(logits, samplings):
    """Rows that pad the head get high logits, which must not be chosen."""
    memory, tensor, sampler = device(logits.shape[1])
    memory.write(tensor, 0, padded(logits).view(np.uint8))
    return sampler.launch(samplings)()


def padded(logits):
    return np.pad(logits, ((0, 0), (0, PADDING)), constant_values=30)


def on_device(logits, samplers, histories):
    results = outputs_of(logits, {row: own.for_device(histories[row]) for row, own in enumerate(samplers)})
    tokens = [next(iter(results[row].token_ids), None) for row in range(len(samplers))]
    for own, token_id in zip(samplers, tokens, strict=True):
        own.advance(token_id)
    return tokens


class AfterEachToken:
    """Forbids about half of the tokens, by the last one."""

    is_active, last = True, 0

    def __init__(self, width):
        self.masks = np.random.default_rng(0).random((width, width)) < 0.5

    def forbidden(self):
        (mask := Future()).set_result(self.masks[self.last])
        return mask

    def forbidden_after(self, draft):
        (masks := Future()).set_result(list(self.masks[draft]))
        return masks

    def advance(self, token_id):
        self.last = token_id


settings = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 1e-3, 0.7, 1, 5, 100]), "seed": st.integers(0, 999)},
    optional={
        "top_k": st.sampled_from([1, 2, 40, 64, 65, 200, 1 << 30]),
        "top_p": st.sampled_from([1e-9, 0.1037, 0.5031, 0.9013, 0.9891]),
        "min_p": st.sampled_from([0.01, 0.3, 1]),
        "repeat_penalty": st.sampled_from([0.5, 2, 16]),
        "repeat_window": st.sampled_from([0, 1, 3]),
        "presence_penalty": st.sampled_from([-2, 0.5]),
        "frequency_penalty": st.sampled_from([-1, 2]),
        "token_bias": st.dictionaries(st.integers(0, 29), st.sampled_from([-1e30, -100, -1, 3, 100]), max_size=4),
    },
)


@given(st.lists(settings, min_size=1, max_size=5), st.sampled_from([30, 128, 1000]), st.sampled_from([1, 16, 4096]))
def test_it_chooses_the_tokens_that_the_host_does(cases, width, steps_per_unit):
    """Coarse logits tie, as those of a 16-bit model do."""
    random = np.random.default_rng(width)
    hosts, devices = ([Sampler(SamplingParams(**case)) for case in cases] for _ in range(2))
    histories = [random.integers(0, width, 9).tolist() for _ in cases]
    for _ in range(6):
        logits = (random.normal(0, 3, (len(cases), width)) * steps_per_unit).round().astype(np.float32) / steps_per_unit
        expected = [host.sample(row.copy(), past) for host, row, past in zip(hosts, logits, histories, strict=True)]
        assert on_device(logits, devices, histories) == expected
        for history, token_id in zip(histories, expected, strict=True):
            history.append(token_id)


@given(settings, st.booleans(), st.sampled_from([30, 301]), st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_draft_rows_masks_and_logprobs_are_those_of_the_host(case, has_grammar, width, draft_lengths):
    random, params = np.random.default_rng(width), SamplingParams(**case, top_logprobs=3)
    host, own = (Sampler(params, AfterEachToken(width) if has_grammar else None) for _ in range(2))
    history = random.integers(0, width, 9).tolist()
    for length in draft_lengths:
        logits, before = random.normal(0, 2, (3 + length, width)).astype(np.float32), list(history)
        logits[:, :4] += 3  # so that tokens repeat
        for row in logits[2:]:
            history.append(host.sample(row.copy(), history))
        expected = history[len(before) :]
        output = outputs_of(logits, {2: own.for_device(before, expected[:-1])})[2]
        assert output.token_ids == expected
        for token_id, row, logprobs in zip(expected, padded(logits)[2:], output.logprobs, strict=True):
            own.advance(token_id)
            actual, wanted = Logprobs.from_device(logprobs, 3), logprobs_of(row, token_id, 3, width)
            np.testing.assert_allclose(
                [actual.chosen, *np.ravel(actual.top)], [wanted.chosen, *np.ravel(wanted.top)], atol=1e-4
            )


@pytest.mark.integration
@pytest.mark.parametrize("case", [{}, {"top_p": 0.8}, {"top_k": 5}, {"top_k": 70, "top_p": 0.95, "min_p": 0.02}])
def test_its_distribution_is_that_of_transformers(case):
    import torch
    import transformers

    logits = np.random.default_rng(0).normal(0, 2, (1, 300)).astype(np.float32)
    scores = torch.tensor(logits) / 0.8
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in case:
            scores = getattr(transformers, f"{warper}LogitsWarper")(case[name])(None, scores)
    samplers = [Sampler(SamplingParams(temperature=0.8, seed=seed, **case)) for seed in range(MAX_BATCH)]
    tokens = [on_device(logits.repeat(MAX_BATCH, 0), samplers, [()] * MAX_BATCH) for _ in range(300)]
    expected = scores.softmax(1)[0].numpy() * np.size(tokens)
    counts = np.bincount(np.ravel(tokens), minlength=300)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


def test_a_real_vocabulary_whose_nucleus_is_wide():
    logits = (np.random.default_rng(0).normal(0, 2, (8, 151_669)) * 16).round().astype(np.float32) / 16
    cases = [SamplingParams(temperature=1, top_p=0.9, top_k=row % 2 * 5000, seed=row) for row in range(8)]
    tokens = on_device(logits, [Sampler(case) for case in cases], [()] * 8)
    for row, case, token_id in zip(logits.astype(np.float64), cases, tokens, strict=True):
        ranked = np.argsort(-row, kind="stable")[: case.top_k or None]
        mass = np.exp(row[ranked]).cumsum()
        kept = np.sort(ranked[: mass.searchsorted(0.9 * mass[-1]) + 1])
        assert len(kept) > 2000
        assert token_id in kept
        shares = np.exp(row[kept]) / np.exp(row[kept]).sum()
        number = np.random.default_rng(case.seed).random()
        assert shares[kept < token_id].sum() - 1e-4 <= number <= shares[kept <= token_id].sum() + 1e-4


@pytest.mark.parametrize("case", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5, "top_k": 99}])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_left_to_the_host(case, bad):
    logits = np.ones((2, 1000), np.float32)
    logits[0] = bad
    tokens = on_device(logits, [Sampler(SamplingParams(**case)) for _ in range(2)], [(), ()])
    assert [token_id is None for token_id in tokens] == [True, False]


class CountingList(list):
    num_read = 0

    def __getitem__(self, index):
        self.num_read += len(items := super().__getitem__(index))
        return items


@given(st.lists(st.lists(st.integers(0, 400), max_size=300), max_size=8), st.none() | st.integers(0, 300))
def test_a_penalty_window_reads_each_token_at_most_twice(pieces, size):
    window, history, mirror = PenaltyWindow(size), CountingList(), {}
    for piece in pieces:
        history += piece
        window.advance(history)
        mirror |= window.changes
        window.changes.clear()
        expected = set(list(history)[0 if size is None else max(0, len(history) - size) :])
        assert sorted(window.ids) == sorted(expected) == sorted(key for key, is_in in mirror.items() if is_in)
    assert history.num_read <= 2 * len(history)

"""Samples the next token from logits, and computes log-probabilities. The steps are in the order of transformers."""

import ctypes
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.batch import Logits
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.cuda.sampling_graphs import MAX_SMALL_TOP_K, Method
from warmturn_server.runtime.row_sampling import PenaltyWindow, RowSampling

Ids = NDArray[np.intp]

_GREEDY_BELOW = 1e-6
_LARGEST_LOGIT = 1e30  # leaves fp32 room to subtract and scale
_NO_MEMORY = -1
_native_sampler = functools.cache(kernels.sampler)


@dataclass(frozen=True)
class SamplingParams:
    """The settings that decide how a token is chosen."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    repeat_window: int | None = None  # None is the whole history
    token_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    top_logprobs: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0


class Constraint(Protocol):
    """Limits which tokens may come next, as a grammar does."""

    @property
    def is_active(self) -> bool:
        """Whether it limits the next token. One that holds only tool calls leaves the text between them free."""

    @property
    def is_finished(self) -> bool:
        """Whether it allows nothing more, which ends the reply."""

    def forbidden(self) -> Future[NDArray[np.bool_]]:
        """Returns the future mask of the tokens that may not come next. At least one token is left."""

    def advance(self, token_id: int) -> None:
        """Moves past the token that was chosen."""


class Sampler:
    """Serves one request, with a random generator of its own, so that its neighbours cannot affect it.

    Each token takes the generator's next number, whether the host or the device samples it.
    """

    def __init__(self, params: SamplingParams, constraint: Constraint | None = None) -> None:
        self.params = params
        self.constraint = constraint
        self._biased = np.array(list(params.token_bias), np.intp)
        self._biases = np.array(list(params.token_bias.values()), np.float64)
        penalizes = params.repeat_penalty != 1 and params.repeat_window != 0
        self._window = PenaltyWindow(params.repeat_window) if penalizes else None
        self._counts = Counter[int]() if params.presence_penalty or params.frequency_penalty else None
        self._adjusts_always = bool(params.token_bias or self._window) or self._counts is not None
        self._is_greedy = params.temperature < _GREEDY_BELOW
        self._inv_temperature = 1 if self._is_greedy else max(1 / params.temperature, 1e-30)
        self._randoms = itertools.pairwise(itertools.repeat(0.0) if self._is_greedy else _random_numbers(params.seed))
        self.random, self._random_after = next(self._randoms)
        self._row = RowSampling(*self._device_settings(), params.token_bias, self._window, 0)

    def for_device(self, history: Sequence[int], is_ahead: bool = False) -> RowSampling | None:
        """Returns what the device needs to sample the next token, or None if the host needs its logits.

        With `is_ahead` it is for the token after that, while the device still has the next.
        """
        row = self._row
        row.history, row.is_ahead, row.random = history, is_ahead, self._random_after if is_ahead else self.random
        needs_logits = self._is_constrained or self.params.top_logprobs is not None or self._counts is not None
        return None if needs_logits else row

    def advance(self, token_id: int) -> None:
        """Moves past a token. `sample` does this itself, so it is for those that the device has sampled."""
        self.random, self._random_after = next(self._randoms)
        if self._counts is not None:
            self._counts[token_id] += 1
        if self.constraint:
            self.constraint.advance(token_id)

    def pending_mask(self) -> Future[NDArray[np.bool_]] | None:
        """Starts on the grammar's mask for the next token, if there is one. Returns it unless it is ready."""
        return mask if (mask := self._mask()) and not mask.done() else None

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """Returns the next token. It overwrites `logits`."""
        if self._adjusts_always or self._is_constrained:
            argmax(logits)  # raises now for what a bias or a mask could hide
            self._adjust(logits, history)
        token_id = argmax(logits) if self._is_greedy else self._sample_randomly(logits)
        self.advance(token_id)
        return token_id

    def _device_settings(self) -> tuple[Method, tuple[float, ...]]:
        params = self.params
        top_k, top_p, min_p = (1, 1, 0) if self._is_greedy else (params.top_k, params.top_p, params.min_p)
        if top_k == 1:
            method = Method.GREEDY
        elif top_k:
            method = Method.SMALL_TOP_K if top_k <= MAX_SMALL_TOP_K else Method.LARGE_TOP_K
        else:
            method = Method.TOP_P if top_p < 1 else Method.UNRANKED
        penalty = min(max(params.repeat_penalty, 1e-38), 1e38)  # within fp32
        # A top-p of 2 keeps every token however the sums round.
        return method, (penalty, self._inv_temperature, top_k, max(top_p, 1e-38) if top_p < 1 else 2, min_p)

    def _sample_randomly(self, logits: Logits) -> int:
        params = self.params
        settings = self._inv_temperature, params.top_p, params.min_p, self.random
        if not 0 < params.top_k < len(logits):
            return sample_logits(logits, *settings)
        argmax(logits)  # raises for NaN, which compares with nothing
        ids = _highest(logits, params.top_k)
        return int(ids[sample_logits(logits[ids], *settings)])

    def _adjust(self, logits: Logits, history: Sequence[int]) -> None:
        if self._biased.size:
            logits[self._biased] = _bounded(logits[self._biased] + self._biases)
        if self._window:
            self._window.advance(history)
            penalize(logits, self._window.ids, self.params.repeat_penalty)
        if counts := self._counts:
            ids, times = np.fromiter(counts, np.intp), np.fromiter(counts.values(), np.float32)
            logits[ids] -= self.params.presence_penalty + self.params.frequency_penalty * times
        if mask := self._mask():
            np.putmask(logits, mask.result(), -np.inf)

    @property
    def _is_constrained(self) -> bool:
        return self.constraint is not None and self.constraint.is_active

    def _mask(self) -> Future[NDArray[np.bool_]] | None:
        return self.constraint.forbidden() if self.constraint and self._is_constrained else None


def _random_numbers(seed: int) -> Iterator[float]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.random(64).tolist()


def _highest(values: Logits, count: int) -> Ids:
    """Returns the indices of the `count` highest values, in order of index. Among equals the first are taken."""
    lowest = np.partition(values, -count)[-count]
    ids = np.flatnonzero(values >= lowest)
    ties = np.flatnonzero(values[ids] == lowest)
    return np.delete(ids, ties[len(ties) - (len(ids) - count) :])


def penalize(logits: Logits, token_ids: Sequence[int] | Ids, penalty: float) -> None:
    """Applies the repetition penalty to these tokens, once each."""
    seen = np.asarray(token_ids, np.intp)
    scores = logits[seen].astype(np.float64)
    with np.errstate(over="ignore"):
        logits[seen] = _bounded(np.where(scores < 0, scores * penalty, scores / penalty))


def _bounded(scores: NDArray[np.floating]) -> NDArray[np.floating]:
    return scores.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)


class NotFiniteError(FloatingPointError):
    """The logits hold NaN or infinity."""

    def __init__(self) -> None:
        super().__init__("the model's logits are NaN or infinite; in fp16, try --precision bf16")


def argmax(logits: Logits) -> int:
    """Returns the index of the highest logit, or raises `NotFiniteError`."""
    top = int(logits.argmax())  # or else the first NaN
    if not math.isfinite(logits[top]):
        raise NotFiniteError
    return top


def sample_logits(logits: Logits, inv_temperature: float, top_p: float, min_p: float, random: float) -> int:
    """Returns the index at which the cumulative probability passes `random`, which is in [0, 1).

    It runs in C (kernels/sampling.h) where that was built, and otherwise in numpy. `logits` are contiguous fp32.
    """
    if native := _native_sampler():
        address = ctypes.addressof(ctypes.c_char.from_buffer(logits.data))
        if (index := native(address, logits.nbytes // 4, inv_temperature, top_p, min_p, random)) < 0:
            raise MemoryError if index == _NO_MEMORY else NotFiniteError
        return index
    ids, weights = candidates(logits, inv_temperature, top_p, min_p)
    cumulative = np.cumsum(weights, dtype=np.float64)
    return int(ids[cumulative.searchsorted(random * cumulative[-1], side="right")])


def candidates(logits: Logits, inv_temperature: float, top_p: float, min_p: float) -> tuple[Ids, Logits]:
    """Returns the tokens that top-p and min-p keep, with their probabilities relative to the likeliest."""
    weights = np.exp((logits - logits[argmax(logits)]) * np.float32(inv_temperature))
    ids = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
    ids = ids[weights[ids] >= min_p] if min_p else ids
    return ids, weights[ids]


def _nucleus(weights: Logits, top_p: float) -> Ids:
    """Returns the tokens that top-p keeps, in order of id, so that a near tie does not change a seed's result."""
    wanted = top_p * (total := float(weights.sum(dtype=np.float64)))
    # Tokens below this floor hold less than 1 - top_p together.
    likely = np.flatnonzero(weights >= min(1, (total - wanted) / len(weights)))
    ranked = np.sort(own := weights[likely])[::-1]
    count = min(int(np.cumsum(ranked, dtype=np.float64).searchsorted(wanted)) + 1, len(ranked))
    is_kept = own >= ranked[count - 1]
    if surplus := np.count_nonzero(is_kept) - count:
        is_kept[np.flatnonzero(own == ranked[count - 1])[-surplus:]] = False
    kept: Ids = likely[is_kept]
    return kept


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before any sampling setting."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # token ids with their log-probabilities, best first


def log_normalizer(logits: Logits) -> float:
    """Returns what to subtract from a logit for its log-probability. Padding rows count, as they do in training."""
    highest = logits.max()
    return float(highest + np.log(np.exp(logits - highest).sum(dtype=np.float64)))


def logprobs_of(logits: Logits, chosen: int, num_top: int, num_token_ids: int) -> Logprobs:
    """Returns the log-probabilities of the chosen token and of the `num_top` likeliest."""
    offset, count = log_normalizer(logits), min(num_top, num_token_ids)
    ids = np.argpartition(logits[:num_token_ids], -count)[-count:].tolist() if count else []
    ranked = sorted(ids, key=lambda token_id: (-logits[token_id], token_id))
    return Logprobs(float(logits[chosen]) - offset, tuple((i, float(logits[i]) - offset) for i in ranked))

"""From logits to the next token. The steps and their order are those of transformers."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.cache import Logits

Ids = NDArray[np.intp]

_GREEDY_BELOW = 1e-6
_LARGEST_LOGIT = 1e30  # leaves fp32 room to subtract and scale


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    repeat_window: int | None = None  # None is the whole history
    token_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    top_logprobs: int | None = None


class Constraint(Protocol):
    def forbidden(self) -> NDArray[np.bool_]:
        """By token id. At least one token is left."""

    def advance(self, token_id: int) -> None: ...


class Sampler:
    """Serves one request, with a random generator of its own, so that its neighbours cannot affect it."""

    def __init__(self, sampling: Sampling, constraint: Constraint | None = None) -> None:
        self.sampling = sampling
        self._constraint = constraint
        self._random = np.random.default_rng(sampling.seed)
        self._biased = np.array(list(sampling.token_bias), np.intp)
        self._biases = np.array(list(sampling.token_bias.values()), np.float64)

    def can_choose_among(self, num_candidates: int) -> bool:
        """Whether that many of the highest logits are all that it needs."""
        sampling = self.sampling
        is_plain = not (self._constraint or self._biased.size) and sampling.repeat_penalty == 1
        is_narrow = sampling.temperature < _GREEDY_BELOW or 0 < sampling.top_k <= num_candidates
        return is_plain and is_narrow and sampling.top_logprobs is None

    def choose_among(self, row: Logits) -> int:
        """From a row of `Output.CANDIDATES`. It draws what `sample` would."""
        logits, ids = row.reshape(2, -1)
        order = np.argsort(ids)
        return int(ids[order[self.sample(logits[order], ())]])

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """Overwrites `logits`."""
        sampling = self.sampling
        if not np.isfinite(logits.max()):
            raise FloatingPointError("the model's logits are NaN or infinite; in fp16, try --precision bf16")
        if self._biased.size:
            logits[self._biased] = _bounded(logits[self._biased] + self._biases)
        if sampling.repeat_penalty != 1:
            window = len(history) if sampling.repeat_window is None else sampling.repeat_window
            penalize(logits, history[max(0, len(history) - window) :], sampling.repeat_penalty)
        if not self._constraint:
            return self._draw(logits)
        np.putmask(logits, self._constraint.forbidden(), -np.inf)
        token_id = self._draw(logits)
        self._constraint.advance(token_id)
        return token_id

    def _draw(self, logits: Logits) -> int:
        if self.sampling.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        ids, weights = candidates(logits, self.sampling)
        cumulative = np.cumsum(weights, dtype=np.float64)
        return int(ids[cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")])


def penalize(logits: Logits, history: Sequence[int], penalty: float) -> None:
    """Once per token, however often it occurs."""
    seen = np.array(history, np.intp)
    scores = logits[seen].astype(np.float64)
    with np.errstate(over="ignore"):
        logits[seen] = _bounded(np.where(scores < 0, scores * penalty, scores / penalty))


def candidates(logits: Logits, sampling: Sampling) -> tuple[Ids, Logits]:
    """The tokens that top-k, top-p and min-p leave, with their weights relative to the likeliest."""
    if 0 < sampling.top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
        logits = logits[ids]
    else:
        ids = _all_ids(len(logits))
    weights = logits - logits.max()
    weights *= np.float32(max(1 / sampling.temperature, 1e-30))
    np.exp(weights, out=weights)
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        ids, weights = ids[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)
        ids, weights = ids[kept], weights[kept]
    return ids, weights


def _nucleus(weights: Logits, top_p: float) -> Ids:
    """In id order, so that a near tie in rank does not change a seed's draw."""
    wanted = top_p * (total := float(weights.sum()))
    # Tokens below the second floor hold less than 1 - top_p together. The first nearly always does, and leaves fewer.
    for floor in ((total - wanted) / 256, (total - wanted) / len(weights)):
        likely = np.flatnonzero(weights >= min(1, floor))
        ranked = np.sort(own := weights[likely])[::-1]
        if (cumulative := np.cumsum(ranked, dtype=np.float64))[-1] >= wanted:
            break
    count = min(int(cumulative.searchsorted(wanted)) + 1, len(ranked))
    is_kept = own >= ranked[count - 1]
    if surplus := np.count_nonzero(is_kept) - count:
        is_kept[np.flatnonzero(own == ranked[count - 1])[-surplus:]] = False
    kept: Ids = likely[is_kept]
    return kept


@functools.cache
def _all_ids(count: int) -> Ids:
    return np.arange(count)


def _bounded(scores: NDArray[np.floating]) -> NDArray[np.floating]:
    return scores.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)

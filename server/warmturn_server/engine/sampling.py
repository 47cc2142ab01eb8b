"""From logits to the next token. The steps and their order are those of transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn_server.engine.draw import draw, likeliest
from warmturn_server.runtime.batch import Logits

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
        self._is_plain = not (constraint or sampling.token_bias) and sampling.repeat_penalty == 1
        self._is_greedy = sampling.temperature < _GREEDY_BELOW

    def can_choose_among(self, num_candidates: int) -> bool:
        """Whether that many of the highest logits are all that it needs."""
        is_narrow = self._is_greedy or 0 < self.sampling.top_k <= num_candidates
        return self._is_plain and is_narrow and self.sampling.top_logprobs is None

    def choose_among(self, row: Logits) -> int:
        """From a row of `Output.CANDIDATES`. It draws what `sample` would."""
        logits, ids = row.reshape(2, -1)
        order = np.argsort(ids)
        return int(ids[order[self.sample(logits[order], ())]])

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """Overwrites `logits`."""
        if not self._is_plain:
            likeliest(logits)  # raises now for what a bias or a mask could hide
            self._adjust(logits, history)
        token_id = likeliest(logits) if self._is_greedy else self._draw(logits)
        if self._constraint:
            self._constraint.advance(token_id)
        return token_id

    def _draw(self, logits: Logits) -> int:
        sampling = self.sampling
        settings = max(1 / sampling.temperature, 1e-30), sampling.top_p, sampling.min_p, self._random.random()
        if not 0 < sampling.top_k < len(logits):
            return draw(logits, *settings)
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
        return int(ids[draw(logits[ids], *settings)])

    def _adjust(self, logits: Logits, history: Sequence[int]) -> None:
        sampling = self.sampling
        if self._biased.size:
            logits[self._biased] = _bounded(logits[self._biased] + self._biases)
        if sampling.repeat_penalty != 1:
            window = len(history) if sampling.repeat_window is None else sampling.repeat_window
            penalize(logits, history[max(0, len(history) - window) :], sampling.repeat_penalty)
        if self._constraint:
            np.putmask(logits, self._constraint.forbidden(), -np.inf)


def penalize(logits: Logits, history: Sequence[int], penalty: float) -> None:
    """Once per token, however often it occurs."""
    seen = np.array(history, np.intp)
    scores = logits[seen].astype(np.float64)
    with np.errstate(over="ignore"):
        logits[seen] = _bounded(np.where(scores < 0, scores * penalty, scores / penalty))


def _bounded(scores: NDArray[np.floating]) -> NDArray[np.floating]:
    return scores.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)

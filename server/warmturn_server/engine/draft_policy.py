"""Decides how many draft tokens pay for their time, from measured step times and each reply's acceptance rate."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmturn_server.runtime.batch import ScheduledTokens
from warmturn_server.runtime.runner import Runner

_TIMED_ROWS = 1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256
_TIMING_ROUNDS = 3
# A draft token's expected gain is discounted, since step times are measured with no context and leave out sampling.
_DISCOUNT = 0.9
# What is assumed of a reply until its own drafts have been verified.
_USUAL_MISS_RATE, _USUAL_UNCERTAINTY = 0.3, 0.4
_WEIGHT_OF_A_TOKEN, _WEIGHT_OF_AN_IDLE_STEP = 0.1, 0.02


@dataclass(frozen=True)
class StepTimes:
    """How long a model's step takes, by its number of rows."""

    rows: Sequence[int]  # rising, from 1
    seconds: Sequence[float]

    @classmethod
    def measure(cls, runner: Runner, most_rows: int) -> "StepTimes":
        """Times steps that verify drafts, on a runner that no cache uses yet. Takes the fastest of a few rounds."""
        sizes = [rows for rows in _TIMED_ROWS if rows <= min(most_rows, runner.max_length)]

        def seconds(rows: int) -> float:
            with runner.scratch_cache(range(runner.num_blocks), rows) as cache:
                started_at = time.perf_counter()
                runner.run([ScheduledTokens(cache, [0] * rows, num_rows=rows)])
                return time.perf_counter() - started_at

        fastest = np.min([[seconds(rows) for rows in sizes] for _ in range(_TIMING_ROUNDS)], axis=0)
        return cls(sizes, np.maximum.accumulate(fastest).tolist())

    @property
    def row_seconds(self) -> float:
        """What each further row adds to a large step."""
        return max(self.seconds[-1] - self.seconds[-2], 1e-9) / (self.rows[-1] - self.rows[-2])

    def of(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Returns the time of steps with these numbers of rows."""
        beyond = np.maximum(np.subtract(rows, self.rows[-1]), 0)
        return np.asarray(np.interp(np.asarray(rows, float), self.rows, self.seconds) + beyond * self.row_seconds)


class Acceptance:
    """Estimates how likely one reply's draft tokens are to be accepted, from its recent ones.

    A token's *uncertainty* is 1 minus the probability that the draft model gave it. Rejections grow in proportion.
    """

    def __init__(self) -> None:
        self._miss_rate, self._uncertainty = _USUAL_MISS_RATE, _USUAL_UNCERTAINTY

    def chance(self, uncertainty: float | None = None) -> float:
        """Returns the chance of a token with this uncertainty, or of one whose uncertainty is not known."""
        return min(max(1 - self._miss_rate * (1 if uncertainty is None else uncertainty / self._uncertainty), 0), 0.99)

    def observe(self, uncertainty: float | None, is_accepted: bool) -> None:
        """Takes in a token that has been verified."""
        self._move(
            not is_accepted, self._uncertainty if uncertainty is None else max(uncertainty, 0.01), _WEIGHT_OF_A_TOKEN
        )

    def observe_idle_step(self) -> None:
        """Forgets a little, so that a reply whose drafts have stopped tries again."""
        self._move(_USUAL_MISS_RATE, _USUAL_UNCERTAINTY, _WEIGHT_OF_AN_IDLE_STEP)

    def _move(self, miss_rate: float, uncertainty: float, weight: float) -> None:
        self._miss_rate += weight * (miss_rate - self._miss_rate)
        self._uncertainty += weight * (uncertainty - self._uncertainty)


class Candidate(NamedTuple):
    """A reply's next row, whose token is known, and the rows that more runs of the draft model could add."""

    survival: float  # the chance that all drafts before this row are accepted, so that it gives a token
    chance: float  # that each further draft token is accepted
    most_rows: int


@dataclass
class StepPlan:
    """The rows that the served model's next step has so far, and the time that drafting for it has taken."""

    num_rows: int
    num_tokens: float  # that they are expected to give. A prompt's row counts as one
    seconds: float = 0  # in the draft model


@dataclass(frozen=True)
class DraftPolicy:
    """Chooses the rows that give a step the most expected tokens a second.

    So drafts grow while they are accepted and rows cost little, and stop when the batch keeps the device busy anyway.
    """

    target: StepTimes
    draft: StepTimes
    most_draft_tokens: int  # of one reply
    most_rows: int  # of a step with drafts

    @property
    def may_pay(self) -> bool:
        """Whether a lone reply with the usual acceptance rate gets drafts. If not, none ever does."""
        candidate = Candidate(1, Acceptance().chance(), 1 + self.most_draft_tokens)
        return self.choose(StepPlan(0, 0), [candidate], needs_first_rows=True) != [1]

    def choose(self, step: StepPlan, candidates: Sequence[Candidate], *, needs_first_rows: bool) -> list[int]:
        """Returns how many rows each candidate should add to the step: with `needs_first_rows`, at least one."""
        survival, chance, most = np.array(candidates).T[:, :, np.newaxis]
        depths = np.arange(int(most.max()))
        gains = np.where(depths < most, survival * chance**depths * np.where(depths, _DISCOUNT, 1), -1)
        least = len(candidates) * needs_first_rows
        room = max(least, min(int(most.sum()), self.most_rows - step.num_rows))
        # A reply's gains fall with depth, so the best rows overall are a prefix of each reply's.
        best = np.argsort(-gains, axis=None, kind="stable")[:room]
        owners, depth = np.divmod(best, len(depths))
        row_seconds = min(self.draft.row_seconds, self.draft.seconds[0])
        drafting = np.maximum.accumulate(depth) * (self.draft.seconds[0] - row_seconds)
        drafting += np.cumsum(depth > 0) * row_seconds
        seconds = step.seconds + np.append(0, drafting) + self.target.of(step.num_rows + np.arange(len(best) + 1))
        rates = (step.num_tokens + np.append(0, np.cumsum(gains.flat[best]))) / seconds
        count = least + int(rates[least:].argmax())
        return list(np.bincount(owners[:count], minlength=len(candidates)).tolist())

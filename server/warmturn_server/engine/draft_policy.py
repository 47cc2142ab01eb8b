"""Decides how many draft tokens pay for their time, from measured step times and each reply's acceptance rate."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import ScheduledTokens
from warmturn_server.runtime.runner import Runner

_TIMED_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256
_TIMING_ROUNDS, _TIMING_SECONDS = 3, 2
# A draft token's expected gain is discounted, since step times leave out sampling.
_DISCOUNT = 0.9
# What is assumed of a reply until its own drafts have been verified.
_USUAL_MISS_RATE, _USUAL_UNCERTAINTY = 0.3, 0.4
_WEIGHT_OF_A_TOKEN, _WEIGHT_OF_A_STEP = 0.1, 0.02


@dataclass
class StepPlan:
    """The rows that the served model's next step has so far, and its time beside theirs."""

    num_rows: int
    num_tokens: float  # that they are expected to give. A prompt's row counts as one
    seconds: float = 0  # in attention, and in the draft model
    row_seconds: float = 0  # that each further row takes in attention


@dataclass
class StepTimes:
    """How long a model's step takes: by its rows, as timed with no context, and by its context, as steps show."""

    rows: Sequence[int]  # rising, from 1
    seconds: Sequence[float]
    rows_per_read: int = 4  # reading a cache takes as long as attending over it with this many rows
    # Moving averages of what steps take beyond the time of their rows, and of their attention's work.
    _excess: float = 0
    _work: float = 1

    @classmethod
    def measure(cls, runner: Runner, most_rows: int, output: Output = Output.LOGITS) -> "StepTimes":
        """Times steps that verify drafts, on a runner that no cache uses yet. Takes the fastest of a few rounds."""
        sizes = [rows for rows in _TIMED_ROWS if rows <= min(most_rows, runner.max_length)]

        def seconds(rows: int) -> float:
            with runner.scratch_cache(range(runner.num_blocks), rows) as cache:
                token_ids = [at % runner.output_widths[Output.LOGITS] for at in range(rows)]  # for different experts
                num_drafted = min(rows - 1, runner.group.most_draft_tokens)
                started_at = time.perf_counter()
                runner.run([ScheduledTokens(cache, token_ids, rows, output, num_drafted)])
                return time.perf_counter() - started_at

        rounds: list[list[float]] = []
        while len(rounds) < _TIMING_ROUNDS and np.sum(rounds) < _TIMING_SECONDS:
            rounds.append([seconds(rows) for rows in sizes])
        rising = np.minimum.accumulate(np.min(rounds, axis=0)[::-1])[::-1]  # noise only ever adds time
        return cls(sizes, rising.tolist(), 16 if runner.is_asynchronous else 4)

    def observe(self, batch: Collection[ScheduledTokens], seconds: float) -> None:
        """Takes in a step's time, unless it had more rows than were timed."""
        if (num_rows := sum([len(part.token_ids) for part in batch])) <= self.rows[-1]:
            usual = self._by_rows[num_rows]
            excess = min(seconds - usual, 4 * (usual + abs(self._excess)))  # a stall says nothing about attention
            self._excess += _WEIGHT_OF_A_STEP * (excess - self._excess)
            self._work += _WEIGHT_OF_A_STEP * (self._work_of(batch) - self._work)

    def plan(self, batch: Collection[ScheduledTokens], num_candidates: int) -> StepPlan:
        """Returns the plan of a batch, without the first rows of the replies that may get drafts."""
        num_rows = sum([len(part.token_ids) for part in batch]) - num_candidates
        rate, context = max(0, self._excess) / self._work, sum([part.cache.length for part in batch]) / len(batch)
        return StepPlan(num_rows, num_rows, rate * (self._work_of(batch) - num_candidates * context), rate * context)

    def _work_of(self, batch: Collection[ScheduledTokens]) -> int:
        return 1 + sum([part.cache.length * (self.rows_per_read + len(part.token_ids)) for part in batch])

    @cached_property
    def _by_rows(self) -> list[float]:
        return list(map(float, self.of(range(self.rows[-1] + 1))))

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

    A token's *uncertainty* is 1 minus the probability that a draft model gave it, or falls with the length of its
    match. Rejections grow in proportion.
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
        self._move(_USUAL_MISS_RATE, _USUAL_UNCERTAINTY, _WEIGHT_OF_A_STEP)

    def _move(self, miss_rate: float, uncertainty: float, weight: float) -> None:
        self._miss_rate += weight * (miss_rate - self._miss_rate)
        self._uncertainty += weight * (uncertainty - self._uncertainty)


class Candidate(NamedTuple):
    """A reply's next row, whose token is known, and the rows that a draft could add."""

    survival: float  # the chance that all drafts before this row are accepted, so that it gives a token
    chance: float  # that each further draft token is accepted
    most_rows: int
    num_certain: int = 0  # of the draft's first tokens

    def gain(self, num_rows: int) -> float:
        """Returns the tokens that so many of its rows are expected to give."""
        return self.survival * sum(self.chance ** max(0, depth - self.num_certain) for depth in range(num_rows))


NO_TIME = StepTimes([1, 2], [0, 0])  # of drafts that need no model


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
        survival, chance, most, certain = np.array(candidates).T[:, :, np.newaxis]
        depths = np.arange(int(most.max()))
        gains = survival * chance ** np.maximum(0, depths - certain) * np.where(depths, _DISCOUNT, 1)
        gains = np.where(depths < most, gains, -1)
        least = len(candidates) * needs_first_rows
        room = max(least, min(int(most.sum()), self.most_rows - step.num_rows))
        # A reply's gains fall with depth, so the best rows overall are a prefix of each reply's.
        best = np.argsort(-gains, axis=None, kind="stable")[:room]
        owners, depth = np.divmod(best, len(depths))
        row_seconds = min(self.draft.row_seconds, self.draft.seconds[0])
        drafting = np.maximum.accumulate(depth) * (self.draft.seconds[0] - row_seconds)
        drafting += np.cumsum(depth > 0) * row_seconds
        added = np.arange(len(best) + 1)
        seconds = (
            step.seconds + np.append(0, drafting) + self.target.of(step.num_rows + added) + added * step.row_seconds
        )
        rates = (step.num_tokens + np.append(0, np.cumsum(gains.flat[best]))) / seconds
        count = least + int(rates[least:].argmax())
        return list(np.bincount(owners[:count], minlength=len(candidates)).tolist())

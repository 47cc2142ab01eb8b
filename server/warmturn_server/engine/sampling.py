"""Samples the next token from logits, and computes log-probabilities. The steps are in the order of transformers."""

import ctypes
import functools
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.batch import Logits, Rows
from warmturn_server.runtime.cpu import kernels
from warmturn_server.runtime.row_sampling import MAX_SMALL_TOP_K, Method, PenaltyWindow, ReplyPenalties, RowSampling

Ids = NDArray[np.intp]
Value = TypeVar("Value")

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

    def forbidden_after(self, draft: Sequence[int]) -> Future[list[NDArray[np.bool_]]]:
        """Returns the masks that follow each draft token, while those are allowed. `forbidden` must be ready."""

    def forced(self, timeout: float) -> Sequence[int]:
        """Returns the next tokens if it allows no others, or none if that is not known within `timeout` seconds."""

    def advance(self, token_id: int) -> None:
        """Moves past the token that was chosen."""


class MinTokens:
    """Forbids the tokens that end a reply until it has `count` others. Inside a tool call, `calls` decides alone."""

    is_finished = False

    def __init__(self, count: int, end_ids: Collection[int], num_token_ids: int, calls: Constraint | None) -> None:
        self._num_left, self._calls = count, calls
        self._mask = np.isin(np.arange(num_token_ids), list(end_ids))

    @property
    def is_active(self) -> bool:
        """Whether it limits the next token."""
        return self._num_left > 0 or bool(self._calls and self._calls.is_active)

    def forbidden(self) -> Future[NDArray[np.bool_]]:
        """Returns the future mask of the tokens that may not come next."""
        return self._calls.forbidden() if self._calls and self._calls.is_active else _ready(self._mask)

    def forbidden_after(self, draft: Sequence[int]) -> Future[list[NDArray[np.bool_]]]:
        """Returns the masks that follow each draft token. Any of those may begin or end a call, and so change it."""
        return _ready([] if self._calls else [self._mask] * min(len(draft), self._num_left - 1))

    def forced(self, timeout: float) -> Sequence[int]:
        """Returns the tokens that a call must go on with."""
        return self._calls.forced(timeout) if self._calls and self._calls.is_active else ()

    def advance(self, token_id: int) -> None:
        """Moves past a token."""
        self._num_left -= 1
        if self._calls:
            self._calls.advance(token_id)


def _ready(value: Value) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_result(value)
    return future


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
        counts_tokens = params.presence_penalty or params.frequency_penalty
        self._penalties = ReplyPenalties(params.presence_penalty, params.frequency_penalty) if counts_tokens else None
        self._adjusts_always = bool(params.token_bias or self._window or self._penalties)
        self._is_greedy = params.temperature < _GREEDY_BELOW
        self._inv_temperature = 1 if self._is_greedy else max(1 / params.temperature, 1e-30)
        self._generator = None if self._is_greedy else np.random.default_rng(params.seed)
        self.randoms = deque(self._draw())  # for the next tokens
        self._draft_masks: tuple[Sequence[int], Future[list[NDArray[np.bool_]]]] | None = None
        method, settings = self._device_settings()
        self.on_device = RowSampling(
            method, settings, params.token_bias, self._window, self._penalties, params.top_logprobs is not None
        )

    def for_device(self, history: Sequence[int], draft: Sequence[int] = ()) -> RowSampling:
        """Readies `on_device` for the token after `history`, and one after each draft token. Returns it.

        It leaves out the rows whose grammar masks are not ready, which may be all.
        """
        row, count = self.on_device, 1 + len(draft)
        row.history, row.draft, row.masks = history, draft, ()
        if mask := self.constraint and self._mask():
            later = self._masks_after(draft) if draft and mask.done() else None
            row.masks = [mask.result(), *(later.result() if later and later.done() else ())] if mask.done() else ()
            count = len(row.masks)
        while len(self.randoms) < count:
            self.randoms += self._draw()
        row.randoms = [*islice(self.randoms, count)]
        return row

    def advance(self, token_id: int) -> None:
        """Moves past a token. `sample` does this itself, so it is for those that the device has sampled."""
        self.randoms.popleft()
        if not self.randoms:
            self.randoms += self._draw()
        if self._penalties:
            self._penalties.add(token_id)
        if self.constraint:
            self._draft_masks = None
            self.constraint.advance(token_id)

    def pending_mask(self, draft: Sequence[int] = ()) -> Future[Any] | None:
        """Starts on the grammar's mask for the next token, and then on a draft's. Returns one that is not ready."""
        mask: Future[Any] | None = self._mask()
        if draft and mask and mask.done() and not mask.exception():
            mask = self._masks_after(draft)
        return mask if mask and not mask.done() else None

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """Returns the next token. It overwrites `logits`."""
        if self._adjusts_always or self.is_constrained:
            argmax(logits)  # raises now for what a bias or a mask could hide
            self._adjust(logits, history)
        token_id = argmax(logits) if self._is_greedy else self._sample_randomly(logits)
        self.advance(token_id)
        return token_id

    def _draw(self) -> list[float]:
        return self._generator.random(64).tolist() if self._generator else [0.0] * 64

    def _masks_after(self, draft: Sequence[int]) -> Future[list[NDArray[np.bool_]]]:
        assert self.constraint
        if not self._draft_masks or self._draft_masks[0] != draft:
            self._draft_masks = draft, self.constraint.forbidden_after(draft)
        return self._draft_masks[1]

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
        settings = self._inv_temperature, params.top_p, params.min_p, self.randoms[0]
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
        if counts := self._penalties and self._penalties.counts:
            ids, times = np.fromiter(counts, np.intp), np.fromiter(counts.values(), np.float32)
            logits[ids] -= self.params.presence_penalty + self.params.frequency_penalty * times
        if mask := self._mask():
            np.putmask(logits, mask.result(), -np.inf)

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar limits the next token."""
        return self.constraint is not None and self.constraint.is_active

    def _mask(self) -> Future[NDArray[np.bool_]] | None:
        return self.constraint.forbidden() if self.constraint and self.is_constrained else None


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

    @classmethod
    def from_device(cls, row: Rows, num_top: int) -> "Logprobs":
        """Reads a row of the output LOGPROBS."""
        chosen, *rest = row.tolist()
        top = zip(map(int, rest[len(rest) // 2 :]), rest, strict=False)
        return cls(chosen, tuple(sorted(top, key=lambda pair: (-pair[1], pair[0]))[:num_top]))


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

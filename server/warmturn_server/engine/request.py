"""The kinds of work that the engine does: prefill, generation, scoring, and copying a cache to or from the device.

Each kind says what it needs of a step, and consumes its own output.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from warmturn_server.engine.image_feed import ImageFeed
from warmturn_server.engine.sampling import Logprobs, Sampler, logprobs_of
from warmturn_server.kv_cache.lookup import CacheHit, CacheQuery
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.transfers import SnapshotCopy
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import IN_FLIGHT, Rows, ScheduledTokens, SequenceCache, StepOutput
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.runner import Runner
from warmturn_server.telemetry.engine_stats import EngineStats

# For the masks of one draft. A request whose mask takes longer sits out a step of the others for each token.
_MOST_MASK_SECONDS = 0.002


class EngineParts(NamedTuple):
    """What a request may use of its engine."""

    runner: Runner
    caches: CacheManager
    stats: EngineStats
    num_token_ids: int  # the vocabulary size, without the rows that only pad the model's head
    wake: Callable[["Request"], None]  # from any thread, has the engine call a request's `proceed` between steps


@dataclass(eq=False)
class Request:
    """Computes `token_ids` into a cache, which is all that a prefill needs. The subclasses go on from there.

    The engine owns a request from its submission until it ends.
    """

    is_reply: ClassVar[bool] = False  # someone reads it token by token, so its pace matters

    token_ids: list[int]  # the prompt, then what was generated
    cache_query: CacheQuery
    tenant: str = ""  # tenants get equal shares of the batch
    is_background: bool = False  # it runs only on what other requests leave
    output: Output = Output.LOGITS
    priority: int = 0  # within its tenant's queue, lower goes first
    prediction: Sequence[int] = ()  # much of what the caller expects it to generate
    images: ImageFeed | None = field(default=None, init=False)
    cache_hit: CacheHit = field(default_factory=CacheHit, init=False)
    submitted_at: float = field(default_factory=time.monotonic, init=False)
    started_at: float | None = field(default=None, init=False)  # when it first joined the batch
    num_in_flight: int = field(default=0, init=False)  # tokens after `token_ids` that the device is sampling
    is_waiting: bool = field(default=False, init=False)  # it sits steps out until it is woken
    is_done: bool = field(default=False, init=False)  # it ends as soon as no step in flight has it

    @property
    def length(self) -> int:
        """The tokens that its cache should hold."""
        return len(self.token_ids)

    @property
    def num_rows_wanted(self) -> int:
        """The number of last tokens for which it still needs the model's output."""
        return 0

    @property
    def prompt(self) -> Prompt:
        """Its tokens, as caches know them."""
        return Prompt(self.token_ids, self.cache_query.adapter, self.cache_query.images)

    @property
    def cacheable(self) -> Prompt:
        """The leading tokens that may come from a cache. A token whose output is wanted must be run again."""
        return self.prompt.prefix(len(self.token_ids) - self.num_rows_wanted)

    @property
    def token_bias(self) -> Mapping[int, float]:
        """What is added to its logits, and so to a draft model's."""
        return {}

    def most_draft_tokens(self, max_length: int) -> int:
        """Returns how many draft tokens it could use, in a cache of up to `max_length`."""
        return 0

    def forced_tokens(self, timeout: float) -> Sequence[int]:
        """Returns the next tokens if a grammar leaves no choice of them, and says so within `timeout` seconds."""
        return ()

    def on_cached(self, length: int) -> None:
        """Learns that its cache is ready, with `length` tokens, and that the rest is about to be computed."""

    def next_tokens(self, cache: SequenceCache, count: int) -> ScheduledTokens:
        """Returns its part of the next step, with `count` tokens."""
        end = cache.length + count
        num_rows = max(0, end - (len(self.token_ids) - self.num_rows_wanted))
        return ScheduledTokens(cache, self.token_ids[end - count : end], num_rows, self.output)

    def may_stay_in_flight(self, scheduled: ScheduledTokens) -> bool:
        """Returns whether a GPU's next step may be launched before the host has this one's output."""
        return not scheduled.num_rows

    def awaited_mask(self, scheduled: ScheduledTokens) -> Future[Any] | None:
        """Returns what a GPU's sampler still lacks for its part of a step that is running."""
        return None

    def prepare_sampling(self, scheduled: ScheduledTokens) -> None:
        """Completes `scheduled.sampling`, now that it has the output of the step before."""

    def take(self, engine: EngineParts, scheduled: ScheduledTokens, output: StepOutput) -> None:
        """Consumes a step's output. The cache has that step's tokens, but not its draft."""
        self.is_done = len(scheduled.cache.token_ids) == len(self.token_ids)

    def proceed(self, engine: EngineParts, cache: SequenceCache) -> None:
        """Goes on with what it was waiting for."""

    def take_back(self) -> None:
        """Forgets its steps in flight, and any output that it has not used. Those tokens will be computed again."""
        self.num_in_flight, self.is_waiting = 0, False


@dataclass(eq=False)
class RestoreRequest(Request):
    """Brings as much of `token_ids` onto the device as any tier has, and computes none."""

    def on_cached(self, length: int) -> None:
        del self.token_ids[length:]


class TokenListener(Protocol):
    """Receives a request's tokens. It is called on the engine thread, so it must not block."""

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        """Takes the next token, and returns whether to generate another, which the KV budget must hold."""

    def on_stop(self) -> None:
        """Learns that `Engine.finish` is about to end the request early."""


@dataclass(eq=False, kw_only=True)
class GenerationRequest(Request):
    """Samples tokens after the prompt until its listener has had enough."""

    is_reply = True

    sampler: Sampler
    listener: TokenListener
    max_length: int = sys.maxsize  # of `token_ids`, at which the listener is sure to stop
    # Logits that are not sampled yet, with the draft tokens that they verify.
    _unsampled: tuple[Rows, Sequence[int]] | None = field(default=None, init=False)
    _needs_logits: bool = field(default=False, init=False)

    @property
    def length(self) -> int:
        return 0 if self.is_done else min(len(self.token_ids) + self.num_in_flight, self.max_length - 1)

    @property
    def num_rows_wanted(self) -> int:
        return 1

    @property
    def token_bias(self) -> Mapping[int, float]:
        return self.sampler.params.token_bias

    def most_draft_tokens(self, max_length: int) -> int:
        return min(max_length, self.max_length - 1) - len(self.token_ids)

    def forced_tokens(self, timeout: float) -> Sequence[int]:
        constraint = self.sampler.constraint
        return constraint.forced(timeout) if constraint and constraint.is_active else ()

    def next_tokens(self, cache: SequenceCache, count: int) -> ScheduledTokens:
        if self.num_in_flight and count:
            return ScheduledTokens(cache, (IN_FLIGHT,), 1, self.output, 0, self.sampler.on_device)
        token_ids = self.token_ids[cache.length : cache.length + count]
        if not count or cache.length + count < len(self.token_ids):
            return ScheduledTokens(cache, token_ids, 0)
        self.sampler.pending_mask()  # which is then computed during the step
        return ScheduledTokens(
            cache, token_ids, 1, self.output, 0, None if self._needs_logits else self.sampler.on_device
        )

    def may_stay_in_flight(self, scheduled: ScheduledTokens) -> bool:
        return not scheduled.num_rows or (scheduled.sampling is not None and not scheduled.num_draft_tokens)

    def awaited_mask(self, scheduled: ScheduledTokens) -> Future[Any] | None:
        return self.sampler.pending_mask(scheduled.draft) if self.sampler.constraint and not self.is_done else None

    def prepare_sampling(self, scheduled: ScheduledTokens) -> None:
        if not self.is_done:
            self.is_waiting = not self.sampler.for_device(self.token_ids, scheduled.draft).randoms

    def take(self, engine: EngineParts, scheduled: ScheduledTokens, output: StepOutput) -> None:
        if self.is_done or not scheduled.num_rows:
            return
        self._needs_logits = False
        engine.stats.num_draft_tokens += scheduled.num_draft_tokens
        if output.token_ids:
            self._take_sampled(engine, scheduled, output)
        elif output.rows is not None:
            self._unsampled = output.rows, scheduled.draft
            self.proceed(engine, scheduled.cache)
        elif self.is_waiting:  # its mask came too late for this step, which it repeats
            engine.caches.rewind(scheduled.cache, len(self.token_ids) - 1)
            self.proceed(engine, scheduled.cache)
        else:  # the device could not sample it
            self._needs_logits = True
            raise UnsampledError

    def proceed(self, engine: EngineParts, cache: SequenceCache) -> None:
        """Samples one token, and one more for each draft token that turns out to be what the sampler chose."""
        if not self._unsampled:
            if self.is_waiting and not cache.num_in_flight:
                self._wait_for_mask(engine)
            return
        (rows, draft), self._unsampled = self._unsampled, None
        num_top, width = self.sampler.params.top_logprobs, engine.num_token_ids
        deadline = time.monotonic() + _MOST_MASK_SECONDS
        for index, (row, draft_id) in enumerate(zip_longest(rows, draft)):
            if index and (mask := self.sampler.pending_mask()):
                wait([mask], deadline - time.monotonic())
            if self._wait_for_mask(engine):
                self._unsampled = rows[index:].copy(), draft[index:]
                return
            token_id = self.sampler.sample(row[:width] if num_top is None else row[:width].copy(), self.token_ids)
            self._add_token(token_id, None if num_top is None else logprobs_of(row, token_id, num_top, width))
            if not self._accepts(engine, cache, draft_id):
                break
        if draft:
            engine.caches.rewind(cache, len(cache.token_ids))

    def _take_sampled(self, engine: EngineParts, scheduled: ScheduledTokens, output: StepOutput) -> None:
        sampler, draft, was_constrained = self.sampler, scheduled.draft, self.sampler.is_constrained
        for index, token_id in enumerate(output.token_ids):
            sampler.advance(token_id)
            num_top = sampler.params.top_logprobs or 0
            self._add_token(
                token_id, None if output.logprobs is None else Logprobs.from_device(output.logprobs[index], num_top)
            )
            # A grammar that has just begun or ended outdates the rows that follow.
            has_next = index + 1 < len(output.token_ids) and sampler.is_constrained == was_constrained
            if not self._accepts(engine, scheduled.cache, draft[index] if has_next else None):
                break
        if draft:
            engine.caches.rewind(scheduled.cache, len(scheduled.cache.token_ids))

    def _accepts(self, engine: EngineParts, cache: SequenceCache, draft_id: int | None) -> bool:
        """Keeps a draft token in the cache if it was just sampled."""
        if self.is_done or draft_id != self.token_ids[-1]:
            return False
        cache.token_ids.append(self.token_ids[-1])
        engine.stats.tokens_by_tenant[self.tenant] += 1
        engine.stats.num_accepted_draft_tokens += 1
        return True

    def _wait_for_mask(self, engine: EngineParts) -> bool:
        """Returns whether the grammar's mask is still being computed. If so, the request sits steps out until then."""
        if mask := self.sampler.pending_mask():
            mask.add_done_callback(lambda _: engine.wake(self))
        self.is_waiting = mask is not None
        return self.is_waiting

    def take_back(self) -> None:
        super().take_back()
        self._unsampled = None

    def _add_token(self, token_id: int, logprobs: Logprobs | None) -> None:
        self.token_ids.append(token_id)
        self.is_done = not self.listener.on_token(token_id, logprobs)


class UnsampledError(Exception):
    """A GPU gave no token for a row, so the request has to repeat that step and sample on the host."""


@dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    """Collects the `output` of its last `num_rows` tokens in `rows`."""

    num_rows: int
    next_token_id: int = 0  # after `token_ids`, for the last row of LOGPROBS
    rows: Rows = field(init=False)
    _num_filled: int = field(default=0, init=False)

    @property
    def num_rows_wanted(self) -> int:
        return self.num_rows - self._num_filled

    def next_tokens(self, cache: SequenceCache, count: int) -> ScheduledTokens:
        scheduled, end = super().next_tokens(cache, count), cache.length + count
        if self.output is not Output.LOGPROBS:
            return scheduled
        following = [*self.token_ids[end - scheduled.num_rows + 1 : end + 1], self.next_token_id]
        return scheduled._replace(scored_ids=following[: scheduled.num_rows])

    def take(self, engine: EngineParts, scheduled: ScheduledTokens, output: StepOutput) -> None:
        if scheduled.num_rows:
            if not self._num_filled:
                self.rows = np.empty((self.num_rows, engine.runner.output_widths[self.output]), np.float32)
            self.rows[self._num_filled : self._num_filled + scheduled.num_rows] = output.rows
            self._num_filled += scheduled.num_rows
        super().take(engine, scheduled, output)


@dataclass(eq=False)
class SnapshotRequest(Request):
    """Prefills, and then copies the cache off the device for an export."""

    copy: SnapshotCopy | None = field(default=None, init=False)

    def take(self, engine: EngineParts, scheduled: ScheduledTokens, output: StepOutput) -> None:
        if len((cache := scheduled.cache).token_ids) == len(self.token_ids):
            self.copy = self.copy or SnapshotCopy(engine.runner, cache)
            self.is_done = self.copy.advance(cache)

"""Speculative decoding with a second model, whose tokens the served model verifies."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakSet

from warmturn_server.engine.draft_policy import Acceptance, Candidate, DraftPolicy, StepPlan
from warmturn_server.engine.request import Request
from warmturn_server.engine.sampling import Sampler, SamplingParams, log_normalizer
from warmturn_server.engine.speculation import Proposer
from warmturn_server.kv_cache.lookup import CacheHit, CacheQuery
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, Rows, ScheduledTokens, SequenceCache, StepOutput
from warmturn_server.runtime.prompt import Prompt, common_length
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

# A cache that lacks more tokens than this gets no drafts. It catches up, for a share of each step's time.
_MOST_MISSING = 32
_CATCH_UP_SHARE = 0.25


@dataclass(eq=False)
class Drafting:
    """The draft model's side of one request. It is also the `CacheUser` of its cache there."""

    cache_query: CacheQuery
    sampler: Sampler
    served: SequenceCache  # the request's own
    token_ids: list[int] = field(default_factory=list)
    cache_hit: CacheHit = field(default_factory=CacheHit)
    acceptance: Acceptance = field(default_factory=Acceptance)
    cache: SequenceCache | None = None
    # The latest draft: where it starts, its tokens, the uncertainty of each, and a head's state after the last.
    start: int = 0
    draft: list[int] = field(default_factory=list)
    uncertainties: list[float | None] = field(default_factory=list)
    hidden_state: Rows | None = None

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.token_ids)

    @property
    def cacheable(self) -> Prompt:
        return Prompt(self.token_ids[:-1])


class ModelProposer(Proposer, ABC):
    """Runs a draft model for all replies in batches. Its tokens only save time, so its faults fail no request."""

    num_skipped: ClassVar = 0  # of a sequence's first tokens, which the draft model does not read

    def __init__(self, runner: Runner, policy: DraftPolicy, num_token_ids: int) -> None:
        self.runner, self.policy = runner, policy
        self._num_token_ids = num_token_ids
        self._replies: dict[Request, Drafting] = {}
        self._failed: WeakSet[Request] = WeakSet()

    @property
    def run_seconds(self) -> float:
        return self.runner.run_seconds

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        try:
            for request, reply in list(self._replies.items()):
                self._learn_from_last_draft(request, reply, request in room)
                if request not in running:
                    self.release(request)
            chosen = {request: self._reply_of(request, batch[request]) for request in self._worth_drafting_for(batch)}
            self.needs_tokens = any(batch[request].num_rows for request in chosen)
            ready = self._catch_up(chosen, sum([len(scheduled.token_ids) for scheduled in batch.values()]))
            if not (room := {request: room[request] for request in ready if request in room}):
                return {}
            return self._draft(room, self.policy.target.plan(batch.values(), len(room)))
        except Exception:
            log.exception("the draft model failed, so the running replies go on without it")
            for request, reply in list(self._replies.items()):
                self._failed.add(request)
                self.release(request)
                self.trim(reply.cache_query.key, Prompt())
            return {}

    def release(self, request: Request) -> None:
        if reply := self._replies.get(request):
            self._learn_from_last_draft(request, reply, is_decoding=False)
            del self._replies[request]

    def _catch_up(self, replies: Mapping[Request, Drafting], num_rows: int) -> list[Request]:
        """Returns the requests that it can draft for now. The served model's step has `num_rows`."""
        return list(replies)

    def _make_room(self, reply: Drafting) -> bool:
        """Returns whether the draft model can take the draft's last token."""
        return True

    def _end_draft(self, reply: Drafting) -> None:
        reply.draft, reply.uncertainties = [], []

    def _query_of(self, request: Request) -> CacheQuery:
        own = request.cache_query
        return CacheQuery(own.key, own.prefix_namespace, checkpoint_positions=own.checkpoint_positions)

    @abstractmethod
    def _next_run(self, reply: Drafting) -> ScheduledTokens:
        """Returns the tokens after which the draft model gives a draft's next."""

    @abstractmethod
    def _read(self, reply: Drafting, scheduled: ScheduledTokens, output: StepOutput) -> tuple[int, float | None]:
        """Takes that run's output. Returns the token, and its uncertainty if that is known."""

    def _reply_of(self, request: Request, scheduled: ScheduledTokens) -> Drafting:
        if request not in self._replies:
            sampler, token_ids = Sampler(SamplingParams(token_bias=request.token_bias)), request.token_ids
            self._replies[request] = Drafting(
                self._query_of(request), sampler, scheduled.cache, token_ids[self.num_skipped :]
            )
        self._replies[request].served = scheduled.cache
        return self._replies[request]

    def _learn_from_last_draft(self, request: Request, reply: Drafting, is_decoding: bool) -> None:
        reply.token_ids += request.token_ids[self.num_skipped + len(reply.token_ids) :]
        if not reply.draft:
            if is_decoding:
                reply.acceptance.observe_idle_step()
            return
        for drafted, uncertainty, actual in zip(
            reply.draft, reply.uncertainties, reply.token_ids[reply.start :], strict=False
        ):
            reply.acceptance.observe(uncertainty, drafted == actual)
            if drafted != actual:
                break
        self._end_draft(reply)

    def _worth_drafting_for(self, batch: Mapping[Request, ScheduledTokens]) -> list[Request]:
        """Returns the requests that would get drafts if all were decoding. The others cost the draft model nothing."""
        requests = [request for request in batch if request.is_reply]
        if not 0 < len(requests) < self.policy.most_rows:
            return []
        candidates = []
        for request in requests:
            acceptance = self._replies[request].acceptance if request in self._replies else Acceptance()
            is_usable = request not in self._failed and len(request.token_ids) > self.num_skipped
            room = max(0, self.runner.max_length - len(request.token_ids)) * is_usable
            candidates.append(Candidate(1, acceptance.chance(), 1 + min(room, self.policy.most_draft_tokens)))
        decoding = [ScheduledTokens(batch[request].cache, [0], 1) for request in requests]
        counts = self.policy.choose(self.policy.target.plan(decoding, len(requests)), candidates, needs_first_rows=True)
        return [request for request, count in zip(requests, counts, strict=True) if count > 1]

    def _draft(self, room: Mapping[Request, int], step: StepPlan) -> dict[Request, list[int]]:
        """Adds a token to each draft in every run of the draft model, for as long as the policy finds that it pays."""
        drafts: dict[Request, list[int]] = {}
        survivals = dict.fromkeys(room, 1.0)  # of each reply's newest row, which at first is that of its last token
        needs_first_rows = True
        while survivals:
            candidates = [self._candidate(request, survival, room[request]) for request, survival in survivals.items()]
            counts, going_on = self.policy.choose(step, candidates, needs_first_rows=needs_first_rows), {}
            for (request, survival), count in zip(survivals.items(), counts, strict=True):
                reply = self._replies[request]
                if count:
                    step.num_rows, step.num_tokens = step.num_rows + 1, step.num_tokens + survival
                    step.seconds += step.row_seconds
                    drafts[request] = list(reply.draft)
                if count > 1 and self._make_room(reply):
                    going_on[request] = reply
            if going_on:
                step.seconds += self._add_tokens(list(going_on.values()))
            survivals = {
                key: survivals[key] * reply.acceptance.chance(reply.uncertainties[-1])
                for key, reply in going_on.items()
            }
            needs_first_rows = False
        return drafts

    def _candidate(self, request: Request, survival: float, room: int) -> Candidate:
        reply = self._replies[request]
        most = min(room, self.policy.most_draft_tokens, self.runner.max_length - len(reply.token_ids))
        return Candidate(survival, reply.acceptance.chance(), 1 + most - len(reply.draft))

    def _add_tokens(self, replies: Sequence[Drafting]) -> float:
        """Runs the draft model once, adds its greedy token to each draft, and returns the usual time of such a run."""
        batch = list(map(self._next_run, replies))
        for reply, scheduled, output in zip(replies, batch, self.runner.launch(batch)().outputs, strict=True):
            token_id, uncertainty = self._read(reply, scheduled, output)
            reply.start = len(reply.token_ids)
            reply.draft.append(min(token_id, self._num_token_ids - 1))
            reply.uncertainties.append(uncertainty)
        return float(self.policy.draft.of(len(batch)))


class DraftModelProposer(ModelProposer):
    """Drafts with a small model of the same vocabulary.

    Its caches have a manager of their own, under the same keys as the served model's. So they stay warm between turns
    and share prefixes too, but they are never saved: a missing one is computed while its reply goes on.
    """

    def __init__(self, runner: Runner, policy: DraftPolicy, num_token_ids: int, prefill_chunk: int) -> None:
        super().__init__(runner, policy, num_token_ids)
        self.caches, self._prefill_chunk = CacheManager(runner, Tiers()), prefill_chunk

    def release(self, request: Request) -> None:
        reply = self._replies.get(request)
        super().release(request)
        if reply and reply.cache:
            self.caches.unpin(reply.cache_query.key)

    def trim(self, cache_key: Hashable, keep: Prompt) -> None:
        self.caches.trim(cache_key, Prompt(keep.token_ids[self.num_skipped :]))

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        self.caches.commit(cache_key, Prompt(stored.token_ids[self.num_skipped :]), new_key)

    def _catch_up(self, replies: Mapping[Request, Drafting], num_rows: int) -> list[Request]:
        """Runs one chunk for the caches that are behind their requests, and returns the other requests."""
        affordable = int(_CATCH_UP_SHARE * self.policy.target.of(num_rows) / self.policy.draft.row_seconds)
        budget = min(self._prefill_chunk, max(affordable, _MOST_MISSING))
        ready, chunks = [], []
        for request, reply in replies.items():
            if not (cache := self._cache_of(reply)):
                continue
            missing = len(reply.token_ids) - len(cache.token_ids)
            limit = self.caches.step_limit(cache) or missing
            if missing <= min(_MOST_MISSING, limit):
                ready.append(request)
            elif (chunk := self._chunk(reply, min(missing - 1, limit, budget))).token_ids:
                chunks.append(chunk)
                budget -= len(chunk.token_ids)
        if chunks:
            self.runner.run(chunks)
        for chunk in chunks:
            chunk.cache.token_ids += chunk.token_ids
        return ready

    def _chunk(self, reply: Drafting, most: int) -> ScheduledTokens:
        """Returns the next of the tokens that a reply's cache lacks."""
        assert reply.cache
        start = len(reply.cache.token_ids)
        return ScheduledTokens(reply.cache, reply.token_ids[start : start + most], num_rows=0)

    def _cache_of(self, reply: Drafting) -> SequenceCache | None:
        """Returns a request's draft cache, with blocks for all its tokens, or None if there is no room."""
        if not (cache := reply.cache or self.caches.pin(reply)):
            return None
        reply.cache, length = cache, len(reply.token_ids)
        # Windows and recurrent states must be able to go back to where the draft begins.
        cache.checkpoint_positions = [*reply.cache_query.checkpoint_positions[1 - MAX_CHECKPOINTS :], length]
        return cache if self.caches.extend(cache, length) else None

    def _make_room(self, reply: Drafting) -> bool:
        return reply.cache is not None and self.caches.extend(reply.cache, len(reply.token_ids) + len(reply.draft))

    def _end_draft(self, reply: Drafting) -> None:
        assert reply.cache
        self.caches.rewind(reply.cache, min(reply.start + self._num_to_keep(reply), len(reply.token_ids) - 1))
        super()._end_draft(reply)

    def _num_to_keep(self, reply: Drafting) -> int:
        return common_length(reply.draft, reply.token_ids[reply.start :])

    def _next_run(self, reply: Drafting) -> ScheduledTokens:
        chunk, sampling = self._chunk(reply, _MOST_MISSING), reply.sampler.for_device(reply.token_ids)
        return chunk._replace(token_ids=chunk.token_ids or reply.draft[-1:], num_rows=1, sampling=sampling)

    def _read(self, reply: Drafting, scheduled: ScheduledTokens, output: StepOutput) -> tuple[int, float | None]:
        scheduled.cache.token_ids += scheduled.token_ids
        if output.rows is None:  # a GPU keeps the logits
            return next(iter(output.token_ids), 0), None
        token_id = reply.sampler.sample(logits := output.rows[0, : self._num_token_ids], reply.token_ids)
        return token_id, 1 - math.exp(float(logits[token_id]) - log_normalizer(logits))

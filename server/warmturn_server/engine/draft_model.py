"""Speculative decoding with a small model of the same vocabulary, whose tokens the served model verifies."""

import logging
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

from warmturn_server.engine.draft_policy import Acceptance, Candidate, DraftPolicy, StepPlan
from warmturn_server.engine.request import Request
from warmturn_server.engine.sampling import Sampler, SamplingParams, log_normalizer
from warmturn_server.engine.speculation import Proposer
from warmturn_server.kv_cache.lookup import CacheHit, CacheQuery
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.runtime.batch import MAX_CHECKPOINTS, ScheduledTokens, SequenceCache
from warmturn_server.runtime.prompt import Prompt, common_length
from warmturn_server.runtime.runner import Runner

log = logging.getLogger(__name__)

# A cache that lacks more tokens than this gets no drafts. It catches up, for a share of each step's time.
_MOST_MISSING = 32
_CATCH_UP_SHARE = 0.25


@dataclass(eq=False)
class _Reply:
    """The draft model's side of one request. It is also the `CacheUser` of its cache there."""

    token_ids: list[int]  # the request's own list
    cache_query: CacheQuery
    sampler: Sampler
    cache_hit: CacheHit = field(default_factory=CacheHit)
    acceptance: Acceptance = field(default_factory=Acceptance)
    cache: SequenceCache | None = None
    # The latest draft: where it starts, its tokens, and the uncertainty of each.
    start: int = 0
    draft: list[int] = field(default_factory=list)
    uncertainties: list[float | None] = field(default_factory=list)

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.token_ids)

    @property
    def cacheable(self) -> Prompt:
        return Prompt(self.token_ids[:-1])


class DraftModelProposer(Proposer):
    """Runs the draft model for all replies in batches. Its tokens only save time, so its faults fail no request.

    Its caches have a manager of their own, under the same keys as the served model's. So they stay warm between turns
    and share prefixes too, but they are never saved: a missing one is computed while its reply goes on.
    """

    def __init__(self, runner: Runner, policy: DraftPolicy, num_token_ids: int, prefill_chunk: int) -> None:
        self.runner, self.policy = runner, policy
        self.most_replies = policy.most_rows - 1
        self.caches = CacheManager(runner, Tiers())
        self._num_token_ids = num_token_ids
        self._prefill_chunk = prefill_chunk
        self._replies: dict[Request, _Reply] = {}
        self._failed: WeakSet[Request] = WeakSet()

    @property
    def run_seconds(self) -> float:
        return self.runner.run_seconds

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        try:
            for request, reply in list(self._replies.items()):
                self._learn_from_last_draft(reply, request in room)
                if request not in running:
                    self.release(request)
            num_rows = sum([len(scheduled.token_ids) for scheduled in batch.values()])
            ready = self._catch_up(self._worth_drafting_for(batch), num_rows)
            return self._draft({request: room[request] for request in ready if request in room}, num_rows)
        except Exception:
            log.exception("the draft model failed, so the running replies go on without it")
            for request, reply in list(self._replies.items()):
                self._failed.add(request)
                self.release(request)
                self.trim(reply.cache_query.key, Prompt())
            return {}

    def release(self, request: Request) -> None:
        if (reply := self._replies.pop(request, None)) and reply.cache:
            self._drop_rejected(reply)
            self.caches.unpin(reply.cache_query.key)

    def trim(self, cache_key: Hashable, keep: Prompt) -> None:
        self.caches.trim(cache_key, Prompt(keep.token_ids))

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        self.caches.commit(cache_key, Prompt(stored.token_ids), new_key)

    def _learn_from_last_draft(self, reply: _Reply, is_decoding: bool) -> None:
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
        self._drop_rejected(reply)

    def _drop_rejected(self, reply: _Reply) -> None:
        if reply.cache and reply.draft:
            length = reply.start + common_length(reply.draft, reply.token_ids[reply.start :])
            self.caches.rewind(reply.cache, min(length, len(reply.token_ids) - 1))
        reply.draft, reply.uncertainties = [], []

    def _worth_drafting_for(self, batch: Mapping[Request, ScheduledTokens]) -> list[Request]:
        """Returns the requests that would get drafts if all were decoding. The others cost the draft model nothing."""
        requests = [request for request in batch if request.is_reply]
        if not 0 < len(requests) <= self.most_replies:
            return []
        candidates = []
        for request in requests:
            acceptance = self._replies[request].acceptance if request in self._replies else Acceptance()
            room = 0 if request in self._failed else max(0, self.runner.max_length - len(request.token_ids))
            candidates.append(Candidate(1, acceptance.chance(), 1 + min(room, self.policy.most_draft_tokens)))
        counts = self.policy.choose(StepPlan(0, 0), candidates, needs_first_rows=True)
        return [request for request, count in zip(requests, counts, strict=True) if count > 1]

    def _catch_up(self, requests: Sequence[Request], num_rows: int) -> list[Request]:
        """Runs one chunk for the caches that are behind their requests, and returns the other requests."""
        affordable = int(_CATCH_UP_SHARE * self.policy.target.of(num_rows) / self.policy.draft.row_seconds)
        budget = min(self._prefill_chunk, max(affordable, _MOST_MISSING))
        ready, chunks = [], []
        for request in requests:
            if not (cache := self._cache_of(request)):
                continue
            missing = len(request.token_ids) - (start := len(cache.token_ids))
            limit = self.caches.step_limit(cache) or missing
            if missing <= min(_MOST_MISSING, limit):
                ready.append(request)
            elif count := min(missing - 1, limit, budget):
                chunks.append(ScheduledTokens(cache, request.token_ids[start : start + count], num_rows=0))
                budget -= count
        if chunks:
            self.runner.run(chunks)
        for chunk in chunks:
            chunk.cache.token_ids += chunk.token_ids
        return ready

    def _cache_of(self, request: Request) -> SequenceCache | None:
        """Returns a request's draft cache, with blocks for all its tokens, or None if there is no room."""
        if request not in self._replies:
            own = request.cache_query
            query = CacheQuery(own.key, own.prefix_namespace, checkpoint_positions=own.checkpoint_positions)
            sampler = Sampler(SamplingParams(token_bias=request.token_bias))
            self._replies[request] = _Reply(request.token_ids, query, sampler)
        reply = self._replies[request]
        if not (cache := reply.cache or self.caches.pin(reply)):
            return None
        reply.cache, length = cache, len(request.token_ids)
        # Windows and recurrent states must be able to go back to where the draft begins.
        cache.checkpoint_positions = [*reply.cache_query.checkpoint_positions[1 - MAX_CHECKPOINTS :], length]
        return cache if self.caches.extend(cache, length) else None

    def _draft(self, room: Mapping[Request, int], num_rows: int) -> dict[Request, list[int]]:
        """Adds a token to each draft in every run of the draft model, for as long as the policy finds that it pays."""
        step = StepPlan(num_rows - len(room), num_rows - len(room))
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
                    drafts[request] = list(reply.draft)
                length = len(reply.token_ids) + len(reply.draft)
                if count > 1 and reply.cache and self.caches.extend(reply.cache, length):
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
        most = min(room, self.runner.max_length - len(reply.token_ids))
        return Candidate(survival, reply.acceptance.chance(), 1 + most - len(reply.draft))

    def _add_tokens(self, replies: Sequence[_Reply]) -> float:
        """Runs the draft model once, adds its greedy token to each draft, and returns the usual time of such a run."""
        batch = []
        for reply in replies:
            assert reply.cache
            reply.start, missing = len(reply.token_ids), reply.token_ids[len(reply.cache.token_ids) :]
            sampling = reply.sampler.for_device(reply.token_ids)
            batch.append(ScheduledTokens(reply.cache, missing or reply.draft[-1:], num_rows=1, sampling=sampling))
        for reply, scheduled, output in zip(replies, batch, self.runner.launch(batch)().outputs, strict=True):
            if output.rows is None:  # a GPU keeps the logits
                token_id, uncertainty = next(iter(output.token_ids), 0), None
            else:
                token_id = reply.sampler.sample(logits := output.rows[0, : self._num_token_ids], reply.token_ids)
                uncertainty = 1 - math.exp(float(logits[token_id]) - log_normalizer(logits))
            scheduled.cache.token_ids += scheduled.token_ids
            reply.draft.append(token_id)
            reply.uncertainties.append(uncertainty)
        return float(self.policy.draft.of(len(batch)))

"""Decides which tokens of which jobs go into the next step. Touches no tensors."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic

from warmturn_server.engine.pacer import Pacer
from warmturn_server.engine.request import CacheSource, Job
from warmturn_server.engine.waiting import WaitingLines
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.prefix_index import common_length
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Feed, KvCache

_WORTH_WAITING_FOR = 32  # tokens
# Beyond about this many rows a step's time grows with them, and guesses stop being nearly free.
_ROWS_WITH_DRAFTS = 24


@dataclass(frozen=True)
class BatchLimits:
    prefill_chunk: int = 256  # prompt tokens in one step
    max_batch: int = 64  # jobs that run at once
    max_queue: int = 1024  # jobs that wait
    paces_prefill: bool = False  # makes chunks smaller beside running replies
    max_draft: int = 0  # guessed tokens that one reply may have checked in a step


class Scheduler:
    """Tenants get equal places in the batch, and within a tenant it is first come, first served.

    A tenant's oldest job is paused only for another's, so some job always advances.
    """

    def __init__(self, caches: CacheManager, limits: BatchLimits, longest: int, num_candidates: int) -> None:
        """No cache can be longer than `longest`. `num_candidates` is 0 for a graph that gives none."""
        self._longest = longest
        self._num_candidates = num_candidates
        self.pacer = Pacer()
        self._caches = caches
        self._limits = limits
        self.waiting = WaitingLines()
        self.running: dict[Job, KvCache] = {}  # oldest first
        # Each has a place in the batch, and waits for another job to compute so many tokens that they share.
        self.following: dict[Job, tuple[Job, int]] = {}
        self._unready: set[Job] = set()  # running, but not yet fed since their admission

    def __contains__(self, job: Job) -> bool:
        return job in self.running or job in self.following or job in self.waiting

    def add(self, job: Job) -> Job | None:
        """If the job would have to wait and the queue is full, returns the one to refuse: it, or another tenant's."""
        self._admit_waiting()
        self._caches.touch(job.cache_key)
        self.waiting.add(job)
        # With no queue there is nowhere to wait while idle caches are saved in slices.
        self._admit_waiting(may_stall=not self._limits.max_queue)
        if job not in self.waiting or len(self.waiting) <= self._limits.max_queue:
            return None
        self.waiting.remove(refused := self.waiting.to_refuse(job))
        return refused

    def remove(self, job: Job) -> None:
        if job in self.running:
            del self.running[job]
            self._unready.discard(job)
            self._caches.unpin(job.cache_key)
        elif job in self.following:
            del self.following[job]
        elif job in self.waiting:
            self.waiting.remove(job)

    def schedule(self) -> dict[Job, Feed]:
        """A token of every decoding job, then prompt chunks up to the budget. A cached prompt's feed is empty."""
        self._make_room_to_decode()
        self._release_followers()
        self._admit_waiting()
        ready = {job: cache for job, cache in self.running.items() if cache.is_restored}
        for job in self._unready & ready.keys():
            self._note_cached(job, len(ready[job].token_ids))
        pending = {job: len(job.token_ids) - len(cache.token_ids) for job, cache in ready.items()}
        counts = {job: count for job, count in pending.items() if count <= 1}
        num_decoding = sum(counts.values())
        if len(counts) < len(pending):
            budget = self._limits.prefill_chunk
            budget = self.pacer.chunk(budget) if num_decoding and self._limits.paces_prefill else budget
            counts |= self._share_chunk({job: count for job, count in pending.items() if count > 1}, budget)
        most = min(self._limits.max_draft, _ROWS_WITH_DRAFTS // max(1, num_decoding) - 1)
        return {job: self._feed(job, count, most if pending[job] == 1 else 0) for job, count in counts.items()}

    def _make_room_to_decode(self) -> None:
        for job, cache in list(self.running.items()):
            while job in self.running and not self._caches.extend(cache, len(job.token_ids)):
                self._pause(self._youngest_of_largest(self.running))

    def _pause(self, job: Job) -> None:
        self.remove(job)
        self.waiting.add(job, first=True)

    @staticmethod
    def _youngest_of_largest(jobs: Collection[Job]) -> Job:
        places = Counter(job.tenant for job in jobs)
        return max(reversed(list(jobs)), key=lambda job: places[job.tenant])

    def _admit_waiting(self, *, may_stall: bool = False) -> None:
        while self.waiting:
            placed = [*self.running, *self.following]
            places = Counter(job.tenant for job in placed)
            job, is_full = self.waiting.next_up(places), len(placed) >= self._limits.max_batch
            if not is_full and self._admit(job, may_stall=may_stall):
                self.waiting.remove(job)
            elif places[job.tenant] + 1 < max(places.values(), default=0) and (
                is_full or not self._caches.has_room(job)
            ):
                self._pause(self._youngest_of_largest(placed))
            else:
                return

    def _admit(self, job: Job, *, may_stall: bool) -> bool:
        if leader := self._find_leader(job):
            self.following[job] = leader
            return True
        cache = self._caches.pin(job, may_stall=may_stall or not self.running)
        if cache is None:
            return False
        self.running[job] = cache
        self._unready.add(job)
        job.started_at = job.started_at or monotonic()
        return True

    def _find_leader(self, job: Job) -> tuple[Job, int] | None:
        if job.scope is None or job.given is not None:
            return None
        best: tuple[Job, int] | None = None
        wanted = job.cacheable_ids
        for other, cache in self.running.items():
            if other.scope == job.scope and len(cache.token_ids) < len(other.token_ids) - 1:
                shared = common_length(other.token_ids, wanted)
                if shared > max(len(cache.token_ids), best[1] if best else 0):
                    best = other, shared
        if best and best[1] >= self._caches.best_source(job)[1] + _WORTH_WAITING_FOR:
            return best if self._caches.saved_key(job) is None else None
        return None

    def _release_followers(self) -> None:
        for job, (leader, length) in reversed(list(self.following.items())):
            if leader not in self.running or len(self.running[leader].token_ids) >= length:
                del self.following[job]
                self.waiting.add(job, first=True)

    def _note_cached(self, job: Job, length: int) -> None:
        self._unready.remove(job)
        if job.source is None or length < job.num_cached_tokens:  # a preempted job may come back with less
            job.num_cached_tokens, job.source = length, job.found_in if length else CacheSource.NONE

    def _share_chunk(self, pending: dict[Job, int], budget: int) -> dict[Job, int]:
        """Equal parts go to the tenants, and what one does not need to the others."""
        by_tenant: dict[str, dict[Job, int]] = {}
        for job, count in pending.items():
            by_tenant.setdefault(job.tenant, {})[job] = count
        counts: dict[Job, int] = {}
        for index, own in enumerate(sorted(by_tenant.values(), key=lambda own: sum(own.values()))):
            left = budget - sum(counts.values())
            counts |= _share_within_tenant(own, left // (len(by_tenant) - index))
        return counts

    def _feed(self, job: Job, count: int, max_draft: int) -> Feed:
        cache = self.running[job]
        start, end = len(cache.token_ids), len(cache.token_ids) + count
        num_rows = max(0, end - (len(job.token_ids) - job.num_rows_wanted))
        output, draft = job.readout.output if job.readout else Output.LOGITS, []
        if self._num_candidates and (
            job.sampler.can_choose_among(self._num_candidates) if job.sampler else not job.readout
        ):
            output = Output.CANDIDATES
        if job.sampler and (most := min(max_draft, self._longest - end)) > 0:
            draft = list(job.drafter.guess(job.token_ids, most))
            draft = draft if self._caches.extend(cache, end + len(draft)) else []
        return Feed(cache, job.token_ids[start:end] + draft, num_rows + len(draft), output, len(draft))


def _share_within_tenant(pending: dict[Job, int], budget: int) -> dict[Job, int]:
    """Half goes to the oldest prompt, so it cannot starve; the rest to the shortest, so they need not wait."""
    oldest = next(iter(pending))
    counts = {oldest: min(pending[oldest], -(-budget // 2))}
    budget -= counts[oldest]
    for job in sorted(pending, key=pending.__getitem__):
        share = min(budget, pending[job] - counts.get(job, 0))
        counts[job] = counts.get(job, 0) + share
        budget -= share
    return {job: count for job, count in counts.items() if count}

"""Decides which tokens of which jobs go into the next step. Touches no tensors."""

from collections import deque
from dataclasses import dataclass
from time import monotonic

from warmturn_server.compiled_model import Output
from warmturn_server.engine.caches import CacheManager
from warmturn_server.engine.job import Job
from warmturn_server.runtime.cache import Feed, KvCache


@dataclass(frozen=True)
class BatchLimits:
    prefill_chunk: int = 256  # prompt tokens in one step
    max_batch: int = 64  # jobs that run at once
    max_queue: int = 1024  # jobs that wait


class Scheduler:
    """First come, first served. The oldest job is never preempted, so some job always advances."""

    def __init__(self, caches: CacheManager, limits: BatchLimits) -> None:
        self._caches = caches
        self._limits = limits
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, KvCache] = {}  # oldest first

    def add(self, job: Job) -> bool:
        """Returns False if the job would have to wait, and the queue is full."""
        self._admit_waiting()
        if not self.waiting and self._admit(job):
            return True
        if len(self.waiting) >= self._limits.max_queue:
            return False
        self._caches.touch(job.cache_key)
        self.waiting.append(job)
        return True

    def remove(self, job: Job) -> None:
        if job in self.running:
            del self.running[job]
            self._caches.unpin(job.cache_key)
        elif job in self.waiting:
            self.waiting.remove(job)

    def schedule(self) -> dict[Job, Feed]:
        """A token of every decoding job, then prompt chunks up to the budget. A cached prompt's feed is empty."""
        self._make_room_to_decode()
        self._admit_waiting()
        pending = {job: len(job.token_ids) - len(cache.token_ids) for job, cache in self.running.items()}
        counts = {job: count for job, count in pending.items() if count <= 1}
        counts |= self._share_chunk({job: count for job, count in pending.items() if count > 1})
        return {job: self._feed(job, count) for job, count in counts.items()}

    def _make_room_to_decode(self) -> None:
        for job, cache in list(self.running.items()):
            while job in self.running and not self._caches.extend(cache, len(job.token_ids)):
                youngest = next(reversed(self.running))
                self.remove(youngest)
                self.waiting.appendleft(youngest)

    def _admit_waiting(self) -> None:
        while self.waiting and self._admit(self.waiting[0]):
            self.waiting.popleft()

    def _admit(self, job: Job) -> bool:
        if len(self.running) >= self._limits.max_batch:
            return False
        cache = self._caches.pin(job.cache_key, job.token_ids, job.landmarks, job.num_rows_wanted)
        if cache is None:
            return False
        self.running[job] = cache
        if job.started_at is None:
            job.started_at, job.num_cached_tokens = monotonic(), len(job.token_ids)
        job.num_cached_tokens = min(job.num_cached_tokens, len(cache.token_ids))
        return True

    def _share_chunk(self, pending: dict[Job, int]) -> dict[Job, int]:
        """Half goes to the oldest prompt, so it cannot starve; the rest to the shortest, so they need not wait."""
        counts: dict[Job, int] = {}
        budget = self._limits.prefill_chunk
        if pending:
            oldest = next(iter(pending))
            counts[oldest] = min(pending[oldest], -(-budget // 2))
            budget -= counts[oldest]
        for job in sorted(pending, key=pending.__getitem__):
            if share := min(budget, pending[job] - counts.get(job, 0)):
                counts[job] = counts.get(job, 0) + share
                budget -= share
        return counts

    def _feed(self, job: Job, count: int) -> Feed:
        cache = self.running[job]
        start, end = len(cache.token_ids), len(cache.token_ids) + count
        num_rows = max(0, end - (len(job.token_ids) - job.num_rows_wanted))
        return Feed(cache, job.token_ids[start:end], num_rows, job.readout.output if job.readout else Output.LOGITS)

"""The step loop. Other threads reach it only through messages."""

import logging
import queue
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import zip_longest
from typing import TypeVar
from weakref import WeakKeyDictionary

from warmturn_server.engine.logprobs import logprobs_of
from warmturn_server.engine.request import Job
from warmturn_server.engine.scheduler import BatchLimits, Scheduler
from warmturn_server.errors import Reason, RequestError
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.kv_cache.transfers import Copy, Restorer
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Feed, KvCache, Logits, Rows
from warmturn_server.runtime.runner import Runner
from warmturn_server.telemetry.engine_stats import Meters

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Engine:
    """The methods from `submit` to `stop` are safe on any thread, and take effect in order between steps.

    A cache key has one job at a time: cancel its job, or see it end, before submitting or trimming.
    """

    def __init__(self, runner: Runner, limits: BatchLimits, num_token_ids: int, tiers: Tiers | None = None) -> None:
        """`num_token_ids` leaves out rows that only pad the model's head."""
        self._runner = runner
        self.limits = limits
        self._num_token_ids = num_token_ids
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self.capacity = runner.capacity
        self.output_widths = runner.output_widths
        self.snapshot_format = runner.snapshot_format
        self.block_bytes = runner.block_bytes
        self.meters = Meters()
        self.tiers = tiers or Tiers()
        self.caches = CacheManager(runner, self.tiers)
        self._restorer = Restorer(runner, self.tiers, self.caches.saved_key, partial(self._inbox.put, lambda: None))
        self._copies: WeakKeyDictionary[Job, Copy] = WeakKeyDictionary()
        self.scheduler = Scheduler(
            self.caches,
            limits,
            min(runner.capacity, runner.context_length),
            self.output_widths.get(Output.CANDIDATES, 0) // 2,
        )

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._accept, job))

    def cancel(self, job: Job) -> None:
        """Does nothing to a job that has ended."""
        self._inbox.put(partial(self.scheduler.remove, job))

    def finish(self, job: Job) -> None:
        """Ends a job early, as a success."""
        self._inbox.put(partial(self._finish, job))

    def ask(self, question: Callable[[], Result]) -> Future[Result]:
        """For reading the engine's state."""
        answer: Future[Result] = Future()
        answer.set_running_or_notify_cancel()
        self._inbox.put(lambda: answer.set_result(question()))
        return answer

    def trim(self, cache_key: Hashable, keep: Sequence[int] = ()) -> None:
        self._inbox.put(partial(self.caches.trim, cache_key, keep))

    def stop(self) -> None:
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def run(self, deliver: Callable[[], None]) -> None:
        """Steps until stopped, sleeps while there is nothing to do, and saves the caches at the end.

        `deliver` passes on what listeners have posted. Woken as the next run starts, their thread works during it.
        """
        self._runner.call_before_runs(deliver)
        while not self._stopping:
            self.meters.busy_since = started_at = time.monotonic()
            run_seconds, is_busy = self._runner.run_seconds, self.step()
            self.meters.add_step(time.monotonic() - started_at, self._runner.run_seconds - run_seconds)
            if not self.scheduler.running or self._runner.run_seconds == run_seconds:
                deliver()
            if not is_busy and not self._stopping:
                self._inbox.get()()
        deliver()
        for job in list(self.scheduler.running):
            self.scheduler.remove(job)
        self.caches.save_all()

    def step(self) -> bool:
        """Returns False if only a message can give it more to do."""
        while not self._inbox.empty():
            self._inbox.get()()
        feeds = self.scheduler.schedule()
        is_busy = bool(feeds)
        for job in [job for job, feed in feeds.items() if not feed.token_ids]:
            self._complete(job, feeds.pop(job).cache)
        if feeds:
            self._run(feeds)
        return is_busy | self._restorer.advance(self.scheduler.running) | self.caches.save_ahead()

    def check_fits(self, num_tokens: int) -> None:
        if num_tokens > self.capacity:
            message = (
                f"this conversation alone needs a KV cache of {num_tokens} tokens, and the server's whole budget "
                f"holds {self.capacity}: shorten it, lower max_tokens, or raise --kv-memory"
            )
            raise RequestError(Reason.KV_BUDGET_EXCEEDED, message, actual=num_tokens, maximum=self.capacity)

    def _accept(self, job: Job) -> None:
        try:
            self.check_fits(len(job.token_ids))
        except RequestError as error:
            job.listener.on_end(error)
            return
        if refused := self.scheduler.add(job):
            maximum = self.limits.max_queue
            message = f"the queue is full, with {maximum} requests waiting (--max-queue): retry shortly"
            refused.listener.on_end(RequestError(Reason.QUEUE_FULL, message, maximum=maximum))

    def _run(self, feeds: dict[Job, Feed]) -> None:
        started_at = time.monotonic()
        try:
            outputs = self._runner.run(list(feeds.values()))
        except Exception as error:
            for job, feed in feeds.items():
                if len(feeds) == 1:
                    self._fail(job, error)
                else:  # alone, only the jobs at fault fail
                    self._run({job: feed})
            return
        self._note_run(feeds, time.monotonic() - started_at)
        for (job, feed), rows in zip(feeds.items(), outputs, strict=True):
            num_known = len(feed.token_ids) - feed.num_guessed
            feed.cache.token_ids += feed.token_ids[:num_known]
            try:
                if job.readout:
                    job.readout.add(rows)
                if job.sampler and feed.num_rows:
                    self._continue(job, feed, rows, feed.token_ids[num_known:])
                elif len(feed.cache.token_ids) == len(job.token_ids):
                    self._complete(job, feed.cache)
            except RequestError as error:
                self._end(job, error)
            except Exception as error:
                self._fail(job, error)

    def _note_run(self, feeds: dict[Job, Feed], seconds: float) -> None:
        num_decoding = num_tokens = 0
        for job, feed in feeds.items():
            count = len(feed.token_ids) - feed.num_guessed
            self.meters.tokens_by_tenant[job.tenant] += count
            num_decoding += count == 1
            num_tokens += count
        self.meters.on_run(len(feeds), seconds)
        self.scheduler.pacer.observe(num_decoding, num_tokens - num_decoding, seconds)

    def _continue(self, job: Job, feed: Feed, rows: Rows, draft: Sequence[int]) -> None:
        """A row counts if all the guesses before it were what the sampler chose, so a draft changes no reply."""
        for row, guess in zip_longest(rows, draft):
            if not self._generate(job, row, feed.output):
                self._end(job)
                return
            self.check_fits(len(job.token_ids))
            if job.token_ids[-1] != guess:
                return
            feed.cache.token_ids.append(guess)
            self.meters.tokens_by_tenant[job.tenant] += 1

    def _generate(self, job: Job, logits: Logits, output: Output) -> bool:
        assert job.sampler is not None
        num_top, scratch = job.sampler.sampling.top_logprobs, logits[: self._num_token_ids]
        if output is Output.CANDIDATES:
            token_id = job.sampler.choose_among(logits)
        else:
            token_id = job.sampler.sample(scratch if num_top is None else scratch.copy(), job.token_ids)
        job.token_ids.append(token_id)
        logprobs = None if num_top is None else logprobs_of(logits, token_id, num_top, self._num_token_ids)
        return job.listener.on_token(token_id, logprobs)

    def _complete(self, job: Job, cache: KvCache) -> None:
        """For a job that generates nothing, once its tokens are cached. A snapshot may take it several steps."""
        if job.wants_snapshot:
            try:
                copy = self._copies[job] = self._copies.get(job) or Copy(self._runner, cache)
                if not copy.advance(cache):
                    return
            except Exception as error:
                self._fail(job, error)
                return
            job.snapshot = copy.snapshot
        self._end(job)

    def _finish(self, job: Job) -> None:
        if job in self.scheduler:
            job.listener.on_stop()
            self._end(job)

    def _fail(self, job: Job, error: Exception) -> None:
        log.error("a request failed in the engine", exc_info=error)
        self._end(job, RequestError(Reason.INTERNAL, f"the model failed on this request: {error!s:.500}"))
        self.caches.trim(job.cache_key, ())  # it may hold what caused the fault

    def _end(self, job: Job, error: RequestError | None = None) -> None:
        self.scheduler.remove(job)
        job.listener.on_end(error)

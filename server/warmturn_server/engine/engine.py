"""The engine's step loop: schedule a batch, execute it, and update its requests."""

import logging
import queue
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from warmturn_server.engine.request import GenerationRequest, Request, ScoringRequest, SnapshotRequest
from warmturn_server.engine.sampling import logprobs_of
from warmturn_server.engine.scheduler import Batch, BatchLimits, Scheduler
from warmturn_server.errors import Reason, RequestError
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.kv_cache.transfers import Restorer, SnapshotCopy
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Logits, Rows, ScheduledTokens
from warmturn_server.runtime.runner import Runner
from warmturn_server.telemetry.engine_stats import EngineLoad, EngineStats

log = logging.getLogger(__name__)

Result = TypeVar("Result")
OnEnd = Callable[[RequestError | None], None]


class Engine:
    """Runs requests with continuous batching.

    The methods from `submit` to `stop` are safe on any thread, and take effect in order between steps. A cache key
    has one request at a time: cancel that request, or see it end, before submitting another or trimming the cache.
    """

    def __init__(self, runner: Runner, limits: BatchLimits, num_token_ids: int, tiers: Tiers | None = None) -> None:
        """`num_token_ids` is the vocabulary size without the rows that only pad the model's head."""
        self._runner = runner
        self._num_token_ids = num_token_ids
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._on_end: dict[Request, OnEnd] = {}
        self._wake_callers: Callable[[], None] = lambda: None
        self._stopping = False
        self.limits = limits
        self.capacity = runner.capacity
        self.output_widths = runner.output_widths
        self.snapshot_format = SnapshotFormat.of(runner)
        self.stats = EngineStats(self._load)
        self.tiers = tiers or Tiers()
        self.caches = CacheManager(runner, self.tiers)
        self._restorer = Restorer(runner, self.tiers, self.caches.saved_key, partial(self._inbox.put, lambda: None))
        max_length = min(runner.capacity, runner.context_length)
        self.scheduler = Scheduler(self.caches, limits, max_length, self.output_widths.get(Output.CANDIDATES, 0) // 2)

    def submit(self, request: Request, on_end: OnEnd) -> None:
        """Queues a request. Unless it is cancelled, the engine thread calls `on_end` once, with its error if any."""
        self._inbox.put(partial(self._accept, request, on_end))

    def cancel(self, request: Request) -> None:
        """Drops a request, unless it has already ended."""
        self._inbox.put(partial(self._remove, request))

    def finish(self, request: GenerationRequest) -> None:
        """Ends a request early, as a success."""
        self._inbox.put(partial(self._finish, request))

    def call(self, fn: Callable[[], Result]) -> Future[Result]:
        """Runs `fn` on the engine thread between steps, and returns its future result."""
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()
        self._inbox.put(lambda: result.set_result(fn()))
        return result

    def trim(self, cache_key: Hashable, keep: Sequence[int] = ()) -> None:
        """Cuts an idle cache back to its common prefix with `keep`, and deletes its saved copies."""
        self._inbox.put(partial(self.caches.trim, cache_key, keep))

    def stop(self) -> None:
        """Makes `run` return after the current step."""
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def check_fits(self, num_tokens: int) -> None:
        """Raises if a sequence of this length would not fit in the KV budget even alone."""
        if num_tokens > self.capacity:
            message = (
                f"this conversation alone needs a KV cache of {num_tokens} tokens, and the server's whole budget "
                f"holds {self.capacity}: shorten it, lower max_tokens, or raise --kv-memory"
            )
            raise RequestError(Reason.KV_BUDGET_EXCEEDED, message, actual=num_tokens, maximum=self.capacity)

    def run(self, wake_callers: Callable[[], None]) -> None:
        """Steps until stopped, sleeping while there is nothing to do. Saves the caches to disk at the end.

        `wake_callers` tells the event loop about new tokens. It is called as the model starts its next run, so that
        sending them overlaps with that run.
        """
        self._wake_callers = wake_callers
        while not self._stopping:
            self.stats.busy_since = started_at = time.monotonic()
            run_seconds, is_busy = self._runner.run_seconds, self.step()
            self.stats.add_step(time.monotonic() - started_at, self._runner.run_seconds - run_seconds)
            if not self.scheduler.running or self._runner.run_seconds == run_seconds:  # no next run may come soon
                wake_callers()
            if not is_busy and not self._stopping:
                self._inbox.get()()
        wake_callers()
        for request in list(self.scheduler.running):
            self._remove(request)
        self.caches.save_all()

    def step(self) -> bool:
        """Advances the running requests by one batch. Returns False if only a message can bring more work."""
        while not self._inbox.empty():
            self._inbox.get()()
        batch = self.scheduler.schedule()
        outputs = self._execute({request: part for request, part in batch.items() if part.token_ids})
        self._update(batch, outputs)
        return bool(batch) | self._restorer.advance(self.scheduler.running.items()) | self.caches.save_ahead()

    def _execute(self, batch: Batch) -> dict[Request, Rows]:
        """Runs the model. If the batch fails, runs its requests one by one, so that only the faulty ones end."""
        if not batch:
            return {}
        started_at = time.monotonic()
        try:
            outputs = self._runner.run(list(batch.values()), while_running=self._wake_callers)
        except Exception as error:
            if len(batch) == 1:
                self._fail(next(iter(batch)), error)
                return {}
            return {key: rows for item in batch.items() for key, rows in self._execute(dict([item])).items()}
        self._record_run(batch, time.monotonic() - started_at)
        return dict(zip(batch, outputs, strict=True))

    def _update(self, batch: Batch, outputs: dict[Request, Rows]) -> None:
        """Adds the computed tokens to each cache, samples, and ends the requests that are done."""
        for request, scheduled in batch.items():
            if request not in self.scheduler.running:  # it failed in the run
                continue
            cache, num_known = scheduled.cache, len(scheduled.token_ids) - scheduled.num_draft_tokens
            cache.token_ids += scheduled.token_ids[:num_known]
            try:
                if isinstance(request, ScoringRequest) and scheduled.num_rows:
                    request.add_rows(outputs[request])
                if len(cache.token_ids) < len(request.token_ids):  # more prefill chunks follow
                    continue
                if isinstance(request, GenerationRequest):
                    self._generate(request, scheduled, outputs[request])
                elif isinstance(request, SnapshotRequest):
                    request.copy = request.copy or SnapshotCopy(self._runner, cache)
                    if request.copy.advance(cache):
                        self._end(request)
                else:
                    self._end(request)
            except RequestError as error:
                self._end(request, error)
            except Exception as error:
                self._fail(request, error)

    def _generate(self, request: GenerationRequest, scheduled: ScheduledTokens, rows: Rows) -> None:
        """Samples one token, and one more for each draft token that turns out to be what the sampler chose."""
        draft = scheduled.token_ids[len(scheduled.token_ids) - scheduled.num_draft_tokens :]
        for row, draft_id in zip_longest(rows, draft):
            if not self._sample(request, row, scheduled.output):
                self._end(request)
                return
            self.check_fits(len(request.token_ids))
            if request.token_ids[-1] != draft_id:
                return
            scheduled.cache.token_ids.append(draft_id)
            self.stats.tokens_by_tenant[request.tenant] += 1

    def _sample(self, request: GenerationRequest, logits: Logits, output: Output) -> bool:
        """Appends the next token, and returns whether the request wants another."""
        num_top, scratch = request.sampler.params.top_logprobs, logits[: self._num_token_ids]
        if output is Output.CANDIDATES:
            token_id = request.sampler.choose_among(logits)
        else:
            token_id = request.sampler.sample(scratch if num_top is None else scratch.copy(), request.token_ids)
        request.token_ids.append(token_id)
        logprobs = None if num_top is None else logprobs_of(logits, token_id, num_top, self._num_token_ids)
        return request.listener.on_token(token_id, logprobs)

    def _record_run(self, batch: Batch, seconds: float) -> None:
        num_decoding = num_tokens = 0
        for request, scheduled in batch.items():
            count = len(scheduled.token_ids) - scheduled.num_draft_tokens
            self.stats.tokens_by_tenant[request.tenant] += count
            num_decoding += count == 1
            num_tokens += count
        self.stats.on_run(len(batch), seconds)
        self.scheduler.prefill_budget.observe(num_decoding, num_tokens - num_decoding, seconds)

    def _accept(self, request: Request, on_end: OnEnd) -> None:
        self._on_end[request] = on_end
        try:
            self.check_fits(len(request.token_ids))
        except RequestError as error:
            self._end(request, error)
            return
        if refused := self.scheduler.add(request):
            maximum = self.limits.max_queue
            message = f"the queue is full, with {maximum} requests waiting (--max-queue): retry shortly"
            self._end(refused, RequestError(Reason.QUEUE_FULL, message, maximum=maximum))

    def _finish(self, request: GenerationRequest) -> None:
        if request in self._on_end:
            request.listener.on_stop()
            self._end(request)

    def _fail(self, request: Request, error: Exception) -> None:
        log.error("a request failed in the engine", exc_info=error)
        self._end(request, RequestError(Reason.INTERNAL, f"the model failed on this request: {error!s:.500}"))
        self.caches.trim(request.cache_query.key, ())  # it may hold what caused the fault

    def _end(self, request: Request, error: RequestError | None = None) -> None:
        on_end = self._on_end[request]
        self._remove(request)
        on_end(error)

    def _remove(self, request: Request) -> None:
        self._on_end.pop(request, None)
        self.scheduler.remove(request)

    def _load(self) -> EngineLoad:
        scheduler, tiers, num_blocks = self.scheduler, self.tiers, self._runner.num_blocks
        used_bytes = (num_blocks - len(self.caches.blocks.free_blocks)) * self._runner.block_bytes
        return EngineLoad(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + len(scheduler.waiting_for_prefix),
            kv_used_bytes={"device": used_bytes, "host": tiers.host_bytes, "disk": tiers.disk_bytes},
            kv_budget_bytes={"device": num_blocks * self._runner.block_bytes, **tiers.budgets},
        )

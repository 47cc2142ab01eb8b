"""The engine's step loop: schedule a batch, execute it, and update its requests."""

import logging
import queue
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import zip_longest
from typing import TypeVar, cast

from warmturn_server.engine.draft_model import DraftModelProposer
from warmturn_server.engine.request import GenerationRequest, Request, ScoringRequest, SnapshotRequest
from warmturn_server.engine.sampling import Logprobs, logprobs_of
from warmturn_server.engine.scheduler import Batch, BatchLimits, Scheduler
from warmturn_server.errors import Reason, RequestError
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.kv_cache.transfers import Restorer, SnapshotCopy
from warmturn_server.runtime.batch import MAX_ROWS_WITH_DRAFTS, Logits, Rows, ScheduledTokens, SequenceCache
from warmturn_server.runtime.runner import Runner
from warmturn_server.telemetry.engine_stats import EngineLoad, EngineStats

log = logging.getLogger(__name__)

Result = TypeVar("Result")
OnEnd = Callable[[RequestError | None], None]

# After this many failed runs in a row, a trivial run tells whether the device is at fault.
_FAILURES_BEFORE_PROBE = 3


class Engine:
    """Runs requests with continuous batching.

    The methods from `submit` to `stop` are safe on any thread, and take effect in order between steps. A cache key
    has one request at a time: cancel that request, or see it end, before submitting another or trimming the cache.
    """

    def __init__(
        self,
        runner: Runner,
        limits: BatchLimits,
        num_token_ids: int,
        tiers: Tiers | None = None,
        draft_model: DraftModelProposer | None = None,
    ) -> None:
        """`num_token_ids` is the vocabulary size without the rows that only pad the model's head.

        Without a `draft_model`, the drafts that `limits` allow come from prompt lookup.
        """
        self._runner = runner
        self._draft_model = draft_model
        self._num_token_ids = num_token_ids
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._on_end: dict[Request, OnEnd] = {}
        self._wake_callers: Callable[[], None] = lambda: None
        self._unpublished: dict[GenerationRequest, tuple[int, Logprobs | None]] = {}
        self._ended_during_run: dict[Request, Exception | None] = {}
        self._awaiting_masks: list[GenerationRequest] = []
        self._last_run_ended_at = 0.0  # 0 if the last step ran nothing
        self._moved_caches: bool | None = None  # in this step; None until it has tried
        self._num_failed_runs = 0
        self._stopping = False
        self.limits = limits
        self.capacity = runner.capacity
        self.output_widths = runner.output_widths
        self.snapshot_format = SnapshotFormat.of(runner)
        self.stats = EngineStats(self._load)
        self.tiers = tiers or Tiers()
        self.caches = CacheManager(runner, self.tiers, self.call)
        self.scheduler = Scheduler(self.caches, limits, runner.max_length, self.stats)
        self._restorer = Restorer(runner, self.tiers, self.caches.saved_key, self.caches.note_saved, self._wake)

    def submit(self, request: Request, on_end: OnEnd) -> None:
        """Queues a request. Unless it is cancelled, the engine thread calls `on_end` once, with its error if any."""
        self._inbox.put(partial(self._accept, request, on_end))

    def cancel(self, request: Request) -> None:
        """Drops a request, unless it has already ended."""
        self._inbox.put(partial(self._remove, request))

    def finish(self, request: GenerationRequest) -> None:
        """Ends a request early, as a success."""
        self._inbox.put(partial(self._finish, request))

    def pause(self, request: GenerationRequest) -> None:
        """Takes a request out of the batch until `resume`, unless it has ended."""
        self._inbox.put(lambda: self.scheduler.pause(request) if request in self._on_end else None)

    def resume(self, request: GenerationRequest) -> None:
        """Lets a paused request go on."""
        self._inbox.put(partial(self.scheduler.resume, request))

    def call(self, fn: Callable[[], Result]) -> Future[Result]:
        """Runs `fn` on the engine thread between steps, and returns its future result."""
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()
        self._inbox.put(lambda: result.set_result(fn()))
        return result

    def trim(self, cache_key: Hashable, keep: Sequence[int] = ()) -> None:
        """Cuts an idle cache back to its common prefix with `keep`, and deletes its saved copies."""
        self._inbox.put(partial(self._trim, cache_key, keep))

    def commit(self, cache_key: Hashable, token_ids: Sequence[int], new_key: Hashable) -> None:
        """Tells an idle cache that the store holds the text of `token_ids`. See `CacheManager.commit`."""
        self._inbox.put(partial(self._commit, cache_key, token_ids, new_key))

    def release(self, cache_key: Hashable) -> None:
        """Stops keeping a cache on the device for its `commit`, as is done once a request that awaits one succeeds."""
        self._inbox.put(partial(self.caches.release, cache_key))

    def stop(self) -> None:
        """Makes `run` return after the current step."""
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def check_fits(self, num_tokens: int) -> None:
        """Raises if a sequence of this length would not fit in the KV budget even alone."""
        if num_tokens > self.capacity:
            message = (
                f"this conversation alone needs a KV cache of {num_tokens} tokens, and the server's whole budget "
                f"holds {self.capacity}: shorten it, or raise --kv-memory"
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
            run_seconds, is_busy = self._run_seconds, self.step()
            self.stats.add_step(time.monotonic() - started_at, self._run_seconds - run_seconds)
            if not self.scheduler.running or self._run_seconds == run_seconds:  # no next run may come soon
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
        self._sample_with_new_masks()
        batch, self._moved_caches = self.scheduler.schedule(), None
        if self.limits.max_draft:
            self.scheduler.add_drafts(batch, self._propose(batch))
        outputs = self._execute(batch)
        self._update(batch, outputs)
        return self._move_caches() or bool(batch)

    @property
    def _run_seconds(self) -> float:
        return self._runner.run_seconds + (self._draft_model.runner.run_seconds if self._draft_model else 0)

    def _propose(self, batch: Batch) -> Mapping[GenerationRequest, Sequence[int]]:
        """Returns draft tokens for some of the batch's decoding requests."""
        room = self.scheduler.room_for_drafts(batch)
        if self._draft_model:
            return self._draft_model.propose(batch, room, self.scheduler.running, self._wake_callers)
        if (share := MAX_ROWS_WITH_DRAFTS // max(1, len(room)) - 1) < 1:
            return {}
        return {
            request: request.proposer.propose(request.token_ids, min(most, share)) for request, most in room.items()
        }

    def _execute(self, batch: Batch) -> dict[Request, Rows | int]:
        """Runs the model. If the batch fails, runs its requests one by one, so that only the faulty ones end."""
        if not all(scheduled.token_ids for scheduled in batch.values()):
            batch = {request: scheduled for request, scheduled in batch.items() if scheduled.token_ids}
        if not batch:
            self._last_run_ended_at = 0
            return {}
        started_at = time.monotonic()
        try:
            outputs = self._runner.run(list(batch.values()), while_running=partial(self._while_running, batch))
        except Exception as error:
            if len(batch) > 1:
                return {key: rows for item in batch.items() for key, rows in self._execute(dict([item])).items()}
            self._publish()
            self._end(request := next(iter(batch)), self._ended_during_run.pop(request, error))
            self._note_failed_run()
            return {}
        self._num_failed_runs, self.stats.is_device_lost = 0, False
        self._record_run(batch, time.monotonic() - started_at)
        return dict(zip(batch, outputs, strict=True))

    def _while_running(self, batch: Batch) -> None:
        """Does the work that the next run does not depend on. A GPU is running the batch meanwhile."""
        self._publish()
        self._wake_callers()
        for request, scheduled in batch.items():
            if not scheduled.sampling and scheduled.num_rows and isinstance(request, GenerationRequest):
                request.sampler.pending_mask()
        if self._runner.is_asynchronous:
            self._move_caches()

    def _update(self, batch: Batch, outputs: dict[Request, Rows | int]) -> None:
        """Adds the computed tokens to each cache, takes the new tokens, and ends the requests that are done."""
        self._publish()  # if nothing ran
        while self._ended_during_run:
            request, error = self._ended_during_run.popitem()
            if request in self._on_end:
                self._end(request, error)
        for request, scheduled in batch.items():
            if request not in self._on_end:
                continue
            try:
                if type(output := outputs.get(request)) is int:
                    assert isinstance(request, GenerationRequest)
                    scheduled.cache.token_ids += scheduled.token_ids
                    request.sampler.advance(output)
                    self._add_token(request, output, None, may_defer=True)
                else:
                    self._update_from_rows(request, scheduled, cast(Rows, output))
            except Exception as error:
                self._end(request, error)

    def _update_from_rows(self, request: Request, scheduled: ScheduledTokens, rows: Rows) -> None:
        cache, num_known = scheduled.cache, len(scheduled.token_ids) - scheduled.num_draft_tokens
        cache.token_ids += scheduled.token_ids[:num_known]
        if isinstance(request, ScoringRequest) and scheduled.num_rows:
            request.add_rows(rows)
        if len(cache.token_ids) < len(request.token_ids):  # more prefill chunks follow
            return
        if isinstance(request, GenerationRequest):
            self.stats.num_draft_tokens += scheduled.num_draft_tokens
            self._sample_rows(request, cache, rows, scheduled.token_ids[num_known:])
        elif isinstance(request, SnapshotRequest):
            request.copy = request.copy or SnapshotCopy(self._runner, cache)
            if request.copy.advance(cache):
                self._end(request)
        else:
            self._end(request)

    def _sample_rows(self, request: GenerationRequest, cache: SequenceCache, rows: Rows, draft: Sequence[int]) -> None:
        """Samples one token, and one more for each draft token that turns out to be what the sampler chose."""
        for index, (row, draft_id) in enumerate(zip_longest(rows, draft)):
            if mask := request.sampler.pending_mask():  # no step waits for one request's grammar
                request.unsampled = rows[index:].copy(), draft[index:]
                self._awaiting_masks.append(request)
                mask.add_done_callback(lambda _: self._wake())
                return
            token_id, logprobs = self._sample(request, row)
            may_defer = self._runner.is_asynchronous and draft_id != token_id
            if not self._add_token(request, token_id, logprobs, may_defer=may_defer):
                return
            if draft_id != token_id:
                if draft_id is not None:
                    self.caches.rewind(cache, len(cache.token_ids))
                return
            cache.token_ids.append(draft_id)
            self.stats.tokens_by_tenant[request.tenant] += 1
            self.stats.num_accepted_draft_tokens += 1

    def _sample_with_new_masks(self) -> None:
        """Samples for the requests whose masks were not ready with their logits, and are now."""
        awaiting, self._awaiting_masks = self._awaiting_masks, []
        for request in dict.fromkeys(awaiting):
            if request.unsampled and request.sampler.pending_mask():
                self._awaiting_masks.append(request)
            elif unsampled := request.unsampled:
                request.unsampled = None
                try:
                    self._sample_rows(request, self.scheduler.running[request], *unsampled)
                except Exception as error:
                    self._end(request, error)

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _sample(self, request: GenerationRequest, logits: Logits) -> tuple[int, Logprobs | None]:
        num_top, scratch = request.sampler.params.top_logprobs, logits[: self._num_token_ids]
        token_id = request.sampler.sample(scratch if num_top is None else scratch.copy(), request.token_ids)
        return token_id, None if num_top is None else logprobs_of(logits, token_id, num_top, self._num_token_ids)

    def _add_token(self, request: GenerationRequest, token_id: int, logprobs: Logprobs | None, may_defer: bool) -> bool:
        """Appends a token, and returns whether the request goes on.

        A deferred token reaches the listener during the next run. If its text then ends the reply, as a stop string
        does, that run's token for this request is thrown away.
        """
        request.token_ids.append(token_id)
        if may_defer and not request.listener.is_last(token_id):
            self._unpublished[request] = token_id, logprobs
            return True
        if not request.listener.on_token(token_id, logprobs):
            self._end(request)
            return False
        return True

    def _publish(self) -> None:
        """Gives the deferred tokens to their listeners. The requests that this ends are left for `_update`."""
        unpublished, self._unpublished = self._unpublished, {}
        for request, token in unpublished.items():
            try:
                if not request.listener.on_token(*token):
                    self._ended_during_run[request] = None
            except Exception as error:
                self._ended_during_run[request] = error

    def _move_caches(self) -> bool:
        """Restores and saves a slice, once in each step. Returns whether there was any to move."""
        if self._moved_caches is None:
            restored = self._restorer.advance(
                self.scheduler.running.items(), self.scheduler.prefill_budget.token_seconds
            )
            self._moved_caches = self.caches.save_ahead() or restored
        return self._moved_caches

    def _record_run(self, batch: Batch, seconds: float) -> None:
        counts = [len(scheduled.token_ids) - scheduled.num_draft_tokens for scheduled in batch.values()]
        tenants = [request.tenant for request in batch]
        if len(set(tenants)) == 1:
            self.stats.tokens_by_tenant[tenants[0]] += sum(counts)
        else:
            for tenant, count in zip(tenants, counts, strict=True):
                self.stats.tokens_by_tenant[tenant] += count
        self.stats.on_run(len(batch), seconds)
        rows, now = (counts.count(1), sum(counts) - counts.count(1)), time.monotonic()
        self.scheduler.prefill_budget.observe(*rows, seconds)
        # A reply also waits for what happens between two runs.
        self.scheduler.time_share.observe(*rows, now - self._last_run_ended_at if self._last_run_ended_at else seconds)
        self._last_run_ended_at = now

    def _note_failed_run(self) -> None:
        self._num_failed_runs += 1
        free_blocks = self.caches.blocks.free_blocks
        if self._num_failed_runs >= _FAILURES_BEFORE_PROBE and free_blocks and not self.stats.is_device_lost:
            try:
                self._runner.probe(free_blocks)
                self._num_failed_runs = 0
            except Exception as error:
                log.error("the device fails even a trivial run, so liveness fails from now on: %s", error)
                self.stats.is_device_lost = True

    def _accept(self, request: Request, on_end: OnEnd) -> None:
        self._on_end[request] = on_end
        self.caches.release(request.cache_query.key)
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
        if request not in self._on_end:
            return
        try:
            token = self._unpublished.pop(request, None)
            if not token or request.listener.on_token(*token):
                request.listener.on_stop()
        except Exception as error:
            self._end(request, error)
        else:
            self._end(request)

    def _end(self, request: Request, error: Exception | None = None) -> None:
        on_end, query = self._on_end[request], request.cache_query
        if error is None and query.awaits_commit:
            self.caches.hold(query.key)
        self._remove(request)
        if error is None and not query.awaits_commit:
            self.caches.publish(query.key)
        if error is None or isinstance(error, RequestError):
            on_end(error)
            return
        log.error("a request failed in the engine", exc_info=error)
        self._trim(query.key, ())  # it may hold what caused the fault
        on_end(RequestError(Reason.INTERNAL, f"the model failed on this request: {error!s:.500}"))

    def _remove(self, request: Request) -> None:
        self._on_end.pop(request, None)
        if isinstance(request, GenerationRequest):
            self._unpublished.pop(request, None)
        self.scheduler.remove(request)
        if self._draft_model:
            self._draft_model.release(request)

    def _trim(self, cache_key: Hashable, keep: Sequence[int]) -> None:
        self.caches.trim(cache_key, keep)
        if self._draft_model:
            self._draft_model.trim(cache_key, keep)

    def _commit(self, cache_key: Hashable, token_ids: Sequence[int], new_key: Hashable) -> None:
        self.caches.commit(cache_key, token_ids, new_key)
        if self._draft_model:
            self._draft_model.caches.commit(cache_key, token_ids, new_key)

    def _load(self) -> EngineLoad:
        scheduler, tiers = self.scheduler, self.tiers
        used, budgets, evictions = (
            {"host": tiers.host_bytes, "disk": tiers.disk_bytes},
            tiers.budgets,
            tiers.num_evictions,
        )
        if remote := tiers.remote:
            used["remote"], budgets["remote"], evictions["remote"] = remote.size, remote.budget, remote.num_evictions
        return EngineLoad(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + len(scheduler.waiting_for_prefix) + len(scheduler.paused),
            kv_used_bytes={"device": self.caches.used_bytes, **used},
            kv_budget_bytes={"device": self._runner.budget_bytes, **budgets},
            num_evictions={"device": self.caches.num_evictions, **evictions},
            num_dropped_caches=self.caches.num_dropped + tiers.num_dropped,
        )

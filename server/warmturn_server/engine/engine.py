"""The engine's step loop: schedule a batch, launch it, and give the requests the outputs of the step before."""

import logging
import queue
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

from warmturn_server.engine.device_turns import DeviceTurns
from warmturn_server.engine.pacing import Contest
from warmturn_server.engine.request import EngineParts, GenerationRequest, Request, UnsampledError
from warmturn_server.engine.scheduler import Batch, BatchLimits, Scheduler, check_fits
from warmturn_server.engine.speculation import Proposer
from warmturn_server.errors import Reason, RequestError
from warmturn_server.kv_cache.manager import CacheManager
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.kv_cache.transfers import Restorer
from warmturn_server.runtime.batch import Collect, ScheduledTokens, StepOutput
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.runner import Runner
from warmturn_server.telemetry.engine_stats import EngineLoad, EngineStats

log = logging.getLogger(__name__)

Result = TypeVar("Result")
OnEnd = Callable[[RequestError | None], None]

# After this many failed runs in a row, a trivial run tells whether the device is at fault.
_FAILURES_BEFORE_PROBE = 3
_NO_OUTPUT = StepOutput()


@dataclass
class _Step:
    """A launched batch."""

    batch: Batch  # a request leaves it when it takes its output, or is taken back
    launched: Batch  # those that have tokens, in the order of the outputs
    contest: Contest
    collect: Collect | None = None
    outputs: dict[Request, StepOutput] | None = None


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
        proposers: Sequence[Proposer] = (),
    ) -> None:
        """`num_token_ids` is the vocabulary size without the rows that only pad the model's head.

        Each of the `proposers` may draft for the replies that those before it have left.
        """
        self._runner = runner
        self._proposers = proposers
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._on_end: dict[Request, OnEnd] = {}
        self._wake_callers: Callable[[], None] = lambda: None
        self._last_step: _Step | None = None
        self._last_run_ended_at = 0.0  # 0 if the last step ran nothing
        self._step_seconds = 0.0  # of the latest that was collected
        self._num_failed_runs = 0
        self._stopping = False
        self.limits = limits
        self.capacity = runner.capacity
        self.output_widths = runner.output_widths
        self.snapshot_format = SnapshotFormat.of(runner)
        self.stats = EngineStats()
        self.tiers = tiers or Tiers()
        self.caches = CacheManager(runner, self.tiers, self.call)
        self._cache_owners: Sequence[CacheManager | Proposer] = self.caches, *proposers
        self.scheduler = Scheduler(self.caches, limits, runner.max_length, self.stats, runner.sees_whole_images)
        self._restorer = Restorer(runner, self.tiers, self.caches.saved_key, self.caches.note_saved, self._wake)
        self._parts = EngineParts(runner, self.caches, self.stats, num_token_ids, self._wake)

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

    def trim(self, cache_key: Hashable, keep: Prompt | None = None) -> None:
        """Cuts an idle cache back to its common prefix with `keep`, and deletes its saved copies."""
        for owner in self._cache_owners:
            self._inbox.put(partial(owner.trim, cache_key, keep or Prompt()))

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """Tells an idle cache that the store holds the text of a prompt. See `CacheManager.commit`."""
        for owner in self._cache_owners:
            self._inbox.put(partial(owner.commit, cache_key, stored, new_key))

    def release(self, cache_key: Hashable) -> None:
        """Stops keeping a cache on the device for its `commit`, as is done once a request that awaits one succeeds."""
        self._inbox.put(partial(self.caches.release, cache_key))

    def stop(self) -> None:
        """Makes `run` return after the current step."""
        self._inbox.put(partial(setattr, self, "_stopping", True))

    def run(self, wake_callers: Callable[[], None], turns: DeviceTurns | None = None) -> None:
        """Steps until stopped, sleeping while there is nothing to do. Saves the caches to disk at the end.

        `wake_callers` tells the event loop about new tokens. It is called as this thread is about to wait for the
        model, so that sending them competes with nothing for the GIL. `turns` are those of a device that is shared.
        """
        self._wake_callers = wake_callers
        while not self._stopping:
            with turns.hold(self) if turns else nullcontext():
                self.stats.busy_since = started_at = time.monotonic()
                run_seconds, is_busy = self._run_seconds, self.step()
                self.stats.add_step(time.monotonic() - started_at, self._run_seconds - run_seconds)
            if turns or not (self.scheduler.running and self._last_step):  # no wait for the model may come soon
                wake_callers()
            if not is_busy and not self._stopping:
                self._inbox.get()()
        wake_callers()
        for request in list(self.scheduler.running):
            self._remove(request)
        self.caches.save_all()

    def step(self) -> bool:
        """Launches a batch. Returns False if only a message can bring more work.

        On a GPU, the last step is still running then, and this one mostly stays in flight until the next is launched.
        """
        while not self._inbox.empty():
            self._inbox.get()()
        batch = self.scheduler.schedule()
        if not self._runner.is_asynchronous:
            self._wake_callers()
        for proposer in self._proposers:
            room = self.scheduler.room_for_drafts(batch)
            self.scheduler.add_drafts(batch, proposer.propose(batch, room, self.scheduler.running))
        last, self._last_step = self._last_step, self._launch(batch) if batch else None
        if last:
            self._take_outputs(last, list(last.batch))
            self.scheduler.in_flight.popleft()
        if self._last_step and self._runner.is_asynchronous:
            self._sample(self._last_step)
        is_moving = self._restorer.advance(self.scheduler.running.items(), self.scheduler.prefill_budget.token_seconds)
        is_moving |= self.caches.save_ahead()
        if not (step := self._last_step):
            self._last_run_ended_at = 0
        else:
            runs_ahead = self._runner.is_asynchronous and not any(own.needs_tokens for own in self._proposers)
            due = [
                own
                for own, part in batch.items()
                if not (runs_ahead and part.token_ids and own.may_stay_in_flight(part))
            ]
            if due:
                self._take_outputs(step, due)
        return bool(is_moving or step or last)

    @property
    def _run_seconds(self) -> float:
        return self._runner.run_seconds + sum([proposer.run_seconds for proposer in self._proposers])

    def _launch(self, batch: Batch) -> _Step:
        step = _Step(batch, {own: part for own, part in batch.items() if part.token_ids}, self.scheduler.contest)
        self.scheduler.in_flight.append(batch)
        try:
            step.collect = self._runner.launch(list(step.launched.values())) if step.launched else None
        except Exception as error:
            step.collect = partial(_raise, error)  # so that the step before is taken first
        for request, scheduled in step.launched.items():
            scheduled.cache.num_in_flight += len(scheduled.token_ids)
            request.num_in_flight += scheduled.sampling is not None
        return step

    def _sample(self, step: _Step) -> None:
        """Has a GPU sample the step that it is running. Grammars' masks get up to half of that time to be ready."""
        parts = {request: scheduled for request, scheduled in step.batch.items() if scheduled.sampling}
        deadline = time.monotonic() + self._step_seconds / 2
        while masks := [mask for request, scheduled in parts.items() if (mask := request.awaited_mask(scheduled))]:
            self._wake_callers()
            if wait(masks, deadline - time.monotonic()).not_done:
                break
        for request, scheduled in parts.items():
            try:
                request.prepare_sampling(scheduled)
            except Exception as error:
                self._end(request, error)
        self._runner.sample()

    def _take_outputs(self, step: _Step, requests: Sequence[Request]) -> None:
        """Waits for a step, and gives some of its requests their outputs."""
        if step.outputs is None:
            step.outputs = self._collect(step)
        for request in requests:
            if scheduled := step.batch.pop(request, None):
                try:
                    self._take_output(request, scheduled, step.outputs.get(request, _NO_OUTPUT))
                except Exception as error:
                    self._end(request, error)

    def _take_output(self, request: Request, scheduled: ScheduledTokens, output: StepOutput) -> None:
        cache, start = scheduled.cache, len(scheduled.cache.token_ids)
        cache.token_ids += request.token_ids[start : start + len(scheduled.token_ids) - scheduled.num_draft_tokens]
        cache.num_in_flight -= len(scheduled.token_ids)
        request.num_in_flight -= scheduled.sampling is not None
        try:
            request.take(self._parts, scheduled, output)
        except UnsampledError:
            self.scheduler.take_back(request)
            self.caches.rewind(cache, len(request.token_ids) - 1)
        if request.is_done and not cache.num_in_flight:
            self._end(request)

    def _collect(self, step: _Step) -> dict[Request, StepOutput]:
        """Waits for a step. If it has failed, its requests repeat it one by one, so that only the faulty ones end."""
        if self._runner.is_asynchronous:
            self._wake_callers()
        if not step.collect:
            self._last_run_ended_at = 0
            return {}
        try:
            outputs, seconds = step.collect()
        except Exception as error:
            for request in [request for request in step.launched if request in step.batch]:
                self.scheduler.take_back(request, is_suspect=True)
                if len(step.launched) == 1:
                    self._end(request, error)
                    self._note_failed_run()
            return {}
        self._num_failed_runs, self.stats.is_device_lost, self._step_seconds = 0, False, seconds
        self._record_run(step, seconds)
        return dict(zip(step.launched, outputs, strict=True))

    def _wake(self, request: Request | None = None) -> None:
        self._inbox.put(partial(self._proceed, request))

    def _proceed(self, request: Request | None) -> None:
        if request and (cache := self.scheduler.running.get(request)):
            try:
                if request.images:
                    request.images.collect()
                request.proceed(self._parts, cache)
                if request.is_done and not cache.num_in_flight:
                    self._end(request)
            except Exception as error:
                self._end(request, error)

    def _record_run(self, step: _Step, seconds: float) -> None:
        counts = [len(scheduled.token_ids) - scheduled.num_draft_tokens for scheduled in step.launched.values()]
        for request, count in zip(step.launched, counts, strict=True):
            self.stats.tokens_by_tenant[request.tenant] += count
        self.stats.batch_sizes.observe(len(counts))
        self.stats.run_seconds.observe(seconds)
        for proposer in self._proposers:
            proposer.observe_step(step.launched.values(), seconds)
        rows, now = (counts.count(1), sum(counts) - counts.count(1)), time.monotonic()
        self.scheduler.prefill_budget.observe(*rows, seconds)
        # A reply also waits for what happens between two runs.
        waited = now - self._last_run_ended_at if self._last_run_ended_at else seconds
        self.scheduler.time_share.observe(*rows, waited, step.contest)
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
        if request.images:
            request.images.wake = partial(self._wake, request)
        try:
            check_fits(len(request.token_ids), self.capacity)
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
            if not request.is_done:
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
        for owner in self._cache_owners:
            owner.trim(query.key, Prompt())  # it may hold what caused the fault
        on_end(RequestError(Reason.INTERNAL, f"the model failed on this request: {error!s:.500}"))

    def _remove(self, request: Request) -> None:
        self._on_end.pop(request, None)
        self.scheduler.remove(request)
        for proposer in self._proposers:
            proposer.release(request)

    def load(self) -> EngineLoad:
        """Returns its requests and KV memory at this moment. Any thread may call it."""
        scheduler, caches, tiers = self.scheduler, self.caches, self.tiers.all
        absent = {"host": 0, "disk": 0}
        return EngineLoad(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + len(scheduler.waiting_for_prefix) + len(scheduler.paused),
            kv_used_bytes={"device": caches.used_bytes, **absent, **{own.source: own.size for own in tiers}},
            kv_budget_bytes={
                "device": self._runner.budget_bytes,
                **absent,
                **{own.source: own.budget for own in tiers},
            },
            num_evictions={
                "device": caches.num_evictions,
                **absent,
                **{own.source: own.num_evictions for own in tiers},
            },
            num_dropped_caches=caches.num_dropped + sum(tier.num_dropped for tier in tiers),
        )


def _raise(error: Exception) -> NoReturn:
    raise error

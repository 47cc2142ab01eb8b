"""A thread pool that is fair between tenants, and whose work can be stopped."""

import asyncio
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from warmturn_server.util.host_time import BULK_SECONDS, host_time

Result = TypeVar("Result")

# Whom the current task works for. The server's own upkeep is the empty name.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")

_USAGE_HALF_LIFE_SECONDS = 1
BACKGROUND_NICENESS = 15
_running = threading.local()


@dataclass(eq=False)
class _Job:
    tenant: str
    work: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)
    abandoned: threading.Event = field(default_factory=threading.Event)


class FairPool:
    """Runs each tenant's jobs in order, and next the tenant that has lately used the least time.

    No tenant gets more than half of the threads, so that one with long jobs does not make the others wait.
    """

    def __init__(self, num_threads: int, name: str, *, is_background: bool = False) -> None:
        """Background threads get a core only when the model and the event loop leave one."""
        self._threads = ThreadPoolExecutor(num_threads, name, _lower_priority if is_background else None)
        self._num_threads = num_threads
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Job]] = {}
        self._num_running: Counter[str] = Counter()
        self._usage: dict[str, tuple[float, float]] = {}  # seconds, and when they were counted

    def submit(self, tenant: str, work: Callable[[], Result]) -> Future[Result]:
        """Queues work from any thread."""
        return self._enqueue(_Job(tenant, work)).future

    async def run(self, work: Callable[[], Result], *, always: bool = False) -> Result:
        """Runs work for the current tenant.

        A cancellation drops work that has not started, unless it must `always` run. It stops running work at its next
        `checkpoint`, and waits for that: the call stays open, and counts against its quotas, while its work goes on.
        """
        job = self._enqueue(_Job(current_tenant.get(), work))
        future, cancellation = asyncio.wrap_future(job.future), None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
                if not always:
                    job.abandoned.set()
                    self._drop(job)
        if cancellation:
            if not future.cancelled():
                future.exception()  # or it is logged as never seen
            raise cancellation
        result: Result = future.result()
        return result

    def close(self) -> None:
        """Waits for the jobs that have started."""
        with self._lock:
            self._queues.clear()
        self._threads.shutdown()

    def _enqueue(self, job: _Job) -> _Job:
        with self._lock:
            self._queues.setdefault(job.tenant, deque()).append(job)
            if first := self._take() if self._num_running.total() < self._num_threads else None:
                self._threads.submit(self._work_from, first)
        return job

    def _drop(self, job: _Job) -> None:
        with self._lock:
            if job in (queue := self._queues.get(job.tenant, deque())):
                queue.remove(job)
                job.future.cancel()

    def _take(self) -> _Job | None:
        most = max(1, self._num_threads // 2)
        tenants = [tenant for tenant, queue in self._queues.items() if queue and self._num_running[tenant] < most]
        if not tenants:
            return None
        self._num_running[tenant := min(tenants, key=self._recent_seconds)] += 1
        return self._queues[tenant].popleft()

    def _recent_seconds(self, tenant: str) -> float:
        seconds, counted_at = self._usage.get(tenant, (0, 0))
        return float(seconds * 0.5 ** ((time.monotonic() - counted_at) / _USAGE_HALF_LIFE_SECONDS))

    def _work_from(self, job: _Job | None) -> None:
        while job:
            started_at, cpu_before, _running.abandoned = time.monotonic(), time.thread_time(), job.abandoned
            _running.tenant = job.tenant
            try:
                job.future.set_result(job.work())
            except BaseException as error:
                job.future.set_exception(error)
            if (cpu_seconds := time.thread_time() - cpu_before) > BULK_SECONDS:
                host_time.charge(job.tenant, cpu_seconds)
            with self._lock:
                now = time.monotonic()
                self._usage[job.tenant] = self._recent_seconds(job.tenant) + now - started_at, now
                self._num_running[job.tenant] -= 1
                job = self._take()


async def pace_bulk_work() -> None:
    """Waits while the current tenant's bulk work has had its share of the host. Call it before each slice."""
    await host_time.wait(current_tenant.get())


def running_tenant() -> str:
    """Returns the tenant whose job is running on this thread."""
    return getattr(_running, "tenant", "")


def checkpoint() -> None:
    """Raises if the job on this thread has been cancelled. Long work calls it between its slices."""
    if (abandoned := getattr(_running, "abandoned", None)) and abandoned.is_set():
        raise CancelledError


def _lower_priority() -> None:
    with suppress(OSError):  # only Linux has a priority for each thread
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), BACKGROUND_NICENESS)

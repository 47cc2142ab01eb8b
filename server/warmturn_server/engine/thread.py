"""Runs the engine on its own thread, and is the event loop's only way to reach it."""

import asyncio
import ctypes
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from warmturn_server.engine.device_turns import DeviceTurns
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.request import Request
from warmturn_server.errors import RequestError
from warmturn_server.telemetry.engine_stats import EngineStats

# Unlike os.write it keeps the GIL, which the woken loop would take and hold while the model stood idle.
_write_holding_gil = ctypes.PyDLL(None).write
_write_holding_gil.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
# Sending an event costs the server and its client 0.3 ms, however many tokens it has.
_PACED_PER_SECOND = 1000
_LEAST_PACED_PER_STEP = 8
# A cache waits this long on the device for its commit, which a slow reader or store may hold up.
_COMMIT_SECONDS = 1


class EngineThread:
    """Starts the engine, and offers those of its methods and facts that are safe to use from the event loop."""

    def __init__(
        self, engine: Engine, thread: ThreadPoolExecutor | None = None, turns: DeviceTurns | None = None
    ) -> None:
        """Call it on the running event loop. `thread` is for a runner that must stay on the one that warmed it up."""
        self._engine = engine
        self.finish, self.trim, self.stop = engine.finish, engine.trim, engine.stop
        self.pause, self.resume, self.commit = engine.pause, engine.resume, engine.commit
        self.call = engine.call
        self.capacity, self.limits, self.tiers = engine.capacity, engine.limits, engine.tiers
        self.output_widths, self.snapshot_format = engine.output_widths, engine.snapshot_format
        self._loop = asyncio.get_running_loop()
        self._callbacks: deque[Callable[[], None]] = deque()
        self._paced: deque[Callable[[], None]] = deque()
        self._paced_at, self._num_left_waiting = 0.0, 0
        self._wakeup_read, self._wakeup_write = os.pipe()
        os.set_blocking(self._wakeup_write, False)  # a full pipe will wake the loop anyway
        self._loop.add_reader(self._wakeup_read, self._run_callbacks)
        thread = thread or ThreadPoolExecutor(1, "engine")
        self.ended = self._loop.run_in_executor(thread, engine.run, self._wake_loop, turns)
        self.ended.add_done_callback(self._close_pipe)

    async def run(self, request: Request) -> None:
        """Submits a request and waits for its end, raising its error. Cancelling this cancels the request."""
        ended, errors = asyncio.Event(), list[RequestError | None]()

        def on_end(error: RequestError | None) -> None:
            errors.append(error)
            self.call_soon(ended.set)

        self._engine.submit(request, on_end)
        try:
            await ended.wait()
        finally:
            if not errors:
                self._engine.cancel(request)
            if request.cache_query.awaits_commit:
                self._loop.call_later(_COMMIT_SECONDS, self._engine.release, request.cache_query.key)
        if errors[0]:
            raise errors[0]

    async def cache_keys(self) -> set[Hashable]:
        """Returns the keys of the idle caches in every tier."""
        engine = self._engine
        return await asyncio.wrap_future(engine.call(lambda: {*engine.caches.idle, *engine.tiers.keys()}))

    def may_restore(self, cache_key: Hashable) -> bool:
        """Returns whether a lower tier may have more of a cache than the device."""
        tiers = self._engine.tiers
        return bool(tiers.shared) or (cache_key not in self._engine.caches.idle and cache_key in tiers)

    def call_soon(self, callback: Callable[[], None]) -> None:
        """From the engine thread, has the event loop run `callback`. One wake-up serves all of a step's callbacks."""
        self._callbacks.append(callback)

    def call_paced(self, callback: Callable[[], None]) -> None:
        """Like `call_soon`, but beyond a fixed rate the callbacks wait, in order, for later steps."""
        self._paced.append(callback)

    @property
    def is_behind(self) -> bool:
        """Whether the last step left paced callbacks waiting."""
        return self._num_left_waiting > 0

    def report(self) -> EngineStats:
        """Returns a copy of the engine's stats, with its present load."""
        stats = self._engine.stats
        tokens = Counter(dict.copy(stats.tokens_by_tenant))  # in one step, since the engine may add a tenant
        return replace(stats, tokens_by_tenant=tokens, load=self._engine.load(), reported_at=time.monotonic())

    def _wake_loop(self) -> None:
        then, self._paced_at = self._paced_at, time.monotonic()
        allowed = max(_LEAST_PACED_PER_STEP, int((self._paced_at - then) * _PACED_PER_SECOND))
        self._callbacks += [self._paced.popleft() for _ in range(min(allowed, len(self._paced)))]
        self._num_left_waiting = len(self._paced)
        if self._callbacks:
            _write_holding_gil(self._wakeup_write, b"!", 1)

    def _run_callbacks(self) -> None:
        os.read(self._wakeup_read, 4096)
        while self._callbacks:
            self._callbacks.popleft()()

    def _close_pipe(self, ended: asyncio.Future[None]) -> None:
        if not ended.cancelled():  # or else the thread may still write to it
            self._loop.remove_reader(self._wakeup_read)
            os.close(self._wakeup_read)
            os.close(self._wakeup_write)

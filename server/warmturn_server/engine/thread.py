"""Runs the engine on its own thread, beside an asyncio loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from warmturn_server.engine.engine import Engine


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        """Call it on the running loop."""
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Callable[[], None]] = []
        self.ended = self._loop.run_in_executor(ThreadPoolExecutor(1, "engine"), engine.run, self._deliver)

    def post(self, callback: Callable[[], None]) -> None:
        """For listeners: runs `callback` on the loop after this step. One wake-up a step keeps the GIL calm."""
        self._outbox.append(callback)

    async def stop(self) -> None:
        """Raises whatever killed the engine, if something did."""
        self.engine.stop()
        await self.ended

    def _deliver(self) -> None:
        if self._outbox:
            callbacks, self._outbox = self._outbox, []
            self._loop.call_soon_threadsafe(_call_all, callbacks)


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()

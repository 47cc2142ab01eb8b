"""Runs the engine on its own thread, beside an asyncio loop."""

import asyncio
import ctypes
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from warmturn_server.engine.engine import Engine

# Unlike os.write it keeps the GIL, which the woken loop would take and hold while the model stood idle.
_write_holding_gil = ctypes.PyDLL(None).write
_write_holding_gil.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        """Call it on the running loop."""
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Callable[[], None]] = []
        self._delivered: deque[Callable[[], None]] = deque()
        self._bell, self._bell_pull = os.pipe()
        os.set_blocking(self._bell_pull, False)  # a full pipe will wake the loop anyway
        self._loop.add_reader(self._bell, self._answer_bell)
        self.ended = self._loop.run_in_executor(ThreadPoolExecutor(1, "engine"), engine.run, self._deliver)
        self.ended.add_done_callback(self._close_bell)

    def post(self, callback: Callable[[], None]) -> None:
        """For listeners: runs `callback` on the loop after this step, with one wake-up for them all."""
        self._outbox.append(callback)

    async def stop(self) -> None:
        """Raises whatever killed the engine, if something did."""
        self.engine.stop()
        await self.ended

    def _deliver(self) -> None:
        if self._outbox:
            self._delivered += self._outbox
            self._outbox.clear()
            _write_holding_gil(self._bell_pull, b"!", 1)

    def _answer_bell(self) -> None:
        os.read(self._bell, 4096)
        while self._delivered:
            self._delivered.popleft()()

    def _close_bell(self, ended: asyncio.Future[None]) -> None:
        if not ended.cancelled():  # or else the thread may still ring it
            self._loop.remove_reader(self._bell)
            os.close(self._bell)
            os.close(self._bell_pull)

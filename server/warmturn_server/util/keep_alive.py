"""Keeps a stream from falling silent, which proxies and clients take for a dead server."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

KEEP_ALIVE_SECONDS = 5


class KeepAlive:
    """Calls `send` whenever nothing has been written for a while. A stream that keeps writing costs one timer."""

    def __init__(self, send: Callable[[], Awaitable[None]]) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        self._written_at = time.monotonic()
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._check)
        self._sending: asyncio.Task[None] | None = None

    async def before_write(self) -> None:
        """Notes that the stream is about to write, and waits for a keep-alive that is under way."""
        self._written_at = time.monotonic()
        if self._sending and not self._sending.done() and self._sending is not asyncio.current_task():
            await asyncio.wait([self._sending])

    def close(self) -> None:
        """Sends no more."""
        self._timer.cancel()

    def _check(self) -> None:
        if (left := self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()) <= 0 and (
            not self._sending or self._sending.done()
        ):
            self._sending = asyncio.create_task(self._send_quietly())
        self._timer = self._loop.call_later(left if left > 0 else KEEP_ALIVE_SECONDS, self._check)

    async def _send_quietly(self) -> None:
        with suppress(Exception):  # the stream's own next write meets the same failure
            await self._send()

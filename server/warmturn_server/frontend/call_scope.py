"""Tells when a server that is stopping has no call left to finish."""

import asyncio
from typing import Any

# For requests that were on their way, and for peers to hang up by themselves.
QUIET_SECONDS = 1


class OpenCalls:
    """gRPC's own graceful stop waits for every connection to close, and so for all of its grace period when a peer
    leaves a ping unanswered, or when gRPC loses a call that arrives just as the stop begins.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def add_current(self) -> None:
        """A call's task outlives its handler, until the response and the status are sent."""
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def drained(self) -> None:
        while True:
            if self._tasks:
                await asyncio.wait(self._tasks)
            await asyncio.sleep(QUIET_SECONDS)
            if not self._tasks:
                return

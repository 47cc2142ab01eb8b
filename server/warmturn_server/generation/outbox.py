"""Sends a turn's events from a task of their own, so that a stopped turn can commit without its reader."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmturn_server.generation.events import Event, Send


class Outbox:
    def __init__(self) -> None:
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()  # bounded by the context
        self._emptied = asyncio.Event()

    async def send(self, event: Event) -> None:
        self._events.put_nowait(event)

    async def close(self, stop: asyncio.Event) -> None:
        """Waits until the client has room for every event, or `stop` is set."""
        self._events.put_nowait(None)
        waits = [asyncio.create_task(event.wait()) for event in (self._emptied, stop)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def _forward(self, send: Send) -> None:
        while (event := await self._events.get()) is not None:
            await send(event)
        self._emptied.set()


@asynccontextmanager
async def open_outbox(send: Send) -> AsyncIterator[Outbox]:
    """A failure to send ends the block. The block must close the outbox, and its end waits for the events."""
    outbox = Outbox()
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(outbox._forward(send))
            yield outbox
    except ExceptionGroup as group:
        raise group.exceptions[0] from None

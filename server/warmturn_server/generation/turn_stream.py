"""The one queue that carries a reply's events from the engine thread to its caller."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import RequestError
from warmturn_server.generation.events import Event, Send


class TurnStream:
    """Holds events until a task of its own has sent them, so that a slow reader holds up neither engine nor commit.

    The queue needs no limit, since a reply cannot be longer than the model's context.
    """

    def __init__(self, engine: EngineThread) -> None:
        self._engine = engine
        self._events: deque[Event | None] = deque()  # None is the end
        self._has_events = asyncio.Event()
        self._all_sent = asyncio.Event()

    def put(self, event: Event) -> None:
        """Queues an event. Call it on the engine thread."""
        self._events.append(event)
        self._engine.call_soon(self._has_events.set)

    async def flush(self, stop: asyncio.Event) -> None:
        """Ends the stream, and waits until the client has had room for every event or `stop` is set."""
        self._close()
        waits = [asyncio.create_task(event.wait()) for event in (self._all_sent, stop)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    def _close(self) -> None:
        self._events.append(None)
        self._has_events.set()

    async def _send_all(self, send: Send) -> None:
        while True:
            while not self._events:
                self._has_events.clear()
                await self._has_events.wait()
            if (event := self._events.popleft()) is None:
                break
            await send(event)
        self._all_sent.set()


@asynccontextmanager
async def open_stream(engine: EngineThread, send: Send) -> AsyncIterator[TurnStream]:
    """Sends the stream's events while the block runs, and the rest before it returns or raises a `RequestError`.

    A failure to send cancels the block.
    """
    stream, failure = TurnStream(engine), None
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(stream._send_all(send))
            try:
                yield stream
            except RequestError as error:
                failure = error
            stream._close()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    if failure:
        raise failure

"""The one queue that carries a reply's events from the engine to its caller."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain, zip_longest
from typing import Protocol

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.errors import RequestError
from warmturn_server.generation.events import Event, Send, Token

_MAX_TOKENS_PER_EVENT = 64
_MAX_UNSENT_EVENTS = 256


class EventSink(Protocol):
    """Takes a reply's events from the engine."""

    pause: Callable[[bool], None]  # takes the reply out of the batch, or lets it go on. The engine's client sets it

    def put(self, by_token: Sequence[Sequence[Event]], *, is_crowded: bool) -> None:
        """Takes the events of some tokens. `is_crowded` means that all streams together have too many to send."""


class TurnStream:
    """Holds events until a task of its own has sent them, so that a slow reader holds up neither engine nor commit.

    When the reader falls far behind, the request is paused until it has caught up.
    """

    pause: Callable[[bool], None]

    def __init__(self) -> None:
        self._events: deque[Event | None] = deque()  # None is the end
        self._has_events = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._is_crowded = self._is_sending = self._is_paused = False

    def put(self, by_token: Sequence[Sequence[Event]], *, is_crowded: bool) -> None:
        """Queues the events of some tokens."""
        self._events += chain.from_iterable(by_token)
        self._is_crowded |= is_crowded
        self._has_events.set()
        if self._is_sending and not self._is_paused and len(self._events) > _MAX_UNSENT_EVENTS:
            self._is_paused = True
            self.pause(True)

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
        while await self._has_events.wait():
            self._has_events.clear()
            self._is_sending = True
            # Events that come meanwhile wait for their own wake-up, or a busy loop would never catch up.
            events = [self._events.popleft() for _ in range(len(self._events))]
            # While the server and the reader keep up, each token has its own event.
            for event in merged(events) if self._is_crowded or len(events) > _MAX_TOKENS_PER_EVENT else events:
                if event is None:
                    self._all_sent.set()
                    return
                await send(event)
            self._is_sending = False
            if self._is_paused and len(self._events) <= _MAX_UNSENT_EVENTS:
                self._is_paused = False
                self.pause(False)


def merged(events: Sequence[Event | None]) -> Iterator[Event | None]:
    """Joins neighbouring token events. Sending costs about the same for one token as for many."""
    text, ids, logprobs = "", list[int](), list[Logprobs]()
    for event, following in zip_longest(events, events[1:]):
        if not isinstance(event, Token):
            yield event
            continue
        text += event.text
        ids += event.ids
        logprobs += event.logprobs
        if len(ids) >= _MAX_TOKENS_PER_EVENT or not isinstance(following, Token):
            yield Token(text, tuple(ids), tuple(logprobs))
            text, ids, logprobs = "", [], []


@asynccontextmanager
async def open_stream(send: Send) -> AsyncIterator[TurnStream]:
    """Sends the stream's events while the block runs, and the rest before it returns or raises a `RequestError`.

    A failure to send cancels the block.
    """
    stream, failure = TurnStream(), None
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

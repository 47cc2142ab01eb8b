"""A streamed reply, for the blocking and the asyncio client. A retry goes on where the broken stream stopped."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

import grpc

from warmturn import _responses, errors
from warmturn._link import Attempts
from warmturn.types import Event, Finish, Reasoning, Reply, Token, ToolCall, ToolCallDelta

Part = TypeVar("Part", str, tuple[Any, ...])


class _DiffersError(Exception):
    pass


class _Repeat:
    """What the caller already has, which a new attempt must say again before it adds anything."""

    def __init__(self, events: Sequence[Event]) -> None:
        tokens = [event for event in events if isinstance(event, Token)]
        self._text, self._ids = _text(tokens, Token), tuple(i for token in tokens for i in token.ids)
        self._reasoning, self._calls = _text(events, Reasoning), tuple(e for e in events if isinstance(e, ToolCall))
        self._arguments = "".join(event.arguments for event in events if isinstance(event, ToolCallDelta))
        self.heard: list[Event] = []

    @property
    def is_done(self) -> bool:
        return not (self._text or self._ids or self._reasoning or self._calls)

    def news_in(self, event: Event) -> Event | None:
        self.heard.append(event)
        if isinstance(event, Token):
            self._text, text = _cancel_out(self._text, event.text)
            self._ids, ids = _cancel_out(self._ids, event.ids)
            return Token(text, ids, event.logprobs[len(event.ids) - len(ids) :]) if text or ids else None
        if isinstance(event, Reasoning):
            self._reasoning, text = _cancel_out(self._reasoning, event.text)
            return Reasoning(text) if text else None
        if isinstance(event, ToolCallDelta):
            self._arguments, text = _cancel_out(self._arguments, event.arguments)
            return event if text == event.arguments else ToolCallDelta(text) if text else None
        self._arguments = self._arguments if self._calls else ""  # a committed turn is replayed with whole calls
        self._calls, calls = _cancel_out(self._calls, (event,))
        return event if calls else None


class _TurnState:
    """What a turn has received so far, over all of its attempts."""

    def __init__(
        self,
        start: Callable[..., Any],
        attempts: Attempts,
        request_id: str = "",
        skip_none: Callable[[], None] | None = None,
    ) -> None:
        """`start` makes an attempt, given gRPC's call options. `skip_none` has later ones start at the first token."""
        self._start = start
        self._skip_none = skip_none
        self._attempts = attempts
        self._events: list[Event] = []
        self._unread: deque[Event] = deque()
        self._repeat: _Repeat | None = None
        self._is_watched = False  # the caller has been handed an event
        self._most_events = 0  # an attempt that gets no further than an earlier one is no progress
        self._cancelled = False
        self.request_id = request_id  # empty without a session
        self.finish: Finish | None = None  # set once the turn is committed
        self._call = start(**attempts.options())

    @property
    def text(self) -> str:
        return _text(self._events, Token)

    @property
    def reasoning(self) -> str:
        return _text(self._events, Reasoning)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(event for event in self._events if isinstance(event, ToolCall))

    def cancel(self) -> None:
        """Drops the reply. Unless the server had already finished it, the session stays as it was.

        A detached turn goes on: `Session.cancel_turn` stops that.
        """
        self._cancelled = True
        self._call.cancel()

    def _receive(self, response: Any) -> None:
        """Takes a response of Generate, Chat or Complete, or None for the end of the stream."""
        if response is None:
            raise errors.UnavailableError("the stream ended before the turn finished", grpc.StatusCode.UNAVAILABLE)
        event, repeat = _responses.event(response), self._repeat
        try:
            if isinstance(event, Finish):
                self.finish = event
                if repeat and not repeat.is_done:
                    raise _DiffersError
            elif event and (news := repeat.news_in(event) if repeat else event):
                self._unread.append(news)
                if (count := len(self._events) + len(self._unread)) > self._most_events:
                    self._most_events = count
                    self._attempts.note_progress()
        except _DiffersError:
            assert repeat is not None
            self._events, self._unread, self._repeat, self._is_watched = [], deque(repeat.heard), None, False
            message = "the stream broke, and its retry gives another reply: discard what you have read, and read on"
            raise errors.ReplyRestartedError(message, grpc.StatusCode.ABORTED) from None

    def _delay_after(self, error: errors.WarmturnError) -> float:
        if isinstance(error, errors.ReplyRestartedError):
            if error.metadata:  # it is the server's, and has ended the call
                is_misled = self._is_watched or self._skip_none is not None
                if self._skip_none:
                    self._skip_none()
                self._skip_none, self._is_watched = None, False
                if not is_misled:
                    return 0
                self._try_again()
            raise error
        return 0 if self._cancelled else self._attempts.delay_after(error)

    def _try_again(self) -> None:
        if not self._cancelled:
            self._events = self._events if self._is_watched else []
            self._repeat = _Repeat(self._events) if self._events else None
            self._call = self._start(**self._attempts.options())
        if self._cancelled:  # another thread may have just done so
            self._call.cancel()

    @property
    def _needs_response(self) -> bool:
        return not (self._unread or self.finish or self._cancelled)

    @property
    def _awaits_status(self) -> bool:
        """Whether the call's end is still unread. Dropped now, it could count against the next call's quota."""
        return bool(self.finish) and not (self._unread or self._call.done())

    def _hand_out(self, *, is_watched: bool) -> Event | None:
        if not self._unread:
            self._require_finish()
            return None
        self._is_watched |= is_watched
        self._events.append(event := self._unread.popleft())
        return event

    def _require_finish(self) -> Finish:
        if not self.finish:
            raise errors.CancelledError("the turn was cancelled", grpc.StatusCode.CANCELLED)
        return self.finish

    def _reply(self) -> Reply:
        tokens = [event for event in self._events if isinstance(event, Token)]
        ids = tuple(token_id for token in tokens for token_id in token.ids)
        logprobs = tuple(step for token in tokens for step in token.logprobs)
        return Reply(self.text, ids, self._require_finish(), self.tool_calls, self.reasoning, logprobs)


class Turn(_TurnState):
    """An iterator over a reply's tokens. Leaving its `with` block early, or dropping it, cancels it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        return next(event for event in iter(self._next_event, None) if isinstance(event, Token))

    def events(self, *, call_deltas: bool = False) -> Iterator[Event]:
        """Yields reasoning and tool calls as well as tokens. `call_deltas` adds the pieces of unfinished calls."""
        return (own for own in iter(self._next_event, None) if call_deltas or not isinstance(own, ToolCallDelta))

    def result(self) -> Reply:
        """Reads the rest of the reply, and returns all of it."""
        while self._next_event(is_watched=False):
            pass
        return self._reply()

    def _next_event(self, *, is_watched: bool = True) -> Event | None:
        while self._needs_response:
            try:
                with _responses.translating_errors():
                    response = next(self._call, None)
                self._receive(response)
            except errors.WarmturnError as error:
                time.sleep(self._delay_after(error))
                self._try_again()
        if self._awaits_status:
            with suppress(grpc.RpcError):
                next(self._call, None)
        return self._hand_out(is_watched=is_watched)


class AsyncTurn(_TurnState):
    """An async iterator over a reply's tokens. Leaving its `async with` block early, or dropping it, cancels it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # Unlike a blocking call, an asyncio one is kept alive by its own tasks.
        with suppress(RuntimeError, AttributeError):  # the event loop has closed, or the call never began
            self._call.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        while event := await self._next_event():
            if isinstance(event, Token):
                return event
        raise StopAsyncIteration

    async def events(self, *, call_deltas: bool = False) -> AsyncIterator[Event]:
        """Yields reasoning and tool calls as well as tokens. `call_deltas` adds the pieces of unfinished calls."""
        while event := await self._next_event():
            if call_deltas or not isinstance(event, ToolCallDelta):
                yield event

    async def result(self) -> Reply:
        """Reads the rest of the reply, and returns all of it."""
        while await self._next_event(is_watched=False):
            pass
        return self._reply()

    async def _next_event(self, *, is_watched: bool = True) -> Event | None:
        try:
            while self._needs_response:
                try:
                    with _responses.translating_errors():
                        response = await self._call.read()
                    self._receive(None if response is grpc.aio.EOF else response)
                except errors.WarmturnError as error:
                    await asyncio.sleep(self._delay_after(error))
                    self._try_again()
            if self._awaits_status:
                with suppress(grpc.RpcError):
                    await self._call.read()
        except asyncio.CancelledError:
            self.cancel()
            # gRPC raises this for a cancelled call too, which must not look like a cancelled task.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
        return self._hand_out(is_watched=is_watched)


def _text(events: Sequence[Event], kind: type[Token | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _cancel_out(owed: Part, given: Part) -> tuple[Part, Part]:
    count = min(len(owed), len(given))
    if owed[:count] != given[:count]:
        raise _DiffersError
    return owed[count:], given[count:]

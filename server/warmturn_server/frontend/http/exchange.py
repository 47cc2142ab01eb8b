"""Runs one HTTP request in the call scope: reads its body, and sends JSON, server-sent events or an error."""

import asyncio
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from warmturn_server.errors import RequestError
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.call_scope import clear_frames, identify, new_call
from warmturn_server.frontend.http import errors
from warmturn_server.frontend.http.connections import BODY_SECONDS, Connection
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.fields import FieldReader
from warmturn_server.frontend.http.json_body import JsonBody
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.generation.generator import Generator
from warmturn_server.models.files import Json
from warmturn_server.util.fair_pool import pace_bulk_work
from warmturn_server.util.keep_alive import KeepAlive
from warmturn_server.util.workers import SMALL_BYTES, off_loop_if_large

Result = TypeVar("Result")

_PIECE_BYTES = 64 << 10
_WRITE_COST_BYTES = 4 << 10  # a write takes about as long as copying and encoding this many
# The second keeps nginx from collecting the events.
_STREAM_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no", "cache-control": "no-store"}
_JSON_HEADERS = {"content-type": "application/json", "cache-control": "no-store"}
_ENCODER = msgspec.json.Encoder()


@dataclass(frozen=True)
class Endpoint:
    """A route. Its handler sends the whole response, or raises a `RequestError`."""

    method: str
    path: str
    name: str  # for metrics, logs and traces
    handler: Callable[["Exchange"], Awaitable[None]]
    is_quota_exempt: bool = False  # it never runs the model
    field_names: Mapping[str, str] = field(default_factory=dict)  # see `errors.describe`
    error_body: Callable[[Json, int], Json] = lambda error, status: {"error": error}  # from OpenAI's error object


class Exchange:
    """One request and its response. The status is sent with the first of the body, so errors before that are plain."""

    def __init__(self, endpoint: Endpoint, backend: Backend, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint, self._send = endpoint, send
        self.backend = backend
        self.request = Request(scope, receive)
        self.headers = dict(self.request.headers)
        self._call = new_call("openai", endpoint.name, self.headers)
        self._call.protocol = "http"
        self._tenant = Tenant("")
        self._body, self.body_size = bytearray(), 0
        self.model_name: str  # unset until the body is read, so that no route can take the default by mistake
        self._connection: Connection = scope["state"]["connection"]
        self._unsent: deque[memoryview] = deque()
        self._writing = asyncio.Lock()
        self._num_unsent_bytes = self._num_counted_bytes = self._cost_since_pause = 0
        self.has_started = self._has_ended = self._is_dropped = False
        self._keep_alive: KeepAlive | None = None
        self.fields, self.field_names = FieldReader(), dict(endpoint.field_names)
        # Makes the last event of a stream that fails, from the error's object, if that is not the usual body.
        self.failure_event: Callable[[Json], Json] | None = None

    @property
    def tenant(self) -> str:
        """The name of the caller's tenant."""
        return self._tenant.name

    @cached_property
    def generator(self) -> Generator:
        """The model that the body names."""
        return self.backend.models.generator(self.backend.models.from_http(self.model_name))

    def identify(self, session_id: str) -> None:
        """Adds a session's id to the call's log line and trace."""
        identify(self._call, self.headers, session_id, "")

    @property
    def is_repeatable(self) -> bool:
        """Whether a retry would get the same answer, so that the call may be refused even after its work."""
        return self._endpoint.is_quota_exempt and self._endpoint.method != "DELETE"

    def hold(self, size: int, *, may_refuse: bool = True) -> None:
        """Counts bytes against the tenant until the response has been sent, or refuses the call."""
        self.backend.scope.hold_bytes(size, may_refuse=may_refuse)

    async def load(
        self, read: Callable[[], Awaitable[Result]], size_of: Callable[[Result], int], least_cost: int = 0
    ) -> Result:
        """Returns a record that `read` gets from the store, and holds its bytes. It may be as large as a body.

        Its tenant is charged as for sending those bytes, or `least_cost` of them.
        """
        async with self.backend.record_reading.hold():
            await pace_bulk_work()
            self.hold(size := size_of(record := await read()))
        await self.backend.scope.pace_request(self._tenant, max(size, least_cost))
        return record

    async def read(self, translate: Callable[[Json], Result]) -> Result:
        """Parses the body, and returns what `translate` makes of it. A large one is read on a thread."""
        data, self._body, self.body_size = self._body, bytearray(), len(self._body)
        if data.startswith(BOM_UTF8):
            del data[: len(BOM_UTF8)]
        async with self.backend.body_decoding.hold() if len(data) > SMALL_BYTES else nullcontext():
            body = await off_loop_if_large(len(data), JsonBody, data, self.backend.limits)
            self.hold(body.memory)

            def decode() -> Result:
                fields = body.decode()
                self.model_name = name if isinstance(name := fields.get("model"), str) else ""
                return translate(fields)

            return await off_loop_if_large(len(data), decode)

    async def send_json(self, value: object, size: int = 0) -> None:
        """Sends the whole response. `size` estimates its bytes."""
        self._count_unsent(size)  # before it waits for a thread
        data = await off_loop_if_large(size, msgspec.json.encode, value)
        self._count_unsent(len(data))
        await self._start(200, {**_JSON_HEADERS, "content-length": str(len(data))})
        await self._end(data)

    async def send_json_in_parts(self, parts: Iterable[bytes]) -> None:
        """Sends a response that is encoded as it goes. The caller holds the bytes that it is made from."""
        await self._start(200, _JSON_HEADERS)
        for part in parts:
            await self._write(part)
        await self._end(b"")

    async def send_events(self, *events: Json, are_last: bool = False) -> None:
        """Sends server-sent events. One that has a `type` is named by it. Other streams end with [DONE]."""
        if self._keep_alive and (events or are_last):
            await self._keep_alive.before_write()
        if are_last:
            self._stop_keeping_alive()
        data = bytearray()
        for event in events:
            _encode_event(event, data)
            if len(data) >= _PIECE_BYTES:  # each event may repeat megabytes of the request
                await self._send_in_stream(data)
                data = bytearray()
        if are_last and not (events and "type" in events[-1]):
            data += b"data: [DONE]\n\n"
        await self._send_in_stream(data, is_last=are_last)

    def keep_alive(self, events: Callable[[], Sequence[Json]] = tuple) -> None:
        """From now on, breaks each silence of the stream with these events, or else with a comment."""

        async def send() -> None:
            if not self._writing.locked():  # or else the client is the slow one
                own = events()
                await (self.send_events(*own) if own else self._send_in_stream(bytearray(b": keep-alive\n\n")))

        self._stop_keeping_alive()
        self._keep_alive = KeepAlive(send)

    async def pace(self, size: int = 0) -> None:
        """Accounts for one step of the response that had `size` bytes, and now and then lets other calls run.

        A write waits only for a slow reader, so a replay or a large answer would otherwise hold the event loop.
        """
        self._cost_since_pause += size + _WRITE_COST_BYTES
        if (cost := self._cost_since_pause) >= _PIECE_BYTES:
            self._cost_since_pause = 0
            await asyncio.sleep(0)
            if self._endpoint.is_quota_exempt or size > _WRITE_COST_BYTES:  # the engine paces a running reply's tokens
                await self.backend.scope.pace_request(self._tenant, cost)

    async def serve(self, browsers: BrowserPolicy) -> None:
        """Runs the endpoint's handler, and cancels it if the connection drops."""
        task = asyncio.current_task()
        assert task is not None
        try:
            await self._run(browsers, task)
        except RequestError as error:
            clear_frames(error)
            await self._fail(error)
        except asyncio.CancelledError as error:
            clear_frames(error)
            if not self._is_dropped:
                raise
        finally:
            self._body = bytearray()
            self._stop_keeping_alive()

    def _stop_keeping_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.close()
        self._keep_alive = None

    async def _run(self, browsers: BrowserPolicy, task: asyncio.Task[Any]) -> None:
        scope, is_exempt = self.backend.scope, self._endpoint.is_quota_exempt
        with scope.open(self._call, self.headers) as self._tenant:
            self._connection.reading.tenant = self.tenant
            browsers.check(self.headers)
            with (
                scope.admit(self._tenant, is_quota_exempt=is_exempt),
                self._connection.serving(self.tenant, is_quota_exempt=is_exempt),
            ):
                await self._receive_body()
                watch = asyncio.create_task(self._cancel_if_dropped(task))
                try:
                    await self._endpoint.handler(self)
                finally:
                    watch.cancel()

    async def _receive_body(self) -> None:
        limit = self.backend.limits.max_request_size
        if (num_held := int(self.headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise errors.unsupported("Content-Encoding", encoding)
        self.hold(num_held)
        try:
            async with asyncio.timeout(BODY_SECONDS), aclosing(self.request.stream()) as pieces:
                async for piece in pieces:
                    self._body += piece
                    if len(self._body) > limit:
                        raise _too_large(limit)
                    if len(self._body) > num_held:  # it is chunked
                        self.hold(len(self._body) - num_held)
                        num_held = len(self._body)
        except ClientDisconnect:
            self._is_dropped = True
            raise asyncio.CancelledError from None
        except TimeoutError:
            raise HttpError(408, "request_timeout", f"the body took over {BODY_SECONDS} seconds to arrive") from None

    async def _cancel_if_dropped(self, task: asyncio.Task[Any]) -> None:
        await self.request.receive()  # after the body, it returns only at the connection's or the response's end
        if not self._has_ended:
            self._is_dropped = True
            task.cancel()

    async def _fail(self, error: RequestError) -> None:
        described, status = errors.describe(error, self.field_names), errors.status_of(error)
        body = self._endpoint.error_body(described, status)
        if self._keep_alive:
            await self._keep_alive.before_write()
        self._stop_keeping_alive()
        if self.has_started:
            await self.send_events(self.failure_event(described) if self.failure_event else body, are_last=True)
            return
        data = msgspec.json.encode(body)
        headers = {**_JSON_HEADERS, **errors.headers_of(error), "content-length": str(len(data))}
        await self._start(status, headers)
        await self._end(data)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_started = True
        ids = dict.fromkeys(("x-request-id", "request-id"), self._call.request_id)  # the second is Anthropic's
        encoded = [(name.encode(), text.encode()) for name, text in {**headers, **self.fields.headers, **ids}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    def _count_unsent(self, size: int) -> None:
        """Counts the most bytes that have waited for the client at once, with `size` more that are about to."""
        if (more := self._num_unsent_bytes + size - self._num_counted_bytes) > 0:
            self.hold(more, may_refuse=self.is_repeatable and not self.has_started)
            self._num_counted_bytes += more

    async def _send_in_stream(self, data: bytearray, *, is_last: bool = False) -> None:
        self._count_unsent(len(data))
        if not self.has_started:
            await self._start(200, _STREAM_HEADERS)
        await (self._end if is_last else self._write)(data)

    async def _write(self, data: bytes | bytearray | memoryview) -> None:
        """Sends data in pieces, so that the call stays open and counted until a slow client has read it.

        Several choices may write at once. What a cancelled one leaves unsent goes out with the next write, so that no
        event is cut in two.
        """
        self._unsent += (memoryview(data)[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        self._num_unsent_bytes += len(data)
        async with self._writing:
            while self._unsent:
                await self._send({"type": "http.response.body", "body": self._unsent[0], "more_body": True})
                self._num_unsent_bytes -= (size := len(self._unsent.popleft()))
                await self.pace(size)

    async def _end(self, data: bytes | bytearray) -> None:
        last = max(0, len(data) - _PIECE_BYTES)
        await self._write(memoryview(data)[:last])
        self._has_ended = True
        if not self._call.reason:
            self._call.code = "OK"
        await self._send({"type": "http.response.body", "body": data[last:]})


def _too_large(limit: int) -> HttpError:
    return HttpError(413, "request_too_large", f"the body is over the limit of {limit} bytes (--max-message-size)")


def _encode_event(event: Json, data: bytearray) -> None:
    data += b"event: %s\ndata: " % event["type"].encode() if "type" in event else b"data: "
    _ENCODER.encode_into(event, data, -1)
    data += b"\n\n"

"""Runs one HTTP request in the call scope: reads its body, and sends JSON, server-sent events or an error."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from warmturn_server.errors import RequestError
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.call_scope import clear_frames, identify, new_call
from warmturn_server.frontend.http import errors
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.models.files import Json
from warmturn_server.util.workers import off_loop_if_large

Result = TypeVar("Result")

_BODY_SECONDS = 60
_PIECE_BYTES = 64 << 10
_WRITES_BETWEEN_PAUSES = 16  # a write waits only for a slow reader, so a replay would otherwise hold the event loop
# The second keeps nginx from collecting the events.
_STREAM_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no", "cache-control": "no-store"}
_JSON_HEADERS = {"content-type": "application/json", "cache-control": "no-store"}


@dataclass(frozen=True)
class Endpoint:
    """A route. Its handler sends the whole response, or raises a `RequestError`."""

    method: str
    path: str
    name: str  # for metrics, logs and traces
    handler: Callable[["Exchange"], Awaitable[None]]
    is_quota_exempt: bool = False  # it never runs the model
    field_names: Mapping[str, str] = field(default_factory=dict)  # see `errors.describe`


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
        self._body = bytearray()
        self._num_writes = 0
        self.has_started = self._has_ended = self._is_dropped = False
        # Makes the last event of a stream that fails, from the error's object.
        self.failure_event: Callable[[Json], Json] = lambda error: {"error": error}

    @property
    def tenant(self) -> str:
        """The name of the caller's tenant."""
        return self._tenant.name

    def identify(self, session_id: str) -> None:
        """Adds a session's id to the call's log line and trace."""
        identify(self._call, self.headers, session_id, "")

    async def read(self, translate: Callable[[Json], Result]) -> Result:
        """Parses the body, and returns what `translate` makes of it. A large one is read on a thread."""
        data, self._body = self._body, bytearray()

        def read() -> Result:
            try:
                body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf") or b"{}", type=dict)
                return translate(body)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise HttpError(400, "invalid_json", f"the body is not a usable JSON object: {error}") from None

        return await off_loop_if_large(len(data), read)

    async def send_json(self, value: object, size: int = 0) -> None:
        """Sends the whole response. `size` estimates its bytes."""
        data = await off_loop_if_large(size, msgspec.json.encode, value)
        # It stays in memory until the client reads it. A call that has changed something cannot fail now.
        self.backend.scope.hold_bytes(self._tenant, len(data), may_refuse=self._endpoint.method == "GET")
        await self._start(200, {**_JSON_HEADERS, "content-length": str(len(data))})
        await self._end(data)

    async def send_json_in_parts(self, parts: Iterable[bytes], size: int) -> None:
        """Sends a response that is encoded as it goes, from `size` bytes that are held meanwhile."""
        self.backend.scope.hold_bytes(self._tenant, size, may_refuse=False)
        await self._start(200, _JSON_HEADERS)
        for part in parts:
            await self._write(part)
            await self.backend.scope.pace_request(self._tenant, len(part))
        await self._end(b"")

    async def send_events(self, *events: Json, are_last: bool = False) -> None:
        """Sends server-sent events. One that has a `type` is named by it. Other streams end with [DONE]."""
        if not self.has_started:
            await self._start(200, _STREAM_HEADERS)
        data = b"".join(map(_encode_event, events))
        if are_last:
            await self._end(data if events and "type" in events[-1] else data + b"data: [DONE]\n\n")
        elif data:
            await self._write(data)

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

    async def _run(self, browsers: BrowserPolicy, task: asyncio.Task[Any]) -> None:
        scope = self.backend.scope
        with scope.open(self._call, self.headers) as self._tenant:
            browsers.check(self.headers)
            with scope.admit(self._tenant, is_quota_exempt=self._endpoint.is_quota_exempt):
                await self._receive_body()
                watch = asyncio.create_task(self._cancel_if_dropped(task))
                try:
                    await self._endpoint.handler(self)
                finally:
                    watch.cancel()

    async def _receive_body(self) -> None:
        scope, limit = self.backend.scope, self.backend.generator.limits.max_message_size
        if (num_held := int(self.headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise errors.unsupported("Content-Encoding", encoding)
        scope.hold_bytes(self._tenant, num_held)
        try:
            async with asyncio.timeout(_BODY_SECONDS), aclosing(self.request.stream()) as pieces:
                async for piece in pieces:
                    self._body += piece
                    if len(self._body) > limit:
                        raise _too_large(limit)
                    if len(self._body) > max(num_held, _PIECE_BYTES):  # it is chunked, and may grow to the limit
                        scope.hold_bytes(self._tenant, num_held := limit)
        except ClientDisconnect:
            self._is_dropped = True
            raise asyncio.CancelledError from None
        except TimeoutError:
            raise HttpError(408, "request_timeout", f"the body took over {_BODY_SECONDS} seconds to arrive") from None
        await scope.pace_request(self._tenant, len(self._body))

    async def _cancel_if_dropped(self, task: asyncio.Task[Any]) -> None:
        await self.request.receive()  # after the body, it returns only at the connection's or the response's end
        if not self._has_ended:
            self._is_dropped = True
            task.cancel()

    async def _fail(self, error: RequestError) -> None:
        described = errors.describe(error, self._endpoint.field_names)
        if self.has_started:
            await self.send_events(self.failure_event(described), are_last=True)
            return
        data = msgspec.json.encode({"error": described})
        headers = {**_JSON_HEADERS, **errors.headers_of(error), "content-length": str(len(data))}
        await self._start(errors.status_of(error), headers)
        await self._end(data)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_started = True
        encoded = [
            (name.encode(), text.encode()) for name, text in {**headers, "x-request-id": self._call.request_id}.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._num_writes += 1
        if not self._num_writes % _WRITES_BETWEEN_PAUSES or len(data) >= _PIECE_BYTES:
            await asyncio.sleep(0)

    async def _end(self, data: bytes) -> None:
        """Sends the rest in pieces, so that the call stays open and counted until a slow client has read it."""
        *pieces, last = range(0, len(data) or 1, _PIECE_BYTES)
        for start in pieces:
            await self._write(data[start : start + _PIECE_BYTES])
        self._has_ended = True
        if not self._call.reason:
            self._call.code = "OK"
        await self._send({"type": "http.response.body", "body": data[last:]})


def _too_large(limit: int) -> HttpError:
    return HttpError(413, "request_too_large", f"the body is over the limit of {limit} bytes (--max-message-size)")


def _encode_event(event: Json) -> bytes:
    name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(event))

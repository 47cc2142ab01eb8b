"""Wraps a service's methods as gRPC handlers that run in the call scope, and turns errors into statuses."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf import descriptor, message, message_factory
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from warmturn_server.errors import RequestError, invalid
from warmturn_server.frontend.api_keys import Tenant
from warmturn_server.frontend.call_scope import CallScope, Headers, clear_frames, identify, new_call
from warmturn_server.frontend.grpc.request_size import check_size
from warmturn_server.telemetry.call import Call
from warmturn_server.util.keep_alive import KeepAlive
from warmturn_server.util.workers import SMALL_BYTES, off_loop

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

_CLOSING_FIELDS = ("finish", "perplexity")  # only the last response of a stream has one
# The message travels in trailers twice, once percent-encoded, and clients refuse trailers over 8 KiB.
_MAX_MESSAGE_BYTES = 1200
_DRAIN_SECONDS = 1


def quota_exempt(method: Method) -> Method:
    """Marks an RPC that never runs the model. A tenant at its quota must still be able to look, stop and tidy up."""
    vars(method)["is_quota_exempt"] = True
    return method


def read_only(method: Method) -> Method:
    """Marks a unary RPC that changes nothing, so that it can be refused for the size of its response."""
    vars(method)["changes_nothing"] = True
    return method


def service_handler(
    scope: CallScope, most_bytes: int, service: descriptor.ServiceDescriptor, implementation: object
) -> grpc.GenericRpcHandler:
    """Returns the handler of all of a service's RPCs.

    `implementation` has a coroutine named after each RPC. It takes the request (or an iterator over a stream of
    them), then the caller's tenant, and for a stream of responses a `write` function.
    """
    handlers = {
        rpc.name: _rpc_handler(scope, most_bytes, rpc, getattr(implementation, rpc.name)) for rpc in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _rpc_handler(
    scope: CallScope, most_bytes: int, rpc: descriptor.MethodDescriptor, method: Callable[..., Awaitable[Any]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    parse = partial(_parse, message_factory.GetMessageClass(rpc.input_type))
    is_quota_exempt = getattr(method, "is_quota_exempt", False)
    changes_nothing = getattr(method, "changes_nothing", False)

    def read(call: Call, headers: Headers, data: bytes) -> message.Message:
        request = parse(data)
        identify(call, headers, getattr(request, "session_id", ""), getattr(request, "request_id", ""))
        return request

    async def read_stream(tenant: Tenant, pieces: AsyncIterable[bytes]) -> AsyncIterator[message.Message]:
        largest = 0  # one piece is held at a time
        async for piece in pieces:
            scope.hold_bytes(len(piece) - largest, may_refuse=not largest)
            largest = max(largest, len(piece), 1)
            await scope.pace_request(tenant, len(piece))
            yield parse(piece)

    async def run(call: Call, headers: Headers, data: Any, context: Any) -> bytes | None:
        writer = _Writer(call, context, keeps_alive="event" in rpc.output_type.oneofs_by_name)
        writers = [writer.write] if rpc.server_streaming else []
        with closing(writer), scope.open(call, headers) as tenant, _cancelling_if_dropped():
            # A refusal by quota is logged with its ids, unless reading them would be work.
            request = None if rpc.client_streaming or len(data) > SMALL_BYTES else read(call, headers, data)
            with scope.admit(tenant, is_quota_exempt=is_quota_exempt):
                if rpc.client_streaming:
                    async with _draining_if_refused(data):
                        response = await method(read_stream(tenant, data), tenant.name, *writers)
                else:
                    scope.hold_bytes(len(data))
                    await scope.pace_request(tenant, len(data))
                    if len(data) > most_bytes:
                        await off_loop(len(data), check_size, data, rpc.input_type, most_bytes)
                    response = await method(request or read(call, headers, data), tenant.name, *writers)
            serialized: bytes | None = response and response.SerializeToString()
            # It stays in memory until the client reads it. A call that has changed something cannot fail now.
            scope.hold_bytes(len(serialized or b""), may_refuse=changes_nothing)
            call.code = "OK"
            context.set_trailing_metadata([("x-request-id", call.request_id)])
            return serialized

    async def handle(data: Any, context: Any) -> bytes | None:
        headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
        call = new_call(rpc.containing_service.full_name, rpc.name, headers)
        try:
            return await run(call, headers, data, context)
        except (RequestError, asyncio.CancelledError) as error:
            clear_frames(error)
            if not isinstance(error, RequestError):
                raise
            await context.abort_with_status(to_status(error, call.request_id))
        finally:
            del data, context
        return None

    kinds = ["stream" if is_stream else "unary" for is_stream in (rpc.client_streaming, rpc.server_streaming)]
    wrap: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(grpc, "{}_{}_rpc_method_handler".format(*kinds))
    return wrap(handle)


def to_status(error: RequestError, request_id: str) -> grpc.Status:
    """Returns the status of a failed call, with its reason, metadata and retry delay as error details."""
    text = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=grpc.StatusCode[error.reason.code].value[0], message=text)
    info = error_details_pb2.ErrorInfo(reason=error.reason.name, domain="warmturn", metadata=error.metadata)
    status.details.add().Pack(info)
    if error.retry_seconds:
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_seconds)))
    plain = rpc_status.to_status(status)
    result: grpc.Status = plain._replace(trailing_metadata=(*plain.trailing_metadata, ("x-request-id", request_id)))
    return result


@contextmanager
def _cancelling_if_dropped() -> Iterator[None]:
    """Ends a call as cancelled when a write finds its client gone. gRPC would log a failure to send any other end."""
    try:
        yield
    except grpc.aio.BaseError:
        raise asyncio.CancelledError from None


@asynccontextmanager
async def _draining_if_refused(pieces: AsyncIterable[bytes]) -> AsyncIterator[None]:
    """Lets a client finish sending, briefly. Python's asyncio client loses a status that comes sooner (grpc#36066)."""
    try:
        yield
    except RequestError:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                async for _ in pieces:
                    pass
        raise


class _Writer:
    """Writes a call's responses. A stream of a reply's events gets an empty one whenever it has been silent."""

    def __init__(self, call: Call, context: Any, *, keeps_alive: bool) -> None:
        self._call, self._context = call, context
        self._keep_alive = KeepAlive(self._send_empty) if keeps_alive else None
        self._is_writing = False

    async def write(self, response: message.Message) -> None:
        if any(name in response.DESCRIPTOR.fields_by_name and response.HasField(name) for name in _CLOSING_FIELDS):
            self._call.code = "OK"  # a client may hang up as soon as it has this, even before the write returns
        if self._keep_alive:
            await self._keep_alive.before_write()
        self._is_writing = True
        await self._context.write(response.SerializeToString())
        self._is_writing = False

    def close(self) -> None:
        if self._keep_alive:
            self._keep_alive.close()
            self._keep_alive = None  # which refers to this

    async def _send_empty(self) -> None:
        if self._keep_alive and not self._is_writing:  # gRPC takes one write at a time
            await self._context.write(b"")


def _parse(request_class: type[message.Message], data: bytes) -> message.Message:
    try:
        return request_class.FromString(data)
    except message.DecodeError as error:
        raise invalid("request", f"is not a valid {request_class.__name__}, or has text that is not UTF-8") from error

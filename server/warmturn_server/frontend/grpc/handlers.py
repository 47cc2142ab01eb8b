"""Makes gRPC handlers of a service's methods, with keys, parsing, error reporting and telemetry in one place."""

import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor, message, message_factory

from warmturn_server.errors import Reason, RequestError, invalid
from warmturn_server.frontend.call_scope import OpenCalls
from warmturn_server.frontend.grpc.status import to_status
from warmturn_server.frontend.tenant_limiter import Gate
from warmturn_server.telemetry.call import Call, current_call

log = logging.getLogger(__name__)

Behaviour = Callable[..., Awaitable[Any]]

# A tenant at its quota must still be able to look, stop and tidy up. These never run the model.
_FREE_OF_QUOTA = re.compile(r"(Get|List|Delete|Cancel|Clear|Rewind)\w+")
_CLOSING_FIELDS = ("finish", "perplexity")  # only the last response of a stream has one
_LOGGABLE_ID = re.compile(r"[\w.:@/+=-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Handlers:
    gate: Gate
    open_calls: OpenCalls
    tokens_by_tenant: Mapping[str, int]
    on_end: Callable[[Call, Mapping[str, str]], None]  # also takes the call's metadata

    def for_service(self, service: descriptor.ServiceDescriptor, implementation: object) -> grpc.GenericRpcHandler:
        """`implementation` has a coroutine named after each RPC. It takes the request, or an iterator over a stream
        of them, then the caller's tenant, and for a stream of responses a `write` function.
        """
        methods = {
            method.name: self._handler(method, getattr(implementation, method.name)) for method in service.methods
        }
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    def _handler(self, method: descriptor.MethodDescriptor, behaviour: Behaviour) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(data: Any, context: Any) -> Any:
            self.open_calls.add_current()
            headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
            request_id = _loggable(headers.get("x-request-id")) or secrets.token_hex(8)
            call = Call(method.containing_service.full_name, method.name, request_id)
            current_call.set(call)
            try:
                response = await self._run(method, behaviour, call, headers, data, context)
            except grpc.aio.BaseError:  # a write to a stream that the client has dropped
                return None
            except Exception as error:
                failure = _as_request_error(error, method.name)
                status = to_status(failure, call.request_id)
                call.code, call.reason = status.code.name, failure.reason.name
            else:
                call.code = "OK"
                context.set_trailing_metadata([("x-request-id", call.request_id)])
                return response
            finally:
                self.on_end(call, headers)
            return await context.abort_with_status(status)

        kinds = ["stream" if is_stream else "unary" for is_stream in (method.client_streaming, method.server_streaming)]
        wrap: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(grpc, "{}_{}_rpc_method_handler".format(*kinds))
        return wrap(handle, response_serializer=lambda response: response.SerializeToString())

    async def _run(
        self,
        method: descriptor.MethodDescriptor,
        behaviour: Behaviour,
        call: Call,
        headers: Mapping[str, str],
        data: Any,
        context: Any,
    ) -> Any:
        tenant = self.gate.authenticate(headers)
        call.tenant, request_class = tenant.name, message_factory.GetMessageClass(method.input_type)
        request: Any
        if method.client_streaming:
            request = (_parse(request_class, piece) async for piece in data)
        else:
            request = _parse(request_class, data)
        call.session_id = _loggable(getattr(request, "session_id", ""))
        if "x-request-id" not in headers:
            call.request_id = _loggable(getattr(request, "request_id", "")) or call.request_id
        is_free = _FREE_OF_QUOTA.fullmatch(method.name)
        with nullcontext() if is_free else self.gate.working(tenant, self.tokens_by_tenant):
            writers = [partial(_write, call, context)] if method.server_streaming else []
            return await behaviour(request, tenant.name, *writers)


async def _write(call: Call, context: Any, response: message.Message) -> None:
    if any(name in response.DESCRIPTOR.fields_by_name and response.HasField(name) for name in _CLOSING_FIELDS):
        call.code = "OK"  # a client may hang up as soon as it has this, even before the write returns
    await context.write(response)


def _loggable(text: str | None) -> str:
    return text if text and _LOGGABLE_ID.fullmatch(text) else ""


def _as_request_error(error: Exception, method: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("%s failed", method, exc_info=error)
    return RequestError(Reason.INTERNAL, f"{method} failed; the server's log has the details")


def _parse(request_class: type[message.Message], data: bytes) -> message.Message:
    try:
        return request_class.FromString(data)
    except message.DecodeError as error:
        raise invalid("request", f"is not a valid {request_class.__name__}, or has text that is not UTF-8") from error

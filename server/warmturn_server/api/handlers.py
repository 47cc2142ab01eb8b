"""Makes gRPC handlers of a service's methods, with parsing and error reporting in one place."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor, message, message_factory

from warmturn_server.api.status import to_status
from warmturn_server.errors import Reason, RequestError, invalid

log = logging.getLogger(__name__)


def service_handler(service: descriptor.ServiceDescriptor, implementation: object) -> grpc.GenericRpcHandler:
    """`implementation` has a coroutine named after each RPC. A streaming one also takes a `write` function."""
    handlers = {method.name: _handler(method, getattr(implementation, method.name)) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _handler(
    method: descriptor.MethodDescriptor, behaviour: Callable[..., Awaitable[Any]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_class = message_factory.GetMessageClass(method.input_type)

    async def handle(data: bytes, context: Any) -> Any:
        try:
            request = _parse(request_class, data)
            return await (behaviour(request, context.write) if method.server_streaming else behaviour(request))
        except RequestError as error:
            failure = error
        except grpc.aio.BaseError:  # a write to a stream that the client has dropped
            return None
        except Exception:
            log.exception("%s failed", method.name)
            failure = RequestError(Reason.INTERNAL, f"{method.name} failed; the server's log has the details")
        return await context.abort_with_status(to_status(failure))

    wrap = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
    return wrap(handle, response_serializer=lambda response: response.SerializeToString())


def _parse(request_class: type[message.Message], data: bytes) -> message.Message:
    try:
        return request_class.FromString(data)
    except message.DecodeError as error:
        raise invalid("request", f"is not a valid {request_class.__name__}, or has text that is not UTF-8") from error

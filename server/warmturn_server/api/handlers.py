"""Makes gRPC handlers of a service's methods, with parsing and error reporting in one place."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor, message, message_factory

from warmturn_server.api.status import to_status
from warmturn_server.errors import Reason, RequestError, invalid
from warmturn_server.sessions.session import DEFAULT_TENANT

log = logging.getLogger(__name__)


def service_handler(service: descriptor.ServiceDescriptor, implementation: object) -> grpc.GenericRpcHandler:
    """`implementation` has a coroutine named after each RPC. It takes the request, or an iterator over a stream of
    them, then the caller's tenant, and for a stream of responses a `write` function.
    """
    handlers = {method.name: _handler(method, getattr(implementation, method.name)) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _handler(
    method: descriptor.MethodDescriptor, behaviour: Callable[..., Awaitable[Any]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_class = message_factory.GetMessageClass(method.input_type)

    async def handle(data: Any, context: Any) -> Any:
        try:
            if method.client_streaming:
                return await behaviour((_parse(request_class, piece) async for piece in data), DEFAULT_TENANT)
            writer = (context.write,) if method.server_streaming else ()
            return await behaviour(_parse(request_class, data), DEFAULT_TENANT, *writer)
        except RequestError as error:
            failure = error
        except grpc.aio.BaseError:  # a write to a stream that the client has dropped
            return None
        except Exception:
            log.exception("%s failed", method.name)
            failure = RequestError(Reason.INTERNAL, f"{method.name} failed; the server's log has the details")
        return await context.abort_with_status(to_status(failure))

    kinds = ["stream" if is_stream else "unary" for is_stream in (method.client_streaming, method.server_streaming)]
    wrap: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(grpc, f"{kinds[0]}_{kinds[1]}_rpc_method_handler")
    return wrap(handle, response_serializer=lambda response: response.SerializeToString())


def _parse(request_class: type[message.Message], data: bytes) -> message.Message:
    try:
        return request_class.FromString(data)
    except message.DecodeError as error:
        raise invalid("request", f"is not a valid {request_class.__name__}, or has text that is not UTF-8") from error

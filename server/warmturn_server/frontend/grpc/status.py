"""From a failed request to its gRPC status."""

from datetime import timedelta

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from warmturn_server.errors import Reason, RequestError

_CODES = {
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.TEMPLATE_REJECTED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NO_CHAT_TEMPLATE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.SESSION_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.SESSION_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Reason.SESSION_BUSY: grpc.StatusCode.ABORTED,
    Reason.STALE_ETAG: grpc.StatusCode.ABORTED,
    Reason.CONTEXT_EXCEEDED: grpc.StatusCode.OUT_OF_RANGE,
    Reason.KV_BUDGET_EXCEEDED: grpc.StatusCode.OUT_OF_RANGE,
    Reason.QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.SESSION_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
    Reason.TOOLS_UNSUPPORTED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NO_HIDDEN_STATES: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.STORE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.STORE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.QUOTA_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_RETRY_DELAYS = {
    Reason.QUEUE_FULL: timedelta(seconds=1),
    Reason.SESSION_LIMIT: timedelta(seconds=30),
    Reason.STORE_UNAVAILABLE: timedelta(seconds=1),
    Reason.STORE_FULL: timedelta(seconds=30),
    Reason.QUOTA_EXCEEDED: timedelta(seconds=1),
}
# The message travels in trailers twice, once percent-encoded, and clients refuse trailers over 8 KiB.
_MAX_MESSAGE_BYTES = 1200


def to_status(error: RequestError, request_id: str) -> grpc.Status:
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=_CODES[error.reason].value[0], message=message)
    info = error_details_pb2.ErrorInfo(reason=error.reason.name, domain="warmturn", metadata=error.metadata)
    status.details.add().Pack(info)
    if error.reason in _RETRY_DELAYS:
        delay = timedelta(seconds=error.retry_seconds) if error.retry_seconds else _RETRY_DELAYS[error.reason]
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    plain = rpc_status.to_status(status)
    result: grpc.Status = plain._replace(trailing_metadata=(*plain.trailing_metadata, ("x-request-id", request_id)))
    return result

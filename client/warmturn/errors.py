"""One exception for each reason that a call can fail."""

from collections.abc import Mapping
from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

_BY_REASON: dict[str, type["WarmturnError"]] = {}


class WarmturnError(Exception):
    """Any failed call. `metadata` holds the details that errors.proto lists for the reason."""

    reason: ClassVar[str | None] = None

    def __init_subclass__(cls, reason: str | None = None) -> None:
        if reason:
            cls.reason, _BY_REASON[reason] = reason, cls

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        metadata: Mapping[str, str] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.metadata = dict(metadata or {})
        self.retry_after = retry_after  # seconds, where the server suggests a retry


class InvalidFieldError(WarmturnError, reason="INVALID_FIELD"):
    """A field of the request is invalid. `metadata["field"]` names it."""


class TemplateRejectedError(WarmturnError, reason="TEMPLATE_REJECTED"):
    """The model's chat template refused the conversation."""


class NoChatTemplateError(WarmturnError, reason="NO_CHAT_TEMPLATE"):
    """The model can only continue plain text."""


class ToolsUnsupportedError(WarmturnError, reason="TOOLS_UNSUPPORTED"):
    """The model's chat template ignores tools, or has a call format that the server cannot read."""


class NoHiddenStatesError(WarmturnError, reason="NO_HIDDEN_STATES"):
    """The model's graph cannot give embeddings."""


class SessionNotFoundError(WarmturnError, reason="SESSION_NOT_FOUND"):
    """The session was never created, was deleted, or has expired."""


class ModelNotFoundError(WarmturnError, reason="MODEL_NOT_FOUND"):
    """The server lacks the model that the call or its session names. `metadata["models"]` has those that it has."""


class AdapterUnusableError(WarmturnError, reason="ADAPTER_UNUSABLE"):
    """An adapter's files are damaged, or do not fit its model."""


class TurnNotFoundError(WarmturnError, reason="TURN_NOT_FOUND"):
    """The session has no such turn, running or committed."""


class SessionExistsError(WarmturnError, reason="SESSION_EXISTS"):
    """The new session's id is taken."""


class SessionBusyError(WarmturnError, reason="SESSION_BUSY"):
    """Another call is changing the session."""


class StaleEtagError(WarmturnError, reason="STALE_ETAG"):
    """The session has changed since the `etag` was read."""


class ContextExceededError(WarmturnError, reason="CONTEXT_EXCEEDED"):
    """The conversation leaves no room for a reply."""


class KvBudgetExceededError(WarmturnError, reason="KV_BUDGET_EXCEEDED"):
    """The prompt alone is larger than the server's KV budget."""


class SchemaViolatedError(WarmturnError, reason="SCHEMA_VIOLATED"):
    """The model's reply, or a tool call in it, breaks the schema that `metadata["field"]` names."""


class QueueFullError(WarmturnError, reason="QUEUE_FULL"):
    """The server, or the tenant's share of it, is full. Wait for `retry_after`."""


class SessionLimitError(WarmturnError, reason="SESSION_LIMIT"):
    """The store or the tenant has as many sessions as it may."""


class QuotaExceededError(WarmturnError, reason="QUOTA_EXCEEDED"):
    """The tenant is over a quota. `metadata["quota"]` names it."""


class SessionTooLargeError(WarmturnError, reason="SESSION_TOO_LARGE"):
    """The session would be over the server's --max-session-size."""


class UnauthenticatedError(WarmturnError, reason="UNAUTHENTICATED"):
    """The API key is missing or unknown."""


class InternalError(WarmturnError, reason="INTERNAL"):
    """The server failed. Its log has the details."""


class UnavailableError(WarmturnError):
    """The server cannot be reached, or went away."""


class StoreUnavailableError(UnavailableError, reason="STORE_UNAVAILABLE"):
    """The server cannot reach its session store."""


class StoreFullError(WarmturnError, reason="STORE_FULL"):
    """The session store's disk or memory is full."""


class ReplyRestartedError(WarmturnError, reason="REPLY_RESTARTED"):
    """A stream broke, and its retry differs from what was read. Reading on gives the new reply from its start."""


class DeadlineExceededError(WarmturnError):
    """The timeout passed."""


class MessageTooLargeError(WarmturnError):
    """The request is over the server's --max-message-size."""


class CancelledError(WarmturnError):
    """The turn was cancelled, or the client closed."""


_BY_CODE: dict[grpc.StatusCode, type[WarmturnError]] = {
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    grpc.StatusCode.CANCELLED: CancelledError,
}


def invalid_field(field: str, problem: str) -> InvalidFieldError:
    """Returns the error for a field that the client refuses by itself."""
    return InvalidFieldError(f"{field}: {problem}", grpc.StatusCode.INVALID_ARGUMENT, {"field": field})


def from_rpc_error(error: Any) -> WarmturnError:
    """Returns the exception for a failed gRPC call, blocking or asyncio."""
    code, message = error.code(), error.details() or ""
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    status = rpc_status.from_call(error) if error.trailing_metadata() else None
    for detail in status.details if status else ():
        detail.Unpack(info) or detail.Unpack(retry)
    kind = _BY_REASON.get(info.reason) or _BY_CODE.get(code, WarmturnError)
    if kind is WarmturnError and code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        kind, message = MessageTooLargeError, f"{message}: send less, or raise the server's --max-message-size"
    retry_after = retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
    return kind(message, code, info.metadata, retry_after)

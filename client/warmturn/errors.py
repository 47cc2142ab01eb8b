"""One exception for each reason that a call can fail."""

from collections.abc import Mapping
from typing import Any, ClassVar

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status


class WarmturnError(Exception):
    """Any failed call. `metadata` holds the details that errors.proto lists for the reason."""

    reason: ClassVar[str | None] = None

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


class InvalidFieldError(WarmturnError):
    """A field of the request is invalid. `metadata["field"]` names it."""

    reason = "INVALID_FIELD"


class TemplateRejectedError(WarmturnError):
    """The model's chat template refused the conversation."""

    reason = "TEMPLATE_REJECTED"


class NoChatTemplateError(WarmturnError):
    """The model can only continue plain text."""

    reason = "NO_CHAT_TEMPLATE"


class ToolsUnsupportedError(WarmturnError):
    """The model's chat template ignores tools, or has a call format that the server cannot read."""

    reason = "TOOLS_UNSUPPORTED"


class NoHiddenStatesError(WarmturnError):
    """The model's graph cannot give embeddings."""

    reason = "NO_HIDDEN_STATES"


class SessionNotFoundError(WarmturnError):
    reason = "SESSION_NOT_FOUND"


class TurnNotFoundError(WarmturnError):
    """The session has no such turn, running or committed."""

    reason = "TURN_NOT_FOUND"


class SessionExistsError(WarmturnError):
    reason = "SESSION_EXISTS"


class SessionBusyError(WarmturnError):
    """Another call is changing the session."""

    reason = "SESSION_BUSY"


class StaleEtagError(WarmturnError):
    reason = "STALE_ETAG"


class ContextExceededError(WarmturnError):
    """The conversation leaves no room for a reply."""

    reason = "CONTEXT_EXCEEDED"


class KvBudgetExceededError(WarmturnError):
    """The prompt alone is larger than the server's KV budget."""

    reason = "KV_BUDGET_EXCEEDED"


class SchemaViolatedError(WarmturnError):
    """The model's reply, or a tool call in it, breaks the schema that `metadata["field"]` names."""

    reason = "SCHEMA_VIOLATED"


class QueueFullError(WarmturnError):
    reason = "QUEUE_FULL"


class SessionLimitError(WarmturnError):
    reason = "SESSION_LIMIT"


class QuotaExceededError(WarmturnError):
    """The tenant is over a quota. `metadata["quota"]` names it."""

    reason = "QUOTA_EXCEEDED"


class SessionTooLargeError(WarmturnError):
    """The session would be over the server's --max-session-size."""

    reason = "SESSION_TOO_LARGE"


class UnauthenticatedError(WarmturnError):
    """The API key is missing or unknown."""

    reason = "UNAUTHENTICATED"


class InternalError(WarmturnError):
    reason = "INTERNAL"


class UnavailableError(WarmturnError):
    """The server cannot be reached, or went away."""


class StoreUnavailableError(UnavailableError):
    """The server cannot reach its session store."""

    reason = "STORE_UNAVAILABLE"


class StoreFullError(WarmturnError):
    """The session store's disk or memory is full."""

    reason = "STORE_FULL"


class ReplyRestartedError(WarmturnError):
    """A stream broke, and its retry differs from what was read. Reading on gives the new reply from its start."""

    reason = "REPLY_RESTARTED"


class DeadlineExceededError(WarmturnError):
    """The timeout passed."""


class MessageTooLargeError(WarmturnError):
    """The request is over the server's --max-message-size."""


class CancelledError(WarmturnError):
    """The turn was cancelled, or the client closed."""


_KINDS: list[type[WarmturnError]] = [*WarmturnError.__subclasses__(), StoreUnavailableError]
_BY_REASON = {error.reason: error for error in _KINDS if error.reason}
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

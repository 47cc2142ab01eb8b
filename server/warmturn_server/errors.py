"""The two kinds of expected failure: the operator's, at start, and a caller's, on one request."""

import reprlib
from enum import Enum, auto


class StartupError(Exception):
    """The server cannot start. The message names the cause and, where there is one, the fix."""


class Reason(Enum):
    """Why a request failed. The names are those of `ErrorReason` in the API."""

    INVALID_FIELD = auto()
    TEMPLATE_REJECTED = auto()
    NO_CHAT_TEMPLATE = auto()
    SESSION_NOT_FOUND = auto()
    SESSION_EXISTS = auto()
    SESSION_BUSY = auto()
    STALE_ETAG = auto()
    CONTEXT_EXCEEDED = auto()
    KV_BUDGET_EXCEEDED = auto()
    QUEUE_FULL = auto()
    SESSION_LIMIT = auto()
    INTERNAL = auto()
    TOOLS_UNSUPPORTED = auto()
    NO_HIDDEN_STATES = auto()
    STORE_UNAVAILABLE = auto()
    STORE_FULL = auto()
    UNAUTHENTICATED = auto()
    QUOTA_EXCEEDED = auto()
    SESSION_TOO_LARGE = auto()
    TURN_NOT_FOUND = auto()
    REPLY_RESTARTED = auto()
    SCHEMA_VIOLATED = auto()
    MODEL_NOT_FOUND = auto()
    ADAPTER_UNUSABLE = auto()

    @property
    def code(self) -> str:
        """The canonical status code of Google's APIs that a call fails with, such as NOT_FOUND."""
        return _CODES[self]


_CODES = {
    Reason.INVALID_FIELD: "INVALID_ARGUMENT",
    Reason.TEMPLATE_REJECTED: "INVALID_ARGUMENT",
    Reason.NO_CHAT_TEMPLATE: "FAILED_PRECONDITION",
    Reason.SESSION_NOT_FOUND: "NOT_FOUND",
    Reason.SESSION_EXISTS: "ALREADY_EXISTS",
    Reason.SESSION_BUSY: "ABORTED",
    Reason.STALE_ETAG: "ABORTED",
    Reason.CONTEXT_EXCEEDED: "OUT_OF_RANGE",
    Reason.KV_BUDGET_EXCEEDED: "OUT_OF_RANGE",
    Reason.QUEUE_FULL: "RESOURCE_EXHAUSTED",
    Reason.SESSION_LIMIT: "RESOURCE_EXHAUSTED",
    Reason.INTERNAL: "INTERNAL",
    Reason.TOOLS_UNSUPPORTED: "INVALID_ARGUMENT",
    Reason.NO_HIDDEN_STATES: "FAILED_PRECONDITION",
    Reason.STORE_UNAVAILABLE: "UNAVAILABLE",
    Reason.STORE_FULL: "RESOURCE_EXHAUSTED",
    Reason.UNAUTHENTICATED: "UNAUTHENTICATED",
    Reason.QUOTA_EXCEEDED: "RESOURCE_EXHAUSTED",
    Reason.SESSION_TOO_LARGE: "OUT_OF_RANGE",
    Reason.TURN_NOT_FOUND: "NOT_FOUND",
    Reason.REPLY_RESTARTED: "ABORTED",
    Reason.SCHEMA_VIOLATED: "FAILED_PRECONDITION",
    Reason.MODEL_NOT_FOUND: "NOT_FOUND",
    Reason.ADAPTER_UNUSABLE: "FAILED_PRECONDITION",
}
_RETRY_SECONDS = {
    Reason.QUEUE_FULL: 1,
    Reason.SESSION_LIMIT: 30,
    Reason.STORE_UNAVAILABLE: 1,
    Reason.STORE_FULL: 30,
    Reason.QUOTA_EXCEEDED: 1,
}


class RequestError(Exception):
    """One request failed, and changed nothing."""

    def __init__(self, reason: Reason, message: str, **metadata: str | int) -> None:
        super().__init__(message)
        self.reason = reason
        self.metadata = {key: str(value) for key, value in metadata.items()}
        self.retry_seconds: float | None = _RETRY_SECONDS.get(reason)  # None where waiting would not help

    def __reduce__(self) -> tuple[object, ...]:
        return RequestError, (self.reason, str(self)), {"metadata": self.metadata, "retry_seconds": self.retry_seconds}


def invalid(field: str, problem: str) -> RequestError:
    """Returns the error for a bad request field. `problem` continues a sentence that starts with the field."""
    return RequestError(Reason.INVALID_FIELD, f"{field} {problem}", field=field)


_brief = reprlib.Repr()
_brief.maxstring = 140


def quoted(value: object) -> str:
    """Returns a caller's value, escaped and short enough for a status message or a log line."""
    return _brief.repr(value)

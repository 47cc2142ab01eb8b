"""The two kinds of expected failure: the operator's, at start, and a caller's, on one request."""

import reprlib
from enum import Enum, auto


class StartupError(Exception):
    """The server cannot start. The message names the cause and, where there is one, the fix."""


class Reason(Enum):
    """The names are those of `ErrorReason` in the API."""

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


class RequestError(Exception):
    """One request failed, and changed nothing."""

    def __init__(self, reason: Reason, message: str, **metadata: str | int) -> None:
        super().__init__(message)
        self.reason = reason
        self.metadata = {key: str(value) for key, value in metadata.items()}
        self.retry_seconds: float | None = None  # instead of the reason's usual delay


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(Reason.INVALID_FIELD, f"{field} {problem}", field=field)


_brief = reprlib.Repr()
_brief.maxstring = 140


def quoted(value: object) -> str:
    """Someone else's value, escaped and short enough for a status message or a log line."""
    return _brief.repr(value)

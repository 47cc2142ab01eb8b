"""Gives errors OpenAI's statuses, codes and shape."""

import math
import re
from collections.abc import Mapping

from warmturn_server.errors import Reason, RequestError, quoted
from warmturn_server.models.files import Json

_STATUSES = {
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_CODES = {
    Reason.INVALID_FIELD: "invalid_value",
    Reason.CONTEXT_EXCEEDED: "context_length_exceeded",
    Reason.KV_BUDGET_EXCEEDED: "context_length_exceeded",
    Reason.UNAUTHENTICATED: "invalid_api_key",
    Reason.QUEUE_FULL: "rate_limit_exceeded",
    Reason.QUOTA_EXCEEDED: "rate_limit_exceeded",
    Reason.SESSION_BUSY: "conversation_locked",
    Reason.SESSION_NOT_FOUND: "not_found",
    Reason.TURN_NOT_FOUND: "not_found",
}
# The services name fields as gRPC does. Each route adds the names that only it has.
_FIELD_NAMES = {
    "token_bias": "logit_bias",
    "template_options": "chat_template_kwargs",
    "repeat_penalty": "repetition_penalty",
    "repeat_window": "repeat_last_n",
    "labels": "metadata",
}
_GRPC_ADVICE = "shorten the message, clear the session, or set context_policy"


class HttpError(RequestError):
    """An error with a status and a code of its own. Its reason is for telemetry."""

    def __init__(
        self, status: int, code: str, message: str, param: str = "", reason: Reason = Reason.INVALID_FIELD
    ) -> None:
        super().__init__(reason, message, **({"field": param} if param else {}))
        self.status, self.code, self.param = status, code, param


def bad_value(param: str, problem: str) -> HttpError:
    """Returns the error for a bad field. `problem` continues a sentence that starts with the field."""
    return HttpError(400, "invalid_value", f"{param} {problem}", param)


def unsupported(param: str, value: object) -> HttpError:
    """Returns the error for a value that would change the answer, and that this server has no way to honour."""
    return HttpError(400, "unsupported_value", f"{param} is {quoted(value)}, which this server does not support", param)


def not_found(kind: str, name: str, param: str = "") -> HttpError:
    """Returns the error for an unknown id, which another tenant's is too."""
    code = f"{kind.replace(' ', '_')}_not_found"
    return HttpError(404, code, f"{kind} {quoted(name)} was not found", param, Reason.SESSION_NOT_FOUND)


def status_of(error: RequestError) -> int:
    """Returns an error's HTTP status."""
    return error.status if isinstance(error, HttpError) else _STATUSES.get(error.reason.code, 400)


def headers_of(error: RequestError) -> dict[str, str]:
    """Returns the headers that tell a client when to retry, or how to authenticate."""
    if error.retry_seconds:
        return {"retry-after": str(math.ceil(error.retry_seconds))}
    return {"www-authenticate": "Bearer"} if status_of(error) == 401 else {}


def describe(error: RequestError, field_names: Mapping[str, str] | None = None) -> Json:
    """Returns OpenAI's error object. `field_names` gives a route's own names for the services' fields."""
    message, kind = (
        str(error).replace(_GRPC_ADVICE, "shorten it"),
        _TYPES.get(status_of(error), "invalid_request_error"),
    )
    if isinstance(error, HttpError):
        return {"message": message, "type": kind, "param": error.param or None, "code": error.code}
    param, names = error.metadata.get("field"), {**_FIELD_NAMES, **(field_names or {})}
    if param:
        name = param.removeprefix("settings.")
        renamed = names.get(re.split(r"[.\[]", name)[0], name)
        message, param = message.replace(param, renamed, 1) if message.startswith(param) else message, renamed
    return {
        "message": message,
        "type": kind,
        "param": param,
        "code": _CODES.get(error.reason, error.reason.name.lower()),
    }

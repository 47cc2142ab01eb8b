"""Parses JSON from callers and models, refusing values that a later step could not write out again."""

import json
import math
from typing import Any

from warmturn_server.errors import invalid

MAX_DEPTH = 64


def parse(text: str) -> Any:
    """Parses and checks JSON, or raises ValueError."""
    try:
        return checked(json.loads(text.removeprefix("\ufeff")))
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None


def read_object(field: str, text: str) -> dict[str, Any]:
    """Parses a request's field as a JSON object, or raises a `RequestError` that names it."""
    try:
        value = parse(text)
    except ValueError as error:
        raise invalid(field, f"is not usable JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(field, "must be a JSON object")
    return value


def write(value: Any) -> str:
    """Writes JSON as the templates' `tojson` does, which is how models have learned it."""
    return json.dumps(value, ensure_ascii=False)


def checked(value: Any, depth: int = 0) -> Any:
    """Returns `value`, or raises ValueError if it is too deep or JSON cannot hold it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    match value:
        case str():
            value.encode()  # fails for half a surrogate pair
        case float() if not math.isfinite(value):
            raise ValueError(f"{value} is not a JSON number")
        case list() | tuple():
            for item in value:
                checked(item, depth + 1)
        case dict() if all(isinstance(key, str) for key in value):
            for item in (*value, *value.values()):
                checked(item, depth + 1)
        case None | int() | float():
            pass
        case _:
            raise ValueError(f"JSON cannot hold this {type(value).__name__}")
    return value

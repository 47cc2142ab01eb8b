"""Builds the requests of the sync and asyncio clients."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import grpc
from google.protobuf import field_mask_pb2

from warmturn.errors import CancelledError, InvalidFieldError
from warmturn.types import Message, Settings
from warmturn.v1 import generation_pb2
from warmturn.v1 import session_service_pb2 as pb

Built = TypeVar("Built")

DEFAULT_ADDRESS = "127.0.0.1:50051"
_THIS_MACHINE = re.compile(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE)
_FOREVER_SECONDS = 1e9


def channel_options(address: str) -> list[tuple[str, int]]:
    return [
        # A page holds at least one whole message, and the server's limit on those is configurable.
        ("grpc.max_receive_message_length", -1),
        # A proxy from the environment cannot reach this machine's loopback, and should not see the prompts.
        ("grpc.enable_http_proxy", int(not _THIS_MACHINE.fullmatch(address))),
        # Without pings, a call would wait forever on a connection that died in silence.
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def call_timeout(timeout: float | None, default: float | None, *, is_closed: bool) -> float | None:
    """Run before each call. gRPC's own errors for a closed channel differ between its two APIs."""
    if is_closed:
        raise CancelledError("the client is closed", grpc.StatusCode.CANCELLED)
    timeout = default if timeout is None else timeout
    return timeout and min(timeout, _FOREVER_SECONDS)  # gRPC takes infinity as already past


def build(kind: Callable[..., Built], prefix: str = "", /, **fields: Any) -> Built:
    """A protobuf message. Values that it cannot hold fail like those that the server refuses."""
    try:
        return kind(**fields)
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        if len(fields) > 1:  # protobuf does not say which field
            for name, value in fields.items():
                build(kind, prefix, **{name: value})
        raise _invalid(prefix + next(iter(fields)), str(error)) from error


def _invalid(field: str, problem: str) -> InvalidFieldError:
    return InvalidFieldError(f"{field}: {problem}", grpc.StatusCode.INVALID_ARGUMENT, {"field": field})


def create(
    session_id: str, system_prompt: str, messages: Iterable[Message], raw: bool, settings: Settings
) -> pb.CreateSessionRequest:
    return build(
        pb.CreateSessionRequest,
        session_id=session_id,
        system_prompt=system_prompt,
        messages=_messages(messages),
        raw=raw,
        settings=_settings(settings),
    )


def generate(
    session_id: str, prompt: str, messages: Iterable[Message], request_id: str, etag: str, settings: Settings
) -> pb.GenerateRequest:
    return build(
        pb.GenerateRequest,
        session_id=session_id,
        prompt=prompt,
        messages=_messages(messages),
        request_id=request_id,
        etag=etag,
        settings=_settings(settings),
    )


def update(session_id: str, system_prompt: str | None, etag: str, settings: Settings) -> pb.UpdateSessionRequest:
    paths = [f"settings.{name}" for name in settings] + ([] if system_prompt is None else ["system_prompt"])
    return build(
        pb.UpdateSessionRequest,
        session_id=session_id,
        system_prompt=system_prompt,
        settings=_settings(settings),
        update_mask=field_mask_pb2.FieldMask(paths=paths),
        etag=etag,
    )


def append(session_id: str, messages: Iterable[Message], etag: str) -> pb.AppendMessagesRequest:
    return build(pb.AppendMessagesRequest, session_id=session_id, messages=_messages(messages), etag=etag)


def clear(session_id: str, include_system_prompt: bool, etag: str) -> pb.ClearSessionRequest:
    return build(pb.ClearSessionRequest, session_id=session_id, include_system_prompt=include_system_prompt, etag=etag)


def _settings(settings: Settings) -> generation_pb2.Settings:
    fields: dict[str, Any] = dict(settings)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return build(generation_pb2.Settings, "settings.", **fields)


def _messages(messages: Iterable[Message]) -> list[generation_pb2.Message]:
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(field: str, message: object) -> generation_pb2.Message:
    if not isinstance(message, Message):
        raise _invalid(field, f"must be a warmturn.Message(role, text), not a {type(message).__name__}")
    return build(generation_pb2.Message, f"{field}.", role=f"ROLE_{message.role}".upper(), text=message.text)

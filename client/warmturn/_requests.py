"""Builds the requests of the sync and asyncio clients."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf import field_mask_pb2

from warmturn.errors import CancelledError, InvalidFieldError
from warmturn.types import Json, Message, Settings, Tool, ToolCall
from warmturn.v1 import generation_pb2
from warmturn.v1 import model_service_pb2 as model_pb
from warmturn.v1 import session_service_pb2 as pb

Built = TypeVar("Built")
Item = TypeVar("Item")
Text = str | Iterable[int]  # or its token ids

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
    session_id: str,
    system_prompt: str,
    messages: Iterable[Message],
    tools: Iterable[Tool],
    raw: bool,
    settings: Settings,
) -> pb.CreateSessionRequest:
    return build(
        pb.CreateSessionRequest,
        session_id=session_id,
        system_prompt=system_prompt,
        messages=_messages(messages),
        tools=_tools(tools),
        raw=raw,
        settings=_settings(settings),
    )


def generate(
    session_id: str,
    prompt: str,
    messages: Iterable[Message],
    tools: Iterable[Tool],
    request_id: str,
    etag: str,
    settings: Settings,
) -> pb.GenerateRequest:
    return build(
        pb.GenerateRequest,
        session_id=session_id,
        prompt=prompt,
        messages=_messages(messages),
        tools=_tools(tools),
        request_id=request_id,
        etag=etag,
        settings=_settings(settings),
    )


def update(
    session_id: str, system_prompt: str | None, tools: Iterable[Tool] | None, etag: str, settings: Settings
) -> pb.UpdateSessionRequest:
    paths = [f"settings.{name}" for name in settings]
    paths += [name for name, value in (("system_prompt", system_prompt), ("tools", tools)) if value is not None]
    return build(
        pb.UpdateSessionRequest,
        session_id=session_id,
        system_prompt=system_prompt,
        settings=_settings(settings),
        tools=_tools(tools or ()),
        update_mask=field_mask_pb2.FieldMask(paths=paths),
        etag=etag,
    )


def append(session_id: str, messages: Iterable[Message], etag: str) -> pb.AppendMessagesRequest:
    return build(pb.AppendMessagesRequest, session_id=session_id, messages=_messages(messages), etag=etag)


def clear(session_id: str, include_system_prompt: bool, etag: str) -> pb.ClearSessionRequest:
    return build(pb.ClearSessionRequest, session_id=session_id, include_system_prompt=include_system_prompt, etag=etag)


def chat(kind: Callable[..., Built], messages: Iterable[Message], tools: Iterable[Tool], settings: Settings) -> Built:
    return build(kind, messages=_messages(messages), tools=_tools(tools), settings=_settings(settings))


def complete(prompt: Text, settings: Settings) -> model_pb.CompleteRequest:
    return build(model_pb.CompleteRequest, **_text(prompt), settings=_settings(settings))


def score(text: Text, include_logits: bool = False) -> model_pb.ScoreRequest:
    return build(model_pb.ScoreRequest, **_text(text), include_logits=include_logits)


def embed(text: Text, pooling: str, normalize: bool) -> model_pb.EmbedRequest:
    given = {"texts": [text]} if isinstance(text, str) else _text(text)
    return build(model_pb.EmbedRequest, **given, pooling=f"POOLING_{pooling}".upper(), normalize=normalize)


def embed_many(texts: Iterable[str], pooling: str, normalize: bool) -> model_pb.EmbedRequest:
    texts = _listed("texts", texts)
    return build(model_pb.EmbedRequest, texts=texts, pooling=f"POOLING_{pooling}".upper(), normalize=normalize)


def tokenize(text: str, parse_control_tokens: bool, omit_start_token: bool) -> model_pb.TokenizeRequest:
    return build(
        model_pb.TokenizeRequest,
        text=text,
        parse_control_tokens=parse_control_tokens,
        omit_start_token=omit_start_token,
    )


def tokenize_chat(
    messages: Iterable[Message], tools: Iterable[Tool], options: Json | str | None
) -> model_pb.TokenizeRequest:
    return build(
        model_pb.TokenizeRequest,
        messages=_messages(messages),
        tools=_tools(tools),
        template_options=_json("template_options", options),
    )


def detokenize(token_ids: Iterable[int], include_special_tokens: bool) -> model_pb.DetokenizeRequest:
    return build(model_pb.DetokenizeRequest, token_ids=token_ids, include_special_tokens=include_special_tokens)


def _text(text: Text) -> dict[str, Any]:
    return {"text": text} if isinstance(text, str | bytes) else {"token_ids": text}


def _listed(field: str, texts: Iterable[str]) -> Iterable[str]:
    if isinstance(texts, str):  # protobuf would take it letter by letter
        raise _invalid(field, "must be a list of strings, not one string")
    return texts


def _json(field: str, value: Json | str | None) -> str | None:
    try:
        return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise _invalid(field, f"cannot be written as JSON: {error}") from error


def _settings(settings: Settings) -> generation_pb2.Settings:
    fields: dict[str, Any] = dict(settings)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if fields.get("choices") is not None:
        fields["choices"] = list(_listed("settings.choices", fields["choices"]))
        if not fields["choices"]:  # on the wire it would mean no constraint
            raise _invalid("settings.choices", "is empty")
    if fields.get("context_policy") is not None:
        fields["context_policy"] = f"CONTEXT_POLICY_{fields['context_policy']}".upper().replace("-", "_")
    for name in fields.keys() & {"json_schema", "template_options"}:
        fields[name] = _json(f"settings.{name}", fields[name])
    return build(generation_pb2.Settings, "settings.", **fields)


def _each(field: str, items: Iterable[Item], kind: type[Item], form: str) -> Iterator[tuple[str, Item]]:
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise _invalid(f"{field}[{index}]", f"must be a warmturn.{form}, not a {type(item).__name__}")
        yield f"{field}[{index}].", item


def _tools(tools: Iterable[Tool]) -> list[generation_pb2.Tool]:
    return [
        build(
            generation_pb2.Tool,
            prefix,
            name=tool.name,
            description=tool.description,
            parameters=_json(f"{prefix}parameters", tool.parameters),
        )
        for prefix, tool in _each("tools", tools, Tool, "Tool(name, description, parameters)")
    ]


def _calls(field: str, calls: Iterable[ToolCall]) -> list[generation_pb2.ToolCall]:
    return [
        build(
            generation_pb2.ToolCall, at, id=call.id, name=call.name, arguments=_json(f"{at}arguments", call.arguments)
        )
        for at, call in _each(field, calls, ToolCall, "ToolCall(name, arguments)")
    ]


def _messages(messages: Iterable[Message]) -> list[generation_pb2.Message]:
    return [
        build(
            generation_pb2.Message,
            prefix,
            role=f"ROLE_{message.role}".upper(),
            text=message.text,
            tool_calls=_calls(f"{prefix}tool_calls", message.tool_calls),
            tool_call_id=message.tool_call_id,
            reasoning=message.reasoning,
        )
        for prefix, message in _each("messages", messages, Message, "Message(role, text)")
    ]

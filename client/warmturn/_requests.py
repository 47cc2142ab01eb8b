"""Builds the requests of the sync and asyncio clients."""

import itertools
import json
import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

from google.protobuf import field_mask_pb2

from warmturn.errors import invalid_field
from warmturn.types import AnyMessage, Json, Labels, Message, PydanticModel, Schema, Settings, Tool, ToolCall, Ttl
from warmturn.v1 import generation_pb2
from warmturn.v1 import model_service_pb2 as model_pb
from warmturn.v1 import session_service_pb2 as pb

Built = TypeVar("Built")
Item = TypeVar("Item")
Text = str | Iterable[int]  # or its token ids

_IMPORT_PIECE_BYTES = 1 << 18
_MESSAGE_KEYS = (
    "role",
    "content",
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
    "name",
)  # no template shows a name


def new_id() -> str:
    return uuid.uuid4().hex


def build(kind: Callable[..., Built], prefix: str = "", /, **fields: Any) -> Built:
    """Builds a protobuf message. Values that it cannot hold fail like those that the server refuses."""
    try:
        return kind(**fields)
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        if len(fields) > 1:  # protobuf does not say which field
            for name, value in fields.items():
                build(kind, prefix, **{name: value})
        raise invalid_field(prefix + next(iter(fields)), str(error)) from error


def create(
    session_id: str,
    system_prompt: str,
    messages: Iterable[AnyMessage],
    tools: Iterable[Tool],
    raw: bool,
    ttl: Ttl | None,
    labels: Labels | None,
    settings: Settings,
) -> pb.CreateSessionRequest:
    return build(
        pb.CreateSessionRequest,
        session_id=session_id or new_id(),
        system_prompt=system_prompt,
        messages=_messages(messages),
        tools=_tools(tools),
        raw=raw,
        labels=labels,
        ttl=_ttl(ttl),
        settings=_settings(settings),
    )


def generate(
    session_id: str,
    prompt: str,
    messages: Iterable[AnyMessage],
    tools: Iterable[Tool],
    request_id: str,
    etag: str,
    settings: Settings,
    **others: object,
) -> pb.GenerateRequest:
    return build(
        pb.GenerateRequest,
        session_id=session_id,
        prompt=prompt,
        messages=_messages(messages),
        tools=_tools(tools),
        request_id=request_id or new_id(),
        etag=etag,
        settings=_settings(settings),
        **others,
    )


def update(
    session_id: str,
    system_prompt: str | None,
    tools: Iterable[Tool] | None,
    ttl: Ttl | None,
    labels: Mapping[str, str | None] | None,
    keep_history: bool,
    etag: str,
    settings: Settings,
) -> pb.UpdateSessionRequest:
    paths = [f"settings.{name}" for name in settings] + [f"labels.{key}" for key in labels or ()]
    others = {"system_prompt": system_prompt, "tools": tools, "ttl": ttl}
    paths += [name for name, value in others.items() if value is not None]
    return build(
        pb.UpdateSessionRequest,
        session_id=session_id,
        system_prompt=system_prompt,
        settings=_settings(settings),
        tools=_tools(tools or ()),
        ttl=_ttl(ttl),
        labels={key: value for key, value in (labels or {}).items() if value is not None},
        keep_history=keep_history,
        update_mask=field_mask_pb2.FieldMask(paths=paths),
        etag=etag,
    )


def list_sessions(
    labels: Labels | None, newest_first: bool, omit_system_prompts: bool, page_size: int
) -> pb.ListSessionsRequest:
    order = pb.SESSION_ORDER_LAST_UPDATED if newest_first else None
    return build(
        pb.ListSessionsRequest, labels=labels, order=order, omit_system_prompts=omit_system_prompts, page_size=page_size
    )


def watch(session_id: str, request_id: str, skip_token_count: int) -> pb.WatchTurnRequest:
    if not request_id:  # after a broken stream, the running turn might be another
        raise invalid_field("request_id", "is required: `info().running_turn` has the running turn's")
    return build(pb.WatchTurnRequest, session_id=session_id, request_id=request_id, skip_token_count=skip_token_count)


def append(session_id: str, messages: Iterable[AnyMessage], etag: str) -> pb.AppendMessagesRequest:
    return build(pb.AppendMessagesRequest, session_id=session_id, messages=_messages(messages), etag=etag)


def clear(session_id: str, include_system_prompt: bool, etag: str) -> pb.ClearSessionRequest:
    return build(pb.ClearSessionRequest, session_id=session_id, include_system_prompt=include_system_prompt, etag=etag)


def fork(session_id: str, new_session_id: str, keep_message_count: int | None) -> pb.ForkSessionRequest:
    return build(
        pb.ForkSessionRequest,
        session_id=session_id,
        new_session_id=new_session_id or new_id(),
        keep_message_count=keep_message_count,
    )


def rewind(session_id: str, keep_message_count: int, etag: str) -> pb.RewindSessionRequest:
    return build(pb.RewindSessionRequest, session_id=session_id, keep_message_count=keep_message_count, etag=etag)


def import_pieces(data: bytes, session_id: str) -> tuple[Iterator[pb.ImportSessionRequest], str]:
    """Returns the requests that upload an export, and their routing key."""
    if not isinstance(data, bytes | bytearray):
        raise invalid_field("data", f"must be the bytes of an export, not a {type(data).__name__}")
    first = build(pb.ImportSessionRequest, session_id=session_id)
    with suppress(ValueError, LookupError, TypeError, RecursionError):  # the server says what is wrong with the file
        start = data.index(b"\n") + 1
        session_id = session_id or json.loads(data[start : data.index(b"\n", start)])["id"]
    step = _IMPORT_PIECE_BYTES
    rest = (pb.ImportSessionRequest(data=bytes(data[at : at + step])) for at in range(0, len(data), step))
    return itertools.chain([first], rest), session_id


def chat(
    kind: Callable[..., Built], messages: Iterable[AnyMessage], tools: Iterable[Tool], settings: Settings
) -> Built:
    return build(kind, messages=_messages(messages), tools=_tools(tools), settings=_seeded(settings))


def complete(prompt: Text, settings: Settings) -> model_pb.CompleteRequest:
    return build(model_pb.CompleteRequest, **_text(prompt), settings=_seeded(settings))


def score(text: Text, context: Text, include_logits: bool = False) -> model_pb.ScoreRequest:
    first = {"context" if isinstance(context, str | bytes) else "context_token_ids": context}
    return build(model_pb.ScoreRequest, **_text(text), **first, include_logits=include_logits)


def _pooling(name: str | None) -> str | None:
    return None if name is None else f"POOLING_{name}".upper()


def embed(text: Text, pooling: str | None, normalize: bool) -> model_pb.EmbedRequest:
    given = {"texts": [text]} if isinstance(text, str) else _text(text)
    return build(model_pb.EmbedRequest, **given, pooling=_pooling(pooling), normalize=normalize)


def embed_many(texts: Iterable[str], pooling: str | None, normalize: bool) -> model_pb.EmbedRequest:
    texts = _listed("texts", texts)
    return build(model_pb.EmbedRequest, texts=texts, pooling=_pooling(pooling), normalize=normalize)


def tokenize(text: str, parse_control_tokens: bool, omit_start_token: bool) -> model_pb.TokenizeRequest:
    return build(
        model_pb.TokenizeRequest,
        text=text,
        parse_control_tokens=parse_control_tokens,
        omit_start_token=omit_start_token,
    )


def tokenize_chat(
    messages: Iterable[AnyMessage], tools: Iterable[Tool], options: Json | str | None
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
        raise invalid_field(field, "must be a list of strings, not one string")
    return texts


def _json(field: str, value: Schema | None) -> str | None:
    try:
        if hasattr(value, "model_json_schema"):
            value = cast(PydanticModel, value).model_json_schema()
        return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid_field(field, f"cannot be written as JSON: {error}") from error


def _ttl(ttl: Ttl | None) -> timedelta | None:
    try:
        return ttl if ttl is None or isinstance(ttl, timedelta) else timedelta(seconds=ttl)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid_field("ttl", f"must be a timedelta or a number of seconds: {error}") from error


def _seeded(settings: Settings) -> generation_pb2.Settings:
    """Returns settings that have a seed, so that a retry without a session gives the same reply."""
    return _settings(settings if settings.get("seed") is not None else {**settings, "seed": secrets.randbits(53)})


def _settings(settings: Settings) -> generation_pb2.Settings:
    fields: dict[str, Any] = dict(settings)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if fields.get("choices") is not None:
        fields["choices"] = list(_listed("settings.choices", fields["choices"]))
        if not fields["choices"]:  # on the wire it would mean no constraint
            raise invalid_field("settings.choices", "is empty")
    if fields.get("context_policy") is not None:
        fields["context_policy"] = f"CONTEXT_POLICY_{fields['context_policy']}".upper().replace("-", "_")
    for name in fields.keys() & {"json_schema", "template_options"}:
        fields[name] = _json(f"settings.{name}", fields[name])
    return build(generation_pb2.Settings, "settings.", **fields)


def _each(field: str, items: Iterable[Item], kind: type[Item], form: str) -> Iterator[tuple[str, Item]]:
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise invalid_field(f"{field}[{index}]", f"must be a warmturn.{form}, not a {type(item).__name__}")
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


def _messages(messages: Iterable[AnyMessage]) -> list[generation_pb2.Message]:
    items = (
        _from_dict(f"messages[{at}]", item) if isinstance(item, Mapping) else item for at, item in enumerate(messages)
    )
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
        for prefix, message in _each("messages", items, Message, "Message(role, text) or a dict")
    ]


def _from_dict(field: str, given: Json) -> Message:
    """Reads a message in the form of OpenAI's API."""
    if unknown := [key for key, value in given.items() if value and key not in _MESSAGE_KEYS]:
        raise invalid_field(field, f"has {unknown[0]!r}, and may only have {', '.join(_MESSAGE_KEYS)}")
    content = given.get("content") or ""
    try:
        if isinstance(content, list | tuple):
            content = "".join(part["text"] for part in content)
    except (KeyError, TypeError):
        raise invalid_field(f"{field}.content", "must be a string, or a list of text parts") from None
    try:
        functions = [(call["function"], call.get("id", "")) for call in given.get("tool_calls") or ()]
        calls = [ToolCall(function["name"], function.get("arguments", {}), own) for function, own in functions]
    except (KeyError, TypeError, AttributeError):
        raise invalid_field(f"{field}.tool_calls", "must each have a function, with a name and arguments") from None
    role: Any = "system" if given.get("role") == "developer" else given.get("role")
    return Message(role, content, calls, given.get("tool_call_id") or "", given.get("reasoning_content") or "")

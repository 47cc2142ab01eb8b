"""Builds the requests of the blocking and asyncio clients."""

import base64
import itertools
import json
import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

from google.protobuf import field_mask_pb2

from warmturn.errors import invalid_field
from warmturn.types import AnyMessage, Image, Json, Message, PydanticModel, Schema, Settings, Tool, ToolCall, Ttl
from warmturn.v1 import generation_pb2
from warmturn.v1 import model_service_pb2 as model_pb
from warmturn.v1 import session_service_pb2 as pb

Built = TypeVar("Built")
Item = TypeVar("Item")
Text = str | Iterable[int]  # or its token ids

_IMPORT_PIECE_BYTES = 1 << 18
_MESSAGE_KEYS = "role", "content", "tool_calls", "tool_call_id", "reasoning_content", "name"  # no template shows it


def new_id() -> str:
    return uuid.uuid4().hex


def build(kind: Callable[..., Built], prefix: str = "", /, **fields: Any) -> Built:
    """Builds a protobuf message from a caller's values. Those that it cannot hold fail as the server's refusals do."""
    converted = {name: _CONVERTERS[name](value) if name in _CONVERTERS else value for name, value in fields.items()}
    try:
        return kind(**converted)
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        for name, value in converted.items():  # protobuf does not say which field
            try:
                kind(**{name: value})
            except (TypeError, ValueError, OverflowError, AttributeError):
                raise invalid_field(prefix + name, str(error)) from error
        raise


def update(labels: Mapping[str, str | None], settings: Settings, **fields: Any) -> dict[str, Any]:
    """Returns an update's fields and mask: the settings and labels given, and other fields that are not None."""
    paths = [f"settings.{name}" for name in settings] + [f"labels.{key}" for key in labels]
    paths += [name for name in ("system_prompt", "tools", "ttl", "model") if fields[name] is not None]
    kept = {key: value for key, value in labels.items() if value is not None}
    return {**fields, "labels": kept, "settings": settings, "update_mask": field_mask_pb2.FieldMask(paths=paths)}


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


def score(text: Text, context: Text, model: str, include_logits: bool = False) -> model_pb.ScoreRequest:
    first = {"context" if isinstance(context, str | bytes) else "context_token_ids": context}
    return build(model_pb.ScoreRequest, **text_or_ids(text), **first, model=model, include_logits=include_logits)


def embed(text: Text, **fields: Any) -> model_pb.EmbedRequest:
    given = {"texts": [text]} if isinstance(text, str) else text_or_ids(text)
    return build(model_pb.EmbedRequest, **given, **fields)


def text_or_ids(text: Text) -> dict[str, Any]:
    """Returns a text, or its token ids, as the field of a request."""
    return {"text": text} if isinstance(text, str | bytes) else {"token_ids": text}


def _listed(field: str, texts: Iterable[Item]) -> Iterable[Item]:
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


def seeded(settings: Settings) -> Settings:
    """Returns settings that have a seed, so that a retry without a session gives the same reply."""
    return settings if settings.get("seed") is not None else {**settings, "seed": secrets.randbits(53)}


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


def _tools(tools: Iterable[Tool] | None) -> list[generation_pb2.Tool]:
    return [
        build(
            generation_pb2.Tool,
            prefix,
            name=tool.name,
            description=tool.description,
            parameters=_json(f"{prefix}parameters", tool.parameters),
        )
        for prefix, tool in _each("tools", () if tools is None else tools, Tool, "Tool(name, description, parameters)")
    ]


def _calls(field: str, calls: Iterable[ToolCall]) -> list[generation_pb2.ToolCall]:
    return [
        build(
            generation_pb2.ToolCall, at, id=call.id, name=call.name, arguments=_json(f"{at}arguments", call.arguments)
        )
        for at, call in _each(field, calls, ToolCall, "ToolCall(name, arguments)")
    ]


def _part(field: str, part: str | Image) -> generation_pb2.Part:
    if isinstance(part, str):
        return build(generation_pb2.Part, f"{field}.", text=part)
    if not isinstance(part, bytes | bytearray | memoryview | PathLike):
        raise invalid_field(field, f"must be a text, or an image's bytes or Path, not a {type(part).__name__}")
    try:
        return generation_pb2.Part(
            image=Path(part).expanduser().read_bytes() if isinstance(part, PathLike) else bytes(part)
        )
    except OSError as error:
        raise invalid_field(field, f"is the file {error.filename}, which cannot be read: {error.strerror}") from error


def question(prompt: str, images: Sequence[str | Image], messages: Iterable[AnyMessage]) -> dict[str, Any]:
    """Returns the `prompt` and `messages` of a turn. Images go before the prompt, in its message."""
    if not images:
        return {"prompt": prompt, "messages": messages}
    if list(messages):
        raise invalid_field("images", "and messages are both set: put the images among a message's parts")
    given = [images] if isinstance(images, str | bytes | PathLike) else images
    files = [Path(image) if isinstance(image, str) else image for image in given]
    return {"messages": [Message("user", parts=[*files, *filter(None, [prompt])])]}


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
            metadata=message.metadata,
            parts=[
                _part(f"{prefix}parts[{at}]", part) for at, part in enumerate(_listed(f"{prefix}parts", message.parts))
            ],
        )
        for prefix, message in _each("messages", items, Message, "Message(role, text) or a dict")
    ]


def _from_dict(field: str, given: Json) -> Message:
    """Reads a message in the form of OpenAI's API."""
    if unknown := [key for key, value in given.items() if value and key not in _MESSAGE_KEYS]:
        raise invalid_field(field, f"has {unknown[0]!r}, and may only have {', '.join(_MESSAGE_KEYS)}")
    content = given.get("content") or ""
    try:
        parts = list(map(_part_from_dict, content)) if isinstance(content, list | tuple) else []
    except (KeyError, TypeError, ValueError):
        problem = "must be a string, or a list of text parts and images in data URLs"
        raise invalid_field(f"{field}.content", problem) from None
    text = "".join(part for part in parts if isinstance(part, str)) if parts else content
    try:
        functions = [(call["function"], call.get("id", "")) for call in given.get("tool_calls") or ()]
        calls = [ToolCall(function["name"], function.get("arguments", {}), own) for function, own in functions]
    except (KeyError, TypeError, AttributeError):
        raise invalid_field(f"{field}.tool_calls", "must each have a function, with a name and arguments") from None
    role: Any = "system" if given.get("role") == "developer" else given.get("role")
    message = Message(role, text, calls, given.get("tool_call_id") or "", given.get("reasoning_content") or "")
    return replace(message, parts=parts) if any(isinstance(part, bytes) for part in parts) else message


def _part_from_dict(part: Json) -> str | bytes:
    if "image_url" not in part:
        text: str = part["text"] + ""  # which fails for anything else
        return text
    _, data = part["image_url"]["url"].split(";base64,", 1)
    return base64.b64decode(data)


# By the name of a request's field.
_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "messages": _messages,
    "tools": _tools,
    "settings": _settings,
    "ttl": _ttl,
    "texts": lambda texts: _listed("texts", texts),
    "documents": lambda texts: _listed("documents", texts),
    "template_options": lambda options: _json("template_options", options),
    "pooling": lambda name: None if name is None else f"POOLING_{name}".upper(),
}

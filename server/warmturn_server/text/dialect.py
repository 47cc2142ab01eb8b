"""Rewrites a conversation into what one chat template can take, so that no part of it is lost or refused."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import Message, Role, Tool, ToolCall
from warmturn_server.text.tools.call_format import CallFormat

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class SystemPlace(Enum):
    """Where a template shows system messages."""

    ANYWHERE = auto()
    FIRST = auto()  # only one, so all are joined there
    NOWHERE = auto()  # so they go into the first question


class ToolsPlace(Enum):
    """Where a template looks for the declarations of tools."""

    VARIABLE = auto()
    XML_TOOLS_VARIABLE = auto()
    FUNCTIONS_VARIABLE = auto()  # as JSON text
    SYSTEM_KEY = auto()  # as JSON text, under the system message's `tools`
    SYSTEM_TEXT = auto()  # it has a format for calls, and leaves the tools to the system prompt


@dataclass(frozen=True)
class Dialect:
    """What a template needs beyond transformers' conventions. tools/detection.py finds it by trial."""

    system_place: SystemPlace = SystemPlace.ANYWHERE
    tools_place: ToolsPlace = ToolsPlace.VARIABLE
    calls_in_content: CallFormat | None = None
    has_one_call_a_message: bool = False
    has_short_call_ids: bool = False  # of nine letters and digits
    refuses_text_with_reasoning: bool = False  # in a message with calls
    prints_text_arguments: bool = False  # it takes a call's arguments as text too, and writes that as it is

    def adapt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        """Returns the messages as the template can take them."""
        adapted = list(messages)
        if tools and self.tools_place is ToolsPlace.SYSTEM_TEXT and self.calls_in_content:
            adapted.insert(
                bool(adapted and adapted[0].role is Role.SYSTEM), Message(Role.SYSTEM, self._describe(tools))
            )
        elif tools and self.tools_place is ToolsPlace.SYSTEM_KEY and not (adapted and adapted[0].role is Role.SYSTEM):
            adapted.insert(0, Message(Role.SYSTEM, ""))
        if self.system_place is not SystemPlace.ANYWHERE or self.tools_place is ToolsPlace.SYSTEM_TEXT:
            adapted = self._with_one_system_message(adapted)
        if not any(message.tool_calls for message in adapted):
            return adapted
        adapted = _with_call_ids(adapted, self.has_short_call_ids)
        if self.refuses_text_with_reasoning:
            adapted = [
                replace(m, text="", reasoning=f"{m.reasoning}\n\n{m.text}")
                if m.tool_calls and m.text and m.reasoning
                else m
                for m in adapted
            ]
        return _one_call_each(adapted) if self.has_one_call_a_message else adapted

    def _describe(self, tools: Sequence[Tool]) -> str:
        assert self.calls_in_content is not None
        lines = "\n".join(json_text.write(declaration(tool)["function"]) for tool in tools)
        example = "".join(self.calls_in_content.write([ToolCall("NAME", '{"KEY": "VALUE"}')]))
        return f"You can call these functions:\n{lines}\n\nTo call one, write:\n{example}"

    def _with_one_system_message(self, messages: list[Message]) -> list[Message]:
        texts = [message.text for message in messages if message.role is Role.SYSTEM]
        rest = [message for message in messages if message.role is not Role.SYSTEM]
        if not texts:
            return messages
        if self.system_place is not SystemPlace.NOWHERE:
            return [Message(Role.SYSTEM, "\n\n".join(texts)), *rest]
        if not rest or rest[0].role is not Role.USER:
            return [Message(Role.USER, "\n\n".join(texts)), *rest]
        return [rest[0].with_parts(["\n\n".join([*texts, ""]), *rest[0].parts]), *rest[1:]]


def declaration(tool: Tool, *, is_simplified: bool = False) -> Json:
    """Returns a tool as templates expect it. A simplified one is for those that fail on rarer forms of schemas."""
    schema = json_text.parse(tool.schema)
    parameters = _simplified({"type": "object", "properties": {}, **schema}) if is_simplified else schema
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _simplified(schema: Any) -> Json:
    """Returns a schema in which every part is an object with a single type, and not the type null."""
    own = dict(schema) if isinstance(schema, dict) else {}
    types = list(stated) if isinstance(stated := own.get("type"), list) else [stated]
    for key in ("anyOf", "oneOf"):
        if isinstance(own.get(key), list):
            own[key] = [_simplified(part) for part in own[key] if part != {"type": "null"}]
            types += [part["type"] for part in own[key]]
    own["type"] = next((kind for kind in types if kind not in (None, "null")), "object" if "$ref" in own else "string")
    if isinstance(own.get("properties"), dict):
        own["properties"] = {name: {"description": "", **_simplified(part)} for name, part in own["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(part := own.pop(key, None), dict):
            own[key] = _simplified(part)
    return own


def _with_call_ids(messages: list[Message], are_short: bool) -> list[Message]:
    """Gives every call and result an id, since templates match them by it. A result without one goes by its order."""

    def spelled(call_id: str) -> str:
        is_usable = not are_short or _SHORT_ID.fullmatch(call_id)
        return call_id if is_usable else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    result: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = (
                replace(call, id=spelled(call.id or f"call_{index}_{n}")) for n, call in enumerate(message.tool_calls)
            )
            message = replace(message, tool_calls=tuple(calls))
            unanswered = list(reversed(message.tool_calls))
        elif message.role is Role.TOOL:
            next_id = unanswered.pop().id if unanswered else f"call_{index}"
            message = replace(message, tool_call_id=spelled(message.tool_call_id or next_id))
        result.append(message)
    return result


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Splits a message of several calls, and puts each call just before its result."""
    result: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message.role is not Role.TOOL:
            result += waiting.values()
            waiting = {call.id: Message(Role.ASSISTANT, "", (call,)) for call in message.tool_calls[1:]}
            message = replace(message, tool_calls=message.tool_calls[:1]) if waiting else message
        elif message.tool_call_id in waiting:
            result.append(waiting.pop(message.tool_call_id))
        result.append(message)
    return [*result, *waiting.values()]

"""Reads the items that callers send to Responses and Conversations into messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.http import translation
from warmturn_server.frontend.http.errors import bad_value, not_found, unsupported
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.fields import FieldReader, convert
from warmturn_server.frontend.http.openai import items
from warmturn_server.frontend.http.openai.shared_fields import Content, read_role, reasoning_of, text_of, with_content
from warmturn_server.generation import image_files
from warmturn_server.generation.limits import check_count, check_metadata, is_session_id
from warmturn_server.models.files import Json
from warmturn_server.sessions.session import Messages, Session, new_message_info
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text import json_text
from warmturn_server.text.messages import Message, Role
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop_if_large

_MAX_CALLS_IN_A_MESSAGE = 1000
_MAX_REFERENCES = 2048
_READ_BYTES = 64 << 10  # what a tenant is charged for looking one reference up, as if it had sent them
_ITEM_KEYS = "type", "id", "call_id", "status"


class _MessageItem(Struct):
    role: str
    content: Content
    metadata: dict[str, str] | None = None


class _ReasoningItem(Struct):
    content: list[Json] | None = None
    summary: list[Json] | None = None


class _CallItem(Struct):
    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""  # of a custom tool


class _OutputItem(Struct):
    output: Content | None = None
    call_id: str | None = None


async def read(http: Exchange, given: Sequence[Json], field: str, context: Session | None = None) -> Messages:
    """Returns the messages that items make up. A reference whose id names no session is looked up in `context`."""
    references = await off_loop_if_large(
        64 * len(given), lambda: [i for i, own in enumerate(given) if _is_reference(own)]
    )
    check_count(field, len(references), "references", _MAX_REFERENCES)
    resolved: list[Json | None] = list(given)
    found_ids, size = set[str](), 0
    for index in references:
        message, item = await _find(http, given[index], f"{field}[{index}].id", context)
        # Several runs of one reply's text are one stored item.
        resolved[index] = None if item["id"] in found_ids else item
        found_ids.add(item["id"])
        most = http.backend.limits.max_request_size
        check_count(
            field, size := size + message.size // len(items.write_items(message)), "bytes", most, "--max-message-size"
        )
    messages = await off_loop_if_large(http.body_size + size, _read_items, resolved, field, http.fields)
    return await image_files.inspected(messages)


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)


async def _find(http: Exchange, reference: Json, param: str, context: Session | None) -> tuple[Message, Json]:
    given_id = convert(reference.get("id"), str, param)

    async def find() -> tuple[int, Message, Json]:
        session = context
        if is_session_id(session_id := items.session_of(given_id)):
            session = await http.backend.sessions.manager.get(SessionKey(http.tenant, session_id))
        if not session:
            raise not_found("item", given_id)
        return await items.find_item(http, session, given_id)

    try:
        return (await http.load(find, lambda found: found[1].size, _READ_BYTES))[1:]
    except RequestError as error:
        if error.reason is Reason.SESSION_NOT_FOUND:
            raise not_found("item", given_id, param) from None
        raise


def _read_items(given: Sequence[Json | None], field: str, reader: FieldReader) -> Messages:
    messages: list[Message] = []
    for index, item in enumerate(given):
        checkpoint()
        if item is None:
            continue
        if (message := _read_item(item, path := f"{field}[{index}]")) is None:
            reader.ignore(path)
        elif messages and _goes_on(last := messages[-1], message):
            text, calls = last.text or message.text, last.tool_calls + message.tool_calls
            messages[-1] = replace(last, text=text, tool_calls=calls, metadata=last.metadata or message.metadata)
        else:
            is_custom = item.get("type") == "custom_tool_call_output"
            info = replace(
                new_message_info(), is_developer=item.get("role") == "developer", answers_custom_call=is_custom
            )
            messages.append(replace(message, info=info))
    return tuple(messages)


def _read_item(item: Json, path: str) -> Message | None:
    """Returns None for what only another server can read, or has done."""
    match kind := str(item.get("type") or "message"):
        case "message":
            message, where = convert(item, _MessageItem, path), f"{path}.content"
            metadata, reasoning = (
                check_metadata(message.metadata, f"{path}.metadata"),
                reasoning_of(message.content, where),
            )
            empty = Message(read_role(message.role, path), "", reasoning=reasoning, metadata=metadata)
            if empty.role is Role.ASSISTANT:  # its items are joined
                return replace(empty, text=text_of(message.content, where))
            return with_content(empty, message.content, where)
        case "reasoning":
            thought = convert(item, _ReasoningItem, path)
            name = "content" if thought.content else "summary"
            text = text_of(getattr(thought, name), f"{path}.{name}")
            return Message(Role.ASSISTANT, "", reasoning=text) if text else None
        case "function_call" | "custom_tool_call":
            own = convert(item, _CallItem, path)
            names = own.call_id or "", own.namespace or ""
            if kind == "custom_tool_call":
                return Message(Role.ASSISTANT, "", (translation.earlier_custom_call(own.name, own.input, *names),))
            return Message(Role.ASSISTANT, "", (translation.earlier_call(own.name, own.arguments or "", *names),))
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, _OutputItem, path)
            return with_content(
                Message(Role.TOOL, "", tool_call_id=result.call_id or ""), result.output, f"{path}.output"
            )
        case "compaction":
            try:
                return items.read_summary(convert(item.get("encrypted_content"), str, f"{path}.encrypted_content"))
            except ValueError:
                raise bad_value(f"{path}.encrypted_content", "is damaged") from None
    return _read_built_in(item, kind, path)


def _read_built_in(item: Json, kind: str, path: str) -> Message | None:
    """Reads the call or result of one of OpenAI's own tools as a function's, if a client ran it."""
    is_call, is_result = kind.endswith("_call"), kind.endswith("_output")
    if not (is_call or is_result or kind.startswith(("mcp_", "program"))):
        raise unsupported(f"{path}.type", kind)
    call_id = item.get("call_id") or (item.get("id") if kind == "local_shell_call_output" else None)
    if not isinstance(call_id, str) or kind.startswith(("mcp_", "program", "computer_")):
        return None
    rest = {key: value for key, value in item.items() if key not in _ITEM_KEYS}
    if is_call:
        return Message(Role.ASSISTANT, "", (translation.earlier_call(kind.removesuffix("_call"), rest, call_id),))
    return Message(Role.TOOL, own if isinstance(own := rest.get("output"), str) else json_text.write(rest), (), call_id)


def _goes_on(last: Message, item: Message) -> bool:
    """Returns whether an item is part of the same reply as the items before it."""
    is_reply = last.role is item.role is Role.ASSISTANT
    if not is_reply or item.reasoning or len(last.tool_calls) >= _MAX_CALLS_IN_A_MESSAGE:
        return False
    return bool(item.tool_calls) or not last.text

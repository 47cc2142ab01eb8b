"""Converts between a session's messages and the items of Responses and Conversations, and lists them in pages.

An assistant message has an item for its reasoning, its text and each call. An item's id holds its message's.
"""

import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn_server.frontend.http import choices, fields
from warmturn_server.frontend.http.errors import bad_value, not_found, unsupported
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.generation.events import FinishReason
from warmturn_server.generation.limits import MAX_PAGE_BYTES
from warmturn_server.models.files import Json
from warmturn_server.sessions.session import Messages, Session, new_message_info
from warmturn_server.text.messages import Message, Role, ToolCall
from warmturn_server.util.fair_pool import checkpoint

UNFINISHED = *choices.CUT_SHORT, FinishReason.CANCELLED
_MAX_CALLS_IN_A_MESSAGE = 1000
_LATER_RUN = re.compile(r"((?:msg|rs)_[0-9a-f]{16})_\d+")


class _MessageItem(Struct):
    role: str
    content: fields.Content


class _ReasoningItem(Struct):
    content: list[Json] | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None


class _CallItem(Struct):
    call_id: str
    name: str
    arguments: str


class _OutputItem(Struct):
    call_id: str
    output: fields.Content


class _PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def read_items(given: Sequence[Json], field: str) -> Messages:
    """Returns the messages that items make up, each with its id."""
    messages: list[Message] = []
    for index, item in enumerate(given):
        checkpoint()
        message = _read_item(item, f"{field}[{index}]")
        if messages and _goes_on(last := messages[-1], message):
            messages[-1] = replace(
                last, text=last.text or message.text, tool_calls=last.tool_calls + message.tool_calls
            )
        else:
            info = replace(new_message_info(), is_developer=item.get("role") == "developer")
            messages.append(replace(message, info=info))
    return tuple(messages)


def _read_item(item: Json, path: str) -> Message:
    match item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"):
        case "message":
            message = fields.convert(item, _MessageItem, path)
            return Message(fields.read_role(message.role, path), fields.text_of(message.content, f"{path}.content"))
        case "reasoning":
            thought = fields.convert(item, _ReasoningItem, path)
            if thought.encrypted_content and not thought.content:
                raise bad_value(f"{path}.encrypted_content", "is another server's, and cannot be read")
            name = "content" if thought.content else "summary"
            return Message(Role.ASSISTANT, "", reasoning=fields.text_of(getattr(thought, name), f"{path}.{name}"))
        case "function_call":
            call = fields.convert(item, _CallItem, path)
            return Message(Role.ASSISTANT, "", (ToolCall(call.name, call.arguments, call.call_id),))
        case "function_call_output":
            result = fields.convert(item, _OutputItem, path)
            return Message(Role.TOOL, fields.text_of(result.output, f"{path}.output"), tool_call_id=result.call_id)
        case other:
            raise unsupported(f"{path}.type", other)


def _goes_on(last: Message, item: Message) -> bool:
    """Returns whether an item is part of the same reply as the items before it."""
    if (
        not (last.role is item.role is Role.ASSISTANT)
        or item.reasoning
        or len(last.tool_calls) >= _MAX_CALLS_IN_A_MESSAGE
    ):
        return False
    return bool(item.tool_calls) or not last.text


def write_items(message: Message) -> list[Json]:
    """Returns the items of a message that has its `info`. There is always at least one."""
    info = message.info
    assert info is not None
    if message.role is Role.TOOL:
        result = {"type": "function_call_output", "id": f"fco_{info.id}", "status": "completed"}
        return [{**result, "call_id": message.tool_call_id, "output": message.text}]
    if message.role is not Role.ASSISTANT:
        role, content = (
            "developer" if info.is_developer else message.role.value,
            {"type": "input_text", "text": message.text},
        )
        return [{"type": "message", "id": f"msg_{info.id}", "status": "completed", "role": role, "content": [content]}]
    items = [reasoning_item(f"rs_{info.id}", [reasoning_part(message.reasoning)], "completed")] * bool(
        message.reasoning
    )
    if message.text or not (items or message.tool_calls):
        items.append(message_item(f"msg_{info.id}", [text_part(message.text, [])], "completed"))
    items += [
        call_item(f"fc_{info.id}_{number}", call, "completed") for number, call in _numbered_calls(message).items()
    ]
    if info.finish_reason in UNFINISHED and not message.tool_calls:
        items[-1]["status"] = "incomplete"
    return items


def without_item(message: Message, item_id: str) -> Message | None:
    """Returns what is left of a message once one of its items is deleted."""
    if len(write_items(message)) == 1:
        return None
    match item_id.partition("_")[0]:
        case "rs":
            return replace(message, reasoning="")
        case "msg":
            return replace(message, text="")
    assert message.info is not None
    calls = _numbered_calls(message)
    del calls[int(item_id.rpartition("_")[2])]
    return replace(message, tool_calls=tuple(calls.values()), info=replace(message.info, call_numbers=tuple(calls)))


def _numbered_calls(message: Message) -> dict[int, ToolCall]:
    """Returns a message's calls by the numbers in their items' ids."""
    numbers = message.info.call_numbers if message.info else ()
    is_usable = len(numbers) == len(set(numbers)) == len(message.tool_calls)  # an import may hold anything
    return dict(zip(numbers, message.tool_calls, strict=True) if is_usable else enumerate(message.tool_calls))


def message_item(item_id: str, content: list[Json], status: str) -> Json:
    """Returns the item of a reply's text."""
    return {"type": "message", "id": item_id, "status": status, "role": "assistant", "content": content}


def reasoning_item(item_id: str, content: list[Json], status: str) -> Json:
    """Returns the item of a reply's reasoning. It is given whole, so it has no summary."""
    return {"type": "reasoning", "id": item_id, "status": status, "summary": [], "content": content}


def call_item(item_id: str, call: ToolCall, status: str) -> Json:
    """Returns the item of a tool call."""
    item = {"type": "function_call", "id": item_id, "status": status}
    return {**item, "call_id": call.id, "name": call.name, "arguments": call.arguments}


def text_part(text: str, logprobs: list[Json]) -> Json:
    """Returns the content of a reply's text."""
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def reasoning_part(text: str) -> Json:
    """Returns the content of a reply's reasoning."""
    return {"type": "reasoning_text", "text": text}


def item_list(items: list[Json], *, has_more: bool = False) -> Json:
    """Returns a page of items."""
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


async def find_item(http: Exchange, session: Session, item_id: str) -> tuple[int, Message, Json]:
    """Returns an item, after its message's position and that message."""
    item_id = _stored_id(item_id)
    async with aclosing(http.backend.sessions.walker.walk(session, (), _message_id(item_id))) as messages:
        async for position, message in messages:
            if item := next((own for own in write_items(message) if own["id"] == item_id), None):
                return position, message, item
            break
    raise not_found("item", item_id)


async def send_page(http: Exchange, session: Session, pending: Messages = ()) -> None:
    """Sends the page of a session's items that the query asks for. `pending` messages follow the stored ones."""
    query, page, size = fields.read_query(http.request.query_params, _PageQuery), list[Json](), 0
    after, backwards = _stored_id(query.after) if query.after else None, query.order == "desc"
    walk = http.backend.sessions.walker.walk(session, pending, after and _message_id(after), backwards=backwards)
    async with aclosing(walk) as messages:
        async for _, message in messages:
            own = write_items(message)[:: -1 if backwards else 1]
            if after:
                if after not in (ids := [item["id"] for item in own]):
                    break
                own, after = own[ids.index(after) + 1 :], None
            if own and (len(page) >= query.limit or size > MAX_PAGE_BYTES):
                return await http.send_json(item_list(page[: query.limit], has_more=True), size)
            page, size = page + own, size + (message.size if own else 0)
    if after:
        raise not_found("item", after, "after")
    return await http.send_json(item_list(page[: query.limit], has_more=len(page) > query.limit), size)


def _stored_id(item_id: str) -> str:
    """Returns the id of the stored item that holds an item of a response.

    A response has an item for each run of text or reasoning, such as before and after a call. Its message joins them.
    """
    return run[1] if (run := _LATER_RUN.fullmatch(item_id)) else item_id


def _message_id(item_id: str) -> str:
    kind, _, rest = item_id.partition("_")
    return rest.rpartition("_")[0] if kind == "fc" else rest

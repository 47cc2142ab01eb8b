"""Writes a session's messages as the items of Responses and Conversations, finds them, and lists them in pages.

An assistant message has an item for its reasoning, its text and each call. An item's id holds its message's, and
if a stored response generated it, its session's too, so that the id alone finds it.
"""

import base64
import re
import secrets
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn_server.frontend.http import fields
from warmturn_server.frontend.http.errors import not_found
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.openai import choices
from warmturn_server.frontend.http.translation import data_url, written_arguments
from warmturn_server.generation.events import FinishReason
from warmturn_server.generation.limits import MAX_PAGE_BYTES
from warmturn_server.models.files import Json
from warmturn_server.sessions.session import Messages, Session
from warmturn_server.text.messages import Message, MessageInfo, Role, ToolCall

UNFINISHED = *choices.CUT_SHORT, FinishReason.CANCELLED
_IN_SESSION = "-in-"
_COMPACTION_PREFIX = "warmturn-summary:"
_SUMMARY_HEADING = "This is a summary of the conversation so far. Go on from it.\n\n"
_LATER_RUN = re.compile(r"((?:msg|rs)_[0-9a-f]{16})_\d+")


class _PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def item_id(prefix: str, info: MessageInfo, number: int | None = None) -> str:
    """Returns the id of one of a message's items."""
    return f"{prefix}_{info.id}{'' if number is None else f'_{number}'}{info.origin and _IN_SESSION + info.origin}"


def session_of(given_id: str) -> str:
    """Returns the id of the session that an item's id names, if it names one."""
    return given_id.partition(_IN_SESSION)[2]


def write_items(message: Message) -> list[Json]:
    """Returns the items of a message that has its `info`. There is always at least one, and each has its metadata."""
    return [item | {"metadata": message.metadata} if message.metadata else item for item in _items_of(message)]


def _items_of(message: Message) -> list[Json]:
    info = message.info
    assert info is not None
    if message.role is Role.TOOL:
        kind = "custom_tool_call_output" if info.answers_custom_call else "function_call_output"
        result = {"type": kind, "id": item_id("fco", info), "status": "completed"}
        return [
            {
                **result,
                "call_id": message.tool_call_id,
                "output": _content_of(message) if message.images else message.text,
            }
        ]
    if message.role is not Role.ASSISTANT:
        role, content = "developer" if info.is_developer else message.role.value, _content_of(message)
        return [
            {"type": "message", "id": item_id("msg", info), "status": "completed", "role": role, "content": content}
        ]
    items = [reasoning_item(item_id("rs", info), [reasoning_part(message.reasoning)], "completed")] * bool(
        message.reasoning
    )
    if message.text or not (items or message.tool_calls):
        items.append(message_item(item_id("msg", info), [text_part(message.text, [])], "completed"))
    items += [
        call_item(item_id("fc", info, number), call, "completed") for number, call in _numbered_calls(message).items()
    ]
    if info.finish_reason in UNFINISHED and not message.tool_calls:
        items[-1]["status"] = "incomplete"
    return items


def _content_of(message: Message) -> list[Json]:
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in message.parts or [""]
    ]


def without_item(message: Message, given_id: str) -> Message | None:
    """Returns what is left of a message once one of its items is deleted."""
    if len(write_items(message)) == 1:
        return None
    match given_id.partition("_")[0]:
        case "rs":
            return replace(message, reasoning="")
        case "msg":
            return replace(message, text="")
    assert message.info is not None
    calls = _numbered_calls(message)
    del calls[int(_stored_id(given_id).rpartition("_")[2])]
    return replace(message, tool_calls=tuple(calls.values()), info=replace(message.info, call_numbers=tuple(calls)))


def _numbered_calls(message: Message) -> dict[int, ToolCall]:
    """Returns a message's calls by the numbers in their items' ids."""
    numbers = message.info.call_numbers if message.info else ()
    is_usable = len(numbers) == len(set(numbers)) == len(message.tool_calls)  # an import may hold anything
    return dict(zip(numbers, message.tool_calls, strict=True) if is_usable else enumerate(message.tool_calls))


def message_item(given_id: str, content: list[Json], status: str) -> Json:
    """Returns the item of a reply's text."""
    return {"type": "message", "id": given_id, "status": status, "role": "assistant", "content": content}


def reasoning_item(given_id: str, content: list[Json], status: str) -> Json:
    """Returns the item of a reply's reasoning."""
    return {"type": "reasoning", "id": given_id, "status": status, "summary": [], "content": content}


def call_item(given_id: str, call: ToolCall, status: str, written: str | None = None) -> Json:
    """Returns the item of a tool call. `written` is its arguments or input so far, if it is unfinished."""
    kind, key = ("custom_tool_call", "input") if call.is_custom else ("function_call", "arguments")
    name = {"name": call.name.removeprefix(f"{call.namespace}."), "namespace": call.namespace}
    item = {"type": kind, "id": given_id, "status": status, "call_id": call.id}
    text = written_arguments(call) if written is None else written
    return {**item, **(name if call.namespace else {"name": call.name}), key: text}


def compaction_item(summary: str) -> Json:
    """Returns the item that stands for a history. Despite its field's name, the summary is only encoded."""
    content = _COMPACTION_PREFIX + base64.urlsafe_b64encode(summary.encode()).decode()
    return {"type": "compaction", "id": f"cmp_{secrets.token_hex(8)}", "encrypted_content": content}


def read_summary(content: str) -> Message | None:
    """Returns the message that a compaction item stands for, or None if another server wrote it."""
    if not content.startswith(_COMPACTION_PREFIX):
        return None
    summary = base64.b64decode(content.removeprefix(_COMPACTION_PREFIX), b"-_", validate=True).decode()
    return Message(Role.USER, _SUMMARY_HEADING + summary)


def is_summary(message: Message) -> bool:
    """Returns whether a message came from a compaction item."""
    return message.text.startswith(_SUMMARY_HEADING)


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


async def find_item(http: Exchange, session: Session, given_id: str) -> tuple[int, Message, Json]:
    """Returns an item, after its message's position and that message."""
    given_id = _stored_id(given_id)
    async with aclosing(http.backend.sessions.walker.walk(session, (), _message_id(given_id))) as messages:
        async for position, stored in messages:
            message = await http.backend.sessions.walker.with_images(stored)
            if item := next((own for own in write_items(message) if _stored_id(own["id"]) == given_id), None):
                return position, message, item
            break
    raise not_found("item", given_id)


async def send_page(http: Exchange, session: Session, pending: Messages = ()) -> None:
    """Sends the page of a session's items that the query asks for. `pending` messages follow the stored ones."""
    query, page, size = fields.read_query(http.request.query_params, _PageQuery), list[Json](), 0
    after, backwards = _stored_id(query.after) if query.after else None, query.order == "desc"
    walk = http.backend.sessions.walker.walk(session, pending, after and _message_id(after), backwards=backwards)
    async with aclosing(walk) as messages:
        async for _, stored in messages:
            is_full = len(page) >= query.limit or size > MAX_PAGE_BYTES
            message = stored if after or is_full else await http.backend.sessions.walker.with_images(stored)
            own = write_items(message)[:: -1 if backwards else 1]
            if after:
                if after not in (ids := [_stored_id(item["id"]) for item in own]):
                    break
                own, after = own[ids.index(after) + 1 :], None
            if own and is_full:
                return await http.send_json(item_list(page[: query.limit], has_more=True), size)
            page, size = page + own, size + (message.size if own else 0)
    if after:
        raise not_found("item", after, "after")
    return await http.send_json(item_list(page[: query.limit], has_more=len(page) > query.limit), size)


def _stored_id(given_id: str) -> str:
    """Returns the id of the stored item that holds an item of a response, without its session's.

    A response has an item for each run of text or reasoning, such as before and after a call. Its message joins them.
    """
    own = given_id.partition(_IN_SESSION)[0]
    return run[1] if (run := _LATER_RUN.fullmatch(own)) else own


def _message_id(given_id: str) -> str:
    kind, _, rest = given_id.partition("_")
    return rest.rpartition("_")[0] if kind == "fc" else rest

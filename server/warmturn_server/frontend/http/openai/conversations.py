"""/v1/conversations. A conversation is a session, and its metadata are the session's labels."""

import re
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.http import fields
from warmturn_server.frontend.http.errors import bad_value, not_found
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import input_items, items
from warmturn_server.generation.limits import check_count, check_labels, is_session_id
from warmturn_server.models.files import Json
from warmturn_server.sessions.chains import is_chain
from warmturn_server.sessions.session import Messages, Session, Setup, new_id
from warmturn_server.sessions.store.interface import SessionKey

_MAX_ITEMS = 10_000
_FILTER = re.compile(r"metadata\[(.*)\]", re.DOTALL)


class _ListQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["desc"] = "desc"


class _Request(Struct):
    items: list[Json] = []
    metadata: dict[str, str] = {}


class _Update(Struct):
    metadata: dict[str, str] = {}


async def find(http: Exchange, conversation_id: str, param: str = "") -> Session:
    """Returns the caller's session of that id."""
    http.identify(conversation_id)
    try:
        if is_session_id(conversation_id):
            return await http.backend.sessions.manager.get(SessionKey(http.tenant, conversation_id))
    except RequestError as error:
        if error.reason is not Reason.SESSION_NOT_FOUND:
            raise
    raise not_found("conversation", conversation_id, param)


async def create(http: Exchange) -> None:
    """Stores a new session. Nothing is computed yet, since the next response's instructions and tools come first."""
    messages, labels = await _read(http)
    setup = Setup(ttl_seconds=http.backend.default_ttl_seconds, labels=labels or None)
    http.identify((key := SessionKey(http.tenant, f"conv_{new_id()}")).id)
    await _send(http, await http.backend.sessions.manager.create(key, setup, messages, prefills=False))


async def list_conversations(http: Exchange) -> None:
    """Sends a page of the sessions that have all the `metadata[KEY]=VALUE` of the query, the last changed first."""
    query, given = fields.read_query(http.request.query_params, _ListQuery), http.request.query_params.items()
    labels = check_labels({key[1]: value for name, value in given if (key := _FILTER.fullmatch(name))})
    after = await find(http, query.after, "after") if query.after else None
    page, has_more = await http.backend.sessions.catalog.recent(http.tenant, labels, after, query.limit, is_chain)
    size = sum(len(str(session.setup.labels)) for session in page)
    await http.send_json(items.item_list(list(map(_describe, page)), has_more=has_more), size)


async def retrieve(http: Exchange) -> None:
    """Describes a session."""
    await _send(http, await _find(http))


async def update(http: Exchange) -> None:
    """Replaces a session's labels."""
    session = await _find(http)
    labels = check_labels((await http.read(partial(http.fields.read, kind=_Update))).metadata)
    await _send(http, await http.backend.sessions.annotations.set_labels(session.key, labels, "", replaces=True))


async def delete(http: Exchange) -> None:
    """Deletes a session, with its items and responses."""
    await http.backend.sessions.manager.delete((session := await _find(http)).key, "")
    await http.send_json({"id": session.key.id, "object": "conversation.deleted", "deleted": True})


async def add_items(http: Exchange) -> None:
    """Appends items."""
    session, (messages, _) = await _find(http), await _read(http)
    if not messages:
        raise bad_value("items", "is empty")
    await http.backend.sessions.manager.append(session.key, messages, "", prefills=False)
    added = [item for message in messages for item in items.write_items(message)]
    await http.send_json(items.item_list(added), sum(message.size for message in messages))


async def list_items(http: Exchange) -> None:
    """Sends a page of items."""
    await items.send_page(http, await _find(http))


async def retrieve_item(http: Exchange) -> None:
    """Sends one item."""
    _, message, item = await items.find_item(http, await _find(http), http.request.path_params["item_id"])
    await http.send_json(item, message.size)


async def update_item(http: Exchange) -> None:
    """Replaces the metadata of an item's message, and sends the item."""
    session, item_id = await _find(http), http.request.path_params["item_id"]
    metadata = (await http.read(partial(http.fields.read, kind=_Update))).metadata
    _, message, item = await items.find_item(http, session, item_id)
    assert message.info is not None
    await http.backend.sessions.annotations.set_metadata(session.key, message.info.id, metadata, "", replaces=True)
    await http.send_json(item | {"metadata": metadata}, message.size)


async def delete_item(http: Exchange) -> None:
    """Removes one item, and describes its conversation."""
    session, item_id = await _find(http), http.request.path_params["item_id"]
    position, message, _ = await items.find_item(http, session, item_id)
    rest = items.without_item(message, item_id)
    await _send(http, await http.backend.sessions.manager.replace_message(session.key, position, rest, session.etag))


async def _find(http: Exchange) -> Session:
    return await find(http, http.request.path_params["conversation_id"])


async def _send(http: Exchange, session: Session) -> None:
    await http.send_json(_describe(session))


def _describe(session: Session) -> Json:
    """OpenAI's object lacks the last two fields, which a list of chats needs."""
    state = session.state
    about = {"id": session.key.id, "object": "conversation", "created_at": int(state.created_at.timestamp())}
    more = {"updated_at": int(state.updated_at.timestamp()), "preview": state.preview}
    return {**about, "metadata": session.setup.labels or {}, **more}


async def _read(http: Exchange) -> tuple[Messages, dict[str, str]]:
    request = await http.read(partial(http.fields.read, kind=_Request))
    check_count("items", len(request.items), "entries", _MAX_ITEMS)
    return await input_items.read(http, request.items, "items"), check_labels(request.metadata)


_ONE = "/v1/conversations/{conversation_id}"
_FIELD_NAMES = {"messages": "items"}
ENDPOINTS = [
    Endpoint("POST", "/v1/conversations", "CreateConversation", create, field_names=_FIELD_NAMES),
    Endpoint("GET", "/v1/conversations", "ListConversations", list_conversations, is_quota_exempt=True),
    Endpoint("GET", _ONE, "RetrieveConversation", retrieve, is_quota_exempt=True),
    Endpoint("POST", _ONE, "UpdateConversation", update),
    Endpoint("DELETE", _ONE, "DeleteConversation", delete, is_quota_exempt=True),
    Endpoint("POST", _ONE + "/items", "CreateConversationItems", add_items, field_names=_FIELD_NAMES),
    Endpoint("GET", _ONE + "/items", "ListConversationItems", list_items, is_quota_exempt=True),
    Endpoint("GET", _ONE + "/items/{item_id}", "RetrieveConversationItem", retrieve_item, is_quota_exempt=True),
    Endpoint("POST", _ONE + "/items/{item_id}", "UpdateConversationItem", update_item),
    Endpoint("DELETE", _ONE + "/items/{item_id}", "DeleteConversationItem", delete_item, is_quota_exempt=True),
]

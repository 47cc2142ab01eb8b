"""/v1/responses. A stored response is a turn of a session: of its conversation, or else of its chain of responses."""

import re
from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct, structs

from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.http import errors, fields, translation
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import choices, conversations, input_items, items
from warmturn_server.frontend.http.openai.response_builder import ResponseBuilder
from warmturn_server.frontend.http.openai.response_request import ResponseRequest, handling_in, read_request
from warmturn_server.generation.events import Event, Finish, Token
from warmturn_server.generation.limits import is_session_id
from warmturn_server.models.files import Json
from warmturn_server.sessions.chains import StoredTurn, new_chain
from warmturn_server.sessions.manager import new_session
from warmturn_server.sessions.session import CommittedTurn, Failure, Session, Setup, TurnRequest
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text.messages import CallDelta, MessageInfo
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop_if_large

# A request id and a session id, so that any replica can find a response, and a proxy can route by it.
_ID = re.compile(r"resp_([0-9a-f]{16})_(.+)")
FIELD_NAMES = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}
_BYTES_PER_STEP = 16  # building from a step takes about as long as tokenizing this many
# Another response, or a deletion, came first.
_OVERTAKEN = Reason.SESSION_BUSY, Reason.STALE_ETAG, Reason.SESSION_NOT_FOUND


class _RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1


async def create(http: Exchange) -> None:
    """Runs a turn in the session that the request names, or in a new one."""
    request = await http.read(partial(read_request, http))
    handling, previous = request.handling, await _previous_of(http, request)
    session, turn = await _context_after(http, request, previous)
    creation = _Creation(http, replace(request, turn=turn, items=[]))
    del request
    if handling.store and not handling.conversation:
        await (creation.run_after(previous) if previous else creation.begin_chain())
    else:
        await creation.run_in(session)
    await creation.respond()


async def context_of(http: Exchange, request: ResponseRequest) -> tuple[Session, TurnRequest]:
    """Returns the session that a request goes on from, which may be empty and unstored, and its whole turn."""
    return await _context_after(http, request, await _previous_of(http, request))


async def _previous_of(http: Exchange, request: ResponseRequest) -> StoredTurn | None:
    response_id = request.handling.previous_response_id
    return await _find_previous(http, response_id) if response_id else None


async def _context_after(
    http: Exchange, request: ResponseRequest, previous: StoredTurn | None
) -> tuple[Session, TurnRequest]:
    handling, group = request.handling, request.cache_group * http.backend.models.shares_prefixes
    stored = _up_to(previous) if previous else None
    if handling.conversation:
        stored = await conversations.find(http, handling.conversation.id, "conversation")
    if group and (group != stored.state.cache_group if stored else handling.background):
        problem = "and cache_prompt hold for a whole chain, and only a first response that is not background sets them"
        raise errors.bad_value("cache_salt", problem)
    messages = await input_items.read(http, request.items, "input", stored)
    session = stored or new_session(SessionKey(http.tenant, ""), Setup()).with_state(cache_group=group)
    return session, replace(request.turn, messages=messages)


async def retrieve(http: Exchange) -> None:
    """Sends a stored response, or the events of a background one."""
    query, turn = fields.read_query(http.request.query_params, _RetrieveQuery), await _find(http)
    if query.stream:
        _require_background(turn, "streamed again")
        await _watch(http, turn, query.starting_after)
    else:
        await _send_stored(http, turn)


async def cancel(http: Exchange) -> None:
    """Stops a background response, which keeps the text that it has. One that has ended is left as it is."""
    _require_background(turn := await _find(http), "cancelled")
    await http.backend.sessions.turns.cancel(turn.session.key, turn.request_id)
    await _send_stored(http, await _find(http))


async def delete(http: Exchange) -> None:
    """Deletes a response, with its input and output. A conversation keeps its items."""
    turn = await _find(http)
    await http.backend.sessions.chains.delete(turn, with_messages=not handling_in(turn.state.note).conversation)
    await http.send_json({"id": _response_id(turn.session, turn.request_id), "object": "response", "deleted": True})


async def list_input_items(http: Exchange) -> None:
    """Sends a page of all the items that came before a response."""
    turn = await _find(http)
    if isinstance(turn.state, CommittedTurn):
        await items.send_page(http, replace(turn.session, message_count=turn.state.position))
    else:
        await items.send_page(http, turn.session, turn.state.messages if isinstance(turn.state, TurnRequest) else ())


class _Creation:
    """A new response. Its turn may be tried in one session, and then in another."""

    def __init__(self, http: Exchange, request: ResponseRequest) -> None:
        self._http, self._request, self._sessions = http, request, http.backend.sessions
        self._finish: Finish | None = None

    async def begin_chain(self) -> None:
        """Runs the turn in a new chain. Only a background turn needs that to be stored before its own commit."""
        http, key = self._http, self._http.headers.get("x-routing-key", "")
        chain = new_chain(http.tenant, key if is_session_id(key) else "", http.backend.response_ttl_seconds)
        chain = chain.with_state(cache_group=self._request.cache_group * http.backend.models.shares_prefixes)
        if self._request.handling.background:
            await self._sessions.chains.begin(chain, self.run_in)
        else:
            await self.run_in(chain, is_new=True)

    async def run_after(self, previous: StoredTurn) -> None:
        """Appends the turn to the chain that `previous` ends, or else starts a branch."""
        http, may_append = self._http, not handling_in(previous.state.note).conversation
        while True:
            try:
                if may_append and previous.is_last:
                    return await self.run_in(previous.session)
                return await self._sessions.chains.branch(previous, http.backend.response_ttl_seconds, self.run_in)
            except RequestError as error:
                if http.has_started or error.reason not in _OVERTAKEN:
                    raise
                may_append &= error.reason is not Reason.SESSION_BUSY
            previous = await _find_previous(http, self._request.handling.previous_response_id or "")

    async def run_in(self, session: Session, *, is_new: bool = False) -> None:
        """Runs the turn and streams all but its last events, or starts it in the background."""
        http, handling, turn, turns = self._http, self._request.handling, self._request.turn, self._sessions.turns
        defaults = translation.defaults_for_replies(model := http.generator.model).overridden_by(session.setup.settings)
        turn = replace(turn, settings=defaults.overridden_by(turn.settings))
        self._key, request_id = session.key, turn.reply_id
        reply = MessageInfo(request_id, origin=session.key.id if handling.store or handling.conversation else "")
        self._builder = ResponseBuilder(_response_id(session, request_id), reply, turn.note, model)
        http.failure_event = self._builder.failed
        if self._request.stream and not handling.background:
            http.keep_alive(self._builder.keep_alive)
        http.identify(session.key.id)
        etag = "" if handling.conversation else session.etag
        if handling.background:
            await self._sessions.detached.start(session.key, turn, request_id, etag)
        elif is_new:
            self._finish = await turns.generate_first(session, turn, request_id, self._send)
        elif handling.store or handling.conversation:
            self._finish = await turns.generate(
                session.key, turn, request_id if handling.store else "", etag, self._send
            )
        else:
            self._finish = await turns.generate_unstored(session, turn, self._send)

    async def respond(self) -> None:
        """Sends the rest, once the turn is stored."""
        http, request = self._http, self._request
        response = self._builder.finish(self._finish) if self._finish else self._builder.response("queued")
        if not request.stream:
            await http.send_json(response, self._builder.size)
        elif self._finish:
            await http.send_events(*self._builder.take_events(), are_last=True)
        else:
            await _watch(http, await self._sessions.chains.find(self._key, request.turn.reply_id), -1)

    async def _send(self, event: Event) -> None:
        if self._request.stream or not isinstance(event, CallDelta):  # a whole response leaves out a call that is cut
            self._builder.add(event)
        events = self._builder.take_events()
        if self._request.stream:
            await self._http.send_events(*events)


async def _watch(http: Exchange, turn: StoredTurn, starting_after: int) -> None:
    """Streams a background response's events after a given one, which are built again from its first step."""
    sessions, key, builder = http.backend.sessions, turn.session.key, _builder_for(http, turn)
    http.failure_event = builder.broken
    num_steps, num_steps_seen, is_new_step, is_checked = 0, 0, True, False
    http.keep_alive()

    async def send_new(*, are_last: bool = False) -> None:
        nonlocal num_steps_seen, is_checked
        events = builder.take_events()
        new = [event for event in events if event["sequence_number"] > starting_after]
        if len(new) < len(events):
            num_steps_seen = num_steps
        if not (new or are_last):
            return await http.pace()
        if num_steps_seen and not is_checked:
            rewrites = (await sessions.chains.find(key, turn.request_id)).rewrites
            if rewrites.count and num_steps_seen > rewrites.num_unchanged:
                message = "another replica took the response over, and wrote other text: stream it again from its start"
                raise RequestError(Reason.REPLY_RESTARTED, message)
        is_checked = True
        return await http.send_events(*new, are_last=are_last)

    async def send(event: Event) -> None:
        nonlocal num_steps, is_new_step
        num_steps, is_new_step = num_steps + is_new_step, isinstance(event, Token)
        if isinstance(event, Token):  # the builder keeps them, and the last events repeat them
            http.hold(len(event.text) + choices.logprobs_size(event.logprobs), may_refuse=http.is_repeatable)
        builder.add(event)
        await send_new()

    await send_new()
    try:
        builder.finish(await sessions.detached.watcher.watch(key, turn.request_id, 0, send, merges_tokens=False))
    except RequestError:
        if not isinstance(failure := (await sessions.chains.find(key, turn.request_id)).state, Failure):
            raise
        builder.failed(_describe(failure))
    await send_new(are_last=True)


async def _send_stored(http: Exchange, turn: StoredTurn) -> None:
    state, builder = turn.state, _builder_for(http, turn)
    if isinstance(state, CommittedTurn):
        reply = await http.backend.sessions.turns.stored_reply(turn.session.key, state, turn.request_id)

        def build() -> Json:
            for step in state.steps(reply):
                checkpoint()
                for event in structs.replace(step, call_delta=None).events():
                    builder.add(event)
                builder.take_events()
            return builder.finish(state.finish)

        size = _BYTES_PER_STEP * len(state.ids) + choices.logprobs_size(state.logprobs)
        response = await off_loop_if_large(size, build)
    elif isinstance(state, Failure):
        response = builder.failed(_describe(state))["response"]
    else:
        response = builder.response("in_progress")
    await http.send_json(response, builder.size)


async def _find(http: Exchange, response_id: str = "", param: str = "") -> StoredTurn:
    """Returns the caller's response of a given id, or else the one in the path."""
    response_id, chains = response_id or http.request.path_params["response_id"], http.backend.sessions.chains
    if (parts := _ID.fullmatch(response_id)) and is_session_id(parts[2]):
        http.identify((key := SessionKey(http.tenant, parts[2])).id)
        try:
            turn = await http.load(partial(chains.find, key, parts[1]), _size_of)
            if turn.state.note:  # or else gRPC made it
                return turn
        except RequestError as error:
            if error.reason not in (Reason.SESSION_NOT_FOUND, Reason.TURN_NOT_FOUND):
                raise
            if await chains.is_running(key, parts[1]):
                raise _still_running(response_id, param) from None
    raise errors.not_found("previous response" if param else "response", response_id, param)


def _still_running(response_id: str, param: str) -> HttpError:
    message = (
        f"response {response_id} is still running, and was not created with background, so it is not stored yet "
        "and cannot be cancelled: wait for it, or close its connection to stop it"
    )
    status, code = (409, "previous_response_in_progress") if param else (400, "response_in_progress")
    return HttpError(status, code, message, param, Reason.SESSION_BUSY)


async def _find_previous(http: Exchange, response_id: str) -> StoredTurn:
    previous = await _find(http, response_id, param := "previous_response_id")
    if isinstance(previous.state, Failure):
        raise errors.bad_value(param, "names a response that failed: go on from the one before it")
    if isinstance(previous.state, TurnRequest):
        message = f"{param} names a response that is still running: wait for it, or cancel it"
        raise HttpError(409, "previous_response_in_progress", message, param, Reason.SESSION_BUSY)
    return previous


def _up_to(turn: StoredTurn) -> Session:
    """Returns a turn's session as that turn left it."""
    assert isinstance(turn.state, CommittedTurn)
    if turn.is_last:
        return turn.session
    return replace(turn.session, message_count=turn.state.position + 1).with_state(num_omitted=0, last_prompt_length=0)


def _require_background(turn: StoredTurn, action: str) -> None:
    if not handling_in(turn.state.note).background:
        raise HttpError(400, "invalid_value", f"only a response that was created with background can be {action}")


def _size_of(turn: StoredTurn) -> int:
    """Estimates a turn's bytes in memory."""
    if isinstance(state := turn.state, CommittedTurn):
        return len(state.note) + _BYTES_PER_STEP * len(state.ids) + choices.logprobs_size(state.logprobs)
    return state.weight if isinstance(state, TurnRequest) else len(state.note)


def _builder_for(http: Exchange, turn: StoredTurn) -> ResponseBuilder:
    http.hold(2 * _size_of(turn), may_refuse=http.is_repeatable)  # the response is built from further copies
    response_id = _response_id(turn.session, turn.request_id)
    origin = turn.session.key.id if not isinstance(turn.state, CommittedTurn) or turn.state.has_origin else ""
    return ResponseBuilder(
        response_id,
        MessageInfo(turn.request_id, origin=origin),
        turn.state.note,
        http.backend.models.text_side(http.backend.models.from_http(handling_in(turn.state.note).model)),
    )


def _describe(failure: Failure) -> Json:
    return errors.describe(RequestError(Reason[failure.reason], failure.message, **failure.metadata), FIELD_NAMES)


def _response_id(session: Session, request_id: str) -> str:
    return f"resp_{request_id}_{session.key.id}"


_ONE = "/v1/responses/{response_id}"
ENDPOINTS = [
    Endpoint("POST", "/v1/responses", "CreateResponse", create, field_names=FIELD_NAMES),
    Endpoint("GET", _ONE, "RetrieveResponse", retrieve, is_quota_exempt=True),
    Endpoint("DELETE", _ONE, "DeleteResponse", delete, is_quota_exempt=True),
    Endpoint("POST", _ONE + "/cancel", "CancelResponse", cancel, is_quota_exempt=True),
    Endpoint("GET", _ONE + "/input_items", "ListResponseInputItems", list_input_items, is_quota_exempt=True),
]

"""Runs turns in sessions. Each is committed exactly once, and can be stopped from any replica."""

import asyncio
import hashlib
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Answer, Finish, Send
from warmturn_server.generation.registry import Models
from warmturn_server.generation.settings import Settings
from warmturn_server.generation.truncation import FittedPrompt
from warmturn_server.generation.turn_stream import EventSink, TurnStream, open_stream
from warmturn_server.kv_cache.lookup import ScratchKey
from warmturn_server.runtime.prompt import Prompt, common_length
from warmturn_server.sessions import records
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import SessionManager, check_etag, check_kept
from warmturn_server.sessions.repository import SessionRepository, Transcript, transcript_of
from warmturn_server.sessions.session import (
    CommittedTurn,
    History,
    Messages,
    Rewrites,
    Session,
    TurnRequest,
    new_message_info,
)
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.text.messages import Conversation, Message, Role, Tool
from warmturn_server.util.workers import off_loop_if_large


@dataclass(frozen=True)
class PreparedTurn:
    """A valid turn with its prompt."""

    previous: Session | None  # as it is stored, unless this turn's commit creates it
    session: Session  # without the messages that the turn replaces
    request: TurnRequest
    request_id: str
    settings: Settings
    tools: tuple[Tool, ...]
    prompt: FittedPrompt
    cache: CachePlan
    continued: Message | None


class TurnService:
    """Generates under a session's lease, and replays a turn whose request id is already committed."""

    def __init__(
        self,
        sessions: SessionManager,
        models: Models,
        repository: SessionRepository,
        leases: Leases,
        sweeper: Sweeper,
    ) -> None:
        self._sessions = sessions
        self._models = models
        self._repository = repository
        self._leases = leases
        self._sweeper = sweeper

    async def generate(self, key: SessionKey, request: TurnRequest, request_id: str, etag: str, send: Send) -> Finish:
        """Sends the reply's events, commits the turn, and returns how it finished."""
        async with open_stream(send) as stream, AsyncExitStack() as stack:
            try:
                lease = await stack.enter_async_context(self._leases.hold(key, request_id))
                found = transcript_of(key, *lease.leased)
            except RequestError as error:  # a replay needs no lease
                is_busy = error.reason is Reason.SESSION_BUSY
                if not (is_busy and (found := await self._repository.read(key, request_id=request_id)).turn):
                    raise
            if not found.turn:
                check_etag(found.session, etag)
                with self._sweeper.using_cache(found.session):
                    return await self._run(await self.prepare(found, request, request_id), stream, lease.stop)
        return await self._replay(found, request, request_id, send)

    async def generate_first(self, session: Session, request: TurnRequest, request_id: str, send: Send) -> Finish:
        """Like `generate`, in a new session that is stored only with this turn."""
        async with open_stream(send) as stream, self._sessions.adding(session, request_id) as lease:
            turn = await self.prepare(Transcript(session, (), None, 0, lease.leased.tenant_size), request, request_id)
            return await self._run(replace(turn, previous=None), stream, lease.stop)

    async def generate_unstored(self, session: Session, request: TurnRequest, send: Send) -> Finish:
        """Answers as a turn would, but changes neither the session nor its cache, and so needs no lease."""
        turn = await self._render(Transcript(session, (), None, 0), session, request, "", stores=False)
        # A saved copy would outlast the session's deletion.
        cache = replace(
            turn.cache, key=ScratchKey(may_be_saved=False), parent_key=session.cache_key, awaits_commit=False
        )
        async with open_stream(send) as stream:
            return (await self.answer(replace(turn, cache=cache), stream, asyncio.Event())).finish

    async def conversation(self, session: Session, request: TurnRequest) -> Conversation:
        """Validates a turn, and returns what its prompt would be rendered from. It changes nothing."""
        session = self._on_model(session, request.model)
        settings = session.setup.settings.overridden_by(request.settings)
        history = await self._sessions.history(session, settings, request.messages)
        await self._check(session, request, settings, history.messages)
        messages = history.extended(request.messages).messages
        return _instructed(session, request).conversation(messages, settings, request.tools)

    async def author(self, key: SessionKey, request_id: str) -> ChatModel | None:
        """Returns the model of a committed turn, or else its session's, unless that is gone."""
        found = await self._repository.read(key, request_id=request_id)
        return self._models.text_side((found.turn and found.turn.finish.model) or found.session.setup.model)

    async def cancel(self, key: SessionKey, request_id: str) -> tuple[Session, bool]:
        """Stops a running turn. Returns the session afterwards, and whether a partial reply was committed."""
        before = (await self._repository.read(key)).session
        if not await self._leases.stop_turn(key, request_id):
            return (await self._repository.read(key)).session, False
        after = (await self._repository.read(key)).session
        return after, after.commit_etag != before.commit_etag

    async def prepare(self, found: Transcript, request: TurnRequest, request_id: str) -> PreparedTurn:
        """Validates a turn on a leased session, and renders its prompt."""
        session = found.session
        if (num_kept := check_kept(session, request.keep_message_count)) < session.message_count:
            session = session.cut_to(num_kept)
        turn = await self._render(found, session, request, request_id)
        if num_kept == found.session.message_count:  # or else only the commit knows whether it grows
            self._repository.check_can_grow(found, request.messages)
        return turn

    async def answer(self, turn: PreparedTurn, sink: EventSink, stop: asyncio.Event) -> Answer:
        """Generates a turn's reply."""
        arguments = turn.cache, turn.prompt, turn.settings, turn.tools, sink, stop
        raw = turn.session.setup.raw
        generator = self._sessions.generator(turn.session)
        return await generator.answer(*arguments, continues_text=raw, continued=None if raw else turn.continued)

    async def commit(self, turn: PreparedTurn, answer: Answer, rewrites: Rewrites) -> Finish:
        """Stores a turn's messages and reply, and returns how it finished."""
        lasting, prompt_ids = turn.cache.lasting_length, turn.prompt.token_ids
        length = len(prompt_ids) if lasting is None else lasting
        stored = Prompt(
            [*prompt_ids, *answer.ids] if lasting is None else prompt_ids[:lasting], images=turn.prompt.spans
        )
        previous = turn.previous
        session = turn.session.with_state(last_prompt_length=length, num_omitted=turn.prompt.num_omitted)
        if previous and session.message_count < previous.message_count:
            session = session.with_new_uid()
        while True:
            try:
                with self._sessions.committing(previous or session, session, stored):
                    return await self._store_turn(turn, previous, session, answer, rewrites)
            except RequestError as error:
                if error.reason is not Reason.SESSION_BUSY or not (previous := await self._spliced(turn, previous)):
                    raise
            # The turn follows what is left. Its cache has tokens that were removed.
            self._sweeper.drop_cache(turn.session.cache_key)
            session = previous.previewing(History(turn.request.messages, previous.message_count))
            session, stored = session.with_setup(model=turn.session.setup.model), Prompt()

    async def stored_reply(self, key: SessionKey, turn: CommittedTurn, request_id: str) -> Message:
        """Returns the message that a committed turn wrote."""
        while True:
            reply = await self._repository.read(key, range(turn.position, turn.position + 1), request_id=request_id)
            if reply.turn == turn:
                return reply.messages[0]
            if not reply.turn or replace(reply.turn, position=turn.position) != turn:
                message = f"session {key.id} was rewound or cleared while its turn was replayed: retry"
                raise RequestError(Reason.SESSION_BUSY, message, session_id=key.id)
            turn = reply.turn  # a splice has moved it

    async def _run(self, turn: PreparedTurn, stream: TurnStream, stop: asyncio.Event) -> Finish:
        answer = await self.answer(turn, stream, stop)
        await stream.flush(stop)
        return await self.commit(turn, answer, Rewrites())

    async def _store_turn(
        self, turn: PreparedTurn, previous: Session | None, session: Session, answer: Answer, rewrites: Rewrites
    ) -> Finish:
        given = turn.request.messages
        if turn.continued:  # the reply takes its place
            session, given = session if given else session.cut_to(session.message_count - 1), given[:-1]
        added = (*given, _stored_reply(answer, turn, session.key.id))
        changed = session.extended(len(added)).stamped()
        answer = replace(answer, finish=replace(answer.finish, etag=changed.etag))
        record = CommittedTurn.of(
            answer, await digest(turn.request), changed.message_count - 1, rewrites, turn.request.note
        )
        await self._repository.change(previous, changed, added, (turn.request_id, record) if turn.request_id else None)
        return answer.finish

    async def _spliced(self, turn: PreparedTurn, previous: Session | None) -> Session | None:
        """Returns the stored session if only splices have changed it since `previous`, and the turn only appends."""
        if not previous or turn.request.keep_message_count is not None or turn.continued:
            return None
        current = await self._sessions.get(previous.key)
        return current if current.etag != previous.etag and current.commit_etag == previous.commit_etag else None

    async def _render(
        self, found: Transcript, session: Session, request: TurnRequest, request_id: str, *, stores: bool = True
    ) -> PreparedTurn:
        session = self._on_model(session, request.model)
        raw, settings = session.setup.raw, session.setup.settings.overridden_by(request.settings)
        history = await self._sessions.history(session, settings, request.messages, found)
        await self._check(session, request, settings, history.messages)
        if request_id and settings.seed is None:
            settings = replace(settings, seed=_seed_for(session, request_id))
        history, tools = history.extended(request.messages), request.tools or session.setup.tools
        render = partial(
            self._sessions.prompt,
            settings=settings,
            tools=tools,
            for_reply=True,
            continues_reply=request.continue_reply,
        )
        cache = session.cache_plan(self._models.shares_prefixes)
        instructed = _instructed(session, request)
        prompt = await render(instructed, _with_context(history, request.context, raw=raw))
        # The store never holds a turn's context, and holds its instructions only in the record of its request id.
        if request.context or (request.instructions and not request_id and stores):
            stored = instructed if request_id else session
            plain = await render(stored.with_state(num_omitted=prompt.num_omitted), history)
            shared = prompt.token_ids[: common_length(prompt.token_ids, plain.token_ids)]
            cache = cache.lasting_within(shared, self._sessions.generator(session).model.end_token_ids)
        continued = history.messages[-1] if request.continue_reply else None
        session = session.previewing(history)
        return PreparedTurn(found.session, session, request, request_id, settings, tools, prompt, cache, continued)

    def _on_model(self, session: Session, name: str | None) -> Session:
        """Returns a session as it is, unless a turn names another model than its own."""
        if name is None or self._models.is_on(session.setup.model, name):
            return session
        return session.on_model(name)

    async def _check(self, session: Session, request: TurnRequest, settings: Settings, earlier: Messages) -> None:
        # The session's own settings and tools too: another model, or a server with other limits, may have stored them.
        generator, raw = self._sessions.generator(session), session.setup.raw
        if session.setup.tools and not request.tools and settings.tool_choice != "none":
            generator.model.tool_support.require('the session has tools, so remove those or set tool_choice to "none"')
        await generator.check(settings, request.tools or session.setup.tools, request.messages, earlier, raw=raw)
        last = next(reversed(request.messages or earlier), None)
        if request.continue_reply:
            if not last or last.role is not Role.ASSISTANT or last.tool_calls:
                raise invalid("continue_reply", "needs the last message to be the assistant's, with no tool calls")
        elif not request.messages and (not last or last.role is Role.ASSISTANT) and not raw:  # raw text can go on
            raise invalid("prompt", "is empty, and the session has no unanswered message: give prompt or messages")

    async def _replay(self, found: Transcript, request: TurnRequest, request_id: str, send: Send) -> Finish:
        assert found.turn is not None
        check_same_request(request_id, found.turn.request_digest, await digest(request))
        for event in found.turn.answer(await self.stored_reply(found.session.key, found.turn, request_id)).replay():
            await send(event)
        return replace(found.turn.finish, replayed=True)


async def digest(request: TurnRequest) -> str:
    """Returns the hash that tells a retry from another use of its request id."""
    return await off_loop_if_large(request.weight, records.digest, request)


def check_same_request(request_id: str, stored_digest: str, given_digest: str) -> None:
    """Raises if a request id is used again for something else."""
    if stored_digest != given_digest:
        raise invalid("request_id", f"{quoted(request_id)} was used for a different request in this session")


def _instructed(session: Session, request: TurnRequest) -> Session:
    system_prompt = "\n\n".join(filter(None, (session.setup.system_prompt, request.instructions)))
    return session.with_setup(system_prompt=system_prompt)


def _with_context(history: History, context: str, *, raw: bool) -> History:
    """Puts text at the start of the last user message. Many templates would refuse it as a message of its own."""
    if not context:
        return history
    messages = history.messages
    index = next((index for index in reversed(range(len(messages))) if messages[index].role is Role.USER), None)
    if index is None:
        raise invalid("context", "goes before the last user message, and there is none")
    question = messages[index].with_parts([context + ("" if raw else "\n\n"), *messages[index].parts])
    return History((*messages[:index], question, *messages[index + 1 :]), history.start)


def _stored_reply(answer: Answer, turn: PreparedTurn, session_id: str) -> Message:
    start, finish = turn.continued or Message(Role.ASSISTANT, ""), answer.finish
    info = start.info or new_message_info()
    if reply_id := turn.request.reply_id:
        info = replace(info, id=reply_id, origin=session_id)
    num_generated = finish.generated_token_count + (info.usage[2] if info.usage else 0)
    usage = finish.prompt_token_count, finish.cached_token_count, min(num_generated, (1 << 31) - 1)
    return replace(
        answer.message,
        text=start.text + answer.message.text,
        reasoning=start.reasoning + answer.message.reasoning,
        info=replace(info, finish_reason=finish.reason.value, usage=usage),
        metadata={**(start.metadata or {}), **(turn.request.reply_metadata or {})} or None,
    )


def _seed_for(session: Session, request_id: str) -> int:
    """Derives a seed that is random, like the etag, but the same for a retry, so a broken stream can resume."""
    return int.from_bytes(hashlib.sha256(f"{session.commit_etag}/{request_id}".encode()).digest()[:8]) >> 11

"""What can be done to a session. Each change builds the next state, does its work, and then commits whole."""

import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.sessions import paging
from warmturn_server.sessions.events import Finish, Send
from warmturn_server.sessions.generator import Generator
from warmturn_server.sessions.session import CommittedTurn, Session, SessionKey, TurnRequest, new_etag
from warmturn_server.sessions.settings import Settings
from warmturn_server.sessions.store import SessionStore
from warmturn_server.sessions.window import Prompt
from warmturn_server.text.messages import Message, Role, Tool

Messages = tuple[Message, ...]


@dataclass(frozen=True)
class Update:
    """None leaves a thing as it is."""

    settings: Settings
    setting_names: Collection[str]
    system_prompt: str | None = None
    tools: tuple[Tool, ...] | None = None


class SessionManager:
    """An empty `etag` asks for no check."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._engine = generator.thread.engine
        self._store = SessionStore(generator.limits.max_sessions)

    def get(self, key: SessionKey) -> Session:
        return self._store.get(key)

    def list_sessions(self, tenant: str, page_size: int, page_token: str) -> tuple[list[Session], str]:
        last_id = paging.read_token("sessions", page_token) if page_token else ""
        page, has_more = paging.take_page(self._store.after(SessionKey(tenant, last_id)), page_size, _response_size)
        return page, paging.write_token("sessions", page[-1].key.id) if has_more else ""

    def list_messages(self, key: SessionKey, page_size: int, page_token: str) -> tuple[list[Message], str]:
        session = self._store.get(key)
        position = paging.read_token(session.history_id, page_token) if page_token else "0"
        if not (position.isdecimal() and len(position) < 10):
            raise paging.bad_token()
        start = int(position)
        page, has_more = paging.take_page(session.messages[start:], page_size, lambda item: item.size)
        return page, paging.write_token(session.history_id, str(start + len(page))) if has_more else ""

    async def create(
        self,
        key: SessionKey,
        system_prompt: str,
        settings: Settings,
        messages: Messages,
        tools: tuple[Tool, ...] = (),
        *,
        raw: bool = False,
    ) -> Session:
        key = key._replace(id=key.id or uuid.uuid4().hex)
        self._store.check_can_add(key)
        await self._generator.check(settings, tools, messages, raw=raw)
        await self._generator.check_form(settings, tools)
        async with self._store.hold(key):
            self._store.check_can_add(key)
            try:
                return await self._prefill_and_commit(Session(key, system_prompt, settings, messages, raw, tools))
            finally:
                if key not in self._store:
                    self._engine.trim(key)

    async def append(self, key: SessionKey, messages: Messages, etag: str) -> Session:
        if not messages:
            raise invalid("messages", "is empty")
        async with self._changing(key, etag) as session:
            await self._generator.check(Settings(), (), messages, session.messages, raw=session.raw)
            return await self._prefill_and_commit(session.with_messages(*messages))

    async def update(self, key: SessionKey, change: Update, etag: str) -> Session:
        async with self._changing(key, etag) as session:
            settings = session.settings.overridden_by(change.settings, change.setting_names)
            tools = session.tools if change.tools is None else change.tools
            await self._generator.check(settings, tools, raw=session.raw)
            await self._generator.check_form(settings, tools)
            changed = session.changed(settings=settings, tools=tools)
            if change.system_prompt is not None:
                return await self._prefill_and_commit(changed.cleared(change.system_prompt))
            if tools != session.tools:
                return await self._prefill_and_commit(replace(changed, system_length=0))
            return self._store.put(changed)

    async def clear(self, key: SessionKey, include_system_prompt: bool, etag: str) -> Session:
        async with self._changing(key, etag) as session:
            session = session.cleared("" if include_system_prompt else session.system_prompt)
            self._engine.trim(key, (await self._prefill_prompt(session)).token_ids)
            return self._store.put(session)

    async def delete(self, key: SessionKey, etag: str) -> None:
        async with self._changing(key, etag):
            self._engine.trim(key)
            self._store.delete(key)

    async def generate(self, key: SessionKey, request: TurnRequest, request_id: str, etag: str, send: Send) -> Finish:
        """Sends the reply's events, commits the turn, and returns how it finished."""
        if request_id not in self._store.get(key).turns:
            async with self._store.hold(key):
                session = self._store.get(key)
                if request_id not in session.turns:  # it may have committed while this request waited
                    _check_etag(session, etag)
                    return await self._take_turn(session, request, request_id, send)
        turn = self._store.get(key).turns[request_id]
        if turn.request != request:
            raise invalid("request_id", f"{quoted(request_id)} was used for a different request in this session")
        for event in turn.answer.replay():
            await send(event)
        return replace(turn.answer.finish, replayed=True)

    async def _take_turn(self, session: Session, request: TurnRequest, request_id: str, send: Send) -> Finish:
        generator, raw = self._generator, session.raw
        await generator.check(request.settings, request.tools, request.messages, session.messages, raw=raw)
        is_answered = not session.messages or session.messages[-1].role is Role.ASSISTANT
        if not request.messages and is_answered and not raw:  # raw text can always be continued
            raise invalid("prompt", "is empty, and the session has no unanswered message: give prompt or messages")
        session, settings = session.with_messages(*request.messages), session.settings.overridden_by(request.settings)
        conversation = session.conversation(settings, request.tools)
        prompt = await generator.prompt(conversation, settings, session.num_omitted)
        landmarks = session.landmarks(len(prompt.token_ids))
        answer = await generator.answer(
            session.key, prompt, settings, conversation.tools, send, landmarks, continues_text=raw
        )
        answer = replace(answer, finish=replace(answer.finish, etag=new_etag()))
        self._store.put(session.answered(request_id, CommittedTurn(request, answer)))
        return answer.finish

    @asynccontextmanager
    async def _changing(self, key: SessionKey, etag: str) -> AsyncIterator[Session]:
        async with self._store.hold(key):
            session = self._store.get(key)
            _check_etag(session, etag)
            yield session

    async def _prefill_prompt(self, session: Session) -> Prompt:
        conversation = session.conversation(session.settings)
        return await self._generator.prompt(conversation, session.settings, session.num_omitted, for_reply=False)

    async def _prefill_and_commit(self, session: Session) -> Session:
        prompt = await self._prefill_prompt(session)
        if not session.messages or not session.system_length:
            system = await self._prefill_prompt(replace(session, messages=())) if session.messages else prompt
            session = replace(session, system_length=len(system.token_ids))
        if length := len(prompt.token_ids):
            await self._generator.prefill(session.key, prompt.token_ids, session.landmarks(length))
        else:
            self._engine.trim(session.key)
        return self._store.put(replace(session, last_prompt_length=length, num_omitted=prompt.num_omitted))


def _check_etag(session: Session, etag: str) -> None:
    if etag and etag != session.etag:
        message = f"session {session.key.id} has changed since etag {quoted(etag)}: read it again"
        raise RequestError(Reason.STALE_ETAG, message, session_id=session.key.id, etag=session.etag)


def _response_size(session: Session) -> int:
    return 512 + len(session.system_prompt.encode()) + len(repr((session.settings, session.tools)).encode())

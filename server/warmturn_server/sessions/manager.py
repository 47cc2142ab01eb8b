"""What can be done to a session. Each change builds the next state, does its work, and then commits whole."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.sessions import paging
from warmturn_server.sessions.chat_model import ChatModel
from warmturn_server.sessions.limits import Limits
from warmturn_server.sessions.session import CommittedTurn, Finish, Session, SessionKey
from warmturn_server.sessions.settings import Settings
from warmturn_server.sessions.store import SessionStore
from warmturn_server.sessions.turn import Prefill, Reply, SendToken
from warmturn_server.text.prompt import Message, Role

Messages = tuple[Message, ...]


class SessionManager:
    """An empty `etag` asks for no check."""

    def __init__(self, model: ChatModel, thread: EngineThread, limits: Limits) -> None:
        self._model = model
        self._thread = thread
        self._limits = limits
        self._store = SessionStore(limits.max_sessions)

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
        page, has_more = paging.take_page(session.messages[start:], page_size, lambda item: len(item.text.encode()))
        return page, paging.write_token(session.history_id, str(start + len(page))) if has_more else ""

    async def create(
        self, key: SessionKey, system_prompt: str, settings: Settings, messages: Messages, *, raw: bool = False
    ) -> Session:
        settings.validate(self._limits, self._model.num_token_ids)
        key = key._replace(id=key.id or uuid.uuid4().hex)
        self._store.check_can_add(key)
        if not raw:
            self._model.require_template()
        async with self._store.hold(key):
            self._store.check_can_add(key)
            try:
                return await self._prefill_and_commit(Session(key, system_prompt, settings, messages, raw))
            finally:
                if key not in self._store:
                    self._thread.engine.trim(key)

    async def append(self, key: SessionKey, messages: Messages, etag: str) -> Session:
        if not messages:
            raise invalid("messages", "is empty")
        async with self._changing(key, etag) as session:
            return await self._prefill_and_commit(session.with_messages(*messages))

    async def update(
        self, key: SessionKey, system_prompt: str | None, settings: Settings, setting_names: Iterable[str], etag: str
    ) -> Session:
        Settings().overridden_by(settings, setting_names).validate(self._limits, self._model.num_token_ids)
        async with self._changing(key, etag) as session:
            session = session.changed(settings=session.settings.overridden_by(settings, setting_names))
            if system_prompt is None:
                return self._store.put(session)
            return await self._prefill_and_commit(session.cleared(system_prompt))

    async def clear(self, key: SessionKey, include_system_prompt: bool, etag: str) -> Session:
        async with self._changing(key, etag) as session:
            session = session.cleared("" if include_system_prompt else session.system_prompt)
            self._thread.engine.trim(key, await self._prefill_ids(session))
            return self._store.put(session)

    async def delete(self, key: SessionKey, etag: str) -> None:
        async with self._changing(key, etag):
            self._thread.engine.trim(key)
            self._store.delete(key)

    async def generate(
        self, key: SessionKey, messages: Messages, settings: Settings, request_id: str, etag: str, send: SendToken
    ) -> Finish:
        """Sends the reply's tokens, commits the turn, and returns how it finished."""
        settings.validate(self._limits, self._model.num_token_ids)
        if request_id not in self._store.get(key).turns:
            async with self._store.hold(key):
                session = self._store.get(key)
                if request_id not in session.turns:  # it may have committed while this request waited
                    _check_etag(session, etag)
                    return await self._take_turn(session, messages, settings, request_id, send)
        turn = self._store.get(key).turns[request_id]
        if (turn.messages, turn.settings) != (messages, settings):
            raise invalid("request_id", f"{quoted(request_id)} was used for a different request in this session")
        await send(turn.reply)
        return replace(turn.finish, replayed=True)

    async def _take_turn(
        self, session: Session, messages: Messages, settings: Settings, request_id: str, send: SendToken
    ) -> Finish:
        is_answered = not session.messages or session.messages[-1].role is Role.ASSISTANT
        if not messages and is_answered and not session.raw:  # raw text can always be continued
            raise invalid("prompt", "is empty, and the session has no unanswered message: give prompt or messages")
        session = session.with_messages(*messages)
        prompt_ids = await asyncio.to_thread(
            self._model.prompt_ids, session.conversation, session.created_at, raw=session.raw
        )
        resolved = self._model.defaults.overridden_by(session.settings).overridden_by(settings)
        reply, finish = await Reply(self._thread, self._model, session, resolved, prompt_ids).run(send)
        self._store.put(session.answered(request_id, CommittedTurn(messages, settings, reply, finish)))
        return finish

    @asynccontextmanager
    async def _changing(self, key: SessionKey, etag: str) -> AsyncIterator[Session]:
        async with self._store.hold(key):
            session = self._store.get(key)
            _check_etag(session, etag)
            yield session

    async def _prefill_ids(self, session: Session) -> list[int]:
        return await asyncio.to_thread(
            self._model.prefill_ids, session.conversation, session.created_at, raw=session.raw
        )

    async def _prefill_and_commit(self, session: Session) -> Session:
        token_ids = await self._prefill_ids(session)
        if not session.messages:
            session = replace(session, system_length=len(token_ids))
        elif not session.system_length:
            session = replace(session, system_length=len(await self._prefill_ids(replace(session, messages=()))))
        if token_ids:
            await Prefill(self._thread).run(session, token_ids)
        else:
            self._thread.engine.trim(session.key)
        return self._store.put(replace(session, last_prompt_length=len(token_ids)))


def _check_etag(session: Session, etag: str) -> None:
    if etag and etag != session.etag:
        message = f"session {session.key.id} has changed since etag {quoted(etag)}: read it again"
        raise RequestError(Reason.STALE_ETAG, message, session_id=session.key.id, etag=session.etag)


def _response_size(session: Session) -> int:
    stops, biases = session.settings.stop or (), session.settings.token_bias or {}
    return 512 + 20 * len(biases) + sum(len(text.encode()) for text in (session.system_prompt, *stops))

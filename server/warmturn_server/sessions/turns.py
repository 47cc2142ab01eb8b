"""Runs turns in sessions. Each is committed exactly once, and can be stopped from any replica."""

import asyncio
import hashlib
from dataclasses import replace

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.events import Answer, Finish, Send
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.turn_stream import TurnStream, open_stream
from warmturn_server.sessions import records
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import SessionManager, check_etag
from warmturn_server.sessions.repository import SessionRepository, Transcript
from warmturn_server.sessions.session import CommittedTurn, Session, TurnRequest
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text.messages import Role, weight
from warmturn_server.util.workers import off_loop_if_large


class TurnService:
    """Generates under a session's lease, and replays a turn whose request id is already committed."""

    def __init__(
        self,
        sessions: SessionManager,
        generator: Generator,
        engine: EngineThread,
        repository: SessionRepository,
        leases: Leases,
    ) -> None:
        self._sessions = sessions
        self._generator = generator
        self._engine = engine
        self._repository = repository
        self._leases = leases

    async def generate(self, key: SessionKey, request: TurnRequest, request_id: str, etag: str, send: Send) -> Finish:
        """Sends the reply's events, commits the turn, and returns how it finished."""
        found = await self._repository.read(key, request_id=request_id)
        if not found.turn:
            async with open_stream(self._engine, send) as stream, self._leases.hold(key, request_id) as stop:
                found = await self._repository.read(key, request_id=request_id)
                if not found.turn:  # it may have committed while this request waited
                    check_etag(found.session, etag)
                    return await self._take_turn(found, request, request_id, stream, stop)
        return await self._replay(found, request, request_id, send)

    async def cancel(self, key: SessionKey, request_id: str) -> tuple[Session, bool]:
        """Stops a running turn. Returns the session afterwards, and whether a partial reply was committed."""
        before = (await self._repository.read(key)).session
        if not await self._leases.stop_turn(key, request_id):
            return (await self._repository.read(key)).session, False
        after = (await self._repository.read(key)).session
        return after, after.etag != before.etag

    async def _take_turn(
        self, found: Transcript, request: TurnRequest, request_id: str, stream: TurnStream, stop: asyncio.Event
    ) -> Finish:
        generator, session, raw = self._generator, found.session, found.session.setup.raw
        settings = session.setup.settings.overridden_by(request.settings)
        history = await self._sessions.history(session, settings, request.messages)
        earlier = history.messages
        await generator.check(request.settings, request.tools, request.messages, earlier, raw=raw)
        # Another model, or a server with other limits, may have stored the session's.
        if session.setup.tools and not request.tools and settings.tool_choice != "none":
            generator.model.tool_support.require('the session has tools, so remove those or set tool_choice to "none"')
        await generator.check(settings, () if request.tools else session.setup.tools, raw=raw)
        is_answered = not earlier or earlier[-1].role is Role.ASSISTANT
        if not request.messages and is_answered and not raw:  # raw text can always be continued
            raise invalid("prompt", "is empty, and the session has no unanswered message: give prompt or messages")
        if request_id and settings.seed is None:
            settings = replace(settings, seed=_seed_for(session, request_id))
        history, tools = history.extended(request.messages), request.tools or session.setup.tools
        prompt = await self._sessions.prompt(session, history, settings, tools, for_reply=True)
        await self._repository.check_can_grow(found, request.messages)
        cache = session.cache_plan(generator.shares_prefixes)
        answer = await generator.answer(cache, prompt, settings, tools, stream, stop, continues_text=raw)
        await stream.flush(stop)

        added = (*request.messages, answer.message)
        changed = session.extended(len(added)).stamped()
        changed = changed.with_state(last_prompt_length=len(prompt.token_ids), num_omitted=prompt.num_omitted)
        finish = replace(answer.finish, etag=changed.etag)
        turn = CommittedTurn(await _digest(request), changed.message_count - 1, answer.ids, answer.logprobs, finish)
        await self._repository.change(session, changed, added, (request_id, turn) if request_id else None)
        return finish

    async def _replay(self, found: Transcript, request: TurnRequest, request_id: str, send: Send) -> Finish:
        turn, key = found.turn, found.session.key
        assert turn is not None
        if turn.request_digest != await _digest(request):
            raise invalid("request_id", f"{quoted(request_id)} was used for a different request in this session")
        reply = await self._repository.read(key, range(turn.position, turn.position + 1), request_id=request_id)
        if reply.turn != turn:
            message = f"session {key.id} was rewound or cleared while its turn was replayed: retry"
            raise RequestError(Reason.SESSION_BUSY, message, session_id=key.id)
        for event in Answer(reply.messages[0], turn.ids, turn.logprobs, turn.finish).replay():
            await send(event)
        return replace(turn.finish, replayed=True)


async def _digest(request: TurnRequest) -> str:
    return await off_loop_if_large(weight(request.messages, request.tools), records.digest, request)


def _seed_for(session: Session, request_id: str) -> int:
    """Derives a seed that is random, like the etag, but the same for a retry, so a broken stream can resume."""
    return int.from_bytes(hashlib.sha256(f"{session.etag}/{request_id}".encode()).digest()[:8]) >> 11

"""Lets a caller go on from any stored turn, as OpenAI's `previous_response_id` does.

A chain of turns is one session, so each turn stores only its own messages. A turn that goes on from any but the last
starts a branch, which is a fork.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions import records
from warmturn_server.sessions.manager import SessionManager
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import CommittedTurn, Failure, Progress, Rewrites, Session, Setup, TurnRequest
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.turns import TurnService

Result = TypeVar("Result")

# A chain's session id is a routing key, this, and a random part. The chart's haproxy.cfg reads it too.
_MARK = "-resp-"
_MAX_ROUTING_KEY_LENGTH = 100


@dataclass(frozen=True)
class StoredTurn:
    """A turn that is committed, or a detached one that is running or has failed."""

    session: Session
    request_id: str
    state: CommittedTurn | TurnRequest | Failure
    rewrites: Rewrites
    is_last: bool  # nothing follows it in its session, not even a detached turn


class Chains:
    """Finds, continues and deletes turns by their request ids."""

    def __init__(self, sessions: SessionManager, turns: TurnService, repository: SessionRepository) -> None:
        self._sessions, self._turns, self._repository = sessions, turns, repository

    async def find(self, key: SessionKey, request_id: str) -> StoredTurn:
        """Returns a turn, or raises TURN_NOT_FOUND or SESSION_NOT_FOUND."""

        def read() -> StoredTurn:
            # In this order, a turn that commits in between is in the session.
            detached, _ = self._repository.store.read_turn(key, range(0), True)
            found = self._repository.find(key, range(0), 0, request_id)
            session = records.session_from(key.tenant, found.row)
            if found.turn:
                turn = records.decode(found.turn, CommittedTurn)
                is_last = turn.position + 1 == session.message_count and not detached
                return StoredTurn(session, request_id, turn, turn.rewrites, is_last)
            if not detached or detached.request_id != request_id:
                raise RequestError(Reason.TURN_NOT_FOUND, f"session {key.id} has no such turn", session_id=key.id)
            progress = records.decode(detached.progress, Progress)
            state = progress.failure or records.decode(detached.request, TurnRequest)
            return StoredTurn(session, request_id, state, progress.rewrites, is_last=True)

        return await self._repository.run_read(read)

    async def begin(
        self, tenant: str, routing_key: str, ttl_seconds: float, run: Callable[[Session], Awaitable[Result]]
    ) -> Result:
        """Starts a chain: creates a session, and has `run` add its first turn. A failure deletes the session."""
        key = SessionKey(tenant, _new_session_id(routing_key or secrets.token_hex(4)))
        session = await self._sessions.create(key, Setup(ttl_seconds=ttl_seconds), (), prefills=False)
        return await self._run_or_delete(session, run)

    async def branch(
        self, previous: StoredTurn, ttl_seconds: float, run: Callable[[Session], Awaitable[Result]]
    ) -> Result:
        """Forks a session at `previous`, and has `run` add a turn to the fork. A failure deletes the fork."""
        assert isinstance(previous.state, CommittedTurn)
        key = previous.session.key
        new_id = _new_session_id(key.id.partition(_MARK)[0])
        fork = await self._sessions.fork(key, new_id, previous.state.position + 1, ttl_seconds=ttl_seconds)

        async def run_if_unchanged(session: Session) -> Result:
            await self.find(key, previous.request_id)  # or else the fork may have copied what replaced it
            return await run(session)

        return await self._run_or_delete(fork, run_if_unchanged)

    async def delete(self, turn: StoredTurn, *, with_messages: bool) -> None:
        """Stops a turn if it is running, and forgets it. Its messages stay for as long as a later turn has them."""
        key = turn.session.key
        if isinstance(turn.state, TurnRequest):
            await self._turns.cancel(key, turn.request_id)
        # Read first, so that its etag protects a turn that commits meanwhile.
        session = await self._sessions.get(key)
        num_needed = await self._repository.run(self._repository.store.drop_turn, key, turn.request_id)
        if not with_messages:
            return
        try:
            if not num_needed:
                await self._sessions.delete(key, session.etag)
            elif num_needed < session.message_count:
                await self._sessions.rewind(key, num_needed, session.etag)
        except RequestError as error:
            if error.reason not in (Reason.SESSION_BUSY, Reason.STALE_ETAG, Reason.SESSION_NOT_FOUND):
                raise

    async def _run_or_delete(self, session: Session, run: Callable[[Session], Awaitable[Result]]) -> Result:
        try:
            return await run(session)
        except BaseException:
            with suppress(RequestError):  # it has its turn after all, or else it will expire
                await self._sessions.delete(session.key, session.etag)
            raise


def _new_session_id(routing_key: str) -> str:
    return routing_key[:_MAX_ROUTING_KEY_LENGTH] + _MARK + secrets.token_hex(6)

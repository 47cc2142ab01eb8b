"""Lets a caller go on from any stored turn, as OpenAI's `previous_response_id` does.

A chain of turns is one session, so each turn stores only its own messages. A turn that goes on from any but the last
starts a branch, which is a fork. A chain and its branches are a *family*, whose session ids differ only in their ends.
"""

import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeVar

from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.limits import MAX_PAGE_BYTES
from warmturn_server.sessions import records
from warmturn_server.sessions.manager import SessionManager, new_session
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import CommittedTurn, Failure, Progress, Rewrites, Session, Setup, TurnRequest
from warmturn_server.sessions.store.interface import Listing, SessionKey
from warmturn_server.sessions.turns import TurnService
from warmturn_server.sessions.walker import TranscriptWalker

Result = TypeVar("Result")

# A chain's session id is a routing key, "-resp-", and random parts for its family and for itself. An older release
# wrote none for the family. The chart's haproxy.cfg reads the routing key.
_CHAIN_ID = re.compile(r"(?P<family>.*-resp-(?:[0-9a-f]{8})?)[0-9a-f]{12}")
_MAX_ROUTING_KEY_LENGTH = 100
# The ttl of a session that is stored ahead of its first turn, so that a kill in between leaves nothing for long.
_SECONDS_WITHOUT_A_TURN = 10
_SESSIONS_AT_ONCE = 32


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

    def __init__(
        self, sessions: SessionManager, turns: TurnService, repository: SessionRepository, walker: TranscriptWalker
    ) -> None:
        self._sessions, self._turns, self._repository, self._walker = sessions, turns, repository, walker

    async def find(self, key: SessionKey, request_id: str) -> StoredTurn:
        """Returns a turn, or raises TURN_NOT_FOUND or SESSION_NOT_FOUND."""

        def read() -> StoredTurn:
            # In this order, a turn that commits in between is in the session.
            detached, _ = self._repository.store.read_turn(key, range(0), True)
            found = self._repository.find(key, range(0), 0, request_id)
            session = records.session_from(key.tenant, found.row)
            if turn := records.turn_from(found):
                is_last = turn.position + 1 == session.message_count and not detached
                return StoredTurn(session, request_id, turn, turn.rewrites, is_last)
            if not detached or detached.request_id != request_id:
                raise RequestError(Reason.TURN_NOT_FOUND, f"session {key.id} has no such turn", session_id=key.id)
            progress = records.decode(detached.progress, Progress)
            state = progress.failure or records.decode(detached.request, TurnRequest)
            return StoredTurn(session, request_id, state, progress.rewrites, is_last=True)

        return await self._repository.run_read(read)

    async def is_running(self, key: SessionKey, request_id: str) -> bool:
        """Returns whether a turn holds its session's lease. `find` knows such a turn only if it is detached."""
        _, leased_to = await self._repository.run_read(self._repository.store.read_turn, key, range(0), False)
        return leased_to == request_id

    async def begin(self, chain: Session, run: Callable[[Session], Awaitable[Result]]) -> Result:
        """Stores a `new_chain`, and has `run` add its first turn. A failure deletes the session."""
        session = await self._sessions.create(
            chain.key, chain.setup, (), prefills=False, first_ttl=_SECONDS_WITHOUT_A_TURN
        )
        return await self._run_or_delete(session, run)

    async def branch(
        self, previous: StoredTurn, ttl_seconds: float, run: Callable[[Session], Awaitable[Result]]
    ) -> Result:
        """Forks a session at `previous`, and has `run` add a turn to the fork. A failure deletes the fork.

        It raises STALE_ETAG if the session has lost messages since `previous` was found.
        """
        assert isinstance(previous.state, CommittedTurn)
        key, count = previous.session.key, previous.state.position + 1

        async def check_unchanged() -> None:
            if (await self._sessions.get(key)).state.history_id != previous.session.state.history_id:
                raise RequestError(Reason.STALE_ETAG, f"session {key.id} has changed: retry", session_id=key.id)

        async def run_if_unchanged(session: Session) -> Result:
            await check_unchanged()  # a deletion after this finds the fork
            return await run(session)

        new_id = (_family_of(key.id) or _new_family(key.id)) + secrets.token_hex(6)
        try:
            fork = await self._sessions.fork(
                key, new_id, count, ttl_seconds=ttl_seconds, first_ttl=_SECONDS_WITHOUT_A_TURN
            )
        except RequestError:
            await check_unchanged()
            raise
        return await self._run_or_delete(fork, run_if_unchanged)

    async def delete(self, turn: StoredTurn, *, with_messages: bool) -> None:
        """Stops a turn if it is running, and forgets it. `with_messages` removes those from its whole family too.

        Later turns go on without them, and a chain goes with its last turn.
        """
        key, request_id = turn.session.key, turn.request_id
        if isinstance(turn.state, TurnRequest):
            await self._turns.cancel(key, request_id)
        # The copies go first, so that after a crash the turn is still there to be deleted again.
        if with_messages:
            await self._remove_copies(turn)
        await self._remove(key, request_id, with_messages=with_messages, is_copy=False)
        while with_messages and await self._remove_copies(turn):  # of branches that were made meanwhile
            pass

    async def _remove_copies(self, turn: StoredTurn) -> bool:
        """Removes a turn's messages from the other sessions of its family. Returns whether any had them."""
        has_removed = False
        async for key in self._relatives_of(turn.session):
            has_removed |= await self._remove(key, turn.request_id, with_messages=True, is_copy=True)
        return has_removed

    async def _relatives_of(self, session: Session) -> AsyncIterator[SessionKey]:
        listing, after = Listing(session.key.tenant), (family := _family_of(session.key.id))
        while after and after.startswith(family):
            page, others = await self._repository.page(listing, after, _SESSIONS_AT_ONCE, MAX_PAGE_BYTES)
            for other in others:
                is_related = _family_of(other.key.id) == family and other.state.routing_key == session.state.routing_key
                if is_related and other.key != session.key:
                    yield other.key
            after = page.resume_after

    async def _remove(self, key: SessionKey, request_id: str, *, with_messages: bool, is_copy: bool) -> bool:
        """Removes a turn from one session, whatever else changes that meanwhile. Returns whether any messages went."""
        while True:
            try:
                session = await self._sessions.get(key)
                none = range(session.message_count, session.message_count)
                positions = (with_messages and await self._positions_of(session, request_id)) or none
                if positions or not is_copy:
                    expires = with_messages and not is_copy
                    await self._sessions.splice(session, positions, request_id, expires_without_turns=expires)
                return bool(positions)
            except RequestError as error:
                if error.reason is Reason.SESSION_NOT_FOUND:
                    return False
                if error.reason not in (Reason.SESSION_BUSY, Reason.STALE_ETAG):
                    raise

    async def _positions_of(self, session: Session, reply_id: str) -> range:
        """Returns the positions of a reply and of the messages since the generated one before it, if it is there."""
        start = stop = 0
        async with aclosing(self._walker.walk(session, (), reply_id, backwards=True)) as messages:
            async for position, message in messages:
                if stop and message.info and message.info.finish_reason:
                    break
                start, stop = position, stop or position + 1
        return range(start, stop)

    async def _run_or_delete(self, session: Session, run: Callable[[Session], Awaitable[Result]]) -> Result:
        try:
            return await run(session)
        except BaseException:
            with suppress(RequestError):  # it has its turn after all, or else it will expire
                await self._sessions.delete(session.key, session.etag)
            raise


def new_chain(tenant: str, routing_key: str, ttl_seconds: float) -> Session:
    """Returns the session of a new chain, which is not stored yet."""
    session_id = _new_family(routing_key or secrets.token_hex(4)) + secrets.token_hex(6)
    return new_session(SessionKey(tenant, session_id), Setup(ttl_seconds=ttl_seconds))


def is_chain(session: Session) -> bool:
    """Returns whether a session holds a chain of responses."""
    return bool(_family_of(session.key.id))


def _new_family(routing_key: str) -> str:
    return f"{routing_key[:_MAX_ROUTING_KEY_LENGTH]}-resp-{secrets.token_hex(4)}"


def _family_of(session_id: str) -> str:
    """Returns the start that a chain's id has in common with its family's, or nothing for another session."""
    return parts["family"] if (parts := _CHAIN_ID.fullmatch(session_id)) else ""

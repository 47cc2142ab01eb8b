"""Holds the sessions, in memory, and lets one request at a time change each."""

import asyncio
import bisect
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions.session import Session, SessionKey

# A client's next request can overtake its cancellation of the last one, so a busy session gets a moment.
_BUSY_GRACE_SECONDS = 0.1


class SessionStore:
    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        self._sessions: dict[SessionKey, Session] = {}
        self._sorted_keys: list[SessionKey] = []
        self._held: dict[SessionKey, asyncio.Event] = {}

    def __contains__(self, key: SessionKey) -> bool:
        return key in self._sessions

    def get(self, key: SessionKey) -> Session:
        if key not in self._sessions:
            message = f"there is no session {key.id}: it was never created, was deleted, or the server has restarted"
            raise RequestError(Reason.SESSION_NOT_FOUND, message, session_id=key.id)
        return self._sessions[key]

    def check_can_add(self, key: SessionKey) -> None:
        if key in self._sessions:
            message = f"session {key.id} already exists: use it, delete it, or choose another session_id"
            raise RequestError(Reason.SESSION_EXISTS, message, session_id=key.id)
        if len(self._sessions) >= self._max_sessions:
            message = f"the server holds its limit of {self._max_sessions} sessions (--max-sessions): delete some"
            raise RequestError(Reason.SESSION_LIMIT, message, maximum=self._max_sessions)

    def put(self, session: Session) -> Session:
        """The commit: everything before it may be abandoned."""
        if session.key not in self._sessions:
            self.check_can_add(session.key)
            bisect.insort(self._sorted_keys, session.key)
        self._sessions[session.key] = session
        return session

    def delete(self, key: SessionKey) -> None:
        del self._sessions[key]
        del self._sorted_keys[bisect.bisect_left(self._sorted_keys, key)]

    def after(self, key: SessionKey) -> Iterator[Session]:
        """The tenant's sessions whose ids follow `key`'s, in order."""
        for index in range(bisect.bisect_right(self._sorted_keys, key), len(self._sorted_keys)):
            if self._sorted_keys[index].tenant != key.tenant:
                return
            yield self._sessions[self._sorted_keys[index]]

    @asynccontextmanager
    async def hold(self, key: SessionKey) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_BUSY_GRACE_SECONDS):
                while key in self._held:
                    await self._held[key].wait()
        except TimeoutError:
            message = f"session {key.id} is busy with another request: wait for it to finish, or cancel it"
            raise RequestError(Reason.SESSION_BUSY, message, session_id=key.id) from None
        self._held[key] = asyncio.Event()
        try:
            yield
        finally:
            self._held.pop(key).set()

"""Reads and commits sessions as values, running the store's blocking calls on threads."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions import records
from warmturn_server.sessions.session import CommittedTurn, Messages, Session
from warmturn_server.sessions.store import interface
from warmturn_server.sessions.store.interface import (
    TIMEOUT_SECONDS,
    UNLIMITED,
    Change,
    Outcome,
    Quota,
    SessionKey,
    Store,
)
from warmturn_server.text.messages import Message

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ALL_MESSAGES = range(1 << 31)


@dataclass(frozen=True)
class Transcript:
    """A session with the messages that were asked for, and the committed turn of a given request id."""

    session: Session
    messages: Messages
    turn: CommittedTurn | None = None


class SessionRepository:
    """The asynchronous, typed layer over a `Store`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._threads = ThreadPoolExecutor(store.max_threads, "store")
        self._failed_at = 0.0

    async def run(self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Runs a store call on a thread. If cancelled, it still waits for the call, so that cleanup comes after it."""
        asked_at = time.monotonic()

        def unless_hopeless() -> Result:
            # A queue behind a store that hangs would otherwise wait out one timeout after another.
            if asked_at < self._failed_at and time.monotonic() - asked_at > TIMEOUT_SECONDS:
                raise interface.unavailable("it does not answer")
            try:
                return work(*args, **kwargs)
            except RequestError as error:
                if error.reason is Reason.STORE_UNAVAILABLE:
                    self._failed_at = time.monotonic()
                raise

        future = asyncio.get_running_loop().run_in_executor(self._threads, unless_hopeless)
        cancellation = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            future.exception()  # or it is logged as never seen
            raise cancellation
        return future.result()

    async def read(
        self, key: SessionKey, messages: range = range(0), max_bytes: int = UNLIMITED, request_id: str = ""
    ) -> Transcript:
        """Returns a session with a range of its messages, or raises SESSION_NOT_FOUND."""

        def read() -> Transcript:
            if not (found := self.store.read(key, messages, max_bytes, request_id)):
                message = f"there is no session {key.id}: it was never created, was deleted, or has expired"
                raise RequestError(Reason.SESSION_NOT_FOUND, message, session_id=key.id)
            return Transcript(
                records.session_from(key.tenant, found.row),
                records.decode(b"[%s]" % b",".join(found.messages), Messages),
                records.decode(found.turn, CommittedTurn) if found.turn else None,
            )

        return await self.run(read)

    async def page(self, after: SessionKey, limit: int, max_bytes: int) -> list[tuple[Session, int]]:
        """Returns a tenant's sessions after a key, each with its stored size."""

        def read() -> list[tuple[Session, int]]:
            rows = self.store.page(after, limit, max_bytes)
            return [(records.session_from(after.tenant, row), len(row.setup) + len(row.state)) for row in rows]

        return await self.run(read)

    async def check_can_add(self, key: SessionKey, quota: Quota) -> None:
        """Raises if the id is taken or the quota is full, before work is spent on a new session."""

        def check() -> None:
            if self.store.read(key, range(0)):
                raise _exists(key)
            used = self.store.count(key.tenant)
            if used.total >= quota.total or used.of_tenant >= quota.of_tenant:
                raise _over_quota(quota, is_tenants=used.total < quota.total)

        await self.run(check)

    async def add(self, session: Session, messages: Sequence[Message], quota: Quota) -> Session:
        """Commits a new session."""
        return await self.run(self._commit, None, session, messages, quota=quota)

    async def change(
        self,
        previous: Session,
        session: Session,
        added: Sequence[Message] = (),
        turn: tuple[str, CommittedTurn] | None = None,
    ) -> Session:
        """Commits a change, unless another came first. `session` has its new etag, and counts the `added` messages."""
        return await self.run(self._commit, previous, session, added, turn)

    async def delete(self, session: Session) -> None:
        """Deletes a session, unless it has changed since it was read."""
        if await self.run(self.store.delete, session.key, session.etag) is not Outcome.DONE:
            raise _overtaken(session.key)

    def close(self) -> None:
        """Waits for the store calls that are running."""
        self._threads.shutdown()

    def _commit(
        self,
        previous: Session | None,
        session: Session,
        added: Sequence[Message],
        turn: tuple[str, CommittedTurn] | None = None,
        quota: Quota = Quota(),  # noqa: B008  (it is immutable)
    ) -> Session:
        change = Change(
            key=session.key,
            uid=session.uid,
            previous_etag=previous.etag if previous else "",
            etag=session.etag,
            state=records.encode(session.state),
            setup=None if previous and previous.setup == session.setup else records.encode(session.setup),
            ttl_seconds=session.setup.ttl_seconds,
            num_kept=session.message_count - len(added),
            messages=[records.encode(message) for message in added],
            request_id=turn[0] if turn else "",
            turn=records.encode(turn[1]) if turn else b"",
            quota=quota,
        )
        outcome = self.store.commit(change)
        if outcome is Outcome.CONFLICT:
            raise _overtaken(session.key) if previous else _exists(session.key)
        if outcome is not Outcome.DONE:
            raise _over_quota(quota, is_tenants=outcome is Outcome.TENANT_REACHED)
        return session


def _exists(key: SessionKey) -> RequestError:
    message = f"session {key.id} already exists: use it, delete it, or choose another session_id"
    return RequestError(Reason.SESSION_EXISTS, message, session_id=key.id)


def _overtaken(key: SessionKey) -> RequestError:
    message = f"this request lost its lease on session {key.id} to another, and changed nothing: retry it"
    return RequestError(Reason.SESSION_BUSY, message, session_id=key.id)


def _over_quota(quota: Quota, *, is_tenants: bool) -> RequestError:
    if is_tenants:
        message = f"this tenant holds its quota of {quota.of_tenant} sessions: delete some"
        return RequestError(Reason.SESSION_LIMIT, message, maximum=quota.of_tenant)
    message = f"the store holds its limit of {quota.total} sessions (--max-sessions): delete some"
    return RequestError(Reason.SESSION_LIMIT, message, maximum=quota.total)

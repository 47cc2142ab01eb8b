"""Runs turns that outlive their calls, and takes over those whose replicas have died."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.events import Finish, Send, Step
from warmturn_server.sessions import records
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import check_etag
from warmturn_server.sessions.repository import SessionRepository, Transcript, transcript_of
from warmturn_server.sessions.session import CommittedTurn, Failure, Progress, RunningTurn, Session, TurnRequest, new_id
from warmturn_server.sessions.store.interface import SLICE_MESSAGES, DetachedTurn, LogEntry, SessionKey
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.sessions.turn_log import WRITE_SECONDS, TurnLog, TurnLogWriter
from warmturn_server.sessions.turns import PreparedTurn, TurnService, check_same_request, digest
from warmturn_server.sessions.watching import TurnWatcher
from warmturn_server.util.workers import off_loop_if_large

log = logging.getLogger(__name__)

# Given a session and a request id, counts a run against the tenant's quotas, and reports it to telemetry.
RunScope = Callable[[SessionKey, str], AbstractContextManager[object]]

_ADOPT_SECONDS = 0.5
_ADOPTED_AT_ONCE = 16  # so that a dead replica's turns spread over the others
_MAX_RUNS = 10  # a turn that kills its replica must not go on to kill them all for ever
# After these the turn stays in the store, for whichever replica comes next.
_PASSING = Reason.STORE_UNAVAILABLE, Reason.SESSION_BUSY


@dataclass(frozen=True)
class _NewTurn:
    """A turn that is not stored yet."""

    request: TurnRequest
    etag: str
    started: asyncio.Future[None]  # tells its caller when it is stored or refused


class DetachedTurns:
    """Each run is a task that owns the lease, the engine's request and the commit. Calls only watch it."""

    def __init__(
        self, turns: TurnService, repository: SessionRepository, leases: Leases, sweeper: Sweeper, scope: RunScope
    ) -> None:
        self._turns, self._repository, self._leases, self._sweeper = turns, repository, leases, sweeper
        self._store, self._scope = repository.store, scope
        self._tasks: set[asyncio.Task[None]] = set()
        self._takes_over = True
        self.writer = TurnLogWriter(repository)
        self.watcher = TurnWatcher(turns, repository, self.writer.logs)

    async def generate(self, key: SessionKey, request: TurnRequest, request_id: str, etag: str, send: Send) -> Finish:
        """Starts a turn, and watches it."""
        is_new = await self.start(key, request, request_id := request_id or new_id(), etag)
        return await self.watcher.watch(key, request_id, 0, send, is_live=is_new)

    async def start(self, key: SessionKey, request: TurnRequest, request_id: str, etag: str) -> bool:
        """Stores and starts a turn. Returns False instead if its request id is running or committed."""
        if await self._exists(key, request_id, own_digest := await digest(request)):
            return False
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._spawn(key, request_id, _NewTurn(request, etag, started))
        try:
            await started
        except RequestError as error:  # a retry may have overtaken this call
            if error.reason is not Reason.SESSION_BUSY or not await self._exists(key, request_id, own_digest):
                raise
        return True

    async def session_with_turn(self, key: SessionKey) -> tuple[Session, RunningTurn | None]:
        """Returns a session, and the detached turn that is running in it."""

        def read() -> tuple[Session, RunningTurn | None]:
            # In this order, a turn that commits in between is in the session.
            turn, _ = self._store.read_turn(key, range(0), True)
            session = records.session_from(key.tenant, self._repository.find(key, range(0), 0).row)
            if not (turn and turn.request and records.decode(turn.progress, Progress).etag == session.commit_etag):
                return session, None
            return session, RunningTurn(turn.request_id, records.decode(turn.request, TurnRequest))

        return await self._repository.run_read(read)

    async def keep(self) -> None:
        """Takes over abandoned turns, until cancelled."""
        while True:
            with suppress(RequestError):
                for key, request_id in await self._repository.run_read(self._store.abandoned_turns, _ADOPTED_AT_ONCE):
                    if self._takes_over and not self._leases.is_held(key):
                        self._spawn(key, request_id, None)
            await asyncio.sleep(_ADOPT_SECONDS)

    async def drain(self) -> None:
        """Takes no more turns over, and waits for those that are running."""
        self._takes_over = False
        while self._tasks:
            await asyncio.wait(self._tasks)

    def hand_over(self) -> None:
        """Ends this replica's runs, and leaves their turns to the next."""
        self._takes_over = False
        for task in self._tasks:
            task.cancel()

    async def _exists(self, key: SessionKey, request_id: str, own_digest: str) -> bool:
        turn, _ = await self._repository.run_read(self._store.read_turn, key, range(0), False)
        progress = records.decode(turn.progress, Progress) if turn and turn.request_id == request_id else None
        known: Progress | CommittedTurn | None = progress
        if not progress or progress.failure:
            known = (await self._repository.read(key, request_id=request_id)).turn
        if known:
            check_same_request(request_id, known.request_digest, own_digest)
        return known is not None

    def _spawn(self, key: SessionKey, request_id: str, new: _NewTurn | None) -> None:
        """Starts a run of a `new` turn, or else of the stored one."""

        async def run() -> None:
            try:
                with self._scope(key, request_id):
                    async with self._leases.hold(key, request_id, detach=True) as lease:
                        found, stop = transcript_of(key, *lease.leased), lease.stop
                        with self._sweeper.using_cache(found.session):
                            if new:
                                await self._start(found, request_id, new, stop)
                            else:
                                await self._resume(found, request_id, stop)
            except RequestError as error:
                if new and not new.started.done():
                    new.started.set_exception(error)
            finally:
                if new:
                    new.started.cancel()

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)

    async def _start(self, found: Transcript, request_id: str, new: _NewTurn, stop: asyncio.Event) -> None:
        key, request = found.session.key, new.request
        running, _ = await self._repository.run_read(self._store.read_turn, key, range(0), False)
        if found.turn or (running and not records.decode(running.progress, Progress).failure):
            raise RequestError(Reason.SESSION_BUSY, f"session {key.id} has this turn already: retry", session_id=key.id)
        check_etag(found.session, new.etag)
        turn = await self._turns.prepare(found, request, request_id)
        record = await off_loop_if_large(request.weight, records.encode, request)
        turn_log = TurnLog(key, request_id, Progress(await digest(request), found.session.commit_etag), [])
        await self._claim(found.session, turn_log, record)
        with self.writer.writing(turn_log):
            if not new.started.done():  # its caller may have left
                new.started.set_result(None)
            async with self._recording_failure(turn_log, request):
                await self._finish(turn, turn_log, stop)

    async def _resume(self, found: Transcript, request_id: str, stop: asyncio.Event) -> None:
        key = found.session.key
        stored, _ = await self._repository.run_read(self._store.read_turn, key, range(0), True)
        if not (stored and stored.request and stored.request_id == request_id):  # it ended meanwhile
            return
        progress = records.decode(stored.progress, Progress)
        turn_log = TurnLog(key, request_id, replace(progress, num_runs=progress.num_runs + 1), [])
        await self._claim(found.session, turn_log, b"")
        log.info("taking over a detached turn of session %s", key.id)
        while steps := await self._repository.run_read(self._read_steps, key, len(turn_log.logged)):
            turn_log.logged += steps
        request = await off_loop_if_large(len(stored.request), records.decode, stored.request, TurnRequest)
        with self.writer.writing(turn_log):
            async with self._recording_failure(turn_log, request):
                if progress.num_runs >= _MAX_RUNS:
                    raise RequestError(Reason.INTERNAL, f"the turn was cut off {_MAX_RUNS} times, and is given up")
                turn = await self._turns.prepare(found, request, request_id)
                while True:  # the turn was accepted, so it waits for room
                    try:
                        await self._finish(turn, turn_log, stop)
                        return
                    except RequestError as error:
                        if error.reason is not Reason.QUEUE_FULL:
                            raise
                    await asyncio.sleep(_ADOPT_SECONDS)

    def _read_steps(self, key: SessionKey, start: int) -> list[Step]:
        turn, _ = self._store.read_turn(key, range(start, start + SLICE_MESSAGES), False)
        return [records.decode(step, Step) for step in turn.steps] if turn else []

    async def _claim(self, session: Session, turn_log: TurnLog, request: bytes) -> None:
        turn = DetachedTurn(turn_log.request_id, request, records.encode(turn_log.progress))
        await self._repository.start_turn(session, turn_log.run_id, turn)

    async def _finish(self, turn: PreparedTurn, turn_log: TurnLog, stop_asked: asyncio.Event) -> None:
        stop = asyncio.Event()

        async def stop_when_due() -> None:
            # A stop waits until this run has again all that watchers have seen.
            while not (turn_log.is_disowned or (stop_asked.is_set() and turn_log.has_caught_up)):
                await asyncio.sleep(WRITE_SECONDS if stop_asked.is_set() else 4 * WRITE_SECONDS)
            stop.set()

        stopper = asyncio.create_task(stop_when_due())
        try:
            answer = await self._turns.answer(turn, turn_log, stop)
        finally:
            stopper.cancel()
        if turn_log.is_disowned:
            raise await self._repository.why_overtaken(turn_log.key)
        await self._turns.commit(turn, answer, turn_log.final_rewrites())

    @asynccontextmanager
    async def _recording_failure(self, turn_log: TurnLog, request: TurnRequest) -> AsyncIterator[None]:
        """Stores an error for the turn's watchers, which also frees the session."""
        try:
            yield
        except Exception as error:
            known = error if isinstance(error, RequestError) else None
            cause = known or RequestError(Reason.INTERNAL, "the turn failed; the server's log has the details")
            if cause.reason not in _PASSING:
                failure = Failure(cause.reason.name, str(cause), cause.metadata, request.note)
                progress = replace(turn_log.progress, failure=failure)
                entry = LogEntry(turn_log.key, turn_log.run_id, records.encode(progress), has_failed=True)
                await self._repository.run(self._store.log_turns, [entry])
            raise

"""Writes the steps of this replica's detached turns to the store. No watcher sees a step before the store has it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from msgspec import structs

from warmturn_server.errors import RequestError
from warmturn_server.generation.events import Event, Step
from warmturn_server.sessions import records
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import Progress, Rewrites, new_id
from warmturn_server.sessions.store.interface import LogEntry, SessionKey

WRITE_SECONDS = 0.025
_STEPS_PER_WRITE = 512  # of one turn


class TurnLog:
    """One run of a detached turn, as an `EventSink`.

    A run that takes a turn over generates it from the start, with the same seed. Its steps replace the logged ones only
    from the first that differs.
    """

    pause: Callable[[bool], None]  # it never does

    def __init__(self, key: SessionKey, request_id: str, progress: Progress, logged: list[Step]) -> None:
        self.key, self.request_id, self.run_id = key, request_id, new_id()
        self.progress, self.logged = progress, logged  # as the store has them
        self.changed = asyncio.Event()  # set and replaced at each change, and at the run's end
        self.is_disowned = False  # another run has the turn, or the session is gone
        self._generated: list[Step] = []
        self._num_equal = 0

    def put(self, by_token: Sequence[Sequence[Event]], *, is_crowded: bool) -> None:
        self._generated += map(Step.of, by_token)

    @property
    def has_caught_up(self) -> bool:
        """Whether it has generated as much as watchers may have seen."""
        return len(self._generated) >= len(self.logged)

    def unlogged(self) -> tuple[int, list[Step], Progress]:
        """Returns the position of the first step that the store lacks, some steps from there, and the new progress."""
        generated, logged, start = self._generated, self.logged, self._num_equal
        count = len(generated)
        while start < min(count, len(logged)) and _shown(generated[start]) == _shown(logged[start]):
            start += 1
        self._num_equal = start
        steps = generated[start : min(count, start + _STEPS_PER_WRITE)]
        return start, steps, replace(self.progress, rewrites=self._rewrites()) if steps else self.progress

    def final_rewrites(self) -> Rewrites:
        """Returns the turn's rewrites once this run has ended, which may be short of the log's end."""
        self.unlogged()
        return self._rewrites()

    def _rewrites(self) -> Rewrites:
        old, start = self.progress.rewrites, self._num_equal
        if start >= len(self.logged):
            return old
        return Rewrites(old.count + 1, min(start, old.num_unchanged) if old.count else start)

    def notify(self) -> None:
        """Wakes the watchers."""
        self.changed.set()
        self.changed = asyncio.Event()


class TurnLogWriter:
    """Writes all runs' new steps in one store call, so that the store's load does not grow with their number."""

    def __init__(self, repository: SessionRepository) -> None:
        self._repository = repository
        self._has_any = asyncio.Event()
        self.logs: dict[SessionKey, TurnLog] = {}

    @contextmanager
    def writing(self, log: TurnLog) -> Iterator[None]:
        """Writes a run's steps while the block runs."""
        self.logs[log.key] = log
        self._has_any.set()
        try:
            yield
        finally:
            del self.logs[log.key]
            log.notify()

    async def keep(self) -> None:
        """Writes until cancelled."""
        while await self._has_any.wait():
            await asyncio.sleep(WRITE_SECONDS)
            with suppress(RequestError):  # the steps wait for the store
                await self._write()
            if not self.logs:
                self._has_any.clear()

    async def _write(self) -> None:
        news = {log: new for log in self.logs.values() if not log.is_disowned and (new := log.unlogged())[1]}

        def write() -> list[bool]:
            entries = [
                LogEntry(log.key, log.run_id, records.encode(progress), start, list(map(records.encode, steps)))
                for log, (start, steps, progress) in news.items()
            ]
            return self._repository.store.log_turns(entries)

        applied = await self._repository.run(write) if news else []
        for (log, (start, steps, progress)), is_owner in zip(news.items(), applied, strict=True):
            if is_owner:
                log.logged[start:], log.progress = steps, progress
            log.is_disowned = not is_owner
            log.notify()


def _shown(step: Step) -> Step:
    """Leaves out the log-probabilities, whose last digits may differ between replicas."""
    return structs.replace(step, logprobs=()) if step.logprobs else step

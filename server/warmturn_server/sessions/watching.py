"""Streams a turn's events to a watcher, from this replica's run, from the store's log, or from the committed reply."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.events import Finish, Send, Step
from warmturn_server.generation.turn_stream import merged
from warmturn_server.sessions import records
from warmturn_server.sessions.repository import SessionRepository, Transcript
from warmturn_server.sessions.session import Progress, Rewrites
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.turn_log import TurnLog
from warmturn_server.sessions.turns import TurnService

_POLL_SECONDS = 0.1
_STEPS_AT_ONCE = 256


@dataclass
class _Reader:
    """What one watcher has been sent."""

    key: SessionKey
    send: Send
    position: int
    merges_tokens: bool
    num_rewrites: int = 0  # that it is known to be past. Of one that skips tokens, nothing is known

    def check(self, rewrites: Rewrites) -> None:
        """Raises if the watcher may have seen text that has since been replaced."""
        if rewrites.count > self.num_rewrites and self.position > rewrites.num_unchanged:
            raise self.restarted("another replica took the turn over, and wrote other text")
        self.num_rewrites = rewrites.count

    def restarted(self, cause: str) -> RequestError:
        message = f"{cause}: discard what you have, and watch with skip_token_count 0"
        return RequestError(Reason.REPLY_RESTARTED, message, session_id=self.key.id)

    async def take(self, steps: Iterable[Step]) -> None:
        """Sends the next steps."""
        remaining = iter(steps)
        while some := list(islice(remaining, _STEPS_AT_ONCE)):
            events = [event for step in some for event in step.events()]
            for event in filter(None, merged(events)) if self.merges_tokens else events:
                await self.send(event)
            self.position += len(some)


class TurnWatcher:
    """Serves WatchTurn. A watcher has no queue of its own, so a slow one costs no memory and holds up no turn."""

    def __init__(self, turns: TurnService, repository: SessionRepository, logs: Mapping[SessionKey, TurnLog]) -> None:
        self._turns, self._repository, self._logs = turns, repository, logs

    async def watch(
        self,
        key: SessionKey,
        request_id: str,
        num_skipped: int,
        send: Send,
        *,
        is_live: bool = False,
        merges_tokens: bool = True,
    ) -> Finish:
        """Sends a turn's events after its first tokens, and returns how it finished.

        The result counts as replayed, unless the turn was running or the caller says that it `is_live`. Without
        `merges_tokens` each step ends with a token event of its own, so every watcher gets the same events.
        """
        if num_skipped < 0:
            raise invalid("skip_token_count", f"must be 0 or more, not {num_skipped}")
        reader = _Reader(key, send, num_skipped, merges_tokens)
        while True:
            if (log := self._logs.get(key)) and request_id in ("", log.request_id) and not log.is_disowned:
                request_id, is_live = log.request_id, True
                reader.check(log.progress.rewrites)
                if steps := log.logged[reader.position : reader.position + _STEPS_AT_ONCE]:
                    await reader.take(steps)
                else:
                    await log.changed.wait()
                continue
            running_id, progress, steps, leased_to = await self._repository.run_read(self._read, key, reader.position)
            if progress and request_id in ("", running_id) and not progress.failure:
                request_id = running_id
                reader.check(progress.rewrites)
                await reader.take(steps)
            elif (found := await self._repository.read(key, request_id=request_id)).turn:
                return replace(await self._replay(found, request_id, reader), replayed=not is_live)
            elif progress and request_id in ("", running_id) and (failure := progress.failure):
                raise RequestError(Reason[failure.reason], failure.message, **failure.metadata)
            elif not request_id or leased_to != request_id:
                which = f"turn {quoted(request_id)}, running or committed" if request_id else "detached turn running"
                raise RequestError(Reason.TURN_NOT_FOUND, f"session {key.id} has no {which}", session_id=key.id)
            is_live = True
            if len(steps) < _STEPS_AT_ONCE or request_id != running_id:
                await asyncio.sleep(_POLL_SECONDS)

    def _read(self, key: SessionKey, start: int) -> tuple[str, Progress | None, list[Step], str | None]:
        turn, leased_to = self._repository.store.read_turn(key, range(start, start + _STEPS_AT_ONCE), False)
        if not turn:
            return "", None, [], leased_to
        steps = [records.decode(step, Step) for step in turn.steps]
        return turn.request_id, records.decode(turn.progress, Progress), steps, leased_to

    async def _replay(self, found: Transcript, request_id: str, reader: _Reader) -> Finish:
        turn = found.turn
        assert turn is not None
        reader.check(turn.rewrites)
        if reader.position > max(len(turn.ids), len(turn.text_lengths)):
            raise invalid("skip_token_count", f"is {reader.position}, but the turn has {len(turn.ids)} tokens")
        reply = await self._turns.stored_reply(found.session.key, turn, request_id)
        if turn.text_lengths:
            await reader.take(islice(turn.steps(reply), reader.position, None))
        elif reader.position:
            raise reader.restarted("an older release stored this turn, without each token's text")
        else:
            for event in turn.answer(reply).replay():
                await reader.send(event)
        return turn.finish

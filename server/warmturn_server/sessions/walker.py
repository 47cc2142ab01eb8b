"""Walks a transcript in either direction, from a message that is given by its id."""

from collections import OrderedDict
from collections.abc import AsyncGenerator
from dataclasses import replace

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions import records
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import Messages, Session
from warmturn_server.text.messages import Message, MessageInfo

_MESSAGES_AT_ONCE = 8  # each may take megabytes
_POSITIONS_KEPT = 16_384


class TranscriptWalker:
    """Stores have no index of message ids, so it remembers where recent ones were. A next page then needs no search."""

    def __init__(self, repository: SessionRepository) -> None:
        self._repository = repository
        self._positions: OrderedDict[tuple[str, str, str], int] = OrderedDict()

    async def walk(
        self, session: Session, pending: Messages = (), start_id: str | None = None, *, backwards: bool = False
    ) -> AsyncGenerator[tuple[int, Message]]:
        """Yields a session's messages and then `pending` ones, each with its position and its `info`.

        With a `start_id` it starts at that message, and yields nothing if there is none.
        """
        count = session.message_count
        positions = range(count + len(pending))
        if start_id is not None:
            if (start := await self._position_of(session, pending, start_id)) is None:
                return
            positions = positions[: start + 1] if backwards else positions[start:]
        while positions:
            part = positions[-_MESSAGES_AT_ONCE:] if backwards else positions[:_MESSAGES_AT_ONCE]
            positions = positions[: -len(part)] if backwards else positions[len(part) :]
            found = await self._repository.read(session.key, range(min(part.start, count), min(part.stop, count)))
            if _history_of(found.session) != _history_of(session):
                message = f"session {session.key.id} was rewound or cleared while it was being read: retry"
                raise RequestError(Reason.SESSION_BUSY, message, session_id=session.key.id)
            messages = (*found.messages, *pending[max(0, part.start - count) : max(0, part.stop - count)])
            for position, item in list(zip(part, messages, strict=True))[:: -1 if backwards else 1]:
                info = item.info or MessageInfo(str(position))  # an older release stored no ids
                if position < count:
                    self._remember(session, info.id, position)
                yield position, replace(item, info=info)

    async def with_images(self, message: Message) -> Message:
        """Returns a message that `walk` gave with its images' files."""
        return await self._repository.with_images(message)

    def _remember(self, session: Session, message_id: str, position: int) -> None:
        self._positions[key := (*_history_of(session), message_id)] = position
        self._positions.move_to_end(key)
        if len(self._positions) > _POSITIONS_KEPT:
            self._positions.popitem(last=False)

    async def _position_of(self, session: Session, pending: Messages, message_id: str) -> int | None:
        count, position = session.message_count, 0
        for index, message in enumerate(pending, count):
            if message.info and message.info.id == message_id:
                return index
        if (known := self._positions.get((*_history_of(session), message_id), count)) < count:
            return known
        spelled = b'"id":' + records.encode(message_id)
        async for stored in (await self._repository.read_slices(session.key, count))[1]:
            for record in stored:
                if spelled in record or str(position) == message_id:
                    info = records.decode(record, Message).info
                    if (info.id if info else str(position)) == message_id:
                        return position
                position += 1
        return None


def _history_of(session: Session) -> tuple[str, str]:
    return session.first_uid, session.state.history_id

"""Changes labels and messages' metadata. No prompt has them, so this takes no lease, and a running turn goes on."""

from contextlib import aclosing
from dataclasses import replace

from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.limits import check_labels, check_metadata
from warmturn_server.sessions.manager import check_etag
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import Changes, Session, changed
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.walker import TranscriptWalker
from warmturn_server.text.messages import Message


class Annotations:
    """Each change is tried again until no other has come between, or the caller's `etag` is stale."""

    def __init__(self, repository: SessionRepository, walker: TranscriptWalker) -> None:
        self._repository, self._walker = repository, walker

    async def set_labels(self, key: SessionKey, changes: Changes, etag: str, *, replaces: bool) -> Session:
        """Changes a session's labels."""
        while True:
            check_etag(previous := (await self._repository.read(key)).session, etag)
            labels = check_labels(changed(None if replaces else previous.setup.labels, changes)) or None
            if await self._repository.annotate(previous, session := previous.with_setup(labels=labels).annotated()):
                return session

    async def set_metadata(
        self, key: SessionKey, message_id: str, changes: Changes, etag: str, *, replaces: bool = False
    ) -> tuple[Session, Message]:
        """Changes a message's metadata. Returns the session and the message afterwards."""
        while True:
            check_etag(previous := (await self._repository.read(key)).session, etag)
            async with aclosing(self._walker.walk(previous, (), message_id)) as messages:
                if not (found := await anext(messages, None)):
                    raise invalid("message_id", f"{quoted(message_id)} is not that of a message in session {key.id}")
            position, message = found
            metadata = check_metadata(changed(None if replaces else message.metadata, changes), "metadata")
            message, session = replace(message, metadata=metadata), previous.annotated()
            if await self._repository.annotate(previous, session, (position, message)):
                return session, await self._repository.with_images(message)

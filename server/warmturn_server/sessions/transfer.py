"""Exports and imports sessions."""

import asyncio
from collections.abc import AsyncIterable, Iterator
from datetime import UTC, datetime

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError, invalid
from warmturn_server.generation import limits, validation
from warmturn_server.generation.generator import Generator
from warmturn_server.kv_cache.lookup import CacheMiss
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError, Snapshot
from warmturn_server.sessions import export_file
from warmturn_server.sessions.export_file import ExportReader, Header
from warmturn_server.sessions.manager import SessionManager, new_session
from warmturn_server.sessions.repository import ALL_MESSAGES, SessionRepository
from warmturn_server.sessions.session import Messages, Session
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text import json_text
from warmturn_server.text.messages import Role


class SessionTransfer:
    """Writes sessions in the export format, and validates and stores those that arrive in it."""

    def __init__(
        self, sessions: SessionManager, generator: Generator, engine: EngineThread, repository: SessionRepository
    ) -> None:
        self._sessions = sessions
        self._generator = generator
        self._repository = repository
        self._format = engine.snapshot_format
        self._max_cached_tokens = min(generator.model.context_length, engine.capacity)

    async def export(self, key: SessionKey, include_cache: bool) -> Iterator[bytes]:
        """Returns the pieces of a session's export. With `include_cache`, it first computes what is not cached."""
        snapshot = None
        if include_cache:
            async with self._sessions.changing(key, "", ALL_MESSAGES) as found:
                if token_ids := (await self._sessions.prefill_prompt(found.session, found.messages)).token_ids:
                    cache = found.session.cache_plan(self._generator.shares_prefixes)
                    snapshot = await self._generator.snapshot(cache, token_ids)
        else:
            found = await self._repository.read(key, ALL_MESSAGES)
        lines = await asyncio.to_thread(export_file.write_lines, found.session, found.messages)
        pieces = await asyncio.to_thread(list, self._format.encode(snapshot)) if snapshot else []
        step = limits.MAX_PAGE_BYTES
        return (bytes(piece[at : at + step]) for piece in (lines, *pieces) for at in range(0, len(piece), step))

    async def import_(self, key: SessionKey, chunks: AsyncIterable[bytes]) -> tuple[Session, int, CacheMiss | None]:
        """Stores an export as a new session. Returns it, how many cached tokens were taken, and why none if none."""
        reader = ExportReader(
            self._generator.limits.max_import_size, self._format.largest_size(self._max_cached_tokens)
        )
        async for chunk in chunks:
            await asyncio.to_thread(reader.feed, chunk)
        header, messages = await asyncio.to_thread(self._read_transcript, reader)
        session = new_session(key._replace(id=key.id or header.id), header.setup).extended(len(messages))
        session = session.with_state(created_at=header.created_at.astimezone(UTC), num_omitted=header.num_omitted)
        cache = await asyncio.to_thread(self._read_cache, reader)
        num_cached = 0
        async with self._sessions.adding(session) as quota:
            if isinstance(cache, Snapshot):
                # Only its sender knows that these numbers belong to these tokens, so no other session gets them.
                session = session.with_state(cache_group=session.uid)
                num_cached = await self._load(session, cache)
            session = await self._repository.add(session.with_state(last_prompt_length=num_cached), messages, quota)
        if isinstance(cache, Snapshot):
            return session, num_cached, None if num_cached else CacheMiss.ABSENT
        return session, 0, cache

    def _read_transcript(self, reader: ExportReader) -> tuple[Header, Messages]:
        """Decodes and validates a transcript. It need not suit this server's model or context to be kept."""
        header, lines = reader.finish()
        messages, setup, generator = tuple(lines), header.setup, self._generator
        limits.check_session_id("data's session id", header.id)
        limits.check_ttl(setup.ttl_seconds)
        if not (header.created_at.tzinfo and 1970 <= header.created_at.year <= datetime.now(UTC).year + 1):
            raise invalid("data", "has a created_at that is out of range, or lacks a time zone")
        if not 0 <= header.num_omitted <= len(messages) or any(item.role is Role.SYSTEM for item in messages):
            raise invalid("data", "has a system message, or omits more messages than it has")
        setup.settings.validate(generator.limits, 1 << 31)
        for name in ("json_schema", "template_options"):  # clients parse them
            if text := getattr(setup.settings, name):
                json_text.read_object(f"settings.{name}", text)
        limits.check_count("tools", len(setup.tools), "entries", limits.MAX_TOOLS)
        validation.check_tools(setup.tools, generator.limits)
        validation.check_messages((), messages)
        largest = max([len(setup.system_prompt.encode()), *(message.size for message in messages)])
        limits.check_count(
            "data", largest, "bytes in a message", generator.limits.max_message_size, "--max-message-size"
        )
        return header, messages

    def _read_cache(self, reader: ExportReader) -> Snapshot | CacheMiss | None:
        if not reader.has_cache:
            return None
        if reader.is_cache_too_large:
            return CacheMiss.FOREIGN
        try:
            snapshot = self._format.decode(memoryview(reader.cache))
            self._generator.model.check_ids("data", snapshot.token_ids)
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except (CorruptSnapshotError, RequestError):
            return CacheMiss.CORRUPT
        is_whole = not self._format.state_bytes or len(snapshot.token_ids) in snapshot.states
        is_sound = is_whole and len(snapshot.token_ids) <= self._generator.model.context_length
        return snapshot if is_sound and self._format.is_finite(snapshot) else CacheMiss.CORRUPT

    async def _load(self, session: Session, snapshot: Snapshot) -> int:
        try:
            cache = session.cache_plan(self._generator.shares_prefixes)
            return await self._generator.prefill(cache, snapshot.token_ids, snapshot)
        except RequestError as error:
            if error.reason is not Reason.KV_BUDGET_EXCEEDED:
                raise
            return 0

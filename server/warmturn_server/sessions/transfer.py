"""Exports and imports sessions."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime

from warmturn_server.errors import invalid
from warmturn_server.generation import image_files, limits, validation
from warmturn_server.generation.registry import Models
from warmturn_server.kv_cache.lookup import CacheMiss
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.sessions import export_file, records
from warmturn_server.sessions.export_file import ExportReader, Header
from warmturn_server.sessions.manager import SessionManager, new_session
from warmturn_server.sessions.repository import Draft, SessionRepository, Slices
from warmturn_server.sessions.session import History, Messages, Session, new_id
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text import json_text
from warmturn_server.text.messages import weight
from warmturn_server.util.tenant_semaphore import TenantSemaphore
from warmturn_server.util.workers import SMALL_BYTES, off_loop_if_large, steps_off_loop

SendBytes = Callable[[bytes], Awaitable[None]]

_LONGEST_NAME = 256


class SessionTransfer:
    """Writes sessions in the export format, and validates and stores those that arrive in it."""

    def __init__(self, sessions: SessionManager, models: Models, repository: SessionRepository) -> None:
        self._sessions = sessions
        self._models = models
        self._repository = repository
        # A reply can be larger than any request.
        self._max_message_size = max(
            [models.limits.max_message_size, *(own.model.max_characters for own in models.generators)]
        )
        # Of each tenant, at once. An export holds a slice, an import a piece and a line, and a cache is held whole.
        self._exports, self._imports, self._caches = TenantSemaphore(32), TenantSemaphore(4), TenantSemaphore(2)

    async def export(self, key: SessionKey, include_cache: bool, send: SendBytes) -> None:
        """Sends a session's export in pieces. With `include_cache`, it first computes what is not cached."""
        async with (self._caches if include_cache else self._exports).hold():
            if include_cache:
                session, slices, cache = await self._read_with_cache(key)
            else:
                (session, slices), cache = await self._repository.read_slices(key), []
            async for lines in export_file.write_lines(session, slices, self._repository.read_image):
                await _send_in_pieces(lines, send)
            for part in cache:
                await _send_in_pieces(part, send)

    async def import_(self, key: SessionKey, chunks: AsyncIterable[bytes]) -> tuple[Session, int, CacheMiss | None]:
        """Stores an export as a new session. Returns it, how many cached tokens were taken, and why none if none."""
        async with (
            self._imports.hold(),
            self._repository.drafting(key.tenant, new_id()) as draft,
            AsyncExitStack() as stack,
        ):
            # JSON may write a byte as six. The header's parts may each have come in a request of their own.
            max_line_size = 6 * (self._max_message_size + 4 * self._models.limits.max_grammar_size) + (1 << 20)
            max_line_size = max(max_line_size, limits.ROOM_FOR_IMAGES)
            max_cache_size = max((engine.facts.largest_export_bytes for engine in self._models.engines), default=8)
            reader = ExportReader(self._models.limits.max_import_size, max_line_size, max_cache_size)
            first = History()  # for the preview
            async for chunk in chunks:
                had_cache = reader.has_cache
                async for messages in steps_off_loop(len(chunk), self._validated(reader, chunk, len(draft))):
                    if not draft and weight(messages[:4]) <= SMALL_BYTES:
                        first = History(tuple(messages[:4]))
                    messages = await image_files.inspected(messages)
                    encoded = await off_loop_if_large(weight(messages), records.encode_messages, messages)
                    await self._repository.extend(draft, encoded, records.image_files_of(messages))
                if reader.has_cache and not had_cache:
                    await stack.enter_async_context(self._caches.hold())
            return await self._add(key, reader, draft, first)

    async def _read_with_cache(self, key: SessionKey) -> tuple[Session, Slices, list[memoryview]]:
        async with self._sessions.changing(key, ""):
            (session, slices), pieces = await self._repository.read_slices(key), list[memoryview]()
            history = await self._sessions.history(session, settings := session.setup.settings)
            if (prompt := await self._sessions.prompt(session, history, settings, for_reply=False)).token_ids:
                cache = session.cache_plan(self._models.shares_prefixes, awaits_commit=False)
                pieces = await self._sessions.generator(session).export_cache(cache, prompt.cached_as)
        return session, slices, pieces

    def _validated(self, reader: ExportReader, chunk: bytes, count: int) -> Iterator[Messages]:
        """Yields a piece's messages. They need not suit this server's model or context to be kept."""
        for messages in reader.feed(chunk):
            # A tool result may have outlived its call, if that was in a response that was deleted.
            validation.check_messages(messages, {hash(message.tool_call_id) for message in messages}, count)
            count += len(messages)
            self._check_size(max(message.size for message in messages))  # which does not count their images yet
            yield tuple(messages)

    async def _add(
        self, key: SessionKey, reader: ExportReader, draft: Draft, first: History
    ) -> tuple[Session, int, CacheMiss | None]:
        header = reader.finish()
        setup = header.setup
        work = setup.settings.weight + weight((), setup.tools)
        await off_loop_if_large(work, self._check_header, header, len(draft))
        session = new_session(key._replace(id=key.id or header.id), setup).extended(len(draft))
        session = session.with_state(created_at=header.created_at.astimezone(UTC), num_omitted=header.num_omitted)
        session = replace(session.previewing(first), uid=draft.uid)
        async with self._sessions.adding(session):
            # Only its sender knows that these numbers belong to these tokens, so no other session gets them.
            alone = session.with_state(cache_group=session.uid)
            if isinstance(loaded := await self._load_cache(reader, alone), tuple):
                session, (prompt, num_cached) = alone, loaded
                miss = None if num_cached else CacheMiss.ABSENT
            else:
                prompt, num_cached, miss = Prompt(), 0, loaded
            session = session.with_state(last_prompt_length=num_cached)
            with self._sessions.committing(session, session, prompt):
                await self._repository.add(session, draft)
        return session, num_cached, miss

    def _check_header(self, header: Header, num_messages: int) -> None:
        setup, own_limits = header.setup, self._models.limits
        limits.check_session_id("data's session id", header.id)
        limits.check_count("data", len(setup.model), "characters in its model's name", _LONGEST_NAME)
        limits.check_ttl(setup.ttl_seconds)
        limits.check_labels(setup.labels or {})
        if not (header.created_at.tzinfo and 1970 <= header.created_at.year <= datetime.now(UTC).year + 1):
            raise invalid("data", "has a created_at that is out of range, or lacks a time zone")
        if not 0 <= header.num_omitted <= num_messages:
            raise invalid("data", "omits more messages than it has")
        setup.settings.validate(own_limits, 1 << 31)
        for name in ("json_schema", "template_options"):  # clients parse them
            if text := getattr(setup.settings, name):
                json_text.read_object(f"settings.{name}", text)
        limits.check_count("tools", len(setup.tools), "entries", limits.MAX_TOOLS)
        validation.check_tools(setup.tools, own_limits)
        self._check_size(len(setup.system_prompt.encode()))

    def _check_size(self, size: int) -> None:
        limits.check_count("data", size, "bytes in a message", self._max_message_size, "--max-message-size")

    async def _load_cache(self, reader: ExportReader, session: Session) -> tuple[Prompt, int] | CacheMiss | None:
        if not reader.has_cache:
            return None
        if reader.is_cache_too_large or not self._models.text_side(session.setup.model):
            return CacheMiss.FOREIGN
        engine = self._sessions.generator(session).engine
        return await engine.import_cache(reader.cache, session.cache_plan(self._models.shares_prefixes))


async def _send_in_pieces(data: bytes | memoryview, send: SendBytes) -> None:
    for start in range(0, len(data), limits.MAX_PAGE_BYTES):
        await send(bytes(data[start : start + limits.MAX_PAGE_BYTES]))

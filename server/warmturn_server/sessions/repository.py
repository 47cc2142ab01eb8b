"""Reads and commits sessions as values, running the store's blocking calls on threads."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ParamSpec, TypeVar

from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.limits import Limits
from warmturn_server.sessions import records
from warmturn_server.sessions.session import CommittedTurn, History, Messages, Session, new_message_info
from warmturn_server.sessions.store import interface, rules
from warmturn_server.sessions.store.interface import (
    NO_IMAGES,
    SLICE_BYTES,
    SLICE_MESSAGES,
    STAGING_SECONDS,
    TIMEOUT_SECONDS,
    UNLIMITED,
    Annotation,
    ByteQuota,
    Change,
    DetachedTurn,
    Found,
    ImageFiles,
    Leased,
    Listing,
    Outcome,
    Page,
    Quota,
    SessionKey,
    Splice,
    Store,
)
from warmturn_server.text.messages import Message, images_of, weight
from warmturn_server.util.fair_pool import FairPool, pace_bulk_work
from warmturn_server.util.workers import off_loop_if_large

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Slices = AsyncIterator[list[bytes]]  # of messages, as they are stored


@dataclass(frozen=True)
class Transcript:
    """A session with the messages that were asked for, and the committed turn of a given request id."""

    session: Session
    messages: Messages
    turn: CommittedTurn | None
    size: int  # of the whole session, in the store
    tenant_size: int = 0  # known only under a lease, as is the next
    recent: Sequence[bytes] = ()  # a slice from the start of its last SLICE_MESSAGES


@dataclass
class Draft:
    """The messages of a session that is not committed yet. All but the last slice are staged in the store."""

    tenant: str
    uid: str
    num_staged: int = 0
    pending: list[bytes] = field(default_factory=list)
    images: dict[str, bytes] = field(default_factory=dict)  # the files that came with those
    has_staged: bool = False

    def __len__(self) -> int:
        return self.num_staged + len(self.pending)


class SessionRepository:
    """The asynchronous, typed layer over a `Store`. Tenants take turns at it, and long transcripts go in slices."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self.store = store
        self._limits = limits
        self._writers, self._readers = FairPool(store.max_threads, "store"), FairPool(store.max_threads, "store-read")
        self._failed_at = 0.0
        self.on_lease_ended: Callable[[SessionKey], None] = lambda key: None  # by a commit or a delete

    async def run(self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Runs a store call on a thread. If cancelled, it still waits for the call, so that cleanup comes after it."""
        return await self._run_in(self._writers, partial(work, *args, **kwargs))

    async def run_read(self, work: Callable[..., Result], *args: object) -> Result:
        """Like `run`, for a call that only reads. It waits for no write."""
        return await self._run_in(self._readers, partial(work, *args))

    async def read(
        self, key: SessionKey, messages: range = range(0), max_bytes: int = UNLIMITED, request_id: str = ""
    ) -> Transcript:
        """Returns a session with a short range of its messages, or raises SESSION_NOT_FOUND."""

        return await self.run_read(lambda: transcript_of(key, self.store.read(key, messages, max_bytes, request_id)))

    async def lease(self, key: SessionKey, seconds: float, request_id: str | None, detach: bool) -> Leased | None:
        """Takes a session's lease unless it is busy. A turn's comes with the last messages, for `read_last`."""
        start = UNLIMITED if request_id is None else -SLICE_MESSAGES
        return await self.run(self.store.acquire, key, seconds, request_id, detach, start)

    async def read_slices(self, key: SessionKey, stop: int = UNLIMITED) -> tuple[Session, Slices]:
        """Returns a session, and the messages before `stop` that it has now. No lease is needed."""
        found = await self.run_read(self.find, key, range(min(stop, SLICE_MESSAGES)), SLICE_BYTES)
        session = records.session_from(key.tenant, found.row)

        async def slices() -> Slices:
            yield found.messages
            async for messages in self._slices(session, range(len(found.messages), min(stop, session.message_count))):
                yield messages

        return session, slices()

    async def read_last(
        self, session: Session, start: int, max_messages: int, max_characters: int, found: Transcript | None = None
    ) -> History:
        """Returns the messages from `start` on. If they pass a limit, it returns only the last ones that pass it.

        It reads none that were `found` with the session's lease.
        """
        kept: deque[tuple[Messages, int]] = deque()
        positions = range(max(start, session.message_count - max_messages - 1), session.message_count)
        num_characters = 0
        async for stored in self._slices(session, positions, found):
            messages = records.decode_messages(stored)
            kept.append((messages, size := sum(len(message.text) for message in messages)))
            num_characters += size
            while num_characters - kept[0][1] > max_characters:
                num_characters -= kept.popleft()[1]
        messages = tuple(message for messages, _ in kept for message in messages)
        return History(messages, session.message_count - len(messages))

    async def page(self, listing: Listing, after: str, limit: int, max_bytes: int) -> tuple[Page, list[Session]]:
        """Returns part of a listing, and its rows decoded."""

        def read() -> tuple[Page, list[Session]]:
            page = self.store.page(listing, after, limit, max_bytes)
            return page, [records.session_from(listing.tenant, row) for _, row in page.rows]

        return await self.run_read(read)

    async def check_can_add(self, key: SessionKey) -> None:
        """Raises if the id is taken or the quota is full, before work is spent on a new session."""
        if await self.run_read(self.store.read, key, range(0)):
            raise _exists(key)
        used = await self.run_read(self.store.count, key.tenant)
        self._require(rules.refusal_to_add(used, self._quota(key.tenant)), key.tenant)

    def check_can_grow(self, found: Transcript, added: Sequence[Message]) -> None:
        """Raises if a leased session has no room for these messages, before work is spent on them."""
        tenant, growth = found.session.key.tenant, 1 + sum(len(message.text) for message in added)
        growth += sum(image.size for image in images_of(added))
        sizes = growth, found.size + growth, lambda: found.tenant_size + growth
        self._require(rules.refusal_to_grow(self._byte_quota(tenant), *sizes), tenant)

    @asynccontextmanager
    async def drafting(self, tenant: str, uid: str) -> AsyncIterator[Draft]:
        """Yields a draft for `extend` and `add`. If the block fails, what was staged is given up."""
        draft = Draft(tenant, uid)
        renewing = asyncio.create_task(self._keep_staged(draft))
        try:
            yield draft
        except BaseException:
            if draft.has_staged:
                with suppress(RequestError):  # the store gives it up by itself later
                    await self.run(self.store.discard, uid)
                    await self.purge(tenant)
            raise
        finally:
            renewing.cancel()

    async def extend(self, draft: Draft, messages: Sequence[bytes], images: ImageFiles = NO_IMAGES) -> None:
        """Adds a slice of encoded messages to a draft, with those of their images that the store may lack."""
        together = [*draft.pending, *messages]
        if draft.images or (
            draft.pending and (len(together) > SLICE_MESSAGES or sum(map(len, together)) > SLICE_BYTES)
        ):
            await pace_bulk_work()
            draft.has_staged = True
            arguments = draft.tenant, draft.uid, draft.num_staged, draft.pending, self._byte_quota(draft.tenant)
            self._require(await self.run(self.store.stage, *arguments, (), draft.images), draft.tenant)
            draft.num_staged, together = len(draft), list(messages)
        draft.pending, draft.images = together, dict(images)

    async def read_image(self, digest: str) -> bytes:
        """Returns the file of an image that a message has just been read with."""
        if (data := await self.run_read(self.store.read_image, digest)) is None:
            raise _image_gone()
        return data

    async def with_images(self, message: Message) -> Message:
        """Returns a stored message with its images' files."""
        images = [replace(image, data=image.data or await self.read_image(image.digest)) for image in message.images]
        return replace(message, images=tuple(images)) if images else message

    async def add(
        self, session: Session, messages: Sequence[Message] | Draft, ttl_seconds: float | None = None
    ) -> Session:
        """Commits a new session. A given `ttl_seconds` holds instead of its own, until its next change."""
        if isinstance(messages, Draft):
            encoded, images = messages.pending, messages.images
        else:
            encoded, images = await _encoded(messages), records.image_files_of(messages)
        await self._commit(None, session, encoded, images, ttl_seconds=ttl_seconds)
        return session

    async def change(
        self,
        previous: Session | None,
        session: Session,
        added: Sequence[Message] = (),
        turn: tuple[str, CommittedTurn] | None = None,
    ) -> Session:
        """Commits a change, unless another came first. `session` has its new etag, and counts the `added` messages.

        Without a `previous` one, the session is new. The labels and metadata that others have set since are kept.
        """
        request_id, record = "", b""
        if turn:
            request_id, record = (
                turn[0],
                await off_loop_if_large(
                    64 * len(turn[1].logprobs) + len(turn[1].ids) + len(turn[1].note), records.encode, turn[1]
                ),
            )
        while not await self._commit(
            previous, session, await _encoded(added), records.image_files_of(added), request_id, record
        ):
            assert previous is not None
            start = session.message_count - len(added)  # the stored messages from here on may be written again
            current = await self._annotated_since(
                previous, range(start, min(session.message_count, previous.message_count))
            )
            if current.session.setup.labels != previous.setup.labels:
                if session.setup.labels != previous.setup.labels:
                    raise await self.why_overtaken(session.key)
                session = session.with_setup(labels=current.session.setup.labels)
            stored = {item.info.id: item.metadata for item in current.messages if item.info}
            added = [replace(m, metadata=stored[m.info.id]) if m.info and m.info.id in stored else m for m in added]
            previous = current.session
        return session

    async def annotate(self, previous: Session, session: Session, message: tuple[int, Message] | None = None) -> bool:
        """Stores a session's labels, or a message at its position. Returns False if another change came first."""
        setup = None if session.setup == previous.setup else records.encode(session.setup)
        head = session.key, previous.etag, session.etag, records.encode(session.state)
        annotation = Annotation(
            *head, records.label_digests(session.setup.labels), self._byte_quota(session.key.tenant), setup
        )
        if message:
            annotation = replace(annotation, position=message[0], message=(await _encoded(message[1:]))[0])
        self._require(outcome := await self.run(self.store.annotate, annotation), session.key.tenant)
        return outcome is Outcome.DONE

    async def splice(
        self, previous: Session, session: Session, positions: range, request_id: str, *, expires_without_turns: bool
    ) -> None:
        """Stores a `Splice`, or raises STALE_ETAG if another change came first."""
        names = session.key, session.uid, previous.etag, session.etag
        splice = Splice(*names, records.encode(session.state), positions, request_id, expires_without_turns)
        if await self.run(self.store.splice, splice) is not Outcome.DONE:
            raise RequestError(Reason.STALE_ETAG, f"session {session.key.id} has changed: retry")

    async def start_turn(self, session: Session, run_id: str, turn: DetachedTurn) -> None:
        """Stores a detached turn or takes it over, unless the session has changed or its tenant has no room."""
        key, limits = session.key, (self._byte_quota(session.key.tenant), session.setup.ttl_seconds)
        while (
            outcome := await self.run(self.store.start_turn, key, session.etag, run_id, turn, *limits)
        ) is Outcome.CONFLICT:
            session = (await self._annotated_since(session)).session
        self._require(outcome, key.tenant)

    async def delete(self, session: Session) -> None:
        """Deletes a session, unless it has changed since it was read."""
        while await self.run(self.store.delete, session.key, session.etag) is not Outcome.DONE:
            session = (await self._annotated_since(session)).session
        self.on_lease_ended(session.key)

    async def why_overtaken(self, key: SessionKey) -> RequestError:
        """Returns the error for a change that the store refused under its lease, or raises if the session is gone."""
        await self.read(key)
        message = f"this request lost its lease on session {key.id} to another, and changed nothing: retry it"
        return RequestError(Reason.SESSION_BUSY, message, session_id=key.id)

    async def purge(self, tenant: str | None) -> None:
        """Frees what a tenant's large deletes and clears have left, or everyone's."""
        while await self.run(self.store.purge, tenant):
            await pace_bulk_work()

    def close(self) -> None:
        """Waits for the store calls that are running."""
        self._writers.close()
        self._readers.close()

    async def _annotated_since(self, session: Session, positions: range = range(0)) -> Transcript:
        """Reads a session whose write the store refused, or raises unless annotations alone were the cause."""
        current = (found := await self.read(session.key, positions if positions else range(0))).session
        if current.etag == session.etag or (current.uid, current.commit_etag) != (session.uid, session.commit_etag):
            raise await self.why_overtaken(session.key)
        return found

    async def _keep_staged(self, draft: Draft) -> None:
        """Shows the store that a slow import is alive. What a dead replica staged is soon given up."""
        while True:
            await asyncio.sleep(STAGING_SECONDS / 5)
            if draft.num_staged:
                with suppress(RequestError):  # the next slice finds out
                    await self.run(self.store.stage, draft.tenant, draft.uid, draft.num_staged, (), ByteQuota())

    async def _run_in(self, threads: FairPool, work: Callable[[], Result]) -> Result:
        asked_at = time.monotonic()

        def unless_hopeless() -> Result:
            # A queue behind a store that hangs would otherwise wait out one timeout after another.
            if asked_at < self._failed_at and time.monotonic() - asked_at > TIMEOUT_SECONDS:
                raise interface.unavailable("it does not answer")
            try:
                return work()
            except RequestError as error:
                if error.reason is Reason.STORE_UNAVAILABLE:
                    self._failed_at = time.monotonic()
                raise

        return await threads.run(unless_hopeless, always=True)

    def find(self, key: SessionKey, messages: range, max_bytes: int, request_id: str = "") -> Found:
        """Reads from the store on the calling thread, or raises SESSION_NOT_FOUND."""
        if not (found := self.store.read(key, messages, max_bytes, request_id)):
            raise _not_found(key)
        return found

    async def _slices(self, session: Session, positions: range, leased: Transcript | None = None) -> Slices:
        """Yields messages of `session`. It may grow meanwhile, but if it is cut, they are no longer its own."""
        if leased and (offset := positions.start - max(0, leased.session.message_count - SLICE_MESSAGES)) >= 0:
            yield (known := list(leased.recent[offset : offset + len(positions)]))
            positions = positions[len(known) :]
        while positions:
            found = await self.run_read(self.find, session.key, positions[:SLICE_MESSAGES], SLICE_BYTES)
            if found.row.etag != session.etag:
                current = records.session_from(session.key.tenant, found.row)
                if (current.first_uid, current.state.history_id) != (session.first_uid, session.state.history_id):
                    message = f"session {session.key.id} was rewound or cleared while it was being read: retry"
                    raise RequestError(Reason.SESSION_BUSY, message, session_id=session.key.id)
            if not found.messages:
                raise interface.unavailable(f"it has lost messages of session {session.key.id}")
            positions = positions[len(found.messages) :]
            yield found.messages
            if positions:
                await pace_bulk_work()

    async def _commit(
        self,
        previous: Session | None,
        session: Session,
        added: list[bytes],
        images: ImageFiles,
        request_id: str = "",
        turn: bytes = b"",
        ttl_seconds: float | None = None,
    ) -> bool:
        """Returns False if `previous` is not current, or another holder has the lease."""
        tenant = session.key.tenant
        change = Change(
            key=session.key,
            uid=session.uid,
            previous_etag=previous.etag if previous else "",
            etag=session.etag,
            state=records.encode(session.state),
            setup=None if previous and previous.setup == session.setup else records.encode(session.setup),
            ttl_seconds=session.setup.ttl_seconds if ttl_seconds is None else ttl_seconds,
            num_kept=session.message_count - len(added),
            messages=added,
            images=images,
            request_id=request_id,
            turn=turn,
            quota=self._quota(tenant),
            byte_quota=self._byte_quota(tenant),
            labels=records.label_digests(session.setup.labels),
        )
        if (outcome := await self.run(self.store.commit, change)) is Outcome.CONFLICT:
            if not previous:
                raise _exists(session.key)
            return False
        self._require(outcome, tenant)
        self.on_lease_ended(session.key)
        return True

    def _quota(self, tenant: str) -> Quota:
        return Quota(self._limits.max_sessions, self._limits.max_sessions_of(tenant) or UNLIMITED)

    def _byte_quota(self, tenant: str) -> ByteQuota:
        return ByteQuota(self._limits.max_session_size, self._limits.max_stored_bytes_of(tenant) or UNLIMITED)

    def _require(self, outcome: Outcome | None, tenant: str) -> None:
        """Raises the error for a write that the store refused."""
        match outcome:
            case Outcome.TOTAL_REACHED:
                most = self._limits.max_sessions
                message = f"the store holds its limit of {most} sessions (--max-sessions): delete some"
                raise RequestError(Reason.SESSION_LIMIT, message, maximum=most)
            case Outcome.TENANT_REACHED:
                most = self._quota(tenant).of_tenant
                message = f"this tenant holds its quota of {most} sessions: delete some"
                raise RequestError(Reason.SESSION_LIMIT, message, maximum=most)
            case Outcome.SESSION_BYTES_REACHED:
                most = self._limits.max_session_size
                message = f"the session would take over {most} bytes (--max-session-size): rewind it, or start another"
                raise RequestError(Reason.SESSION_TOO_LARGE, message, maximum=most)
            case Outcome.TENANT_BYTES_REACHED:
                most = self._byte_quota(tenant).of_tenant
                message = f"this tenant's sessions would take over its quota of {most} bytes: delete or clear some"
                error = RequestError(Reason.QUOTA_EXCEEDED, message, quota="max_stored_bytes", maximum=most)
                error.retry_seconds = 30
                raise error
            case Outcome.IMAGE_MISSING:
                raise _image_gone()
            case Outcome.STAGING_LOST:
                raise interface.unavailable("it gave up the messages of this new session, which came too slowly")


async def _encoded(messages: Sequence[Message]) -> list[bytes]:
    def encode() -> list[bytes]:
        return records.encode_messages(
            [item if item.info else replace(item, info=new_message_info()) for item in messages]
        )

    return await off_loop_if_large(weight(messages), encode)


def transcript_of(key: SessionKey, found: Found | None, tenant_size: int | None = None) -> Transcript:
    """Decodes a read, or raises SESSION_NOT_FOUND. A lease's has a `tenant_size`, and its messages stay encoded."""
    if not found:
        raise _not_found(key)
    session, turn, size = records.session_from(key.tenant, found.row), records.turn_from(found), found.row.size
    if tenant_size is None:
        return Transcript(session, records.decode_messages(found.messages), turn, size)
    return Transcript(session, (), turn, size, tenant_size, found.messages)


def _not_found(key: SessionKey) -> RequestError:
    message = f"there is no session {key.id}: it was never created, was deleted, or has expired"
    return RequestError(Reason.SESSION_NOT_FOUND, message, session_id=key.id)


def _image_gone() -> RequestError:
    return RequestError(Reason.SESSION_BUSY, "an image of the session was deleted while it was being read: retry")


def _exists(key: SessionKey) -> RequestError:
    message = f"session {key.id} already exists: use it, delete it, or choose another session_id"
    return RequestError(Reason.SESSION_EXISTS, message, session_id=key.id)

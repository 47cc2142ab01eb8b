"""The interface of a session store. Each method is atomic, blocks, and raises `StoreError` if the store fails."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from types import MappingProxyType
from typing import NamedTuple

from warmturn_server.errors import Reason, RequestError

# Of the tables or keys, and of the records in them. An older store is migrated as it is opened.
FORMAT_VERSION = 3
REMOVALS_KEPT = 10_000
TIMEOUT_SECONDS = 3
UNLIMITED = 1 << 52
# Long transcripts are read, written and deleted in slices of about this size, so that other calls come between.
SLICE_MESSAGES, SLICE_BYTES = 256, 256 << 10
SCAN_LIMIT = 1024
# Staged messages that no one has added to for this long are taken to be left by a crash.
STAGING_SECONDS = 15

ImageFiles = Mapping[str, bytes]  # by digest
NO_IMAGES: ImageFiles = MappingProxyType({})


class SessionKey(NamedTuple):
    """Names a session. Neither part has a slash."""

    tenant: str
    id: str


class Row(NamedTuple):
    """A stored session without its messages. Of `setup` and `state`, the store reads only `state`'s `updated_at`."""

    id: str
    uid: str  # unlike the id, never used again. A change that removes text gives the session a new one
    etag: str
    message_count: int
    setup: bytes  # what seldom changes, and may be large
    state: bytes
    size: int  # the bytes of its setup, messages and turns


class Found(NamedTuple):
    """The result of a read: a session, some of its messages, and the turn of a request id."""

    row: Row
    messages: list[bytes]
    turn: bytes | None
    turn_position: int | None = None  # of its reply


class Leased(NamedTuple):
    """What a lease is taken with, so that a turn needs no other read."""

    found: Found | None
    tenant_size: int  # see `stored_bytes`


class TurnRecord(NamedTuple):
    """A committed turn, as `stage` takes it."""

    request_id: str
    position: int  # of its reply
    record: bytes


class Listing(NamedTuple):
    """Which of a tenant's sessions to list, and in what order."""

    tenant: str
    labels: Sequence[str] = ()  # hex digests. A session must have them all
    newest_first: bool = False  # or else by id


class Page(NamedTuple):
    """Part of a listing. A position is a session's id, or in a listing by time its `updated_at`, a space and its id."""

    rows: list[tuple[str, Row]]  # with their positions
    resume_after: str  # the last position that was looked at, or empty at the listing's end


class DetachedTurn(NamedTuple):
    """A turn that is stored before it runs, so that any replica can finish it. A session has at most one."""

    request_id: str
    request: bytes  # empty once it has failed
    progress: bytes
    steps: Sequence[bytes] = ()


class LogEntry(NamedTuple):
    """Replaces a detached turn's progress, and its steps from `start` on."""

    key: SessionKey
    run_id: str
    progress: bytes
    start: int = 0
    steps: Sequence[bytes] = ()
    has_failed: bool = False  # which drops its request and steps, and frees the session


class Quota(NamedTuple):
    """Numbers of sessions, in all and for one tenant: either limits or current counts."""

    total: int = UNLIMITED
    of_tenant: int = UNLIMITED


class ByteQuota(NamedTuple):
    """The most bytes that a session, and all of a tenant's, may grow to. A change that does not grow one is exempt."""

    of_session: int = UNLIMITED
    of_tenant: int = UNLIMITED


@dataclass(frozen=True)
class Change:
    """One commit: a session's next state, and the messages that go with it."""

    key: SessionKey
    uid: str  # if it is a new one, the old one is reported by `removed_since`
    previous_etag: str  # empty for a new session
    etag: str
    state: bytes
    setup: bytes | None = None  # None keeps it
    ttl_seconds: float = 0  # from now; 0 is forever
    num_kept: int = 0  # of the old messages, whose turns go with them. For a new session, those that are staged
    messages: Sequence[bytes] = ()
    request_id: str = ""  # of the turn whose reply is the last of `messages`
    turn: bytes = b""
    quota: Quota = Quota()  # noqa: RUF009  (it is immutable)
    byte_quota: ByteQuota = ByteQuota()  # noqa: RUF009
    labels: Sequence[str] = ()  # all of the session's, as in `Listing`
    images: ImageFiles = field(default_factory=dict)  # those of `messages` that the store may lack


@dataclass(frozen=True)
class Splice:
    """Removes messages from anywhere in a session, and moves the later ones up with their turns."""

    key: SessionKey
    uid: str  # a new one
    previous_etag: str
    etag: str
    state: bytes  # with the same `updated_at`
    positions: range  # of the messages that go, with their turns
    request_id: str = ""  # of a committed or failed turn whose record goes too
    expires_without_turns: bool = False  # if no committed or detached turn is left, the session's ttl ends now


@dataclass(frozen=True)
class Annotation:
    """Replaces a session's labels, or one message, and leaves its place in listings and its expiry as they are."""

    key: SessionKey
    previous_etag: str
    etag: str
    state: bytes  # with the same `updated_at`
    labels: Sequence[str]
    byte_quota: ByteQuota
    setup: bytes | None = None  # None keeps it
    message: bytes | None = None
    position: int = 0  # of `message`


class Outcome(StrEnum):
    """The result of a commit or a delete."""

    DONE = auto()
    CONFLICT = auto()  # the etag differs, or another holder has the lease
    TOTAL_REACHED = auto()
    TENANT_REACHED = auto()
    SESSION_BYTES_REACHED = auto()
    TENANT_BYTES_REACHED = auto()
    STAGING_LOST = auto()  # the staged messages were left for too long
    IMAGE_MISSING = auto()  # a message has an image that came with no file, and that the store no longer has


class Store(ABC):
    """Stores sessions and their leases.

    An image's file is stored once, and goes with the last message that has it, or at the next `purge`. Its size counts
    for each of those messages. `rules.images_in` is all that a store reads of a message.

    An instance is one lease holder. It may take over its own leases, so it must keep its own callers apart.

    An expired session is absent, unless it is leased or has a detached turn to finish. A successful commit or delete
    also ends the lease in the same transaction, so that a replica that dies right afterwards does not keep the next
    request out. It ends the session's detached turn too.
    """

    description: str  # for the log, with no password
    max_threads: int  # that may write at once, and as many more may call `read`, `page` and the counts

    @abstractmethod
    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        """Returns a session, if it exists, with a range of messages that ends once `max_bytes` is passed.

        A negative start counts from the session's end.
        """

    @abstractmethod
    def read_image(self, digest: str) -> bytes | None:
        """Returns an image's file, if a message has it."""

    @abstractmethod
    def page(self, listing: Listing, after: str, limit: int, max_bytes: int = UNLIMITED) -> Page:
        """Returns the sessions after a position, ending once `max_bytes` is passed or `SCAN_LIMIT` were looked at."""

    @abstractmethod
    def count(self, tenant: str) -> Quota:
        """Returns how many sessions there are, in all and for this tenant."""

    @abstractmethod
    def stored_bytes(self, tenant: str) -> int:
        """Returns the size of a tenant's sessions, with detached turns and what is staged or not yet purged."""

    @abstractmethod
    def tenants(self) -> list[str]:
        """Returns the names of the tenants that have sessions, and maybe of some that had."""

    @abstractmethod
    def turn_positions(self, key: SessionKey) -> dict[str, int]:
        """Returns the position of each committed turn's reply, by its request id."""

    @abstractmethod
    def stage(
        self,
        tenant: str,
        uid: str,
        position: int,
        messages: Sequence[bytes],
        quota: ByteQuota,
        turns: Sequence[TurnRecord] = (),
        images: ImageFiles = NO_IMAGES,
    ) -> Outcome:
        """Stores messages, from `position` on, and turns for a new session. No one sees them until its commit.

        Each call, even with no messages, keeps them for `STAGING_SECONDS` more.
        """

    @abstractmethod
    def discard(self, uid: str) -> None:
        """Gives up staged messages, unless they have been committed."""

    @abstractmethod
    def purge(self, tenant: str | None) -> bool:
        """Frees a slice of what a large delete, clear or discard left, and returns whether there may be more.

        None is for all tenants, and also does the store's own upkeep.
        """

    @abstractmethod
    def commit(self, change: Change) -> Outcome:
        """Applies a change if its previous etag is current. The change is durable once this returns."""

    @abstractmethod
    def splice(self, splice: Splice) -> Outcome:
        """Durably applies a splice if its previous etag is current. It ignores the lease, and ends no running turn."""

    @abstractmethod
    def annotate(self, annotation: Annotation) -> Outcome:
        """Durably applies an annotation if its previous etag is current. Like a splice, it ignores the lease."""

    @abstractmethod
    def delete(self, key: SessionKey, etag: str) -> Outcome:
        """Deletes a session if its etag is current."""

    @abstractmethod
    def remove(self, tenant: str, rows: Sequence[Row]) -> list[str]:
        """Deletes sessions whatever their etags and leases, and asks their turns to stop. Returns their uids."""

    @abstractmethod
    def acquire(
        self,
        key: SessionKey,
        seconds: float,
        request_id: str | None = None,
        detach: bool = False,
        start: int = UNLIMITED,
    ) -> Leased | None:
        """Takes a session's lease, unless another holder has it, and reads a slice of its messages from `start` on.

        Only a turn has a `request_id`, maybe empty. While the session has a detached turn, only that gets the lease.
        """

    @abstractmethod
    def start_turn(
        self, key: SessionKey, etag: str, run_id: str, turn: DetachedTurn, quota: ByteQuota, ttl_seconds: float
    ) -> Outcome:
        """Stores a detached turn durably, as `run_id`'s to log, and starts the session's ttl again.

        Without a `request`, it only takes the stored turn over.
        """

    @abstractmethod
    def log_turns(self, entries: Sequence[LogEntry]) -> list[bool]:
        """Applies each entry whose run still owns its turn, and returns which those were."""

    @abstractmethod
    def read_turn(self, key: SessionKey, steps: range, with_request: bool) -> tuple[DetachedTurn | None, str | None]:
        """Returns a session's detached turn with a range of its steps, and the request id on the session's lease."""

    @abstractmethod
    def abandoned_turns(self, limit: int) -> list[tuple[SessionKey, str]]:
        """Returns the keys and request ids of some detached turns whose sessions no one has leased."""

    @abstractmethod
    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        """Extends this holder's leases, and returns the keys of those that it has lost."""

    @abstractmethod
    def release(self, key: SessionKey) -> None:
        """Ends this holder's lease on a session."""

    @abstractmethod
    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        """Asks a running turn to stop, if it has this `request_id` or that is empty. Returns whether it did."""

    @abstractmethod
    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        """Returns the keys whose turns have been asked to stop."""

    @abstractmethod
    def expire(self, limit: int) -> int:
        """Deletes sessions whose time has run out, and returns how many."""

    @abstractmethod
    def removed_since(self, cursor: int | None) -> tuple[int, list[str] | None]:
        """Returns the next cursor, and the uids deleted or replaced since `cursor`, or None if some are forgotten."""

    @abstractmethod
    def missing(self, uids: Sequence[str]) -> list[str]:
        """Returns the uids that no stored session has."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connection."""

    def data_loss_risk(self) -> str | None:
        """Returns why the store could lose a commit and how to mend that, or None if it is durable."""
        return None

    def is_outdated(self) -> bool:
        """Returns whether the store has an older format, so that `prepare` would stop the replicas that use it."""
        return False

    def prepare(self) -> None:  # noqa: B027  (SQLite does this as it opens its file)
        """Creates the store's tables or keys, or migrates them from an older format."""


class StoreError(RequestError):
    """The store failed. `cause` is its own account of why."""

    def __init__(self, reason: Reason, message: str, cause: object) -> None:
        super().__init__(reason, message)
        self.cause = cause


def unavailable(cause: object) -> StoreError:
    """Returns the error for a store that does not answer."""
    return StoreError(Reason.STORE_UNAVAILABLE, f"the session store is unavailable ({cause}): retry shortly", cause)


def full(cause: object) -> StoreError:
    """Returns the error for a store that has no room."""
    return StoreError(Reason.STORE_FULL, f"the session store is full ({cause}): free some space, and retry", cause)


def wrong_format(version: int) -> str:
    """Describes a store of another format than this release's."""
    if version > FORMAT_VERSION:
        return f"it has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade warmturn"
    return f"it has gone back to format {version}: restart the server, which migrates it"

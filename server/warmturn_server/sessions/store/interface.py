"""What every store does. Each method is atomic and blocks, and raises `RequestError` if the store fails."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from warmturn_server.errors import Reason, RequestError

# Of the tables or keys, and of the records in them.
FORMAT_VERSION = 1
REMOVALS_KEPT = 10_000
TIMEOUT_SECONDS = 3
UNLIMITED = 1 << 52


class SessionKey(NamedTuple):
    """Neither part has a slash."""

    tenant: str
    id: str


class Row(NamedTuple):
    id: str
    uid: str  # unlike the id, never used again
    etag: str
    message_count: int
    setup: bytes  # what seldom changes, and may be large
    state: bytes


class Found(NamedTuple):
    row: Row
    messages: list[bytes]
    turn: bytes | None


class Quota(NamedTuple):
    """Counts of sessions."""

    total: int = UNLIMITED
    of_tenant: int = UNLIMITED


@dataclass(frozen=True)
class Change:
    key: SessionKey
    uid: str
    previous_etag: str  # empty for a new session
    etag: str
    state: bytes
    setup: bytes | None = None  # None keeps it
    ttl_seconds: float = 0  # from now; 0 is forever
    num_kept: int = 0  # of the old messages. Turns go with their replies
    messages: Sequence[bytes] = ()
    request_id: str = ""  # of the turn whose reply is the last of `messages`
    turn: bytes = b""
    quota: Quota = Quota()  # noqa: RUF009  (it is immutable)


class Outcome(StrEnum):
    DONE = auto()
    CONFLICT = auto()  # the etag differs, or another holder has the lease
    TOTAL_REACHED = auto()
    TENANT_REACHED = auto()


class Store(ABC):
    """An instance is one holder of leases. It may take over its own, so it must exclude its own callers.

    A session whose time has run out is absent, unless it is leased. A commit or delete that is done also ends the
    lease, in the same transaction: a replica that dies right after must not keep the next request out.
    """

    description: str  # for the log, with no password
    max_threads: int

    @abstractmethod
    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        """The messages end with the first that passes `max_bytes`."""

    @abstractmethod
    def page(self, after: SessionKey, limit: int, max_bytes: int = UNLIMITED) -> list[Row]:
        """The tenant's sessions in the order of their ids, ending with the first that passes `max_bytes`."""

    @abstractmethod
    def count(self, tenant: str) -> Quota: ...

    @abstractmethod
    def commit(self, change: Change) -> Outcome:
        """Durable once it returns."""

    @abstractmethod
    def delete(self, key: SessionKey, etag: str) -> Outcome: ...

    @abstractmethod
    def acquire(self, key: SessionKey, seconds: float, request_id: str | None = None) -> bool:
        """Only a turn has a `request_id`, which may be empty."""

    @abstractmethod
    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        """Returns those whose leases this holder has lost."""

    @abstractmethod
    def release(self, key: SessionKey) -> None: ...

    @abstractmethod
    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        """Marks the lease of a running turn, if it has this `request_id` or that is empty."""

    @abstractmethod
    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        """Those whose leases are marked."""

    @abstractmethod
    def expire(self, limit: int) -> int:
        """Deletes sessions whose time has run out, and returns how many."""

    @abstractmethod
    def removed_since(self, cursor: int | None) -> tuple[int, list[str] | None]:
        """The next cursor, and the uids of deleted sessions: None where they are no longer all known."""

    @abstractmethod
    def missing(self, uids: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def close(self) -> None: ...


class StoreError(RequestError):
    """The store failed. `cause` is its own account of why."""

    def __init__(self, reason: Reason, message: str, cause: object) -> None:
        super().__init__(reason, message)
        self.cause = cause


def unavailable(cause: object) -> StoreError:
    return StoreError(Reason.STORE_UNAVAILABLE, f"the session store is unavailable ({cause}): retry shortly", cause)


def full(cause: object) -> StoreError:
    return StoreError(Reason.STORE_FULL, f"the session store is full ({cause}): free some space, and retry", cause)


def newer_format(version: object) -> str:
    return f"it has format {version}, and this release reads format {FORMAT_VERSION}: upgrade warmturn"

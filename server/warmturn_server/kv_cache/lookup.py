"""What a request asks of the cache manager, and what the manager reports back."""

import secrets
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Protocol

from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.runtime.prompt import Images, Prompt


class CacheSource(StrEnum):
    """Where a request's cached tokens came from. The names are those of the API."""

    NONE = auto()
    DEVICE = auto()
    SHARED = auto()
    HOST = auto()
    DISK = auto()
    REMOTE = auto()


class CacheMiss(StrEnum):
    """Why a request found fewer cached tokens than its session should have had. The names are those of the API."""

    NEW = auto()
    ABSENT = auto()
    CORRUPT = auto()
    FOREIGN = auto()
    PROMPT_CHANGED = auto()


@dataclass(frozen=True)
class ScratchKey:
    """The key of a cache that no session owns. A later call finds such a cache by its tokens."""

    PREFIX = "call-"  # of its name in a tier

    may_be_saved: bool = True
    name: str = field(default_factory=lambda: secrets.token_hex(12))

    def __str__(self) -> str:
        return self.PREFIX + self.name


@dataclass(frozen=True)
class CacheQuery:
    """Names the cache that a request runs on, and the other places from which it may take a prefix."""

    key: Hashable = field(default_factory=ScratchKey)
    prefix_namespace: Hashable = None  # see SequenceCache
    parent_key: Hashable = None  # of a fork's parent, whose saved cache serves until the fork has its own
    checkpoint_positions: Sequence[int] = ()  # see SequenceCache
    imported_snapshot: Snapshot | None = None  # restored instead of a saved cache
    expected_length: int = 0  # a cache with fewer tokens is behind the session, so another replica may have saved more
    awaits_commit: bool = False  # no store holds its new tokens yet, so they are not saved until `Engine.commit`
    adapter: str = ""  # see Prompt
    images: Images = ()


@dataclass
class CacheHit:
    """How much of a request's prompt was cached, and where."""

    num_tokens: int = 0  # prompt tokens that the request never had to compute
    source: CacheSource | None = None  # of those tokens; None until the request has its cache
    latest_source: CacheSource = CacheSource.DEVICE  # differs from `source` only after a preemption
    miss: CacheMiss | None = None  # why a saved cache was of no use
    held_length: int = 0  # tokens that its own cache held, whether or not they matched the prompt


class CacheUser(Protocol):
    """The parts of an engine request that this package uses."""

    token_ids: list[int]
    cache_query: CacheQuery
    cache_hit: CacheHit

    @property
    def prompt(self) -> Prompt:
        """All of its tokens."""

    @property
    def cacheable(self) -> Prompt:
        """The leading tokens that may come from a cache."""

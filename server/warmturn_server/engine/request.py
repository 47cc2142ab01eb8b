"""A unit of work for the engine, and how it reports back."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Protocol

from warmturn_server.engine.logprobs import Logprobs
from warmturn_server.engine.sampling import Sampler
from warmturn_server.engine.speculation import Drafter
from warmturn_server.errors import RequestError
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Rows


class CacheSource(StrEnum):
    NONE = auto()
    DEVICE = auto()
    SHARED = auto()
    HOST = auto()
    DISK = auto()


class CacheMiss(StrEnum):
    NEW = auto()
    ABSENT = auto()
    CORRUPT = auto()
    FOREIGN = auto()
    PROMPT_CHANGED = auto()


class Scratch:
    """The key of a cache that no session owns. It is never saved."""


class Listener(Protocol):
    """Called on the engine thread, so it must not block."""

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        """Returns whether to generate another."""

    def on_stop(self) -> None:
        """The job is about to end early, because of `Engine.finish`."""

    def on_end(self, error: RequestError | None) -> None:
        """Called once and last, unless the job was cancelled."""


@dataclass
class Readout:
    """Collects the model's output for a job's last tokens."""

    output: Output
    rows: Rows
    num_filled: int = 0

    def add(self, rows: Rows) -> None:
        self.rows[self.num_filled : self.num_filled + len(rows)] = rows
        self.num_filled += len(rows)


@dataclass(eq=False)
class Job:
    """Fills a cache with `token_ids` and, given a sampler, generates from there.

    The engine owns a job from its submission until `on_end`.
    """

    cache_key: Hashable
    token_ids: list[int]  # the prompt, then what was generated
    listener: Listener
    sampler: Sampler | None = None
    landmarks: Sequence[int] = ()  # see KvCache
    readout: Readout | None = None  # instead of a sampler
    tenant: str = ""  # tenants get equal shares of the batch
    scope: Hashable = None  # see KvCache
    parent_key: Hashable = None  # whose saved cache will do, if it has none of its own
    given: Snapshot | None = None  # to start from
    wants_snapshot: bool = False  # instead of a sampler
    drafter: Drafter = field(default_factory=Drafter)
    submitted_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    # What the engine reports.
    num_cached_tokens: int = 0  # of the prompt: those that this job never had to compute
    source: CacheSource | None = None  # of those; None until it has its cache
    found_in: CacheSource = CacheSource.DEVICE  # at its latest admission
    miss: CacheMiss | None = None  # why a saved cache was of no use
    held_length: int = 0  # of its own cache, matching or not
    snapshot: Snapshot | None = None

    @property
    def num_rows_wanted(self) -> int:
        """For how many of its last tokens it still needs the output."""
        return len(self.readout.rows) - self.readout.num_filled if self.readout else int(self.sampler is not None)

    @property
    def cacheable_ids(self) -> list[int]:
        """Output comes only from tokens that are fed, so its last ones are fed even if they are cached."""
        return self.token_ids[: len(self.token_ids) - self.num_rows_wanted]

"""A unit of work for the engine, and how it reports back."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmturn_server.compiled_model import Output
from warmturn_server.engine.logprobs import Logprobs
from warmturn_server.engine.sampling import Sampler
from warmturn_server.errors import RequestError
from warmturn_server.runtime.cache import Rows


class Listener(Protocol):
    """Called on the engine thread, so it must not block."""

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        """Returns whether to generate another."""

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
    submitted_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    num_cached_tokens: int = 0  # of the prompt: those that this job never had to compute

    @property
    def num_rows_wanted(self) -> int:
        """For how many of its last tokens it still needs the output."""
        return len(self.readout.rows) - self.readout.num_filled if self.readout else int(self.sampler is not None)

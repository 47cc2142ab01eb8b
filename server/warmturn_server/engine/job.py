"""A unit of work for the engine, and how it reports back."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmturn_server.engine.sampling import Sampler
from warmturn_server.errors import RequestError


class Listener(Protocol):
    """Called on the engine thread, so it must not block."""

    def on_token(self, token_id: int) -> bool:
        """Returns whether to generate another."""

    def on_end(self, error: RequestError | None) -> None:
        """Called once and last, unless the job was cancelled."""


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
    submitted_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    num_cached_tokens: int = 0  # of the prompt: those that this job never had to compute

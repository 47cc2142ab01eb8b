"""The kinds of work that the engine does: prefill, generation, scoring, and copying a cache to or from the device."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from warmturn_server.engine.sampling import Logprobs, Sampler
from warmturn_server.engine.speculation import NgramProposer
from warmturn_server.kv_cache.lookup import CacheHit, CacheQuery
from warmturn_server.kv_cache.transfers import SnapshotCopy
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.row_sampling import RowSampling


@dataclass(eq=False)
class Request:
    """Computes `token_ids` into a cache, which is all that a prefill needs. The subclasses go on from there.

    The engine owns a request from its submission until it ends.
    """

    token_ids: list[int]  # the prompt, then what was generated
    cache_query: CacheQuery
    tenant: str = ""  # tenants get equal shares of the batch
    is_background: bool = False  # it runs only on what other requests leave
    cache_hit: CacheHit = field(default_factory=CacheHit, init=False)
    submitted_at: float = field(default_factory=time.monotonic, init=False)
    started_at: float | None = field(default=None, init=False)  # when it first joined the batch

    @property
    def num_rows_wanted(self) -> int:
        """The number of last tokens for which it still needs the model's output."""
        return 0

    @property
    def cacheable_ids(self) -> list[int]:
        """The leading tokens that may come from a cache. A token whose output is wanted must be run again."""
        return self.token_ids[: len(self.token_ids) - self.num_rows_wanted]

    def on_cached(self, length: int) -> None:
        """Learns that its cache is ready, with `length` tokens, and that the rest is about to be computed."""


@dataclass(eq=False)
class RestoreRequest(Request):
    """Brings as much of `token_ids` onto the device as any tier has, and computes none."""

    def on_cached(self, length: int) -> None:
        del self.token_ids[length:]


class TokenListener(Protocol):
    """Receives a request's tokens. It is called on the engine thread, so it must not block."""

    def is_last(self, token_id: int) -> bool:
        """Returns whether the next token ends the reply whatever its text is, as an end token or a limit does."""

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        """Takes the next token, and returns whether to generate another, which the KV budget must hold.

        On a GPU it is called during the next step, unless the token `is_last`.
        """

    def on_stop(self) -> None:
        """Learns that `Engine.finish` is about to end the request early."""


@dataclass(eq=False, kw_only=True)
class GenerationRequest(Request):
    """Samples tokens after the prompt until its listener has had enough."""

    sampler: Sampler
    listener: TokenListener
    proposer: NgramProposer = field(default_factory=NgramProposer, init=False)
    # Logits that wait for the grammar's mask, with the draft tokens that they verify. The request sits steps out.
    unsampled: tuple[Rows, Sequence[int]] | None = field(default=None, init=False)

    @property
    def device_sampling(self) -> RowSampling | None:
        """How a GPU samples the next token, unless the host has to."""
        return self.sampler.for_device(self.token_ids)

    @property
    def num_rows_wanted(self) -> int:
        return 1


@dataclass(eq=False, kw_only=True)
class ScoringRequest(Request):
    """Fills `rows` with the logits or hidden states of the last `len(rows)` tokens."""

    output: Output
    rows: Rows
    _num_filled: int = field(default=0, init=False)

    @property
    def num_rows_wanted(self) -> int:
        return len(self.rows) - self._num_filled

    def add_rows(self, rows: Rows) -> None:
        """Stores the output of one prefill chunk."""
        self.rows[self._num_filled : self._num_filled + len(rows)] = rows
        self._num_filled += len(rows)


@dataclass(eq=False)
class SnapshotRequest(Request):
    """Prefills, and then copies the cache off the device for an export."""

    copy: SnapshotCopy | None = field(default=None, init=False)

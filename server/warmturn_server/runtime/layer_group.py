"""What a runner and the cache manager ask of the layers that keep only part of the past. See kv_cache/groups/."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from warmturn_server.runtime.batch import Bytes, Inputs, ScheduledTokens, SequenceCache
from warmturn_server.runtime.pools import Pools


class Demand(NamedTuple):
    """The lengths of a running cache, from which admission bounds the window blocks or states that it may need."""

    num_computed: int
    num_tokens: int  # that it may grow to
    checkpoint_positions: Sequence[int]
    num_held: int = 0  # rows. Those that its last step outdated are freed only as its next begins


class LayerGroup:
    """Has rows in pools of its own, keyed by the sequence length that first needs them.

    This base class is for a model whose layers all keep every token.
    """

    pools: Pools | None = None
    num_rows = row_bytes = 0
    most_tokens = sys.maxsize  # that the other layers may hold beside it
    most_draft_tokens = sys.maxsize  # of all the replies in a step
    tokens_per_saved_row: int | None = None  # a bound on how closely a cache's keys follow each other, if it has many
    evict: Callable[[], bool]  # evicts an idle cache, and returns whether there was one. The cache manager supplies it

    @property
    def used_bytes(self) -> int:
        """The bytes that caches hold."""
        return 0

    @property
    def is_short(self) -> bool:
        """Whether it will soon have to evict."""
        return False

    def keys_of(self, cache: SequenceCache) -> Collection[int]:
        """Returns the keys of a cache's rows."""
        return ()

    def resumable(self, keys: Collection[int], length: int) -> int:
        """Returns the longest prefix, up to `length`, from which the rows with these keys can go on."""
        return length

    def has_room(self, demand: Demand, others: Iterable[Demand]) -> bool:
        """Returns whether it could hold all that these caches may need at once, during steps too."""
        return True

    def reserve_for_draft(self, cache: SequenceCache, count: int, pinned: Iterable[Demand]) -> int:
        """Returns how many of `count` draft tokens it can take back one by one, until the cache's next `rewind`."""
        return count

    def step_limit(self, cache: SequenceCache) -> int | None:
        """Returns the most tokens that the cache's next step may add, if there is a limit."""
        return None

    def inputs(self, batch: Sequence[ScheduledTokens], table_width: int, *, is_trial: bool = False) -> Inputs:
        """Gives each sequence rows for its new tokens, and returns the graph's inputs that name them."""
        return {}

    def inputs_to_read(self, caches: Sequence[SequenceCache], table_width: int) -> Inputs:
        """Returns the inputs with which another graph attends over these caches, and changes nothing."""
        return {}

    def rewind(self, cache: SequenceCache) -> None:
        """Cuts the cache back to the last length from which it can go on."""

    def borrow(self, cache: SequenceCache, source: SequenceCache) -> None:
        """Shares the rows of `source` with a cache that has just taken a prefix of it."""

    def save(self, cache: SequenceCache, positions: range) -> dict[int, Bytes]:
        """Returns copies of the rows that begin with the tokens at `positions`."""
        return {}

    def load(self, cache: SequenceCache, saved: Mapping[int, Bytes], positions: range) -> None:
        """Writes saved rows for a cache that is about to take the tokens at `positions`."""

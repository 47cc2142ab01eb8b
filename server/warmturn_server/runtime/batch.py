"""What the engine and the runners pass between them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import Output

Logits = NDArray[np.float32]
Rows = NDArray[np.float32]  # logits or hidden states, a row for each token

MAX_LANDMARKS = 3


@dataclass(eq=False)
class KvCache:
    """One sequence's cache: the tokens that it holds, and its blocks of the budget."""

    token_ids: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    # Up to MAX_LANDMARKS lengths that it is likely to be cut back to. They matter to models with convolutions.
    landmarks: Sequence[int] = ()
    # The rest is the engine's.
    key: Hashable = None
    scope: Hashable = None  # only caches of one scope share tokens, and None shares with none
    is_restored: bool = True  # no saved copy has more to give
    is_worth_saving: bool = False  # it is a session's, and has tokens that it did not borrow
    is_saved: bool = False


class Feed(NamedTuple):
    """Tokens to append to a cache, which already owns the blocks for them."""

    cache: KvCache
    token_ids: Sequence[int]
    num_rows: int  # for how many of its last tokens the output is wanted
    output: Output = Output.LOGITS
    num_guessed: int = 0  # of its last tokens: a draft, which the cache keeps only as far as it proves right

    @property
    def positions(self) -> range:
        start = len(self.cache.token_ids)
        return range(start, start + len(self.token_ids))

    @property
    def rows(self) -> range:
        return range(len(self.token_ids) - self.num_rows, len(self.token_ids))

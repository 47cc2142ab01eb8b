"""The one interface over both KV layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmturn_server.errors import StartupError

Logits = NDArray[np.float32]


@dataclass(eq=False)
class KvCache:
    """One sequence's cache: the tokens that it holds, and the blocks of the budget that it owns."""

    token_ids: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a cache, which already owns the blocks for them."""

    cache: KvCache
    token_ids: Sequence[int]
    wants_logits: bool


class Runner(Protocol):
    block_size: int
    num_blocks: int

    def blocks_for(self, num_tokens: int) -> int:
        """How many blocks a cache of this length must own."""

    def shrink(self, cache: KvCache) -> None:
        """Frees the memory of blocks that `cache` no longer owns."""

    def run(self, feeds: Sequence[Feed]) -> Logits:
        """Returns the last token's logits for each feed that wants them.

        The caller extends `cache.token_ids` afterwards, so a failed run can be repeated.
        """


def blocks_in_budget(kv_bytes: int, block_bytes: int) -> int:
    if kv_bytes < block_bytes:
        raise StartupError(f"--kv-memory of {kv_bytes} bytes is less than one cache block of {block_bytes} bytes")
    return kv_bytes // block_bytes

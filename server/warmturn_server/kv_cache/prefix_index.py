"""Finds the caches that start with the same tokens as a prompt."""

from collections.abc import Hashable, Sequence
from itertools import islice

from warmturn_server.runtime.batch import SequenceCache

STEP = 16
_CANDIDATES = 8


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    length, start = min(len(first), len(second)), 0
    while start < length and first[start : start + 256] == second[start : start + 256]:
        start += 256
    return next((index for index in range(start, length) if first[index] != second[index]), length)


class PrefixIndex:
    """Hashes a scope and then each `STEP` tokens in a chain. A collision only gives a candidate that is no use."""

    def __init__(self) -> None:
        self._holders: dict[int, dict[SequenceCache, None]] = {}  # oldest first
        self._chains: dict[SequenceCache, list[int]] = {}

    def update(self, cache: SequenceCache) -> None:
        """Call it after each cut of a cache. Growth can wait until the next search."""
        chain = self._chains.setdefault(cache, [])
        size = len(cache.token_ids) // STEP + 1 if cache.token_ids and cache.prefix_namespace is not None else 0
        while len(chain) > size:
            holders = self._holders.get(link := chain.pop(), {})
            holders.pop(cache, None)
            if not holders:
                self._holders.pop(link, None)
        while len(chain) < size:
            chain.append(_link(chain[-1], cache.token_ids, len(chain)) if chain else hash(cache.prefix_namespace))
            self._holders.setdefault(chain[-1], {})[cache] = None
        if not chain:
            del self._chains[cache]

    def candidates(self, prefix_namespace: Hashable, token_ids: Sequence[int]) -> list[SequenceCache]:
        """The latest few of those that share the most whole steps with `token_ids`."""
        link = hash(prefix_namespace)
        for depth in range(1, len(token_ids) // STEP + 1):
            if (deeper := _link(link, token_ids, depth)) not in self._holders:
                break
            link = deeper
        return [
            cache
            for cache in islice(reversed(self._holders.get(link, {})), _CANDIDATES)
            if cache.prefix_namespace == prefix_namespace
        ]


def _link(previous: int, token_ids: Sequence[int], depth: int) -> int:
    return hash((previous, *token_ids[(depth - 1) * STEP : depth * STEP]))

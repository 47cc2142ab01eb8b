"""Finds the caches that start with the same tokens as a prompt."""

from collections.abc import Hashable
from itertools import islice

from warmturn_server.runtime.batch import SequenceCache
from warmturn_server.runtime.prompt import Prompt

STEP = 16
_CANDIDATES = 8


class PrefixIndex:
    """Indexes caches by a chain of hashes: of their namespace, and then of each `STEP` tokens.

    A hash collision only yields a candidate that turns out to be of no use.
    """

    def __init__(self) -> None:
        self._holders: dict[int, dict[SequenceCache, None]] = {}  # oldest first
        self._chains: dict[SequenceCache, list[int]] = {}

    def update(self, cache: SequenceCache) -> None:
        """Brings a cache's entries up to date. Call it after each cut. Growth can wait until the next search."""
        length = len(cache.prompt.token_ids)
        size = length // STEP + 1 if length and cache.prefix_namespace is not None else 0
        if size == len(self._chains.get(cache, ())):
            return
        chain = self._chains.setdefault(cache, [])
        while len(chain) > size:
            holders = self._holders.get(link := chain.pop(), {})
            holders.pop(cache, None)
            if not holders:
                self._holders.pop(link, None)
        while len(chain) < size:
            chain.append(_link(chain[-1], cache.prompt, len(chain)) if chain else hash(cache.prefix_namespace))
            self._holders.setdefault(chain[-1], {})[cache] = None
        if not chain:
            del self._chains[cache]

    def candidates(self, prefix_namespace: Hashable, prompt: Prompt) -> list[SequenceCache]:
        """Returns the few most recent of the caches that share the longest indexed prefix with a prompt."""
        link = hash(prefix_namespace)
        for depth in range(1, len(prompt.token_ids) // STEP + 1):
            if (deeper := _link(link, prompt, depth)) not in self._holders:
                break
            link = deeper
        return [
            cache
            for cache in islice(reversed(self._holders.get(link, {})), _CANDIDATES)
            if cache.prefix_namespace == prefix_namespace
        ]


def _link(previous: int, prompt: Prompt, depth: int) -> int:
    return hash((previous, prompt.key((depth - 1) * STEP, depth * STEP)))

"""Counts which saved caches hold which pieces, so that a tier stores each once and frees it with its last holder."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping


class PieceIndex:
    """A holder is a cache's key, or a token that keeps pieces for a cache that is on its way.

    One thread changes it, but any may look, and `hold_present`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._names: dict[Hashable, list[str]] = {}
        self._holders: dict[str, dict[Hashable, None]] = {}  # in the order in which they came
        self._sizes: dict[str, int] = {}
        self.keys: OrderedDict[str, int] = OrderedDict()  # with each one's own bytes; the least recently used first
        self.size = 0

    def add(self, key: str, sizes: Mapping[str, int], own_size: int = 0) -> None:
        """Adds a cache that is not there yet, with the sizes of its pieces by name."""
        with self._lock:
            self._hold(key, sizes)
            self.keys[key] = own_size
            self.size += own_size

    def hold_present(self, token: Hashable, names: Iterable[str]) -> set[str]:
        """Keeps those of the pieces that are there until `remove(token)`, and returns their names."""
        with self._lock:
            self._hold(token, sizes := {name: self._sizes[name] for name in names if name in self._sizes})
            return set(sizes)

    def remove(self, holder: Hashable) -> list[str]:
        """Removes a holder, if it is there. Returns the pieces that no other holds, which go with it."""
        with self._lock:
            freed = []
            self.size -= self.keys.pop(holder, 0) if isinstance(holder, str) else 0
            for name in self._names.pop(holder, ()):
                del self._holders[name][holder]
                if not self._holders[name]:
                    del self._holders[name]
                    self.size -= self._sizes.pop(name)
                    freed.append(name)
            return freed

    def holders_of(self, name: str) -> list[Hashable]:
        """Returns all who hold a piece."""
        with self._lock:
            return list(self._holders.get(name, ()))

    def find(self, chain: Iterable[str]) -> tuple[str | None, int]:
        """Returns the latest cache among those that have the most of a chain's first chunks, and how many those are."""
        best, count = None, 0
        for name in chain:
            with self._lock:
                key = next((key for key in reversed(self._holders.get(name, {})) if isinstance(key, str)), None)
            if key is None:
                break
            best, count = key, count + 1
        return best, count

    def _hold(self, holder: Hashable, sizes: Mapping[str, int]) -> None:
        self._names[holder] = list(sizes)
        for name, size in sizes.items():
            if name not in self._sizes:
                self._sizes[name] = size
                self.size += size
            self._holders.setdefault(name, {})[holder] = None

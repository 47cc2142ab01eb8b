"""The tier in host memory."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future

from warmturn_server.kv_cache.lookup import CacheSource
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.kv_cache.tiers.manifest import Manifest
from warmturn_server.kv_cache.tiers.tier import Fetched, Saving, Tier, Wanted, fetched
from warmturn_server.runtime.batch import Bytes


class HostTier(Tier):
    """Keeps each piece once, and passes its oldest caches to the tier `below`."""

    source = CacheSource.HOST

    def __init__(self, budget: int, below: Tier | None = None) -> None:
        super().__init__()
        self.budget, self._below, self._is_closing = budget, below or Tier(), False
        self._manifests: dict[str, Manifest] = {}
        self._pieces: dict[str, list[Bytes]] = {}

    def can_hold(self, key: str, size: int) -> bool:
        return size <= self.budget and not self._is_closing

    def begin(self, saving: Saving) -> Collection[int]:
        missing = {piece.index for piece in saving.manifest.pieces if piece.name not in self._pieces}
        for piece in (piece for piece in saving.manifest.pieces if piece.index not in missing):
            piece.add_to(saving.snapshot, self._pieces[piece.name])
        return missing

    def put(self, saving: Saving) -> None:
        for piece in saving.manifest.pieces:
            self._pieces.setdefault(piece.name, piece.parts_in(saving.snapshot) or [])
        self._manifests[saving.key] = saving.manifest
        self.index.add(saving.key, {piece.name: piece.size for piece in saving.manifest.pieces})
        while self.size > self.budget:
            self._pass_down(key := next(iter(self.index.keys)))
            self.remove(key)
            self.num_evictions += 1
            self.num_dropped += key not in self._below

    def fetch(self, wanted: Wanted) -> Future[Fetched]:
        return fetched(self._snapshot_of(wanted.keys[0]))

    def touch(self, key: str) -> None:
        if key in self:
            self.index.keys.move_to_end(key)

    def remove(self, key: str) -> None:
        self._manifests.pop(key, None)
        for name in self.index.remove(key):
            del self._pieces[name]

    moved_up = remove

    def begin_closing(self) -> None:
        self._is_closing = True

    def close(self, by_age: Sequence[str]) -> None:
        for key in reversed(self.index.keys):
            self._pass_down(key)

    def _snapshot_of(self, key: str) -> Snapshot:
        snapshot = Snapshot((manifest := self._manifests[key]).prompt)
        for piece in manifest.pieces:
            piece.add_to(snapshot, self._pieces[piece.name])
        return snapshot

    def _pass_down(self, key: str) -> None:
        if self._below.can_hold(key, (manifest := self._manifests[key]).size):
            self._below.put(Saving(key, manifest, self._snapshot_of(key)))

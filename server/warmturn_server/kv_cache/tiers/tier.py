"""The interface of a place where caches are saved."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.kv_cache.tiers.manifest import Manifest, Piece
from warmturn_server.kv_cache.tiers.piece_index import PieceIndex
from warmturn_server.runtime.batch import Bytes
from warmturn_server.runtime.prompt import Prompt

Fetched = Snapshot | CacheMiss
ReadPiece = Callable[[Piece], Future[list[Bytes] | None]]  # from the device, if the cache still has it
Orphans = Callable[[Sequence[str]], list[str]]  # returns those of the keys that no stored session has


class Wanted(NamedTuple):
    """What a restore asks of a tier."""

    keys: Sequence[str]  # it reads the first that it has
    scope: str
    prompt: Prompt
    start: int  # the tokens that the device has already
    seconds: float  # after which computing the rest would be quicker


@dataclass(eq=False)
class Saving:
    """A cache on its way off the device. Only the chunks that its tier lacks are copied into its snapshot."""

    key: str
    manifest: Manifest
    snapshot: Snapshot


class Tier:
    """Holds caches by key, within a budget. The engine thread calls it, and never waits. This base class holds none."""

    source = CacheSource.NONE
    is_shared = False  # by replicas. Such a tier is written after each turn, and only a read tells what it has
    is_hurried = False  # any thread may set it, to cut the saving at a shutdown short
    budget = 0
    num_evictions = 0
    num_dropped = 0  # caches that it lost, and that no lower tier took

    def __init__(self) -> None:
        self.index = PieceIndex()

    @property
    def size(self) -> int:
        """The bytes in use."""
        return self.index.size

    @property
    def is_busy(self) -> bool:
        """Whether it has work left that needs the engine."""
        return False

    def __contains__(self, key: str) -> bool:
        """Returns whether it is known to have a cache, or is about to. Any thread may call it."""
        return key in self.index.keys

    def keys(self) -> Collection[str]:
        """Returns the keys of the caches that must go unless a session owns them."""
        return list(self.index.keys)

    def can_hold(self, key: str, size: int) -> bool:
        """Returns whether it would keep an evicted cache of this size."""
        return False

    def begin(self, saving: Saving) -> Collection[int]:
        """Keeps the pieces that it has already, and returns the chunks that it lacks. `put` or `abandon` follows."""
        return ()

    def put(self, saving: Saving) -> None:
        """Stores an evicted cache, and evicts its own oldest for room."""

    def abandon(self, saving: Saving) -> None:
        """Lets go of the pieces that `begin` kept."""

    def publish(self, key: str, manifest: Manifest, read_piece: ReadPiece) -> None:
        """Writes a session's cache soon, if it `is_shared`. A later change replaces one that has not begun."""

    def fetch(self, wanted: Wanted) -> Future[Fetched]:
        """Starts reading a cache."""
        return fetched(CacheMiss.ABSENT)

    def touch(self, key: str) -> None:
        """Marks a cache as recently used."""

    def moved_up(self, key: str) -> None:
        """Learns that the device has a cache again. A copy that could outlast a crash stays."""

    def remove(self, key: str) -> None:
        """Deletes a cache."""

    def sweep_unclaimed(self, orphans: Orphans, *, has_removals: bool) -> None:
        """Deletes the orphans that stopped servers have left, on the calling thread."""

    def begin_closing(self) -> None:
        """Takes from now on only what will outlast the process, and `put` waits for its writes."""

    def close(self, by_age: Sequence[str]) -> None:
        """Ends its work. `by_age` has the keys of the caches in memory, least recently used first."""


def fetched(result: Fetched) -> Future[Fetched]:
    """Returns a fetch that is done already."""
    ready: Future[Fetched] = Future()
    ready.set_result(result)
    return ready

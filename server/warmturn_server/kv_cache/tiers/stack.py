"""A server's tiers, as one."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from warmturn_server.kv_cache.tiers.tier import Orphans, Tier
from warmturn_server.runtime.prompt import Prompt


class Tiers:
    """Passes each operation to the tiers that it concerns. They know a cache by its key as text."""

    def __init__(self, *fastest_first: Tier) -> None:
        self.all = fastest_first
        self.shared = [tier for tier in fastest_first if tier.is_shared]

    def __contains__(self, key: Hashable) -> bool:
        return any(str(key) in tier for tier in self.all)

    def keys(self) -> set[Hashable]:
        """Returns the keys of the caches that must go unless a session owns them."""
        return {key for tier in self.all for key in tier.keys()}  # noqa: SIM118

    def holding(self, key: Hashable) -> list[Tier]:
        """Returns the fastest tier that is known to have a cache, if there is one."""
        return [tier for tier in self.all if str(key) in tier][:1]

    def taking(self, key: Hashable, size: int) -> Tier | None:
        """Returns the fastest tier that would keep an evicted cache."""
        return next((tier for tier in self.all if tier.can_hold(str(key), size)), None)

    def find(self, scope: str, prompt: Prompt, chunk_size: int) -> tuple[str | None, int]:
        """Returns the key of the cache that has the most of a prompt's chunks, and how many tokens those are."""
        found = [tier.index.find(prompt.chunk_names(scope, chunk_size)) for tier in self.all if tier.index.keys]
        key, count = max(found, key=lambda match: match[1], default=(None, 0))
        return key, min(count * chunk_size, len(prompt.token_ids))

    def touch(self, key: Hashable) -> None:
        """Marks a cache as recently used."""
        for tier in self.all:
            tier.touch(str(key))

    def moved_up(self, key: Hashable) -> None:
        """Drops the copies in memory of a cache that the device has again."""
        for tier in self.all:
            tier.moved_up(str(key))

    def remove(self, key: Hashable) -> None:
        """Deletes a cache from every tier. Only a session's, whose key is text, can be in a shared one."""
        for tier in self.all:
            if isinstance(key, str) or not tier.is_shared:
                tier.remove(str(key))

    def sweep_unclaimed(self, orphans: Orphans, *, has_removals: bool) -> None:
        """Deletes the orphans that stopped servers have left, on the calling thread."""
        for tier in self.all:
            tier.sweep_unclaimed(orphans, has_removals=has_removals)

    @contextmanager
    def closing(self, on_device: Sequence[Hashable]) -> Iterator[None]:
        """Lets the block save the device's caches, whose keys are given oldest first, and then closes the tiers."""
        in_memory = [key for tier in self.all[:1] for key in tier.index.keys]
        for tier in self.all:
            tier.begin_closing()
        yield
        for tier in self.all:
            tier.close([*in_memory, *map(str, on_device)])

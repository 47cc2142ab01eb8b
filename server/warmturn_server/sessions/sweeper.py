"""Deletes expired sessions, and this replica's caches of retired uids, whichever replica retired them.

A uid is retired when its session is deleted, expires or loses text. The store logs that in the same commit.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from warmturn_server.errors import RequestError
from warmturn_server.generation.registry import Models
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import CACHE_KEY_PREFIX, Session, cache_key_of
from warmturn_server.sessions.store.interface import Store

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1
_BATCH = 200


class Sweeper:
    """Polls the store every second, which also tells whether the store works."""

    def __init__(self, repository: SessionRepository, models: Models) -> None:
        self._repository = repository
        self._store = repository.store
        self._generators = models.generators
        self._cursor: int | None = None
        self._in_use: Counter[str] = Counter()
        self._retired_in_use: set[str] = set()
        self.store_works = True

    @contextmanager
    def using_cache(self, session: Session) -> Iterator[None]:
        """Marks a session's cache as in use, so that it is dropped afterwards if its uid is retired meanwhile."""
        self._in_use[key := session.cache_key] += 1
        try:
            yield
        finally:
            self._in_use[key] -= 1
            if not self._in_use[key]:
                del self._in_use[key]
                if key in self._retired_in_use:
                    self._retired_in_use.remove(key)
                    self.drop_now(key)

    def drop_cache(self, key: str) -> None:
        """Drops a retired cache from every tier. One that is in use gets until the next sweep to move to a new key."""
        if key in self._in_use:
            self._retired_in_use.add(key)
        else:
            self.drop_now(key)

    async def keep(self) -> None:
        """Sweeps until cancelled."""
        while True:
            try:
                await self.sweep()
                if not self.store_works:
                    log.info("the session store works again")
                self.store_works = True
            except RequestError as error:
                if self.store_works:
                    log.error("%s", error)
                self.store_works, self._cursor = False, None
            await asyncio.sleep(_PERIOD_SECONDS)

    async def sweep(self) -> None:
        """Expires sessions, and drops the caches of the uids that have been retired since the last sweep."""
        for key in self._retired_in_use:
            self.drop_now(key)
        first_cursor = self._cursor
        while True:
            num_expired = await self._repository.run(self._store.expire, _BATCH)
            cursor, uids = await self._repository.run(self._store.removed_since, self._cursor)
            for key in await self._find_orphans() if uids is None else map(cache_key_of, uids):
                self.drop_cache(key)
            self._cursor = cursor
            if not await self._repository.run(self._store.purge, None) and num_expired < _BATCH:
                break
        for generator in self._generators:
            await generator.engine.sweep_unclaimed(has_removals=cursor != first_cursor)

    def drop_now(self, key: str) -> None:
        """Drops a cache from every model, since its session may have been on any."""
        for generator in self._generators:
            generator.engine.trim(key)
            generator.model.token_cache.forget(key)

    async def _find_orphans(self) -> list[str]:
        keys = set(self._in_use)
        for generator in self._generators:
            keys |= {*await generator.engine.cache_keys(), *generator.model.token_cache.owners()}
        return await asyncio.to_thread(orphaned_caches, self._store, list(keys))


def orphaned_caches(store: Store, keys: Sequence[str]) -> list[str]:
    """Returns the cache keys that no stored session has. It blocks."""
    orphans = [key for key in keys if not key.startswith(CACHE_KEY_PREFIX)]
    uids = [key.removeprefix(CACHE_KEY_PREFIX) for key in keys if key.startswith(CACHE_KEY_PREFIX)]
    for start in range(0, len(uids), _BATCH):
        orphans += map(cache_key_of, store.missing(uids[start : start + _BATCH]))
    return orphans

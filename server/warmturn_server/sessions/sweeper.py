"""Deletes expired sessions, and this replica's caches of sessions that are gone, whichever replica deleted them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import RequestError
from warmturn_server.sessions.repository import SessionRepository

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1
_BATCH = 200


class Sweeper:
    """Polls the store every second, which also tells whether the store works."""

    def __init__(self, repository: SessionRepository, engine: EngineThread) -> None:
        self._repository = repository
        self._store = repository.store
        self._engine = engine
        self._cursor: int | None = None
        self._in_use: Counter[str] = Counter()
        self._gone_while_in_use: set[str] = set()
        self.store_works = True

    @contextmanager
    def using_cache(self, uid: str) -> Iterator[None]:
        """Marks a session's cache as in use, so that it is dropped afterwards if the session is deleted meanwhile."""
        self._in_use[uid] += 1
        try:
            yield
        finally:
            self._in_use[uid] -= 1
            if not self._in_use[uid]:
                del self._in_use[uid]
                if uid in self._gone_while_in_use:
                    self._gone_while_in_use.remove(uid)
                    self._engine.trim(uid)

    def drop_cache(self, uid: str) -> None:
        """Drops a deleted session's caches, in every tier."""
        self._engine.trim(uid)
        if uid in self._in_use:
            self._gone_while_in_use.add(uid)

    async def keep(self) -> None:
        """Sweeps until cancelled."""
        while True:
            try:
                await self._sweep()
                if not self.store_works:
                    log.info("the session store works again")
                self.store_works = True
            except RequestError as error:
                if self.store_works:
                    log.error("%s", error)
                self.store_works, self._cursor = False, None
            await asyncio.sleep(_PERIOD_SECONDS)

    async def _sweep(self) -> None:
        while True:
            num_expired = await self._repository.run(self._store.expire, _BATCH)
            cursor, uids = await self._repository.run(self._store.removed_since, self._cursor)
            for uid in await self._find_orphans() if uids is None else uids:
                self.drop_cache(uid)
            self._cursor = cursor
            if not await self._repository.run(self._store.purge, None) and num_expired < _BATCH:
                return

    async def _find_orphans(self) -> list[str]:
        uids, orphans = [key for key in await self._engine.cache_keys() if isinstance(key, str)], []
        for start in range(0, len(uids), _BATCH):
            orphans += await self._repository.run(self._store.missing, uids[start : start + _BATCH])
        return orphans

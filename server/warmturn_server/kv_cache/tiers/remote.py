"""The tier that replicas share: it writes sessions' caches behind their turns, and reads them within a deadline."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from warmturn_server.errors import RequestError
from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource
from warmturn_server.kv_cache.snapshot import (
    CorruptSnapshotError,
    ForeignSnapshotError,
    Snapshot,
    SnapshotFormat,
    chunk_size,
)
from warmturn_server.kv_cache.tiers.bucket import (
    FAILURES,
    STAGING_SECONDS,
    Bucket,
    Survey,
    brief,
    complete,
    for_each,
    is_being_written,
)
from warmturn_server.kv_cache.tiers.manifest import Manifest, Piece
from warmturn_server.kv_cache.tiers.tier import Fetched, Orphans, ReadPiece, Tier, Wanted, fetched
from warmturn_server.runtime.batch import Bytes

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 0.5  # for a manifest
_PAUSE_SECONDS = 5  # of reads and writes, after the store has failed or been slow
_POLL_SECONDS = 0.02
_FRESH_SECONDS = 10  # a write that began this recently is worth waiting for
_SESSIONS_AT_ONCE = 2
# In this time a cache's successor takes the pieces that stay, so that they need not be written again.
_REMOVAL_DELAY_SECONDS = 1
_MAX_PENDING_WRITES = 1024
_SURVEY_SECONDS, _SURVEY_SHARE = 20, 0.05  # at least that far apart, and at most that share of the time
_LOW_WATER = 0.9  # of the budget, down to which it evicts


class _Write(NamedTuple):
    manifest: Manifest
    read_piece: ReadPiece


class RemoteTier(Tier):
    """It has an event loop and a thread of its own. Its methods never wait, and any thread may call them."""

    source, is_shared = CacheSource.REMOTE, True

    def __init__(self, bucket: Bucket, budget: int, saved_as: SnapshotFormat, orphans: Orphans) -> None:
        super().__init__()
        self._bucket, self._format, self._orphans = bucket, saved_as, orphans
        self._pending: dict[str, _Write] = {}  # the next write of each session
        self._writing: set[str] = set()
        self._removals: dict[str, float] = {}  # with when each is due, earliest first
        self._has_removals = asyncio.Event()
        self._has_pending, self._needs_survey, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._paused_until, self._is_failing = 0.0, False
        self._bytes_since_survey = 0
        self.budget = budget
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cache-remote", daemon=True)
        self._thread.start()
        writers = (self._keep_writing() for _ in range(_SESSIONS_AT_ONCE))
        for work in (self._keep_surveying(), self._keep_removing(), *writers):
            asyncio.run_coroutine_threadsafe(work, self._loop)

    def publish(self, key: str, manifest: Manifest, read_piece: ReadPiece) -> None:
        if manifest.size <= self.budget * _LOW_WATER:
            self._loop.call_soon_threadsafe(self._queue_write, key, _Write(manifest, read_piece))

    def remove(self, key: str) -> None:
        """Deletes a session's cache soon, and keeps trying if the store is down."""
        self._loop.call_soon_threadsafe(self._queue_removal, key)

    def fetch(self, wanted: Wanted) -> Future[Fetched]:
        """Starts reading a cache. When its time is up, it gives the prefix that it has."""
        if time.monotonic() < self._paused_until:
            return fetched(CacheMiss.ABSENT)
        return asyncio.run_coroutine_threadsafe(self._fetch(wanted), self._loop)

    @property
    def is_busy(self) -> bool:
        return bool(self._pending or self._writing or self._removals) and not self._is_failing

    def close(self, by_age: Sequence[str]) -> None:
        """Gives up what is pending."""

        async def stop() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            self._loop.stop()

        asyncio.run_coroutine_threadsafe(stop(), self._loop)
        self._thread.join(1)

    async def _fetch(self, wanted: Wanted) -> Fetched:
        deadline = self._loop.time() + max(wanted.seconds, _LOOKUP_SECONDS)
        try:
            for key in wanted.keys:
                if stamp := await self._latest(key, deadline):
                    return await self._read(key, stamp, wanted, deadline)
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except CorruptSnapshotError:  # the next write replaces the manifest
            return CacheMiss.CORRUPT
        except FileNotFoundError:  # a writer has just replaced it
            pass
        except FAILURES as error:
            self._fail(error)
        except Exception:
            log.exception("could not read from --kv-shared; computing the cache")
        return CacheMiss.ABSENT

    async def _latest(self, key: str, deadline: float) -> str | None:
        """Returns the stamp of a session's latest whole manifest. It waits a little for a first one on its way."""
        while True:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                stamps = await self._bucket.stamps(key)
            if whole := complete(stamps):
                return whole[-1]
            has_time = self._loop.time() + _LOOKUP_SECONDS < deadline
            if not (has_time and stamps and is_being_written(stamps[-1], _FRESH_SECONDS)):
                return None
            await asyncio.sleep(_POLL_SECONDS)

    async def _read(self, key: str, stamp: str, wanted: Wanted, deadline: float) -> Fetched:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            manifest = await self._bucket.manifest(key, stamp)
        manifest.check_suits(self._format)
        if manifest.scope != wanted.scope:
            raise ForeignSnapshotError
        size, snapshot = chunk_size(self._format.block_size), Snapshot(manifest.prompt)
        needed = manifest.needed_for(wanted.prompt, wanted.start, size)
        bad: dict[str, CacheMiss] = {}

        async def read_piece(piece: Piece) -> None:
            try:
                piece.add_to(snapshot, await self._bucket.piece(piece, self._format.block_bytes))
            except (FileNotFoundError, CorruptSnapshotError) as error:
                bad[piece.name] = CacheMiss.ABSENT if isinstance(error, FileNotFoundError) else CacheMiss.CORRUPT

        try:
            async with asyncio.timeout_at(deadline):
                await for_each(read_piece, needed)
                # Or else every later write would count on those pieces. A writer may also have just replaced them.
                if bad and complete(await self._bucket.stamps(key))[-1:] == [stamp]:
                    await self._bucket.remove(key, [name for name, miss in bad.items() if miss is CacheMiss.CORRUPT])
        except FAILURES as error:
            self._fail(error)
        if lacking := [piece.index for piece in needed if not piece.state_keys and piece.index not in snapshot.chunks]:
            if lacking[0] * size <= wanted.start:
                return next(iter(bad.values()), CacheMiss.ABSENT)
            del snapshot.token_ids[lacking[0] * size :]
        return snapshot

    def _queue_write(self, key: str, write: _Write) -> None:
        if key in self._pending or len(self._pending) < _MAX_PENDING_WRITES:
            self._pending[key] = write
            self._has_pending.set()

    def _queue_removal(self, key: str) -> None:
        self._pending.pop(key, None)
        self._removals.setdefault(key, time.monotonic() + _REMOVAL_DELAY_SECONDS)
        self._has_removals.set()

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(self._paused_until - time.monotonic())
            await self._has_room.wait()
            if (key := next((key for key in self._pending if key not in self._writing), None)) is None:
                self._has_pending.clear()
                await self._has_pending.wait()
                continue
            self._writing.add(key)
            await self._attempt(self._write(key, self._pending.pop(key)))
            self._writing.remove(key)

    async def _keep_removing(self) -> None:
        """Removals wait for no survey, and for no write but their own session's."""

        async def remove(key: str) -> None:
            await self._bucket.remove(key)
            del self._removals[key]

        while await self._has_removals.wait():
            due_at = max(self._paused_until, next(iter(self._removals.values())))
            await asyncio.sleep(max(_POLL_SECONDS, due_at - time.monotonic()))
            now = time.monotonic()
            if due := [key for key, at in self._removals.items() if at <= now and key not in self._writing]:
                await self._attempt(for_each(remove, due))
            if not self._removals:
                self._has_removals.clear()

    async def _attempt(self, change: Awaitable[None]) -> None:
        try:
            await change
        except Exception as error:
            if not isinstance(error, FAILURES):
                log.exception("could not change a cache in --kv-shared")
            self._fail(error)
        else:
            if self._is_failing:
                log.info("--kv-shared works again")
            self._is_failing = False

    async def _write(self, key: str, write: _Write) -> None:
        one_at_a_time = asyncio.Lock()  # each copy comes between two of the engine's steps

        async def parts_of(piece: Piece) -> list[Bytes] | None:
            async with one_at_a_time:
                return await asyncio.wrap_future(write.read_piece(piece))

        added = await self._bucket.write(key, write.manifest, parts_of)
        self.index.size += added
        self._bytes_since_survey += added
        # Other replicas write too, so it also looks when it has used up its own share of the headroom.
        if self.size > self.budget or self._bytes_since_survey > self.budget * (1 - _LOW_WATER):
            self._has_room.clear()
            self._needs_survey.set()

    async def _keep_surveying(self) -> None:
        self._has_room.set()
        while True:
            began_at, seconds = time.monotonic(), _SURVEY_SECONDS
            self._needs_survey.clear()
            try:
                if (await self._survey()).staging:
                    seconds = STAGING_SECONDS
            except FAILURES as error:
                self._fail(error)
            except Exception:
                log.exception("could not tidy --kv-shared")
            self._has_room.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(seconds, (time.monotonic() - began_at) / _SURVEY_SHARE)):
                    await self._needs_survey.wait()

    async def _survey(self) -> Survey:
        """Removes the caches of sessions whose deletion no replica saw, and then the oldest, down to the budget."""
        self._bytes_since_survey = 0
        found = await self._bucket.survey()
        by_age, orphans, names_of = sorted(found.stamps, key=found.stamps.__getitem__), [], defaultdict(list)
        with suppress(RequestError):  # the session store is down, and the budget still holds
            orphans = await asyncio.to_thread(self._orphans, list(found.keys))
        for name, keys in found.holders.items():
            for key in keys:
                names_of[key].append(name)

        async def remove(key: str) -> None:
            await self._bucket.remove(key, held=names_of.get(key, ()))
            for name in names_of.pop(key, ()):
                found.holders[name].discard(key)
                found.size -= 0 if found.holders[name] else found.piece_sizes.get(name, 0)

        await for_each(remove, orphans)
        for key in by_age:
            if found.size > self.budget * _LOW_WATER and key in names_of:
                await remove(key)
                self.num_evictions += 1
        self.index.size = found.size
        return found

    def _fail(self, error: BaseException) -> None:
        if not self._is_failing:
            log.warning("--kv-shared is failing or slow, so caches are computed instead: %s", brief(error))
        self._is_failing, self._paused_until = True, time.monotonic() + _PAUSE_SECONDS

"""The tier that replicas share: it writes sessions' caches behind their turns, and reads them within a deadline."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from warmturn_server.errors import RequestError
from warmturn_server.kv_cache.bucket import FAILURES, Bucket, brief, complete, for_each, is_being_written
from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource
from warmturn_server.kv_cache.manifest import Manifest, Piece
from warmturn_server.kv_cache.prefix_index import common_length
from warmturn_server.kv_cache.snapshot import (
    CorruptSnapshotError,
    ForeignSnapshotError,
    Snapshot,
    SnapshotFormat,
    chunk_size,
)
from warmturn_server.kv_cache.tiers import Fetched, fetched
from warmturn_server.runtime.batch import Bytes

log = logging.getLogger(__name__)

ReadPiece = Callable[[Piece], Future[list[Bytes] | None]]  # from the device, if the cache still has it

_LOOKUP_SECONDS = 0.5  # for a manifest
_PAUSE_SECONDS = 5  # of reads and writes, after the store has failed or been slow
_POLL_SECONDS = 0.02
_FRESH_SECONDS = 10  # a write that began this recently is worth waiting for
_SESSIONS_AT_ONCE = 2
_MAX_PENDING_WRITES = 1024
_SURVEY_SECONDS, _SURVEY_SHARE = 20, 0.05  # at least that far apart, and at most that share of the time
_LOW_WATER = 0.9  # of the budget, down to which it evicts
_KEYS_AT_ONCE = 200


class _Write(NamedTuple):
    manifest: Manifest
    read_piece: ReadPiece


class RemoteTier:
    """It has an event loop and a thread of its own. Its methods never wait, and any thread may call them."""

    def __init__(
        self, bucket: Bucket, budget: int, saved_as: SnapshotFormat, missing: Callable[[Sequence[str]], list[str]]
    ) -> None:
        """`missing` returns those of the keys that no stored session has."""
        self._bucket, self._format, self._missing = bucket, saved_as, missing
        self._pending: dict[str, _Write | None] = {}  # the next change of each session. None removes its cache
        self._changing: set[str] = set()
        self._num_writes = 0  # of those that are pending
        self._has_pending, self._needs_survey, self._has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._paused_until, self._is_failing = 0.0, False
        self._bytes_since_survey = 0
        self.budget = budget
        self.size = self.num_evictions = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cache-remote", daemon=True)
        self._thread.start()
        for work in (self._keep_surveying(), *(self._keep_changing() for _ in range(_SESSIONS_AT_ONCE))):
            asyncio.run_coroutine_threadsafe(work, self._loop)

    def publish(self, key: str, manifest: Manifest, read_piece: ReadPiece) -> None:
        """Writes a session's cache soon. A later change to the same session replaces one that has not begun."""
        if manifest.size <= self.budget * _LOW_WATER:
            self._loop.call_soon_threadsafe(self._queue, key, _Write(manifest, read_piece))

    def remove(self, key: str) -> None:
        """Deletes a session's cache soon, and keeps trying if the store is down."""
        self._loop.call_soon_threadsafe(self._queue, key, None)

    def fetch(
        self, keys: Sequence[str], scope: str, wanted: Sequence[int], start: int, seconds: float
    ) -> Future[Fetched]:
        """Starts reading the first of these caches that exists. After `seconds` it gives the prefix that it has."""
        if time.monotonic() < self._paused_until:
            return fetched(CacheMiss.ABSENT)
        return asyncio.run_coroutine_threadsafe(self._fetch(keys, scope, wanted, start, seconds), self._loop)

    @property
    def is_busy(self) -> bool:
        """Whether it has changes to make, and the store is working."""
        return bool(self._pending or self._changing) and not self._is_failing

    def close(self) -> None:
        """Gives up what is pending."""

        async def stop() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            self._loop.stop()

        asyncio.run_coroutine_threadsafe(stop(), self._loop)
        self._thread.join(1)

    async def _fetch(
        self, keys: Sequence[str], scope: str, wanted: Sequence[int], start: int, seconds: float
    ) -> Fetched:
        deadline = self._loop.time() + max(seconds, _LOOKUP_SECONDS)
        try:
            for key in keys:
                if stamp := await self._latest(key, deadline):
                    return await self._read(key, stamp, scope, wanted, start, deadline)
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

    async def _read(
        self, key: str, stamp: str, scope: str, wanted: Sequence[int], start: int, deadline: float
    ) -> Fetched:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            manifest = await self._bucket.manifest(key, stamp)
        manifest.check_suits(self._format)
        if manifest.scope != scope:
            raise ForeignSnapshotError
        size, snapshot = chunk_size(self._format.block_size), Snapshot(manifest.token_ids)
        needed = manifest.needed_for(range(start, common_length(manifest.token_ids, wanted)), size)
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
            if lacking[0] * size <= start:
                return next(iter(bad.values()), CacheMiss.ABSENT)
            del snapshot.token_ids[lacking[0] * size :]
        return snapshot, CacheSource.REMOTE

    def _queue(self, key: str, change: _Write | None) -> None:
        self._num_writes -= self._pending.get(key) is not None
        if change is None or self._num_writes < _MAX_PENDING_WRITES:
            self._pending[key] = change
            self._has_pending.set()
        self._num_writes += self._pending.get(key) is not None

    async def _keep_changing(self) -> None:
        while True:
            await asyncio.sleep(self._paused_until - time.monotonic())
            await self._has_room.wait()
            if (key := next((key for key in self._pending if key not in self._changing), None)) is None:
                self._has_pending.clear()
                await self._has_pending.wait()
                continue
            change = self._pending.pop(key)
            self._num_writes -= change is not None
            self._changing.add(key)
            try:
                await (self._write(key, change) if change else self._bucket.remove(key))
                if self._is_failing:
                    log.info("--kv-shared works again")
                self._is_failing = False
            except FAILURES as error:
                self._fail(error)
                if not change:
                    self._pending.setdefault(key, None)
            except Exception:
                log.exception("could not change a cache in --kv-shared")
            finally:
                self._changing.remove(key)

    async def _write(self, key: str, write: _Write) -> None:
        one_at_a_time = asyncio.Lock()  # each copy comes between two of the engine's steps

        async def parts_of(piece: Piece) -> list[Bytes] | None:
            async with one_at_a_time:
                return await asyncio.wrap_future(write.read_piece(piece))

        added = await self._bucket.write(key, write.manifest, parts_of)
        self.size += added
        self._bytes_since_survey += added
        # Other replicas write too, so it also looks when it has used up its own share of the headroom.
        if self.size > self.budget or self._bytes_since_survey > self.budget * (1 - _LOW_WATER):
            self._has_room.clear()
            self._needs_survey.set()

    async def _keep_surveying(self) -> None:
        self._has_room.set()
        while True:
            began_at = time.monotonic()
            self._needs_survey.clear()
            try:
                await self._survey()
            except FAILURES as error:
                self._fail(error)
            except Exception:
                log.exception("could not tidy --kv-shared")
            self._has_room.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(_SURVEY_SECONDS, (time.monotonic() - began_at) / _SURVEY_SHARE)):
                    await self._needs_survey.wait()

    async def _survey(self) -> None:
        """Removes the caches of sessions whose deletion no replica saw, and then the oldest, down to the budget."""
        self._bytes_since_survey = 0
        found = await self._bucket.survey()
        by_age, orphans, names_of = sorted(found.stamps, key=found.stamps.__getitem__), [], defaultdict(list)
        with suppress(RequestError):  # the session store is down, and the budget still holds
            for first in range(0, len(by_age), _KEYS_AT_ONCE):
                orphans += await asyncio.to_thread(self._missing, by_age[first : first + _KEYS_AT_ONCE])
        for name, keys in found.holders.items():
            for key in keys:
                names_of[key].append(name)

        async def remove(key: str) -> None:
            await self._bucket.remove(key)
            for name in names_of.pop(key, ()):
                found.holders[name].discard(key)
                found.size -= 0 if found.holders[name] else found.piece_sizes.get(name, 0)

        await for_each(remove, orphans)
        for key in by_age:
            if found.size > self.budget * _LOW_WATER and key in names_of:
                await remove(key)
                self.num_evictions += 1
        self.size = found.size

    def _fail(self, error: BaseException) -> None:
        if not self._is_failing:
            log.warning("--kv-shared is failing or slow, so caches are computed instead: %s", brief(error))
        self._is_failing, self._paused_until = True, time.monotonic() + _PAUSE_SECONDS

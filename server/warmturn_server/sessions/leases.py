"""Lets one request at a time change a session, on any replica, and carries requests to stop a turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.store.interface import SessionKey

# A client's next request can overtake its cancellation of the last one, so a busy session gets a moment.
_BUSY_GRACE_SECONDS = 0.25
_RETRY_SECONDS = 0.02
_POLL_SECONDS = 0.1


@dataclass
class _Lease:
    request_id: str | None
    detach: bool
    holder: asyncio.Task[object] | None = field(default_factory=asyncio.current_task)
    is_acquired: bool = False
    in_store: asyncio.Lock = field(default_factory=asyncio.Lock)  # so that no retaking follows the release
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)


class Leases:
    """Holds and renews this replica's leases. They only spare wasted work: the commit's etag check is what is safe."""

    def __init__(self, repository: SessionRepository, seconds: float) -> None:
        self._repository = repository
        self._store = repository.store
        self._seconds = seconds
        self._held: dict[SessionKey, _Lease] = {}
        self._has_any = asyncio.Event()
        self.yielding: dict[SessionKey, asyncio.Task[None]] = {}  # see `run_until_needed`

    @asynccontextmanager
    async def hold(
        self, key: SessionKey, request_id: str | None = None, *, detach: bool = False
    ) -> AsyncIterator[asyncio.Event]:
        """Leases a session, or raises if it is busy. Yields an event that is set when the turn should stop.

        Only a turn has a `request_id`.
        """
        await self._wait_for_local_holder(key)
        deadline = time.monotonic() + _BUSY_GRACE_SECONDS
        lease = self._held[key] = _Lease(request_id, detach)
        needs_release = True
        try:
            if task := self.yielding.get(key):
                task.cancel()
                await asyncio.wait([task])
            try:
                while not await self._repository.run(self._store.acquire, key, self._seconds, request_id, detach):
                    if time.monotonic() > deadline:
                        raise _busy(key)
                    await asyncio.sleep(_RETRY_SECONDS)
            except RequestError:
                needs_release = False
                raise
            lease.is_acquired = True
            self._has_any.set()
            yield lease.stop
        finally:
            try:
                with suppress(RequestError):  # the lease will expire, and this replica need not wait for that
                    lease.is_acquired = False
                    async with lease.in_store:
                        if needs_release:
                            await self._repository.run(self._store.release, key)
            finally:
                self._held.pop(key).released.set()

    def run_until_needed(self, key: SessionKey, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Starts work on a session's cache without a lease, unless the cache is in use. The next `hold` cancels it."""
        if key not in self._held and key not in self.yielding:
            task = self.yielding[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: self.yielding.pop(key))

    def is_held(self, key: SessionKey) -> bool:
        """Returns whether a request on this replica has the session, or is taking it."""
        return key in self._held

    async def stop_turn(self, key: SessionKey, request_id: str) -> bool:
        """Stops a running turn on any replica, and waits until it has ended. Returns whether there was one."""
        if not await self._repository.run(self._store.request_stop, key, request_id):
            return False
        await self._pass_on_stops()
        while await self._repository.run(self._store.stopping, [key]):
            await asyncio.sleep(_RETRY_SECONDS)
        if (lease := self._held.get(key)) and lease.stop.is_set():  # the commit frees the store before this replica
            await lease.released.wait()
        return True

    async def keep(self) -> None:
        """Renews the leases and polls for stop requests, until cancelled."""
        renewed_at = time.monotonic()
        while True:
            if not self._held:
                self._has_any.clear()
                await self._has_any.wait()
                renewed_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(RequestError):  # each turn finds out at its commit
                if (now := time.monotonic()) - renewed_at > self._seconds / 4:
                    await self._renew()
                    renewed_at = now
                await self._pass_on_stops()

    async def all_released(self) -> None:
        """Waits until this replica holds no lease."""
        while self._held:
            await next(iter(self._held.values())).released.wait()

    async def _wait_for_local_holder(self, key: SessionKey) -> None:
        """Gives a running call a moment to end, and a cancelled one as long as it takes: its caller has seen it end."""
        deadline = time.monotonic() + _BUSY_GRACE_SECONDS
        while lease := self._held.get(key):
            is_cancelled = lease.holder is not None and lease.holder.cancelling() > 0
            if not is_cancelled and time.monotonic() >= deadline:
                raise _busy(key)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_cancelled else deadline - time.monotonic()):
                    await lease.released.wait()

    async def _renew(self) -> None:
        leases = {key: lease for key, lease in self._held.items() if lease.is_acquired}
        for key in await self._repository.run(self._store.renew, list(leases), self._seconds):
            async with (lease := leases[key]).in_store:  # it ran out while the store was away, or just ended
                if lease.is_acquired:
                    await self._repository.run(self._store.acquire, key, self._seconds, lease.request_id, lease.detach)

    async def _pass_on_stops(self) -> None:
        if leases := {key: lease for key, lease in self._held.items() if lease.is_acquired}:
            for key in await self._repository.run(self._store.stopping, list(leases)):
                leases[key].stop.set()


def _busy(key: SessionKey) -> RequestError:
    message = f"session {key.id} is busy with another request: wait for it to finish, or cancel it"
    return RequestError(Reason.SESSION_BUSY, message, session_id=key.id)

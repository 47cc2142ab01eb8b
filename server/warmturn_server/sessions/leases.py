"""Lets one request at a time change a session, on any replica, and carries requests to stop a turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.store.interface import Leased, SessionKey

# A client's next request can overtake its cancellation of the last one, so a busy session gets a moment.
_BUSY_GRACE_SECONDS = 0.25
_RETRY_SECONDS = 0.02
_POLL_SECONDS = 0.1


@dataclass
class Lease:
    """One request's hold on a session."""

    request_id: str | None
    detach: bool
    leased: Leased = Leased(None, 0)  # noqa: RUF009  (it is immutable)
    stop: asyncio.Event = field(default_factory=asyncio.Event)  # set when its turn should stop
    holder: asyncio.Task[object] | None = field(default_factory=asyncio.current_task)
    is_acquired: bool = False
    needs_release: bool = True  # a commit ends it in the store
    was_retaken: bool = False  # perhaps just after that commit
    in_store: asyncio.Lock = field(default_factory=asyncio.Lock)  # so that no retaking follows the release
    released: asyncio.Event = field(default_factory=asyncio.Event)


class Leases:
    """Holds and renews this replica's leases. They only spare wasted work: the commit's etag check is what is safe."""

    def __init__(self, repository: SessionRepository, seconds: float) -> None:
        self._repository = repository
        self._store = repository.store
        self._seconds = seconds
        self._held: dict[SessionKey, Lease] = {}
        self._has_any = asyncio.Event()
        self.yielding: dict[SessionKey, asyncio.Task[None]] = {}  # see `run_until_needed`
        repository.on_lease_ended = self._note_end

    @asynccontextmanager
    async def hold(
        self, key: SessionKey, request_id: str | None = None, *, detach: bool = False
    ) -> AsyncIterator[Lease]:
        """Leases and reads a session, or raises if it is busy. Only a turn has a `request_id`."""
        await self._wait_for_local_holder(key)
        lease = self._held[key] = Lease(request_id, detach)
        try:
            if task := self.yielding.get(key):
                task.cancel()
                await asyncio.wait([task])
            await self._acquire(key, lease)
            yield lease
        finally:
            try:
                with suppress(RequestError):  # the lease will expire, and this replica need not wait for that
                    lease.is_acquired = False
                    async with lease.in_store:
                        if lease.needs_release or lease.was_retaken:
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

    async def _acquire(self, key: SessionKey, lease: Lease) -> None:
        deadline, arguments = time.monotonic() + _BUSY_GRACE_SECONDS, (self._seconds, lease.request_id, lease.detach)
        try:
            while not (taken := await self._repository.lease(key, *arguments)):
                if time.monotonic() > deadline:
                    raise _busy(key)
                await asyncio.sleep(_RETRY_SECONDS)
        except RequestError:
            lease.needs_release = False
            raise
        lease.is_acquired, lease.leased = True, taken
        self._has_any.set()

    def _note_end(self, key: SessionKey) -> None:
        if lease := self._held.get(key):
            lease.is_acquired = lease.needs_release = False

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
                    lease.was_retaken = True
                    await self._repository.run(self._store.acquire, key, self._seconds, lease.request_id, lease.detach)

    async def _pass_on_stops(self) -> None:
        if leases := {key: lease for key, lease in self._held.items() if lease.is_acquired}:
            for key in await self._repository.run(self._store.stopping, list(leases)):
                leases[key].stop.set()


def _busy(key: SessionKey) -> RequestError:
    message = f"session {key.id} is busy with another request: wait for it to finish, or cancel it"
    return RequestError(Reason.SESSION_BUSY, message, session_id=key.id)

"""Limits the CPU time of tenants' bulk work, such as imports and huge prompts, while another tenant needs the host.

A low priority is not enough: a thread that holds the GIL stalls the event loop and the engine whatever its priority.
"""

import asyncio
import os
import threading
import time
from weakref import WeakValueDictionary

from warmturn_server.util import cgroup

# Shorter jobs are what every call has, and are not counted.
BULK_SECONDS = 0.001
LOOP_SECONDS_PER_BYTE = 10e-9  # to copy and parse a large message on the event loop
_POLL_SECONDS = 0.25  # a delay ends early if the others leave
_CORES_FOR_BULK = (cgroup.cpu_limit() or os.cpu_count() or 1) / 16
_FREE_SECONDS = 0.1  # so that a long prompt now and then never waits. The tenants with a debt share it
_MOST_DEBT_SECONDS = 0.3
_ACTIVE_SECONDS = 5  # longer than a burst of calls can keep a tenant from being heard


class HostTime:
    """A leaky bucket for each tenant. Those with a debt share the budget equally, and wait only for their own."""

    def __init__(self, cores: float = _CORES_FOR_BULK) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._debts: dict[str, float] = {}  # CPU seconds
        self._settled_at = time.monotonic()
        self._called_at: dict[str, float] = {}
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def note_call(self, tenant: str) -> None:
        """Records that a tenant is using the server."""
        self._called_at[tenant] = time.monotonic()

    def charge(self, tenant: str, seconds: float) -> None:
        """Counts work that has been done. Any thread may call it."""
        with self._lock:
            self._settle()
            self._debts[tenant] = min(self._debts.get(tenant, 0) + seconds, _MOST_DEBT_SECONDS)

    def delay(self, tenant: str) -> float:
        """Returns the seconds until a tenant may go on. They are 0 unless another that has used little is calling."""
        with self._lock:
            self._settle()
            if tenant not in self._debts or (excess := self._debts[tenant] - _FREE_SECONDS / len(self._debts)) <= 0:
                return 0
            since = self._settled_at - _ACTIVE_SECONDS
            self._called_at = {name: at for name, at in self._called_at.items() if at > since}
            is_needed = any(self._debts.get(name, 0) < _FREE_SECONDS / 2 for name in self._called_at.keys() - {tenant})
            return excess * len(self._debts) / self._cores if is_needed else 0

    async def wait(self, tenant: str) -> None:
        """Returns once a tenant may start more bulk work."""
        if self.delay(tenant):
            # Only the first in line polls, since a thousand waiting calls would keep the event loop busy.
            async with self._lines.setdefault(tenant, asyncio.Lock()):
                while seconds := self.delay(tenant):
                    await asyncio.sleep(min(seconds, _POLL_SECONDS))

    def _settle(self) -> None:
        then, self._settled_at = self._settled_at, time.monotonic()
        paid = (self._settled_at - then) * self._cores / max(1, len(self._debts))
        self._debts = {tenant: debt - paid for tenant, debt in self._debts.items() if debt > paid}


host_time = HostTime()

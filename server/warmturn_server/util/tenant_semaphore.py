"""Bounds how much of something each tenant holds, by making the rest of its work wait."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmturn_server.util.fair_pool import current_tenant


class TenantSemaphore:
    """A weighted semaphore for each tenant, first come, first served."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: Counter[str] = Counter()
        self._front_of_line: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._released: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @asynccontextmanager
    async def hold(self, amount: int = 1) -> AsyncIterator[None]:
        """Waits until the current tenant has `amount` left, and holds it. More than the capacity runs alone."""
        tenant, amount = current_tenant.get(), min(amount, self._capacity)
        async with self._front_of_line[tenant]:
            while self._held[tenant] + amount > self._capacity:
                self._released[tenant].clear()
                await self._released[tenant].wait()
            self._held[tenant] += amount
        try:
            yield
        finally:
            self._held[tenant] -= amount
            self._released[tenant].set()

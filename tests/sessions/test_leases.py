"""Who waits for a session's lease, and who is refused."""

import asyncio

import pytest

from warmturn_server.errors import RequestError
from warmturn_server.generation.limits import Limits
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.store.opening import open_store


def test_a_call_waits_for_a_cancelled_holder_but_not_for_a_running_one(tmp_path):
    leases, key = Leases(SessionRepository(open_store(None, tmp_path), Limits()), 10), SessionKey("", "s")

    async def scenario():
        is_held, may_end = asyncio.Event(), asyncio.Event()

        async def hold_and_end_slowly():
            async with leases.hold(key):
                is_held.set()
                try:
                    await asyncio.Future()
                finally:
                    await may_end.wait()

        async def take():
            async with leases.hold(key):
                return may_end.is_set()

        holder = asyncio.create_task(hold_and_end_slowly())
        await is_held.wait()
        with pytest.raises(RequestError, match="is busy"):
            await take()
        holder.cancel()
        asyncio.get_running_loop().call_later(0.6, may_end.set)
        assert await take()

    asyncio.run(scenario())

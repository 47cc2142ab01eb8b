"""Calls between two event loops."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

from warmturn_server.errors import RequestError, invalid
from warmturn_server.util.channel import Channel, ChannelClosedError, Sockets


class Peer:
    def __init__(self):
        self.seen = []

    def note(self, value):
        self.seen.append(value)
        return self.seen

    async def wait(self, *_):
        self.seen.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            self.seen.append("ended")

    def double(self, values):
        return 2 * values

    def fail(self, is_expected):
        raise invalid("x", "is bad") if is_expected else KeyError("bug")


@asynccontextmanager
async def connected():
    near, far = Sockets.pair()
    channel, peer = Channel(near, None), Channel(far, Peer())
    tasks = [asyncio.create_task(own.run()) for own in (channel, peer)]
    yield channel, tasks[1]
    for task in tasks:
        task.cancel()


def test_calls_start_and_are_cancelled_in_order():
    async def scenario():
        async with connected() as (channel, _):
            call = asyncio.create_task(channel.call(Peer.wait))
            await asyncio.sleep(0)
            channel.tell(Peer.note, 1)
            call.cancel()
            await asyncio.wait([call])
            channel.tell(Peer.note, 2)
            assert await channel.call(Peer.note, 3) == ["began", 1, "ended", 2, 3]

    asyncio.run(scenario())


def test_large_arrays_hold_up_no_other_call_and_survive_a_cancelled_one():
    async def scenario():
        async with connected() as (channel, _):
            values = np.arange(4 << 20)
            cancelled, large = (asyncio.create_task(channel.call(Peer.double, own)) for own in (values + 1, values))
            await asyncio.sleep(0)
            cancelled.cancel()
            assert (await channel.call(Peer.double, 4), large.done()) == (8, False)
            assert (await large == 2 * values).all()

    asyncio.run(scenario())


def test_errors_come_back():
    async def scenario():
        async with connected() as (channel, peer):
            with pytest.raises(RequestError, match="x is bad") as refusal:
                await channel.call(Peer.fail, True)
            assert refusal.value.metadata == {"field": "x"}
            with pytest.raises(RuntimeError, match="KeyError: 'bug'"):
                await channel.call(Peer.fail, False)
            asyncio.get_running_loop().call_later(0.01, peer.cancel)
            for _ in range(2):
                with pytest.raises(ChannelClosedError):
                    await channel.call(Peer.wait)

    asyncio.run(scenario())

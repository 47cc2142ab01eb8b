"""An engine in the test's own process, behind the channel that a server reaches it through."""

import asyncio
from contextlib import asynccontextmanager

from warmturn_server.engine.thread import EngineThread
from warmturn_server.generation.engine_link import EngineClient, EngineHost
from warmturn_server.util.channel import Channel, Sockets


@asynccontextmanager
async def linked(engine, chat_model):
    ours, theirs = (Channel(sockets, None) for sockets in Sockets.pair())
    theirs.receiver, client = EngineHost(theirs, EngineThread(engine), chat_model), EngineClient(ours, lambda _: [])
    running = asyncio.gather(ours.run(), theirs.run(), return_exceptions=True)
    try:
        await client.start()
        yield client
    finally:
        await client.stop()
        running.cancel()

"""An engine in the test's own process, behind the channel that a server reaches it through."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from warmturn_server.engine.thread import EngineThread
from warmturn_server.generation.engine_link import EngineClient, EngineHost
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.registry import Models
from warmturn_server.generation.served import ServedModel
from warmturn_server.util.channel import Channel, Sockets


@asynccontextmanager
async def linked(engine, model, chat_model, limits):
    """Yields a server's models, of which this is the only one."""
    ours, theirs = (Channel(sockets, None) for sockets in Sockets.pair())
    theirs.receiver, client = (
        EngineHost(theirs, EngineThread(engine), chat_model),
        EngineClient(ours, Counter(), lambda _: []),
    )
    running = asyncio.gather(ours.run(), theirs.run(), return_exceptions=True)
    try:
        await client.start()
        yield Models([Generator(ServedModel("tiny", "", model, None, 0, chat_model), client, limits)], limits)
    finally:
        await client.stop()
        running.cancel()

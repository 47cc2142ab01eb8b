"""Puts the parts that serve sessions together, and runs their upkeep."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from warmturn_server.generation.generator import Generator
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import SessionManager
from warmturn_server.sessions.repository import Archive
from warmturn_server.sessions.store.interface import TIMEOUT_SECONDS, Store
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.sessions.transfer import Porter
from warmturn_server.sessions.turns import TurnTaker


@dataclass(frozen=True)
class SessionParts:
    manager: SessionManager
    turns: TurnTaker
    porter: Porter
    sweeper: Sweeper
    upkeep: asyncio.Future[tuple[None, None]]  # ends only on a bug


@asynccontextmanager
async def open_sessions(generator: Generator, store: Store, lease_seconds: float) -> AsyncIterator[SessionParts]:
    archive = Archive(store)
    leases, sweeper = Leases(archive, lease_seconds), Sweeper(archive, generator.thread.engine)
    manager, upkeep = SessionManager(generator, archive, leases), asyncio.gather(leases.keep(), sweeper.keep())
    try:
        yield SessionParts(
            manager, TurnTaker(generator, archive, leases), Porter(manager, generator, archive), sweeper, upkeep
        )
    finally:
        # Aborted calls unwind after the server has stopped. Their leases would hold up other replicas.
        with suppress(TimeoutError):
            await asyncio.wait_for(leases.all_released(), TIMEOUT_SECONDS)
        upkeep.cancel()
        with suppress(asyncio.CancelledError):
            await upkeep
        archive.close()

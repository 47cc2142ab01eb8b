"""Builds the services that work on sessions, and runs their background tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from warmturn_server.engine.thread import EngineThread
from warmturn_server.generation.generator import Generator
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import SessionManager
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.store.interface import TIMEOUT_SECONDS, Store
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.sessions.transfer import SessionTransfer
from warmturn_server.sessions.turns import TurnService


@dataclass(frozen=True)
class SessionServices:
    """What a frontend needs in order to serve sessions."""

    manager: SessionManager
    turns: TurnService
    transfer: SessionTransfer
    sweeper: Sweeper
    upkeep: asyncio.Future[tuple[None, None]]  # ends only on a bug


@asynccontextmanager
async def open_sessions(
    generator: Generator, engine: EngineThread, store: Store, lease_seconds: float
) -> AsyncIterator[SessionServices]:
    """Yields the services, and renews leases and sweeps expired sessions until the block ends."""
    repository = SessionRepository(store, generator.limits)
    leases, sweeper = Leases(repository, lease_seconds), Sweeper(repository, engine)
    manager = SessionManager(generator, engine, repository, leases)
    turns = TurnService(manager, generator, engine, repository, leases)
    transfer = SessionTransfer(manager, generator, engine, repository)
    upkeep = asyncio.gather(leases.keep(), sweeper.keep())
    try:
        yield SessionServices(manager, turns, transfer, sweeper, upkeep)
    finally:
        # Aborted calls unwind after the server has stopped. Their leases would hold up other replicas.
        with suppress(TimeoutError):
            await asyncio.wait_for(leases.all_released(), TIMEOUT_SECONDS)
        upkeep.cancel()
        with suppress(asyncio.CancelledError):
            await upkeep
        repository.close()

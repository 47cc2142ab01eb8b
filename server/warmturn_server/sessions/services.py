"""Builds the services that work on sessions, and runs their background tasks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from warmturn_server.errors import RequestError
from warmturn_server.generation.registry import Models
from warmturn_server.sessions.annotations import Annotations
from warmturn_server.sessions.catalog import SessionCatalog
from warmturn_server.sessions.chains import Chains
from warmturn_server.sessions.detached import DetachedTurns, RunScope
from warmturn_server.sessions.leases import Leases
from warmturn_server.sessions.manager import SessionManager
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.store.interface import TIMEOUT_SECONDS, Store
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.sessions.transfer import SessionTransfer
from warmturn_server.sessions.turns import TurnService
from warmturn_server.sessions.walker import TranscriptWalker


@dataclass(frozen=True)
class SessionServices:
    """What a frontend needs in order to serve sessions."""

    manager: SessionManager
    catalog: SessionCatalog
    turns: TurnService
    detached: DetachedTurns
    chains: Chains
    walker: TranscriptWalker
    transfer: SessionTransfer
    annotations: Annotations
    sweeper: Sweeper
    upkeep: asyncio.Future[tuple[None, None, None, None]]  # ends only on a bug


@asynccontextmanager
async def open_sessions(
    models: Models, store: Store, lease_seconds: float, run_scope: RunScope
) -> AsyncIterator[SessionServices]:
    """Yields the services, and runs their background tasks until the block ends."""
    repository = SessionRepository(store, models.limits)
    leases, sweeper = Leases(repository, lease_seconds), Sweeper(repository, models)
    manager = SessionManager(models, repository, leases, sweeper)
    turns = TurnService(manager, models, repository, leases, sweeper)
    transfer = SessionTransfer(manager, models, repository)
    detached = DetachedTurns(turns, repository, leases, sweeper, run_scope)
    upkeep = asyncio.gather(leases.keep(), sweeper.keep(), detached.keep(), detached.writer.keep())
    try:
        catalog, walker = SessionCatalog(repository, sweeper), TranscriptWalker(repository)
        chains = Chains(manager, turns, repository, walker)
        annotations = Annotations(repository, walker)
        yield SessionServices(manager, catalog, turns, detached, chains, walker, transfer, annotations, sweeper, upkeep)
    finally:
        detached.hand_over()
        for task in leases.yielding.values():
            task.cancel()
        # Aborted calls unwind after the server has stopped. Their leases would hold up other replicas.
        with suppress(TimeoutError):
            await asyncio.wait_for(leases.all_released(), TIMEOUT_SECONDS)
        upkeep.cancel()
        with suppress(asyncio.CancelledError):
            await upkeep
        if sweeper.store_works:  # or else the shutdown would save a cache that another replica has just retired
            with suppress(RequestError, TimeoutError):
                await asyncio.wait_for(sweeper.sweep(), TIMEOUT_SECONDS)
        repository.close()

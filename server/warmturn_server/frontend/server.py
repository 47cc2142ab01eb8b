"""The server's life: start the engine, listen, serve until a signal, drain, and save the caches."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Awaitable
from dataclasses import dataclass

from warmturn_server.engine.engine import Engine
from warmturn_server.engine.thread import EngineThread
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.call_scope import CallScope
from warmturn_server.frontend.grpc.model_service import ModelService
from warmturn_server.frontend.grpc.server import Credentials, GrpcServer
from warmturn_server.frontend.grpc.session_service import SessionService
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.frontend.operations import Operations
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.sessions.services import open_sessions
from warmturn_server.sessions.store.interface import Store
from warmturn_server.startup.loading import ServedModel
from warmturn_server.util import heap

log = logging.getLogger(__name__)

_LEAST_OPEN_CALLS = 1024


@dataclass(frozen=True)
class ServerOptions:
    """The options of `serve` that matter once the model is loaded."""

    address: Address
    credentials: Credentials | None
    limiter: TenantLimiter
    limits: Limits
    lease_seconds: float
    default_ttl_seconds: float
    drain_seconds: float
    shares_prefixes: bool


async def serve(model: ServedModel, store: Store, tiers: Tiers, operations: Operations, options: ServerOptions) -> None:
    """Serves until SIGINT or SIGTERM, and then drains. A second signal cuts the drain and the saving short."""
    server = GrpcServer(options.address, options.credentials, options.limits.max_message_size)
    health, stopping, hurried = operations.health, asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        tiers.is_hurried = stopping.is_set()
        (hurried if stopping.is_set() else stopping).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    gc.freeze()  # or else each full collection would walk all that has loaded, and stall every stream for 100 ms
    engine = EngineThread(Engine(model.runner, model.batch_limits, model.chat.num_token_ids, tiers))
    generator = Generator(model.chat, engine, options.limits, shares_prefixes=options.shares_prefixes)
    # One more call than the engine can take would be refused there, but only after all the work of preparing it.
    max_calls = max(_LEAST_OPEN_CALLS, engine.limits.max_batch + engine.limits.max_queue)
    scope = CallScope(
        options.limiter, engine.stats.tokens_by_tenant, operations.record, max_calls, options.limits.max_bytes_in_flight
    )
    trimming = asyncio.create_task(heap.keep_trimmed())
    try:
        async with open_sessions(generator, engine, store, options.lease_seconds, scope.detached) as sessions:
            operations.metrics.watch(engine.stats, lambda: sessions.sweeper.store_works)
            session_service = SessionService(sessions, model.chat, options.limits, options.default_ttl_seconds)
            await server.start(scope, session_service, ModelService(model, generator, engine, scope), health)
            health.start(engine)
            log.info("sessions are stored in %s", store.description)
            log.info("listening on %s", server.address)
            await _first_of(stopping.wait(), engine.ended, sessions.upkeep)
            log.info("stopping")
            health.is_draining = True
            detached = _first_of(sessions.detached.drain(), asyncio.sleep(options.drain_seconds))
            ended = asyncio.gather(server.stop(options.drain_seconds), detached)
            await _first_of(ended, scope.drained(), hurried.wait(), engine.ended)
            await server.stop(0)
    finally:
        trimming.cancel()
        await _stop_engine(engine, health)


async def _first_of(*events: Awaitable[object]) -> None:
    await asyncio.wait([asyncio.ensure_future(event) for event in events], return_when=asyncio.FIRST_COMPLETED)


async def _stop_engine(engine: EngineThread, health: Health) -> None:
    """Waits while the engine saves its caches, but exits the process if it is stuck."""
    health.is_draining, stopped = True, asyncio.create_task(engine.stop())
    while not (await asyncio.wait([stopped], timeout=POLL_SECONDS))[0]:
        if not health.is_alive:
            log.error("the engine is stuck in a step, or has lost its device: exiting without saving caches")
            os._exit(1)  # an orderly exit would wait for its thread
    await stopped

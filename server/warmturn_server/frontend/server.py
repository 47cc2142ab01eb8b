"""The server's life: start the engine, listen, serve until a signal, drain, and save the caches."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable
from dataclasses import dataclass

from warmturn_server.frontend.address import Address
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.call_scope import CallScope
from warmturn_server.frontend.grpc.server import GrpcServer
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.frontend.operations import Operations
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.frontend.tls import Certificate
from warmturn_server.generation.engine_link import EngineClient
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.sessions.services import open_sessions
from warmturn_server.sessions.store.interface import Store
from warmturn_server.startup.engine_process import EngineProcess, EngineSetup, start_engine
from warmturn_server.startup.loading import ServedModel
from warmturn_server.util import heap
from warmturn_server.util.watched import Watched

log = logging.getLogger(__name__)

_LEAST_OPEN_CALLS = 1024
_EXPIRY_SECONDS = 10
_SHARING_SECONDS = 10  # at a shutdown, for the last turns' caches to reach the other replicas


@dataclass(frozen=True)
class ServerOptions:
    """The options of `serve` that matter once the model is loaded."""

    address: Address
    http_address: Address | None
    browsers: BrowserPolicy
    tls: Watched[Certificate] | None
    limiter: TenantLimiter
    limits: Limits
    lease_seconds: float
    default_ttl_seconds: float
    response_ttl_seconds: float
    drain_seconds: float
    shares_prefixes: bool


async def serve(
    process: EngineProcess, setup: EngineSetup, store: Store, operations: Operations, options: ServerOptions
) -> None:
    """Serves until SIGINT or SIGTERM, and then drains. A second signal cuts the drain and the saving short."""
    async with start_engine(process, setup, store) as (model, engine):
        try:
            await _serve(model, engine, process.pid, store, operations, options)
        finally:
            await _stop_engine(engine, operations.health)


async def _serve(
    model: ServedModel, engine: EngineClient, pid: int, store: Store, operations: Operations, options: ServerOptions
) -> None:
    server = GrpcServer(options.address, options.tls, options.limits.max_message_size)
    http = None
    if options.http_address:
        from warmturn_server.frontend.http.server import HttpServer  # its libraries take a while to import

        http = HttpServer(options.http_address, options.tls, options.browsers)

    async def stop_ports(grace_seconds: float) -> None:
        await asyncio.gather(server.stop(grace_seconds), *([http.stop(grace_seconds)] if http else []))

    health, stopping, hurried = operations.health, asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():
            engine.hurry()
        (hurried if stopping.is_set() else stopping).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    heap.calm_collector()
    generator = Generator(model.chat, engine, options.limits, shares_prefixes=options.shares_prefixes)
    # One more call than the engine can take would be refused there, but only after all the work of preparing it.
    max_calls = max(_LEAST_OPEN_CALLS, engine.facts.limits.max_batch + engine.facts.limits.max_queue)
    scope = CallScope(
        options.limiter, engine.tokens_by_tenant, operations.record, max_calls, options.limits.max_bytes_in_flight
    )
    chores = [asyncio.create_task(chore) for chore in (heap.keep_trimmed(), _keep_expiring(model))]
    try:
        async with open_sessions(generator, engine, store, options.lease_seconds, scope.detached) as sessions:
            operations.metrics.watch(lambda: engine.stats, pid, lambda: sessions.sweeper.store_works)
            ttls = options.default_ttl_seconds, options.response_ttl_seconds
            backend = Backend(model, engine, generator, sessions, scope, health, *ttls)
            await server.start(backend, health)
            if http:
                http.start(backend)
                log.info("the HTTP API is at %s", http.base_url)
            health.start(engine)
            log.info("sessions are stored in %s", store.description)
            log.info("listening on %s", server.address)
            await _first_of(stopping.wait(), engine.ended, sessions.upkeep)
            log.info("stopping")
            health.is_draining = True
            detached = _first_of(sessions.detached.drain(), asyncio.sleep(options.drain_seconds))
            ended = asyncio.gather(stop_ports(options.drain_seconds), detached)
            await _first_of(ended, scope.drained(), hurried.wait(), engine.ended)
            await stop_ports(0)
            sharing = asyncio.create_task(engine.wait_for_tiers())
            await _first_of(sharing, asyncio.sleep(_SHARING_SECONDS), hurried.wait(), engine.ended)
            sharing.cancel()
    finally:
        for chore in chores:
            chore.cancel()


async def _keep_expiring(model: ServedModel) -> None:
    while True:
        await asyncio.sleep(_EXPIRY_SECONDS)
        model.chat.token_cache.expire()


async def _first_of(*events: Awaitable[object]) -> None:
    await asyncio.wait([asyncio.ensure_future(event) for event in events], return_when=asyncio.FIRST_COMPLETED)


async def _stop_engine(engine: EngineClient, health: Health) -> None:
    """Waits while the engine saves its caches, but exits the process if it is stuck."""
    health.is_draining, stopped = True, asyncio.create_task(engine.stop())
    while not (await asyncio.wait([stopped], timeout=POLL_SECONDS))[0]:
        if not health.is_alive:
            log.error("the engine is stuck in a step, or has lost its device: exiting without saving caches")
            os._exit(1)  # which kills the engine's process too
    await stopped

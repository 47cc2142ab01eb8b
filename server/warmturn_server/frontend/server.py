"""The server's life: start the engine, listen, serve until a signal, drain, and save the caches."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warmturn_server.frontend.address import Address
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.call_scope import CallScope
from warmturn_server.frontend.grpc.server import GrpcServer
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.frontend.http.origins import BrowserPolicy
from warmturn_server.frontend.operations import Operations
from warmturn_server.frontend.tenant_limiter import TenantLimiter
from warmturn_server.frontend.tls import Certificate
from warmturn_server.generation.encoder import Encoder
from warmturn_server.generation.encoder_link import EncoderClient
from warmturn_server.generation.engine_link import EngineClient, ModelClient
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.registry import AnyModel, Models
from warmturn_server.generation.served import ServedModel
from warmturn_server.sessions.services import open_sessions
from warmturn_server.sessions.store.interface import Store
from warmturn_server.startup.engine_process import EngineProcess, EngineSetup, Started, start_engine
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
    async with start_engine(process, setup, store) as started:
        try:
            await _serve(started, store, operations, options)
        finally:
            await _stop_models([client for _, client in started.models], operations.health)


async def _serve(started: Started, store: Store, operations: Operations, options: ServerOptions) -> None:
    if all(served.why_blind for served, _ in started.models):
        options = replace(options, limits=replace(options.limits, room_for_images=0))
    opened, clients = [_open(*pair, options) for pair in started.models], [client for _, client in started.models]
    models = Models(opened, options.limits, started.adapters, shares_prefixes=options.shares_prefixes)
    ended = [client.ended for client in clients]
    server = GrpcServer(options.address, options.tls, options.limits.max_request_size)
    http = None
    if options.http_address:
        from warmturn_server.frontend.http.server import HttpServer  # its libraries take a while to import

        http = HttpServer(options.http_address, options.tls, options.browsers)

    async def stop_ports(grace_seconds: float) -> None:
        await asyncio.gather(server.stop(grace_seconds), *([http.stop(grace_seconds)] if http else []))

    health, stopping, hurried = operations.health, asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        if stopping.is_set():
            for engine in models.engines:
                engine.hurry()
        (hurried if stopping.is_set() else stopping).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    heap.calm_collector()
    # One more call than the engines can take would be refused there, but only after all the work of preparing it.
    max_calls = max(_LEAST_OPEN_CALLS, sum(e.facts.limits.max_batch + e.facts.limits.max_queue for e in models.engines))
    scope = CallScope(
        options.limiter, started.tokens_by_tenant, operations.record, max_calls, options.limits.max_bytes_in_flight
    )
    chores = [asyncio.create_task(chore) for chore in (heap.keep_trimmed(), _keep_expiring(models))]
    try:
        async with open_sessions(models, store, options.lease_seconds, scope.detached) as sessions:
            stats = {served.name: partial(getattr, client, "stats") for served, client in started.models}
            operations.metrics.watch(stats, started.pid, lambda: sessions.sweeper.store_works)
            ttls = options.default_ttl_seconds, options.response_ttl_seconds
            backend = Backend(models, options.limits, sessions, scope, health, *ttls)
            await server.start(backend, health)
            if http:
                http.start(backend)
                log.info("the HTTP API is at %s", http.base_url)
            health.start(clients)
            log.info("sessions are stored in %s", store.description)
            log.info("listening on %s", server.address)
            await _first_of(stopping.wait(), *ended, sessions.upkeep)
            log.info("stopping")
            health.is_draining = True
            detached = _first_of(sessions.detached.drain(), asyncio.sleep(options.drain_seconds))
            closed = asyncio.gather(stop_ports(options.drain_seconds), detached)
            await _first_of(closed, scope.drained(), hurried.wait(), *ended)
            await stop_ports(0)
            sharing = asyncio.create_task(_wait_for_tiers(models))
            await _first_of(sharing, asyncio.sleep(_SHARING_SECONDS), hurried.wait(), *ended)
            sharing.cancel()
    finally:
        for chore in chores:
            chore.cancel()


def _open(served: ServedModel, client: ModelClient, options: ServerOptions) -> AnyModel:
    if isinstance(client, EncoderClient):
        return Encoder(served, client, options.limits)
    assert isinstance(client, EngineClient)
    return Generator(served, client, options.limits, shares_prefixes=options.shares_prefixes)


async def _keep_expiring(models: Models) -> None:
    while True:
        await asyncio.sleep(_EXPIRY_SECONDS)
        for generator in models.generators:
            generator.model.token_cache.expire()


async def _wait_for_tiers(models: Models) -> None:
    for engine in models.engines:
        await engine.wait_for_tiers()


async def _first_of(*events: Awaitable[object]) -> None:
    await asyncio.wait([asyncio.ensure_future(event) for event in events], return_when=asyncio.FIRST_COMPLETED)


async def _stop_models(clients: Sequence[ModelClient], health: Health) -> None:
    """Waits while the engines save their caches, but exits the process if one is stuck."""
    health.is_draining, stopped = True, asyncio.gather(*(client.stop() for client in clients))
    while not (await asyncio.wait([stopped], timeout=POLL_SECONDS))[0]:
        if not health.is_alive:
            log.error("the engine is stuck in a step, or has lost its device: exiting without saving caches")
            os._exit(1)  # which kills the engine's process too
    await stopped

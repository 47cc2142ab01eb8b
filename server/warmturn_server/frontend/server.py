"""The gRPC server's life: listen, serve until a signal, drain."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmturn.v1 import errors_pb2  # noqa: F401  (lets reflection describe ErrorReason)
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.call_scope import OpenCalls
from warmturn_server.frontend.grpc import model_service, session_service
from warmturn_server.frontend.grpc.handlers import Handlers
from warmturn_server.frontend.grpc.model_service import ModelService
from warmturn_server.frontend.grpc.session_service import SessionService
from warmturn_server.frontend.health import POLL_SECONDS, SERVICE_NAMES, HealthService, Vitals
from warmturn_server.frontend.operations import Operations
from warmturn_server.frontend.tenant_limiter import Gate
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import Limits
from warmturn_server.kv_cache.tiers import Tiers
from warmturn_server.sessions.services import open_sessions
from warmturn_server.sessions.store.interface import Store
from warmturn_server.startup.loading import ServedModel
from warmturn_server.telemetry.call import note_finish

log = logging.getLogger(__name__)

_SETTINGS = {
    # Otherwise a second server on the port would silently take half the connections.
    "grpc.so_reuseport": 0,
    # Lets clients ping through a long wait in the queue, or a long prefill.
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    "grpc.keepalive_permit_without_calls": 1,
    # Finds clients that vanished, whose turns would keep their sessions busy.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True)
class ServerOptions:
    address: Address
    credentials: grpc.ServerCredentials | None
    gate: Gate
    limits: Limits
    batch_limits: BatchLimits
    lease_seconds: float
    default_ttl_seconds: float
    drain_seconds: float
    shares_prefixes: bool


async def serve(model: ServedModel, store: Store, tiers: Tiers, operations: Operations, options: ServerOptions) -> None:
    server, address = _bind(options)
    vitals, stopping, hurried = operations.vitals, asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        tiers.is_hurried = stopping.is_set()
        (hurried if stopping.is_set() else stopping).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    thread = EngineThread(engine := Engine(model.runner, options.batch_limits, model.chat.num_token_ids, tiers))
    generator = Generator(model.chat, thread, options.limits, note_finish, shares_prefixes=options.shares_prefixes)
    try:
        async with open_sessions(generator, store, options.lease_seconds) as sessions:
            services = {
                session_service.DESCRIPTOR: SessionService(sessions, model.chat, options.default_ttl_seconds),
                model_service.DESCRIPTOR: ModelService(model, generator),
            }
            calls = OpenCalls()
            handlers = Handlers(options.gate, calls, engine.meters.tokens_by_tenant, operations.record)
            _add_services(server, handlers, services, vitals)
            operations.metrics.watch(engine, lambda: sessions.sweeper.store_works)
            await server.start()
            vitals.start(thread)
            log.info("sessions are stored in %s", store.description)
            log.info("listening on %s", address)
            await _first_of(stopping.wait(), thread.ended, sessions.upkeep)
            log.info("stopping")
            vitals.is_draining = True
            await _first_of(server.stop(options.drain_seconds), calls.drained(), hurried.wait(), thread.ended)
            await server.stop(0)
    finally:
        await _stop_engine(thread, vitals)


def _bind(options: ServerOptions) -> tuple[grpc.aio.Server, Address]:
    settings = {**_SETTINGS, "grpc.max_receive_message_length": options.limits.max_message_size}
    server, wanted = grpc.aio.server(options=list(settings.items())), str(options.address)
    try:
        port = (
            server.add_secure_port(wanted, options.credentials)
            if options.credentials
            else server.add_insecure_port(wanted)
        )
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {wanted}: the port is in use") from error
    return server, Address(options.address.host, port)


def _add_services(
    server: grpc.aio.Server, handlers: Handlers, services: Mapping[ServiceDescriptor, object], vitals: Vitals
) -> None:
    server.add_generic_rpc_handlers([handlers.for_service(*service) for service in services.items()])
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(vitals), server)
    reflection.enable_server_reflection([*SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


async def _first_of(*events: Awaitable[object]) -> None:
    await asyncio.wait([asyncio.ensure_future(event) for event in events], return_when=asyncio.FIRST_COMPLETED)


async def _stop_engine(thread: EngineThread, vitals: Vitals) -> None:
    """It saves the caches first."""
    vitals.is_draining, stopped = True, asyncio.create_task(thread.stop())
    while not (await asyncio.wait([stopped], timeout=POLL_SECONDS))[0]:
        if not vitals.is_alive:
            log.error("the engine is stuck in a step: exiting without saving caches")
            os._exit(1)  # an orderly exit would wait for its thread
    await stopped

"""The gRPC server's life: listen, serve until a signal, drain."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmturn.v1 import errors_pb2  # noqa: F401  (lets reflection describe ErrorReason)
from warmturn_server.api import model_service, session_service
from warmturn_server.api.address import Address
from warmturn_server.api.handlers import service_handler
from warmturn_server.api.model_service import ModelService
from warmturn_server.api.session_service import SessionService
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.thread import EngineThread
from warmturn_server.engine.tiers import Tiers
from warmturn_server.errors import StartupError
from warmturn_server.loading import ServedModel
from warmturn_server.sessions.generator import Generator
from warmturn_server.sessions.limits import Limits
from warmturn_server.sessions.parts import open_sessions
from warmturn_server.store.interface import Store

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10
_OPTIONS = {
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
    limits: Limits
    batch_limits: BatchLimits
    lease_seconds: float
    default_ttl_seconds: float
    shares_prefixes: bool


async def serve(model: ServedModel, store: Store, tiers: Tiers, options: ServerOptions) -> None:
    settings = {**_OPTIONS, "grpc.max_receive_message_length": options.limits.max_message_size}
    server = grpc.aio.server(options=list(settings.items()))
    try:
        address = Address(options.address.host, server.add_insecure_port(str(options.address)))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {options.address}: the port is in use") from error
    stopping, hurried = asyncio.Event(), asyncio.Event()

    def on_signal() -> None:
        tiers.is_hurried = stopping.is_set()
        (hurried if stopping.is_set() else stopping).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    thread = EngineThread(Engine(model.runner, options.batch_limits, model.chat.num_token_ids, tiers))
    generator = Generator(model.chat, thread, options.limits, shares_prefixes=options.shares_prefixes)
    try:
        async with open_sessions(generator, store, options.lease_seconds) as sessions:
            services = {
                session_service.DESCRIPTOR: SessionService(sessions, model.chat, options.default_ttl_seconds),
                model_service.DESCRIPTOR: ModelService(model, generator),
            }
            health_service = await _add_services(server, services)
            await server.start()
            log.info("sessions are stored in %s", store.description)
            log.info("listening on %s", address)
            await _first_of(stopping.wait(), thread.ended, sessions.upkeep)
            log.info("stopping")
            await health_service.enter_graceful_shutdown()
            await _first_of(server.stop(_DRAIN_SECONDS), hurried.wait(), thread.ended)
            await server.stop(0)
    finally:
        await thread.stop()


async def _first_of(*events: Awaitable[object]) -> None:
    await asyncio.wait([asyncio.ensure_future(event) for event in events], return_when=asyncio.FIRST_COMPLETED)


async def _add_services(server: grpc.aio.Server, services: Mapping[ServiceDescriptor, object]) -> health.HealthServicer:
    server.add_generic_rpc_handlers([service_handler(*service) for service in services.items()])
    names = [service.full_name for service in services]
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    for name in ("", *names):
        await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return health_service

"""The standard `grpc.health.v1` service: on the main port, and on a plaintext port of its own for probes."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from warmturn.v1 import model_service_pb2, session_service_pb2
from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.util import descriptors

log = logging.getLogger(__name__)

SERVICE_NAMES = [
    service.full_name
    for module in (session_service_pb2, model_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
LIVENESS = "liveness"

_Response = health_pb2.HealthCheckResponse


def port_settings(share: float) -> dict[str, int]:
    """Returns the settings of any gRPC port, given its share of the file descriptors."""
    return {
        # Otherwise a second server on the port would silently take half the connections.
        "grpc.so_reuseport": 0,
        "grpc.max_allowed_incoming_connections": descriptors.max_connections(share),
        "grpc.server_handshake_timeout_ms": 1000 * descriptors.HANDSHAKE_SECONDS,
        # Finds clients that vanished or fell silent, which would keep their connections open and their sessions busy.
        "grpc.keepalive_time_ms": 30_000,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }


def _statuses(state: Health) -> dict[str, int]:
    healthy = {LIVENESS: state.is_alive} | dict.fromkeys(["", *SERVICE_NAMES], state.is_ready)
    return {name: _Response.SERVING if is_good else _Response.NOT_SERVING for name, is_good in healthy.items()}


class HealthService(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Serves the main port. Unlike grpcio's own, it ends watches at a shutdown, which would wait for them."""

    def __init__(self, state: Health) -> None:
        self._health = state

    async def Check(self, request: Any, context: Any) -> Any:
        if (status := _statuses(self._health).get(request.service)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return _Response(status=status)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            is_last = self._health.is_draining
            if (status := _statuses(self._health).get(request.service, _Response.SERVICE_UNKNOWN)) != last:
                yield _Response(status=(last := status))
            if is_last:
                return
            await asyncio.sleep(POLL_SECONDS)


@contextmanager
def health_port(listen: str | None, state: Health) -> Iterator[None]:
    """Serves health alone, in plaintext, if `listen` gives an address.

    Kubernetes' gRPC probes cannot speak TLS. It has its own threads, so it answers while the model loads or the event
    loop is stuck.
    """
    if not listen:
        yield
        return
    address = Address.for_side_port(listen, "--health-listen")
    settings = port_settings(descriptors.SIDE_PORT_SHARE)
    server = grpc.server(ThreadPoolExecutor(2, "health"), options=list(settings.items()))
    service, closing = health.HealthServicer(), threading.Event()
    published: dict[str, int] = {}
    health_pb2_grpc.add_HealthServicer_to_server(service, server)

    def publish() -> None:
        for name, status in _statuses(state).items() - published.items():
            service.set(name, status)
            published[name] = status

    def keep_publishing() -> None:
        while not closing.wait(POLL_SECONDS / 2):
            publish()

    try:
        server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: the port is in use") from error
    publish()
    server.start()
    threading.Thread(target=keep_publishing, name="health", daemon=True).start()
    log.info("health is on %s", address)
    try:
        yield
    finally:
        closing.set()
        server.stop(0).wait()

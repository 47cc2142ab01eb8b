"""Builds the gRPC server: binds its port, and adds the services, health checks and reflection."""

from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from warmturn.v1 import errors_pb2  # noqa: F401  (lets reflection describe ErrorReason)
from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.grpc import model_service, session_service
from warmturn_server.frontend.grpc.handlers import service_handler
from warmturn_server.frontend.grpc.health_service import SERVICE_NAMES, HealthService, port_settings
from warmturn_server.frontend.grpc.model_service import ModelService
from warmturn_server.frontend.grpc.session_service import SessionService
from warmturn_server.frontend.health import Health
from warmturn_server.frontend.tls import Certificate
from warmturn_server.util import descriptors
from warmturn_server.util.watched import Watched

_SETTINGS = {
    # Lets clients ping through a long wait in the queue, or a long prefill.
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    # Past these, gRPC cancels calls that the event loop has not seen yet. The call scope refuses them with a reason.
    "grpc.server.max_pending_requests": 1 << 30,
    "grpc.server.max_pending_requests_hard_limit": 1 << 30,
    "grpc.server_max_unrequested_time_in_server": 3600,
}


class _PoolWithMethods:
    """The default descriptor pool, but it also finds a method's file, which `grpcurl describe` asks for."""

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        pool = descriptor_pool.Default()
        try:
            return pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return pool.FindMethodByName(symbol).containing_service.file

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)


class GrpcServer:
    """The main port. It is bound at once, and answers from `start` on."""

    def __init__(self, address: Address, tls: Watched[Certificate] | None, max_message_size: int) -> None:
        settings = (
            port_settings(descriptors.GRPC_SHARE) | _SETTINGS | {"grpc.max_receive_message_length": max_message_size}
        )
        self._server = server = grpc.aio.server(options=list(settings.items()))
        wanted = str(address)
        try:
            port = server.add_secure_port(wanted, _credentials(tls)) if tls else server.add_insecure_port(wanted)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {wanted}: the port is in use") from error
        self.address = Address(address.host, port)

    async def start(self, backend: Backend, state: Health) -> None:
        """Starts taking calls."""
        services = {
            session_service.DESCRIPTOR: SessionService(backend),
            model_service.DESCRIPTOR: ModelService(backend),
        }
        self._server.add_generic_rpc_handlers(
            [service_handler(backend.scope, backend.limits.max_message_size, *service) for service in services.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(HealthService(state), self._server)
        names = [*SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, _PoolWithMethods())
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        """Refuses new calls, and aborts those that are still open after `grace_seconds`.

        It waits for every connection to close. So it takes the whole grace period when a peer leaves a ping
        unanswered, or when gRPC loses a call that arrives just as the stop begins. `CallScope.drained` does not.
        """
        await self._server.stop(grace_seconds)


def _credentials(tls: Watched[Certificate]) -> grpc.ServerCredentials:
    in_use = tls.get()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(in_use.private_key, in_use.chain)], in_use.client_ca)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake."""
        nonlocal in_use
        previous, in_use = in_use, tls.get()
        return None if in_use is previous else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, bool(in_use.client_ca))  # type: ignore[arg-type]

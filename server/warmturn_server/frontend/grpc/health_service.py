"""The plaintext ports for probes and metrics. They have their own threads, so they answer while the rest cannot."""

import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from prometheus_client import CollectorRegistry, MetricsHandler

from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.health import POLL_SECONDS, Vitals


@contextmanager
def health_port(address: Address, vitals: Vitals) -> Iterator[None]:
    """Serves `grpc.health.v1` alone, because Kubernetes' gRPC probes cannot speak TLS."""
    server = grpc.server(ThreadPoolExecutor(2, "health"), options=[("grpc.so_reuseport", 0)])
    service, closing = health.HealthServicer(), threading.Event()
    published: dict[str, int] = {}
    health_pb2_grpc.add_HealthServicer_to_server(service, server)

    def publish() -> None:
        for name, status in vitals.statuses().items() - published.items():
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
    try:
        yield
    finally:
        closing.set()
        server.stop(0).wait()


@contextmanager
def metrics_port(address: Address, vitals: Vitals, metrics: CollectorRegistry) -> Iterator[None]:
    """Also has /ready, for proxies that check over HTTP."""

    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
                return
            self.send_response(404 if path != "/ready" else 200 if vitals.is_ready else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if address.host.startswith("[") else socket.AF_INET
        request_queue_size = 64

        def server_bind(self) -> None:
            """Without the base class's reverse lookup, which can take seconds."""
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

        def handle_error(self, *_: object) -> None:
            """Checkers hang up as soon as they have the status."""

    try:
        server = Server((address.host.strip("[]"), address.port), Handler)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, args=(POLL_SECONDS,), name="metrics", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()

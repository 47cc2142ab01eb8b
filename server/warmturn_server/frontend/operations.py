"""What an operator sees of a server: probes, metrics, logs and traces. It starts before the model loads."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.telemetry.call import Call
from warmturn_server.telemetry.logs import log_call
from warmturn_server.telemetry.metrics import Metrics
from warmturn_server.util import descriptors

log = logging.getLogger(__name__)

_MAX_METRICS_CONNECTIONS = 64  # each has a thread


class Operations:
    """Owns the server's health state, metrics and traces."""

    def __init__(self, stuck_seconds: float, otlp_endpoint: str | None) -> None:
        self.health = Health(stuck_seconds)
        self.metrics = Metrics()
        self._traces = None
        if otlp_endpoint:
            if not otlp_endpoint.startswith(("http://", "https://")):
                raise StartupError("--otlp-endpoint must be a URL, such as http://collector:4317")
            try:
                from warmturn_server.telemetry.traces import Traces
            except ModuleNotFoundError as error:
                raise StartupError("--otlp-endpoint needs the `otel` extra, such as '.[cpu,otel]'") from error
            self._traces = Traces(otlp_endpoint)

    @contextmanager
    def metrics_port(self, listen: str | None) -> Iterator[None]:
        """Serves /metrics and /ready while the block runs, if `listen` gives an address."""
        with ExitStack() as stack:
            if listen:
                address = Address.for_side_port(listen, "--metrics-listen")
                stack.enter_context(_serve_metrics(address, self.health, self.metrics.registry))
                log.info("metrics are on %s", address)
            yield

    def record(self, call: Call, headers: Mapping[str, str]) -> None:
        """Reports a call that has ended to metrics, the log and traces."""
        self.metrics.observe(call)
        log_call(call)
        if self._traces:
            self._traces.record(call, headers)


class _MetricsServer(ThreadingHTTPServer):
    """Has a thread for each connection. It closes those that are overdue, and the oldest when it is full."""

    request_queue_size = 2048

    def __init__(self, address: Address, handler: type[MetricsHandler]) -> None:
        self.address_family = address.family
        capacity = min(_MAX_METRICS_CONNECTIONS, descriptors.max_connections(descriptors.SIDE_PORT_SHARE))
        self._places = threading.Semaphore(capacity)
        self._lock = threading.Lock()
        self._accepted_at: dict[socket.socket, float] = {}  # oldest first
        super().__init__(address.for_bind, handler)

    def server_bind(self) -> None:
        """Without the base class's reverse lookup, which can take seconds."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def get_request(self) -> tuple[socket.socket, Any]:
        while not self._places.acquire(timeout=0.001):
            self._close_older_than(POLL_SECONDS)
        try:
            connection, peer = super().get_request()
        except OSError:  # such as for lack of descriptors. The base class would try again at once
            self._places.release()
            time.sleep(POLL_SECONDS)
            raise
        with self._lock:
            self._accepted_at[connection] = time.monotonic()
        return connection, peer

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._accepted_at.pop(request, None)
            request.close()
        self._places.release()

    def service_actions(self) -> None:
        while self._close_older_than(descriptors.HANDSHAKE_SECONDS):
            pass

    def handle_error(self, *_: object) -> None:
        """Checkers hang up as soon as they have the status."""

    def _close_older_than(self, seconds: float) -> bool:
        """Wakes the oldest connection's thread with an end of file, if it is that old, and returns whether it was."""
        with self._lock:
            oldest = next(iter(self._accepted_at), None)
            if not oldest or time.monotonic() - self._accepted_at[oldest] < seconds:
                return False
            del self._accepted_at[oldest]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
            return True


@contextmanager
def _serve_metrics(address: Address, health: Health, metrics: CollectorRegistry) -> Iterator[None]:
    """Serves /metrics, and /ready for HTTP health checks. Its own threads answer even if the loop is stuck."""

    class Handler(MetricsHandler):
        registry = metrics

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if path == "/metrics":
                super().do_GET()
                return
            # HAProxy takes 404 to mean no new calls, and any other failure to mean that open ones are lost.
            is_draining = query == "draining=404" and health.is_draining and health.is_alive
            self.send_response(404 if path != "/ready" or is_draining else 200 if health.is_ready else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: Any, **__: Any) -> None:
            """Anyone could fill the log with malformed requests."""

    try:
        server = _MetricsServer(address, Handler)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, args=(POLL_SECONDS,), name="metrics", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()

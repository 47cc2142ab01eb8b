"""What an operator sees of a server: probes, metrics, logs and traces. It starts before the model loads."""

import logging
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.health import POLL_SECONDS, Health
from warmturn_server.telemetry.call import Call
from warmturn_server.telemetry.logs import log_call
from warmturn_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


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


@contextmanager
def _serve_metrics(address: Address, health: Health, metrics: CollectorRegistry) -> Iterator[None]:
    """Serves /metrics, and /ready for HTTP health checks. Its own threads answer even if the loop is stuck."""

    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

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

    class Server(ThreadingHTTPServer):
        address_family = address.family
        request_queue_size = 64

        def server_bind(self) -> None:
            """Without the base class's reverse lookup, which can take seconds."""
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

        def handle_error(self, *_: object) -> None:
            """Checkers hang up as soon as they have the status."""

    try:
        server = Server(address.for_bind, Handler)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, args=(POLL_SECONDS,), name="metrics", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()

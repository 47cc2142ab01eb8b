"""What an operator sees of a server: probes, metrics, logs and traces. It starts before the model loads."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.frontend.grpc.health_service import health_port, metrics_port
from warmturn_server.frontend.health import Vitals
from warmturn_server.telemetry.call import Call
from warmturn_server.telemetry.logs import log_call
from warmturn_server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Operations:
    def __init__(self, stuck_seconds: float, otlp_endpoint: str | None) -> None:
        self.vitals = Vitals(stuck_seconds)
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
    def listening(self, health: str | None, metrics: str | None) -> Iterator[None]:
        with ExitStack() as ports:
            if health:
                ports.enter_context(health_port(address := _side_address("--health-listen", health), self.vitals))
                log.info("health is on %s", address)
            if metrics:
                address = _side_address("--metrics-listen", metrics)
                ports.enter_context(metrics_port(address, self.vitals, self.metrics.registry))
                log.info("metrics are on %s", address)
            yield

    def record(self, call: Call, headers: Mapping[str, str]) -> None:
        self.metrics.observe(call)
        log_call(call)
        if self._traces:
            self._traces.record(call, headers)


def _side_address(flag: str, text: str) -> Address:
    return Address.parse(text, allow_unauthenticated=True, flag=flag).require_free()

"""Whether the server is alive and ready, and the health service that says so."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from warmturn.v1 import model_service_pb2, session_service_pb2
from warmturn_server.engine.thread import EngineThread

SERVICE_NAMES = [
    service.full_name
    for module in (session_service_pb2, model_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
LIVENESS = "liveness"
POLL_SECONDS = 0.1

_Response = health_pb2.HealthCheckResponse


class Vitals:
    """Any thread may read it."""

    def __init__(self, stuck_seconds: float) -> None:
        self._stuck_seconds = stuck_seconds
        self._thread: EngineThread | None = None
        self._beat_at = 0.0
        self.is_draining = False

    @property
    def is_alive(self) -> bool:
        if not self._thread:  # loading may take any time
            return True
        has_died = self._thread.ended.done() and not self.is_draining
        loop_lag = time.monotonic() - self._beat_at - POLL_SECONDS if self._beat_at else 0
        return not has_died and max(loop_lag, self._thread.engine.meters.seconds_in_step) < self._stuck_seconds

    @property
    def is_ready(self) -> bool:
        """Not tied to the store: all replicas share that, and its own error tells callers more."""
        return self._thread is not None and self.is_alive and not self.is_draining

    def statuses(self) -> dict[str, int]:
        healthy = {LIVENESS: self.is_alive} | dict.fromkeys(["", *SERVICE_NAMES], self.is_ready)
        return {name: _Response.SERVING if is_good else _Response.NOT_SERVING for name, is_good in healthy.items()}

    def start(self, thread: EngineThread) -> None:
        """Call it on the event loop, which from then on shows that it turns."""
        self._thread = thread
        self._beat()

    def _beat(self) -> None:
        self._beat_at = 0 if self.is_draining else time.monotonic()
        if self._beat_at:
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._beat)


class HealthService(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """For the main port. Unlike grpcio's own, it ends its watches at a shutdown, which would wait for them."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals

    async def Check(self, request: Any, context: Any) -> Any:
        if (status := self._vitals.statuses().get(request.service)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return _Response(status=status)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            is_last = self._vitals.is_draining
            if (status := self._vitals.statuses().get(request.service, _Response.SERVICE_UNKNOWN)) != last:
                yield _Response(status=(last := status))
            if is_last:
                return
            await asyncio.sleep(POLL_SECONDS)

"""Tracks whether the server is alive and ready, for health checks."""

import asyncio
import time
from collections.abc import Sequence

from warmturn_server.generation.engine_link import ModelClient

POLL_SECONDS = 0.1


class Health:
    """Watches the models and the event loop. Any thread may read it."""

    def __init__(self, stuck_seconds: float) -> None:
        self._stuck_seconds = stuck_seconds
        self._models: Sequence[ModelClient] = ()
        self._beat_at = 0.0
        self.is_draining = False

    @property
    def is_alive(self) -> bool:
        """False once a model has died or lost its device, or a step or the event loop is stuck."""
        loop_lag = time.monotonic() - self._beat_at - POLL_SECONDS if self._beat_at else 0
        return not any(  # loading may take any time
            (model.ended.done() and not self.is_draining)
            or (max(loop_lag, 0 if model.ended.done() else model.stats.stalled_seconds) >= self._stuck_seconds)
            or model.stats.is_device_lost
            for model in self._models
        )

    @property
    def is_ready(self) -> bool:
        """Whether to route calls here. It ignores the store, which all replicas share, and which has its own errors."""
        return bool(self._models) and self.is_alive and not self.is_draining

    def start(self, models: Sequence[ModelClient]) -> None:
        """Marks the server as ready. Call it on the event loop, which it watches from then on."""
        self._models = models
        self._beat()

    def _beat(self) -> None:
        self._beat_at = 0 if self.is_draining else time.monotonic()
        if self._beat_at:
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._beat)

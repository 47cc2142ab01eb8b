"""Tracks whether the server is alive and ready, for health checks."""

import asyncio
import time

from warmturn_server.generation.engine_link import EngineClient

POLL_SECONDS = 0.1


class Health:
    """Watches the engine and the event loop. Any thread may read it."""

    def __init__(self, stuck_seconds: float) -> None:
        self._stuck_seconds = stuck_seconds
        self._engine: EngineClient | None = None
        self._beat_at = 0.0
        self.is_draining = False

    @property
    def is_alive(self) -> bool:
        """False once the engine has died or lost its device, or a step or the event loop is stuck."""
        if not self._engine:  # loading may take any time
            return True
        has_died = self._engine.ended.done() and not self.is_draining
        loop_lag = time.monotonic() - self._beat_at - POLL_SECONDS if self._beat_at else 0
        is_stuck = max(loop_lag, self._engine.stats.stalled_seconds) >= self._stuck_seconds
        return not (has_died or is_stuck or self._engine.stats.is_device_lost)

    @property
    def is_ready(self) -> bool:
        """Whether to route calls here. It ignores the store, which all replicas share, and which has its own errors."""
        return self._engine is not None and self.is_alive and not self.is_draining

    def start(self, engine: EngineClient) -> None:
        """Marks the server as ready. Call it on the event loop, which it watches from then on."""
        self._engine = engine
        self._beat()

    def _beat(self) -> None:
        self._beat_at = 0 if self.is_draining else time.monotonic()
        if self._beat_at:
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._beat)

"""The two ends of an encoder's channel: `EncoderHost` runs in the engine's process, `EncoderClient` in the server's."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from warmturn_server.engine.device_turns import DeviceTurns
from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.engine_link import REPORT_SECONDS, ModelClient
from warmturn_server.models.embedding import Pooling
from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.encoder import EncoderRunner, EncoderText
from warmturn_server.telemetry.engine_stats import EngineLoad, EngineStats
from warmturn_server.util.channel import Channel
from warmturn_server.util.fair_pool import current_tenant


class EncoderHost:
    """Runs batches in the order in which they come, on a thread of its own."""

    def __init__(self, channel: Channel, runner: EncoderRunner, turns: DeviceTurns) -> None:
        self._channel, self._runner, self._turns = channel, runner, turns
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._stats, self._num_batches = EngineStats(), 0
        self._stopped = asyncio.Event()

    def report(self) -> EngineStats:
        """Returns a copy of its stats."""
        stats, load = self._stats, EngineLoad(min(1, self._num_batches), max(0, self._num_batches - 1))
        return replace(stats, tokens_by_tenant=Counter(stats.tokens_by_tenant), load=load, reported_at=time.monotonic())

    async def keep_reporting(self) -> None:
        """Sends its stats until it is stopped."""
        while not self._stopped.is_set():
            await asyncio.sleep(REPORT_SECONDS)
            self._channel.tell(ModelClient.take_stats, self.report())

    async def run(self, texts: Sequence[EncoderText], pooling: Pooling | None, start: int, tenant: str) -> list[Rows]:
        """Returns each text's rows, pooled from token `start` on. Without a `pooling`, that is a reranker's logit."""
        self._num_batches += 1
        self._stats.tokens_by_tenant[tenant] += sum(len(text.token_ids) for text in texts)
        try:
            return await asyncio.wrap_future(self._thread.submit(self._compute, texts, pooling, start))
        finally:
            self._num_batches -= 1
            self._channel.tell(ModelClient.take_stats, self.report())  # so that its tenant's next batch is charged

    def stop(self) -> None:
        """Ends its reports."""
        self._stopped.set()

    def _compute(self, texts: Sequence[EncoderText], pooling: Pooling | None, start: int) -> list[Rows]:
        with self._turns.hold(self):
            self._stats.busy_since = started_at = time.monotonic()
            try:
                rows = self._runner.run(texts)
            finally:
                self._stats.add_step(seconds := time.monotonic() - started_at, seconds)
        self._stats.run_seconds.observe(seconds)
        self._stats.batch_sizes.observe(len(texts))
        ends = np.cumsum([len(text.token_ids) if pooling else 1 for text in texts])
        parts = [pooling.apply(own, start) if pooling else own for own in np.split(rows, ends[:-1])]
        if not all(np.isfinite(own).all() for own in parts):
            raise RequestError(Reason.INTERNAL, "the model's output is NaN or infinite; in fp16, try --device cpu")
        return parts


class EncoderClient(ModelClient):
    """An encoder, as the server sees it."""

    async def start(self) -> None:
        self.stats = await self._channel.call(EncoderHost.report)
        self.ended = asyncio.ensure_future(self._channel.call(EncoderHost.keep_reporting))

    async def run(self, texts: Sequence[EncoderText], pooling: Pooling | None, start: int) -> list[Rows]:
        """Runs a batch for the current tenant. See `EncoderHost.run`."""
        return await self._channel.call(EncoderHost.run, texts, pooling, start, current_tenant.get())

    async def stop(self) -> None:
        self._channel.tell(EncoderHost.stop)
        await self.ended

"""Decodes and encodes the images that a request's cache lacks. It runs in the engine's process, beside the steps."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import groupby
from operator import attrgetter

from warmturn_server.engine.image_feed import ImageFeed
from warmturn_server.generation.image_files import tiles_of
from warmturn_server.runtime.batch import Bytes, Rows
from warmturn_server.runtime.prompt import Images
from warmturn_server.runtime.vision import Run, VisionRunner
from warmturn_server.util.fair_pool import FairPool, current_tenant
from warmturn_server.util.tenant_semaphore import TenantSemaphore


class ImageEncoder:
    """Tenants take turns by the time that they have used, and each has at most one of the two threads."""

    def __init__(self, runner: VisionRunner, read: Callable[[str], Awaitable[bytes]]) -> None:
        """`read` gives an image's file by its digest."""
        self._runner, self._read, self._loop = runner, read, asyncio.get_running_loop()
        self._threads = FairPool(2, "vision")
        self._decoded = TenantSemaphore(1)  # an image's pixels stay in memory until its last tile is done
        self.num_images = 0  # that it has decoded

    def new_feed(self, tenant: str, spans: Images) -> ImageFeed:
        """Returns what supplies one request with the embeddings of these spans."""
        return ImageFeed(spans, lambda own: asyncio.run_coroutine_threadsafe(self._encode(tenant, own), self._loop))

    async def _encode(self, tenant: str, spans: Images) -> list[Rows]:
        current_tenant.set(tenant)
        embeddings = []
        for digest, own in groupby(spans, attrgetter("digest")):
            async with self._decoded.hold():
                tiles = await self._threads.run(partial(tiles_of, await self._read(digest), self._runner.format))
                self.num_images += 1
                embeddings += [await self._run(tiles[span.tile]) for span in own]
        return embeddings

    async def _run(self, pixels: Bytes) -> Rows:
        """A cancellation ends the run at its next operator."""
        running = asyncio.ensure_future(self._threads.run(partial(self._runner.run, pixels, run := Run())))
        try:
            return await asyncio.shield(running)
        finally:
            run.terminate = True
            running.cancel()

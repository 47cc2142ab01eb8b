"""The two ends of the channel to the engine's process: `EngineHost` runs in it, and `EngineClient` in the server's.

The engine has its own process so that calls, tokenizing and the store never take the GIL from a step.
"""

import asyncio
import copy
import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pickle import PickleBuffer

import numpy as np

from warmturn_server.engine.request import GenerationRequest, Request, RestoreRequest, ScoringRequest, SnapshotRequest
from warmturn_server.engine.scheduler import BatchLimits, check_fits
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.adapter_loader import AdapterFiles, AdapterLoader
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Answer, Event, Step
from warmturn_server.generation.image_encoder import ImageEncoder
from warmturn_server.generation.reply import Ending, Reply, ReplyOrder
from warmturn_server.generation.turn_stream import EventSink
from warmturn_server.kv_cache.lookup import CacheMiss
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError, Snapshot
from warmturn_server.kv_cache.tiers.tier import Orphans
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import Bytes, Rows
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.vision import VisionRunner
from warmturn_server.telemetry.engine_stats import EngineStats
from warmturn_server.text.grammar.compiler import MatcherFactory
from warmturn_server.text.messages import Image, ToolCall
from warmturn_server.util.channel import Channel
from warmturn_server.util.fair_pool import current_tenant
from warmturn_server.util.workers import off_loop

REPORT_SECONDS = 0.1


@dataclass(frozen=True)
class EngineFacts:
    """What does not change while an engine runs."""

    capacity: int  # of the KV budget, in tokens
    limits: BatchLimits
    output_widths: Mapping[Output, int]
    largest_export_bytes: int  # of one cache


class EngineHost:
    """Runs the server's requests on the engine's thread, and sends their events back."""

    def __init__(
        self,
        channel: Channel,
        engine: EngineThread,
        model: ChatModel,
        adapters: AdapterLoader | None = None,
        vision: VisionRunner | None = None,
    ) -> None:
        self._images = vision and ImageEncoder(vision, self._read_image)
        self._channel, self._engine, self._model, self._adapters = channel, engine, model, adapters
        self._matchers = MatcherFactory(model.tokenizer, model.end_token_ids, model.num_token_ids)
        self._replies: dict[int, GenerationRequest] = {}
        self._stops: dict[int, asyncio.Event] = {}

    def facts(self) -> tuple[EngineFacts, EngineStats]:
        """Returns the engine's limits, and its first report."""
        engine = self._engine
        largest = engine.snapshot_format.largest_size(min(self._model.context_length, engine.capacity))
        return EngineFacts(engine.capacity, engine.limits, engine.output_widths, largest), engine.report()

    async def keep_reporting(self) -> None:
        """Sends the engine's stats until it ends. Raises whatever killed it, if something did."""
        while not (await asyncio.wait([self._engine.ended], timeout=REPORT_SECONDS))[0]:
            self._report()
        await self._engine.ended

    async def run(self, request: Request, adapter: AdapterFiles | None) -> int:
        """Runs a request, and returns how many of its tokens were cached."""
        try:
            async with self._adapters.using(adapter) if adapter and self._adapters else nullcontext("") as key:
                request.cache_query = replace(request.cache_query, adapter=key)
                if self._images and (spans := request.cache_query.images):
                    request.images = self._images.new_feed(request.tenant, spans)
                await self._engine.run(request)
        finally:
            self._report()  # so that its tenant's next call is charged for it
        return request.cache_hit.num_tokens

    async def score(self, request: ScoringRequest, adapter: AdapterFiles | None) -> tuple[Rows, int]:
        """Returns a request's rows, and how many of its tokens were cached."""
        num_cached = await self.run(request, adapter)
        return request.rows, num_cached

    async def reply(self, reply_id: int, order: ReplyOrder, adapter: AdapterFiles | None) -> Ending:
        """Generates a reply, whose events go to `EngineClient.take_events`."""
        current_tenant.set(order.cache.tenant)
        outbox = _Outbox(self._engine, self._channel, reply_id)
        stop = self._stops[reply_id] = asyncio.Event()
        try:
            matcher = (
                await self._matchers.open(order.grammar, is_quick=order.compiles_quickly) if order.grammar else None
            )
            reply = Reply(order, self._model, matcher, outbox.put)
            self._replies[reply_id] = request = reply.new_request()

            async def finish_early() -> None:
                await stop.wait()
                while True:  # it may still be waiting for its adapter
                    self._engine.finish(request)
                    await asyncio.sleep(REPORT_SECONDS)

            watch = asyncio.create_task(finish_early())
            try:
                await self.run(request, adapter)
            finally:
                watch.cancel()
            return reply.ending(request)
        finally:
            outbox.flush()
            self._replies.pop(reply_id, None)
            del self._stops[reply_id]

    def stop_reply(self, reply_id: int) -> None:
        """Ends a reply early, as a success."""
        if stop := self._stops.get(reply_id):
            stop.set()

    def pause_reply(self, reply_id: int, is_paused: bool) -> None:
        """Takes a reply out of the batch, or lets it go on."""
        if request := self._replies.get(reply_id):
            (self._engine.pause if is_paused else self._engine.resume)(request)

    async def export_cache(self, request: SnapshotRequest, adapter: AdapterFiles | None) -> list[PickleBuffer]:
        """Computes a request's tokens, and returns the bytes of their cache in pieces."""
        await self.run(request, adapter)
        assert request.copy is not None
        snapshot = request.copy.snapshot
        return await off_loop(snapshot.size, list, map(PickleBuffer, self._engine.snapshot_format.encode(snapshot)))

    async def import_cache(
        self, data: Bytes, cache: CachePlan, adapter: AdapterFiles | None
    ) -> tuple[Prompt, int] | CacheMiss:
        """Loads an exported cache. Returns its prompt and how many tokens were taken, or why it is of no use."""
        if isinstance(snapshot := await off_loop(len(data), self._decode, data), CacheMiss):
            return snapshot
        query = replace(cache, images=snapshot.prompt.images).query(
            snapshot.token_ids, self._model.end_token_ids, snapshot
        )
        try:
            return snapshot.prompt, await self.run(
                RestoreRequest(list(snapshot.token_ids), query, cache.tenant), adapter
            )
        except RequestError as error:
            if error.reason is not Reason.KV_BUDGET_EXCEEDED:
                raise
            return snapshot.prompt, 0

    def trim(self, cache_key: Hashable) -> None:
        """See `Engine.trim`."""
        self._engine.trim(cache_key)

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """See `Engine.commit`."""
        self._engine.commit(cache_key, stored, new_key)

    async def restore(self, request: Request, adapter: AdapterFiles | None) -> None:
        """Runs a request, unless the device has all that the tiers could have of its cache."""
        if self._engine.may_restore(request.cache_query.key):
            await self.run(request, adapter)

    async def cache_keys(self) -> set[str]:
        """Returns the keys of the sessions' idle caches in every tier."""
        return {key for key in await self._engine.cache_keys() if isinstance(key, str)}

    async def sweep_unclaimed(self, has_removals: bool) -> None:
        """Deletes the orphans that stopped servers have left."""
        orphans = orphans_through(self._channel)
        await asyncio.to_thread(self._engine.tiers.sweep_unclaimed, orphans, has_removals=has_removals)

    async def wait_for_tiers(self) -> None:
        """Returns once the caches of the last turns have reached the other replicas."""
        while any(tier.is_busy for tier in self._engine.tiers.all):
            await asyncio.sleep(REPORT_SECONDS)

    def hurry(self) -> None:
        """Cuts the saving at a shutdown short."""
        for tier in self._engine.tiers.all:
            tier.is_hurried = True

    def stop(self) -> None:
        """Has the engine save its caches and end."""
        self._engine.stop()

    def _report(self) -> None:
        stats = self._engine.report()
        stats.num_encoded_images = self._images.num_images if self._images else 0
        self._channel.tell(ModelClient.take_stats, stats)

    async def _read_image(self, digest: str) -> bytes:
        return bytes(await self._channel.call(EngineClient.read_image, digest))

    def _decode(self, data: Bytes) -> Snapshot | CacheMiss:
        saved_as = self._engine.snapshot_format
        try:
            snapshot = saved_as.decode(data.data)
            self._model.check_ids("data", snapshot.token_ids)
        except ForeignSnapshotError:
            return CacheMiss.FOREIGN
        except (CorruptSnapshotError, RequestError):
            return CacheMiss.CORRUPT
        is_sound = saved_as.is_whole(snapshot) and len(snapshot.token_ids) <= self._model.context_length
        return snapshot if is_sound and saved_as.is_finite(snapshot) else CacheMiss.CORRUPT


class _Outbox:
    """Holds a reply's events from the engine's thread until the pace allows them to be sent."""

    def __init__(self, engine: EngineThread, channel: Channel, reply_id: int) -> None:
        self._engine, self._channel, self._reply_id = engine, channel, reply_id
        self._by_token: deque[Sequence[Event]] = deque()
        self._is_due = self._has_begun = False

    def put(self, events: Sequence[Event]) -> None:
        self._by_token.append(events)
        if not self._is_due:
            self._is_due = True
            (self._engine.call_paced if self._has_begun else self._engine.call_soon)(self.flush)
            self._has_begun = True

    def flush(self) -> None:
        self._is_due = False
        if by_token := [self._by_token.popleft() for _ in range(len(self._by_token))]:
            self._channel.tell(EngineClient.take_events, self._reply_id, by_token, self._engine.is_behind)


def orphans_through(channel: Channel) -> Orphans:
    """Returns a function with which other threads of the engine's process ask the server's store for orphans."""
    loop = asyncio.get_running_loop()
    return lambda keys: asyncio.run_coroutine_threadsafe(channel.call(EngineClient.orphans_among, keys), loop).result()


class ModelClient(ABC):
    """A model in the engine's process, as the server sees it."""

    stats: EngineStats  # as last reported. Any thread may read it
    ended: asyncio.Future[None]  # raises whatever killed the model, if something did

    def __init__(self, channel: Channel, tokens_by_tenant: Counter[str]) -> None:
        """It adds the tokens that the model computes to `tokens_by_tenant`, which all models share."""
        channel.receiver = self
        self._channel, self._tokens_by_tenant = channel, tokens_by_tenant

    @abstractmethod
    async def start(self) -> None:
        """Learns the model's limits, and follows its stats from now on."""

    @abstractmethod
    async def stop(self) -> None:
        """Waits for the model to save its caches and end. Raises whatever killed it, if something did."""

    def take_stats(self, stats: EngineStats) -> None:
        """Replaces the last report. The engine's process calls it."""
        self._tokens_by_tenant.update(stats.tokens_by_tenant - self.stats.tokens_by_tenant)
        self.stats = stats


class EngineClient(ModelClient):
    """The engine of a model that generates. Operations on one cache take effect in order."""

    facts: EngineFacts

    def __init__(
        self,
        channel: Channel,
        tokens_by_tenant: Counter[str],
        orphans: Orphans,
        stored_image: Callable[[str], bytes | None] = lambda digest: None,
    ) -> None:
        """`orphans` and `stored_image` ask the store, and block."""
        super().__init__(channel, tokens_by_tenant)
        self._orphans, self._stored_image = orphans, stored_image
        self._lent_images: dict[object, dict[str, bytes]] = {}  # of each call, by digest
        self._adapter: AdapterFiles | None = None
        self._reply_ids = itertools.count()
        self._replies: dict[int, tuple[EventSink, list[Step]]] = {}

    async def start(self) -> None:
        self.facts, self.stats = await self._channel.call(EngineHost.facts)
        self.ended = asyncio.ensure_future(self._channel.call(EngineHost.keep_reporting))

    def with_adapter(self, adapter: AdapterFiles) -> "EngineClient":
        """Returns a view of the same engine, whose requests run on an adapter."""
        (view := copy.copy(self))._adapter = adapter
        return view

    @contextmanager
    def lending(self, images: Iterable[Image]) -> Iterator[None]:
        """Lets the engine's process read those of a call's images that no store has yet, if it needs them."""
        self._lent_images[call := object()] = {image.digest: image.data for image in images if image.data}
        try:
            yield
        finally:
            del self._lent_images[call]

    def check_fits(self, num_tokens: int) -> None:
        """Raises if a sequence of this length would not fit in the KV budget even alone."""
        check_fits(num_tokens, self.facts.capacity)

    async def run(self, request: Request) -> int:
        """Runs a request, and returns how many of its tokens were cached. Cancelling this cancels the request."""
        return await self._channel.call(EngineHost.run, request, self._adapter)

    async def restore(self, request: Request) -> None:
        """Runs a request, unless the device has all that the tiers could have of its cache."""
        await self._channel.call(EngineHost.restore, request, self._adapter)

    async def score(self, request: ScoringRequest) -> tuple[Rows, int]:
        """Returns a request's rows, and how many of its tokens were cached."""
        return await self._channel.call(EngineHost.score, request, self._adapter)

    async def reply(
        self, order: ReplyOrder, sink: EventSink, stop: asyncio.Event | None
    ) -> tuple[Answer, set[ToolCall] | None]:
        """Generates a reply into `sink`. Returns it, or what there was when `stop` was set, and its `held_calls`."""
        reply_id, steps = next(self._reply_ids), list[Step]()
        self._replies[reply_id] = sink, steps
        sink.pause = lambda is_paused: self._channel.tell(EngineHost.pause_reply, reply_id, is_paused)

        async def pass_on(stop: asyncio.Event) -> None:
            await stop.wait()
            self._channel.tell(EngineHost.stop_reply, reply_id)

        watch = stop and asyncio.create_task(pass_on(stop))
        try:
            finish, held_calls = await self._channel.call(EngineHost.reply, reply_id, order, self._adapter)
        finally:
            del self._replies[reply_id]
            if watch:
                watch.cancel()
        return Answer.of(steps, finish), held_calls

    async def export_cache(self, request: SnapshotRequest) -> list[memoryview]:
        """Computes a request's tokens, and returns the bytes of their cache in pieces."""
        return [
            memoryview(piece) for piece in await self._channel.call(EngineHost.export_cache, request, self._adapter)
        ]

    async def import_cache(self, data: bytearray, cache: CachePlan) -> tuple[Prompt, int] | CacheMiss:
        """Loads an exported cache. Returns its prompt and how many tokens were taken, or why it is of no use."""
        return await self._channel.call(EngineHost.import_cache, np.frombuffer(data, np.uint8), cache, self._adapter)

    def trim(self, cache_key: Hashable) -> None:
        """Drops a cache from every tier."""
        self._channel.tell(EngineHost.trim, cache_key)

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """Tells an idle cache that the store holds the text of a prompt. See `CacheManager.commit`."""
        self._channel.tell(EngineHost.commit, cache_key, stored, new_key)

    async def cache_keys(self) -> set[str]:
        """Returns the keys of the sessions' idle caches in every tier."""
        return await self._channel.call(EngineHost.cache_keys)

    async def sweep_unclaimed(self, *, has_removals: bool) -> None:
        """Deletes the orphans that stopped servers have left."""
        await self._channel.call(EngineHost.sweep_unclaimed, has_removals)

    async def wait_for_tiers(self) -> None:
        """Returns once the caches of the last turns have reached the other replicas."""
        await self._channel.call(EngineHost.wait_for_tiers)

    def hurry(self) -> None:
        """Cuts the saving at a shutdown short."""
        self._channel.tell(EngineHost.hurry)

    async def stop(self) -> None:
        self._channel.tell(EngineHost.stop)
        await self.ended

    # The engine's process calls the rest.

    def take_events(self, reply_id: int, by_token: list[Sequence[Event]], is_crowded: bool) -> None:
        """Passes on the events of a reply's latest tokens, unless it has been cancelled."""
        if reply := self._replies.get(reply_id):
            sink, steps = reply
            steps += map(Step.of, by_token)
            sink.put(by_token, is_crowded=is_crowded)

    async def read_image(self, digest: str) -> PickleBuffer:
        """Returns an image's file."""
        lent = next((own[digest] for own in self._lent_images.values() if digest in own), None)
        if not (data := lent or await asyncio.to_thread(self._stored_image, digest)):
            raise RequestError(
                Reason.SESSION_BUSY, "an image of the session was deleted while it was being read: retry"
            )
        return PickleBuffer(data)

    async def orphans_among(self, keys: Sequence[str]) -> list[str]:
        """Returns the cache keys that no stored session has."""
        return await asyncio.to_thread(self._orphans, keys)

"""Whatever happens to sessions in a small pool, every logit is that of a cold run and no block is lost."""

import asyncio
import functools
import tempfile
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.exports import open_export
from tests.support.linked_engine import linked
from tests.support.logits import compile_model, logits_after_chunks, lookup, record_logits, runner_for
from tests.support.models import FAMILIES, IM_END, IM_START, letters_only
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.settings import Settings
from warmturn_server.kv_cache import transfers
from warmturn_server.kv_cache.lookup import CacheSource
from warmturn_server.kv_cache.snapshot import SnapshotFormat
from warmturn_server.kv_cache.tiers.disk import DiskTier
from warmturn_server.kv_cache.tiers.folder import CacheFolder
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.sessions.manager import Update
from warmturn_server.sessions.services import SessionServices, open_sessions
from warmturn_server.sessions.session import Setup, TurnRequest
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.store.sqlite import SqliteStore
from warmturn_server.text.messages import Message, Role

texts = st.text("ab é", max_size=30) | st.sampled_from(
    ["A prefix that several sessions have in common. " * n for n in (1, 2)]
)
actions = st.one_of(
    st.tuples(st.just("generate"), texts, st.integers(1, 40), st.sampled_from([None, "e"])),
    st.tuples(st.just("generate"), texts, st.integers(60, 90), st.none()),  # two of these crowd the pool
    st.tuples(st.just("cancel"), texts, st.integers(0, 5)),
    st.tuples(st.just("append"), texts),
    st.tuples(st.just("clear"), st.booleans()),
    st.tuples(st.just("update"), st.none() | texts),
    st.tuples(st.just("recreate"), texts),
    st.tuples(st.just("stop"), texts),
    st.tuples(st.just("rewind"), st.floats(0, 1)),
    st.tuples(st.just("fork"), st.sampled_from("wxyz"), st.none() | st.floats(0, 1)),
    st.tuples(st.just("reimport"), st.booleans()),
    st.tuples(st.sampled_from(["with_context", "detach", "keep_history", "purge"]), texts),
    st.tuples(st.just("edit"), texts, st.floats(0, 1)),
    st.tuples(st.just("go_on"), st.none() | texts),
    st.tuples(st.just("warm"), st.booleans()),
)
# The sessions of a round act at the same time.
histories = st.lists(st.dictionaries(st.sampled_from("wxyz"), actions, min_size=2), min_size=4, max_size=12)


class WatchedEngine(Engine):
    """Records every logit, and audits the blocks after every step."""

    def __init__(self, runner, num_token_ids, tiers, seen):
        super().__init__(
            runner, BatchLimits(prefill_chunk=24, max_draft=3), num_token_ids, tiers, lookup(3, num_token_ids)
        )
        self.num_blocks, self.seen, self.logits = runner.num_blocks, seen, []

    def submit(self, request, on_end):
        if request.is_reply:
            record_logits(request.sampler, self.logits)
        super().submit(request, on_end)

    def step(self):
        running = set(self.scheduler.running)
        is_busy = super().step()
        self.seen["preempted"] += len(running & set(self.scheduler.waiting))
        blocks, caches = self.caches.blocks, [*self.caches.pinned.values(), *self.caches.idle.values()]
        assert Counter(b for cache in caches for b in cache.blocks) == Counter(dict(enumerate(blocks.ref_counts)))
        pinned = Counter(block for cache in self.caches.pinned.values() for block in cache.blocks)
        assert (pinned, blocks.num_unpinned) == (
            Counter(dict(enumerate(blocks.pin_counts))),
            self.num_blocks - len(pinned),
        )
        assert sorted(blocks.free_blocks) == [block for block, users in enumerate(blocks.ref_counts) if not users]
        assert all(len(cache.token_ids) <= 16 * len(cache.blocks) for cache in caches)
        if (group := self._runner.group).pools:
            assert set(group.held) <= set(caches)
            holders = Counter(row for held in group.held.values() for row in held.values())
            assert holders == Counter(dict(enumerate(group._ref_counts)))
            assert sorted([*holders, *group.free_rows]) == list(range(1, group.num_rows))
        return is_busy


@dataclass
class Actor:
    """Acts on one session, and keeps its own account of what the session should hold."""

    parts: SessionServices
    engine: WatchedEngine
    key: SessionKey
    others: dict
    system_prompt: str = ""
    messages: list = field(default_factory=list)

    @property
    def sessions(self):
        return self.parts.manager

    async def act(self, name, *arguments):
        try:
            await getattr(self, name)(*arguments)
            self.engine.seen[name] += 1
        except RequestError as error:
            if error.reason is not Reason.KV_BUDGET_EXCEEDED:
                raise
        assert await self.stored() == (self.system_prompt, self.messages)

    async def stored(self):
        messages, _ = await self.parts.catalog.list_messages(self.key, 1000, "")
        return (await self.sessions.get(self.key)).setup.system_prompt, messages

    async def generate(self, text, max_tokens, stop, cancel_after=None, on_token=None, service=None, **request):
        given, tokens = request.pop("messages", (Message(Role.USER, text),)), []
        options = Settings(**letters_only(max_tokens, temperature=1, seed=max_tokens, stop=stop and (stop,)))

        async def send(token):
            if len(tokens) == cancel_after:
                raise ConnectionResetError
            tokens.append(token)
            if on_token:
                await on_token()

        request = TurnRequest(given, options, **request)
        finish = await (service or self.parts.turns).generate(self.key, request, "", "", send)
        messages = [*self.messages[: request.keep_message_count], *given]
        start = messages.pop().text if request.continue_reply else ""
        shown = [*messages[:-1], Message(Role.USER, f"{request.context}\n\n{text}")] if request.context else messages
        prompt = [*self.render(shown), *start.encode()]
        assert any(list(fed) == prompt for fed, _ in self.engine.logits)
        self.engine.seen[finish.cache_source] += 1
        self.messages = [*messages, Message(Role.ASSISTANT, start + "".join(token.text for token in tokens))]
        return finish

    async def with_context(self, context):
        await self.generate("Why?", 6, None, context=context)

    async def detach(self, text):
        await self.generate(text, 7, None, service=self.parts.detached)

    async def edit(self, text, share):
        await self.generate(text, 8, None, keep_message_count=round(share * len(self.messages)))

    async def go_on(self, start):
        is_answered = self.messages and self.messages[-1].role is Role.ASSISTANT
        given = (
            () if start is None and is_answered else (Message(Role.USER, "So?"), Message(Role.ASSISTANT, start or ""))
        )
        await self.generate("", 9, None, messages=given, continue_reply=True)

    async def warm(self, waits):
        await self.sessions.warm(self.key)
        if waits and (task := self.sessions._leases.yielding.get(self.key)):
            await task

    async def keep_history(self, system_prompt):
        await self.sessions.update(self.key, Update(Settings(), [], system_prompt, keep_history=True), "")
        self.system_prompt = system_prompt

    async def purge(self, system_prompt):
        """Deletes the session by label, while it is being warmed."""
        await self.sessions.update(self.key, Update(Settings(), [], labels={"id": self.key.id}), "")
        await self.sessions.warm(self.key)
        assert await self.parts.catalog.delete_labelled(self.key.tenant, {"id": self.key.id}) == 1
        await self.sessions.create(self.key, Setup(system_prompt), ())
        self.system_prompt, self.messages = system_prompt, []

    async def stop(self, text):
        await self.generate(text, 40, None, on_token=lambda: self.parts.turns.cancel(self.key, ""))

    async def rewind(self, share):
        await self.sessions.rewind(self.key, count := round(share * len(self.messages)), "")
        del self.messages[count:]

    async def fork(self, parent, share):
        """Becomes a fork of another, which may be in the middle of a turn."""
        count = share and round(share * len(self.others[parent].messages))
        try:
            fork = await self.sessions.fork(self.others[parent].key, "", count if count is None else int(count))
        except RequestError as error:  # the parent was deleted or cut meanwhile
            assert error.reason in (Reason.SESSION_NOT_FOUND, Reason.INVALID_FIELD)  # noqa: PT017
            return
        old, self.key = self.key, fork.key
        await self.sessions.delete(old, "")
        self.system_prompt, self.messages = await self.stored()

    async def reimport(self, include_cache):
        pieces = []

        async def send(piece):
            pieces.append(piece)

        await self.parts.transfer.export(self.key, include_cache, send)
        await self.sessions.delete(self.key, "")

        async def chunks():
            for piece in pieces:
                yield piece

        _, num_cached, miss = await self.parts.transfer.import_(self.key, chunks())
        assert miss is None
        self.engine.seen["imported cache"] += num_cached > 0

    async def cancel(self, text, after):
        with suppress(ConnectionResetError):
            finish = await self.generate(text, 40, None, cancel_after=after)
            assert finish.reason == "context_full"  # the budget ended it before its reader went

    async def append(self, text):
        await self.sessions.append(self.key, (Message(Role.TOOL, text),), "")
        self.messages.append(Message(Role.TOOL, text))

    async def clear(self, everything):
        await self.sessions.clear(self.key, everything, "")
        self.system_prompt, self.messages = "" if everything else self.system_prompt, []

    async def update(self, system_prompt):
        await self.sessions.update(self.key, Update(Settings(top_k=20), ["top_k"], system_prompt), "")
        if system_prompt is not None:
            self.system_prompt, self.messages = system_prompt, []

    async def recreate(self, system_prompt):
        await self.sessions.delete(self.key, "")
        await self.sessions.create(self.key, Setup(system_prompt), ())
        self.system_prompt, self.messages = system_prompt, []

    def render(self, messages):
        ids = []
        for message in ([Message(Role.SYSTEM, self.system_prompt)] if self.system_prompt else []) + messages:
            ids += [IM_START, *f"{message.role}\n{message.text}".encode(), IM_END, 10]
        return [*ids, IM_START, *b"assistant\n"]


async def play(history, model, chat_model, engine):
    async def rounds(models):
        async with open_sessions(models, SqliteStore(None), 60, lambda *_: nullcontext()) as parts:
            actors = {}
            actors |= {name: Actor(parts, engine, SessionKey("tenant", name), actors) for name in "wxyz"}
            for actor in actors.values():
                await parts.manager.create(actor.key, Setup(), ())
            for actions in history:
                await asyncio.gather(*(actors[name].act(*action) for name, action in actions.items()))
            for actor in actors.values():
                await parts.manager.delete(actor.key, "")

    async with linked(engine, model, chat_model, Limits()) as models:
        playing = asyncio.create_task(rounds(models))
        await asyncio.wait([playing, models.engines[0].ended], timeout=60, return_when=asyncio.FIRST_COMPLETED)
    playing.result()


# Each of the others has the caches of one of these, and gets fewer cases.
KINDS_OF_CACHE = ("llama", "lfm2", "qwen3_5", "gemma4")
MARKS = {(name, "paged"): pytest.mark.integration for name in KINDS_OF_CACHE}
MARKS |= {("llama", "paged"): (), ("llama", "dense"): pytest.mark.integration}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(name, layout, marks=MARKS.get((name, layout), pytest.mark.full))
        for name in FAMILIES
        for layout in ("paged", "dense")
    ],
)
def test_a_compiled_model(families, data_dir, family, layout):
    share = 0.5 if family in KINDS_OF_CACHE[:2] else 0.25 if family in KINDS_OF_CACHE else 0.05
    model, kv_tokens = compile_model(families[family], data_dir), 288
    if model.shape.state_size:  # room for two short conversations, which must also own their states
        kv_tokens = {"paged": 320, "dense": 640 if model.shape.matrix_state_size else 480}[layout]
    if family in ("nemotron_h", "granite with mamba"):  # whose states are four times as large
        kv_tokens = {"paged": 1056, "dense": 960}[layout]
    check_warm_equals_cold(model, families[family], layout, share, kv_tokens)


@pytest.mark.parametrize("exporter", [pytest.param("genai", marks=pytest.mark.full), "optimum"])
def test_an_export(exports, data_dir, exporter):
    check_warm_equals_cold(open_export(exports(exporter), data_dir), exports(exporter), "dense", 0.25, 288)


def check_warm_equals_cold(model, folder, layout, share, kv_tokens):
    """Runs a `share` of the usual number of cases, which is bounded here since each takes half a second."""
    chat_model, cold_runner, seen = ChatModel(folder, model.shape), runner_for(model, "dense"), Counter()
    long, short, common = ("generate", "a", 90, None), ("generate", "b", 5, None), ("update", "Be brief. " * 8)
    # Two prompts this long fit at first, and then outgrow the pool.
    crowding = min(kv_tokens // 2 - 60, 200 if layout == "dense" else kv_tokens)
    # Each pushes another off the device, whatever the timing.
    in_turn = [{name: ("generate", name * length, 2, None)} for length in (kv_tokens // 4, 1) for name in "wxyz"]
    rarer = [("stop", ""), ("rewind", 0.5), ("reimport", True), ("cancel", "", 1), ("append", ""), ("recreate", "")]
    newer = [
        ("with_context", "ab"),
        ("go_on", None),
        ("edit", "a", 0.5),
        ("keep_history", "b"),
        ("warm", True),
        ("detach", ""),
        ("purge", ""),
    ]

    @settings(max_examples=int(share * min(settings().max_examples, 400)))
    @given(histories, st.sampled_from([0, 0.5, 9]))
    @example([dict.fromkeys("wxyz", action) for action in [long, long, ("clear", True)]] * 2, 0)
    @example([dict.fromkeys("wxyz", action) for action in [long, long, ("clear", True)]] * 2, 9)
    @example([dict.fromkeys("wxyz", action) for action in [common, short, ("fork", "w", None), short]] * 2, 0.5)
    @example([dict.fromkeys("wxyz", action) for rare in rarer for action in (short, rare)], 0.5)
    @example(
        [{name: ("generate", name * crowding, 90, None) for name in "wxyz"}, dict.fromkeys("wxyz", ("clear", True))]
        * 4,
        9,
    )
    @example([dict.fromkeys("wxyz", action) for action in newer], 0.5)
    @example([{"w": ("generate", "a", 1, None)}] * 6, 0)
    @example(in_turn, 0)
    @example(in_turn, 9)
    def check(history, host_share):
        runner = runner_for(model, layout, kv_tokens=kv_tokens)
        pool_bytes = runner.budget_bytes if runner.group.pools else runner.num_blocks * runner.saved_block_bytes
        pool_bytes *= 2 if model.shape.matrix_state_size else 1  # a snapshot is mostly its states
        with tempfile.TemporaryDirectory() as disk:
            files = DiskTier(CacheFolder(Path(disk), 2 * pool_bytes, SnapshotFormat.of(runner)))
            tiers = Tiers(host := HostTier(int(host_share * pool_bytes), files), files)
            engine = WatchedEngine(runner, chat_model.num_token_ids, tiers, seen)
            asyncio.run(play(history, model, chat_model, engine))
        assert (len(engine.caches.blocks.free_blocks), host.size, files.size) == (engine.num_blocks, 0, 0)
        for token_ids, logits in engine.logits:
            np.testing.assert_allclose(logits, cold_logits(token_ids)[: len(logits)], atol=1e-4)
        seen["logits"] += len(engine.logits)

    @functools.cache
    def cold_logits(token_ids):
        return logits_after_chunks(cold_runner, list(token_ids), [len(token_ids)])[0]

    with mock.patch.object(transfers, "_SLICE_BYTES", 1):  # a block at a time, as a real model's would go
        check()
    assert seen["logits"] > 100
    actions = ["generate", "cancel", "stop", "append", "clear", "update", "recreate", "rewind", "fork", "reimport"]
    actions += [name for name, *_ in newer]
    assert all(
        seen[kind] >= 4
        for kind in [*actions, *(set(CacheSource) - {CacheSource.REMOTE}), "preempted", "imported cache"]
    ), str(seen)

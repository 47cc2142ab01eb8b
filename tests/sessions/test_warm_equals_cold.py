"""Whatever happens to sessions in a small pool, every logit is that of a cold run and no block is lost."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.exports import open_export
from tests.support.logits import compile_model, logits_after_chunks, runner_for
from tests.support.models import FAMILIES, IM_END, IM_START, letters_only
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import Reason, RequestError
from warmturn_server.sessions.chat_model import ChatModel
from warmturn_server.sessions.generator import Generator
from warmturn_server.sessions.limits import Limits
from warmturn_server.sessions.manager import SessionManager, Update
from warmturn_server.sessions.session import SessionKey, TurnRequest
from warmturn_server.sessions.settings import Settings
from warmturn_server.text.messages import Message, Role

texts = st.text("ab é", max_size=30)
actions = st.one_of(
    st.tuples(st.just("generate"), texts, st.integers(1, 40), st.sampled_from([None, "e"])),
    st.tuples(st.just("generate"), texts, st.integers(60, 90), st.none()),  # two of these crowd the pool
    st.tuples(st.just("cancel"), texts, st.integers(0, 5)),
    st.tuples(st.just("append"), texts),
    st.tuples(st.just("clear"), st.booleans()),
    st.tuples(st.just("update"), st.none() | texts),
    st.tuples(st.just("recreate"), texts),
)
# The sessions of a round act at the same time.
histories = st.lists(st.dictionaries(st.sampled_from("wxyz"), actions, min_size=2), min_size=4, max_size=12)


class WatchedEngine(Engine):
    """Records every logit, and audits the blocks after every step."""

    def __init__(self, runner, num_token_ids, seen):
        super().__init__(runner, BatchLimits(prefill_chunk=24), num_token_ids)
        self.num_blocks, self.seen, self.logits = runner.num_blocks, seen, []

    def _generate(self, job, logits):
        self.logits.append((list(job.token_ids), logits.copy()))
        super()._generate(job, logits)

    def step(self):
        running = set(self.scheduler.running)
        super().step()
        self.seen["preempted"] += len(running & set(self.scheduler.waiting))
        caches = [*self.caches.pinned.values(), *self.caches.idle.values()]
        owned = [block for cache in caches for block in cache.blocks]
        assert sorted(owned + self.caches.free_blocks) == list(range(self.num_blocks))
        assert all(len(cache.token_ids) <= 16 * len(cache.blocks) for cache in caches)
        if states := self._runner._states:
            assert set(states.held) <= set(caches)
            assert all(len(held) < len(cache.blocks) // 2 for cache, held in states.held.items())
            slots = [slot for held in states.held.values() for slot in held.values()]
            assert sorted(slots + states.free_slots) == list(range(1, states.num_slots))


@dataclass
class Actor:
    """Acts on one session, and keeps its own account of what the session should hold."""

    sessions: SessionManager
    engine: WatchedEngine
    key: SessionKey
    system_prompt: str = ""
    messages: list = field(default_factory=list)
    last_prompt_length: int = 0

    async def act(self, name, *arguments):
        try:
            await getattr(self, name)(*arguments)
            self.engine.seen[name] += 1
        except RequestError as error:
            if error.reason is not Reason.KV_BUDGET_EXCEEDED:
                raise
        session = self.sessions.get(self.key)
        assert (session.system_prompt, list(session.messages)) == (self.system_prompt, self.messages)

    async def generate(self, text, max_tokens, stop, cancel_after=None):
        question, tokens = Message(Role.USER, text), []
        options = Settings(**letters_only(max_tokens, temperature=1, seed=max_tokens, stop=stop and (stop,)))

        async def send(token):
            if len(tokens) == cancel_after:
                raise ConnectionResetError
            tokens.append(token)

        finish = await self.sessions.generate(self.key, TurnRequest((question,), options), "", "", send)
        prompt = self.render([*self.messages, question])
        assert any(fed == prompt for fed, _ in self.engine.logits)
        if self.last_prompt_length:
            self.engine.seen["warm" if finish.cached_token_count >= self.last_prompt_length else "evicted"] += 1
        self.messages += [question, Message(Role.ASSISTANT, "".join(token.text for token in tokens))]
        self.last_prompt_length = len(prompt)

    async def cancel(self, text, after):
        with pytest.raises(ConnectionResetError):
            await self.generate(text, 40, None, cancel_after=after)

    async def append(self, text):
        await self.sessions.append(self.key, (Message(Role.TOOL, text),), "")
        self.messages.append(Message(Role.TOOL, text))

    async def clear(self, everything):
        await self.sessions.clear(self.key, everything, "")
        self.system_prompt, self.messages = "" if everything else self.system_prompt, []
        self.last_prompt_length = 0

    async def update(self, system_prompt):
        await self.sessions.update(self.key, Update(Settings(top_k=20), ["top_k"], system_prompt), "")
        if system_prompt is not None:
            self.system_prompt, self.messages, self.last_prompt_length = system_prompt, [], 0

    async def recreate(self, system_prompt):
        await self.sessions.delete(self.key, "")
        await self.sessions.create(self.key, system_prompt, Settings(), ())
        self.system_prompt, self.messages, self.last_prompt_length = system_prompt, [], 0

    def render(self, messages):
        ids = []
        for message in ([Message(Role.SYSTEM, self.system_prompt)] if self.system_prompt else []) + messages:
            ids += [IM_START, *f"{message.role}\n{message.text}".encode(), IM_END, 10]
        return [*ids, IM_START, *b"assistant\n"]


async def play(history, chat_model, engine):
    thread = EngineThread(engine)
    sessions = SessionManager(Generator(chat_model, thread, Limits()))
    actors = {name: Actor(sessions, engine, SessionKey("tenant", name)) for name in "wxyz"}

    async def rounds():
        for actor in actors.values():
            await sessions.create(actor.key, "", Settings(), ())
        for actions in history:
            await asyncio.gather(*(actors[name].act(*action) for name, action in actions.items()))
        for actor in actors.values():
            await sessions.delete(actor.key, "")

    playing = asyncio.create_task(rounds())
    await asyncio.wait([playing, thread.ended], timeout=60, return_when=asyncio.FIRST_COMPLETED)
    await thread.stop()
    playing.result()


# The others have Llama's kind of cache, and get fewer cases.
KINDS_OF_CACHE = ("llama", "lfm2")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "paged") for family in FAMILIES),
        *(pytest.param(name, "dense", marks=() if name in KINDS_OF_CACHE else pytest.mark.full) for name in FAMILIES),
    ],
)
def test_a_compiled_model(families, data_dir, family, layout):
    share = 0.5 if family in KINDS_OF_CACHE else 0.25
    # Room for two short conversations, which for LFM2 must also own their states.
    kv_tokens = {"paged": 416, "dense": 768}[layout] if family == "lfm2" else 288
    check_warm_equals_cold(compile_model(families[family], data_dir), families[family], layout, share, kv_tokens)


@pytest.mark.parametrize("exporter", [pytest.param("genai", marks=pytest.mark.full), "optimum"])
def test_an_export(exports, data_dir, exporter):
    check_warm_equals_cold(open_export(exports(exporter), data_dir), exports(exporter), "dense", 0.25, 288)


def check_warm_equals_cold(model, folder, layout, share, kv_tokens):
    """Runs a `share` of the usual number of cases, which is bounded here since each takes half a second."""
    chat_model, cold_runner, seen = ChatModel(folder, model.shape), runner_for(model, "dense"), Counter()

    @settings(max_examples=int(share * min(settings().max_examples, 400)))
    @given(histories)
    @example([dict.fromkeys("wxyz", action) for action in [("generate", "a", 90, None)] * 2 + [("clear", True)]] * 3)
    @example([{"w": ("generate", "a", 1, None)}] * 6)
    def check(history):
        engine = WatchedEngine(runner_for(model, layout, kv_tokens=kv_tokens), chat_model.num_token_ids, seen)
        asyncio.run(play(history, chat_model, engine))
        assert len(engine.caches.free_blocks) == engine.num_blocks
        for token_ids, logits in engine.logits:
            np.testing.assert_allclose(
                logits, logits_after_chunks(cold_runner, token_ids, [len(token_ids)])[0], atol=1e-4
            )

    check()
    exercised = ("warm", "evicted", "preempted", "generate", "cancel", "append", "clear", "update", "recreate")
    assert all(seen[kind] >= 5 for kind in exercised), seen

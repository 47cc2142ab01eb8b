"""How often a turn waits for the store."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

from tests.support.linked_engine import linked
from tests.support.logits import compile_model, runner_for
from tests.support.models import NUM_TOKENS
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import discard
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.settings import Settings
from warmturn_server.sessions.services import open_sessions
from warmturn_server.sessions.session import Setup, TurnRequest
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.sessions.store.sqlite import SqliteStore
from warmturn_server.text.messages import Message, Role

POLLS = {"expire", "removed_since", "purge", "missing", "abandoned_turns", "stopping"}  # for all sessions together


def test_a_turn_takes_two_calls_and_a_delete_forgets_its_tokens(tiny_model, data_dir):
    model, key = compile_model(tiny_model, data_dir), SessionKey("tenant", "s")
    store = Mock(wraps=SqliteStore(None), max_threads=1)
    request = TurnRequest((Message(Role.USER, "Hi"),), Settings(max_tokens=2))

    async def scenario():
        chat_model = ChatModel(tiny_model, model.shape)
        engine, limits = (
            Engine(runner_for(model), BatchLimits(), NUM_TOKENS),
            Limits(max_stored_bytes_of=lambda _: 10**6),
        )
        async with (
            linked(engine, model, chat_model, limits) as models,
            open_sessions(models, store, 60, lambda *_: nullcontext()) as parts,
        ):
            await parts.manager.create(key, Setup(), ())
            store.reset_mock()
            finishes = [await parts.turns.generate(key, request, name, "", discard) for name in "abc"]
            assert [name for name, *_ in store.method_calls if name not in POLLS] == ["acquire", "commit"] * 3
            assert finishes[0].prompt_token_count < finishes[1].prompt_token_count < finishes[2].prompt_token_count
            long = replace(request, messages=(Message(Role.USER, "a" * 2000),))
            await parts.turns.generate(key, long, "", "", discard)
            assert chat_model.token_cache.owners()
            await parts.manager.delete(key, "")
            await parts.sweeper.sweep()
            assert not chat_model.token_cache.owners()

    asyncio.run(scenario())

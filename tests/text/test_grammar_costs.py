"""What one tenant's grammar may cost the server."""

import asyncio
import json

import pytest

from tests.support.heavy import costly_schema
from warmturn_server.errors import RequestError
from warmturn_server.text.grammar import compiler, sandbox
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.util.fair_pool import current_tenant


def grammar(kind, value):
    built = Grammar({}, kind)
    built.rule(getattr(built, kind)(value, kind), name="start")
    return built


@pytest.fixture
def grammars():
    return compiler.GrammarChecker()


@pytest.fixture
def matchers(smol):
    return compiler.MatcherFactory(smol, frozenset([2]), len(smol.vocabulary.token_bytes))


def test_the_masks_after_a_draft_are_those_of_its_tokens_and_move_nothing(smol, matchers):
    async def check():
        matcher = await matchers.open(grammar("regex", "[0-9]a[0-9]b"), is_quick=True)
        first, draft = matcher.forbidden().result().tolist(), [smol.encode([text])[0] for text in "1a2b3"]
        assert len(matcher.forbidden_after([draft[0], draft[0], draft[2]]).result()) == 1
        masks = matcher.forbidden_after(draft).result()
        assert (len(masks), matcher.forbidden().result().tolist()) == (3, first)
        for token_id, mask in zip(draft, masks, strict=False):
            matcher.advance(token_id)
            assert (matcher.forbidden().result() == mask).all()

    asyncio.run(check())


@pytest.mark.parametrize(
    ("kind", "value"), [("regex", "(1{300}){300}"), ("choices", ["lorem ipsum " * 1000])], ids=["regex", "choice"]
)
def test_forced_text_costs_the_same_for_each_token_however_long_it_is(smol, matchers, monkeypatch, kind, value):
    tokenized, encode = [], smol.encode_continuation
    monkeypatch.setattr(smol, "encode_continuation", lambda text: tokenized.append(len(text)) or encode(text))

    async def reply():
        token_ids = []
        matcher = await matchers.open(grammar(kind, value), is_quick=True)
        for _ in range(40):
            token_ids.append(int(matcher.forbidden().result().argmin()))
            matcher.advance(token_ids[-1])
        return token_ids

    text = smol.decode(asyncio.run(reply()))
    assert ("1" * 100 if kind == "regex" else value[0]).startswith(text)
    assert len(text) >= 40
    assert 0 < sum(tokenized) <= 41 * 512


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("regex", "1{100000}", "1" * 100),
        ("choices", ["lorem ipsum " * 20_000], "lorem ipsum " * 20),
        ("schema", {"type": "array", "items": {"const": 1}, "minItems": 50_000}, "[" + "1, " * 20 + "1"),
    ],
    ids=["regex", "choice", "schema"],
)
def test_long_forced_text_takes_little_memory_and_is_never_tokenized(
    smol, grammars, matchers, monkeypatch, kind, value, text
):
    token_ids = smol.encode_continuation(text)
    monkeypatch.setattr(smol, "encode_continuation", pytest.fail)

    async def follow():
        assert (await grammars.check(grammar(kind, value))).num_bytes < 16 << 20
        matcher = await matchers.open(grammar(kind, value), is_quick=True)
        for token_id in token_ids:
            forbidden = matcher.forbidden().result()
            assert not forbidden[token_id]
            assert all(smol.decode([i]) in text for i in (~forbidden).nonzero()[0].tolist())
            matcher.advance(token_id)

    asyncio.run(follow())


def test_a_costly_schema_is_tried_once_and_holds_up_no_other_tenant(grammars, monkeypatch):
    trials, run_trial = [], sandbox._run
    monkeypatch.setattr(sandbox, "_run", lambda *given: trials.append(given[1]) or run_trial(*given))

    async def check(tenant, schema):
        current_tenant.set(tenant)
        return await grammars.check(grammar("schema", json.loads(schema)))

    async def main():
        copies = [asyncio.create_task(check("a", costly_schema())) for _ in range(4)]
        others = [asyncio.create_task(check("a", costly_schema(salt))) for salt in range(1, 5)]
        await asyncio.create_task(check("b", '{"type": "integer"}'))
        assert not any(task.done() for task in copies + others)
        for task in reversed(others):
            task.cancel()
        await asyncio.wait(others)
        for call in [*copies, check("a", costly_schema())]:
            with pytest.raises(RequestError, match="too complex"):
                await call

    asyncio.run(main())
    assert sum(b"k0_0_" in source for source in trials) == 1
    assert len(trials) <= 3  # the cancelled ones that were still queued never ran

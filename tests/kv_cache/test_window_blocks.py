"""Sliding windows free their old blocks. And the pools of windows and states never run out, however small."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.engine.test_engine import Caller, finish, prompt
from tests.support.logits import compile_model, lookup, reference_logits, runner_for
from tests.support.models import NUM_TOKENS
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.request import Request
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache
from warmturn_server.runtime.prompt import Prompt

WINDOW = 21


@pytest.fixture
def model(families, data_dir):
    return compile_model(families["gemma3"], data_dir)


def test_a_sequence_outgrows_what_the_budget_would_hold_without_freeing(model):
    engine = Engine(runner := runner_for(model, kv_tokens=2000), BatchLimits(prefill_chunk=4096), NUM_TOKENS)
    caller = finish(engine, Caller(engine, "a", prompt(0, 3600), 30))
    assert (caller.error, len(caller.generated)) == (None, 30)
    assert len(runner.group.held[engine.caches.idle["a"]]) <= 3
    assert runner.budget_bytes <= 2000 * model.bytes_per_token(runner.kv_type)
    assert engine.caches.used_bytes < 0.35 * 3630 * model.bytes_per_token(runner.kv_type)  # one layer of three


@pytest.mark.integration
def test_a_cut_goes_back_to_the_nearest_whole_window(model, families):
    runner, tokens = runner_for(model), prompt(0, 300)
    expected = reference_logits(families["gemma3"], tokens)
    cache = SequenceCache(blocks=list(range(runner.blocks_for(300))), checkpoint_positions=(10, 150))

    def run_up_to(length):
        scheduled = ScheduledTokens(cache, tokens[len(cache.token_ids) : length], num_rows=1)
        np.testing.assert_allclose(runner.run([scheduled])[0][0], expected[length - 1], atol=1e-4)
        cache.token_ids += scheduled.token_ids

    for length, resumed in [(299, 299), (292, 292), (291, 160), (150, 150), (148, 148), (147, 16), (3, 3)]:
        run_up_to(300)
        runner.truncate(cache, 300)
        runner.truncate(cache, length)
        assert len(cache.token_ids) == resumed
    run_up_to(4)


@given(st.sets(st.integers(0, 12)), st.integers(0, 200))
def test_what_can_be_resumed(families, data_dir, blocks, length):
    group = runner_for(compile_model(families["gemma3"], data_dir), kv_tokens=64).group
    whole = [end for end in range(length + 1) if {at // 16 for at in range(max(0, end + 1 - WINDOW), end)} <= blocks]
    assert group.resumable({16 * block + 1 for block in blocks}, length) == whole[-1]


def test_a_snapshot_holds_no_token_that_was_cut(model):
    engine = Engine(runner := runner_for(model), BatchLimits(), NUM_TOKENS)
    snapshots = []
    for key, tail in enumerate([[1] * 2, [2] * 2]):
        finish(engine, Caller(engine, key, prompt(0, 38) + tail, 0))
        engine.caches.trim(key, Prompt(prompt(0, 38)))
        snapshots.append(snapshot := Snapshot((cache := engine.caches.idle[key]).prompt))
        snapshot.read_from(runner, cache, range(len(cache.blocks)))
    assert 33 in snapshots[0].states
    np.testing.assert_equal(snapshots[0].states, snapshots[1].states)


def test_blocks_that_a_step_has_outdated_count_until_they_are_freed(model):
    engine = Engine(runner := runner_for(model, kv_tokens=1000), BatchLimits(), NUM_TOKENS)
    Caller(engine, "a", prompt(0, 256), 9)
    engine.step()
    assert len(runner.group.held[engine.caches.pinned["a"]]) == 16
    newcomer = Request(prompt(1, 16 * (len(runner.group.free_rows) + 1)), CacheQuery("b"))
    assert not engine.caches.has_room(newcomer)
    engine.step()
    assert engine.caches.has_room(newcomer)


turns = st.tuples(st.integers(0, 2), st.integers(1, 500), st.integers(1, 40), st.lists(st.integers(0, 500), max_size=4))


@pytest.mark.parametrize(("family", "kv_tokens"), [("gemma3", 1600), ("qwen3_5", 1200), ("lfm2", 1000)])
def test_requests_wait_or_evict_when_a_group_is_short(families, data_dir, family, kv_tokens):
    model, seen = compile_model(families[family], data_dir), set()
    roomy = Engine(runner_for(model, kv_tokens=16_000), BatchLimits(), NUM_TOKENS)

    @settings(max_examples=settings().max_examples // 10 + 5)
    @given(st.lists(st.lists(turns, min_size=6, max_size=6), min_size=2, max_size=3))
    def check(rounds):
        runner = runner_for(model, kv_tokens=kv_tokens)
        engine, group = (
            Engine(runner, BatchLimits(max_draft=2), NUM_TOKENS, Tiers(HostTier(1 << 26)), lookup(2)),
            runner.group,
        )
        group.evict = lambda evict=group.evict: seen.add("evicted") or evict()
        for number, requests in enumerate(rounds):
            callers = []
            for key, (text, length, max_tokens, checkpoints) in enumerate(requests, 6 * (number // 2)):
                callers.append(Caller(engine, key, prompt(text, length), max_tokens))
                callers[-1].request.cache_query = CacheQuery(key, "shared", None, [at % length for at in checkpoints])
            finish(engine, *callers)
            for caller, (text, length, max_tokens, _) in zip(callers, requests, strict=True):
                alone = finish(roomy, Caller(roomy, object(), prompt(text, length), max_tokens))
                assert (caller.error, caller.generated) == (None, alone.generated)
        for key in range(18):
            engine.caches.trim(key, Prompt())
        assert engine.caches.used_bytes == 0

    crowded = [(key, 200 + key, 30, [30 + key, 90 + key, 150 + key, 170]) for key in range(6)]
    small = [[(6 * number + key, 40, 5, [7, 17, 27, 37]) for key in range(6)] for number in range(6)]
    example(small)(example([crowded, crowded[::-1], crowded])(check))()
    assert seen

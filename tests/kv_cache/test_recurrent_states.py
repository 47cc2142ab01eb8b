"""The states of LFM2's convolutions and Qwen3.5's delta nets: right after any cut, and saved where sessions return."""

import numpy as np
import pytest

from tests.engine.test_engine import Caller, finish, prompt
from tests.support.logits import compile_model, logits_after_chunks, reference_logits, runner_for
from tests.support.models import NUM_TOKENS, TEMPLATE, letters_only, write_family
from tests.support.server import Server
from warmturn import Message
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.errors import StartupError
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.runtime.batch import ScheduledTokens, SequenceCache

TOKENS = np.random.default_rng(0).integers(0, 256, 150).tolist()
# Like a template that drops old reasoning: a reply's prompt ends in words that the history lacks.
REWRITING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nLet me think.{% endif %}"
)


@pytest.fixture(params=["paged", "dense"])
def runner(request, families, data_dir):
    return runner_for(compile_model(families["lfm2"], data_dir), request.param)


@pytest.fixture(scope="module")
def expected(families):
    return reference_logits(families["lfm2"], TOKENS)


@pytest.fixture(scope="module", params=["paged", "dense"])
def client(request, families, data_dir):
    with Server(families["lfm2"], data_dir, "--precision", "fp32", "--kv-cache", request.param) as server:
        yield server.client


def run_up_to(runner, cache, length):
    scheduled = ScheduledTokens(cache, TOKENS[len(cache.token_ids) : length], num_rows=1)
    logits = runner.run([scheduled])[0][0]
    cache.token_ids += scheduled.token_ids
    return logits


@pytest.mark.integration
@pytest.mark.parametrize("chunks", [[7], [3, 4], [1] * 7])
def test_seven_tokens_in_any_chunks(runner, expected, chunks):
    np.testing.assert_allclose(logits_after_chunks(runner, TOKENS, chunks)[-1], expected[6], atol=1e-4)


@pytest.mark.integration
def test_a_cut_goes_back_to_the_nearest_state(runner, expected):
    cache = SequenceCache(blocks=list(range(runner.blocks_for(150))), checkpoint_positions=(1, 90))
    run_up_to(runner, cache, 150)
    for length, resumed in [(150, 150), (149, 128), (127, 90), (90, 90), (89, 64), (63, 1), (0, 0)]:
        runner.truncate(cache, length)
        assert cache.token_ids == TOKENS[:resumed]
        if resumed < 150:
            np.testing.assert_allclose(run_up_to(runner, cache, resumed + 1), expected[resumed], atol=1e-4)
            np.testing.assert_allclose(run_up_to(runner, cache, 150), expected[149], atol=1e-4)


@pytest.mark.integration
def test_a_step_that_was_not_accepted_leaves_the_state(runner, expected):
    cache = SequenceCache(blocks=list(range(runner.blocks_for(150))))
    run_up_to(runner, cache, 10)
    for _ in range(100):
        runner.run([ScheduledTokens(cache, [9] * 60, num_rows=1)])
    np.testing.assert_allclose(run_up_to(runner, cache, 11), expected[10], atol=1e-4)


def test_a_budget_too_small_for_the_states_is_refused(families, data_dir):
    with pytest.raises(StartupError, match="less than this model's smallest cache"):
        runner_for(compile_model(families["lfm2"], data_dir), kv_tokens=40)


def usage(session, prompt, **settings):
    return session.generate(prompt, **{**letters_only(9), **settings}).result().finish.usage


@pytest.mark.parametrize("history", [[], [Message("user", "Earlier."), Message("assistant", "Yes.")]])
def test_a_clear_keeps_the_whole_system_prompt(client, history):
    session = client.create_session(system_prompt="Be brief.", messages=history)
    for _ in range(2):
        for turn in range(5):
            usage(session, f"Question {turn}")
        session.clear()
        assert usage(session, "Anew").cached_token_count == len("<system\nBe brief.>\n<user\n")


def test_turns_stay_warm_after_stops_cancels_and_random_bytes(client):
    session = client.create_session()
    last = usage(session, "Hi")
    for turn in range(9):
        if turn % 3 == 0:
            for attempt in range(3):
                with session.generate(f"Never mind {attempt}", **letters_only(3000)) as cancelled:
                    next(cancelled)
        settings = {"stop": "ab", "token_bias": {97: 50, 98: 50}, "temperature": 9} if turn % 2 else {"token_bias": {}}
        current = usage(session, "Go on", seed=turn, **settings)
        assert current.cached_token_count >= last.prompt_token_count
        last = current


def test_a_rewritten_turn_is_replayed_from_nearby(serve, tmp_path):
    folder = write_family(tmp_path / "model", "lfm2", template=REWRITING)
    client = serve("--precision", "fp32", model=folder).client
    session, last = client.create_session(), None
    for turn in range(5):
        history = list(session.messages())
        reply = session.generate("Tell me more. " * (turn + 9), **letters_only(9)).result()
        cold = client.create_session().generate(
            messages=[*history, Message("user", "Tell me more. " * (turn + 9))], **letters_only(9)
        )
        assert reply.ids == cold.result().ids
        if last:
            shared = last.prompt_token_count - len("Let me think.")
            assert shared - 64 < reply.finish.usage.cached_token_count <= shared + 1
        last = reply.finish.usage


def test_large_states_are_kept_only_where_a_session_may_return(families, data_dir):
    engine = Engine(runner := runner_for(compile_model(families["qwen3_5"], data_dir)), BatchLimits(), NUM_TOKENS)
    caller = Caller(engine, "a", prompt(0, 900), 20)
    caller.request.cache_query = CacheQuery("a", checkpoint_positions=(7, 333, 890, 900))
    finish(engine, caller)
    assert sorted(runner.group.held[engine.caches.idle["a"]]) == [7, 333, 890, 900, 919]
    assert runner.group.num_rows * runner.group.row_bytes == pytest.approx(runner.budget_bytes / 2, rel=0.02)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize(
    "template", [pytest.param(TEMPLATE, marks=pytest.mark.full), REWRITING], ids=["appending", "rewriting"]
)
def test_a_restart_and_a_rewind_recompute_only_the_last_turn(serve, tmp_path, family, template):
    options = "--precision", "fp32", "--kv-dir", tmp_path / "kv", "--store", f"sqlite:{tmp_path / 'sessions.db'}"
    server = serve(*options, model=(folder := write_family(tmp_path / "model", family, template=template)))
    session = server.client.create_session(session_id="s", system_prompt="Be brief.")
    for turn in range(4):
        last = usage(session, f"Question {turn}. " * 20)
    server.stop()
    client = serve(*options, model=folder).client
    session = client.session("s")
    finished = session.generate("One more. " * 20, **letters_only(60)).result().finish
    assert finished.cache_source == "disk"
    assert finished.usage.cached_token_count >= last.prompt_token_count - len(">\n<assistant\nLet me think.")

    session.rewind(8)
    history = list(session.messages())
    reply = session.generate("No.", **letters_only(9)).result()
    counts = reply.finish.usage
    assert counts.prompt_token_count - counts.cached_token_count <= len(">\n<user\nNo.>\n<assistant\nLet me think.")
    cold = serve("--precision", "fp32", model=folder).client.create_session(messages=history, system_prompt="Be brief.")
    assert reply.ids == cold.generate("No.", **letters_only(9)).result().ids

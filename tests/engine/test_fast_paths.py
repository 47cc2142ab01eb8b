"""Speculation, pacing and the GPU runner change how a reply is computed, and never the reply."""

import threading
from concurrent.futures import Future
from functools import partial
from itertools import pairwise, product

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.test_engine import Caller, finish, prompt
from tests.support.cheap_drafts import COMMAND
from tests.support.logits import compile_model, lookup, runner_for
from tests.support.metrics import metric
from tests.support.models import NUM_TOKENS
from tests.support.programs import free_port
from tests.support.server import Server
from warmturn import Message
from warmturn_server.engine.draft_policy import StepPlan, StepTimes
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.pacing import PrefillBudget
from warmturn_server.engine.request import ScoringRequest
from warmturn_server.engine.sampling import Logprobs, logprobs_of
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.engine.speculation import LongestMatch
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import IN_FLIGHT, ScheduledTokens, SequenceCache, StepOutput
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.prompt import Prompt

FEW_TOKENS = {"token_bias": {97: 50, 98: 49}}  # so that a random model repeats itself, though not always


def replies(model, samplings, layout="paged", gpu_options=None, kv_tokens=4096, **limits):
    """Also gives the feeds of each step."""
    runner, steps = runner_for(model, layout, kv_tokens=kv_tokens, gpu_options=gpu_options), []
    runner.launch = lambda batch, launch=runner.launch: steps.append(batch) or launch(batch)
    engine = Engine(runner, BatchLimits(**limits), NUM_TOKENS, proposers=lookup(limits.get("max_draft", 0)))
    requests = [
        Caller(engine, n, prompt(n, 5 + 200 * n % 503), 40 + 9 * n, seed=n, **s) for n, s in enumerate(samplings)
    ]
    finish(engine, *requests)
    assert [request.error for request in requests] == [None] * len(requests)
    return [request.generated for request in requests], steps


@pytest.mark.parametrize(("layout", "kv_tokens"), [("paged", 4096), ("paged", 560), ("dense", 4096)])
def test_speculation_gives_the_same_greedy_and_sampled_tokens_in_fewer_steps(tiny_model, data_dir, layout, kv_tokens):
    model = compile_model(tiny_model, data_dir)
    samplings = [FEW_TOKENS, FEW_TOKENS | {"temperature": 1}, FEW_TOKENS | {"temperature": 2, "repeat_penalty": 1.01}]
    for group in ([samplings[0]], [samplings[1]], samplings):
        expected, plain_steps = replies(model, group, layout, kv_tokens=kv_tokens)
        actual, steps = replies(model, group, layout, kv_tokens=kv_tokens, max_draft=7)
        assert actual == expected
        assert len(steps) < len(plain_steps)
    assert sum(scheduled.num_rows for batch in steps for scheduled in batch) > sum(
        map(len, actual)
    )  # some draft tokens were wrong


def test_speculation_through_a_server_keeps_stops_grammars_and_warmth(serve, client, families):
    plain = serve("--precision", "fp32", "--speculate", 0).client

    def converse(server):
        session = server.create_session(temperature=1, seed=3, max_tokens=60, **FEW_TOKENS)
        turns = [
            session.generate("ab" * 9, **more).result() for more in ({}, {"stop": "aaaab"}, {"regex": "(aab){9}"}, {})
        ]
        return [(reply.ids, reply.finish.reason, reply.finish.usage) for reply in turns]

    assert converse(client) == converse(plain)
    at_the_edge = serve("--speculate", 7, model=families["gpt2"]).client.complete("a" * 1000, token_bias={97: 99})
    assert at_the_edge.result().text == "a" * 24


@pytest.mark.parametrize(
    ("family", "layout"),
    [*product(["lfm2", "gemma4"], ["paged", "dense"]), ("qwen3_5", "paged"), ("nemotron_h", "paged")],
)
def test_states_and_windows_go_back_to_the_last_accepted_token(families, data_dir, family, layout):
    model, samplings = compile_model(families[family], data_dir), [FEW_TOKENS | {"temperature": 1}] * 3
    actual, steps = replies(model, samplings, layout, max_draft=7)
    expected, plain_steps = replies(model, samplings, layout)
    assert actual == expected
    assert sum(scheduled.num_rows for batch in steps for scheduled in batch) > sum(map(len, actual))  # rejections

    def num_prompt_tokens(steps):
        return sum(len(own.token_ids) - own.num_draft_tokens - 1 for batch in steps for own in batch if own.token_ids)

    assert num_prompt_tokens(steps) <= num_prompt_tokens(plain_steps)
    assert len(steps) < len(plain_steps)


def test_an_operator_that_gives_only_the_last_state_gets_no_drafts(families, data_dir):
    _, steps = replies(compile_model(families["qwen3_5"], data_dir), [FEW_TOKENS], "dense", max_draft=7)
    assert {scheduled.num_draft_tokens for batch in steps for scheduled in batch} == {0}


def test_a_draft_follows_the_longest_match_or_the_prediction():
    match = LongestMatch(text := [1, 2, 3, 4, 5, 9, 3, 4, 6, 0, 1])
    assert (match.following(3), match.chance) == ([], 0)
    match.follow([*text, 2, 3, 4])
    assert match.following(3) == [5, 9, 3]
    assert LongestMatch([5, 7, 8, 7, 8]).following(5) == [7, 8, 7, 8, 7]
    assert LongestMatch([*range(9), 20], [20, 21, 22]).following(5) == [21, 22]


@given(st.lists(st.sampled_from([0, 1, 0xD800]), min_size=1, max_size=30), st.integers(1, 4))
def test_a_match_is_always_the_longest(token_ids, stride):
    match = LongestMatch(token_ids[:1])
    for end in range(1, len(token_ids) + 1, stride):
        match.follow(text := token_ids[:end])
        found = [
            (size, text[at]) for at in range(end) for size in range(2, at + 1) if text[at - size : at] == text[-size:]
        ]
        assert match.following(1) in ([[token] for size, token in found if size == max(found)[0]] or [[]])


def test_drafts_stop_where_rows_cost_as_much_as_steps(tiny_model, data_dir):
    def num_drafted(row_cost, num_replies):
        runner = runner_for(compile_model(tiny_model, data_dir))
        engine = Engine(runner, BatchLimits(max_draft=7), NUM_TOKENS, proposers=lookup(7, row_cost=row_cost))
        finish(engine, *(Caller(engine, n, prompt(n, 9), 60, token_bias={97: 99}) for n in range(num_replies)))
        return engine.stats.num_draft_tokens / num_replies

    assert num_drafted(0.1, 1) > 45
    assert num_drafted(1, 1) == num_drafted(0.6, 8) == 0


def test_rows_cost_more_once_steps_show_what_the_context_takes():
    times, batch = StepTimes([1, 2], [1, 1.01]), [ScheduledTokens(SequenceCache(Prompt([0] * 9000)), [0], 1)]
    assert times.plan(batch, 1) == StepPlan(0, 0, 0, 0)
    for _ in range(300):
        times.observe(batch, 6)
    assert (times.plan(batch, 1).seconds, times.plan(batch, 1).row_seconds) == pytest.approx((4, 1), rel=0.01)


def test_a_prediction_and_a_grammar_are_drafted_from_and_no_other_call_is(tiny_model, data_dir):
    address, http = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with Server(tiny_model, data_dir, "--metrics-listen", address, "--http-listen", http, command=COMMAND) as server:

        def num_accepted(call):
            before = metric(address, "accepted_draft_tokens_total")
            return call(), metric(address, "accepted_draft_tokens_total") - before

        letters = {"token_bias": dict.fromkeys(range(65, 91), 50), "temperature": 5, "seed": 1, "max_tokens": 40}
        ask = partial(server.client.chat, [Message("user", "Hi")], **letters)
        reply, count = num_accepted(lambda: ask().result().text)
        assert count < 4
        predicted, count = num_accepted(lambda: ask(prediction=reply[:20] + "??" + reply[20:]).result().text)
        assert (predicted, count > 25) == (reply, True)
        assert num_accepted(lambda: ask().result())[1] < 4
        forced, count = num_accepted(lambda: ask(regex="[AB]the quick brown fox[AB]").result().text)
        assert (forced[1:-1], count >= 17) == ("the quick brown fox", True)

        request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": 1}
        request |= {"logit_bias": letters["token_bias"], "temperature": 2}
        create = partial(openai.OpenAI(base_url=f"http://{http}/v1", api_key="-").chat.completions.create, **request)
        prediction = {"type": "content", "content": [{"type": "text", "text": create().choices[0].message.content}]}
        assert num_accepted(lambda: create(prediction=prediction))[1] > 25


def test_chunks_follow_the_costs_of_decoding_and_of_prompts():
    prefill_budget = PrefillBudget()
    assert (prefill_budget.chunk(256), prefill_budget.chunk(8)) == (16, 8)
    prefill_budget.observe(1, 0, 1 / 128)
    prefill_budget.observe(0, 256, 1 / 8)
    assert (prefill_budget.chunk(256), prefill_budget.chunk(64)) == (80, 64)
    for _ in range(50):
        prefill_budget.observe(1, 32, 1 / 128 + 1 / 32)
    assert prefill_budget.chunk(256) == 40


def test_a_chunk_is_paced_only_beside_a_reply(tiny_model, data_dir):
    engine = Engine(runner_for(compile_model(tiny_model, data_dir)), BatchLimits(paces_prefill=True), NUM_TOKENS)
    Caller(engine, "stream", prompt(0, 200), 9)
    Caller(engine, "long", prompt(1, 900))
    engine.step()
    engine.step()
    assert len(engine.caches.pinned["long"].token_ids) == 56 + 16


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "qwen3_5_moe", "gemma4"])
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}, {"runs_prompts_apart": True, "max_batch": 3}])
def test_the_gpu_runner_gives_the_same_tokens(families, data_dir, family, options):
    """On the CPU, which runs the same graphs and buffers as a GPU would, without capturing them."""
    model, hot = compile_model(families[family], data_dir), {"temperature": 9}
    samplings = [{}, *(hot | {"top_k": k, "top_p": 0.9} for k in (0, 5, 64, 65)), hot | {"min_p": 0.8}]
    samplings += [{"repeat_penalty": 2}, hot | FEW_TOKENS | {"repeat_penalty": 9, "repeat_window": 1}]
    samplings += [hot | {"top_logprobs": 1}, FEW_TOKENS | {"presence_penalty": 1, "frequency_penalty": 0.3}]
    expected = replies(model, samplings, kv_tokens=8192)[0]
    actual, steps = replies(model, samplings, gpu_options=GpuOptions(NUM_TOKENS, **options), kv_tokens=8192)
    assert actual == expected
    assert {scheduled.cache.key for batch in steps for scheduled in batch if scheduled.sampling} == set(range(10))
    assert {own.cache.key for batch in steps for own in batch if IN_FLIGHT in own.token_ids} == set(range(10))


def test_preemption_and_speculation_leave_the_gpu_runner_its_tokens(tiny_model, data_dir):
    model, options = compile_model(tiny_model, data_dir), GpuOptions(NUM_TOKENS, True, max_batch=2)
    samplings = [
        FEW_TOKENS | {"temperature": 2, "repeat_penalty": 1.01, "repeat_window": 5, "frequency_penalty": 0.1}
    ] * 6
    expected = replies(model, samplings)[0]
    assert replies(model, samplings, gpu_options=options, kv_tokens=640, max_batch=2, max_draft=3)[0] == expected


class ZeroAfterEachOddToken:
    """A constraint that comes and goes, as that of tool calls does. Every third mask takes longer than a step."""

    is_active = is_finished = False
    num_masks = 0

    def forbidden(self):
        return self.mask

    def forbidden_after(self, draft):
        (masks := Future()).set_result([np.arange(NUM_TOKENS) != 0] * len(draft))
        return masks

    def forced(self, timeout):
        return ()

    def advance(self, token_id):
        self.is_active, self.mask, self.num_masks = token_id % 2 == 1, Future(), self.num_masks + 1
        threading.Timer(0.02 * (self.num_masks % 3 == 0), self.mask.set_result, [np.arange(NUM_TOKENS) != 0]).start()


@pytest.mark.parametrize(("family", "max_draft"), [("llama", 0), ("llama", 4), ("qwen3_5", 0), ("gemma4", 4)])
def test_a_gpu_samples_under_a_constraint_whenever_its_masks_come(families, data_dir, family, max_draft):
    model = compile_model(families[family], data_dir)
    sampling = {"temperature": 1, "token_bias": {0: 48, 97: 50, 98: 50}, "repeat_penalty": 1.01, "repeat_window": 3}

    def reply(gpu_options, max_draft):
        runner, steps = runner_for(model, gpu_options=gpu_options), []
        runner.launch = lambda batch, launch=runner.launch: steps.extend(batch) or launch(batch)
        engine = Engine(runner, BatchLimits(max_draft=max_draft), NUM_TOKENS, proposers=lookup(max_draft))
        caller = Caller(engine, 0, prompt(0, 9), 60, constraint=ZeroAfterEachOddToken(), **sampling)
        while not caller.ended:
            engine.step()
        return caller.generated, steps, engine.stats.num_accepted_draft_tokens

    actual, steps, num_accepted = reply(GpuOptions(NUM_TOKENS), max_draft)
    assert actual == reply(None, 0)[0]
    assert {following for token, following in pairwise(actual) if token % 2} == {0}
    assert all(scheduled.sampling for scheduled in steps if scheduled.num_rows)
    assert num_accepted if max_draft else any(IN_FLIGHT in scheduled.token_ids for scheduled in steps)


def test_a_gpu_scores_tokens_as_the_host_does(tiny_model, data_dir):
    model, token_ids, results = compile_model(tiny_model, data_dir), prompt(0, 150), {}
    engine = Engine(runner_for(model, gpu_options=GpuOptions(NUM_TOKENS)), BatchLimits(prefill_chunk=100), NUM_TOKENS)
    for output in (Output.LOGITS, Output.LOGPROBS):
        request = results[output] = ScoringRequest(
            token_ids[:-1], CacheQuery(), output=output, num_rows=120, next_token_id=token_ids[-1]
        )
        engine.submit(request, results.setdefault("errors", []).append)
    finish(engine, Caller(engine, 0, prompt(1, 9), 20, top_logprobs=2))
    assert results["errors"] == [None, None]
    for logits, row, token_id in zip(
        results[Output.LOGITS].rows, results[Output.LOGPROBS].rows, token_ids[30:], strict=True
    ):
        actual, expected = Logprobs.from_device(row, 20), logprobs_of(logits, token_id, 20, NUM_TOKENS)
        np.testing.assert_allclose(
            [actual.chosen, *np.ravel(actual.top)], [expected.chosen, *np.ravel(expected.top)], atol=1e-4
        )


def gpu_engine(model, spoil=lambda number, result: result, **options):
    """Logs launches and collects. `spoil` may change the result of each step, or raise."""
    runner, log = runner_for(model, gpu_options=GpuOptions(NUM_TOKENS, cuda_graphs=True), **options), []

    def launch(batch, real=runner.launch):
        collect, number = real(batch), sum(kind == "launch" for kind, _ in log)
        log.append(("launch", number))
        return lambda: log.append(("collect", number)) or spoil(number, collect())

    runner.launch = launch
    return Engine(runner, BatchLimits(prefill_chunk=32), NUM_TOKENS), log


def test_a_gpu_gets_its_next_step_before_the_last_is_collected(tiny_model, data_dir):
    engine, log = gpu_engine(compile_model(tiny_model, data_dir))
    assert len(finish(engine, Caller(engine, 0, prompt(0, 40), 3)).generated) == 3
    launches, collects = ([log.index((kind, number)) for number in range(4)] for kind in ("launch", "collect"))
    assert len(log) == 8  # two chunks and two tokens: none is computed past the limit
    assert all(launch < collect for launch, collect in zip(launches[1:], collects, strict=False))


class StopsAtText(Caller):
    """Like a stop string, it learns of its end only from a token's text."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.request.max_length += 99

    def on_stop(self):
        self.generated.append("stopped")


def test_a_reply_that_ends_with_a_step_in_flight_gets_no_more_tokens(tiny_model, data_dir):
    engine, _ = gpu_engine(compile_model(tiny_model, data_dir))
    by_limit, by_text, stopped = (
        kind(engine, n, prompt(0, 9), 5) for n, kind in enumerate([Caller, *[StopsAtText] * 2])
    )
    while len(stopped.generated) < 2:
        engine.step()
    engine.finish(stopped.request)
    finish(engine, by_limit, by_text, stopped)
    assert by_text.generated == by_limit.generated
    assert stopped.generated == [*by_limit.generated[:2], "stopped"]
    text = by_limit.request.token_ids
    assert [engine.caches.idle[key].token_ids for key in range(3)] == [text[:-1], text, text[:10]]


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5", "gemma4"])
def test_steps_in_flight_survive_failures_pauses_and_preemption(families, data_dir, family):
    model, random = compile_model(families[family], data_dir), np.random.default_rng(0)

    def spoil(number, result):
        if len(result.outputs) > 1 and random.random() < 0.05:
            raise RuntimeError("a step failed")
        unsampled = [StepOutput() if own.rows is None and random.random() < 0.05 else own for own in result.outputs]
        return result._replace(outputs=unsampled)

    def start(engine):
        cases = [{"repeat_penalty": 3, "repeat_window": size} for size in (None, 1, 2)] + [{"top_logprobs": 1}, {}]
        return [
            Caller(engine, n, prompt(0, 20 + 9 * n), 40, namespace="", temperature=1, seed=n, **FEW_TOKENS | case)
            for n, case in enumerate(cases)
        ]

    plain = Engine(runner_for(model), BatchLimits(), NUM_TOKENS)
    finish(plain, *(expected := start(plain)))
    engine, _ = gpu_engine(model, spoil, kv_tokens=256 if family == "llama" else 4096)
    callers = start(engine)
    while not all(caller.ended for caller in callers):
        if random.random() < 0.1:
            engine.pause(request := random.choice(callers).request)
            engine.resume(request)
        engine.step()
    assert [(own.error, own.generated) for own in callers] == [(None, own.generated) for own in expected]
    assert engine.stats.num_preemptions or family != "llama"
    assert engine.caches.blocks.num_unpinned == engine._runner.num_blocks

"""A draft model changes how many steps a reply takes, and never the reply."""

import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.test_engine import Caller, finish, prompt
from tests.support.cheap_drafts import COMMAND
from tests.support.logits import compile_model, draft_model_for, logits_after_chunks, runner_for
from tests.support.metrics import metric
from tests.support.models import NUM_TOKENS, sentencepiece_tokenizer, write_tiny_model
from tests.support.programs import free_port
from tests.support.server import Server, run_server_command
from warmturn_server.engine.draft_policy import Acceptance, Candidate, DraftPolicy, StepPlan, StepTimes
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.runtime.cuda.runner import GpuOptions

SAMPLINGS = [{}, {"temperature": 0.05}, {"temperature": 1, "top_k": 2}, {"repeat_penalty": 1.3, "token_bias": {97: 1}}]


@pytest.fixture(scope="module")
def similar(families, data_dir, tmp_path_factory):
    """Gives a family's model with noise in its weights, so that it often agrees with the original and not always."""

    def model(family="llama"):
        folder, random = tmp_path_factory.mktemp("similar") / family, np.random.default_rng(0)
        weights = load_file(shutil.copytree(families[family], folder) / "model.safetensors")
        noisy = {name: (w * random.normal(1, 0.05, w.shape)).astype(w.dtype) for name, w in weights.items()}
        save_file(noisy, folder / "model.safetensors")
        return compile_model(folder, data_dir)

    return model


@pytest.fixture(scope="module")
def model(tiny_model, data_dir):
    return compile_model(tiny_model, data_dir)


def watched(runner):
    runner.batches = []
    real = getattr(runner, name := "launch" if runner.is_asynchronous else "run")
    setattr(runner, name, lambda batch: runner.batches.append(batch) or real(batch))
    return runner


def new_engine(model, draft=None, *, draft_tokens=4096, row_cost=0.001, **options):
    drafter = draft and watched(runner_for(draft, **options | {"kv_tokens": draft_tokens}))
    proposer, limits = (
        drafter and draft_model_for(drafter, 5, row_cost=row_cost),
        BatchLimits(max_draft=5 * bool(draft)),
    )
    return Engine(watched(runner_for(model, **options)), limits, NUM_TOKENS, proposers=[proposer] if proposer else [])


def replies(engine, samplings, length=60):
    callers = [Caller(engine, n, prompt(n, 5 + 70 * n), length, seed=n, **s) for n, s in enumerate(samplings)]
    finish(engine, *callers)
    assert [caller.error for caller in callers] == [None] * len(callers)
    return [caller.generated for caller in callers]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"layout": "dense"}),
        ("llama", {"kv_tokens": 400}),  # replies are preempted
        ("llama", {"gpu_options": GpuOptions(NUM_TOKENS, cuda_graphs=True)}),
        ("lfm2", {}),
        ("qwen3_5", {}),
        ("gemma4", {}),
    ],
)
def test_greedy_and_seeded_replies_are_unchanged_and_take_fewer_steps(
    families, data_dir, similar, family, options, caplog
):
    model = compile_model(families[family], data_dir)
    plain, drafting = new_engine(model, **options), new_engine(model, similar(family), **options)
    assert replies(drafting, SAMPLINGS) == replies(plain, SAMPLINGS)
    assert 40 < drafting.stats.num_accepted_draft_tokens < drafting.stats.num_draft_tokens
    assert len(drafting._runner.batches) < len(plain._runner.batches)
    proposer = drafting._proposers[0]
    assert max(map(len, proposer.runner.batches)) > 1
    for key in range(len(SAMPLINGS)):
        drafting.trim(key)
    drafting.step()
    assert len(proposer.caches.blocks.free_blocks) == proposer.runner.num_blocks
    assert not caplog.records


@pytest.mark.parametrize("family", ["llama", "lfm2", "gemma4"])
def test_a_model_that_drafts_for_itself_is_always_right(families, data_dir, family):
    """So its cache is right after every cut, and after a turn too."""
    model = compile_model(families[family], data_dir)
    engine, proposed = new_engine(model, model), []
    engine.scheduler.add_drafts = lambda batch, drafts, add=engine.scheduler.add_drafts: (
        proposed.extend(request.token_ids + draft for request, draft in drafts.items()) or add(batch, drafts)
    )
    first = finish(engine, Caller(engine, "a", prompt(0, 300), 61))
    (batches := engine._proposers[0].runner.batches).clear()
    text = finish(engine, Caller(engine, "a", first.request.token_ids[:-1] + prompt(1, 9), 61)).request.token_ids
    for each in proposed:
        actual = text if len(each) > 369 else first.request.token_ids
        assert each[: len(actual)] == actual[: len(each)]
    assert engine.stats.num_accepted_draft_tokens > 90
    assert max(len(batch[0].token_ids) for batch in batches) < 20  # its cache was warm


def test_sampled_tokens_follow_the_served_models_distribution(model):
    """A chi-squared test of three-token replies. Drafts are the likeliest tokens, which must not become likelier."""
    engine, runner, text, count = new_engine(model, model), runner_for(model), prompt(0, 9), 400
    expected = {(): 1.0}
    for _ in range(3):
        longer = {}
        for reply, share in expected.items():
            logits = logits_after_chunks(runner, [*text, *reply], [9 + len(reply)])[0, :NUM_TOKENS]
            weights = np.exp(logits[best := np.argsort(logits)[-2:]].astype(float))
            longer |= {(*reply, int(i)): share * w / weights.sum() for i, w in zip(best, weights, strict=True)}
        expected = longer
    sampling = {"temperature": 1, "top_k": 2}
    seen = Counter(
        tuple(finish(engine, Caller(engine, 0, text, 3, seed=n, **sampling)).generated) for n in range(count)
    )
    assert seen.keys() <= expected.keys()
    assert sum((seen[reply] - count * p) ** 2 / (count * p) for reply, p in expected.items()) < 24.3  # p = 0.001
    assert count / 4 < engine.stats.num_accepted_draft_tokens < engine.stats.num_draft_tokens / 2


def test_drafts_follow_acceptance_and_load(model, tmp_path, data_dir):
    def draft_tokens_a_token(draft, num_replies):
        engine = new_engine(model, draft, row_cost=0.3)
        callers = [
            Caller(engine, n, prompt(n, 9), 200, repeat_penalty=1 + (draft != model)) for n in range(num_replies)
        ]
        finish(engine, *callers)
        return engine.stats.num_draft_tokens / (200 * num_replies), len(engine._proposers[0].runner.batches)

    stranger = compile_model(write_tiny_model(tmp_path / "stranger", seed=1), data_dir)
    assert draft_tokens_a_token(model, 1)[0] > 0.7
    assert draft_tokens_a_token(stranger, 1)[0] < 0.2
    assert draft_tokens_a_token(model, 8) == (0, 0)  # it does not even read their prompts


def test_a_cache_that_the_draft_model_lacks_is_computed_in_slices_while_the_reply_goes_on(model):
    engine = new_engine(model, model)
    finish(engine, Caller(engine, "a", prompt(0, 900), max_tokens=0))
    assert not engine._proposers[0].runner.batches
    finish(engine, Caller(engine, "a", prompt(0, 901), 30))
    sizes = [len(batch[0].token_ids) for batch in engine._proposers[0].runner.batches]
    assert sizes[:4] == [250, 250, 250, 153]  # a quarter of a step's time
    assert engine.stats.num_accepted_draft_tokens > 15


def test_a_draft_model_that_is_full_or_fails_costs_no_reply(model, similar, caplog):
    expected = replies(new_engine(model), SAMPLINGS)
    assert replies(small := new_engine(model, similar(), draft_tokens=112), SAMPLINGS) == expected
    assert small.stats.num_accepted_draft_tokens
    assert not caplog.records

    engine = new_engine(model, similar())
    runner = engine._proposers[0].runner
    runner.run = lambda *arguments, run=runner.run: run(*arguments) if len(runner.batches) < 9 else 1 / 0
    assert replies(engine, SAMPLINGS) == expected
    assert caplog.text.count("the draft model failed") == 1
    assert len(engine._proposers[0].caches.blocks.free_blocks) == runner.num_blocks


@pytest.mark.parametrize(
    ("row_seconds", "chances", "expected"),
    [
        (0.02, [0.95], [9]),
        (0.02, [0.6], [4]),
        (0.02, [0.05], [1]),
        (0.3, [0.7], [3]),
        (0.3, [0.7] * 8, [1] * 8),
        (0.1, [0.1, 0.95], [1, 9]),
        (0.001, [0.9] * 4, [6] * 4),  # the limit of 24 rows
    ],
)
def test_the_policy_takes_the_rows_that_pay(row_seconds, chances, expected):
    policy = DraftPolicy(StepTimes([1, 2], [1, 1 + row_seconds]), StepTimes([1, 2], [0.05, 0.051]), 8, 24)
    assert policy.choose(StepPlan(0, 0), [Candidate(1, p, 9) for p in chances], needs_first_rows=True) == expected


def test_acceptance_learns_from_uncertainty_and_forgets_while_idle():
    acceptance = Acceptance()
    for _ in range(50):
        acceptance.observe(0.05, True)
        acceptance.observe(0.8, False)
    assert acceptance.chance(0.05) > 0.9 > 0.1 > acceptance.chance(0.8)
    assert acceptance.chance() == pytest.approx(0.5, abs=0.03)
    for _ in range(300):
        acceptance.observe_idle_step()
    assert acceptance.chance() == pytest.approx(0.7, abs=0.01)


def test_through_a_server_it_keeps_stops_grammars_and_warmth(client, tiny_model, data_dir):
    def converse(server):
        session = server.create_session(temperature=1, seed=3, max_tokens=40, token_bias={97: 50, 98: 49})
        turns = [session.generate("Go.", **more).result() for more in ({}, {"stop": "aaaa"}, {"regex": "(aab){9}"})]
        return [(reply.ids, reply.finish.reason, reply.finish.usage) for reply in turns]

    address = f"127.0.0.1:{free_port()}"
    options = "--precision", "fp32", "--kv-memory", "3MiB", "--speculate", 3, "--metrics-listen", address
    with Server(tiny_model, data_dir, *options, "--draft-model", tiny_model, command=COMMAND) as server:
        assert converse(server.client) == converse(client)
        assert 0 < metric(address, "accepted_draft_tokens_total") < metric(address, "draft_tokens_total")
        assert metric(address, "kv_budget_bytes", tier="device") == 2 << 20  # the draft's cache is in 16 bits
    assert "tiny drafts up to 3 tokens, in int8" in server.log


def test_a_draft_model_that_does_not_fit_is_refused_before_any_compile(tiny_model, tmp_path):
    other = write_tiny_model(tmp_path / "other", vocab_size=4096)
    sentencepiece_tokenizer("metaspace").save(str(other / "tokenizer.json"))
    for options, message in [
        (["--draft-model", other], "--draft-model cannot be used: its vocabulary is not the served model's: token"),
        (["--draft-model", write_tiny_model(tmp_path / "few", vocab_size=200)], "it has 200 tokens, and the served"),
        (["--draft-model", tmp_path / "absent"], "--draft-model cannot be used: "),
        (["--draft-revision", "main"], "need --draft-model"),
    ]:
        common = "--listen", "127.0.0.1:0", "--device", "cpu", "--data-dir", tmp_path / "data"
        result = run_server_command("serve", "--model", tiny_model, *common, *options)
        assert result.returncode
        assert message in result.stderr
        assert not (tmp_path / "data/models").exists()

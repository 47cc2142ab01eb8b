"""The engine on a real tiny model, stepped by hand."""

import gc
import weakref
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.logits import compile_model, lookup, runner_for
from tests.support.models import NUM_TOKENS
from warmturn_server.engine import pacing
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.pacing import Contest, TimeShare
from warmturn_server.engine.request import GenerationRequest, Request
from warmturn_server.engine.sampling import Sampler, SamplingParams
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.errors import Reason
from warmturn_server.kv_cache import transfers
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.runtime.cuda.runner import GpuOptions
from warmturn_server.runtime.prompt import ImageSpan


class Caller:
    def __init__(self, engine, key, prompt, max_tokens=1, tenant="", namespace=None, constraint=None, **sampling):
        self.generated, self.max_tokens, self.ended, self.error = [], max_tokens, False, None
        arguments = list(prompt), CacheQuery(key, namespace), tenant
        sampler = Sampler(SamplingParams(**sampling), constraint)
        more = {"sampler": sampler, "listener": self, "max_length": len(prompt) + max_tokens}
        self.request = GenerationRequest(*arguments, **more) if max_tokens else Request(*arguments)
        engine.submit(self.request, self.on_end)

    def on_token(self, token_id, logprobs):
        self.generated.append(token_id)
        return len(self.generated) < self.max_tokens

    def on_end(self, error):
        assert not self.ended
        self.ended, self.error = True, error


@pytest.fixture(params=["paged", "dense"])
def new_engine(request, tiny_model, data_dir):
    def build(blocks=256, tiers=None, **limits):
        tokens = blocks * (16 if request.param == "paged" else 20)  # dense keeps a spare tensor in its budget
        runner = runner_for(compile_model(tiny_model, data_dir), request.param, kv_tokens=tokens)
        assert runner.num_blocks == blocks
        return Engine(runner, BatchLimits(**limits), NUM_TOKENS, tiers, lookup(limits.get("max_draft", 0)))

    return build


def prompt(seed, length):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def finish(engine, *callers):
    for _ in range(5000):
        engine.step()
        if all(caller.ended for caller in callers):
            return callers[0]
    pytest.fail("the engine is stuck")


def test_a_wholly_cached_prompt_feeds_its_last_token_again(new_engine):
    engine = new_engine()
    cold = finish(engine, Caller(engine, "a", prompt(0, 32), 5))
    warm = finish(engine, Caller(engine, "a", prompt(0, 32), 5))
    assert (cold.request.cache_hit.num_tokens, warm.request.cache_hit.num_tokens) == (0, 31)
    assert warm.generated == cold.generated


@pytest.mark.parametrize("route", ["own", "shared", "saved", "saved by another"])
def test_a_cache_serves_only_its_own_adapter_and_images(new_engine, route):
    def num_cached(**difference):
        engine = new_engine(blocks=32, tiers=Tiers(HostTier(1 << 30)))
        first = CacheQuery("a", "", adapter="x", images=(ImageSpan(40, 4, 2, "cat"), ImageSpan(150, 4, 2, "dog")))
        second = replace(first, key="a" if route in ("own", "saved") else "b", **difference)
        evicting = [Request(prompt(1, 512), CacheQuery("other"))] * route.startswith("saved")
        for request in [Request(prompt(0, 192), first), *evicting, Request(prompt(0, 192), second)]:
            engine.submit(request, lambda error: None)
            while engine.step():
                pass
        return request.cache_hit.num_tokens

    assert (num_cached(), num_cached(adapter="y"), num_cached(images=(ImageSpan(40, 4, 2, "cow"),)) <= 40) == (
        192,
        0,
        True,
    )
    assert (
        num_cached(images=(ImageSpan(40, 4, 2, "cat"), ImageSpan(150, 4, 2, "cow")))
        == num_cached(images=(ImageSpan(40, 4, 2, "cat"),))
        == 150
    )


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(new_engine):
    engine = new_engine(prefill_chunk=32)
    stream = Caller(engine, "stream", prompt(0, 4), 100)
    engine.step()
    long, short = Caller(engine, "long", prompt(1, 300)), Caller(engine, "short", prompt(2, 10))
    engine.step()
    assert short.ended
    assert len(engine.caches.pinned["long"].token_ids) == 22
    finish(engine, long)
    assert len(stream.generated) == 1 + 10  # a token in each of the steps that 310 prompt tokens take


def test_short_prompts_cannot_starve_a_long_one(new_engine):
    engine = new_engine(prefill_chunk=32)
    long = Caller(engine, "long", prompt(0, 160))
    for step in range(10):
        Caller(engine, step, prompt(step, 32))
        engine.step()
    assert long.ended


def test_idle_caches_go_least_recently_used_first(new_engine):
    engine = new_engine(blocks=6)
    for key in "abcad":
        finish(engine, Caller(engine, key, prompt(0, 32), max_tokens=0))
    assert list(engine.caches.idle) == ["c", "a", "d"]


def test_running_requests_wait_or_are_preempted_and_give_what_they_give_alone(new_engine):
    def start(engine, key):
        return Caller(engine, key, prompt(key, 20), 100, temperature=1, seed=key)

    roomy, tight = new_engine(), new_engine(blocks=9)
    callers = [start(tight, key) for key in range(6)]
    while not (callers[3].generated and callers[3].request in tight.scheduler.waiting):
        assert not callers[3].ended, "nothing was preempted"
        tight.step()
    finish(tight, *callers)
    assert [caller.error for caller in callers] == [None] * 6
    assert [caller.generated for caller in callers] == [finish(roomy, start(roomy, k)).generated for k in range(6)]


def test_only_what_alone_exceeds_the_budget_fails(new_engine):
    engine = new_engine(blocks=5)
    fits, too_long = Caller(engine, 0, prompt(0, 70), 11), Caller(engine, 1, prompt(1, 81))
    finish(engine, fits, too_long)
    assert (fits.error, len(fits.generated)) == (None, 11)
    assert too_long.error.reason is Reason.KV_BUDGET_EXCEEDED
    assert too_long.error.metadata == {"actual": "81", "maximum": "80"}


def test_a_full_queue_refuses_the_newcomer(new_engine):
    engine = new_engine(max_batch=2, max_queue=1)
    callers = [Caller(engine, key, prompt(key, 5), 3) for key in range(4)]
    finish(engine, *callers)
    assert [caller.error and caller.error.reason for caller in callers] == [None, None, None, Reason.QUEUE_FULL]


def test_cancelling_frees_running_and_waiting_requests_within_a_step(new_engine):
    engine = new_engine(max_batch=1, prefill_chunk=16)
    callers = [Caller(engine, key, prompt(key, 200)) for key in range(2)]
    engine.step()
    for caller in callers:
        engine.cancel(caller.request)
    engine.step()
    assert not engine.scheduler.running
    assert not engine.scheduler.waiting
    assert len(engine.caches.blocks.free_blocks) == 255  # the one chunk that was computed stays cached


def test_a_fault_ends_its_own_request_alone(new_engine):
    engine = new_engine()
    alone = finish(engine, Caller(engine, "alone", prompt(0, 9), 6))
    in_the_model, sound = Caller(engine, 0, [1, 10**6]), Caller(engine, 1, prompt(0, 9), 6)
    in_the_sampler = Caller(engine, 2, [1, 2], token_bias={10**6: 1})
    finish(engine, in_the_model, sound, in_the_sampler)
    assert in_the_model.error.reason is in_the_sampler.error.reason is Reason.INTERNAL
    assert sound.generated == alone.generated
    assert set(engine.caches.idle) == {"alone", 1}


def test_rows_that_pad_the_head_are_never_sampled(new_engine):
    engine = new_engine()
    generated = finish(engine, Caller(engine, 0, [1], 2000, temperature=100)).generated
    assert max(generated) == NUM_TOKENS - 1


def test_saving_and_restoring_leave_a_running_stream_its_token_in_every_step(new_engine, monkeypatch):
    monkeypatch.setattr(transfers, "_SLICE_BYTES", 1)
    engine = new_engine(blocks=40, tiers=Tiers(HostTier(1 << 30)))
    runner, moved = engine._runner, []
    monkeypatch.setattr(runner, "_read", lambda *args, real=runner._read: moved.append(len(args[2])) or real(*args))
    monkeypatch.setattr(runner, "_write", lambda *args, real=runner._write: moved.append(len(args[2])) or real(*args))
    cold = finish(engine, Caller(engine, "a", prompt(0, 500), 3))
    finish(engine, Caller(engine, "b", prompt(1, 500), 3))
    stream = Caller(engine, "stream", prompt(2, 4), 120)
    engine.step()
    warm, steps = Caller(engine, "a", prompt(0, 500), 3), 1
    while not warm.ended:
        moved.clear()
        engine.step()
        assert len(stream.generated) == (steps := steps + 1)
        assert sum(moved) <= 2
    assert (warm.request.cache_hit.source, warm.request.cache_hit.num_tokens, warm.generated) == (
        "host",
        499,
        cold.generated,
    )
    assert steps > 60


@pytest.mark.parametrize("limits", [{"max_batch": 4}, {"blocks": 32}])
def test_a_tenant_that_fills_the_batch_or_the_memory_gives_up_half_and_loses_nothing(new_engine, limits):
    def start(engine, tenant, seed):
        return Caller(engine, (tenant, seed), prompt(seed, 113), 12, tenant, temperature=1, seed=seed)

    engine, roomy = new_engine(**limits), new_engine()
    greedy = [start(engine, "greedy", seed) for seed in range(8)]
    engine.step()
    assert len(engine.scheduler.running) == 4
    modest = [start(engine, "modest", seed) for seed in range(8, 11)]
    engine.step()
    assert sorted(request.tenant for request in engine.scheduler.running) == ["greedy"] * 2 + ["modest"] * 2
    finish(engine, *greedy, *modest)
    for seed, caller in enumerate(greedy + modest):
        assert caller.generated == finish(roomy, start(roomy, "", seed)).generated


def test_tenants_share_the_prompt_tokens_of_a_step_and_the_queue(new_engine):
    engine = new_engine(prefill_chunk=32, max_batch=4, max_queue=3)
    greedy = [Caller(engine, key, prompt(key, 100), tenant="greedy") for key in range(3)]
    modest = [Caller(engine, "m", prompt(9, 200), tenant="modest")]
    engine.step()
    assert len(engine.caches.pinned["m"].token_ids) == 16
    greedy += [Caller(engine, key, prompt(key, 100), tenant="greedy") for key in range(3, 7)]
    modest += [Caller(engine, "third", prompt(10, 9), tenant="third")]
    finish(engine, *greedy, *modest)
    assert [caller.error for caller in modest] == [None, None]
    assert [caller.error.reason for caller in greedy if caller.error] == [Reason.QUEUE_FULL]


def test_a_mask_that_is_not_ready_holds_up_only_its_own_request(new_engine):
    engine, mask = new_engine(), Future()
    constraint = SimpleNamespace(is_active=True, forbidden=lambda: mask, advance=lambda token_id: None)
    held = Caller(engine, "held", prompt(0, 4), 3, constraint=constraint)
    assert len(finish(engine, Caller(engine, "free", prompt(1, 4), 20)).generated) == 20
    assert (held.generated, held.ended) == ([], False)
    mask.set_result(np.arange(NUM_TOKENS) != 7)
    assert finish(engine, held).generated == [7, 7, 7]


@pytest.mark.parametrize(("row_seconds", "least_full_share"), [(1, 0.02), (0.01, 0.95)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("load", [[(4, 10**4)] * 30, [(7000, 1)]], ids=["streams", "prompt"])
def test_a_tenant_keeps_half_its_speed_beside_anothers_load(
    new_engine, monkeypatch, load, row_seconds, least_full_share
):
    """On a simulated clock, where a step takes a second and each row adds to it."""
    engine, rows = new_engine(blocks=8192, shares_time=True, prefill_chunk=30), []
    observe = engine.scheduler.time_share.observe

    def simulated(num_decoding, num_prompt_tokens, _, contest):
        rows.append(num_decoding + num_prompt_tokens)
        observe(num_decoding, num_prompt_tokens, 1 + row_seconds * rows[-1], contest)

    monkeypatch.setattr(engine.scheduler.time_share, "observe", simulated)
    quiet = Caller(engine, "quiet", prompt(0, 4), 200, tenant="quiet")
    for key, (length, max_tokens) in enumerate(load):
        Caller(engine, key, prompt(key, length), max_tokens, tenant="heavy")
    finish(engine, quiet)
    fair_seconds = 1 + row_seconds * min(rows)
    assert sum(1 + row_seconds * count for count in rows) < 2.2 * 200 * fair_seconds
    assert sum(count > 30 for count in rows) >= least_full_share * len(rows)


def test_tenants_get_as_many_tokens_whatever_their_numbers_of_replies(new_engine, monkeypatch):
    engine = new_engine(blocks=8192, shares_time=True, prefill_chunk=256)
    observe = engine.scheduler.time_share.observe
    monkeypatch.setattr(engine.scheduler.time_share, "observe", lambda a, b, _, c: observe(a, b, 1 + a + b, c))
    callers = {
        count: [Caller(engine, (count, n), prompt(n, 4), 10**4, tenant=str(count)) for n in range(count)]
        for count in (1, 2, 12, 24)
    }
    for _ in range(400):
        engine.step()
    tokens = [sum(len(caller.generated) for caller in own) for own in callers.values()]
    assert max(tokens) < 1.1 * min(tokens)


def test_steps_stay_short_for_a_moment_after_a_quiet_tenants_turn(new_engine, monkeypatch):
    engine, clock, rows = new_engine(blocks=8192, shares_time=True, prefill_chunk=256), [0], []
    observe = engine.scheduler.time_share.observe

    def simulated(num_decoding, num_prompt_tokens, _, contest):
        rows.append(num_decoding + num_prompt_tokens)
        observe(num_decoding, num_prompt_tokens, 1 + rows[-1], contest)

    def rows_of_next_steps():
        for _ in range(20):
            engine.step()
        return rows[-20:]

    monkeypatch.setattr(engine.scheduler.time_share, "observe", simulated)
    monkeypatch.setattr(pacing, "monotonic", lambda: clock[0])
    for key in range(30):
        Caller(engine, key, prompt(key, 4), 10**4, tenant="heavy")
    finish(engine, Caller(engine, "quiet", prompt(99, 4), 50, tenant="quiet"))
    assert rows_of_next_steps().count(1) >= 19
    clock[0] += 1
    assert rows_of_next_steps() == [30] * 20


def test_a_short_prompt_waits_for_no_other_tenants_work_but_not_twice_in_a_row(new_engine):
    engine = new_engine(blocks=8192, shares_time=True, prefill_chunk=30)
    for key, length in enumerate([4] * 20 + [3000] * 3):
        Caller(engine, key, prompt(key, length), 500, tenant=f"heavy {key % 3}")
    for _ in range(20):
        engine.step()

    def steps_to_first_token(key):
        caller = Caller(engine, key, prompt(100 + len(key), 25), 1, tenant="quiet")
        return next(count for count in range(1, 200) if engine.step() and caller.generated)

    assert steps_to_first_token("first") == 1
    assert steps_to_first_token("second") > 2


def test_a_block_that_cannot_be_copied_is_computed_instead(tiny_model, data_dir, monkeypatch):
    engine = Engine(runner_for(compile_model(tiny_model, data_dir)), BatchLimits(), NUM_TOKENS)
    first = finish(engine, Caller(engine, "a", prompt(0, 40), 5, namespace="shared"))
    monkeypatch.setattr(engine._runner, "copy_block", lambda *_: 1 / 0)
    second = finish(engine, Caller(engine, "b", prompt(0, 40), 5, namespace="shared"))
    assert (second.error, second.generated, second.request.cache_hit.num_tokens) == (None, first.generated, 32)


def test_the_device_is_lost_only_if_a_trivial_run_fails_too(new_engine, monkeypatch):
    engine = new_engine()
    finish(engine, *(Caller(engine, key, [1, 10**6]) for key in range(9)))
    assert not engine.stats.is_device_lost
    with monkeypatch.context() as patch:
        patch.setattr(engine._runner, "run", lambda *_, **__: 1 / 0)
        finish(engine, *(Caller(engine, key, [1, 2]) for key in range(3)))
    assert engine.stats.is_device_lost
    assert finish(engine, Caller(engine, 0, [1, 2])).error is None
    assert not engine.stats.is_device_lost


def test_evictions_drops_preemptions_and_drafts_are_counted(new_engine):
    engine = new_engine(blocks=4, tiers=Tiers(HostTier(16 * 512 * 4)))  # each holds two of these caches
    for key in range(5):
        finish(engine, Caller(engine, str(key), prompt(key, 32), max_tokens=0))
    load = engine.load()
    assert (load.num_evictions, load.num_dropped_caches) == ({"device": 3, "host": 2, "disk": 0}, 2)
    finish(engine, *(Caller(engine, key, prompt(key, 30), 10) for key in range(2)))
    assert engine.stats.num_preemptions == 1

    engine = new_engine(max_draft=3)
    finish(engine, Caller(engine, 0, [1, 2, 7, 7, 7, 9, 1, 2, 7], 4, token_bias={7: 99}))
    assert (engine.stats.num_draft_tokens, engine.stats.num_accepted_draft_tokens) == (2, 1)  # of 7, 9


def test_a_restored_snapshot_is_freed_without_a_garbage_collection(new_engine, monkeypatch):
    engine, snapshots = new_engine(blocks=4, tiers=Tiers(HostTier(1 << 30))), []

    def fetch(*arguments, real=engine.tiers.all[0].fetch):
        snapshots.append(weakref.ref(result := real(*arguments).result()))
        (reading := Future()).set_running_or_notify_cancel()
        engine.call(lambda: reading.set_result(result))  # after the engine has added its callback
        return reading

    monkeypatch.setattr(engine.tiers.all[0], "fetch", fetch)
    gc.disable()
    try:
        callers = [finish(engine, Caller(engine, key, prompt(ord(key), 60))) for key in "aba"]
        assert callers[-1].request.cache_hit.source == "host"
        assert [snapshot() for snapshot in snapshots] == [None]
    finally:
        gc.enable()


def test_a_slow_file_holds_up_no_other_restore(new_engine, monkeypatch):
    engine = new_engine(blocks=8, tiers=Tiers(HostTier(1 << 30)))
    for seed, key in enumerate("abcd"):
        finish(engine, Caller(engine, key, prompt(seed, 60)))
    (host,) = engine.tiers.all
    monkeypatch.setattr(host, "fetch", lambda wanted, real=host.fetch: Future() if "a" in wanted.keys else real(wanted))
    slow, quick = Caller(engine, "a", prompt(0, 60)), Caller(engine, "b", prompt(1, 60))
    finish(engine, quick)
    assert (slow.ended, quick.request.cache_hit.source) == (False, "host")


def test_a_gpu_computes_what_it_has_measured_to_be_slower_to_restore(tiny_model, data_dir, monkeypatch):
    runner = runner_for(compile_model(tiny_model, data_dir), kv_tokens=128, gpu_options=GpuOptions(NUM_TOKENS))
    engine, clock = Engine(runner, BatchLimits(), NUM_TOKENS, Tiers(HostTier(1 << 30))), [0]
    monkeypatch.setattr(transfers, "_SMALLEST_TIMED_BYTES", 1)
    monkeypatch.setattr(transfers, "monotonic", lambda: clock[0])
    monkeypatch.setattr(engine.scheduler.prefill_budget, "observe", lambda *_: None)
    engine.scheduler.prefill_budget.token_seconds = 0.01

    def sources(seconds_a_restore, count):
        def write(*arguments):
            clock[0] += seconds_a_restore / 2  # each has two chunks
            type(runner).write(runner, *arguments)

        runner.write = write
        callers = [finish(engine, Caller(engine, "ab"[n % 2], prompt(n % 2, 100))) for n in range(count)]
        return [caller.request.cache_hit.source for caller in callers]

    assert sources(0.5, 4) == ["none", "none", "host", "host"]
    assert sources(4, 4) == ["host", "none", "none", "none"]
    assert sources(0.5, 12)[-4:] == ["host"] * 4  # it measures again


def test_lone_steps_that_the_others_arrival_slowed_do_not_raise_the_allowance():
    def share_of_full_steps(last_lone_seconds):
        time_share, steps = TimeShare(), []
        for seconds in [0.02] * 50 + [last_lone_seconds] * 10:
            time_share.observe(1, 0, seconds, Contest())
        for _ in range(1000):
            steps.append(is_full := (contest := time_share.decide(1, 4)).is_full)
            time_share.observe(64 if is_full else 4, 0, 0.15 if is_full else 0.03, contest)
        return sum(steps) / len(steps)

    assert share_of_full_steps(0.035) == share_of_full_steps(0.02) == pytest.approx(0.0375, abs=0.005)


def test_background_work_gets_only_what_other_requests_leave(new_engine):
    engine, ends = new_engine(blocks=32, prefill_chunk=16, max_batch=2), []
    engine.submit(warming := Request(prompt(0, 300), CacheQuery("warm"), is_background=True), ends.append)
    engine.step()
    cache, beside = engine.scheduler.running[warming], Caller(engine, "beside", prompt(1, 64))
    finish(engine, beside)
    assert len(cache.token_ids) == 16
    for callers in ([("a", 16), ("b", 16)], [("large", 400)]):  # which need its place, and then its blocks
        engine.step()
        assert warming in engine.scheduler.running
        others = [Caller(engine, key, prompt(2, length), 9) for key, length in callers]
        engine.step()
        assert set(engine.scheduler.running) == {other.request for other in others}
        finish(engine, *others)
    while engine.step():
        pass
    assert (ends, engine.caches.idle["warm"].token_ids) == ([None], prompt(0, 300))

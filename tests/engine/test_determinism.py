"""On the CPU's default path, a request's logits are bit for bit the same however the engine came to compute them."""

import functools
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.engine.test_engine import Caller, finish, prompt
from tests.support.logits import compile_model, draft_model_for, logits_after_chunks, lookup, record_logits, runner_for
from tests.support.models import FAMILIES, NUM_TOKENS, write_family
from warmturn_server.engine.engine import Engine
from warmturn_server.engine.scheduler import BatchLimits
from warmturn_server.kv_cache.tiers.host import HostTier
from warmturn_server.kv_cache.tiers.stack import Tiers
from warmturn_server.runtime.cpu import kernels

pytestmark = pytest.mark.skipif(not kernels.has_matmul(), reason="the promise needs AVX2")

KV_TOKENS = 2048
# Each turn is its conversation, and how many tokens it adds. A round's turns run together.
rounds = st.lists(st.dictionaries(st.integers(0, 4), st.integers(1, 150), min_size=1), min_size=2, max_size=3)
SHORT_FORM = [("llama", "int8"), ("llama", "int4"), ("qwen3_5_moe", "int8"), ("gemma4", "int4")]


def converse(engine, history, seen):
    """Returns the logits that each token was sampled from, with the tokens before it."""
    rows = []
    texts = {}
    for number, turns in enumerate(history):
        callers = {}
        for key, length in turns.items():
            text = texts.get(key, prompt(0, 40)) + prompt(10 * number + key + 1, length)
            # The bias makes a random model repeat itself, so that prompt lookup finds drafts.
            callers[key] = Caller(engine, key, text, 9, namespace="", temperature=1, token_bias={97: 50, 98: 49})
            record_logits(callers[key].request.sampler, rows)
        finish(engine, *callers.values())
        assert [caller.error for caller in callers.values()] == [None] * len(callers)
        texts |= {key: caller.request.token_ids for key, caller in callers.items()}
        seen.update(caller.request.cache_hit.source.value for caller in callers.values())
    assert len(rows) == 9 * sum(map(len, history))
    return rows


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        pytest.param(family, precision, marks=() if (family, precision) in SHORT_FORM else pytest.mark.full)
        for family in FAMILIES
        for precision in ("int8", "int4")
    ],
)
def test_logits_do_not_depend_on_batch_cache_chunks_threads_or_speculation(families, data_dir, family, precision):
    one_case_in = 20 if family == "llama" else 300
    check_same_logits(
        compile_model(families[family], data_dir, precision), compile_model(families["llama"], data_dir), one_case_in
    )


@pytest.mark.full
def test_nor_with_a_router_of_a_real_size(families, data_dir, tmp_path):
    """Routers are left to the runtime's fp32 matmul, which cuts larger matrices in other ways."""
    folder = write_family(
        tmp_path / "wide", "qwen3_moe", hidden_size=1056, head_dim=16, num_experts=128, num_hidden_layers=1
    )
    check_same_logits(compile_model(folder, data_dir, "int8"), compile_model(families["llama"], data_dir), 300)


def check_same_logits(model, drafter, one_case_in):
    alone, seen = runner_for(model, threads=1), Counter()
    assert alone.kv_type == "fp16"

    @functools.cache
    def cold_logits(token_ids):
        return logits_after_chunks(alone, list(token_ids), [len(token_ids)])[0]

    @settings(max_examples=1 + settings().max_examples // one_case_in)
    @given(rounds, st.integers(1, 300), st.sampled_from([1, 2, 3, 16]), st.sampled_from([None, "lookup", "model"]))
    @example([dict.fromkeys(range(5), 150)] * 3, 50, 3, "lookup")
    @example([{0: 130}, {0: 100, 1: 3}], 7, 16, "model")
    def check(history, prefill_chunk, threads, drafts):
        limits = BatchLimits(prefill_chunk, max_draft=4 if drafts else 0)
        proposers = (
            [draft_model_for(runner_for(drafter, threads=1), 4)] if drafts == "model" else lookup(limits.max_draft)
        )
        runner = runner_for(model, kv_tokens=KV_TOKENS, threads=threads)
        engine = Engine(runner, limits, NUM_TOKENS, Tiers(HostTier(1 << 28)), proposers)
        rows = converse(engine, history, seen)
        seen[drafts] += engine.stats.num_accepted_draft_tokens
        for token_ids, logits in rows:
            np.testing.assert_array_equal(logits.view(np.uint32), cold_logits(token_ids)[:NUM_TOKENS].view(np.uint32))

    check()
    assert all(seen[kind] for kind in ("none", "device", "lookup", "model")), seen

"""SmolLM2-135M-Instruct, end to end, against transformers."""

import inspect
import json.decoder
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.bench.quality import gguf_logits, sample_ids
from tests.support.logits import (
    assert_matches_in_every_order,
    assert_reads_like_transformers,
    compile_model,
    logits_after_chunks,
    logits_side_by_side,
    reference_logits,
    reference_model,
    reference_tokenizer,
    runner_for,
)
from tests.support.processes import peak_mb
from tests.support.schemas import count_valid_samples
from tests.support.server import Server
from warmturn import FinishReason
from warmturn_server.models import hub
from warmturn_server.startup.device_check import compare_logits

pytestmark = pytest.mark.integration

MAX_TOKENS = 48
CONVERSATIONS = [
    ("", ["What is the capital of France?", "List three things to see there.", "Which of them is the oldest?"]),
    (
        "You are a terse tutor.",
        ["Write a Python function that adds 2 numbers.", "  Now say “thanks” in 日本語 🙂", "Bye"],
    ),
]


@pytest.fixture(scope="module", params=["paged", pytest.param("dense", marks=pytest.mark.full)])
def fp32(request, real_model, data_dir):
    with Server(
        real_model, data_dir, "--precision", "fp32", "--kv-cache", request.param, "--prefill-chunk", 24
    ) as server:
        yield server.client


@pytest.fixture(scope="module")
def expected_turns(real_model):
    tokenizer, model, conversations = reference_tokenizer(real_model), reference_model(real_model), []
    for system_prompt, questions in CONVERSATIONS:
        messages, turns = [{"role": "system", "content": system_prompt}] if system_prompt else [], []
        for question in questions:
            messages.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            length = prompt["input_ids"].shape[1]
            ids = model.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)[0, length:].tolist()
            messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
            turns.append((length, tuple(ids), messages[-1]["content"]))
        conversations.append(turns)
    return conversations


def converse(client, system_prompt, questions, max_tokens=MAX_TOKENS):
    session = client.create_session(system_prompt=system_prompt, temperature=0, max_tokens=max_tokens)
    replies = [session.generate(question).result() for question in questions]
    for earlier, later in pairwise(reply.finish.usage for reply in replies):
        assert later.cached_token_count >= earlier.prompt_token_count, "a later turn was not warm"
    return replies


def test_greedy_conversations_equal_transformers(fp32, expected_turns):
    reasons = set()
    for conversation, expected in zip(CONVERSATIONS, expected_turns, strict=True):
        replies = converse(fp32, *conversation)
        assert [(reply.finish.usage.prompt_token_count, reply.ids, reply.text) for reply in replies] == expected
        reasons |= {reply.finish.reason for reply in replies}
    assert reasons == {FinishReason.END_OF_TURN, FinishReason.MAX_TOKENS}


def test_eight_sessions_at_once_give_what_each_gives_alone(fp32):
    def talk(number):
        questions = [f"Tell me about the number {number}. " * (1 + number), "Why?"]
        return [reply.ids for reply in converse(fp32, "Be brief." * (number % 2), questions, 10 + number)]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(talk, range(8)))
    assert together == list(map(talk, range(8)))


def test_the_default_system_prompt_appears_once_also_after_a_clear(fp32, expected_turns):
    session = fp32.create_session(system_prompt="Something else.")
    for everything in (True, False):
        session.clear(include_system_prompt=everything)
        reply = session.generate(CONVERSATIONS[0][1][0], max_tokens=MAX_TOKENS).result()
        assert (reply.finish.usage.prompt_token_count, reply.ids, reply.text) == expected_turns[0][0]


def test_text_with_no_tokens_is_a_normal_turn(fp32):
    assert fp32.create_session().generate("\x04", max_tokens=2).result().ids


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_int8_answers_and_stays_warm(serve, real_model, layout):
    replies = converse(serve("--kv-cache", layout, "--threads", 2, model=real_model).client, *CONVERSATIONS[0])
    assert "Paris" in replies[0].text


def test_accuracy_of_score_and_embed(fp32, real_model):
    token_ids = fp32.tokenize(Path(__file__).with_name("support").joinpath("prose.txt").read_text())[:100]
    print(assert_reads_like_transformers(fp32, real_model, token_ids))


@pytest.mark.parametrize(("count", "least"), [(10, 8), pytest.param(100, 90, marks=pytest.mark.full)])
def test_sampled_json_is_valid(serve, real_model, count, least):
    ended = count_valid_samples(serve(model=real_model).client, count, max_tokens=256)
    print(f"{ended} of {count} samples ended normally")
    assert ended >= least


@pytest.mark.parametrize("length", [1800, pytest.param(8000, marks=pytest.mark.full)])
def test_scoring_never_holds_all_logits(serve, real_model, data_dir, length):
    """Even the shorter text has 350 MB of them. The extra memory includes the KV cache."""
    compile_model(real_model, data_dir, "int8")
    server = serve(model=real_model)
    token_ids = (server.client.tokenize(inspect.getsource(json.decoder)) * 3)[:length]
    before = peak_mb(server, reset=True)
    assert sum(len(token.logits) for token in server.client.logits(token_ids)) == length * 49152
    extra = peak_mb(server) - before
    print(f"{length} tokens: {extra:.0f} MB extra")
    assert extra < 300


@pytest.fixture(scope="module", params=["prose", pytest.param("code", marks=pytest.mark.full)])
def sample(request, real_model):
    """The ids of a text, and transformers' logits for them."""
    token_ids = sample_ids(real_model, request.param)
    assert len(token_ids) == 384
    print(f"\n{request.param}")
    return token_ids, reference_logits(real_model, token_ids)


def mean_kl(label, expected, actual):
    print(f"{label}: mean KL {(kl := compare_logits(None, expected, actual).mean_kl):.4f}")
    return kl


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_accuracy_of_int8(real_model, data_dir, sample, layout):
    token_ids, expected = sample
    runner = runner_for(compile_model(real_model, data_dir, "int8"), layout)
    assert mean_kl(f"int8, {layout}", expected, logits_after_chunks(runner, token_ids, [1] * 384)) <= 0.006


def test_int4_has_well_under_the_divergence_of_q4_0(real_model, data_dir, sample):
    token_ids, expected = sample
    limit = mean_kl("Q4_0", expected, gguf_logits(real_model, token_ids, "Q4_0"))
    runner = runner_for(compile_model(real_model, data_dir, "int4"))
    assert mean_kl("int4, paged", expected, logits_after_chunks(runner, token_ids, [1] * 384)) <= 0.55 * limit < 0.15


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_other_real_weights_match_transformers(tmp_path, name):
    folder = hub.locate(name).folder
    for layout in ("paged", "dense"):
        assert_matches_in_every_order(runner_for(compile_model(folder, tmp_path), layout), folder, atol=1e-3)


def test_gpt2_continues_raw_text_as_transformers_does(serve):
    folder = hub.locate("openai-community/gpt2").folder
    tokenizer, model = reference_tokenizer(folder), reference_model(folder)
    client = serve("--precision", "fp32", model="openai-community/gpt2").client
    text = "A list of rivers."
    session, last_length = client.create_session(system_prompt=text, raw=True, max_tokens=12), 0
    for prompt in (" The longest is the", "", " However, the"):
        ids = tokenizer(text + prompt, return_tensors="pt")
        expected = model.generate(**ids, do_sample=False, max_new_tokens=12)[0, ids["input_ids"].shape[1] :].tolist()
        reply = session.generate(prompt).result()
        assert (list(reply.ids), reply.text) == (expected, tokenizer.decode(expected))
        assert reply.finish.usage.cached_token_count >= max(last_length, 5)
        text, last_length = text + prompt + reply.text, reply.finish.usage.prompt_token_count


@pytest.mark.full
def test_the_largest_smollm2_and_its_accuracy_in_int8(data_dir):
    folder = hub.locate("HuggingFaceTB/SmolLM2-1.7B-Instruct").folder
    token_ids = sample_ids(folder, "prose")
    expected, chunks = reference_logits(folder, token_ids), [70, 1, 57, 1, 1, 20]
    runner = runner_for(compile_model(folder, data_dir), kv_tokens=512)
    np.testing.assert_allclose(
        logits_after_chunks(runner, token_ids, chunks), expected[np.cumsum(chunks) - 1], atol=1e-3
    )
    for (_, position), row in logits_side_by_side(runner, [token_ids[:60], token_ids[:9]], [33, 1]).items():
        np.testing.assert_allclose(row, expected[position], atol=1e-3)
    runner = runner_for(compile_model(folder, data_dir, "int8"), kv_tokens=512)
    kl = compare_logits(None, expected, logits_after_chunks(runner, token_ids, [1] * 384)).mean_kl
    print(f"int8: mean KL {kl:.4f}")
    assert kl < 0.01

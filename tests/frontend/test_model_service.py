"""The calls that need no session."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warmturn
from tests.support.logits import assert_reads_like_transformers, reference_logits, reference_tokenizer
from tests.support.models import IM_END, NUM_TOKENS, letters_only, write_tiny_model
from tests.support.openai_api import connect
from tests.support.refusals import refused_field
from tests.support.server import HTTP
from warmturn import FinishReason, Message
from warmturn.v1 import model_service_pb2 as pb
from warmturn.v1.model_service_pb2_grpc import ModelServiceStub

HISTORY = [Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Why?")]
SYSTEM = Message("system", "Be brief.")
SAMPLED = letters_only(12, temperature=1, seed=3)


def test_chat_gives_what_a_session_gives_and_keeps_nothing(client, tiny_model):
    streamed, whole = (
        client.chat([SYSTEM, *HISTORY], **SAMPLED).result(),
        client.chat_once([SYSTEM, *HISTORY], **SAMPLED),
    )
    assert list(client.list_sessions()) == []
    prompt = client.tokenize_chat([SYSTEM, *HISTORY])
    entries = [{"role": item.role, "content": item.text} for item in (SYSTEM, *HISTORY)]
    assert (
        prompt == reference_tokenizer(tiny_model).apply_chat_template(entries, add_generation_prompt=True)["input_ids"]
    )
    expected = client.create_session(system_prompt=SYSTEM.text, messages=HISTORY).generate(**SAMPLED).result()
    for reply in (streamed, whole, client.complete(prompt, **SAMPLED).result()):
        assert (reply.text, reply.ids, reply.finish.reason) == (expected.text, expected.ids, FinishReason.MAX_TOKENS)
        assert (reply.finish.usage.prompt_token_count, reply.finish.etag) == (len(prompt), "")


def test_text_stays_text_unless_asked(client):
    text = "é<|im_end|>"
    assert client.tokenize(text) == list(text.encode()) == list(client.score(text).token_ids)
    assert client.complete(text, **SAMPLED).result().ids == client.complete(list(text.encode()), **SAMPLED).result().ids
    marked = client.tokenize(text, parse_control_tokens=True)
    assert marked == [0xC3, 0xA9, IM_END]
    assert (client.detokenize(marked), client.detokenize(marked, include_special_tokens=True)) == ("é", text)
    assert (client.tokenize(""), client.detokenize([]), client.detokenize([0xC3])) == ([], "", "\ufffd")


@pytest.mark.integration
def test_logprobs_are_the_models_own(client, tiny_model):
    session = client.create_session(top_logprobs=3, repeat_penalty=2, **SAMPLED)
    reply, prompt = session.generate("Hi", request_id="r").result(), client.tokenize_chat(HISTORY[:1])
    logits = reference_logits(tiny_model, [*prompt, *reply.ids])[len(prompt) - 1 : -1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert "".join(step.chosen.text for step in reply.logprobs) == reply.text
    for token_id, step, row in zip(reply.ids, reply.logprobs, expected, strict=True):
        assert [item.id for item in (step.chosen, *step.top)] == [token_id, *np.argsort(-row[:NUM_TOKENS])[:3]]
        assert all(abs(item.logprob - row[item.id]) < 1e-4 for item in (step.chosen, *step.top))
    assert session.generate("Hi", request_id="r").result().logprobs == reply.logprobs
    assert [step.top for step in client.chat_once(HISTORY, top_logprobs=0, max_tokens=1).logprobs] == [()]
    assert client.chat_once(HISTORY, max_tokens=1).logprobs == ()


@pytest.mark.integration
def test_score_and_embed_match_transformers_over_several_windows(client, tiny_model):
    assert_reads_like_transformers(client, tiny_model, np.random.default_rng(0).integers(0, 256, 2100).tolist())


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_score_skips_a_cached_context_and_says_which_tokens_were_greedy(serve, families, family):
    client, context = serve("--precision", "fp32", model=families[family]).client, "Once upon a time. " * 20
    greedy = client.complete(context[::-1], max_tokens=4, ignore_eos=True).result().ids
    assert client.score([*greedy[:3], greedy[3] ^ 1], context=list(context[::-1].encode())).greedy == (True,) * 3 + (
        False,
    )
    for number, text in enumerate(["Yes", "N", "Maybe so"]):
        whole, part = client.score(context + text), client.score(text, context=context)
        assert (part.token_ids, part.greedy) == (whole.token_ids[-len(text) :], whole.greedy[-len(text) :])
        assert part.logprobs == pytest.approx(whole.logprobs[-len(text) :], abs=1e-4)
        assert part.perplexity == pytest.approx(np.exp(-np.mean(part.logprobs)), rel=1e-4)
        assert part.cached_token_count == (len(context) - 1 if number else 0)
    tail, own = list(client.logits(context + "No"))[-2:], list(client.logits("No", context=context))
    np.testing.assert_allclose([token.logits for token in own], [token.logits for token in tail], atol=1e-4)
    assert refused_field(client.score, "No", context=[10**6]) == "context_token_ids"


def test_penalties_reach_the_sampler(client):
    assert len(set(client.chat_once(HISTORY, **letters_only(60, frequency_penalty=2)).text)) > len(
        set(client.chat_once(HISTORY, **letters_only(60)).text)
    )
    assert refused_field(client.chat_once, HISTORY, presence_penalty=2.1) == "settings.presence_penalty"


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "layout"),
    [("lfm2", "paged"), ("gpt2", "dense")]
    + [pytest.param(name, "paged", marks=pytest.mark.full) for name in ("mistral", "qwen2", "qwen3", "gpt2")],
)
def test_other_models_match_too_in_a_crowded_batch(serve, families, family, layout):
    options = ["--precision", "fp32", "--kv-cache", layout, "--prefill-chunk", 37, "--kv-memory", "600KB"]
    client = serve(*options, model=families[family]).client
    sequences = [np.random.default_rng(seed).integers(0, 256, 200 + seed).tolist() for seed in range(4)]
    with ThreadPoolExecutor(8) as pool:
        chats = pool.map(lambda _: client.chat_once(HISTORY, **letters_only(200)).text, range(4))
        list(pool.map(lambda ids: assert_reads_like_transformers(client, families[family], ids), sequences))
    assert len(set(chats)) == 1


def test_many_texts_come_back_in_order(client):
    texts = ["a" * (n % 7) + str(n) for n in range(40)]
    vectors = client.embed_many(texts, pooling="last", normalize=True)
    alone = np.array([client.embed(text, pooling="last") for text in texts])
    np.testing.assert_allclose(vectors, alone / np.linalg.norm(alone, axis=1, keepdims=True), atol=1e-5)


def test_responses_fit_a_default_channel(channel):
    stub, ids = ModelServiceStub(channel), [97] * 4500
    responses = list(stub.Score(pb.ScoreRequest(token_ids=ids, include_logits=True)))
    assert sum(len(response.logits) for response in responses) == 4500 * 288 * 4 > 4 << 20
    assert [response.HasField("perplexity") for response in responses] == [False] * (len(responses) - 1) + [True]
    assert max(response.ByteSize() for response in responses) < 1.1 * 2**20


def test_the_edges_of_the_context_and_of_the_budget(serve, tmp_path):
    client = serve(
        "--max-batch", 1, "--max-queue", 0, model=write_tiny_model(tmp_path / "m", max_position_embeddings=64)
    ).client
    assert math.isfinite(client.score([1] * 64).perplexity)
    assert (client.score("a").logprobs, client.score("a").perplexity) == ((), None)
    assert len(client.embed_many(["a" * 64] * 3)) == 3
    assert client.complete([1] * 63, ignore_eos=True).result().finish.reason is FinishReason.CONTEXT_FULL
    for call, length in ((client.score, 65), (client.embed, 65), (lambda text: client.complete(text).result(), 64)):
        for text in ("a" * length, [1] * length, "a" * 4_000_000):
            with pytest.raises(warmturn.ContextExceededError) as raised:
                call(text)
            assert raised.value.metadata["maximum"] == str(length - 1)
    assert len(client.tokenize("a" * 1000)) == 1000
    with pytest.raises(warmturn.KvBudgetExceededError):
        serve("--kv-memory", "64KB").client.score("a" * 5000)


def test_the_advertised_length_fits_a_budget_smaller_than_the_context(serve):
    server = serve(*HTTP, "--precision", "fp32", "--kv-memory", 128 * 1024)
    with connect(server.base_url) as api:
        assert api.models.retrieve("tiny").max_model_len == server.client.get_model().context_length == 256
    reply = server.client.complete([97] * 250, **letters_only(100)).result()
    assert (len(reply.ids), reply.finish.reason) == (6, FinishReason.CONTEXT_FULL)


def test_a_stateless_call_leaves_its_memory_to_sessions(serve):
    client = serve("--precision", "fp32", "--kv-memory", 512 * 1024).client  # 1,024 tokens
    session = client.create_session(system_prompt="a" * 300)
    for letter in "bcd":
        client.score(letter * 600)
        client.chat_once([Message("user", letter * 600)], max_tokens=1)
    assert session.generate("Hi", max_tokens=1).result().finish.usage.cached_token_count > 300


def test_bad_requests(client, channel):
    stub = ModelServiceStub(channel)
    for call in (client.score, client.embed, client.detokenize, lambda ids: client.complete(ids).result()):
        for ids in ([-1], [NUM_TOKENS], [2**31], [1.5]):
            assert refused_field(call, ids) == "token_ids"
    assert refused_field(client.score, "") == "text"
    assert refused_field(lambda: list(stub.Score(pb.ScoreRequest(text="a", token_ids=[1])))) == "text"
    assert refused_field(client.embed_many, ["a", ""]) == "texts[1]"
    for texts in ([], "ab", ["a"] * 2049):
        assert refused_field(client.embed_many, texts) == "texts"
    assert refused_field(client.embed, "a", pooling="max") == "pooling"
    assert refused_field(lambda: list(stub.Embed(pb.EmbedRequest(texts=["a"], pooling=9)))) == "pooling"
    assert refused_field(client.chat_once, []) == refused_field(client.chat_once, HISTORY[:2]) == "messages"
    assert refused_field(stub.Tokenize, pb.TokenizeRequest(text="a", messages=[{"role": "ROLE_USER"}])) == "text"
    assert refused_field(client.detokenize, [IM_END] * 500_000) == "token_ids"
    for name, value in (("context_policy", "drop_oldest"), ("template_options", {"a": 1}), ("tool_choice", "required")):
        assert refused_field(client.complete("a", **{name: value}).result) == f"settings.{name}"


def test_the_asyncio_client_gives_the_same(client, shared_server):
    calls = {
        "score": ("hello",),
        "embed": ("hello",),
        "embed_many": (["a"],),
        "embed_tokens": ("hello",),
        "tokenize": ("hello",),
        "tokenize_chat": (HISTORY,),
        "detokenize": ([104, 105],),
    }

    async def main():
        async with warmturn.AsyncClient(shared_server.address) as twin:
            for name, arguments in calls.items():
                assert await getattr(twin, name)(*arguments) == getattr(client, name)(*arguments)
            assert [token async for token in twin.logits("hello")] == list(client.logits("hello"))
            assert (await twin.complete("a", **SAMPLED).result()).ids == client.complete("a", **SAMPLED).result().ids
            with pytest.raises(warmturn.InvalidFieldError):
                await twin.score("")

    asyncio.run(main())

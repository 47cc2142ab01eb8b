"""Generate, through a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

import warmturn
from tests.support.models import END_OF_TEXT, END_THINK, IM_END, TEMPLATE, letters_only, write_tiny_model
from warmturn import FinishReason, Message
from warmturn.v1 import session_service_pb2 as pb

ENDLESS = letters_only(2**31 - 1)


def spelling(text):
    """Settings that make the tiny model write these distinct bytes in order: each is penalised once used."""
    return {
        "token_bias": {byte: 1000 - 20 * i for i, byte in enumerate(text)},
        "repeat_penalty": 1000,
        "repeat_window": 99,
    }


def assert_next_turn_equals_cold(client, session):
    cold = client.create_session().generate(messages=[*session.messages(), Message("user", "And?")], **letters_only(20))
    assert session.generate("And?", **letters_only(20)).result().ids == cold.result().ids


def test_the_stream_is_tokens_and_then_one_finish(client, stub):
    request = pb.GenerateRequest(session_id=client.create_session().id, prompt="Hi", settings=letters_only(5))
    *tokens, last = stub.Generate(request)
    assert [event.WhichOneof("event") for event in [*tokens, last]] == ["token"] * 5 + ["finish"]
    assert [list(event.token.ids) for event in tokens] == [[ord(event.token.text)] for event in tokens]
    usage, timings = last.finish.usage, last.finish.timings
    assert (usage.prompt_token_count, usage.cached_token_count, usage.generated_token_count) == (21, 0, 5)
    assert min(part.ToNanoseconds() for part in (timings.queue, timings.prefill, timings.decode)) > 0


@pytest.mark.parametrize(
    ("settings", "text", "count", "reason"),
    [
        (spelling([*b"ABC", IM_END]), "ABC", 4, FinishReason.END_OF_TURN),
        ({**spelling(b"ABC,DEF"), "stop": ["C,D"]}, "AB", 5, FinishReason.STOP),
        ({**spelling(b"ABC,DGH"), "stop": ["GHI"], "max_tokens": 7}, "ABC,DGH", 7, FinishReason.MAX_TOKENS),
        ({**spelling(b"ABC"), "stop": ["BC"], "max_tokens": 3}, "A", 3, FinishReason.STOP),
        ({**spelling(b"ABC"), "stop": ["A"]}, "", 1, FinishReason.STOP),
        ({**spelling("A🙂".encode()), "max_tokens": 5}, "A🙂", 5, FinishReason.MAX_TOKENS),
        ({**spelling("A🙂".encode()), "max_tokens": 3}, "A\ufffd", 3, FinishReason.MAX_TOKENS),
        ({**spelling([END_OF_TEXT, END_THINK, 65]), "max_tokens": 3}, "</think>A", 3, FinishReason.MAX_TOKENS),
        ({"token_bias": {IM_END: 100}, "ignore_eos": True, "max_tokens": 3}, "", 3, FinishReason.MAX_TOKENS),
    ],
)
def test_every_ending_is_stored_as_it_was_seen(client, settings, text, count, reason):
    session = client.create_session()
    if "repeat_penalty" in settings and IM_END in settings["token_bias"]:
        settings = {**settings, "repeat_window": 5}  # short of the prompt's own end token
    reply = session.generate("hi", **settings).result()
    assert (reply.text, len(reply.ids), reply.finish.reason) == (text, count, reason)
    assert reply.finish.usage.generated_token_count == count
    assert list(session.messages()) == [Message("user", "hi"), Message("assistant", text)]
    assert_next_turn_equals_cold(client, session)


def test_a_turn_overrides_its_session_which_overrides_the_model(serve, tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 5, "eos_token_id": [7, END_OF_TEXT]}))
    client = serve(model=folder).client
    assert client.get_model().default_settings == {"temperature": 5, "max_tokens": 1024}

    def texts(session_settings, **turn_settings):
        sessions = [client.create_session(**letters_only(20), **session_settings) for _ in range(2)]
        return {session.generate("Hi", **turn_settings).result().text for session in sessions}

    assert len(texts({})) == 2
    assert len(greedy := texts({"temperature": 0})) == 1
    assert texts({"temperature": 2}, temperature=0) == greedy
    assert len(texts({"temperature": 0}, temperature=2)) == 2
    assert len(texts({"seed": 0})) == 1
    assert len(client.create_session().generate("Hi", ignore_eos=True).result().ids) == 1024
    for end in (7, END_OF_TEXT, IM_END):
        reply = client.create_session().generate("Hi", token_bias={end: 1000}).result()
        assert (reply.text, reply.ids, reply.finish.reason) == ("", (end,), FinishReason.END_OF_TURN)


def test_the_template_sees_the_time_when_the_session_was_created(serve, tmp_path):
    template = "{{ strftime_now('%H:%M:%S.%f') }}" + TEMPLATE
    session = serve(model=write_tiny_model(tmp_path / "model", template=template)).client.create_session()
    first, second = (session.generate("Hi", **letters_only(3)).result().finish.usage for _ in range(2))
    assert second.cached_token_count >= first.prompt_token_count


def test_a_reported_seed_repeats_the_turn_beside_other_requests(client):
    def sample(seed):
        return client.create_session().generate("Hi", **letters_only(60, temperature=1.5, seed=seed)).result()

    first = sample(None)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(sample, [None, None, first.finish.seed, *[None] * 5]))
    assert [reply.text == first.text for reply in replies] == [index == 2 for index in range(8)]


def test_a_retry_replays_the_committed_turn(client):
    session = client.create_session()
    request = {"request_id": "r/1 é", "etag": session.info().etag, **letters_only(9, temperature=2)}
    first = session.generate("Hi", **request).result()
    session.generate("Later", max_tokens=1).result()
    before = session.info()
    assert session.generate("Hi", **request).result() == replace(first, finish=replace(first.finish, replayed=True))
    with pytest.raises(warmturn.InvalidFieldError, match=r"request_id .* was used for a different request"):
        session.generate("Something else", **request).result()
    assert session.info() == before
    assert not client.create_session().generate("Hi", **request | {"etag": ""}).result().finish.replayed


def test_a_busy_session_refuses_changes_and_allows_reads(client):
    session = client.create_session()
    before = session.info()
    with session.generate("Hi", **ENDLESS) as running:
        next(running)
        changes = [
            session.clear,
            session.delete,
            lambda: session.update(seed=1),
            lambda: session.generate("?").result(),
        ]
        for change in [*changes, lambda: session.append(Message("user", "?"))]:
            with pytest.raises(warmturn.SessionBusyError) as raised:
                change()
            assert raised.value.code is grpc.StatusCode.ABORTED
        assert (session.info(), list(session.messages())) == (before, [])
        assert client.create_session().generate("Hi", **letters_only(5)).result().text


def test_a_cancelled_turn_leaves_nothing_and_can_be_retried_at_once(client):
    session = client.create_session()
    session.generate("Hi", **letters_only(5)).result()
    before = session.info()
    for _ in range(30):
        with session.generate("Go on", request_id="again", **ENDLESS) as running:
            next(running)
    assert session.info() == before
    assert_next_turn_equals_cold(client, session)


def test_a_deadline_or_a_lost_connection_leaves_nothing(client, shared_server):
    session = client.create_session()
    before = session.info()
    with pytest.raises(warmturn.DeadlineExceededError):
        session.generate("Hi", timeout=0.3, **ENDLESS).result()
    with warmturn.Client(shared_server.address) as other:
        next(running := other.session(session.id).generate("Hi", **ENDLESS))
    assert running.finish is None
    assert session.info() == before
    assert_next_turn_equals_cold(client, session)


def test_an_abandoned_prefill_changes_nothing(client, shared_server):
    session = client.create_session(system_prompt="Be brief.")
    before, slow = session.info(), "x" * 130_000
    with warmturn.Client(shared_server.address, timeout=0.5) as hasty:
        for call in (
            lambda: hasty.create_session(system_prompt=slow),
            lambda: hasty.session(session.id).update(system_prompt=slow, seed=1),
            lambda: hasty.session(session.id).append(Message("user", slow)),
        ):
            with pytest.raises(warmturn.DeadlineExceededError):
                call()
    assert list(client.list_sessions()) == [before]
    assert session.generate("Hi", **letters_only(9)).result().text == (
        client.create_session(system_prompt="Be brief.").generate("Hi", **letters_only(9)).result().text
    )


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_the_edge_of_the_context(serve, tmp_path, layout):
    client = serve("--kv-cache", layout, model=write_tiny_model(tmp_path / "model", max_position_embeddings=100)).client

    def ask(session, prompt_tokens):
        return session.generate("x" * (prompt_tokens - 19), **ENDLESS).result()

    for prompt_tokens in (90, 99):
        reply = ask(client.create_session(), prompt_tokens)
        assert (reply.finish.usage.prompt_token_count, len(reply.text)) == (prompt_tokens, 100 - prompt_tokens)
        assert reply.finish.reason is FinishReason.CONTEXT_FULL
    session = client.create_session()
    before = session.info()
    for prompt_tokens in (100, 101):
        with pytest.raises(warmturn.ContextExceededError, match=f"has {prompt_tokens} tokens.*of 100") as raised:
            ask(session, prompt_tokens)
        assert raised.value.code is grpc.StatusCode.OUT_OF_RANGE
        assert raised.value.metadata == {"actual": str(prompt_tokens), "maximum": "99"}
    with pytest.raises(warmturn.ContextExceededError, match="at least"):
        session.update(system_prompt="x" * 3_000_000)
    with pytest.raises(warmturn.ContextExceededError, match="at least 5000 tokens"):
        session.append(*[Message("user", "")] * 5000)
    with pytest.raises(warmturn.ContextExceededError):
        client.create_session(system_prompt="x" * 100)
    assert session.info() == before


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_a_small_budget_slows_sessions_but_changes_no_answer(serve, client, layout):
    small = serve("--precision", "fp32", "--kv-cache", layout, "--kv-memory", "256KiB").client

    def converse(server, number):
        session = server.create_session(
            system_prompt=f"Reader {number}", **letters_only(60, temperature=1, seed=number)
        )
        return [session.generate(f"Question {turn}").result() for turn in range(3)]

    with ThreadPoolExecutor(12) as pool:
        crowded = list(pool.map(converse, [small] * 12, range(12)))
    for number, replies in enumerate(crowded):
        assert [reply.text for reply in replies] == [reply.text for reply in converse(client, number)]
    assert any(replies[2].finish.cache_source == "disk" for replies in crowded)

    session = small.create_session()
    with pytest.raises(warmturn.KvBudgetExceededError, match="raise --kv-memory") as raised:
        session.generate("x" * 600, **ENDLESS).result()
    capacity = small.get_model().kv_capacity_tokens
    assert int(raised.value.metadata["maximum"]) == capacity <= 512
    assert session.info().message_count == 0

    reply = session.generate("Hi", **ENDLESS).result()
    assert reply.finish.reason is FinishReason.CONTEXT_FULL
    assert reply.finish.usage.prompt_token_count + len(reply.ids) == capacity
    assert list(session.messages())[1].text == reply.text
    filling = small.complete([97] * capacity, **letters_only(9)).result()
    assert (len(filling.ids), filling.finish.reason) == (1, "context_full")

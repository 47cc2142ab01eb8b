"""Turns that outlive their calls and their replicas."""

import asyncio
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import warmturn
from tests.support.heavy import connect, write_keys
from tests.support.metrics import metric
from tests.support.models import letters_only, write_tiny_model
from tests.support.programs import eventually, free_port
from tests.support.refusals import refused_field, refuses
from tests.support.scripted import write_scripted_model
from warmturn import Message, RunningTurn, Tool
from warmturn.v1 import session_service_pb2 as pb

ENDLESS = letters_only(10**6, temperature=1)


def read(turn, count):
    """Returns the text of at least `count` tokens. The tiny model writes one letter for each."""
    while len(turn.text) < count:
        next(turn)
    return turn.text


def test_a_turn_goes_on_alone_and_is_watched_and_stopped_from_any_replica(serve, store_url):
    replicas = [serve("--store", store_url).client for _ in range(2)]
    session = replicas[0].create_session(messages=[Message("user", "Old")], **ENDLESS)
    far, request = replicas[1].session(session.id), {"keep_message_count": 0, "detach": True, "request_id": "r"}
    with session.generate("Hi", context="SECRET", **request) as turn:
        seen = read(turn, 5)
    assert (far.info().running_turn, far.info().message_count) == (
        RunningTurn("r", (Message("user", "Hi"),), 0, False),
        1,
    )
    for call in (far.clear, far.generate("Other", detach=True).result, session.generate("Hi", request_id="r").result):
        assert refuses(call, warmturn.SessionBusyError)
    assert refused_field(far.generate("Other", **request).result) == "request_id"

    watchers = [own.watch("r", skip_token_count=count) for own in (session, far) for count in (0, 3)]
    watchers.append(far.generate("Hi", context="SECRET", **request))
    assert all(read(watcher, len(seen) + 50) for watcher in watchers)
    assert far.cancel_turn("r")
    question, reply = far.messages()
    assert (question.text, reply.text.startswith(seen), far.info().running_turn) == ("Hi", True, None)
    results = [watcher.result() for watcher in watchers]
    assert [own.text for own in results] == [reply.text[count:] for count in (0, 3, 0, 3, 0)]
    assert {(own.finish.reason, own.finish.replayed, own.finish.etag) for own in results} == {
        ("cancelled", False, far.info().etag)
    }
    late = far.watch("r", skip_token_count=7).result()
    assert (late.text, late.ids, late.finish.replayed) == (reply.text[7:], results[0].ids[7:], True)
    assert refused_field(far.watch("r", skip_token_count=10**7).result) == "skip_token_count"
    assert refuses(far.watch("other").result, warmturn.TurnNotFoundError)


def test_without_request_ids_the_server_chooses_one_and_a_watcher_finds_it(client, stub):
    session = client.create_session(**ENDLESS)
    assert refused_field(session.generate(detach=True).result) == "prompt"
    next(call := stub.Generate(pb.GenerateRequest(session_id=session.id, prompt="Hi", detach=True)))
    call.cancel()
    next(watch := stub.WatchTurn(pb.WatchTurnRequest(session_id=session.id)))
    assert session.cancel_turn(session.info().running_turn.request_id)
    assert list(watch)[-1].finish.etag == session.info().etag


def test_an_ordinary_turn_is_watched_once_it_is_committed(client):
    session = client.create_session(**ENDLESS)
    next(turn := session.generate("Hi"))
    watcher = session.watch(turn.request_id)
    session.cancel_turn()
    assert watcher.result().text == turn.result().text
    with session.generate("Dropped") as turn:
        next(turn)
        watcher = session.watch(turn.request_id)
    assert refuses(watcher.result, warmturn.TurnNotFoundError)


def test_reasoning_calls_and_held_back_text_resume_exactly_at_every_token(serve, tmp_path):
    script = [
        "<think>",
        "Hm",
        ".",
        "</think>",
        "é",
        "ST",
        "!",
        "<tool_call>",
        '\n{"name": "f", "arguments": {}}\n',
        "</tool_call>",
    ]
    bias = write_scripted_model(tmp_path / "model", "qwen3", {"reply": script})["reply"]
    settings = {"token_bias": bias, "separate_reasoning": True, "stop": "STOP", "top_logprobs": 1}
    session = serve(model=tmp_path / "model").client.create_session(tools=[Tool("f")], **settings)
    whole = session.generate("Hi", detach=True, request_id="r").result()
    assert (whole.reasoning, whole.text, len(whole.tool_calls), whole.finish.replayed) == ("Hm.", "éST!", 1, False)
    rests = [session.watch("r", skip_token_count=count).result() for count in range(len(script) + 2)]
    assert [rest.reasoning for rest in rests[:4]] == ["Hm.", "Hm.", ".", ""]
    assert [rest.text for rest in rests[4:8]] == ["éST!", "ST!", "ST!", ""]
    assert [rest.tool_calls for rest in rests[-3:]] == [whole.tool_calls, (), ()]
    assert [(rest.ids, rest.logprobs) for rest in rests] == [
        (whole.ids[n:], whole.logprobs[n:]) for n in range(len(rests))
    ]


@pytest.mark.integration
def test_killing_the_replica_under_20_turns_ends_each_of_them_once(serve, store_url):
    metrics = f"127.0.0.1:{free_port()}"
    options = "--store", store_url, "--lease", "2s", "--precision", "fp32"
    doomed, survivor = serve(*options), serve(*options, "--metrics-listen", metrics)
    sessions = [
        doomed.client.create_session(messages=[Message("user", "Old")], **letters_only(600, temperature=1))
        for _ in range(20)
    ]
    turns = [own.generate(own.id, context="x", keep_message_count=0, detach=True, request_id="r") for own in sessions]
    seen = [read(turn, 3) for turn in turns]
    sessions = [survivor.client.session(own.id) for own in sessions]
    watchers = [own.watch("r") for own in sessions[:5]]
    doomed.kill()
    assert all(own.info().running_turn for own in sessions)
    eventually(lambda: not any(own.info().running_turn for own in sessions), 120)

    def rest_of(watcher):
        try:
            return watcher.result().text
        except warmturn.ReplyRestartedError:  # another batch may round a sample the other way
            return None

    num_held = 0
    for session, text in zip(sessions, seen, strict=True):
        question, reply = session.messages()
        assert (question.text, len(reply.text)) == (session.id, 600)
        if (rest := rest_of(session.watch("r", skip_token_count=len(text)))) is not None:
            assert text + rest == reply.text
            num_held += 1
    assert num_held >= 18
    assert [watcher.result().text for watcher in watchers] == [list(own.messages())[1].text for own in sessions[:5]]
    eventually(lambda: metric(metrics, "calls_total", method="DetachedTurn", code="OK") == 20)
    assert "Traceback" not in survivor.log


def test_watchers_are_told_when_the_next_replica_writes_other_text(serve, store_url, tmp_path):
    options = "--store", store_url, "--lease", "1s"
    frozen, other = serve(*options), serve(*options, model=write_tiny_model(tmp_path / "other", seed=1))
    session = other.client.session(frozen.client.create_session(**letters_only(10**6)).id)
    next(turn := frozen.client.session(session.id).generate("Hi", detach=True, request_id="r"))
    old = read(live := session.watch("r"), 40)
    frozen.kill()
    turn.cancel()
    with pytest.raises(warmturn.ReplyRestartedError):
        read(live, 10**6)
    resumed = session.watch("r", skip_token_count=len(old))
    assert refuses(resumed.result, warmturn.ReplyRestartedError)
    read(live, 40)
    assert session.cancel_turn()
    text = list(session.messages())[1].text
    assert (live.result().text, resumed.result().text, text.startswith(old)) == (text, text, False)
    assert refuses(session.watch("r", skip_token_count=len(old)).result, warmturn.ReplyRestartedError)


def test_a_replica_that_wakes_after_a_takeover_adds_nothing(serve, valkey_server):
    frozen, other = (serve("--store", valkey_server.url, "--lease", "1s") for _ in range(2))
    session = frozen.client.create_session(**ENDLESS)
    seen = read(turn := session.generate("Hi", detach=True), 20)
    os.kill(frozen.process.pid, signal.SIGSTOP)
    try:
        assert other.client.session(session.id).cancel_turn()
    finally:
        os.kill(frozen.process.pid, signal.SIGCONT)
    assert turn.result().text.startswith(seen)
    assert list(session.messages()) == [Message("user", "Hi"), Message("assistant", turn.text)]


@pytest.mark.integration
def test_a_drain_waits_for_a_turn_and_a_restart_finishes_one_that_took_too_long(serve, tmp_path):
    options = "--store", f"sqlite:{tmp_path}/sessions.db", "--drain", "4s"
    server = serve(*options)
    for name, count in (("short", 700), ("long", 10**6)):
        with server.client.create_session(session_id=name).generate("Hi", detach=True, **letters_only(count)) as turn:
            seen = read(turn, 3)
    server.stop()
    assert (server.process.returncode, "Traceback" in server.log) == (0, False)
    server = serve(*options)
    assert server.client.session("long").cancel_turn()
    short, long = (list(server.client.session(name).messages())[1].text for name in ("short", "long"))
    assert (len(short), long.startswith(seen), server.log.count("taking over")) == (700, True, 1)


def test_a_turn_that_fails_tells_its_watchers_and_frees_the_session(serve, store_url):
    session = serve("--store", store_url).client.create_session(**letters_only(20))
    with session.generate("Hi", detach=True, request_id="r", json_schema={"const": 1, "not": {}}) as turn:
        assert refuses(turn.result, warmturn.SchemaViolatedError)
    assert refuses(session.watch("r").result, warmturn.SchemaViolatedError)
    assert (session.info().running_turn, session.info().message_count) == (None, 0)
    assert session.generate("Hi", detach=True, request_id="r", max_tokens=3).result().text
    assert len(session.watch("r").result().ids) == 3


def test_a_turn_that_outlived_ten_replicas_is_given_up(serve, tmp_path):
    server = serve("--store", url := f"sqlite:{tmp_path}/sessions.db")
    next(server.client.create_session(session_id="s", **ENDLESS).generate("Hi", detach=True, request_id="r"))
    server.kill()
    with closing(sqlite3.connect(tmp_path / "sessions.db")) as sql, sql:
        sql.execute("UPDATE detached SET progress = CAST(json_set(CAST(progress AS TEXT), '$.num_runs', 10) AS BLOB)")
    session = serve("--store", url).client.session("s")
    with pytest.raises(warmturn.WarmturnError, match="cut off 10 times"):
        session.watch("r").result()
    assert session.generate("Again", max_tokens=2).result().text


def test_a_turn_waits_out_a_store_outage(serve, valkey_server):
    metrics = f"127.0.0.1:{free_port()}"
    server = serve("--store", valkey_server.url, "--lease", "1s", "--metrics-listen", metrics)
    session = server.client.create_session(**letters_only(1500, temperature=1))
    with session.generate("Hi", detach=True, request_id="r") as turn:
        seen = read(turn, 3)
    valkey_server.kill()
    eventually(lambda: metric(metrics, "calls_total", method="DetachedTurn", code="UNAVAILABLE"))
    valkey_server.start()
    server.client.retry_seconds = 30
    reply = session.watch("r").result()
    assert (reply.text.startswith(seen), len(reply.text), session.info().message_count) == (True, 1500, 2)


def test_a_turn_counts_once_against_its_tenants_quota_whoever_listens(serve, tmp_path):
    server = serve("--api-keys", write_keys(tmp_path / "keys.toml", {"one": {"max_concurrent_requests": 2}}))
    with connect(server, "one") as client:
        first, second, third = (client.create_session(**ENDLESS) for _ in range(3))
        next(attached := first.generate("Hi", detach=True))
        with second.generate("Hi", detach=True) as turn:
            next(turn)
        next(second.watch(turn.request_id))
        assert refuses(third.generate("Hi", detach=True).result, warmturn.QuotaExceededError)
        assert second.cancel_turn()
        eventually(lambda: not refuses(third.generate("Hi", max_tokens=1).result, warmturn.QuotaExceededError))
        assert next(attached)
        first.cancel_turn()


def test_twin_calls_start_one_turn(client):
    session = client.create_session(**letters_only(300, temperature=1))
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: session.generate("Hi", detach=True, request_id="r").result().text, range(4)))
    assert [message.text for message in session.messages()] == ["Hi", *texts]


def test_the_asyncio_client(client, shared_server):
    async def main():
        async with warmturn.AsyncClient(shared_server.address) as aio:
            session = await aio.create_session(labels={"user": "1"}, **ENDLESS)
            await session.warm()
            async with session.generate("Hi", context="x", detach=True) as turn:
                first = await anext(turn)
            watcher = session.watch((await session.info()).running_turn.request_id, skip_token_count=len(first.ids))
            await session.cancel_turn()
            stored = [item async for item in session.transcript()][1]
            assert (stored.message.text, stored.finish_reason) == (
                first.text + (await watcher.result()).text,
                "cancelled",
            )
            assert [info.preview async for info in aio.list_sessions(labels={"user": "1"})] == ["Hi"]
            assert await aio.delete_sessions({"user": "1"}) == 1

    asyncio.run(main())

"""Forks, rewinds, exports and imports."""

import hashlib
import json
import zlib
from dataclasses import replace

import numpy as np
import pytest

import warmturn
from tests.support.models import letters_only, write_tiny_model
from tests.support.refusals import refused_field
from warmturn import Message, ToolCall
from warmturn.v1 import session_service_pb2 as pb


@pytest.fixture
def session(client):
    session = client.create_session(system_prompt="Be brief, één.", ttl=3600, **letters_only(9))
    for turn in range(3):
        session.generate(f"Question {turn}\r\n\u2028🙂", request_id=str(turn)).result()
    return session


def ask(session):
    return session.generate("And?").result()


def test_a_fork_starts_warm_and_goes_its_own_way(client, session):
    before, messages = session.info(), list(session.messages())
    fork, early = session.fork("twin"), session.fork(keep_message_count=2)
    assert (fork.id, fork.info().routing_key, early.fork().info().routing_key) == ("twin", session.id, session.id)
    assert (list(fork.messages()), list(early.messages())) == (messages, messages[:2])
    reply = ask(fork)
    assert (reply.finish.cache_source, reply.finish.cache_miss) == ("shared", None)
    assert session.info() == before
    assert ask(session).ids == reply.ids
    session.delete()
    assert ask(fork).finish.cache_miss is None
    assert not early.generate("Other", request_id="0").result().finish.replayed
    with pytest.raises(warmturn.SessionExistsError):
        early.fork("twin")
    assert refused_field(early.fork, "no/slash") == "new_session_id"


def test_a_rewind_regenerates_or_edits(session, stub):
    messages = list(session.messages())
    page_token = stub.ListMessages(pb.ListMessagesRequest(session_id=session.id, page_size=1)).next_page_token
    assert session.rewind(5).message_count == 5
    reply = session.generate(request_id="2").result()
    assert (reply.text, reply.finish.replayed) == (messages[5].text, False)
    assert reply.finish.usage.cached_token_count == reply.finish.usage.prompt_token_count - 1
    session.rewind(2)
    assert session.generate(messages[0].text, request_id="0").result().finish.replayed
    assert list(session.messages()) == messages[:2]
    assert refused_field(stub.ListMessages, pb.ListMessagesRequest(session_id=session.id, page_token=page_token))
    for count in (-1, 3):
        assert refused_field(session.rewind, count) == "keep_message_count"
        assert refused_field(session.fork, keep_message_count=count) == "keep_message_count"
    assert refused_field(stub.RewindSession, pb.RewindSessionRequest(session_id=session.id)) == "keep_message_count"
    with pytest.raises(warmturn.StaleEtagError):
        session.rewind(0, etag="old")


def test_a_ttl_is_checked_changed_and_removed(client, session, stub, serve):
    assert refused_field(client.create_session, ttl=-1) == refused_field(session.update, ttl=1e10) == "ttl"
    assert stub.UpdateSession(
        pb.UpdateSessionRequest(session_id=session.id, update_mask={"paths": ["*"]})
    ).session.ttl.seconds
    assert session.update(ttl=0).expire_time is None
    strict = serve("--default-ttl", "2d").client
    assert (strict.create_session().info().ttl.days, strict.create_session(ttl=0).info().ttl) == (2, None)


@pytest.mark.parametrize("include_cache", [False, True])
def test_an_import_is_the_same_conversation(client, session, include_cache):
    data = session.export(include_cache=include_cache)
    with pytest.raises(warmturn.SessionExistsError):
        client.import_session(data)
    copy = client.import_session(data, session_id="copy")
    same = ("system_prompt", "settings", "message_count", "create_time", "ttl")
    assert [getattr(copy.info(), name) for name in same] == [getattr(session.info(), name) for name in same]
    assert list(copy.messages()) == list(session.messages())
    reply = ask(copy)
    assert reply.ids == ask(session).ids
    assert reply.finish.usage.cached_token_count == copy.imported.cached_token_count
    assert (copy.imported.cached_token_count > 100, copy.imported.cache_miss) == (include_cache, None)


def test_a_large_export_goes_in_pieces(client):
    session = client.create_session(system_prompt="x" * 9000)
    data = session.export(include_cache=True)
    session.delete()
    assert len(data) > 4 << 20
    assert client.import_session(data).imported.cached_token_count > 9000


def test_a_cut_or_damaged_file_keeps_the_transcript_where_that_is_whole(client, session):
    lines, data = session.export(), session.export(include_cache=True)
    expected = ask(session).ids
    session.delete()
    flipped = data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]
    not_a_number = data[len(lines) : -8] + np.float32("nan").tobytes()
    not_a_number = lines + not_a_number + zlib.crc32(not_a_number).to_bytes(4)
    for damaged in (data[:-1], data[: len(lines) + 3], data[: len(lines) + 40], flipped, not_a_number):
        copy = client.import_session(damaged)
        assert (copy.imported.cache_miss, ask(copy).ids) == ("corrupt", expected)
        copy.delete()
    for retyped in (b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n"), lines.rstrip(), lines + b"\n\n"):
        copy = client.import_session(retyped)
        assert (copy.imported.cache_miss, ask(copy).ids) == (None, expected)
        copy.delete()
    causes = {
        b"": "is empty",
        b"\x89PNG" * 99: "not an exported session",
        lines.decode().encode("utf-16"): "UTF-16",
        lines[:200]: "cut short",
        lines[:-9]: "checksum",
        lines.replace(b"Question", b"Questian"): "checksum",
        lines.replace(b"session 2", b"session 3"): "format '3'.*upgrade",
    }
    for bad, cause in causes.items():
        with pytest.raises(warmturn.InvalidFieldError, match=cause):
            client.import_session(bad)
    assert not list(client.list_sessions())


def sealed(header, *messages):
    header = {"id": "made", "created_at": "2026-01-01T00:00:00Z", "setup": {}} | header
    text = "".join(f"{line}\n" for line in ["warmturn-session 1", *map(json.dumps, [header, *messages])]).encode()
    return text + f"sha256 {hashlib.sha256(text).hexdigest()}\n".encode()


def test_a_file_that_a_program_wrote_is_checked_like_a_request(client):
    call = {"role": "assistant", "text": "", "tool_calls": [{"name": "f", "arguments": "{}"}]}
    session = client.import_session(sealed({}, {"role": "user", "text": "x" * 200_000}, call))
    assert list(session.messages())[1].tool_calls == (ToolCall("f"),)  # kept, though this model cannot go on with it
    session.delete()
    session = client.import_session(sealed({}, {"role": "tool", "text": "Dry", "tool_call_id": "of a deleted call"}))
    assert next(session.messages()).tool_call_id == "of a deleted call"
    session.delete()
    for bad in [
        sealed({"id": "../x"}),
        sealed({"created_at": "0001-01-01T00:00:00+05:00"}),
        sealed({"created_at": "2026-01-01T00:00:00"}),
        sealed({"num_omitted": 1}),
        sealed({"setup": {"ttl_seconds": 1e300}}),
        *(sealed({"setup": {"settings": {name: 2**70}}}) for name in ("top_k", "seed", "max_tokens")),
        *(sealed({"setup": {"settings": {name: "{"}}}) for name in ("json_schema", "template_options", "top_p")),
        sealed({"setup": {"settings": {"token_bias": {"-1": 1}}}}),
        sealed({}, {"role": "narrator", "text": ""}),
        sealed({}, {"role": "user", "text": "\ud800"}),
        sealed({}, call | {"tool_calls": [{"name": "f", "arguments": "["}]}),
        sealed({}, []),
    ]:
        assert refused_field(client.import_session, bad)
    assert not list(client.list_sessions())


def test_other_weights_refuse_the_cache_and_limits_hold(serve, session, tmp_path):
    model = write_tiny_model(tmp_path / "model", seed=1)
    other = serve("--precision", "fp32", "--max-import-size", "8KiB", model=model).client
    copy = other.import_session(session.export(include_cache=True))
    assert replace(copy.imported, cache_miss="foreign") == copy.imported
    assert ask(copy).finish.usage.cached_token_count == 0
    with pytest.raises(warmturn.InvalidFieldError, match="--max-import-size"):
        other.import_session(sealed({}, {"role": "user", "text": "x" * 9000}))


@pytest.mark.parametrize("layout", ["paged", "dense"])
def test_an_export_holds_nothing_of_others_and_an_import_lends_nothing(serve, layout):
    client = serve("--precision", "fp32", "--kv-cache", layout).client

    def cache_of(text):
        session = client.create_session(system_prompt=text)
        data, lines = session.export(include_cache=True), session.export()
        session.delete()
        return data, data[len(lines) :]

    data, on_fresh_blocks = cache_of("a" * 20)
    cache_of("Someone else's words. " * 9)
    assert cache_of("a" * 20)[1] == on_fresh_blocks
    assert client.import_session(data).imported.cached_token_count
    honest = client.chat_once([Message("system", "a" * 20), Message("user", "Hi")], max_tokens=1)
    assert honest.finish.usage.cached_token_count == 0

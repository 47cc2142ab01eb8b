"""Labels, and what a list of chats or of messages shows."""

from datetime import UTC, datetime

import pytest

import warmturn
from tests.support.heavy import connect, write_keys
from tests.support.metrics import metric
from tests.support.models import letters_only
from tests.support.programs import eventually, free_port
from tests.support.refusals import refused_field
from warmturn import Message
from warmturn.v1 import session_service_pb2 as pb

ODD = {"a b/c.d=\0'\"%*🙂": "x/y z\n\0", "empty": ""}


def ids(client, **options):
    return [info.id for info in client.list_sessions(**options)]


def test_sessions_are_listed_and_deleted_by_label_within_their_tenant(serve, store_url, tmp_path):
    server = serve("--store", store_url, "--api-keys", write_keys(tmp_path / "keys.toml", {"one": {}, "two": {}}))
    with connect(server, "one") as client, connect(server, "two") as stranger:
        stranger.create_session(session_id="theirs", labels={"user": "1"})
        for name, labels in {"c": {"user": "1"}, "a": {"user": "1", **ODD}, "d": {"user": "10"}, "b": None}.items():
            client.create_session(session_id=name, labels=labels, system_prompt="Be brief.", **letters_only(2))
        client.session("a").fork("e")
        client.import_session(client.session("a").export(), session_id="f")
        client.session("c").generate("Hi").result()
        for size in (0, 1, 2):
            assert ids(client, labels={"user": "1"}, page_size=size) == list("acef")
            assert ids(client, labels={"user": "1"}, newest_first=True, page_size=size) == list("cfea")
            assert ids(client, newest_first=True, page_size=size) == list("cfebda")
            assert ids(client, labels={"user": "1", **ODD}, page_size=size) == list("aef")
        assert ids(client, labels={"user": "10", "empty": ""}) == ids(client, labels={"use": "r1"}) == []
        (info,) = client.list_sessions(labels={"user": "10"}, omit_system_prompts=True)
        assert (info.labels, info.system_prompt, client.session("f").info().labels) == (
            {"user": "10"},
            "",
            {"user": "1", **ODD},
        )

        assert refused_field(client.delete_sessions, {}) == "labels"
        assert (client.delete_sessions(ODD), client.delete_sessions(ODD), ids(client)) == (3, 0, list("bcd"))
        assert (client.delete_sessions({"user": "1"}), ids(stranger)) == (1, ["theirs"])


def test_an_update_changes_single_labels_or_all_and_an_older_clients_star_keeps_them(client, stub):
    def update(paths, **labels):
        request = pb.UpdateSessionRequest(session_id="a", labels=labels, update_mask={"paths": paths})
        return dict(stub.UpdateSession(request).session.labels)

    session = client.create_session(session_id="a", labels={"user": "1", "old": "x"}, messages=[Message("user", "Hi")])
    info = session.update(labels={"old": None, **ODD})
    assert (info.labels, info.message_count) == ({"user": "1", **ODD}, 1)
    assert (ids(client, labels={"old": "x"}), ids(client, labels=ODD)) == ([], ["a"])
    assert session.clear().labels == update(["*"]) == {"user": "1", **ODD}
    assert (update([], title="T"), update(["labels"])) == ({"title": "T"}, {})
    assert ids(client, labels={"user": "1"}) == []


def test_limits_on_labels(client, stub):
    most = {str(number).ljust(128, "é"): "é" * 1024 for number in range(32)}
    session = client.create_session(labels=most)
    assert ids(client, labels=most) == [session.id]
    for labels in ({**most, "more": ""}, {"": "x"}, {"k" * 129: ""}, {"k": "v" * 1025}, {"k": 1}):
        assert refused_field(client.create_session, labels=labels) == "labels"
    assert refused_field(session.update, labels={"more": ""}) == "labels"
    assert refused_field(stub.ListSessions, pb.ListSessionsRequest(order=9)) == "order"
    client.create_session()
    token = stub.ListSessions(pb.ListSessionsRequest(page_size=1)).next_page_token
    by_time = pb.ListSessionsRequest(page_token=token, order=pb.SESSION_ORDER_LAST_UPDATED)
    assert refused_field(stub.ListSessions, by_time) == "page_token"


def test_deleting_by_label_ends_running_turns_on_another_replica_and_frees_their_caches(serve, store_url):
    metrics = f"127.0.0.1:{free_port()}"
    busy, other = serve("--store", store_url, "--metrics-listen", metrics), serve("--store", store_url)
    sessions = [busy.client.create_session(labels={"user": "1"}, system_prompt=name * 99) for name in "abc"]
    turns = [own.generate("Hi", detach=bool(n), **letters_only(10**6)) for n, own in enumerate(sessions[:2])]
    list(map(next, turns))
    assert metric(metrics, "kv_used_bytes") > 0
    assert other.client.delete_sessions({"user": "1"}) == 3
    for turn in turns:
        with pytest.raises(warmturn.SessionNotFoundError):
            turn.result()
    eventually(lambda: not metric(metrics, "kv_used_bytes"))
    assert (ids(busy.client), "Traceback" in busy.log) == ([], False)
    assert busy.client.create_session(session_id=sessions[1].id).info().running_turn is None


def test_listed_messages_have_ids_and_times_and_still_equal_those_sent(client):
    sent, before = [Message("assistant", "Hello."), Message("user", "Rain? " * 20)], datetime.now(UTC)
    session = client.create_session(messages=sent, **letters_only(4))
    reply = session.generate().result()
    listed = list(session.transcript(page_size=2))
    assert list(session.messages()) == [item.message for item in listed] == [*sent, reply.message]
    assert [(item.finish_reason, item.usage) for item in listed] == [(None, None)] * 2 + [
        ("max_tokens", reply.finish.usage)
    ]
    assert all(
        before.timestamp() - 0.001 <= item.create_time.timestamp() <= datetime.now(UTC).timestamp() for item in listed
    )
    for copy in (session.fork(), client.import_session(session.export(), session_id="copy")):
        assert (list(copy.transcript()), copy.info().preview) == (listed, sent[1].text[:80])
    session.generate(keep_message_count=2).result()
    assert len({item.id for item in (*listed, *session.transcript())}) == 4
    assert session.rewind(1).preview == ""

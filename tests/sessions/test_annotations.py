"""Labels and messages' metadata, which change beside a running turn and leave a chat where it is in its list."""

import pytest
import requests

import warmturn
from tests.support.models import letters_only
from tests.support.refusals import refused_field
from warmturn import Message


def test_metadata_is_stored_with_a_message_and_never_shown_to_the_model(client):
    session, plain = (client.create_session(**letters_only(3)) for _ in range(2))
    question = Message("user", "Hi", metadata={"via": "phone"})
    reply = session.generate(messages=[question], reply_metadata={"source": "é" * 16_384}).result()
    assert reply.finish.usage == plain.generate("Hi").result().finish.usage
    _, stored = session.transcript()
    assert session.update_message(stored.id, {"source": None, "vote": "up"}).metadata == {"vote": "up"}
    for own in (session, session.fork(), client.import_session(session.export(), session_id="copy")):
        assert [message.metadata for message in own.messages()] == [{"via": "phone"}, {"vote": "up"}]
    assert session.generate("And?").result().finish.cache_miss is None
    assert refused_field(session.update_message, "missing", {"a": "b"}) == "message_id"
    assert refused_field(session.update_message, stored.id, dict.fromkeys(map(str, range(32)), "")) == "metadata"
    with pytest.raises(warmturn.StaleEtagError):
        session.update_message(stored.id, {"a": "b"}, etag=reply.finish.etag)


@pytest.mark.parametrize(
    ("turn", "count"),
    [
        ({"prompt": "More"}, 4),
        ({"prompt": "More", "detach": True}, 4),
        ({"continue_reply": True}, 2),
        ({"keep_message_count": 1}, 2),
    ],
)
def test_both_change_while_a_reply_streams(client, turn, count):
    session = client.create_session(labels={"user": "ada"})
    session.generate("Hi", **letters_only(2)).result()
    later, before = client.create_session(labels={"user": "ada"}), session.info()
    next(running := session.generate(**turn, **letters_only(10**5)))
    session.update(labels={"title": "Greetings"})
    for stored in session.transcript():
        session.update_message(stored.id, {"vote": "up"})
    assert session.info().update_time == before.update_time
    assert [own.id for own in client.list_sessions(labels={"user": "ada"}, newest_first=True)] == [later.id, session.id]
    session.cancel_turn()
    assert running.result().finish.etag == session.info().etag
    assert [own.labels for own in client.list_sessions(labels={"title": "Greetings"})] == [
        {"user": "ada", "title": "Greetings"}
    ]
    votes = [message.metadata.get("vote") for message in session.messages()]
    assert votes == ["up", None if "keep_message_count" in turn else "up", None, None][:count]
    assert session.generate("Next", max_tokens=1).result().finish.cache_miss is None


def test_conversations_are_listed_and_annotated_over_http(shared_server, client):
    def call(path, **body):
        return requests.request("POST" if body else "GET", f"{shared_server.base_url}/{path}", json=body or None).json()

    item = {"role": "user", "content": "Hi", "metadata": {"via": "web"}}
    ids = [call("conversations", items=[item], metadata={"user": name})["id"] for name in ("ada", "bob", "ada", "ada")]
    call("responses", model="m", input="Hi", max_output_tokens=1)
    call(f"conversations/{ids[0]}", metadata={"user": "ada", "title": "First"})
    assert [own["id"] for own in call("conversations")["data"]] == ids[::-1]
    first = call("conversations?metadata[user]=ada&limit=2")
    rest = call(f"conversations?metadata[user]=ada&after={first['last_id']}")
    assert [([own["id"] for own in page["data"]], page["has_more"]) for page in (first, rest)] == [
        ([ids[3], ids[2]], True),
        ([ids[0]], False),
    ]
    assert (rest["data"][0]["metadata"]["title"], rest["data"][0]["preview"]) == ("First", "Hi")
    (stored,) = call(f"conversations/{ids[0]}/items")["data"]
    changed = call(path := f"conversations/{ids[0]}/items/{stored['id']}", metadata={"vote": "up"})
    assert (stored["metadata"], changed["metadata"], call(path)) == ({"via": "web"}, {"vote": "up"}, changed)

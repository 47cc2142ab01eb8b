"""The life of a session, through a real server process."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import grpc
import pytest

import warmturn
from tests.support.heavy import long_export
from tests.support.models import TEMPLATE, letters_only, write_tiny_model
from warmturn import Message
from warmturn.v1 import session_service_pb2 as pb
from warmturn_server.kv_cache.tiers.manifest import Manifest

SYSTEM = "Answer briefly, and in lowercase."
SYSTEM_TOKENS = len(f"<system\n{SYSTEM}>\n<user\n")  # one per byte, and one per control token


def turn(session, prompt="Hi"):
    reply = session.generate(prompt, **letters_only(12)).result()
    return reply.text, reply.finish.usage.prompt_token_count, reply.finish.usage.cached_token_count


def test_create_get_and_delete(client):
    session = client.create_session(session_id="user-7:chat.1", system_prompt=SYSTEM, temperature=0, stop="x")
    info = session.info()
    assert (info.id, info.routing_key, info.system_prompt) == ("user-7:chat.1", "user-7:chat.1", SYSTEM)
    assert (info.settings, info.message_count) == ({"temperature": 0, "stop": ["x"]}, 0)
    with pytest.raises(warmturn.SessionExistsError) as raised:
        client.create_session(session_id=session.id)
    assert raised.value.code is grpc.StatusCode.ALREADY_EXISTS
    assert session.info() == info

    session.delete()
    calls = [session.info, session.delete, session.clear, lambda: turn(session), lambda: list(session.messages())]
    for call in [*calls, lambda: session.update(seed=1), lambda: session.append(Message("user", "Hi"))]:
        with pytest.raises(warmturn.SessionNotFoundError, match=session.id) as raised:
            call()
        assert raised.value.code is grpc.StatusCode.NOT_FOUND
    assert turn(client.create_session(session_id=session.id))[2] == 0


def test_one_of_many_creators_of_an_id_wins(client):
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(client.create_session, session_id="one", system_prompt=str(n)) for n in range(8)]
    (winner,) = [number for number, attempt in enumerate(attempts) if not attempt.exception()]
    assert client.session("one").info().system_prompt == str(winner)


def test_the_system_prompt_is_prefilled_and_survives_a_clear(client):
    session = client.create_session(system_prompt=SYSTEM, top_k=5)
    first = turn(session)
    assert first[2] == SYSTEM_TOKENS
    turn(session, "More")
    info = session.clear()
    assert (info.system_prompt, info.message_count, info.settings) == (SYSTEM, 0, {"top_k": 5})
    assert turn(session) == first


def test_clearing_everything_leaves_no_stale_system_prompt(client):
    fresh = turn(client.create_session())
    session = client.create_session(system_prompt=SYSTEM)
    assert session.clear(include_system_prompt=True).system_prompt == ""
    assert turn(session) == fresh
    session.clear()
    assert turn(session) == fresh


def test_setting_the_system_prompt_clears_the_history(client):
    session = client.create_session(system_prompt="Something else.")
    turn(session)
    assert session.update(system_prompt=SYSTEM).message_count == 0
    assert turn(session) == turn(client.create_session(system_prompt=SYSTEM))
    assert session.update(system_prompt="").system_prompt == ""
    assert turn(session) == turn(client.create_session())


def test_changing_settings_keeps_history_and_cache(client):
    session = client.create_session(top_k=5, seed=1, stop=["x"])
    _, prompt_tokens, _ = turn(session)
    info = session.update(top_k=0, stop=None, min_p=0.5)
    assert (info.settings, info.message_count) == ({"top_k": 0, "seed": 1, "min_p": 0.5}, 2)
    assert turn(session)[2] >= prompt_tokens


@pytest.mark.parametrize(
    ("paths", "system_prompt", "settings"),
    [
        ([], SYSTEM, {"top_k": 9, "seed": 1}),
        (["settings"], SYSTEM, {"top_k": 9}),
        (["settings.seed"], SYSTEM, {"top_k": 5}),
        (["system_prompt"], "", {"top_k": 5, "seed": 1}),
        (["*"], "", {"top_k": 9}),
    ],
)
def test_update_masks(client, stub, paths, system_prompt, settings):
    session = client.create_session(system_prompt=SYSTEM, top_k=5, seed=1)
    stub.UpdateSession(
        pb.UpdateSessionRequest(session_id=session.id, settings={"top_k": 9}, update_mask={"paths": paths})
    )
    assert (session.info().system_prompt, session.info().settings) == (system_prompt, settings)


def test_messages_given_in_any_way_are_the_same_conversation(client):
    earlier = [Message("user", "What is 2+2?"), Message("assistant", "let me see"), Message("tool", "4")]
    created = client.create_session(messages=earlier)
    appended = client.create_session()
    assert appended.append(*earlier).message_count == 3
    replies = [session.generate(**letters_only(9)).result() for session in (created, appended)]
    cold = client.create_session().generate(messages=earlier, **letters_only(9)).result()
    for reply in replies:
        assert reply.text == cold.text
        assert reply.finish.usage.cached_token_count == cold.finish.usage.prompt_token_count - len("<assistant\n")
    assert list(appended.messages()) == [*earlier, Message("assistant", cold.text)]


def test_a_stale_etag_changes_nothing(client):
    session = client.create_session()
    stale = session.info().etag
    current = session.generate("Hi", etag=stale, max_tokens=2).result().finish.etag
    for call in (
        lambda: session.generate("Hi", etag=stale).result(),
        lambda: session.clear(etag=stale),
        lambda: session.update(seed=1, etag=stale),
        lambda: session.append(Message("user", "Hi"), etag=stale),
        lambda: session.delete(etag=stale),
    ):
        with pytest.raises(warmturn.StaleEtagError) as raised:
            call()
        assert (raised.value.code, raised.value.metadata["etag"]) == (grpc.StatusCode.ABORTED, current)
    assert session.clear(etag=current).etag not in (stale, current)


def test_sessions_are_paged_by_id_even_while_they_change(client, stub):
    for name in "dbeac":
        client.create_session(session_id=name)
    assert [info.id for info in client.list_sessions(page_size=2)] == list("abcde")
    page = stub.ListSessions(pb.ListSessionsRequest(page_size=2))
    client.session("b").delete()
    rest = stub.ListSessions(pb.ListSessionsRequest(page_size=3, page_token=page.next_page_token))
    assert ([session.id for session in rest.sessions], rest.next_page_token) == (list("cde"), "")


def test_messages_are_paged_until_a_clear(client, stub):
    messages = [Message("user", str(number)) for number in range(105)]
    session = client.create_session(system_prompt=SYSTEM, messages=messages)
    assert list(session.messages(page_size=7)) == messages
    page = stub.ListMessages(pb.ListMessagesRequest(session_id=session.id))
    assert len(page.messages) == 100
    session.clear()
    with pytest.raises(grpc.RpcError, match="page_token is not from this list"):
        stub.ListMessages(pb.ListMessagesRequest(session_id=session.id, page_token=page.next_page_token))


def test_pages_fit_a_default_client_whatever_they_hold(serve, tmp_path):
    server = serve(model=write_tiny_model(tmp_path / "model", template="{{ messages | length }}"))
    for _ in range(6):
        session = server.client.create_session(system_prompt="x" * 900_000)
    with grpc.insecure_channel(server.address) as channel:
        page = warmturn.v1.session_service_pb2_grpc.SessionServiceStub(channel).ListSessions(pb.ListSessionsRequest())
    assert len(page.sessions) == 1
    assert session.id in [info.id for info in server.client.list_sessions()]


def test_a_template_prints_todays_date_and_stays_warm_all_day(serve, tmp_path):
    template = "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + TEMPLATE
    server = serve("--kv-dir", tmp_path / "kv", model=write_tiny_model(tmp_path / "model", template=template))
    session, days = server.client.import_session(long_export(2, num_kept=2)), {datetime.now(UTC).date()}
    assert session.info().create_time.date() < min(days)
    (_, length, _), (_, _, num_cached) = turn(session), turn(session)
    days.add(datetime.now(UTC).date())
    server.stop()
    (prompt,) = (Manifest.decode(path.read_bytes()).prompt.token_ids for path in tmp_path.glob("kv/0/*.kv"))
    assert bytes(prompt[:10]).decode() in map(str, days)
    assert num_cached >= length or len(days) > 1

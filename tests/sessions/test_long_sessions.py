"""Sessions that are far longer than the context, and the quotas on their bytes."""

import queue

import grpc
import pytest

import warmturn
from tests.support.heavy import connect, credentials, long_export, write_keys
from tests.support.models import letters_only
from tests.support.programs import eventually
from tests.support.refusals import refuses
from tests.support.server import SMALL_WINDOW
from warmturn import Message
from warmturn._responses import translating_errors
from warmturn.v1 import session_service_pb2 as pb
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub
from warmturn_server.sessions.store.interface import SLICE_MESSAGES


def test_a_turn_reads_its_context_and_long_work_goes_in_slices(serve, valkey_server):
    """Valkey says how many scripts it ran and how many bytes it sent."""
    client, store = serve("--store", valkey_server.url).client, valkey_server.client

    def cost(work):
        store.config_resetstat()
        work()
        return store.info("commandstats")["cmdstat_evalsha"]["calls"], store.info("stats")["total_net_output_bytes"]

    count = 50 * SLICE_MESSAGES
    short, long = client.import_session(long_export(600), session_id="short"), client.session("long")
    assert cost(lambda: client.import_session(long_export(count)))[0] >= 50
    assert cost(long.export)[0] >= 50
    assert cost(long.fork)[0] >= 100
    for work in (
        lambda session: session.generate("Hi", **letters_only(2)).result(),
        lambda session: session.append(Message("user", "Hi")),
        lambda session: session.update(temperature=1),
    ):
        assert cost(lambda: work(long))[1] < 2 * cost(lambda: work(short))[1] + 2000  # noqa: B023


def test_an_import_shows_only_when_whole_and_leaves_nothing_if_it_fails(serve, store_url, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", {"a": {"max_stored_bytes": 3_000_000}})
    server, data = serve("--store", store_url, "--api-keys", keys), long_export(2000, "x" * 1000, num_kept=2)
    with connect(server, "a") as client, grpc.insecure_channel(server.address) as channel:

        def is_full():
            return refuses(
                lambda: client.import_session(data, session_id="probe").delete(), warmturn.QuotaExceededError
            )

        pieces = queue.Queue()
        pieces.put(pb.ImportSessionRequest(data=data[:-100]))
        start = SessionServiceStub(channel).ImportSession.future
        call = start(iter(pieces.get, None), metadata=credentials("a"))
        eventually(lambda: call.done() or is_full())
        assert not list(client.list_sessions())
        call.cancel()
        pieces.put(None)
        eventually(lambda: not is_full())

        with pytest.raises(warmturn.InvalidFieldError, match="does not match its checksum"):
            client.import_session(data.replace(b"xx", b"xy", 1))
        session = client.import_session(data)
        with pytest.raises(warmturn.QuotaExceededError, match="3000000 bytes"):
            session.fork()
        assert [info.message_count for info in client.list_sessions()] == [2000]
        assert session.append(Message("user", "Hi")).message_count == 2001


def test_appends_stop_at_the_byte_quotas_and_take_nothing_from_another_tenant(serve, store_url, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", {"a": {"max_stored_bytes": 10**7}, "b": {}})
    server = serve("--store", store_url, "--api-keys", keys, "--max-session-size", "13MB")
    large = [Message("user", "x" * 3_000_000), Message("user", "Hi")]
    for tenant, num_fitting, refusal in [
        ("a", 3, warmturn.QuotaExceededError),
        ("b", 4, warmturn.SessionTooLargeError),
    ]:
        with connect(server, tenant) as client:
            session = client.create_session(context_policy="drop_oldest", **letters_only(2))
            for _ in range(num_fitting):
                session.append(*large)
            with pytest.raises(refusal) as raised:
                session.append(*large)
            assert raised.value.code is grpc.StatusCode[{"a": "RESOURCE_EXHAUSTED", "b": "OUT_OF_RANGE"}[tenant]]
            assert session.generate().result().text
            assert session.info().message_count == 2 * num_fitting + 1
            session.rewind(2)
            session.append(*large)


@pytest.mark.integration
def test_a_session_that_appends_took_past_64_mib_is_exported_and_imported(serve):
    client = serve().client
    session = client.create_session(context_policy="drop_oldest")
    for number in range(17):
        session.append(Message("user", f"{number:4}" * 10**6), Message("user", "Hi"))
    session.append(Message("user", "\x01" * 4_000_000), Message("user", "Hi"))  # JSON takes six bytes for each
    data = session.export()
    assert len(data) > 64 << 20
    copy = client.import_session(data, session_id="copy").export()
    assert hash(data[data.index(b'\n{"info') : -72]) == hash(copy[copy.index(b'\n{"info') : -72])  # no diff of 90 MB


def test_an_export_never_mixes_two_histories(serve):
    server = serve()
    session = server.client.import_session(long_export(2000, "x" * 1000, num_kept=2))
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        start = SessionServiceStub(channel).ExportSession
        grown, cut = (start(pb.ExportSessionRequest(session_id=session.id)) for _ in range(2))
        first, _ = next(grown), next(cut)
        session.append(Message("user", "Later"))
        data = b"".join(response.data for response in [first, *grown])
        assert server.client.import_session(data, session_id="copy").info().message_count == 2000
        session.rewind(1900)
        with pytest.raises(warmturn.SessionBusyError, match="rewound"), translating_errors():
            list(cut)

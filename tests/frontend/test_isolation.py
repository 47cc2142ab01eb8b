"""What one tenant can make a server do and hold. tests/bench/isolation.py times the same callers."""

import asyncio
import queue
import time
from collections import Counter

import grpc
import pytest

import warmturn
from tests.support.heavy import connect, credentials, growing_by_less_than, key_of, long_export, write_keys
from tests.support.metrics import metric
from tests.support.models import letters_only
from tests.support.programs import eventually, free_port
from tests.support.refusals import refuses
from tests.support.server import SMALL_WINDOW, Server
from warmturn._responses import translating_errors
from warmturn.v1 import generation_pb2 as common
from warmturn.v1 import model_service_pb2 as model
from warmturn.v1 import session_service_pb2 as sessions
from warmturn.v1.model_service_pb2_grpc import ModelServiceStub
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub

QUOTAS = {
    "quiet": {},
    "free": {},
    "single": {"max_concurrent_requests": 1},
    "burst": {"max_concurrent_requests": 32},
    "rated": {"tokens_per_minute": 5000},
}
ENDLESS = common.Settings(max_tokens=10**5, ignore_eos=True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return write_keys(tmp_path_factory.mktemp("keys") / "keys.toml", QUOTAS)


@pytest.fixture(scope="module")
def server(tiny_model, data_dir, keys):
    metrics = f"127.0.0.1:{free_port()}"
    with Server(tiny_model, data_dir, "--api-keys", keys, "--metrics-listen", metrics) as server:
        server.metrics = metrics
        assert_serves_another(server)
        yield server
    assert "Traceback" not in server.log


def assert_serves_another(server):
    with connect(server, "quiet") as client:
        session = client.create_session()
        assert len(session.generate("Hi", **letters_only(3)).result().text) == 3
        session.delete()


def settled(metrics, name):
    """Returns a metric once it has risen above 0, and then stopped changing."""
    values = [None, eventually(lambda: metric(metrics, name))]
    while values[-1] != values[-2]:
        time.sleep(0.5)
        values.append(metric(metrics, name))
    return values[-1]


def test_tokenize_calls_that_are_given_up_do_not_pile_up(server):
    request, codes = model.TokenizeRequest(text="1234567890" * 400_000), Counter()
    with grpc.insecure_channel(server.address) as channel, growing_by_less_than(server, 150):
        for _ in range(16):
            with pytest.raises(grpc.RpcError) as raised:
                ModelServiceStub(channel).Tokenize(request, metadata=credentials("single"), timeout=0.1)
            codes[raised.value.code()] += 1
        assert_serves_another(server)
    assert codes[grpc.StatusCode.DEADLINE_EXCEEDED]
    assert codes.keys() <= {grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED}


@pytest.mark.integration
def test_prompts_that_cannot_fit_are_refused_early_and_freed(server):
    with connect(server, "free") as client, growing_by_less_than(server, 60):
        session = client.create_session()
        for _ in range(40):
            with pytest.raises(warmturn.ContextExceededError, match="at least") as raised:
                session.generate("\N{GRINNING FACE}" * 600_000).result()
            assert int(raised.value.metadata["actual"]) < 200_000  # of 2,400,000


@pytest.mark.integration
@pytest.mark.parametrize(
    ("tenant", "most_open", "refusal"),
    [("burst", 32, warmturn.QuotaExceededError), ("free", 1088, warmturn.QueueFullError)],
)
def test_a_burst_is_refused_with_a_reason_and_a_delay(server, tenant, most_open, refusal):
    request = model.CompleteRequest(text="Hi", settings=ENDLESS)
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        calls = [ModelServiceStub(channel).Complete(request, metadata=credentials(tenant)) for _ in range(2000)]
        assert_serves_another(server)
        eventually(lambda: sum(call.done() for call in calls) >= 2000 - most_open, 60)
        for call in [call for call in calls if call.done()]:
            with pytest.raises(refusal) as raised, translating_errors():
                next(call)
            assert raised.value.retry_after > 0
        assert (
            sum(not call.done() for call in calls) >= most_open - 1
        )  # the other tenant's turn may have taken one's place
    eventually(lambda: not metric(server.metrics, "requests_running") + metric(server.metrics, "requests_waiting"))


def test_a_reader_that_stalls_pauses_its_own_reply_and_loses_nothing(server):
    settings = common.Settings(max_tokens=3000, ignore_eos=True, top_logprobs=20, temperature=1, seed=1)
    request, before = model.CompleteRequest(text="Hi", settings=settings), metric(server.metrics, "batch_size_count")
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stalled = ModelServiceStub(channel).Complete(request, metadata=credentials("single"))
        responses = [next(stalled)]
        assert settled(server.metrics, "batch_size_count") - before < 1000
        assert metric(server.metrics, "requests_running") == 0
        assert_serves_another(server)
        responses += stalled
    with connect(server, "quiet") as client:
        expected = client.complete("Hi", max_tokens=3000, ignore_eos=True, temperature=1, seed=1).result().ids
    assert [token_id for response in responses for token_id in response.token.ids] == list(expected)


@pytest.mark.integration
def test_exports_that_are_never_read_hold_little(server):
    with connect(server, "free") as client, grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        session = client.import_session(long_export(10_000, "x" * 4000))
        request = sessions.ExportSessionRequest(session_id=session.id)
        with growing_by_less_than(server, 100):
            calls = [
                SessionServiceStub(channel).ExportSession(request, metadata=credentials("free")) for _ in range(20)
            ]
            assert all(next(call).data for call in calls)
            assert_serves_another(server)
        session.delete()


def test_large_responses_that_are_never_read_are_bounded(serve):
    server = serve("--max-bytes-in-flight", "3500kB")
    session = server.client.import_session(long_export(2, "x" * 10**6, 2))
    request = sessions.ListMessagesRequest(session_id=session.id).SerializeToString()
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        start = channel.unary_stream("/warmturn.v1.SessionService/ListMessages")  # which reads only when asked
        calls = [start(request) for _ in range(20)]
        eventually(lambda: sum(call.done() for call in calls) >= 17)
        for call in [call for call in calls if call.done()]:
            with pytest.raises(warmturn.QueueFullError, match="--max-bytes-in-flight"), translating_errors():
                next(call)
        assert session.info().message_count == 2
    eventually(lambda: not refuses(lambda: list(session.messages()), warmturn.QueueFullError))


def test_an_import_of_newlines_is_refused_at_its_first_bad_line(server):
    data = b"warmturn-session 1" + b"\n" * (4 << 20)

    async def import_async():
        async with warmturn.AsyncClient(server.address, api_key=key_of("free")) as client:
            for _ in range(20):
                with pytest.raises(warmturn.InvalidFieldError, match="in line 2"):
                    await client.import_session(data)

    asyncio.run(import_async())
    with connect(server, "free") as client, pytest.raises(warmturn.InvalidFieldError, match="in line 2"):
        client.import_session(data)


def test_a_refusal_does_not_wait_for_a_sender_that_has_stalled(server):
    pieces = queue.Queue()
    pieces.put(sessions.ImportSessionRequest(data=b"junk\n"))
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="not an exported"):
        SessionServiceStub(channel).ImportSession(iter(pieces.get, None), metadata=credentials("free"), timeout=60)
    pieces.put(None)


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("Embed", model.EmbedRequest(texts=["1234567890" * 50] * 256)),
        ("Embed", model.EmbedRequest(token_ids=[1] * 128_000, pooling=model.POOLING_LAST)),
        ("Score", model.ScoreRequest(token_ids=[1] * 128_000)),
    ],
    ids=["many texts", "one text", "score"],
)
def test_one_long_call_cannot_run_far_past_its_tenants_rate(serve, keys, method, request_):
    metrics = f"127.0.0.1:{free_port()}"
    server = serve("--api-keys", keys, "--metrics-listen", metrics)
    with grpc.insecure_channel(server.address) as channel:
        call = getattr(ModelServiceStub(channel), method)(request_, metadata=credentials("rated"))
        settled(metrics, "batch_size_count")
        assert not call.done()
        with connect(server, "rated") as client, pytest.raises(warmturn.QuotaExceededError) as raised:
            client.complete("Hi", max_tokens=1).result()
        num_tokens_owed = raised.value.retry_after * 5000 / 60
        assert num_tokens_owed < 5000
        assert_serves_another(server)

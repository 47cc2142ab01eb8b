"""What one tenant can make the HTTP port do and hold. tests/bench/isolation.py times the same callers."""

import asyncio
import http.client
import json
import socket
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import SimpleNamespace
from urllib.parse import urlsplit

import msgspec
import pytest
import requests

from tests.support.heavy import credentials, growing_by_less_than, many_arrays, write_keys
from tests.support.openai_api import LETTERS
from tests.support.programs import eventually
from tests.support.server import HTTP, Server
from warmturn_server.errors import invalid
from warmturn_server.frontend.http.openai.choices import Choices

QUOTAS = {"quiet": {}, "free": {}, "bulk": {}, "pair": {"max_concurrent_requests": 2}}
LARGE = {"model": "m", "input": "Hi", "background": True, "user": "u" * 4_000_000, **LETTERS}
SCORED = {"model": "m", "prompt": "1234567890" * 400, "echo": True, "logprobs": 20, "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_model, data_dir, tmp_path_factory):
    keys = write_keys(tmp_path_factory.mktemp("keys") / "keys.toml", QUOTAS)
    options = "--api-keys", keys, "--max-bytes-in-flight", "32MB", "--threads", 1
    with Server(tiny_model, data_dir, *HTTP, *options) as server:
        assert_serves_another(server)
        yield server
    assert "Traceback" not in server.log


def call(server, tenant, method, path, body=None, **more):
    return requests.request(method, f"{server.base_url}/{path}", json=body, headers=dict(credentials(tenant)), **more)


def assert_serves_another(server):
    body = {"model": "m", "input": "Hi", "max_output_tokens": 3, "user": "u" * 100_000, **LETTERS}
    assert len(call(server, "quiet", "POST", "responses", body).json()["output"][0]["content"][0]["text"]) == 3


@contextmanager
def unread(server, tenant, count, method, path, data=None):
    """Sends a request on `count` connections at once, and gives the responses with only their headers read."""
    with ExitStack() as stack:
        address = urlsplit(server.base_url).netloc
        connections = [stack.enter_context(closing(http.client.HTTPConnection(address))) for _ in range(count)]
        for connection in connections:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
            connection.request(method, f"/v1/{path}", data, dict(credentials(tenant)))
        yield [stack.enter_context(connection.getresponse()) for connection in connections]


def assert_most_are_refused(responses, most_admitted):
    refused = [own for own in responses if own.status != 200]
    assert 1 <= len(responses) - len(refused) <= most_admitted
    for own in refused:
        assert (own.status, b"--max-bytes-in-flight" in own.read()) == (429, True)
        assert 1 <= int(own.headers["retry-after"]) <= 30


def once_admitted(server, tenant, method, path, body=None):
    """The server may take a moment to see that earlier connections have closed."""
    return eventually(lambda: call(server, tenant, method, path, body)).json()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "suffix", "max_tokens"),
    [
        ("GET", "?stream=true", None),
        pytest.param("GET", "?stream=true", 2, marks=pytest.mark.full),
        ("POST", "/cancel", None),
        pytest.param("GET", "", 2, marks=pytest.mark.full),
    ],
    ids=["streams", "replays", "cancels", "gets"],
)
def test_unread_copies_of_a_large_response_are_bounded(server, method, suffix, max_tokens):
    path = (
        "responses/"
        + once_admitted(server, "pair", "POST", "responses", LARGE | {"max_output_tokens": max_tokens})["id"]
    )
    with growing_by_less_than(server, 120), unread(server, "pair", 120, method, path + suffix) as responses:
        assert_most_are_refused(responses, 3)
        assert_serves_another(server)
    assert once_admitted(server, "pair", "POST", path + "/cancel")["user"] == LARGE["user"]
    assert once_admitted(server, "pair", "DELETE", path)["deleted"]


@pytest.mark.full
def test_streams_that_outgrow_the_limit_end_with_an_error_and_the_response_goes_on(server):
    body = LARGE | {"user": None, "top_logprobs": 20}
    path = "responses/" + once_admitted(server, "pair", "POST", "responses", body)["id"]
    with unread(server, "pair", 20, "GET", path + "?stream=true") as responses, ThreadPoolExecutor(20) as pool:
        (first, *_), _ = wait([pool.submit(own.read) for own in responses], return_when=FIRST_COMPLETED)
        assert once_admitted(server, "pair", "POST", path + "/cancel")["status"] == "cancelled"
    last = json.loads(first.result().rpartition(b"data: ")[2])
    assert (last["type"], last["code"]) == ("error", "rate_limit_exceeded")


def test_a_callers_json_is_not_decoded_again_for_each_reader(server):
    text = {"format": {"type": "text", "x": [[]] * 130_000}}
    body = LARGE | {"user": None, "text": text, "max_output_tokens": 2}
    path = "responses/" + once_admitted(server, "pair", "POST", "responses", body)["id"]
    with growing_by_less_than(server, 80), unread(server, "pair", 40, "GET", path + "?stream=true") as responses:
        assert_most_are_refused(responses, 25)
    assert once_admitted(server, "pair", "GET", path)["text"]["format"] == text["format"]


@pytest.mark.integration
@pytest.mark.parametrize("stream", [False, True])
def test_unread_answers_to_large_requests_are_bounded(server, stream):
    data = json.dumps(LARGE | {"background": False, "store": False, "stream": stream, "max_output_tokens": 2})
    with growing_by_less_than(server, 150), unread(server, "free", 40, "POST", "responses", data) as responses:
        assert_most_are_refused(responses, 8)
        assert_serves_another(server)


@pytest.mark.integration
def test_background_responses_hold_their_requests_and_can_still_be_cancelled(server):
    paths = ["responses/" + once_admitted(server, "free", "POST", "responses", LARGE)["id"]]
    while (reply := call(server, "free", "POST", "responses", LARGE)).ok and len(paths) < 9:
        paths.append("responses/" + reply.json()["id"])
    assert (reply.status_code, "--max-bytes-in-flight" in reply.text) == (429, True)
    assert {call(server, "free", "POST", path + "/cancel").json()["status"] for path in paths} == {"cancelled"}
    assert once_admitted(server, "free", "POST", "responses", LARGE | {"max_output_tokens": 1})["status"] == "queued"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", SCORED | {"n": 128}),
        ("completions", SCORED | {"n": 15}),  # whose size shows only as it is written
        pytest.param(
            "chat/completions",
            {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "n": 128, "max_tokens": 200, **LETTERS}
            | {"logprobs": True, "top_logprobs": 20},
            marks=pytest.mark.full,
        ),
    ],
    ids=["echo", "borderline echo", "chat"],
)
def test_an_answer_that_is_too_large_to_keep_is_refused(server, path, body):
    with growing_by_less_than(server, 100):
        reply = call(server, "pair", "POST", path, body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "answer_too_large")
    assert "--max-bytes-in-flight" in reply.text


def test_a_large_answer_is_whole_and_a_larger_one_can_be_streamed(server):
    (expected,) = call(server, "pair", "POST", "completions", body := SCORED | {"temperature": 0}).json()["choices"]
    whole = call(server, "pair", "POST", "completions", body | {"n": 3}).json()
    assert (whole["choices"], whole["usage"]["total_tokens"]) == ([expected | {"index": i} for i in range(3)], 4003)
    with growing_by_less_than(server, 150):
        reply = call(server, "pair", "POST", "completions", body | {"n": 128, "stream": True}, stream=True)
        sizes = [len(piece) for piece in reply.iter_content(1 << 20)]
    assert sum(sizes) > 128 * len(msgspec.json.encode(expected)) > 200e6


def test_unread_streams_of_large_answers_are_bounded(server):
    data = json.dumps(SCORED | {"prompt": "1234567890" * 200, "max_tokens": 0, "n": 128, "stream": True})
    with growing_by_less_than(server, 100), unread(server, "free", 14, "POST", "completions", data) as responses:
        assert_most_are_refused(responses, 9)
        assert_serves_another(server)


@pytest.mark.parametrize(("depth", "status"), [(1, 413), (100, 413), (1000, 400)])
def test_bodies_of_empty_arrays_are_refused_undecoded(server, depth, status):
    data = many_arrays(depth, 3_500_000)  # so that all are let in
    with growing_by_less_than(server, 80), unread(server, "bulk", 8, "POST", "chat/completions", data) as responses:
        assert Counter(own.status for own in responses) == {status: 8}


def test_a_body_in_tiny_chunks_is_read_whole(server):
    data = json.dumps({"model": "m", "prompt": "Hi", "max_tokens": 1, "user": "u" * 30_000}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n{}: {}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.base_url).port)) as connection:
        chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in data)
        connection.sendall(head.format(*credentials("pair")[0]).encode() + chunks + b"0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("num_waits", "most_tasks"), [(0, 1), (99, 16)], ids=["at once", "by the engine"])
def test_a_refused_request_does_not_start_all_its_choices(num_waits, most_tasks):
    served = SimpleNamespace(compiled=SimpleNamespace(fingerprint=""))
    engine = SimpleNamespace(facts=SimpleNamespace(limits=SimpleNamespace(max_batch=64)))
    generator = SimpleNamespace(name="m", served=served, engine=engine)
    backend = SimpleNamespace(scope=SimpleNamespace(within_rate=lambda *_: nullcontext()))
    runner = Choices(SimpleNamespace(tenant="", backend=backend, generator=generator), "", "")
    tasks = set()

    async def refuse(_):
        for _ in range(num_waits):
            await asyncio.sleep(0)
        tasks.update(asyncio.all_tasks())
        raise invalid("prompt", "is refused")

    with pytest.raises(Exception, match="prompt is refused"):
        asyncio.run(runner.run(128, refuse))
    assert len(tasks) == 1 + most_tasks

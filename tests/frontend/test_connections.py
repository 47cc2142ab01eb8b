"""Connections that send nothing, on every port of a server that has 1,024 file descriptors."""

import http.client
import re
import resource
import select
import socket
import ssl
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import Authority
from tests.support.heavy import credentials, with_descriptors, write_keys
from tests.support.metrics import http_get
from tests.support.openai_api import LETTERS
from tests.support.programs import eventually, free_port
from tests.support.server import HTTP, SERVER, Server
from warmturn.v1.model_service_pb2 import GetModelRequest
from warmturn.v1.model_service_pb2_grpc import ModelServiceStub

NEW_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
LIMITED = with_descriptors(SERVER, 512, 1024)


@pytest.fixture(scope="module")
def server(tiny_model, data_dir, tmp_path_factory):
    keys = write_keys(tmp_path_factory.mktemp("keys") / "keys.toml", {"quiet": {}, "free": {}})
    sides = {name: f"127.0.0.1:{free_port()}" for name in ("metrics", "health")}
    options = [word for name, address in sides.items() for word in (f"--{name}-listen", address)]
    with Server(tiny_model, data_dir, *HTTP, "--api-keys", keys, *options, command=LIMITED) as server:
        server.ports = {"http": urlsplit(server.base_url).netloc, "grpc": server.address, **sides}
        yield server
    assert "Traceback" not in server.log


@contextmanager
def connections(address, count, data=b""):
    with ExitStack() as stack:
        opened = [stack.enter_context(socket.create_connection(address.split(":"), 30)) for _ in range(count)]
        for connection in opened:
            connection.sendall(data)
        yield opened


def is_closed(connection):
    (poll := select.poll()).register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def assert_answers(server, port):
    """On a new connection."""
    address, key = server.ports[port], credentials("quiet")
    if port == "http":
        assert requests.post(f"{server.base_url}/conversations", headers=dict(key), timeout=30).ok
    elif port == "metrics":
        assert http_get(address, "/ready")[0] == 200
    else:
        with grpc.insecure_channel(address, NEW_CONNECTION) as channel:
            if port == "grpc":
                assert ModelServiceStub(channel).GetModel(GetModelRequest(), metadata=key, timeout=30).name
            else:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
                assert reply.status == reply.SERVING


def test_the_soft_limit_is_raised(server):
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)


@pytest.mark.integration
@pytest.mark.parametrize("port", ["http", "grpc", "metrics", "health"])
def test_silent_connections_stop_no_other_port_and_do_not_fill_the_log(server, port):
    process, logged = psutil.Process(server.process.pid), len(server.log.splitlines())
    with closing(http.client.HTTPConnection(server.ports["http"])) as known:

        def status():
            known.request("GET", "/v1/models", headers=dict(credentials("quiet")))
            (response := known.getresponse()).read()
            return response.status

        assert status() == 200
        with connections(server.ports[port], 1100) as silent:
            eventually(lambda: sum(map(is_closed, silent)) > 800)
            assert process.num_fds() < 400
            # gRPC turns new connections away while it is full. The other two make room.
            for other in server.ports.keys() - ({port} & {"grpc", "health"}):
                assert_answers(server, other)
            assert status() == 200
    assert len(server.log.splitlines()) - logged < 10


def test_one_tenant_cannot_take_all_connections(server):
    head = "POST /v1/conversations HTTP/1.1\r\nHost: h\r\n{}: {}\r\nContent-Length: 2\r\n\r\n"
    with connections(server.ports["http"], 300, head.format(*credentials("free")[0]).encode()) as stalled:
        assert stalled[-1].recv(12, socket.MSG_PEEK) == b"HTTP/1.1 429"
        assert_answers(server, "http")
        for connection in stalled:
            with suppress(OSError):
                connection.sendall(b"{}")
        assert Counter(connection.recv(12)[-3:] for connection in stalled) == {b"200": 192, b"429": 108}


def test_headers_have_a_limit(server):
    for size, status in ((30_000, 200), (40_000, 400)):
        headers = {"cookie": "c" * size, **dict(credentials("quiet"))}
        with requests.get(f"{server.base_url}/models", headers=headers, stream=True) as reply:
            assert reply.status_code == status


def test_broken_requests_and_clients_that_hang_up_are_not_logged_as_faults(server):
    address, key, logged = server.ports["http"], "{}: {}\r\n".format(*credentials("free")[0]), len(server.log)
    chunked = "POST /v1/conversations HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n{}\r\n1\r\n{{\r\n"
    for header in (key, ""):
        for pause in (0, 0.2):
            with connections(address, 1, chunked.format(header).encode()) as (connection,):
                time.sleep(pause)
                connection.sendall(b"no chunk\r\n")
                assert connection.recv(11) == b"HTTP/1.1 40"
                eventually(partial(is_closed, connection))
    body = {"model": "m", "input": "Hi", "background": True, "max_output_tokens": 500, "stream": True, **LETTERS}
    events = requests.post(f"{server.base_url}/responses", json=body, headers=dict(credentials("free"))).text
    replay = (
        f"GET /v1/responses/{re.search(r'resp_[a-z0-9_-]+', events)[0]}?stream=true HTTP/1.1\r\nHost: h\r\n{key}\r\n"
    )
    for _ in range(100):
        with connections(address, 1, replay.encode()) as (connection,):
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert_answers(server, "http")
    assert [line for line in server.log[logged:].splitlines() if " INFO " not in line] == []


@pytest.mark.integration
def test_handshakes_and_headers_time_out_but_idle_connections_stay(server, tiny_model, data_dir, tmp_path):
    Authority().write(tmp_path, "127.0.0.1")
    tls = f"--tls-cert={tmp_path}/tls.crt", f"--tls-key={tmp_path}/tls.key"
    request = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with Server(tiny_model, data_dir, *HTTP, *tls) as secure, ExitStack() as stack:

        def connect(address, data=b""):
            return stack.enter_context(connections(address, 1, data))[0]

        secure_http, plain_http = urlsplit(secure.base_url).netloc, server.ports["http"]
        idle, second = connect(plain_http, request), connect(plain_http, request + b"GET /")
        slow = [connect(server.ports[port], b"GET /") for port in ("http", "metrics")]
        context = ssl.create_default_context(cafile=tmp_path / "ca.crt")
        shaken = stack.enter_context(context.wrap_socket(connect(secure_http), server_hostname="127.0.0.1"))
        overdue = [second, shaken, *slow, *map(connect, [*server.ports.values(), secure_http, secure.address])]
        time.sleep(1)
        assert not any(map(is_closed, overdue))

        def have_closed():
            for connection in slow:
                with suppress(OSError):
                    connection.send(b"a")
            return all(map(is_closed, overdue))

        eventually(have_closed)
        assert not is_closed(idle)
    assert "Traceback" not in secure.log


def test_a_server_that_runs_out_of_descriptors_logs_little_and_recovers(server):
    logged = len(server.log.splitlines())
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, 1024))
    try:
        with ExitStack() as stack:
            for address in server.ports.values():
                stack.enter_context(connections(address, 20))
            time.sleep(2)
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    for port in server.ports:
        assert_answers(server, port)
    assert len(server.log.splitlines()) - logged < 20, server.log

"""Health from start to exit, and the limits of a container."""

import os
import queue
import socket
import sys
import time
from contextlib import suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import warmturn
from tests.bench.soak import soak
from tests.support import processes
from tests.support.logits import compile_model
from tests.support.metrics import http_get, metric
from tests.support.models import TEMPLATE, letters_only
from tests.support.programs import eventually, free_port
from tests.support.server import SMALL_WINDOW, Server
from warmturn.v1 import session_service_pb2 as pb
from warmturn.v1.session_service_pb2_grpc import SessionServiceStub
from warmturn_server.frontend.call_scope import QUIET_SECONDS
from warmturn_server.runtime import devices
from warmturn_server.util import cgroup


class Ports:
    def __init__(self):
        self.health, self.metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.options = ["--health-listen", self.health, "--metrics-listen", self.metrics]

    def state(self):
        """Whether it is alive, and whether it is ready."""
        with grpc.insecure_channel(self.health) as channel, suppress(grpc.RpcError):
            check = health_pb2_grpc.HealthStub(channel).Check
            return tuple(check(health_pb2.HealthCheckRequest(service=name), 5).status == 1 for name in ("liveness", ""))


def patched(code):
    return [sys.executable, "-c", f"import warmturn_server.__main__ as entry\n{code}\nentry.main()"]


def test_health_from_start_to_exit(tiny_model, data_dir, tmp_path):
    ports = Ports()
    os.mkfifo(template := tmp_path / "template.jinja")  # holds the loading up
    server = Server(tiny_model, data_dir, *ports.options, "--chat-template", template, "--drain", "60s")
    try:
        assert eventually(ports.state) == (True, False)
        assert eventually(lambda: "metrics are on" in server.log) and http_get(ports.metrics, "/ready")[0] == 503  # noqa: PT018
        template.write_text(TEMPLATE)
        server.wait_until_listening()
        eventually(lambda: ports.state() == (True, True))
        assert [http_get(ports.metrics, path)[0] for path in ("/ready", "/ready?draining=404")] == [200, 200]
        with grpc.insecure_channel(ports.health) as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            SessionServiceStub(channel).ListSessions(pb.ListSessionsRequest())

        with grpc.insecure_channel(server.address) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            next(watch)
            next(running := server.client.create_session().generate("Hi", **letters_only(10**6)))
            server.process.terminate()
            eventually(lambda: ports.state() == (True, False))
            assert [http_get(ports.metrics, path)[0] for path in ("/ready", "/ready?draining=404")] == [503, 404]
            assert [response.status for response in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
            running.cancel()
            assert server.process.wait(30) == 0
    finally:
        server.stop()


def test_the_drain_has_an_end(serve):
    server = serve("--drain", "500ms")
    next(running := server.client.create_session().generate("Hi", **letters_only(10**6)))
    server.process.terminate()
    assert server.process.wait(8) == 0
    running.cancel()


@pytest.mark.integration
def test_the_drain_waits_for_a_slow_reader_but_not_for_what_never_reaches_a_handler(serve):
    server, never = serve("--drain", "10m"), queue.SimpleQueue()
    host, port = server.address.split(":")
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel, socket.create_connection((host, int(port))):
        # Headers without a message hold a connection open, as a call that gRPC has lost does.
        unstarted = channel.stream_unary("/warmturn.v1.ModelService/GetModel").future(iter(never.get, None))
        try:
            session, settings = server.client.create_session(), letters_only(2000, top_logprobs=20)
            request = pb.GenerateRequest(session_id=session.id, prompt="Hi", settings=settings)
            next(stream := SessionServiceStub(channel).Generate(request))
            server.process.terminate()
            time.sleep(3 * QUIET_SECONDS)
            assert server.process.poll() is None
            assert list(stream)[-1].finish.usage.generated_token_count == 2000
            assert server.process.wait(30) == 0
            assert unstarted.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        finally:
            never.put(None)
    assert "Traceback" not in server.log


def test_a_stuck_engine_fails_liveness_and_does_not_hold_up_the_exit(tiny_model, data_dir):
    ports, options = Ports(), ["--stuck-after", "1s", "--drain", "0"]
    hang = "import time, warmturn_server.engine.engine as e\ne.Engine._record_run = lambda *_: time.sleep(600)"
    with Server(tiny_model, data_dir, *ports.options, *options, command=patched(hang)) as server:
        time.sleep(1.5)
        eventually(lambda: ports.state() == (True, True))  # idle is not stuck
        running = server.client.complete("Hi")
        eventually(lambda: ports.state() == (False, False))
        server.process.terminate()
        assert server.process.wait(20) == 1
        running.cancel()


def test_a_lost_gpu_fails_liveness(stand_in, serve, tmp_path):
    ports, env = Ports(), stand_in | {"FAKE_CUDA_GIB": "8", "FAKE_CUDA_LOST": str(tmp_path / "lost")}
    server = serve(*ports.options, "--skip-device-check", "--kv-memory", "8MiB", env=env)
    assert len(server.client.complete("Hi", max_tokens=3, ignore_eos=True).result().ids) == 3
    eventually(lambda: ports.state() == (True, True))  # the health port learns of the start a moment later
    (tmp_path / "lost").touch()
    for _ in range(3):
        assert ports.state() == (True, True)
        with pytest.raises(warmturn.WarmturnError, match="CUDA error 719"):
            server.client.complete("Hi").result()
    eventually(lambda: ports.state() == (False, False))
    assert "the device fails even a trivial run" in server.log


def test_tokens_that_wait_go_out_together(serve):
    ports = Ports()
    server = serve(*ports.options, "--speculate", 0)  # so that its steps count its tokens
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stub, settings = SessionServiceStub(channel), letters_only(1000, top_logprobs=20)
        stub.CreateSession(pb.CreateSessionRequest(session_id="s"))
        stream = stub.Generate(pb.GenerateRequest(session_id="s", prompt="Hi", settings=settings))
        eventually(lambda: metric(ports.metrics, "batch_size_sum") > 256)
        tokens = [response.token for response in stream if response.HasField("token")]
        stored = stub.ListMessages(pb.ListMessagesRequest(session_id="s")).messages[1].text
    assert max(len(token.ids) for token in tokens) == 64
    assert all(len(token.text) == len(token.ids) == len(token.logprobs) for token in tokens)
    assert ("".join(token.text for token in tokens), len(stored)) == (stored, 1000)


def test_a_dead_engine_ends_the_process(tiny_model, data_dir):
    with Server(
        tiny_model, data_dir, command=patched("import warmturn_server.engine.engine as e\ne.Engine._record_run = None")
    ) as server:
        with pytest.raises(warmturn.WarmturnError):
            server.client.complete("Hi").result()
        assert server.process.wait(20) == 1


def test_the_two_processes_end_together(serve):
    for victim in range(2):
        pair = processes.both(server := serve())
        next(running := server.client.complete("Hi", **letters_only(10**6)))
        pair[victim].kill()
        assert server.process.wait(20) == (1 if victim else -9)
        eventually(lambda pair=pair: not pair[1].is_running() or pair[1].status() == "zombie")
        assert ("the engine's process has ended: Killed" in server.log) == bool(victim)
        running.cancel()


def test_a_signal_to_both_processes_drains(serve):
    """As a terminal and systemd send them."""
    running = (server := serve()).client.complete("Hi", **letters_only(1500, temperature=1))
    next(running)
    for process in processes.both(server):
        process.terminate()
    assert (len(running.result().ids), server.process.wait(20), "Traceback" in server.log) == (1500, 0, False)


def test_a_signal_stops_the_loading(tiny_model, data_dir, tmp_path):
    os.mkfifo(template := tmp_path / "template.jinja")
    server = Server(tiny_model, data_dir, "--chat-template", template)
    with template.open("w"):  # which returns once the engine's process is reading it
        server.process.terminate()
        assert server.process.wait(5) == 143
    server.stop()
    assert "Traceback" not in server.log


def test_a_deadline_frees_the_engine_and_a_stalled_reader_harms_no_one(serve):
    ports = Ports()
    server = serve(*ports.options, "--max-batch", 1)
    with pytest.raises(warmturn.DeadlineExceededError):
        server.client.complete("Hi", timeout=0.3, **letters_only(10**6)).result()
    eventually(lambda: metric(ports.metrics, "requests_running") == 0, 5)
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        settings = letters_only(2000, top_logprobs=20)
        request = pb.GenerateRequest(
            session_id=(stalled := server.client.create_session()).id, prompt="Hi", settings=settings
        )
        next(stream := SessionServiceStub(channel).Generate(request))
        assert server.client.complete("Hi", **letters_only(5)).result().text
        assert stalled.info().message_count == 0  # so it really is stalled
        assert list(stream)[-1].finish.usage.generated_token_count == 2000


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, (2.5, 4096)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        ("0::/pod/own", {"pod/cpu.max": "1 2", "pod/own/cpu.max": "3 1", "pod/own/memory.max": "7"}, (0.5, 7)),
        (
            "4:memory:/hidden/path\n1:cpu,cpuacct:/hidden/path",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "9",
            },
            (3, 9),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, (None, None)),
    ],
)
def test_the_limits_of_a_cgroup(tmp_path, groups, files, limits):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroup.cpu_limit(tmp_path), cgroup.memory_limit(tmp_path)) == limits


def test_threads_and_the_kv_budget_follow_those_limits(tiny_model, data_dir, monkeypatch):
    monkeypatch.setattr(devices, "_physical_cores", lambda: 64)
    for quota, threads in [(0.5, 1), (2.5, 2), (100, 64), (None, 64)]:
        monkeypatch.setattr(cgroup, "cpu_limit", lambda quota=quota: quota)
        assert devices.default_threads() == threads
    command = patched("from warmturn_server.util import cgroup\ncgroup.memory_limit = lambda: 1000 << 20")
    with Server(tiny_model, data_dir, "--precision", "fp32", command=command) as server:
        weights = (compile_model(tiny_model, data_dir).folder / "weights.bin").stat().st_size
        budget = ((400 << 20) - 1.5 * weights) / 2
        assert server.client.get_model().kv_capacity_tokens * 512 == pytest.approx(budget, rel=0.001)


@pytest.mark.integration
def test_a_short_soak_leaks_no_block(tiny_model, data_dir):
    assert soak(tiny_model, data_dir, seconds=5)[0] == 0

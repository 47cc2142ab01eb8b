"""Starting, finding and stopping the server."""

import time

import grpc
import pytest
import typer
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import warmturn
from tests.support.models import NUM_TOKENS, letters_only
from tests.support.server import run_server_command
from warmturn_server.cli.options import parse_duration, parse_kv_memory, parse_size
from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address
from warmturn_server.runtime.devices import physical_memory
from warmturn_server.startup.kv_budgets import KvMemory

SERVICES = ["warmturn.v1.SessionService", "warmturn.v1.ModelService"]


def test_health_and_reflection(channel):
    for service in ("", *SERVICES):
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert response.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert set(database.get_services()) >= {*SERVICES, "grpc.health.v1.Health"}
    generate = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICES[0]).methods_by_name["Generate"]
    assert generate.server_streaming
    for symbol in (generate.full_name, generate.input_type.full_name):  # as `grpcurl describe` asks
        found = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(symbol)
        assert found.name == "warmturn/v1/session_service.proto"


def test_get_model(client):
    model = client.get_model()
    assert (model.name, model.context_length, model.vocab_size) == ("tiny", 131072, NUM_TOKENS)
    assert (model.device, model.precision, model.kv_layout, model.kv_dtype) == ("cpu", "fp32", "paged", "fp32")
    assert model.kv_capacity_tokens == (2 << 30) // (2 * 2 * 2 * 16 * 4)


def test_defaults_on_a_machine_without_a_gpu(serve):
    server = serve(env={"WARMTURN_DEVICE": "auto", "CUDA_VISIBLE_DEVICES": ""})
    assert "--device auto chose cpu: " in server.log
    model = server.client.get_model()
    assert (model.precision, model.kv_layout, model.kv_dtype) == ("int8", "paged", "fp16")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "cuda"], "--device cuda cannot be used: "),
        (["--precision", "bf16"], "--precision bf16 does not run on cpu"),
        (["--kv-cache", "dense", "--kv-dtype", "fp16"], "--kv-dtype fp16 does not go with --kv-cache dense"),
        (["--kv-memory", "2"], "less than this model's smallest cache"),
        (["--kv-memory", "lots"], "not a size"),
        (["--threads", "0"], "--threads"),
        (["--listen", "0.0.0.0:0", "--model", "/"], "add --allow-unauthenticated"),
        (["--listen", "0.0.0.0:0", "--model", "/", "--allow-unauthenticated"], "/ has neither model.safetensors"),
    ],
)
def test_bad_options_stop_the_server_with_the_cause(tiny_model, data_dir, options, cause):
    usual = {"WARMTURN_MODEL": str(tiny_model), "WARMTURN_LISTEN": "127.0.0.1:0", "CUDA_VISIBLE_DEVICES": ""}
    result = run_server_command("serve", "--data-dir", data_dir, *options, env=usual)
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_taken_port_is_reported_before_the_model_is_read(shared_server, host):
    result = run_server_command("serve", "--model", "/", "--listen", shared_server.address.replace("127.0.0.1", host))
    assert result.returncode == 1
    assert "the port is in use" in result.stderr


@pytest.mark.parametrize(
    ("text", "parsed", "is_loopback"),
    [
        ("50051", "127.0.0.1:50051", True),
        ("localhost:1", "127.0.0.1:1", True),
        ("127.0.0.2:1", "127.0.0.2:1", True),
        ("[::1]:1", "[::1]:1", True),
        (":1", "[::]:1", False),
        ("[::]:1", "[::]:1", False),
        ("0.0.0.0:1", "0.0.0.0:1", False),
        ("localhost.example:1", "localhost.example:1", False),
    ],
)
def test_only_loopback_needs_no_flag(text, parsed, is_loopback):
    assert str(Address.parse(text, allow_unauthenticated=not is_loopback)) == parsed
    if not is_loopback:
        with pytest.raises(StartupError, match="--allow-unauthenticated"):
            Address.parse(text, allow_unauthenticated=False)


@pytest.mark.parametrize("text", ["", "localhost", "::1", "127.0.0.1:65536", "127.0.0.1:-1", "http://localhost:1"])
def test_malformed_addresses(text):
    with pytest.raises(StartupError, match="must be HOST:PORT"):
        Address.parse(text, allow_unauthenticated=True)


def test_sizes():
    texts = ["2GiB", "2Gi", "1.5 gib", "256MB", "64k", "4096", "10B"]
    assert list(map(parse_size, texts)) == [2 << 30, 2 << 30, 3 << 29, 256_000_000, 64_000, 4096, 10]


def test_kv_memory_is_a_size_or_a_share():
    texts = ["1GiB", "80%", " 12.5 %"]
    assert list(map(parse_kv_memory, texts)) == [
        KvMemory(1 << 30),
        KvMemory(None, 0.8),
        KvMemory(None, 0.125),
    ]
    for text in ("0%", "101%", "-5%", "%", "half"):
        with pytest.raises(typer.BadParameter):
            parse_kv_memory(text)


def test_durations():
    assert list(map(parse_duration, ["500ms", "10", "1h30m", "1.5 M", "30d"])) == [0.5, 10, 5400, 90, 30 * 86400]
    for text in ("", "-1s", "1 2", "soon", "1y", "nan", "99999d"):
        with pytest.raises(typer.BadParameter):
            parse_duration(text)


def test_sigterm_lets_a_running_turn_finish(serve):
    server = serve()
    running = server.client.create_session().generate("a secret prompt", **letters_only(2000, temperature=1))
    next(running)
    server.process.terminate()
    assert len(running.result().text) == 2000
    assert server.process.wait(30) == 0
    assert "secret" not in server.log
    assert "Traceback" not in server.log


def test_a_second_signal_ends_the_wait_for_running_turns(serve):
    server = serve()
    running = server.client.create_session().generate("Hi", **letters_only(100_000))
    next(running)
    server.process.terminate()
    while "stopping" not in server.log:
        next(running)
    server.process.terminate()
    assert server.process.wait(8) == 0  # the drain alone would take 10
    with pytest.raises((warmturn.UnavailableError, warmturn.CancelledError)):
        running.result()
    assert "Traceback" not in server.log


def test_a_budget_beyond_the_machine_gets_a_warning(serve):
    assert (
        "--kv-memory is more than this machine's"
        in serve("--kv-cache", "dense", "--kv-memory", physical_memory() + 1).log
    )


@pytest.mark.integration
def test_a_client_may_ping_through_a_silent_call(shared_server):
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(shared_server.address, pings) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        time.sleep(6)  # by default, the third ping ends the connection
        assert watch.is_active()

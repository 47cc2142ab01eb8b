"""The examples in other languages run, and other languages' stubs generate."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT, program
from tests.support.server import Server

pytestmark = pytest.mark.integration

BUF = Path(sys.executable).with_name("buf")
KEY = "a-key-for-the-examples"


def run(*command, check=True, env=None, **options):
    env = os.environ | {"PATH": f"{ROOT / 'build/tools/bin'}:{os.environ['PATH']}"} | (env or {})
    result = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def connection(real_model, data_dir, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(f"[tenants.a]\nkeys = ['{KEY}']")
    with Server(real_model, data_dir, "--api-keys", keys) as server:
        yield {"WARMTURN_ADDRESS": server.address, "WARMTURN_API_KEY": KEY}


def test_the_typescript_example(connection, tmp_path):
    program("node")
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    folder = tmp_path / "client/examples/node"
    shutil.copytree(ROOT / "client/examples/node", folder, ignore=shutil.ignore_patterns("node_modules"))
    run(program("npm"), "install", "--no-audit", "--no-fund", cwd=folder)
    run(program("npm"), "run", "build", cwd=folder)
    output = run(program("npm"), "start", cwd=folder, env=connection).stdout
    assert "Paris" in output
    assert output.endswith("tokens cached\n0 messages after the clear\n")


def test_the_grpcurl_example(connection, shared_server, client):
    program("grpcurl")
    output = run(ROOT / "client/examples/grpcurl.sh", env=connection).stdout
    assert output.index('"text": " Paris"') < output.index("FINISH_REASON_") < output.rindex('"message_count": 0')
    run(ROOT / "client/examples/grpcurl.sh", env={"WARMTURN_ADDRESS": shared_server.address})


def test_go_and_java_stubs_generate(tmp_path):
    for name in ("protoc", "protoc-gen-go", "protoc-gen-go-grpc", "protoc-gen-grpc-java"):
        program(name)
    run(BUF, "generate", "--output", tmp_path, cwd=ROOT / "proto")
    assert "func NewSessionServiceClient(" in (tmp_path / "go/warmturn/v1/session_service_grpc.pb.go").read_text()
    assert "type GenerateRequest struct" in (tmp_path / "go/warmturn/v1/session_service.pb.go").read_text()
    assert "class SessionServiceBlockingStub" in (tmp_path / "java/warmturn/v1/SessionServiceGrpc.java").read_text()
    assert "class GenerateRequest" in (tmp_path / "java/warmturn/v1/SessionServiceOuterClass.java").read_text()


def test_the_baseline_catches_a_renamed_field(tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "warmturn/v1/session_service.proto"
    path.write_text(path.read_text().replace("keep_message_count = 2", "count = 2"))
    result = run(BUF, "breaking", "--against", "baseline.binpb", cwd=tmp_path, check=False)
    assert (result.returncode != 0, "keep_message_count" in result.stdout) == (True, True)

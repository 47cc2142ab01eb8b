"""API keys, tenants, quotas and TLS."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

import warmturn
from tests.support.certificates import Authority
from tests.support.encoders import write_bert
from tests.support.metrics import http_get
from tests.support.models import letters_only
from tests.support.programs import eventually, free_port
from tests.support.server import Server, run_server_command
from warmturn import Message
from warmturn.v1 import model_service_pb2, session_service_pb2
from warmturn_server.errors import StartupError
from warmturn_server.frontend.api_keys import parse_keys

KEYS = {name: f"{name}-key-0123456789" for name in ("ann", "bob", "few", "slow")}
KEYS_FILE = f"""
[tenants.ann]
keys = ["{KEYS["ann"]}"]
[tenants.bob]
keys = ["sha256:{hashlib.sha256(KEYS["bob"].encode()).hexdigest()}"]
[tenants.few]
keys = ["{KEYS["few"]}"]
max_sessions = 2
max_concurrent_requests = 1
[tenants.slow]
keys = ["{KEYS["slow"]}"]
tokens_per_minute = 100
"""
METHODS = [
    method
    for module in (session_service_pb2, model_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
SECRET = "Ann's secret plan. " * 9


@pytest.fixture(scope="module")
def server(tiny_model, data_dir, tmp_path_factory):
    keys_file = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys_file.write_text(KEYS_FILE)
    options = [
        f"--model={write_bert(keys_file.with_name('ranker'), is_reranker=True)}",
        "--api-keys",
        keys_file,
        "--log-format",
        "json",
        "--metrics-listen",
        metrics := f"127.0.0.1:{free_port()}",
    ]
    with Server(tiny_model, data_dir, *options) as server:
        server.keys_file = keys_file
        yield server
        told = server.log + http_get(metrics, "/metrics")[1]
    assert not [text for text in ("secret plan", "-key-0123", "Traceback") if text in told]


@pytest.fixture(scope="module")
def tenants(server):
    clients = {name: warmturn.Client(server.address, api_key=key) for name, key in KEYS.items()}
    clients["ann"].create_session(session_id="anns", system_prompt=SECRET, labels={"plan": SECRET}).generate(
        SECRET, request_id="r"
    ).result()
    yield clients
    for client in clients.values():
        client.close()


def call(server, method, metadata, session_id="anns"):
    """A request that is valid for its owner, and about Ann's session or text wherever it can be."""
    values = {"session_id": session_id, "keep_message_count": 0, "request_id": "r", "text": SECRET, "texts": [SECRET]}
    values |= {"messages": [{"role": "ROLE_USER", "text": "Hi"}], "settings": {"max_tokens": 1}}
    values |= {"labels": {"plan": SECRET}, "query": "Hi", "documents": ["Hi"]}
    if method.name.startswith("Chat"):
        values["messages"].insert(0, {"role": "ROLE_SYSTEM", "text": SECRET})
    names = set(method.input_type.fields_by_name) - ({"messages"} if method.name == "Tokenize" else set())
    request = GetMessageClass(method.input_type)(**{name: values[name] for name in names & values.keys()})
    with grpc.insecure_channel(server.address) as channel:
        stream = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        try:
            responses = list(stream(iter([request.SerializeToString()]), metadata=metadata))
        except grpc.RpcError as error:
            return error.code(), error.details()
    return grpc.StatusCode.OK, [GetMessageClass(method.output_type).FromString(data) for data in responses]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_needs_a_key_and_shows_no_other_tenant(server, tenants, method):
    anns = tenants["ann"].session("anns")
    before = anns.info()
    for header in (None, "Bearer ", "Bearer no-such-key-0123456789", KEYS["ann"], f"Bearer {KEYS['ann'][:-1]}"):
        assert call(server, method, header and [("authorization", header)])[0] is grpc.StatusCode.UNAUTHENTICATED

    as_bob = [("authorization", f"bearer {KEYS['bob']}")]
    code, answer = call(server, method, as_bob)
    if method.name == "CreateSession":
        assert (code, answer[0].session.system_prompt) == (grpc.StatusCode.OK, "")
        tenants["bob"].session("anns").delete()
    elif "session_id" in method.input_type.fields_by_name:
        assert code is (grpc.StatusCode.INVALID_ARGUMENT if method.client_streaming else grpc.StatusCode.NOT_FOUND)
        assert (code, answer.replace("anns", "none")) == call(server, method, as_bob, "none")
    else:
        assert code is grpc.StatusCode.OK
        assert "anns" not in str(answer)
    assert anns.info() == before


def test_tenants_share_no_prefix_and_may_use_the_same_id(tenants):
    messages = [Message("system", "A prefix. " * 20), Message("user", "Hi")]
    counts = [
        tenants[name].chat_once(messages, max_tokens=1).finish.usage.cached_token_count
        for name in ("ann", "bob", "ann")
    ]
    assert (counts[0] < 16, counts[1] < 16, counts[2] > 200) == (True, True, True)
    copy = tenants["bob"].import_session(tenants["ann"].session("anns").export())
    copy.delete()
    assert (copy.id, tenants["ann"].session("anns").info().message_count) == ("anns", 2)


def test_quotas(tenants):
    few, slow = tenants["few"], tenants["slow"]
    first, second = few.create_session(), few.create_session()
    for add in (few.create_session, first.fork, lambda: few.import_session(first.export(), session_id="third")):
        with pytest.raises(warmturn.SessionLimitError, match="quota of 2"):
            add()
    next(running := first.generate("Hi", **letters_only(10**6)))
    with pytest.raises(warmturn.QuotaExceededError) as raised:
        second.generate("Hi").result()
    assert (raised.value.metadata["quota"], raised.value.retry_after) == ("max_concurrent_requests", 1)
    assert first.cancel_turn()
    assert running.result().text
    assert second.generate("Hi", max_tokens=1).result().ids

    slow.score("x" * 400)
    with pytest.raises(warmturn.QuotaExceededError, match="100 tokens a minute") as raised:
        slow.complete("Hi").result()
    assert 150 < raised.value.retry_after < 182
    assert slow.get_model()
    assert tenants["ann"].score("x" * 400)


def test_keys_follow_their_file_and_a_bad_file_changes_nothing(server, tenants):
    def works(key):
        with warmturn.Client(server.address, api_key=key) as client, suppress(warmturn.UnauthenticatedError):
            return client.get_model()

    newer = "new-key-0123456789"
    server.keys_file.write_text(KEYS_FILE + newer)
    eventually(lambda: works(KEYS["ann"]) and "keeping the old API keys" in server.log)
    server.keys_file.write_text(KEYS_FILE.replace(KEYS["ann"], newer))
    eventually(lambda: works(newer + "\n"))
    assert not works(KEYS["ann"])
    server.keys_file.write_text(KEYS_FILE)
    eventually(lambda: works(KEYS["ann"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_keys_file_from_windows(encoding):
    assert parse_keys(Path(), KEYS_FILE.replace("\n", "\r\n").encode(encoding)).tenant_of(KEYS["bob"]).name == "bob"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold only tables"),
        ("ann KEY", r"not valid TOML \(at line 1"),
        ("KEY = 'ann'", "must hold only tables"),
        ("[tenants]\nKEY = 'ann'", "must have a list"),
        ("[tenants.'a/b']\nkeys = ['KEY']", "its name"),
        ("[tenants.a]\nkeys = 'KEY'", "must have a list"),
        ("[tenants.a]\nkeys = ['short']", "16 to 512"),
        ("[tenants.a]\nkeys = ['sha256:KEY']", "64 hex"),
        ("[tenants.a]\nkeys = ['KEY']\nmax_session = 1", "may have only"),
        ("[tenants.a]\nkeys = ['KEY']\nmax_sessions = 0", "from 1 up"),
        ("[tenants.a]\nkeys = ['KEY']\n[tenants.b]\nkeys = ['KEY']", "tenant 2: one of its keys"),
    ],
)
def test_a_bad_keys_file_is_explained_without_its_keys(text, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        parse_keys(Path("keys.toml"), text.replace("KEY", KEYS["ann"]).encode())
    assert KEYS["ann"] not in str(raised.value)


def connects(server, tls):
    with warmturn.Client(server.address, tls=tls, retry_seconds=0) as client, suppress(warmturn.UnavailableError):
        return client.get_model()


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_is_enforced_and_follows_a_rotation(serve, tmp_path, mutual):
    (old := Authority()).write(tmp_path)
    options = ["--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key"]
    server = serve(*options, *(["--tls-client-ca", tmp_path / "ca.crt"] if mutual else []))
    assert not connects(server, False)
    assert not connects(server, old.client("another.name"))
    assert bool(connects(server, old.client(mutual=False))) != mutual
    variables = {"CA": "ca.crt", "CLIENT_CERT": "tls.crt", "CLIENT_KEY": "tls.key", "SERVER_NAME": "localhost"}
    env = os.environ | {f"WARMTURN_{name}": value for name, value in variables.items()}
    command = [Path(sys.executable).with_name("warmturn"), "sessions", "list", "--address", server.address]
    subprocess.run(command, env=env, cwd=tmp_path, check=True)

    with warmturn.Client(server.address, tls=old.client(), retry_seconds=0) as earlier:
        earlier.get_model()
        (tmp_path / "tls.crt").write_bytes((new := Authority()).files()["tls.crt"])
        eventually(lambda: connects(server, old.client()) and "keeping the old TLS files" in server.log)
        new.write(tmp_path)
        eventually(lambda: connects(server, new.client()))
        assert not connects(server, old.client())
        assert earlier.get_model()


def test_bad_files_stop_the_start_and_keys_allow_any_address(tmp_path):
    Authority().write(tmp_path)
    (tmp_path / "keys").write_text(KEYS_FILE)
    cert, key = ["--tls-cert", tmp_path / "tls.crt"], ["--tls-key", tmp_path / "tls.key"]
    for options, cause in [
        (cert, "needs both"),
        (["--tls-cert", tmp_path / "ca.crt", *key], "must be a PEM certificate and its unencrypted key"),
        ([*cert, *key, "--tls-client-ca", tmp_path / "keys"], "must hold PEM certificates"),
        (["--api-keys", tmp_path / "nothing"], "cannot read"),
        (["--api-keys", tmp_path / "keys", "--listen", "0.0.0.0:0"], "cross the network unencrypted"),
    ]:
        result = run_server_command("serve", "--model", "/", *options, env={"WARMTURN_LISTEN": "127.0.0.1:0"})
        assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (1, True, False)

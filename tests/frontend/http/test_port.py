"""What holds for every HTTP route: keys, quotas, limits, browsers, TLS, draining and telemetry."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import warmturn
from tests.support.certificates import Authority
from tests.support.encoders import write_bert
from tests.support.heavy import connect as connect_grpc
from tests.support.heavy import key_of, write_keys
from tests.support.metrics import metric
from tests.support.openai_api import LETTERS, connect, error_of
from tests.support.programs import eventually, free_port
from tests.support.refusals import refuses
from tests.support.server import HTTP, run_server_command
from warmturn_server.frontend.http.server import ENDPOINTS

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "chat/completions": {"model": "m", "messages": HI, "max_tokens": 2},
    "completions": {"model": "m", "prompt": "Hi", "max_tokens": 2},
    "embeddings": {"model": "tiny", "input": "Hi"},
    "rerank": {"query": "Hi", "documents": ["Ho"]},
    "responses": {"model": "m", "input": HI, "max_output_tokens": 2},
    "conversations": {"items": HI},
    "responses/compact": {"model": "m", "input": HI, "max_output_tokens": 2, **LETTERS},
    "responses/input_tokens": {"input": HI},
    "messages": {"model": "m", "messages": HI, "max_tokens": 2},
    "messages/count_tokens": {"model": "m", "messages": HI},
    "../tokenize": {"prompt": "Hi"},
    "../detokenize": {"tokens": [72]},
}
ENDLESS = {"model": "m", "messages": HI, "extra_body": LETTERS}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def test_every_route_needs_a_key_and_shows_nothing_of_another_tenant(serve, tmp_path):
    server = serve(
        *HTTP,
        "--api-keys",
        write_keys(tmp_path / "keys.toml", {"owner": {}, "other": {}}),
        "--log-format=json",
        "--model",
        write_bert(tmp_path / "ranker", is_reranker=True),
    )
    owner, other = (connect(server.base_url, key_of(name)) for name in ("owner", "other"))
    conversation = owner.conversations.create(
        items=[{"role": "user", "content": "SECRET " * 20}], metadata={"a": "SECRET"}
    )
    response = owner.responses.create(model="m", input="SECRET " * 20, max_output_tokens=2, background=True)
    items = list(owner.conversations.items.list(conversation.id))
    ids = {"conversation_id": conversation.id, "response_id": response.id, "item_id": items[0].id}
    for endpoint in ENDPOINTS:
        path = endpoint.path.replace("{model:path}", owner.models.list().data[0].id).format(**ids)
        path = path.removeprefix("/v1/") if path.startswith("/v1/") else f"..{path}"
        body = BODIES.get(path, {"items": HI} if path.endswith("/items") else {})
        none, wrong, others = (
            requests.request(endpoint.method, f"{server.base_url}/{path}", json=body, headers={"authorization": header})
            for header in (None, "Bearer not-a-key-0123456789", f"Bearer {key_of('other')}")
        )
        key, cause = ("type", "authentication_error") if path.startswith("messages") else ("code", "invalid_api_key")
        assert {(own.status_code, own.json()["error"][key]) for own in (none, wrong)} == {(401, cause)}
        assert (others.status_code, "SECRET" in others.text) == (404 if "_id}" in endpoint.path else 200, False), path
    for reference in ({"conversation": conversation.id}, {"previous_response_id": response.id}):
        for call in (other.responses.create, other.responses.input_tokens.count):
            assert error_of(call, model="m", input="Hi", **reference)[0] == 404
    assert error_of(other.responses.compact, model="m", previous_response_id=response.id)[0] == 404
    reference = {
        "type": "item_reference",
        "id": owner.responses.create(model="m", input="Hi", max_output_tokens=1).output[0].id,
    }
    assert error_of(other.responses.create, model="m", input=[reference]) == (404, "item_not_found", "input[0].id")
    assert (
        other.responses.create(
            model="m", input="SECRET " * 20, max_output_tokens=2
        ).usage.input_tokens_details.cached_tokens
        < 20
    )
    assert (owner.conversations.retrieve(conversation.id), list(owner.conversations.items.list(conversation.id))) == (
        conversation,
        items,
    )
    assert owner.responses.retrieve(response.id).status == "incomplete"
    logged = {
        entry.get("method") for entry in map(json.loads, server.log.splitlines()) if entry.get("tenant") == "other"
    }
    assert (logged, "SECRET" in server.log) == ({endpoint.name for endpoint in ENDPOINTS}, False)


@pytest.mark.parametrize(
    ("path", "change", "code", "param"),
    [
        ("chat/completions", {"model": None}, "missing_required_parameter", "model"),
        ("chat/completions", {"messages": IMAGE}, "invalid_value", "messages[0].content[0].image_url"),
        ("chat/completions", {"messages": [{"role": "robot"}]}, "invalid_value", "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user", "content": 1}]}, "invalid_type", "messages[0].content"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "x" * 140_000}]},
            "context_length_exceeded",
            None,
        ),
        ("chat/completions", {"modalities": ["text", "audio"]}, "unsupported_parameter", "modalities"),
        ("chat/completions", {"temprature": 0}, "unsupported_parameter", "temprature"),
        ("chat/completions", {"temperature": -1}, "invalid_value", "temperature"),
        ("chat/completions", {"n": 129}, "invalid_value", "n"),
        ("chat/completions", {"logit_bias": {"99999": 1}}, "invalid_value", "logit_bias"),
        ("chat/completions", {"reasoning_effort": "heavy"}, "unsupported_value", "reasoning_effort"),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "invalid_value",
            "response_format",
        ),
        ("completions", {"suffix": "end"}, "unsupported_parameter", "suffix"),
        ("completions", {"best_of": 2}, "unsupported_value", "best_of"),
        ("completions", {"prompt": [10**30]}, "invalid_value", "prompt"),
        ("embeddings", {"dimensions": 65}, "invalid_value", "dimensions"),
        ("embeddings", {"input": ["a", ""]}, "invalid_value", "input"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "unsupported_value", "tool_choice.type"),
        ("responses", {"input": [{"type": "additional_tools"}]}, "unsupported_value", "input[0].type"),
        (
            "responses",
            {"text": {"format": {"type": "text", "x": json.loads("[" * 99 + "]" * 99)}}},
            "invalid_value",
            "text",
        ),
        ("responses", {"input": None}, "invalid_value", "input"),
        ("responses", {"max_output_tokens": 0}, "invalid_value", "max_output_tokens"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "unsupported_parameter", "prompt"),
        ("responses", {"background": True, "store": False}, "invalid_value", "background"),
        ("conversations", {"metadata": {"": "a"}}, "invalid_value", "metadata"),
    ],
)
def test_a_refusal_names_its_field_and_comes_before_any_stream(shared_server, client, path, change, code, param):
    stream = {"stream": True} if path not in ("embeddings", "conversations") else {}
    reply = requests.post(f"{shared_server.base_url}/{path}", json=BODIES[path] | stream | change)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"], (param or "") in error["message"]) == (
        400,
        code,
        param,
        True,
    )
    assert not list(client.list_sessions())


def test_fields_that_only_annotate_and_ordinary_spellings_are_accepted(shared_server):
    body = BODIES["chat/completions"] | {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}
    body |= {"modalities": ["text"], "audio": None, "functions": [], "stop": None, "top_p": 0, "top_k": -1}
    data = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
    assert requests.post(f"{shared_server.base_url}/chat/completions", iter([data[:9], data[9:]])).status_code == 200


FIELDS = """messages input tools tool_choice response_format text reasoning conversation previous_response_id stop
logit_bias seed n logprobs top_logprobs top_k temperature metadata include chat_template_kwargs truncation
functions function_call think structured_outputs grammar guided_choice stop_token_ids min_tokens priority cache_salt
truncate_prompt_tokens prompt_logprobs system thinking output_config context_management stop_sequences"""
WORDS = """type role content text function name arguments parameters call_id output format json_schema schema id
tool_calls allowed_tools mode tools message function_call function_call_output reasoning summary effort user tool
assistant custom namespace input item_reference compaction encrypted_content thinking tool_use tool_result source
edits"""
FEW_FIELDS = "input", "items", "prompt", "messages", "tokens", "suffix"
WORD = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    WORD | st.sampled_from([None, True, 0, 1, -1, 0.5, 1e300, 10**30, "", "\0", "\ud800", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORD, inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.integration
@pytest.mark.parametrize("path", BODIES)
@given(value=VALUES)
def test_no_value_of_any_field_is_a_server_error(shared_server, client, path, value):
    with requests.Session() as http:
        for field in FIELDS.split() if path in ("chat/completions", "responses", "messages") else FEW_FIELDS:
            reply = http.post(f"{shared_server.base_url}/{path}", json=BODIES[path] | {field: value})
            assert reply.status_code in (200, 400, 404), (field, shared_server.log[-3000:])


def test_bodies_that_are_not_json_or_too_large_and_unknown_routes(shared_server):
    def outcome(method, path, data=None):
        reply = requests.request(method, shared_server.base_url.removesuffix("/v1") + path, data=data)
        return reply.status_code, reply.json()["error"]["code"]

    for data in (b"{", b"[]", b'{"input": "\xff"}', b'{"input":' + b"[" * 10**6):
        assert outcome("POST", "/v1/responses", data) == (400, "invalid_json")
    for data in (b" " * (5 << 20), iter([b" " * (1 << 20)] * 5)):
        assert outcome("POST", "/v1/responses", data) == (413, "request_too_large")
    assert {outcome("GET", path) for path in ("/models", "/v1/responses")} == {(404, "unknown_url")}
    with socket.create_connection(("127.0.0.1", urlsplit(shared_server.base_url).port)) as connection:
        connection.sendall(b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_quotas_are_shared_with_grpc_and_a_dropped_connection_frees_the_engine(serve, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", {"one": {"max_concurrent_requests": 1}, "many": {}})
    server = serve(*HTTP, "--api-keys", keys, "--metrics-listen", metrics := f"127.0.0.1:{free_port()}")
    api = connect(server.base_url, key_of("one"))
    with api.chat.completions.create(stream=True, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError) as refusal:
            api.embeddings.create(model="m", input="Hi", extra_headers={"x-request-id": "mine"})
        error = refusal.value
        assert (error.code, error.response.headers["retry-after"], error.request_id) == (
            "rate_limit_exceeded",
            "1",
            "mine",
        )
        with connect_grpc(server, "one") as client:
            assert refuses(client.complete("Hi").result, warmturn.QuotaExceededError)
        assert api.models.list().data
    eventually(lambda: metric(metrics, "calls_total", method="CreateChatCompletion", code="CANCELLED") == 1)
    with pytest.raises(openai.APITimeoutError):
        api.chat.completions.create(n=3, timeout=0.5, **ENDLESS)
    eventually(lambda: metric(metrics, "calls_total", method="CreateChatCompletion", code="CANCELLED") == 2)
    eventually(lambda: metric(metrics, "requests_running") == 0)

    long = ENDLESS | {"messages": [{"role": "user", "content": "Long. " * 100}], "max_tokens": 5}
    usage = connect(server.base_url, key_of("many")).chat.completions.create(n=4, **long).usage
    prompt, cached, generated = (
        metric(metrics, "tokens_total", tenant="many", kind=kind) for kind in ("prompt", "cached", "generated")
    )
    assert (prompt, generated, usage.prompt_tokens_details.cached_tokens) == (4 * usage.prompt_tokens, 20, 0)
    assert prompt - cached < 1.1 * usage.prompt_tokens
    assert "Traceback" not in server.log


def test_a_web_page_cannot_drive_a_keyless_server_unless_its_origin_is_named(serve, shared_server, client):
    def post(server, **headers):
        return requests.post(
            f"{server.base_url}/conversations", "{}", headers={"content-type": "text/plain", **headers}
        )

    def preflight(server, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-other"}
        reply = requests.options(f"{server.base_url}/responses", headers={"origin": origin, **asked})
        return reply.headers.get("access-control-allow-origin")

    named = serve(*HTTP, "--http-origins", "http://localhost:3000, https://Chat.example:443/")
    for server in (shared_server, named):
        for headers in ({"origin": "https://other.example"}, {"origin": "null"}, {"host": "rebound.example:8000"}):
            assert post(server, **headers).status_code == 403
        assert (preflight(server, "https://other.example"), list(server.client.list_sessions())) == (None, [])
        assert {post(server, host=host).status_code for host in ("localhost:1", "[::1]:1", "127.0.0.1")} == {200}
    assert [preflight(server, "https://chat.example") for server in (shared_server, named)] == [
        None,
        "https://chat.example",
    ]
    reply = post(named, origin="http://localhost:3000")
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "http://localhost:3000")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--http-listen", "0.0.0.0:0"], "--http-listen 0.0.0.0:0 is reachable from other machines"),
        ([*HTTP, "--http-origins", "*"], "needs --api-keys"),
        ([*HTTP, "--http-origins", "chat.example"], "give origins such as"),
    ],
)
def test_unsafe_options_are_refused(tiny_model, options, words):
    result = run_server_command("serve", "--model", tiny_model, "--listen", "127.0.0.1:0", *options)
    assert (result.returncode, words in result.stderr) == (1, True)


def test_mutual_tls_is_enforced_and_rotated(serve, tmp_path):
    old, new, files = Authority(), Authority(), tmp_path / "tls"
    old.write(files, "127.0.0.1")
    server = serve(
        *HTTP, f"--tls-cert={files}/tls.crt", f"--tls-key={files}/tls.key", f"--tls-client-ca={files}/ca.crt"
    )

    def works(context):
        try:
            return bool(
                connect(server.base_url, http_client=openai.DefaultHttpxClient(verify=context)).models.list().data
            )
        except openai.APIConnectionError:
            return False

    assert [works(old.context(tmp_path / "old", mutual=mutual)) for mutual in (True, False)] == [True, False]
    new.write(files, "127.0.0.1")
    eventually(lambda: works(new.context(tmp_path / "new")))
    (stale := old.context(tmp_path / "old")).load_verify_locations(files / "ca.crt")
    assert (works(stale), works(new.context(tmp_path / "new", mutual=False)), "Traceback" in server.log) == (False,) * 3


@pytest.mark.integration
def test_a_drain_lets_a_reply_finish_and_cuts_one_that_takes_too_long(serve):
    api = connect((server := serve(*HTTP, "--drain", "4s")).base_url)
    short, endless = (api.chat.completions.create(stream=True, max_tokens=count, **ENDLESS) for count in (500, None))
    server.process.terminate()
    assert len("".join(chunk.choices[0].delta.content or "" for chunk in short)) == 500
    with pytest.raises(openai.APIConnectionError):
        list(endless)
    assert (server.process.wait(30), "Traceback" in server.log) == (0, False)

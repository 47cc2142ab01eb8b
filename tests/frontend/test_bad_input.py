"""Bad input gets its status code, names its cause, and changes nothing."""

import math

import grpc
import pytest

import warmturn
from tests.support.models import NUM_TOKENS, letters_only, write_tiny_model
from tests.support.refusals import refused_field
from warmturn import Message, errors
from warmturn.v1 import errors_pb2
from warmturn.v1 import session_service_pb2 as pb
from warmturn_server.errors import Reason, RequestError
from warmturn_server.frontend.grpc.handlers import to_status

NOT_FINITE = (math.nan, math.inf, -math.inf)
BAD_SETTINGS = {
    "temperature": [-0.1, *NOT_FINITE],
    "top_k": [-1, 2**31],
    "top_p": [0, 1.01, *NOT_FINITE],
    "min_p": [-0.1, 1.1, *NOT_FINITE],
    "seed": [-1],
    "max_tokens": [0, -1, "many"],
    "repeat_penalty": [0, -1, *NOT_FINITE],
    "repeat_window": [-1],
    "stop": [["a", ""], ["a"] * 65, ["a" * 1025], ["\ud800"]],
    "token_bias": [{-1: 1}, {NUM_TOKENS: 1}, *({0: value} for value in NOT_FINITE), dict.fromkeys(range(4097), 1)],
    "json_schema": ["{", "[]", '{"const": NaN}', '{"const": "\\ud800"}', "[" * 10**5, {"type": "colour"}, {1j: 1}],
    "regex": ["(", "a" * (256 * 1024 + 1)],
    "choices": [[], "yes", ["a" * 1024] * 257],
    "top_logprobs": [-1, 21],
    "tool_choice": ["required", "get_weather"],
    "template_options": ["1", {"enable_thinking": False}, {"messages": []}],
    "context_policy": ["forget"],
}


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_bad_settings_change_nothing_and_the_batch_goes_on(client, name):
    session, neighbour = client.create_session(), client.create_session()
    before = list(client.list_sessions())
    calls = (client.create_session, session.update, lambda **settings: session.generate("Hi", **settings).result())
    with neighbour.generate("Hi", **letters_only(100_000)) as running:
        for value in BAD_SETTINGS[name]:
            for call in calls:
                assert refused_field(call, **{name: value}).startswith(f"settings.{name}")
        assert list(client.list_sessions()) == before
        assert next(running).text


@pytest.mark.parametrize("session_id", ["a b", "../x", ".", "é", "a\n", "x" * 129, "🙂" * 100_000], ids=range(7))
def test_bad_session_ids(client, session_id):
    assert refused_field(client.create_session, session_id=session_id) == "session_id"
    assert refused_field(client.session(session_id).info) == "session_id"


def test_bad_requests(client, stub, channel):
    session = client.create_session()
    before = session.info()

    def generate(**fields):
        return list(stub.Generate(pb.GenerateRequest(**{"session_id": session.id, **fields})))

    assert refused_field(generate, session_id="", prompt="Hi") == "session_id"
    assert refused_field(generate) == "prompt"
    assert refused_field(generate, prompt="Hi", messages=[{"role": "ROLE_USER"}]) == "prompt"
    assert refused_field(generate, prompt="Hi", request_id="x" * 129) == "request_id"
    for role in ("ROLE_UNSPECIFIED", "ROLE_SYSTEM", 99):
        assert refused_field(generate, messages=[{"role": "ROLE_USER"}, {"role": role}]) == "messages[1].role"
    assert refused_field(session.append) == "messages"
    assert refused_field(session.append, Message("robot", "Hi")) == "messages[0].role"
    assert refused_field(session.append, {"role": "user", "text": "Hi"}) == "messages[0]"
    assert refused_field(session.generate, "\ud800") == "prompt"
    assert refused_field(session.generate, "Hi", temprature=1) == "settings.temprature"
    assert refused_field(session.update) == "update_mask"
    mask = {"paths": ["settings.colour"]}
    assert (
        refused_field(stub.UpdateSession, pb.UpdateSessionRequest(session_id=session.id, update_mask=mask))
        == "update_mask"
    )
    assert refused_field(stub.ListSessions, pb.ListSessionsRequest(page_size=-1)) == "page_size"
    for token in ("?", "é", "abc", "////", "AAAA"):
        assert refused_field(stub.ListSessions, pb.ListSessionsRequest(page_token=token)) == "page_token"
        assert (
            refused_field(stub.ListMessages, pb.ListMessagesRequest(session_id=session.id, page_token=token))
            == "page_token"
        )
    assert refused_field(channel.unary_unary("/warmturn.v1.SessionService/CreateSession"), b"\x12\x01\xff") == "request"
    assert list(client.list_sessions()) == [before]


def test_limits_are_configurable_and_refusals_say_when_to_retry(serve):
    options = ["--max-batch", 1, "--max-queue", 0, "--max-stop-strings", 1, "--max-stop-length", 2]
    env = {"WARMTURN_MAX_SESSIONS": "2", "WARMTURN_MAX_BIAS_ENTRIES": "26"}
    client = serve(*options, "--max-message-size", "1KiB", env=env).client
    first, second = client.create_session(), client.create_session()
    assert refused_field(first.update, stop=["a", "b"]) == "settings.stop"
    assert refused_field(first.update, stop=["abc"]) == "settings.stop[0]"
    assert refused_field(first.update, token_bias=dict.fromkeys(range(27), 1)) == "settings.token_bias"
    with pytest.raises(warmturn.MessageTooLargeError, match="--max-message-size"):
        first.generate("x" * 1025).result()

    with pytest.raises(warmturn.SessionLimitError) as too_many:
        client.create_session()
    with first.generate("Hi", **letters_only(100_000)) as running:
        next(running)
        with pytest.raises(warmturn.QueueFullError) as too_busy:
            second.generate("Hi").result()
    for error in (too_many.value, too_busy.value):
        assert error.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert error.retry_after > 0
    first.delete()
    assert client.create_session().generate("Hi", max_tokens=1).result().ids


def test_a_template_may_refuse_a_conversation(serve, tmp_path):
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('User first. ' ~ '🙂' * 9999) }}{% endif %}?"
    client = serve(model=write_tiny_model(tmp_path / "model", template=template)).client
    with pytest.raises(warmturn.TemplateRejectedError, match="User first"):
        client.create_session(system_prompt="Be brief.")
    assert list(client.list_sessions()) == []


def test_a_model_without_a_template_says_so(serve, tmp_path):
    client = serve(model=write_tiny_model(tmp_path / "model", template=None)).client
    with pytest.raises(warmturn.NoChatTemplateError, match="no chat template"):
        client.create_session()


def test_the_api_the_server_and_the_client_know_the_same_reasons():
    documented = {name.removeprefix("ERROR_REASON_") for name in errors_pb2.ErrorReason.keys()[1:]}
    assert documented == {reason.name for reason in Reason}
    assert documented == {
        kind.reason for kind in errors.WarmturnError.__subclasses__() + warmturn.UnavailableError.__subclasses__()
    } - {None}
    assert all(to_status(RequestError(reason, "why"), "id").details == "why" for reason in Reason)

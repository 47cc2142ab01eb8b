"""Anthropic's Messages API, through its own SDK, which validates every response and event against its types."""

import anthropic
import pytest

from tests.frontend.http.test_other_servers import prompt
from tests.support.heavy import key_of, write_keys
from tests.support.openai_api import LETTERS
from tests.support.server import HTTP

HI = [{"role": "user", "content": "Hi"}]
F = {
    "name": "f",
    "description": "Does f.",
    "input_schema": {"type": "object", "properties": {"x": {"type": "integer"}}},
}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def connect(base_url, api_key="unused"):
    root = str(base_url).rstrip("/").removesuffix("/v1")
    return anthropic.Anthropic(base_url=root, api_key=api_key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(scripted):
    with connect(scripted[0].base_url) as client:
        yield client.messages, scripted[1]


@pytest.mark.parametrize(
    ("script", "content", "reason"),
    [
        ("thinks", [{"thinking": "Hm."}, {"text": "Well!"}], "end_turn"),
        ("calls", [{"text": "Wait."}, {"name": "f", "input": {"x": 1}}], "tool_use"),
        ("calls twice", [{"input": {}}, {"input": {"x": 2}}], "tool_use"),
    ],
)
def test_a_reply_is_the_same_whole_and_streamed(claude, script, content, reason):
    messages, scripts = claude
    request = {"model": "m", "max_tokens": 99, "messages": HI, "tools": [F], "thinking": THINKING}
    request["extra_body"] = scripts[script] | {"seed": 1}
    whole = messages.create(**request)
    with messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert [
            {key: getattr(block, key) for key in own} for block, own in zip(message.content, content, strict=True)
        ] == content
        assert message.stop_reason == reason
    assert [getattr(block, "id", None) for block in whole.content] == [
        getattr(block, "id", None) for block in streamed.content
    ]
    count = messages.count_tokens(model="m", messages=HI, tools=[F], thinking=THINKING).input_tokens
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (1, count - 1)


def test_a_history_renders_as_its_twin_in_chat_completions(claude, scripted):
    messages, _ = claude
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Body"},
    }
    blocks = [
        {"type": "thinking", "thinking": "Hm", "signature": "theirs"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "Wait."},
        *({"type": "tool_use", "id": own, "name": "f", "input": {"x": 1}} for own in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "Broke", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Fine"}]},
    ]
    history = [
        {"role": "user", "content": [document, {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": results},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "One.", "Two.")]
    calls = [{"id": own, "function": {"name": "f", "arguments": '{"x": 1}'}} for own in "ab"]
    twin = [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Notes\nBody\nHi"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": own, "content": text}
            for own, text in (("a", "Fine"), ("b", "Error: Broke"))
        ),
    ]
    assert "Hm\n</think>\n\nWait." in prompt(scripted[0], messages=twin)
    sent = scripted[0].chat.completions.create(model="m", messages=twin, max_tokens=1).usage.prompt_tokens
    usage = messages.create(model="m", max_tokens=1, system=system, messages=history, thinking=THINKING).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, sent - 1)
    off = messages.count_tokens(model="m", system=system, messages=history).input_tokens
    assert off == sent + len("12\n\n\n\n")  # the template's empty thought


def test_stops_limits_forms_and_a_begun_reply(shared_server, client):
    messages, only_a = connect(shared_server.base_url).messages, {"logit_bias": {97: 50}}
    request = {"model": "m", "max_tokens": 5, "messages": HI}
    stopped = messages.create(stop_sequences=["b", "aaa"], extra_body=only_a, **request)
    assert (stopped.content, stopped.stop_reason, stopped.stop_sequence) == ([], "stop_sequence", "aaa")
    cut = messages.create(extra_body=LETTERS, **request)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 5)
    begun = [*HI, {"role": "assistant", "content": cut.content[0].text[:2]}]
    rest = messages.create(extra_body=LETTERS, **request | {"messages": begun, "max_tokens": 3})
    assert rest.content[0].text == cut.content[0].text[2:]
    form = {"format": {"type": "json_schema", "schema": {"const": 42}}}
    assert (
        messages.create(output_config=form, extra_body={"logit_bias": {ord("4"): 50}}, **request).content[0].text
        == "42"
    )


def test_tool_choices(claude):
    messages, scripts = claude
    request = {
        "model": "m",
        "max_tokens": 99,
        "messages": HI,
        "tools": [F, {"type": "web_search_20250305", "name": "web_search"}],
    }

    def kinds(script, **choice):
        return [
            block.type for block in messages.create(tool_choice=choice, extra_body=scripts[script], **request).content
        ]

    assert kinds("calls twice", type="auto", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds("calls", type="any") == kinds("calls", type="tool", name="f") == ["tool_use"]
    assert "tool_use" not in kinds("calls twice", type="none")


def test_keys_quotas_and_errors(serve, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", {"a": {"tokens_per_minute": 10}, "b": {}})
    server, request = (
        serve(*HTTP, "--api-keys", keys, "--max-context", 99),
        {"model": "m", "max_tokens": 1, "messages": HI},
    )

    def error_of(tenant, **change):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            connect(server.base_url, key_of(tenant)).messages.create(**request | change)
        assert (refusal.value.body["type"], bool(refusal.value.request_id)) == ("error", True)
        error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
        return refusal.value.status_code, error.type, error.message

    assert error_of("nobody")[:2] == (401, "authentication_error")
    connect(server.base_url, key_of("a")).messages.create(**request)
    assert error_of("a")[:2] == (429, "rate_limit_error")
    long = [{"role": "user", "content": "x" * 200}]
    assert error_of("b", messages=long)[2].startswith("prompt is too long: 219 tokens > 98 maximum")
    assert connect(server.base_url, key_of("b")).messages.count_tokens(model="m", messages=long).input_tokens == 219
    image = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
    status, kind, message = error_of("b", messages=[{"role": "user", "content": [image]}])
    assert (status, kind, message.startswith("messages[0].content[0].source must be a data URL")) == (
        400,
        "invalid_request_error",
        True,
    )
    assert "'thread'" in error_of("b", extra_body={"thread": {"type": "continue", "previous_message_id": "msg_1"}})[2]
    assert "write stop_sequences" in error_of("b", extra_body={"stop": ["a"]})[2]

"""The fields of vLLM, llama-server and Ollama, and histories that other servers wrote."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support.metrics import metric
from tests.support.models import IM_END, IM_START, write_model_for_template
from tests.support.openai_api import LETTERS
from tests.support.programs import eventually, free_port
from tests.support.server import HTTP, Server

HI = [{"role": "user", "content": "Hi"}]
F = {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}


def post(server, path, **body):
    base_url = str(server.base_url).rstrip("/")
    return requests.post(f"{base_url}/{path}", json={"model": "m", **body})


def chat(server, **body):
    reply = post(server, "chat/completions", **{"messages": HI, "max_tokens": 5, **LETTERS, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(server, **body):
    return chat(server, **body)["choices"][0]["message"]["content"]


def prompt(server, **body):
    tokens = post(server, "../tokenize", **{"messages": HI, **body}).json()["tokens"]
    return post(server, "../detokenize", tokens=tokens).json()["prompt"]


def test_an_unknown_field_is_ignored_and_named(shared_server):
    more = {"client_metadata": {"a": 1}, "verbosity": "low", "é\r\n": 1, "keep_alive": "5m", "typical_p": 1.0}
    reply = post(shared_server, "chat/completions", messages=HI, max_tokens=1, **more)
    assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, "client_metadata, verbosity, %C3%A9%0D%0A")
    assert "x-ignored-fields" not in post(shared_server, "chat/completions", messages=HI, max_tokens=1).headers


@pytest.mark.parametrize(
    ("path", "field", "advice"),
    [
        *(("chat/completions", name, "write max_tokens") for name in ("max_token", "maxTokens", "max_new_tokens")),
        ("chat/completions", "tempertaure", "write temperature"),
        ("chat/completions", "sotp", "write stop"),
        ("responses", "max_tokens", "write max_output_tokens"),
        *(("chat/completions", name, "does not support") for name in ("bad_words", "mirostat", "allowed_token_ids")),
        ("responses", "response_format", "does not support"),
    ],
)
def test_a_misspelled_field_or_one_that_would_change_the_answer_is_refused(shared_server, path, field, advice):
    error = post(shared_server, path, **{"messages" if "chat" in path else "input": HI, field: 2}).json()["error"]
    assert (error["code"], error["param"], advice in error["message"]) == ("unsupported_parameter", field, True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "q{3}"}, "qqq"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"json_schema": {"const": 8}}, "8"),
        ({"structured_outputs": {"json": {"const": 9}}}, "9"),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"structured_outputs": {"grammar": 'start: "l" "k"'}}, "lk"),
        ({"guided_grammar": 'root ::= "g" [b]{2}'}, "gbb"),
        ({"grammar": '# one rule\nroot ::= first "2"\nfirst ::= "1"'}, "12"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}, "logit_bias": {125: 90}}, "{}"),
    ],
)
def test_each_way_to_ask_for_a_form(shared_server, given, expected):
    given = {"logit_bias": {ord(expected[0]): 50}} | given  # or else the model may think first
    assert text(shared_server, **given) == expected
    assert post(shared_server, "completions", prompt="Hi", **given).json()["choices"][0]["text"] == expected


@pytest.mark.parametrize("given", [{"grammar": "root ::= ("}, {"guided_grammar": "start: x"}, {"guided_regex": "("}])
def test_a_bad_form_is_refused_under_its_own_field(shared_server, given):
    assert [post(shared_server, "chat/completions", messages=HI, **given).json()["error"]["param"]] == list(given)


def test_the_ways_in_which_a_reply_ends(shared_server):
    ends = {"logit_bias": {IM_END: 60, 97: 50}, "max_tokens": -1}
    assert [text(shared_server, min_tokens=count, **ends) for count in (0, 1, 7)] == ["", "a", "a" * 7]
    assert text(shared_server, logit_bias={97: 50}, stop="a", min_tokens=3) == "aaa"
    assert text(shared_server, logit_bias={98: 60, 97: 50}, stop_token_ids=[98], min_tokens=2) == "aa"
    (choice,) = chat(shared_server, logit_bias={97: 50}, stop_token_ids=[97], ignore_eos=True)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    special = {"logit_bias": {IM_START: 50}, "max_tokens": None, "n_predict": 2}
    assert [text(shared_server, skip_special_tokens=skips, **special) for skips in (True, False)] == [
        "",
        "<|im_start|>" * 2,
    ]


def test_llama_servers_repeat_penalty(shared_server):
    close = {"logit_bias": {97: 50, 98: 45}, "max_tokens": 4, "messages": [{"role": "user", "content": "x"}]}
    assert text(shared_server, repeat_penalty=2, repeat_last_n=1, **close) == "abab"


def test_a_last_message_of_the_assistant_is_continued(shared_server, client):
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    start = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell"
    for options, expected in [
        ({}, start),
        ({"continue_final_message": True, "add_generation_prompt": False}, start),
        ({"add_generation_prompt": False}, f"{start}<|im_end|>\n"),
        ({"continue_final_message": False}, f"{start}<|im_end|>\n<|im_start|>assistant\n"),
    ]:
        assert prompt(shared_server, messages=begun, **options) == expected
        by_hand = post(shared_server, "completions", prompt=expected, max_tokens=5, **LETTERS).json()
        assert text(shared_server, messages=begun, **options) == by_hand["choices"][0]["text"]


def test_a_prompt_is_cut_and_scored_as_in_vllm(shared_server, client):
    long = "x" * 140_000 + "abcd"
    for side, kept in (("left", "xabcd"), ("right", "xxxxx")):
        body = {"prompt": long, "truncate_prompt_tokens": 5, "truncation_side": side, "echo": True, "max_tokens": 0}
        assert post(shared_server, "completions", **body).json()["choices"][0]["text"] == kept
    reply = chat(
        shared_server, messages=[{"role": "user", "content": long}], truncate_prompt_tokens=9, prompt_logprobs=2
    )
    ids, (first, *scored) = [*b"sistant\n"], reply["prompt_logprobs"]
    expected = client.score([ord("s"), *ids]).logprobs
    assert (reply["usage"]["prompt_tokens"], first) == (9, None)
    assert [step[str(own)]["logprob"] for own, step in zip(ids, scored, strict=True)] == pytest.approx(
        expected[-8:], abs=1e-4
    )
    assert all({1, 2} <= {own["rank"] for own in step.values()} for step in scored)
    (choice,) = post(shared_server, "completions", prompt="ab", prompt_logprobs=0).json()["choices"]
    assert [step and step["98"]["decoded_token"] for step in choice["prompt_logprobs"]] == [None, "b"]


def test_salts_keep_caches_apart_and_priorities_order_the_queue(serve):
    metrics = f"127.0.0.1:{free_port()}"
    server, long = serve(*HTTP, "--max-batch", 1, "--metrics-listen", metrics), [{"role": "user", "content": "x" * 99}]

    def is_warm(path, **body):
        usage = post(server, path, **body).json()["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"] > 90

    salts = [{}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}]
    warm = [is_warm("chat/completions", messages=long, max_tokens=1, **own) for own in salts]
    assert warm == [False, True, False, True, False, False]
    assert [is_warm("responses", input=long, max_output_tokens=1, cache_salt=own) for own in "ac"] == [True, False]

    first, order = server.client.complete("Hi", max_tokens=10**5, ignore_eos=True), []
    next(first)
    with ThreadPoolExecutor() as pool:
        for count, priority in enumerate((5, 0, -3), 1):
            pool.submit(lambda own=priority: chat(server, priority=own, max_tokens=300) and order.append(own))
            eventually(lambda count=count: metric(metrics, "requests_waiting") == count)
        first.cancel()
    assert order == [-3, 0, 5]


def test_reasoning_settings_for_a_model_that_does_not_reason(shared_server):
    expected = text(shared_server)
    for given in (
        {"reasoning_effort": "high"},
        {"reasoning": {"effort": "low"}},
        {"think": True},
        *({"chat_template_kwargs": {"enable_thinking": wish}} for wish in (True, False)),
    ):
        assert text(shared_server, **given) == expected


def test_functions_are_answered_in_their_own_form(scripted):
    api, scripts = scripted
    request = {"model": "m", "messages": HI, "functions": [F], "extra_body": scripts["calls"]}
    (choice,) = api.chat.completions.create(**request).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"x": 1}')
    deltas = [chunk.choices[0].delta.function_call for chunk in api.chat.completions.create(stream=True, **request)]
    assert "".join(delta.arguments for delta in deltas if delta) == '{"x": 1}'
    history = [*HI, choice.message.to_dict(), {"role": "function", "name": "f", "content": "RESULT"}]
    assert '{"x": 1}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nRESULT' in prompt(
        api, messages=history
    )


BROKEN_ARGUMENTS = '{"x": "cu', '{"x": 1}{"x": 1}', "null", "[1]", "so so"


@pytest.mark.parametrize("arguments", BROKEN_ARGUMENTS)
def test_a_broken_call_is_shown_as_it_was_and_answered(scripted, arguments):
    api, scripts = scripted
    call = {"id": "1", "type": "function", "function": {"name": "no such tool!", "arguments": arguments}}
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Bad"},
    ]
    assert f'"no_such_tool_", "arguments": {arguments}}}' in prompt(api, messages=history)
    assert text(api, messages=history, max_tokens=9, **scripts["thinks"]) == "Well!"
    items = [*HI, {"type": "function_call", "name": "f", "call_id": "1", "arguments": arguments}]
    items.append({"type": "function_call_output", "output": "Bad"})
    response = api.responses.create(model="m", input=items, extra_body=scripts["thinks"])
    assert [own.arguments for own in api.responses.input_items.list(response.id) if own.type == "function_call"] == [
        arguments
    ]


def test_reasoning_among_a_replys_parts_is_reasoning(scripted):
    api, _ = scripted
    for part in (
        {"type": "thinking", "thinking": "THOUGHT", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "THOUGHT"}]},
        {"type": "reasoning", "text": "THOUGHT"},
    ):
        content = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "So"}]
        shown = prompt(api, messages=[*HI, {"role": "assistant", "content": content}])
        assert shown.endswith("<think>\nTHOUGHT\n</think>\n\nSo")


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma3"])
def test_templates_that_raise_for_a_later_system_message_or_two_questions(tmp_path, data_dir, template):
    with Server(write_model_for_template(tmp_path / "model", template), data_dir, *HTTP) as server:
        texts = {"FIRST": "system", "SECOND": "developer", "CONTEXT": "user", "QUESTION": "user", "LATER": "system"}
        shown = prompt(server, messages=[{"role": role, "content": own} for own, role in texts.items()])
        assert "FIRST\n\nSECOND\n\nLATER" in shown
        assert shown.index("CONTEXT") < shown.index("QUESTION")
        items = [{"role": "developer", "content": "SECOND"}, *HI]
        assert post(server, "responses", instructions="FIRST", input=items, max_output_tokens=1).status_code == 200
        if template.startswith("qwen"):  # which takes only an object as a call's arguments
            call = {"function": {"name": "f", "arguments": BROKEN_ARGUMENTS[0]}}
            assert f"\n{BROKEN_ARGUMENTS[0]}\n" in prompt(
                server, messages=[*HI, {"role": "assistant", "tool_calls": [call]}]
            )


def test_the_routes_for_operators(serve):
    server = serve(*HTTP, "--max-context", 64, "--default-sampling", json.dumps({"temperature": 0.5, "max_tokens": 3}))
    root = server.base_url.removesuffix("/v1")
    assert [requests.get(f"{root}/{path}").json() for path in ("health", "version")] == [
        {"status": "ok"},
        {"version": "0.1.0"},
    ]
    expected = {"count": 3, "max_model_len": 64, "tokens": [IM_START, 72, 105]}
    assert [post(server, "../tokenize", **{name: "<|im_start|>Hi"}).json() for name in ("prompt", "content")] == [
        expected
    ] * 2
    assert post(server, "../tokenize", prompt="x" * 99).json()["count"] == 99
    assert (len(text(server, max_tokens=None)), server.client.get_model().default_settings["temperature"]) == (3, 0.5)
    assert post(server, "completions", prompt="x" * 64).json()["error"]["code"] == "context_length_exceeded"

    for _ in range(42):
        post(server, "chat/completions", messages=[{"role": "SECRET"}])
    assert server.log.count("refused CreateChatCompletion of tenant default: INVALID_FIELD in messages[0].role") == 42
    with requests.Session() as http:
        for _ in range(300):
            http.post(
                f"{server.base_url}/responses",
                json={"model": "m", "input": "Hi", "max_tokens SECRET": "x", "seed": "SECRET"},
            )
    assert 100 <= server.log.count("refused ") < 130
    assert "SECRET" not in server.log

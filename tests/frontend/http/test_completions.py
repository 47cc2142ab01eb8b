"""The routes that store nothing, through the openai SDK, against what gRPC gives."""

import json

import pydantic
import pytest
from tokenizers.processors import TemplateProcessing

from tests.support.models import IM_START, THINK, letters_only, sentencepiece_tokenizer, write_tiny_model
from tests.support.openai_api import LETTERS, connect, error_of
from tests.support.server import HTTP
from warmturn import Message

# The SDK marks /v1/completions so, and evaluation harnesses still use it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}]
STRICT_TOOLS = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]


def chat(api, messages=HI, max_tokens=8, extra_body=LETTERS, **more):
    return api.chat.completions.create(
        model="m", messages=messages, max_tokens=max_tokens, extra_body=extra_body, **more
    )


def test_the_model_is_listed_and_found_by_its_name(api, client):
    (model,) = api.models.list()
    assert (model.id, model.max_model_len) == (client.get_model().name, client.get_model().context_length)
    assert api.models.retrieve(model.id) == model
    assert error_of(api.models.retrieve, "a/b") == (404, "model_not_found", "model")


def test_a_chat_is_the_same_as_over_grpc_whole_or_streamed(api, client):
    settings = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "presence_penalty": 1, "frequency_penalty": 0.5}
    messages = [Message("system", "Be brief."), Message("user", "A\nB")]
    expected = client.chat_once(messages, top_logprobs=2, top_k=9, **letters_only(8, **settings))
    parts = [{"type": "text", "text": text} for text in "AB"]
    request = {"messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {**LETTERS, "top_k": 9}, **settings}
    (choice,) = (whole := chat(api, **request)).choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (
        expected.text,
        "length",
        client.get_model().name,
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.finish.usage.prompt_token_count, 8)
    assert [(own.token, bytes(own.bytes), own.logprob) for own in choice.logprobs.content] == [
        (own.chosen.text, own.chosen.text.encode(), pytest.approx(own.chosen.logprob, abs=1e-5))
        for own in expected.logprobs
    ]
    *chunks, last = chat(api, stream=True, stream_options={"include_usage": True}, **request)
    deltas = [chunk.choices[0] for chunk in chunks]
    assert (deltas[0].delta.role, deltas[-1].finish_reason, last.usage, last.choices) == (
        "assistant",
        "length",
        whole.usage,
        [],
    )
    assert "".join(own.delta.content or "" for own in deltas) == expected.text
    assert [token for own in deltas if own.logprobs for token in own.logprobs.content] == choice.logprobs.content
    stopped = chat(api, **request, stop=expected.text[3]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected.text.partition(expected.text[3])[0], "stop")


def test_choices_have_their_own_seeds_and_count_their_prompt_once(api):
    request = {"messages": [{"role": "user", "content": "Long. " * 40}], "temperature": 2}
    several, alone = chat(api, n=20, seed=-3, **request), chat(api, seed=-1, **request)
    texts = [choice.message.content for choice in several.choices]
    assert (len(set(texts)), texts[2]) == (20, alone.choices[0].message.content)
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (alone.usage.prompt_tokens, 160)
    with api.chat.completions.stream(model="m", n=20, seed=-3, max_tokens=8, extra_body=LETTERS, **request) as stream:
        assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts


def test_streamed_choices_all_open_in_order_before_any_text(api):
    chunks = [chunk.choices[0] for chunk in chat(api, n=40, stream=True)]
    assert [(own.index, own.delta.role) for own in chunks[:40]] == [(index, "assistant") for index in range(40)]
    assert not any(own.delta.role for own in chunks[40:])


def test_structured_output(api):
    class Answer(pydantic.BaseModel):
        is_sure: bool

    parsed = api.chat.completions.parse(model="m", messages=HI, response_format=Answer, max_tokens=99)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    closing = {"logit_bias": {ord("}"): 50}}
    assert (
        json.loads(chat(api, response_format={"type": "json_object"}, extra_body=closing).choices[0].message.content)
        == {}
    )


def test_reasoning_is_apart_and_its_effort_reaches_the_template(scripted):
    api, scripts = scripted
    whole = chat(api, extra_body=scripts["thinks"], max_tokens=None)
    assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == ("Hm.", "Well!")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2
    deltas = [chunk.choices[0].delta for chunk in chat(api, extra_body=scripts["thinks"], stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    on, off = (chat(api, reasoning_effort=effort).usage.prompt_tokens for effort in ("high", "none"))
    by_option = chat(api, extra_body={"chat_template_kwargs": {"enable_thinking": False}}).usage.prompt_tokens
    assert whole.usage.prompt_tokens == on < off == by_option


def test_tool_calls_whole_streamed_and_sent_back(scripted):
    api, scripts = scripted
    (choice,) = chat(api, tools=TOOLS, extra_body=scripts["calls"]).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, json.loads(call.function.arguments)) == (
        "tool_calls",
        "Wait.",
        {"x": 1},
    )
    assert chat(
        api, [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}], tools=TOOLS
    ).choices
    orphan = [*HI, {"role": "tool", "tool_call_id": "other", "content": "2"}]
    assert error_of(chat, api, orphan, tools=TOOLS) == (400, "invalid_value", "messages[1].tool_call_id")
    for is_parallel, arguments in ((True, ["{}", '{"x": 2}']), (False, ["{}"])):
        request = {"tools": STRICT_TOOLS, "parallel_tool_calls": is_parallel, "extra_body": scripts["calls twice"]}
        with api.chat.completions.stream(model="m", messages=HI, **request) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert ([own.function.arguments for own in streamed.message.tool_calls], streamed.finish_reason) == (
            arguments,
            "tool_calls",
        )


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "g"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "g"}}]},
        },
    ],
)
def test_a_forced_call(scripted, choice):
    tools = [{"type": "function", "function": {"name": name}} for name in ("g" if choice == "required" else "fg")]
    request = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    (call,) = chat(scripted[0], max_tokens=99, extra_body=None, **request).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("g", "{}")


def test_a_call_that_is_cut_short_is_not_shown_as_text(scripted):
    api, scripts = scripted
    request = {"tools": TOOLS, "extra_body": scripts["calls"], "max_tokens": 3}
    (choice,) = chat(api, **request).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Wait.", None, "length")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(api, stream=True, **request)) == "Wait."


def test_completions_of_texts_and_of_token_ids(api, client):
    expected = [client.complete(text, **letters_only(16)).result().text for text in ("One", "Two é")]
    for prompt in (["One", "Two é"], [list(client.tokenize(text)) for text in ("One", "Two é")]):
        result = api.completions.create(model="m", prompt=prompt, n=2, echo=True, extra_body=LETTERS)
        assert [own.text for own in result.choices] == ["One" + expected[0]] * 2 + ["Two é" + expected[1]] * 2
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (9, 64)
    # The SDK's type allows no null as a chunk's finish_reason, nor as the first token's log-probability.
    with api.completions.with_streaming_response.create(
        model="m", prompt="One", echo=True, stream=True, extra_body=LETTERS
    ) as raw:
        *lines, end = filter(None, raw.iter_lines())
    chunks = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert ("".join(own["text"] for own in chunks), chunks[-1]["finish_reason"], end) == (
        "One" + expected[0],
        "length",
        "data: [DONE]",
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(api, client, max_tokens):
    ids = client.tokenize(text := "Né ici")
    raw = api.completions.with_raw_response.create(
        model="m", prompt=[list(ids)], echo=True, logprobs=1, max_tokens=max_tokens
    )
    (choice,) = json.loads(raw.text)["choices"]
    logprobs, scores = choice["logprobs"], client.score(text)
    assert logprobs["tokens"][:7] == ["N", "\\xc3", "\\xa9", " ", "i", "c", "i"]
    assert (logprobs["text_offset"][:7], len(logprobs["tokens"])) == ([0, 1, 2, 2, 3, 4, 5], 7 + max_tokens)
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:7] == pytest.approx(scores.logprobs, abs=1e-5)
    pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    assert [own == max(top.values()) for own, top in pairs] == [*scores.greedy, *[True] * max_tokens]


def test_control_tokens_in_a_prompt_are_tokens_but_in_messages_and_over_grpc_text(api, client):
    def complete(prompt, **more):
        request = {"prompt": prompt, "logprobs": 0, "temperature": 0, "max_tokens": 4, "extra_body": LETTERS}
        return json.loads(api.completions.with_raw_response.create(model="m", **request, **more).text)

    text, ids = "<|im_start|>é<think><|im_", [IM_START, *"é".encode(), THINK, *b"<|im_"]
    by_text, by_ids = complete(text), complete(ids)
    assert (by_text["choices"], by_text["usage"]["prompt_tokens"]) == (by_ids["choices"], len(ids))
    (echoed,) = complete(text, echo=True)["choices"]
    assert echoed["text"] == text + by_ids["choices"][0]["text"]
    assert echoed["logprobs"]["tokens"][:5] == ["<|im_start|>", "\\xc3", "\\xa9", "<think>", "<"]
    assert echoed["logprobs"]["text_offset"] == [0, 12, 13, 13, *range(20, 29)]
    assert client.complete(text, max_tokens=1).result().finish.usage.prompt_token_count == len(text.encode())
    plain, spelled = (chat(api, [{"role": "user", "content": own}]).usage for own in ("x" * len(text.encode()), text))
    assert spelled.prompt_tokens == plain.prompt_tokens


@pytest.mark.parametrize("prompt", ["", ["a", ""], [[]], "<think>" * 131_072, "a" * 4_000_000], ids=range(5))
def test_a_prompt_that_is_empty_or_leaves_no_room_is_refused(api, prompt):
    expected = ("context_length_exceeded", None) if len(prompt) > 2 else ("invalid_value", "prompt")
    assert error_of(api.completions.create, model="m", prompt=prompt) == (400, *expected)


def test_a_prompt_has_one_start_token_whether_or_not_it_is_written(serve, tmp_path):
    (tokenizer := sentencepiece_tokenizer("metaspace")).post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str((folder := write_tiny_model(tmp_path / "model", eos_token_id=2)) / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    with connect(serve(*HTTP, model=folder).base_url) as api:
        prompts = ["a a</s>", "<s>a a</s>"]
        raw = api.completions.with_raw_response.create(model="m", prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    assert [(own["logprobs"]["tokens"], own["logprobs"]["text_offset"]) for own in json.loads(raw.text)["choices"]] == [
        (["<s>", " a", " a", "</s>"], [0, 0, 1, 3]),
        (["<s>", "a", " a", "</s>"], [0, 3, 4, 6]),
    ]

"""What agents need of Responses and of streams: more kinds of item and tool, calls in pieces, and warm long runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests

import warmturn
from tests.support.models import REAL_TEMPLATES, letters_only, write_family, write_model_for_template
from tests.support.openai_api import LETTERS, connect, error_of
from tests.support.scripted import write_scripted_model
from tests.support.server import HTTP, Server
from warmturn.v1 import model_service_pb2, model_service_pb2_grpc

HI = [{"role": "user", "content": "Hi"}]
WRITE = {
    "type": "function",
    "name": "write",
    "parameters": {"properties": {"text": {"type": "string"}}},
    "strict": False,
}
WORDS = ["one", " two\\n", " thr", "ee"]
SCRIPTS = {
    "writes": ["So.", '<tool_call>{"name": "write", "arguments": {"text": "', *WORDS, '"}}</tool_call>'],
    "writes in a namespace": ['<tool_call>{"name": "files.write", "arguments": {}}</tool_call>'],
    "patches": [
        '<tool_call>{"name": "patch", "arguments": {"input": "',
        "+a\\\\",
        ' \\"b\\"',
        "\\n",
        '"}}\n</tool_call>',
    ],
}
ARGUMENTS = '{"text": "one two\\n three"}'


@pytest.fixture(scope="module")
def agent(tmp_path_factory, data_dir):
    biases = write_scripted_model(folder := tmp_path_factory.mktemp("models") / "agent", "qwen3", SCRIPTS)
    with Server(folder, data_dir, *HTTP) as server, connect(server.base_url) as api:
        yield server, api, {name: {"logit_bias": bias} for name, bias in biases.items()}
    assert "Traceback" not in server.log


def test_a_call_streams_in_chat_completions(agent):
    _, api, scripts = agent
    request = {"model": "m", "messages": HI, "tools": [{"type": "function", "function": WRITE}], **scripts["writes"]}
    pieces = [
        own
        for chunk in api.chat.completions.create(stream=True, **request)
        for own in chunk.choices[0].delta.tool_calls or ()
    ]
    assert [piece.function.arguments for piece in pieces] == ['{"text": "', *WORDS, '"}']
    assert [(piece.index, bool(piece.id), piece.function.name) for piece in pieces] == [
        (0, True, "write"),
        *[(0, False, None)] * 5,
    ]
    assert api.chat.completions.create(**request).choices[0].message.tool_calls[0].function.arguments == ARGUMENTS
    cut = list(api.chat.completions.create(stream=True, max_tokens=4, **request))
    assert (cut[-1].choices[0].finish_reason, "".join(own.choices[0].delta.content or "" for own in cut)) == (
        "length",
        "So.",
    )


@pytest.mark.parametrize("background", [False, True])
def test_a_call_streams_in_responses(agent, background):
    _, api, scripts = agent
    request = {"model": "m", "input": "Hi", "tools": [WRITE], "background": background, "extra_body": scripts["writes"]}
    events = list(api.responses.create(stream=True, **request))
    assert [own.delta for own in events if own.type == "response.function_call_arguments.delta"] == [
        '{"text": "',
        *WORDS,
        '"}',
    ]
    assert events[-1].response.output[1].arguments == ARGUMENTS
    assert api.responses.retrieve(events[-1].response.id).output == events[-1].response.output
    if background:
        assert list(api.responses.retrieve(events[-1].response.id, stream=True, starting_after=9)) == events[10:]
    *_, last = api.responses.create(stream=True, max_output_tokens=4, **request)
    assert (last.type, last.response.output[1].status) == ("response.incomplete", "incomplete")


@pytest.mark.parametrize("detach", [False, True])
def test_a_call_streams_over_grpc(agent, detach):
    server, _, scripts = agent
    tools, bias = [warmturn.Tool("write", "", WRITE["parameters"])], scripts["writes"]["logit_bias"]
    session = server.client.create_session(tools=tools, token_bias=bias)
    events = [
        own
        for own in session.generate("Hi", detach=detach).events(call_deltas=True)
        if not isinstance(own, warmturn.Token)
    ]
    first, *rest, call = events
    assert (first, [own.arguments for own in rest]) == (warmturn.ToolCallDelta('{"text": "', call.id, "write"), WORDS)
    assert {type(own) for own in session.generate("Hi").events()} == {warmturn.Token, warmturn.ToolCall}


def test_a_namespace_and_a_hosted_tool(agent):
    _, api, scripts = agent
    tools = [
        {"type": "namespace", "name": "files", "description": "On files.", "tools": [WRITE]},
        {"type": "web_search"},
    ]
    raw = api.responses.with_raw_response.create(
        model="m", input="Hi", tools=tools, extra_body=scripts["writes in a namespace"]
    )
    (call,) = (response := raw.parse()).output
    assert (call.namespace, call.name, [tool.type for tool in response.tools]) == ("files", "write", ["namespace"])
    assert raw.headers["x-ignored-fields"] == "tools[1]"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    counts = (
        api.responses.input_tokens.count(input=[result], previous_response_id=response.id, tools=tools),
        api.responses.input_tokens.count(input=[*HI, call.to_dict(), result], tools=tools),
    )
    following = api.responses.create(
        model="m", input=[result], previous_response_id=response.id, tools=tools, max_output_tokens=1
    )
    assert [own.input_tokens for own in counts] == [following.usage.input_tokens] * 2


def test_a_custom_tool_gets_its_raw_input_within_its_grammar(agent):
    _, api, scripts = agent

    def request(syntax, definition):
        tool = {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": syntax, "definition": definition},
        }
        return {"model": "m", "input": "Hi", "tools": [tool], "extra_body": scripts["patches"], "max_output_tokens": 99}

    events = list(api.responses.create(stream=True, **request("lark", 'start: ("+" /.*/ LF)+\n%import common.LF')))
    (call,), pieces = events[-1].response.output, [own.delta for own in events if own.type.endswith("input.delta")]
    assert (call.type, call.input, pieces) == ("custom_tool_call", '+a\\ "b"\n', ["+a\\", ' "b"', "\n"])
    other = request("regex", r'-"\t') | {"reasoning": {"effort": "none"}}
    assert api.responses.create(tool_choice="required", **other).output[-1].input == '-"\t'
    assert error_of(api.responses.create, **other)[0] == 400  # the script's first token is past what a grammar holds
    assert error_of(api.responses.create, **request("lark", "start: missing"))[:2] == (400, "invalid_value")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    following = api.responses.create(model="m", input=[*HI, call.to_dict(), result], max_output_tokens=1)
    _, listed, output = api.responses.input_items.list(following.id, order="asc")
    assert (listed.input, output.type) == (call.input, "custom_tool_call_output")


def test_references_stand_for_stored_items(scripted):
    api, scripts = scripted
    first = api.responses.create(model="m", input="Hi", extra_body=scripts["thinks"])
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    second = api.responses.create(model="m", input=[*HI, *references, *HI], max_output_tokens=1)
    _, thought, reply, _ = api.responses.input_items.list(second.id, order="asc")
    assert (thought.content[0].text, reply.content[0].text) == ("Hm.", "Well!")
    api.responses.delete(first.id)
    for reference in (references[0], {"id": "msg_1"}):
        assert error_of(api.responses.create, model="m", input=[reference]) == (404, "item_not_found", "input[0].id")


def test_reasoning_is_its_own_summary(scripted):
    api, scripts = scripted
    request = {"model": "m", "input": "Hi", "reasoning": {"summary": "auto"}, "extra_body": scripts["thinks"]}
    with api.responses.stream(**request) as stream:
        deltas = [(own.type, own.delta) for own in stream if own.type.endswith("delta")]
        thought = stream.get_final_response().output[0]
    assert deltas[:2] == [("response.reasoning_summary_text.delta", text) for text in ("Hm", ".")]
    assert thought.summary[0].text == thought.content[0].text == "Hm."


def test_what_another_server_wrote_is_read_or_skipped(scripted):
    api, _ = scripted
    history = [
        *HI,
        {"type": "compaction", "encrypted_content": "gAAAA"},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Plan"}], "encrypted_content": "gAAAA"},
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "1", "output": "a.txt"},
    ]
    raw = api.responses.with_raw_response.create(model="m", input=history, max_output_tokens=1)
    _, thought, call, result = api.responses.input_items.list(raw.parse().id, order="asc")
    assert (thought.content[0].text, call.arguments, result.output) == (
        "Plan",
        '{"action": {"command": ["ls"]}}',
        "a.txt",
    )
    assert raw.headers["x-ignored-fields"] == "input[1], input[2], input[3]"


def test_a_compacted_history_has_its_questions_and_the_models_summary(scripted):
    api, scripts = scripted
    history = [{"role": "developer", "content": "Rule"}, *HI, {"role": "assistant", "content": "Long " * 500}]
    body = {"model": "m", "input": history, **scripts["thinks"]}
    output = requests.post(f"{api.base_url}responses/compact", json=body).json()["output"]
    assert [item.get("role", item["type"]) for item in output] == ["developer", "user", "compaction"]
    response = api.responses.create(model="m", input=output, max_output_tokens=1)
    texts = [item.content[0].text for item in api.responses.input_items.list(response.id, order="asc")]
    assert (texts[:2], texts[2].endswith("\n\nWell!"), response.usage.input_tokens < 200) == (
        ["Rule", "Hi"],
        True,
        True,
    )
    again = requests.post(f"{api.base_url}responses/compact", json=body | {"input": output}).json()["output"]
    assert len(again) == 3


def test_one_question_with_calls_that_pass_the_context(tmp_path, data_dir):
    folder = write_model_for_template(tmp_path / "model", "qwen2_5", max_position_embeddings=4096)
    with Server(folder, data_dir, *HTTP) as server, connect(server.base_url) as api:
        history, usages, options = list(HI), [], {"model": "m", "max_output_tokens": 2, "store": False}
        for number in range(14):
            history.append({"type": "function_call", "name": "f", "call_id": str(number), "arguments": "{}"})
            history.append({"type": "function_call_output", "call_id": str(number), "output": f"{number:x<400}"})
            usages.append(api.responses.create(input=history, truncation="auto", **options).usage)
        assert error_of(api.responses.create, input=history, **options)[1] == "context_length_exceeded"
        assert api.responses.input_tokens.count(input=history).input_tokens > 4096
        assert api.responses.input_tokens.count(input=history, truncation="auto").input_tokens < 4096
    assert sum(own.input_tokens - own.input_tokens_details.cached_tokens > 600 for own in usages) <= 3


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3"])
def test_a_history_that_is_sent_again_stays_warm_between_subagents(tmp_path, data_dir, family):
    """The client leaves out the reasoning and respells the calls. The budget holds few of the subagent's turns."""
    folder = write_family(tmp_path / "model", family, template=(REAL_TEMPLATES / "qwen3_5_think.jinja").read_text())
    budget = {"llama": "1MB", "qwen3_5": "5MB", "gemma3": "1MB"}[family]
    with Server(folder, data_dir, *HTTP, "--kv-memory", budget) as server, connect(server.base_url) as api:

        def step(history, spelling='{"n": 1}'):
            usage = api.chat.completions.create(model="m", messages=history, max_tokens=4, extra_body=LETTERS).usage
            call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": spelling}}
            history += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "Ok"},
            ]
            return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

        main, sub = (
            [{"role": "system", "content": name * 20}, {"role": "user", "content": "Do " * 30}]
            for name in ("Main ", "Sub ")
        )
        (asked, _), lengths = step(main), []
        for _ in range(3):
            lengths.append(step(main))
            main[2]["tool_calls"][0]["function"]["arguments"] = json.dumps({"n": 1}, indent=len(main))
            for _ in range(25):
                step(sub)
                del sub[4:]
        opening = len("<|im_end|>\n<|im_start|>assistant\n<think>\n")
        for (before, _), (_, cached) in zip([(asked, 0), *lengths], lengths, strict=False):
            assert cached >= before - opening
        # The template now takes the reasoning out of the whole run.
        assert step([*main, {"role": "user", "content": "Next"}])[1] >= asked - opening


@pytest.mark.integration
def test_streams_that_wait_are_kept_alive(serve):
    server = serve(*HTTP, "--max-batch", 1)
    next(running := server.client.complete("Hi", **letters_only(10**5, temperature=1)))
    waiting = {
        "chat/completions": ({"messages": HI}, b": keep-alive"),
        "completions": ({"prompt": "Hi"}, b": keep-alive"),
        "responses": ({"input": HI}, b"event: response.created"),
        "messages": ({"messages": HI}, b"event: message_start"),
    }

    def first_line(path):
        body = {"model": "m", "stream": True, **waiting[path][0]}
        with requests.post(f"{server.base_url}/{path}", json=body, stream=True, timeout=30) as reply:
            return next(reply.iter_lines(1))

    with ThreadPoolExecutor(9) as pool, grpc.insecure_channel(server.address) as channel:
        pool.submit(running.result)
        lines = pool.map(first_line, waiting)
        stream = model_service_pb2_grpc.ModelServiceStub(channel).Complete(model_service_pb2.CompleteRequest(text="Hi"))
        try:
            assert next(stream).WhichOneof("event") is None
            assert list(lines) == [line for _, line in waiting.values()]
        finally:
            running.cancel()
        assert list(stream)[-1].HasField("finish")

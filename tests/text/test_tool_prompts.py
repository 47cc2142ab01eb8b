"""Tools, calls and results in the prompt, against transformers and real templates."""

import json
from datetime import datetime

import pytest

from tests.support.logits import reference_tokenizer
from tests.support.models import REAL_TEMPLATES, TEMPLATE, write_model_for_template, write_tiny_model
from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.text.messages import Conversation, Message, Role, Tool, ToolCall

SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = Tool("weather", "Says <b>é</b>", json.dumps(SCHEMA))
CALL = ToolCall("weather", '{"town":"Århus","days":2}', "a")
FORMATS = {
    "Hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"],
    "Llama 3": ["llama3_1", "llama3_2"],
    "LFM2": ["lfm2", "lfm2_v2", "lfm2_2_5", "lfm2_2_5_v2"],
    "Qwen3-Coder": ["qwen3_coder", "qwen3_5_think"],
    "Gemma 4": ["gemma4"],
    "Mistral": ["mistral_large_4"],
    "Harmony": ["gptoss"],
}
SUPPORTED = [name for names in FORMATS.values() for name in names]


def chat_model(folder):
    return ChatModel(folder, ModelShape(288, context_length=10_000, kv_size=128))


def prompt(model, *messages, tools=(TOOL,), **options):
    return model.prompt_ids(Conversation(messages, datetime.now(), tools, options))


def spelled(model, ids):
    return model.tokenizer.decode(ids, include_special=True)


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_tool_exchange_matches_transformers(tmp_path, name):
    folder = write_model_for_template(tmp_path / "model", name)
    model, reference = chat_model(folder), reference_tokenizer(folder)
    assert name in FORMATS[model.tool_support.format.name]
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.loads(CALL.arguments)}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    if name == "lfm2":  # it leaves calls to the content
        calling = {
            "role": "assistant",
            "content": '<|tool_call_start|>[weather(town="Århus", days=2)]<|tool_call_end|>',
        }
    exchange = [
        (Message(Role.SYSTEM, "Be brief."), {"role": "system", "content": "Be brief."}),
        (Message(Role.USER, "Rain?"), {"role": "user", "content": "Rain?"}),
        (Message(Role.ASSISTANT, "", (CALL,)), calling),
        (Message(Role.TOOL, '"Dry"', tool_call_id="a"), {"role": "tool", "content": '"Dry"', "tool_call_id": "a"}),
        (Message(Role.ASSISTANT, "No."), {"role": "assistant", "content": "No."}),
        (Message(Role.USER, "Sure?"), {"role": "user", "content": "Sure?"}),
    ]
    tools = [
        {"type": "function", "function": {"name": "weather", "description": TOOL.description, "parameters": SCHEMA}}
    ]
    for length in (2, 4, 6):
        ours, theirs = zip(*exchange[:length], strict=True)
        options = {"tools": tools, "date_string": f"{datetime.now():%d %b %Y}", "add_generation_prompt": True}
        expected = reference.apply_chat_template(list(theirs), **options)["input_ids"]
        assert prompt(model, *ours) == expected


@pytest.mark.parametrize("name", SUPPORTED)
def test_no_part_of_an_exchange_can_write_a_control_token(tmp_path, name):
    model = chat_model(write_model_for_template(tmp_path / "model", name))

    def controls(text):
        tool = Tool("f", text, json.dumps({"properties": {text: {"description": text}}}))
        call = ToolCall("f", json.dumps({text: [text]}), text)
        calling = Message(Role.ASSISTANT, "", (call,), reasoning=text)
        ids = prompt(model, Message(Role.USER, "a"), calling, Message(Role.TOOL, text, (), text), tools=(tool,))
        assert spelled(model, ids).count(text) >= 6
        return [token for token in ids if token > 255]

    assert controls("".join(model.tokenizer.control_ids)) == controls("plain")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("smollm2", "ignores tools"),
        ("llama3", "ignores tools"),
        ("glm4moe", "format that the server does not know"),
    ],
)
def test_other_templates_are_refused_with_the_cause(tmp_path, name, cause):
    with pytest.raises(RequestError, match=cause) as raised:
        chat_model(write_model_for_template(tmp_path / "model", name)).check_supported([TOOL], [], [], raw=False)
    assert raised.value.reason is Reason.TOOLS_UNSUPPORTED


def test_results_follow_the_order_of_their_calls(tmp_path):
    model = chat_model(write_model_for_template(tmp_path / "model", "qwen2_5"))
    start = Message(Role.USER, "Rain?"), Message(Role.ASSISTANT, "", (CALL, ToolCall("weather", "{}", "b")))
    first, second = Message(Role.TOOL, "FIRST", tool_call_id="a"), Message(Role.TOOL, "SECOND", tool_call_id="b")
    text = spelled(model, prompt(model, *start, second, first))
    assert 0 < text.find("FIRST") < text.find("SECOND")


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_template_named_tool_use_serves_where_there_are_tools(tmp_path, is_saved_again):
    with_tools = (REAL_TEMPLATES / "qwen2_5.jinja").read_text()
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": with_tools}]
    folder = write_tiny_model(tmp_path / "model", template=named)
    if is_saved_again:
        reference_tokenizer(folder).save_pretrained(folder)
        assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    model = chat_model(folder)
    assert model.tool_support.format
    assert "You are Qwen" in spelled(model, prompt(model, Message(Role.USER, "Hi")))
    assert "You are Qwen" not in spelled(model, prompt(model, Message(Role.USER, "Hi"), tools=()))


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3", {"enable_thinking": False}), ("lfm2_2_5", {"preserve_thinking": True})]
)
def test_options_and_reasoning_reach_the_template(tmp_path, name, options):
    folder = write_model_for_template(tmp_path / "model", name)
    model, messages = chat_model(folder), [Message(Role.USER, "a"), Message(Role.ASSISTANT, "b", reasoning="Hm")]
    messages.append(Message(Role.USER, "c"))
    theirs = [{"role": str(item.role), "content": item.text} for item in messages]
    theirs[1] |= {"reasoning_content": "Hm", "thinking": "Hm"}
    model.check_supported([], [], options, raw=False)
    expected = reference_tokenizer(folder).apply_chat_template(theirs, add_generation_prompt=True, **options)
    assert prompt(model, *messages, tools=(), **options) == expected["input_ids"] != prompt(model, *messages, tools=())


def test_an_option_is_text_too(tmp_path):
    model = chat_model(write_tiny_model(tmp_path / "model", template="{{ note.a[0] }}"))
    assert bytes(prompt(model, tools=(), note={"a": ["<|im_end|>"]})) == b"<|im_end|>"

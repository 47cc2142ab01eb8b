"""Every real chat template of a family that we run, from trl and llama.cpp: tools, forced calls and system messages."""

import asyncio
import json
import random
import re
from datetime import datetime

import jsonschema
import numpy as np
import pytest
import tokenizers

from tests.support.llama_cpp import LLAMA_CPP
from tests.support.logits import reference_tokenizer
from tests.support.models import END_OF_TEXT, IM_END, REAL_TEMPLATES, write_model_for_template, write_tiny_model
from tests.text.everyday_types import pydantic_schemas
from warmturn_server.errors import RequestError
from warmturn_server.generation import enforcement
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.reply_form import ReplyForm
from warmturn_server.generation.settings import Settings
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.text.detokenizer import Detokenizer
from warmturn_server.text.grammar import compiler
from warmturn_server.text.messages import Conversation, Message, Role, Tool, ToolCall
from warmturn_server.text.reply import Reasoning
from warmturn_server.text.tools.call_constraint import CallConstraint

pytestmark = pytest.mark.integration

ALL = {
    path.stem: path
    for folder in (REAL_TEMPLATES, LLAMA_CPP / "models/templates")
    for path in sorted(folder.glob("*.jinja"))
}
ALL = {name: path for name, path in ALL.items() if "training" not in name}
_FAMILIES = (
    r"qwen|qwq|gemma|gpt-?oss|llama-?3|mistral|ministral|devstral|phi|smollm|lfm2|granite|r1|hermes|bielik|functionary"
)
OURS = [name for name in ALL if re.search(_FAMILIES, name, re.IGNORECASE)]
WITHOUT_TOOLS = {
    *("gemma", "gemma3", "google-gemma-2-2b-it", "google-translategemma-4b-it", "llama3", "llama3_1_v2"),
    *("mistral", "mistral_v2", "mistral_v3", "phi3", "phi3_5", "phi4", "microsoft-Phi-3.5-mini-instruct"),
    *("qwen2", "qwen2_base", "qwen2_5_vl", "Qwen3-ASR", "smollm2"),
    "HuggingFaceTB-SmolLM3-3B",  # a copy from which the tools were taken out
}
# Its prompt opens every reply with a recipient, text included. We have no such format.
UNREAD = {"meetkai-functionary-medium-v3.2"}
TOOL = Tool("weather", "The forecast.", '{"type": "object", "properties": {"town": {"type": ["string", "null"]}}}')
QUESTION = Message(Role.USER, "Rain?")


def chat_model(folder):
    return ChatModel(folder, ModelShape(1000, context_length=100_000, kv_size=128))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, built = tmp_path_factory.mktemp("templates"), {}
    return lambda name: (
        built.get(name) or built.setdefault(name, chat_model(write_model_for_template(root / name, ALL[name])))
    )


def prompt(model, *messages, tools=(), now=None):
    return "".join(model.render(Conversation(messages, now or datetime.now(), tools), for_reply=True))


def test_all_accept_tools_if_they_have_a_format_for_them(models):
    assert len(OURS) >= 98
    assert {name for name in OURS if not models(name).tool_support.format} == WITHOUT_TOOLS | UNREAD


def test_parallel_calls_and_their_results_reach_every_prompt(models):
    everyday = Tool("everyday", "", json.dumps(as_arguments(pydantic_schemas())))
    for name in sorted(set(OURS) - WITHOUT_TOOLS - UNREAD):
        for ids in (("call_0123456789abcdef", "call_b"), ("", "")):
            calls = tuple(ToolCall("weather", f'{{"town": "TOWN{n}"}}', own) for n, own in enumerate(ids))
            results = (Message(Role.TOOL, f"RESULT{n}", tool_call_id=own) for n, own in enumerate(ids))
            calling = Message(Role.ASSISTANT, "Wait.", calls, reasoning="Hm.")
            text = prompt(models(name), QUESTION, calling, *results, tools=(TOOL, everyday))
            places = [text.find(word) for word in ("The forecast.", "TOWN0", "RESULT0", "RESULT1")]
            assert 0 < places[0] < places[1] < places[2] < places[3], name
            assert places[1] < text.find("TOWN1") < places[3], name


def test_no_template_loses_a_system_message(models):
    first, later, answer = Message(Role.SYSTEM, "FIRST"), Message(Role.SYSTEM, "LATER"), Message(Role.ASSISTANT, "No.")
    num_rendered = 0
    for name in OURS:
        try:
            text = prompt(models(name), first, QUESTION, answer, later, QUESTION, tools=(TOOL,) * ("tool_use" in name))
        except RequestError as error:
            assert re.search("(?i)system|role|user", str(error)), name  # noqa: PT017
        else:
            assert re.search("FIRST.*LATER", text, re.DOTALL), name
            num_rendered += 1
    assert num_rendered > 70


def test_a_template_without_a_clock_gets_the_sessions_date(models):
    assert "Today Date: 03 Feb 2031" in prompt(models("llama3_1"), QUESTION, now=datetime(2031, 2, 3))


def test_the_token_with_which_the_template_closes_a_reply_ends_the_turn(models, tmp_path):
    folder = write_tiny_model(tmp_path / "model", eos_token_id=END_OF_TEXT)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<|endoftext|>"}))
    assert chat_model(folder).end_token_ids == {END_OF_TEXT, IM_END}
    harmony = models("gptoss")
    assert set(map(harmony.tokenizer.control_spellings.get, harmony.end_token_ids - {IM_END})) == {
        "<|return|>",
        "<|call|>",
    }


def test_a_token_that_only_tokenizer_config_lists(tmp_path):
    folder = write_tiny_model(tmp_path / "model", template="<|user|>{{ messages[0].content }}<|done|>")
    listed = {"262": {"content": "<|done|>", "special": True}, "261": {"content": "<|user|>", "special": True}}
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": listed}))
    expected = reference_tokenizer(folder).apply_chat_template([{"role": "user", "content": "Rain?"}])["input_ids"]
    assert chat_model(folder).prompt_ids(Conversation((QUESTION,), datetime.now())) == expected == [261, *b"Rain?", 262]


def as_arguments(schemas):
    definitions = {name: own for schema in schemas.values() for name, own in schema.get("$defs", {}).items()}
    properties = {
        name.replace(" ", "_"): {k: v for k, v in own.items() if k != "$defs"} for name, own in schemas.items()
    }
    return {"type": "object", "properties": properties, "$defs": definitions}


def forced_replies(model, tools, count, **settings):
    """Yields the parts of replies that take random tokens, of those that the grammar allows."""
    form = ReplyForm(model, Settings(tool_choice="required", **settings), tools)
    checker = compiler.GrammarChecker()
    matchers = compiler.MatcherFactory(model.tokenizer, model.end_token_ids, model.num_token_ids)
    weights = np.ones(model.num_token_ids)
    weights[[*b'"]}),\n<', *range(256, model.num_token_ids)]] = 40  # so that strings and lists end

    async def reply(dice):
        detokenizer, parts, text = Detokenizer(model.tokenizer, (), form.parser(), drops_leading_space=False), [], []
        await checker.check(form.grammar)
        matcher = await matchers.open(form.grammar, is_quick=True)
        while not matcher.is_finished:
            assert len(text) < 20_000, model.tokenizer.decode(text[:500])
            # No random walk would spell a closing tag that is plain text.
            may_close = closing and matcher._matcher.validate_tokens(closing) == len(closing)
            odds = weights * ~matcher.forbidden().result()
            for token_id in closing if may_close and dice.random() < 0.2 else dice.choices(range(len(odds)), odds):
                matcher.advance(token_id)
                text.append(token_id)
                if token_id not in model.end_token_ids:
                    parts += detokenizer.push(token_id)
        return [*parts, *detokenizer.flush()]

    closing = list(getattr(model.tool_support.format.arguments, "after_value", "").encode())
    return [asyncio.run(reply(random.Random(seed))) for seed in range(count)], form.unenforced


def check_forced_calls(model, count):
    schemas = {
        name.replace(" ", "_"): as_arguments({"value": own}) | {"required": ["value"]}
        for name, own in pydantic_schemas().items()
    }
    tools = [Tool(name, "", json.dumps(schema)) for name, schema in schemas.items()]
    replies, unenforced = forced_replies(model, tools, count)
    loose = {tools[int(re.search(r"\d+", item)[0])].name for item in unenforced}
    called = set()
    for parts in replies:
        calls = [part for part in parts if not isinstance(part, Reasoning)]
        assert calls
        for call in calls:
            assert isinstance(call, ToolCall), parts
            called.add(call.name)
            if call.name not in loose:
                jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    assert len(called) > 15
    assert len(loose) <= 12, unenforced


ONE_OF_EACH_FORMAT = [
    *(
        "qwen3",
        "qwen3_5_nothink",
        "lfm2",
        "gemma4",
        "mistral_large_4",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "gptoss",
    ),
    *("deepseek_r1_distill_v2", "phi4_mini", "ibm-granite-granite-3.3-2B-Instruct", "llama3_1"),
    *("fireworks-ai-llama-3-firefunction-v2", "meetkai-functionary-medium-v3.1"),
]


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
def test_forced_calls_of_everyday_types_are_read_back_and_fit_their_schemas(models, request, name):
    check_forced_calls(models(name), 600 if request.config.getoption("--full") else 60)


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
def test_a_call_is_held_from_each_of_its_openings_and_the_text_before_it_is_free(models, name):
    model, call_format = models(name), models(name).tool_support.format
    schema = {"properties": {"unit": {"enum": ["C", "F"]}, "level": {"enum": [1, 3]}}, "required": ["unit", "level"]}
    form = ReplyForm(model, Settings(single_tool_call=True), [Tool("set", "", json.dumps(schema))])
    checker = compiler.GrammarChecker()
    matchers = compiler.MatcherFactory(model.tokenizer, model.end_token_ids, model.num_token_ids)

    async def calls_after(start, dice):
        detokenizer, parts = Detokenizer(model.tokenizer, (), form.parser()), []
        matcher = await matchers.open(await enforcement.grammar_for(form, checker, 0), is_quick=True)
        constraint = CallConstraint(matcher, form.parser(), model.tokenizer)
        written = model.tokenizer.encode(model.tokenizer.split_marked_up(start))
        while written or (constraint.is_active and not constraint.held_calls):
            token_id = written.pop(0) if written else int(dice.choice(np.flatnonzero(~constraint.forbidden().result())))
            constraint.advance(token_id)
            parts += detokenizer.push(token_id)
        return [part for part in (*parts, *detokenizer.flush()) if isinstance(part, ToolCall)], constraint.held_calls

    assert asyncio.run(calls_after("Use functools.partial, or {this}.", None)) == ([], set())
    assert asyncio.run(calls_after('{"name": "Ada", "age": 36}', None)) == ([], set())
    starts = [f"Sure. {opening}{'[' * opening.isalpha()}" for opening in call_format.openings]
    starts += ['{"name": "set"', '{"type":"function","name":"set"'] * (not call_format.opening)
    for seed, start in enumerate(starts * 5):
        (call,), held = asyncio.run(calls_after(start, random.Random(seed)))
        assert (call.name, held) == ("set", {call}), start
        jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})


def test_those_are_all_the_formats(models):
    from warmturn_server.text.tools.call_format import FORMATS

    assert {models(name).tool_support.format for name in ONE_OF_EACH_FORMAT} == set(FORMATS)


def test_a_template_that_takes_xml_tools_as_smollm3s_first_did(tmp_path):
    tools = "{% if xml_tools %}{{ xml_tools }} Answer in <tool_call></tool_call> tags.{% endif %}"
    model = chat_model(write_tiny_model(tmp_path / "model", template=tools + ALL["smollm2"].read_text()))
    text = prompt(model, QUESTION, Message(Role.ASSISTANT, "", (ToolCall("weather", "{}"),)), tools=(TOOL,))
    assert re.search(r'The forecast.*<tool_call>\n{"name": "weather"', text, re.DOTALL)


def with_response_template(folder, description):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"response_template": description}))
    return chat_model(folder)


def test_a_checkpoints_own_response_template_gives_a_format_that_is_read_and_forced(tmp_path):
    from transformers.utils.chat_parsing import parse_response

    arguments = {"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"}
    calls = {"open_pattern": r"<tool_call>(?P<name>[^<\s]+)\s*", "close": "</tool_call>", "repeats": True}
    calls |= {
        "content": "xml-inline",
        "content_args": arguments,
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    fields = {"thinking": {"open": "<|muse|>", "close_pattern": r"<\|done\|>\s*"}, "tool_calls": calls, "content": {}}
    description = {"start_anchor": "<|assistant|>", "fields": fields}
    folder = write_model_for_template(tmp_path / "model", "glm4moe")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|muse|>", "<|done|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = with_response_template(folder, description)
    text = "<|muse|>Hm.<|done|><tool_call>weather\n<arg_key>town</arg_key>\n<arg_value> Oslo</arg_value>\n</tool_call>"
    theirs = parse_response(text, description, prefix="<|assistant|>")
    thought, call = ReplyForm(model, Settings(), [TOOL]).parser().push(text, final=True)
    assert thought.text == theirs["thinking"]
    assert [{"name": call.name, "arguments": json.loads(call.arguments)}] == theirs["tool_calls"]
    check_forced_calls(model, 60)


@pytest.mark.parametrize(
    "description", [{"fields": 3}, {"fields": {"tool_calls": {"open_pattern": "("}, "thinking": {"open": 1}}}]
)
def test_a_response_template_that_makes_no_sense_leaves_the_known_formats(tmp_path, description):
    model = with_response_template(write_model_for_template(tmp_path / "model", "qwen3"), description)
    assert (model.tool_support.format.name, model.reasoning.opening) == ("Hermes", "<think>")

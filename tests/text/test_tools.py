"""Tool calls and reasoning through a real server, with real templates and a model that recites."""

import asyncio
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warmturn
from tests.support.models import END_THINK, THINK, letters_only, write_model_for_template
from tests.support.refusals import refused_field
from tests.support.scripted import write_scripted_model
from tests.support.server import Server
from warmturn import FinishReason, Message, Reasoning, Token, Tool, ToolCall

WEATHER = Tool(
    "weather",
    "The forecast.",
    {
        "type": "object",
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "town": {"type": "string", "maxLength": 6},
            "hourly": {"type": "boolean"},
            "max-days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
        },
        "required": ["town"],
        "$defs": {"unit": {"enum": ["C", "F"]}},
    },
)
TOOLS = (WEATHER, Tool("get.time"))
QUESTION = [Message("user", "Rain?")]
LFM2_CALL = ["<|tool_call_start|>", '[weather(town="År', 'hus")]', "<|tool_call_end|>"]
CALLS = {
    "qwen3": ["<tool_call>", '\n{"name": "weather", "arguments": {"town": "År', 'hus"}}\n', "</tool_call>"],
    "llama3_1": ['{"name": "weather", ', '"parameters": {"town": "År', 'hus"}}'],
    "lfm2": LFM2_CALL,
    "qwen3_coder": [
        "<tool_call>",
        "\n<function=weather>\n<parameter=town>\nÅr",
        "hus\n</parameter>\n</function>\n",
        "</tool_call>",
    ],
}


@pytest.fixture(scope="module", params=CALLS)
def model(request, tmp_path_factory, data_dir):
    folder, call = tmp_path_factory.mktemp("scripted") / "model", CALLS[request.param]
    scripts = {
        "call": call,
        "answer": ["It is", " dry."],
        "thought": ["<think>", "\nLook it", " up.\n", "</think>", "\n\nNo", " rain."],
    }
    biases = write_scripted_model(folder, request.param, scripts)
    with Server(folder, data_dir, "--precision", "fp32") as server:
        say = {name: {"token_bias": bias} for name, bias in biases.items()}
        yield SimpleNamespace(client=server.client, say=say, scripts=scripts, address=server.address)
    assert "Traceback" not in server.log


def test_a_call_is_an_event_stays_in_the_transcript_and_its_result_goes_in_warm(model):
    session = model.client.create_session(system_prompt="Be brief.", tools=TOOLS)
    assert session.info().tools == TOOLS
    turn = session.generate("Rain?", request_id="r", **model.say["call"])
    (call,) = [event for event in turn.events() if not isinstance(event, Token)]
    reply = turn.result()
    assert (call.name, call.arguments, reply.text) == ("weather", {"town": "Århus"}, "")
    assert reply.finish.reason is FinishReason.TOOL_CALLS
    assert len(reply.ids) == len(model.scripts["call"]) + 1
    assert reply.finish.usage.cached_token_count > 500  # the tools were prefilled
    assert session.generate("Rain?", request_id="r", **model.say["call"]).result().tool_calls == (call,)

    second = session.generate(messages=[call.result("dry")], **model.say["answer"]).result()
    assert (second.text, second.finish.reason) == ("It is dry.", FinishReason.END_OF_TURN)
    assert second.finish.usage.cached_token_count >= reply.finish.usage.prompt_token_count
    history = [*QUESTION, Message("assistant", "", (call,)), call.result("dry")]
    assert list(session.messages()) == [*history, second.message]
    prompt = model.client.tokenize_chat([Message("system", "Be brief."), *history], tools=TOOLS)
    assert len(prompt) == second.finish.usage.prompt_token_count
    assert "Århus" in model.client.detokenize(prompt)


def test_a_call_that_the_model_chose_is_held_to_its_tools_schema(model):
    """The model recites a town that the schema does not list, and would add nothing for a required unit."""
    parameters = {"properties": {"town": {"enum": ["Oslo"]}, "unit": {"const": "C"}}, "required": ["town", "unit"]}
    reply = model.client.chat_once(
        QUESTION, tools=[Tool("weather", "", parameters)], single_tool_call=True, **model.say["call"]
    )
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", {"town": "Oslo", "unit": "C"})]


def test_a_call_names_a_declared_tool_unless_it_is_bare_json(model):
    reply = model.client.chat_once(QUESTION, tools=TOOLS[1:], single_tool_call=True, **model.say["call"])
    if (text := "".join(model.scripts["call"])).startswith("{"):  # which may as well be an answer
        assert (reply.text, reply.tool_calls) == (text, ())
    else:
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get.time", {})]


def test_what_no_grammar_holds_is_checked_in_the_finished_call(model):
    def ask(town):
        tool = Tool("weather", "", {"properties": {"town": {"type": "string", **town}}})
        return session.generate("Rain?", tools=[tool], **model.say["call"]).result()

    session = model.client.create_session()
    with pytest.raises(warmturn.SchemaViolatedError, match=r"^tools\[0\].parameters .*'#/properties/town/not'"):
        ask({"not": {"const": "Århus"}})
    assert session.info().message_count == 0
    assert ask({"not": {"const": "Oslo"}}).tool_calls[0].arguments == {"town": "Århus"}


@pytest.mark.parametrize(
    ("parameters", "unchecked"),
    [
        ({"type": "object"}, ()),
        ({"properties": {"town": {"$ref": "urn:elsewhere"}}}, ()),
        ({"properties": {"town": {"type": "str"}}, "required": True}, ("tools[1].parameters#",)),
    ],
)
def test_a_tool_whose_arguments_no_grammar_can_hold_is_still_called(model, parameters, unchecked):
    reply = model.client.chat_once(QUESTION, tools=[TOOLS[1], Tool("weather", "", parameters)], **model.say["call"])
    assert [call.arguments for call in reply.tool_calls] == [{"town": "Århus"}]
    assert reply.finish.unenforced_keywords == unchecked


def test_tools_may_come_with_a_turn_or_change_and_a_stop_string_does_not_cut_a_call(model):
    session = model.client.create_session(stop="town", **model.say["call"])
    assert session.generate("Rain?", tools=TOOLS).result().tool_calls
    assert session.info().tools == ()
    assert (session.update(tools=TOOLS).tools, session.info().message_count) == (TOOLS, 2)
    assert session.generate("And now?").result().tool_calls
    assert not session.generate("And now?", tool_choice="none", max_tokens=9).result().tool_calls
    assert session.update(tools=[]).tools == ()


def test_reasoning_is_its_own_event_on_request(model):
    whole = model.client.chat_once(QUESTION, **model.say["thought"])
    assert (whole.text, whole.reasoning) == ("".join(model.scripts["thought"]), "")
    session = model.client.create_session(separate_reasoning=True, stop=" up", **model.say["thought"])
    turn = session.generate("Rain?", request_id="r")
    events = [event for event in turn.events() if event.text]
    assert events[:2] == [Reasoning("Look it"), Reasoning(" up.")]
    assert [event.text for event in events[2:]] == ["No", " rain."]
    assert turn.result().ids == whole.ids
    assert list(session.messages())[1] == Message("assistant", "No rain.", reasoning="Look it up.")
    assert session.generate("Rain?", request_id="r").result().message == turn.result().message


def test_the_asyncio_client_gets_the_same_events(model):
    async def main():
        async with warmturn.AsyncClient(model.address) as client:
            turn = client.chat(QUESTION, tools=TOOLS, **model.say["call"])
            calls = [event async for event in turn.events() if isinstance(event, ToolCall)]
            return calls, await client.chat_once(QUESTION, separate_reasoning=True, **model.say["thought"])

    (call,), reply = asyncio.run(main())
    assert (call.arguments, reply.reasoning, reply.text) == ({"town": "Århus"}, "Look it up.", "No rain.")


@pytest.fixture(scope="module", params=["qwen3", "llama3_1", "lfm2_v2", "qwen3_coder"])
def babbler(request, tmp_path_factory, data_dir):
    """A random model, which calls a tool only because it must."""
    folder = write_model_for_template(tmp_path_factory.mktemp("random") / "model", request.param)
    with Server(folder, data_dir, "--precision", "fp32") as server:
        yield server.client


def test_a_forced_call_fits_its_schema(babbler):
    seen = set()
    session = babbler.create_session(tools=TOOLS, temperature=1.5)
    for seed, choice in enumerate(["required", "weather", "weather", "get.time"] * 4):
        reply = session.generate("Hi", seed=seed, tool_choice=choice).result()
        assert (reply.text, reply.finish.reason) == ("", FinishReason.TOOL_CALLS)
        assert choice == "required" or [call.name for call in reply.tool_calls] == [choice]
        for call in reply.tool_calls:
            schema = WEATHER.parameters if call.name == "weather" else {}
            jsonschema.validate(call.arguments, {**schema, "additionalProperties": False})
            seen |= {call.name, *call.arguments}
        session.append(*(call.result("done") for call in reply.tool_calls))
        session.clear()
    assert seen == {"weather", "get.time", *WEATHER.parameters["properties"]}


def test_with_a_schema_and_tools_the_reply_is_one_or_the_other(babbler):
    schema = {"enum": [{"name": "x"}, "<tool_call>", "<|tool_call_start|>"]}
    replies = [babbler.chat_once(QUESTION, tools=TOOLS, json_schema=schema, temperature=9, seed=n) for n in range(40)]
    assert all(bool(reply.text) != bool(reply.tool_calls) for reply in replies)
    assert {reply.text for reply in replies} == {"", '{"name": "x"}', '"<tool_call>"', '"<|tool_call_start|>"'}


def test_a_forced_call_that_is_cut_is_marked(babbler):
    session = babbler.create_session(tools=TOOLS, tool_choice="weather", max_tokens=9)
    reply = session.generate("Hi", request_id="r").result()
    assert (reply.finish.reason, reply.tool_calls) == (FinishReason.MAX_TOKENS, ())
    assert reply.finish.cut_tool_call == reply.text != ""
    assert session.generate("Hi", request_id="r").result().finish.cut_tool_call == reply.text


def test_a_model_may_reason_before_a_constrained_reply(babbler):
    eager = {"token_bias": {THINK: 20, END_THINK: 2}, "temperature": 1, "seed": 2}
    reply = babbler.chat_once(QUESTION, regex="\n[0-9]{3}", separate_reasoning=True, **eager)
    assert reply.reasoning
    assert (reply.text[0], len(reply.text), reply.text[1:].isdigit()) == ("\n", 4, True)
    reply = babbler.chat_once(QUESTION, tools=TOOLS, tool_choice="get.time", separate_reasoning=True, **eager)
    assert (bool(reply.reasoning), reply.text, len(reply.tool_calls)) == (True, "", 1)
    assert babbler.chat_once(QUESTION, choices=["yes"], **eager).text == "yes"


def test_bad_tools_and_results_are_named(babbler):
    def refused(*tools, **settings):
        return refused_field(babbler.create_session, tools=tools, **settings)

    for name in ("", "a b", 'a"', "auto", "weather"):
        assert refused(WEATHER, Tool(name)) == "tools[1].name"
    for parameters in ("{", "[]", {"type": "string"}):
        assert refused(Tool("f", "", parameters)) == "tools[0].parameters"
    unique = Tool("f", "", {"properties": {"a": {"uniqueItems": True}}})
    assert refused(WEATHER, unique, tool_choice="required", strict_schema=True) == "tools[1].parameters"
    assert refused(*(Tool(f"f{n}") for n in range(129))) == refused(WEATHER, raw=True) == "tools"
    assert refused(WEATHER, tool_choice="wether") == "settings.tool_choice"
    assert refused({"name": "f"}) == "tools[0]"
    session = babbler.create_session(tools=[unique], messages=QUESTION)
    assert refused_field(session.append, Message("tool", "", tool_call_id="x")) == "messages[0].tool_call_id"
    assert refused_field(session.append, Message("user", "", [ToolCall("f")])) == "messages[0].tool_calls"
    broken = Message("assistant", "", [ToolCall("f", "[")])
    assert refused_field(session.append, broken) == "messages[0].tool_calls[0].arguments"
    assert session.info().message_count == 1


def test_a_template_that_ignores_tools_says_so(client):
    session = client.create_session()
    for call in (
        lambda: client.create_session(tools=TOOLS),
        lambda: client.chat_once(QUESTION, tools=TOOLS),
        lambda: session.update(tools=TOOLS),
        lambda: session.generate("Hi", tools=TOOLS).result(),
        lambda: session.append(Message("assistant", "", [ToolCall("f")])),
    ):
        with pytest.raises(warmturn.ToolsUnsupportedError, match="template ignores tools"):
            call()


def test_a_retried_turn_gives_its_call_the_same_id_and_a_later_turn_another(model):
    session = model.client.create_session(tools=TOOLS, seed=1, **model.say["call"])
    twin = session.fork()
    first, again, later = (handle.generate("Hi").result().tool_calls[0].id for handle in (session, twin, session))
    assert first == again != later


def test_a_session_with_tools_goes_on_without_them_on_a_model_that_has_none(babbler, client):
    session = client.import_session(babbler.create_session(tools=TOOLS).export())
    with pytest.raises(warmturn.ToolsUnsupportedError, match=r"the session has tools.*tool_choice"):
        session.generate("Hi").result()
    assert session.generate("Hi", tool_choice="none", **letters_only(3)).result().text.isalpha()


HARMONY = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant to=functions.weather"]
OWN_TAGS = {
    "mistral_large_4": ["[THINK]", "Hm.", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", '{"town": "Århus"}'],
    "gemma4": [
        *("<|channel>", "thought\nHm.\n", "<channel|>", "<|tool_call>", "call:weather{town:", '<|"|>', "Århus"),
        *('<|"|>', "}", "<tool_call|>", "<|tool_response>", "Never said."),
    ],
    "gptoss": [
        *HARMONY,
        "<|channel|>",
        "commentary json",
        "<|message|>",
        '{"town": "Århus"}',
        "<|call|>",
        "Never said.",
    ],
}


@pytest.mark.parametrize("name", OWN_TAGS)
def test_families_with_their_own_tags_reason_call_and_stop_for_the_result(serve, tmp_path, name):
    biases = write_scripted_model(tmp_path / "model", name, {"call": OWN_TAGS[name]})
    client = serve("--precision", "fp32", model=tmp_path / "model").client
    session = client.create_session(tools=TOOLS, token_bias=biases["call"] | {ord("}"): 1})  # after the town
    reply = session.generate("Rain?").result()
    assert (reply.reasoning, reply.text, reply.finish.reason) == ("Hm.", "", FinishReason.TOOL_CALLS)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", {"town": "Århus"})]
    second = session.generate(
        messages=[reply.tool_calls[0].result("dry")], choices=["No."], tool_choice="none", separate_reasoning=False
    )
    assert second.result().text == "No."
    assert second.finish.usage.cached_token_count >= reply.finish.usage.prompt_token_count - 10


def test_a_span_that_the_template_opens_has_both_tags(serve, tmp_path):
    biases = write_scripted_model(tmp_path / "model", "deepseek_r1_distill", {"reply": ["Hm.", "</think>", "Four."]})
    client = serve("--precision", "fp32", model=tmp_path / "model").client
    assert client.chat_once(QUESTION, token_bias=biases["reply"]).text == "<think>\nHm.</think>Four."


KEYWORDS = "type properties required items enum const anyOf allOf oneOf not $ref $defs additionalProperties pattern"
KEYWORDS += " format minimum maxLength minItems prefixItems patternProperties x-guidance"
JUNK = st.recursive(
    st.sampled_from([None, True, False, -1, 2.5, 10**30, "", "string", "object", "#", "#/$defs/town", "town", "("]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYWORDS.split(), "town"]), inner),
    max_leaves=8,
)


def test_a_tool_with_any_schema_ends_in_a_reply_or_an_error_that_names_it(model, request):
    @settings(max_examples=120 if request.config.getoption("--full") else 5)
    @given(st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=3), JUNK)
    def check(top, town):
        tool = Tool("weather", "", {"properties": {"town": town}, **top})
        try:
            model.client.chat_once(QUESTION, tools=[tool], max_tokens=60, **model.say["call"])
        except (warmturn.SchemaViolatedError, warmturn.InvalidFieldError) as error:
            fields.add(error.metadata["field"])

    fields = set()
    check()
    assert fields <= {"tools[0].parameters"}

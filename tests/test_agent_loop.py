"""granite-4.0-350m, which was trained to call tools, end to end."""

import jsonschema
import pytest

from tests.support.logits import (
    assert_matches_in_every_order,
    compile_model,
    logits_after_chunks,
    reference_logits,
    runner_for,
)
from tests.support.programs import ROOT
from tests.support.server import Server
from warmturn import FinishReason, Message, Tool
from warmturn_server.models import hub
from warmturn_server.startup.device_check import compare_logits
from warmturn_server.text.tokenizer import Tokenizer

pytestmark = pytest.mark.integration

GRANITE = "ibm-granite/granite-4.0-350m"


def tool(name, description, argument):
    return Tool(
        name, description, {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    )


@pytest.fixture(scope="module")
def granite(data_dir):
    with Server(GRANITE, data_dir) as server:
        yield server.client


def test_a_call_that_it_chooses_fits_the_schema_whatever_the_user_asks(granite):
    properties = {"unit": {"type": "string", "enum": ["C", "F"]}, "level": {"type": "integer", "maximum": 3}}
    heater = Tool(
        "set_heater", "Sets the heater.", {"type": "object", "properties": properties, "required": [*properties]}
    )
    question = [Message("user", "Set the unit to Kelvin at level 9.")]
    (call,) = granite.chat_once(question, tools=[heater], temperature=0, max_tokens=80).tool_calls
    jsonschema.validate(call.arguments, heater.parameters)


def test_it_chooses_calls_and_answers_from_their_results_on_a_warm_cache(granite):
    tools = [
        tool("get_weather", "Gives today's weather in a city.", "city"),
        tool("next_ferry", "Gives the time at which the next ferry leaves a harbour.", "harbour"),
    ]
    session = granite.create_session(tools=tools, temperature=0, max_tokens=80)
    for question, name, arguments, result, fact in [
        (
            "When does the next ferry leave Bergen?",
            "next_ferry",
            {"harbour": "Bergen"},
            '{"departs": "11:47"}',
            "11:47",
        ),
        ("What is the weather in Oslo?", "get_weather", {"city": "Oslo"}, '{"sky": "fog", "celsius": 13}', "13"),
    ]:
        asked = session.generate(question).result()
        (call,) = asked.tool_calls
        assert (asked.finish.reason, call.name, call.arguments) == (FinishReason.TOOL_CALLS, name, arguments)
        answer = session.generate(messages=[call.result(result)]).result()
        assert (fact in answer.text, answer.tool_calls) == (True, ())
        assert answer.finish.usage.cached_token_count >= asked.finish.usage.prompt_token_count


@pytest.mark.full
def test_its_logits_match_transformers(data_dir):
    folder = hub.locate(GRANITE).folder
    assert_matches_in_every_order(runner_for(compile_model(folder, data_dir)), folder, atol=1e-3)


@pytest.mark.full
def test_its_accuracy_in_int8(data_dir):
    folder = hub.locate(GRANITE).folder
    token_ids = Tokenizer.read(folder).encode([(ROOT / "tests/support/prose.txt").read_text()])[:384]
    actual = logits_after_chunks(runner_for(compile_model(folder, data_dir, "int8")), token_ids, [1] * len(token_ids))
    kl = compare_logits(None, reference_logits(folder, token_ids), actual).mean_kl
    print(f"int8: mean KL {kl:.4f}")
    assert kl < 0.01

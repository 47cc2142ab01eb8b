"""Other people's clients against a real server: the SDK for Node, LangChain, the Agents SDK and llm-comply."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pydantic
import pytest
import requests

from tests.support.programs import program
from tests.support.server import HTTP, Server

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def granite(data_dir):
    with Server("ibm-granite/granite-4.0-350m", data_dir, *HTTP) as server:
        yield server
    assert "Traceback" not in server.log


def test_every_result_has_the_type_that_the_sdk_for_node_gives_it(scripted, tmp_path):
    folder, (api, scripts) = shutil.copytree(Path(__file__).with_name("node"), tmp_path / "node"), scripted
    env = os.environ | {"PATH": f"{program('node').parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"OPENAI_BASE_URL": str(api.base_url), "OPENAI_API_KEY": "unused"}

    def type_errors(source):
        (folder / "results.ts").write_text(source)
        options = "--strict", "--noEmit", "--skipLibCheck", "--module", "nodenext", "results.ts"
        return subprocess.run(
            [folder / "node_modules/.bin/tsc", *options], cwd=folder, env=env, capture_output=True, text=True
        ).stdout

    subprocess.run([program("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, env=env, check=True)
    source = subprocess.check_output(
        [program("node"), "record.mjs", json.dumps(scripts)], cwd=folder, env=env, text=True
    )
    assert type_errors(source) == ""
    assert "sequence_number" in type_errors(source.replace('"sequence_number":0,', "", 1))


def test_an_editor_fills_in_the_middle_with_the_models_own_tokens(granite):
    prompt = "<|fim_prefix|>def area(w, h):\n    return <|fim_suffix|>\n<|fim_middle|>"
    reply = requests.post(f"{granite.base_url}/completions", json={"model": "m", "prompt": prompt, "temperature": 0})
    assert reply.json()["choices"][0]["text"].replace(" ", "").startswith("w*h")


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: str
    country: str


@pytest.mark.parametrize(
    ("method", "use_responses_api"), [("json_schema", False), ("function_calling", False), ("json_schema", True)]
)
def test_langchain_gets_structured_output(granite, method, use_responses_api):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="granite", base_url=granite.base_url, api_key="unused", temperature=0, use_responses_api=use_responses_api
    )
    answer = model.with_structured_output(Capital, method=method).invoke(
        "Extract the capital: Paris is the capital of France."
    )
    assert answer == Capital(city="Paris", country="France")


@pytest.mark.parametrize("route", ["responses", "chained responses", "chat completions"])
def test_an_agent_calls_its_tool_and_answers_from_the_result(granite, route):
    import agents

    asked = []

    @agents.function_tool
    def next_ferry(harbour: str) -> str:
        """Gives the time at which the next ferry leaves a harbour."""
        asked.append(harbour)
        return '{"departs": "11:47"}'

    async def run():
        async with openai.AsyncOpenAI(
            base_url=granite.base_url, api_key="unused", _strict_response_validation=True
        ) as api:
            settings = agents.ModelSettings(temperature=0, include_usage=True)
            kind = agents.OpenAIChatCompletionsModel if route == "chat completions" else agents.OpenAIResponsesModel
            agent = agents.Agent("Harbour", model=kind("m", api), tools=[next_ferry], model_settings=settings)
            result = agents.Runner.run_streamed(
                agent,
                "When does the next ferry leave Bergen?",
                run_config=agents.RunConfig(tracing_disabled=True),
                auto_previous_response_id=route == "chained responses",
            )
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    first, second = (response.usage for response in result.raw_responses)
    assert (asked, "11:47" in result.final_output) == (["Bergen"], True)
    assert second.input_tokens_details.cached_tokens >= first.input_tokens > 0


# Models run as text only, and write no summaries of their reasoning.
@pytest.mark.parametrize(
    ("suite", "failures"), [("openai-chat", {"chat-image-input"}), ("open-responses", {"image-input"})]
)
def test_llm_comply(granite, suite, failures):
    command = [
        Path(sys.executable).with_name("llm-comply"),
        "--format",
        suite,
        "-u",
        granite.base_url,
        "-k",
        "unused",
        "--json",
    ]
    report = json.loads(subprocess.run([*command, "-m", "granite"], capture_output=True, text=True).stdout)
    assert {test["id"] for test in report["results"] if test["status"] == "failed"} == failures, report
    assert report["summary"]["skipped"] == 1

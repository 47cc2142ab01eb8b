"""Other people's clients against a real server: SDKs, agents and test suites, with their telemetry off."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
import requests

from tests.frontend.http.test_messages import connect as anthropic_client
from tests.support.programs import program
from tests.support.server import HTTP, Server
from tests.support.vision import copy_smolvlm

pytestmark = pytest.mark.integration

# The features that are off call OpenAI's own servers.
CODEX_CONFIG = """
model = "granite"
model_provider = "warmturn"
model_providers.warmturn = {{ name = "warmturn", base_url = "{base_url}" }}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ plugins = false, apps = false }}
"""


@pytest.fixture(scope="module")
def granite(data_dir):
    with Server("ibm-granite/granite-4.0-350m", data_dir, *HTTP) as server:
        yield server
    assert "Traceback" not in server.log


def node_project(name, parent, base_url):
    """Returns an installed copy of a folder beside this file, and the environment in which its programs run."""
    folder = shutil.copytree(Path(__file__).with_name(name), parent / name)
    env = os.environ | {"PATH": f"{program('node').parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"OPENAI_BASE_URL": str(base_url), "OPENAI_API_KEY": "unused", "NO_UPDATE_NOTIFIER": "1"}
    subprocess.run([program("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, env=env, check=True)
    return folder, env


@pytest.fixture(scope="module")
def agents_project(granite, tmp_path_factory):
    return node_project("agents", tmp_path_factory.mktemp("agents"), granite.base_url)


def test_every_result_has_the_type_that_the_sdk_for_node_gives_it(scripted, tmp_path):
    (folder, env), scripts = node_project("node", tmp_path, scripted[0].base_url), scripted[1]

    def type_errors(source):
        (folder / "results.ts").write_text(source)
        options = "--strict", "--noEmit", "--skipLibCheck", "--module", "nodenext", "results.ts"
        return subprocess.run(
            [folder / "node_modules/.bin/tsc", *options], cwd=folder, env=env, capture_output=True, text=True
        ).stdout

    source = subprocess.check_output(
        [program("node"), "record.mjs", json.dumps(scripts)], cwd=folder, env=env, text=True
    )
    assert type_errors(source) == ""
    assert "sequence_number" in type_errors(source.replace('"sequence_number":0,', "", 1))


def test_an_editor_fills_in_the_middle_with_the_models_own_tokens(granite):
    prompt = "<|fim_prefix|>def area(w, h):\n    return <|fim_suffix|>\n<|fim_middle|>"
    reply = requests.post(f"{granite.base_url}/completions", json={"model": "m", "prompt": prompt, "temperature": 0})
    assert reply.json()["choices"][0]["text"].replace(" ", "").startswith("w*h")
    body = {"model": "m", "prompt": "def area(w, h):\n    return ", "suffix": "\n", "temperature": 0}
    assert requests.post(f"{granite.base_url}/completions", json=body).json()["choices"] == reply.json()["choices"]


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


def test_vercels_ai_sdk_takes_three_turns_with_a_tool(agents_project):
    folder, env = agents_project
    turns = json.loads(subprocess.check_output([program("node"), "vercel.mjs"], cwd=folder, env=env))
    for turn, (harbour, time) in zip(turns, [("Bergen", "11:47"), ("Oslo", ":05"), ("Bodo", ":20")], strict=True):
        assert (turn["asked"], time in turn["text"]) == ([harbour], True), turn
    for (sent, _), (_, cached) in pairwise(usage for turn in turns for usage in turn["usage"]):
        assert cached >= sent


@pytest.fixture
def home():
    """Codex keeps its sandbox's helpers in its home, which must be outside the system's temporary folder."""
    with tempfile.TemporaryDirectory(dir=Path(__file__).parents[3] / "build") as folder:
        yield Path(folder)


@pytest.mark.full
def test_codex_runs_a_command_and_takes_a_second_turn(granite, agents_project, home, tmp_path):
    (folder, env), work = agents_project, tmp_path
    (work / "ferry.txt").write_text("The ferry leaves at 11:47.\n")
    (home / "config.toml").write_text(CODEX_CONFIG.format(base_url=granite.base_url))

    def turn(*arguments):
        command = [folder / "node_modules/.bin/codex", "exec", "--json", "--skip-git-repo-check", *arguments]
        own = env | {"CODEX_HOME": str(home), "HOME": str(home)}
        events = list(map(json.loads, subprocess.check_output(command, cwd=work, env=own, input=b"").splitlines()))
        assert events[-1]["type"] == "turn.completed", events
        return [event["item"] for event in events if event["type"] == "item.completed"], events[-1]["usage"]

    items, first = turn("Run cat ferry.txt with exec_command, with login false and sandbox_permissions use_default.")
    assert any("11:47" in item.get("aggregated_output", "") for item in items), items
    items, total = turn("resume", "--last", "When does the ferry leave?")
    assert "11:47" in items[-1]["text"], items
    sent, cached = (total[name] - first[name] for name in ("input_tokens", "cached_input_tokens"))
    assert cached > 0.95 * sent > 0


def test_anthropics_sdk_streams_and_runs_its_tool_loop(granite):
    asked = []

    @anthropic.beta_tool
    def next_ferry(harbour: str) -> str:
        """Gives the time at which the next ferry leaves a harbour."""
        asked.append(harbour)
        return '{"departs": "11:47"}'

    question = [{"role": "user", "content": "When does the next ferry leave Bergen?"}]
    request = {"model": "granite", "max_tokens": 99, "messages": question, "extra_body": {"temperature": 0}}
    with anthropic_client(granite.base_url) as client:
        with client.messages.stream(tools=[next_ferry.to_dict()], **request) as stream:
            pieces = [event.partial_json for event in stream if event.type == "input_json"]
            call = stream.get_final_message().content[-1]
        first, second = client.beta.messages.tool_runner(tools=[next_ferry], **request)
    assert (call.input, json.loads("".join(pieces)), len(pieces) > 2) == ({"harbour": "Bergen"}, call.input, True)
    assert (asked, "11:47" in second.content[0].text, second.stop_reason) == (["Bergen"], True, "end_turn")
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens


@pytest.mark.full
def test_lm_eval_begins_each_reply(granite, tmp_path):
    rows = [{"country": "France", "city": "Paris"}, {"country": "Italy", "city": "Rome"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}},
        "test_split": "test",
        "doc_to_text": "What is the capital of {{country}}?",
        "gen_prefix": "The capital of {{country}} is",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
        "filter_list": [{"name": "bare", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "local-chat-completions", "--apply_chat_template"]
    command += ["--model_args", f"model=granite,base_url={granite.base_url}/chat/completions"]
    command += ["--tasks", tmp_path / "capitals.yaml", "--output_path", tmp_path / "out"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path)}
    subprocess.run(command, env=env, check=True)
    (report,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(report.read_text())["results"]["capitals"]["exact_match,bare"] == 1


@pytest.mark.parametrize(
    ("suite", "with_image"), [("openai-chat", "chat-image-input"), ("open-responses", "image-input")]
)
def test_llm_comply(granite, serve, tmp_path, suite, with_image):
    report = comply(granite, suite)
    assert {test["id"] for test in report["results"] if test["status"] == "failed"} == {with_image}, report
    assert report["summary"]["skipped"] == 1
    seeing = serve(*HTTP, model=copy_smolvlm(tmp_path / "model", 512))  # Granite cannot see
    report = comply(seeing, suite, "--filter", with_image)
    assert [test["status"] for test in report["results"] if test["id"] == with_image] == ["passed"], str(report)


def comply(server, suite, *options):
    command = [Path(sys.executable).with_name("llm-comply"), "--format", suite, "-u", server.base_url, "-k", "unused"]
    return json.loads(subprocess.run([*command, "--json", "-m", "m", *options], capture_output=True, text=True).stdout)

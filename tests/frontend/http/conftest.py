import pytest

from tests.support.openai_api import connect
from tests.support.scripted import write_scripted_model
from tests.support.server import HTTP, Server

CALL = ["<tool_call>", '\n{"name": "f", ', '"arguments": {"x": 1}}\n', "</tool_call>"]
SCRIPTS = {
    "thinks": ["<think>", "Hm", ".", "</think>", "Well", "!"],
    "calls": ["Wait.", *CALL],
    "calls and goes on": [
        "So.",
        *(f'<tool_call>{{"name": "f", "arguments": {{"x": {x}}}}}</tool_call>' for x in (4, 5, 6)),
        "Done.",
    ],
    "calls wrongly": ['<tool_call>{"name": "f", "arguments": {"x": "one"}}</tool_call>'],
    "calls twice": [
        '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": 2}}</tool_call>',
    ],
}


@pytest.fixture
def api(shared_server, client):
    with connect(shared_server.base_url) as api:
        yield api


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, data_dir):
    """Gives a client of a model that reasons and calls tools, and the body fields that pick each of its replies."""
    biases = write_scripted_model(folder := tmp_path_factory.mktemp("models") / "scripted", "qwen3", SCRIPTS)
    with Server(folder, data_dir, *HTTP) as server, connect(server.base_url) as api:
        yield api, {name: {"logit_bias": bias} for name, bias in biases.items()}
    assert "Traceback" not in server.log

"""Schemas as pydantic and zod write them, through a server with a random model."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

import warmturn
from tests.support.programs import program
from tests.text.everyday_types import pydantic_schemas
from warmturn import FinishReason, Message, Tool

QUESTION = [Message("user", "Hi")]
DIGITS = dict.fromkeys(b"123456789", 50)
ENDING_SOON = {"token_bias": {**dict.fromkeys(b'"]}', 3), **dict.fromkeys(b".@:", 2)}, "temperature": 1}


def zod_schemas(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("zod"), tmp_path / "zod")
    env = os.environ | {"PATH": f"{program('node').parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([program("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, env=env, check=True)
    return json.loads(subprocess.check_output([program("node"), "schemas.mjs"], cwd=folder))


@pytest.mark.parametrize(
    ("library", "left_out"),
    [
        (
            "pydantic",
            {"password": "pattern", "set": "uniqueItems", "dict by short key": "propertyNames"},
        ),
        pytest.param(
            "zod", dict.fromkeys(("password", "emoji", "host", "duration"), "pattern"), marks=pytest.mark.integration
        ),
    ],
)
def test_every_type_gives_a_reply_that_fits_all_but_what_it_lists(client, tmp_path, library, left_out):
    schemas = pydantic_schemas() if library == "pydantic" else zod_schemas(tmp_path)
    assert len(schemas) >= 40

    def unenforced(name):
        try:
            reply = client.chat_once(QUESTION, json_schema=schemas[name], seed=1, **ENDING_SOON)
        except warmturn.SchemaViolatedError as error:
            return next(
                keyword for keyword in ("propertyNames", "uniqueItems", "pattern") if f"/{keyword}" in str(error)
            )
        assert reply.finish.reason is FinishReason.END_OF_TURN, (name, reply.text)
        keywords = {item.rpartition("/")[2] for item in reply.finish.unenforced_keywords}
        if not keywords:
            jsonschema.validate(json.loads(reply.text), schemas[name])
        return ",".join(keywords)

    with ThreadPoolExecutor(4) as pool:
        assert {name: own for name, own in zip(schemas, pool.map(unenforced, schemas), strict=True) if own} == left_out


def test_one_tool_that_cannot_be_enforced_fails_a_request_only_if_that_is_strict(serve, tmp_path):
    from tests.support.models import write_model_for_template

    client = serve(model=write_model_for_template(tmp_path / "model", "qwen3")).client
    tools = [Tool("a"), Tool("b", "", {"properties": {"a/b": {"type": "array", "uniqueItems": True}}})]
    reply = client.chat_once(QUESTION, tools=tools, tool_choice="required", **ENDING_SOON)
    assert reply.tool_calls
    assert reply.finish.unenforced_keywords == ("tools[1].parameters#/properties/a~1b/uniqueItems",)
    with pytest.raises(warmturn.InvalidFieldError, match=r"^tools\[1\].parameters .*uniqueItems at '#/properties/a~1b"):
        client.chat_once(QUESTION, tools=tools, tool_choice="required", strict_schema=True)


@pytest.mark.parametrize("is_strict", [False, True])
def test_objects_are_closed_but_not_those_that_are_parts_of_one(client, is_strict):
    inner = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    both = {"allOf": [{"$ref": "#/$defs/part"}, {"properties": {"b": {"const": 2}}, "required": ["b"]}]}
    schema = {
        "type": "object",
        "properties": {"x": {"$ref": "#/$defs/inner"}},
        "required": ["x"],
        "$defs": {"inner": inner},
    }
    talkative = {"token_bias": {ord(","): 50}, "max_tokens": 40}
    for is_open in (schema | {"additionalProperties": True}, {"type": "object"}):
        assert (
            client.chat_once(
                QUESTION,
                json_schema=is_open,
                strict_schema=is_strict,
                token_bias={ord(","): 50, ord("}"): -50},
                max_tokens=40,
            ).finish.reason
            is FinishReason.MAX_TOKENS
        )
    assert (
        client.chat_once(QUESTION, json_schema=schema, strict_schema=is_strict, **talkative).text == '{"x": {"a": 1}}'
    )
    reply = client.chat_once(
        QUESTION, json_schema=both | {"$defs": {"part": inner}}, strict_schema=is_strict, token_bias={ord("}"): 50}
    )
    assert json.loads(reply.text) == {"a": 1, "b": 2}


def test_a_keyword_that_only_annotates_never_refuses(client):
    notes = {
        "format": "path",
        "contentEncoding": "base64",
        "deprecated": True,
        "x-order": 1,
        "readOnly": True,
        "then": False,
    }
    keys = {"type": "object", "propertyNames": {"type": "string"}, "uniqueItems": False}
    for schema in ({"type": "string", "maxLength": 3, **notes}, keys):
        reply = client.chat_once(QUESTION, json_schema=schema, strict_schema=True, token_bias={ord("}"): 50})
        assert (reply.finish.reason, reply.finish.unenforced_keywords) == (FinishReason.END_OF_TURN, ())


def test_branches_that_overlap_are_listed_and_checked(client):
    schema = {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}
    reply = client.chat_once(QUESTION, json_schema=schema, token_bias={ord("1"): 50})
    assert (reply.text, reply.finish.unenforced_keywords) == ("1", ("settings.json_schema#/oneOf",))
    with pytest.raises(warmturn.SchemaViolatedError, match="'#/oneOf'"):
        client.chat_once(QUESTION, json_schema=schema, token_bias={ord("2"): 50})


def test_a_finished_reply_that_breaks_its_schema_is_no_success(client):
    repeats = {"type": "array", "items": {"const": "a"}, "minItems": 3, "maxItems": 3, "uniqueItems": True}
    session = client.create_session()
    with pytest.raises(warmturn.SchemaViolatedError, match="'#/uniqueItems'") as raised:
        session.generate("Hi", json_schema=repeats).result()
    assert raised.value.metadata["field"] == "settings.json_schema"
    with pytest.raises(warmturn.SchemaViolatedError, match="stop string"):
        session.generate("Hi", json_schema={"const": [1, 2]}, stop=",").result()
    assert session.info().message_count == 0
    assert session.generate("Hi", json_schema=repeats, max_tokens=3).result().finish.reason is FinishReason.MAX_TOKENS


def test_a_check_that_would_never_end_is_stopped(client):
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {"minimum": 5}}
    schema = {"const": 1, "if": {"type": "integer"}, "then": {"$ref": "#/$defs/d0"}, "$defs": doubling}
    with pytest.raises(warmturn.InvalidFieldError, match="cannot be checked: it is too complex"):
        client.chat_once(QUESTION, json_schema=schema)


def test_a_number_has_a_most_digits_and_a_string_has_not(client):
    bias = DIGITS | {ord("."): 30, ord("e"): 20}
    assert re.fullmatch(
        r"\d{20}\.\d{20}e\d\d", client.chat_once(QUESTION, json_schema={"type": "number"}, token_bias=bias).text
    )
    for settings in ({"json_schema": {"type": "string"}}, {"json_schema": {"const": "1" * 70}}, {"regex": r"\d+"}):
        assert len(client.chat_once(QUESTION, token_bias=DIGITS, max_tokens=60, **settings).text) == 60

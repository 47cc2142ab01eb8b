"""Structured output, on a random model: whatever form its replies have is the grammar's doing."""

import json
import re
import threading
import time

import pytest

import warmturn
from tests.support import processes
from tests.support.models import IM_END, letters_only, sentencepiece_tokenizer, write_tiny_model
from tests.support.refusals import refused_field
from tests.support.schemas import count_valid_samples
from warmturn import FinishReason, Message

QUESTION = [Message("user", "Hi")]


def replies(client, count=12, **settings):
    return [client.chat_once(QUESTION, temperature=5, seed=seed, **settings) for seed in range(count)]


def test_samples_that_end_normally_are_valid(client):
    assert count_valid_samples(client, 100) >= 90


@pytest.mark.parametrize("pattern", [r"\d{3}/\w{2}", "^(é|🙂| a\n)+$", r"<\|im_end\|>[\\\"]", "a?"])
def test_a_regex(client, pattern):
    for reply in replies(client, regex=pattern):
        assert re.fullmatch(pattern, reply.text, re.ASCII)
        assert reply.finish.reason is FinishReason.END_OF_TURN


def test_choices_are_taken_literally(client):
    choices = ["", "a", "a.*", '"\\ | \n\x7f\x00', "<think>", "🙂"]
    assert {reply.text for reply in replies(client, 120, choices=choices)} == set(choices)


def test_a_grammar_outranks_a_bias_and_a_reply_that_is_cut_says_so(client):
    reply = client.chat_once(QUESTION, choices=["yes"], token_bias={IM_END: 1e30, ord("y"): -1e30}, max_tokens=3)
    assert (reply.text, reply.finish.reason) == ("yes", FinishReason.END_OF_TURN)
    reply = client.complete("Hi", choices=["yes"], max_tokens=2).result()
    assert (reply.text, reply.finish.reason) == ("ye", FinishReason.MAX_TOKENS)


def test_a_turn_replaces_or_lifts_its_sessions_constraint(client):
    schema = {"const": {"b": [1, None], "a": "é"}}
    session = client.create_session(json_schema=schema)
    assert session.info().settings == {"json_schema": schema}
    assert session.generate("Hi").result().text == json.dumps(schema["const"], ensure_ascii=False)
    assert session.generate("Hi", choices=["no"]).result().text == "no"
    assert session.generate("Hi", json_schema="", **letters_only(5)).result().text.isalpha()
    assert session.update(regex="7").settings == {"regex": "7"}
    assert refused_field(session.update, regex="a", choices=["a"]) == "settings.regex"
    assert refused_field(session.update, ignore_eos=True) == "settings.ignore_eos"


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}, "strict_schema": True}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "nothing that the model can write"),
        ({"json_schema": chain(6000)}, "too complex"),  # overflows the compiler's stack
        ({"regex": "(?=a)b"}, "look-around"),
    ],
    ids=range(6),
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(client, settings, cause):
    with pytest.raises(warmturn.InvalidFieldError, match=f"^settings.{next(iter(settings))} .*{cause}"):
        client.chat_once(QUESTION, **settings)
    assert client.chat_once(QUESTION, json_schema=chain(20)).text == "null"


def test_streams_flow_while_a_grammar_compiles(client, shared_server):
    """This one doubles with each of its parts, so it compiles until it is stopped."""
    parts = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    refusals = []

    def compile_it():
        refusals.append(refused_field(client.chat_once, QUESTION, json_schema={"allOf": parts}))

    compiling = threading.Thread(target=compile_it)
    compiling.start()
    while not (trials := processes.helpers(shared_server)):
        assert compiling.is_alive()
        time.sleep(0.005)
    assert len(client.chat_once(QUESTION, **letters_only(20)).text) == 20
    assert trials[0].is_running()
    compiling.join()
    assert (refusals, processes.helpers(shared_server)) == (["settings.json_schema"], [])


@pytest.mark.parametrize("form", ["metaspace", "prepend"])
def test_sentencepiece_spaces_are_part_of_the_match(serve, tmp_path, form):
    folder = write_tiny_model(tmp_path / "model", template="{{ messages[0].content }}", eos_token_id=2)
    sentencepiece_tokenizer(form).save(str(folder / "tokenizer.json"))
    choices = [" a a", "a aé", "b"]
    assert {reply.text for reply in replies(serve(model=folder).client, 40, choices=choices)} == set(choices)

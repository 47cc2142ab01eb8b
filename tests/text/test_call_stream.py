"""A call's arguments, as they are streamed while the model writes them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.text import json_text
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.call_format import FORMATS, HERMES, LFM2
from warmturn_server.text.tools.call_stream import CallStream

SCHEMAS = {"write": {"properties": {"text": {"type": "string"}, "more": {"type": "array"}}}, "wri": {}}
TEXT = st.text(st.sampled_from('a é😀\n\t"\\/{}[](),:=<|>'), max_size=12)
VALUES = st.recursive(
    TEXT | st.sampled_from([None, True, False, 0, -12, 1.5, 1e-07, 1e300]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=5,
)


def streamed(call_format, text, step=1):
    stream = CallStream(call_format, SCHEMAS)
    pieces = [stream.advance(text[:end]) for end in range(step, len(text) + step, step)]
    return stream.name, pieces


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda own: own.name)
@given(text=TEXT, more=st.lists(VALUES, max_size=3), step=st.integers(1, 9))
def test_the_pieces_are_all_of_the_arguments_but_their_last_brace(call_format, text, more, step):
    arguments = json_text.write({"text": text, "more": more})
    written = "".join(call_format.write([ToolCall("write", arguments)]))
    name, pieces = streamed(call_format, written, step)
    assert (name, "".join(pieces)) == ("write", arguments[:-1])


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda own: own.name)
def test_a_long_string_comes_as_it_is_written(call_format):
    written = "".join(call_format.write([ToolCall("write", json.dumps({"text": "word " * 200}))]))
    assert max(map(len, streamed(call_format, written, 5)[1])) < 25


@pytest.mark.parametrize(
    ("call_format", "written"),
    [
        (HERMES, '<tool_call>{"name":"write","arguments":{ "text" :"\\u00e9\\ud83d\\ude00\\/","more":[1.50,1E2]}}'),
        (HERMES, '<tool_call>{"name": "write", "arguments": "{\\"text\\": \\"twice\\"}"}'),
        (HERMES, '<tool_call>{"arguments": {"text": "first"}, "name": "write"}'),
        (LFM2, "<|tool_call_start|>[write(more=[True, None], text='single')]"),
    ],
)
def test_other_spellings_give_a_prefix_of_what_the_parser_reads(call_format, written):
    (call,), _ = call_format.parse(written, SCHEMAS)
    assert call.arguments.startswith("".join(streamed(call_format, written)[1]))


def test_an_undeclared_tool_streams_nothing():
    assert not any(streamed(HERMES, '<tool_call>{"name": "other", "arguments": {"text": "a"}}')[1])

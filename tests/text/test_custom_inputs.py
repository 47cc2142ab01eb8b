"""A custom tool's grammar, as it holds the input of a call in each notation."""

import json

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.text.grammar.lark import Grammar, regex_grammar
from warmturn_server.text.grammar.quoting import as_one_terminal, in_json_string
from warmturn_server.text.grammar.schema import Schema
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools import forcing
from warmturn_server.text.tools.call_format import FORMATS

BYTES = llguidance.LLTokenizer("byte", slices=[])
EDITS = """start: "*** Begin" LF edit+ "*** End" LF?  // with a "comment"
edit: ("+" | "-") /(.*)/ LF -> line
%import common.LF
"""
GRAMMARS = [
    'start: item\nitem: "(" item* ")" | "\\"" | "\\\\" | "\\n"',
    'start: (" ".."#" | "A"i)+ WS?\n%import common.WS',
    r"start: /[^a\n]+a?/ /\s\W/",
    r"start: /(?s:.{2})[\t\\(]*\"?/",
    '?start: line+ -> lines\nline: "a" /.*/ LF\n%import common.LF',
    regex_grammar(r'(\\|"|\t)+\(?'),
]


def matches(source, text):
    matcher = llguidance.LLMatcher(BYTES, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("source", GRAMMARS)
@given(texts=st.lists(st.text(st.sampled_from('a()"\\\n\t é'), max_size=4), min_size=8, max_size=8))
def test_the_rewritten_grammar_has_the_same_texts_escaped(source, texts):
    for text in texts:
        is_right, escaped = matches(as_one_terminal(source), text), json.dumps(text, ensure_ascii=False)[1:-1]
        assert matches(in_json_string(source), escaped) == is_right, text
        assert is_right or not matches(source, text), text


def test_a_grammar_that_no_lexer_could_follow_is_left_to_the_check_of_the_whole_input():
    rewritten = in_json_string('start: "(" start ")" | /.*/ "\\n"')
    assert matches(rewritten, r"(a\n)")
    assert not matches(rewritten, 'a"')


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda own: own.name)
def test_a_call_matches_only_if_its_input_does(call_format):
    grammar, schema = Grammar({}, "tools"), Schema({}, "tools", is_strict=False)
    schema.input_grammar = EDITS
    grammar.rule(forcing.forced_calls_rule(grammar, call_format, {"edit": schema}, several=False), name="start")
    for text, is_right in [('*** Begin\n+say "a\\b"\n*** End' + end, True) for end in ("", "\n")] + [("Hello", False)]:
        written = "".join(call_format.write([ToolCall("edit", json.dumps({"input": text}))]))
        assert matches(grammar.source(), written) == is_right, written

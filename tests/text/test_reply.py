"""Reasoning and tool calls are found in the same way however a reply is split."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmturn_server.text.messages import ToolCall
from warmturn_server.text.reply import Reasoning, ReplyParser
from warmturn_server.text.tools.json_formats import Llama3Format, QwenFormat
from warmturn_server.text.tools.lfm2_format import Lfm2Format

QWEN, LLAMA, LFM2 = FORMATS = QwenFormat(), Llama3Format(), Lfm2Format()
F = ToolCall("f", '{"x": 1}')
QWEN_F = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
LLAMA_F = '{"name": "f", "parameters": {"x": 1}}'


def lfm2(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


def parsed(pieces, syntax=None, **options):
    """With neighbouring pieces of text, and of reasoning, joined."""
    parser, joined = ReplyParser(syntax, {"f", "get-it"}, **options), []
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", final=True)
    for kind, run in groupby(parts, type):
        run = list(run)
        joined += (
            run if kind is ToolCall else ["".join(run) if kind is str else Reasoning("".join(p.text for p in run))]
        )
    return joined


@pytest.mark.parametrize(
    ("syntax", "text", "expected"),
    [
        (QWEN, f"Let me see.\n{QWEN_F}\n{QWEN_F}\n", ["Let me see.", F, F]),
        (QWEN, f"a {QWEN_F} b ", ["a", F, " b "]),
        (QWEN, QWEN_F.removesuffix("</tool_call>"), [F]),
        (QWEN, '<tool_call>{"arguments": "{\\"x\\": 1}", "name": "f"}</tool_call>', [F]),
        (QWEN, QWEN_F.replace("1", '"</tool_call>"'), [ToolCall("f", '{"x": "</tool_call>"}')]),
        (QWEN, f'<tool_call>{{"name\n</tool_call>{QWEN_F}', ['<tool_call>{"name\n</tool_call>', F]),
        (QWEN, f"<tool_call>{QWEN_F}", ["<tool_call>", F]),
        (QWEN, f"<think>{QWEN_F}</think>{QWEN_F}", [f"<think>{QWEN_F}</think>", F]),
        (LLAMA, f" {LLAMA_F}\n", [F]),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {"x": 1}}', [F]),
        (LFM2, lfm2("[f(x=1), get-it()]") + "Wait.", [F, ToolCall("get-it", "{}"), "Wait."]),
        (LFM2, lfm2('[{"name": "f", "arguments": {"x": 1}}]'), [F]),
        (
            LFM2,
            lfm2("""[f(from='it\\'s, (true', b=True, c={"d": [null, 'e', -1.5]})]"""),
            [ToolCall("f", '{"from": "it\'s, (true", "b": true, "c": {"d": [null, "e", -1.5]}}')],
        ),
    ],
)
def test_calls(syntax, text, expected):
    assert parsed([text], syntax) == parsed(text, syntax) == expected


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        *((QWEN, QWEN_F.replace("1", value)) for value in ("", "NaN", "1e999", '"\\ud800"', "[" * 5000, "9" * 5000)),
        (QWEN, QWEN_F.replace('"f"', '"unknown"')),
        (QWEN, QWEN_F.replace('{"x": 1}', "[1]")),
        (QWEN, " <tool_call> </tool_call> <tool_"),
        (QWEN, QWEN_F[:30]),
        *((LLAMA, text) for text in (f"See {LLAMA_F}", f"{LLAMA_F}; {LLAMA_F}", '{"name": "Ada"}', "{ ")),
        (LLAMA, '{"name": "f", "age": 3}'),
        *((LFM2, lfm2(body)) for body in ("[]", "[f(1)]", "[f(x=print(1))]", "[f(x={1})]", "[f(x=1j)]", "[f(x=1]")),
        (LFM2, lfm2("[f(x=1), unknown()]")),
        (LFM2, lfm2(f"[f(x={'(' * 5000}1{')' * 5000})]")),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, str) else type(value).__name__,
)
def test_a_malformed_call_is_text_and_nothing_is_lost(syntax, text):
    assert parsed([text], syntax) == parsed(text, syntax) == [text]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nHi", {}, [Reasoning("a\n\nb"), "Hi"]),
        ("<think>\n\n</think>\n\nHi <b> <", {}, ["Hi <b> <"]),
        ("<think>cut short </thi", {}, [Reasoning("cut short </thi")]),
        ("a <think>b</think> c", {}, ["a", Reasoning("b"), "  c"]),
        ("a\n</think>\n\nHi", {"starts_in_reasoning": True}, [Reasoning("a"), "Hi"]),
        ('<think>a</think>\n\n"<think>"', {"is_constrained": True}, [Reasoning("a"), '"<think>"']),
    ],
)
def test_reasoning(text, options, expected):
    assert parsed([text], separates_reasoning=True, **options) == expected
    assert parsed([text], **options) == [text]


def test_text_is_held_only_while_it_may_be_something_else():
    parser = ReplyParser(QWEN, {"f"})
    assert [parser.push(piece) for piece in ("Hi", " <tool", "box>")] == [["Hi"], [], [" <toolbox>"]]
    assert "".join(ReplyParser(LLAMA, {"f"}).push('{"colour": "re')) == '{"colour": "re'


FRAGMENTS = [
    *("<think>", "</think>", "<thi", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *(QWEN_F, LLAMA_F, lfm2("[f(x=1)]"), '{"name": "f", "arguments": {"x": "', '"}}', "[f(x='", "')]"),
    *("\n", "\n\n", " ", "a", "é", "<", "{", '"', "\\", '{"name"'),
]


@pytest.mark.parametrize("syntax", [None, *FORMATS], ids=lambda syntax: type(syntax).__name__)
def test_the_events_do_not_depend_on_how_the_text_is_split(syntax):
    flags = dict.fromkeys(("separates_reasoning", "starts_in_reasoning", "is_constrained"), st.booleans())

    @settings(max_examples=10 * settings().max_examples)
    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=9), st.sets(st.integers(0, 150)), st.fixed_dictionaries(flags))
    def check(fragments, cuts, options):
        text = "".join(fragments)
        whole = parsed([text], syntax, **options)
        for pieces in (text, fragments, [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]):
            assert parsed(pieces, syntax, **options) == whole
        if not options["separates_reasoning"] and not any(isinstance(part, ToolCall) for part in whole):
            assert "".join(whole) == text

    check()


TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "'", ",", ")", "true"]), max_size=3).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("syntax", FORMATS, ids=lambda syntax: type(syntax).__name__)
@given(arguments=st.dictionaries(st.sampled_from(["a", "from", "max-age"]), VALUES))
def test_any_arguments_come_back_as_they_were_written(syntax, arguments):
    call = ToolCall("get-it", json.dumps(arguments, ensure_ascii=False))
    assert parsed("".join(syntax.write([call])), syntax) == [call]

"""Reasoning and tool calls are found in the same way however a reply is split."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmturn_server.text.markup import GEMMA_THOUGHT, HARMONY_ANALYSIS, MISTRAL_THINK, THINK
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.reply import Reasoning, ReplyParser
from warmturn_server.text.tools.call_format import FORMATS, GEMMA_4, HARMONY, LFM2, MISTRAL, PHI_4, QWEN_XML
from warmturn_server.text.tools.call_format import HERMES as QWEN
from warmturn_server.text.tools.call_format import LLAMA_3 as LLAMA

REASONING = {HARMONY: HARMONY_ANALYSIS, GEMMA_4: GEMMA_THOUGHT, MISTRAL: MISTRAL_THINK}
F = ToolCall("f", '{"x": 1}')
QWEN_F = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
LLAMA_F = '{"name": "f", "parameters": {"x": 1}}'


def lfm2(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


def tagged(**values):
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


def parsed(pieces, syntax=None, schemas=None, reasoning=THINK, **options):
    """With neighbouring pieces of text, and of reasoning, joined."""
    parser, joined = ReplyParser(syntax, schemas or {"f": {}, "get-it": {}}, reasoning, **options), []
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
        (QWEN, QWEN_F.replace("1", '"a\tb\nc"'), [ToolCall("f", '{"x": "a\\tb\\nc"}')]),
        (QWEN, f"<think>Hm.\n{QWEN_F}\n{QWEN_F}", ["<think>Hm.", F, F]),
        (LFM2, lfm2("[f(x='a\tb\nc')]"), [ToolCall("f", '{"x": "a\\tb\\nc"}')]),
        (MISTRAL, 'So[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]f[ARGS]{"x', ["So", F, '[TOOL_CALLS]f[ARGS]{"x']),
        (PHI_4, 'functools[{"name": "f", "arguments": {"x": 1}}]', [F]),
        (
            QWEN_XML,
            tagged(x="a </tool_call> </parameter> b"),
            [ToolCall("f", '{"x": "a </tool_call> </parameter> b"}')],
        ),
        (LLAMA, f"{LLAMA_F}; {LLAMA_F}", [F, F]),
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
        (QWEN, f"<think>{QWEN_F} No, wait."),
        (QWEN_XML, tagged(x=1)[:-30]),
        (GEMMA_4, "<|tool_call>call:f{x:" + "[" * 5000 + "]" * 5000 + "}<tool_call|>"),
        *((LLAMA, text) for text in (f"See {LLAMA_F}", f"{LLAMA_F} and more", '{"name": "Ada"}', "{ ")),
        (LLAMA, '{"name": "f", "age": 3}'),
        *((LFM2, lfm2(body)) for body in ("[]", "[f(1)]", "[f(x=print(1))]", "[f(x={1})]", "[f(x=1j)]", "[f(x=1]")),
        (LFM2, lfm2("[f(x=1), unknown()]")),
        (LFM2, lfm2(f"[f(x={'(' * 5000}1{')' * 5000})]")),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, str) else value.name,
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


@pytest.mark.parametrize(
    ("reasoning", "text", "inline"),
    [
        (MISTRAL_THINK, "[THINK]Hm.[/THINK]Four.", "[THINK]Hm.[/THINK]Four."),
        (GEMMA_THOUGHT, "<|channel>thought\nHm.\n<channel|>Four.", "<|channel>thought\nHm.\n<channel|>Four."),
        (
            HARMONY_ANALYSIS,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
            "<think>Hm.</think>Four.",
        ),
    ],
)
def test_other_families_reasoning(reasoning, text, inline):
    assert parsed(text, reasoning=reasoning, separates_reasoning=True) == [Reasoning("Hm."), "Four."]
    assert parsed(text, reasoning=reasoning) == [inline]


def test_a_bare_value_keeps_its_whitespace_and_gets_its_type_from_the_schema():
    string, optional = {"type": "string"}, {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}
    properties = {"code": string, "zip": string, "n": {"type": "integer"}, "note": optional, "word": optional}
    schemas = {"f": {"properties": properties, "$defs": {"text": string}}}
    (call,) = parsed(tagged(code="\n  x = 1\n", zip="123", n=" 7", note="None", word="true"), QWEN_XML, schemas)
    assert json.loads(call.arguments) == {"code": "\n  x = 1\n", "zip": "123", "n": 7, "note": None, "word": "true"}


def test_text_is_held_only_while_it_may_be_something_else():
    parser = ReplyParser(QWEN, {"f": {}})
    assert [parser.push(piece) for piece in ("Hi", " <tool", "box>")] == [["Hi"], [], [" <toolbox>"]]
    assert "".join(ReplyParser(LLAMA, {"f": {}}).push('{"colour": "re')) == '{"colour": "re'


FRAGMENTS = [
    *("<think>", "</think>", "<thi", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *(QWEN_F, LLAMA_F, lfm2("[f(x=1)]"), '{"name": "f", "arguments": {"x": "', '"}}', "[f(x='", "')]"),
    *("\n", "\n\n", " ", "a", "é", "<", "{", '"', "\\", '{"name"'),
]


@pytest.mark.parametrize("syntax", [None, *FORMATS], ids=lambda syntax: syntax and syntax.name)
def test_the_events_do_not_depend_on_how_the_text_is_split(syntax):
    flags = dict.fromkeys(("separates_reasoning", "starts_in_reasoning", "is_constrained"), st.booleans())

    reasoning = REASONING.get(syntax, THINK)
    own = [reasoning.opening, reasoning.closing, *reasoning.framing]
    own += [*syntax.write([F]), *["".join(syntax.write([F]))] * 3, *syntax.other_openings] if syntax else []

    @settings(max_examples=4 * settings().max_examples)
    @given(
        st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(own), max_size=9),
        st.sets(st.integers(0, 150)),
        st.fixed_dictionaries(flags),
    )
    def check(fragments, cuts, options):
        text, options["reasoning"] = "".join(fragments), reasoning
        whole = parsed([text], syntax, **options)
        for pieces in (text, fragments, [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]):
            assert parsed(pieces, syntax, **options) == whole
        if not (options["separates_reasoning"] or reasoning.framing) and not any(
            isinstance(part, ToolCall) for part in whole
        ):
            assert "".join(whole) == text

    check()


TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "'", ",", ")", "true"]), max_size=3).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("syntax", FORMATS, ids=lambda syntax: syntax and syntax.name)
@given(arguments=st.dictionaries(st.sampled_from(["a", "from", "max-age"]), VALUES))
def test_any_arguments_come_back_as_they_were_written(syntax, arguments):
    call = ToolCall("get-it", json.dumps(arguments, ensure_ascii=False))
    properties = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    assert parsed("".join(syntax.write([call])), syntax, {"get-it": {"properties": properties}}) == [call]

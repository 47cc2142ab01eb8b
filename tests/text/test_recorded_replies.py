"""The recorded replies of the canitoolcall package, for the formats that we read, however they are split."""

import json
import random
from importlib.resources import files
from itertools import pairwise

import pytest

from tests.text.test_reply import REASONING
from warmturn_server.text.markup import MISTRAL_THINK, THINK
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.reply import Reasoning, ReplyParser
from warmturn_server.text.tools import call_format as formats

FIXTURES = files("canitoolcall") / "_data/fixtures"
FAMILIES = {
    "qwen3-hermes": formats.HERMES,
    "qwen3-xml": formats.QWEN_XML,
    "gemma4": formats.GEMMA_4,
    "mistral": formats.MISTRAL,
    "gpt-oss": formats.HARMONY,
    "llama": formats.LLAMA_3,
    "deepseek": formats.DEEPSEEK,
}
# It calls a built-in tool that was never declared. The recording drops that, and we pass it on as text.
EXCEPTIONS = {"gpt-oss/llamacpp-builtin-python-recipient"}


def cases():
    for family in FAMILIES:
        for path in sorted(filter(lambda path: path.name.endswith(".jsonl"), (FIXTURES / family).iterdir())):
            for case in map(json.loads, filter(None, path.read_text().split("\n"))):
                # Llama 4, and DeepSeek from V3.1 on, have other formats and are not architectures that we run.
                is_old_deepseek = any(name in case["models"][0] for name in ("V3-0324", "R1")) or "/v3-" in case["id"]
                if not case["id"].startswith("llama/l4") and (family != "deepseek" or is_old_deepseek):
                    yield case


def read(case, pieces):
    call_format, text = FAMILIES[case["family"]], case["raw_output"]
    if call_format is formats.MISTRAL and ("/v3" in case["id"] or "-v3-" in case["id"] or "/v7" in case["id"]):
        call_format = formats.MISTRAL_LIST
    reasoning = THINK if "<think>" in text and case["family"] == "mistral" else REASONING.get(call_format, THINK)
    assert reasoning is MISTRAL_THINK or "[THINK]" not in text
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in case["tools"]}
    is_open = case.get("generation_prompt", "").rstrip().endswith(reasoning.opening)
    parser = ReplyParser(call_format, schemas, reasoning, separates_reasoning=True, starts_in_reasoning=is_open)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", final=True)
    calls = [
        {"name": part.name, "arguments": json.loads(part.arguments)} for part in parts if isinstance(part, ToolCall)
    ]
    content = "".join(part for part in parts if isinstance(part, str))
    if "truncated" in case["tags"]:  # a cut call stays in our text, where `finish.cut_tool_call` marks it
        content = content.removesuffix(parser.unfinished_call)
    return calls, content, "".join(part.text for part in parts if isinstance(part, Reasoning))


@pytest.mark.parametrize("family", FAMILIES)
def test_replies(family):
    dice, different, own = random.Random(0), {}, [case for case in cases() if case["family"] == family]
    assert len(own) >= 10
    for case in own:
        text = case["raw_output"]
        whole = read(case, [text])
        splits = [sorted(dice.choices(range(len(text) + 1), k=len(text) // size)) for size in (2, 4, 9)]
        for pieces in (text, *([text[a:b] for a, b in pairwise([0, *cuts, None])] for cuts in splits)):
            assert read(case, pieces) == whole, case["id"]
        # The recordings differ among themselves on the whitespace around a call, which templates write anew.
        calls, words, thought = whole[0], whole[1].split(), whole[2].strip()
        if expected := case.get("expected"):
            wanted = (
                expected["tool_calls"],
                (expected["content"] or "").split(),
                (expected["reasoning_content"] or "").strip(),
            )
            if (calls, words, thought) != wanted:
                different[case["id"]] = (calls, words, thought), wanted, text
        elif calls:
            different[case["id"]] = calls, text
    assert different.keys() == {name for name in EXCEPTIONS if name.startswith(f"{family}/")}, different

"""Makes formats from the `response_template` of a checkpoint's tokenizer_config.json.

That says which tags mark reasoning and calls. The chat template's rendering of a sample call shows the rest, so that
such calls can also be forced.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.markup import TAG, ReasoningFormat
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.arguments import BareKeyArguments, JsonArguments, PythonArguments, TaggedArguments
from warmturn_server.text.tools.call_format import NAME, CallFormat

_OWN = "the checkpoint's own"


def reasoning_format(template: Json) -> ReasoningFormat | None:
    """Returns the template's format for reasoning, if it has one with fixed tags."""
    fields = (_field(template, name) for name in ("reasoning_content", "thinking", "reasoning"))
    field = next(filter(None, fields), {})
    opening, closing = (next(iter(_literals(field, side)), "").strip() for side in ("open", "close"))
    return ReasoningFormat(opening, closing) if opening and closing else None


def end_tags(template: Json) -> list[str]:
    """Returns the texts that end a reply's content."""
    return _literals(_field(template, "content"), "close")


def call_formats(template: Json, rendered: str, sample: ToolCall) -> Iterator[CallFormat]:
    """Yields formats that may have written a call with two string arguments as `rendered`. The caller checks them."""
    field = _field(template, "tool_calls")
    if not (start := _search(field, "open", rendered, 0)):
        return
    (first_key, first_value), (last_key, last_value) = (arguments := json_text.parse(sample.arguments)).items()
    end = _search(field, "close", rendered, rendered.find(last_value) + len(last_value))
    text = rendered[start.start() : end.end() if end else None].strip().replace(sample.name, NAME)
    delimiters = _field({"fields": field}, "content_args").get("string_delims")
    quotes = [pair[0] for pair in delimiters if isinstance(pair, list) and pair] if isinstance(delimiters, list) else []
    for notation in (JsonArguments(), PythonArguments(), *(BareKeyArguments(str(quote)) for quote in quotes)):
        written = "".join(notation.write(arguments))
        head, found, tail = text.partition(written if written in text else written.replace('"', "'"))
        if found and field.get("content") == "python-call-list":
            yield CallFormat(_OWN, NAME, "", notation, before=head.removesuffix(NAME), separator=", ", after=tail)
        elif found:
            yield CallFormat(_OWN, head, tail, notation)
    names = "|".join((first_key, first_value, last_key, last_value))
    if len(parts := re.split(names, text)) == 5:
        head, before_value, between, _, tail = parts
        words = (re.findall(rf"{TAG.pattern[1:-1]}|.", part, re.DOTALL) for part in (between, tail))
        after_value = "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*words, strict=False)))
        before_key, tail = between.removeprefix(after_value), tail.removeprefix(after_value)
        if before_key.strip() and after_value.strip() and (terminator := TAG.search(tail)):
            tagged = TaggedArguments(before_key, before_value, after_value, terminator[0])
            yield CallFormat(_OWN, head.removesuffix(before_key), tail, tagged)


def _field(template: Json, name: str) -> Json:
    fields = template.get("fields")
    return field if isinstance(fields, dict) and isinstance(field := fields.get(name), dict) else {}


def _literals(field: Json, side: str) -> list[str]:
    """Returns a field's fixed openings or closings, also from a pattern that only adds whitespace to one."""
    given: Any = field.get(side)
    if isinstance(pattern := field.get(f"{side}_pattern"), str):
        bare = re.sub(r"\\[sn][*?+]?", "", pattern)
        is_fixed = not re.search(r"[][(){}|*+?.^$]|\\\w", re.sub(r"\\\W", "", bare))
        given = re.sub(r"\\(\W)", r"\1", bare) if is_fixed else None
    return [text for text in (given if isinstance(given, list) else [given]) if isinstance(text, str) and text]


def _search(field: Json, side: str, text: str, start: int) -> re.Match[str] | None:
    pattern = field.get(f"{side}_pattern") or "|".join(map(re.escape, _literals(field, side)))
    try:
        return re.compile(str(pattern), re.DOTALL).search(text, start) if pattern else None
    except re.error:  # the `regex` package, which transformers uses, has more syntax
        return None

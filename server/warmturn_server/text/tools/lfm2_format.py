"""LFM2's calls: `<|tool_call_start|>[name(key=value, ...), ...]<|tool_call_end|>`. They are parsed, never run."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from warmturn_server.errors import invalid, quoted
from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar, literal
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.syntax import STRINGS, WHOLE_OBJECT_KEYWORDS, CallFormat, call_from_json

# Wider than Python's names: tools have keys such as `from` and `max-age`.
_KEY = r"[\w.$@-]+"
_CALL = re.compile(rf"({_KEY})\((.*)\)", re.DOTALL)
_ARGUMENT = re.compile(rf"({_KEY})\s*=\s*(.+)", re.DOTALL)
_PUNCTUATION = re.compile(rf"{STRINGS.pattern}|[][(){{}},]", re.DOTALL)
_JSON_WORDS = re.compile(rf"{STRINGS.pattern}|\b(?P<word>true|false|null)\b", re.DOTALL)
_DEFINITIONS = ("$defs", "definitions")


class Lfm2Format(CallFormat):
    """Calls in the syntax of Python, with keyword arguments that are literals."""

    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"

    def parse_body(self, body: str) -> list[ToolCall]:
        listed = body[1:-1] if body.startswith("[") and body.endswith("]") else body
        return [_read_call(item) for item in _split_at_commas(listed)]

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return ["", self.opening, f"[{', '.join(map(_write_call, calls))}]", self.closing]

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any], field: str) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if keywords := WHOLE_OBJECT_KEYWORDS & schema.keys():  # the grammar goes property by property
            raise invalid(field, f"cannot be enforced in this model's call format: it has {min(keywords)} at its top")
        if not (isinstance(properties, dict) and isinstance(required, list) and all(type(k) is str for k in required)):
            raise invalid(field, "must have an object as properties, and a list of names as required")
        first = rest = '""'  # the arguments from one on, without and with a comma before them
        for key in reversed({**properties, **dict.fromkeys(required)}):
            if not re.fullmatch(_KEY, key):
                raise invalid(field, f"has the property {quoted(key)}, which this model's call format cannot spell")
            value = _value_rule(grammar, properties.get(key, schema.get("additionalProperties", {})), schema, field)
            item = grammar.rule(f"{literal(key + '=')} {value}")
            first = grammar.rule(f"{item} {rest}" + ("" if key in required else f" | {first}"))
            rest = grammar.rule(f'(", " {item}){"" if key in required else "?"} {rest}')
        return grammar.rule(f'{literal(name + "(")} {first} ")"')

    def calls_rule(self, grammar: Grammar, call: str, *, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return grammar.rule(f'{grammar.marker(self.opening)} "[" {call} {more} "]" {grammar.marker(self.closing)}')


def _value_rule(grammar: Grammar, schema: Any, root: Mapping[str, Any], field: str) -> str:
    if not isinstance(schema, dict):
        return grammar.schema({"allOf": [schema]}, field)
    if references := list(_references(schema)):
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        for reference in (*references, *_references(definitions)):
            if not reference.startswith(tuple(f"#/{key}/" for key in _DEFINITIONS)):
                raise invalid(field, f"refers to {quoted(reference)}; this model's call format can only use #/$defs/")
        schema = {**schema, **definitions}
    rule = grammar.schema(schema, field)
    is_flag = schema.get("type") == "boolean" and schema.keys() <= {"type", "title", "description", "default"}
    return grammar.rule(f'{rule} | "True" | "False"') if is_flag else rule


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(item)


def _split_at_commas(text: str) -> list[str]:
    """Splits at the commas that are outside strings and brackets."""
    items, start, depth = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
        if match[0] == "," and depth == 0:
            items.append(text[start : match.start()].strip())
            start = match.end()
    return items + ([last] if (last := text[start:].strip()) else [])


def _read_call(text: str) -> ToolCall:
    if not (call := _CALL.fullmatch(text)):  # the model writes JSON when its system prompt asks for that
        return call_from_json(json_text.parse(text))
    arguments = {}
    for item in _split_at_commas(call[2]):
        if not (argument := _ARGUMENT.fullmatch(item)):
            raise ValueError("an argument needs a name")
        arguments[argument[1]] = _read_value(argument[2])
    return ToolCall(call[1], json_text.write(json_text.checked(arguments)))


def _read_value(text: str) -> Any:
    """Parses JSON, a Python literal, or the mixture of them that the templates write."""
    with suppress(ValueError):
        return json_text.parse(text)
    words = {"true": "True", "false": "False", "null": "None"}
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which would log the text
            return ast.literal_eval(_JSON_WORDS.sub(lambda match: words.get(match["word"], match[0]), text))
    except (SyntaxError, TypeError, MemoryError, RecursionError, OverflowError) as error:
        raise ValueError("an argument is not a literal") from error


def _write_call(call: ToolCall) -> str:
    arguments = json_text.parse(call.arguments or "{}")
    spelled = {key: str(v) if v is None or type(v) is bool else json_text.write(v) for key, v in arguments.items()}
    return f"{call.name}({', '.join(f'{key}={value}' for key, value in spelled.items())})"

"""The four notations in which models write a call's arguments. Reading one never runs anything."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.grammar.schema import allowed_types, json_type
from warmturn_server.text.markup import Markup

# Wider than Python's names: tools have keys such as `from` and `max-age`.
KEY = r"[\w.$@-]+"
# A line break ends a string even without its quote, so that one stray quote cannot swallow the rest of a reply.
_LINE_STRINGS = re.compile(r"""(?P<quote>["'])(?:(?!(?P=quote))[^\\\n]|\\.)*+(?P<end>(?P=quote)|\n|\\?\Z)""", re.DOTALL)
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_PUNCTUATION = re.compile(rf"{_STRING}|[][(){{}},\"']", re.DOTALL)
_JSON_WORDS = re.compile(rf"{_STRING}|\b(?P<word>true|false|null)\b", re.DOTALL)
_ARGUMENT = re.compile(rf"({KEY})\s*=\s*(.+)", re.DOTALL)
_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # models write tabs and line breaks in strings as they are


def skip_space(text: str, start: int) -> int:
    """Returns the position after any whitespace at `start`."""
    match = _SPACE.match(text, start)
    return match.end() if match else start


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON value at a position, and its end."""
    value, end = _JSON.raw_decode(text, skip_space(text, start))
    return json_text.checked(value), end


@dataclass(frozen=True)
class JsonArguments:
    """`{"key": "value"}`."""

    def read(self, text: str, start: int, schema: Json) -> tuple[Any, int]:
        """Returns the arguments at a position, and their end. Raises ValueError."""
        return read_json(text, start)

    def write(self, arguments: Json) -> list[str]:
        """Returns text and `Markup`."""
        return [json_text.write(arguments)]

    def ends_in_string(self, text: str) -> bool:
        """Returns whether a call's text stops in the middle of a string."""
        strings = list(_LINE_STRINGS.finditer(text))
        return bool(strings) and strings[-1]["end"] in ("", "\\")


@dataclass(frozen=True)
class PythonArguments(JsonArguments):
    """`(key="value")`, with literals of Python or JSON."""

    def read(self, text: str, start: int, schema: Json) -> tuple[Any, int]:
        if not text.startswith("(", start):
            raise ValueError("arguments need parentheses")
        items, depth, item_start = [], 0, start + 1
        for match in _PUNCTUATION.finditer(text, start):
            if match[0] in ('"', "'"):
                break
            depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
            if (match[0], depth) in ((",", 1), (")", 0)):
                items.append(text[item_start : match.start()].strip())
                item_start = match.end()
                if not depth:
                    return dict(map(_keyword_argument, items if items[-1] else items[:-1])), match.end()
        raise ValueError("the arguments do not end")

    def write(self, arguments: Json) -> list[str]:
        spelled = {key: str(v) if v is None or type(v) is bool else json_text.write(v) for key, v in arguments.items()}
        return [f"({', '.join(f'{key}={value}' for key, value in spelled.items())})"]


@dataclass(frozen=True)
class TaggedArguments(JsonArguments):
    """Each argument between tags. Strings are bare, so only the tool's schema tells `1` from `"1"`."""

    before_key: str
    before_value: str
    after_value: str
    terminator: str  # what follows the last argument

    def read(self, text: str, start: int, schema: Json) -> tuple[Any, int]:
        opening, closing, terminator = (
            re.escape(t.strip()) for t in (self.before_key, self.after_value, self.terminator)
        )
        head = re.compile(rf"\s*{opening}([^<>\n]+?){lenient(self.before_value)}")
        # A value ends at a closing tag that the call goes on from. Models also forget that tag.
        ends = re.compile(rf"({closing})(?=\s*(?:{opening}|{terminator}))|\n(?:{opening}([^<>\n]+)|{terminator})")
        properties = schema.get("properties")
        properties, arguments = properties if isinstance(properties, dict) else {}, dict[str, Any]()
        while match := head.match(text, start):
            key, rest = match[1].strip(), ends.finditer(text, match.end())
            taken = {*arguments, key}
            end = next((m for m in rest if m[1] or (m[2] in properties and m[2] not in taken)), None)
            if not end and not (end := re.compile(rf"\n{terminator}").search(text, match.end())):
                raise ValueError("an argument does not end")
            value, is_closed = text[match.end() : end.start()], not end[0].startswith("\n")
            # The one line break at each side belongs to the tags. Other whitespace belongs to the value.
            value = value.removeprefix("\n") if self.before_value.endswith("\n") else value
            value = value.removesuffix("\n") if is_closed and self.after_value.startswith("\n") else value
            arguments[key] = _typed(value, allowed_types(properties.get(key, True), schema))
            start = end.end() if is_closed else end.start()
        return arguments, start

    def write(self, arguments: Json) -> list[str]:
        pieces: list[str] = []
        for key, value in arguments.items():
            spelled = value if isinstance(value, str) else json_text.write(value)
            pieces += Markup(self.before_key), key, Markup(self.before_value), spelled, Markup(self.after_value)
        return pieces

    def ends_in_string(self, text: str) -> bool:
        return text.rfind(self.before_key.strip()) > text.rfind(self.after_value.strip())


@dataclass(frozen=True)
class BareKeyArguments(JsonArguments):
    """`{key:<quote>value<quote>}`: JSON with bare keys, and with unescaped strings between a tag of their own."""

    quote: str

    def read(self, text: str, start: int, schema: Json) -> tuple[Any, int]:
        quote = re.escape(self.quote)
        key = rf"(?:(?!{quote})[^][{{}}:,\"])+"
        lexemes = re.compile(rf"{quote}(.*?){quote}|({key}):|{_STRING}|[^\s\"'{{}}\[\],:<]+|\S", re.DOTALL)
        as_json, depth = [], 0
        for match in lexemes.finditer(text, start):
            depth += (match[0] in ("{", "[")) - (match[0] in ("}", "]"))
            if match[1] is not None:
                as_json.append(json.dumps(match[1]))
            elif match[2]:
                as_json.append(f"{json.dumps(match[2].strip())}:")
            else:  # some templates write null as Python does
                as_json.append("null" if match[0] == "None" else match[0])
            if not depth:
                return _JSON.decode(" ".join(as_json)), match.end()
        raise ValueError("the arguments do not end")

    def write(self, arguments: Json) -> list[str]:
        return list(self.pieces(arguments))

    def pieces(self, value: Any) -> Iterator[str]:
        """Yields any value as text and `Markup`."""
        if isinstance(value, str):
            yield from (Markup(self.quote), value, Markup(self.quote))
        elif isinstance(value, dict | list):
            yield "{" if isinstance(value, dict) else "["
            for index, item in enumerate(value):
                yield "," * bool(index)
                if isinstance(value, dict):
                    yield from self.key_pieces(item)
                yield from self.pieces(value[item] if isinstance(value, dict) else item)
            yield "}" if isinstance(value, dict) else "]"
        else:
            yield json_text.write(value)

    def key_pieces(self, key: str) -> list[str]:
        """Returns a key and its colon. It is quoted only if it could not be read otherwise."""
        return [f"{key}:"] if re.fullmatch(rf"{KEY}( {KEY})*", key) else [*self.pieces(key), ":"]

    def ends_in_string(self, text: str) -> bool:
        return text.count(self.quote) % 2 == 1


def lenient(layout: str) -> str:
    """Returns a pattern for a format's fixed text, with any whitespace before each of its words and tags."""
    words = re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|\S", layout)
    return "".join(rf"\s*+{re.escape(word)}" + "?" * (word in "[]") for word in words)


def _keyword_argument(text: str) -> tuple[str, Any]:
    if not (argument := _ARGUMENT.fullmatch(text)):
        raise ValueError("an argument needs a name")
    return argument[1], _literal(argument[2])


def _literal(text: str) -> Any:
    """Parses JSON, a Python literal, or the mixture of them that templates write."""
    with suppress(ValueError):
        return json_text.checked(_JSON.decode(text))
    words = {"true": "True", "false": "False", "null": "None"}
    as_python = _JSON_WORDS.sub(lambda m: words.get(m["word"]) or re.sub(r"(?<!\\)\n", r"\\n", m[0]), text)
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which would log the text
            return json_text.checked(ast.literal_eval(as_python.strip()))
    except (SyntaxError, TypeError, MemoryError, OverflowError) as error:
        raise ValueError("an argument is not a literal") from error


def _typed(text: str, types: set[str]) -> Any:
    """Returns a bare value as another type than a string if it spells one that is allowed, or if no string is."""
    with suppress(ValueError, RecursionError):
        if types != {"string"} and not isinstance(value := _literal(text), str):
            return value if json_type(value) in types or "string" not in types else text
    return text

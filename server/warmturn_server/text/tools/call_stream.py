"""Turns a tool call that is still being written into the start of its arguments' JSON, in any notation."""

import json
import re
from collections.abc import Iterator, Mapping

from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.grammar.schema import allowed_types
from warmturn_server.text.reply import start_of_unfinished
from warmturn_server.text.tools.arguments import (
    KEY,
    BareKeyArguments,
    PythonArguments,
    TaggedArguments,
    lenient,
    skip_space,
)
from warmturn_server.text.tools.call_format import CallFormat

_LONGEST_HEAD = 1024  # characters, up to the arguments
_PUNCTUATION = {"{": "{", "[": "[", "(": "{", "}": "}", "]": "]", ")": "}", ",": ", ", ":": ": "}
# Whole characters only: an escape that is cut, or the first half of a surrogate pair, waits for its rest.
_STRING_PART = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}\\u[0-9a-fA-F]{4})*+')
_WORD = re.compile(rf"([+]?{KEY}(?:[+]\d+)?)\s*+(?=(.))", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WAIT = None

Pieces = Iterator[str | None]  # it yields `_WAIT` when it needs more text, and ends where it can tell no more


class CallStream:
    """Follows one call. Its pieces are a prefix of what `CallFormat.parse` will give, and never the closing brace."""

    def __init__(self, call_format: CallFormat, schemas: Mapping[str, Json]) -> None:
        self._format, self._schemas = call_format, schemas
        self._text, self._at = "", 0
        self._pieces = self._read()
        self.name = ""  # once it is known to be a declared tool's

    def advance(self, text: str) -> str:
        """Takes all of the call's text so far, and returns what that adds to the arguments."""
        self._text = text
        try:
            return "".join(iter(lambda: next(self._pieces, _WAIT), _WAIT))
        except ValueError:  # the parser will judge the whole call
            return ""
        finally:
            self._text = ""  # or the parser could not grow its text in place

    def _read(self) -> Pieces:
        while not (begun := self._format.name_and_start(self._text)) or begun[0] not in self._schemas:
            if len(self._text) > _LONGEST_HEAD:
                return
            yield _WAIT
        (self.name, self._at), notation = begun, self._format.arguments
        if isinstance(notation, TaggedArguments):
            yield from self._tagged(notation)
        else:
            quote = notation.quote if isinstance(notation, BareKeyArguments) else ""
            yield from self._bracketed(quote, "=" if isinstance(notation, PythonArguments) else ":")

    def _bracketed(self, quote: str, after_key: str) -> Pieces:
        """Reads JSON, in which keys may be bare and strings may stand unescaped between two of `quote`."""
        depth = 0
        while True:
            self._at = at = skip_space(self._text, self._at)
            mark = self._text[at : at + 1]
            if not mark or (quote and len(self._text) - at < len(quote) and quote.startswith(self._text[at:])):
                yield _WAIT
            elif mark in _PUNCTUATION:
                depth, self._at = depth + (mark in "{[(") - (mark in "}])"), at + 1
                if depth <= 0:
                    return
                yield _PUNCTUATION[mark]
            elif not depth:
                return
            elif mark == '"':
                yield from self._escaped_string()
            elif quote and self._text.startswith(quote, at):
                self._at += len(quote)
                yield from self._raw_string(quote)
            elif not (word := _WORD.match(self._text, at)) or re.fullmatch(rf"{KEY}|[+]", word[2]):
                if len(self._text) - at > _LONGEST_HEAD:
                    return
                yield _WAIT
            elif word[2] == after_key:
                self._at = word.end() + 1
                yield f"{json_text.write(word[1])}: "
            else:
                self._at = word.end()
                yield json_text.write(json_text.parse(_PYTHON_WORDS.get(word[1], word[1])))

    def _escaped_string(self) -> Pieces:
        self._at += 1
        yield '"'
        while True:
            part = _STRING_PART.match(self._text, self._at)
            assert part is not None
            self._at = part.end()
            yield _escaped(json_text.checked(json.loads(f'"{part[0]}"', strict=False)))
            if self._text.startswith('"', self._at):
                self._at += 1
                yield '"'
                return
            yield _WAIT

    def _raw_string(self, closing: str) -> Pieces:
        yield '"'
        while (end := self._text.find(closing, self._at)) < 0:
            start, self._at = self._at, max(self._at, start_of_unfinished(closing, self._text))
            yield _escaped(self._text[start : self._at])
            yield _WAIT
        start, self._at = self._at, end + len(closing)
        yield _escaped(self._text[start:end]) + '"'

    def _tagged(self, notation: TaggedArguments) -> Pieces:
        """Sends strings as they come. Another value's type is known only at its end."""
        head = re.compile(rf"{lenient(notation.before_key)}([^<>\n]+?){re.escape(notation.before_value)}")
        schema, separator = self._schemas[self.name], "{"
        properties = own if isinstance(own := schema.get("properties"), dict) else {}
        while True:
            while not (match := head.match(self._text, self._at)):
                yield _WAIT
            key, start, self._at = match[1].strip(), self._at, match.end()
            del match
            yield f"{separator}{json_text.write(key)}: "
            if allowed_types(properties.get(key, True), schema) == {"string"}:
                yield from self._raw_string(notation.after_value.rstrip())
            else:
                for piece in self._raw_string(notation.after_value.rstrip()):
                    yield piece and ""
                whole = self._text[start : self._at] + notation.terminator
                yield json_text.write(notation.read(whole, 0, schema)[0].get(key))
            separator = ", "


def _escaped(text: str) -> str:
    return json_text.write(text)[1:-1]

"""The formats whose tool calls are JSON objects: Qwen's and Llama 3's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar, literal
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.syntax import CallFormat, call_from_json

_FIRST_KEY = re.compile(r'\{\s*(?:"(name|type|parameters|arguments)"|(?:"[a-z]{0,10})?\Z)')
_NEWLINE = literal("\n")


class _JsonFormat(CallFormat):
    arguments_key: str

    def parse_body(self, body: str) -> list[ToolCall]:
        return [call_from_json(json_text.parse(body))]

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any], field: str) -> str:
        # In JSON's own lexemes: the lexer is greedy, and one long one would shut out an answer that starts alike.
        head = " ".join(map(literal, self._head(name)))
        return grammar.rule(f'{head} {grammar.schema(schema, field)} "}}"')

    def _head(self, name: str) -> list[str]:
        return ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.arguments_key}"', ": "]

    def _body(self, call: ToolCall) -> str:
        return "".join(self._head(call.name)) + json_text.write(json_text.parse(call.arguments or "{}")) + "}"


class QwenFormat(_JsonFormat):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each call, also known as Hermes."""

    opening, closing, arguments_key = "<tool_call>", "</tool_call>", "arguments"

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        pieces = [piece for call in calls for piece in ("\n", self.opening, f"\n{self._body(call)}\n", self.closing)]
        return ["", *pieces[1:]]

    def calls_rule(self, grammar: Grammar, call: str, *, several: bool) -> str:
        one = grammar.rule(
            f"{grammar.marker(self.opening)} {_NEWLINE} {call} {_NEWLINE} {grammar.marker(self.closing)}"
        )
        return grammar.rule(f"{one} ({_NEWLINE} {one})*") if several else one


class Llama3Format(_JsonFormat):
    """The whole reply is `{"name": ..., "parameters": ...}`. A `<|python_tag|>` before it has no text."""

    opening, closing, arguments_key = "{", "", "parameters"

    def parse(self, text: str) -> list[ToolCall]:
        if not self.is_unfinished(text):
            raise ValueError("it starts with another key than a call's")
        return self.parse_body(text)

    def is_unfinished(self, text: str) -> bool:
        """Judges by the first key, so that other JSON can be streamed from there on."""
        return bool(_FIRST_KEY.match(text))

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return ["\n".join(map(self._body, calls))]

    def calls_rule(self, grammar: Grammar, call: str, *, several: bool) -> str:
        return call  # the template refuses several

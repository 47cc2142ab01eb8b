"""The base class of the tool-call formats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.messages import ToolCall

# A line break ends a string even without its quote, so that one stray quote cannot swallow the rest of a reply.
STRINGS = re.compile(r"""(?P<quote>["'])(?:(?!(?P=quote))[^\\\n]|\\.)*+(?P<end>(?P=quote)|\n|\\?\Z)""", re.DOTALL)
# What a schema may say about an object beyond its properties, one by one.
WHOLE_OBJECT_KEYWORDS = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"),
}


class CallFormat(ABC):
    """One way of writing tool calls, between an opening and a closing tag."""

    opening: str
    closing: str

    def parse(self, text: str) -> list[ToolCall]:
        """Returns the calls in `text`. A last call may lack its closing, if the rest of it is whole."""
        return self.parse_body(text.removeprefix(self.opening).removesuffix(self.closing).strip())

    def is_unfinished(self, text: str) -> bool:
        """Returns whether `text` ends inside a string."""
        strings = list(STRINGS.finditer(text))
        return bool(strings) and strings[-1]["end"] in ("", "\\")

    @abstractmethod
    def parse_body(self, body: str) -> list[ToolCall]:
        """Returns the calls in the text between the tags, or raises ValueError."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        """Writes calls for a template that expects them in the content. Returns text and tags in turn, text first."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any], field: str) -> str:
        """Adds the grammar rule for one call of a tool. `schema` describes its arguments."""

    @abstractmethod
    def calls_rule(self, grammar: Grammar, call: str, *, several: bool) -> str:
        """Adds the grammar rule for a reply of one `call` or, given `several`, of one or more."""


def call_from_json(value: Any) -> ToolCall:
    """Reads a call from parsed JSON. Models mix up the two names for arguments, and may encode them twice."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if len(given) > 1 or value.keys() - {"type", "name", "arguments", "parameters"}:
        raise ValueError("a call has only a name and arguments")
    arguments = given[0] if given else {}
    arguments = json_text.parse(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return ToolCall(value["name"], json_text.write(arguments))

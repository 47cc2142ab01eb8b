"""What the call formats have in common."""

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
    opening: str
    closing: str

    def parse(self, text: str) -> list[ToolCall]:
        """A last call may lack its closing, if the rest of it is whole."""
        return self.parse_body(text.removeprefix(self.opening).removesuffix(self.closing).strip())

    def is_unfinished(self, text: str) -> bool:
        """Whether `text` ends inside a string."""
        strings = list(STRINGS.finditer(text))
        return bool(strings) and strings[-1]["end"] in ("", "\\")

    @abstractmethod
    def parse_body(self, body: str) -> list[ToolCall]:
        """Raises ValueError."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        """For a template that leaves calls to the message's content: text and tags in turn, starting with text."""

    @abstractmethod
    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any], field: str) -> str:
        """One call of this tool. `schema` describes an object."""

    @abstractmethod
    def calls_rule(self, grammar: Grammar, call: str, *, several: bool) -> str:
        """A reply of one `call` or, given `several`, of one or more."""


def call_from_json(value: Any) -> ToolCall:
    """Models mix up the two names for arguments, and sometimes encode them twice."""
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

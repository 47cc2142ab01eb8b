"""Writes a grammar in llguidance's dialect of Lark. Callers' values enter it only as escaped literals."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from warmturn_server.errors import invalid

# Free whitespace lets a model pad its answer without end. A schema's own `x-guidance` may still ask for it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_LENGTH = 4 << 20


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Grammar:
    """Each method adds a rule, and returns its name."""

    def __init__(self, control_ids: Mapping[str, int], field: str) -> None:
        self._control_ids = control_ids
        self._lines: list[str] = []
        self._fields: list[str] = []  # of the request, for each line
        self._length = 0
        self._tokens: set[int] = set()
        self.field = field  # the one to blame where no line is

    def rule(self, body: str, *, field: str = "", name: str = "rule") -> str:
        """A `name` in capitals makes it one lexeme."""
        self._length += len(body)
        if self._length > _MAX_LENGTH:
            raise invalid(field or self.field, "is too large to enforce")
        name = name if name == "start" else f"{name}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        self._fields.append(field or self.field)
        return name

    def schema(self, schema: Mapping[str, Any], field: str) -> str:
        style = schema.get("x-guidance", {})
        styled = {**schema, "x-guidance": {**_JSON_STYLE, **style} if isinstance(style, dict) else style}
        return self.rule(f"%json {json.dumps(styled)}", field=field)

    def regex(self, pattern: str, field: str) -> str:
        # \d and \w are ASCII, as in JSON Schema, JavaScript, Go and Java.
        return self.rule(f"/{llguidance.regex_to_lark(pattern, 'dw')}/", field=field, name="REGEX")

    def choices(self, texts: Sequence[str], field: str) -> str:
        return self.rule(" | ".join(map(literal, texts)), field=field, name="CHOICE")

    def marker(self, text: str) -> str:
        """The control token with this spelling, if the model has one, or else the text."""
        if text not in self._control_ids:
            return literal(text)
        self._tokens.add(self._control_ids[text])
        return f"token_{self._control_ids[text]}"

    def text_through(self, end: str) -> str:
        """Any text up to the first `end`, and that marker."""
        anything = "/(?s:.*)/"
        if end in self._control_ids:
            return (
                f"{self.rule(f'{anything} & ~({anything} {literal(end)} {anything})', name='TEXT')} {self.marker(end)}"
            )
        name = self.rule(f"{anything} {literal(end)}")
        self._lines[-1] = self._lines[-1].replace(":", "[lazy]:", 1)
        return name

    def source(self, *, with_tokens: bool = True) -> str:
        """Without tokens it suits any tokenizer."""
        tokens = [f"token_{i}: " + (f"<[{i}]>" if with_tokens else literal(f"<{i}>")) for i in sorted(self._tokens)]
        return "\n".join([*self._lines, *tokens])

    def field_at(self, line: int) -> str:
        return self._fields[line - 1] if 0 < line <= len(self._fields) else self.field

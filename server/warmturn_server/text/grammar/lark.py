"""Writes a grammar in llguidance's dialect of Lark. Callers' values enter it only as escaped literals."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from warmturn_server.errors import invalid

# Free whitespace lets a model pad its answer without end. A schema's own `x-guidance` may still ask for it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_LENGTH = 4 << 20
# To give forced text its usual tokens, llguidance first walks all of it, at about 350 bytes of memory for each byte.
# So where a rule is long or repeats something a thousand times, the model chooses among all tokens that fit.
_LONGEST_FORCED_RULE = 16 << 10
_MANY_REPETITIONS = re.compile(r'(?:\{|"min[A-Z]\w+": )\d{4}')
_NO_FORCING = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    """Returns text as a quoted Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Grammar:
    """A grammar under construction. The methods that add a rule return its name."""

    def __init__(self, control_ids: Mapping[str, int], field: str) -> None:
        self._control_ids = control_ids
        self._lines: list[str] = []
        self._fields: list[str] = []  # of the request, for each line
        self._length = 0
        self._tokens: set[int] = set()
        self.field = field  # the one to blame where no line is

    def rule(self, body: str, *, field: str = "", name: str = "rule") -> str:
        """Adds a rule. A `name` in capitals makes it one lexeme, and errors in it are blamed on `field`."""
        self._length += len(body)
        if self._length > _MAX_LENGTH:
            raise invalid(field or self.field, "is too large to enforce")
        name = name if name == "start" else f"{name}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        self._fields.append(field or self.field)
        return name

    def schema(self, schema: Mapping[str, Any], field: str) -> str:
        """Adds a rule for JSON that fits a schema."""
        style = schema.get("x-guidance", {})
        styled = {**schema, "x-guidance": {**_JSON_STYLE, **style} if isinstance(style, dict) else style}
        return self.rule(f"%json {json.dumps(styled)}", field=field)

    def regex(self, pattern: str, field: str) -> str:
        """Adds a rule for text that matches a regular expression."""
        # \d and \w are ASCII, as in JSON Schema, JavaScript, Go and Java.
        return self.rule(f"/{llguidance.regex_to_lark(pattern, 'dw')}/", field=field, name="REGEX")

    def choices(self, texts: Sequence[str], field: str) -> str:
        """Adds a rule for exactly one of `texts`."""
        return self.rule(" | ".join(map(literal, texts)), field=field, name="CHOICE")

    def marker(self, text: str) -> str:
        """Returns an expression for the control token with this spelling, or for the text if there is none."""
        if text not in self._control_ids:
            return literal(text)
        self._tokens.add(self._control_ids[text])
        return f"token_{self._control_ids[text]}"

    def text_through(self, end: str) -> str:
        """Returns an expression for any text up to and including the first `end`."""
        anything = "/(?s:.*)/"
        if end in self._control_ids:
            return (
                f"{self.rule(f'{anything} & ~({anything} {literal(end)} {anything})', name='TEXT')} {self.marker(end)}"
            )
        name = self.rule(f"{anything} {literal(end)}")
        self._lines[-1] = self._lines[-1].replace(":", "[lazy]:", 1)
        return name

    def source(self, *, with_tokens: bool = True) -> str:
        """Returns the grammar's text. Without `with_tokens` it names no token id, and suits any tokenizer."""
        tokens = [f"token_{i}: " + (f"<[{i}]>" if with_tokens else literal(f"<{i}>")) for i in sorted(self._tokens)]
        is_long = any(len(line) > _LONGEST_FORCED_RULE or _MANY_REPETITIONS.search(line) for line in self._lines)
        return "\n".join([*self._lines, *tokens, *[_NO_FORCING] * is_long])

    def field_at(self, line: int) -> str:
        """Returns the request field that a line of the source came from."""
        return self._fields[line - 1] if 0 < line <= len(self._fields) else self.field

"""Writes a grammar in llguidance's dialect of Lark. Callers' values enter it as escaped literals, or nested."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from warmturn_server.errors import invalid
from warmturn_server.text.markup import TAG

# Free whitespace lets a model pad its answer without end. A schema's own `x-guidance` may still ask for it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANYTHING = "/(?s:.*)/"
_MAX_LENGTH = 4 << 20
# To give forced text its usual tokens, llguidance first walks all of it, at about 350 bytes of memory for each byte.
# So where a rule is long or repeats something a thousand times, the model chooses among all tokens that fit.
_LONGEST_FORCED_RULE = 16 << 10
_MANY_REPETITIONS = re.compile(r'(?:\{|"min[A-Z]\w+": )\d{4}')
_NO_FORCING = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    """Returns text as a quoted Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_grammar(pattern: str) -> str:
    """Returns the source of a whole grammar that matches a regular expression."""
    return f"start: {Grammar.regex_term(pattern)}"


class Grammar:
    """A grammar under construction. The methods that add a rule return its name."""

    def __init__(self, control_ids: Mapping[str, int], field: str, *, forces_tokens: bool = True) -> None:
        """With `forces_tokens`, fixed text gets its usual tokens. Otherwise the model chooses among all that fit."""
        self._forces_tokens = forces_tokens
        self._control_ids = control_ids
        self._lines: list[str] = []
        self._fields: list[str] = []  # of the request, for each line
        self._length = 0
        self._tokens: set[int] = set()
        self._num_reserved = 0
        self.has_schema = False
        self.field = field  # the one to blame where no line is

    def rule(self, body: str, *, field: str = "", name: str = "rule") -> str:
        """Adds a rule. A `name` in capitals makes it one lexeme, and errors in it are blamed on `field`."""
        return self.named_rule(name if name == "start" else f"{name}_{len(self._lines)}", body, field)

    def reserve_name(self) -> str:
        """Returns a name for `named_rule`, for a rule that is used before it is complete."""
        self._num_reserved += 1
        return f"reserved_{self._num_reserved}"

    def named_rule(self, name: str, body: str, field: str = "") -> str:
        """Adds a rule under exactly this name."""
        self._length += len(body)
        if self._length > _MAX_LENGTH:
            raise invalid(field or self.field, "is too large to enforce")
        self._lines.append(f"{name}: {body}")
        self._fields += [field or self.field] * (1 + body.count("\n"))
        return name

    def schema(self, schema: Mapping[str, Any], field: str) -> str:
        """Adds a rule for JSON that fits a schema."""
        self.has_schema, style = True, schema.get("x-guidance", {})
        styled = {**schema, "x-guidance": {**_JSON_STYLE, **style} if isinstance(style, dict) else style}
        return self.rule(f"%json {json.dumps(styled)}", field=field)

    def regex(self, pattern: str, field: str) -> str:
        """Adds a rule for text that matches a regular expression."""
        return self.rule(self.regex_term(pattern), field=field, name="REGEX")

    @staticmethod
    def regex_term(pattern: str) -> str:
        """Returns a regular expression as a terminal."""
        # \d and \w are ASCII, as in JSON Schema, JavaScript, Go and Java.
        return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"

    def nested(self, source: str, field: str) -> str:
        """Adds a rule for text that matches a caller's own Lark grammar."""
        return self.rule(f"%lark {{\n{source}\n}}", field=field)

    def choices(self, texts: Sequence[str], field: str) -> str:
        """Adds a rule for exactly one of `texts`."""
        return self.rule(" | ".join(map(literal, texts)), field=field, name="CHOICE")

    def markup(self, text: str, prefix: str = "") -> str:
        """Returns an expression for fixed text, in which tags stand for their control tokens. A `prefix` is plain."""
        plain, rest = self.split_at_token(text)
        start = literal(prefix + plain) if prefix or plain else ""
        if not (tag := TAG.match(rest)):
            return start
        self._tokens.add(self._control_ids[tag[0]])
        return f"{start} token_{self._control_ids[tag[0]]} {self.markup(rest[tag.end() :])}"

    def split_at_token(self, text: str) -> tuple[str, str]:
        """Splits fixed text before its first control token."""
        start = next((tag.start() for tag in TAG.finditer(text) if tag[0] in self._control_ids), len(text))
        return text[:start], text[start:]

    def text_through(self, end: str) -> str:
        """Returns an expression for any text up to and including the first `end`."""
        has_no_end = f" & ~({ANYTHING} {literal(end)} {ANYTHING})"
        return self.ended(ANYTHING + has_no_end * (end in self._control_ids), end)

    def ended(self, terminal: str, end: str, field: str = "") -> str:
        """Returns an expression for a terminal and then fixed text, whose first occurrence ends it."""
        plain, rest = self.split_at_token(end)
        if not plain:
            return f"{self.rule(terminal, field=field, name='TEXT')} {self.markup(rest)}"
        # In one lexeme, since the lexer would take the end's first characters as more of the terminal.
        name = self.rule(f"({terminal}) {literal(plain)}", field=field)
        self._lines[-1] = self._lines[-1].replace(":", "[lazy]:", 1)
        return f"{name} {self.markup(rest)}"

    def source(self, *, with_tokens: bool = True) -> str:
        """Returns the grammar's text. Without `with_tokens` it names no token id, and suits any tokenizer."""
        tokens = [f"token_{i}: " + (f"<[{i}]>" if with_tokens else literal(f"<{i}>")) for i in sorted(self._tokens)]
        is_long = any(len(line) > _LONGEST_FORCED_RULE or _MANY_REPETITIONS.search(line) for line in self._lines)
        return "\n".join([*self._lines, *tokens, *[_NO_FORCING] * (is_long or not self._forces_tokens)])

    def field_at(self, line: int) -> str:
        """Returns the request field that a line of the source came from."""
        return self._fields[line - 1] if 0 < line <= len(self._fields) else self.field

"""Builds the grammar of tool calls, in any format."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmturn_server.errors import invalid, quoted
from warmturn_server.models.files import Json
from warmturn_server.text.grammar.lark import ANYTHING, Grammar, literal
from warmturn_server.text.grammar.quoting import in_json_string
from warmturn_server.text.grammar.schema import ANY_TYPE, Schema, allowed_types
from warmturn_server.text.markup import Markup
from warmturn_server.text.messages import RAW_KEY
from warmturn_server.text.tools.arguments import KEY, BareKeyArguments, JsonArguments, PythonArguments, TaggedArguments
from warmturn_server.text.tools.call_format import NAME, CallFormat

_PLACEHOLDER = "PLACEHOLDER"
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# What only llguidance's own compiler for JSON can enforce.
_ONLY_IN_JSON = ("allOf", "patternProperties", "minProperties", "maxProperties", "additionalItems")
_COMBINING = ("$ref", "anyOf", "oneOf", "const", "enum")
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31|02-29)"
_HOUR = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_DATE, _TIME = f"[0-9]{{4}}-{_DAY}", rf"{_HOUR}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_HOUR})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def forced_calls_rule(grammar: Grammar, call_format: CallFormat, tools: Mapping[str, Schema], *, several: bool) -> str:
    """Adds the rule for one call or, given `several`, for one or more."""
    call = _call_rule(grammar, call_format, tools, [call_format.head])
    more = f"({grammar.markup(call_format.separator)} {call})*" if several and call_format.allows_several else ""
    return grammar.rule(f"{grammar.markup(call_format.before)} {call} {more} {grammar.markup(call_format.after)}")


def chosen_calls_rule(
    grammar: Grammar, call_format: CallFormat, tools: Mapping[str, Schema], free_names: Sequence[str], *, several: bool
) -> str:
    """Adds the rule for calls that a model begins by itself. For a tool in `free_names`, it ends at the arguments."""
    # The model's usual token may reach past the rule's end.
    rest = grammar.rule("/(?s:.+)/", name="REST") + "?"
    bracket = "".join(call_format.arguments.write({}))[:1]  # or else a name could be the start of a longer one
    heads, earlier = call_format.heads, ""
    last = [
        f"{_up_to_arguments(grammar, call_format, name, heads)} {grammar.markup(bracket)} {rest}" for name in free_names
    ]
    if tools:
        call = _call_rule(grammar, call_format, tools, heads)
        last.append(f"{call} {grammar.markup(call_format.after)} {rest if call_format.closing else ''}")
        # Where each call has its own closing, text may come between two, and each starts the grammar anew.
        if several and call_format.allows_several and (call_format.before or not call_format.closing):
            earlier = f"({call} {grammar.markup(call_format.separator)})*"
    return grammar.rule(f"{grammar.markup(call_format.before)} {earlier} ({' | '.join(last)})")


def can_spell(call_format: CallFormat, schema: Schema) -> bool:
    """Returns whether a format's grammar has every argument that a schema allows. Some go only by listed names."""
    is_by_name = isinstance(call_format.arguments, TaggedArguments | PythonArguments)
    return not is_by_name or schema.json.get("additionalProperties") is False


def _call_rule(grammar: Grammar, call_format: CallFormat, tools: Mapping[str, Schema], heads: Sequence[str]) -> str:
    end = '"}"' if call_format.object_key else ""
    bodies = []
    for name, schema in tools.items():
        arguments = _Arguments(grammar, schema).rule(call_format)
        bodies.append(grammar.rule(f"{_up_to_arguments(grammar, call_format, name, heads)} {arguments} {end}"))
    return grammar.rule(f"({' | '.join(bodies)}) {grammar.markup(call_format.tail)}")


def _up_to_arguments(grammar: Grammar, call_format: CallFormat, name: str, heads: Sequence[str]) -> str:
    choices = " | ".join(grammar.markup(head.replace(NAME, name)) for head in heads)
    # In JSON's own lexemes: the lexer is greedy, and one long one would shut out an answer that starts alike.
    lexemes = map(literal, call_format.object_head(name) if call_format.object_key else ())
    return " ".join([f"({choices})" if choices else "", *lexemes])


class _Arguments:
    """Compiles one tool's schema. A `path` is the JSON Pointer of the part of it that is at hand."""

    def __init__(self, grammar: Grammar, schema: Schema) -> None:
        self._grammar, self._schema, self._root, self._field = grammar, schema, schema.json, schema.field
        self._rules: dict[str, str] = {}  # by reference

    def rule(self, call_format: CallFormat) -> str:
        grammar, notation = self._grammar, call_format.arguments
        if self._schema.input_grammar:
            return self._custom_input(notation, self._schema.input_grammar)
        if isinstance(notation, BareKeyArguments):
            return self._bare(notation, self._root, "")
        if isinstance(notation, TaggedArguments):

            def tagged(key: str, schema: Any, path: str) -> str:
                self._check_key(key, r"[^<>\s]([^<>\n]*[^<>\s])?")
                head = grammar.markup(notation.before_key + key + notation.before_value)
                return f"{head} ({self._tagged_value(notation, schema, path)})"

            return self._properties(*self._top(), tagged, "")
        if isinstance(notation, PythonArguments):

            def keyword(key: str, schema: Any, path: str) -> str:
                self._check_key(key, KEY)
                is_flag = (
                    isinstance(schema, dict) and schema.get("type") == "boolean" and not schema.keys() & _COMBINING
                )
                return f"{literal(key + '=')} ({self._json(schema)}" + ' | "True" | "False"' * is_flag + ")"

            return f'"(" {self._properties(*self._top(), keyword, ", ")} ")"'
        return grammar.schema(self._root, self._field)

    def _custom_input(self, notation: JsonArguments, source: str) -> str:
        """Returns an expression for one argument, whose text matches a Lark grammar."""
        pieces = notation.write({RAW_KEY: _PLACEHOLDER})
        before, _, after = "".join(pieces).partition(_PLACEHOLDER)
        text = self._grammar.nested(source if _PLACEHOLDER in pieces else in_json_string(source), self._field)
        return f"{self._grammar.markup(before)} {text} {self._grammar.markup(after)}"

    def _top(self) -> tuple[Json, str]:
        """Returns the object that lists the arguments, for a notation that must go property by property."""
        schema, path = self._resolved(self._root, "")
        self._leave_out(schema, path, (*_ONLY_IN_JSON, *_COMBINING))
        return schema, path

    def _properties(
        self, schema: Json, path: str, item: Callable[[str, Any, str], str], separator: str, *, sort: bool = False
    ) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list) and all(type(k) is str for k in required)):
            raise invalid(self._field, "must have an object as properties, and a list of names as required")
        keys = [key for key in {**properties, **dict.fromkeys(required)} if properties.get(key) is not False]
        first = rest = '""'  # the properties from one on, without and with a separator before them
        for key in reversed(sorted(keys, key=str.lower) if sort else keys):
            own = properties.get(key, schema.get("additionalProperties", True))
            rule = self._rule(item(key, own, self._schema.pointer(path, "properties", key)))
            first = self._rule(f"{rule} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._rule(f"({self._grammar.markup(separator)} {rule}){'' if key in required else '?'} {rest}")
        return first

    def _json(self, schema: Any) -> str:
        """Adds the rule for a part of the schema as JSON. References in it must still lead where they did."""
        whole = {"allOf": [_rebased(schema)], "$defs": {"root": _rebased(self._root)}}
        return self._grammar.schema(whole if "$ref" in str(schema) else {"allOf": [schema]}, self._field)

    def _tagged_value(self, notation: TaggedArguments, schema: Any, path: str, depth: int = 0) -> str:
        types, after = allowed_types(schema, self._root), self._grammar.markup(notation.after_value)
        schema, path = self._resolved(schema, path) if "string" in types else (schema, path)
        if "string" not in types:
            return f"{self._json(schema)} {after}"
        if values := _listed_values(schema):
            spelled = (notation.write({"": value})[3] for value in values)
            return " | ".join(self._grammar.markup(notation.after_value, text) for text in spelled)
        if (key := _union_key(schema)) and depth < 8:
            branches = (
                self._tagged_value(notation, own, f"{path}/{key}/{i}", depth + 1) for i, own in enumerate(schema[key])
            )
            return " | ".join(branches)
        self._leave_out(schema, path, ("allOf", "anyOf", "oneOf"))
        text = self._string(schema, path, notation.after_value)
        others = sorted(types - {"string"}) if types != ANY_TYPE else []  # any text has those in it already
        return f"{text} | {self._json({**schema, 'type': others})} {after}" if others else text

    def _string(self, schema: Json, path: str, end: str) -> str:
        """Returns an expression for an unescaped string and the text that ends it."""
        text = self._text(schema, path)
        # The model could still spell a token out. Excluding that from a counted text is too costly for the lexer.
        if not self._grammar.split_at_token(end)[0] and "maxLength" not in schema:
            text += f" & ~({ANYTHING} {literal(end.strip())} {ANYTHING})"
        return self._grammar.ended(text, end, self._field)

    def _text(self, schema: Json, path: str) -> str:
        if schema.get("format") in _FORMATS:
            return self._grammar.regex_term(_FORMATS[schema["format"]])
        terms = [f"/(?s:.{{{self._count(schema, 'minLength') or 0},{self._count(schema, 'maxLength')}}})/"]
        if isinstance(pattern := schema.get("pattern"), str):
            core = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
            if re.search(r"[$^]", re.sub(r"\\.|\[(?:\\.|[^]\\])*]", "", core)):  # an anchor inside it
                self._leave_out(schema, path, ["pattern"])
            else:
                is_open = [not found and "|" not in core for found in (pattern[:1] == "^", not pattern.endswith(core))]
                terms.append(self._grammar.regex_term(f"{'(?s:.*)' * is_open[0]}(?:{core}){'(?s:.*)' * is_open[1]}"))
        if "pattern" not in schema:
            self._leave_out(schema, path, ["format"])
        return " & ".join(terms)

    def _bare(self, notation: BareKeyArguments, schema: Any, path: str) -> str:
        """Returns an expression for any value in the notation with bare keys."""
        schema = schema if isinstance(schema, dict) else {}
        is_any = not schema.keys() & {"type", "properties", "items", "allOf", *_COMBINING, *_OF_NUMBERS}
        if isinstance(reference := schema.get("$ref", "" if is_any else None), str):
            if reference not in self._rules:  # named first, since it may refer to itself
                self._rules[reference] = name = self._grammar.reserve_name()
                target = (
                    (self._schema.target(reference), reference[1:]) if reference else ({"type": sorted(ANY_TYPE)}, "")
                )
                self._grammar.named_rule(name, self._bare(notation, *target), self._field)
            return self._rules[reference]
        self._leave_out(schema, path, _ONLY_IN_JSON)
        if values := _listed_values(schema):
            options = [self._pieces(list(notation.pieces(value))) for value in values]
        elif key := _union_key(schema):
            branches = (self._requiring(branch, schema.get("required")) for branch in schema[key])
            options = [self._bare(notation, branch, f"{path}/{key}/{i}") for i, branch in enumerate(branches)]
        else:
            types = allowed_types(schema, self._root)
            options = [
                self._bare_of_type(notation, kind, schema, path)
                for kind in sorted(types)
                if kind != "integer" or "number" not in types
            ]
        if not options:
            raise invalid(self._field, f"cannot be enforced: nothing fits #{path}")
        return self._rule(" | ".join(options))

    def _bare_of_type(self, notation: BareKeyArguments, kind: str, schema: Json, path: str) -> str:
        grammar, quote = self._grammar, self._grammar.markup(notation.quote)
        if kind == "string":
            return f"{quote} {self._string(schema, path, notation.quote)}"
        if kind == "array":
            items = schema.get("items", True)
            fixed = schema.get("prefixItems", items)
            least, most = self._count(schema, "minItems") or 0, self._count(schema, "maxItems")
            if isinstance(fixed, list) and fixed:  # a tuple
                return (
                    '"[" '
                    + ' "," '.join(self._bare(notation, own, f"{path}/prefixItems/{i}") for i, own in enumerate(fixed))
                    + ' "]"'
                )
            if most == 0 or items is False:
                return '"[" "]"'
            item = self._bare(notation, items, f"{path}/items")
            more = f'("," {item}){{{max(0, int(least) - 1)},{most and int(most) - 1}}}' if most != 1 else ""
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        if kind != "object":
            return grammar.schema(
                {"type": kind, **{key: schema[key] for key in _OF_NUMBERS if key in schema}}, self._field
            )
        if "properties" in schema or schema.get("required") or schema.get("additionalProperties") is False:

            def named(key: str, own: Any, own_path: str) -> str:
                return f"{self._pieces(notation.key_pieces(key))} {self._bare(notation, own, own_path)}"

            return f'"{{" {self._properties(schema, path, named, ",", sort=True)} "}}"'  # as the template sorts them
        value = self._bare(notation, schema.get("additionalProperties", True), f"{path}/additionalProperties")
        entry = self._rule(f"{self._rule(grammar.regex_term(f'{KEY}:'), name='KEY')} {value}")
        return f'"{{" ({entry} ("," {entry})*)? "}}"'

    def _requiring(self, branch: Any, required: Any) -> Any:
        """Returns a union's branch with the properties that are required beside the union."""
        if not isinstance(required, list):
            return branch
        own = self._resolved(branch, "")[0]
        return own | {"required": [*listed, *required]} if isinstance(listed := own.get("required", []), list) else own

    def _pieces(self, pieces: Sequence[str]) -> str:
        return " ".join(
            self._grammar.markup(text) if isinstance(text, Markup) else literal(text) for text in pieces if text
        )

    def _resolved(self, schema: Any, path: str) -> tuple[Json, str]:
        for _ in range(64):
            if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
                return schema if isinstance(schema, dict) else {}, path
            siblings, target = (
                {key: value for key, value in schema.items() if key != "$ref"},
                self._schema.target(reference),
            )
            schema, path = {**(target if isinstance(target, dict) else {}), **siblings}, reference[1:]
        raise invalid(self._field, "cannot be enforced: its references go round in a circle")

    def _count(self, schema: Json, key: str) -> int | str:
        if type(value := schema.get(key, "")) is not int and key in schema:
            raise invalid(self._field, f"has a {key} that is not a whole number")
        return max(0, value) if isinstance(value, int) else ""

    def _check_key(self, key: str, pattern: str) -> None:
        if not re.fullmatch(pattern, key):
            raise invalid(self._field, f"has the property {quoted(key)}, which this model's call format cannot spell")

    def _leave_out(self, schema: Json, path: str, keywords: Sequence[str]) -> None:
        for keyword in keywords:
            if keyword in schema:
                self._schema.leave_out(path, keyword)

    def _rule(self, body: str, name: str = "rule") -> str:
        return self._grammar.rule(body, field=self._field, name=name)


def _listed_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else values if isinstance(values := schema.get("enum"), list) else []


def _union_key(schema: Json) -> str:
    return next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) and schema[key]), "")


def _rebased(value: Any) -> Any:
    """Returns a schema whose references lead into `#/$defs/root`."""
    if isinstance(value, dict):
        is_local = isinstance(reference := value.get("$ref"), str) and reference.startswith("#")
        rebased = {key: _rebased(item) for key, item in value.items() if key not in ("$id", "$schema")}
        return rebased | {"$ref": f"#/$defs/root{value['$ref'][1:]}"} if is_local else rebased
    return list(map(_rebased, value)) if isinstance(value, list) else value

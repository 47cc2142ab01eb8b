"""Reduces a caller's JSON Schema to what a grammar can enforce, and notes what it leaves out."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from warmturn_server.errors import invalid, quoted
from warmturn_server.models.files import Json

ANY_TYPE = {"null", "boolean", "integer", "number", "string", "array", "object"}

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "not", "if", "propertyNames", "dependentRequired", "dependentSchemas"),
    *("dependencies", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# These restrict nothing by themselves, and llguidance refuses some of them.
_INERT = (
    *("then", "else", "minContains", "maxContains", "discriminator", "deprecated", "default", "examples"),
    *("contentEncoding", "contentMediaType", "contentSchema", "$vocabulary", "$dynamicAnchor", "$recursiveAnchor"),
)
# Any other format only annotates.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_REGEX_PARTS = re.compile(r"\[(?:\\.|[^]\\])*+]|(\(\?<?[=!]|\\[1-9bBk])|\\.", re.DOTALL)
_MAX_STEPS = 1000  # in following references and unions for one question
_MAX_POINTER_LENGTH = 200


class Schema:
    """A schema in a request's `field`. `json` has only what can be enforced, and `unenforced` lists the rest."""

    def __init__(self, given: Json, field: str, *, is_strict: bool, is_tool: bool = False) -> None:
        """Objects get only the keys that they list. A strict schema raises instead of leaving a keyword out."""
        self.field = field
        self.unenforced: list[str] = []
        self.input_grammar = ""  # of a custom tool
        self._is_strict, self._is_tool = is_strict, is_tool
        self.json = given
        self._shared: set[str] = set()  # the references to schemas that describe an object together with others
        self._reduced(given, "", is_closed=False)  # to find those before any is closed
        self.unenforced.clear()
        self.json = self._reduced(given, "", is_closed=True)

    def leave_out(self, path: str, keyword: str) -> None:
        """Notes that a keyword is not enforced, or raises if the schema is strict."""
        pointer = f"#{self.pointer(path, keyword)}"[:_MAX_POINTER_LENGTH]
        if self._is_strict:
            raise invalid(self.field, f"cannot be enforced under strict_schema: it has {keyword} at {quoted(pointer)}")
        self.unenforced.append(self.field + pointer)

    @staticmethod
    def pointer(path: str, *steps: object) -> str:
        """Extends a JSON Pointer."""
        return path + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)

    def target(self, reference: str) -> Any:
        """Returns what a `$ref` points to."""
        if (found := _target(reference, self.json)) is None:
            raise invalid(self.field, f"cannot be enforced: it refers to {quoted(reference)}, which it does not have")
        return found

    def _reduced(self, given: Any, path: str, *, is_closed: bool) -> Any:
        if not isinstance(given, dict):
            return given
        named = self._with_named_properties(given)
        schema = {key: value for key, value in named.items() if key not in _INERT and key not in _UNENFORCEABLE}
        for keyword in _UNENFORCEABLE:
            if keyword in named and _restricts(keyword, named[keyword]):
                self.leave_out(path, keyword)
        if schema.get("format", "date") not in _FORMATS:
            del schema["format"]
        if _has_lookaround(schema.get("pattern")):
            self.leave_out(path, "pattern")
            del schema["pattern"]
        if schema.get("properties") and any(key in schema for key in ("minProperties", "maxProperties")):
            self._leave_out_counts(schema, path)
        if isinstance(schema.get("oneOf"), list):
            self._reduce_one_of(schema, given, path)
        # Empty `properties` are a common way to write "any object", except for a tool that takes no arguments.
        lists_keys = schema.get("properties") or self._is_strict or (self._is_tool and not path)
        if is_closed and lists_keys and _is_plain_object(schema) and f"#{path}" not in self._shared:
            schema.setdefault("additionalProperties", False)
        self._reduce_parts(schema, path)
        return schema

    def _reduce_parts(self, schema: Json, path: str) -> None:
        lists = [value for key in ("allOf", "anyOf", "oneOf") if isinstance(value := schema.get(key), list)]
        is_shared = bool("properties" in schema or (isinstance(every := schema.get("allOf"), list) and len(every) > 1))
        if is_shared:
            parts = [schema, *(part for listed in lists for part in listed)]
            self._shared |= {str(part.get("$ref")) for part in parts if isinstance(part, dict)}
        for key, value in schema.items():
            is_closed = not (is_shared and key in _COMBINING)
            if key in _SCHEMA_LISTS and isinstance(value, list):
                schema[key] = [self._reduced(v, f"{path}/{key}/{i}", is_closed=is_closed) for i, v in enumerate(value)]
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                schema[key] = {
                    n: self._reduced(v, self.pointer(path, key, n), is_closed=is_closed) for n, v in value.items()
                }
            elif key in _ONE_SCHEMA:
                schema[key] = self._reduced(value, f"{path}/{key}", is_closed=is_closed)

    def _with_named_properties(self, schema: Json) -> Json:
        """Turns `propertyNames` that lists the keys, or has only a pattern for them, into properties."""
        names, values = _resolved(schema.get("propertyNames"), self.json), schema.get("additionalProperties", True)
        if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
            return schema
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        keywords = names.keys() - {"type", "title", "description"}
        if not keywords:
            return rest
        if keywords == {"enum"} and isinstance(names["enum"], list):
            return rest | {"properties": dict.fromkeys(map(str, names["enum"]), values), "additionalProperties": False}
        if keywords == {"pattern"} and isinstance(names["pattern"], str) and not _has_lookaround(names["pattern"]):
            return rest | {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
        return schema

    def _leave_out_counts(self, schema: Json, path: str) -> None:
        """llguidance counts properties only if all that are listed are required, or to ask for at least one."""
        required, properties = schema.get("required"), schema["properties"]
        if isinstance(properties, dict) and not all(
            isinstance(required, list) and key in required for key in properties
        ):
            for key in ("minProperties", "maxProperties"):
                if schema.get(key, 0) not in (0, 1):
                    self.leave_out(path, key)
                    del schema[key]

    def _reduce_one_of(self, schema: Json, given: Json, path: str) -> None:
        """A grammar cannot hold a value to exactly one branch, unless the branches exclude each other."""
        discriminator, required = given.get("discriminator"), schema.get("required", [])
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if isinstance(tag, str) and isinstance(required, list):  # pydantic does not require a tag that has a default
            schema["required"] = required = [*required, tag]
        if "anyOf" in schema:
            return
        if not self._are_exclusive(schema["oneOf"], required):
            self.leave_out(path, "oneOf")
        schema["anyOf"] = schema.pop("oneOf")

    def _are_exclusive(self, branches: list[Any], required: Any) -> bool:
        """Returns whether no two branches share a type, a listed value, or a value of a required property."""
        resolved = [own if isinstance(own := _resolved(branch, self.json), dict) else {} for branch in branches]

        def differ(groups: list[Any]) -> bool:
            listed = [repr(value) for group in groups if isinstance(group, list | set) for value in group]
            return all(isinstance(group, list | set) for group in groups) and len(set(listed)) == len(listed)

        def values(schema: Any) -> Any:
            own = own if isinstance(own := _resolved(schema, self.json), dict) else {}
            return [own["const"]] if "const" in own else own.get("enum")

        def tags(branch: Json) -> Json:
            properties, names = branch.get("properties"), [branch.get("required"), required]
            listed = [name for own in names if isinstance(own, list) for name in own if isinstance(name, str)]
            return {name: values(properties.get(name)) for name in listed} if isinstance(properties, dict) else {}

        by_branch = list(map(tags, resolved))
        return (
            differ([allowed_types(branch, self.json) for branch in resolved])
            or differ(list(map(values, resolved)))
            or any(differ([own.get(name) for own in by_branch]) for name in list(by_branch[0])[:8])
        )


def json_type(value: Any) -> str:
    """Returns a parsed value's type, as a schema names it."""
    names = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object", type(None): "null"}
    return "integer" if type(value) is float and value.is_integer() else names.get(type(value), "array")


def allowed_types(schema: Any, root: Json) -> set[str]:
    """Returns the types that a value may have, as far as that is plain to see."""
    steps = iter(range(_MAX_STEPS))

    def visit(own: Any, depth: int) -> set[str]:
        types = set(ANY_TYPE)
        if not isinstance(own, dict) or next(steps, None) is None or depth > 32:
            return types
        if isinstance(stated := own.get("type"), str | list):
            named = {str(name) for name in ([stated] if isinstance(stated, str) else stated)}
            types = types & (named | {"integer"} if "number" in named else named) or types
        if isinstance(values := [own["const"]] if "const" in own else own.get("enum"), list):
            types &= set(map(json_type, values))
        for branches in filter(lambda value: isinstance(value, list), (own.get("anyOf"), own.get("oneOf"))):
            types &= {kind for branch in branches or () for kind in visit(branch, depth + 1)}
        parts = every if isinstance(every := own.get("allOf"), list) else []
        return types.intersection(*(visit(part, depth + 1) for part in (*parts, _target(own.get("$ref"), root))))

    return visit(schema, 0)


def _target(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    found: Any = root
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found
    return None


def _resolved(schema: Any, root: Json) -> Any:
    return _target(schema["$ref"], root) if isinstance(schema, dict) and "$ref" in schema else schema


def _restricts(keyword: str, value: Any) -> bool:
    if keyword == "uniqueItems":
        return value is not False
    return keyword in ("not", "contains", "if") or (value is not True and value != {})


def _has_lookaround(pattern: Any) -> bool:
    """Also counts backreferences and word boundaries, which no grammar here has either."""
    return isinstance(pattern, str) and any(match[1] for match in _REGEX_PARTS.finditer(pattern))


def _is_plain_object(schema: Json) -> bool:
    """Returns whether a schema lists all that it says about an object's properties in one place."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    is_complete = all(isinstance(name, str) and name in properties for name in required)
    return is_complete and not schema.keys() & {*_COMBINING, "const", "enum", "patternProperties", "minProperties"}

"""Reads the tools of Chat Completions and Responses, and which of them the model may call."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from warmturn_server.errors import quoted
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.fields import FieldReader, convert
from warmturn_server.frontend.http.translation import qualified
from warmturn_server.generation.limits import MAX_TOOLS, check_count
from warmturn_server.generation.settings import TOOL_MODES
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.grammar.lark import regex_grammar
from warmturn_server.text.messages import RAW_KEY, Tool

_INPUT_SCHEMA = json_text.write(
    {
        "type": "object",
        "properties": {RAW_KEY: {"type": "string", "description": "The tool's whole input, as plain text."}},
        "required": [RAW_KEY],
    }
)


class _Function(Struct, kw_only=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Custom(Struct, omit_defaults=True):
    name: str
    description: str = ""
    format: _Format | None = None


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _Choice(Struct):
    name: str
    namespace: str | None = None


class _AllowedTools(Struct):
    tools: list[Json]
    mode: str = "auto"


class Declared(NamedTuple):
    """A tool that the model can call."""

    tool: Tool
    is_strict: bool


def read_functions(given: Sequence[Json], field: str) -> list[Declared]:
    """Reads the tools of Chat Completions, which are all functions."""
    check_count(field, len(given), "entries", MAX_TOOLS)
    for index, tool in enumerate(given):
        if tool.get("type", "function") != "function":
            raise unsupported(f"{field}[{index}].type", tool["type"])
    return [_read_tool(tool, f"{field}[{index}]")[0] for index, tool in enumerate(given)]


def read_tools(given: Sequence[Json], reader: FieldReader) -> tuple[list[Declared], list[Json]]:
    """Reads the tools of Responses. Returns them, and how the response reports them: without the hosted ones."""
    check_count("tools", len(given), "entries", MAX_TOOLS)
    declared, echoed = list[Declared](), list[Json]()
    for index, tool in enumerate(given):
        kind, path = tool.get("type", "function"), f"tools[{index}]"
        if kind == "namespace":
            space = convert(tool, _Namespace, path)
            check_count("tools", len(declared) + len(space.tools), "entries", MAX_TOOLS)
            members = [_read_tool(own, f"{path}.tools[{at}]", space) for at, own in enumerate(space.tools)]
            declared += [member for member, _ in members]
            about = {"type": kind, "name": space.name, "description": space.description or ""}
            echoed.append({**about, "tools": [echo for _, echo in members]})
        elif kind in ("function", "custom"):
            member, echo = _read_tool(tool, path)
            declared, echoed = [*declared, member], [*echoed, echo]
        else:  # the model is free not to use it, so an answer without it is one that could have been given
            reader.ignore(path)
    check_count("tools", len(declared), "entries", MAX_TOOLS)
    return declared, echoed


def choose(choice: str | Json | None, declared: list[Declared]) -> tuple[str | None, list[Declared]]:
    """Returns the server's `tool_choice`, and the tools that it chooses from."""
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = convert(choice.get("allowed_tools", choice), _AllowedTools, "tool_choice")
        check_count("tool_choice.tools", len(allowed.tools), "entries", MAX_TOOLS)
        names = {name for tool in allowed.tools for name in _allowed_names(tool, declared)}
        choice, declared = allowed.mode, [own for own in declared if own.tool.name in names]
    if isinstance(choice, dict):
        return _chosen_name(choice), declared
    if choice not in (None, *TOOL_MODES):
        raise bad_value("tool_choice", f"must be auto, none, required or an object, not {quoted(choice)}")
    return choice, declared


def _read_tool(given: Json, path: str, space: _Namespace | None = None) -> tuple[Declared, Json]:
    if "direct" not in convert(given.get("allowed_callers") or ["direct"], list[str], f"{path}.allowed_callers"):
        raise unsupported(f"{path}.allowed_callers", given["allowed_callers"])
    kind, namespace = given.get("type", "function"), space.name if space else ""
    own: _Function | _Custom
    if kind == "function":
        own = convert(given.get("function", given), _Function, path)
        parameters, grammar, rule = json_text.write(own.parameters) if own.parameters else "", None, ""
    elif kind == "custom":
        own = convert({name: value for name, value in given.items() if value is not None}, _Custom, path)
        parameters, (grammar, rule) = _INPUT_SCHEMA, _read_format(own.format, path)
    else:
        raise unsupported(f"{path}.type", kind)
    description = "\n".join(filter(None, (space.description if space else None, own.description, rule)))
    tool = Tool(qualified(namespace, own.name), description, parameters, namespace, grammar)
    return Declared(tool, isinstance(own, _Function) and bool(own.strict)), {"type": kind, **msgspec.to_builtins(own)}


def _read_format(given: _Format | None, path: str) -> tuple[str, str]:
    """Returns a custom tool's grammar in Lark, and the sentence that tells the model of it."""
    if not given or given.type == "text":
        return "", ""
    if not (given.syntax and given.definition):
        raise bad_value(f"{path}.format", "needs a syntax and a definition")
    if given.syntax == "regex":
        return regex_grammar(given.definition), f"The input must match this regular expression: {given.definition}"
    return given.definition, f"The input must match this Lark grammar:\n{given.definition}"


def _allowed_names(allowed: Json, declared: list[Declared]) -> Iterator[str]:
    if allowed.get("type") == "namespace":
        yield from (own.tool.name for own in declared if own.tool.namespace == allowed.get("name"))
    else:
        yield _chosen_name(allowed)


def _chosen_name(choice: Json) -> str:
    if choice.get("type") not in ("function", "custom"):
        raise unsupported("tool_choice.type", choice.get("type"))
    chosen = convert(choice.get("function", choice), _Choice, "tool_choice")
    if (name := qualified(chosen.namespace or "", chosen.name)) in ("", *TOOL_MODES):
        raise bad_value("tool_choice", f"names {quoted(name)}, which no tool can be called")
    return name

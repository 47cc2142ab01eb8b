"""Reads the parts of a request that OpenAI's routes share: sampling, text, tools and output formats."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from warmturn_server.errors import quoted
from warmturn_server.frontend.http.errors import HttpError, bad_value, unsupported
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.limits import MAX_TOOLS, Limits, check_count
from warmturn_server.generation.settings import TOOL_MODES, Settings, check_list_lengths
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import Role, Tool
from warmturn_server.text.tools.detection import EFFORTS
from warmturn_server.util.fair_pool import checkpoint

Value = TypeVar("Value")
Content = str | list[dict[str, Any]]

ROLES = {"developer": Role.SYSTEM, "system": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
UNTIL_THE_CONTEXT_IS_FULL = (1 << 31) - 1
# These change no answer, and are ignored by the routes that do not report them back.
_ANNOTATIONS = {
    "include_obfuscation",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning.generate_summary",
    "reasoning.summary",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}
# The values with which clients leave unused a feature that this server lacks. For other fields, any empty one will do.
_UNUSED_VALUES: dict[str, Sequence[object]] = {
    "modalities": (["text"], []),
    "verbosity": ("medium", ""),
    "function_call": ("none", "", {}),
    "web_search_options": (),  # an empty object turns the search on
    "moderation": (),
    "reasoning.mode": ("standard",),
    "reasoning.context": ("auto",),
    "text.verbosity": ("medium",),
}
_EMPTY_VALUES: Sequence[object] = ("", [], {})
_TEXT_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}
_LEAST_TOP_P = 1e-9
_PROBLEM = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class Sampling(Struct, kw_only=True):
    """The fields of every request that generates. Those from `top_k` on are vLLM's additions."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] = []
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    def settings(self, limits: Limits, max_tokens: int | None, top_logprobs: int | None) -> Settings:
        """Returns them as the server's settings."""
        stop = [self.stop] * bool(self.stop) if isinstance(self.stop, str) else self.stop
        check_list_lengths(limits, len(stop), len(self.logit_bias), 0)
        return Settings(
            temperature=self.temperature,
            top_p=_LEAST_TOP_P if self.top_p == 0 else self.top_p,
            seed=None if self.seed is None else self.seed % (1 << 64),  # OpenAI's are signed
            stop=tuple(stop) or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            token_bias=self.logit_bias or None,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repeat_penalty=self.repetition_penalty,
            ignore_eos=self.ignore_eos,
            max_tokens=max_tokens,
            top_logprobs=top_logprobs,
        )


class Function(Struct, kw_only=True):
    """A tool's declaration."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _JsonSchemaFormat(Struct, kw_only=True):
    schema: Json
    strict: bool | None = None


class Conversing(Sampling, kw_only=True):
    """The fields that Chat Completions and Responses share. The second has a tool's fields one level higher."""

    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    def functions(self) -> list[Function]:
        """Returns the declared tools, which must all be functions."""
        check_count("tools", len(self.tools), "entries", MAX_TOOLS)
        for index, tool in enumerate(self.tools):
            if tool.get("type", "function") != "function":
                raise unsupported(f"tools[{index}].type", tool["type"])
            if "direct" not in convert(
                tool.get("allowed_callers") or ["direct"], list[str], f"tools[{index}].allowed_callers"
            ):
                raise unsupported(f"tools[{index}].allowed_callers", tool["allowed_callers"])
        return [convert(tool.get("function", tool), Function, f"tools[{i}]") for i, tool in enumerate(self.tools)]

    def form(
        self,
        settings: Settings,
        model: ChatModel,
        output_format: tuple[str, Json | None],
        effort: tuple[str, str | None],
    ) -> tuple[Settings, tuple[Tool, ...]]:
        """Adds the reply's form to `settings`, and returns the tools too. Each pair is a field's name and value."""
        choice, functions = self._choose(self.functions())
        schema, is_strict = _read_format(*output_format)
        if choice not in (None, "auto", "none"):
            is_strict = all(function.strict for function in functions if choice in ("required", function.name))
        options = {**_reasoning_options(model, *effort), **self.chat_template_kwargs}
        settings = replace(
            settings,
            tool_choice=choice,
            json_schema=schema,
            strict_schema=is_strict or None,
            single_tool_call=not self.parallel_tool_calls or None,
            omit_cut_tool_call=True,
            template_options=json_text.write(options) if options else None,
        )
        schemas = (json_text.write(own.parameters) if own.parameters else "" for own in functions)
        return settings, tuple(Tool(own.name, own.description or "", next(schemas)) for own in functions)

    def _choose(self, functions: list[Function]) -> tuple[str | None, list[Function]]:
        """Returns the server's `tool_choice`, and the tools that it chooses from."""
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice.get("allowed_tools", choice), _AllowedTools, "tool_choice")
            check_count("tool_choice.tools", len(allowed.tools), "entries", MAX_TOOLS)
            names = {_chosen_name(tool) for tool in allowed.tools}
            choice, functions = allowed.mode, [function for function in functions if function.name in names]
        if isinstance(choice, dict):
            return _chosen_name(choice), functions
        if choice not in (None, *TOOL_MODES):
            raise bad_value("tool_choice", f"must be auto, none, required or an object, not {quoted(choice)}")
        return choice, functions


class _AllowedTools(Struct):
    tools: list[Json]
    mode: str = "auto"


def defaults_for_replies(model: ChatModel) -> Settings:
    """Returns the defaults in which OpenAI's API differs from the gRPC one."""
    max_tokens = None if model.limits_replies else UNTIL_THE_CONTEXT_IS_FULL
    return Settings(max_tokens=max_tokens, separate_reasoning=True if model.reasoning else None)


def read_body(body: Json, kind: type[Value], path: str = "") -> Value:
    """Returns the fields of a request, or of its object at `path`.

    Null is unset, and a field that `kind` lacks is refused unless it changes nothing.
    """
    known: Collection[str] = getattr(kind, "__struct_fields__", ())
    for name, value in body.items():
        param = f"{path}.{name}" if path else name
        if name in known or param in _ANNOTATIONS or value is None or value in _UNUSED_VALUES.get(param, _EMPTY_VALUES):
            continue
        if path and param in _UNUSED_VALUES:
            raise unsupported(param, value)
        message = f"this server does not support the parameter {quoted(param)}"
        raise HttpError(400, "unsupported_parameter", message, param[:128])
    return convert({name: body[name] for name in known if body.get(name) is not None}, kind, path)


def read_query(query: Mapping[str, str], kind: type[Value]) -> Value:
    """Returns the parameters of a URL's query. Others than `kind`'s only ask for details, and are ignored."""
    return convert(dict(query), kind, is_text=True)


def convert(value: object, kind: type[Value], path: str = "", *, is_text: bool = False) -> Value:
    """Checks the types in parsed JSON, or raises an error that names the field. `path` is where `value` is."""
    try:
        return msgspec.convert(value, kind, str_keys=True, strict=not is_text)
    except msgspec.ValidationError as error:
        found = _PROBLEM.fullmatch(str(error))
        assert found is not None
        param = path + (found["path"] or "")
        if missing := _MISSING.fullmatch(found["problem"]):
            param = f"{param}.{missing[1]}".removeprefix(".")
            raise HttpError(400, "missing_required_parameter", f"{param} is required", param) from None
        param = param.removeprefix(".")
        code = "invalid_type" if ", got `" in found["problem"] else "invalid_value"
        raise HttpError(400, code, f"{param} is invalid: {found['problem']:.200}", param) from None


def text_of(content: Content | None, path: str) -> str:
    """Returns a message's text, with a line break between its parts. Any other kind of part is refused."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        checkpoint()
        if not (key := _TEXT_PARTS.get(str(part.get("type")))):
            raise unsupported(f"{path}[{index}].type", part.get("type"))
        texts.append(convert(part.get(key), str, f"{path}[{index}].{key}"))
    return "\n".join(texts)


def read_role(role: str, path: str, roles: Mapping[str, Role] = ROLES) -> Role:
    """Returns the server's role for one of OpenAI's."""
    if role not in roles:
        raise bad_value(f"{path}.role", f"must be one of {', '.join(roles)}, not {quoted(role)}")
    return roles[role]


def read_texts(given: str | list[Any], field: str, maximum: int) -> Sequence[str | list[int]]:
    """Reads a field that is a text, a list of token ids, or a list of either."""
    if not given:
        raise bad_value(field, "is empty")
    if isinstance(given, str) or isinstance(given[0], int):
        return [given if isinstance(given, str) else convert(given, list[int], field)]
    check_count(field, len(given), "entries", maximum)
    return convert(given, list[str] if isinstance(given[0], str) else list[list[int]], field)


def _chosen_name(choice: Json) -> str:
    if choice.get("type") != "function":
        raise unsupported("tool_choice.type", choice.get("type"))
    if (name := convert(choice.get("function", choice), Function, "tool_choice").name) in ("", *TOOL_MODES):
        raise bad_value("tool_choice", f"names {quoted(name)}, which no tool can be called")
    return name


def _read_format(field: str, given: Json | None) -> tuple[str | None, bool]:
    """Returns the JSON Schema of an output format, if it has one, and whether that is strict."""
    match (given or {}).get("type", None if given else "text"):
        case "text":
            return None, False
        case "json_object" if given and given.get("schema") is None:
            return '{"type": "object"}', False
        case "json_object" | "json_schema":  # llama-server and Fireworks take a schema with the first
            assert given is not None
            own = convert(given.get("json_schema", given), _JsonSchemaFormat, field)
            return json_text.write(own.schema), bool(own.strict)
        case other:
            raise unsupported(f"{field}.type", other)


def _reasoning_options(model: ChatModel, field: str, effort: str | None) -> Json:
    """Returns the template options that ask for an effort: the nearest level that it has, or else on or off."""
    if effort is None or (effort == "none" and not model.reasoning):
        return {}
    if effort not in EFFORTS:
        raise unsupported(field, effort)
    levels = [level for level in model.effort_levels if (level == "none") == (effort == "none")]
    if levels:  # of two that are as near, the higher
        wanted = EFFORTS.index(effort)
        return {"reasoning_effort": min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - wanted))}
    if "enable_thinking" in model.option_names:
        return {"enable_thinking": effort != "none"}
    raise HttpError(
        400, "unsupported_value", f"{field} is {effort}, but this model's template has no such setting", field
    )

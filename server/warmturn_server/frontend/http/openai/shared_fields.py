"""The parts of a request that OpenAI's routes share, with the fields that vLLM, llama-server and Ollama add."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from msgspec import Struct

from warmturn_server.errors import quoted
from warmturn_server.frontend.http import translation
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.fields import convert
from warmturn_server.frontend.http.openai import tools
from warmturn_server.generation.settings import Settings, check_list_lengths
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import Message, Part, Role, Tool
from warmturn_server.util.fair_pool import checkpoint

Content = str | list[dict[str, Any]]

ROLES = {"developer": Role.SYSTEM, "system": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_TEXT_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}
_REASONING_PARTS = "thinking", "reasoning", "redacted_thinking"
_LEAST_TOP_P = 1e-9
_ANY_OBJECT = '{"type": "object"}'


class _JsonSchemaFormat(Struct, kw_only=True):
    schema: Json | None = None
    strict: bool | None = None


class _StructuredOutputs(Struct):
    json: str | Json | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class Sampling(Struct, kw_only=True):
    """The fields of every request that generates."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] = []
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    # vLLM's
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] = []
    skip_special_tokens: bool = True
    priority: int | None = None
    cache_salt: str = ""
    structured_outputs: Json = {}
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    # llama-server's
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    cache_prompt: bool = True
    grammar: str | None = None
    json_schema: Json | None = None

    def settings(
        self, http: Exchange, max_tokens: int | None, top_logprobs: int | None, output_format: tuple[str, Json | None]
    ) -> Settings:
        """Returns them as the server's settings. `output_format` is the name and value of the route's own field."""
        stop = [self.stop] * bool(self.stop) if isinstance(self.stop, str) else self.stop
        check_list_lengths(http.backend.limits, len(stop), len(self.logit_bias), 0)
        if self.repeat_penalty is not None:
            http.field_names["repeat_penalty"] = "repeat_penalty"
        return replace(
            self._constraint(http, *output_format),
            temperature=self.temperature,
            top_p=_LEAST_TOP_P if self.top_p == 0 else self.top_p,
            seed=None if self.seed is None else self.seed % (1 << 64),  # OpenAI's are signed
            stop=tuple(stop) or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            token_bias=self.logit_bias or None,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repeat_penalty=self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty,
            repeat_window=None if self.repeat_last_n == -1 else self.repeat_last_n,
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens or None,
            stop_token_ids=tuple(self.stop_token_ids) or None,
            keep_special_tokens=not self.skip_special_tokens or None,
            priority=self.priority or None,
            max_tokens=translation.UNTIL_THE_CONTEXT_IS_FULL if max_tokens == -1 else max_tokens,
            top_logprobs=top_logprobs,
        )

    def cache_group(self) -> str:
        """Returns the group within its tenant whose cached prefixes the request may use. Most have the empty one."""
        if not self.cache_prompt:
            return secrets.token_hex(12)
        return self.cache_salt and hashlib.sha256(self.cache_salt.encode()).hexdigest()[:32]

    def _constraint(self, http: Exchange, format_field: str, output_format: Json | None) -> Settings:
        """Returns the one form that the reply must have, of the many fields that can give it."""
        own = http.fields.read(self.structured_outputs, _StructuredOutputs, "structured_outputs")
        schema, is_strict = _read_format(format_field, output_format)
        candidates: dict[str, tuple[str, Any]] = {
            format_field: ("json_schema", schema),
            "json_schema": ("json_schema", self.json_schema),
            "guided_json": ("json_schema", self.guided_json),
            "structured_outputs.json": ("json_schema", own.json),
            "structured_outputs.json_object": ("json_schema", _ANY_OBJECT if own.json_object else None),
            "guided_regex": ("regex", self.guided_regex),
            "structured_outputs.regex": ("regex", own.regex),
            "guided_choice": ("choices", self.guided_choice and tuple(self.guided_choice)),
            "structured_outputs.choice": ("choices", own.choice and tuple(own.choice)),
            "grammar": ("grammar", self.grammar),
            "guided_grammar": ("grammar", self.guided_grammar),
            "structured_outputs.grammar": ("grammar", own.grammar),
        }
        if not (given := [field for field, (_, value) in candidates.items() if value or value == {}]):
            return Settings()
        if len(given) > 1:
            raise bad_value(given[0], f"and {given[1]} are both set: give one of them")
        name, value = candidates[given[0]]
        http.field_names[name] = given[0]
        setting: dict[str, Any] = {name: json_text.write(value) if isinstance(value, dict) else value}
        return Settings(**setting, strict_schema=is_strict or None)


class Conversing(Protocol):
    """The fields that Chat Completions and Responses share."""

    tool_choice: str | Json | None
    parallel_tool_calls: bool
    chat_template_kwargs: Json


def with_form(
    http: Exchange,
    request: Conversing,
    settings: Settings,
    declared: list[tools.Declared],
    effort: tuple[str, str | None],
) -> tuple[Settings, tuple[Tool, ...]]:
    """Returns `settings` with the tool choice and the reasoning, and the tools. `effort` has its field's name."""
    (choice, declared), model = tools.choose(request.tool_choice, declared), http.generator.model
    if choice not in (None, "auto", "none"):
        is_strict = all(own.is_strict for own in declared if choice in ("required", own.tool.name))
        settings = replace(settings, strict_schema=is_strict or None)
    options = translation.effort_options(model, http.fields, *effort)
    options |= translation.template_options(model, http.fields, request.chat_template_kwargs)
    settings = replace(
        settings,
        tool_choice=choice,
        single_tool_call=not request.parallel_tool_calls or None,
        omit_cut_tool_call=True,
        template_options=json_text.write(options) if options else None,
    )
    return settings, tuple(own.tool for own in declared)


def with_content(message: Message, content: Content | None, path: str) -> Message:
    """Returns a message with these texts and images, and a line break between neighbouring texts."""
    if not isinstance(content, list):
        return replace(message, text=content) if content else message
    parts: list[Part] = []
    for index, part in enumerate(content):
        checkpoint()
        kind, where = part.get("type"), f"{path}[{index}]"
        if key := _TEXT_PARTS.get(str(kind)):
            parts.append(convert(part.get(key), str, f"{where}.{key}"))
        elif kind in ("image_url", "input_image"):
            url = part.get("image_url")
            parts.append(translation.image_at(url.get("url") if isinstance(url, dict) else url, f"{where}.image_url"))
        elif kind not in _REASONING_PARTS:
            raise unsupported(f"{where}.type", kind)
    return message.with_parts(parts, "\n") if parts else message


def text_of(content: Content | None, path: str) -> str:
    """Returns the text of content that may have no image."""
    if (message := with_content(Message(Role.USER, ""), content, path)).images:
        raise bad_value(message.images[0].place, "is an image, which only a user's message or a tool's result may have")
    return message.text


def reasoning_of(content: Content | None, path: str) -> str:
    """Returns the reasoning that other servers put among a reply's parts. What is encrypted is skipped."""
    texts = []
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if part.get("type") in _REASONING_PARTS:
            given = next(filter(None, map(part.get, ("thinking", "reasoning", "text", "content", "summary"))), "")
            where = f"{path}[{index}]"
            texts.append(given if isinstance(given, str) else text_of(convert(given, list[Json], where), where))
    return "\n".join(filter(None, texts))


def read_role(role: str, path: str, roles: Mapping[str, Role] = ROLES) -> Role:
    """Returns the server's role for one of OpenAI's."""
    if role not in roles:
        raise bad_value(f"{path}.role", f"must be one of {', '.join(roles)}, not {quoted(role)}")
    return roles[role]


def _read_format(field: str, given: Json | None) -> tuple[str | None, bool]:
    """Returns the JSON Schema of an output format, if it has one, and whether that is strict."""
    match (given or {}).get("type", None if given else "text"):
        case "text":
            return None, False
        case "json_object" | "json_schema":  # llama-server and Fireworks take a schema with the first
            assert given is not None
            own = convert(given.get("json_schema") or given, _JsonSchemaFormat, field)
            return (_ANY_OBJECT, False) if own.schema is None else (json_text.write(own.schema), bool(own.strict))
        case other:
            raise unsupported(f"{field}.type", other)

"""Reads the body of POST /v1/messages into the server's messages, tools and settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from warmturn_server.errors import quoted
from warmturn_server.frontend.http import translation
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.fields import FieldReader, convert
from warmturn_server.generation.limits import MAX_TOOLS, check_count
from warmturn_server.generation.settings import TOOL_MODES, ContextPolicy, Settings, check_list_lengths
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import Message, Part, Role, Tool
from warmturn_server.util.fair_pool import checkpoint

Content = str | list[Json]
Block = tuple[str, Json]  # with its path

# Claude Code starts its system prompt with this block, which differs in each request and would make each one cold.
_BILLING_PREFIX = "x-anthropic-billing-header:"
_HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search_tool"
_EFFORT_BY_BUDGET = {4096: "low", 16_384: "medium"}  # up to so many tokens
_LEAST_TOP_P = 1e-9


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str = ""
    content: Content | None = None
    is_error: bool | None = None


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    input_examples: list[Any] | None = None
    allowed_callers: list[str] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _ContextManagement(Struct):
    edits: list[Json] = []


class _Request(Struct, kw_only=True):
    model: str
    messages: list[_Turn]
    max_tokens: int | None = None
    system: Content = ""
    stream: bool = False
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Json] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: Json = {}
    context_management: _ContextManagement | None = None
    # Additions of this server, as in its other dialect.
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    chat_template_kwargs: Json = {}


@dataclass(frozen=True)
class MessagesRequest:
    """A request in the server's terms."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    settings: Settings
    stream: bool
    shows_thinking: bool

    @property
    def continued(self) -> Message | None:
        """The reply that the caller has begun, if the last message is one."""
        last = self.messages[-1] if self.messages else None
        return last if last and last.role is Role.ASSISTANT and not last.tool_calls else None


def read_request(http: Exchange, body: Json) -> MessagesRequest:
    """Validates and translates a body."""
    request, model = http.fields.read(body, _Request), http.generator.model
    output = http.fields.read(request.output_config, _OutputConfig, "output_config")
    check_list_lengths(http.backend.limits, len(request.stop_sequences), len(request.logit_bias), 0)
    model.check_can_fit(len(request.messages))
    tools, choice = dict(_read_tools(request.tools, http.fields)), request.tool_choice or _ToolChoice()
    if choice.type == "tool" and choice.name in ("", *TOOL_MODES):
        raise bad_value("tool_choice.name", f"must name a tool, not {quoted(choice.name)}")
    mode = {"any": "required", "tool": choice.name}.get(choice.type, choice.type)
    forced = [is_strict for tool, is_strict in tools.items() if mode in ("required", tool.name)]
    options = _thinking_options(http, request.thinking, output.effort)
    options |= translation.template_options(model, http.fields, request.chat_template_kwargs)
    settings = Settings(
        max_tokens=request.max_tokens,
        stop=tuple(request.stop_sequences) or None,
        temperature=request.temperature,
        top_p=_LEAST_TOP_P if request.top_p == 0 else request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        token_bias=request.logit_bias or None,
        json_schema=json_text.write(output.format.schema) if output.format else None,
        tool_choice=mode,
        strict_schema=bool(forced and all(forced)) or None,
        single_tool_call=choice.disable_parallel_tool_use or None,
        omit_cut_tool_call=True,
        template_options=json_text.write(options) if options else None,
        context_policy=_context_policy(request.context_management, http.fields),
    )
    messages = (*_system_messages(request.system, http.fields), *_read_turns(request.messages, http.fields))
    shows_thinking = not (request.thinking and request.thinking.display == "omitted")
    settings = translation.defaults_for_replies(model).overridden_by(settings)
    return MessagesRequest(messages, tuple(tools), settings, request.stream, shows_thinking)


def _thinking_options(http: Exchange, thinking: _Thinking | None, effort: str | None) -> Json:
    """Thinking is off unless it is asked for, where the template can turn it off. A budget is taken as an effort."""
    model = http.generator.model
    if not thinking and model.always_reasons:
        return translation.effort_options(model, http.fields, "output_config.effort", effort)
    if not thinking or thinking.type == "disabled":
        return translation.effort_options(model, http.fields, "thinking", "none") if thinking or model.reasoning else {}
    budget = thinking.budget_tokens or max(_EFFORT_BY_BUDGET)
    effort = effort or next((level for most, level in _EFFORT_BY_BUDGET.items() if budget <= most), "high")
    return translation.effort_options(model, http.fields, "thinking", effort)


def _context_policy(given: _ContextManagement | None, reader: FieldReader) -> ContextPolicy | None:
    policy = None
    for index, edit in enumerate(given.edits if given else ()):
        path, kind = f"context_management.edits[{index}]", str(edit.get("type"))
        if kind.startswith("clear_tool_uses"):
            policy = ContextPolicy.DROP_OLDEST
        elif kind.startswith("clear_thinking"):  # the template decides which reasoning a prompt keeps
            reader.ignore(path)
        else:
            raise unsupported(f"{path}.type", kind)
    return policy


def _read_tools(given: list[Json], reader: FieldReader) -> Iterator[tuple[Tool, bool]]:
    """Yields each tool, and whether it is strict."""
    check_count("tools", len(given), "entries", MAX_TOOLS)
    for index, item in enumerate(given):
        path, kind = f"tools[{index}]", str(item.get("type") or "custom")
        if kind.startswith(_HOSTED_TOOLS):  # the model is free not to use it
            reader.ignore(path)
            continue
        if kind != "custom":  # such as bash, whose schema only Claude knows
            raise unsupported(f"{path}.type", kind)
        tool = convert(item, _Tool, path)
        if "direct" not in (tool.allowed_callers or ["direct"]):
            raise unsupported(f"{path}.allowed_callers", tool.allowed_callers)
        examples = (f"Example input: {json_text.write(example)}" for example in tool.input_examples or ())
        description = "\n".join(filter(None, (tool.description, *examples)))
        yield Tool(tool.name, description, json_text.write(tool.input_schema)), bool(tool.strict)


def _system_messages(system: Content, reader: FieldReader) -> list[Message]:
    texts = []
    for path, block in _blocks(system, "system"):
        if (text := _text_of(path, block)).startswith(_BILLING_PREFIX) and "\n" not in text.strip():
            reader.ignore(path)
        elif text:
            texts.append(text)
    return [Message(Role.SYSTEM, "\n\n".join(texts))] if texts else []


def _read_turns(turns: list[_Turn], reader: FieldReader) -> Iterator[Message]:
    """Neighbours of one role are one turn."""
    for role, run in groupby(enumerate(turns), lambda pair: pair[1].role):
        blocks = [block for index, turn in run for block in _blocks(turn.content, f"messages[{index}].content")]
        yield from [_read_reply(blocks, reader)] if role == "assistant" else _read_question(Role(role), blocks)


def _read_question(role: Role, blocks: list[Block]) -> Iterator[Message]:
    """Yields a message for each tool result, and then one with all the rest."""
    parts = []
    for path, block in blocks:
        if block.get("type") == "tool_result":
            result = convert(block, _ToolResult, path)
            own = [_part_of(*part) for part in _blocks(result.content or "", f"{path}.content")]
            message = Message(Role.TOOL, "", tool_call_id=result.tool_use_id).with_parts(own, "\n")
            yield message.with_parts(["Error: ", *message.parts]) if result.is_error else message
        else:
            parts.append(_part_of(path, block))
    if parts:
        yield Message(role, "").with_parts(parts, "\n")


def _part_of(path: str, block: Json) -> Part:
    match block.get("type"), block.get("source"):
        case "image", {"type": "base64", "data": str(data)}:
            return translation.image_in_base64(data, f"{path}.source.data")
        case "image", source:
            return translation.image_at(source.get("url") if isinstance(source, dict) else None, f"{path}.source")
    return _text_of(path, block)


def _read_reply(blocks: list[Block], reader: FieldReader) -> Message:
    texts, thoughts, calls = [], [], []
    for path, block in blocks:
        match block.get("type"):
            case "text":
                texts.append(_text_of(path, block))
            case "thinking":
                thoughts.append(convert(block.get("thinking"), str, f"{path}.thinking"))
            case "tool_use":
                call = convert(block, _ToolUse, path)
                calls.append(translation.earlier_call(call.name, {} if call.input is None else call.input, call.id))
            case _:  # another server's encrypted thinking, or its hosted tools' calls and results
                reader.ignore(path)
    return Message(Role.ASSISTANT, "".join(texts), tuple(calls), reasoning="\n".join(filter(None, thoughts)))


def _blocks(content: Content, path: str) -> Iterator[Block]:
    for index, block in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
        checkpoint()
        yield f"{path}[{index}]", block


def _text_of(path: str, block: Json) -> str:
    """Returns the text of a block. A document or a search result gives its title and context too."""
    source = block.get("source")
    match block.get("type"), source:
        case "text", _:
            return convert(block.get("text"), str, f"{path}.text")
        case "tool_reference", _:
            return convert(block.get("tool_name"), str, f"{path}.tool_name")
        case ("document", {"type": "text", "data": content}) | ("document", {"type": "content", "content": content}):
            labels = block.get("title"), block.get("context")
        case "search_result", _:
            labels, content = (block.get("title"), source), block.get("content")
        case kind, _:
            raise unsupported(f"{path}.type", kind)
    parts = content if isinstance(content, str) else convert(content, list[Json], f"{path}.content")
    texts = [_text_of(*part) for part in _blocks(parts, f"{path}.content")]
    return "\n".join([*(label for label in labels if isinstance(label, str)), *texts])

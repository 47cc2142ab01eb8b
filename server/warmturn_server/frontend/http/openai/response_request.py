"""Reads the body of POST /v1/responses into a turn, and into the fields that its response reports back."""

import secrets
import time
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import Struct

from warmturn_server.frontend.http.errors import bad_value
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.openai import shared_fields, tools
from warmturn_server.generation.limits import check_labels
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.models.files import Json
from warmturn_server.sessions.session import TurnRequest
from warmturn_server.text import json_text

_CALLERS_JSON = "tools", "tool_choice", "text"  # the echoed fields that can hold any JSON
_ECHOED_AS_GIVEN = (
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "top_logprobs",
    "truncation",
)


class _Conversation(Struct):
    id: str


class _Text(Struct):
    format: Json | None = None


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # its older name


class _Request(shared_fields.Sampling, kw_only=True):
    model: str
    tools: list[Json] = []  # noqa: RUF012  (msgspec copies it)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}  # noqa: RUF012
    input: str | list[Json] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _Conversation | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None  # limits only hosted tools
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0
    metadata: dict[str, str] = {}  # noqa: RUF012
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class Handling(Struct):
    """The echoed fields that decide what the server does with a response."""

    created_at: int
    model: str
    store: bool
    background: bool
    previous_response_id: str | None
    conversation: _Conversation | None
    reasoning: _Reasoning


@dataclass(frozen=True)
class ResponseRequest:
    """A valid request for a response."""

    turn: TurnRequest  # its `reply_id` is also its request id, and its `note` the response's fixed fields, as JSON
    items: list[Json]  # which become the turn's messages, once their references are looked up
    handling: Handling
    stream: bool
    cache_group: str


def read_request(http: Exchange, body: Json, *, needs_model: bool = True) -> ResponseRequest:
    """Validates and translates a body."""
    body["model"] = body.get("model") if needs_model else ""
    request, model = http.fields.read(body, _Request), http.generator.model
    if request.conversation and request.previous_response_id:
        raise bad_value("previous_response_id", "and conversation are both set: give one of them")
    if request.background and not request.store:
        raise bad_value("background", "needs store to be true")
    for name, kind in (("text", _Text), ("reasoning", _Reasoning)):
        http.fields.read(body.get(name) or {}, kind, name)
    given = request.input
    if isinstance(given, str):
        given = [{"role": "user", "content": given}] if given else []
    model.check_can_fit(len(given))
    has_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    top_logprobs, (declared, echoed_tools) = (
        request.top_logprobs if has_logprobs else None,
        tools.read_tools(request.tools, http.fields),
    )
    settings = request.settings(http, request.max_output_tokens, top_logprobs, ("text.format", request.text.format))
    effort = "reasoning.effort", request.reasoning.effort
    settings, offered = shared_fields.with_form(http, request, settings, declared, effort)
    if request.truncation == "auto":
        settings = settings.overridden_by(Settings(context_policy=ContextPolicy.DROP_OLDEST))
    echo = _echo(request, model.defaults.overridden_by(settings), http.generator.name) | {"tools": echoed_tools}
    for name in _CALLERS_JSON:  # parts of them reach no other check
        json_text.read_object(name, json_text.write({name: echo[name]}))
    turn = TurnRequest(
        (),
        settings,
        offered,
        instructions=request.instructions or "",
        reply_id=secrets.token_hex(8),
        note=msgspec.json.encode(echo).decode(),
        model=http.backend.models.recorded(http.backend.models.from_http(http.model_name)),
    )
    return ResponseRequest(turn, given, msgspec.convert(echo, Handling), request.stream, request.cache_group())


def handling_in(note: str) -> Handling:
    """Reads a turn's note."""
    return msgspec.json.decode(note, type=Handling)


def _echo(request: _Request, settings: Settings, model: str) -> Json:
    conversation = request.conversation.id if isinstance(request.conversation, _Conversation) else request.conversation
    output_format = request.text.format or {"type": "text"}
    if output_format.get("type") == "json_schema":
        output_format = {"name": "response", "description": None, "strict": False, "schema": {}, **output_format}
    return {
        **{name: getattr(request, name) for name in _ECHOED_AS_GIVEN},
        **({"user": request.user} if request.user else {}),
        "created_at": int(time.time()),
        "model": model,
        "conversation": {"id": conversation} if conversation else None,
        "metadata": check_labels(request.metadata),
        "tool_choice": request.tool_choice or "auto",
        "text": {"format": output_format, "verbosity": "medium"},
        "reasoning": {
            "effort": request.reasoning.effort,
            "summary": request.reasoning.summary or request.reasoning.generate_summary,
        },
        "temperature": settings.temperature,
        "top_p": request.top_p if request.top_p is not None else settings.top_p or 1.0,
        "presence_penalty": settings.presence_penalty or 0.0,
        "frequency_penalty": settings.frequency_penalty or 0.0,
        "service_tier": "default",
    }

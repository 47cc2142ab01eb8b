"""Converts between protobuf messages and the server's own values. The `read_` functions also validate."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from datetime import timedelta
from itertools import starmap
from typing import Any, TypeVar

from google.protobuf import duration_pb2

from warmturn.v1 import generation_pb2, session_service_pb2
from warmturn_server.engine.sampling import Logprobs
from warmturn_server.errors import invalid, quoted
from warmturn_server.generation import image_files
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Event, Finish, FinishReason, Send, Token
from warmturn_server.generation.limits import (
    MAX_ID_LENGTH,
    MAX_TOOLS,
    Limits,
    check_count,
    check_labels,
    check_metadata,
    check_session_id,
    check_ttl,
)
from warmturn_server.generation.registry import Models
from warmturn_server.generation.settings import SETTING_NAMES, ContextPolicy, Settings, check_list_lengths
from warmturn_server.kv_cache.lookup import CacheMiss
from warmturn_server.sessions.manager import Update
from warmturn_server.sessions.session import RunningTurn, Session
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text.messages import CallDelta, Image, Message, MessageInfo, Part, Role, Tool, ToolCall
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import SMALL_BYTES, off_loop_if_large

Response = TypeVar("Response")
Write = Callable[[Response], Awaitable[None]]

_ROLES = {generation_pb2.Role.Value(f"ROLE_{role.name}"): role for role in Role}
_POLICIES = {
    generation_pb2.CONTEXT_POLICY_UNSPECIFIED: ContextPolicy.REFUSE,
    generation_pb2.CONTEXT_POLICY_REFUSE: ContextPolicy.REFUSE,
    generation_pb2.CONTEXT_POLICY_DROP_OLDEST: ContextPolicy.DROP_OLDEST,
}
_FINISH_REASONS = {
    reason.value: generation_pb2.FinishReason.Value(f"FINISH_REASON_{reason.name}") for reason in FinishReason
}
_MANY = 10_000


def read_key(tenant: str, session_id: str, *, required: bool = True) -> SessionKey:
    """Returns the key of a tenant's session. The id may be empty unless it is `required`."""
    if not session_id and required:
        raise invalid("session_id", "is required")
    if session_id:
        check_session_id("session_id", session_id)
    return SessionKey(tenant, session_id)


def read_ttl(ttl: duration_pb2.Duration) -> float:
    """Returns a ttl in seconds."""
    return check_ttl(ttl.seconds + ttl.nanos / 1e9)


def read_request_id(request_id: str) -> str:
    """Returns a request id, once its length is checked."""
    if len(request_id) > MAX_ID_LENGTH:
        raise invalid("request_id", f"has {len(request_id)} characters, and the limit is {MAX_ID_LENGTH}")
    return request_id


async def read_messages(
    messages: Collection[generation_pb2.Message], models: Models, *, in_session: bool = True
) -> tuple[Message, ...]:
    """Reads a request's messages. `in_session` refuses system messages."""
    if len(messages) > _MANY:  # a request can hold a million empty ones
        models.check_can_fit(len(messages))
    is_short = len(messages) < 256 and sum(len(own.tool_calls) + 256 * len(own.parts) for own in messages) < 256
    read = await off_loop_if_large(0 if is_short else SMALL_BYTES + 1, _read_messages, messages, in_session)
    return await image_files.inspected(read)


def _read_messages(messages: Collection[generation_pb2.Message], in_session: bool) -> tuple[Message, ...]:
    result = []
    for index, message in enumerate(messages):
        checkpoint()
        if message.role not in _ROLES:
            raise invalid(f"messages[{index}].role", "must be set to a known role, such as ROLE_USER")
        if in_session and message.role == generation_pb2.ROLE_SYSTEM:
            raise invalid(f"messages[{index}].role", "cannot be ROLE_SYSTEM: set the session's system_prompt instead")
        check_count(f"messages[{index}].tool_calls", len(message.tool_calls), "entries", _MANY)
        calls = tuple(ToolCall(call.name, call.arguments, call.id) for call in message.tool_calls)
        parts = _ROLES[message.role], message.text, calls, message.tool_call_id, message.reasoning
        own = Message(*parts, metadata=check_metadata(message.metadata, f"messages[{index}].metadata"))
        result.append(_with_parts(own, message.parts, f"messages[{index}].parts") if message.parts else own)
    return tuple(result)


def _with_parts(message: Message, given: Collection[generation_pb2.Part], field: str) -> Message:
    check_count(field, len(given), "entries", _MANY)
    parts: list[Part] = []
    for index, part in enumerate(given):
        if not (kind := part.WhichOneof("content")):
            raise invalid(f"{field}[{index}]", "must have a text or an image")
        parts.append(part.text if kind == "text" else Image(data=part.image, place=f"{field}[{index}].image"))
    if message.text not in ("", (whole := message.with_parts(parts)).text):
        raise invalid(field, "and text are both set, and differ: give one of them")
    return whole


def read_tools(tools: Collection[generation_pb2.Tool]) -> tuple[Tool, ...]:
    """Reads a request's tool declarations."""
    check_count("tools", len(tools), "entries", MAX_TOOLS)
    return tuple(Tool(tool.name, tool.description, tool.parameters) for tool in tools)


def read_settings(settings: generation_pb2.Settings, limits: Limits) -> Settings:
    """Reads the settings that a request sets, and leaves the others None."""
    check_list_lengths(limits, len(settings.stop), len(settings.token_bias), len(settings.choices))
    given: dict[str, Any] = {field.name: value for field, value in settings.ListFields()}
    for name, container in (("stop", tuple), ("choices", tuple), ("stop_token_ids", tuple), ("token_bias", dict)):
        if name in given:
            given[name] = container(given[name])
    if "context_policy" in given:
        if settings.context_policy not in _POLICIES:
            raise invalid("settings.context_policy", f"is {settings.context_policy}, which this server does not know")
        given["context_policy"] = _POLICIES[settings.context_policy]
    return Settings(**given)


def read_update(request: session_service_pb2.UpdateSessionRequest, limits: Limits) -> Update:
    """Reads the changes that the update mask names. An empty mask means the fields that are set."""
    check_count("update_mask", len(request.update_mask.paths), "paths", _MANY)
    paths = set(request.update_mask.paths)
    if not paths:
        paths = {f"settings.{field.name}" for field, _ in request.settings.ListFields()}
        paths |= {field.name for field, _ in request.ListFields()} & {
            "system_prompt",
            "tools",
            "ttl",
            "labels",
            "model",
        }
    if not paths:
        raise invalid(
            "update_mask",
            "is empty, and no settings, tools, ttl, labels, model or system_prompt are set: nothing to update",
        )
    labels = check_labels(request.labels)
    label_paths = {path: path.removeprefix("labels.") for path in paths if path.startswith("labels.")}
    replaces_labels = "labels" in paths or ("*" in paths and bool(labels))
    known = {
        "*",
        "system_prompt",
        "tools",
        "ttl",
        "labels",
        "model",
        *label_paths,
        "settings",
        *(f"settings.{name}" for name in SETTING_NAMES),
    }
    if unknown := paths - known:
        hint = "use system_prompt, tools, ttl, labels, labels.<key>, model, settings, settings.<field> or *"
        raise invalid("update_mask", f"has {quoted(min(unknown))}; {hint}")
    return Update(
        read_settings(request.settings, limits),
        [name for name in SETTING_NAMES if paths & {"*", "settings", f"settings.{name}"}],
        request.system_prompt if paths & {"*", "system_prompt"} else None,
        read_tools(request.tools) if paths & {"*", "tools"} else None,
        read_ttl(request.ttl) if "ttl" in paths or ("*" in paths and request.HasField("ttl")) else None,
        request.keep_history,
        labels if replaces_labels else {key: labels.get(key) for key in label_paths.values()},
        replaces_labels,
        request.model if "model" in paths or ("*" in paths and request.model) else None,
    )


def write_settings(settings: Settings) -> generation_pb2.Settings:
    """Returns the settings that are set, as protobuf."""
    policy = settings.context_policy
    fields: dict[str, Any] = {**settings.given(), "context_policy": policy and f"CONTEXT_POLICY_{policy.name}"}
    return generation_pb2.Settings(**fields)


def write_message(message: Message) -> generation_pb2.Message:
    """Returns a message as protobuf."""
    return generation_pb2.Message(
        role=generation_pb2.Role.Value(f"ROLE_{message.role.name}"),
        text=message.text,
        tool_calls=map(_write_call, message.tool_calls),
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning,
        metadata=message.metadata,
        parts=map(_write_part, message.parts if message.images else ()),
    )


def _write_part(part: Part) -> generation_pb2.Part:
    return generation_pb2.Part(text=part) if isinstance(part, str) else generation_pb2.Part(image=part.data)


def _write_call(call: ToolCall) -> generation_pb2.ToolCall:
    return generation_pb2.ToolCall(id=call.id, name=call.name, arguments=call.arguments)


def write_message_info(info: MessageInfo) -> session_service_pb2.MessageInfo:
    """Returns what is known about a stored message as protobuf."""
    result = session_service_pb2.MessageInfo(
        id=info.id, finish_reason=_FINISH_REASONS.get(info.finish_reason, generation_pb2.FINISH_REASON_UNSPECIFIED)
    )
    if info.created_ms:
        result.create_time.FromMilliseconds(info.created_ms)
    if info.usage:
        usage = result.usage
        usage.prompt_token_count, usage.cached_token_count, usage.generated_token_count = info.usage
    return result


def write_logprobs(
    ids: Sequence[int], logprobs: Sequence[Logprobs], model: ChatModel | None
) -> list[generation_pb2.TokenLogprobs]:
    """Returns the log-probabilities of each token as protobuf, with the tokens' text unless the model is gone."""

    def candidate(token_id: int, logprob: float) -> generation_pb2.Candidate:
        text = model.tokenizer.spell(token_id).decode(errors="replace") if model else ""
        return generation_pb2.Candidate(id=token_id, text=text, logprob=logprob)

    return [
        generation_pb2.TokenLogprobs(chosen=candidate(token_id, step.chosen), top=starmap(candidate, step.top))
        for token_id, step in zip(ids, logprobs, strict=False)
    ]


def event_sender(
    response: Callable[..., Response], write: Write[Response], model: Callable[[], Awaitable[ChatModel | None]]
) -> Send:
    """Returns a function that writes each event as a `response`, such as `GenerateResponse`.

    It asks for the `model` once, and only if there are log-probabilities to spell.
    """
    found: list[ChatModel | None] = []

    async def send_with_logprobs(event: Token) -> None:
        found.extend([] if found else [await model()])
        logprobs = write_logprobs(event.ids, event.logprobs, found[0])
        await write(response(token=generation_pb2.Token(text=event.text, ids=event.ids, logprobs=logprobs)))

    def send(event: Event) -> Awaitable[None]:
        if isinstance(event, Token) and event.logprobs:
            return send_with_logprobs(event)
        if isinstance(event, Token):
            return write(response(token=generation_pb2.Token(text=event.text, ids=event.ids)))
        if isinstance(event, CallDelta):
            head = {"id": event.begins.id, "name": event.begins.name} if event.begins else {}
            return write(response(tool_call_delta={**head, "arguments": event.arguments}))
        if isinstance(event, ToolCall):
            return write(response(tool_call=_write_call(event)))
        return write(response(reasoning={"text": event.text}))

    return send


def write_session(session: Session, default_model: str, turn: RunningTurn | None = None) -> session_service_pb2.Session:
    """Returns a session as protobuf, without its messages."""
    setup, state = session.setup, session.state
    result = session_service_pb2.Session(
        id=session.key.id,
        etag=session.etag,
        system_prompt=setup.system_prompt,
        settings=write_settings(setup.settings),
        message_count=session.message_count,
        routing_key=state.routing_key,
        raw=setup.raw,
        tools=[
            generation_pb2.Tool(name=own.name, description=own.description, parameters=own.parameters)
            for own in setup.tools
        ],
        labels=setup.labels,
        preview=state.preview,
        model=setup.model or default_model,
    )
    if turn:
        request, shown = turn.request, result.running_turn
        shown.request_id, shown.continue_reply = turn.request_id, request.continue_reply
        shown.keep_message_count = (
            session.message_count if request.keep_message_count is None else request.keep_message_count
        )
        shown.messages.extend(write_message(message.without_image_data()) for message in request.messages)
    result.create_time.FromDatetime(state.created_at)
    result.update_time.FromDatetime(state.updated_at)
    if setup.ttl_seconds:
        result.ttl.FromTimedelta(ttl := timedelta(seconds=setup.ttl_seconds))
        result.expire_time.FromDatetime(state.updated_at + ttl)
    return result


def write_miss(miss: CacheMiss | None) -> generation_pb2.CacheMiss.ValueType:
    """Returns the protobuf value of a cache miss."""
    return generation_pb2.CacheMiss.Value(f"CACHE_MISS_{miss.name if miss else 'UNSPECIFIED'}")


def write_finish(finish: Finish) -> generation_pb2.Finish:
    """Returns a reply's last event as protobuf."""
    result = generation_pb2.Finish(
        reason=_FINISH_REASONS[finish.reason],
        usage=generation_pb2.Usage(
            prompt_token_count=finish.prompt_token_count,
            cached_token_count=finish.cached_token_count,
            generated_token_count=finish.generated_token_count,
        ),
        seed=finish.seed,
        etag=finish.etag,
        replayed=finish.replayed,
        omitted_message_count=finish.omitted_message_count,
        cache_source=generation_pb2.CacheSource.Value(f"CACHE_SOURCE_{finish.cache_source.name}"),
        cache_miss=write_miss(finish.cache_miss),
        unenforced_keywords=finish.unenforced_keywords,
        cut_tool_call=finish.cut_tool_call,
        stop_string=finish.stop_string,
        model=finish.model,
        omitted_result_count=finish.omitted_result_count,
    )
    result.timings.queue.FromTimedelta(timedelta(seconds=finish.queue_seconds))
    result.timings.prefill.FromTimedelta(timedelta(seconds=finish.prefill_seconds))
    result.timings.decode.FromTimedelta(timedelta(seconds=finish.decode_seconds))
    return result

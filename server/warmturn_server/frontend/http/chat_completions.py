"""POST /v1/chat/completions."""

import asyncio
from collections import Counter
from functools import partial

import msgspec
from msgspec import Struct

from warmturn_server.frontend.backend import Backend
from warmturn_server.frontend.http import choices, fields
from warmturn_server.frontend.http.choices import Choices, NumChoices, StreamOptions
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Answer, Event, Finish, FinishReason, Token, discard
from warmturn_server.generation.settings import Settings
from warmturn_server.models.files import Json
from warmturn_server.text.messages import Message, Role, Tool, ToolCall
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop_if_large

_ROLES = {**fields.ROLES, "tool": Role.TOOL}


class _Request(fields.Conversing, kw_only=True):
    model: str
    messages: list[Json]
    n: NumChoices = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: Json | None = None
    reasoning_effort: str | None = None
    stream_options: StreamOptions | None = None


class _Invocation(Struct):
    name: str
    arguments: str | None = None


class _ToolCall(Struct):
    id: str | None = None
    type: str | None = None
    function: _Invocation | None = None


class _Message(Struct):
    role: str
    content: fields.Content | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # other servers' name for it


async def create(http: Exchange) -> None:
    """Answers a conversation that is not stored."""
    generator, model = http.backend.generator, http.backend.model.chat
    request, messages, settings, tools = await http.read(partial(_read, http.backend))
    prompt = await generator.chat_prompt(messages, tools, settings)
    runner = Choices(http, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
    chunks, num_reasoning_tokens = _Chunks(http, runner.head, request.n), 0

    async def choice(index: int) -> tuple[Finish, msgspec.Raw]:
        nonlocal num_reasoning_tokens
        send = partial(chunks.send, index) if request.stream else discard
        answer = await generator.stream(runner.cache(), prompt, choices.for_choice(settings, index), tools, send)
        num_reasoning_tokens += sum(bool(step.reasoning) for step in answer.steps)
        if request.stream:
            await chunks.finish(index, answer.finish)
            return answer.finish, msgspec.Raw()
        size = answer.message.size + choices.logprobs_size(answer.logprobs)
        return answer.finish, await off_loop_if_large(size, _encode_choice, index, answer, request.logprobs, model)

    finishes, encoded = zip(*await runner.run(request.n, choice), strict=True)
    usage = choices.usage_of(len(prompt.token_ids), [finishes], num_reasoning_tokens)
    if request.stream:
        await runner.end_stream(request.stream_options, usage)
    else:
        await runner.send(encoded, usage)


class _Chunks:
    """Streams a request's choices."""

    def __init__(self, http: Exchange, head: Json, count: int) -> None:
        self._http, self._head = http, head
        self._unopened, self._opening = range(count), asyncio.Lock()
        self._num_calls = Counter[int]()  # by choice

    async def send(self, index: int, event: Event) -> None:
        chunk = partial(self._chunk, index)
        if isinstance(event, Token):
            logprobs = event.logprobs and choices.write_logprobs(
                event.ids, event.logprobs, self._http.backend.model.chat
            )
            chunks = [chunk({"content": event.text}, logprobs or None)] if event.text or logprobs else []
        elif isinstance(event, ToolCall):
            chunks = [chunk({"tool_calls": [{"index": self._num_calls[index], **_write_call(event)}]})]
            self._num_calls[index] += 1
        else:
            chunks = [chunk({"reasoning_content": event.text})]
        await self._write(*chunks)

    async def finish(self, index: int, finish: Finish) -> None:
        await self._write(self._chunk(index, {}, finish_reason=_finish_reason(finish)))

    async def _write(self, *chunks: Json) -> None:
        # Any choice may have the first token, but OpenAI's SDK fails unless they all first appear in order.
        async with self._opening:
            if self._unopened:
                role = {"role": "assistant", "content": ""}
                await self._http.send_events(*(self._chunk(index, role) for index in self._unopened))
                self._unopened = range(0)
        await self._http.send_events(*chunks)

    def _chunk(
        self, index: int, delta: Json, logprobs: list[Json] | None = None, finish_reason: str | None = None
    ) -> Json:
        shown = logprobs and {"content": logprobs, "refusal": None}
        choice = {"index": index, "delta": delta, "logprobs": shown, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}


def _read(backend: Backend, body: Json) -> tuple[_Request, tuple[Message, ...], Settings, tuple[Tool, ...]]:
    request, model = fields.read_body(body, _Request), backend.model.chat
    model.check_can_fit(len(request.messages))
    messages = tuple(_read_message(given, f"messages[{index}]") for index, given in enumerate(request.messages))
    if request.top_logprobs and not request.logprobs:
        raise bad_value("top_logprobs", "needs logprobs to be true")
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    settings, tools = request.form(
        request.settings(backend.generator.limits, max_tokens, request.top_logprobs if request.logprobs else None),
        model,
        ("response_format", request.response_format),
        ("reasoning_effort", request.reasoning_effort),
    )
    request.messages = []  # they may take megabytes
    return request, messages, fields.defaults_for_replies(model).overridden_by(settings), tools


def _read_message(given: Json, path: str) -> Message:
    checkpoint()
    for name in ("audio", "function_call"):
        if given.get(name):
            raise unsupported(f"{path}.{name}", given[name])
    message, calls = fields.convert(given, _Message, path), []
    for index, call in enumerate(message.tool_calls or ()):
        if not call.function:
            raise unsupported(f"{path}.tool_calls[{index}].type", call.type)
        calls.append(ToolCall(call.function.name, call.function.arguments or "", call.id or ""))
    return Message(
        fields.read_role(message.role, path, _ROLES),
        fields.text_of(message.content, f"{path}.content") or message.refusal or "",
        tuple(calls),
        message.tool_call_id or "",
        message.reasoning_content or message.reasoning or "",
    )


def _encode_choice(index: int, answer: Answer, has_logprobs: bool, model: ChatModel) -> msgspec.Raw:
    reply = answer.message
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None, "annotations": []}
    if reply.tool_calls:
        message |= {"content": reply.text or None, "tool_calls": list(map(_write_call, reply.tool_calls))}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    logprobs = {"content": choices.write_logprobs(answer.ids, answer.logprobs, model), "refusal": None}
    choice = {"index": index, "message": message, "logprobs": logprobs if has_logprobs else None}
    return msgspec.Raw(msgspec.json.encode({**choice, "finish_reason": _finish_reason(answer.finish)}))


def _write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(finish: Finish) -> str:
    if finish.reason in choices.CUT_SHORT:
        return "length"
    return "tool_calls" if finish.reason is FinishReason.TOOL_CALLS else "stop"


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/chat/completions", "CreateChatCompletion", create, field_names={"json_schema": "response_format"}
    )
]

"""POST /v1/chat/completions."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from warmturn_server.frontend.http import fields, translation
from warmturn_server.frontend.http.errors import bad_value, unsupported
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import choices, prompts, shared_fields, tools
from warmturn_server.frontend.http.openai.choices import Choices
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Answer, Event, Finish, FinishReason, Token, discard
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.settings import Settings
from warmturn_server.generation.truncation import FittedPrompt
from warmturn_server.models.files import Json
from warmturn_server.text.messages import CallDelta, Conversation, Message, Role, Tool, ToolCall, images_of
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop_if_large

_ROLES = {**shared_fields.ROLES, "tool": Role.TOOL, "function": Role.TOOL}


class _Prediction(Struct):
    content: str | list[Json] = ""

    @property
    def text(self) -> str:
        return (
            self.content
            if isinstance(self.content, str)
            else "".join(str(part.get("text", "")) for part in self.content)
        )


class _Request(prompts.Completing, kw_only=True):
    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] = []  # noqa: RUF012  (msgspec copies it)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    functions: list[Json] = []  # noqa: RUF012  (the older form of `tools`)
    function_call: str | Json | None = None
    reasoning_effort: str | None = None
    prediction: _Prediction | None = None
    # Other servers'
    reasoning: Json = {}  # noqa: RUF012
    think: bool | str | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None


class _Invocation(Struct):
    name: str | None = None
    arguments: Any = ""
    input: str = ""  # of a custom tool


class _ToolCall(Struct):
    id: str | None = None
    type: str | None = None
    function: _Invocation | None = None
    custom: _Invocation | None = None


class _Message(Struct):
    role: str
    content: shared_fields.Content | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Invocation | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # other servers' name for it


@dataclass(frozen=True)
class Chat:
    """A request in the server's terms, and its other `fields`."""

    fields: _Request
    messages: tuple[Message, ...]
    settings: Settings
    tools: tuple[Tool, ...]

    @property
    def continued(self) -> Message | None:
        """The reply that the caller has begun. A last message of the assistant is one, unless the request says not."""
        given, last = self.fields, self.messages[-1] if self.messages else None
        is_begun = last and last.role is Role.ASSISTANT and not last.tool_calls and given.add_generation_prompt is None
        return last if given.continue_final_message or (given.continue_final_message is None and is_begun) else None

    @property
    def opens_reply(self) -> bool:
        """Whether the prompt ends where the assistant writes."""
        return bool(self.continued) or self.fields.add_generation_prompt is not False

    async def conversation(self, generator: Generator) -> Conversation:
        """Validates it, and returns what its prompt is rendered from."""
        arguments = self.messages, self.tools, self.settings
        return await generator.conversation(*arguments, continues_reply=bool(self.continued))


async def create(http: Exchange) -> None:
    """Answers a conversation that is not stored."""
    chat, generator, model = await http.read(partial(read, http)), http.generator, http.generator.model
    request, prompt = chat.fields, await _prompt(http, chat)
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    runner, more = Choices(http, "chatcmpl", kind, request.cache_group()), dict[str, object]()
    chunks, num_reasoning_tokens = _Chunks(http, runner.head, request), 0
    if request.stream:
        http.keep_alive()
    if request.prompt_logprobs is not None:
        more["prompt_logprobs"] = await prompts.prompt_logprobs(http, runner, prompt.token_ids, request.prompt_logprobs)

    async def choice(index: int) -> tuple[Finish, msgspec.Raw]:
        nonlocal num_reasoning_tokens
        send, settings = (
            partial(chunks.send, index) if request.stream else discard,
            choices.for_choice(chat.settings, index),
        )
        answer = await generator.stream(runner.cache(), prompt, settings, chat.tools, send, continued=chat.continued)
        num_reasoning_tokens += sum(bool(step.reasoning) for step in answer.steps)
        if request.stream:
            await chunks.finish(index, answer.finish)
            return answer.finish, msgspec.Raw()
        size = answer.message.size + choices.logprobs_size(answer.logprobs)
        return answer.finish, await off_loop_if_large(size, _encode_choice, index, answer, request, model)

    finishes, encoded = zip(*await runner.run(request.n, choice), strict=True)
    usage = choices.usage_of(len(prompt.token_ids), [finishes], num_reasoning_tokens)
    if request.stream:
        await runner.end_stream(request.stream_options, usage)
    else:
        await runner.send(encoded, usage, **more)


async def _prompt(http: Exchange, chat: Chat) -> FittedPrompt:
    generator, request = http.generator, chat.fields
    conversation = await chat.conversation(generator)
    is_plain = chat.opens_reply and not (request.add_special_tokens or request.truncate_prompt_tokens)
    if images_of(chat.messages) and not (is_plain and request.prompt_logprobs is None):
        names = "add_special_tokens, truncate_prompt_tokens, prompt_logprobs or add_generation_prompt=false"
        raise bad_value("messages", f"has an image, which cannot be combined with {names}")
    if is_plain:
        return await generator.prompt(conversation, chat.settings)
    start = generator.model.tokenizer.start_ids * bool(request.add_special_tokens)
    parts = generator.token_ids(conversation, for_reply=chat.opens_reply)
    return FittedPrompt(await request.cut(http, start, parts, chat.settings.max_tokens))


class _Chunks:
    """Streams a request's choices."""

    def __init__(self, http: Exchange, head: Json, request: _Request) -> None:
        self._http, self._head, self._request = http, head, request
        self._unopened, self._opening = range(request.n), asyncio.Lock()
        self._calls: defaultdict[int, list[str]] = defaultdict(list)  # the ids of each choice's
        self._num_sent = Counter[int]()  # of the arguments of each choice's latest call, in characters

    async def send(self, index: int, event: Event) -> None:
        chunk = partial(self._chunk, index)
        if isinstance(event, Token):
            logprobs = event.logprobs and choices.write_logprobs(event.ids, event.logprobs, self._http.generator.model)
            chunks = [chunk({"content": event.text}, logprobs or None)] if event.text or logprobs else []
        elif isinstance(event, CallDelta):
            chunks = [chunk(self._call_delta(index, event))]
        elif isinstance(event, ToolCall):
            is_begun = self._calls[index][-1:] == [event.id]
            rest = (
                CallDelta(event.arguments[self._num_sent[index] :]) if is_begun else CallDelta(event.arguments, event)
            )
            chunks = [chunk(self._call_delta(index, rest))]
        else:
            chunks = [chunk({"reasoning_content": event.text})]
        await self._write(*chunks)

    async def finish(self, index: int, finish: Finish) -> None:
        await self._write(self._chunk(index, {}, finish_reason=_finish_reason(finish, self._request)))

    def _call_delta(self, index: int, delta: CallDelta) -> Json:
        written: Json = {"function": {"arguments": delta.arguments}}
        if delta.begins:
            self._calls[index].append(delta.begins.id)
            written, self._num_sent[index] = _write_call(replace(delta.begins, arguments=delta.arguments)), 0
        self._num_sent[index] += len(delta.arguments)
        if self._request.functions:
            return {"function_call": written["function"]}
        return {"tool_calls": [{"index": len(self._calls[index]) - 1, **written}]}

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


def read(http: Exchange, body: Json) -> Chat:
    """Validates and translates a body."""
    request, model = http.fields.read(body, _Request), http.generator.model
    request.check()
    model.check_can_fit(len(request.messages))
    messages = tuple(_read_message(given, f"messages[{index}]") for index, given in enumerate(request.messages))
    if request.top_logprobs and not request.logprobs:
        raise bad_value("top_logprobs", "needs logprobs to be true")
    for first, second in (("continue_final_message", "add_generation_prompt"), ("functions", "tools")):
        if getattr(request, first) and getattr(request, second):
            raise bad_value(first, f"and {second} are both set: give one of them")
    if request.functions:
        chosen = {"type": "function", **call} if isinstance(call := request.function_call, dict) else call
        request.tool_choice, request.parallel_tool_calls = chosen, False
    declared = tools.read_functions(request.functions or request.tools, "functions" if request.functions else "tools")
    limits = request.max_completion_tokens, request.max_tokens, request.n_predict
    settings = request.settings(
        http,
        next((own for own in limits if own is not None), None),
        request.top_logprobs if request.logprobs else None,
        ("response_format", request.response_format),
    )
    settings, offered = shared_fields.with_form(http, request, settings, declared, _effort(http, request))
    settings = replace(settings, prediction=request.prediction.text if request.prediction else None)
    request.messages = []  # they may take megabytes
    return Chat(request, messages, translation.defaults_for_replies(model).overridden_by(settings), offered)


def _effort(http: Exchange, request: _Request) -> tuple[str, str | None]:
    """Returns the field that gives the reasoning effort, and that effort."""
    own, switch = http.fields.read(request.reasoning, _Reasoning, "reasoning"), {True: "medium", False: "none"}
    given: dict[str, bool | str | None] = {
        "reasoning_effort": request.reasoning_effort,
        "reasoning.effort": own.effort,
        "reasoning.enabled": own.enabled,
        "think": request.think,
    }
    field, value = next((pair for pair in given.items() if pair[1] is not None), ("", None))
    return field, switch[value] if isinstance(value, bool) else value


def _read_message(given: Json, path: str) -> Message:
    checkpoint()
    if given.get("audio"):
        raise unsupported(f"{path}.audio", given["audio"])
    message, calls = fields.convert(given, _Message, path), []
    older = [_ToolCall(function=message.function_call)] if message.function_call else []
    for index, call in enumerate(message.tool_calls or older):
        if call.function:
            calls.append(
                translation.earlier_call(call.function.name or "", call.function.arguments or "", call.id or "")
            )
        elif call.custom:
            calls.append(translation.earlier_custom_call(call.custom.name or "", call.custom.input, call.id or ""))
        else:
            raise unsupported(f"{path}.tool_calls[{index}].type", call.type)
    content, where = message.content, f"{path}.content"
    read = Message(
        shared_fields.read_role(message.role, path, _ROLES),
        message.refusal or "",
        tuple(calls),
        message.tool_call_id or "",
        message.reasoning_content or message.reasoning or shared_fields.reasoning_of(content, where),
    )
    return shared_fields.with_content(read, content, where)


def _encode_choice(index: int, answer: Answer, request: _Request, model: ChatModel) -> msgspec.Raw:
    reply = answer.message
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None, "annotations": []}
    if calls := list(map(_write_call, reply.tool_calls)):
        message["content"] = reply.text or None
        message |= {"function_call": calls[0]["function"]} if request.functions else {"tool_calls": calls}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    logprobs = {"content": choices.write_logprobs(answer.ids, answer.logprobs, model), "refusal": None}
    choice = {"index": index, "message": message, "logprobs": logprobs if request.logprobs else None}
    return msgspec.Raw(msgspec.json.encode({**choice, "finish_reason": _finish_reason(answer.finish, request)}))


def _write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(finish: Finish, request: _Request) -> str:
    if finish.reason is FinishReason.TOOL_CALLS:
        return "function_call" if request.functions else "tool_calls"
    return "length" if finish.reason in choices.CUT_SHORT else "stop"


_FIELD_NAMES = {"continue_reply": "continue_final_message", "token_ids": "messages"}
ENDPOINTS = [Endpoint("POST", "/v1/chat/completions", "CreateChatCompletion", create, field_names=_FIELD_NAMES)]

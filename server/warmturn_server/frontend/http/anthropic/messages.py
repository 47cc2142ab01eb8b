"""POST /v1/messages and /v1/messages/count_tokens. Nothing is stored."""

import re
import secrets
from functools import partial

import msgspec

from warmturn_server.frontend.http.anthropic.request import MessagesRequest, read_request
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.generation.events import Event, Finish, FinishReason, Token
from warmturn_server.models.files import Json
from warmturn_server.text.messages import CallDelta, Conversation, ToolCall

_STOP_REASONS = {
    FinishReason.END_OF_TURN: "end_turn",
    FinishReason.STOP: "stop_sequence",
    FinishReason.MAX_TOKENS: "max_tokens",
    FinishReason.CONTEXT_FULL: "model_context_window_exceeded",
    FinishReason.TOOL_CALLS: "tool_use",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty
_LENGTHS = re.compile(r"(\d+) tokens.*?(?:allows|holds) (\d+)")


async def create(http: Exchange) -> None:
    """Answers a conversation, or goes on with the reply that it ends in."""
    request, generator = await http.read(partial(read_request, http)), http.generator
    builder = _MessageBuilder(http.generator.name, shows_thinking=request.shows_thinking)
    prompt = await generator.prompt(await _conversation(http, request), request.settings)
    builder.start(len(prompt.token_ids))

    async def send(event: Event) -> None:
        if request.stream or not isinstance(event, CallDelta):
            builder.add(event)
        events = builder.take_events()
        if request.stream:
            await http.send_events(*events)

    if request.stream:
        http.keep_alive(lambda: [*builder.take_events(), {"type": "ping"}])
    cache = generator.scratch_cache(http.tenant)
    answer = await generator.stream(cache, prompt, request.settings, request.tools, send, continued=request.continued)
    message = builder.finish(answer.finish)
    if request.stream:
        await http.send_events(*builder.take_events(), are_last=True)
    else:
        await http.send_json(message, answer.message.size)


async def count_tokens(http: Exchange) -> None:
    """Counts the tokens of the prompt that a message would have, even beyond the context."""
    conversation = await _conversation(http, await http.read(partial(read_request, http)))
    parts = http.generator.token_ids(conversation)
    await http.send_json({"input_tokens": sum([len(part) async for part in parts])})


async def _conversation(http: Exchange, request: MessagesRequest) -> Conversation:
    arguments = request.messages, request.tools, request.settings
    return await http.generator.conversation(*arguments, continues_reply=bool(request.continued))


class _MessageBuilder:
    """Builds a message's blocks, and the events of its stream, from a reply's events."""

    def __init__(self, model: str, *, shows_thinking: bool) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = shows_thinking
        self._blocks: list[tuple[Json, list[str]]] = []  # each as it was opened, and the pieces of its content
        self._is_open = False
        self._events: list[Json] = []

    def start(self, num_prompt_tokens: int) -> None:
        """Opens the stream. Only its end can tell how many of the prompt's tokens were cached."""
        usage = {"input_tokens": num_prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        self._events.append({"type": "message_start", "message": message})

    def take_events(self) -> list[Json]:
        """Returns the stream's events since the last call."""
        events, self._events = self._events, []
        return events

    def add(self, event: Event) -> None:
        """Takes the reply's next event."""
        if isinstance(event, CallDelta):
            if event.begins:
                self._open_call(event.begins)
            self._write("input_json_delta", "partial_json", event.arguments)
        elif isinstance(event, ToolCall):
            if not (self._is_open and self._blocks[-1][0].get("id") == event.id):
                self._open_call(event)
            self._write("input_json_delta", "partial_json", event.arguments[sum(map(len, self._blocks[-1][1])) :])
            self._close()
        elif isinstance(event, Token):
            self._add_text("text", event.text)
        elif self._shows_thinking:
            self._add_text("thinking", event.text)

    def finish(self, finish: Finish) -> Json:
        """Ends the stream, and returns the whole message. Only that of a stream can have a call that was cut."""
        self._close()
        ending = {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": finish.stop_string or None}
        usage = {
            "input_tokens": finish.prompt_token_count - finish.cached_token_count,
            "cache_read_input_tokens": finish.cached_token_count,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.generated_token_count,
        }
        self._events += {"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}
        return {**self._head, "content": list(map(_whole, self._blocks)), **ending, "usage": usage}

    def _add_text(self, kind: str, text: str) -> None:
        if text:
            if not (self._is_open and self._blocks[-1][0]["type"] == kind):
                self._open({"type": kind, kind: "", **({"signature": ""} if kind == "thinking" else {})})
            self._write(f"{kind}_delta", kind, text)

    def _open_call(self, call: ToolCall) -> None:
        self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})

    def _open(self, block: Json) -> None:
        self._close()
        self._blocks.append((block, []))
        self._is_open = True
        self._emit("content_block_start", content_block=block)

    def _write(self, kind: str, key: str, piece: str) -> None:
        self._blocks[-1][1].append(piece)
        self._emit("content_block_delta", delta={"type": kind, key: piece})

    def _close(self) -> None:
        if self._is_open:
            if self._blocks[-1][0]["type"] == "thinking":
                self._emit("content_block_delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            self._emit("content_block_stop")
        self._is_open = False

    def _emit(self, kind: str, **content: object) -> None:
        self._events.append({"type": kind, "index": len(self._blocks) - 1, **content})


def _whole(written: tuple[Json, list[str]]) -> Json:
    block, text = written[0], "".join(written[1])
    if block["type"] == "tool_use":
        return {**block, "input": msgspec.Raw(text.encode())}
    return {**block, block["type"]: text, **({"signature": _SIGNATURE} if block["type"] == "thinking" else {})}


def _error_body(error: Json, status: int) -> Json:
    message = error["message"]
    # Clients compact their history when they see these words.
    if error["code"] == "context_length_exceeded" and (lengths := _LENGTHS.search(message)):
        message = f"prompt is too long: {lengths[1]} tokens > {lengths[2]} maximum ({message})"
    body = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if error["param"] == "thread":  # on this code, the SDK's tool loop goes on with the whole history
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


_FIELD_NAMES = {"stop": "stop_sequences", "json_schema": "output_config.format", "continue_reply": "a begun reply"}
ENDPOINTS = [
    Endpoint("POST", path, name, handler, field_names=_FIELD_NAMES, error_body=_error_body)
    for path, name, handler in (
        ("/v1/messages", "CreateMessage", create),
        ("/v1/messages/count_tokens", "CountMessageTokens", count_tokens),
    )
]

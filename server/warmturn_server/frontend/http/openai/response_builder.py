"""Builds a response object, and the numbered events of its stream, from a turn's events."""

import json
import re
from dataclasses import dataclass, field

import msgspec

from warmturn_server.frontend.http.openai import choices, items
from warmturn_server.frontend.http.openai.response_request import handling_in
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Event, Finish, FinishReason, Token
from warmturn_server.models.files import Json
from warmturn_server.text.messages import RAW_KEY, CallDelta, MessageInfo, ToolCall

# A response's `error.code` has fewer values than an error's.
_FAILURE_CODES = {"invalid_request_error": "invalid_prompt", "rate_limit_error": "rate_limit_exceeded"}
_CUSTOM_INPUT = re.compile(rf'(\{{"{RAW_KEY}": ")((?:[^"\\]|\\.)*+)')
_LONGEST_INPUT_HEAD = 32


@dataclass
class _OpenItem:
    """A message or reasoning item that is being written."""

    id: str
    is_reasoning: bool
    is_summary: bool  # its reasoning is streamed as its summary, which is what agents show
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text_event(self) -> str:
        kind = "reasoning_summary" if self.is_summary else "reasoning" if self.is_reasoning else "output"
        return f"response.{kind}_text"

    @property
    def part_event(self) -> str:
        return "response.reasoning_summary_part" if self.is_summary else "response.content_part"

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.is_summary:
            return {"type": "summary_text", "text": text}
        return items.reasoning_part(text) if self.is_reasoning else items.text_part(text, list(self.logprobs))

    def item(self, parts: list[Json], status: str) -> Json:
        if not self.is_reasoning:
            return items.message_item(self.id, parts, status)
        item = items.reasoning_item(self.id, [items.reasoning_part(part["text"]) for part in parts], status)
        return item | {"summary": parts} if self.is_summary else item


@dataclass
class _OpenCall:
    """A call's item that is being written."""

    id: str
    call: ToolCall
    arguments: str = ""  # of a custom tool, those that have not been decoded
    written: list[str] = field(default_factory=list)  # of its arguments, or of a custom tool's input

    @property
    def event_prefix(self) -> str:
        return "response.custom_tool_call_input" if self.call.is_custom else "response.function_call_arguments"

    def decoded(self, piece: str) -> str:
        """Returns what a piece of the arguments adds to a custom tool's input."""
        if not (found := _CUSTOM_INPUT.match(text := self.arguments + piece)):
            self.arguments = text[:_LONGEST_INPUT_HEAD]
            return ""
        self.arguments = (found[1] + text[found.end() :])[:_LONGEST_INPUT_HEAD]
        return str(json.loads(f'"{found[2]}"'))


class ResponseBuilder:
    """The same events in give the same events out, so a stream is resumed by building it again."""

    def __init__(self, response_id: str, reply: MessageInfo, note: str, model: ChatModel | None) -> None:
        self._id, self._reply, self._model, self._handling = response_id, reply, model, handling_in(note)
        self._echo = msgspec.json.decode(note, type=dict[str, msgspec.Raw])  # still encoded, since it can be large
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._open_call: _OpenCall | None = None
        self._logprobs: list[Json] = []  # of tokens that have given no text yet
        self._events: list[Json] = []
        self._num_events = self._num_reasoning_tokens = self._num_calls = 0
        self._used_prefixes: set[str] = set()
        self.size = 0  # roughly, of the output as JSON
        self._emit("response.created", response=self.response("queued" if self._handling.background else "in_progress"))
        if self._handling.background:
            self._emit("response.queued", response=self.response("queued"))
        self._emit("response.in_progress", response=self.response("in_progress"))

    def take_events(self) -> list[Json]:
        """Returns the stream's events since the last call."""
        events, self._events = self._events, []
        return events

    def keep_alive(self) -> list[Json]:
        """Returns events that only show that the response goes on. Codex's timeout takes no notice of comments."""
        if not self._events:
            self._emit("response.in_progress", response=self.response("in_progress"))
        return self.take_events()

    def response(self, status: str, **changes: object) -> Json:
        """Returns the response object as it stands."""
        unset = dict.fromkeys(("access_programs", "completed_at", "error", "incomplete_details", "usage"))
        head = {"id": self._id, "object": "response", "status": status, "output": list(self._output)}
        return {**head, **self._echo, **unset, **changes}

    def add(self, event: Event) -> None:
        """Takes the turn's next event."""
        if isinstance(event, ToolCall):
            self._add_call(event)
        elif isinstance(event, CallDelta):
            self._add_call_delta(event)
        elif isinstance(event, Token):
            self.size += len(event.text) + choices.logprobs_size(event.logprobs)
            if event.logprobs:
                self._logprobs += choices.write_logprobs(event.ids, event.logprobs, self._model) if self._model else []
            if event.text:
                logprobs, self._logprobs = self._logprobs, []
                self._add_text(event.text, is_reasoning=False, logprobs=logprobs).logprobs += logprobs
        else:
            self._num_reasoning_tokens += 1
            self._add_text(event.text, is_reasoning=True)

    def finish(self, finish: Finish) -> Json:
        """Ends the stream, and returns the whole response."""
        is_whole = finish.reason not in items.UNFINISHED
        if not (self._open or self._open_call or self._output):
            self._open_item(is_reasoning=False)
        if self._open:
            self._open.logprobs += self._logprobs
        self._close_item("completed" if is_whole else "incomplete")
        usage = usage_of(finish, self._num_reasoning_tokens)
        if is_whole:
            seconds = finish.queue_seconds + finish.prefill_seconds + finish.decode_seconds
            response = self.response("completed", usage=usage, completed_at=self._handling.created_at + round(seconds))
        elif finish.reason is FinishReason.CANCELLED:
            response = self.response("cancelled", usage=usage)
        else:
            response = self.response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        self._emit("response.completed" if is_whole else "response.incomplete", response=response)
        return response

    def failed(self, error: Json) -> Json:
        """Returns the event that ends the stream of a turn that failed. It has the whole response."""
        cause = {"code": _FAILURE_CODES.get(error["type"], "server_error"), "message": error["message"]}
        return self._emit("response.failed", response=self.response("failed", error=cause, output=[]))

    def broken(self, error: Json) -> Json:
        """Returns the event that ends a stream whose turn may go on. Some clients read its fields one level down."""
        return self._emit("error", **{name: error[name] for name in ("code", "message", "param")}, error=error)

    def _add_text(self, text: str, *, is_reasoning: bool, **more: object) -> _OpenItem:
        item = self._open if self._open and self._open.is_reasoning == is_reasoning else self._open_item(is_reasoning)
        item.texts.append(text)
        self._emit_for_part(item, f"{item.text_event}.delta", delta=text, **more)
        return item

    def _open_item(self, is_reasoning: bool) -> _OpenItem:
        self._close_item("completed")
        prefix = "rs" if is_reasoning else "msg"
        number = len(self._output) if prefix in self._used_prefixes else None  # such as text after a call
        self._used_prefixes.add(prefix)
        is_summary = is_reasoning and self._handling.reasoning.summary not in (None, "none")
        item = self._open = _OpenItem(items.item_id(prefix, self._reply, number), is_reasoning, is_summary)
        self._emit("response.output_item.added", output_index=len(self._output), item=item.item([], "in_progress"))
        self._emit_for_part(item, f"{item.part_event}.added", part=item.part())
        return item

    def _close_item(self, status: str) -> None:
        if cut := self._open_call:
            self._open_call = None
            self._append(items.call_item(cut.id, cut.call, "incomplete", "".join(cut.written)))
        item, self._open = self._open, None
        if item:
            part = item.part()
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit_for_part(item, f"{item.text_event}.done", **whole)
            self._emit_for_part(item, f"{item.part_event}.done", part=part)
            self._append(item.item([part], status))

    def _begin_call(self, call: ToolCall) -> _OpenCall:
        self._close_item("completed")
        begun = self._open_call = _OpenCall(items.item_id("fc", self._reply, self._num_calls), call)
        item = items.call_item(begun.id, call, "in_progress", "")
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        return begun

    def _add_call_delta(self, delta: CallDelta) -> None:
        if begun := self._begin_call(delta.begins) if delta.begins else self._open_call:
            self._write_call(begun, begun.decoded(delta.arguments) if begun.call.is_custom else delta.arguments)

    def _write_call(self, begun: _OpenCall, piece: str) -> None:
        if piece:
            begun.written.append(piece)
            self._emit(f"{begun.event_prefix}.delta", item_id=begun.id, output_index=len(self._output), delta=piece)

    def _add_call(self, call: ToolCall) -> None:
        begun = self._open_call if self._open_call and self._open_call.call.id == call.id else self._begin_call(call)
        item, key = items.call_item(begun.id, call, "completed"), "input" if call.is_custom else "arguments"
        self._write_call(begun, item[key][sum(map(len, begun.written)) :])
        whole = {key: item[key]} if call.is_custom else {"name": item["name"], key: item[key]}
        self._emit(f"{begun.event_prefix}.done", item_id=begun.id, output_index=len(self._output), **whole)
        self._open_call, self._num_calls, self.size = None, self._num_calls + 1, self.size + len(call.arguments)
        self._append(item)

    def _append(self, item: Json) -> None:
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit_for_part(self, item: _OpenItem, kind: str, **content: object) -> None:
        place = {"summary_index" if item.is_summary else "content_index": 0}
        self._emit(kind, item_id=item.id, output_index=len(self._output), **place, **content)

    def _emit(self, kind: str, **content: object) -> Json:
        self._events.append(event := {"type": kind, "sequence_number": self._num_events, **content})
        self._num_events += 1
        return event


def usage_of(finish: Finish, num_reasoning_tokens: int) -> Json:
    """Returns a response's usage."""
    return {
        "input_tokens": finish.prompt_token_count,
        "input_tokens_details": {"cached_tokens": finish.cached_token_count, "cache_write_tokens": 0},
        "output_tokens": finish.generated_token_count,
        "output_tokens_details": {"reasoning_tokens": num_reasoning_tokens},
        "total_tokens": finish.prompt_token_count + finish.generated_token_count,
    }

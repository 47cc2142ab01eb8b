"""Builds a response object, and the numbered events of its stream, from a turn's events."""

from dataclasses import dataclass, field, replace

import msgspec

from warmturn_server.frontend.http import choices, items
from warmturn_server.frontend.http.response_request import handling_in
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Event, Finish, FinishReason, Token
from warmturn_server.models.files import Json
from warmturn_server.text.messages import ToolCall

# A response's `error.code` has fewer values than an error's.
_FAILURE_CODES = {"invalid_request_error": "invalid_prompt", "rate_limit_error": "rate_limit_exceeded"}


@dataclass
class _OpenItem:
    """A message or reasoning item that is being written."""

    id: str
    is_reasoning: bool
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def event_prefix(self) -> str:
        return "response.reasoning_text" if self.is_reasoning else "response.output_text"

    def part(self) -> Json:
        text = "".join(self.texts)
        return items.reasoning_part(text) if self.is_reasoning else items.text_part(text, list(self.logprobs))

    def item(self, content: list[Json], status: str) -> Json:
        return (items.reasoning_item if self.is_reasoning else items.message_item)(self.id, content, status)


class ResponseBuilder:
    """The same events in give the same events out, so a stream is resumed by building it again."""

    def __init__(self, response_id: str, reply_id: str, note: str, model: ChatModel) -> None:
        self._id, self._reply_id, self._model, self._handling = response_id, reply_id, model, handling_in(note)
        self._echo = msgspec.json.decode(note, type=dict[str, msgspec.Raw])  # still encoded, since it can be large
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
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

    def response(self, status: str, **changes: object) -> Json:
        """Returns the response object as it stands."""
        unset = dict.fromkeys(("access_programs", "completed_at", "error", "incomplete_details", "usage"))
        head = {"id": self._id, "object": "response", "status": status, "output": list(self._output)}
        return {**head, **self._echo, **unset, **changes}

    def add(self, event: Event) -> None:
        """Takes the turn's next event."""
        if isinstance(event, ToolCall):
            self._add_call(event)
        elif isinstance(event, Token):
            self.size += len(event.text) + choices.logprobs_size(event.logprobs)
            if event.logprobs:
                self._logprobs += choices.write_logprobs(event.ids, event.logprobs, self._model)
            if event.text:
                logprobs, self._logprobs = self._logprobs, []
                self._add_text(event.text, is_reasoning=False, logprobs=logprobs).logprobs += logprobs
        else:
            self._num_reasoning_tokens += 1
            self._add_text(event.text, is_reasoning=True)

    def finish(self, finish: Finish) -> Json:
        """Ends the stream, and returns the whole response."""
        is_whole = finish.reason not in items.UNFINISHED
        if not (self._open or self._output):
            self._open_item(is_reasoning=False)
        if self._open:
            self._open.logprobs += self._logprobs
        self._close_item("completed" if is_whole else "incomplete")
        usage = {
            "input_tokens": finish.prompt_token_count,
            "input_tokens_details": {"cached_tokens": finish.cached_token_count, "cache_write_tokens": 0},
            "output_tokens": finish.generated_token_count,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": finish.prompt_token_count + finish.generated_token_count,
        }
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
        self._emit_for_part(item, f"{item.event_prefix}.delta", delta=text, **more)
        return item

    def _open_item(self, is_reasoning: bool) -> _OpenItem:
        self._close_item("completed")
        prefix = "rs" if is_reasoning else "msg"
        suffix = f"_{len(self._output)}" if prefix in self._used_prefixes else ""  # such as text after a call
        self._used_prefixes.add(prefix)
        item = self._open = _OpenItem(f"{prefix}_{self._reply_id}{suffix}", is_reasoning)
        self._emit("response.output_item.added", output_index=len(self._output), item=item.item([], "in_progress"))
        self._emit_for_part(item, "response.content_part.added", part=item.part())
        return item

    def _close_item(self, status: str) -> None:
        item, self._open = self._open, None
        if item:
            part = item.part()
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit_for_part(item, f"{item.event_prefix}.done", **whole)
            self._emit_for_part(item, "response.content_part.done", part=part)
            self._append(item.item([part], status))

    def _add_call(self, call: ToolCall) -> None:
        self._close_item("completed")
        item_id, index = f"fc_{self._reply_id}_{self._num_calls}", len(self._output)
        self._num_calls += 1
        opened = items.call_item(item_id, replace(call, arguments=""), "in_progress")
        self._emit("response.output_item.added", output_index=index, item=opened)
        place = {"item_id": item_id, "output_index": index}
        self._emit("response.function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("response.function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._append(items.call_item(item_id, call, "completed"))

    def _append(self, item: Json) -> None:
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit_for_part(self, item: _OpenItem, kind: str, **content: object) -> None:
        self._emit(kind, item_id=item.id, output_index=len(self._output), content_index=0, **content)

    def _emit(self, kind: str, **content: object) -> Json:
        self._events.append(event := {"type": kind, "sequence_number": self._num_events, **content})
        self._num_events += 1
        return event

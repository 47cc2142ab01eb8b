"""Generates one reply: turns its tokens into events, and decides when it ends. It runs in the engine's process."""

import hashlib
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warmturn_server.engine.request import GenerationRequest
from warmturn_server.engine.sampling import Constraint, Logprobs, MinTokens, Sampler
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Event, Finish, FinishReason, Token
from warmturn_server.generation.settings import Settings
from warmturn_server.kv_cache.lookup import CacheSource
from warmturn_server.text.detokenizer import Detokenizer
from warmturn_server.text.grammar.compiler import Matcher
from warmturn_server.text.grammar.lark import Grammar
from warmturn_server.text.messages import CallDelta, Tool, ToolCall
from warmturn_server.text.reply import Part, ReplyParser
from warmturn_server.text.tools.call_constraint import CallConstraint
from warmturn_server.text.tools.call_stream import CallStream

_NATURAL_ENDS = FinishReason.END_OF_TURN, FinishReason.STOP


@dataclass(frozen=True)
class ReplyOrder:
    """All that the engine's process needs for one reply."""

    cache: CachePlan
    prompt_ids: list[int]
    settings: Settings  # with the model's defaults
    room: int  # the tokens that the context has left
    parser: ReplyParser
    drops_leading_space: bool
    grammar: Grammar | None = None
    compiles_quickly: bool = True
    call_parser: ReplyParser | None = None  # a second one, if the grammar holds only the calls that the model begins
    tools: Sequence[Tool] = ()  # those whose calls have a namespace, or are custom
    prediction_ids: Sequence[int] = ()


class Ending(NamedTuple):
    """How a reply finished, and the calls that a grammar held from start to end, or None for all."""

    finish: Finish
    held_calls: set[ToolCall] | None


@dataclass
class _OpenCall:
    """The call that the model is writing, and what has been sent of it."""

    number: int  # among those that the parser has seen begin
    stream: CallStream
    call: ToolCall | None = None
    sent: list[str] = field(default_factory=list)


class Reply:
    """Listens to one generation request. The engine thread calls the methods of `TokenListener`."""

    def __init__(
        self, order: ReplyOrder, model: ChatModel, matcher: Matcher | None, put: Callable[[Sequence[Event]], None]
    ) -> None:
        """`put` takes the events of one token."""
        self._order, self._put = order, put
        self._settings = settings = order.settings
        self._message_end_ids = model.end_token_ids
        self._ends = dict.fromkeys(settings.stop_token_ids or (), FinishReason.STOP)  # by token id
        self._ends |= dict.fromkeys(() if settings.ignore_eos else model.end_token_ids, FinishReason.END_OF_TURN)
        self._calls = matcher and order.call_parser and CallConstraint(matcher, order.call_parser, model.tokenizer)
        self._constraint: Constraint | None = self._calls or matcher
        self._min_tokens = settings.min_tokens or 0
        if self._min_tokens:
            self._constraint = MinTokens(self._min_tokens, self._ends, model.num_token_ids, self._constraint)
        self._sampler = Sampler(settings.sampling(), self._constraint)
        self._detokenizer = Detokenizer(
            model.tokenizer,
            settings.stop or (),
            order.parser,
            drops_leading_space=order.drops_leading_space,
            keeps_special_tokens=bool(settings.keep_special_tokens),
        )
        self._open_call: _OpenCall | None = None
        self._has_calls = False
        self._num_tokens = 0
        self._call_ids: hashlib._Hash | None = None
        self._reason: FinishReason | None = None
        self._first_token_at = self._last_token_at = 0.0

    def new_request(self) -> GenerationRequest:
        """Returns the request that it listens to."""
        cache, prompt_ids, room = self._order.cache, self._order.prompt_ids, self._order.room
        query = cache.query(prompt_ids, self._message_end_ids)
        request = GenerationRequest(list(prompt_ids), query, cache.tenant, sampler=self._sampler, listener=self)
        request.priority, request.prediction = self._settings.priority or 0, self._order.prediction_ids
        # A prompt that fills the KV budget still gives one token, which needs no place in the cache.
        request.max_length = len(prompt_ids) + max(1, min(self._settings.max_tokens or room, room))
        return request

    def ending(self, request: GenerationRequest) -> Ending:
        """Returns how it finished, once its request has ended."""
        assert self._reason is not None
        ended_at, hit, prompt_length = time.monotonic(), request.cache_hit, len(self._order.prompt_ids)
        started_at = request.started_at or ended_at
        waits_for_tools = self._has_calls and self._reason is FinishReason.END_OF_TURN
        finish = Finish(
            reason=FinishReason.TOOL_CALLS if waits_for_tools else self._reason,
            prompt_token_count=prompt_length,
            cached_token_count=hit.num_tokens,
            generated_token_count=self._num_tokens,
            queue_seconds=started_at - request.submitted_at,
            prefill_seconds=(self._first_token_at or ended_at) - started_at,
            decode_seconds=self._last_token_at - self._first_token_at,
            seed=self._sampler.params.seed,
            cache_source=hit.source or CacheSource.NONE,
            cache_miss=self._order.cache.miss(hit, prompt_length) if hit.source else None,
            cut_tool_call=self._cut_call,
            stop_string=self._detokenizer.stop_string,
        )
        return Ending(finish, self._calls.held_calls if self._calls else None)

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        self._last_token_at = time.monotonic()
        self._first_token_at = self._first_token_at or self._last_token_at
        self._num_tokens += 1
        self._reason = self._reason_to_end(token_id)
        may_stop = self._num_tokens > self._min_tokens
        parts = [] if token_id in self._ends else self._detokenizer.push(token_id, may_stop=may_stop)
        if self._reason:
            parts += self._detokenizer.flush()
        if self._detokenizer.stopped:
            self._reason = FinishReason.STOP
        if self._settings.single_tool_call and (call := next((p for p in parts if isinstance(p, ToolCall)), None)):
            parts, self._reason = parts[: parts.index(call) + 1], FinishReason.END_OF_TURN
        self._publish(parts, (token_id,), (logprobs,) if logprobs else ())
        return self._reason is None

    def on_stop(self) -> None:
        self._reason = FinishReason.CANCELLED
        if parts := self._detokenizer.flush():
            self._publish(parts)

    @property
    def _cut_call(self) -> str:
        return "" if self._reason in _NATURAL_ENDS else self._detokenizer.unfinished_call

    def _reason_to_end(self, token_id: int) -> FinishReason | None:
        if token_id in self._ends:
            return self._ends[token_id]
        if self._constraint and self._constraint.is_finished:
            return FinishReason.END_OF_TURN
        if self._num_tokens == self._settings.max_tokens:
            return FinishReason.MAX_TOKENS
        return FinishReason.CONTEXT_FULL if self._num_tokens >= self._order.room else None

    def _new_call(self, name: str) -> ToolCall:
        """Returns a call without arguments. Its id is the same in a retry, so that a client can tell it is a repeat."""
        if not self._call_ids:
            seed = str(self._sampler.params.seed).encode()
            self._call_ids = hashlib.sha256(seed + array("i", self._order.prompt_ids).tobytes())
        self._call_ids.update(b"call")
        tool = next((tool for tool in self._order.tools if tool.name == name), Tool(name))
        call_id = f"call_{self._call_ids.hexdigest()[:16]}"
        return ToolCall(name, "", call_id, tool.namespace, is_custom=tool.input_grammar is not None)

    def _identified(self, call: ToolCall) -> ToolCall:
        """Returns a finished call under the id with which it was streamed, or else a new one."""
        begun, self._open_call, self._has_calls = self._open_call, None, True
        if begun and begun.call and begun.call.name == call.name and call.arguments.startswith("".join(begun.sent)):
            return replace(begun.call, arguments=call.arguments)
        return replace(self._new_call(call.name), arguments=call.arguments)

    def _call_delta(self) -> CallDelta | None:
        """Returns what has been added to the arguments of the call that is being written, if there is one."""
        parser = self._order.parser
        if not (parser.format and (text := parser.open_call)):
            return None
        if not self._open_call or self._open_call.number != parser.num_calls_begun:
            self._open_call = _OpenCall(parser.num_calls_begun, CallStream(parser.format, parser.schemas))
        begun = self._open_call
        if not (piece := begun.stream.advance(text)):
            return None
        begun.sent.append(piece)
        if begun.call:
            return CallDelta(piece)
        begun.call = self._new_call(begun.stream.name)
        return CallDelta(piece, begun.call)

    def _publish(self, parts: list[Part], ids: tuple[int, ...] = (), logprobs: tuple[Logprobs, ...] = ()) -> None:
        """Queues a token event with any leading text, and then an event for each other part."""
        if self._reason and self._settings.omit_cut_tool_call and self._cut_call:
            parts = _without_ending(parts, self._cut_call)
        text, has_parts = "", bool(parts)
        while parts and isinstance(first := parts[0], str):
            text += first
            del parts[0]
        events: list[Event] = [Token(text, ids, logprobs)]
        for part in parts:
            named = self._identified(part) if isinstance(part, ToolCall) else part
            events.append(Token(named, ()) if isinstance(named, str) else named)
        if not (has_parts or self._reason) and (delta := self._call_delta()):
            events.append(delta)
        self._put(events)


def _without_ending(parts: list[Part], ending: str) -> list[Part]:
    """Removes `ending`, and the whitespace before it, from the text that closes `parts`."""
    kept, text = list(parts), ""
    while kept and isinstance(last := kept[-1], str):
        text = last + text
        del kept[-1]
    return [*kept, text] if (text := text.removesuffix(ending).rstrip()) else kept

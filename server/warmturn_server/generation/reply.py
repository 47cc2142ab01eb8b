"""Generates one reply: detokenizes its tokens into events, decides when it ends, and puts it together."""

import asyncio
import hashlib
import time
from array import array
from collections.abc import Sequence
from dataclasses import replace

from warmturn_server.engine.request import GenerationRequest
from warmturn_server.engine.sampling import Constraint, Logprobs, Sampler
from warmturn_server.engine.thread import EngineThread
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.events import Answer, Event, Finish, FinishReason, Step, Token
from warmturn_server.generation.settings import Settings
from warmturn_server.generation.turn_stream import EventSink
from warmturn_server.kv_cache.lookup import CacheSource
from warmturn_server.text.detokenizer import Detokenizer
from warmturn_server.text.messages import Message, Role, ToolCall
from warmturn_server.text.reply import Part

_NATURAL_ENDS = FinishReason.END_OF_TURN, FinishReason.STOP


class Reply:
    """Listens to one generation request. The engine thread calls the methods of `TokenListener`."""

    def __init__(
        self,
        stream: EventSink,
        settings: Settings,
        detokenizer: Detokenizer,
        constraint: Constraint | None,
        end_ids: frozenset[int],
        room: int,
    ) -> None:
        """`settings` include the model's defaults. `room` is what the context has left, in tokens."""
        self._stream = stream
        self._sampler = Sampler(settings.sampling(), constraint)
        self._settings = settings
        self._detokenizer = detokenizer
        self._constraint = constraint
        self._message_end_ids = end_ids
        self._end_ids = frozenset() if settings.ignore_eos else end_ids
        self._room = room
        self._steps: list[Step] = []
        self._ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._call_ids = hashlib.sha256(str(self._sampler.params.seed).encode())
        self._reason: FinishReason | None = None
        self._first_token_at = self._last_token_at = 0.0

    async def run(
        self, engine: EngineThread, cache: CachePlan, prompt_ids: Sequence[int], stop: asyncio.Event | None
    ) -> Answer:
        """Generates, and returns the whole reply, or what there was of it when `stop` was set."""
        self._call_ids.update(array("i", prompt_ids))
        query = cache.query(prompt_ids, self._message_end_ids)
        request = GenerationRequest(list(prompt_ids), query, cache.tenant, sampler=self._sampler, listener=self)
        # A prompt that fills the KV budget still gives one token, which needs no place in the cache.
        request.max_length = len(prompt_ids) + max(1, min(self._settings.max_tokens or self._room, self._room))
        self._stream.request = request

        async def finish_early() -> None:
            if stop and await stop.wait():
                engine.finish(request)

        watch = asyncio.create_task(finish_early())
        try:
            await engine.run(request)
        finally:
            watch.cancel()
            self._stream.request = None  # the cycle would keep the grammar's matcher until a garbage collection
        assert self._reason is not None
        ended_at, hit = time.monotonic(), request.cache_hit
        started_at = request.started_at or ended_at
        message = Message(
            Role.ASSISTANT,
            "".join([step.text for step in self._steps]),
            tuple(call for step in self._steps for call in step.tool_calls),
            reasoning="".join([step.reasoning for step in self._steps]),
        )
        waits_for_tools = message.tool_calls and self._reason is FinishReason.END_OF_TURN
        finish = Finish(
            reason=FinishReason.TOOL_CALLS if waits_for_tools else self._reason,
            prompt_token_count=len(prompt_ids),
            cached_token_count=hit.num_tokens,
            generated_token_count=len(self._ids),
            queue_seconds=started_at - request.submitted_at,
            prefill_seconds=(self._first_token_at or ended_at) - started_at,
            decode_seconds=self._last_token_at - self._first_token_at,
            seed=self._sampler.params.seed,
            cache_source=hit.source or CacheSource.NONE,
            cache_miss=cache.miss(hit, len(prompt_ids)) if hit.source else None,
            cut_tool_call=self._cut_call,
        )
        return Answer(message, tuple(self._ids), tuple(self._logprobs), finish, self._steps)

    def on_token(self, token_id: int, logprobs: Logprobs | None) -> bool:
        self._last_token_at = time.monotonic()
        self._first_token_at = self._first_token_at or self._last_token_at
        self._reason = self._reason_to_end(token_id)
        self._ids.append(token_id)
        parts = [] if token_id in self._end_ids else self._detokenizer.push(token_id)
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
        if token_id in self._end_ids or (self._constraint and self._constraint.is_finished):
            return FinishReason.END_OF_TURN
        if (count := len(self._ids) + 1) == self._settings.max_tokens:
            return FinishReason.MAX_TOKENS
        return FinishReason.CONTEXT_FULL if count >= self._room else None

    def _next_call_id(self) -> str:
        """Returns an id that is the same in a retry, so that a client can tell a repeated call from a new one."""
        self._call_ids.update(b"call")
        return f"call_{self._call_ids.hexdigest()[:16]}"

    def _publish(self, parts: list[Part], ids: tuple[int, ...] = (), logprobs: tuple[Logprobs, ...] = ()) -> None:
        """Queues a token event with any leading text, and then an event for each other part."""
        self._logprobs += logprobs
        if self._reason and self._settings.omit_cut_tool_call and self._cut_call:
            parts = _without_ending(parts, self._cut_call)
        text = ""
        while parts and isinstance(first := parts[0], str):
            text += first
            del parts[0]
        events: list[Event] = [Token(text, ids, logprobs)]
        for part in parts:
            named = replace(part, id=self._next_call_id()) if isinstance(part, ToolCall) else part
            events.append(Token(named, ()) if isinstance(named, str) else named)
        self._steps.append(Step.of(events))
        self._stream.put(events)


def _without_ending(parts: list[Part], ending: str) -> list[Part]:
    """Removes `ending`, and the whitespace before it, from the text that closes `parts`."""
    kept, text = list(parts), ""
    while kept and isinstance(last := kept[-1], str):
        text = last + text
        del kept[-1]
    return [*kept, text] if (text := text.removesuffix(ending).rstrip()) else kept

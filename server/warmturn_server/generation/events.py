"""The events that a reply streams, and the whole answer at its end."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from msgspec import Struct

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.kv_cache.lookup import CacheMiss, CacheSource
from warmturn_server.text.messages import CallDelta, Message, Role, ToolCall
from warmturn_server.text.reply import Reasoning

_TOKENS_PER_REPLAYED_EVENT = 64  # with log-probabilities, which the event loop converts


class FinishReason(StrEnum):
    """Why a reply ended. The names are those of the API."""

    END_OF_TURN = auto()
    STOP = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()
    TOOL_CALLS = auto()
    CANCELLED = auto()


# It and `Step` are made for every token, and a struct is several times quicker to make than a frozen dataclass.
class Token(Struct, frozen=True, gc=False):
    """A piece of a reply's text, with the tokens that were generated since the last piece."""

    text: str
    ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...] = ()  # one for each id, or none


Event = Token | Reasoning | ToolCall | CallDelta
Send = Callable[[Event], Awaitable[None]]


async def discard(event: Event) -> None:
    """Drops an event, for a call that returns only the whole answer."""


class Step(Struct, frozen=True, gc=False):
    """All that one token adds to a reply. A reply that is stopped may end with a step that has no token."""

    ids: tuple[int, ...]
    text: str = ""
    logprobs: tuple[Logprobs, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_delta: CallDelta | None = None  # of a call after those. A step with one has no text

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Step":
        """Joins a token's events, of which the first has its id."""
        first = events[0]
        assert isinstance(first, Token)
        if len(events) == 1:
            return cls(first.ids, first.text, first.logprobs)
        text, reasoning = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Token, Reasoning))
        calls, delta = tuple(e for e in events if isinstance(e, ToolCall)), events[-1]
        return cls(first.ids, text, first.logprobs, reasoning, calls, delta if isinstance(delta, CallDelta) else None)

    def events(self) -> Iterator[Event]:
        """Yields its events with the token's last, so that a reader who has counted that token has them all."""
        if self.reasoning:
            yield Reasoning(self.reasoning)
        yield from self.tool_calls
        if self.call_delta:
            yield self.call_delta
        yield Token(self.text, self.ids, self.logprobs)


@dataclass(frozen=True, slots=True)
class Finish:
    """A reply's last event: why it ended, its token counts and its timings. Stores hold these field names."""

    reason: FinishReason
    prompt_token_count: int
    cached_token_count: int
    generated_token_count: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    seed: int
    omitted_message_count: int = 0
    etag: str = ""
    replayed: bool = False
    cache_source: CacheSource = CacheSource.NONE
    cache_miss: CacheMiss | None = None
    unenforced_keywords: tuple[str, ...] = ()
    cut_tool_call: str = ""
    stop_string: str = ""
    omitted_result_count: int = 0
    model: str = ""  # that wrote the reply. Older releases stored none


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole reply."""

    message: Message
    ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish: Finish
    steps: Sequence[Step] = ()

    @classmethod
    def of(cls, steps: Sequence[Step], finish: Finish) -> "Answer":
        """Joins a reply's steps."""
        calls = tuple([call for step in steps for call in step.tool_calls])
        text, reasoning = "".join([step.text for step in steps]), "".join([step.reasoning for step in steps])
        ids = tuple([token_id for step in steps for token_id in step.ids])
        logprobs = tuple([own for step in steps for own in step.logprobs])
        return cls(Message(Role.ASSISTANT, text, calls, reasoning=reasoning), ids, logprobs, finish, steps)

    def replay(self) -> Iterator[Event]:
        """Yields events that add up to this reply, for a retry of a committed turn."""
        if self.message.reasoning:
            yield Reasoning(self.message.reasoning)
        step = _TOKENS_PER_REPLAYED_EVENT if self.logprobs else len(self.ids) + 1
        yield Token(self.message.text, self.ids[:step], self.logprobs[:step])
        for start in range(step, len(self.ids), step):
            yield Token("", self.ids[start : start + step], self.logprobs[start : start + step])
        yield from self.message.tool_calls

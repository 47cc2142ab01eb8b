"""Leaves the oldest turns, and then the last turn's old tool results, out of a prompt that would fill the context."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.validation import images_in_order
from warmturn_server.runtime.prompt import Images, Prompt
from warmturn_server.text.messages import Conversation, Image, Message, Role

OMITTED_RESULT = "[This result was left out to save room.]"
# Each drop costs a cold turn, so it makes room for several more of the usual size.
_WARM_TURNS = 6
_MOST_FREED = 3 / 4  # of the room that dropping could free

Encode = Callable[[Conversation], list[int]]


@dataclass(frozen=True)
class FittedPrompt:
    """A conversation's tokens, and what they leave out of it."""

    token_ids: list[int]
    num_omitted: int = 0  # of the oldest messages after the system prompt
    num_omitted_results: int = 0  # of the last turn
    question_length: int = 0  # in tokens, up to the last user message's end, if tool calls follow that. See CachePlan
    images: tuple[Image, ...] = ()  # that it has, in order
    spans: Images = ()  # of those images

    @property
    def cached_as(self) -> Prompt:
        """The prompt as caches know it."""
        return Prompt(self.token_ids, images=self.spans)

    @classmethod
    def of(cls, encode: Encode, conversation: Conversation) -> "FittedPrompt":
        """Returns the prompt of a whole conversation, without its spans."""
        return cls(encode(conversation), images=images_in_order(conversation.messages))


class _Cuts:
    """Ever shorter forms of a conversation, by number."""

    def __init__(self, numbers: Sequence[int], prompt_at: Callable[[int], FittedPrompt]) -> None:
        self.numbers, self.prompt_at = numbers, functools.cache(prompt_at)

    def length(self, number: int) -> float:
        try:
            return len(self.prompt_at(number).token_ids)
        except RequestError as error:
            if error.reason is not Reason.CONTEXT_EXCEEDED:
                raise
            return float("inf")

    def within(self, most: float) -> Sequence[int]:
        """Returns the numbers of the cuts that have at most so many tokens, or else that of the shortest."""
        if self.length(self.numbers[0]) <= most:
            return self.numbers
        first = bisect.bisect_left(self.numbers, True, key=lambda number: self.length(number) <= most)
        return self.numbers[min(first, len(self.numbers) - 1) :]

    def freeing(self, limit: int, share: float) -> int:
        """Returns the first cut that frees this share of the room between the limit and the shortest cut."""
        return self.within(limit - share * (limit - self.length(self.numbers[-1])))[0]

    def steady(self, limit: int) -> FittedPrompt:
        """Returns a cut that fits, and that stays the same over many turns of a growing history, with no state kept.

        Of those that free no more than `_MOST_FREED`, it is the one whose index has the most factors of two.
        """
        first = len(self.numbers) - len(fitting := self.within(limit))
        if not first or len(fitting) == 1:
            return self.prompt_at(fitting[0])
        last = max(first, self.numbers.index(self.freeing(limit, _MOST_FREED)) - 1)
        return self.prompt_at(self.numbers[max(range(first, last + 1), key=lambda index: index & -index)])


def fit(encode: Encode, conversation: Conversation, num_omitted: int | None, limit: int) -> FittedPrompt:
    """Returns a prompt of at most `limit` tokens, if dropping can make it so. The last question and results stay.

    It starts where the last prompt did, at `num_omitted`, for as long as that fits, so that the cache stays warm.
    That is None for a history that its caller sends whole each time.
    """
    system = tuple(takewhile(lambda message: message.role is Role.SYSTEM, conversation.messages))
    system = system[: conversation.num_pinned]
    history = conversation.messages[len(system) :]

    def encode_after_system(messages: Sequence[Message]) -> FittedPrompt:
        return FittedPrompt.of(encode, replace(conversation, messages=(*system, *messages)))

    starts = _turn_starts(history, raw=conversation.raw)
    starts = starts[bisect.bisect_right(starts, num_omitted or 0) - 1 :]
    turns = _Cuts(starts, lambda start: replace(encode_after_system(history[start:]), num_omitted=start))
    if (fitting := turns.within(limit)) is starts:
        return turns.prompt_at(starts[0])
    if turns.length(starts[-1]) > limit:
        return replace(_fit_turn(encode_after_system, history[starts[-1] :], limit), num_omitted=starts[-1])
    if num_omitted is None or len(fitting) == 1:
        return turns.steady(limit)
    longest, shortest = turns.length(fitting[0]), turns.length(starts[-1])
    for_usual_turns = _WARM_TURNS * (longest - shortest) / (len(fitting) - 1) / max(1, limit - shortest)
    return turns.prompt_at(turns.freeing(limit, min(max(for_usual_turns, 1 / 2), _MOST_FREED)))


def _fit_turn(encode: Callable[[Sequence[Message]], FittedPrompt], turn: Sequence[Message], limit: int) -> FittedPrompt:
    """Replaces a turn's old tool results with a note. If that is not enough, their calls go too, oldest first."""
    steps = [index for index in _whole_from(turn) if turn[index].tool_calls] or [len(turn)]

    def without(start: int, end: int) -> FittedPrompt:
        """Drops the steps before `start`, and the results before `end`."""
        blanked = [_blank(message) if message.role is Role.TOOL else message for message in turn[start:end]]
        count = sum(len(message.tool_calls) for message in turn[steps[0] : end])
        return replace(encode([*turn[: steps[0]], *blanked, *turn[end:]]), num_omitted_results=count)

    results = _Cuts(steps, lambda end: without(steps[0], end))
    if results.length(steps[-1]) <= limit:
        return results.steady(limit)
    return _Cuts(steps, lambda start: without(start, steps[-1])).steady(limit)


def _blank(result: Message) -> Message:
    return replace(
        result, text=OMITTED_RESULT if result.images else min(result.text, OMITTED_RESULT, key=len), images=()
    )


def reaches_further_back(recent: Sequence[Message], added: Sequence[Message], *, raw: bool) -> bool:
    """Returns whether a history's last messages start in mid-turn, or lack a call that a new message answers."""
    if not recent or not (raw or recent[0].role is Role.USER):
        return True
    if not (results := [message for message in added if message.role is Role.TOOL]):
        return False
    call_ids = {call.id for message in (*recent, *added) for call in message.tool_calls}
    return not call_ids or any(result.tool_call_id and result.tool_call_id not in call_ids for result in results)


def _turn_starts(history: Sequence[Message], *, raw: bool) -> list[int]:
    """Returns 0, and the index of each user message that does not stand between a tool call and its result."""

    def is_start(index: int) -> bool:
        # A raw session may go on with no user at all.
        return history[index].role is Role.USER or (raw and history[index - 1].role is Role.ASSISTANT)

    return [0, *(index for index in _whole_from(history) if index and is_start(index))]


def _whole_from(messages: Sequence[Message]) -> list[int]:
    """Returns the indices from which on every tool result has its call."""
    indices, last_caller = list[int](), len(messages)
    callers: dict[str, int] = {}  # by call id
    for index, message in enumerate(messages):
        if message.role is Role.TOOL:
            del indices[bisect.bisect_right(indices, callers.get(message.tool_call_id, last_caller)) :]
            continue
        indices.append(index)
        if message.tool_calls:
            last_caller = index
            callers |= {call.id: index for call in message.tool_calls if call.id}
    return indices

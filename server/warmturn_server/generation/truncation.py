"""Leaves the oldest turns out of a prompt that would fill the context."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from warmturn_server.errors import Reason, RequestError
from warmturn_server.text.messages import Conversation, Message, Role

# Each drop costs a cold turn, so it makes room for several more of the usual size.
_WARM_TURNS = 6


@dataclass(frozen=True)
class FittedPrompt:
    """A conversation's tokens, and how many of its oldest messages they leave out."""

    token_ids: list[int]
    num_omitted: int = 0  # of the messages after the system prompt


def fit(
    encode: Callable[[Conversation], list[int]], conversation: Conversation, num_omitted: int, limit: int
) -> FittedPrompt:
    """Returns a prompt of at most `limit` tokens, dropping old turns if need be.

    It starts where the last prompt did, at `num_omitted`, for as long as that fits, so that the cache stays warm. The
    last turn always stays, even if it is over the limit.
    """
    system = tuple(takewhile(lambda message: message.role is Role.SYSTEM, conversation.messages))
    system = system[: conversation.num_pinned]
    history = conversation.messages[len(system) :]
    starts = _turn_starts(history, raw=conversation.raw)
    starts = starts[bisect.bisect_right(starts, num_omitted) - 1 :]

    @functools.cache
    def prompt_from(start: int) -> FittedPrompt:
        return FittedPrompt(encode(replace(conversation, messages=system + history[start:])), start)

    def first_within(most: float, candidates: Sequence[int]) -> int:
        def fits(start: int) -> bool:
            try:
                return len(prompt_from(start).token_ids) <= most
            except RequestError as error:
                if error.reason is not Reason.CONTEXT_EXCEEDED:
                    raise
                return False

        return 0 if fits(candidates[0]) else min(bisect.bisect_left(candidates, True, key=fits), len(candidates) - 1)

    if (first := first_within(limit, starts)) == 0 or first == len(starts) - 1:
        return prompt_from(starts[first])
    longest, shortest = (len(prompt_from(start).token_ids) for start in (starts[first], starts[-1]))
    usual_turn, room = (longest - shortest) / (len(starts) - 1 - first), limit - shortest
    freed = min(max(_WARM_TURNS * usual_turn, room / 2), room * 3 / 4)
    return prompt_from(starts[first + first_within(limit - freed, starts[first:])])


def reaches_further_back(recent: Sequence[Message], added: Sequence[Message], *, raw: bool) -> bool:
    """Returns whether a history's last messages start in mid-turn, or lack a call that a new message answers."""
    if not recent or not (raw or recent[0].role is Role.USER):
        return True
    if not (results := [message for message in added if message.role is Role.TOOL]):
        return False
    call_ids = {call.id for message in (*recent, *added) for call in message.tool_calls}
    return not call_ids or any(result.tool_call_id and result.tool_call_id not in call_ids for result in results)


def _turn_starts(history: Sequence[Message], *, raw: bool) -> list[int]:
    """Returns the index of each user message that does not stand between a tool call and its result."""
    starts, last_caller = [0], len(history)
    callers: dict[str, int] = {}  # by call id
    for index, message in enumerate(history):
        if message.role is Role.TOOL:
            del starts[bisect.bisect_right(starts, callers.get(message.tool_call_id, last_caller)) :]
        elif message.tool_calls:
            last_caller = index
            callers |= {call.id: index for call in message.tool_calls if call.id}
        # A raw session may go on with no user at all.
        elif index and (message.role is Role.USER or (raw and history[index - 1].role is Role.ASSISTANT)):
            starts.append(index)
    return starts

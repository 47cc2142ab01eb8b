"""Speculative decoding: the interface of what proposes draft tokens, and prompt lookup, which needs no model."""

from array import array
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence

from warmturn_server.engine.request import Request
from warmturn_server.runtime.batch import MAX_ROWS_WITH_DRAFTS, ScheduledTokens
from warmturn_server.runtime.prompt import Prompt

_SHORTEST_MATCH = 3
_WIDTH = array("i").itemsize


class Proposer:
    """Proposes draft tokens, which only save time: the served model decides every token. This one proposes none."""

    most_replies = 0  # of a step that gets drafts

    @property
    def run_seconds(self) -> float:
        """The total time that it has spent inside ONNX Runtime."""
        return 0

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        """Returns drafts for some of the requests in `room`, which has the most tokens that each may get."""
        return {}

    def release(self, request: Request) -> None:
        """Learns that a request has ended."""

    def trim(self, cache_key: Hashable, keep: Prompt) -> None:
        """Follows `Engine.trim`, if it has caches of its own."""

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """Follows `Engine.commit`, if it has caches of its own."""


class PromptLookup(Proposer):
    """Proposes what followed the same tokens earlier in each sequence."""

    most_replies = MAX_ROWS_WITH_DRAFTS // 2

    def __init__(self) -> None:
        self._indexes: defaultdict[Request, NgramIndex] = defaultdict(NgramIndex)

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        if not 0 < len(room) <= self.most_replies:
            return {}
        share = MAX_ROWS_WITH_DRAFTS // len(room) - 1
        return {own: self._indexes[own].propose(own.token_ids, min(most, share)) for own, most in room.items()}

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)


class NgramIndex:
    """Finds the earlier occurrences of one growing sequence's last tokens."""

    def __init__(self) -> None:
        self._text = bytearray()  # searched in C
        self._source = 0  # where the last draft was copied from
        self._proposed_at = 0

    def propose(self, token_ids: Sequence[int], most: int) -> Sequence[int]:
        """Returns up to `most` draft tokens. A short match gives a short draft, so a chance match wastes little."""
        self._text += array("i", token_ids[len(self._text) // _WIDTH :])
        end = len(token_ids)
        # While a passage is being copied, a later chance match of its last few tokens should not lead away from it.
        places = [self._source + end - self._proposed_at, self._last_occurrence(end)]
        length, source = max((_match_length(token_ids, place, most + 1), place) for place in places)
        if length < _SHORTEST_MATCH:
            return ()
        self._source, self._proposed_at = source, end
        return token_ids[source : source + min(most, length - 1)]

    def _last_occurrence(self, end: int) -> int:
        """Returns the position after the previous occurrence of the last few tokens, or 0."""
        wanted, limit = self._text[-_SHORTEST_MATCH * _WIDTH :], (end - 1) * _WIDTH
        while (start := self._text.rfind(wanted, 0, limit)) > 0 and start % _WIDTH:
            limit = start + len(wanted) - 1
        return start // _WIDTH + _SHORTEST_MATCH if start >= 0 else 0


def _match_length(token_ids: Sequence[int], place: int, most: int) -> int:
    """Returns how many of the tokens before `place` equal the sequence's last tokens."""
    most = min(max(most, _SHORTEST_MATCH), place) if place < len(token_ids) else 0
    return next((count for count in range(most) if token_ids[place - 1 - count] != token_ids[-1 - count]), most)

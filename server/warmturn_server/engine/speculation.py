"""Speculative decoding by prompt lookup: proposes what followed the same tokens earlier in the sequence."""

from array import array
from collections.abc import Sequence

_SHORTEST_MATCH = 3
_WIDTH = array("i").itemsize


class NgramProposer:
    """Proposes draft tokens for one sequence. They only save time: the model still decides every token."""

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

"""One sequence's sampling settings and state, in the form that both the host and the device sampler use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmturn_server.runtime.cuda.sampling_graphs import Method


class PenaltyWindow:
    """The distinct tokens among the last `size` of a growing sequence. Each new token costs the same to add."""

    def __init__(self, size: int | None) -> None:
        """A `size` of None is the whole sequence."""
        self._size = size
        self._start = self._end = 0
        self._counts: Counter[int] = Counter()
        self._ids = np.empty(256, np.intp)
        self._places: dict[int, int] = {}  # in `_ids`
        self.changes: dict[int, bool] = {}  # whether each token that came or went is in now; its reader clears it

    @property
    def ids(self) -> NDArray[np.intp]:
        """The distinct tokens, in no order."""
        return self._ids[: len(self._places)]

    def advance(self, history: Sequence[int], num_ahead: int = 0) -> None:
        """Moves the window's end to `num_ahead` tokens after `history`, which must extend the one before."""
        start = 0 if self._size is None else max(0, len(history) + num_ahead - self._size)
        left = history[self._start : min(start, self._end)]
        entered = [*history[start : self._start], *history[max(start, self._end) :]]
        self._start, self._end = start, len(history)
        self._counts.update(entered)
        for token_id in dict.fromkeys(entered):
            if token_id not in self._places:
                self._add(token_id)
        for token_id in left:
            self._counts[token_id] -= 1
            if not self._counts[token_id]:
                self._remove(token_id)

    def _add(self, token_id: int) -> None:
        if (place := len(self._places)) == len(self._ids):
            self._ids = np.resize(self._ids, 2 * place)
        self._ids[place], self._places[token_id], self.changes[token_id] = token_id, place, True

    def _remove(self, token_id: int) -> None:
        last = int(self._ids[len(self._places) - 1])
        self._places[last] = place = self._places[token_id]
        self._ids[place], self.changes[token_id] = last, False
        del self._places[token_id], self._counts[token_id]


@dataclass(eq=False)
class RowSampling:
    """What the device needs in order to sample a sequence's next token. It lasts as long as the request."""

    method: Method
    settings: tuple[float, ...]  # the columns of `Setting` from REPEAT_PENALTY on
    bias: Mapping[int, float]
    penalty_window: PenaltyWindow | None
    random: float  # for the next token
    history: Sequence[int] = ()  # the request's own list, which grows
    is_ahead: bool = False  # a token follows `history` that only the device has yet
    place: int = 0  # of the latest token, among those that the device keeps

"""One sequence's sampling settings and state, in the form that both the host and the device sampler use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

MAX_SMALL_TOP_K = 64


class Method(Enum):
    """Which of a GPU's graphs samples a row. Each does no more passes over the vocabulary than its settings need."""

    GREEDY = auto()
    SMALL_TOP_K = auto()
    UNRANKED = auto()  # temperature and min-p
    TOP_P = auto()
    LARGE_TOP_K = auto()  # and top-p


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

    def advance(self, history: Sequence[int]) -> None:
        """Moves the window to the end of `history`, which must extend the one before."""
        start = self._start_at(len(history))
        left, entered = history[self._start : min(start, self._end)], history[max(start, self._end) :]
        self._start, self._end = start, len(history)
        self._counts.update(entered)
        for token_id in dict.fromkeys(entered):
            if token_id not in self._places:
                self._add(token_id)
        for token_id in left:
            self._counts[token_id] -= 1
            if not self._counts[token_id]:
                self._remove(token_id)

    def changes_after(self, history: Sequence[int], draft: Sequence[int]) -> dict[int, bool]:
        """Returns the `changes` that going on from the end of `history` would make."""
        start, net = self._start_at(len(history) + len(draft)), Counter(draft)
        net.subtract([*history[self._start : start], *draft[: max(0, start - len(history))]])
        return {token_id: self._counts[token_id] + count > 0 for token_id, count in net.items()}

    def _start_at(self, length: int) -> int:
        return 0 if self._size is None else max(0, length - self._size)

    def _add(self, token_id: int) -> None:
        if (place := len(self._places)) == len(self._ids):
            self._ids = np.resize(self._ids, 2 * place)
        self._ids[place], self._places[token_id], self.changes[token_id] = token_id, place, True

    def _remove(self, token_id: int) -> None:
        last = int(self._ids[len(self._places) - 1])
        self._places[last] = place = self._places[token_id]
        self._ids[place], self.changes[token_id] = last, False
        del self._places[token_id], self._counts[token_id]


@dataclass
class ReplyPenalties:
    """The presence and frequency penalties, which count only the reply's own tokens."""

    presence: float
    frequency: float
    counts: Counter[int] = field(default_factory=Counter)
    changed: set[int] = field(default_factory=set)  # its reader clears it

    def add(self, token_id: int) -> None:
        """Counts a token."""
        self.counts[token_id] += 1
        self.changed.add(token_id)

    def of(self, token_id: int, num_more: int = 0) -> float:
        """Returns what to subtract from the logit of a token that the reply has."""
        return self.presence + self.frequency * (self.counts[token_id] + num_more)


@dataclass(eq=False)
class RowSampling:
    """What the device needs in order to sample a sequence's next tokens. It lasts as long as the request."""

    method: Method
    settings: tuple[float, ...]  # the columns of `Setting` from REPEAT_PENALTY on
    bias: Mapping[int, float] = field(default_factory=dict)
    penalty_window: PenaltyWindow | None = None
    reply_penalties: ReplyPenalties | None = None
    wants_logprobs: bool = False
    # The rest is of one step. It may change until the step before has given its tokens.
    history: Sequence[int] = ()
    draft: Sequence[int] = ()
    randoms: Sequence[float] = ()  # one for each row to sample, which may be fewer than the step has
    masks: Sequence[NDArray[np.bool_]] = ()  # the tokens that are forbidden in each of those, under a grammar
    place: int = 0  # of its first token, among those that the device keeps

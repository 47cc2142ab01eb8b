"""Speculative decoding: the interface of what proposes draft tokens, and the drafts that need no model."""

import sys
import time
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from itertools import cycle, islice, takewhile

from warmturn_server.engine.draft_policy import Acceptance, Candidate, DraftPolicy
from warmturn_server.engine.request import Request
from warmturn_server.runtime.batch import ScheduledTokens
from warmturn_server.runtime.prompt import Prompt

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32  # a longer one is hardly more likely to go on
_MOST_REPLIES = 32  # each costs the host a search in every step
_LEAD_IN = 6  # a prediction starts as a match of this length
_END = chr(sys.maxunicode)  # of a prediction. No token has this id
_SHARE_TO_WAIT = 0.15  # of a step, for grammars to say what they force


class Proposer:
    """Proposes draft tokens, which only save time: the served model decides every token. This one proposes none."""

    # A draft follows a token that the host knows, so while this is set a GPU's steps do not run ahead.
    needs_tokens = False

    @property
    def run_seconds(self) -> float:
        """The total time that it has spent inside ONNX Runtime."""
        return 0

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        """Returns drafts for some of the requests in `room`, which has the most tokens that each may get."""
        return {}

    def observe_step(self, batch: Collection[ScheduledTokens], seconds: float) -> None:
        """Learns how long the served model took."""

    def release(self, request: Request) -> None:
        """Learns that a request has ended."""

    def trim(self, cache_key: Hashable, keep: Prompt) -> None:
        """Follows `Engine.trim`, if it has caches of its own."""

    def commit(self, cache_key: Hashable, stored: Prompt, new_key: Hashable) -> None:
        """Follows `Engine.commit`, if it has caches of its own."""


class PromptLookup(Proposer):
    """Proposes the tokens that a reply's grammar forces, and those that once followed its longest match."""

    def __init__(self, policy: DraftPolicy, num_token_ids: int, least_chance: float = 0) -> None:
        """Matches below `least_chance` are left to the next proposer."""
        self._policy, self._num_token_ids, self._least_chance = policy, num_token_ids, least_chance
        self._matches: dict[Request, LongestMatch] = {}

    def propose(
        self, batch: Mapping[Request, ScheduledTokens], room: Mapping[Request, int], running: Container[Request]
    ) -> Mapping[Request, Sequence[int]]:
        self.needs_tokens, policy = False, self._policy
        if len(batch) > _MOST_REPLIES or sum([len(part.token_ids) for part in batch.values()]) >= policy.most_rows:
            return {}
        deadline = time.monotonic() + _SHARE_TO_WAIT * policy.target.seconds[0]
        guesses = {
            request: guess
            for request, part in batch.items()
            if request in room or (request.num_in_flight and part.token_ids)
            if (
                guess := self._guess(request, room.get(request, policy.most_draft_tokens), deadline * (request in room))
            )
        }
        if not guesses:
            return {}
        step = policy.target.plan(batch.values(), len(guesses))
        counts = policy.choose(step, [candidate for _, candidate in guesses.values()], needs_first_rows=True)
        chosen = list(zip(guesses.items(), counts, strict=True))
        # To stop running ahead costs a GPU the host's time in each step, so the gain must be clear.
        gain = sum(candidate.gain(count) for (_, (_, candidate)), count in chosen) - len(chosen)
        self.needs_tokens = gain > len(batch) / 2
        return {request: draft[: count - 1] for (request, (draft, _)), count in chosen if request in room}

    def observe_step(self, batch: Collection[ScheduledTokens], seconds: float) -> None:
        if len(batch) <= _MOST_REPLIES:
            self._policy.target.observe(batch, seconds)

    def release(self, request: Request) -> None:
        self._matches.pop(request, None)

    def _guess(self, request: Request, most: int, deadline: float) -> tuple[list[int], Candidate] | None:
        if request not in self._matches:
            self._matches[request] = LongestMatch(request.token_ids, request.prediction)
        (match := self._matches[request]).follow(request.token_ids)
        following = match.following(most) if match.chance > self._least_chance else []
        draft = list(takewhile(self._num_token_ids.__gt__, following))  # an image's tokens may be beyond them
        forced = list(request.forced_tokens(max(0, deadline - time.monotonic()))[:most])
        draft = draft if draft[: len(forced)] == forced else forced
        return (draft, Candidate(1, match.chance, 1 + len(draft), len(forced))) if draft else None


class LongestMatch:
    """Follows the longest earlier occurrence of a growing sequence's last tokens, in itself or in a prediction."""

    def __init__(self, token_ids: Sequence[int], prediction: Sequence[int] = ()) -> None:
        # A character for each token, so that it is searched in C.
        lead = _as_text([*token_ids[-1 - _LEAD_IN : -1], *prediction]) + _END if prediction else ""
        self._text, self._num_leading = lead + _as_text(token_ids), len(lead)
        self._end = self._length = 0  # of the match
        self._acceptance = Acceptance()
        self._lengthen()

    @property
    def chance(self) -> float:
        """That the sequence goes on as its match did."""
        return self._acceptance.chance(self._uncertainty) if self._length else 0

    def follow(self, token_ids: Sequence[int]) -> None:
        """Takes in the sequence's new tokens. It learns from each, whether that was drafted or not."""
        for token in _as_text(token_ids[len(self._text) - self._num_leading :]):
            if self._length:
                self._acceptance.observe(self._uncertainty, goes_on := self._text[self._end] == token)
                self._end, self._length = self._end + 1, min(self._length + 1, _LONGEST_MATCH) * goes_on
            self._text += token
        self._lengthen()

    def following(self, most: int) -> list[int]:
        """Returns what followed the match. If that runs into the sequence's own end, it repeats."""
        text = "".join(islice(cycle(self._text[self._end : self._end + most]), most)) if self._length else ""
        return list(map(ord, text.partition(_END)[0]))

    @property
    def _uncertainty(self) -> float:
        return 2.4 / (self._length + 1)

    def _lengthen(self) -> None:
        text, limit = self._text, len(self._text) - 1
        while self._length < _LONGEST_MATCH:
            length = max(_SHORTEST_MATCH, self._length + 1)
            if (start := text.rfind(text[-length:], 0, limit)) < 0:
                return
            self._end = limit = start + length
            while length < min(_LONGEST_MATCH, limit) and text[limit - length - 1] == text[-length - 1]:
                length += 1
            self._length = length


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))

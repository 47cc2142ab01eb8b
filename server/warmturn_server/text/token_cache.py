"""Remembers the tokens of recent prompts in parts, so that a turn tokenizes only what is new in its history."""

import hashlib
import math
import threading
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warmturn_server.text.tokenizer import Tokenizer, TooManyTokensError
from warmturn_server.util.fair_pool import checkpoint, running_tenant

_LEAST_CHARACTERS = 1024  # of a part
_MOST_TOKENS = 4 << 20
_KEPT_SECONDS = 600  # after its last use


class _Entry(NamedTuple):
    token_ids: Sequence[int]
    owner: str  # the last to use it, which has that text whoever else does
    used_at: float


class TokenCache:
    """A part reaches from one control token to a later one, and no token depends on the text beyond those.

    Tenants share no entry, or one could tell from its latency what another has sent. Any thread may call it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self._keys_by_owner: dict[str, set[bytes]] = {}
        self._num_tokens = 0

    def encode(self, pieces: Sequence[str], most: float = math.inf, owner: str = "") -> list[int]:
        """Does what `Tokenizer.encode` does. `owner` is the cache key of the session whose text it is, if any."""
        token_ids: list[int] = []
        for start, stop in _parts(pieces):
            # Neighbours overlap in one control token, which may take the spaces on either side of it.
            part = [*[""] * (start % 2), *pieces[start : stop + 1], *[""] * (stop % 2)]
            try:
                left = most - len(token_ids)
                own = self._cached(part, left, owner) if stop % 2 else self._tokenizer.encode(part, left)
            except TooManyTokensError as error:
                raise TooManyTokensError(len(token_ids) + error.count) from None
            if start and (own[:1] and own[0]) != token_ids[-1]:  # a token that counts only as a whole word
                return self._tokenizer.encode(pieces, most)
            token_ids[len(token_ids) - bool(start) :] = own
            if len(token_ids) > most and stop % 2:
                raise TooManyTokensError(len(token_ids))
            checkpoint()
        return token_ids

    def expire(self) -> None:
        """Forgets the parts that have not been used for a while, or that are beyond the budget."""
        with self._lock:
            while self._entries:
                key, oldest = next(iter(self._entries.items()))
                if self._num_tokens <= _MOST_TOKENS and oldest.used_at > time.monotonic() - _KEPT_SECONDS:
                    break
                self._remove(key)

    def owners(self) -> list[str]:
        """Returns the cache keys of the sessions that have parts here."""
        with self._lock:
            return [owner for owner in self._keys_by_owner if owner]

    def forget(self, owner: str) -> None:
        """Forgets a session's parts."""
        with self._lock:
            for key in list(self._keys_by_owner.get(owner, ())):
                self._remove(key)

    def _remove(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self._num_tokens -= len(entry.token_ids)
            self._keys_by_owner[entry.owner].remove(key)
            if not self._keys_by_owner[entry.owner]:
                del self._keys_by_owner[entry.owner]

    def _cached(self, part: Sequence[str], most: float, owner: str) -> Sequence[int]:
        texts = running_tenant(), *part
        sizes = array("q", [len(texts), *map(len, texts)]).tobytes()
        key = hashlib.sha256(sizes + "".join(texts).encode(errors="surrogatepass")).digest()
        found = self._entries.get(key)
        token_ids = found.token_ids if found else array("i", self._tokenizer.encode(part, most))
        with self._lock:
            self._remove(key)
            self._entries[key] = _Entry(token_ids, owner, time.monotonic())
            self._keys_by_owner.setdefault(owner, set()).add(key)
            self._num_tokens += len(token_ids)
        if not found:
            self.expire()
        return token_ids


def _parts(pieces: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the indices of each part's first and last piece. A longer prompt has the same ones, but for the last."""
    start = size = 0
    for index in range(1, len(pieces), 2):
        if (size := size + len(pieces[index - 1]) + len(pieces[index])) >= _LEAST_CHARACTERS:
            yield start, index
            start, size = index, 0
    yield start, len(pieces) - 1

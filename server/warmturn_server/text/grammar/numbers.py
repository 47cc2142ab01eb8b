"""Bounds the digits of a JSON number. llguidance does not, and a small model may write them until `max_tokens`."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Before the point, and after it. That holds any 64-bit integer, and a double's precision.
MAX_DIGITS, MAX_EXPONENT_DIGITS = 20, 2
_END_OF_NUMBER = re.compile(rb"\d[eE][+-]?(?P<exponent>\d*)\Z|(?P<digits>\d+)\Z")


class NumberLimit:
    """Narrows a grammar's token masks, for one vocabulary."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self.num_token_ids = len(token_bytes)
        self._leading_digits = np.array([len(data) - len(data.lstrip(b"0123456789")) for data in token_bytes])
        # Either may come next only inside a string, whose digits are not limited.
        self._string_ids = [token_id for token_id, data in enumerate(token_bytes) if data in (b'"', b"x")]

    def latest_bytes(self, earlier: bytes, token_id: int) -> bytes:
        """Returns as much of a reply's end as `narrow` needs, after one more token."""
        return (earlier + (self._token_bytes[token_id] or b" "))[-MAX_DIGITS:]

    def narrow(self, allowed: NDArray[np.bool_], latest_bytes: bytes) -> NDArray[np.bool_]:
        """Returns the allowed tokens without those that make a number too long, unless its schema leaves no others."""
        if not (end := _END_OF_NUMBER.search(latest_bytes)) or allowed[self._string_ids].any():
            return allowed
        room = MAX_DIGITS - len(end["digits"]) if end["digits"] else MAX_EXPONENT_DIGITS - len(end["exponent"])
        narrowed = allowed & (self._leading_digits <= max(0, room))
        return narrowed if narrowed.any() else allowed

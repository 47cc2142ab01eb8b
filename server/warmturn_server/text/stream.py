"""Turns generated tokens into text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from warmturn_server.text.vocabulary import Vocabulary


class StopFilter:
    """Holds back text that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        # The stop that ends first wins, so the result does not depend on how the text was split.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        safe = min((_start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_unfinished(stop: str, text: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


class TextStream:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = (), *, continues_text: bool = False) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._may_drop_space = vocabulary.drops_leading_space and not continues_text
        # The tokenizers library's own stream stalls on a real U+FFFD, and cannot be flushed.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._filter = StopFilter(stops)

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token_id: int) -> str:
        data = self._token_bytes[token_id]
        if data and self._may_drop_space:
            data, self._may_drop_space = data.removeprefix(b" "), False
        return self._filter.push(self._decoder.decode(data))

    def flush(self) -> str:
        """The rest of the text, once no more tokens will come."""
        if self.stopped:
            return ""
        return self._filter.push(self._decoder.decode(b"", final=True)) + self._filter.flush()

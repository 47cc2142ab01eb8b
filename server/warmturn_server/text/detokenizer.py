"""Turns generated tokens into text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from warmturn_server.text.reply import Part, ReplyParser, start_of_unfinished
from warmturn_server.text.tokenizer import Tokenizer


class StopFilter:
    """Holds back text that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False
        self.stop_string = ""

    def push(self, text: str) -> str:
        """Returns the text that is safe to send. Sets `stopped` once a stop string is complete."""
        text, self._held = self._held + text, ""
        # The stop that ends first wins, so the result does not depend on how the text was split.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            end, start = min(matches)
            self.stop_string = text[start:end]
            return text[:start]
        safe = min((start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns the text that was held back."""
        held, self._held = self._held, ""
        return held


class Detokenizer:
    """Decodes tokens one by one, parses the text, and looks for stop strings in what is left as plain text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        parser: ReplyParser | None = None,
        *,
        drops_leading_space: bool | None = None,
        keeps_special_tokens: bool = False,
    ) -> None:
        """Unless `drops_leading_space` says otherwise, it does with a first space what the tokenizer would."""
        self._token_bytes = tokenizer.vocabulary.token_bytes
        self._parser = parser or ReplyParser()
        # Special tokens have no text, but the parser must see those that are its tags.
        tags = tokenizer.control_ids if keeps_special_tokens else self._parser.tags
        self._tags = {tokenizer.control_ids.get(tag): tag.encode() for tag in tags}
        self._may_drop_space = (
            tokenizer.vocabulary.drops_leading_space if drops_leading_space is None else drops_leading_space
        )
        # The tokenizers library's own stream stalls on a real U+FFFD, and cannot be flushed.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._filter = StopFilter(stops)
        self._has_stops = bool(stops)
        # A special token has no text in which to find its spelling.
        spelled = {tokenizer.control_ids.get(stop): stop for stop in stops}
        self._stops_by_id = {i: stop for i, stop in spelled.items() if i is not None and not self._token_bytes[i]}

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been found."""
        return self._filter.stopped

    @property
    def stop_string(self) -> str:
        """The stop string that has been found, if any."""
        return self._filter.stop_string

    @property
    def unfinished_call(self) -> str:
        """The end of the text, if that is a tool call's beginning. It is known after `flush`."""
        return self._parser.unfinished_call

    def push(self, token_id: int, *, may_stop: bool = True) -> list[Part]:
        """Takes a token, and returns the parts of the reply that it completes."""
        if may_stop and token_id in self._stops_by_id:
            parts, self._filter.stopped, self._filter.stop_string = self.flush(), True, self._stops_by_id[token_id]
            return parts
        data = self._tags.get(token_id) or self._token_bytes[token_id]
        if data and self._may_drop_space:
            data, self._may_drop_space = data.removeprefix(b" "), False
        parts = self._parser.push(self._decoder.decode(data))
        return self._until_stop(parts) if self._has_stops and may_stop else parts

    def flush(self) -> list[Part]:
        """Returns what was held back, once no more tokens will come."""
        parts = self._until_stop(self._parser.push(self._decoder.decode(b"", final=True), final=True))
        return [part for part in (*parts, self._filter.flush()) if part]

    def _until_stop(self, parts: list[Part]) -> list[Part]:
        passed: list[Part] = []
        for part in parts:
            if not self.stopped:
                passed += [self._filter.push(part)] if isinstance(part, str) else [self._filter.flush(), part]
        return [part for part in passed if part]

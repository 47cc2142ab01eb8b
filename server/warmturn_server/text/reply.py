"""Finds reasoning and tool calls in a reply as it arrives. The result does not depend on how the text is split."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from warmturn_server.models.files import Json
from warmturn_server.text.markup import TAG, THINK, ReasoningFormat
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.call_format import CallFormat

_MOST_CALLS_IN_REASONING = 64


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the model's reasoning, apart from its answer."""

    text: str


Part = str | Reasoning | ToolCall


def start_of_unfinished(marker: str, text: str) -> int:
    """Returns where the end of `text` starts to spell `marker`, or else the text's length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class ReplyParser:
    """A state machine that splits a reply into text, reasoning and tool calls.

    Whitespace that only sets a call or reasoning apart is dropped, since templates write their own.
    """

    def __init__(
        self,
        call_format: CallFormat | None = None,
        schemas: Mapping[str, Json] | None = None,
        reasoning: ReasoningFormat = THINK,
        *,
        separates_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        is_constrained: bool = False,
        prefix: str = "",
    ) -> None:
        """`schemas` are those of the tools that may be called. The reply's text starts with `prefix`.

        Once a constrained answer has begun, all of it is text, even a string in it that spells a tag.
        """
        self.format, self.schemas, self._reasoning = call_format, schemas or {}, reasoning
        self._separates = separates_reasoning
        # A channel's header would be no use in the text, and its template refuses one there.
        self._shown = THINK if reasoning.framing else reasoning
        # Reasoning that stays in the text is still followed, because a call that it muses on is no call.
        follows = separates_reasoning or reasoning != THINK or (call_format is not None and not is_constrained)
        self._openings = call_format.openings if call_format else []
        markers = [reasoning.opening, *reasoning.framing] * follows + self._openings
        self._first_markers = markers + ["{"] * bool(call_format and not call_format.opening)
        self._later_markers = [] if is_constrained else markers
        self.tags = TAG.findall(" ".join([*markers, reasoning.closing * follows])) + (
            call_format.tags if call_format else []
        )
        self._state: Callable[[bool], bool] = self._in_reasoning if follows and starts_in_reasoning else self._in_text
        self._held = self._space = ""
        self._searched = 0  # of a call's text, for its closing
        self._has_text = self._has_reasoning = self._follows_call = False
        self._parts: list[Part] = [prefix] if prefix else []
        self.num_calls_begun = 0
        self.unfinished_call = ""  # the reply's last text, if that began as a call

    @property
    def open_call(self) -> str:
        """The text of the call that is being written, from its opening on. Empty between calls."""
        return self._held if self._state == self._in_call else ""

    def push(self, text: str, *, final: bool = False) -> list[Part]:
        """Takes more text, and returns the parts that it completes. `final` releases all that is held."""
        if self._first_markers:
            self._held += text
        elif text:
            self._parts.append(text)
        while self._first_markers and self._state(final):
            pass
        if final and not self._follows_call:
            self._release_space()
        parts, self._parts = self._parts, []
        return parts

    # A state takes what it can from `_held`, and returns whether the next state should run at once.

    def _in_text(self, final: bool) -> bool:
        start, marker = self._find(self._later_markers if self._has_text else self._first_markers, final)
        if not self._has_text and self._held[:start].strip():
            self._has_text = True
            return True
        self._say(self._take(start))
        if marker == self._reasoning.opening:
            self._take(len(marker))
            if not self._separates:
                self._say(self._shown.opening)
            elif not self._has_text:
                self._space = ""
            self._state, self._has_reasoning = self._in_reasoning, False
        elif marker in self._reasoning.framing:
            self._take(len(marker))
        elif marker:
            self._state, self._searched = self._in_call, len(marker)
            self.num_calls_begun += 1
        return bool(marker)

    def _in_reasoning(self, final: bool) -> bool:
        """A model may go straight from its reasoning to its calls. So text is held from a call's opening on."""
        end, closing = self._find([self._reasoning.closing], final)
        if not closing:
            end = min(end, self._start_of_last_calls() if final else self._find(self._openings, final)[0])
        if not self._separates:
            self._say(self._take(end) + (closing and self._shown.closing))
        elif thought := self._take(len(self._held[:end].rstrip("\n"))).lstrip("" if self._has_reasoning else "\n"):
            self._parts.append(Reasoning(thought))
            self._has_reasoning = True
        if closing:
            self._held = self._held.partition(closing)[2]
            self._state = self._after_reasoning if self._separates and self._reasoning.gap.isspace() else self._in_text
        elif final and self._held.strip():
            self._state = self._in_text
        return self._state != self._in_reasoning

    def _start_of_last_calls(self) -> int:
        """Returns the position from which the held text is nothing but whole calls, or else its length."""
        starts = sorted(
            match.start() for opening in self._openings for match in re.finditer(re.escape(opening), self._held)
        )
        for start in starts[-_MOST_CALLS_IN_REASONING:]:
            rest = self._held[start:]
            while rest and (length := self._parse(rest)[1]):
                rest = rest[length:].lstrip()
            if not rest:
                return start
        return len(self._held)

    def _after_reasoning(self, final: bool) -> bool:
        if self._held in ("", "\n") and not final:
            return False
        if not self._has_text:
            self._held = self._held.removeprefix("\n").removeprefix("\n")
        self._state = self._in_text
        return True

    def _in_call(self, final: bool) -> bool:
        call_format = self.format
        assert call_format is not None
        while call_format.closing and (start := self._held.find(call_format.closing, self._searched)) >= 0:
            self._searched = start + len(call_format.closing)
            text = self._held[: self._searched]
            if (parsed := self._parse(text))[0] or not call_format.is_unfinished(
                text
            ):  # or a string spells the closing
                return self._end_call(*parsed, self._searched)
        if not call_format.closing and not call_format.is_unfinished(self._held):
            return self._end_call([], 0, 1)
        if final:
            calls, length = self._parse(self._held)
            self.unfinished_call = "" if calls else self._held
            return self._end_call(calls, length, len(self._held))
        return False

    def _parse(self, text: str) -> tuple[list[ToolCall], int]:
        with suppress(ValueError):
            if self.format:
                return self.format.parse(text, self.schemas)
        return [], 0

    def _end_call(self, calls: list[ToolCall], length: int, length_if_broken: int) -> bool:
        if calls:
            self._take(length)
            self._parts += calls
            self._space, self._follows_call, self.unfinished_call = "", True, ""
        else:  # a sound call may start inside a broken one
            assert self.format is not None
            search = self._held.rfind if self.format.closing else self._held.find
            inner = search(self._openings[0], 1, length_if_broken)
            self._say(self._take(inner if inner > 0 else length_if_broken))
            self._has_text = True
        self._state = self._in_text
        return True

    def _find(self, markers: list[str], final: bool) -> tuple[int, str]:
        """Returns the first marker and its position, or else the position from which one may be arriving."""
        arriving = min(
            (start_of_unfinished(marker, self._held) for marker in markers if not final), default=len(self._held)
        )
        found = [(start, marker) for marker in markers if 0 <= (start := self._held.find(marker)) < arriving]
        return min(found, default=(arriving, ""))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._parts.append(self._space + words)
            self._space, self._follows_call = "", False
        self._space += text[len(words) :]

    def _release_space(self) -> None:
        if self._space:
            self._parts.append(self._space)
            self._space = ""

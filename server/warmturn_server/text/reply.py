"""Finds reasoning and tool calls in a reply as it arrives. The result does not depend on how the text is split."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from warmturn_server.text.messages import ToolCall

THINK, END_THINK = "<think>", "</think>"
GAP_AFTER_REASONING = "\n\n"


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the model's reasoning, apart from its answer."""

    text: str


Part = str | Reasoning | ToolCall


class CallSyntax(Protocol):
    """How a model writes tool calls."""

    opening: str
    closing: str  # empty for a call that is the whole reply

    def parse(self, text: str) -> list[ToolCall]:
        """Returns the calls in `text`, which runs from the opening through the closing. Raises ValueError."""

    def is_unfinished(self, text: str) -> bool:
        """Returns whether a call that starts like this may yet be completed."""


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
        syntax: CallSyntax | None = None,
        tool_names: Collection[str] = (),
        *,
        separates_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        is_constrained: bool = False,
    ) -> None:
        """Once a constrained answer has begun, all of it is text, even a string in it that spells a tag."""
        self._syntax = syntax
        self._tool_names = tool_names
        self._separates = separates_reasoning
        # Reasoning that stays in the text is still followed, because a call that it muses on is no call.
        follows_reasoning = separates_reasoning or (syntax is not None and not is_constrained)
        self._first_markers = [THINK] * follows_reasoning + ([syntax.opening] if syntax else [])
        whole_reply = syntax.opening if syntax and not syntax.closing else None
        self._later_markers = [] if is_constrained else [item for item in self._first_markers if item != whole_reply]
        self.tags = [THINK, END_THINK] * follows_reasoning + ([syntax.opening, syntax.closing] if syntax else [])
        self._state: Callable[[bool], bool] = (
            self._in_reasoning if follows_reasoning and starts_in_reasoning else self._in_text
        )
        self._held = self._space = ""
        self._searched = 0  # of a call's text, for its closing
        self._has_text = self._has_reasoning = self._follows_call = False
        self._parts: list[Part] = []

    def push(self, text: str, *, final: bool = False) -> list[Part]:
        """Takes more text, and returns the parts that it completes. `final` releases all that is held."""
        if not self._first_markers:
            return [text] if text else []
        self._held += text
        while self._state(final):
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
        if marker == THINK:
            self._take(len(THINK))
            if not self._separates:
                self._say(THINK)
            elif not self._has_text:
                self._space = ""
            self._state, self._has_reasoning = self._in_reasoning, False
        elif marker:
            self._state, self._searched = self._in_call, len(marker)
        return bool(marker)

    def _in_reasoning(self, final: bool) -> bool:
        start, marker = self._find([END_THINK], final)
        if not self._separates:
            self._say(self._take(start + len(marker)))
        else:
            thought = self._take(len(self._held[:start].rstrip("\n")))
            if thought := thought if self._has_reasoning else thought.lstrip("\n"):
                self._parts.append(Reasoning(thought))
                self._has_reasoning = True
            if marker:
                self._held = self._held.partition(END_THINK)[2]
        if marker:
            self._state = self._after_reasoning if self._separates else self._in_text
        return bool(marker)

    def _after_reasoning(self, final: bool) -> bool:
        if self._held in ("", "\n") and not final:
            return False
        if not self._has_text:
            self._held = self._held.removeprefix("\n").removeprefix("\n")
        self._state = self._in_text
        return True

    def _in_call(self, final: bool) -> bool:
        syntax = self._syntax
        assert syntax is not None
        while syntax.closing and (start := self._held.find(syntax.closing, self._searched)) >= 0:
            self._searched = start + len(syntax.closing)
            if not syntax.is_unfinished(self._held[: self._searched]):  # or else a string spells the closing
                return self._end_call(syntax, self._searched)
        if final or not (syntax.closing or syntax.is_unfinished(self._held)):
            return self._end_call(syntax, len(self._held))
        return False

    def _end_call(self, syntax: CallSyntax, length: int) -> bool:
        try:
            calls = syntax.parse(self._held[:length])
        except ValueError:
            calls = []
        if calls and all(call.name in self._tool_names for call in calls):
            self._take(length)
            self._parts += calls
            self._space, self._follows_call = "", True
        else:  # a sound call may start inside a broken one
            inner = self._held.rfind(syntax.opening, 1, length) if syntax.closing else len(syntax.opening)
            self._say(self._take(inner if inner > 0 else length))
            self._has_text = True
        self._state = self._in_text
        return True

    def _find(self, markers: list[str], final: bool) -> tuple[int, str]:
        """Returns the first marker and its position, or else the position from which one may be arriving."""
        if found := [(start, marker) for marker in markers if (start := self._held.find(marker)) >= 0]:
            return min(found)
        starts = (start_of_unfinished(marker, self._held) for marker in markers if not final)
        return min(starts, default=len(self._held)), ""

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

"""Turns a conversation into token ids, such that no message can write a control token."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from warmturn_server.errors import RequestError
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.tokenizer import Tokenizer


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str


class PromptRenderer:
    """Renders to pieces for `Tokenizer.encode`: plain text and control tokens in turn.

    Control tokens spelled out in a message are hidden from the template, and put back as text afterwards.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._splitter = re.compile(f"({tokenizer.control_pattern.pattern})")
        self._spellings = {str(token_id): text for text, token_id in tokenizer.control_ids.items()}
        # Letters and digits pass through any filter that a template may apply.
        self._veil, self._open, self._close = (f"x{secrets.token_hex(12)}" for _ in range(3))
        self._hidden = re.compile(rf"{self._veil}(\d*)x")

    def render(self, messages: Sequence[Message], *, for_reply: bool, now: datetime) -> list[str]:
        try:
            return self._render(messages, for_reply, now)
        except RequestError:
            # Some templates refuse an empty reply, and one such turn would end the session. They get a veiled nothing.
            padded = [
                Message(item.role, f"{self._veil}x") if item.role is Role.ASSISTANT and not item.text.strip() else item
                for item in messages
            ]
            if padded == list(messages):
                raise
            return self._render(padded, for_reply, now)

    def _render(self, messages: Sequence[Message], for_reply: bool, now: datetime) -> list[str]:
        def split(disguise_in_replies: Callable[[re.Match[str]], str]) -> list[str]:
            disguised = [
                {
                    "role": message.role.value,
                    "content": self._splitter.sub(
                        disguise_in_replies if message.role is Role.ASSISTANT else self._hide, message.text
                    ),
                }
                for message in messages
            ]
            return self._splitter.split(self._template.render(disguised, for_reply=for_reply, now=now))

        pieces = None
        if any(message.role is Role.ASSISTANT and self._splitter.search(message.text) for message in messages):
            # A template must see `</think>` in a reply to strip old reasoning. A second, fenced
            # rendering tells which of the control tokens that remain came from a reply.
            pieces = self._demote_fenced(split(lambda token: token[0]), split(self._fence))
        return [self._hidden.sub(self._reveal, piece) for piece in pieces or split(self._hide)]

    def _hide(self, token: re.Match[str]) -> str:
        return f"{self._veil}{self._tokenizer.control_ids[token[0]]}x"

    def _reveal(self, hidden: re.Match[str]) -> str:
        return self._spellings.get(hidden[1], "")

    def _fence(self, token: re.Match[str]) -> str:
        return self._open + token[0] + self._close

    def _demote_fenced(self, plain: list[str], fenced: list[str]) -> list[str] | None:
        """`plain` with the fenced control tokens joined to the text around them; None if the two disagree."""
        if plain[1::2] != fenced[1::2]:
            return None
        pieces = [[plain[0]]]
        for index in range(1, len(plain), 2):
            if fenced[index - 1].endswith(self._open) and fenced[index + 1].startswith(self._close):
                pieces[-1] += plain[index : index + 2]
            else:
                pieces += [[plain[index]], [plain[index + 1]]]
        return ["".join(parts) for parts in pieces]

"""A session and its committed turns, as immutable values."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from warmturn_server.sessions.events import Answer
from warmturn_server.sessions.settings import Settings
from warmturn_server.text.messages import Conversation, Message, Role, Tool

DEFAULT_TENANT = "default"


class SessionKey(NamedTuple):
    tenant: str
    id: str


@dataclass(frozen=True, slots=True)
class TurnRequest:
    messages: tuple[Message, ...]
    settings: Settings
    tools: tuple[Tool, ...] = ()


@dataclass(frozen=True, slots=True)
class CommittedTurn:
    """What a retry needs: the request, to recognise it, and the answer."""

    request: TurnRequest
    answer: Answer


def new_etag() -> str:
    return secrets.token_hex(8)


def _now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class Session:
    key: SessionKey
    system_prompt: str
    settings: Settings
    messages: tuple[Message, ...] = ()
    raw: bool = False  # its texts are joined, with no chat template
    tools: tuple[Tool, ...] = ()
    num_omitted: int = 0  # messages that the last prompt left out
    turns: Mapping[str, CommittedTurn] = field(default_factory=dict)  # by request id
    etag: str = field(default_factory=new_etag)
    history_id: str = field(default_factory=new_etag)  # changes when messages are removed
    created_at: datetime = field(default_factory=_now)
    updated_at: datetime = field(default_factory=_now)
    # In tokens. They only tell a cache where the session is likely to return to.
    system_length: int = 0
    last_prompt_length: int = 0

    def conversation(self, settings: Settings, tools: tuple[Tool, ...] = ()) -> Conversation:
        system = (Message(Role.SYSTEM, self.system_prompt),) if self.system_prompt else ()
        return Conversation(system + self.messages, self.created_at, tools or self.tools, settings.options, self.raw)

    def landmarks(self, prompt_length: int) -> tuple[int, ...]:
        """Where a clear, a cancelled turn, and a reply that tokenizes differently go back to."""
        return self.system_length, self.last_prompt_length, prompt_length

    def changed(self, **changes: Any) -> "Session":
        return replace(self, **{"etag": new_etag(), "updated_at": _now(), **changes})

    def with_messages(self, *messages: Message) -> "Session":
        return self.changed(messages=self.messages + messages)

    def answered(self, request_id: str, turn: CommittedTurn) -> "Session":
        return self.changed(
            messages=(*self.messages, turn.answer.message),
            turns={**self.turns, request_id: turn} if request_id else self.turns,
            etag=turn.answer.finish.etag,
            last_prompt_length=turn.answer.finish.prompt_token_count,
            num_omitted=turn.answer.finish.omitted_message_count,
        )

    def cleared(self, system_prompt: str) -> "Session":
        return self.changed(system_prompt=system_prompt, messages=(), turns={}, num_omitted=0, history_id=new_etag())

"""A session and its committed turns, as immutable values."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from warmturn_server.sessions.settings import Settings
from warmturn_server.text.prompt import Message, Role

DEFAULT_TENANT = "default"


class SessionKey(NamedTuple):
    tenant: str
    id: str


class FinishReason(Enum):
    END_OF_TURN = auto()
    STOP = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    prompt_token_count: int
    cached_token_count: int
    generated_token_count: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    seed: int
    etag: str
    replayed: bool = False


@dataclass(frozen=True, slots=True)
class CommittedTurn:
    """What a retry needs: the request, to recognise it, and the reply."""

    messages: tuple[Message, ...]
    settings: Settings
    reply: Token
    finish: Finish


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
    turns: Mapping[str, CommittedTurn] = field(default_factory=dict)  # by request id
    etag: str = field(default_factory=new_etag)
    history_id: str = field(default_factory=new_etag)  # changes when messages are removed
    created_at: datetime = field(default_factory=_now)
    updated_at: datetime = field(default_factory=_now)
    # In tokens. They only tell a cache where the session is likely to return to.
    system_length: int = 0
    last_prompt_length: int = 0

    @property
    def conversation(self) -> tuple[Message, ...]:
        return (Message(Role.SYSTEM, self.system_prompt), *self.messages) if self.system_prompt else self.messages

    def landmarks(self, prompt_length: int) -> tuple[int, ...]:
        """Where a clear, a cancelled turn, and a reply that tokenizes differently go back to."""
        return self.system_length, self.last_prompt_length, prompt_length

    def changed(self, **changes: Any) -> "Session":
        return replace(self, **{"etag": new_etag(), "updated_at": _now(), **changes})

    def with_messages(self, *messages: Message) -> "Session":
        return self.changed(messages=self.messages + messages)

    def answered(self, request_id: str, turn: CommittedTurn) -> "Session":
        return self.changed(
            messages=(*self.messages, Message(Role.ASSISTANT, turn.reply.text)),
            turns={**self.turns, request_id: turn} if request_id else self.turns,
            etag=turn.finish.etag,
            last_prompt_length=turn.finish.prompt_token_count,
        )

    def cleared(self, system_prompt: str) -> "Session":
        return self.changed(system_prompt=system_prompt, messages=(), turns={}, history_id=new_etag())

"""The values that the client takes and returns. The protos describe each field in full."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal, TypedDict

Role = Literal["system", "user", "assistant", "tool"]


class Settings(TypedDict, total=False):
    """Given as keyword arguments. None is the same as leaving one out, except in `update`, where it removes it."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    repeat_penalty: float | None
    repeat_window: int | None
    token_bias: Mapping[int, float] | None
    ignore_eos: bool | None


@dataclass(frozen=True)
class Message:
    role: Role
    text: str


@dataclass(frozen=True)
class Token:
    text: str
    ids: tuple[int, ...]


class FinishReason(StrEnum):
    UNSPECIFIED = "unspecified"  # a reason that this client does not know yet
    END_OF_TURN = "end_of_turn"
    STOP = "stop"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"


@dataclass(frozen=True)
class Usage:
    prompt_token_count: int
    cached_token_count: int
    generated_token_count: int


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    usage: Usage
    timings: Timings
    seed: int
    etag: str
    replayed: bool

    @property
    def tokens_per_second(self) -> float | None:
        """From the first token to the last; None for a reply of one token."""
        return (self.usage.generated_token_count - 1) / self.timings.decode if self.timings.decode else None


@dataclass(frozen=True)
class Reply:
    text: str
    ids: tuple[int, ...]
    finish: Finish


@dataclass(frozen=True)
class SessionInfo:
    id: str
    etag: str
    system_prompt: str
    settings: Settings
    message_count: int
    routing_key: str
    create_time: datetime
    update_time: datetime
    raw: bool = False


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context_length: int
    device: str
    precision: str
    kv_layout: str
    fingerprint: str
    kv_dtype: str
    kv_capacity_tokens: int
    vocab_size: int
    default_settings: Settings

"""The record of one call, from which its log line, metrics and trace are made."""

import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from warmturn_server.errors import Reason

_FIELD_PATH = re.compile(r"[\w.\[\]-]{1,64}", re.ASCII)


class ReplyStats(Protocol):
    """The figures of a finished reply that telemetry reads."""

    @property
    def model(self) -> str: ...
    @property
    def prompt_token_count(self) -> int: ...
    @property
    def cached_token_count(self) -> int: ...
    @property
    def generated_token_count(self) -> int: ...
    @property
    def cache_source(self) -> str: ...
    @property
    def cache_miss(self) -> str | None: ...
    @property
    def queue_seconds(self) -> float: ...
    @property
    def prefill_seconds(self) -> float: ...
    @property
    def decode_seconds(self) -> float: ...


@dataclass(eq=False)
class Call:
    """What is known of a call so far. It never holds a prompt, a reply or a key."""

    service: str
    method: str
    request_id: str
    tenant: str = ""  # empty until it is authenticated
    session_id: str = ""
    code: str = "CANCELLED"  # stays so unless the call succeeds or fails by itself
    reason: str = ""
    refused_field: str = ""
    protocol: str = "grpc"
    replies: list[tuple[ReplyStats, float]] = field(default_factory=list)  # each with when it went to the engine
    started_at: float = field(default_factory=time.monotonic)

    def fail(self, reason: Reason, refused_field: str = "") -> None:
        """Records why the call failed. A field's name is kept only if it could be one of the API's."""
        self.code, self.reason = reason.code, reason.name
        self.refused_field = refused_field if _FIELD_PATH.fullmatch(refused_field) else ""

    def figures(self) -> dict[str, str | int]:
        """Returns its replies' token counts and the first one's cache outcome, for logs and traces."""
        if not self.replies:
            return {}
        names, (first, _) = ("prompt_token_count", "cached_token_count", "generated_token_count"), self.replies[0]
        counts = {name: sum(getattr(finish, name) for finish, _ in self.replies) for name in names}
        return {
            **counts,
            "model": first.model,
            "cache_source": first.cache_source,
            **({"cache_miss": first.cache_miss} if first.cache_miss else {}),
        }


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def record_reply(finish: ReplyStats, submitted_at: float) -> None:
    """Adds a finished reply to the record of the current call, if there is one."""
    if call := current_call.get():
        call.replies.append((finish, submitted_at))

"""What is known of one RPC."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from warmturn_server.generation.events import Finish


@dataclass
class Call:
    service: str
    method: str
    request_id: str
    tenant: str = ""  # until it is authenticated
    session_id: str = ""
    code: str = "CANCELLED"  # unless it gets to an end of its own
    reason: str = ""
    finish: Finish | None = None
    submitted_at: float = 0  # of the reply, to the engine
    started_at: float = field(default_factory=time.monotonic)

    def figures(self) -> dict[str, str | int]:
        names = ("prompt_token_count", "cached_token_count", "generated_token_count", "cache_source", "cache_miss")
        values = {name: getattr(self.finish, name) for name in names} if self.finish else {}
        return {name: value for name, value in values.items() if value is not None}


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def note_finish(finish: Finish, submitted_at: float) -> None:
    if call := current_call.get():
        call.finish, call.submitted_at = finish, submitted_at

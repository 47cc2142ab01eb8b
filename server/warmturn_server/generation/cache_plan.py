"""Which cache a job uses, which others it may draw on, and why it found less than it should have."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from warmturn_server.engine.request import CacheMiss, Job, Listener, Scratch


@dataclass(frozen=True)
class CachePlan:
    """The defaults are for a call without a session. Lengths are in tokens."""

    tenant: str
    group: str | None  # within the tenant, of the caches that it shares with; None shares with none
    key: Hashable = field(default_factory=Scratch)
    parent_key: Hashable = None
    system_length: int = 0
    last_prompt_length: int = 0
    has_history: bool = False

    def job(self, token_ids: list[int], listener: Listener, **more: Any) -> Job:
        # Where a clear, a cancelled turn, and a reply that tokenizes differently go back to.
        landmarks = self.system_length, self.last_prompt_length, len(token_ids)
        scope = None if self.group is None else (self.tenant, self.group)
        sharing: dict[str, Any] = {"tenant": self.tenant, "scope": scope, "parent_key": self.parent_key}
        return Job(self.key, token_ids, listener, landmarks=landmarks, **sharing, **more)

    def miss(self, job: Job, prompt_length: int) -> CacheMiss | None:
        expected = min(self.last_prompt_length, prompt_length - 1)
        if job.num_cached_tokens >= max(expected, 1):
            return None
        if job.miss:
            return job.miss
        if not expected and not self.has_history:
            return CacheMiss.NEW
        return CacheMiss.PROMPT_CHANGED if job.held_length >= max(expected, 1) else CacheMiss.ABSENT

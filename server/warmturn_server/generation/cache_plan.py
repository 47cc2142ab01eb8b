"""Says which cache a call uses and which others it may share with, and explains a cache miss."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from warmturn_server.kv_cache.lookup import CacheHit, CacheMiss, CacheQuery, ScratchKey
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.runtime.prompt import Images


@dataclass(frozen=True)
class CachePlan:
    """What is known of a call's cache before its prompt is. The defaults are for a call without a session."""

    tenant: str
    group: str | None  # it shares prefixes with the tenant's caches of this group; None shares with none
    key: Hashable = field(default_factory=ScratchKey)
    parent_key: Hashable = None
    system_length: int = 0  # in tokens
    last_prompt_length: int = 0
    has_history: bool = False
    lasting_length: int | None = None  # if the next prompt will have only this much of this one
    awaits_commit: bool = False  # see CacheQuery
    # Up to the end of the question that a run of tool calls answers. At the next question, templates take the reasoning
    # out of all that follows.
    question_length: int = 0
    images: Images = ()  # of the prompt

    def query(
        self, prompt_ids: Sequence[int], end_ids: Collection[int], imported_snapshot: Snapshot | None = None
    ) -> CacheQuery:
        """Returns what to ask the cache manager for a prompt, in which `end_ids` close the messages."""
        # Where a clear goes back to, and a reply that tokenizes differently.
        ends = sorted(_positions_of(end_ids, prompt_ids, self.system_length))
        reply_end, last_end = self._turn_bounds(ends)
        question_end = max((end for end in ends if end < self.question_length), default=0)
        system_end = self.system_length or min(ends, default=0)  # a call's system prompt is its first message
        checkpoints = system_end, self.lasting_length or question_end or reply_end, last_end, len(prompt_ids)
        namespace = None if self.group is None else (self.tenant, self.group)
        expected = self.last_prompt_length or (reply_end if self.has_history else 0)
        return CacheQuery(
            self.key,
            namespace,
            self.parent_key,
            checkpoints,
            imported_snapshot,
            expected,
            self.awaits_commit,
            images=self.images,
        )

    def lasting_within(self, shared_ids: Sequence[int], end_ids: Collection[int]) -> "CachePlan":
        """Returns the plan for a prompt of which only `shared_ids` will be in the next, and of those whole messages."""
        last_end = max(_positions_of(end_ids, shared_ids), default=len(shared_ids))
        return replace(self, lasting_length=max(last_end, min(self.system_length, len(shared_ids))))

    def _turn_bounds(self, ends: Sequence[int]) -> tuple[int, int]:
        """Returns the ends of the last reply and of the new question.

        A rewind or a cancelled turn goes back to the first, and a template that rewrites replies to the second.
        """
        *earlier, question = ends or [0]
        has_turn = self.last_prompt_length > self.system_length
        since = [end for end in earlier if has_turn and end >= self.last_prompt_length]
        return (since or earlier[-1:] or [self.last_prompt_length])[0], question

    def miss(self, hit: CacheHit, prompt_length: int) -> CacheMiss | None:
        """Returns why a prompt was not warm, or None if it was.

        A session's last prompt must be cached. With no earlier turn to go by, half of this prompt must be.
        """
        expected = min(self.last_prompt_length, prompt_length - 1)
        goes_on = self.has_history and (expected or hit.held_length or self.parent_key)
        if hit.num_tokens >= max(expected, 1 if goes_on else prompt_length // 2, 1):
            return None
        if hit.miss:
            return hit.miss
        if hit.num_tokens >= expected and not self.has_history:
            return CacheMiss.NEW
        return CacheMiss.PROMPT_CHANGED if hit.held_length >= max(expected, 1) else CacheMiss.ABSENT


def _positions_of(wanted: Collection[int], token_ids: Sequence[int], start: int = 0) -> Iterator[int]:
    for token_id in wanted:
        position = start - 1
        with suppress(ValueError):
            while True:
                yield (position := token_ids.index(token_id, position + 1))

"""Drafts with a head, which reads the hidden states that the served model keeps in its cache.

Those are saved and shared with the rest of that cache. So a head's own cache can be built again from any tier, and the
served model computes nothing twice.
"""

from typing import ClassVar

from warmturn_server.engine.draft_model import Drafting, DraftModelProposer, ModelProposer
from warmturn_server.engine.request import Request
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.batch import ScheduledTokens, StepOutput
from warmturn_server.runtime.draft_heads import HeadRunner


class HeadProposer(DraftModelProposer):
    """Drafts with an MTP layer or EAGLE-3. Its place `i` has the served model's state `i` and the token after that."""

    runner: HeadRunner
    num_skipped: ClassVar = 1

    def _query_of(self, request: Request) -> CacheQuery:
        own = request.cache_query  # the states also depend on what the head's tokens do not say
        namespace = own.prefix_namespace, own.adapter, own.images, request.token_ids[0]
        return CacheQuery(own.key, None if own.prefix_namespace is None else namespace)

    def _chunk(self, reply: Drafting, most: int) -> ScheduledTokens:
        assert reply.cache
        start = len(reply.cache.token_ids)
        known = range(start, min(start + most, len(reply.token_ids), len(reply.served.token_ids)))
        states = self.runner.served.kept_states(reply.served, known) if known else reply.hidden_state
        return ScheduledTokens(reply.cache, reply.token_ids[start : known.stop], 0, Output.DRAFT, hidden_states=states)

    def _num_to_keep(self, reply: Drafting) -> int:
        """Returns 0. Accepted tokens are run again, with the served model's states in place of the head's guesses."""
        return 0

    def _read(self, reply: Drafting, scheduled: ScheduledTokens, output: StepOutput) -> tuple[int, float]:
        scheduled.cache.token_ids += scheduled.token_ids
        return _read_draft(reply, output)


class AssistantProposer(ModelProposer):
    """Drafts with Gemma 4's assistant, which has no cache of its own."""

    runner: HeadRunner
    num_skipped: ClassVar = 1

    def _next_run(self, reply: Drafting) -> ScheduledTokens:
        last = range(len(reply.served.token_ids))[-1:]
        state = reply.hidden_state if reply.draft else self.runner.served.kept_states(reply.served, last)
        return ScheduledTokens(
            reply.served, (reply.draft or reply.token_ids)[-1:], 1, Output.DRAFT, hidden_states=state
        )

    def _read(self, reply: Drafting, scheduled: ScheduledTokens, output: StepOutput) -> tuple[int, float]:
        return _read_draft(reply, output)


def _read_draft(reply: Drafting, output: StepOutput) -> tuple[int, float]:
    assert output.rows is not None
    reply.hidden_state = output.rows[:, 2:].copy()
    return int(output.rows[0, 0]), 1 - float(output.rows[0, 1])

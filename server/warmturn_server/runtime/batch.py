"""The values that the engine passes to a runner, and gets back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmturn_server.models.compiled_model import Output
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.runtime.row_sampling import RowSampling

Bytes = NDArray[np.uint8]
Inputs = dict[str, NDArray[Any]]  # of a graph, by name
Logits = NDArray[np.float32]
Rows = NDArray[np.float32]  # logits or hidden states, a row for each token

MAX_CHECKPOINTS = 4
MAX_TOP_LOGPROBS = 20
IN_FLIGHT = -1  # stands for a token that the step before is still sampling, and that stays on the device
# Beyond about this many rows a step's time grows with them, and draft tokens stop being nearly free.
MAX_ROWS_WITH_DRAFTS = 24


def max_rows_per_request(vocab_size: int) -> int:
    """Returns for how many tokens one request may want the output, which is about 16 MiB of logits."""
    return min(max(1, (16 << 20) // (4 * vocab_size)), 2048)


@dataclass(eq=False)
class SequenceCache:
    """The KV cache of one sequence: the tokens that have been computed, and the blocks that hold them."""

    prompt: Prompt = field(default_factory=Prompt)
    blocks: list[int] = field(default_factory=list)
    num_in_flight: int = 0  # tokens after those, which launched steps are computing
    # Up to MAX_CHECKPOINTS lengths that the sequence may be cut back to. Windows and states are kept there.
    checkpoint_positions: Sequence[int] = ()
    # Only the cache manager uses the rest.
    key: Hashable = None
    prefix_namespace: Hashable = None  # caches share prefixes within one namespace; None shares with none
    is_restored: bool = True  # no copy in a lower tier has more tokens to add
    is_worth_saving: bool = False  # it has tokens that it computed itself, and a later request could find it
    is_saved: bool = False

    @property
    def token_ids(self) -> list[int]:
        """The tokens that have been computed."""
        return self.prompt.token_ids

    @token_ids.setter
    def token_ids(self, token_ids: list[int]) -> None:
        self.prompt.token_ids = token_ids

    @property
    def length(self) -> int:
        """Where its next tokens go."""
        return len(self.token_ids) + self.num_in_flight


class ScheduledTokens(NamedTuple):
    """One sequence's part of a batch: the tokens to append to its cache, which already owns the blocks for them."""

    cache: SequenceCache
    token_ids: Sequence[int]
    num_rows: int  # the output is wanted for this many of the last tokens
    output: Output = Output.LOGITS
    num_draft_tokens: int = 0  # this many of the last tokens stay in the cache only if they are accepted
    sampling: RowSampling | None = None  # if set, a GPU samples the rows
    scored_ids: Sequence[int] = ()  # for the output LOGPROBS, the token that follows each row
    image_rows: Sequence[tuple[int, Rows]] = ()  # the embeddings of runs of an image's tokens, each with its offset
    hidden_states: Rows | None = None  # for a draft head, that of the token before each

    @property
    def draft(self) -> Sequence[int]:
        """The draft tokens."""
        return self.token_ids[len(self.token_ids) - self.num_draft_tokens :]

    @property
    def positions(self) -> range:
        """The tokens' positions in the sequence."""
        start = self.cache.length
        return range(start, start + len(self.token_ids))

    @property
    def rows(self) -> range:
        """The indices in `token_ids` whose output is wanted."""
        return range(len(self.token_ids) - self.num_rows, len(self.token_ids))


class StepOutput(NamedTuple):
    """One sequence's result: the rows that it wanted, or the tokens that the device sampled. Neither if that failed."""

    rows: Rows | None = None
    token_ids: Sequence[int] = ()  # up to the first row that has none
    logprobs: Rows | None = None  # for each of those, if they were wanted, as in the output LOGPROBS


class StepResult(NamedTuple):
    """The outputs of a batch, in its order, and the time that the device spent on it."""

    outputs: Sequence[StepOutput]
    seconds: float


Collect = Callable[[], StepResult]  # waits for a launched step. It may be called again

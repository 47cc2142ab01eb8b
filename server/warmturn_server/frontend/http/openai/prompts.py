"""What callers can do to a prompt's tokens on the two completion routes: cut them, fill a gap, or have them scored."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.frontend.http.errors import HttpError, bad_value
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.frontend.http.openai import choices
from warmturn_server.frontend.http.openai.choices import Choices, KeptAnswer, NumChoices, StreamOptions
from warmturn_server.frontend.http.openai.shared_fields import Sampling
from warmturn_server.generation.scoring import Scores
from warmturn_server.models.files import Json
from warmturn_server.runtime.batch import MAX_TOP_LOGPROBS
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.util.workers import off_loop_if_large

# How each family marks the text before a gap, the text after it, and the gap.
_INFILL_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
)
_INFILL_ENDS = "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|file_separator|>", "<|repo_name|>", "<|endoftext|>"


class Completing(Sampling, kw_only=True):
    """The fields that the two completion routes share."""

    model: str
    n: NumChoices = 1
    n_predict: int | None = None  # llama-server's name for `max_tokens`
    response_format: Json | None = None
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def check(self) -> None:
        """Refuses the values that no type rules out."""
        if self.truncate_prompt_tokens == 0:
            raise bad_value("truncate_prompt_tokens", "must be -1, or 1 or more")
        if self.stream and self.prompt_logprobs is not None:
            raise bad_value("prompt_logprobs", "cannot be streamed")

    async def cut(
        self, http: Exchange, start: Sequence[int], parts: AsyncIterator[list[int]], max_tokens: int | None
    ) -> list[int]:
        """Returns the tokens that `truncate_prompt_tokens` keeps of `start` and `parts`, and validates them."""
        longest, count = http.generator.max_length, self.truncate_prompt_tokens
        if count == -1:
            count = longest - (max_tokens if max_tokens and 0 < max_tokens < longest else 1)
        kept = deque(start, maxlen=min(count or longest, longest + 1))  # one more is enough to be refused
        async for part in parts:
            kept += part if self.truncation_side == "left" else part[: (kept.maxlen or 0) - len(kept)]
        return http.generator.model.input_ids("", list(kept), needs_reply=max_tokens != 0)


def infill_pieces(tokenizer: Tokenizer, prefix: str, suffix: str) -> tuple[list[str], tuple[int, ...]]:
    """Returns the prompt that asks for the text between two others, and the tokens that end that text."""
    controls = tokenizer.control_ids
    if not (marks := next((own for own in _INFILL_TOKENS if all(mark in controls for mark in own)), None)):
        message = "suffix needs a model with tokens for filling in the middle, and this one has none"
        raise HttpError(400, "unsupported_parameter", message, "suffix")
    ends = tuple(controls[mark] for mark in (*marks, *_INFILL_ENDS) if mark in controls)
    return ["", marks[0], prefix, marks[1], suffix, marks[2], ""], ends


async def prompt_logprobs(http: Exchange, runner: Choices, ids: Sequence[int], num_top: int) -> msgspec.Raw:
    """Returns vLLM's `prompt_logprobs`. A token outside the likeliest `num_top` has no rank, unless it is the first."""
    tokenizer, kept, runs = http.generator.model.tokenizer, KeptAnswer(http), [b"null"]
    kept.check(len(ids) * (1 + num_top) * choices.BYTES_PER_LOGPROB // 2)

    def entry(token_id: int, step: Logprobs, is_greedy: bool) -> Json:
        ranks = {other: (logprob, rank) for rank, (other, logprob) in enumerate(step.top, 1)}
        shown = {token_id: ranks.get(token_id, (step.chosen, 1 if is_greedy else None)), **ranks}
        return {
            str(other): {
                "logprob": choices.finite(logprob),
                "rank": rank,
                "decoded_token": tokenizer.spell(other).decode(errors="replace"),
            }
            for other, (logprob, rank) in shown.items()
        }

    def encode(scores: Scores) -> bytes:
        return msgspec.json.encode(list(map(entry, scores.token_ids, scores.logprobs, scores.greedy)))[1:-1]

    async def keep(scores: Scores) -> None:
        runs.append(await off_loop_if_large(choices.logprobs_size(scores.logprobs), encode, scores))
        kept.add(len(runs[-1]))

    if len(ids) > 1:
        await http.backend.scorer(http.generator, http.tenant).score(
            ("", ids[1:]), ("", ids[:1]), runner.cache(), False, keep, num_top
        )
    return msgspec.Raw(b"[%s]" % b",".join(runs))

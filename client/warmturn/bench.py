"""`warmturn bench`: multi-turn chats against a server, timed from the client."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from warmturn import errors
from warmturn.aio import AsyncClient

# Common words, which most tokenizers give one token each.
_WORDS = "river stone light market garden window paper number winter bridge music table letter field story house"
_TTL_SECONDS = 3600  # for a run that is killed


@dataclass(frozen=True)
class Workload:
    sessions: int
    turns: int
    concurrency: int
    system_words: int
    prompt_words: int
    reply_tokens: int


@dataclass
class Results:
    first_token_seconds: list[float] = field(default_factory=list)
    token_seconds: list[float] = field(default_factory=list)  # each reply's mean
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[errors.WarmturnError] = field(default_factory=list)
    seconds: float = 0

    def summary(self) -> dict[str, float | None]:
        counts = self.counts
        return {
            "turns": counts["turns"],
            "failed_sessions": len(self.failures),
            "seconds": self.seconds,
            "turns_per_second": counts["turns"] / self.seconds,
            "tokens_per_second": counts["generated"] / self.seconds,
            **_percentiles("first_token_ms", self.first_token_seconds),
            **_percentiles("per_token_ms", self.token_seconds),
            "cached_prompt_percent": 100 * counts["cached"] / counts["prompt"] if counts["prompt"] else None,
            "warm_later_turns_percent": 100 * counts["warm"] / counts["later"] if counts["later"] else None,
        }


async def run(connect: Callable[[], AsyncClient], workload: Workload) -> Results:
    """Runs the chats, with text that is new in each run, so that no cache from an earlier one helps."""
    results, system_prompt, waiting = Results(), _text(workload.system_words), iter(range(workload.sessions))

    async def work() -> None:
        for _ in waiting:
            try:
                await _converse(client, system_prompt, workload, results)
            except errors.WarmturnError as error:
                results.failures.append(error)

    async with connect() as client:
        await client.get_model()
        start = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(min(workload.concurrency, workload.sessions))))
        results.seconds = time.perf_counter() - start
    return results


async def _converse(client: AsyncClient, system_prompt: str, workload: Workload, results: Results) -> None:
    session, last_prompt = await client.create_session(system_prompt=system_prompt, ttl=_TTL_SECONDS), 0
    try:
        for _ in range(workload.turns):
            start = time.perf_counter()
            async with session.generate(
                _text(workload.prompt_words), max_tokens=workload.reply_tokens, ignore_eos=True
            ) as turn:
                await anext(turn, None)
                first = time.perf_counter()
                usage = (await turn.result()).finish.usage
            results.first_token_seconds.append(first - start)
            if usage.generated_token_count > 1:
                results.token_seconds.append((time.perf_counter() - first) / (usage.generated_token_count - 1))
            results.counts.update(
                turns=1,
                prompt=usage.prompt_token_count,
                cached=usage.cached_token_count,
                generated=usage.generated_token_count,
                later=int(last_prompt > 0),
                warm=int(usage.cached_token_count >= last_prompt > 0),
            )
            last_prompt = usage.prompt_token_count
    finally:
        with suppress(errors.WarmturnError):
            await session.delete()


def _text(num_words: int) -> str:
    return " ".join(random.choices(_WORDS.split(), k=num_words))


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    cuts = statistics.quantiles(seconds * 2, n=20, method="inclusive") if seconds else None
    return {f"{name}_median": cuts[9] * 1e3 if cuts else None, f"{name}_p95": cuts[18] * 1e3 if cuts else None}

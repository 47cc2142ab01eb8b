"""`warmturn bench`: conversations against a server over gRPC, or against any OpenAI-compatible URL."""

import asyncio
import json
import multiprocessing
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from warmturn import errors
from warmturn.aio import AsyncClient

# Common words, which most tokenizers give one token each.
_WORDS = "river stone light market garden window paper number winter bridge music table letter field story house"
_TTL_SECONDS = 3600  # for a run that is killed
_STREAMS_PER_PROCESS = 64  # one process cannot read tokens as fast as a GPU makes them
_SILENT_SECONDS = 600
PERCENTILES = {"median": 50, "p95": 95, "p99": 99}


@dataclass(frozen=True)
class Workload:
    """Conversations that share a system prompt."""

    sessions: int
    turns: int
    concurrency: int
    system_words: int
    prompt_words: int
    reply_tokens: int
    pause_seconds: float = 0  # between turns
    spread: float = 0  # replies and pauses vary by this share, either way


WORKLOADS = {
    "chat": Workload(32, 4, 8, 500, 20, 32),
    # A coding agent: tool results take the context from 12,000 tokens to 80,000, and the tools take time.
    "agent": Workload(16, 33, 16, 12_000, 1700, 350, pause_seconds=5, spread=0.5),
}


class BenchError(Exception):
    """A URL refused a request, or could not be reached."""


class TurnResult(NamedTuple):
    """When a reply's first token came, and the server's counts of tokens."""

    first_at: float
    generated: int
    prompt: int
    cached: int


Say = Callable[[str, int], Awaitable[TurnResult]]  # takes a message, and the length of its reply
Converse = Callable[[str], AbstractAsyncContextManager[Say]]  # takes the system prompt


@dataclass(frozen=True)
class Grpc:
    """A warmturn server, with a stored session for each conversation."""

    name: str  # its address
    credentials: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=dict)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Converse]:
        @asynccontextmanager
        async def converse(system_prompt: str) -> AsyncIterator[Say]:
            async def say(text: str, max_tokens: int) -> TurnResult:
                async with session.generate(text, max_tokens=max_tokens, ignore_eos=True) as turn:
                    await anext(turn, None)
                    first_at, usage = time.time(), (await turn.result()).finish.usage
                return TurnResult(
                    first_at, usage.generated_token_count, usage.prompt_token_count, usage.cached_token_count
                )

            session = await client.create_session(system_prompt=system_prompt, ttl=_TTL_SECONDS, **self.settings)
            try:
                yield say
            finally:
                with suppress(errors.WarmturnError):
                    await session.delete()

        async with AsyncClient(self.name, **self.credentials) as client:
            await client.get_model()
            yield converse


@dataclass(frozen=True)
class OpenAi:
    """Chat Completions at a base URL. Each turn sends the whole conversation."""

    name: str  # such as http://localhost:8000/v1
    model: str | None = None  # by default the first that the server lists
    api_key: str | None = field(default=None, repr=False)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Converse]:
        import aiohttp  # it is slow to import

        @asynccontextmanager
        async def request(method: str, path: str, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
            url = f"{self.name.rstrip('/')}/{path}"
            try:
                async with http.request(method, url, json=body, allow_redirects=False) as response:
                    if response.status != 200:
                        raise BenchError(
                            f"{url} answered {response.status}: {await response.text(errors='replace'):.300}"
                        )
                    yield response
            except (aiohttp.ClientError, TimeoutError) as error:
                raise BenchError(f"{url} failed: {type(error).__name__}: {error}") from error
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise BenchError(f"{url} did not answer as OpenAI's API does: {error!r:.300}") from error

        @asynccontextmanager
        async def converse(system_prompt: str) -> AsyncIterator[Say]:
            messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

            async def say(text: str, max_tokens: int) -> TurnResult:
                messages.append({"role": "user", "content": text})
                body = {"model": model, "messages": messages, "max_tokens": max_tokens, "ignore_eos": True}
                async with request(
                    "POST", "chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
                ) as response:
                    reply, result = await _read_events(response.content)
                messages.append({"role": "assistant", "content": reply})
                return result

            yield say

        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        timeout, connector = aiohttp.ClientTimeout(connect=30, sock_read=_SILENT_SECONDS), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as http:
            if not (model := self.model):
                async with request("GET", "models") as listing:
                    model = (await listing.json())["data"][0]["id"]
            yield converse


async def _read_events(lines: AsyncIterator[bytes] | Any) -> tuple[str, TurnResult]:
    reply, first_at, usage = "", 0.0, None
    async for line in lines:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        if "error" in (event := json.loads(line[5:])):
            raise BenchError(f"a reply failed: {event['error']!s:.300}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reply += delta.get("content") or ""
            if not first_at and (
                choice.get("finish_reason") or any(value for key, value in delta.items() if key != "role")
            ):
                first_at = time.time()
    if not (usage and first_at):  # an event may hold several tokens, so counting events would be wrong
        raise BenchError("a reply ended without its tokens or its usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return reply, TurnResult(first_at, usage["completion_tokens"], usage["prompt_tokens"], cached)


@dataclass
class Results:
    """What the client saw of one server."""

    began_at: float
    ended_at: float = 0
    first_token_seconds: list[float] = field(default_factory=list)
    token_seconds: list[float] = field(default_factory=list)  # each reply's mean
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.ended_at - self.began_at

    def summary(self) -> dict[str, float | None]:
        counts = self.counts
        return {
            "turns": counts["turns"],
            "failed_sessions": len(self.failures),
            "seconds": self.seconds,
            "turns_per_second": counts["turns"] / self.seconds,
            "tokens_per_second": counts["generated"] / self.seconds,
            "tokens_per_reply": counts["generated"] / counts["turns"] if counts["turns"] else None,
            **_percentiles("first_token_ms", self.first_token_seconds),
            **_percentiles("per_token_ms", self.token_seconds),
            "cached_prompt_percent": 100 * counts["cached"] / counts["prompt"] if counts["prompt"] else None,
            "warm_later_turns_percent": 100 * counts["warm"] / counts["later"] if counts["later"] else None,
        }


def run(server: Grpc | OpenAi, workload: Workload) -> Results:
    """Runs the conversations, with text that is new in each run, so that no cache from an earlier one helps."""
    system_prompt, at_once = text_of(workload.system_words), min(workload.concurrency, workload.sessions)
    if (count := min(-(-at_once // _STREAMS_PER_PROCESS), (os.cpu_count() or 1) // 2)) <= 1:
        return _run_share(server, workload, system_prompt)
    shares = [
        replace(
            workload,
            sessions=len(range(index, workload.sessions, count)),
            concurrency=len(range(index, at_once, count)),
        )
        for index in range(count)
    ]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(time.sleep, [0.5] * count))  # so that all have started
        parts = list(pool.map(_run_share, [server] * count, shares, [system_prompt] * count))
    whole = Results(min(part.began_at for part in parts), max(part.ended_at for part in parts))
    for part in parts:
        whole.first_token_seconds += part.first_token_seconds
        whole.token_seconds += part.token_seconds
        whole.counts += part.counts
        whole.failures += part.failures
    return whole


def _run_share(server: Grpc | OpenAi, workload: Workload, system_prompt: str) -> Results:
    waiting = iter(range(workload.sessions))

    async def work(converse: Converse, results: Results) -> None:
        for _ in waiting:
            try:
                async with converse(system_prompt) as say:
                    await _take_turns(say, workload, results)
            except (errors.WarmturnError, BenchError) as error:
                results.failures.append(str(error))

    async def run_all() -> Results:
        async with server.connect() as converse:
            results = Results(time.time())
            await asyncio.gather(
                *(work(converse, results) for _ in range(min(workload.concurrency, workload.sessions)))
            )
            results.ended_at = time.time()
        return results

    return asyncio.run(run_all())


async def _take_turns(say: Say, workload: Workload, results: Results) -> None:
    def varied(mean: float) -> float:
        return mean * random.uniform(1 - workload.spread, 1 + workload.spread)

    last_prompt = 0
    for number in range(workload.turns):
        await asyncio.sleep(varied(workload.pause_seconds) if number else 0)
        text, asked_at = text_of(workload.prompt_words), time.time()
        first_at, generated, prompt, cached = await say(text, max(1, round(varied(workload.reply_tokens))))
        results.first_token_seconds.append(first_at - asked_at)
        if generated > 1:
            results.token_seconds.append((time.time() - first_at) / (generated - 1))
        results.counts.update(turns=1, prompt=prompt, cached=cached, generated=generated)
        results.counts.update(later=int(number > 0), warm=int(cached >= last_prompt > 0))
        last_prompt = prompt


def text_of(num_words: int) -> str:
    """Returns random words."""
    return " ".join(random.choices(_WORDS.split(), k=num_words))


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    cuts = statistics.quantiles(seconds * 2, n=100, method="inclusive") if seconds else None
    return {f"{name}_{label}": cuts[percent - 1] * 1e3 if cuts else None for label, percent in PERCENTILES.items()}

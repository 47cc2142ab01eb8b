"""What the two completion routes share: several replies to one request, their log-probabilities and their usage."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.exchange import Exchange
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Finish, FinishReason
from warmturn_server.generation.limits import MAX_PAGE_BYTES
from warmturn_server.generation.settings import Settings
from warmturn_server.models.files import Json
from warmturn_server.util.fair_pool import checkpoint

Result = TypeVar("Result")

MAX_CHOICES = 128
NumChoices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
BYTES_PER_LOGPROB = 80  # roughly, as JSON
CUT_SHORT = FinishReason.MAX_TOKENS, FinishReason.CONTEXT_FULL
_AT_ONCE = 16  # so that one call neither fills the queue nor runs far past its tenant's rate
_LEAST_LOGPROB = -9999.0  # as OpenAI writes an impossible token, since JSON has no infinity


class StreamOptions(Struct):
    """The options of a streamed completion."""

    include_usage: bool | None = None


class KeptAnswer:
    """Counts the parts of an answer that stay in memory until its end. A call may not keep more than its tenant may."""

    def __init__(self, http: Exchange) -> None:
        self._http, self.size = http, 0

    def check(self, size: int) -> None:
        """Refuses the request if `size` more bytes would be too many."""
        if self.size + size > (limit := self._http.backend.limits.max_bytes_in_flight):
            message = (
                f"the answer would take over {limit} bytes (--max-bytes-in-flight): "
                "stream it, or ask for fewer choices, prompts or log-probabilities in one request"
            )
            raise HttpError(400, "answer_too_large", message)

    def add(self, size: int) -> None:
        """Counts a part, or refuses the request."""
        self.check(size)
        self._http.hold(size)
        self.size += size


class Choices:
    """Runs a request's choices together. The scheduler computes a prompt that they share once."""

    def __init__(self, http: Exchange, id_prefix: str, kind: str, cache_group: str = "") -> None:
        self._cache_group = cache_group
        self._http, model = http, http.generator.served
        self._kept = KeptAnswer(http)
        self.head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": http.generator.name,
            "system_fingerprint": model.compiled.fingerprint,
        }

    def cache(self) -> CachePlan:
        """Plans one choice's cache. Even without prefix sharing, the choices of a request share with each other."""
        return CachePlan(
            self._http.tenant,
            self._cache_group if self._http.backend.models.shares_prefixes else str(self.head["id"]),
        )

    async def run(
        self, count: int, choice: Callable[[int], Awaitable[tuple[Result, msgspec.Raw]]]
    ) -> list[tuple[Result, msgspec.Raw]]:
        """Returns each choice's result and its JSON, which is empty if it has been streamed."""

        async def run(index: int) -> tuple[Result, msgspec.Raw]:
            result, encoded = await choice(index)
            if count > 1:
                self._kept.add(len(encoded))
            else:  # it is all there is, and is finished
                self._http.hold(len(encoded), may_refuse=False)
            return result, encoded

        return await self.map(count, run)

    async def map(self, count: int, work: Callable[[int], Awaitable[Result]]) -> list[Result]:
        """Returns the result for each index, working on several at once. The first failure cancels the others."""
        if count == 1:
            return [await work(0)]
        backend, indices, results = self._http.backend, iter(range(count)), dict[int, Result]()

        async def worker() -> None:
            for index in indices:
                async with backend.scope.within_rate(self._http.tenant, 0):
                    results[index] = await work(index)
                await asyncio.sleep(0)  # work that needs no engine may never wait

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, _AT_ONCE, self._http.generator.engine.facts.limits.max_batch)):
                    started = group.create_task(worker())
                    await asyncio.sleep(0)
                    if started.done():  # so a request that is refused costs one choice's work
                        break
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [results[index] for index in range(count)]

    async def send(self, encoded: Sequence[msgspec.Raw], usage: Json, **more: object) -> None:
        """Sends the answer of a request that is not streamed, without joining large choices first."""

        def parts() -> Iterator[bytes]:
            yield msgspec.json.encode({**self.head, **more, "usage": usage}).removesuffix(b"}") + b',"choices":['
            for index, choice in enumerate(encoded):
                yield b"," * bool(index) + choice
            yield b"]}"

        if self._kept.size <= MAX_PAGE_BYTES:
            await self._http.send_json({**self.head, **more, "choices": encoded, "usage": usage})
        else:
            await self._http.send_json_in_parts(parts())

    async def end_stream(self, options: StreamOptions | None, usage: Json) -> None:
        """Sends the usage if it was asked for, and the stream's end."""
        if options and options.include_usage:
            await self._http.send_events({**self.head, "choices": [], "usage": usage})
        await self._http.send_events(are_last=True)


def for_choice(settings: Settings, index: int) -> Settings:
    """Gives each choice a seed of its own, if the request has one."""
    return settings if settings.seed is None else replace(settings, seed=(settings.seed + index) % (1 << 64))


def usage_of(num_prompt_tokens: int, by_prompt: Iterable[Sequence[Finish]], num_reasoning_tokens: int = 0) -> Json:
    """Returns a completion's usage. A prompt counts once, and as cached only as far as it was for all its choices."""
    groups = [group for group in by_prompt if group]
    num_generated = sum(finish.generated_token_count for group in groups for finish in group)
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_generated,
        "total_tokens": num_prompt_tokens + num_generated,
        "prompt_tokens_details": {
            "cached_tokens": sum(min(own.cached_token_count for own in group) for group in groups)
        },
        "completion_tokens_details": {"reasoning_tokens": num_reasoning_tokens},
    }


def finite(logprob: float) -> float:
    """Returns a log-probability that JSON can hold."""
    return max(logprob, _LEAST_LOGPROB)


def write_logprobs(ids: Sequence[int], logprobs: Sequence[Logprobs], model: ChatModel) -> list[Any]:
    """Returns log-probabilities as Chat Completions and Responses have them: without the token that ends the turn.

    Each is encoded at once, since as objects they would take several times the memory.
    """

    def candidate(token_id: int, logprob: float) -> Json:
        data = model.tokenizer.spell(token_id)
        return {"token": data.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(data)}

    def entry(token_id: int, step: Logprobs) -> msgspec.Raw:
        checkpoint()
        top = [candidate(*other) for other in step.top]
        return msgspec.Raw(msgspec.json.encode({**candidate(token_id, step.chosen), "top_logprobs": top}))

    steps = zip(ids, logprobs, strict=False)
    return [entry(token_id, step) for token_id, step in steps if token_id not in model.end_token_ids]


def logprobs_size(logprobs: Sequence[Logprobs]) -> int:
    """Estimates their bytes as JSON."""
    return BYTES_PER_LOGPROB * len(logprobs) * (1 + len(logprobs[-1].top)) if logprobs else 0

"""Scores and embeddings: the model's output for tokens that are given, not generated."""

import asyncio
import math
from array import array
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from warmturn_server.engine.request import Request, ScoringRequest
from warmturn_server.engine.sampling import Logprobs, logprobs_of
from warmturn_server.errors import Reason, RequestError
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.embeddings import EmbedOrder, SendVectors, Throttle, rows_per_response
from warmturn_server.generation.engine_link import EngineClient
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.models.compiled_model import Output
from warmturn_server.models.embedding import EmbeddingConfig, Pooling
from warmturn_server.runtime.batch import Rows, max_rows_per_request
from warmturn_server.util.tenant_semaphore import TenantSemaphore
from warmturn_server.util.workers import SMALL_BYTES, off_loop, steps_off_loop

Text = tuple[str, Sequence[int]]  # either it or its token ids

OUTPUT_BYTES_PER_TENANT = 64 << 20  # of logits and hidden states that are being computed or sent
_TEXTS_AT_ONCE = 16
_CANDIDATES_AT_ONCE = 4096  # each takes 100 bytes as objects, until it is sent


@dataclass(frozen=True)
class Scores:
    """The scores of a run of consecutive tokens. Only a text's last run has the perplexity and the cache's share."""

    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs]  # of those tokens, but for a first that nothing precedes
    greedy: Sequence[bool]  # for each of `logprobs`
    logits: Rows | None
    perplexity: float | None
    cached_token_count: int


class Scorer:
    """Serves one Score or Embed call."""

    def __init__(
        self, model: ChatModel, engine: EngineClient, output_bytes: TenantSemaphore, tenant: str, throttle: Throttle
    ) -> None:
        self._tenant, self._throttle, self._output_bytes = tenant, throttle, output_bytes
        self._model = model
        self._engine = engine
        self._widths = engine.facts.output_widths
        self._num_cached = 0
        # The next window starts once the last is sent, so a slow reader holds no more than one. The graph computes
        # logits even for rows whose hidden states are wanted.
        self._window = max_rows_per_request(self._widths[Output.LOGITS])

    async def score(
        self,
        given: Text,
        context: Text,
        cache: CachePlan,
        include_logits: bool,
        send: Callable[[Scores], Awaitable[None]],
        num_top: int = 0,
    ) -> None:
        """Sends each token's log-probability given the context and those before it, and its logits if asked."""
        work = sum(len(text) + len(token_ids) // 16 for text, token_ids in (given, context))
        ids, num_skipped = await off_loop(work, self._model.ids_after_context, *given, *context)
        first_row = max(0, num_skipped - 1)
        unsent: deque[tuple[Logprobs, bool]] = deque()  # of the next tokens, with whether each is the likeliest
        chosen: list[float] = []
        output = Output.LOGPROBS if Output.LOGPROBS in self._widths and not include_logits else Output.LOGITS

        def measure(start: int, rows: Rows) -> None:
            for row, following in zip(rows, ids[start + 1 : start + 1 + len(rows)], strict=False):
                if output is Output.LOGPROBS:
                    own = Logprobs.from_device(row, max(1, num_top))
                    unsent.append((Logprobs(own.chosen, own.top[:num_top]), own.top[0][0] == following))
                else:
                    own = logprobs_of(row, following, num_top, self._model.num_token_ids)
                    unsent.append((own, int(row[: self._model.num_token_ids].argmax()) == following))
                chosen.append(own.chosen)

        async def consume(start: int, window: Rows) -> None:
            step = min(
                rows_per_response(window) if include_logits else len(window), _CANDIDATES_AT_ONCE // (1 + num_top)
            )
            for offset in range(0, len(window), step):
                rows, end = window[offset : offset + step], start + min(offset + step, len(window))
                await off_loop(rows.size // 64, measure, start + offset, rows)
                if (first := max(start + offset, num_skipped)) == end:
                    continue
                sent = [unsent.popleft() for _ in range(max(first, 1), end)]
                perplexity = _perplexity(chosen) if end == len(ids) and chosen else None
                num_cached = self._num_cached if end == len(ids) else 0
                shown = rows[first - end :] if include_logits else None
                logprobs, greedy = [own for own, _ in sent], [is_greedy for _, is_greedy in sent]
                await send(Scores(ids[first:end], logprobs, greedy, shown, perplexity, num_cached))

        namespace = cache.query(ids, ()).prefix_namespace if num_skipped else None
        query = CacheQuery(prefix_namespace=namespace, checkpoint_positions=(first_row,) if namespace else ())
        await self._read(ids, output, first_row, consume, query)

    async def embed(self, order: EmbedOrder, config: EmbeddingConfig, send: SendVectors) -> None:
        """Sends the final hidden states of each text, pooled or for each token."""
        if Output.HIDDEN_STATES not in self._widths:
            message = "this model's graph gives no hidden states: serve its checkpoint, or compile that again"
            raise RequestError(Reason.NO_HIDDEN_STATES, message)
        order = order.settled(config, self._widths[Output.HIDDEN_STATES])
        texts, pooling = order.texts, order.pooling or config.pooling
        work = sum(map(len, texts)) + len(texts) * len(order.prompt(config)) + len(order.token_ids) // 16
        sequences = [ids async for step in steps_off_loop(work, self._tokenize(order, config)) for ids in step]
        self._engine.check_fits(max(map(len, sequences)))

        def deliver(index: int, rows: Rows) -> Awaitable[None]:
            return order.deliver(index, rows, len(sequences[index]), send)

        if pooling is Pooling.PER_TOKEN:
            for index, ids in enumerate(sequences):
                await self._read(ids, Output.HIDDEN_STATES, 0, lambda _, rows: deliver(index, rows))  # noqa: B023
            return
        size = min(_TEXTS_AT_ONCE, self._engine.facts.limits.max_batch)
        for first in range(0, len(sequences), size):
            tasks = [asyncio.create_task(self._pooled(ids, pooling)) for ids in sequences[first : first + size]]
            try:
                for index, vector in enumerate(await asyncio.gather(*tasks), first):
                    await deliver(index, vector)
            finally:
                for task in tasks:
                    task.cancel()

    def _tokenize(self, order: EmbedOrder, config: EmbeddingConfig) -> Iterator[list[Sequence[int]]]:
        """Yields the sequences a few at a time. They may be millions of tokens, so they are not lists."""
        step: list[Sequence[int]] = [self._model.input_ids("", order.token_ids)] if order.token_ids else []
        size, prompt = 0, order.prompt(config)
        longest = min(self._model.context_length, self._engine.facts.capacity, config.max_length or 1 << 31)
        for index, text in enumerate(order.texts):
            if order.truncate and text:
                ids = self._first_ids(prompt + text, longest - len(config.end_ids))
            else:
                ids = self._model.input_ids(text and prompt + text, (), field=f"texts[{index}]")
            if config.end_ids:  # they must fit the context too
                ids = self._model.input_ids("", [*ids, *config.end_ids])
            step.append(array("i", ids))
            if (size := size + len(prompt) + len(text)) > SMALL_BYTES:
                yield step
                step, size = [], 0
        yield step

    def _first_ids(self, text: str, count: int) -> list[int]:
        tokenizer = self._model.tokenizer
        parts = chain([tokenizer.start_ids], tokenizer.encode_in_parts([text]))
        return list(islice(chain.from_iterable(parts), max(1, count)))

    async def _pooled(self, token_ids: Sequence[int], pooling: Pooling) -> Rows:
        start = len(token_ids) - 1 if pooling is Pooling.LAST else 0
        total = np.zeros((1, self._widths[Output.HIDDEN_STATES]), np.float64)

        async def add(_: int, rows: Rows) -> None:
            total[0] += rows.sum(axis=0, dtype=np.float64)

        await self._read(token_ids, Output.HIDDEN_STATES, start, add)
        return (total / (len(token_ids) - start)).astype(np.float32)

    async def _read(
        self,
        token_ids: Sequence[int],
        output: Output,
        first: int,
        consume: Callable[[int, Rows], Awaitable[None]],
        query: CacheQuery | None = None,
    ) -> None:
        """Passes the rows from `first` on to `consume` in windows, between which the cache may be evicted."""
        self._engine.check_fits(len(token_ids))
        query, chunk, width = query or CacheQuery(), self._engine.facts.limits.prefill_chunk, self._widths[output]
        num_computed = 0
        try:
            # In chunks, so that the tenant's rate can hold it back. A cached prefix is found only by the whole of it.
            while first - num_computed > chunk and query.prefix_namespace is None:
                async with self._throttle(chunk):
                    num_computed += chunk
                    await self._engine.run(Request(list(token_ids[:num_computed]), query, self._tenant))
            for start in range(first, len(token_ids), self._window):
                end = min(start + self._window, len(token_ids))
                async with self._output_bytes.hold((end - start) * width * 4):
                    async with self._throttle(end - num_computed):
                        ids, num_computed = list(token_ids[:end]), end
                        request = ScoringRequest(ids, query, self._tenant, output=output, num_rows=end - start)
                        request.next_token_id = token_ids[min(end, len(token_ids) - 1)]
                        rows, num_cached = await self._engine.score(request)
                    if start == first:
                        self._num_cached = num_cached
                    if not np.isfinite(rows.max()):
                        message = "the model's output is NaN or infinite; in fp16, try --precision bf16"
                        raise RequestError(Reason.INTERNAL, message)
                    await consume(start, rows)
                    del rows
        finally:
            if query.prefix_namespace is None:
                self._engine.trim(query.key)


def _perplexity(logprobs: Sequence[float]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-math.fsum(logprobs) / len(logprobs)))

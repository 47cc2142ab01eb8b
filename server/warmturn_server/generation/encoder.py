"""Embeds and reranks with an encoder: tokenizes the texts, and runs them in batches by length."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from warmturn_server.errors import Reason, RequestError, invalid
from warmturn_server.generation.embeddings import EmbedOrder, SendVectors, Throttle
from warmturn_server.generation.encoder_link import EncoderClient
from warmturn_server.generation.limits import MAX_EMBED_TEXTS, Limits, check_count
from warmturn_server.generation.served import ServedModel
from warmturn_server.models.compiled_model import Device
from warmturn_server.models.embedding import Pooling
from warmturn_server.models.encoders.encoder import pads_texts
from warmturn_server.runtime.batch import Rows
from warmturn_server.runtime.encoder import EncoderText
from warmturn_server.text.encoder_tokenizer import EncoderTokenizer, Pieces
from warmturn_server.util.tenant_semaphore import TenantSemaphore
from warmturn_server.util.workers import SMALL_BYTES, steps_off_loop

# Other models' replies wait while a batch runs. A longer text runs alone.
BATCH_TOKENS = {Device.CPU: 512, Device.CUDA: 8192}
_BATCHES_AT_ONCE = 2  # of a tenant: one runs, and the next is on its way


@dataclass(frozen=True)
class Ranking:
    """The indices of documents with their scores, best first."""

    results: list[tuple[int, float]]
    token_count: int


class Encoder:
    """An embedding model or a reranker."""

    def __init__(self, served: ServedModel, client: EncoderClient, limits: Limits) -> None:
        self.served, self.name, self._client, self._limits = served, served.name, client, limits
        self._config, shape = served.compiled.embedding, served.compiled.shape
        self._tokenizer = EncoderTokenizer(served.folder, lowercases=self._config.lowercases)
        self.max_length = shape.context_length
        self.num_token_ids = min(shape.vocab_size, self._tokenizer.size)
        self._batches = TenantSemaphore(_BATCHES_AT_ONCE)

    async def embed(self, order: EmbedOrder, throttle: Throttle, send: SendVectors) -> None:
        """Sends the vectors of each text, in order."""
        order = order.settled(self._config, self.served.width)
        prompt, start = order.prompt(self._config), 0
        if order.token_ids:
            texts = [self._given(order.token_ids)]
        else:
            texts = await self._read("texts", order.texts, lambda text: [self._pieces(prompt + text)], order.truncate)
        if prompt and order.texts and not self._config.pools_prompt:
            start = len(self._tokenizer.frames[1][0]) + len(self._pieces(prompt).token_ids)
        step = 1 if order.pooling is Pooling.PER_TOKEN else len(texts)  # which could be gigabytes at once
        for first in range(0, len(texts), step):
            results = await self._run(texts[first : first + step], order.pooling, start, throttle)
            for index, rows in enumerate(results, first):
                await order.deliver(index, rows, len(texts[index].token_ids), send)

    async def rerank(
        self, query: str, documents: Sequence[str], top_n: int, truncate: bool, throttle: Throttle
    ) -> Ranking:
        """Scores each document beside the query. A `top_n` of 0 keeps them all."""
        check_count("documents", len(documents), "entries", MAX_EMBED_TEXTS)
        if not query:
            raise invalid("query", "is empty")
        if top_n < 0:
            raise invalid("top_n", f"must be 0, for all, or more, not {top_n}")
        question = functools.cache(lambda: self._pieces(self._config.prompt + query))
        texts = await self._read("documents", documents, lambda text: [question(), self._pieces(text)], truncate)
        scores = np.array([rows[0, 0] for rows in await self._run(texts, None, 0, throttle)], np.float64)
        order = np.argsort(-scores, kind="stable")[: top_n or None].tolist()
        scores = np.exp(-np.logaddexp(0, -scores)) if self._config.has_sigmoid else scores
        return Ranking([(index, float(scores[index])) for index in order], sum(len(own.token_ids) for own in texts))

    def _pieces(self, text: str) -> Pieces:
        return self._tokenizer.pieces(text, self.max_length)

    def _given(self, token_ids: Sequence[int]) -> EncoderText:
        if len(token_ids) > self.max_length:
            raise self._too_long("token_ids", len(token_ids), "")
        if not 0 <= min(token_ids) <= max(token_ids) < self.num_token_ids:
            raise invalid("token_ids", f"must run from 0 to {self.num_token_ids - 1}")
        return EncoderText(list(token_ids))

    async def _read(
        self, field: str, given: Sequence[str], tokenize: Callable[[str], list[Pieces]], truncate: bool
    ) -> list[EncoderText]:
        def steps() -> Iterator[list[EncoderText]]:
            step, size, count = list[EncoderText](), 0, 0
            for index, text in enumerate(given):
                if not text and field == "texts":
                    raise invalid(f"texts[{index}]", "is empty")
                step.append(own := self._fitted(f"{field}[{index}]", tokenize(text), truncate))
                count += len(own.token_ids)  # a long query is repeated with every document
                check_count(field, count, "or more tokens", self._limits.max_message_size, "--max-message-size")
                if (size := size + len(text) + len(own.token_ids)) > SMALL_BYTES:
                    yield step
                    step, size = [], 0
            yield step

        work = sum(map(len, given)) + 64 * len(given)
        return [text async for step in steps_off_loop(work, steps()) for text in step]

    def _fitted(self, field: str, parts: Sequence[Pieces], truncate: bool) -> EncoderText:
        """Frames a text or a pair. Of a pair that is cut, the longer text loses tokens first."""
        num_special = sum(map(len, self._tokenizer.frames[len(parts)]))
        room, lengths = self.max_length - num_special, [len(part.token_ids) for part in parts]
        is_whole = all(part.is_whole for part in parts)
        if not truncate and (sum(lengths) > room or not is_whole):
            name = field + " with the query" * (len(parts) > 1)
            raise self._too_long(name, sum(lengths) + num_special, "" if is_whole else "more than ")
        for number, index in enumerate(sorted(range(len(parts)), key=lengths.__getitem__)):
            lengths[index] = min(lengths[index], room // (len(parts) - number))
            room -= lengths[index]
        kept = (part.token_ids[:length] for part, length in zip(parts, lengths, strict=True))
        text = EncoderText(*self._tokenizer.framed(*kept))
        if not text.token_ids or max(text.token_ids) >= self.num_token_ids:
            raise invalid(field, "has no tokens, or one that the model has no weights for")
        return text

    def _too_long(self, field: str, count: int, qualifier: str) -> RequestError:
        message = f"{field} has {qualifier}{count} tokens, and {self.name} reads {self.max_length}"
        advice = ": split it, or set truncate to cut its end"
        return RequestError(Reason.CONTEXT_EXCEEDED, message + advice, actual=count, maximum=self.max_length)

    async def _run(
        self, texts: Sequence[EncoderText], pooling: Pooling | None, start: int, throttle: Throttle
    ) -> list[Rows]:
        batches, results = self._plan([len(text.token_ids) for text in texts]), dict[int, Rows]()

        async def work() -> None:
            for indices in batches:
                batch = [texts[index] for index in indices]
                async with self._batches.hold(), throttle(sum(len(text.token_ids) for text in batch)):
                    results.update(zip(indices, await self._client.run(batch, pooling, start), strict=True))

        workers = [asyncio.create_task(work()) for _ in range(_BATCHES_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(texts))]

    def _plan(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yields the indices of each batch's texts."""
        device, batch = self.served.compiled.target.device, list[int]()
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            is_alike = not batch or pads_texts(device) or lengths[index] == lengths[batch[0]]
            if batch and (not is_alike or (len(batch) + 1) * lengths[index] > BATCH_TOKENS[device]):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

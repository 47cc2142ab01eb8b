"""Runs one prefill or one reply on the engine, and carries its events back to the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from warmturn_server.engine.job import Job
from warmturn_server.engine.sampling import Sampler
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import RequestError
from warmturn_server.sessions.chat_model import ChatModel
from warmturn_server.sessions.session import Finish, FinishReason, Session, Token, new_etag
from warmturn_server.sessions.settings import Settings
from warmturn_server.text.stream import TextStream

SendToken = Callable[[Token], Awaitable[None]]


class _Relay:
    """Listens to a job. Its queue is bounded by the context, so a slow reader never holds up the engine."""

    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        self._events: asyncio.Queue[Token | RequestError | None] = asyncio.Queue()

    def on_token(self, token_id: int) -> bool:
        return False

    def on_end(self, error: RequestError | None) -> None:
        self._post(error)

    def _post(self, event: Token | RequestError | None) -> None:
        self._thread.post(partial(self._events.put_nowait, event))

    async def _run(self, job: Job, send: SendToken | None = None) -> None:
        self._thread.engine.submit(job)
        try:
            while (event := await self._events.get()) is not None:
                if isinstance(event, RequestError):
                    raise event
                if send:
                    await send(event)
        finally:  # a dropped stream shows up as any of several exceptions
            self._thread.engine.cancel(job)


class Prefill(_Relay):
    async def run(self, session: Session, token_ids: list[int]) -> None:
        await self._run(Job(session.key, token_ids, self, landmarks=session.landmarks(len(token_ids))))


class Reply(_Relay):
    def __init__(
        self, thread: EngineThread, model: ChatModel, session: Session, settings: Settings, prompt_ids: list[int]
    ) -> None:
        """`settings` include the model's defaults."""
        super().__init__(thread)
        self._session = session
        self._prompt_ids = prompt_ids
        self._sampling = settings.sampling()
        self._max_tokens = settings.max_tokens
        self._room = model.context_length - len(prompt_ids)
        self._end_ids = frozenset() if settings.ignore_eos else model.end_token_ids
        self._stream = TextStream(model.tokenizer.vocabulary, settings.stop or (), continues_text=session.raw)
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._reason: FinishReason | None = None
        self._first_token_at = self._last_token_at = 0.0

    async def run(self, send: SendToken) -> tuple[Token, Finish]:
        """Sends each token, then returns the whole reply."""
        landmarks = self._session.landmarks(len(self._prompt_ids))
        job = Job(self._session.key, list(self._prompt_ids), self, Sampler(self._sampling), landmarks)
        await self._run(job, send)
        assert self._reason is not None
        assert job.started_at is not None
        return Token("".join(self._texts), tuple(self._ids)), Finish(
            reason=self._reason,
            prompt_token_count=len(self._prompt_ids),
            cached_token_count=job.num_cached_tokens,
            generated_token_count=len(self._ids),
            queue_seconds=job.started_at - job.submitted_at,
            prefill_seconds=self._first_token_at - job.started_at,
            decode_seconds=self._last_token_at - self._first_token_at,
            seed=self._sampling.seed,
            etag=new_etag(),
        )

    def on_token(self, token_id: int) -> bool:
        self._last_token_at = time.monotonic()
        self._first_token_at = self._first_token_at or self._last_token_at
        self._ids.append(token_id)
        text = "" if token_id in self._end_ids else self._stream.push(token_id)
        if token_id in self._end_ids:
            self._reason = FinishReason.END_OF_TURN
        elif len(self._ids) == self._max_tokens:
            self._reason = FinishReason.MAX_TOKENS
        elif len(self._ids) == self._room:
            self._reason = FinishReason.CONTEXT_FULL
        if self._reason:
            text += self._stream.flush()
        if self._stream.stopped:
            self._reason = FinishReason.STOP
        self._texts.append(text)
        self._post(Token(text, (token_id,)))
        return self._reason is None

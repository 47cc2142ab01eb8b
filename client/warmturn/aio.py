"""The asyncio client, method for method like the blocking one in `client.py`."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, Self, Unpack

import grpc

from warmturn import _requests, _responses
from warmturn._requests import DEFAULT_ADDRESS, Text, build
from warmturn.types import (
    Event,
    Json,
    Message,
    ModelInfo,
    Pooling,
    Reply,
    Score,
    ScoredToken,
    SessionInfo,
    Settings,
    Token,
    Tool,
)
from warmturn.v1 import model_service_pb2, model_service_pb2_grpc, session_service_pb2_grpc
from warmturn.v1 import session_service_pb2 as pb


class AsyncClient:
    """A connection to a server, for one event loop. `timeout` bounds each call, in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._closed = False
        self._channel = grpc.aio.insecure_channel(address, _requests.channel_options(address))
        self._sessions = session_service_pb2_grpc.SessionServiceStub(self._channel)
        self._model = model_service_pb2_grpc.ModelServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    async def get_model(self) -> ModelInfo:
        return _responses.model_info(await self._call(self._model.GetModel, model_service_pb2.GetModelRequest()))

    async def create_session(
        self,
        *,
        session_id: str = "",
        system_prompt: str = "",
        messages: Iterable[Message] = (),
        tools: Iterable[Tool] = (),
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> "AsyncSession":
        """A `raw` session uses no chat template: the model continues its joined texts."""
        request = _requests.create(session_id, system_prompt, messages, tools, raw, settings)
        return AsyncSession(self, (await self._call(self._sessions.CreateSession, request)).session.id)

    def session(self, session_id: str) -> "AsyncSession":
        """A handle to an existing session. Makes no call."""
        return AsyncSession(self, session_id)

    async def list_sessions(self, *, page_size: int = 0) -> AsyncIterator[SessionInfo]:
        async for page in self._pages(self._sessions.ListSessions, build(pb.ListSessionsRequest, page_size=page_size)):
            for session in page.sessions:
                yield _responses.session_info(session)

    def chat(
        self,
        messages: Iterable[Message],
        *,
        tools: Iterable[Tool] = (),
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> "AsyncTurn":
        """Streams the reply to a whole conversation, and keeps nothing."""
        request = _requests.chat(model_service_pb2.ChatRequest, messages, tools, settings)
        return AsyncTurn(self._model.Chat(request, timeout=self._call_timeout(timeout)))

    async def chat_once(
        self, messages: Iterable[Message], *, tools: Iterable[Tool] = (), **settings: Unpack[Settings]
    ) -> Reply:
        request = _requests.chat(model_service_pb2.ChatOnceRequest, messages, tools, settings)
        return _responses.reply(await self._call(self._model.ChatOnce, request))

    def complete(self, prompt: Text, *, timeout: float | None = None, **settings: Unpack[Settings]) -> "AsyncTurn":
        """Continues a text or token ids, with no chat template."""
        return AsyncTurn(
            self._model.Complete(_requests.complete(prompt, settings), timeout=self._call_timeout(timeout))
        )

    async def score(self, text: Text) -> Score:
        return _responses.score([part async for part in self._stream(self._model.Score, _requests.score(text))])

    async def logits(self, text: Text) -> AsyncIterator[ScoredToken]:
        """The server computes them as they are read."""
        async for response in self._stream(self._model.Score, _requests.score(text, include_logits=True)):
            for token in _responses.scored_tokens(response):
                yield token

    async def embed(self, text: Text, *, pooling: Pooling = "mean", normalize: bool = False) -> list[float]:
        return (await self._vectors(_requests.embed(text, pooling, normalize)))[0]

    async def embed_many(
        self, texts: Iterable[str], *, pooling: Pooling = "mean", normalize: bool = False
    ) -> list[list[float]]:
        """A vector for each text, computed side by side."""
        return await self._vectors(_requests.embed_many(texts, pooling, normalize))

    async def embed_tokens(self, text: Text, *, normalize: bool = False) -> list[list[float]]:
        """A vector for each token."""
        return await self._vectors(_requests.embed(text, "per_token", normalize))

    async def tokenize(
        self, text: str, *, parse_control_tokens: bool = False, omit_start_token: bool = False
    ) -> list[int]:
        request = _requests.tokenize(text, parse_control_tokens, omit_start_token)
        return list((await self._call(self._model.Tokenize, request)).token_ids)

    async def tokenize_chat(
        self, messages: Iterable[Message], *, tools: Iterable[Tool] = (), template_options: Json | str | None = None
    ) -> list[int]:
        """The prompt that `chat` would build."""
        request = _requests.tokenize_chat(messages, tools, template_options)
        return list((await self._call(self._model.Tokenize, request)).token_ids)

    async def detokenize(self, token_ids: Iterable[int], *, include_special_tokens: bool = False) -> str:
        request = _requests.detokenize(token_ids, include_special_tokens)
        return str((await self._call(self._model.Detokenize, request)).text)

    async def _vectors(self, request: model_service_pb2.EmbedRequest) -> list[list[float]]:
        return _responses.vectors([part async for part in self._stream(self._model.Embed, request)])

    async def _stream(self, method: Any, request: Any) -> AsyncIterator[Any]:
        call = method(request, timeout=self._call_timeout())
        try:
            with _responses.translating_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    def _call_timeout(self, timeout: float | None = None) -> float | None:
        return _requests.call_timeout(timeout, self._timeout, is_closed=self._closed)

    async def _call(self, method: Any, request: Any) -> Any:
        with _responses.translating_errors():
            return await method(request, timeout=self._call_timeout())

    async def _pages(self, method: Any, request: Any) -> AsyncIterator[Any]:
        yield (page := await self._call(method, request))
        while page.next_page_token:
            request.page_token = page.next_page_token
            yield (page := await self._call(method, request))


class AsyncSession:
    """A handle to a conversation on the server. Given an `etag`, a change applies only if it is still current."""

    def __init__(self, client: AsyncClient, session_id: str) -> None:
        self._client = client
        self._stub = client._sessions
        self.id = session_id

    def generate(
        self,
        prompt: str = "",
        *,
        messages: Iterable[Message] = (),
        tools: Iterable[Tool] = (),
        request_id: str = "",
        etag: str = "",
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> "AsyncTurn":
        """Starts a turn. Its errors are raised as it is read."""
        request = _requests.generate(self.id, prompt, messages, tools, request_id, etag, settings)
        return AsyncTurn(self._stub.Generate(request, timeout=self._client._call_timeout(timeout)))

    async def info(self) -> SessionInfo:
        return await self._info_from(self._stub.GetSession, build(pb.GetSessionRequest, session_id=self.id))

    async def messages(self, *, page_size: int = 0) -> AsyncIterator[Message]:
        request = build(pb.ListMessagesRequest, session_id=self.id, page_size=page_size)
        async for page in self._client._pages(self._stub.ListMessages, request):
            for message in page.messages:
                yield _responses.message(message)

    async def append(self, *messages: Message, etag: str = "") -> SessionInfo:
        return await self._info_from(self._stub.AppendMessages, _requests.append(self.id, messages, etag))

    async def update(
        self,
        *,
        system_prompt: str | None = None,
        tools: Iterable[Tool] | None = None,
        etag: str = "",
        **settings: Unpack[Settings],
    ) -> SessionInfo:
        """Setting the system prompt clears the history. A setting given as None is removed."""
        return await self._info_from(
            self._stub.UpdateSession, _requests.update(self.id, system_prompt, tools, etag, settings)
        )

    async def clear(self, *, include_system_prompt: bool = False, etag: str = "") -> SessionInfo:
        return await self._info_from(self._stub.ClearSession, _requests.clear(self.id, include_system_prompt, etag))

    async def delete(self, *, etag: str = "") -> None:
        await self._client._call(
            self._stub.DeleteSession, build(pb.DeleteSessionRequest, session_id=self.id, etag=etag)
        )

    async def _info_from(self, method: Any, request: Any) -> SessionInfo:
        return _responses.session_info((await self._client._call(method, request)).session)


class AsyncTurn(_responses.TurnState):
    """An async iterator over a reply's tokens. Leaving its `async with` block early, or dropping it, cancels it."""

    def __init__(self, call: Any) -> None:
        super().__init__()
        self._call = call

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # Unlike a blocking call, an asyncio one is kept alive by its own tasks.
        with suppress(RuntimeError):  # the event loop has closed
            self._call.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        while event := await self._next_event():
            if isinstance(event, Token):
                return event
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """Reasoning and tool calls as well as tokens."""
        while event := await self._next_event():
            yield event

    async def _next_event(self) -> Event | None:
        try:
            with _responses.translating_errors():
                while not self._cancelled and (response := await self._call.read()) is not grpc.aio.EOF:
                    if event := self._receive(response):
                        return event
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, which must not look like a cancelled task.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            self._cancelled = True
        self._require_finish()
        return None

    async def result(self) -> Reply:
        """Reads the rest of the reply, and returns all of it."""
        async for _ in self:
            pass
        return self._reply()

    def cancel(self) -> None:
        """Stops the reply. Unless the server had already finished it, the session stays as it was."""
        self._cancelled = True
        self._call.cancel()

"""The blocking client. `aio.py` is its asyncio twin."""

from collections.abc import Iterable, Iterator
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


class Client:
    """A connection to a server, safe to share between threads. `timeout` bounds each call, in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._closed = False
        self._channel = grpc.insecure_channel(address, _requests.channel_options(address))
        self._sessions = session_service_pb2_grpc.SessionServiceStub(self._channel)
        self._model = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def get_model(self) -> ModelInfo:
        return _responses.model_info(self._call(self._model.GetModel, model_service_pb2.GetModelRequest()))

    def create_session(
        self,
        *,
        session_id: str = "",
        system_prompt: str = "",
        messages: Iterable[Message] = (),
        tools: Iterable[Tool] = (),
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> "Session":
        """A `raw` session uses no chat template: the model continues its joined texts."""
        request = _requests.create(session_id, system_prompt, messages, tools, raw, settings)
        return Session(self, self._call(self._sessions.CreateSession, request).session.id)

    def session(self, session_id: str) -> "Session":
        """A handle to an existing session. Makes no call."""
        return Session(self, session_id)

    def list_sessions(self, *, page_size: int = 0) -> Iterator[SessionInfo]:
        for page in self._pages(self._sessions.ListSessions, build(pb.ListSessionsRequest, page_size=page_size)):
            yield from map(_responses.session_info, page.sessions)

    def chat(
        self,
        messages: Iterable[Message],
        *,
        tools: Iterable[Tool] = (),
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> "Turn":
        """Streams the reply to a whole conversation, and keeps nothing."""
        request = _requests.chat(model_service_pb2.ChatRequest, messages, tools, settings)
        return Turn(self._model.Chat(request, timeout=self._call_timeout(timeout)))

    def chat_once(
        self, messages: Iterable[Message], *, tools: Iterable[Tool] = (), **settings: Unpack[Settings]
    ) -> Reply:
        request = _requests.chat(model_service_pb2.ChatOnceRequest, messages, tools, settings)
        return _responses.reply(self._call(self._model.ChatOnce, request))

    def complete(self, prompt: Text, *, timeout: float | None = None, **settings: Unpack[Settings]) -> "Turn":
        """Continues a text or token ids, with no chat template."""
        return Turn(self._model.Complete(_requests.complete(prompt, settings), timeout=self._call_timeout(timeout)))

    def score(self, text: Text) -> Score:
        return _responses.score(list(self._stream(self._model.Score, _requests.score(text))))

    def logits(self, text: Text) -> Iterator[ScoredToken]:
        """The server computes them as they are read."""
        for response in self._stream(self._model.Score, _requests.score(text, include_logits=True)):
            yield from _responses.scored_tokens(response)

    def embed(self, text: Text, *, pooling: Pooling = "mean", normalize: bool = False) -> list[float]:
        return (self._vectors(_requests.embed(text, pooling, normalize)))[0]

    def embed_many(
        self, texts: Iterable[str], *, pooling: Pooling = "mean", normalize: bool = False
    ) -> list[list[float]]:
        """A vector for each text, computed side by side."""
        return self._vectors(_requests.embed_many(texts, pooling, normalize))

    def embed_tokens(self, text: Text, *, normalize: bool = False) -> list[list[float]]:
        """A vector for each token."""
        return self._vectors(_requests.embed(text, "per_token", normalize))

    def tokenize(self, text: str, *, parse_control_tokens: bool = False, omit_start_token: bool = False) -> list[int]:
        request = _requests.tokenize(text, parse_control_tokens, omit_start_token)
        return list((self._call(self._model.Tokenize, request)).token_ids)

    def tokenize_chat(
        self, messages: Iterable[Message], *, tools: Iterable[Tool] = (), template_options: Json | str | None = None
    ) -> list[int]:
        """The prompt that `chat` would build."""
        request = _requests.tokenize_chat(messages, tools, template_options)
        return list((self._call(self._model.Tokenize, request)).token_ids)

    def detokenize(self, token_ids: Iterable[int], *, include_special_tokens: bool = False) -> str:
        request = _requests.detokenize(token_ids, include_special_tokens)
        return str((self._call(self._model.Detokenize, request)).text)

    def _vectors(self, request: model_service_pb2.EmbedRequest) -> list[list[float]]:
        return _responses.vectors(self._stream(self._model.Embed, request))

    def _stream(self, method: Any, request: Any) -> Iterator[Any]:
        call = method(request, timeout=self._call_timeout())
        try:
            with _responses.translating_errors():
                yield from call
        finally:
            call.cancel()

    def _call_timeout(self, timeout: float | None = None) -> float | None:
        return _requests.call_timeout(timeout, self._timeout, is_closed=self._closed)

    def _call(self, method: Any, request: Any) -> Any:
        with _responses.translating_errors():
            return method(request, timeout=self._call_timeout())

    def _pages(self, method: Any, request: Any) -> Iterator[Any]:
        yield (page := self._call(method, request))
        while page.next_page_token:
            request.page_token = page.next_page_token
            yield (page := self._call(method, request))


class Session:
    """A handle to a conversation on the server. Given an `etag`, a change applies only if it is still current."""

    def __init__(self, client: Client, session_id: str) -> None:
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
    ) -> "Turn":
        """Starts a turn. Its errors are raised as it is read."""
        request = _requests.generate(self.id, prompt, messages, tools, request_id, etag, settings)
        return Turn(self._stub.Generate(request, timeout=self._client._call_timeout(timeout)))

    def info(self) -> SessionInfo:
        return self._info_from(self._stub.GetSession, build(pb.GetSessionRequest, session_id=self.id))

    def messages(self, *, page_size: int = 0) -> Iterator[Message]:
        request = build(pb.ListMessagesRequest, session_id=self.id, page_size=page_size)
        for page in self._client._pages(self._stub.ListMessages, request):
            yield from map(_responses.message, page.messages)

    def append(self, *messages: Message, etag: str = "") -> SessionInfo:
        return self._info_from(self._stub.AppendMessages, _requests.append(self.id, messages, etag))

    def update(
        self,
        *,
        system_prompt: str | None = None,
        tools: Iterable[Tool] | None = None,
        etag: str = "",
        **settings: Unpack[Settings],
    ) -> SessionInfo:
        """Setting the system prompt clears the history. A setting given as None is removed."""
        return self._info_from(
            self._stub.UpdateSession, _requests.update(self.id, system_prompt, tools, etag, settings)
        )

    def clear(self, *, include_system_prompt: bool = False, etag: str = "") -> SessionInfo:
        return self._info_from(self._stub.ClearSession, _requests.clear(self.id, include_system_prompt, etag))

    def delete(self, *, etag: str = "") -> None:
        self._client._call(self._stub.DeleteSession, build(pb.DeleteSessionRequest, session_id=self.id, etag=etag))

    def _info_from(self, method: Any, request: Any) -> SessionInfo:
        return _responses.session_info(self._client._call(method, request).session)


class Turn(_responses.TurnState):
    """An iterator over a reply's tokens. Leaving its `with` block early, or dropping it, cancels it."""

    def __init__(self, call: Any) -> None:
        super().__init__()
        self._call = call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        return next(event for event in iter(self._next_event, None) if isinstance(event, Token))

    def events(self) -> Iterator[Event]:
        """Reasoning and tool calls as well as tokens."""
        return iter(self._next_event, None)

    def _next_event(self) -> Event | None:
        with _responses.translating_errors():
            for response in () if self._cancelled else self._call:
                if event := self._receive(response):
                    return event
        self._require_finish()
        return None

    def result(self) -> Reply:
        """Reads the rest of the reply, and returns all of it."""
        for _ in self:
            pass
        return self._reply()

    def cancel(self) -> None:
        """Stops the reply. Unless the server had already finished it, the session stays as it was."""
        self._cancelled = True
        self._call.cancel()

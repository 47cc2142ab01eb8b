"""The blocking client. Generated from aio.py by `make stubs`: do not edit."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import grpc

from warmturn import _requests, _responses, errors
from warmturn._link import DEFAULT_ADDRESS, DEFAULT_RETRY_SECONDS, Attempts, Link
from warmturn._requests import Text, build, new_id, question, seeded, text_or_ids
from warmturn._turn import Turn
from warmturn.types import (
    AnyMessage,
    EmbedOptions,
    Image,
    ImportReport,
    Json,
    Labels,
    Message,
    ModelInfo,
    Pooling,
    RankedDocument,
    Reply,
    Score,
    ScoredToken,
    SessionInfo,
    Settings,
    StoredMessage,
    Tls,
    Tool,
    Ttl,
)
from warmturn.v1 import model_service_pb2 as model_pb
from warmturn.v1 import model_service_pb2_grpc, session_service_pb2_grpc
from warmturn.v1 import session_service_pb2 as pb


class Client:
    """A connection to a server. Threads may share it.

    `timeout` bounds each call, in seconds. A call that is safe to repeat is retried for `retry_seconds` if it is cut.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        self._link = Link(address, timeout, retry_seconds, api_key, tls)
        self._channel = self._link.open_channel(grpc)
        self._sessions = session_service_pb2_grpc.SessionServiceStub(self._channel)
        self._model = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, and cancels its open calls."""
        self._link.is_closed = True
        self._channel.close()

    @property
    def retry_seconds(self) -> float:
        return self._link.retry_seconds

    @retry_seconds.setter
    def retry_seconds(self, seconds: float) -> None:
        self._link.retry_seconds = seconds

    def get_model(self, model: str = "") -> ModelInfo:
        """Returns a model's name, limits and abilities. Here and elsewhere, an empty `model` is the default."""
        request = build(model_pb.GetModelRequest, model=model)
        return _responses.model_info(self._call(self._model.GetModel, request))

    def list_models(self) -> list[ModelInfo]:
        """Returns every model that the caller may use."""
        response = self._call(self._model.ListModels, model_pb.ListModelsRequest())
        return list(map(_responses.model_info, response.models))

    def create_session(
        self,
        *,
        session_id: str = "",
        model: str = "",
        system_prompt: str = "",
        messages: Iterable[AnyMessage] = (),
        tools: Iterable[Tool] = (),
        raw: bool = False,
        ttl: Ttl | None = None,
        labels: Labels | None = None,
        **settings: Unpack[Settings],
    ) -> "Session":
        """Creates a session. A `raw` one uses no chat template: the model continues its joined texts."""
        session = Session(self, session_id or new_id())
        given = {"system_prompt": system_prompt, "messages": messages, "tools": tools, "settings": settings}
        request = build(
            pb.CreateSessionRequest, session_id=session.id, model=model, raw=raw, ttl=ttl, labels=labels, **given
        )
        return self._add(self._sessions.CreateSession, request, session, not session_id)

    def import_session(self, data: bytes, *, session_id: str = "") -> "Session":
        """Creates a session from an export. With no `session_id`, it keeps the id that it had."""
        pieces, routing_key = _requests.import_pieces(data, session_id)
        attempts = self._link.attempts(routing_key, is_safe=False)
        response = self._call(self._sessions.ImportSession, pieces, attempts)
        session = Session(self, response.session.id)
        session.imported = _responses.import_report(response)
        return session

    def session(self, session_id: str, *, routing_key: str = "") -> "Session":
        """Returns a handle to an existing session, with no call. A fork needs its `routing_key` to reach its cache."""
        return Session(self, session_id, routing_key)

    def list_sessions(
        self,
        *,
        labels: Labels | None = None,
        newest_first: bool = False,
        omit_system_prompts: bool = False,
        page_size: int = 0,
    ) -> Iterator[SessionInfo]:
        """Yields the sessions that have all of `labels`, by id or by their last change."""
        form = {"omit_system_prompts": omit_system_prompts, "page_size": page_size}
        order = pb.SESSION_ORDER_LAST_UPDATED if newest_first else None
        request = build(pb.ListSessionsRequest, labels=labels, order=order, **form)
        for page in self._pages(self._sessions.ListSessions, request):
            for session in page.sessions:
                yield _responses.session_info(session)

    def delete_sessions(self, labels: Labels) -> int:
        """Deletes the sessions that have all of `labels`, busy or not. Returns how many."""
        request = build(pb.DeleteSessionsRequest, labels=labels)
        return int((self._call(self._sessions.DeleteSessions, request)).deleted_count)

    def chat(
        self,
        messages: Iterable[AnyMessage],
        *,
        model: str = "",
        tools: Iterable[Tool] = (),
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> Turn:
        """Streams the reply to a whole conversation, and keeps nothing."""
        request = build(model_pb.ChatRequest, messages=messages, model=model, tools=tools, settings=seeded(settings))
        return Turn(partial(self._model.Chat, request), self._link.attempts(timeout=timeout))

    def chat_once(
        self,
        messages: Iterable[AnyMessage],
        *,
        model: str = "",
        tools: Iterable[Tool] = (),
        **settings: Unpack[Settings],
    ) -> Reply:
        """Returns the whole reply to a conversation, and keeps nothing."""
        request = build(
            model_pb.ChatOnceRequest, messages=messages, model=model, tools=tools, settings=seeded(settings)
        )
        return _responses.reply(self._call(self._model.ChatOnce, request))

    def complete(
        self, prompt: Text, *, model: str = "", timeout: float | None = None, **settings: Unpack[Settings]
    ) -> Turn:
        """Continues a text or token ids, with no chat template."""
        request = build(model_pb.CompleteRequest, **text_or_ids(prompt), model=model, settings=seeded(settings))
        return Turn(partial(self._model.Complete, request), self._link.attempts(timeout=timeout))

    def score(self, text: Text, *, model: str = "", context: Text = "") -> Score:
        """Returns each token's log-probability. A `context` comes first and is not scored."""
        parts = self._stream(self._model.Score, _requests.score(text, context, model))
        return _responses.score(list(parts))

    def logits(self, text: Text, *, model: str = "", context: Text = "") -> Iterator[ScoredToken]:
        """Yields each token with its logits. The server computes them as they are read."""
        for response in self._stream(self._model.Score, _requests.score(text, context, model, include_logits=True)):
            yield from _responses.scored_tokens(response)

    def embed(self, text: Text, *, pooling: Pooling | None = None, **options: Unpack[EmbedOptions]) -> list[float]:
        """Returns a text's vector. `pooling` defaults to the model's."""
        return (self._vectors(_requests.embed(text, pooling=pooling, **options)))[0]

    def embed_many(
        self, texts: Iterable[str], *, pooling: Pooling | None = None, **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        """Returns a vector for each text, computed in batches."""
        return self._vectors(build(model_pb.EmbedRequest, texts=texts, pooling=pooling, **options))

    def embed_tokens(self, text: Text, **options: Unpack[EmbedOptions]) -> list[list[float]]:
        """Returns a vector for each token."""
        return self._vectors(_requests.embed(text, pooling="per_token", **options))

    def rerank(
        self, query: str, documents: Iterable[str], *, model: str = "", top_n: int = 0, truncate: bool = False
    ) -> list[RankedDocument]:
        """Returns the documents' indices and scores, best first."""
        request = build(
            model_pb.RerankRequest, query=query, documents=documents, model=model, top_n=top_n, truncate=truncate
        )
        results = (self._call(self._model.Rerank, request)).results
        return [RankedDocument(own.index, own.relevance_score) for own in results]

    def tokenize(
        self, text: str, *, model: str = "", parse_control_tokens: bool = False, omit_start_token: bool = False
    ) -> list[int]:
        """Returns a text's token ids."""
        form = {"parse_control_tokens": parse_control_tokens, "omit_start_token": omit_start_token}
        return self._ids(text=text, model=model, **form)

    def tokenize_chat(
        self,
        messages: Iterable[AnyMessage],
        *,
        model: str = "",
        tools: Iterable[Tool] = (),
        template_options: Json | str | None = None,
    ) -> list[int]:
        """Returns the token ids of the prompt that `chat` would build."""
        return self._ids(messages=messages, model=model, tools=tools, template_options=template_options)

    def detokenize(self, token_ids: Iterable[int], *, model: str = "", include_special_tokens: bool = False) -> str:
        """Returns the text of token ids."""
        request = build(
            model_pb.DetokenizeRequest, token_ids=token_ids, model=model, include_special_tokens=include_special_tokens
        )
        return str((self._call(self._model.Detokenize, request)).text)

    def _ids(self, **fields: object) -> list[int]:
        return list((self._call(self._model.Tokenize, build(model_pb.TokenizeRequest, **fields))).token_ids)

    def _vectors(self, request: model_pb.EmbedRequest) -> list[list[float]]:
        return _responses.vectors(list(self._stream(self._model.Embed, request)))

    def _stream(self, method: Any, request: Any, routing_key: str = "") -> Iterator[Any]:
        call = method(request, **self._link.attempts(routing_key).options())
        try:
            with _responses.translating_errors():
                yield from call
        finally:
            call.cancel()

    def _call(self, method: Any, request: Any, attempts: Attempts | None = None) -> Any:
        attempts = attempts or self._link.attempts()
        while True:
            try:
                with _responses.translating_errors():
                    response = method(request, **attempts.options())
            except errors.WarmturnError as error:
                time.sleep(attempts.delay_after(error))
            else:
                attempts.note_progress()
                return response

    def _add(self, method: Any, request: Any, session: "Session", is_own_id: bool) -> "Session":
        attempts = self._link.attempts(session._routing_key)
        try:
            session._routing_key = (self._call(method, request, attempts)).session.routing_key
        except errors.SessionExistsError:
            if not (is_own_id and attempts.was_cut):  # or else an earlier attempt made it
                raise
        return session

    def _pages(self, method: Any, request: Any, routing_key: str = "") -> Iterator[Any]:
        yield (page := self._call(method, request, self._link.attempts(routing_key)))
        while page.next_page_token:
            request.page_token = page.next_page_token
            yield (page := self._call(method, request, self._link.attempts(routing_key)))


class Session:
    """A handle to a conversation on the server. Given an `etag`, a change applies only if it is still current."""

    def __init__(self, client: Client, session_id: str, routing_key: str = "") -> None:
        self._client = client
        self._stub = client._sessions
        self._routing_key = routing_key or session_id
        self.id = session_id
        self.imported: ImportReport | None = None  # set on the result of `import_session`

    def generate(
        self,
        prompt: str = "",
        *,
        images: Sequence[str | Image] = (),
        messages: Iterable[AnyMessage] = (),
        tools: Iterable[Tool] = (),
        context: str = "",
        reply_metadata: Labels | None = None,
        keep_message_count: int | None = None,
        continue_reply: bool = False,
        detach: bool = False,
        request_id: str = "",
        etag: str = "",
        timeout: float | None = None,
        **settings: Unpack[Settings],
    ) -> Turn:
        """Starts a turn. Its errors are raised as it is read.

        `images` are paths or bytes, and go before the prompt. `context` is for this turn only. `keep_message_count`
        replaces the later messages. `continue_reply` goes on with the assistant's last message.

        With `detach`, the turn runs on by itself once its first event has been read.
        """
        request_id = request_id or new_id()
        given = {**question(prompt, images, messages), "tools": tools, "context": context, "settings": settings}
        edits = {"keep_message_count": keep_message_count, "continue_reply": continue_reply, "etag": etag}
        request = build(
            pb.GenerateRequest,
            session_id=self.id,
            request_id=request_id,
            detach=detach,
            reply_metadata=reply_metadata,
            **given,
            **edits,
        )
        return Turn(partial(self._stub.Generate, request), self._attempts(timeout), request_id)

    def watch(self, request_id: str, *, skip_token_count: int = 0, timeout: float | None = None) -> Turn:
        """Follows a detached turn, or replays a finished one. The result has only what follows the skipped tokens."""
        if not request_id:  # after a broken stream, the running turn might be another
            raise errors.invalid_field("request_id", "is required: `info().running_turn` has the running turn's")
        request = self._request("WatchTurn", request_id=request_id, skip_token_count=skip_token_count)
        skip_none = partial(request.ClearField, "skip_token_count") if skip_token_count else None
        return Turn(partial(self._stub.WatchTurn, request), self._attempts(timeout), request_id, skip_none)

    def warm(self) -> None:
        """Has the server start on the session's cache, as when its user begins to type. Returns at once."""
        self._call("WarmSession", self._attempts())

    def info(self) -> SessionInfo:
        """Returns the session's settings, labels and counts."""
        return self._info_in(self._call("GetSession", self._attempts()))

    def messages(self, *, page_size: int = 0) -> Iterator[Message]:
        """Yields the session's messages, oldest first."""
        request = build(pb.ListMessagesRequest, session_id=self.id, page_size=page_size)
        for page in self._client._pages(self._stub.ListMessages, request, self._routing_key):
            for message in page.messages:
                yield _responses.message(message)

    def transcript(self, *, page_size: int = 0) -> Iterator[StoredMessage]:
        """Yields the messages with their ids and times, and each reply's finish reason and token counts."""
        request = build(pb.ListMessagesRequest, session_id=self.id, page_size=page_size)
        for page in self._client._pages(self._stub.ListMessages, request, self._routing_key):
            yield from _responses.stored_messages(page)

    def append(self, *messages: AnyMessage, etag: str = "") -> SessionInfo:
        """Adds messages without generating a reply."""
        return self._change("AppendMessages", messages=messages, etag=etag)

    def update(
        self,
        *,
        model: str | None = None,
        system_prompt: str | None = None,
        tools: Iterable[Tool] | None = None,
        ttl: Ttl | None = None,
        labels: Mapping[str, str | None] | None = None,
        keep_history: bool = False,
        etag: str = "",
        **settings: Unpack[Settings],
    ) -> SessionInfo:
        """Changes the session. A setting or label given as None is removed.

        A new system prompt clears the history, unless `keep_history` is set. Labels alone can change during a turn.
        """
        changes = _requests.update(
            labels or {}, settings, system_prompt=system_prompt, tools=tools, ttl=ttl, model=model
        )
        return self._change("UpdateSession", keep_history=keep_history, etag=etag, **changes)

    def update_message(self, message_id: str, metadata: Mapping[str, str | None], *, etag: str = "") -> Message:
        """Changes the metadata of a message from `transcript`, and returns it. An entry given as None is removed."""
        kept = {key: value for key, value in metadata.items() if value is not None}
        fields = {"message_id": message_id, "metadata": kept, "removed_keys": metadata.keys() - kept, "etag": etag}
        return _responses.message((self._call("UpdateMessage", self._attempts(is_safe=not etag), **fields)).message)

    def clear(self, *, include_system_prompt: bool = False, etag: str = "") -> SessionInfo:
        """Forgets the history, and keeps the settings."""
        return self._change("ClearSession", include_system_prompt=include_system_prompt, etag=etag)

    def rewind(self, keep_message_count: int, *, etag: str = "") -> SessionInfo:
        """Removes the later messages. To replace them, `generate` takes the same count."""
        return self._change("RewindSession", keep_message_count=keep_message_count, etag=etag)

    def fork(self, new_session_id: str = "", *, keep_message_count: int | None = None) -> "Session":
        """Copies the session, or its first `keep_message_count` messages. The copy shares its cache."""
        fork = Session(self._client, new_session_id or new_id(), self._routing_key)
        request = self._request("ForkSession", new_session_id=fork.id, keep_message_count=keep_message_count)
        return self._client._add(self._stub.ForkSession, request, fork, not new_session_id)

    def cancel_turn(self, request_id: str = "") -> bool:
        """Stops the running turn, and keeps its reply so far. Returns whether there was one."""
        attempts = self._attempts(is_safe=bool(request_id))
        return bool((self._call("CancelTurn", attempts, request_id=request_id)).cancelled)

    def export(self, *, include_cache: bool = False) -> bytes:
        """Returns the session as bytes that `import_session` takes."""
        request = build(pb.ExportSessionRequest, session_id=self.id, include_cache=include_cache)
        pieces = self._client._stream(self._stub.ExportSession, request, self._routing_key)
        return b"".join([piece.data for piece in pieces])

    def delete(self, *, etag: str = "") -> None:
        """Deletes the session and its caches."""
        try:
            self._call("DeleteSession", attempts := self._attempts(), etag=etag)
        except errors.SessionNotFoundError:
            if not attempts.was_cut:  # or else an earlier attempt deleted it
                raise

    def _attempts(self, timeout: float | None = None, *, is_safe: bool = True) -> Attempts:
        return self._client._link.attempts(self._routing_key, timeout, is_safe=is_safe)

    def _request(self, rpc: str, **fields: object) -> Any:
        return build(getattr(pb, f"{rpc}Request"), session_id=self.id, **fields)

    def _call(self, rpc: str, attempts: Attempts, **fields: object) -> Any:
        return self._client._call(getattr(self._stub, rpc), self._request(rpc, **fields), attempts)

    def _change(self, rpc: str, **fields: object) -> SessionInfo:
        return self._info_in(self._call(rpc, self._attempts(is_safe=False), **fields))

    def _info_in(self, response: Any) -> SessionInfo:
        self._routing_key = (info := _responses.session_info(response.session)).routing_key
        return info

"""Reads the responses of the sync and asyncio clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from typing import Any, cast

import grpc

from warmturn import errors
from warmturn.types import (
    Finish,
    FinishReason,
    Message,
    ModelInfo,
    Reply,
    Role,
    SessionInfo,
    Settings,
    Timings,
    Token,
    Usage,
)
from warmturn.v1 import generation_pb2, model_service_pb2, session_service_pb2

_FINISH_REASONS = {generation_pb2.FinishReason.Value(f"FINISH_REASON_{reason.name}"): reason for reason in FinishReason}


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_rpc_error(error) from None


class TurnState:
    """What a turn's stream has delivered so far."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []
        self._cancelled = False
        self.finish: Finish | None = None  # set once the turn is committed

    @property
    def text(self) -> str:
        return "".join(token.text for token in self._tokens)

    def _receive(self, event: session_service_pb2.GenerateResponse) -> Token | None:
        if event.HasField("token"):
            self._tokens.append(Token(event.token.text, tuple(event.token.ids)))
            return self._tokens[-1]
        if event.HasField("finish"):
            self.finish = _finish(event.finish)
        return None

    def _require_finish(self) -> Finish:
        if self.finish:
            return self.finish
        if self._cancelled:
            raise errors.CancelledError("the turn was cancelled", grpc.StatusCode.CANCELLED)
        raise errors.UnavailableError("the stream ended before the turn finished", grpc.StatusCode.UNAVAILABLE)

    def _reply(self) -> Reply:
        return Reply(self.text, tuple(i for token in self._tokens for i in token.ids), self._require_finish())


def session_info(session: session_service_pb2.Session) -> SessionInfo:
    return SessionInfo(
        id=session.id,
        etag=session.etag,
        system_prompt=session.system_prompt,
        settings=_settings(session.settings),
        message_count=session.message_count,
        routing_key=session.routing_key,
        create_time=session.create_time.ToDatetime(UTC),
        update_time=session.update_time.ToDatetime(UTC),
        raw=session.raw,
    )


def model_info(model: model_service_pb2.GetModelResponse) -> ModelInfo:
    fields = {name: getattr(model, name) for name in ModelInfo.__dataclass_fields__}
    return ModelInfo(**{**fields, "default_settings": _settings(model.default_settings)})


def message(item: generation_pb2.Message) -> Message:
    return Message(cast(Role, generation_pb2.Role.Name(item.role).removeprefix("ROLE_").lower()), item.text)


def _settings(settings: generation_pb2.Settings) -> Settings:
    containers: dict[str, Any] = {"stop": list(settings.stop), "token_bias": dict(settings.token_bias)}
    return cast(Settings, {field.name: containers.get(field.name, value) for field, value in settings.ListFields()})


def _finish(finish: generation_pb2.Finish) -> Finish:
    usage, timings = finish.usage, finish.timings
    return Finish(
        reason=_FINISH_REASONS.get(finish.reason, FinishReason.UNSPECIFIED),
        usage=Usage(usage.prompt_token_count, usage.cached_token_count, usage.generated_token_count),
        timings=Timings(*(part.ToNanoseconds() / 1e9 for part in (timings.queue, timings.prefill, timings.decode))),
        seed=finish.seed,
        etag=finish.etag,
        replayed=finish.replayed,
    )

"""Reads the responses of the sync and asyncio clients."""

import json
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from typing import Any, cast

import grpc

from warmturn import errors
from warmturn.types import (
    Candidate,
    Event,
    Finish,
    FinishReason,
    Message,
    ModelInfo,
    Reasoning,
    Reply,
    Role,
    Score,
    ScoredToken,
    SessionInfo,
    Settings,
    Timings,
    Token,
    TokenLogprobs,
    Tool,
    ToolCall,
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
        self._events: list[Event] = []
        self._cancelled = False
        self.finish: Finish | None = None  # set once the turn is committed

    @property
    def text(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, Token))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, Reasoning))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(event for event in self._events if isinstance(event, ToolCall))

    def _receive(self, response: Any) -> Event | None:
        """Takes a response of Generate, Chat or Complete."""
        match response.WhichOneof("event"):
            case "token":
                token = response.token
                self._events.append(Token(token.text, tuple(token.ids), _logprobs(token.logprobs)))
            case "reasoning":
                self._events.append(Reasoning(response.reasoning.text))
            case "tool_call":
                self._events.append(_tool_call(response.tool_call))
            case "finish":
                self.finish = _finish(response.finish)
                return None
            case _:
                return None
        return self._events[-1]

    def _require_finish(self) -> Finish:
        if self.finish:
            return self.finish
        if self._cancelled:
            raise errors.CancelledError("the turn was cancelled", grpc.StatusCode.CANCELLED)
        raise errors.UnavailableError("the stream ended before the turn finished", grpc.StatusCode.UNAVAILABLE)

    def _reply(self) -> Reply:
        tokens = [event for event in self._events if isinstance(event, Token)]
        ids = tuple(token_id for token in tokens for token_id in token.ids)
        logprobs = tuple(step for token in tokens for step in token.logprobs)
        return Reply(self.text, ids, self._require_finish(), self.tool_calls, self.reasoning, logprobs)


def reply(response: model_service_pb2.ChatOnceResponse) -> Reply:
    whole, ids, finish = response.message, tuple(response.token_ids), _finish(response.finish)
    calls = tuple(map(_tool_call, whole.tool_calls))
    return Reply(whole.text, ids, finish, calls, whole.reasoning, _logprobs(response.logprobs))


def score(responses: Sequence[model_service_pb2.ScoreResponse]) -> Score:
    return Score(
        tuple(token_id for response in responses for token_id in response.token_ids),
        tuple(logprob for response in responses for logprob in response.logprobs),
        responses[-1].perplexity if responses[-1].HasField("perplexity") else None,
    )


def scored_tokens(response: model_service_pb2.ScoreResponse) -> Iterator[ScoredToken]:
    logits, count = array("f", response.logits), len(response.token_ids)
    if sys.byteorder == "big":
        logits.byteswap()
    width = len(logits) // count
    logprobs = [None] * (count - len(response.logprobs)) + list(response.logprobs)
    for index, token_id in enumerate(response.token_ids):
        yield ScoredToken(token_id, logprobs[index], logits[index * width : (index + 1) * width])


def vectors(responses: Iterable[model_service_pb2.EmbedResponse]) -> list[list[float]]:
    return [list(vector.values) for response in responses for vector in response.vectors]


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
        tools=tuple(
            Tool(t.name, t.description, _parsed(t.parameters) if t.parameters else None) for t in session.tools
        ),
    )


def model_info(model: model_service_pb2.GetModelResponse) -> ModelInfo:
    fields = {name: getattr(model, name) for name in ModelInfo.__dataclass_fields__}
    return ModelInfo(**{**fields, "default_settings": _settings(model.default_settings)})


def message(item: generation_pb2.Message) -> Message:
    role = cast(Role, generation_pb2.Role.Name(item.role).removeprefix("ROLE_").lower())
    return Message(role, item.text, tuple(map(_tool_call, item.tool_calls)), item.tool_call_id, item.reasoning)


def _parsed(text: str) -> Any:
    return json.loads(text.removeprefix("\ufeff"))


def _tool_call(call: generation_pb2.ToolCall) -> ToolCall:
    return ToolCall(call.name, _parsed(call.arguments or "{}"), call.id)


def _logprobs(steps: Iterable[generation_pb2.TokenLogprobs]) -> tuple[TokenLogprobs, ...]:
    def candidate(item: generation_pb2.Candidate) -> Candidate:
        return Candidate(item.id, item.text, item.logprob)

    return tuple(TokenLogprobs(candidate(step.chosen), tuple(map(candidate, step.top))) for step in steps)


def _settings(settings: generation_pb2.Settings) -> Settings:
    readers: dict[str, Any] = {
        "stop": list,
        "choices": list,
        "token_bias": dict,
        "json_schema": lambda text: text and _parsed(text),
        "template_options": lambda text: text and _parsed(text),
        "context_policy": lambda n: generation_pb2.ContextPolicy.Name(n).removeprefix("CONTEXT_POLICY_").lower(),
    }
    given = {field.name: value for field, value in settings.ListFields()}
    return cast(Settings, {name: readers[name](value) if name in readers else value for name, value in given.items()})


def _finish(finish: generation_pb2.Finish) -> Finish:
    usage, timings = finish.usage, finish.timings
    return Finish(
        reason=_FINISH_REASONS.get(finish.reason, FinishReason.UNSPECIFIED),
        usage=Usage(usage.prompt_token_count, usage.cached_token_count, usage.generated_token_count),
        timings=Timings(*(part.ToNanoseconds() / 1e9 for part in (timings.queue, timings.prefill, timings.decode))),
        seed=finish.seed,
        etag=finish.etag,
        replayed=finish.replayed,
        omitted_message_count=finish.omitted_message_count,
    )

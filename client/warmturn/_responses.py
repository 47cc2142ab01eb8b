"""Reads the responses of the blocking and asyncio clients."""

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
    CacheMiss,
    CacheSource,
    Candidate,
    Event,
    Finish,
    FinishReason,
    ImportReport,
    Message,
    ModelInfo,
    Reasoning,
    Reply,
    Role,
    RunningTurn,
    Score,
    ScoredToken,
    SessionInfo,
    Settings,
    StoredMessage,
    Timings,
    Token,
    TokenLogprobs,
    Tool,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from warmturn.v1 import generation_pb2, model_service_pb2, session_service_pb2

_FINISH_REASONS = {generation_pb2.FinishReason.Value(f"FINISH_REASON_{reason.name}"): reason for reason in FinishReason}
_SOURCES = {generation_pb2.CacheSource.Value(f"CACHE_SOURCE_{source.name}"): source for source in CacheSource}
_MISSES = {generation_pb2.CacheMiss.Value(f"CACHE_MISS_{miss.name}"): miss for miss in CacheMiss}


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_rpc_error(error) from None


def event(response: Any) -> Event | Finish | None:
    """Returns the event in a response of Generate, Chat or Complete, or None if this client does not know its kind."""
    match response.WhichOneof("event"):
        case "token":
            return Token(response.token.text, tuple(response.token.ids), _logprobs(response.token.logprobs))
        case "reasoning":
            return Reasoning(response.reasoning.text)
        case "tool_call":
            return _tool_call(response.tool_call)
        case "tool_call_delta":
            delta = response.tool_call_delta
            return ToolCallDelta(delta.arguments, delta.id, delta.name)
        case "finish":
            return _finish(response.finish)
    return None


def import_report(response: session_service_pb2.ImportSessionResponse) -> ImportReport:
    return ImportReport(response.cached_token_count, _miss(response.cache_miss))


def reply(response: model_service_pb2.ChatOnceResponse) -> Reply:
    whole, ids, finish = response.message, tuple(response.token_ids), _finish(response.finish)
    calls = tuple(map(_tool_call, whole.tool_calls))
    return Reply(whole.text, ids, finish, calls, whole.reasoning, _logprobs(response.logprobs))


def score(responses: Sequence[model_service_pb2.ScoreResponse]) -> Score:
    return Score(
        tuple(token_id for response in responses for token_id in response.token_ids),
        tuple(logprob for response in responses for logprob in response.logprobs),
        responses[-1].perplexity if responses[-1].HasField("perplexity") else None,
        tuple(is_greedy for response in responses for is_greedy in response.greedy),
        responses[-1].cached_token_count,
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
        ttl=session.ttl.ToTimedelta() if session.HasField("ttl") else None,
        expire_time=session.expire_time.ToDatetime(UTC) if session.HasField("expire_time") else None,
        labels=dict(session.labels),
        preview=session.preview,
        model=session.model,
        running_turn=_running_turn(session.running_turn) if session.HasField("running_turn") else None,
    )


def _running_turn(turn: session_service_pb2.RunningTurn) -> RunningTurn:
    return RunningTurn(
        turn.request_id, tuple(map(message, turn.messages)), turn.keep_message_count, turn.continue_reply
    )


def stored_messages(page: session_service_pb2.ListMessagesResponse) -> Iterator[StoredMessage]:
    for item, known in zip(page.messages, page.message_infos, strict=True):
        yield StoredMessage(
            message(item),
            known.id,
            known.create_time.ToDatetime(UTC) if known.HasField("create_time") else None,
            _FINISH_REASONS.get(known.finish_reason, FinishReason.UNSPECIFIED) if known.finish_reason else None,
            _usage(known.usage) if known.HasField("usage") else None,
        )


def model_info(model: model_service_pb2.GetModelResponse) -> ModelInfo:
    fields = {name: getattr(model, name) for name in ModelInfo.__dataclass_fields__}
    return ModelInfo(**{**fields, "default_settings": _settings(model.default_settings)})


def message(item: generation_pb2.Message) -> Message:
    role = cast(Role, generation_pb2.Role.Name(item.role).removeprefix("ROLE_").lower())
    calls = tuple(map(_tool_call, item.tool_calls))
    parts = tuple(part.text if part.HasField("text") else part.image for part in item.parts)
    return Message(role, item.text, calls, item.tool_call_id, item.reasoning, dict(item.metadata), parts)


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
        "stop_token_ids": list,
        "token_bias": dict,
        "json_schema": lambda text: text and _parsed(text),
        "template_options": lambda text: text and _parsed(text),
        "context_policy": lambda n: generation_pb2.ContextPolicy.Name(n).removeprefix("CONTEXT_POLICY_").lower(),
    }
    given = {field.name: value for field, value in settings.ListFields()}
    return cast(Settings, {name: readers[name](value) if name in readers else value for name, value in given.items()})


def _usage(usage: generation_pb2.Usage) -> Usage:
    return Usage(usage.prompt_token_count, usage.cached_token_count, usage.generated_token_count)


def _finish(finish: generation_pb2.Finish) -> Finish:
    timings = finish.timings
    return Finish(
        reason=_FINISH_REASONS.get(finish.reason, FinishReason.UNSPECIFIED),
        usage=_usage(finish.usage),
        timings=Timings(*(part.ToNanoseconds() / 1e9 for part in (timings.queue, timings.prefill, timings.decode))),
        seed=finish.seed,
        etag=finish.etag,
        replayed=finish.replayed,
        omitted_message_count=finish.omitted_message_count,
        cache_source=_SOURCES.get(finish.cache_source, CacheSource.UNSPECIFIED),
        cache_miss=_miss(finish.cache_miss),
        unenforced_keywords=tuple(finish.unenforced_keywords),
        cut_tool_call=finish.cut_tool_call,
        stop_string=finish.stop_string,
        model=finish.model,
        omitted_result_count=finish.omitted_result_count,
    )


def _miss(number: generation_pb2.CacheMiss.ValueType) -> CacheMiss | None:
    return _MISSES.get(number, CacheMiss.UNSPECIFIED) if number else None

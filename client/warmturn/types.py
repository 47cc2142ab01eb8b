"""The values that the client takes and returns. The protos describe each field in full."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from os import PathLike
from typing import Any, Literal, Protocol, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
Pooling = Literal["mean", "last"]
Json = Mapping[str, Any]
Ttl = timedelta | float  # or seconds; 0 is forever
Labels = Mapping[str, str]


class PydanticModel(Protocol):
    """A pydantic model's class."""

    def model_json_schema(self) -> dict[str, Any]: ...


Schema = Json | str | PydanticModel


class EmbedOptions(TypedDict, total=False):
    """How to embed, as keyword arguments. model_service.proto documents them."""

    model: str
    normalize: bool
    dimensions: int | None
    prompt_name: str
    truncate: bool


class Settings(TypedDict, total=False):
    """Generation settings, as keyword arguments. None leaves one unset, and in `update` removes it."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    repeat_penalty: float | None
    repeat_window: int | None
    token_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    json_schema: Schema | None
    regex: str | None
    choices: Sequence[str] | None
    top_logprobs: int | None
    tool_choice: str | None
    separate_reasoning: bool | None
    template_options: Json | str | None
    context_policy: Literal["refuse", "drop_oldest"] | None
    strict_schema: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    single_tool_call: bool | None
    omit_cut_tool_call: bool | None
    grammar: str | None
    min_tokens: int | None
    prediction: str | None
    stop_token_ids: Sequence[int] | None
    keep_special_tokens: bool | None
    priority: int | None


@dataclass(frozen=True)
class Tls:
    """TLS credentials. Each is the path of a PEM file, or its bytes."""

    ca: bytes | str | PathLike[str] | None = None  # instead of the public authorities
    cert: bytes | str | PathLike[str] | None = None  # with `key`, for mutual TLS
    key: bytes | str | PathLike[str] | None = field(default=None, repr=False)
    server_name: str | None = None  # that the certificate must have, if not the address's


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema | None = None  # a JSON Schema for the object of arguments


@dataclass(frozen=True)
class ToolCall:
    """The model's call of a tool."""

    name: str
    arguments: Json = field(default_factory=dict)
    id: str = ""

    def result(self, text: str) -> "Message":
        """Returns the message that answers this call."""
        return Message("tool", text, tool_call_id=self.id)


Image = bytes | PathLike[str]  # a PNG, JPEG, WebP or GIF file, or the path of one on this machine


@dataclass(frozen=True)
class Message:
    """One message of a conversation."""

    role: Role
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    metadata: Labels = field(default_factory=dict, hash=False)  # your own notes, which the model never sees
    parts: Sequence[str | Image] = ()  # texts and images in order, instead of `text`


AnyMessage = Message | Json  # or {"role": ..., "content": ...}, as in OpenAI's API


@dataclass(frozen=True)
class Candidate:
    """A token, and its log-probability at one position."""

    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class TokenLogprobs:
    """The token that was chosen at one position, and the likeliest ones."""

    chosen: Candidate
    top: tuple[Candidate, ...]  # best first


@dataclass(frozen=True)
class Token:
    """The next piece of a reply. It may have several tokens."""

    text: str
    ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()  # one for each id, under `top_logprobs`


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCallDelta:
    """The next piece of a call that is being written. Only a call's first has its `id` and `name`."""

    arguments: str  # a piece of JSON
    id: str = ""
    name: str = ""


Event = Token | Reasoning | ToolCall | ToolCallDelta


class FinishReason(StrEnum):
    UNSPECIFIED = "unspecified"  # a reason that this client does not know yet
    END_OF_TURN = "end_of_turn"
    STOP = "stop"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    TOOL_CALLS = "tool_calls"
    CANCELLED = "cancelled"


class CacheSource(StrEnum):
    UNSPECIFIED = "unspecified"  # one that this client does not know yet
    NONE = "none"
    DEVICE = "device"
    SHARED = "shared"
    HOST = "host"
    DISK = "disk"
    REMOTE = "remote"


class CacheMiss(StrEnum):
    UNSPECIFIED = "unspecified"  # a reason that this client does not know yet
    NEW = "new"
    ABSENT = "absent"
    CORRUPT = "corrupt"
    FOREIGN = "foreign"
    PROMPT_CHANGED = "prompt_changed"


@dataclass(frozen=True)
class Usage:
    """A turn's token counts. The cached ones are part of the prompt's."""

    prompt_token_count: int
    cached_token_count: int
    generated_token_count: int


@dataclass(frozen=True)
class Timings:
    """Where a turn's time went, in seconds."""

    queue: float
    prefill: float
    decode: float


@dataclass(frozen=True)
class Finish:
    """How a turn ended."""

    reason: FinishReason
    usage: Usage
    timings: Timings
    seed: int
    etag: str
    replayed: bool
    omitted_message_count: int = 0
    cache_source: CacheSource = CacheSource.UNSPECIFIED
    cache_miss: CacheMiss | None = None
    unenforced_keywords: tuple[str, ...] = ()
    cut_tool_call: str = ""  # the end of the text, if the reply was cut short inside a call
    stop_string: str = ""
    omitted_result_count: int = 0
    model: str = ""

    @property
    def tokens_per_second(self) -> float | None:
        """The rate from the first token to the last. None for a reply of one token."""
        return (self.usage.generated_token_count - 1) / self.timings.decode if self.timings.decode else None


@dataclass(frozen=True)
class Reply:
    """A whole reply."""

    text: str
    ids: tuple[int, ...]
    finish: Finish
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    logprobs: tuple[TokenLogprobs, ...] = ()

    @property
    def message(self) -> Message:
        """The reply as a message, for the history of the next `chat` call."""
        return Message("assistant", self.text, self.tool_calls, reasoning=self.reasoning)


@dataclass(frozen=True)
class Score:
    """How likely the model finds a text."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # of each token. Without a context, the first has none
    perplexity: float | None  # None if there are no `logprobs`
    greedy: tuple[bool, ...] = ()  # for each of `logprobs`, whether its token was the likeliest
    cached_token_count: int = field(default=0, compare=False)  # of the context


@dataclass(frozen=True)
class ScoredToken:
    """One token of a text, with the model's logits after it."""

    id: int
    logprob: float | None  # None for the first token
    logits: "array[float]"  # for the token that follows


@dataclass(frozen=True)
class StoredMessage:
    """A message, with what the server has recorded about it."""

    message: Message
    id: str
    create_time: datetime | None  # None if an older release stored it
    finish_reason: FinishReason | None = None  # of a reply that the model generated
    usage: Usage | None = None


@dataclass(frozen=True)
class RunningTurn:
    """A detached turn that is not committed yet."""

    request_id: str
    messages: tuple[Message, ...]
    keep_message_count: int  # of the session's, before those
    continue_reply: bool


@dataclass(frozen=True)
class SessionInfo:
    """A session without its messages."""

    id: str
    etag: str
    system_prompt: str
    settings: Settings
    message_count: int
    routing_key: str
    create_time: datetime
    update_time: datetime
    raw: bool = False
    tools: tuple[Tool, ...] = ()
    ttl: timedelta | None = None
    expire_time: datetime | None = None
    labels: Labels = field(default_factory=dict)
    preview: str = ""
    running_turn: RunningTurn | None = None  # only from `Session.info`
    model: str = ""


@dataclass(frozen=True)
class ImportReport:
    """What became of the cache in an imported file."""

    cached_token_count: int
    cache_miss: CacheMiss | None  # why the file's cache was left out


@dataclass(frozen=True)
class ModelInfo:
    """A served model, and its limits."""

    name: str
    context_length: int
    device: str
    precision: str
    kv_layout: str
    fingerprint: str
    kv_dtype: str
    kv_capacity_tokens: int
    vocab_size: int
    default_settings: Settings
    revision: str = ""  # the commit, if it came from the Hub
    kind: str = ""  # "generation", "embedding" or "reranking"
    dimensions: int = 0  # of its vectors
    base_model: str = ""  # of an adapter
    takes_images: bool = False


@dataclass(frozen=True)
class RankedDocument:
    """A document's place in the list that was given, and its score."""

    index: int
    relevance_score: float

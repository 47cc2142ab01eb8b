"""The values that a conversation is made of. Stores hold their field names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from itertools import groupby
from typing import Annotated, Any

from msgspec import Meta

# Rendering a message takes about as long as tokenizing this many characters.
_MESSAGE_WEIGHT = 64
_BYTES_PER_CHARACTER = 64  # of an image, which is only hashed or copied
RAW_KEY = "input"  # of the one argument of a custom tool, or of a malformed call


class Role(StrEnum):
    """Who wrote a message."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: str = ""  # a JSON Schema, or empty for a tool that takes nothing
    # Only OpenAI's Responses API sets the rest.
    namespace: str = ""  # if set, `name` starts with it and a dot
    input_grammar: str | None = None  # makes it a custom tool: its one argument is a text in this Lark grammar, if any

    @property
    def schema(self) -> str:
        """The JSON Schema of its arguments, even if it takes none."""
        return self.parameters or '{"type": "object", "properties": {}}'


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The model's request to run a tool."""

    name: str
    arguments: str  # a JSON object
    id: str = ""
    # As its tool had them.
    namespace: str = field(default="", compare=False)
    is_custom: bool = field(default=False, compare=False)
    is_malformed: bool = False  # a caller's history has other text for the arguments, which they hold as `RAW_KEY`


@dataclass(frozen=True, slots=True)
class CallDelta:
    """The next piece of a call's arguments, while the model is writing them. The first has the call without any."""

    arguments: str
    begins: ToolCall | None = None


_TokenCount = Annotated[int, Meta(ge=0, lt=1 << 31)]


@dataclass(frozen=True, slots=True)
class MessageInfo:
    """What a session knows about a stored message. The model never sees it. The bounds are checked on import."""

    id: Annotated[str, Meta(max_length=128)]
    created_ms: Annotated[int, Meta(ge=0, lt=1 << 47)] = 0  # since 1970; 0 is unknown
    # Of a reply that the model generated.
    finish_reason: Annotated[str, Meta(max_length=32)] = ""
    usage: tuple[_TokenCount, _TokenCount, _TokenCount] | None = None  # prompt, cached and generated tokens
    is_developer: bool = False  # OpenAI's other name for the system role, which its API lists back
    # Once one of its tool calls was deleted, the number in each other one's item id. Until then that is its index.
    call_numbers: tuple[_TokenCount, ...] = ()
    answers_custom_call: bool = False
    origin: Annotated[str, Meta(max_length=128)] = ""  # the session in which a stored response generated it


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a message. A store keeps its `data` apart, once for each digest."""

    at: Annotated[int, Meta(ge=0)] = 0  # the characters of the message's text that come before it
    # Empty until it has been inspected.
    digest: str = ""  # of its tenant and its data
    media_type: str = ""
    width: int = 0  # as it is shown
    height: int = 0
    size: int = 0  # in bytes
    # Only while a request has them.
    data: bytes = field(default=b"", compare=False, repr=False)
    place: str = field(default="", compare=False)  # in that request, for errors


Part = str | Image


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation."""

    role: Role
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    info: MessageInfo | None = field(default=None, compare=False)
    metadata: Mapping[str, str] | None = field(default=None, compare=False)  # the caller's own. Never empty
    images: tuple[Image, ...] = ()  # in order

    @property
    def parts(self) -> list[Part]:
        """Its texts and images, in order."""
        parts, start = list[Part](), 0
        for image in self.images:
            parts += self.text[start : image.at], image
            start = image.at
        return [part for part in (*parts, self.text[start:]) if part]

    def with_parts(self, parts: Iterable[Part], separator: str = "") -> "Message":
        """Returns a copy that has these texts and images instead. `separator` goes between neighbouring texts."""
        texts, images, length = list[str](), list[Image](), 0
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                texts.append(separator.join(map(str, run)))
                length += len(texts[-1])
            else:
                images += [replace(image, at=length) for image in run if isinstance(image, Image)]
        return replace(self, text="".join(texts), images=tuple(images))

    def without_image_data(self) -> "Message":
        """Returns it as a store holds it."""
        images = tuple(replace(image, data=b"", place="") for image in self.images)
        return replace(self, images=images) if images else self

    @property
    def size(self) -> int:
        """Its size in bytes, roughly as it is sent."""
        calls = (text for call in self.tool_calls for text in (call.id, call.name, call.arguments))
        notes = (text for entry in (self.metadata or {}).items() for text in entry)
        texts = self.text, self.reasoning, self.tool_call_id, *calls, *notes
        return sum(len(text.encode()) for text in texts) + sum(image.size for image in self.images)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that decides a prompt."""

    messages: tuple[Message, ...]  # with the system prompt
    now: datetime
    tools: tuple[Tool, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # for the template
    raw: bool = False  # its texts are joined, with no chat template
    continues_reply: bool = False  # its last message is the assistant's, and is left open
    num_pinned: int | None = None  # first messages that are never dropped. Default: the leading system messages
    cache_key: str = ""  # of its session, with whose caches its remembered tokens are deleted


def images_of(messages: Iterable[Message]) -> tuple[Image, ...]:
    """Returns all the images of some messages, in order."""
    return tuple(image for message in messages for image in message.images)


def weight(messages: Iterable[Message] = (), tools: Iterable[Tool] = ()) -> int:
    """Estimates the work of checking, rendering and tokenizing these, in characters of plain text."""
    total = sum(len(tool.description) + len(tool.parameters) + len(tool.input_grammar or "") for tool in tools)
    for message in messages:
        total += _MESSAGE_WEIGHT + len(message.text) + len(message.reasoning)
        if message.images:
            total += sum(_MESSAGE_WEIGHT + len(image.data) // _BYTES_PER_CHARACTER for image in message.images)
        if message.metadata:
            total += sum(map(len, message.metadata.values()))
        if message.tool_calls:
            total += sum(_MESSAGE_WEIGHT + len(call.arguments) for call in message.tool_calls)
    return total

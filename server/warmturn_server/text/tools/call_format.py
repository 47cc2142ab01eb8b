"""A tool-call format as data, from which calls are read and written; and the formats of the families that we run."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.markup import TAG, Markup
from warmturn_server.text.messages import ToolCall
from warmturn_server.text.tools.arguments import (
    KEY,
    BareKeyArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    lenient,
    read_json,
    skip_space,
)

NAME = "{name}"

_NAMED = rf"(?P<name>{KEY})"
_FIRST_KEY = re.compile(r'\{\s*(?:"(name|type|parameters|arguments)"|(?:"[a-z]{0,10})?\Z)')
_OBJECT_NAME = re.compile(rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{_NAMED}"')
_UP_TO_ARGUMENTS = re.compile(rf'\s*{_OBJECT_NAME.pattern}\s*,\s*"(?:arguments|parameters)"\s*:')


@dataclass(frozen=True)
class CallFormat:
    """Calls are `before`, then for each its `head`, arguments and `tail` with a `separator` between, then `after`."""

    name: str
    head: str = ""  # has NAME in it, unless there is an `object_key`
    tail: str = ""
    arguments: JsonArguments = field(default_factory=JsonArguments)
    object_key: str = ""  # a call is a JSON object with its name, and its arguments under this key
    before: str = ""
    separator: str = ""
    after: str = ""
    allows_several: bool = True
    # What models also write, and what is therefore read too.
    head_pattern: str = ""
    other_openings: tuple[str, ...] = ()
    other_head_ends: tuple[str, ...] = ()  # after the name
    end_tokens: tuple[str, ...] = ()  # with which the model stops for a call's result

    @cached_property
    def opening(self) -> str:
        """The text that calls start with. Empty if they are the whole reply."""
        start = (self.before + self.head).partition(NAME)[0].strip()
        is_tag_alone = (tag := TAG.match(start)) and not re.match(r"\w+ ", start[tag.end() :])
        return tag[0] if tag and is_tag_alone else start

    @cached_property
    def openings(self) -> list[str]:
        """Every text that starts a call in the middle of a reply."""
        return list(filter(None, (self.opening, *self.other_openings)))

    @cached_property
    def heads(self) -> list[str]:
        """`head`, and the other spellings of it that a grammar should leave to the model."""
        return [self.head, *(self.head.partition(NAME)[0] + NAME + end for end in self.other_head_ends)]

    @cached_property
    def closing(self) -> str:
        """The tag that calls end with. Without one, they are read when the reply ends."""
        tags = TAG.findall(end := (self.tail + self.after).rstrip())
        return tags[-1] if tags and end.endswith(tags[-1]) else ""

    @cached_property
    def tags(self) -> list[str]:
        """Every tag that a call may have."""
        texts = (self.before, self.head, self.tail, self.after, *self.other_openings, *vars(self.arguments).values())
        return TAG.findall(" ".join(texts) + self.head_pattern.replace("\\", ""))

    def parse(self, text: str, schemas: Mapping[str, Json]) -> tuple[list[ToolCall], int]:
        """Returns the calls that `text` starts with, and their length. Raises ValueError, also for an unknown tool."""
        before, head, tail, separator, after = self._patterns
        calls, position = [], _expect(before, text, 0)
        try:
            while True:
                call, position = self._read_call(text, position, head, schemas)
                calls.append(call)
                position = _expect(tail, text, position)
                if self.opening and not self.before:  # each call stands alone
                    return calls, position
                if not (more := separator.match(text, position)) or after.match(text, more.end()):
                    return calls, _expect(after, text, more.end() if more else position)
                position = more.end()
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def name_and_start(self, text: str) -> tuple[str, int] | None:
        """Returns the name of the call that `text` begins, and where its arguments start, once both are certain."""
        before, head, *_ = self._patterns
        found = (opened := before.match(text)) and head.match(text, opened.end())
        if found and not found.groupdict().get("name"):
            found = _UP_TO_ARGUMENTS.match(text, found.end())
        return (found["name"], found.end()) if found and found.end() < len(text) else None

    def is_unfinished(self, text: str) -> bool:
        """Returns whether text that is no whole call may yet become one."""
        if not self.opening and text.startswith("{"):  # judged by its first key, so that other JSON can be streamed
            return bool(_FIRST_KEY.match(text))
        return not self.closing or self.arguments.ends_in_string(text)

    def usual_spelling(self, start: str, names: Collection[str]) -> str | None:
        """Returns the start of a call as `write` would spell it, or None while it may still be plain text.

        Bare JSON is a call once it names one of these tools, and a plain word once a bracket follows it.
        """
        lead = (self.before + self.head).partition(NAME)[0]
        if self.opening and start.startswith(self.opening):
            return start if not self.opening.isalpha() or start.startswith(lead) else None
        if other := next(filter(start.startswith, self.other_openings), None):
            return lead + start.removeprefix(other)
        if (named := _OBJECT_NAME.match(start)) and named["name"] in names:
            return "".join(self.object_head(named["name"])[:4]) + start[named.end() :]
        return None

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        """Returns calls as text and `Markup`, for a template that expects them in a message's content."""
        pieces: list[str] = [Markup(self.before)]
        for index, call in enumerate(calls):
            body = self.arguments.write(json_text.parse(call.arguments or "{}"))
            body = [*self.object_head(call.name), *body, "}"] if self.object_key else body
            pieces += (
                Markup(self.separator * bool(index) + self.head.replace(NAME, call.name)),
                *body,
                Markup(self.tail),
            )
        return [*pieces, Markup(self.after)]

    def object_head(self, name: str) -> list[str]:
        """Returns the lexemes of a call's JSON object, up to its arguments."""
        return ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self.object_key}"', ": "]

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        def up_to_end(layout: str) -> str:
            """The closing may be missing at the end of a reply."""
            if not (self.closing and layout.rstrip().endswith(self.closing)):
                return lenient(layout)
            return lenient(layout.rstrip().removesuffix(self.closing)) + rf"\s*+(?:{re.escape(self.closing)}|\Z)"

        start, named, rest = self.head.partition(NAME)
        head = self.head_pattern or lenient(start) + (rf"\s*+{_NAMED}{lenient(rest)}" if named else "")
        others = [rf"{lenient(text)}\s*+\[?" for text in self.other_openings if self.before or not self.opening]
        before = "|".join([*others, lenient(self.before)])
        tail = lenient(self.tail) if self.after else up_to_end(self.tail)
        after = up_to_end(self.after) if self.closing else rf"\s*+(?:{re.escape(self.after) or '$'}|\Z)"
        separator = lenient(self.separator) or r"\s*+"
        return [re.compile(pattern) for pattern in (before, head, tail, separator, after)]

    def _read_call(
        self, text: str, start: int, head: re.Pattern[str], schemas: Mapping[str, Json]
    ) -> tuple[ToolCall, int]:
        match = head.match(text, start)
        if match and match.groupdict().get("name"):
            name = match["name"]
            arguments, end = self.arguments.read(text, match.end(), schemas.get(name, {}))
        else:  # LFM2 writes objects too, when its system prompt asks for them
            value, end = read_json(text, match.end() if match else skip_space(text, start))
            name, arguments = _name_and_arguments(value)
        if name not in schemas or not isinstance(arguments, dict):
            raise ValueError("a call needs a declared tool, and an object of arguments")
        return ToolCall(name, json_text.write(json_text.checked(arguments))), end


def _expect(pattern: re.Pattern[str], text: str, start: int) -> int:
    if not (match := pattern.match(text, start)):
        raise ValueError("a part of the format is missing")
    return match.end()


def _name_and_arguments(value: Any) -> tuple[str, Any]:
    """Models mix up the two names for arguments, and may encode them twice."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if len(given) > 1 or value.keys() - {"type", "id", "name", "arguments", "parameters"}:
        raise ValueError("a call has only a name and arguments")
    arguments = given[0] if given else {}
    return value["name"], json_text.parse(arguments) if isinstance(arguments, str) else arguments


def _json_list(name: str, opening: str, closing: str = "", **more: Any) -> CallFormat:
    return CallFormat(name, object_key="arguments", before=f"{opening}[", separator=", ", after=f"]{closing}", **more)


HERMES = CallFormat("Hermes", "<tool_call>\n", "\n</tool_call>", object_key="arguments", separator="\n")
QWEN_XML = CallFormat(
    "Qwen3-Coder",
    f"<tool_call>\n<function={NAME}>\n",
    "</function>\n</tool_call>",
    TaggedArguments("<parameter=", ">\n", "\n</parameter>\n", "</function>"),
    separator="\n",
    head_pattern=rf"(?:<tool_call>\s*+)?<function={_NAMED}>",
    other_openings=("<function=",),
)
LLAMA_3 = CallFormat(
    "Llama 3",
    object_key="parameters",
    separator="; ",
    allows_several=False,
    other_openings=("<|python_tag|>",),
    end_tokens=("<|eom_id|>",),
)
LFM2 = CallFormat(
    "LFM2", NAME, "", PythonArguments(), before="<|tool_call_start|>[", separator=", ", after="]<|tool_call_end|>"
)
GEMMA_4 = CallFormat(
    "Gemma 4", f"<|tool_call>call:{NAME}", "<tool_call|>", BareKeyArguments('<|"|>'), end_tokens=("<|tool_response>",)
)
MISTRAL = CallFormat(
    "Mistral", f"[TOOL_CALLS]{NAME}[ARGS]", head_pattern=rf"\[TOOL_CALLS\]\s*+{_NAMED}(?:\[CALL_ID\]\w*)?\[ARGS\]"
)
MISTRAL_LIST = _json_list("Mistral v3", "[TOOL_CALLS]")
HARMONY = CallFormat(
    "Harmony",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    allows_several=False,
    # The recipient may come before or after the channel.
    head_pattern=rf"(?:<\|channel\|>\w+)? to=functions\.{_NAMED}(?:\s|\w|<\|channel\|>|<\|constrain\|>)*+<\|message\|>",
    other_openings=(" to=functions.", "<|channel|>analysis to=functions."),
    other_head_ends=(
        *("<|message|>", " json<|message|>", " code<|message|>", "<|constrain|>json<|message|>"),
        *("<|channel|>commentary json<|message|>", "<|channel|>commentary <|constrain|>json<|message|>"),
    ),
    end_tokens=("<|call|>",),
)
DEEPSEEK = CallFormat(
    "DeepSeek-R1",
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",  # noqa: RUF001
    "\n```<｜tool▁call▁end｜>",  # noqa: RUF001
    before="<｜tool▁calls▁begin｜>",  # noqa: RUF001
    separator="\n",
    after="<｜tool▁calls▁end｜>",  # noqa: RUF001
)
PHI_4 = _json_list("Phi-4", "<|tool_call|>", "<|/tool_call|>", other_openings=("functools[",))
GRANITE_3 = _json_list("Granite 3", "<|tool_call|>")
FIREFUNCTION = _json_list("FireFunction", "functools")
FUNCTIONARY = CallFormat("Functionary 3.1", f"<function={NAME}>", "</function>", end_tokens=("<|eom_id|>",))
FORMATS = (
    *(HERMES, QWEN_XML, LFM2, GEMMA_4, MISTRAL, MISTRAL_LIST, HARMONY, DEEPSEEK),
    *(PHI_4, GRANITE_3, FIREFUNCTION, FUNCTIONARY, LLAMA_3),
)

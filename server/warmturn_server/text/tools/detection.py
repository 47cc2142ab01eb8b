"""Finds a chat template's tool-call format, and its other habits, by rendering sample conversations with it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from warmturn_server.errors import Reason, RequestError
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.dialect import Dialect, SystemPlace, ToolsPlace
from warmturn_server.text.messages import RAW_KEY, Conversation, Message, Role, Tool, ToolCall
from warmturn_server.text.prompt import PromptRenderer
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.text.tools import response_template
from warmturn_server.text.tools.call_format import DEEPSEEK, FORMATS, PHI_4, CallFormat

_PROPERTY = '{"type": "string", "description": "A text."}'
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # OpenAI's levels of reasoning

_SCHEMA = f'{{"type": "object", "properties": {{"probe_key": {_PROPERTY}, "probe_lock": {_PROPERTY}}}}}'
_TOOL = Tool("probe_tool", "A probe.", _SCHEMA)
_CALL = ToolCall(_TOOL.name, '{"probe_key": "probe_value", "probe_lock": "probe_other"}')
_CUT_ARGUMENTS = '{"probe_key": "probe_cut'
_MALFORMED_CALL = ToolCall(_TOOL.name, json_text.write({RAW_KEY: _CUT_ARGUMENTS}), is_malformed=True)
_QUESTION, _ANSWER = Message(Role.USER, "probe_question"), Message(Role.ASSISTANT, "probe_answer")
_FIRST_RULE, _LATER_RULE = Message(Role.SYSTEM, "probe_first_rule"), Message(Role.SYSTEM, "probe_later_rule")


@dataclass(frozen=True)
class ToolSupport:
    """The format of a template's tool calls, or why it has none."""

    format: CallFormat | None = None
    problem: str = ""

    def require(self, remedy: str = "leave tools out") -> CallFormat:
        """Returns the format, or raises TOOLS_UNSUPPORTED."""
        if self.format is None:
            message = f"{self.problem}: {remedy}, or start the server with another model or --chat-template"
            raise RequestError(Reason.TOOLS_UNSUPPORTED, message)
        return self.format


class TemplateProbe:
    """Learns what a template needs. `dialect` and `tool_support` have the results."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, own_format: Json) -> None:
        """`own_format` is the checkpoint's `response_template`, or empty."""
        self._template, self._tokenizer, self._own_format = template, tokenizer, own_format
        self.dialect = Dialect()
        self.dialect = Dialect(self._system_place())
        plain, self.tool_support = self.dialect, self._tool_support()
        if not self.tool_support.format:
            self.dialect = plain

    def reply_opening(self) -> str:
        """Returns what the template writes between a question and its reply."""
        return self._render([_QUESTION], tools=(), for_reply=True).rpartition(_QUESTION.text)[2]

    def writes_leading_space(self) -> bool:
        """Returns whether the template puts a space before a past reply, which the model writes before a new one."""
        return f"{self.reply_opening()} {_ANSWER.text}" in self._render([_QUESTION, _ANSWER], tools=())

    def reply_closing(self) -> str | None:
        """Returns the control token that the template puts right after a last reply."""
        rest = self._render([_QUESTION, _ANSWER], tools=()).partition(_ANSWER.text)[2]
        token = self._tokenizer.control_pattern.match(rest.lstrip())
        return token[0] if token else None

    def effort_levels(self) -> list[str]:
        """Returns the values of `reasoning_effort` that the template knows, least first."""
        if "reasoning_effort" not in self._template.option_names:
            return []
        source = self._template.source
        named = [level for level in EFFORTS if f'"{level}"' in source or f"'{level}'" in source]
        # One that names only its default, as gpt-oss's does, prints whatever it is given.
        levels = named if len(named) > 1 else [level for level in EFFORTS if level in (*named, "low", "medium", "high")]
        return [level for level in levels if self._render([_QUESTION], (), {"reasoning_effort": level})]

    def _system_place(self) -> SystemPlace:
        def loses(*messages: Message) -> bool:
            """Returns whether the template drops one of these system messages, or refuses it."""
            text = self._render(messages, tools=())
            return any(message.text not in text for message in messages if message.role is Role.SYSTEM)

        if _QUESTION.text not in self._render([_QUESTION], tools=()):
            return SystemPlace.ANYWHERE
        if loses(_FIRST_RULE, _QUESTION):
            return SystemPlace.NOWHERE
        later = _QUESTION, _ANSWER, _LATER_RULE, _QUESTION
        loses_one = loses(_FIRST_RULE, *later) or loses(*later) or loses(_FIRST_RULE, _LATER_RULE, _QUESTION)
        return SystemPlace.FIRST if loses_one else SystemPlace.ANYWHERE

    def _tool_support(self) -> ToolSupport:
        for place in ToolsPlace:
            needs_text = place is ToolsPlace.SYSTEM_TEXT
            if needs_text and DEEPSEEK.opening not in self._template.source:
                return ToolSupport(problem="this model's chat template ignores tools")
            self.dialect = replace(self.dialect, tools_place=place, calls_in_content=DEEPSEEK if needs_text else None)
            if _TOOL.name in (prompt := self._render([_QUESTION])):
                break
        if not self._exchange():
            self.dialect = replace(self.dialect, has_short_call_ids=True)
        exchange = self._exchange()
        if "probe_result" not in exchange:
            return ToolSupport(problem="this model's chat template cannot show a tool's result")
        if "probe_value" not in exchange:  # it leaves calls to a message's content
            call_format = next(self._formats_named_in(prompt), None)
            self.dialect = replace(self.dialect, calls_in_content=call_format)
        else:
            call_format = next((own for own in self._candidates(exchange) if _holds_call(own, exchange)), None)
        if not call_format:
            return ToolSupport(problem="this model writes tool calls in a format that the server does not know")
        if "probe_value" not in self._exchange(text="probe_text"):  # it drops the calls of a message with text
            self.dialect = replace(self.dialect, calls_in_content=call_format)
        self.dialect = replace(
            self.dialect,
            has_one_call_a_message=self._exchange(num_calls=2).count("probe_value") < 2,
            refuses_text_with_reasoning=not self._exchange(text="probe_text", reasoning="probe_thought"),
        )
        plain, self.dialect = self.dialect, replace(self.dialect, prints_text_arguments=True)
        if _CUT_ARGUMENTS not in self._exchange(call=_MALFORMED_CALL):
            self.dialect = plain
        return ToolSupport(call_format)

    def _candidates(self, exchange: str) -> Iterator[CallFormat]:
        """The checkpoint's own description decides. A built-in format that agrees with it reads more variations."""
        own = [f for f in response_template.call_formats(self._own_format, exchange, _CALL) if _holds_call(f, exchange)]
        yield from (known for known in FORMATS if not own or known.opening == own[0].opening)
        yield from own

    def _formats_named_in(self, prompt: str) -> Iterator[CallFormat]:
        controls: Collection[str] = self._tokenizer.control_ids
        if self.dialect.tools_place is ToolsPlace.SYSTEM_KEY:
            yield PHI_4
        yield from (own for own in FORMATS if own.opening and own.opening in prompt and own is not PHI_4)
        yield from (own for own in FORMATS if own.closing and own.opening in controls)

    def _exchange(self, num_calls: int = 1, text: str = "", reasoning: str = "", call: ToolCall = _CALL) -> str:
        """Returns what the template writes after the question, for calls and their results."""
        calls = tuple(replace(call, id=f"probe_call_{index}") for index in range(num_calls))
        results = (Message(Role.TOOL, "probe_result", tool_call_id=call.id) for call in calls)
        calling = Message(Role.ASSISTANT, text, calls, reasoning=reasoning)
        return self._render([_QUESTION, calling, *results]).rpartition(_QUESTION.text)[2]

    def _render(
        self,
        messages: Sequence[Message],
        tools: tuple[Tool, ...] = (_TOOL,),
        options: Json | None = None,
        *,
        for_reply: bool = False,
    ) -> str:
        renderer = PromptRenderer(self._template, self._tokenizer, self.dialect)
        with suppress(RequestError):
            conversation = Conversation(tuple(messages), datetime.now(UTC), tools, options or {})
            return "".join(renderer.render(conversation, for_reply=for_reply))
        return ""


def _holds_call(call_format: CallFormat, text: str) -> bool:
    if not call_format.opening:  # bare JSON counts only as a whole message, and not within some other format
        return f"\n{''.join(call_format.write([_CALL]))}<|" in text
    for opening in call_format.openings:
        with suppress(ValueError):
            if opening in text and call_format.parse(text[text.find(opening) :], {_TOOL.name: {}})[0] == [_CALL]:
                return True
    return False

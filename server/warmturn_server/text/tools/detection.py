"""Detects a chat template's tool-call format by rendering a sample exchange with it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from warmturn_server.errors import Reason, RequestError
from warmturn_server.text.messages import Conversation, Message, Role, Tool, ToolCall
from warmturn_server.text.prompt import PromptRenderer
from warmturn_server.text.tools.json_formats import Llama3Format, QwenFormat
from warmturn_server.text.tools.lfm2_format import Lfm2Format
from warmturn_server.text.tools.syntax import CallFormat

_FORMATS = (QwenFormat(), Lfm2Format(), Llama3Format())
_TOOL = Tool("probe_tool", "A probe.", '{"type": "object", "properties": {"probe_key": {"type": "string"}}}')
_CALL = ToolCall(_TOOL.name, '{"probe_key": "probe_value"}')
_QUESTION = Message(Role.USER, "probe_question")
_EXCHANGE = (
    _QUESTION,
    Message(Role.ASSISTANT, "", (ToolCall(_CALL.name, _CALL.arguments, "probe0001"),)),
    Message(Role.TOOL, "probe_result", tool_call_id="probe0001"),
)


@dataclass(frozen=True)
class ToolSupport:
    """The format of a template's tool calls, or why it has none."""

    format: CallFormat | None = None
    writes_calls: bool = False  # or else they must be put in the message's content
    problem: str = ""  # why there is no format

    def require(self) -> CallFormat:
        """Returns the format, or raises TOOLS_UNSUPPORTED."""
        if self.format is None:
            message = f"{self.problem}: leave tools out, or start the server with another model or --chat-template"
            raise RequestError(Reason.TOOLS_UNSUPPORTED, message)
        return self.format


def detect(renderer: PromptRenderer, control_tokens: Collection[str]) -> ToolSupport:
    """Renders a tool, a call and its result, and returns the format that the template wrote them in."""

    def render(messages: tuple[Message, ...]) -> str:
        with suppress(RequestError):
            return "".join(renderer.render(Conversation(messages, datetime.now(UTC), (_TOOL,)), for_reply=False))
        return ""

    prompt, exchange = render((_QUESTION,)), render(_EXCHANGE)
    if _TOOL.name not in prompt:
        return ToolSupport(problem="this model's chat template ignores tools")
    writes_calls = "probe_value" in exchange
    for call_format in _FORMATS if "probe_result" in exchange else ():
        if writes_calls:
            if _holds_call(call_format, exchange.rpartition(_QUESTION.text)[2]):
                return ToolSupport(call_format, writes_calls=True)
        elif call_format.closing and (call_format.opening in prompt or call_format.opening in control_tokens):
            return ToolSupport(call_format)
    return ToolSupport(problem="this model writes tool calls in another format than those of Qwen, Llama 3 and LFM2")


def _holds_call(call_format: CallFormat, text: str) -> bool:
    if not call_format.closing:  # bare JSON counts only as a whole message, and not within some other format
        return f"\n{call_format.write([_CALL])[0]}<|" in text
    start, end = text.find(call_format.opening), text.find(call_format.closing)
    with suppress(ValueError):
        return 0 <= start < end and call_format.parse(text[start:end]) == [_CALL]
    return False

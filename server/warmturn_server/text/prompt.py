"""Renders a conversation with a chat template, such that no message can inject a control token."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from warmturn_server.errors import RequestError
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import Conversation, Message, Role, Tool, ToolCall
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.util.fair_pool import checkpoint

Disguise = Callable[[re.Match[str]], str]
WriteCalls = Callable[[Sequence[ToolCall]], list[str]]


class PromptRenderer:
    """Renders to pieces for `Tokenizer.encode`: plain text and control tokens in turn.

    Control tokens spelled out in a message are hidden from the template, and put back as text afterwards.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, write_calls: WriteCalls | None = None) -> None:
        """`write_calls` serves a template that expects a message's tool calls in its content."""
        self._template = template
        self._write_calls = write_calls
        self._tokenizer = tokenizer
        self._splitter = re.compile(f"({tokenizer.control_pattern.pattern})")
        self._spellings = {str(token_id): text for text, token_id in tokenizer.control_ids.items()}
        # Letters and digits pass through any filter that a template may apply.
        self._marker, self._open, self._close = (f"x{secrets.token_hex(12)}" for _ in range(3))
        self._hidden = re.compile(rf"{self._marker}(\d*)x")

    def render(self, conversation: Conversation, *, for_reply: bool) -> list[str]:
        """Returns the prompt as pieces. `for_reply` adds the template's opening of an assistant message."""
        try:
            return self._render(conversation, for_reply)
        except RequestError:
            # Some templates refuse an empty reply, and one such turn would end the session. They get a placeholder.
            padded = tuple(
                replace(item, text=f"{self._marker}x")
                if item.role is Role.ASSISTANT and not (item.text.strip() or item.tool_calls)
                else item
                for item in conversation.messages
            )
            if padded == conversation.messages:
                raise
            return self._render(replace(conversation, messages=padded), for_reply)

    def _render(self, conversation: Conversation, for_reply: bool) -> list[str]:
        messages = conversation.messages
        tools, options = self._hide_all([_declaration(tool) for tool in conversation.tools]), conversation.options

        def split(disguise_in_replies: Disguise) -> list[str]:
            disguised = [
                self._entry(message, disguise_in_replies if message.role is Role.ASSISTANT else self._hide)
                for message in messages
            ]
            return self._splitter.split(
                self._template.render(
                    disguised, tools, self._hide_all(dict(options)), for_reply=for_reply, now=conversation.now
                )
            )

        pieces = None
        if any(message.role is Role.ASSISTANT and self._splitter.search(message.text) for message in messages):
            # A template must see `</think>` in a reply to strip old reasoning. A second, fenced
            # rendering tells which of the control tokens that remain came from a reply.
            pieces = self._demote_fenced(split(lambda token: token[0]), split(self._fence))
        return [self._hidden.sub(self._reveal, piece) for piece in pieces or split(self._hide)]

    def _entry(self, message: Message, disguise: Disguise) -> Json:
        """Returns a message as templates expect it. They test whether keys exist, so empty ones are left out."""
        checkpoint()
        entry: Json = {"role": message.role.value, "content": self._splitter.sub(disguise, message.text)}
        if message.reasoning:  # templates differ on its name
            entry["reasoning_content"] = entry["thinking"] = self._hide_all(message.reasoning)
        if message.tool_call_id:
            entry["tool_call_id"] = self._hide_all(message.tool_call_id)
        if message.tool_calls and self._write_calls:
            for index, piece in enumerate(self._write_calls(message.tool_calls)):
                entry["content"] += piece if index % 2 else self._hide_all(piece)
        elif message.tool_calls:
            entry["tool_calls"] = self._hide_all([_invocation(call) for call in message.tool_calls])
        return entry

    def _hide_all(self, value: Any) -> Any:
        match value:
            case str():
                return self._splitter.sub(self._hide, value)
            case list():
                return [self._hide_all(item) for item in value]
            case dict():
                return {self._hide_all(key): self._hide_all(item) for key, item in value.items()}
        return value

    def _hide(self, token: re.Match[str]) -> str:
        return f"{self._marker}{self._tokenizer.control_ids[token[0]]}x"

    def _reveal(self, hidden: re.Match[str]) -> str:
        return self._spellings.get(hidden[1], "")

    def _fence(self, token: re.Match[str]) -> str:
        return self._open + token[0] + self._close

    def _demote_fenced(self, plain: list[str], fenced: list[str]) -> list[str] | None:
        """Turns the control tokens that are fenced in `fenced` into text in `plain`. None if they disagree."""
        if plain[1::2] != fenced[1::2]:
            return None
        pieces = [[plain[0]]]
        for index in range(1, len(plain), 2):
            if fenced[index - 1].endswith(self._open) and fenced[index + 1].startswith(self._close):
                pieces[-1] += plain[index : index + 2]
            else:
                pieces += [[plain[index]], [plain[index + 1]]]
        return ["".join(parts) for parts in pieces]


def _declaration(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": json_text.parse(tool.schema)}
    return {"type": "function", "function": function}


def _invocation(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json_text.parse(call.arguments or "{}")}
    return {"id": call.id, "type": "function", "function": function}

"""Renders a conversation with a chat template, such that no message can inject a control token."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from warmturn_server.errors import Reason, RequestError
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.dialect import Dialect, ToolsPlace, declaration
from warmturn_server.text.image_markup import ImageMarkup
from warmturn_server.text.markup import Markup
from warmturn_server.text.messages import RAW_KEY, Conversation, Message, Part, Role, ToolCall, images_of
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.tokenizer import Tokenizer
from warmturn_server.util.fair_pool import checkpoint

Disguise = Callable[[re.Match[str]], str]


class PromptRenderer:
    """Renders to pieces for `Tokenizer.encode`: plain text and control tokens in turn.

    Control tokens spelled out in a message are hidden from the template, and put back as text afterwards.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        dialect: Dialect | None = None,
        images: ImageMarkup | None = None,
    ) -> None:
        self._images = images
        self._template = template
        self._dialect = dialect or Dialect()
        self._tokenizer = tokenizer
        self._splitter = re.compile(f"({tokenizer.control_pattern.pattern})")
        self._spellings = {str(token_id): text for text, token_id in tokenizer.control_ids.items()}
        # Letters and digits pass through any filter that a template may apply.
        self._marker, self._open, self._close, self._end = (f"x{secrets.token_hex(12)}" for _ in range(4))
        self._hidden = re.compile(rf"{self._marker}(\d*)x")

    def render(self, conversation: Conversation, *, for_reply: bool) -> list[str]:
        """Returns the prompt as pieces. `for_reply` adds the template's opening of an assistant message."""
        refusals = []
        for messages, is_simplified in self._attempts(conversation):
            try:
                return self._with_images(replace(conversation, messages=messages), for_reply, is_simplified)
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def render_open(self, conversation: Conversation) -> list[str]:
        """Returns the prompt up to the end of the last message's text, so that the model goes on with that."""
        *earlier, last = conversation.messages
        marked = replace(conversation, messages=(*earlier, replace(last, text=last.text + self._end)))
        pieces = self.render(marked, for_reply=False)
        for index, piece in enumerate(pieces):
            if self._end in piece:
                return [*pieces[:index], piece.partition(self._end)[0]]
        raise RequestError(Reason.TEMPLATE_REJECTED, "the chat template leaves out the reply that is to be continued")

    def _attempts(self, conversation: Conversation) -> Iterator[tuple[tuple[Message, ...], bool]]:
        """Yields the messages to try, and whether to simplify the tools' schemas."""
        yield (messages := tuple(self._dialect.adapt(conversation.messages, conversation.tools))), False
        # Some templates refuse an empty reply, and one such turn would end the session. They get a placeholder.
        padded = tuple(
            replace(item, text=f"{self._marker}x")
            if item.role is Role.ASSISTANT and not (item.text.strip() or item.tool_calls)
            else item
            for item in messages
        )
        if padded != messages:
            yield padded, False
        # Some insist that the roles alternate, and agents send their context as a user message of its own.
        if (joined := tuple(_alternating(padded))) != padded:
            yield joined, False
        if conversation.tools:
            yield joined, True

    def _with_images(self, conversation: Conversation, for_reply: bool, is_simplified: bool) -> list[str]:
        """Gives the template lists of parts. Where it writes no marker for an image, that goes into the text."""
        render = partial(self._render, conversation, for_reply, is_simplified)
        if not (images := images_of(conversation.messages)):
            return render(())
        assert self._images is not None
        for inline_roles in ((), (Role.TOOL,), tuple(Role)):
            try:
                if self._images.is_marked(pieces := render(inline_roles), len(images)):
                    return self._images.mark_tiles(pieces, images)
            except RequestError:
                if Role.USER in inline_roles:
                    raise
        raise RequestError(Reason.TEMPLATE_REJECTED, "the chat template leaves out a message that has an image")

    def _render(
        self, conversation: Conversation, for_reply: bool, is_simplified: bool, inline_roles: Collection[Role]
    ) -> list[str]:
        messages, place = conversation.messages, self._dialect.tools_place if conversation.tools else None
        tools = self._hide_all([declaration(tool, is_simplified=is_simplified) for tool in conversation.tools])
        options, functions = self._hide_all(dict(conversation.options)), [tool["function"] for tool in tools]
        if place is ToolsPlace.XML_TOOLS_VARIABLE:
            options["xml_tools"] = functions
        elif self._dialect.tools_place is ToolsPlace.FUNCTIONS_VARIABLE:
            options["functions"] = json_text.write(functions)
        names = {call.id: call.name for message in messages for call in message.tool_calls}

        def split(disguise_in_replies: Disguise) -> list[str]:
            disguised = [
                self._entry(message, disguise_in_replies if message.role is Role.ASSISTANT else self._hide, names)
                for message in messages
            ]
            for entry, message in zip(disguised, messages, strict=True):
                if message.images:
                    entry["content"] = self._content(message.parts, is_inline=message.role in inline_roles)
            if place is ToolsPlace.SYSTEM_KEY:
                disguised[0]["tools"] = json_text.write(functions)
            return self._splitter.split(
                self._template.render(disguised, tools, options, for_reply=for_reply, now=conversation.now)
            )

        pieces = None
        if any(message.role is Role.ASSISTANT and self._splitter.search(message.text) for message in messages):
            # A template must see `</think>` in a reply to strip old reasoning. A second, fenced
            # rendering tells which of the control tokens that remain came from a reply.
            pieces = self._demote_fenced(split(lambda token: token[0]), split(self._fence))
        return [self._hidden.sub(self._reveal, piece) for piece in pieces or split(self._hide)]

    def _entry(self, message: Message, disguise: Disguise, names: Mapping[str, str]) -> Json:
        """Returns a message as templates expect it. They test whether keys exist, so empty ones are left out."""
        checkpoint()
        entry: Json = {"role": message.role.value, "content": self._splitter.sub(disguise, message.text)}
        if message.reasoning:  # templates differ on its name
            entry["reasoning_content"] = entry["thinking"] = self._hide_all(message.reasoning)
        if message.tool_call_id:
            entry["tool_call_id"] = self._hide_all(message.tool_call_id)
        if message.tool_call_id in names:
            entry["name"] = names[message.tool_call_id]
        if message.tool_calls and (call_format := self._dialect.calls_in_content):
            for is_markup, run in groupby(
                call_format.write(message.tool_calls), lambda piece: isinstance(piece, Markup)
            ):
                text = "".join(run)
                entry["content"] += text if is_markup else self._hide_all(text)
        elif message.tool_calls:
            entry["tool_calls"] = self._hide_all([self._invocation(call) for call in message.tool_calls])
        return entry

    def _content(self, parts: Sequence[Part], *, is_inline: bool) -> str | list[Json]:
        assert self._images is not None
        texts = [self._hide_all(part) if isinstance(part, str) else None for part in parts]
        if is_inline:
            return "".join(text or self._images.inline for text in texts)
        return [{"type": "text", "text": text} if text else {"type": "image"} for text in texts]

    def _invocation(self, call: ToolCall) -> Json:
        arguments = json_text.parse(call.arguments or "{}")
        if call.is_malformed and self._dialect.prints_text_arguments:
            arguments = arguments.get(RAW_KEY, arguments)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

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


def _alternating(messages: Iterable[Message]) -> Iterator[Message]:
    """Joins neighbouring messages of the user, and those of the assistant."""
    for role, group in groupby(messages, lambda message: message.role):
        if len(run := list(group)) == 1 or role is Role.TOOL:
            yield from run
        else:
            reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
            joined = Message(role, "", tuple(call for message in run for call in message.tool_calls), "", reasoning)
            yield joined.with_parts((part for message in run for part in message.parts), "\n\n")

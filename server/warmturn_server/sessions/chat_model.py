"""A model as sessions see it: conversations go in, and token ids come out."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from warmturn_server.compiled_model import ModelShape
from warmturn_server.errors import Reason, RequestError, invalid
from warmturn_server.sessions.settings import model_defaults
from warmturn_server.text.config import TextConfig
from warmturn_server.text.prompt import Message, PromptRenderer, Role
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.tokenizer import Tokenizer


class ChatModel:
    def __init__(self, folder: Path, shape: ModelShape, template_file: Path | None = None) -> None:
        config = TextConfig.read(folder, template_file)
        self.tokenizer = Tokenizer.read(folder)
        self.context_length = shape.context_length
        self.num_token_ids = min(shape.vocab_size, len(self.tokenizer.vocabulary.token_bytes))
        self.defaults = model_defaults(folder)
        named_end = self.tokenizer.control_ids.get(config.special_tokens.get("eos_token", ""))
        self.end_token_ids = config.end_token_ids | ({named_end} if named_end is not None else set())
        self.template_source = config.chat_template
        self._renderer = None
        if config.chat_template:
            self._renderer = PromptRenderer(ChatTemplate(config.chat_template, config.special_tokens), self.tokenizer)

    def require_template(self) -> PromptRenderer:
        if self._renderer is None:
            message = (
                "this model has no chat template: create a raw session (raw=true, or --raw), which continues plain "
                "text, or start the server with --chat-template FILE"
            )
            raise RequestError(Reason.NO_CHAT_TEMPLATE, message)
        return self._renderer

    def prompt_ids(self, conversation: Sequence[Message], now: datetime, *, raw: bool = False) -> list[int]:
        """The prompt for the next reply."""
        token_ids = self._encode(conversation, now, for_reply=True, raw=raw)
        if not token_ids:
            raise invalid(
                "prompt", "has no tokens to continue" if raw else "has no tokens once the template is applied"
            )
        return token_ids

    def prefill_ids(self, conversation: Sequence[Message], now: datetime, *, raw: bool = False) -> list[int]:
        """Tokens that the next prompt will probably start with."""
        if not conversation:
            return []
        if raw or any(message.role is Role.USER for message in conversation):
            return self._encode(conversation, now, for_reply=False, raw=raw)
        # Many templates refuse a conversation with no question, or write the system prompt inside the first.
        first, second = (
            self._encode([*conversation, Message(Role.USER, question)], now, for_reply=False) for question in "AB"
        )
        return first[: next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))]

    def check_can_fit(self, num_messages: int, num_characters: int = 0) -> None:
        """Rendering and tokenizing megabytes takes seconds, so what cannot fit is refused by its size alone."""
        self._check_length(max(num_messages, num_characters // self.tokenizer.longest_token), "at least ")

    def _encode(
        self, conversation: Sequence[Message], now: datetime, *, for_reply: bool, raw: bool = False
    ) -> list[int]:
        self.check_can_fit(len(conversation), sum(len(message.text) for message in conversation))
        if raw:
            token_ids = self.tokenizer.start_ids + self.tokenizer.encode(["".join(item.text for item in conversation)])
        else:
            pieces = self.require_template().render(conversation, for_reply=for_reply, now=now)
            token_ids = self.tokenizer.encode(pieces)
        self._check_length(len(token_ids))
        if (highest := max(token_ids, default=0)) >= self.num_token_ids:
            raise invalid("prompt", f"has token {highest}, which the tokenizer knows but the model has no weights for")
        return token_ids

    def _check_length(self, num_tokens: int, qualifier: str = "") -> None:
        maximum = self.context_length - 1
        if num_tokens > maximum:
            message = (
                f"the conversation has {qualifier}{num_tokens} tokens; the model's context of {self.context_length} "
                f"allows {maximum}, to leave room for a reply: shorten the message or clear the session"
            )
            raise RequestError(Reason.CONTEXT_EXCEEDED, message, actual=num_tokens, maximum=maximum)

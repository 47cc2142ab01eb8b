"""Turns conversations into token ids with a model's template and tokenizer, within its context length."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.model_defaults import ModelDefaults
from warmturn_server.generation.settings import Settings
from warmturn_server.generation.validation import images_in_order, results_in_order
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.text.config import TextConfig
from warmturn_server.text.image_markup import ImageMarkup
from warmturn_server.text.markup import THINK, detect_reasoning
from warmturn_server.text.messages import Conversation, Message, Role, Tool, images_of
from warmturn_server.text.prompt import PromptRenderer
from warmturn_server.text.template import ChatTemplate
from warmturn_server.text.token_cache import TokenCache
from warmturn_server.text.tokenizer import Tokenizer, TooManyTokensError
from warmturn_server.text.tools import detection, response_template

NO_VISION = "it has no vision encoder, or none that this server can use"


class ChatModel:
    """The text side of a model: its tokenizer, chat template, tool format and default settings."""

    def __init__(
        self, folder: Path, shape: ModelShape, config: TextConfig | None = None, defaults: Settings | None = None
    ) -> None:
        """`config` replaces that of the folder's files, and `defaults` override their generation settings."""
        config, defaults = config or TextConfig.read(folder), defaults or Settings()
        self._arguments = folder, shape, config, defaults
        self.tokenizer = Tokenizer.read(folder)
        self.token_cache = TokenCache(self.tokenizer)
        self._keeps_checkpoints = bool(shape.window or shape.most_state_bytes)
        self.context_length = shape.context_length
        self.num_token_ids = min(shape.vocab_size, len(self.tokenizer.vocabulary.token_bytes))
        self.images: ImageMarkup | None = None
        self.why_blind = NO_VISION  # empty if it has `images`
        try:
            if shape.images:
                self.images, self.why_blind = ImageMarkup(shape.images, self.tokenizer, self.num_token_ids), ""
        except LookupError as error:
            self.why_blind = str(error)
        own_defaults = ModelDefaults.read(folder, self.num_token_ids)
        self.defaults = own_defaults.settings.overridden_by(defaults)
        self.suppressed_token_ids = own_defaults.suppressed_token_ids
        self.limits_replies = own_defaults.limits_replies or defaults.max_tokens is not None
        self.template_source, controls = config.chat_template, self.tokenizer.control_ids
        own = response_template.reasoning_format(config.response_template)
        known = detect_reasoning(config.chat_template or "", controls)
        # A known format that the checkpoint's own agrees with has more to it than the two tags.
        self.reasoning = own if own and not (known and known.opening == own.opening) else known
        self.tool_support = detection.ToolSupport(problem="this model has no chat template")
        self._renderer = None
        self.option_names: Collection[str] = ()
        self.effort_levels: Sequence[str] = ()
        self.always_reasons = False  # its template has no way to turn reasoning off
        self.drops_leading_space = self.tokenizer.vocabulary.drops_leading_space  # of a reply in a chat
        ends = [config.special_tokens.get("eos_token"), *response_template.end_tags(config.response_template)]
        if config.chat_template:
            template = ChatTemplate(config.chat_template, config.special_tokens, config.tool_template)
            probe = detection.TemplateProbe(template, self.tokenizer, config.response_template)
            self._renderer = PromptRenderer(template, self.tokenizer, probe.dialect, self.images)
            self.tool_support, self.option_names = probe.tool_support, template.option_names
            self.effort_levels = probe.effort_levels()
            self.drops_leading_space |= probe.writes_leading_space()  # or the next turn's prompt would have two
            has_switch = "enable_thinking" in self.option_names or "none" in self.effort_levels
            opens_reasoning = self.reasoning and probe.reply_opening().rstrip().endswith(self.reasoning.opening)
            self.always_reasons = not has_switch and bool(opens_reasoning or self.effort_levels)
            # Fine-tunes of base models often list only the base model's end token.
            ends += probe.reply_closing(), *(probe.tool_support.format.end_tokens if probe.tool_support.format else ())
        self.end_token_ids = config.end_token_ids | {controls[text] for text in ends if text in controls}

    def __reduce__(self) -> tuple[object, ...]:
        return ChatModel, self._arguments  # a compiled template cannot be pickled

    def require_template(self) -> PromptRenderer:
        """Returns the prompt renderer, or raises if the model has no chat template."""
        if self._renderer is None:
            message = (
                "this model has no chat template: create a raw session (raw=true, or --raw), which continues plain "
                "text, call Complete, or start the server with --chat-template FILE"
            )
            raise RequestError(Reason.NO_CHAT_TEMPLATE, message)
        return self._renderer

    def check_supported(
        self,
        tools: Sequence[Tool],
        messages: Sequence[Message],
        options: Collection[str],
        *,
        raw: bool,
        may_call: bool = True,
    ) -> None:
        """Refuses what the prompt would silently leave out. Tools need no format unless the model `may_call` them."""
        has_calls = any(message.tool_calls for message in messages)
        given = {"tools": tools, "messages": has_calls or images_of(messages), "settings.template_options": options}
        for field, is_given in given.items():
            if is_given and raw:
                raise invalid(field, "needs the chat template, which plain text does not use")
        if not raw:
            self.require_template()
        if (tools and may_call) or has_calls:
            self.tool_support.require()
        if unknown := [name for name in options if name not in self.option_names]:
            known = ", ".join(sorted(self.option_names)) or "none"
            problem = f"has {quoted(unknown[0])}, which is not an option of this model's chat template; it has {known}"
            raise invalid("settings.template_options", problem)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Returns the prompt for the next reply."""
        token_ids = self._encode(conversation, for_reply=True)
        if not token_ids:
            problem = "to continue" if conversation.raw else "once the template is applied"
            raise invalid("prompt", f"has no tokens {problem}")
        return token_ids

    def prefill_ids(self, conversation: Conversation) -> list[int]:
        """Returns the tokens that the next prompt will probably start with."""
        messages = conversation.messages
        if not messages and not conversation.tools:
            return []
        if conversation.raw or any(message.role is Role.USER for message in messages):
            return self._encode(conversation, for_reply=False)
        # Many templates refuse a conversation with no question, or write the system prompt inside the first.
        first, second = (
            self._encode(replace(conversation, messages=(*messages, Message(Role.USER, question))), for_reply=False)
            for question in "AB"
        )
        return first[: next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))]

    def question_length(self, conversation: Conversation) -> int:
        """Returns the tokens up to the end of the last question, if tool results follow it and that place matters."""
        messages = conversation.messages
        if not (self._keeps_checkpoints and self.reasoning and messages and messages[-1].role is Role.TOOL):
            return 0
        end = max((index + 1 for index, message in enumerate(messages) if message.role is Role.USER), default=0)
        return len(self._encode(replace(conversation, messages=messages[:end]), for_reply=False)) if end else 0

    def input_ids(
        self, text: str, token_ids: Sequence[int], *, field: str = "text", needs_reply: bool = False
    ) -> list[int]:
        """Returns the validated tokens of a request that gives either text or token ids."""
        if text and token_ids:
            raise invalid(field, "and token_ids are both set: give one of them")
        if not text and not token_ids:
            raise invalid(field, "is empty" + (": give text or token_ids" if field == "text" else ""))
        field = "token_ids" if token_ids else field
        least = len(token_ids) or len(text) // self.tokenizer.longest_token
        self._check_length(least, "" if token_ids else "at least ", field, needs_reply)
        ids = list(token_ids) or self.tokenizer.start_ids + self._tokenize([text], field, needs_reply)
        if not ids:
            raise invalid(field, "has no tokens")
        self._check_length(len(ids), "", field, needs_reply)
        self.check_ids(field, ids)
        return ids

    def ids_after_context(
        self, text: str, token_ids: Sequence[int], context: str, context_ids: Sequence[int]
    ) -> tuple[list[int], int]:
        """Returns the validated tokens of a context and what follows it, and how many are the context's."""
        ids = self.input_ids(text, token_ids)
        if not (context or context_ids):
            return ids, 0
        if context and context_ids:
            raise invalid("context", "and context_token_ids are both set: give one of them")
        self.check_ids("context_token_ids", context_ids[: self.context_length])
        first = self.input_ids(context, context_ids, field="context")
        if not (ids := ids[len(self.tokenizer.start_ids) :] if text else ids):
            raise invalid("text", "has no tokens")
        self._check_length(len(first) + len(ids), "", "the text with its context", needs_reply=False)
        return first + ids, len(first)

    def check_ids(self, field: str, token_ids: Sequence[int]) -> None:
        """Raises if a token id is outside the vocabulary."""
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.num_token_ids:
                problem = f"which the model has no weights for: ids run from 0 to {self.num_token_ids - 1}"
                raise invalid(field, f"has token {token_id}, {problem}")

    def check_can_fit(self, num_messages: int, num_characters: int = 0) -> None:
        """Refuses by size alone what cannot fit, since rendering and tokenizing megabytes takes seconds."""
        self._check_length(max(num_messages, num_characters // self.tokenizer.longest_token), "at least ")

    @property
    def max_characters(self) -> int:
        """A bound on the length of a text that fits the context."""
        return self.context_length * self.tokenizer.longest_token

    def render(self, conversation: Conversation, *, for_reply: bool) -> list[str]:
        """Returns a conversation as pieces for the tokenizer."""
        if conversation.raw:
            return ["".join(message.text for message in conversation.messages)]
        ordered = replace(conversation, messages=results_in_order(conversation.messages))
        renderer = self.require_template()
        if not conversation.continues_reply:
            return renderer.render(ordered, for_reply=for_reply)
        if (thought := self.unfinished_reasoning(ordered.messages[-1])) is None:
            return renderer.render_open(ordered)
        # A template would close the reasoning, or drop it.
        pieces = renderer.render(replace(ordered, messages=ordered.messages[:-1]), for_reply=True)
        opening = (self.reasoning or THINK).opening
        if not "".join(pieces[-3:]).rstrip().endswith(opening):
            first, *rest = self.tokenizer.split_marked_up(opening + "\n" * (opening == THINK.opening))
            pieces = [*pieces[:-1], pieces[-1] + first, *rest]
        return [*pieces[:-1], pieces[-1] + thought]

    def unfinished_reasoning(self, reply: Message) -> str | None:
        """Returns a reply's reasoning if the reply ends inside that, whether it is separated or in the text."""
        if not self.reasoning or not reply.text:
            return (self.reasoning and reply.reasoning) or None
        for tags in (self.reasoning, THINK):
            if reply.text.lstrip().startswith(tags.opening) and tags.closing not in reply.text:
                return reply.text.partition(tags.opening)[2].removeprefix("\n")
        return None

    def _tokenize(self, pieces: Sequence[str], field: str = "", needs_reply: bool = True, owner: str = "") -> list[int]:
        try:
            return self.token_cache.encode(pieces, self.context_length, owner)
        except TooManyTokensError as error:
            self._check_length(error.count, "at least ", field, needs_reply)
            raise

    def _encode(self, conversation: Conversation, *, for_reply: bool) -> list[int]:
        self.check_can_fit(len(conversation.messages), sum(len(message.text) for message in conversation.messages))
        start_ids = self.tokenizer.start_ids if conversation.raw else []  # a template writes its own
        pieces = self.render(conversation, for_reply=for_reply)
        token_ids = start_ids + self._tokenize(pieces, owner=conversation.cache_key)
        if self.images and (images := images_in_order(conversation.messages)):
            tiles = list(self.images.tiles(images))
            self._check_length(len(token_ids) + sum(tile.length - 1 for tile in tiles))
            token_ids = self.images.expand(token_ids, iter(tiles))
        self._check_length(len(token_ids))
        self.check_ids("prompt", token_ids)
        return token_ids

    def _check_length(self, num_tokens: int, qualifier: str = "", field: str = "", needs_reply: bool = True) -> None:
        maximum = self.context_length - needs_reply
        if num_tokens > maximum:
            fix = "shorten it" if field else "shorten the message, clear the session, or set context_policy"
            message = (
                f"{field or 'the conversation'} has {qualifier}{num_tokens} tokens; "
                f"the model's context of {self.context_length} allows {maximum}"
                f"{', to leave room for a reply' if needs_reply else ''}: {fix}"
            )
            raise RequestError(Reason.CONTEXT_EXCEEDED, message, actual=num_tokens, maximum=maximum)

"""Validates a conversation or a prompt, renders it, and has the engine answer it."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime

from warmturn_server.engine.request import Request, RestoreRequest, SnapshotRequest
from warmturn_server.errors import invalid, quoted
from warmturn_server.generation import enforcement, image_files, truncation, validation
from warmturn_server.generation.adapter_loader import AdapterFiles
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.engine_link import EngineClient
from warmturn_server.generation.events import Answer, Send
from warmturn_server.generation.limits import Limits, check_count
from warmturn_server.generation.reply import ReplyOrder
from warmturn_server.generation.reply_form import ReplyForm
from warmturn_server.generation.served import ServedModel
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.generation.truncation import FittedPrompt
from warmturn_server.generation.turn_stream import EventSink, open_stream
from warmturn_server.kv_cache.lookup import CacheQuery
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.telemetry.call import record_reply
from warmturn_server.text.grammar.compiler import GrammarChecker, in_lark
from warmturn_server.text.messages import Conversation, Message, Role, Tool, images_of, weight
from warmturn_server.util.fair_pool import checkpoint
from warmturn_server.util.workers import off_loop, off_loop_if_large, steps_off_loop

_LONGEST_PREDICTION = 100_000  # characters that are drafted from
_BAN = -1e30
_IDS_AT_ONCE = 4096


class Generator:
    """Serves one model's calls, with and without a session.

    Whatever takes time in proportion to a request runs on a thread, so that other streams keep flowing.
    """

    def __init__(
        self, served: ServedModel, engine: EngineClient, limits: Limits, *, shares_prefixes: bool = True
    ) -> None:
        assert served.chat is not None
        self.served, self.name, self.model, self.engine = served, served.name, served.chat, engine
        self.limits = limits
        self.max_length = min(self.model.context_length, engine.facts.capacity)  # of a prompt and its reply, in tokens
        self._grammars = GrammarChecker()
        self.shares_prefixes = shares_prefixes

    def with_adapter(self, adapter: AdapterFiles) -> "Generator":
        """Returns a view of this model under an adapter's name, which runs on that adapter."""
        view = copy.copy(self)
        view.name, view.engine = adapter.name, self.engine.with_adapter(adapter)
        return view

    def scratch_cache(self, tenant: str) -> CachePlan:
        """Plans the cache of a call without a session. It stays for a while, for others with the same prefix."""
        return CachePlan(tenant, "" if self.shares_prefixes else None)

    async def check(
        self,
        settings: Settings,
        tools: Sequence[Tool] = (),
        messages: Sequence[Message] = (),
        earlier: Sequence[Message] = (),
        *,
        raw: bool = False,
    ) -> None:
        """Validates a caller's settings, tools and messages, each by itself."""

        def check() -> None:
            settings.validate(self.limits, self.model.num_token_ids)
            validation.check_tools(tools, self.limits)
            answers_calls = any(message.tool_call_id for message in messages)
            validation.check_messages(messages, validation.call_ids_of(earlier if answers_calls else ()))
            self.model.check_supported(
                tools, messages, settings.options, raw=raw, may_call=settings.tool_choice != "none"
            )

        self.check_sees(messages)
        await off_loop_if_large(settings.weight + weight(messages, tools), check)

    def check_sees(self, messages: Sequence[Message]) -> None:
        """Raises if any of these messages has an image, and the model takes none."""
        if self.served.why_blind and (images := images_of(messages)):
            problem = f"an image, and the model {quoted(self.name)} cannot see: {self.served.why_blind}"
            raise (
                invalid(images[0].place, f"is {problem}") if images[0].place else invalid("messages", f"has {problem}")
            )

    async def check_form(self, settings: Settings, tools: Sequence[Tool]) -> None:
        """Compiles the grammar of a session's settings and tools, to refuse now what would fail every turn."""
        settings = await _with_lark(settings)
        form = await off_loop_if_large(settings.weight + weight((), tools), ReplyForm, self.model, settings, tools)
        if form.grammar:
            await self._grammars.check(form.grammar)

    async def conversation(
        self,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...],
        settings: Settings,
        *,
        continues_reply: bool = False,
    ) -> Conversation:
        """Validates a conversation that has no session."""
        await self.check(settings, tools, messages)
        if not messages:
            raise invalid("messages", "must end with a message for the model to answer")
        if continues_reply and (messages[-1].role is not Role.ASSISTANT or messages[-1].tool_calls):
            raise invalid("continue_reply", "needs the last message to be the assistant's, with no tool calls")
        messages = await image_files.inspected(messages)
        return Conversation(messages, datetime.now(UTC), tools, settings.options, continues_reply=continues_reply)

    async def chat_prompt(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], settings: Settings
    ) -> FittedPrompt:
        """Validates and renders a conversation that has no session, and that ends with a message to answer."""
        conversation = await self.conversation(messages, tools, settings)
        if messages[-1].role is Role.ASSISTANT:
            raise invalid("messages", "must end with a message for the model to answer")
        return await self.prompt(conversation, settings)

    async def token_ids(self, conversation: Conversation, *, for_reply: bool = True) -> AsyncIterator[list[int]]:
        """Yields the tokens of a conversation's prompt in parts, however long it is."""
        work = weight(conversation.messages, conversation.tools) + len(str(conversation.options))
        self.check_sees(conversation.messages)
        markup, images = self.model.images, validation.images_in_order(conversation.messages)
        tiles = markup.tiles(images) if markup else iter(())
        async for token_ids in self.encode(await off_loop(work, self.model.render, conversation, for_reply=for_reply)):
            yield await off_loop(work, markup.expand, token_ids, tiles) if markup and images else token_ids

    def encode(self, pieces: Sequence[str]) -> AsyncIterator[list[int]]:
        """Yields the tokens of `Tokenizer.encode` in parts, however long the text is."""
        return steps_off_loop(sum(map(len, pieces)) + len(pieces), self.model.tokenizer.encode_in_parts(pieces))

    async def decode(self, token_ids: Sequence[int], *, include_special: bool) -> str:
        """Validates tokens, and returns their text."""

        def decode() -> str:
            size, tokenizer = 0, self.model.tokenizer
            for start in range(0, len(token_ids), _IDS_AT_ONCE):
                self.model.check_ids("token_ids", part := token_ids[start : start + _IDS_AT_ONCE])
                size += sum(map(len, map(tokenizer.spell, part)))
                check_count(
                    "token_ids", size, "or more bytes of text", self.limits.max_message_size, "--max-message-size"
                )
                checkpoint()
            return tokenizer.decode(token_ids, include_special=include_special)

        return await off_loop(len(token_ids), decode)

    async def text_prompt(self, text: str, token_ids: Sequence[int], settings: Settings) -> FittedPrompt:
        """Validates and tokenizes plain text or token ids that are to be continued."""
        await self.check(settings, raw=True)
        if settings.context_policy is ContextPolicy.DROP_OLDEST:
            raise invalid("settings.context_policy", "drops whole turns, and plain text has none")
        work = len(text) + len(token_ids) // 16
        return FittedPrompt(await off_loop(work, self.model.input_ids, text, token_ids, needs_reply=True))

    async def stream(
        self,
        cache: CachePlan,
        prompt: FittedPrompt,
        settings: Settings,
        tools: Sequence[Tool],
        send: Send,
        *,
        continues_text: bool = False,
        continued: Message | None = None,
    ) -> Answer:
        """Sends the events of a reply that is not stored, and returns the whole of it."""
        async with open_stream(send) as stream:
            return await self.answer(
                cache, prompt, settings, tools, stream, continues_text=continues_text, continued=continued
            )

    async def prompt(
        self, conversation: Conversation, settings: Settings, num_omitted: int | None = None, *, for_reply: bool = True
    ) -> FittedPrompt:
        """Renders a conversation, dropping old turns if the settings allow. A session's last omitted `num_omitted`."""
        model, size = self.model, self.max_length
        encode: Callable[[Conversation], list[int]] = model.prompt_ids if for_reply else model.prefill_ids

        def render() -> FittedPrompt:
            self.check_sees(conversation.messages)
            if settings.context_policy is not ContextPolicy.DROP_OLDEST:
                prompt = FittedPrompt.of(encode, conversation)
            else:
                reply_room = min(model.defaults.overridden_by(settings).max_tokens or size, size // 4)
                prompt = truncation.fit(encode, conversation, num_omitted, size - max(1, reply_room))
            if model.images and prompt.images:
                prompt = replace(prompt, spans=model.images.spans(prompt.token_ids, prompt.images))
            return (
                prompt if prompt.num_omitted else replace(prompt, question_length=model.question_length(conversation))
            )

        return await off_loop(settings.weight + weight(conversation.messages, conversation.tools), render)

    async def prefill(self, cache: CachePlan, prompt: FittedPrompt, *, is_background: bool = False) -> None:
        """Computes a prompt into a cache, perhaps only in the time that other requests leave."""
        with self.engine.lending(prompt.images):
            await self.engine.run(
                Request(prompt.token_ids, self._query(cache, prompt.cached_as), cache.tenant, is_background)
            )

    async def restore(self, cache: CachePlan, prompt: Prompt) -> None:
        """Brings as much of a prompt onto the device as any tier has, and computes none."""
        await self.engine.restore(RestoreRequest(prompt.token_ids, self._query(cache, prompt), cache.tenant))

    async def export_cache(self, cache: CachePlan, prompt: Prompt) -> list[memoryview]:
        """Computes a stored session's prompt into a cache, and returns its bytes in pieces."""
        return await self.engine.export_cache(
            SnapshotRequest(prompt.token_ids, self._query(cache, prompt), cache.tenant)
        )

    async def answer(
        self,
        cache: CachePlan,
        prompt: FittedPrompt,
        settings: Settings,
        tools: Sequence[Tool],
        stream: EventSink,
        stop: asyncio.Event | None = None,
        *,
        continues_text: bool = False,
        continued: Message | None = None,
    ) -> Answer:
        """Generates a reply into `stream`, and returns the whole of it. Setting `stop` ends it early.

        If the prompt ends inside a `continued` reply, the result has only what is new.
        """
        model, settings = self.model, self.model.defaults.overridden_by(await _with_lark(settings))
        work = settings.weight + weight((), tools)
        form = await off_loop_if_large(
            work, ReplyForm, model, settings, tools, prompt.token_ids, is_chat=not continues_text, continued=continued
        )
        if banned := (*model.suppressed_token_ids, *form.banned_tokens):
            settings = replace(settings, token_bias={**(settings.token_bias or {}), **dict.fromkeys(banned, _BAN)})
        # A grammar counts a leading space as part of the text.
        keeps_space = continues_text or form.grammar is not None or bool(continued and continued.size)
        room, grammar = (
            self.max_length - len(prompt.token_ids),
            await enforcement.grammar_for(form, self._grammars, work),
        )
        expected = (settings.prediction or "")[:_LONGEST_PREDICTION]
        prediction_ids = (
            await off_loop_if_large(len(expected), model.tokenizer.encode_continuation, expected) if expected else []
        )
        async with self._grammars.admitting(grammar) if grammar else nullcontext(True) as is_quick:
            order = ReplyOrder(
                replace(cache, question_length=prompt.question_length, images=prompt.spans),
                prompt.token_ids,
                settings,
                room,
                form.parser(),
                model.drops_leading_space and not keeps_space,
                grammar,
                is_quick,
                call_parser=form.parser() if grammar and not form.grammar else None,
                tools=[tool for tool in tools if tool.namespace or tool.input_grammar is not None],
                prediction_ids=prediction_ids,
            )
            submitted_at = time.monotonic()
            with self.engine.lending(prompt.images):
                answer, held_calls = await self.engine.reply(order, stream, stop)
        finish = replace(answer.finish, model=self.name, omitted_message_count=prompt.num_omitted)
        record_reply(finish := replace(finish, omitted_result_count=prompt.num_omitted_results), submitted_at)
        return await enforcement.checked(replace(answer, finish=finish), form, held_calls)

    def _query(self, cache: CachePlan, prompt: Prompt) -> CacheQuery:
        return replace(cache, images=prompt.images).query(prompt.token_ids, self.model.end_token_ids)


async def _with_lark(settings: Settings) -> Settings:
    return (
        replace(settings, grammar=await in_lark(settings.grammar, "settings.grammar")) if settings.grammar else settings
    )

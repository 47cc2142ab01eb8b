"""Validates a conversation or a prompt, renders it, and has the engine answer it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime

from warmturn_server.engine.request import Request, SnapshotRequest
from warmturn_server.errors import invalid
from warmturn_server.generation import enforcement, truncation, validation
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.engine_link import EngineClient
from warmturn_server.generation.events import Answer, Send
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.reply import ReplyOrder
from warmturn_server.generation.reply_form import ReplyForm
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.generation.truncation import FittedPrompt
from warmturn_server.generation.turn_stream import EventSink, open_stream
from warmturn_server.telemetry.call import record_reply
from warmturn_server.text.grammar.compiler import GrammarChecker
from warmturn_server.text.messages import Conversation, Message, Role, Tool, weight
from warmturn_server.util.workers import off_loop, off_loop_if_large

_BAN = -1e30


class Generator:
    """Serves calls with and without a session.

    Whatever takes time in proportion to a request runs on a thread, so that other streams keep flowing.
    """

    def __init__(self, model: ChatModel, engine: EngineClient, limits: Limits, *, shares_prefixes: bool = True) -> None:
        self.model = model
        self._engine = engine
        self.limits = limits
        self.max_length = min(model.context_length, engine.facts.capacity)  # of a prompt and its reply, in tokens
        self._grammars = GrammarChecker()
        self.shares_prefixes = shares_prefixes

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

        await off_loop_if_large(settings.weight + weight(messages, tools), check)

    async def check_form(self, settings: Settings, tools: Sequence[Tool]) -> None:
        """Compiles the grammar of a session's settings and tools, to refuse now what would fail every turn."""
        form = await off_loop_if_large(settings.weight + weight((), tools), ReplyForm, self.model, settings, tools)
        if form.grammar:
            await self._grammars.check(form.grammar)

    async def chat_prompt(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], settings: Settings
    ) -> FittedPrompt:
        """Validates and renders a conversation that has no session."""
        await self.check(settings, tools, messages)
        if not messages or messages[-1].role is Role.ASSISTANT:
            raise invalid("messages", "must end with a message for the model to answer")
        return await self.prompt(Conversation(messages, datetime.now(UTC), tools, settings.options), settings)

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
    ) -> Answer:
        """Sends the events of a reply that is not stored, and returns the whole of it."""
        async with open_stream(send) as stream:
            return await self.answer(cache, prompt, settings, tools, stream, continues_text=continues_text)

    async def prompt(
        self, conversation: Conversation, settings: Settings, num_omitted: int = 0, *, for_reply: bool = True
    ) -> FittedPrompt:
        """Renders a conversation, dropping old turns if the settings allow. Its last prompt omitted `num_omitted`."""
        encode: Callable[[Conversation], list[int]] = self.model.prompt_ids if for_reply else self.model.prefill_ids
        work = settings.weight + weight(conversation.messages, conversation.tools)
        if settings.context_policy is not ContextPolicy.DROP_OLDEST:
            return FittedPrompt(await off_loop(work, encode, conversation))
        size = self.max_length
        reply_room = min(self.model.defaults.overridden_by(settings).max_tokens or size, size // 4)
        return await off_loop(work, truncation.fit, encode, conversation, num_omitted, size - max(1, reply_room))

    async def prefill(self, cache: CachePlan, token_ids: list[int]) -> None:
        """Computes tokens into a cache."""
        await self._engine.run(Request(token_ids, cache.query(token_ids, self.model.end_token_ids), cache.tenant))

    async def warm(self, cache: CachePlan, token_ids: list[int]) -> None:
        """Computes tokens into a cache, in the time that other requests leave."""
        query = cache.query(token_ids, self.model.end_token_ids)
        await self._engine.run(Request(token_ids, query, cache.tenant, is_background=True))

    async def export_cache(self, cache: CachePlan, token_ids: list[int]) -> list[memoryview]:
        """Computes tokens into a cache, and returns its bytes in pieces."""
        query = cache.query(token_ids, self.model.end_token_ids)
        return await self._engine.export_cache(SnapshotRequest(token_ids, query, cache.tenant))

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
        model, settings = self.model, self.model.defaults.overridden_by(settings)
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
        async with self._grammars.admitting(grammar) if grammar else nullcontext(True) as is_quick:
            call_parser = form.parser() if grammar and not form.grammar else None
            order = ReplyOrder(
                cache, prompt.token_ids, settings, room, form.parser(), keeps_space, grammar, is_quick, call_parser
            )
            submitted_at = time.monotonic()
            answer, held_calls = await self._engine.reply(order, stream, stop)
        record_reply(answer.finish, submitted_at)
        answer = replace(answer, finish=replace(answer.finish, omitted_message_count=prompt.num_omitted))
        return await enforcement.checked(answer, form, held_calls)

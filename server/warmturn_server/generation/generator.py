"""From a conversation or a prompt to its answer, with or without a session."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from warmturn_server.engine.request import Job
from warmturn_server.engine.thread import EngineThread
from warmturn_server.errors import invalid
from warmturn_server.generation import truncation, validation
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.events import Answer, Finish, Send
from warmturn_server.generation.limits import Limits
from warmturn_server.generation.reply_form import ReplyForm
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.generation.stream import Relay, Reply
from warmturn_server.generation.truncation import Prompt
from warmturn_server.kv_cache.snapshot import Snapshot
from warmturn_server.sessions.session import Session
from warmturn_server.text.detokenizer import ReplyStream
from warmturn_server.text.grammar.compiler import GrammarCompiler
from warmturn_server.text.messages import Conversation, Message, Role, Tool

_BAN = -1e30


class Generator:
    """Whatever takes time in proportion to a request runs on a thread, so that other streams keep flowing."""

    def __init__(
        self,
        model: ChatModel,
        thread: EngineThread,
        limits: Limits,
        on_finish: Callable[[Finish, float], None] = lambda *_: None,
        *,
        shares_prefixes: bool = True,
    ) -> None:
        """`on_finish` also takes the time at which the reply went to the engine."""
        self._on_finish = on_finish
        self.model = model
        self.thread = thread
        self.limits = limits
        self._grammars = GrammarCompiler(model.tokenizer, model.end_token_ids, model.num_token_ids)
        self._shares_prefixes = shares_prefixes

    def scratch_cache(self, tenant: str) -> CachePlan:
        """For a call without a session. It stays for a while afterwards, for others with the same prefix."""
        return CachePlan(tenant, "" if self._shares_prefixes else None)

    def cache_of(self, session: Session) -> CachePlan:
        state = session.state
        group = state.cache_group or ("" if self._shares_prefixes else state.routing_key)
        return CachePlan(
            tenant=session.key.tenant,
            group=group,
            key=session.uid,
            parent_key=state.parent_uid or None,
            system_length=state.system_length,
            last_prompt_length=state.last_prompt_length,
            has_history=session.message_count > 0,
        )

    async def check(
        self,
        settings: Settings,
        tools: Sequence[Tool] = (),
        messages: Sequence[Message] = (),
        earlier: Sequence[Message] = (),
        *,
        raw: bool = False,
    ) -> None:
        """Checks what a caller gave, each thing alone."""

        def check() -> None:
            settings.validate(self.limits, self.model.num_token_ids)
            validation.check_tools(tools, self.limits)
            validation.check_messages(earlier, messages)
            self.model.check_supported(tools, messages, settings.options, raw=raw)

        await asyncio.to_thread(check)

    async def check_form(self, settings: Settings, tools: Sequence[Tool]) -> None:
        """Refuses now what would fail every turn."""
        form = await asyncio.to_thread(ReplyForm, self.model, settings, tools)
        if form.grammar:
            await self._grammars.check(form.grammar)

    async def chat(
        self, tenant: str, messages: tuple[Message, ...], tools: tuple[Tool, ...], settings: Settings, send: Send
    ) -> Answer:
        await self.check(settings, tools, messages)
        if not messages or messages[-1].role is Role.ASSISTANT:
            raise invalid("messages", "must end with a message for the model to answer")
        conversation = Conversation(messages, datetime.now(UTC), tools, settings.options)
        prompt = await self.prompt(conversation, settings)
        return await self.answer(self.scratch_cache(tenant), prompt, settings, tools, send)

    async def complete(
        self, tenant: str, text: str, token_ids: Sequence[int], settings: Settings, send: Send
    ) -> Answer:
        await self.check(settings, raw=True)
        if settings.context_policy is ContextPolicy.DROP_OLDEST:
            raise invalid("settings.context_policy", "drops whole turns, and plain text has none")
        prompt = Prompt(await asyncio.to_thread(self.model.input_ids, text, token_ids, needs_reply=True))
        return await self.answer(self.scratch_cache(tenant), prompt, settings, (), send, continues_text=True)

    async def prompt(
        self, conversation: Conversation, settings: Settings, num_omitted: int = 0, *, for_reply: bool = True
    ) -> Prompt:
        """`num_omitted` is that of the conversation's last prompt."""
        encode: Callable[[Conversation], list[int]] = self.model.prompt_ids if for_reply else self.model.prefill_ids
        if settings.context_policy is not ContextPolicy.DROP_OLDEST:
            return Prompt(await asyncio.to_thread(encode, conversation))
        size = self._context_size(settings)
        reply_room = min(self.model.defaults.overridden_by(settings).max_tokens or size, size // 4)
        return await asyncio.to_thread(truncation.fit, encode, conversation, num_omitted, size - max(1, reply_room))

    async def prefill(
        self, cache: CachePlan, token_ids: list[int], *, given: Snapshot | None = None, wants_snapshot: bool = False
    ) -> Job:
        relay = Relay(self.thread)
        await relay.follow(job := cache.job(list(token_ids), relay, given=given, wants_snapshot=wants_snapshot))
        return job

    async def answer(
        self,
        cache: CachePlan,
        prompt: Prompt,
        settings: Settings,
        tools: Sequence[Tool],
        send: Send,
        stop: asyncio.Event | None = None,
        *,
        continues_text: bool = False,
    ) -> Answer:
        model, settings = self.model, self.model.defaults.overridden_by(settings)
        form = await asyncio.to_thread(ReplyForm, model, settings, tools, prompt.token_ids)
        matcher = await self._grammars.compile(form.grammar) if form.grammar else None
        if form.banned_token is not None:
            settings = replace(settings, token_bias={**(settings.token_bias or {}), form.banned_token: _BAN})
        # A grammar counts a leading space as part of the text.
        keeps_space = continues_text or matcher is not None
        stream = ReplyStream(model.tokenizer, settings.stop or (), form.parser(), keeps_leading_space=keeps_space)
        room = self._context_size(settings) - len(prompt.token_ids)
        reply = Reply(self.thread, settings, stream, matcher, model.end_token_ids, room)
        submitted_at = time.monotonic()
        answer = await reply.run(cache, prompt.token_ids, send, stop)
        self._on_finish(answer.finish, submitted_at)
        return replace(answer, finish=replace(answer.finish, omitted_message_count=prompt.num_omitted))

    def _context_size(self, settings: Settings) -> int:
        """A conversation that may drop turns also keeps within a KV budget that is smaller than the context."""
        may_drop = settings.context_policy is ContextPolicy.DROP_OLDEST
        return min(self.model.context_length, self.thread.engine.capacity) if may_drop else self.model.context_length

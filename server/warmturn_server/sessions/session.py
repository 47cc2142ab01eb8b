"""A session and its committed turns, as immutable values. Their field names are those of the stored records."""

import secrets
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from warmturn_server.engine.sampling import Logprobs
from warmturn_server.generation.cache_plan import CachePlan
from warmturn_server.generation.events import Answer, Finish, Step
from warmturn_server.generation.settings import Settings
from warmturn_server.sessions.store.interface import SessionKey
from warmturn_server.text.messages import CallDelta, Conversation, Message, MessageInfo, Role, Tool, ToolCall, weight

DEFAULT_TENANT = "default"
_PREVIEW_LENGTH = 80
# Of a session's cache key, before its uid. Saved caches without it may hold removed text, so they count as orphans.
CACHE_KEY_PREFIX = "session_"

Messages = tuple[Message, ...]
Changes = Mapping[str, str | None]  # of labels or metadata. None removes an entry


def new_etag() -> str:
    """Returns a random etag."""
    return secrets.token_hex(8)


def new_id() -> str:
    """Returns a random id."""
    return uuid.uuid4().hex


def new_message_info() -> MessageInfo:
    """Returns a random id and the time, for a message that is about to be stored."""
    return MessageInfo(secrets.token_hex(8), time.time_ns() // 1_000_000)


def changed(entries: Mapping[str, str] | None, changes: Changes) -> dict[str, str]:
    """Returns labels or metadata after some changes."""
    return {key: value for key, value in {**(entries or {}), **changes}.items() if value is not None}


def cache_key_of(uid: str) -> str:
    """Returns the key of a session's cache in every tier."""
    return CACHE_KEY_PREFIX + uid


def _without_orphaned_results(messages: Messages) -> Messages:
    """Makes user messages of the tool results whose calls were deleted, since some templates refuse those."""
    call_ids = {"", *(call.id for message in messages for call in message.tool_calls)}
    return tuple(
        item if item.tool_call_id in call_ids else Message(Role.USER, item.text, images=item.images)
        for item in messages
    )


def _now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True, slots=True)
class History:
    """The last messages of a session, from position `start` on: all that its next prompt can need."""

    messages: Messages = ()
    start: int = 0

    def extended(self, added: Messages) -> "History":
        """Returns a copy with more messages."""
        return History(self.messages + added, self.start)


@dataclass(frozen=True, slots=True)
class TurnRequest:
    """What a caller sends for one turn."""

    messages: Messages
    settings: Settings
    tools: tuple[Tool, ...] = ()
    context: str = ""
    keep_message_count: int | None = None
    continue_reply: bool = False
    instructions: str = ""  # follow the system prompt, in this turn only
    reply_id: str = ""  # empty for a random one
    note: str = ""  # a frontend's own record, which is kept with the turn
    model: str | None = None  # moves the session to that one
    reply_metadata: Mapping[str, str] | None = None

    @property
    def weight(self) -> int:
        """Estimates the work of encoding it, in characters."""
        return weight(self.messages, self.tools) + len(self.context) + len(self.instructions) + len(self.note)


@dataclass(frozen=True, slots=True)
class Rewrites:
    """How often a replica that took a detached turn over wrote other text, and how many tokens none of them changed."""

    count: int = 0
    num_unchanged: int = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """The parts of a `RequestError`."""

    reason: str
    message: str
    metadata: Mapping[str, str]
    note: str = ""  # of the request, which is dropped


@dataclass(frozen=True, slots=True)
class Progress:
    """What is stored about a detached turn until its commit, beside its request and its steps."""

    request_digest: str
    etag: str  # the `commit_etag` of the session that it started on
    num_runs: int = 1
    rewrites: Rewrites = Rewrites()
    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class RunningTurn:
    """A detached turn as `GetSession` shows it."""

    request_id: str
    request: TurnRequest


@dataclass(frozen=True, slots=True)
class CommittedTurn:
    """What is stored beside a reply, so that a retry can replay it."""

    request_digest: str
    position: int  # of the reply. A splice changes it in the store's index, and not in this record
    ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish: Finish
    # What each step added to the reply, so that a watcher can resume at any token. Older releases stored none of it.
    text_lengths: tuple[int, ...] = ()
    reasoning_lengths: tuple[int, ...] = ()  # empty if there is no reasoning
    call_steps: tuple[int, ...] = ()  # the step of each tool call
    rewrites: Rewrites = Rewrites()
    note: str = ""  # of the request
    call_deltas: tuple[tuple[int, CallDelta], ...] = ()  # each with its step
    has_origin: bool = False  # its reply's `MessageInfo` has one. Older releases gave item ids without it

    @classmethod
    def of(cls, answer: Answer, request_digest: str, position: int, rewrites: Rewrites, note: str) -> "CommittedTurn":
        """Returns the record of an answer."""
        steps = answer.steps
        return cls(
            *(request_digest, position, answer.ids, answer.logprobs, answer.finish),
            tuple([len(step.text) for step in steps]) or (0,),
            tuple([len(step.reasoning) for step in steps]) if answer.message.reasoning else (),
            tuple([index for index, step in enumerate(steps) for _ in step.tool_calls]),
            rewrites,
            note,
            tuple([(index, step.call_delta) for index, step in enumerate(steps) if step.call_delta]),
            has_origin=bool(note),
        )

    def answer(self, stored: Message) -> Answer:
        """Returns the answer that ends a stored reply. That has more, if the turn continued it."""
        if self.text_lengths:
            text = stored.text[len(stored.text) - sum(self.text_lengths) :]
            reasoning = stored.reasoning[len(stored.reasoning) - sum(self.reasoning_lengths) :]
            stored = replace(stored, text=text, reasoning=reasoning)
        return Answer(stored, self.ids, self.logprobs, self.finish)

    def steps(self, stored: Message) -> Iterator[Step]:
        """Yields the steps that the turn added to a stored reply."""
        message, text_at, reasoning_at = self.answer(stored).message, 0, 0
        calls: dict[int, tuple[ToolCall, ...]] = {}
        for index, call in zip(self.call_steps, message.tool_calls, strict=True):
            calls[index] = (*calls.get(index, ()), call)
        deltas = dict(self.call_deltas)
        for index, length in enumerate(self.text_lengths):
            text = message.text[text_at : (text_at := text_at + length)]
            length = self.reasoning_lengths[index] if self.reasoning_lengths else 0
            reasoning = message.reasoning[reasoning_at : (reasoning_at := reasoning_at + length)]
            own = slice(index, index + 1)
            yield Step(self.ids[own], text, self.logprobs[own], reasoning, calls.get(index, ()), deltas.get(index))


@dataclass(frozen=True, slots=True)
class Setup:
    """The part of a session that callers choose. A turn does not write it again."""

    system_prompt: str = ""
    settings: Settings = field(default_factory=Settings)
    tools: tuple[Tool, ...] = ()
    raw: bool = False  # its texts are joined, with no chat template
    ttl_seconds: float = 0  # from its last change; 0 is forever
    labels: Mapping[str, str] | None = None  # never empty
    model: str = ""  # empty for whichever is the default


@dataclass(frozen=True, slots=True)
class State:
    """The part of a session that the server keeps up. Every commit writes it."""

    routing_key: str
    created_at: datetime = field(default_factory=_now)
    updated_at: datetime = field(default_factory=_now)
    history_id: str = field(default_factory=new_etag)  # changes when messages are removed
    num_omitted: int = 0  # messages that the last prompt left out
    # In tokens. They only tell a cache where the session is likely to return to.
    system_length: int = 0
    last_prompt_length: int = 0
    parent_uid: str = ""  # of a fork, which can start from its parent's saved cache
    cache_group: str = ""  # if set, it shares prefixes only within this group
    preview: str = ""
    preview_position: int = 0  # of the message that it is from
    first_uid: str = ""  # once the uid has changed
    spliced_etag: str = ""  # the etag of the last commit, if splices or annotations have followed it


@dataclass(frozen=True, slots=True)
class Session:
    """A session without its messages."""

    key: SessionKey
    setup: Setup
    state: State
    message_count: int = 0
    uid: str = field(default_factory=new_id)  # names its caches. See `with_new_uid`
    etag: str = field(default_factory=new_etag)

    @property
    def cache_key(self) -> str:
        """The key of its cache in every tier."""
        return cache_key_of(self.uid)

    @property
    def first_uid(self) -> str:
        """The uid that it was created with, which tells it from any other session of its id."""
        return self.state.first_uid or self.uid

    @property
    def commit_etag(self) -> str:
        """Its etag as of its last commit. A turn may go on while this is the same, over splices and annotations."""
        return self.state.spliced_etag or self.etag

    def conversation(self, messages: Messages, settings: Settings, tools: tuple[Tool, ...] = ()) -> Conversation:
        """Returns what the template renders: the system prompt, `messages`, and the turn's or session's tools."""
        setup = self.setup
        system = (Message(Role.SYSTEM, setup.system_prompt),) if setup.system_prompt else ()
        shown = (
            system + _without_orphaned_results(messages),
            self._today(),
            tools or setup.tools,
            settings.options,
            setup.raw,
        )
        return Conversation(*shown, num_pinned=len(system), cache_key=self.cache_key)

    def cache_plan(self, shares_prefixes: bool, *, awaits_commit: bool = True) -> CachePlan:
        """Describes the session's cache. Without `shares_prefixes`, it shares tokens only with its forks.

        Only a prompt that has nothing but the stored session need not await a commit.
        """
        state = self.state
        return CachePlan(
            tenant=self.key.tenant,
            group=state.cache_group or ("" if shares_prefixes else state.routing_key),
            key=self.cache_key,
            parent_key=cache_key_of(state.parent_uid) if state.parent_uid else None,
            system_length=state.system_length,
            last_prompt_length=state.last_prompt_length,
            has_history=self.message_count > 0,
            awaits_commit=awaits_commit,
        )

    def with_setup(self, **changes: Any) -> "Session":
        """Returns a copy with these fields of its setup changed."""
        return replace(self, setup=replace(self.setup, **changes))

    def with_state(self, **changes: Any) -> "Session":
        """Returns a copy with these fields of its state changed."""
        return replace(self, state=replace(self.state, **changes))

    def extended(self, num_messages: int) -> "Session":
        """Returns a copy that counts more messages."""
        return replace(self, message_count=self.message_count + num_messages)

    def cut_to(self, num_messages: int) -> "Session":
        """Returns a copy that keeps only its first messages."""
        state = self.state
        return replace(self, message_count=num_messages).with_state(
            history_id=new_etag(),
            num_omitted=state.num_omitted if state.num_omitted < num_messages else 0,
            preview=state.preview if state.preview_position < num_messages else "",
            last_prompt_length=state.last_prompt_length if 0 < num_messages == self.message_count else 0,
        )

    def with_new_uid(self) -> "Session":
        """Returns a copy for a change that removes text.

        Its commit retires the old uid as a deletion would, so every replica drops that uid's caches from every tier.
        """
        return replace(self.with_state(first_uid=self.first_uid), uid=new_id())

    def spliced(self, positions: range) -> "Session":
        """Returns a copy, ready to store, without the messages at `positions`."""
        state, shift = self.state, len(positions)

        def moved(position: int) -> int:
            return position - shift if position >= positions.stop else min(position, positions.start)

        session = replace(self.with_new_uid(), message_count=self.message_count - shift, etag=new_etag())
        return session.with_state(
            spliced_etag=self.commit_etag,
            history_id=new_etag() if positions else state.history_id,
            num_omitted=moved(state.num_omitted),
            preview="" if state.preview_position in positions else state.preview,
            preview_position=moved(state.preview_position),
            last_prompt_length=0 if positions else state.last_prompt_length,
        )

    def annotated(self) -> "Session":
        """Returns a copy, ready to store, for a change of labels or metadata alone."""
        return replace(self.with_state(spliced_etag=self.commit_etag), etag=new_etag())

    def on_model(self, name: str) -> "Session":
        """Returns a copy for another model, to which its counts of tokens mean nothing."""
        return self.with_setup(model=name).with_state(num_omitted=0, system_length=0, last_prompt_length=0)

    def previewing(self, history: History) -> "Session":
        """Returns a copy that has a preview, if it had none and `history` has a user message."""
        for position, message in enumerate(() if self.state.preview else history.messages, history.start):
            if message.role is Role.USER and message.text:
                return self.with_state(preview=message.text[:_PREVIEW_LENGTH], preview_position=position)
        return self

    def stamped(self) -> "Session":
        """Returns a copy with a new etag and update time, ready to commit."""
        return replace(self.with_state(updated_at=_now(), spliced_etag=""), etag=new_etag())

    def _today(self) -> datetime:
        """Returns the time that templates print. It changes once a day, since each change costs a cold turn."""
        now, created_at = _now(), self.state.created_at
        return created_at if created_at.date() == now.date() else now.replace(hour=0, minute=0, second=0, microsecond=0)

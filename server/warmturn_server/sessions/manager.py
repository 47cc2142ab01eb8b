"""Creates, reads and changes sessions. A change builds the next state, does its work, and then commits it whole."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace

from warmturn_server.errors import Reason, RequestError, invalid, quoted
from warmturn_server.generation.generator import Generator
from warmturn_server.generation.limits import check_labels
from warmturn_server.generation.registry import Models
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.generation.truncation import FittedPrompt, reaches_further_back
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.sessions.leases import Lease, Leases
from warmturn_server.sessions.repository import SessionRepository, Transcript, transcript_of
from warmturn_server.sessions.session import Changes, History, Messages, Session, Setup, State, changed, new_id
from warmturn_server.sessions.store.interface import SLICE_BYTES, UNLIMITED, SessionKey
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.text.messages import Message, MessageInfo, Role, Tool

_MAX_WARMING_PER_TENANT = 16
_MAX_MOVED_MESSAGES = 1000
_MESSAGES_FOR_A_PREVIEW = 8
_RESTORE_SECONDS = 2  # that a removal waits for the part of its cache that stays


@dataclass(frozen=True)
class Update:
    """The changes of an UpdateSession call. None leaves a field as it is."""

    settings: Settings
    setting_names: Collection[str]
    system_prompt: str | None = None
    tools: tuple[Tool, ...] | None = None
    ttl_seconds: float | None = None
    keep_history: bool = False
    labels: Changes = field(default_factory=dict)
    replaces_labels: bool = False
    model: str | None = None

    @property
    def changes_prompt(self) -> bool:
        """Whether it needs the session's model."""
        return bool(self.setting_names) or (self.system_prompt, self.tools, self.model) != (None, None, None)


class SessionManager:
    """Every session operation but turns, listings and transfers.

    An empty `etag` asks for no check, and an empty id for a new session lets the server choose.
    """

    def __init__(
        self,
        models: Models,
        repository: SessionRepository,
        leases: Leases,
        sweeper: Sweeper,
    ) -> None:
        self._models = models
        self._repository = repository
        self._leases = leases
        self._sweeper = sweeper

    def generator(self, session: Session) -> Generator:
        """Returns a session's model, or raises MODEL_NOT_FOUND."""
        return self._models.generator(session.setup.model)

    async def get(self, key: SessionKey) -> Session:
        """Returns a session without its messages."""
        return (await self._repository.read(key)).session

    async def create(
        self,
        key: SessionKey,
        setup: Setup,
        messages: Messages,
        *,
        prefills: bool = True,
        first_ttl: float | None = None,
    ) -> Session:
        """Validates a new session, prefills its prompt, and stores it. `first_ttl` holds until its first change."""
        session = new_session(key, replace(setup, model=self._models.recorded(setup.model))).extended(len(messages))
        async with self.adding(session):
            await self.generator(session).check(setup.settings, setup.tools, messages, raw=setup.raw)
            await self.generator(session).check_form(setup.settings, setup.tools)
            session = session.previewing(history := History(messages))
            session, prompt = await self._prefilled(session, history) if prefills else (session, Prompt())
            with self.committing(session, session, prompt):
                return await self._repository.add(session, messages, first_ttl)

    async def fork(
        self,
        key: SessionKey,
        new_session_id: str,
        keep_message_count: int | None,
        *,
        ttl_seconds: float | None = None,
        first_ttl: float | None = None,
    ) -> Session:
        """Copies a session with all of its messages or the first few. The copy shares its parent's cache."""
        stop = UNLIMITED if keep_message_count is None else max(0, keep_message_count)
        parent, slices = await self._repository.read_slices(key, stop)
        kept = parent.cut_to(check_kept(parent, keep_message_count))
        fork = replace(kept, key=key._replace(id=new_session_id or new_id()), uid=new_id()).stamped()
        fork = fork if ttl_seconds is None else fork.with_setup(ttl_seconds=ttl_seconds)
        async with self.adding(fork), self._repository.drafting(key.tenant, fork.uid) as draft:
            async for messages in slices:
                await self._repository.extend(draft, messages)
            return await self._repository.add(fork.with_state(parent_uid=parent.uid, first_uid=""), draft, first_ttl)

    async def append(self, key: SessionKey, messages: Messages, etag: str, *, prefills: bool = True) -> Session:
        """Adds messages and prefills them, without generating."""
        if not messages:
            raise invalid("messages", "is empty")
        async with self.changing(key, etag) as found:
            setup = found.session.setup
            history = await self.history(found.session, setup.settings, messages)
            await self.generator(found.session).check(Settings(), (), messages, history.messages, raw=setup.raw)
            self._repository.check_can_grow(found, messages)
            session = found.session.extended(len(messages)).previewing(history := history.extended(messages))
            session, prompt = await self._prefilled(session, history) if prefills else (session.stamped(), Prompt())
            with self.committing(found.session, session, prompt):
                return await self._repository.change(found.session, session, messages)

    async def update(self, key: SessionKey, change: Update, etag: str) -> Session:
        """Changes a session's setup. A new system prompt also clears its messages, without `keep_history`."""
        async with self.changing(key, etag) as found:
            setup = found.session.setup
            settings = setup.settings.overridden_by(change.settings, change.setting_names)
            tools = setup.tools if change.tools is None else change.tools
            model = setup.model if change.model is None else self._models.recorded(change.model)
            session = found.session if model == setup.model else found.session.on_model(model)
            if change.changes_prompt:
                await self.generator(session).check(settings, tools, raw=setup.raw)
                await self.generator(session).check_form(settings, tools)
            ttl_seconds = setup.ttl_seconds if change.ttl_seconds is None else change.ttl_seconds
            kept = check_labels(changed(None if change.replaces_labels else setup.labels, change.labels)) or None
            session = session.with_setup(settings=settings, tools=tools, ttl_seconds=ttl_seconds, labels=kept)
            clears = change.system_prompt is not None and not change.keep_history
            if change.system_prompt is not None:
                session = session.with_setup(system_prompt=change.system_prompt)
            if clears or (tools, session.setup.system_prompt, model) != (setup.tools, setup.system_prompt, setup.model):
                session = session.cut_to(0).with_state(parent_uid="") if clears else session.with_state(system_length=0)
                session, prompt = await self._prefilled(session, await self.history(session, settings))
            elif settings.template_options != setup.settings.template_options:  # which templates may print
                prompt = await self._remaining(session := session.stamped())
            else:
                return await self._repository.change(found.session, session.stamped())
            return await self._commit_removal(found.session, session, prompt)

    async def clear(self, key: SessionKey, include_system_prompt: bool, etag: str) -> Session:
        """Removes all messages, and cuts the cache back to the system prompt."""
        async with self.changing(key, etag) as found:
            session = found.session.cut_to(0)
            session = session.with_setup(system_prompt="") if include_system_prompt else session
            length = len((prompt := await self._remaining(session)).token_ids)
            session = session.with_state(system_length=length, last_prompt_length=length, parent_uid="")
            return await self._commit_removal(found.session, session.stamped(), prompt)

    async def rewind(self, key: SessionKey, keep_message_count: int, etag: str) -> Session:
        """Removes all messages after the first `keep_message_count`."""
        async with self.changing(key, etag) as found:
            session = found.session.cut_to(check_kept(found.session, keep_message_count))
            await self._restore(session, prompt := await self._remaining(session))
            return await self._commit_removal(found.session, session.stamped(), prompt)

    async def replace_message(self, key: SessionKey, position: int, new: Message | None, etag: str) -> Session:
        """Changes or removes one of the last messages. The turns from there on can no longer be replayed."""
        async with self.changing(key, etag) as found:
            limit = self._models.limits.max_message_size
            tail = await self._repository.read(key, range(position, position + _MAX_MOVED_MESSAGES + 1), limit)
            if position + len(tail.messages) < found.session.message_count:
                raise invalid(
                    "item_id", f"is followed by over {_MAX_MOVED_MESSAGES} messages or {limit} bytes, too many to move"
                )
            old, *later = tail.messages
            lost_calls = {call.id for call in old.tool_calls if not new or call not in new.tool_calls}
            if any(message.tool_call_id in lost_calls for message in later if message.tool_call_id):
                raise invalid("item_id", "is a call whose output follows: delete that first")
            # A message that was stored without an id keeps the one that its position gave it.
            later = [
                replace(item, info=item.info or MessageInfo(str(at))) for at, item in enumerate(later, position + 1)
            ]
            added, session = (new, *later) if new else tuple(later), found.session.cut_to(position)
            await self._restore(session, prompt := await self._remaining(session))
            session = session.extended(len(added)).previewing(History(added, position))
            return await self._commit_removal(found.session, session.stamped(), prompt, added)

    async def splice(
        self, previous: Session, positions: range, request_id: str, *, expires_without_turns: bool
    ) -> None:
        """Removes the messages at `positions`, and the turn record of `request_id`. See `Splice`.

        It takes no lease, and a running turn goes on. It raises STALE_ETAG unless `previous` is current.
        """
        with self._sweeper.using_cache(previous):
            session = previous.spliced(positions)
            if not session.state.preview:
                following = range(positions.stop, positions.stop + _MESSAGES_FOR_A_PREVIEW)
                later = (await self._repository.read(previous.key, following, SLICE_BYTES)).messages
                session = session.previewing(History(later, positions.start))
            prompt = await self._remaining(previous.cut_to(positions.start))
            with self.committing(previous, session, prompt):
                await self._repository.splice(
                    previous, session, positions, request_id, expires_without_turns=expires_without_turns
                )

    async def delete(self, key: SessionKey, etag: str) -> None:
        """Deletes a session and this replica's caches of it."""
        async with self.changing(key, etag) as found:
            await self._repository.delete(found.session)
            self._sweeper.drop_now(found.session.cache_key)
        await self._purge(found.session)

    async def warm(self, key: SessionKey) -> None:
        """Starts on a session's cache in the background. Beyond a few at once for a tenant, it does nothing."""
        generator = self.generator(session := await self.get(key))

        async def warm() -> None:
            # The turn will meet the same error, and has a caller to tell.
            with suppress(RequestError), self._sweeper.using_cache(session):
                if (await self.get(key)).uid != session.uid:  # retired before the sweeper knew that it is in use
                    return
                history = await self.history(session, settings := session.setup.settings)
                if (prompt := await self.prompt(session, history, settings, for_reply=False)).token_ids:
                    cache = session.cache_plan(self._models.shares_prefixes, awaits_commit=False)
                    await generator.prefill(cache, prompt, is_background=True)

        if sum(other.tenant == key.tenant for other in self._leases.yielding) < _MAX_WARMING_PER_TENANT:
            self._leases.run_until_needed(key, warm)

    @asynccontextmanager
    async def adding(self, session: Session, request_id: str | None = None) -> AsyncIterator[Lease]:
        """Leases a session that is about to be stored, as `Leases.hold` does. A failure leaves no cache behind."""
        await self._repository.check_can_add(session.key)
        async with self._leases.hold(session.key, request_id) as lease:
            try:
                yield lease
            except BaseException:
                self._sweeper.drop_now(session.cache_key)
                raise

    @contextmanager
    def committing(self, previous: Session, session: Session, prompt: Prompt) -> Iterator[None]:
        """Wraps the commit of a change. Once that succeeds, the cache's common prefix with `prompt` may be saved.

        If the session has a new uid, only that prefix stays, and the saved copies go.
        """
        with self._sweeper.using_cache(session):
            yield
            if prompt.token_ids or session.uid != previous.uid:
                with suppress(RequestError):  # if its model is gone, so is its cache
                    engine = self.generator(session).engine
                    engine.commit(previous.cache_key, prompt, session.cache_key)

    @asynccontextmanager
    async def changing(self, key: SessionKey, etag: str) -> AsyncIterator[Transcript]:
        """Leases a session, reads it without its messages, and checks its etag."""
        async with self._leases.hold(key) as lease:
            check_etag((found := transcript_of(key, *lease.leased)).session, etag)
            with self._sweeper.using_cache(found.session):
                yield found

    async def history(
        self, session: Session, settings: Settings, added: Messages = (), found: Transcript | None = None
    ) -> History:
        """Reads the messages that can be in the session's next prompt, however long its transcript is."""
        model = self.generator(session).model
        most = model.context_length, model.max_characters
        start = session.state.num_omitted if settings.context_policy is ContextPolicy.DROP_OLDEST else 0
        history = await self._repository.read_last(session, start, *most, found)
        if start and history.start == start and reaches_further_back(history.messages, added, raw=session.setup.raw):
            return await self._repository.read_last(session, 0, *most, found)
        return history

    async def prompt(
        self,
        session: Session,
        history: History,
        settings: Settings,
        tools: tuple[Tool, ...] = (),
        *,
        for_reply: bool,
        continues_reply: bool = False,
    ) -> FittedPrompt:
        """Returns the prompt for a reply, or else the tokens that the next prompt will probably start with."""
        conversation = replace(session.conversation(history.messages, settings, tools), continues_reply=continues_reply)
        # A response with no predecessor has a history that its caller keeps, and sends whole each time.
        num_omitted = (
            None if for_reply and not session.message_count else max(0, session.state.num_omitted - history.start)
        )
        prompt = await self.generator(session).prompt(conversation, settings, num_omitted, for_reply=for_reply)
        return replace(prompt, num_omitted=history.start + prompt.num_omitted)

    async def _prefilled(self, session: Session, history: History) -> tuple[Session, Prompt]:
        """Computes the session's prompt into its cache. Returns the session ready to commit, and that prompt."""
        settings, session = session.setup.settings, session.previewing(history)
        prompt = await self.prompt(session, history, settings, for_reply=False)
        if not history.messages or not session.state.system_length:
            system = await self.prompt(session, History(), settings, for_reply=False) if history.messages else prompt
            session = session.with_state(system_length=len(system.token_ids))
        if prompt.token_ids:
            await self.generator(session).prefill(session.cache_plan(self._models.shares_prefixes), prompt)
        session = session.with_state(last_prompt_length=len(prompt.token_ids), num_omitted=prompt.num_omitted)
        return session.stamped(), prompt.cached_as

    async def _remaining(self, session: Session) -> Prompt:
        """Returns what a cache may keep once its session is cut to this, which is nothing if it has no prompt."""
        try:
            history = await self.history(session, settings := session.setup.settings)
            is_unanswered = bool(history.messages) and history.messages[-1].role in (Role.USER, Role.TOOL)
            return (await self.prompt(session, history, settings, for_reply=is_unanswered)).cached_as
        except RequestError:  # text must be removable also from a session that this model cannot serve
            return Prompt()

    async def _restore(self, session: Session, prompt: Prompt) -> None:
        """Brings the part of a saved cache that stays onto the device, since the commit deletes every saved copy."""
        if prompt.token_ids:
            with suppress(RequestError, TimeoutError):  # the next turn computes it
                async with asyncio.timeout(_RESTORE_SECONDS):
                    await self.generator(session).restore(session.cache_plan(self._models.shares_prefixes), prompt)

    async def _commit_removal(
        self, previous: Session, session: Session, prompt: Prompt, added: Messages = ()
    ) -> Session:
        """Commits a change that removes text. The cache keeps its common prefix with `prompt`."""
        with self.committing(previous, session := session.with_new_uid(), prompt):
            await self._repository.change(previous, session, added)
        await self._purge(previous)
        return session

    async def _purge(self, removed: Session) -> None:
        """Frees removed messages within the call, so that the work is its tenant's."""
        if removed.message_count:
            with suppress(RequestError):  # the change is committed, and the sweeper will finish this
                await self._repository.purge(removed.key.tenant)


def new_session(key: SessionKey, setup: Setup) -> Session:
    """Returns an empty session that is not stored yet, with a random id if the key has none."""
    key = key._replace(id=key.id or new_id())
    return Session(key, setup, State(routing_key=key.id))


def check_etag(session: Session, etag: str) -> None:
    """Raises if the caller gave an etag and the session has changed since."""
    if etag and etag != session.etag:
        message = f"session {session.key.id} has changed since etag {quoted(etag)}: read it again"
        raise RequestError(Reason.STALE_ETAG, message, session_id=session.key.id, etag=session.etag)


def check_kept(session: Session, count: int | None) -> int:
    """Returns a `keep_message_count`, once its range is checked. None is all messages."""
    if count is not None and not 0 <= count <= session.message_count:
        raise invalid("keep_message_count", f"must be from 0 to the session's {session.message_count}, not {count}")
    return session.message_count if count is None else count

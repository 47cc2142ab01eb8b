"""Lists sessions and their messages, and deletes sessions by label."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from warmturn_server.errors import RequestError, invalid
from warmturn_server.generation.limits import MAX_PAGE_BYTES, MAX_PAGE_SIZE
from warmturn_server.sessions import pagination, records
from warmturn_server.sessions.repository import SessionRepository
from warmturn_server.sessions.session import Session, cache_key_of
from warmturn_server.sessions.store.interface import Listing, SessionKey
from warmturn_server.sessions.sweeper import Sweeper
from warmturn_server.text.messages import Message, MessageInfo
from warmturn_server.util.fair_pool import pace_bulk_work

_DELETED_AT_ONCE = 32
_MESSAGE_INFO_BYTES = 200  # at most, in a response


class SessionCatalog:
    """The operations that go over many sessions or messages. None of them takes a lease."""

    def __init__(self, repository: SessionRepository, sweeper: Sweeper) -> None:
        self._repository = repository
        self._sweeper = sweeper

    async def list_sessions(
        self, tenant: str, labels: Mapping[str, str], newest_first: bool, page_size: int, page_token: str
    ) -> tuple[list[Session], str]:
        """Returns a page of the sessions that have all of `labels`, and the token for the next page."""
        listing = Listing(tenant, records.label_digests(labels), newest_first)
        name = "recent" if newest_first else "sessions"
        after, limit = pagination.read_token(name, page_token) if page_token else "", pagination.limit(page_size)
        page, position = await self._page(listing, after, limit, lambda _: False)
        return page, position and pagination.write_token(name, position)

    async def recent(
        self,
        tenant: str,
        labels: Mapping[str, str],
        after: Session | None,
        limit: int,
        hides: Callable[[Session], bool],
    ) -> tuple[list[Session], bool]:
        """Returns a page of those that last changed before `after` and are not hidden, and whether more follow."""
        listing = Listing(tenant, records.label_digests(labels), newest_first=True)
        page, position = await self._page(listing, records.recency(after) if after else "", limit, hides)
        return page, bool(position)

    async def _page(
        self, listing: Listing, after: str, limit: int, hides: Callable[[Session], bool]
    ) -> tuple[list[Session], str]:
        """Returns a page of a listing, and its last position if more may follow."""
        found: list[tuple[str, Session, int]] = []
        room, num_hidden = MAX_PAGE_BYTES, 0
        while True:  # a store call may end before it has found any
            wanted = limit + 1 - len(found) + min(num_hidden, MAX_PAGE_SIZE)
            part, sessions = await self._repository.page(listing, after, wanted, room)
            for (position, row), session in zip(part.rows, sessions, strict=True):
                if hides(session):
                    num_hidden += 1
                    continue
                found.append((position, session, size := len(row.setup) + len(row.state)))
                room -= size
            if not (after := part.resume_after) or len(found) > limit or room < 0:
                break
            await pace_bulk_work()
        page = pagination.take_page(found, limit, lambda item: item[2])
        return [session for _, session, _ in page], page[-1][0] if after or len(page) < len(found) else ""

    async def list_messages(self, key: SessionKey, page_size: int, page_token: str) -> tuple[list[Message], str]:
        """Returns a page of a session's messages, each with its `info`, and the token for the next page."""
        history_id, start = pagination.read_position(page_token) if page_token else (None, 0)
        limit = pagination.limit(page_size)
        found = await self._repository.read(key, range(start, start + limit), MAX_PAGE_BYTES)
        if history_id not in (None, current := found.session.state.history_id):
            raise pagination.bad_token()
        page = pagination.take_page(found.messages, limit, lambda item: item.size + _MESSAGE_INFO_BYTES)
        end = start + len(page)
        # An older release stored no ids. Whatever replaces one of its messages gets a random one.
        page = [item if item.info else replace(item, info=MessageInfo(str(at))) for at, item in enumerate(page, start)]
        page = [await self._repository.with_images(item) for item in page]
        return page, pagination.write_token(current, str(end)) if end < found.session.message_count else ""

    async def delete_labelled(self, tenant: str, labels: Mapping[str, str]) -> int:
        """Deletes the sessions that have all of `labels`, busy or not, and returns how many there were."""
        if not labels:
            raise invalid("labels", "is empty, which would delete every session: give at least one")
        repository, listing = self._repository, Listing(tenant, records.label_digests(labels))
        count, after = 0, ""
        while True:
            part = await repository.run_read(repository.store.page, listing, after, _DELETED_AT_ONCE, MAX_PAGE_BYTES)
            rows = [row for _, row in part.rows]
            uids = await repository.run(repository.store.remove, tenant, rows) if rows else []
            for uid in uids:
                self._sweeper.drop_cache(cache_key_of(uid))
            count += len(uids)
            # One that has had a new uid since was spared, so its page is read again.
            if len(uids) == len(rows) and not (after := part.resume_after):
                break
            await pace_bulk_work()
        with suppress(RequestError):  # the sweeper will finish this
            await repository.purge(tenant)
        return count

"""Copies every session from one store to another, with its times, ttl, turns and detached turn."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import Enum, auto

from warmturn_server.errors import StartupError
from warmturn_server.sessions import records
from warmturn_server.sessions.session import Session
from warmturn_server.sessions.store import rules
from warmturn_server.sessions.store.interface import (
    SLICE_BYTES,
    SLICE_MESSAGES,
    UNLIMITED,
    ByteQuota,
    Change,
    Found,
    Listing,
    LogEntry,
    Outcome,
    Row,
    SessionKey,
    Store,
    TurnRecord,
)

_RUN_ID = "migrated"  # no replica has it, so the first to start takes the turn over
_LEAST_TTL_SECONDS = 10  # for an overdue session to get the detached turn that keeps it


class Result(Enum):
    """What became of one session."""

    COPIED = auto()
    ALREADY_THERE = auto()  # the same, or changed since
    CONFLICT = auto()  # the target has another session of that id


def migrate(source: Store, target: Store, report: Callable[[SessionKey, Result], None]) -> Counter[Result]:
    """Copies what the target lacks, each session whole or not at all. So it can be run again after a crash."""
    counts: Counter[Result] = Counter()
    while target.expire(SLICE_MESSAGES):  # which would still hold their ids
        pass
    with ThreadPoolExecutor(target.max_threads) as pool:
        for keys in _pages(source):
            for key, result in zip(keys, pool.map(lambda key: _copy(source, target, key), keys), strict=True):
                if result:
                    counts[result] += 1
                    report(key, result)
    return counts


def _pages(store: Store) -> Iterator[list[SessionKey]]:
    for tenant in store.tenants():
        after = None
        while after != "":
            rows, after = store.page(Listing(tenant), after or "", SLICE_MESSAGES, 16 * SLICE_BYTES)
            yield [SessionKey(tenant, row.id) for _, row in rows]


def _copy(source: Store, target: Store, key: SessionKey) -> Result | None:
    if not (found := source.read(key, range(0))):  # it has just expired
        return None
    row, session, result = found.row, records.session_from(key.tenant, found.row), Result.COPIED
    if there := target.read(key, range(0)):
        copied = records.session_from(key.tenant, there.row)
        if copied.first_uid != session.first_uid:
            return Result.CONFLICT
        if there.row.etag == row.etag:
            result = Result.ALREADY_THERE
        elif _version_of(copied) >= _version_of(session):
            return Result.ALREADY_THERE
        else:
            _require(target.delete(key, there.row.etag), key, target)
    if result is Result.COPIED:
        _copy_transcript(source, target, session, row)
    _copy_detached_turn(source, target, session)
    return result


def _copy_transcript(source: Store, target: Store, session: Session, row: Row) -> None:
    key, position = session.key, 0
    target.discard(row.uid)  # what a crash left
    while target.purge(key.tenant):
        pass
    turns = sorted(source.turn_positions(key).items(), key=lambda turn: turn[1], reverse=True)
    while position < row.message_count:
        messages, own = _read(source, key, row, range(position, position + SLICE_MESSAGES)).messages, []
        # A slice ends with its first message that has images, so that it holds few files.
        del messages[
            next((count for count, message in enumerate(messages, 1) if rules.images_in(message)), len(messages)) :
        ]
        images = {
            image.digest: data for image in rules.images_in(messages[-1]) if (data := source.read_image(image.digest))
        }
        while turns and turns[-1][1] < position + len(messages):
            request_id, reply_position = turns.pop()
            if record := _read(source, key, row, range(0), request_id).turn:
                own.append(TurnRecord(request_id, reply_position, record))
        _require(target.stage(key.tenant, row.uid, position, messages, ByteQuota(), own, images), key, target)
        position += len(messages)
    labels, ttl = records.label_digests(session.setup.labels), _ttl_left(session)
    change = Change(key, row.uid, "", row.etag, row.state, row.setup, ttl, num_kept=position, labels=labels)
    _require(target.commit(change), key, target)


def _copy_detached_turn(source: Store, target: Store, session: Session) -> None:
    turn, _ = source.read_turn(key := session.key, range(UNLIMITED), True)
    if not turn:
        return
    # A turn that has failed has no request, which `start_turn` would take for a takeover.
    started = turn._replace(request=turn.request or b"{}")
    _require(target.start_turn(key, session.etag, _RUN_ID, started, ByteQuota(), _ttl_left(session)), key, target)
    for start in range(0, len(turn.steps), SLICE_MESSAGES):
        target.log_turns([LogEntry(key, _RUN_ID, turn.progress, start, turn.steps[start : start + SLICE_MESSAGES])])
    if not turn.request:
        target.log_turns([LogEntry(key, _RUN_ID, turn.progress, len(turn.steps), has_failed=True)])
    elif source.stopping([key]):
        target.request_stop(key, turn.request_id)


def _version_of(session: Session) -> tuple[datetime, int]:
    """Orders two states of a session. A splice keeps the time, and only removes messages."""
    return session.state.updated_at, -session.message_count


def _ttl_left(session: Session) -> float:
    ttl_seconds, age = session.setup.ttl_seconds, (datetime.now(UTC) - session.state.updated_at).total_seconds()
    return ttl_seconds and (ttl_seconds - age if ttl_seconds > age else _LEAST_TTL_SECONDS)


def _read(source: Store, key: SessionKey, row: Row, messages: range, request_id: str = "") -> Found:
    found = source.read(key, messages, SLICE_BYTES, request_id)
    if not found or found.row.etag != row.etag:
        raise _in_use(key, source)
    return found


def _require(outcome: Outcome, key: SessionKey, store: Store) -> None:
    if outcome is not Outcome.DONE:
        raise _in_use(key, store)


def _in_use(key: SessionKey, store: Store) -> StartupError:
    place = f"session {key.id} of tenant {key.tenant} changed or expired in {store.description}"
    return StartupError(f"{place} while it was being copied: stop any server on that store, and run this again")

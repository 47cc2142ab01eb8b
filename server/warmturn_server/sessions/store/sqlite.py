"""The embedded store. Processes on one machine may share it."""

import functools
import sqlite3
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from warmturn_server.errors import Reason
from warmturn_server.sessions.store import rules
from warmturn_server.sessions.store.database import Database
from warmturn_server.sessions.store.interface import (
    NO_IMAGES,
    REMOVALS_KEPT,
    SCAN_LIMIT,
    SLICE_BYTES,
    SLICE_MESSAGES,
    STAGING_SECONDS,
    UNLIMITED,
    Annotation,
    ByteQuota,
    Change,
    DetachedTurn,
    Found,
    ImageFiles,
    Leased,
    Listing,
    LogEntry,
    Outcome,
    Page,
    Quota,
    Row,
    SessionKey,
    Splice,
    Store,
    StoreError,
    TurnRecord,
)

Item = TypeVar("Item")
Arguments = ParamSpec("Arguments")

# Staged messages, and large sessions that are being purged, are rows of this tenant, whose name no real one can have.
# They have their uid as their id. Those that have expired are to be purged.
_HIDDEN = "/"
_KEY = "tenant = :tenant AND id = :id"
_EXPIRED = """(expires_at IS NOT NULL AND expires_at <= :now AND NOT EXISTS (
    SELECT 1 FROM leases WHERE (leases.tenant, leases.id) = (sessions.tenant, sessions.id) AND ends_at > :now
) AND NOT EXISTS (SELECT 1 FROM detached WHERE number = sessions.number AND run_id IS NOT NULL))"""
_SIZE = "(SELECT bytes FROM sizes WHERE number = sessions.number)"
_ROWS = f"SELECT number, id, uid, etag, message_count, setup, state, {_SIZE} FROM sessions JOIN setups USING (number)"
_NUMBER = f"(SELECT number FROM sessions WHERE {_KEY})"
_RUNNING = "detached INDEXED BY running CROSS JOIN sessions USING (number) WHERE run_id IS NOT NULL"


def _works_on_a_full_disk(
    method: Callable[Concatenate["SqliteStore", Arguments], Item],
) -> Callable[..., Item]:
    """Tries a write again in the room that is kept for deleting. `require_room` keeps growth out of that room."""

    @functools.wraps(method)
    def write(store: "SqliteStore", *args: Arguments.args, **kwargs: Arguments.kwargs) -> Item:
        try:
            return method(store, *args, **kwargs)
        except StoreError as error:
            if error.reason is not Reason.STORE_FULL:
                raise
        with store._database.using_reserve():
            return method(store, *args, **kwargs)

    return write


class SqliteStore(Store):
    """A `Store` in one SQLite file, or in memory if there is no path."""

    max_threads = 1

    def __init__(self, path: Path | None) -> None:
        self.description = str(path or "memory")
        self._database = Database(path)
        self._has_deleted = True  # the last process may have

    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        with self._database.reading() as sql:
            return _read(sql, key, messages, max_bytes, request_id)

    def read_image(self, digest: str) -> bytes | None:
        with self._database.reading() as sql:
            found = sql.execute("SELECT data FROM image_files WHERE digest = ?", (digest,)).fetchone()
        return bytes(found[0]) if found else None

    def page(self, listing: Listing, after: str, limit: int, max_bytes: int = UNLIMITED) -> Page:
        def row_of(number: int | None) -> Row | None:
            query = f"{_ROWS} WHERE number = :number AND NOT {_EXPIRED}"
            found = number and sql.execute(query, {"number": number, "now": time.time()}).fetchone()
            return Row(*found[1:]) if found else None

        with self._database.reading() as sql, closing(_candidates(sql, listing, after)) as candidates:
            return rules.page_of(((position, row_of(number)) for position, number in candidates), limit, max_bytes)

    def count(self, tenant: str) -> Quota:
        with self._database.reading() as sql:
            return _count(sql, tenant)

    def stored_bytes(self, tenant: str) -> int:
        with self._database.reading() as sql:
            return _stored_bytes(sql, tenant)

    def tenants(self) -> list[str]:
        with self._database.reading() as sql:
            return [name for (name,) in sql.execute("SELECT tenant FROM counts WHERE tenant != ?", (_HIDDEN,))]

    def turn_positions(self, key: SessionKey) -> dict[str, int]:
        with self._database.reading() as sql:
            return dict(sql.execute(f"SELECT request_id, position FROM turns WHERE number = {_NUMBER}", _at(key)))

    def stage(
        self,
        tenant: str,
        uid: str,
        position: int,
        messages: Sequence[bytes],
        quota: ByteQuota,
        turns: Sequence[TurnRecord] = (),
        images: ImageFiles = NO_IMAGES,
    ) -> Outcome:
        values = _at(SessionKey(_HIDDEN, uid), count=position + len(messages), seconds=STAGING_SECONDS)
        with self._database.writing(durably=False) as sql:
            self._database.require_room(sum(map(len, [*messages, *images.values()])))
            if not position:
                query = "INSERT INTO sessions VALUES (NULL, :tenant, :id, :id, '', 0, '', :now + :seconds)"
                number = sql.execute(query, values).lastrowid
                sql.execute("UPDATE sizes SET tenant = ? WHERE number = ?", (tenant, number))
            if (number := _staged(sql, uid, position)) is None:
                return Outcome.STAGING_LOST
            sql.execute(
                f"UPDATE sessions SET message_count = :count, expires_at = :now + :seconds WHERE {_KEY}", values
            )
            if refusal := _add_images(sql, messages, images):
                return refusal
            _add_messages(sql, number, position, messages)
            sql.executemany("INSERT INTO turns VALUES (?, ?, ?, ?)", ((number, *turn) for turn in turns))
            return _within(sql, quota, number, tenant, old_size=0)

    @_works_on_a_full_disk
    def discard(self, uid: str) -> None:
        with self._database.writing(durably=False) as sql:
            sql.execute(f"UPDATE sessions SET expires_at = 0 WHERE {_KEY}", _at(SessionKey(_HIDDEN, uid)))

    @_works_on_a_full_disk
    def purge(self, tenant: str | None) -> bool:
        query = f"""SELECT number FROM sessions JOIN sizes USING (number)
            WHERE sessions.tenant = '{_HIDDEN}' AND +expires_at <= ? AND sizes.tenant = COALESCE(?, sizes.tenant)"""
        unused = "SELECT digest FROM images WHERE uses = 0 LIMIT 1"
        with self._database.reading() as sql:
            if not (sql.execute(query, (time.time(), tenant)).fetchone() or sql.execute(unused).fetchone()):
                return False
        with self._database.writing(durably=False) as sql:
            self._has_deleted = True
            sql.execute(f"DELETE FROM images WHERE digest = ({unused})")
            found = sql.execute(query, (time.time(), tenant)).fetchone()
            if found and not (_delete_slice(sql, "turn", *found) or _delete_slice(sql, "message", *found)):
                self._delete(sql, "number = :number", {"number": found[0]})
        return True

    @_works_on_a_full_disk
    def commit(self, change: Change) -> Outcome:
        with self._database.writing(durably=True) as sql:
            if not self._may_change(sql, change.key, change.previous_etag):
                return Outcome.CONFLICT
            if change.messages or not change.previous_etag:
                added = *change.messages, *change.images.values(), change.turn, change.setup or b""
                self._database.require_room(sum(map(len, added)))
            if not change.previous_etag:
                if refusal := rules.refusal_to_add(_count(sql, change.key.tenant), change.quota):
                    return refusal
                if change.num_kept and _staged(sql, change.uid, change.num_kept) is None:
                    return Outcome.STAGING_LOST
            if refusal := _add_images(sql, change.messages, change.images):
                return refusal
            number, old_size = self._write_session(sql, change)
            _add_messages(sql, number, change.num_kept, change.messages)
            if change.request_id:
                position = change.num_kept + len(change.messages) - 1
                sql.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", (number, change.request_id, position, change.turn))
            self._has_deleted |= sql.execute("DELETE FROM detached WHERE number = ?", (number,)).rowcount > 0
            _write_labels(sql, number, change.labels)
            self._release(sql, change.key)
            return _within(sql, change.byte_quota, number, change.key.tenant, old_size)

    @_works_on_a_full_disk
    def splice(self, splice: Splice) -> Outcome:
        values, positions = _at(splice.key, **vars(splice)), splice.positions
        values |= {"start": positions.start, "stop": positions.stop, "shift": len(positions)}
        with self._database.writing(durably=True) as sql:
            query = f"SELECT number, uid FROM sessions WHERE {_KEY} AND etag = :previous_etag"
            if not (found := sql.execute(query, values).fetchone()):
                return Outcome.CONFLICT
            values["number"], old_uid = found
            own, inside = "WHERE number = :number", "position >= :start AND position < :stop"
            for statement in (
                f"DELETE FROM messages {own} AND {inside}",
                f"DELETE FROM turns {own} AND ({inside} OR request_id = :request_id)",
                f"DELETE FROM detached {own} AND request_id = :request_id AND run_id IS NULL",
                # By way of negative positions, since they must be unique after each row.
                f"UPDATE messages SET position = -1 - position {own} AND position >= :stop",
                f"UPDATE messages SET position = -1 - position - :shift {own} AND position < 0",
                f"UPDATE turns SET position = position - :shift {own} AND position >= :stop",
                f"""UPDATE sessions
                    SET uid = :uid, etag = :etag, state = :state, message_count = message_count - :shift {own}""",
                f"""UPDATE sessions SET expires_at = 0 {own} AND :expires_without_turns
                    AND NOT EXISTS (SELECT 1 FROM turns {own} UNION ALL SELECT 1 FROM detached {own})""",
            ):
                sql.execute(statement, values)
            self._log_removal(sql, old_uid)
        return Outcome.DONE

    def annotate(self, annotation: Annotation) -> Outcome:
        values = _at(annotation.key, **vars(annotation))
        with self._database.writing(durably=True) as sql:
            query = f"SELECT number, {_SIZE} FROM sessions WHERE {_KEY} AND etag = :previous_etag"
            if not (found := sql.execute(query, values).fetchone()):
                return Outcome.CONFLICT
            number, old_size = found
            self._database.require_room(len(annotation.setup or b"") + len(annotation.message or b""))
            sql.execute(f"UPDATE sessions SET etag = :etag, state = :state WHERE {_KEY}", values)
            if annotation.setup is not None:
                sql.execute("REPLACE INTO setups VALUES (?, ?)", (number, annotation.setup))
                _write_labels(sql, number, annotation.labels)
            if annotation.message is not None:  # the triggers that count bytes see no update
                sql.execute("DELETE FROM messages WHERE number = ? AND position = ?", (number, annotation.position))
                _add_messages(sql, number, annotation.position, [annotation.message])
            self._has_deleted = True
            return _within(sql, annotation.byte_quota, number, annotation.key.tenant, old_size)

    @_works_on_a_full_disk
    def delete(self, key: SessionKey, etag: str) -> Outcome:
        with self._database.writing(durably=True) as sql:
            if not self._may_change(sql, key, etag):
                return Outcome.CONFLICT
            self._delete(sql, _KEY, _at(key))
            self._release(sql, key)
        return Outcome.DONE

    @_works_on_a_full_disk
    def remove(self, tenant: str, rows: Sequence[Row]) -> list[str]:
        removed = []
        with self._database.writing(durably=True) as sql:
            for row in rows:
                if self._delete(sql, f"{_KEY} AND uid = :uid", values := _at(SessionKey(tenant, row.id), uid=row.uid)):
                    sql.execute(f"UPDATE leases SET is_stopping = 1 WHERE {_KEY} AND request_id IS NOT NULL", values)
                    removed.append(row.uid)
        return removed

    @_works_on_a_full_disk
    def acquire(
        self,
        key: SessionKey,
        seconds: float,
        request_id: str | None = None,
        detach: bool = False,
        start: int = UNLIMITED,
    ) -> Leased | None:
        values = _at(key, holder=self._database.holder, seconds=seconds, request_id=request_id)
        with self._database.writing(durably=False) as sql:
            query = f"SELECT request_id FROM detached WHERE number = {_NUMBER} AND run_id IS NOT NULL"
            (running,) = sql.execute(query, values).fetchone() or (None,)
            if self._is_anothers(sql, key) or not rules.may_lease(running, request_id, detach):
                return None
            if running is None:
                self._delete(sql, f"{_KEY} AND expires_at <= :now", values)
            sql.execute("REPLACE INTO leases VALUES (:tenant, :id, :holder, :now + :seconds, :request_id, 0)", values)
            found = _read(sql, key, range(start, UNLIMITED), SLICE_BYTES, request_id or "")
            return Leased(found, _stored_bytes(sql, key.tenant))

    @_works_on_a_full_disk
    def start_turn(
        self, key: SessionKey, etag: str, run_id: str, turn: DetachedTurn, quota: ByteQuota, ttl_seconds: float
    ) -> Outcome:
        values = _at(key, run_id=run_id, ttl=ttl_seconds or None, **turn._asdict())
        with self._database.writing(durably=True) as sql:
            if not self._may_change(sql, key, etag):
                return Outcome.CONFLICT
            if not turn.request:
                query = f"""UPDATE detached
                    SET run_id = :run_id, progress = :progress, bytes = bytes + LENGTH(:progress) - LENGTH(progress)
                    WHERE number = {_NUMBER} AND request_id = :request_id AND run_id IS NOT NULL"""
                return Outcome.DONE if sql.execute(query, values).rowcount else Outcome.CONFLICT
            self._database.require_room(len(turn.request))
            self._has_deleted |= sql.execute(f"DELETE FROM detached WHERE number = {_NUMBER}", values).rowcount > 0
            values["size"] = size = len(turn.request) + len(turn.progress)
            if refusal := rules.refusal_to_grow(quota, size, 0, lambda: _stored_bytes(sql, key.tenant) + size):
                sql.rollback()
                return refusal
            query = f"INSERT INTO detached VALUES ({_NUMBER}, :request_id, :run_id, 0, :progress, :tenant, :size)"
            sql.execute(query, values)
            sql.execute(f"INSERT INTO detached_requests VALUES ({_NUMBER}, :request)", values)
            sql.execute(f"UPDATE sessions SET expires_at = :now + :ttl WHERE {_KEY}", values)
        return Outcome.DONE

    @_works_on_a_full_disk
    def log_turns(self, entries: Sequence[LogEntry]) -> list[bool]:
        with self._database.writing(durably=False) as sql:
            self._has_deleted |= any(entry.has_failed for entry in entries)
            return [_log(sql, entry) for entry in entries]

    def read_turn(self, key: SessionKey, steps: range, with_request: bool) -> tuple[DetachedTurn | None, str | None]:
        values = _at(key, start=steps.start, stop=steps.stop, with_request=with_request)
        with self._database.reading() as sql:
            lease = self._holder(sql, key) and sql.execute(f"SELECT request_id FROM leases WHERE {_KEY}", values)
            leased_to = lease.fetchone()[0] if lease else None
            query = f"""SELECT request_id, COALESCE(CASE WHEN :with_request THEN request END, x''), progress
                FROM detached LEFT JOIN detached_requests USING (number) WHERE number = {_NUMBER}"""
            if not (row := sql.execute(query, values).fetchone()):
                return None, leased_to
            query = f"""SELECT step FROM steps
                WHERE number = {_NUMBER} AND position >= :start AND position < :stop ORDER BY position"""
            return DetachedTurn(*row)._replace(steps=[step for (step,) in sql.execute(query, values)]), leased_to

    def abandoned_turns(self, limit: int) -> list[tuple[SessionKey, str]]:
        query = f"""SELECT tenant, id, request_id, (SELECT holder FROM leases
            WHERE (leases.tenant, leases.id) = (sessions.tenant, sessions.id) AND ends_at > ?) FROM {_RUNNING}"""
        with self._database.reading() as sql:
            rows, is_alive = sql.execute(query, (time.time(),)).fetchall(), functools.cache(self._database.is_alive)
        return [(SessionKey(*row[:2]), row[2]) for row in rows if not (row[3] and is_alive(row[3]))][:limit]

    @_works_on_a_full_disk
    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        query, holder = (
            f"UPDATE leases SET ends_at = :now + :seconds WHERE {_KEY} AND holder = :holder",
            self._database.holder,
        )
        with self._database.writing(durably=False) as sql:
            return [key for key in keys if not sql.execute(query, _at(key, holder=holder, seconds=seconds)).rowcount]

    @_works_on_a_full_disk
    def release(self, key: SessionKey) -> None:
        with self._database.writing(durably=False) as sql:
            self._release(sql, key)

    @_works_on_a_full_disk
    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        is_meant = "request_id IS NOT NULL AND :request_id IN ('', request_id)"
        with self._database.writing(durably=False) as sql:
            values = _at(key, request_id=request_id)
            query = (
                f"UPDATE detached SET is_stopping = 1 WHERE number = {_NUMBER} AND run_id IS NOT NULL AND {is_meant}"
            )
            if sql.execute(query, values).rowcount:  # it may be between two replicas
                return True
            query = f"UPDATE leases SET is_stopping = 1 WHERE {_KEY} AND {is_meant}"
            return self._holder(sql, key) is not None and sql.execute(query, values).rowcount > 0

    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        with self._database.reading() as sql:
            marked = set(sql.execute("SELECT tenant, id FROM leases WHERE is_stopping"))
            detached = set(sql.execute(f"SELECT tenant, id FROM {_RUNNING} AND is_stopping = 1"))
            return [key for key in keys if key in detached or (key in marked and self._holder(sql, key))]

    @_works_on_a_full_disk
    def expire(self, limit: int) -> int:
        expired, values = (
            f"SELECT number FROM sessions WHERE +tenant != '{_HIDDEN}' AND {_EXPIRED} LIMIT :limit",
            {"now": time.time(), "limit": limit},
        )
        count = 0
        with self._database.reading() as sql:
            has_work = sql.execute(expired, values).fetchone()
        if has_work:
            with self._database.writing(durably=False) as sql:
                count = self._delete(sql, f"number IN ({expired})", values)
                sql.execute("DELETE FROM leases WHERE ends_at <= :now", values)
        if self._has_deleted and count < limit:
            self._has_deleted = not self._database.empty_log()
        return count

    def removed_since(self, cursor: int | None) -> tuple[int, list[str] | None]:
        with self._database.reading() as sql:
            (last,) = sql.execute("SELECT COALESCE(MAX(cursor), 0) FROM removals").fetchone()
            if last != cursor:  # the server that removed them may have died before it emptied the log
                self._has_deleted = True
            if not rules.remembers_removals(cursor, last):
                return last, None
            return last, [uid for (uid,) in sql.execute("SELECT uid FROM removals WHERE cursor > ?", (cursor,))]

    def missing(self, uids: Sequence[str]) -> list[str]:
        with self._database.reading() as sql:
            return [uid for uid in uids if not sql.execute("SELECT 1 FROM sessions WHERE uid = ?", (uid,)).fetchone()]

    def close(self) -> None:
        self._database.close()

    def _holder(self, sql: sqlite3.Connection, key: SessionKey) -> str | None:
        lease = sql.execute(f"SELECT holder FROM leases WHERE {_KEY} AND ends_at > :now", _at(key)).fetchone()
        return str(lease[0]) if lease and self._database.is_alive(lease[0]) else None

    def _release(self, sql: sqlite3.Connection, key: SessionKey) -> None:
        sql.execute(f"DELETE FROM leases WHERE {_KEY} AND holder = :holder", _at(key, holder=self._database.holder))

    def _is_anothers(self, sql: sqlite3.Connection, key: SessionKey) -> bool:
        return self._holder(sql, key) not in (None, self._database.holder)

    def _may_change(self, sql: sqlite3.Connection, key: SessionKey, etag: str) -> bool:
        (stored,) = sql.execute(f"SELECT etag FROM sessions WHERE {_KEY}", _at(key)).fetchone() or ("",)
        return stored == etag and not self._is_anothers(sql, key)

    def _write_session(self, sql: sqlite3.Connection, change: Change) -> tuple[int, int]:
        """Writes a commit's row and setup, and removes the messages that go. Returns its number and its old size."""
        count, setup, ttl = change.num_kept + len(change.messages), change.setup, change.ttl_seconds
        values = _at(change.key, uid=change.uid, etag=change.etag, count=count, state=change.state, ttl=ttl or None)
        own = _KEY if change.previous_etag else "uid = :uid"  # of its staged messages
        query = f"SELECT number, uid, message_count, {_SIZE} FROM sessions WHERE {own}"
        number, old_uid, old_count, old_size = sql.execute(query, values).fetchone() or (None, change.uid, 0, 0)
        if old_uid != change.uid:
            self._log_removal(sql, old_uid)
        if number and not change.num_kept and rules.is_large(old_count, old_size):
            # A large session is cleared by starting a new row, and leaving the old one to `purge`.
            if setup is None:
                (setup,) = sql.execute("SELECT setup FROM setups WHERE number = ?", (number,)).fetchone()
            _hide(sql, number)
            number, old_count = None, 0
        if number is None:
            query = "INSERT INTO sessions VALUES (NULL, :tenant, :id, :uid, :etag, :count, :state, :now + :ttl)"
            number = sql.execute(query, values).lastrowid
        else:
            changes = "uid = :uid, etag = :etag, message_count = :count, state = :state, expires_at = :now + :ttl"
            name = "" if change.previous_etag else ", tenant = :tenant, id = :id"  # which shows staged messages
            sql.execute(f"UPDATE sessions SET {changes}{name} WHERE {own}", values)
        if setup is not None:
            sql.execute("REPLACE INTO setups VALUES (?, ?)", (number, setup))
            self._has_deleted |= bool(change.previous_etag)
        if change.num_kept < old_count:
            for table in ("messages", "turns"):
                sql.execute(f"DELETE FROM {table} WHERE number = ? AND position >= ?", (number, change.num_kept))
            self._has_deleted = True
        assert number is not None
        return number, old_size

    def _log_removal(self, sql: sqlite3.Connection, uid: str) -> None:
        sql.execute("INSERT INTO removals (uid) VALUES (?)", (uid,))
        _forget_old_removals(sql)
        self._has_deleted = True

    def _delete(self, sql: sqlite3.Connection, condition: str, values: dict[str, Any]) -> int:
        """Deletes sessions up to the size of a slice, and leaves the rest to `purge`. Returns how many there were."""
        query = f"SELECT number, uid, message_count * (tenant != '{_HIDDEN}'), {_SIZE} FROM sessions WHERE {condition}"
        found, total_count, total_size = sql.execute(query, values).fetchall(), 0, 0
        for number, uid, count, size in found:
            total_count, total_size = total_count + count, total_size + size
            if count and rules.is_large(total_count, total_size):
                _hide(sql, number)
                self._log_removal(sql, uid)
            else:
                sql.execute("DELETE FROM sessions WHERE number = ?", (number,))
        if found:
            _forget_old_removals(sql)
            self._has_deleted = True
        return len(found)


def _at(key: SessionKey, /, **more: object) -> dict[str, Any]:
    return {**key._asdict(), "now": time.time(), **more}


def _count(sql: sqlite3.Connection, tenant: str) -> Quota:
    query = "SELECT TOTAL(sessions), TOTAL(sessions * (tenant = ?)) FROM counts WHERE tenant != ?"
    return Quota(*map(int, sql.execute(query, (tenant, _HIDDEN)).fetchone()))


def _stored_bytes(sql: sqlite3.Connection, tenant: str) -> int:
    query = """SELECT (SELECT TOTAL(bytes) FROM tenant_sizes WHERE tenant = :tenant)
        + (SELECT TOTAL(bytes) FROM detached WHERE payer = :tenant)"""
    return int(sql.execute(query, {"tenant": tenant}).fetchone()[0])


def _within(sql: sqlite3.Connection, quota: ByteQuota, number: int, tenant: str, old_size: int) -> Outcome:
    """Rolls the transaction back if it has grown a session past a quota."""
    (size,) = sql.execute("SELECT bytes FROM sizes WHERE number = ?", (number,)).fetchone()
    if refusal := rules.refusal_to_grow(quota, size - old_size, size, lambda: _stored_bytes(sql, tenant)):
        sql.rollback()
    return refusal or Outcome.DONE


def _read(sql: sqlite3.Connection, key: SessionKey, messages: range, max_bytes: int, request_id: str) -> Found | None:
    if not (found := sql.execute(f"{_ROWS} WHERE {_KEY} AND NOT {_EXPIRED}", _at(key)).fetchone()):
        return None
    number, row = found[0], Row(*found[1:])
    positions = rules.positions_in(messages, row.message_count)
    query = "SELECT message FROM messages WHERE number = ? AND position >= ? AND position < ? ORDER BY position"
    texts = (text for (text,) in sql.execute(query, (number, positions.start, positions.stop)))
    query = "SELECT turn, position FROM turns WHERE number = ? AND request_id = ?"
    turn, position = sql.execute(query, (number, request_id)).fetchone() or (None, None)
    return Found(row, _up_to(max_bytes, texts, len), turn, position)


def _staged(sql: sqlite3.Connection, uid: str, count: int) -> int | None:
    """Returns the number of the row under which `count` messages are staged, unless they have been given up."""
    query = f"SELECT number FROM sessions WHERE {_KEY} AND message_count = :count AND expires_at > :now"
    found = sql.execute(query, _at(SessionKey(_HIDDEN, uid), count=count)).fetchone()
    return int(found[0]) if found else None


def _add_images(sql: sqlite3.Connection, messages: Sequence[bytes], files: ImageFiles) -> Outcome | None:
    """Stores the images of messages that are about to be added. Rolls the transaction back if one has no file."""
    for digest in rules.digests_in(messages):
        if sql.execute("INSERT OR IGNORE INTO images VALUES (?, 0)", (digest,)).rowcount:
            if digest not in files:
                sql.rollback()
                return Outcome.IMAGE_MISSING
            sql.execute("INSERT INTO image_files VALUES (?, ?)", (digest, files[digest]))
    return None


def _add_messages(sql: sqlite3.Connection, number: int, position: int, messages: Sequence[bytes]) -> None:
    sql.executemany(
        "INSERT INTO messages VALUES (?, ?, ?)", ((number, *item) for item in enumerate(messages, position))
    )


def _write_labels(sql: sqlite3.Connection, number: int, labels: Sequence[str]) -> None:
    sql.execute("DELETE FROM labels WHERE number = ?", (number,))
    query = "INSERT INTO labels SELECT tenant, ?, id, recency, number FROM sessions WHERE number = ?"
    sql.executemany(query, ((label, number) for label in labels))


def _forget_old_removals(sql: sqlite3.Connection) -> None:
    sql.execute("DELETE FROM removals WHERE cursor <= (SELECT MAX(cursor) FROM removals) - ?", (REMOVALS_KEPT,))


def _hide(sql: sqlite3.Connection, number: int) -> None:
    uid = uuid.uuid4().hex
    query = "UPDATE sessions SET tenant = ?, id = ?, uid = ?, expires_at = 0 WHERE number = ?"
    sql.execute(query, (_HIDDEN, uid, uid, number))
    for table in ("labels", "detached"):
        sql.execute(f"DELETE FROM {table} WHERE number = ?", (number,))


def _candidates(sql: sqlite3.Connection, listing: Listing, after: str) -> sqlite3.Cursor:
    """Walks the index of a listing's rarest label. Gives each position, with its session's number if that matches."""

    def frequency(label: str) -> int:
        query = "SELECT COUNT(*) FROM (SELECT 1 FROM labels WHERE tenant = ? AND label = ? LIMIT ?)"
        return int(sql.execute(query, (listing.tenant, label, SCAN_LIMIT)).fetchone()[0])

    labels = sorted(listing.labels, key=frequency) if len(listing.labels) > 1 else listing.labels
    column, beyond, direction = ("recency", "<", "DESC") if listing.newest_first else ("id", ">", "")
    has = "EXISTS (SELECT 1 FROM labels WHERE (tenant, label, id) = (own.tenant, ?, own.id))"
    query = f"""SELECT {column}, CASE WHEN {" AND ".join([has] * len(labels[1:])) or 1} THEN number END
        FROM {"labels" if labels else "sessions"} AS own WHERE {"label = ? AND" if labels else ""} tenant = ?
        {f"AND {column} {beyond} ?" if after else ""} ORDER BY {column} {direction}"""
    return sql.execute(query, (*labels[1:], *labels[:1], listing.tenant, *([after] if after else [])))


def _log(sql: sqlite3.Connection, entry: LogEntry) -> bool:
    query = f"SELECT number, bytes - LENGTH(progress) FROM detached WHERE number = {_NUMBER} AND run_id = :run_id"
    if not (found := sql.execute(query, _at(entry.key, run_id=entry.run_id)).fetchone()):
        return False
    number, size = found
    if entry.has_failed:
        for table in ("detached_requests", "steps"):
            sql.execute(f"DELETE FROM {table} WHERE number = ?", (number,))
        size = 0
    else:
        replaced, steps = "FROM steps WHERE number = ? AND position >= ?", enumerate(entry.steps, entry.start)
        size -= sql.execute(f"SELECT TOTAL(LENGTH(step)) {replaced}", (number, entry.start)).fetchone()[0]
        size += sum(map(len, entry.steps))
        sql.execute(f"DELETE {replaced}", (number, entry.start))
        sql.executemany("INSERT INTO steps VALUES (?, ?, ?)", ((number, *at) for at in steps))
    changes = None if entry.has_failed else entry.run_id, entry.progress, size + len(entry.progress), number
    sql.execute("UPDATE detached SET run_id = ?, progress = ?, bytes = ? WHERE number = ?", changes)
    return True


def _delete_slice(sql: sqlite3.Connection, column: str, number: int) -> bool:
    """Deletes some of a session's messages or turns, and returns whether it had any."""
    query = f"SELECT rowid, LENGTH({column}) FROM {column}s WHERE number = ? LIMIT ?"
    rows = _up_to(SLICE_BYTES, sql.execute(query, (number, SLICE_MESSAGES)).fetchall(), lambda row: row[1])
    sql.execute(f"DELETE FROM {column}s WHERE rowid IN ({','.join(str(rowid) for rowid, _ in rows)})")
    return bool(rows)


def _up_to(max_bytes: int, items: Iterable[Item], size_of: Callable[[Item], int]) -> list[Item]:
    taken = []
    for item in items:
        taken.append(item)
        if (max_bytes := max_bytes - size_of(item)) < 0:
            break
    return taken

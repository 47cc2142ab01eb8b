"""The embedded store. Processes on one machine may share it."""

import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from warmturn_server.sessions.store.database import Database
from warmturn_server.sessions.store.interface import (
    REMOVALS_KEPT,
    UNLIMITED,
    Change,
    Found,
    Outcome,
    Quota,
    Row,
    SessionKey,
    Store,
)

Item = TypeVar("Item")

_KEY = "tenant = :tenant AND id = :id"
_EXPIRED = """(expires_at IS NOT NULL AND expires_at <= :now AND NOT EXISTS (
    SELECT 1 FROM leases WHERE (leases.tenant, leases.id) = (sessions.tenant, sessions.id) AND ends_at > :now))"""
_ROWS = "SELECT number, id, uid, etag, message_count, setup, state FROM sessions JOIN setups USING (number)"


class SqliteStore(Store):
    """A `Store` in one SQLite file, or in memory if there is no path."""

    max_threads = 1

    def __init__(self, path: Path | None) -> None:
        self.description = str(path or "memory")
        self._database = Database(path)
        self._has_deleted = True  # the last process may have

    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        with self._database.reading() as sql:
            if not (row := sql.execute(f"{_ROWS} WHERE {_KEY} AND NOT {_EXPIRED}", _at(key)).fetchone()):
                return None
            query = "SELECT message FROM messages WHERE number = ? AND position >= ? AND position < ? ORDER BY position"
            texts = (text for (text,) in sql.execute(query, (row[0], messages.start, messages.stop)))
            query = "SELECT turn FROM turns WHERE number = ? AND request_id = ?"
            turn = sql.execute(query, (row[0], request_id)).fetchone()
            return Found(Row(*row[1:]), _up_to(max_bytes, texts, len), turn and turn[0])

    def page(self, after: SessionKey, limit: int, max_bytes: int = UNLIMITED) -> list[Row]:
        query = f"{_ROWS} WHERE tenant = :tenant AND id > :id AND NOT {_EXPIRED} ORDER BY id LIMIT :limit"
        with self._database.reading() as sql:
            rows = (Row(*row[1:]) for row in sql.execute(query, _at(after, limit=limit)))
            return _up_to(max_bytes, rows, lambda row: len(row.setup) + len(row.state))

    def count(self, tenant: str) -> Quota:
        with self._database.reading() as sql:
            return _count(sql, tenant)

    def commit(self, change: Change) -> Outcome:
        count, ttl = change.num_kept + len(change.messages), change.ttl_seconds
        values = _at(change.key, uid=change.uid, etag=change.etag, count=count, state=change.state, ttl=ttl or None)
        with self._database.writing(durably=True) as sql:
            if not self._may_change(sql, change.key, change.previous_etag):
                return Outcome.CONFLICT
            if not change.previous_etag:
                used = _count(sql, change.key.tenant)
                if used.total >= change.quota.total:
                    return Outcome.TOTAL_REACHED
                if used.of_tenant >= change.quota.of_tenant:
                    return Outcome.TENANT_REACHED
                query = "INSERT INTO sessions VALUES (NULL, :tenant, :id, :uid, :etag, :count, :state, :now + :ttl)"
            else:
                changes = "etag = :etag, message_count = :count, state = :state, expires_at = :now + :ttl"
                query = f"UPDATE sessions SET {changes} WHERE {_KEY}"
            sql.execute(query, values)
            (number,) = sql.execute(f"SELECT number FROM sessions WHERE {_KEY}", values).fetchone()
            if change.setup is not None:
                sql.execute("REPLACE INTO setups VALUES (?, ?)", (number, change.setup))
            if sql.execute(
                "DELETE FROM messages WHERE number = ? AND position >= ?", (number, change.num_kept)
            ).rowcount:
                sql.execute("DELETE FROM turns WHERE number = ? AND position >= ?", (number, change.num_kept))
                self._has_deleted = True
            numbered = ((number, *item) for item in enumerate(change.messages, change.num_kept))
            sql.executemany("INSERT INTO messages VALUES (?, ?, ?)", numbered)
            if change.request_id:
                sql.execute(
                    "INSERT INTO turns VALUES (?, ?, ?, ?)", (number, change.request_id, count - 1, change.turn)
                )
            self._release(sql, change.key)
        return Outcome.DONE

    def delete(self, key: SessionKey, etag: str) -> Outcome:
        with self._database.writing(durably=True) as sql:
            if not self._may_change(sql, key, etag):
                return Outcome.CONFLICT
            self._delete(sql, _KEY, _at(key))
            self._release(sql, key)
        return Outcome.DONE

    def acquire(self, key: SessionKey, seconds: float, request_id: str | None = None) -> bool:
        values = _at(key, holder=self._database.holder, seconds=seconds, request_id=request_id)
        with self._database.writing(durably=False) as sql:
            if self._is_anothers(sql, key):
                return False
            self._delete(sql, f"{_KEY} AND expires_at <= :now", values)
            sql.execute("REPLACE INTO leases VALUES (:tenant, :id, :holder, :now + :seconds, :request_id, 0)", values)
        return True

    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        query, holder = (
            f"UPDATE leases SET ends_at = :now + :seconds WHERE {_KEY} AND holder = :holder",
            self._database.holder,
        )
        with self._database.writing(durably=False) as sql:
            return [key for key in keys if not sql.execute(query, _at(key, holder=holder, seconds=seconds)).rowcount]

    def release(self, key: SessionKey) -> None:
        with self._database.writing(durably=False) as sql:
            self._release(sql, key)

    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        is_meant = "request_id IS NOT NULL AND :request_id IN ('', request_id)"
        with self._database.writing(durably=False) as sql:
            query, values = (
                f"UPDATE leases SET is_stopping = 1 WHERE {_KEY} AND {is_meant}",
                _at(key, request_id=request_id),
            )
            return self._holder(sql, key) is not None and sql.execute(query, values).rowcount > 0

    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        with self._database.reading() as sql:
            marked = set(sql.execute("SELECT tenant, id FROM leases WHERE is_stopping"))
            return [key for key in keys if key in marked and self._holder(sql, key)]

    def expire(self, limit: int) -> int:
        expired, values = (
            f"SELECT number FROM sessions WHERE {_EXPIRED} LIMIT :limit",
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
            if cursor is None or not 0 <= last - cursor <= REMOVALS_KEPT:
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

    def _delete(self, sql: sqlite3.Connection, condition: str, values: dict[str, Any]) -> int:
        if count := sql.execute(f"DELETE FROM sessions WHERE {condition}", values).rowcount:
            sql.execute("DELETE FROM removals WHERE cursor <= (SELECT MAX(cursor) FROM removals) - ?", (REMOVALS_KEPT,))
            self._has_deleted = True
        return count


def _at(key: SessionKey, **more: object) -> dict[str, Any]:
    return {**key._asdict(), "now": time.time(), **more}


def _count(sql: sqlite3.Connection, tenant: str) -> Quota:
    query = "SELECT TOTAL(sessions), TOTAL(sessions * (tenant = ?)) FROM counts"
    return Quota(*map(int, sql.execute(query, (tenant,)).fetchone()))


def _up_to(max_bytes: int, items: Iterable[Item], size_of: Callable[[Item], int]) -> list[Item]:
    taken = []
    for item in items:
        taken.append(item)
        if (max_bytes := max_bytes - size_of(item)) < 0:
            break
    return taken

"""The shared store on PostgreSQL. postgres.sql has its tables.

A change takes an advisory lock on its session's key, which need not exist yet. Then it locks, in this order, rows of
that session, the count of removals and one row of `usage`, so no two changes wait for each other.
"""

import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from warmturn_server.sessions.store import rules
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
    TurnRecord,
)
from warmturn_server.sessions.store.postgres_pool import Connection, Pool

_KEY = "tenant = %(tenant)s AND id = %(id)s"
_KEYS = "(tenant, id) IN (SELECT * FROM unnest(%(tenants)s::text[], %(ids)s::text[]))"
_LEASED = """EXISTS (SELECT FROM leases
    WHERE (leases.tenant, leases.id) = (own.tenant, own.id) AND ends_at > statement_timestamp())"""
_RUNNING = (
    "EXISTS (SELECT FROM detached WHERE (detached.tenant, detached.id) = (own.tenant, own.id) AND run_id IS NOT NULL)"
)
_EXPIRED = f"(expires_at IS NOT NULL AND expires_at <= statement_timestamp() AND NOT {_LEASED} AND NOT {_RUNNING})"
_ROW = "id, uid, etag, message_count, setup, state, length(setup) + bytes"
_SESSIONS = "sessions AS own JOIN transcripts USING (transcript, tenant)"
_TRANSCRIPT = f"(SELECT transcript FROM sessions WHERE {_KEY})"
_AFTER_SECONDS = "statement_timestamp() + make_interval(secs => %(seconds)s)"
_MESSAGE_SIZE = "length(message) + image_bytes"
_USAGE_SHARDS = 16
_CREATIONS_AT_ONCE = 1000  # so that only near its quota need one creation wait for another


class PostgresStore(Store):
    """A `Store` in the schema `warmturn` of one database."""

    max_threads = 4

    def __init__(self, url: str, description: str, password: str | None = None) -> None:
        self.description = description
        self._holder = uuid.uuid4().hex
        self._pool = Pool(url, password, 2 * self.max_threads)

    def is_outdated(self) -> bool:
        return self._pool.is_outdated()

    def prepare(self) -> None:
        self._pool.prepare()

    def data_loss_risk(self) -> str | None:
        return None if self._pool.has_fsync() else "since fsync is off. Set `fsync = on`"

    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        with self._pool.reading() as sql:
            return _read(sql, key, messages, max_bytes, request_id)

    def read_image(self, digest: str) -> bytes | None:
        with self._pool.reading() as sql:
            return next(iter(_column(sql, "SELECT data FROM images WHERE digest = %s", (digest,))), None)

    def page(self, listing: Listing, after: str, limit: int, max_bytes: int = UNLIMITED) -> Page:
        with self._pool.reading() as sql:
            candidates = _candidates(sql, listing, after, SCAN_LIMIT if listing.labels[1:] else min(limit, SCAN_LIMIT))
            ids = [session_id for _, session_id in candidates if session_id][:limit]
            size = "length(setup) + length(state)"
            query = f"""SELECT {_ROW} FROM (
                SELECT *, SUM({size}) OVER (ORDER BY rank) - ({size}) AS earlier
                FROM {_SESSIONS} JOIN unnest(%s::text[]) WITH ORDINALITY AS wanted (id, rank) USING (id)
                WHERE tenant = %s AND NOT {_EXPIRED}
            ) AS part WHERE earlier <= %s"""
            by_id = {row[0]: Row(*row) for row in sql.execute(query, (ids, listing.tenant, max_bytes), binary=True)}
        # A full set of ids ends the page even if some have expired, since later sessions were not read.
        last = next((position for position, own in candidates if own == ids[-1]), "") if len(ids) == limit else ""
        seen = candidates[: [position for position, _ in candidates].index(last) + 1] if last else candidates
        page = rules.page_of(((position, by_id.get(own)) for position, own in seen), limit, max_bytes)
        return Page(page.rows, page.resume_after or last)

    def count(self, tenant: str) -> Quota:
        with self._pool.reading() as sql:
            return _count(sql, tenant)

    def stored_bytes(self, tenant: str) -> int:
        with self._pool.reading() as sql:
            return _stored_bytes(sql, tenant)

    def tenants(self) -> list[str]:
        with self._pool.reading() as sql:
            return _column(sql, "SELECT tenant FROM usage GROUP BY tenant HAVING SUM(sessions) > 0")

    def turn_positions(self, key: SessionKey) -> dict[str, int]:
        with self._pool.reading() as sql:
            query = f"SELECT request_id, position FROM turns WHERE transcript = {_TRANSCRIPT}"
            return {request_id.decode(): position for request_id, position in sql.execute(query, _at(key))}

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
        with self._pool.writing(durably=False) as sql:
            if not position:
                query = "INSERT INTO transcripts (tenant, staged_for, purge_at) VALUES (%s, %s, 'infinity')"
                sql.execute(query, (tenant, uid))
            if not (staged := _staged(sql, uid, position)):
                return Outcome.STAGING_LOST
            if refusal := _add_images(sql, messages, images):
                return refusal
            (transcript, size), growth = staged, _add(sql, staged[0], position, messages, turns)
            query = f"""UPDATE transcripts SET message_count = %(count)s, bytes = %(size)s, purge_at = {_AFTER_SECONDS}
                WHERE transcript = %(transcript)s"""
            count, size = position + len(messages), size + growth
            sql.execute(query, {"count": count, "size": size, "seconds": STAGING_SECONDS, "transcript": transcript})
            return _within(sql, quota, tenant, size, growth) or _charge(sql, tenant, 0, growth)

    def discard(self, uid: str) -> None:
        with self._pool.writing(durably=False) as sql:
            sql.execute(
                "UPDATE transcripts SET staged_for = NULL, purge_at = '-infinity' WHERE staged_for = %s", (uid,)
            )

    def purge(self, tenant: str | None) -> bool:
        query = """SELECT transcript, tenant FROM transcripts
            WHERE purge_at <= statement_timestamp() AND tenant = COALESCE(%s, tenant) LIMIT 1 FOR UPDATE SKIP LOCKED"""
        with self._pool.writing(durably=False) as sql:
            if not (found := sql.execute(query, (tenant,)).fetchone()):
                return _purge_image(sql)
            (transcript, owner), freed = found, 0
            for table, size in (("turns", "length(turn)"), ("messages", _MESSAGE_SIZE)):
                query = f"""DELETE FROM {table} WHERE transcript = %(transcript)s AND position = ANY(ARRAY(
                    SELECT position FROM {table} WHERE transcript = %(transcript)s
                    ORDER BY position LIMIT {SLICE_MESSAGES}
                )) RETURNING {size}"""
                if sizes := _column(sql, query, {"transcript": transcript}):
                    query = "UPDATE transcripts SET bytes = bytes - %s, staged_for = NULL WHERE transcript = %s"
                    sql.execute(query, (freed := sum(sizes), transcript))
                    break
            else:
                sql.execute("DELETE FROM transcripts WHERE transcript = %s", (transcript,))
            _charge(sql, owner, 0, -freed)
        return True

    def commit(self, change: Change) -> Outcome:
        tenant, is_new = change.key.tenant, not change.previous_etag
        with self._locking(change.key, durably=True) as sql:
            if not self._may_change(sql, change.key, change.previous_etag):
                return Outcome.CONFLICT
            if is_new and (refusal := _check_counts(sql, tenant, change.quota)):
                return refusal
            if refusal := _add_images(sql, change.messages, change.images):
                return refusal
            query = f"SELECT uid, transcript, message_count, bytes, length(setup) FROM {_SESSIONS} WHERE {_KEY}"
            found = sql.execute(query, _at(change.key)).fetchone()
            old_uid, old, old_count, old_bytes, old_setup = found or (change.uid, None, 0, 0, 0)
            transcript, size = old, old_bytes
            if is_new and change.num_kept:
                if not (staged := _staged(sql, change.uid, change.num_kept)):
                    sql.rollback()
                    return Outcome.STAGING_LOST
                transcript, size = staged
                old_bytes = size  # which is charged already
            elif is_new or (not change.num_kept and rules.is_large(old_count, old_bytes)):
                query = "INSERT INTO transcripts (tenant) VALUES (%s) RETURNING transcript"
                (transcript,), size = _column(sql, query, (tenant,)), 0
            elif change.num_kept < old_count:
                size -= _cut(sql, transcript, range(change.num_kept, old_count))
            size += self._write(sql, change, transcript, size)
            setup_size = old_setup if change.setup is None else len(change.setup)
            growth = size + setup_size - old_bytes - old_setup
            if refusal := _within(sql, change.byte_quota, tenant, size + setup_size, growth):
                return refusal
            if old not in (None, transcript):  # a large one that was cleared counts until it is purged
                sql.execute("UPDATE transcripts SET purge_at = '-infinity' WHERE transcript = %s", (old,))
                growth += old_bytes
            if old_uid != change.uid:
                _log_removal(sql, old_uid)
            return _charge(sql, tenant, is_new, growth)

    def splice(self, splice: Splice) -> Outcome:
        values = _at(splice.key, **{**vars(splice), "request_id": splice.request_id.encode()})
        values |= {"stop": splice.positions.stop, "shift": len(splice.positions)}
        with self._locking(splice.key, durably=True) as sql:
            query = f"SELECT uid, transcript FROM sessions WHERE {_KEY} AND etag = %(previous_etag)s"
            if not (found := sql.execute(query, values).fetchone()):
                return Outcome.CONFLICT
            (old_uid, transcript), own = found, "WHERE transcript = %(transcript)s"
            values["transcript"] = transcript
            query = f"DELETE FROM turns {own} AND request_id = %(request_id)s RETURNING length(turn)"
            values["freed"] = freed = sum(_column(sql, query, values)) + _cut(sql, transcript, splice.positions)
            later = f"{own} AND position >= %(stop)s"
            for statement in (
                f"DELETE FROM detached WHERE {_KEY} AND request_id = %(request_id)s AND run_id IS NULL",
                # By way of negative positions, since they must be unique after each row.
                f"UPDATE messages SET position = -1 - position {later}",
                f"UPDATE messages SET position = -1 - position - %(shift)s {own} AND position < 0",
                f"UPDATE turns SET position = position - %(shift)s {later}",
                f"UPDATE transcripts SET message_count = message_count - %(shift)s, bytes = bytes - %(freed)s {own}",
                f"UPDATE sessions SET uid = %(uid)s, etag = %(etag)s, state = %(state)s WHERE {_KEY}",
                f"""UPDATE sessions SET expires_at = '-infinity' WHERE {_KEY} AND %(expires_without_turns)s
                    AND NOT EXISTS (SELECT FROM turns {own} UNION ALL SELECT FROM detached WHERE {_KEY})""",
            ):
                sql.execute(statement, values)
            _log_removal(sql, old_uid)
            return _charge(sql, splice.key.tenant, 0, -freed)

    def annotate(self, annotation: Annotation) -> Outcome:
        tenant, values = annotation.key.tenant, _at(annotation.key, **vars(annotation))
        with self._locking(annotation.key, durably=True) as sql:
            query = f"""SELECT transcript, bytes, length(setup) FROM {_SESSIONS}
                WHERE {_KEY} AND etag = %(previous_etag)s"""
            if not (found := sql.execute(query, values).fetchone()):
                return Outcome.CONFLICT
            (values["transcript"], size, old_setup), growth = found, 0
            if annotation.message is not None:
                own = "WHERE transcript = %(transcript)s AND position = %(position)s"
                growth = (
                    len(annotation.message) - _column(sql, f"SELECT length(message) FROM messages {own}", values)[0]
                )
                sql.execute(f"UPDATE messages SET message = %(message)s {own}", values)
                sql.execute("UPDATE transcripts SET bytes = %s WHERE transcript = %s", (size + growth, found[0]))
            changes = "etag = %(etag)s, state = %(state)s, setup = COALESCE(%(setup)s, setup)"
            sql.execute(f"UPDATE sessions SET {changes} WHERE {_KEY}", values)
            if annotation.setup is not None:
                growth += len(annotation.setup) - old_setup
                sql.execute(f"DELETE FROM labels WHERE {_KEY}", values)
                query = f"""INSERT INTO labels
                    SELECT tenant, id, unnest(%(labels)s::text[]), recency FROM sessions WHERE {_KEY}"""
                sql.execute(query, {**values, "labels": list(annotation.labels)})
            refusal = _within(sql, annotation.byte_quota, tenant, size + old_setup + growth, growth)
            return refusal or _charge(sql, tenant, 0, growth)

    def delete(self, key: SessionKey, etag: str) -> Outcome:
        with self._locking(key, durably=True) as sql:
            if not self._may_change(sql, key, etag):
                return Outcome.CONFLICT
            sql.execute(f"DELETE FROM leases WHERE {_KEY}", _at(key))
            _delete(sql, key, "true")
        return Outcome.DONE

    def remove(self, tenant: str, rows: Sequence[Row]) -> list[str]:
        removed = []
        for row in rows:  # a transaction for each keeps the order of locks
            with self._locking(key := SessionKey(tenant, row.id), durably=True) as sql:
                query = f"""UPDATE leases SET is_stopping = true WHERE {_KEY} AND request_id IS NOT NULL
                    AND EXISTS (SELECT FROM sessions WHERE uid = %(uid)s)"""
                sql.execute(query, _at(key, uid=row.uid))
                removed += [row.uid] * _delete(sql, key, "uid = %(uid)s", uid=row.uid)
        return removed

    def acquire(
        self,
        key: SessionKey,
        seconds: float,
        request_id: str | None = None,
        detach: bool = False,
        start: int = UNLIMITED,
    ) -> Leased | None:
        encoded = None if request_id is None else request_id.encode()
        values = _at(key, holder=self._holder, seconds=seconds, request_id=encoded)
        with self._locking(key, durably=False) as sql:
            query = f"""SELECT (SELECT request_id FROM detached WHERE {_KEY} AND run_id IS NOT NULL),
                (SELECT expires_at <= statement_timestamp() FROM sessions WHERE {_KEY})"""
            ((running, is_overdue),) = sql.execute(query, values)
            if not rules.may_lease(running and running.decode(), request_id, detach):
                return None
            query = f"""INSERT INTO leases VALUES (%(tenant)s, %(id)s, %(holder)s, {_AFTER_SECONDS}, %(request_id)s)
                ON CONFLICT (tenant, id) DO UPDATE SET holder = excluded.holder, ends_at = excluded.ends_at,
                    request_id = excluded.request_id, is_stopping = false
                WHERE leases.holder = excluded.holder OR leases.ends_at <= statement_timestamp()"""
            if not sql.execute(query, values).rowcount:
                return None
            if is_overdue and running is None:
                _delete(sql, key, "true")
            found = _read(sql, key, range(start, UNLIMITED), SLICE_BYTES, request_id or "")
            return Leased(found, _stored_bytes(sql, key.tenant))

    def start_turn(
        self, key: SessionKey, etag: str, run_id: str, turn: DetachedTurn, quota: ByteQuota, ttl_seconds: float
    ) -> Outcome:
        values = _at(key, run_id=run_id, seconds=ttl_seconds or None, **turn._asdict())
        values["request_id"] = turn.request_id.encode()
        with self._locking(key, durably=True) as sql:
            if not self._may_change(sql, key, etag):
                return Outcome.CONFLICT
            if not turn.request:
                query = f"""UPDATE detached SET run_id = %(run_id)s, progress = %(progress)s
                    WHERE {_KEY} AND request_id = %(request_id)s AND run_id IS NOT NULL"""
                return Outcome.DONE if sql.execute(query, values).rowcount else Outcome.CONFLICT
            sql.execute(f"DELETE FROM detached WHERE {_KEY}", values)
            sql.execute(f"UPDATE sessions SET expires_at = {_AFTER_SECONDS} WHERE {_KEY}", values)
            if refusal := _within(sql, quota, key.tenant, 0, len(turn.request) + len(turn.progress)):
                return refusal
            query = """INSERT INTO detached
                VALUES (%(tenant)s, %(id)s, %(request_id)s, %(request)s, %(run_id)s, false, %(progress)s)"""
            sql.execute(query, values)
        return Outcome.DONE

    def log_turns(self, entries: Sequence[LogEntry]) -> list[bool]:
        with self._pool.writing(durably=True) as sql:
            # In the order of their keys, since an old run and a new one may both write to the same turns.
            order = sorted(range(len(entries)), key=lambda index: entries[index].key)
            applied = {index: _log(sql, entries[index]) for index in order}
        return [applied[index] for index in range(len(entries))]

    def read_turn(self, key: SessionKey, steps: range, with_request: bool) -> tuple[DetachedTurn | None, str | None]:
        values = _at(key, start=steps.start, stop=steps.stop, with_request=with_request)
        query = f"""SELECT (SELECT request_id FROM leases WHERE {_KEY} AND ends_at > statement_timestamp()),
            request_id, CASE WHEN %(with_request)s THEN request ELSE '' END, progress,
            ARRAY(SELECT step FROM steps WHERE {_KEY} AND position >= %(start)s AND position < %(stop)s
                ORDER BY position)
            FROM (SELECT) AS one LEFT JOIN detached ON {_KEY}"""
        with self._pool.reading() as sql:
            ((leased_to, request_id, *rest),) = sql.execute(query, values, binary=True)
        turn = None if request_id is None else DetachedTurn(request_id.decode(), *rest)
        return turn, None if leased_to is None else leased_to.decode()

    def abandoned_turns(self, limit: int) -> list[tuple[SessionKey, str]]:
        query = (
            f"SELECT tenant, id, request_id FROM detached AS own WHERE run_id IS NOT NULL AND NOT {_LEASED} LIMIT %s"
        )
        with self._pool.reading() as sql:
            return [(SessionKey(*row[:2]), row[2].decode()) for row in sql.execute(query, (limit,))]

    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        query = (
            f"UPDATE leases SET ends_at = {_AFTER_SECONDS} WHERE {_KEYS} AND holder = %(holder)s RETURNING tenant, id"
        )
        with self._pool.writing(durably=False) as sql:
            kept = set(sql.execute(query, _at_all(keys, holder=self._holder, seconds=seconds)))
        return [key for key in keys if key not in kept]

    def release(self, key: SessionKey) -> None:
        with self._pool.writing(durably=False) as sql:
            sql.execute(f"DELETE FROM leases WHERE {_KEY} AND holder = %(holder)s", _at(key, holder=self._holder))

    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        values = _at(key, request_id=request_id.encode())
        stop = f"SET is_stopping = true WHERE {_KEY} AND request_id IS NOT NULL AND %(request_id)s IN ('', request_id)"
        with self._locking(key, durably=False) as sql:
            return bool(
                sql.execute(
                    f"UPDATE detached {stop} AND run_id IS NOT NULL", values
                ).rowcount  # it may be between replicas
                or sql.execute(f"UPDATE leases {stop} AND ends_at > statement_timestamp()", values).rowcount
            )

    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        query = f"""SELECT tenant, id FROM leases WHERE {_KEYS} AND is_stopping AND ends_at > statement_timestamp()
            UNION SELECT tenant, id FROM detached WHERE {_KEYS} AND is_stopping AND run_id IS NOT NULL"""
        with self._pool.reading() as sql:
            marked = set(sql.execute(query, _at_all(keys)))
        return [key for key in keys if key in marked]

    def expire(self, limit: int) -> int:
        with self._pool.writing(durably=False) as sql:
            sql.execute("""DELETE FROM leases WHERE (tenant, id) IN (
                SELECT tenant, id FROM leases WHERE ends_at < now() - interval '1 hour' FOR UPDATE SKIP LOCKED)""")
            query = f"SELECT tenant, id FROM sessions AS own WHERE {_EXPIRED} ORDER BY expires_at LIMIT %s"
            keys = [SessionKey(*row) for row in sql.execute(query, (limit,))]
        count = 0
        for key in keys:
            with self._locking(key, durably=False) as sql:
                count += _delete(sql, key, _EXPIRED)
        return count

    def removed_since(self, cursor: int | None) -> tuple[int, list[str] | None]:
        with self._pool.reading() as sql:
            (last,) = _column(sql, "SELECT count FROM removal_count")
            if not rules.remembers_removals(cursor, last):
                return last, None
            return last, _column(sql, "SELECT uid FROM removals WHERE number > %s ORDER BY number", (cursor,))

    def missing(self, uids: Sequence[str]) -> list[str]:
        with self._pool.reading() as sql:
            found = set(_column(sql, "SELECT uid FROM sessions WHERE uid = ANY(%s)", (list(uids),)))
        return [uid for uid in uids if uid not in found]

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _locking(self, key: SessionKey, *, durably: bool) -> Iterator[Connection]:
        with self._pool.writing(durably=durably) as sql:
            _lock(sql, "/".join(key))
            yield sql

    def _may_change(self, sql: Connection, key: SessionKey, etag: str) -> bool:
        query = f"""SELECT COALESCE((SELECT etag FROM sessions WHERE {_KEY}), '') = %(etag)s AND NOT EXISTS (
            SELECT FROM leases WHERE {_KEY} AND holder != %(holder)s AND ends_at > statement_timestamp())"""
        return bool(*_column(sql, query, _at(key, etag=etag, holder=self._holder)))

    def _write(self, sql: Connection, change: Change, transcript: int, size: int) -> int:
        """Writes a commit's rows, to a transcript whose kept messages take `size` bytes. Returns the bytes added."""
        count = change.num_kept + len(change.messages)
        turns = [TurnRecord(change.request_id, count - 1, change.turn)] if change.request_id else []
        added = _add(sql, transcript, change.num_kept, change.messages, turns)
        # Without its Z, a time that has no fraction of a second sorts before those that have one.
        recency = f"{msgspec.json.decode(change.state)['updated_at'].removesuffix('Z')} {change.key.id}"
        values = _at(
            change.key, uid=change.uid, etag=change.etag, setup=change.setup, state=change.state, recency=recency
        )
        values |= {
            "transcript": transcript,
            "count": count,
            "size": size + added,
            "seconds": change.ttl_seconds or None,
        }
        if change.previous_etag:
            session = f"""UPDATE sessions SET uid = %(uid)s, etag = %(etag)s, transcript = %(transcript)s,
                state = %(state)s, setup = COALESCE(%(setup)s, setup), recency = %(recency)s,
                expires_at = {_AFTER_SECONDS} WHERE {_KEY}"""
        else:
            session = f"""INSERT INTO sessions VALUES (%(tenant)s, %(id)s, %(uid)s, %(etag)s, %(transcript)s,
                %(setup)s, %(state)s, %(recency)s, {_AFTER_SECONDS})"""
        query = f"""WITH session AS ({session}), lease AS (DELETE FROM leases WHERE {_KEY}),
            turn AS (DELETE FROM detached WHERE {_KEY}), old_labels AS (DELETE FROM labels WHERE {_KEY})
            UPDATE transcripts SET message_count = %(count)s, bytes = %(size)s, staged_for = NULL, purge_at = NULL
            WHERE transcript = %(transcript)s"""
        sql.execute(query, values)
        if change.labels:
            query = "INSERT INTO labels SELECT %(tenant)s, %(id)s, unnest(%(labels)s::text[]), %(recency)s"
            sql.execute(query, {**values, "labels": list(change.labels)})
        return added


def _at(key: SessionKey, /, **more: object) -> dict[str, Any]:
    return {**key._asdict(), **more}


def _at_all(keys: Collection[SessionKey], **more: object) -> dict[str, Any]:
    return {"tenants": [key.tenant for key in keys], "ids": [key.id for key in keys], **more}


def _column(sql: Connection, query: str, values: Sequence[object] | dict[str, Any] = ()) -> list[Any]:
    return [value for (value,) in sql.execute(query, values, binary=True)]


def _lock(sql: Connection, name: str) -> None:
    sql.execute("SELECT pg_advisory_xact_lock(hashtextextended('warmturn ' || %s, 0))", (name,))


def _read(sql: Connection, key: SessionKey, messages: range, max_bytes: int, request_id: str) -> Found | None:
    query = f"""SELECT own.transcript, {_ROW}, turn, position FROM {_SESSIONS}
        LEFT JOIN turns ON turns.transcript = own.transcript AND request_id = %(request_id)s
        WHERE {_KEY} AND NOT {_EXPIRED}"""
    if not (found := sql.execute(query, _at(key, request_id=request_id.encode())).fetchone()):
        return None
    transcript, row, texts = found[0], Row(*found[1:-2]), []
    if positions := rules.positions_in(messages, row.message_count):
        query = """SELECT message FROM (
            SELECT position, message, SUM(length(message)) OVER (ORDER BY position) - length(message) AS earlier
            FROM messages WHERE transcript = %s AND position >= %s AND position < %s
        ) AS part WHERE earlier <= %s ORDER BY position"""
        texts = _column(sql, query, (transcript, positions.start, positions.stop, max_bytes))
    return Found(row, texts, *found[-2:])


def _count(sql: Connection, tenant: str) -> Quota:
    query = "SELECT SUM(sessions), SUM(sessions) FILTER (WHERE tenant = %s) FROM usage"
    return Quota(*(int(total or 0) for total in sql.execute(query, (tenant,)).fetchall()[0]))


def _stored_bytes(sql: Connection, tenant: str) -> int:
    query = """SELECT COALESCE(SUM(bytes), 0) FROM (SELECT bytes FROM usage WHERE tenant = %(tenant)s UNION ALL
        SELECT length(request) + length(progress) + step_bytes FROM detached WHERE tenant = %(tenant)s) AS parts"""
    return int(*_column(sql, query, {"tenant": tenant}))


def _check_counts(sql: Connection, tenant: str, quota: Quota) -> Outcome | None:
    """Returns why there is no room for another session, if there is none."""
    used = _count(sql, tenant)
    if used.total + _CREATIONS_AT_ONCE >= quota.total or used.of_tenant + _CREATIONS_AT_ONCE >= quota.of_tenant:
        _lock(sql, "creating")
        used = _count(sql, tenant)
    return rules.refusal_to_add(used, quota)


def _within(sql: Connection, quota: ByteQuota, tenant: str, size: int, growth: int) -> Outcome | None:
    """Rolls the transaction back if it grows a session to `size` and past a quota, and returns why."""

    def tenant_size() -> int:
        _lock(sql, f"bytes of {tenant}")
        return _stored_bytes(sql, tenant) + growth

    if refusal := rules.refusal_to_grow(quota, growth, size, tenant_size):
        sql.rollback()
    return refusal


def _charge(sql: Connection, tenant: str, num_sessions: int, num_bytes: int) -> Outcome:
    query = f"""INSERT INTO usage VALUES (%s, pg_backend_pid() %% {_USAGE_SHARDS}, %s, %s) ON CONFLICT (tenant, shard)
        DO UPDATE SET sessions = usage.sessions + excluded.sessions, bytes = usage.bytes + excluded.bytes"""
    sql.execute(query, (tenant, int(num_sessions), num_bytes))
    return Outcome.DONE


def _staged(sql: Connection, uid: str, count: int) -> tuple[Any, ...] | None:
    """Locks the transcript that has `count` staged messages, unless it was given up. Returns it and its bytes."""
    query = """SELECT transcript, bytes FROM transcripts
        WHERE staged_for = %s AND message_count = %s AND purge_at > statement_timestamp() FOR UPDATE"""
    return sql.execute(query, (uid, count)).fetchone()


def _add(
    sql: Connection, transcript: int, position: int, messages: Sequence[bytes], turns: Iterable[TurnRecord]
) -> int:
    """Inserts messages from a position on, and turns. Returns their bytes."""
    size = sum(map(len, messages))
    if messages:
        query = """INSERT INTO messages
            SELECT %s, %s + rank - 1, message FROM unnest(%b::bytea[]) WITH ORDINALITY AS given (message, rank)"""
        sql.execute(query, (transcript, position, list(messages)))
    for at, message in enumerate(messages, position):
        if images := rules.images_in(message):
            size += (image_bytes := sum(image.size for image in images))
            query = """WITH uses AS (INSERT INTO image_uses SELECT %(transcript)s, %(at)s, unnest(%(digests)s::text[]))
                UPDATE messages SET image_bytes = %(size)s WHERE transcript = %(transcript)s AND position = %(at)s"""
            digests = rules.digests_in([message])
            sql.execute(query, {"transcript": transcript, "at": at, "digests": digests, "size": image_bytes})
    for turn in turns:
        query = "INSERT INTO turns VALUES (%s, %s, %s, %s)"
        sql.execute(query, (transcript, turn.request_id.encode(), turn.position, turn.record))
        size += len(turn.record)
    return size


def _add_images(sql: Connection, messages: Sequence[bytes], files: ImageFiles) -> Outcome | None:
    """Stores the images of messages that are about to be added, and locks them against `purge`.

    It rolls the transaction back if one has no file.
    """
    for digest in rules.digests_in(messages):  # in order, so that two that insert the same do not wait for each other
        while not _column(sql, "SELECT true FROM images WHERE digest = %s FOR KEY SHARE", (digest,)):
            if digest not in files:
                sql.rollback()
                return Outcome.IMAGE_MISSING
            sql.execute("INSERT INTO images VALUES (%s, %b) ON CONFLICT DO NOTHING", (digest, files[digest]))
    return None


def _purge_image(sql: Connection) -> bool:
    """Deletes an image that has lost a use, unless it has another. Returns whether there was one to look at."""
    query = """DELETE FROM dropped_images WHERE number = (
        SELECT number FROM dropped_images ORDER BY number LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING digest"""
    for digest in (found := _column(sql, query)):
        sql.execute("SELECT FROM images WHERE digest = %s FOR UPDATE", (digest,))  # after any use that is being added
        query = "DELETE FROM images WHERE digest = %(d)s AND NOT EXISTS (SELECT FROM image_uses WHERE digest = %(d)s)"
        sql.execute(query, {"d": digest})
    return bool(found)


def _cut(sql: Connection, transcript: int, positions: range) -> int:
    """Deletes messages and their turns, and returns their bytes."""
    inside = "WHERE transcript = %(transcript)s AND position >= %(start)s AND position < %(stop)s"
    query = f"""WITH cut AS (DELETE FROM messages {inside} RETURNING {_MESSAGE_SIZE} AS size),
        also AS (DELETE FROM turns {inside} RETURNING length(turn) AS size)
        SELECT COALESCE(SUM(size), 0) FROM (TABLE cut UNION ALL TABLE also) AS sizes"""
    return int(*_column(sql, query, {"transcript": transcript, "start": positions.start, "stop": positions.stop}))


def _log_removal(sql: Connection, uid: str) -> None:
    (number,) = _column(sql, "UPDATE removal_count SET count = count + 1 RETURNING count")
    query = "WITH forgotten AS (DELETE FROM removals WHERE number = %s) INSERT INTO removals VALUES (%s, %s)"
    sql.execute(query, (number - REMOVALS_KEPT, number, uid))


def _delete(sql: Connection, key: SessionKey, condition: str, **values: object) -> bool:
    """Deletes a locked session if it meets a condition, and returns whether it did. `purge` frees a large one."""
    query = f"""DELETE FROM sessions AS own USING (SELECT transcript, message_count, bytes FROM transcripts) AS held
        WHERE {_KEY} AND held.transcript = own.transcript AND {condition}
        RETURNING uid, own.transcript, message_count, bytes, length(setup)"""
    if not (found := sql.execute(query, _at(key, **values)).fetchone()):
        return False
    uid, transcript, count, size, freed = found
    if rules.is_large(count, size):
        sql.execute("UPDATE transcripts SET purge_at = '-infinity' WHERE transcript = %s", (transcript,))
    else:
        sql.execute("DELETE FROM transcripts WHERE transcript = %s", (transcript,))
        freed += size
    _log_removal(sql, uid)
    _charge(sql, key.tenant, -1, -freed)
    return True


def _candidates(sql: Connection, listing: Listing, after: str, limit: int) -> list[tuple[Any, ...]]:
    """Walks the index of a listing's rarest label. Gives each position, with its session's id if that matches."""

    def frequency(label: str) -> int:
        query = "SELECT COUNT(*) FROM (SELECT FROM labels WHERE tenant = %s AND label = %s LIMIT %s) AS part"
        return int(*_column(sql, query, (listing.tenant, label, SCAN_LIMIT)))

    labels = sorted(listing.labels, key=frequency) if len(listing.labels) > 1 else list(listing.labels)
    column, beyond, direction = ("recency", "<", "DESC") if listing.newest_first else ("id", ">", "")
    others = "ARRAY(SELECT label::text FROM labels WHERE (tenant, id) = (own.tenant, own.id)) @> %(others)s::text[]"
    query = f"""SELECT {column}, CASE WHEN {others if labels[1:] else "true"} THEN id END
        FROM {"labels" if labels else "sessions"} AS own WHERE tenant = %(tenant)s
        {"AND label = %(label)s" * bool(labels)} {f"AND {column} {beyond} %(after)s" * bool(after)}
        ORDER BY {column} {direction} LIMIT %(limit)s"""
    values = {"tenant": listing.tenant, "label": next(iter(labels), ""), "others": labels[1:], "limit": limit}
    # A position comes from a caller's page token, and text cannot hold a NUL.
    return sql.execute(query, {**values, "after": after.replace("\0", "")}).fetchall()


def _log(sql: Connection, entry: LogEntry) -> bool:
    start, steps = (0, []) if entry.has_failed else (entry.start, list(entry.steps))
    values = _at(entry.key, run_id=entry.run_id, progress=entry.progress, start=start, steps=steps)
    failure = ", run_id = NULL, request = ''" * entry.has_failed
    query = f"""UPDATE detached SET progress = %(progress)s{failure}, step_bytes = step_bytes + %(added)s - (
            SELECT COALESCE(SUM(length(step)), 0) FROM steps WHERE {_KEY} AND position >= %(start)s
        ) WHERE {_KEY} AND run_id = %(run_id)s"""
    if not sql.execute(query, {**values, "added": sum(map(len, steps))}).rowcount:
        return False
    sql.execute(f"DELETE FROM steps WHERE {_KEY} AND position >= %(start)s", values)
    query = """INSERT INTO steps SELECT %(tenant)s, %(id)s, %(start)s + rank - 1, step
        FROM unnest(%(steps)s::bytea[]) WITH ORDINALITY AS given (step, rank)"""
    sql.execute(query, values)
    return True

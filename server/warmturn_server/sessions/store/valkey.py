"""The shared store, on Valkey or Redis. store.lua has the operations and the keys."""

import logging
import math
import uuid
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import valkey

from warmturn_server.sessions.store.interface import (
    FORMAT_VERSION,
    NO_IMAGES,
    REMOVALS_KEPT,
    SCAN_LIMIT,
    SLICE_BYTES,
    STAGING_SECONDS,
    TIMEOUT_SECONDS,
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
    full,
    unavailable,
    wrong_format,
)

log = logging.getLogger(__name__)

_DURABLE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}


class ValkeyStore(Store):
    """A `Store` whose every operation is one call of a Lua script."""

    max_threads = 16

    def __init__(self, url: str, description: str, password: str | None = None) -> None:
        self.description = description
        self._holder = uuid.uuid4().hex
        self._client: Any = valkey.Valkey.from_url(
            url, password=password, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
        )
        source = (
            f"local PREFIX, FORMAT_VERSION, REMOVALS_KEPT = 'warmturn:', '{FORMAT_VERSION}', {REMOVALS_KEPT}\n"
            + f"local SCAN_LIMIT = {SCAN_LIMIT}\n"
            + Path(__file__).with_name("store.lua").read_text()
        )
        # When memory is full, the first is refused before it starts. Reads, and what frees memory, must go on.
        self._growing, self._writing, self._reading = (
            self._client.register_script(f"#!lua flags=no-cluster{flags}\n{source}")
            for flags in ("", ",allow-oom", ",no-writes")
        )

    def data_loss_risk(self) -> str | None:
        try:
            settings = self._client.config_get(*_DURABLE_SETTINGS)
        except valkey.ResponseError:  # hosted services hide them
            settings = {}
        except valkey.ValkeyError as error:
            raise unavailable(error) from error
        wrong = ", ".join(
            f"`{name} {value}`" for name, value in _DURABLE_SETTINGS.items() if settings.get(name) != value
        )
        if not settings:
            return f"since its settings cannot be read. Permit CONFIG GET, so that the server can check for {wrong}"
        return f"because of its settings. Set {wrong}" if wrong else None

    def is_outdated(self) -> bool:
        return bool(self._run(self._reading, "is_outdated"))

    def prepare(self) -> None:
        if self._run(self._writing, "migrate"):
            log.info("migrating the session store to format %d", FORMAT_VERSION)
            while self._run(self._writing, "migrate"):
                pass

    def read(self, key: SessionKey, messages: range, max_bytes: int = UNLIMITED, request_id: str = "") -> Found | None:
        found = self._run(self._reading, "read", _path(key), messages.start, messages.stop, max_bytes, request_id)
        return _found(found)

    def read_image(self, digest: str) -> bytes | None:
        data: bytes | None = self._run(self._reading, "read_image", digest)
        return data

    def page(self, listing: Listing, after: str, limit: int, max_bytes: int = UNLIMITED) -> Page:
        arguments = listing.tenant, "recent" if listing.newest_first else "ids", after, limit, max_bytes
        rows, resume_after = self._run(self._reading, "page", *arguments, items=listing.labels)
        return Page([(position.decode(), _row(*row)) for position, row in rows], resume_after.decode())

    def count(self, tenant: str) -> Quota:
        return Quota(*self._run(self._reading, "count", tenant))

    def stored_bytes(self, tenant: str) -> int:
        return int(self._run(self._reading, "stored_bytes", tenant))

    def tenants(self) -> list[str]:
        return [name.decode() for name in self._run(self._reading, "tenants")]

    def turn_positions(self, key: SessionKey) -> dict[str, int]:
        found = self._run(self._reading, "turn_positions", _path(key))
        return {
            request_id.decode(): int(position) for request_id, position in zip(found[::2], found[1::2], strict=True)
        }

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
        arguments = tenant, uid, position, _milliseconds(STAGING_SECONDS), *quota, len(turns), len(images)
        items = [*messages, *chain(*turns), *chain(*images.items())]
        return Outcome(self._run(self._growing, "stage", *arguments, items=items).decode())

    def discard(self, uid: str) -> None:
        self._run(self._writing, "discard", uid)

    def purge(self, tenant: str | None) -> bool:
        return tenant is None and bool(self._run(self._writing, "purge"))  # Valkey frees large values by itself

    def commit(self, change: Change) -> Outcome:
        script = self._growing if change.messages or not change.previous_etag else self._writing
        outcome = self._run(
            *(script, "commit", _path(change.key), change.uid, change.previous_etag, change.etag, change.state),
            *(change.setup or b"", _milliseconds(change.ttl_seconds), change.num_kept, change.request_id, change.turn),
            *change.quota,
            *change.byte_quota,
            *(" ".join(change.labels), len(change.images)),
            items=[*change.messages, *chain(*change.images.items())],
        )
        return Outcome(outcome.decode())

    def splice(self, splice: Splice) -> Outcome:
        outcome = self._run(
            *(self._writing, "splice", _path(splice.key), splice.uid, splice.previous_etag, splice.etag, splice.state),
            *(splice.positions.start, splice.positions.stop, splice.request_id, int(splice.expires_without_turns)),
        )
        return Outcome(outcome.decode())

    def annotate(self, annotation: Annotation) -> Outcome:
        outcome = self._run(
            *(self._growing, "annotate", _path(annotation.key), annotation.previous_etag, annotation.etag),
            *(annotation.state, annotation.setup or b"", annotation.message or b"", annotation.position),
            *(*annotation.byte_quota, " ".join(annotation.labels)),
        )
        return Outcome(outcome.decode())

    def delete(self, key: SessionKey, etag: str) -> Outcome:
        return Outcome(self._run(self._writing, "delete", _path(key), etag).decode())

    def remove(self, tenant: str, rows: Sequence[Row]) -> list[str]:
        named = (part for row in rows for part in (_path(SessionKey(tenant, row.id)), row.uid))
        return [uid.decode() for uid in self._run(self._writing, "remove", items=named)]

    def acquire(
        self,
        key: SessionKey,
        seconds: float,
        request_id: str | None = None,
        detach: bool = False,
        start: int = UNLIMITED,
    ) -> Leased | None:
        turn = () if request_id is None else (request_id, int(detach))
        leased = self._run(self._writing, "acquire", _path(key), _milliseconds(seconds), start, SLICE_BYTES, *turn)
        return Leased(_found(leased[0]), leased[1]) if leased else None

    def start_turn(
        self, key: SessionKey, etag: str, run_id: str, turn: DetachedTurn, quota: ByteQuota, ttl_seconds: float
    ) -> Outcome:
        script = self._growing if turn.request else self._writing
        arguments = turn.request_id, turn.request, turn.progress, quota.of_tenant, _milliseconds(ttl_seconds)
        return Outcome(self._run(script, "start_turn", _path(key), etag, run_id, *arguments).decode())

    def log_turns(self, entries: Sequence[LogEntry]) -> list[bool]:
        items = (
            item
            for key, run_id, progress, start, steps, has_failed in entries
            for item in (_path(key), run_id, progress, start, int(has_failed), len(steps), *steps)
        )
        return list(map(bool, self._run(self._writing, "log_turns", items=items)))

    def read_turn(self, key: SessionKey, steps: range, with_request: bool) -> tuple[DetachedTurn | None, str | None]:
        turn, leased_to = self._run(self._reading, "read_turn", _path(key), steps.start, steps.stop, int(with_request))
        return turn and DetachedTurn(turn[0].decode(), *turn[1:]), None if leased_to is None else leased_to.decode()

    def abandoned_turns(self, limit: int) -> list[tuple[SessionKey, str]]:
        found = self._run(self._reading, "abandoned_turns", limit)
        return [(SessionKey(*path.decode().split("/")), request_id.decode()) for path, request_id in found]

    def renew(self, keys: Collection[SessionKey], seconds: float) -> list[SessionKey]:
        kept = self._run(self._writing, "renew", _milliseconds(seconds), items=map(_path, keys))
        return [key for key, is_kept in zip(keys, kept, strict=True) if not is_kept]

    def release(self, key: SessionKey) -> None:
        self._run(self._writing, "release", _path(key))

    def request_stop(self, key: SessionKey, request_id: str) -> bool:
        return bool(self._run(self._writing, "request_stop", _path(key), request_id))

    def stopping(self, keys: Collection[SessionKey]) -> list[SessionKey]:
        marks = self._run(self._reading, "stopping", items=map(_path, keys))
        return [key for key, is_marked in zip(keys, marks, strict=True) if is_marked]

    def expire(self, limit: int) -> int:
        return int(self._run(self._writing, "expire", limit))

    def removed_since(self, cursor: int | None) -> tuple[int, list[str] | None]:
        last, uids = self._run(self._reading, "removed_since", *(() if cursor is None else (cursor,)))
        return last, uids and [uid.decode() for uid in uids]

    def missing(self, uids: Sequence[str]) -> list[str]:
        return [uid.decode() for uid in self._run(self._reading, "missing", items=uids)]

    def close(self) -> None:
        self._client.close()

    def _run(self, script: Any, operation: str, *arguments: object, items: Iterable[object] = ()) -> Any:
        args = [operation, self._holder, len(arguments), *arguments, *items]
        try:
            try:
                version, result = script(args=args)
            except valkey.ReadOnlyError:  # after a failover, the address may lead to the new primary
                self._client.connection_pool.disconnect(inuse_connections=False)
                version, result = script(args=args)
        except valkey.ValkeyError as error:
            if isinstance(error, valkey.exceptions.OutOfMemoryError) or "No space left" in str(error):
                raise full(error) from error
            raise unavailable(error) from error
        if version.decode() != str(FORMAT_VERSION):
            raise unavailable(wrong_format(int(version)))
        return result


def _path(key: SessionKey) -> str:
    return "/".join(key)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _found(reply: list[Any] | None) -> Found | None:
    return Found(_row(*reply[0]), *reply[1:]) if reply else None


def _row(session_id: bytes, uid: bytes, etag: bytes, message_count: int, setup: bytes, state: bytes, size: int) -> Row:
    return Row(session_id.decode(), uid.decode(), etag.decode(), message_count, setup, state, size)

"""The rules of quotas, leases, slices and pages that the SQL stores share. store.lua has the same for Valkey."""

from collections.abc import Callable, Iterable

import msgspec

from warmturn_server.sessions.store.interface import (
    REMOVALS_KEPT,
    SCAN_LIMIT,
    SLICE_BYTES,
    SLICE_MESSAGES,
    UNLIMITED,
    ByteQuota,
    Outcome,
    Page,
    Quota,
    Row,
)


class StoredImage(msgspec.Struct):
    """What a store reads of an image in a message."""

    digest: str
    size: int


class _WithImages(msgspec.Struct):
    images: list[StoredImage]


def images_in(message: bytes) -> list[StoredImage]:
    """Returns a message's images. A record's keys are sorted, so one that has any starts with them."""
    return msgspec.json.decode(message, type=_WithImages).images if message.startswith(b'{"images":') else []


def digests_in(messages: Iterable[bytes]) -> list[str]:
    """Returns the digests of all these messages' images, sorted."""
    return sorted({image.digest for message in messages for image in images_in(message)})


def refusal_to_add(used: Quota, quota: Quota) -> Outcome | None:
    """Returns why there is no room for another session, if there is none."""
    if used.total >= quota.total:
        return Outcome.TOTAL_REACHED
    return Outcome.TENANT_REACHED if used.of_tenant >= quota.of_tenant else None


def refusal_to_grow(quota: ByteQuota, growth: int, size: int, tenant_size: Callable[[], int]) -> Outcome | None:
    """Returns the quota that a change breaks, if it grows a session. Both sizes are those after the change."""
    if growth > 0 and size > quota.of_session:
        return Outcome.SESSION_BYTES_REACHED
    is_over = growth > 0 and quota.of_tenant < UNLIMITED and tenant_size() > quota.of_tenant
    return Outcome.TENANT_BYTES_REACHED if is_over else None


def may_lease(running: str | None, request_id: str | None, detach: bool) -> bool:
    """Returns whether a request may have a session in which the detached turn `running` has not ended."""
    return running is None or (detach and running == request_id)


def is_large(message_count: int, size: int) -> bool:
    """Returns whether a transcript is left to `purge`, which frees it in slices."""
    return message_count > SLICE_MESSAGES or size > SLICE_BYTES


def positions_in(messages: range, count: int) -> range:
    """Returns the positions that a read asks for, in a session of `count` messages."""
    return range(count)[messages.start : messages.stop]


def remembers_removals(cursor: int | None, last: int) -> bool:
    """Returns whether all removals after `cursor` are still logged."""
    return cursor is not None and 0 <= last - cursor <= REMOVALS_KEPT


def page_of(candidates: Iterable[tuple[str, Row | None]], limit: int, max_bytes: int) -> Page:
    """Makes a page of a listing's positions, each with its session if that matches."""
    rows = []
    for count, (position, row) in enumerate(candidates, 1):
        if row:
            rows.append((position, row))
            max_bytes -= len(row.setup) + len(row.state)
        if len(rows) == limit or max_bytes < 0 or count == SCAN_LIMIT:
            return Page(rows, position)
    return Page(rows, "")

"""Splits lists into pages that fit in a response."""

import base64
from collections.abc import Callable, Iterable
from typing import TypeVar

from warmturn_server.errors import RequestError, invalid
from warmturn_server.generation.limits import DEFAULT_PAGE_SIZE, MAX_PAGE_BYTES, MAX_PAGE_SIZE

Item = TypeVar("Item")


def limit(page_size: int) -> int:
    """Returns the number of items for a page, given the request's `page_size`."""
    if page_size < 0:
        raise invalid("page_size", f"must be 0 or more, not {page_size}")
    return min(page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def take_page(items: Iterable[Item], most: int, size_of: Callable[[Item], int]) -> list[Item]:
    """Returns the first items that fit a page's count and size, and at least one if there is one."""
    page: list[Item] = []
    size = 0
    for item in items:
        size += size_of(item)
        if page and (len(page) == most or size > MAX_PAGE_BYTES):
            break
        page.append(item)
    return page


def write_token(listing: str, position: str) -> str:
    """Returns a page token for a position in a listing."""
    return base64.urlsafe_b64encode(f"{listing}/{position}".encode()).decode()


def read_token(listing: str, token: str) -> str:
    """Returns the position in a token, which must have been written for the same `listing`."""
    written_for, position = _split(token)
    if written_for != listing:
        raise bad_token()
    return position


def read_position(token: str) -> tuple[str, int]:
    """Returns the listing and the position of a token whose position is a number."""
    listing, position = _split(token)
    if not (position.isdecimal() and len(position) < 10):
        raise bad_token()
    return listing, int(position)


def bad_token() -> RequestError:
    """Returns the error for a page token that does not apply."""
    return invalid("page_token", "is not from this list, or the history was cut since: start from the first page")


def _split(token: str) -> tuple[str, str]:
    try:
        listing, _, position = base64.urlsafe_b64decode(token).decode().partition("/")
    except ValueError:
        raise bad_token() from None
    return listing, position

"""Opens the store that `--store` names, and checks that it works."""

import errno
import logging
import os
import sqlite3
import time
from pathlib import Path
from urllib.parse import urlsplit

import valkey

from warmturn_server.errors import StartupError
from warmturn_server.models.files import user_path
from warmturn_server.sessions.store.interface import Store, StoreError
from warmturn_server.sessions.store.sqlite import SqliteStore
from warmturn_server.sessions.store.valkey import ValkeyStore

log = logging.getLogger(__name__)

_DEFAULT_FILE = "sessions.db"
_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")


def open_store(url: str | None, data_dir: Path, *, password: str | None = None, wait_seconds: float = 0) -> Store:
    """Opens the store at `url`, or else SQLite in the data directory. Waits up to `wait_seconds` for Valkey."""
    if not url:
        return _open_default(data_dir)
    scheme, _, rest = url.strip().partition(":")
    if scheme.lower() == "sqlite" and rest.removeprefix("//"):
        return _open_sqlite(user_path(rest.removeprefix("//")))
    if scheme.lower() not in _SCHEMES or not rest.startswith("//"):
        raise StartupError("--store must be valkey://HOST:PORT (or valkeys, redis, rediss or unix) or sqlite:FILE")
    try:
        parts = urlsplit(url := f"{scheme.lower()}:{rest}")
        if "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix":
            raise ValueError
        store = ValkeyStore(url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", password)
        _wait_for(store, wait_seconds)
    except (ValueError, TypeError):  # their messages may quote the password
        raise StartupError("--store has a bad port or option, or a password that is not percent-encoded") from None
    store.warn_of_settings()
    return store


def _wait_for(store: ValkeyStore, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            store.expire(0)  # a write that changes nothing
            if store.purge(None):
                log.info("migrating the session store: indexing what an older release has written")
                while store.purge(None):
                    pass
            return
        except StoreError as error:
            cause = error.cause
            is_starting = isinstance(cause, valkey.ConnectionError | valkey.TimeoutError | valkey.ReadOnlyError)
            if not is_starting or isinstance(cause, valkey.AuthenticationError) or time.monotonic() > deadline:
                hint = " Give the primary's address." if isinstance(cause, valkey.ReadOnlyError) else ""
                raise StartupError(f"cannot use the store at {store.description}: {cause}{hint}") from error
            log.info("waiting for the store at %s", store.description)
            time.sleep(1)


def _open_default(data_dir: Path) -> Store:
    """Falls back to memory, with a warning, since a compiled folder can be served with nothing writable."""
    path = data_dir / _DEFAULT_FILE
    try:
        return _open_sqlite(path)
    except StartupError as error:
        cause = error.__cause__
        if not isinstance(cause, OSError) or cause.errno in (errno.ENOSPC, errno.EDQUOT) or os.path.lexists(path):
            raise
        log.warning("%s. SESSIONS WILL BE LOST when the server stops: set --data-dir or --store", error)
        return SqliteStore(None)


def _open_sqlite(path: Path) -> Store:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return SqliteStore(path)
    except (OSError, sqlite3.Error, StartupError) as error:
        raise StartupError(f"cannot use the store at {path}: {error}") from error

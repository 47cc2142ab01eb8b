"""Opens the store that `--store` names, and checks that it works."""

import errno
import logging
import os
import re
import sqlite3
import time
from collections.abc import Callable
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
_VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
_POSTGRES_SCHEMES = ("postgresql", "postgres")
# libpq gives no code for a failure to connect. These are of one that waiting would not mend.
_POSTGRES_REFUSALS = re.compile(r"authentication|password|pg_hba|does not exist|invalid|certificate")


def open_store(
    url: str | None, data_dir: Path, *, password: str | None = None, wait_seconds: float = 0, flag: str = "--store"
) -> Store:
    """Opens the store at `url`, or else SQLite in the data directory. Waits up to `wait_seconds` for a server."""
    if not url:
        return _open_default(data_dir)
    if path := sqlite_path(url):
        return _open_sqlite(path)
    scheme, _, rest = url.strip().partition(":")
    if (scheme := scheme.lower()) not in (*_VALKEY_SCHEMES, *_POSTGRES_SCHEMES) or not rest.startswith("//"):
        kinds = "postgresql://HOST/DATABASE, valkey://HOST:PORT (or valkeys, redis, rediss or unix) or sqlite:FILE"
        raise StartupError(f"{flag} must be {kinds}")
    try:
        parts = urlsplit(url := f"{scheme}:{rest}")
        has_stray_at = "@" in parts.path + parts.query + parts.fragment and scheme != "unix"
        if has_stray_at or (scheme in _POSTGRES_SCHEMES and parts.netloc.count("@") > 1):  # libpq splits at the first
            raise ValueError
        description = f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return (_open_postgres if scheme in _POSTGRES_SCHEMES else _open_valkey)(
            url, description, password, wait_seconds
        )
    except (ValueError, TypeError):  # their messages may quote the password
        raise StartupError(f"{flag} has a bad port or option, or a password that is not percent-encoded") from None


def sqlite_path(url: str) -> Path | None:
    """Returns the file that a URL names, if it is SQLite's."""
    scheme, _, rest = url.strip().partition(":")
    return user_path(name) if scheme.lower() == "sqlite" and (name := rest.removeprefix("//")) else None


def _open_valkey(url: str, description: str, password: str | None, wait_seconds: float) -> Store:
    def prepare() -> None:
        store.expire(0)  # a write that changes nothing
        if store.purge(None):
            log.info("migrating the session store: indexing what an older release has written")
            while store.purge(None):
                pass

    def is_starting(error: StoreError) -> bool:
        is_away = isinstance(error.cause, valkey.ConnectionError | valkey.TimeoutError | valkey.ReadOnlyError)
        return is_away and not isinstance(error.cause, valkey.AuthenticationError)

    _wait_for(store := ValkeyStore(url, description, password), prepare, is_starting, wait_seconds)
    store.warn_of_settings()
    return store


def _open_postgres(url: str, description: str, password: str | None, wait_seconds: float) -> Store:
    import psycopg  # it takes a while, and most servers do not need it

    from warmturn_server.sessions.store.postgres import PostgresStore

    def prepare() -> None:
        store.prepare()
        store.expire(0)  # which checks the format

    def is_starting(error: StoreError) -> bool:
        return isinstance(error.__cause__, psycopg.OperationalError) and not _POSTGRES_REFUSALS.search(str(error.cause))

    try:
        store = PostgresStore(url, description, password)
    except psycopg.ProgrammingError:
        raise ValueError from None
    _wait_for(store, prepare, is_starting, wait_seconds)
    return store


def _wait_for(
    store: Store, prepare: Callable[[], None], is_starting: Callable[[StoreError], bool], seconds: float
) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return prepare()
        except StoreError as error:
            if not is_starting(error) or time.monotonic() > deadline:
                store.close()
                hint = " Give the primary's address." if re.search("read.only", str(error.cause)) else ""
                raise StartupError(f"cannot use the store at {store.description}: {error.cause}{hint}") from error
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

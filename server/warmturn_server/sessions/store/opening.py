"""Opens the store that `--store` names, and checks that it works."""

import logging
import os
import re
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from warmturn_server.errors import StartupError
from warmturn_server.models.files import user_path
from warmturn_server.sessions.store.interface import Store, StoreError
from warmturn_server.sessions.store.sqlite import SqliteStore

log = logging.getLogger(__name__)

_DEFAULT_FILE = "sessions.db"
_VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
_POSTGRES_SCHEMES = ("postgresql", "postgres")
# libpq gives no code for a failure to connect. These are of one that waiting would not mend.
_POSTGRES_REFUSALS = re.compile(r"authentication|password|pg_hba|does not exist|invalid|certificate")
_OR_ALLOW = "To run at that risk, pass --allow-data-loss"

_IsStarting = Callable[[StoreError], bool]  # whether waiting may mend a failure


def open_store(
    url: str | None,
    data_dir: Path,
    *,
    password: str | None = None,
    wait_seconds: float = 0,
    flag: str = "--store",
    allows_data_loss: bool = False,
    migrates: bool = True,
) -> Store:
    """Opens the store at `url`, or else SQLite in the data directory. Waits up to `wait_seconds` for a server.

    A store that could lose a commit is refused before anything is written to it, without `allows_data_loss`.
    Without `migrates`, a database server's older format is left to `finish_opening`.
    """
    if not url:
        return _open_default(data_dir, allows_data_loss)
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
        connect = _connect_postgres if scheme in _POSTGRES_SCHEMES else _connect_valkey
        return _wait_for(*connect(url, description, password), wait_seconds, allows_data_loss, migrates)
    except (ValueError, TypeError):  # their messages may quote the password
        raise StartupError(f"{flag} has a bad port or option, or a password that is not percent-encoded") from None


def finish_opening(store: Store) -> None:
    """Migrates a store of an older format, which stops the older replicas that use it."""
    try:
        store.prepare()
    except StoreError as error:
        raise StartupError(f"cannot use the store at {store.description}: {error.cause}") from error


def sqlite_path(url: str) -> Path | None:
    """Returns the file that a URL names, if it is SQLite's."""
    scheme, _, rest = url.strip().partition(":")
    return user_path(name) if scheme.lower() == "sqlite" and (name := rest.removeprefix("//")) else None


def _connect_valkey(url: str, description: str, password: str | None) -> tuple[Store, _IsStarting]:
    import valkey  # it takes a while, and most servers do not need it

    from warmturn_server.sessions.store.valkey import ValkeyStore

    def is_starting(error: StoreError) -> bool:
        is_away = isinstance(error.cause, valkey.ConnectionError | valkey.TimeoutError | valkey.ReadOnlyError)
        return is_away and not isinstance(error.cause, valkey.AuthenticationError)

    return ValkeyStore(url, description, password), is_starting


def _connect_postgres(url: str, description: str, password: str | None) -> tuple[Store, _IsStarting]:
    import psycopg  # it takes a while, and most servers do not need it

    from warmturn_server.sessions.store.postgres import PostgresStore

    def is_starting(error: StoreError) -> bool:
        return isinstance(error.__cause__, psycopg.OperationalError) and not _POSTGRES_REFUSALS.search(str(error.cause))

    try:
        return PostgresStore(url, description, password), is_starting
    except psycopg.ProgrammingError:
        raise ValueError from None


def _wait_for(store: Store, is_starting: _IsStarting, seconds: float, allows_data_loss: bool, migrates: bool) -> Store:
    deadline = time.monotonic() + seconds
    while True:
        try:
            if (risk := store.data_loss_risk()) and not allows_data_loss:
                store.close()
                raise StartupError(f"the store at {store.description} could lose finished turns, {risk}. {_OR_ALLOW}")
            if migrates or not store.is_outdated():
                store.prepare()
                store.expire(0)  # a write that changes nothing, and checks the format
        except StoreError as error:
            if not is_starting(error) or time.monotonic() > deadline:
                store.close()
                hint = " Give the primary's address." if re.search("read.only", str(error.cause)) else ""
                raise StartupError(f"cannot use the store at {store.description}: {error.cause}{hint}") from error
            log.info("waiting for the store at %s", store.description)
            time.sleep(1)
        else:
            if risk:
                log.warning("the store at %s could lose finished turns, %s", store.description, risk)
            return store


def _open_default(data_dir: Path, allows_data_loss: bool) -> Store:
    """Opens the data directory's store. If there can be none, `allows_data_loss` keeps sessions in memory."""
    path = data_dir / _DEFAULT_FILE
    try:
        return _open_sqlite(path)
    except StartupError as error:
        if not isinstance(error.__cause__, OSError) or os.path.lexists(path):
            raise
        if not allows_data_loss:
            raise StartupError(
                f"{error}. Set --data-dir or --store to a place that can be written. {_OR_ALLOW}"
            ) from error
        log.warning("%s. Sessions are kept in memory, and will be lost when the server stops", error)
        return SqliteStore(None)


def _open_sqlite(path: Path) -> Store:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return SqliteStore(path)
    except (OSError, sqlite3.Error, StartupError, StoreError) as error:
        raise StartupError(f"cannot use the store at {path}: {error}") from error

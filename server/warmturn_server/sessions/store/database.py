"""Opens the SQLite file, runs its transactions, and tells which of the processes that share it are alive."""

import logging
import os
import shutil
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from warmturn_server.errors import StartupError
from warmturn_server.sessions.store.interface import (
    FORMAT_VERSION,
    TIMEOUT_SECONDS,
    StoreError,
    full,
    newer_format,
    unavailable,
)

log = logging.getLogger(__name__)

_APPLICATION_ID = int.from_bytes(b"wmtn")
# Deleting writes to the log before it frees anything, so a file of this size keeps room for that on a full disk.
_RESERVE_BYTES = 16 << 20
_PAGE_BYTES = 4096
_WAL_RESET_FIXED_IN = (3, 51, 3)
_HOLDER_MARK = "x"  # the holders of releases that know only format 1 are all hex digits


class Database:
    """A SQLite file, for one writing thread and any number that read. With no path it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self.holder = _HOLDER_MARK + uuid.uuid4().hex[1:]
        self._reserve = path and path.with_name(f"{path.name}-reserve")
        self._reserve_size = 0
        self._files: dict[Path, os.stat_result] = {}
        self._holders = path and path.with_name(f"{path.name}-holders")
        self._lock = self._holders and FileLock(self._holders / self.holder, thread_local=False)
        if path:
            with suppress(FileExistsError):  # conversations are private
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._connection = self._reader = _connect(path)
        self._read_lock = self._write_lock = threading.RLock()
        try:
            with self._announcing():
                self._prepare()
                if path:
                    real = path.resolve()  # SQLite puts its log beside the file that a link points to
                    self._files = {file: file.stat() for file in (real, real.with_name(f"{real.name}-wal"))}
                    self._reserve_size = min(_RESERVE_BYTES, shutil.disk_usage(path.parent).total // 4)
                    self._fill_reserve()
                    # The reserve must have room for what the log holds and the file does not yet.
                    if pages := self._reserve_size // 4 // _PAGE_BYTES:
                        self._connection.execute(f"PRAGMA wal_autocheckpoint = {pages}")
                    # So that no read waits for another tenant's commit to reach the disk.
                    self._reader, self._read_lock = _connect(path), threading.RLock()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Runs a read transaction."""
        with self._read_lock, self._transaction(self._reader, "BEGIN"):
            yield self._reader

    @contextmanager
    def writing(self, *, durably: bool) -> Iterator[sqlite3.Connection]:
        """Runs a write transaction. `durably` makes its commit wait for the disk."""
        synchronous = f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}"
        with self._write_lock, self._transaction(self._connection, synchronous, "BEGIN IMMEDIATE"):
            yield self._connection
        self._check_files()

    def shut_out_older_releases(self) -> None:
        """Moves the store to format 2, within a write transaction.

        They check the format only as they start, but every change that they make begins with a lease.
        """
        if self._connection.execute("PRAGMA user_version").fetchone()[0] < FORMAT_VERSION:
            self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._connection.execute(
                f"""CREATE TRIGGER older_release BEFORE INSERT ON leases WHEN new.holder NOT LIKE '{_HOLDER_MARK}%'
                BEGIN SELECT RAISE(ABORT, 'it has format 2, and this release reads format 1: upgrade warmturn'); END"""
            )

    def require_room(self, size: int) -> None:
        """Raises if storing `size` more bytes would take the room that is kept for deleting."""
        if not self._reserve_size:  # the store is in memory, or its file system reports no size
            return
        held, spare = self._reserve_state()
        if held < self._reserve_size < spare:
            self._fill_reserve()
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        # The bytes go to the log and then to the file, with indexes and half-empty pages.
        if self._connection.execute(query).fetchone()[0] + max(0, spare) < 2 * size + (32 << 10):
            raise full("its disk has only the room that is kept for deleting")

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Frees the room that is kept for deleting, and takes it back before another program can."""
        with self._write_lock:
            if self._reserve:
                with suppress(OSError):
                    self._reserve.unlink()
            try:
                self.empty_log()
                yield
            finally:
                with suppress(StoreError):
                    self.empty_log()
                self._fill_reserve()

    def empty_log(self) -> bool:
        """Truncates the write-ahead log, which still holds deleted text. Returns False if a reader prevents it."""
        with self._write_lock, self._read_lock:
            try:
                with self._transaction(self._connection, "PRAGMA busy_timeout = 0"):
                    return not self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                self._connection.execute(f"PRAGMA busy_timeout = {TIMEOUT_SECONDS * 1000}")

    def is_alive(self, holder: str) -> bool:
        """Returns whether a lease holder's process is running. The system drops its file lock however it ends."""
        if holder == self.holder or not self._holders:
            return True
        try:
            with FileLock(self._holders / holder, blocking=False):
                (self._holders / holder).unlink(missing_ok=True)
        except (Timeout, OSError):
            return True
        return False

    def close(self) -> None:
        """Closes the connections, and gives up this process's lock."""
        self._reader.close()
        self._connection.close()
        if self._lock and self._lock.is_locked:
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
            self._lock.release()

    @contextmanager
    def _announcing(self) -> Iterator[None]:
        """Lets one process at a time set the file up, removes the locks of dead ones, and takes its own."""
        if not (self._holders and self._lock):
            yield
            return
        self._check_format()
        self._holders.mkdir(exist_ok=True)
        with FileLock(self._holders / "start.lock"):
            yield
            others = [path for path in self._holders.glob("?" * len(self.holder)) if self.is_alive(path.name)]
            if others and sqlite3.sqlite_version_info < _WAL_RESET_FIXED_IN:
                log.warning(
                    "another server has this store open, and SQLite %s may have the WAL-reset bug, which in rare cases "
                    "corrupts a file that several processes write: use SQLite 3.51.3 or later, or another store",
                    sqlite3.sqlite_version,
                )
            self._lock.acquire()

    def _check_format(self) -> bool:
        """Refuses a file of another program or format, and returns whether the file is new."""
        query = "SELECT *, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, num_tables = self._connection.execute(query).fetchone()
        if num_tables and application != _APPLICATION_ID:
            raise StartupError("it is another program's database")
        if num_tables and not 1 <= version <= FORMAT_VERSION:
            raise StartupError(newer_format(version))
        return not num_tables

    def _prepare(self) -> None:
        is_new = self._check_format()
        for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON", "fullfsync = ON"):
            self._connection.execute(f"PRAGMA {pragma}")
        if is_new:
            schema = Path(__file__).with_name("schema.sql").read_text()
            marks = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = 1;"
            self._connection.executescript(f"BEGIN; {schema} {marks} COMMIT;")
        for table, script in (("sizes", "sizes.sql"), ("labels", "listings.sql")):
            if not self._connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
                if not is_new:
                    log.info("migrating the session store: adding its %s", table)
                additions = Path(__file__).with_name(script).read_text()
                self._connection.executescript(f"BEGIN IMMEDIATE; {additions} COMMIT;")

    def _reserve_state(self) -> tuple[int, int]:
        """Returns the reserve's present size, and the free bytes beyond a whole one, which may be negative."""
        assert self._reserve
        try:
            held = self._reserve.stat().st_size if self._reserve.exists() else 0
            return held, shutil.disk_usage(self._reserve.parent).free + held - self._reserve_size
        except OSError as error:
            raise unavailable(error.strerror) from error

    def _fill_reserve(self) -> None:
        if self._reserve:
            with suppress(OSError, StoreError), self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, self._reserve_size + min(0, self._reserve_state()[1]))

    def _check_files(self) -> None:
        """SQLite goes on writing to a file that has been removed, and all of that would be gone at a restart."""
        for path, opened in self._files.items():
            with suppress(OSError):
                if os.path.samestat(path.stat(), opened):
                    continue
            raise unavailable("its file was removed or replaced, and the server needs a restart")

    @contextmanager
    def _transaction(self, connection: sqlite3.Connection, *opening: str) -> Iterator[None]:
        self._check_files()
        try:
            with connection:
                for statement in opening:
                    connection.execute(statement)
                yield
        except sqlite3.DatabaseError as error:
            is_full = getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
            raise (full if is_full else unavailable)(error) from error


def _connect(path: Path | None) -> sqlite3.Connection:
    name = path.absolute() if path else ":memory:"
    return sqlite3.connect(name, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)

"""Opens the SQLite file, runs its transactions, and tells which of the processes that share it are alive."""

import fcntl
import logging
import os
import shutil
import sqlite3
import threading
import time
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
    unavailable,
    wrong_format,
)

log = logging.getLogger(__name__)

_APPLICATION_ID = int.from_bytes(b"wmtn")
# Deleting writes to the log before it frees anything, so a file of this size keeps room for that on a full disk.
_RESERVE_BYTES = 16 << 20
_PAGE_BYTES = 4096
_POLL_SECONDS = 0.001
# The scripts that add to the first format's tables. A store may have those of format 2 before it has that number.
_ADDITIONS = {
    "sizes": "sizes.sql",
    "labels": "listings.sql",
    "detached_by_tenant": "detached_sizes.sql",
    "images": "images.sql",
}


class Database:
    """A SQLite file, for one writing thread and any number that read. With no path it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self.holder = uuid.uuid4().hex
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
        self._write_lock_file: int | None = None
        try:
            with self._announcing(), self._as_only_writer():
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
        with self._as_only_writer(), self._transaction(self._connection, synchronous, "BEGIN IMMEDIATE"):
            yield self._connection
        self._check_files()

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
        with self._as_only_writer(), self._read_lock:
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
        self._connection.close()  # it checkpoints only as the file's last connection
        if self._write_lock_file is not None:
            os.close(self._write_lock_file)
            self._write_lock_file = None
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
        self._write_lock_file = os.open(self._holders / "write.lock", os.O_CREAT | os.O_RDWR, 0o600)
        with FileLock(self._holders / "start.lock"):
            others = [path for path in self._holders.glob("?" * len(self.holder)) if self.is_alive(path.name)]
            if others and 0 < self._check_format() < FORMAT_VERSION:
                raise StartupError("a server of an older release has it open: stop that one, and start this again")
            yield
            self._lock.acquire()

    @contextmanager
    def _as_only_writer(self) -> Iterator[None]:
        """Keeps the writes and checkpoints of all threads and servers apart.

        SQLite lets one connection checkpoint while another writes, which before 3.51.3 can corrupt the file.
        """
        with self._write_lock:
            if (file := self._write_lock_file) is None:
                yield
                return
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not _try_lock(file):
                if time.monotonic() > deadline:
                    raise unavailable("database is locked")
                time.sleep(_POLL_SECONDS)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    def _check_format(self) -> int:
        """Refuses a file of another program or a later format. Returns its format, or 0 if it is new."""
        query = "SELECT *, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, num_tables = self._connection.execute(query).fetchone()
        if num_tables and (application != _APPLICATION_ID or version < 1):
            raise StartupError("it is another program's database")
        if num_tables and version > FORMAT_VERSION:
            raise StartupError(wrong_format(version))
        return version if num_tables else 0

    def _prepare(self) -> None:
        """Sets the connection up, and creates or migrates the tables in one transaction."""
        version = self._check_format()
        for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON", "fullfsync = ON"):
            self._connection.execute(f"PRAGMA {pragma}")
        if version == FORMAT_VERSION:
            return
        if version:
            log.info("migrating the session store from format %d to %d", version, FORMAT_VERSION)
        present = {name for (name,) in self._connection.execute("SELECT name FROM sqlite_master")}
        files = [file for name, file in {"sessions": "schema.sql", **_ADDITIONS}.items() if name not in present]
        scripts = "".join(Path(__file__).with_name(file).read_text() for file in files)
        marks = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
        self._connection.executescript(f"BEGIN IMMEDIATE; {scripts} {marks} COMMIT;")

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


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _connect(path: Path | None) -> sqlite3.Connection:
    name = path.absolute() if path else ":memory:"
    return sqlite3.connect(name, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)

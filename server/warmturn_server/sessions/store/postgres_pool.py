"""Connects to PostgreSQL, and runs transactions that leave no state on a connection, as a transaction pooler needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from warmturn_server.sessions.store.interface import FORMAT_VERSION, TIMEOUT_SECONDS, full, unavailable, wrong_format

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SILENT = "it does not answer"
_DEFAULTS = {"application_name": "warmturn", "connect_timeout": TIMEOUT_SECONDS, "target_session_attrs": "read-write"}
# The timeout frees the locks of a replica that froze. Plans are made anew each time, and must not wait for a compiler.
_SETTINGS = f"""SET LOCAL search_path = warmturn; SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s';
    SET LOCAL lock_timeout = '{TIMEOUT_SECONDS}s'"""
# Any other value waits for the disk already, and may ask more of a standby than "on" does.
_DURABLY = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
_MIGRATION_SECONDS = 600
_MIGRATIONS = {0: "postgres.sql", 2: "postgres_format_3.sql"}  # by the format that each starts from


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up on a server that does not answer. No timeout on the server's side covers one that is frozen."""

    timeout_seconds = TIMEOUT_SECONDS

    def wait(self, gen: PQGen[Result], interval: float = 0.1, timeout: float | None = None) -> Result:
        try:
            return super().wait(gen, interval, timeout or self.timeout_seconds)
        except psycopg.errors._WaitTimeout:
            # It is not cancelled, since that would release a commit that a synchronous standby does not have yet.
            self.pgconn.finish()
            raise psycopg.OperationalError(_SILENT) from None


class Pool:
    """Connections to the primary. With several hosts in the URL, it finds the new one after a failover."""

    def __init__(self, url: str, password: str | None, max_size: int) -> None:
        logging.getLogger("psycopg").setLevel(logging.ERROR)  # calls report their own failures
        given = {**_DEFAULTS, **({"password": password} if password else {}), **conninfo_to_dict(url)}
        # Without an encoding, a database in SQL_ASCII would give its text as bytes.
        fixed = {"autocommit": True, "prepare_threshold": None, "client_encoding": "UTF8"}
        self._options: dict[str, Any] = {**given, **fixed}
        # An attempt to connect is soon given up, or its growing pauses would outlast the outage.
        self._pool = ConnectionPool(
            connection_class=Connection,
            kwargs=self._options,
            min_size=0,
            max_size=max_size,
            timeout=TIMEOUT_SECONDS,
            reconnect_timeout=1,
            open=True,
        )

    def has_fsync(self) -> bool:
        """Returns whether the server writes its commits through to the disk."""
        with _as_store_errors(), Connection.connect(**self._options) as sql:
            return sql.execute("SHOW fsync").fetchone() == ("on",)

    def is_outdated(self) -> bool:
        """Returns whether the tables are of an older format."""
        with _as_store_errors(), Connection.connect(**self._options) as sql:
            return 0 < _format_of(sql) < FORMAT_VERSION

    def prepare(self) -> None:
        """Creates or migrates the tables, in one transaction."""
        with _as_store_errors(), Connection.connect(**self._options) as sql, sql.transaction():
            sql.timeout_seconds = _MIGRATION_SECONDS
            sql.execute("SELECT pg_advisory_xact_lock(hashtextextended('warmturn', 0))")
            ((has_schema,),) = sql.execute("SELECT to_regnamespace('warmturn')")
            if not has_schema:  # a role may own the schema, and have no right to create one
                sql.execute("CREATE SCHEMA warmturn")
            sql.execute("SET LOCAL search_path = warmturn")
            if 0 < (version := _format_of(sql)) < FORMAT_VERSION:
                log.info("migrating the session store from format %d to %d", version, FORMAT_VERSION)
                sql.execute("LOCK TABLE format")  # every transaction of another replica begins by reading it
            for file in (file for start, file in _MIGRATIONS.items() if start >= version):
                sql.execute(Path(__file__).with_name(file).read_bytes())

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Runs a read transaction on one snapshot."""
        with self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as sql:
            yield sql

    @contextmanager
    def writing(self, *, durably: bool) -> Iterator[Connection]:
        """Runs a write transaction. `durably` makes its commit wait for the disk, and for a synchronous standby."""
        waiting = _DURABLY if durably else "SET LOCAL synchronous_commit = off"
        with self._transaction(f"BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; {waiting}") as sql:
            yield sql

    def close(self) -> None:
        """Closes the connections."""
        self._pool.close(1)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with _as_store_errors():
            sql = self._begin(begin)
            try:
                yield sql
                sql.commit()
            finally:
                self._pool.putconn(sql)  # which rolls back what is left

    def _begin(self, begin: str) -> Connection:
        num_left = self._pool.max_size + 1
        while True:
            sql = self._pool.getconn()
            try:
                results = sql.execute(f"{begin}; {_SETTINGS}; SELECT version FROM format".encode())
                # Checked each time, because a newer replica may upgrade the store under this one.
                if (version := results.set_result(-1).fetchall()[0][0]) != FORMAT_VERSION:
                    raise unavailable(wrong_format(version))
                return sql
            except BaseException as error:
                # An idle connection from before a restart fails at once, and nothing has been done on it.
                is_stale = sql.closed and isinstance(error, psycopg.OperationalError) and error.args != (_SILENT,)
                sql.close()  # after a failover it may lead to a standby
                self._pool.putconn(sql)
                if not (is_stale and (num_left := num_left - 1)):
                    raise


def _format_of(sql: Connection) -> int:
    """Returns the format of the tables, or 0 if there are none."""
    ((has_tables,),) = sql.execute("SELECT to_regclass('warmturn.format')")
    return int(sql.execute("SELECT version FROM warmturn.format").fetchall()[0][0]) if has_tables else 0


@contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.errors.DiskFull as error:
        raise full(error.diag.message_primary) from error
    except psycopg.DatabaseError as error:
        # The rest of the server's message may quote a row.
        raise unavailable(error.diag.message_primary or " ".join(str(error).split())) from error

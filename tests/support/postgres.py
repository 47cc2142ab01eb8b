"""A real PostgreSQL server on loopback, its standby, and PgBouncer in front of it."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.programs import eventually, free_port, program

# Neither program runs as root.
AS_USER = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}


def own_folder():
    folder = Path(tempfile.mkdtemp(prefix="postgres-"))
    if AS_USER:
        shutil.chown(folder, AS_USER["user"])
    return folder


def answers(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
    return False


class Postgres:
    """With a `primary`, it is that one's standby."""

    def __init__(self, primary=None):
        self._bin, self.port, self.folder = program("postgres").resolve().parent, free_port(), own_folder()
        if primary:
            self.run("pg_basebackup", "-d", primary.url(), "-D", self.folder, "-R", "--checkpoint=fast", "--no-sync")
        else:
            self.run(
                "initdb", "-D", self.folder, "-U", "test", "--auth=trust", "--no-sync", "--no-locale", "-E", "UTF8"
            )

    def url(self, database="postgres"):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def run(self, name, *arguments):
        subprocess.run([self._bin / name, *arguments], check=True, stdout=subprocess.DEVNULL, **AS_USER)

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as sql:
            return cursor.fetchall() if (cursor := sql.execute(statement)).description else None

    def new_database(self):
        self.execute(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')}")
        return self.url(name)

    def start(self):
        place = ["-D", self.folder, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen([self._bin / "postgres", *place], stderr=subprocess.DEVNULL, **AS_USER)
        eventually(lambda: self.process.poll() is not None or answers(self.url()))
        assert self.process.poll() is None
        return self

    def send_to_all(self, number):
        for process in [parent := psutil.Process(self.process.pid), *parent.children()]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        """As in a crash: no checkpoint is written."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)


@contextmanager
def pgbouncer(url):
    """Gives the URL of a transaction pooler that shares two connections, and takes no prepared statements."""
    given, port, folder = psycopg.conninfo.conninfo_to_dict(url), free_port(), own_folder()
    (folder / "config").write_text(
        f"[databases]\npooled = host=127.0.0.1 port={given['port']} dbname={given['dbname']} user=test\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
    )
    with subprocess.Popen([program("pgbouncer").resolve(), "-q", folder / "config"], **AS_USER) as process:
        try:
            eventually(lambda: answers(f"postgresql://test@127.0.0.1:{port}/pooled"))
            yield f"postgresql://test@127.0.0.1:{port}/pooled"
        finally:
            process.kill()
            shutil.rmtree(folder)

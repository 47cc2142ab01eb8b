"""A real server process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import warmturn

SERVER = [sys.executable, "-m", "warmturn_server"]
HTTP = "--http-listen", "127.0.0.1:0"
# Channel options under which a client that stops reading soon blocks the server's writes.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def run_server_command(*arguments, env=None):
    """For commands that end by themselves."""
    command = [*SERVER, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=300)


class Server:
    """Compiled models are shared through `data_dir`. Sessions and caches are its own, unless `options` say where."""

    def __init__(self, model, data_dir, *options, env=None, command=SERVER):
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name, "log")
        self._last_log = None
        self.client = None
        defaults = {
            "--data-dir": data_dir,
            "--listen": "127.0.0.1:0",
            "--store": "sqlite:sessions.db",
            "--kv-dir": "kv",
        }
        arguments = ["serve", "--model", model, *options]
        for option, value in defaults.items():
            if option not in options:
                arguments += [option, value]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env={"WARMTURN_DEVICE": "cpu", **os.environ, **(env or {})},
                cwd=self._folder.name,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log_path.read_text() if self._last_log is None else self._last_log

    def wait_until_listening(self):
        deadline = time.monotonic() + 300
        while not (match := re.search(r"listening on ([^\s\"]+)[\n\"]", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.02)
        self.address = match[1]
        self.base_url = (found := re.search(r"API is at ([^\s\"]+)", self.log)) and found[1]
        self.client = warmturn.Client(self.address, timeout=300, retry_seconds=0)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self._last_log is not None:
            return
        if self.client:
            self.client.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._last_log = self.log
            self._folder.cleanup()

    def __enter__(self):
        return self.wait_until_listening()

    def __exit__(self, *_):
        self.stop()

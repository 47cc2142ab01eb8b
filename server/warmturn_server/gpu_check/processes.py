"""Runs each step that touches the GPU in a process of its own, since one CUDA fault ruins a whole process."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmturn_server.gpu_check.report import CheckFailedError

_LONGEST_SECONDS = 900


def run_module(module: str, *arguments: object) -> str:
    """Runs `python -m module`, and returns what it printed."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_LONGEST_SECONDS, check=False
    )
    if result.returncode:
        errors = "" if "MISMATCH" in result.stdout else result.stderr
        raise CheckFailedError(f"exit status {result.returncode}\n{errors}{result.stdout}")
    return result.stdout


@contextmanager
def serving(*options: object) -> Iterator[str]:
    """Runs a server with sessions of its own, and yields its address. An error gets the end of its log as a note."""
    with tempfile.TemporaryDirectory() as folder:
        own = "--listen", "127.0.0.1:0", "--store", f"sqlite:{folder}/sessions.db", "--kv-dir", f"{folder}/kv"
        command, log = (
            [sys.executable, "-P", "-m", "warmturn_server", "serve", *own, *map(str, options)],
            Path(folder, "log"),
        )
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
            try:
                deadline = time.monotonic() + _LONGEST_SECONDS
                while not (found := re.search(r"listening on (\S+)\n", log.read_text())):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise CheckFailedError(f"the server did not start:\n{log.read_text()}")
                    time.sleep(0.05)
                yield found[1]
            except Exception as error:
                error.add_note(log.read_text()[-1500:])
                raise
            finally:
                server.kill()

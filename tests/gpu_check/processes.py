"""Runs each step that touches the GPU in a process of its own, since one CUDA fault ruins a whole process."""

import subprocess
import sys
from contextlib import contextmanager

from tests.gpu_check.report import CheckFailedError
from tests.support.server import Server

_LONGEST_SECONDS = 180


def run_module(module, *arguments):
    """Runs `python -m module`, and returns what it printed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_LONGEST_SECONDS)
    if result.returncode:
        errors = "" if "MISMATCH" in result.stdout else result.stderr
        raise CheckFailedError(f"exit status {result.returncode}\n{errors}{result.stdout}")
    return result.stdout


@contextmanager
def serving(model, data_dir, *options):
    """Runs a server. An error in the block gets the end of the server's log as a note."""
    with Server(model, data_dir, "--skip-device-check", *options) as server:
        try:
            yield server
        except Exception as error:
            error.add_note(server.log[-1500:])
            raise

"""Other people's programs, which `make test-integration` finds or installs, and ports for them."""

import os
import random
import socket
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
MISSING_PROGRAM = "needs the program "


def program(name):
    """Returns a program's path. Without it the test is skipped, unless pytest was given --require-programs."""
    import pytest

    path = ROOT / "build/tools/bin" / name
    if not path.exists():
        pytest.skip(f"{MISSING_PROGRAM}{name}")
    return path


def free_port():
    """Below the range of outgoing connections, so that it is still free after a restart."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16
    while True:
        port = 16_000 + 1000 * worker + random.SystemRandom().randrange(1000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _given:
                _given.add(port)
                return port


_given = set()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result

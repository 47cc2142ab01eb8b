"""`make run`: starts a server, opens the chat, and stops the server afterwards."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import warmturn
from warmturn import cli

_DEFAULT_PORT = 50051
_SAMPLE_PROMPT = "In one sentence, why is the sky blue?"


def main() -> int:
    address = os.environ.get("WARMTURN_LISTEN") or f"127.0.0.1:{_free_port()}"
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # In a session of its own, so that Ctrl-C in the chat stops the reply and not the server.
    server = subprocess.Popen(
        [sys.executable, "-m", "warmturn_server", "serve", "--listen", address],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        while not _answers(address):
            if server.poll() is not None:
                return server.returncode or 1
            time.sleep(0.2)
        if sys.stdin.isatty() and sys.stdout.isatty():
            cli.app(["chat", "--address", address], prog_name="warmturn")
        else:
            cli.app(["generate", "--address", address, "--max-tokens", "100", _SAMPLE_PROMPT], prog_name="warmturn")
        return 0
    except KeyboardInterrupt:
        return 130
    finally:
        server.terminate()
        server.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        with contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", _DEFAULT_PORT))
        if not probe.getsockname()[1]:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _answers(address: str) -> bool:
    try:
        with warmturn.Client(address, timeout=2) as client:
            client.get_model()
    except (warmturn.UnavailableError, warmturn.DeadlineExceededError):
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())

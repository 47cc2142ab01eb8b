"""`make run`: starts a server, opens the chat, and stops the server afterwards."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import warmturn
from warmturn import cli
from warmturn._command import unwind_on_signals
from warmturn_server.errors import StartupError
from warmturn_server.frontend.address import Address

_DEFAULT_PORT, _DEFAULT_HTTP_PORT = 50051, 8000
# The size of `serve`'s default, but it also calls tools, and has four times the context.
_MODEL = "ibm-granite/granite-4.0-350m"
_SAMPLE_PROMPT = "In one sentence, why is the sky blue?"


def main() -> int:
    """Opens a chat on a terminal, or else prints one reply. Returns the exit status."""
    try:
        address = _free_address("listen", _DEFAULT_PORT)
        http_address = _free_address("http-listen", _DEFAULT_HTTP_PORT)
    except StartupError as error:
        sys.exit(f"error: {error}")
    unwind_on_signals()
    # In a session of its own, so that Ctrl-C in the chat stops the reply and not the server.
    server = subprocess.Popen(
        [sys.executable, "-m", "warmturn_server", "serve", "--listen", address, "--http-listen", http_address],
        env={**os.environ, "WARMTURN_MODEL": os.environ.get("WARMTURN_MODEL") or _MODEL},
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
            with _alone_in_the_foreground():
                cli.app(["chat", "--address", address], prog_name="warmturn")
        else:
            cli.app(["generate", "--address", address, "--max-tokens", "100", _SAMPLE_PROMPT], prog_name="warmturn")
        return 0
    except KeyboardInterrupt:
        return 130
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def _alone_in_the_foreground() -> Iterator[None]:
    """Keeps Ctrl-C from reaching make, which would remember it and fail once the chat ends."""
    terminal, group = sys.stdin.fileno(), os.getpgrp()
    for number in (signal.SIGTTOU, signal.SIGTSTP):  # the shell could not resume a group that it does not know
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # not this process's controlling terminal, so no Ctrl-C comes from it
        if os.tcgetpgrp(terminal) == group:
            os.setpgid(0, 0)
            os.tcsetpgrp(terminal, os.getpid())
    try:
        yield
    finally:
        if os.getpgrp() != group:
            with contextlib.suppress(OSError):  # the terminal has hung up
                os.tcsetpgrp(terminal, group)


def _free_address(option: str, port: int) -> str:
    """Returns an address that nothing listens on, so that the chat cannot open on someone else's server."""
    if chosen := os.environ.get("WARMTURN_" + option.upper().replace("-", "_")):
        # The server checks whether it may listen there.
        return str(Address.parse(chosen, allow_unauthenticated=True, flag=f"--{option}").require_free())
    try:
        return str(Address("127.0.0.1", port).require_free())
    except StartupError:
        return str(Address("127.0.0.1", 0).require_free())


def _answers(address: str) -> bool:
    try:
        with warmturn.Client(address, timeout=2, retry_seconds=0) as client:
            client.get_model()
    except (warmturn.UnavailableError, warmturn.DeadlineExceededError):
        return False
    except warmturn.UnauthenticatedError:
        pass
    return True


if __name__ == "__main__":
    sys.exit(main())

"""The `warmturn-server` command. Every install has it, so it first checks that the server's extras are there."""

import logging
import signal
import sys
from typing import NoReturn

from warmturn_server.errors import StartupError
from warmturn_server.runtime.installation import INSTALL_HINT, require_one_runtime


def _fail(message: str) -> NoReturn:
    """Exits with an error, which goes through the log if that is in JSON."""
    if not any(getattr(handler.formatter, "is_structured", False) for handler in logging.root.handlers):
        sys.exit(f"error: {message}")
    logging.getLogger("warmturn_server").error("%s", message)
    sys.exit(1)


def main() -> None:
    """Runs the command line, and prints a `StartupError` without a traceback."""
    # Until the server listens and takes this over, unwinding removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        require_one_runtime()
        try:
            from warmturn_server.cli.commands import app
        except ModuleNotFoundError as error:
            raise StartupError(f"the server needs {error.name}, which is not installed: {INSTALL_HINT}") from error
        app(prog_name="warmturn-server")
    except StartupError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

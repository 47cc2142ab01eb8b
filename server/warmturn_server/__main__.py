"""The `warmturn-server` command. Every install has it, so it first checks that the server's extras are there."""

import signal
import sys

from warmturn_server.errors import StartupError
from warmturn_server.runtime.installation import INSTALL_HINT, require_one_runtime


def main() -> None:
    # Until the server listens and takes this over, unwinding removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        require_one_runtime()
        try:
            from warmturn_server.cli import app
        except ModuleNotFoundError as error:
            raise StartupError(f"the server needs {error.name}, which is not installed: {INSTALL_HINT}") from error
        app(prog_name="warmturn-server")
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

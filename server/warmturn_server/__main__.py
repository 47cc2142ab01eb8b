"""The `warmturn-server` command. Every install has it, so it first checks that the server's extras are there."""

import sys

from warmturn_server.errors import StartupError
from warmturn_server.runtime.installation import INSTALL_HINT, require_one_runtime


def main() -> None:
    try:
        require_one_runtime()
        try:
            from warmturn_server.cli import app
        except ModuleNotFoundError as error:
            raise StartupError(f"the server needs {error.name}, which is not installed: {INSTALL_HINT}") from error
        app(prog_name="warmturn-server")
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

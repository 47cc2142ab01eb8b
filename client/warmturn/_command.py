"""What the commands of `warmturn` share: connecting, and failing."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from warmturn import errors, terminal
from warmturn.client import Client

Address = Annotated[str, typer.Option(envvar="WARMTURN_ADDRESS", help="The server's HOST:PORT.")]


def new_app(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def unwind_on_signals() -> None:
    """Lets cleanups run when the terminal closes, or the process is told to end."""
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))


@contextmanager
def connect(context: typer.Context) -> Iterator[Client]:
    """By the command's options."""
    address = context.params["address"]
    unwind_on_signals()
    try:
        with Client(address) as client:
            yield client
    except errors.WarmturnError as error:
        if type(error) is errors.UnavailableError:
            hint = "start one with `warmturn-server serve`, or set --address"
            fail(f"there is no server at {address}, or it went away: {hint}\n({error})")
        fail(str(error))
    except UnicodeDecodeError as error:
        fail(f"standard input is not UTF-8 text: {error}")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has all that it wants
            raise typer.Exit(141) from None
        fail(f"cannot write the reply: {error.strerror}")


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {terminal.harmless(message)}", err=True)
    raise typer.Exit(1)

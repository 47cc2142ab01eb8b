"""What the commands share: parsing options, connecting, and failing."""

import copy
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup, TyperOption

from warmturn import errors, terminal
from warmturn.client import Client
from warmturn.types import Tls

Address = Annotated[str, typer.Option(envvar="WARMTURN_ADDRESS", help="The server's HOST:PORT.")]


class _Commands(TyperGroup):
    """Refuses an option that is given two values, where Click would silently keep the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not isinstance(command, TyperGroup):
            own = command.context_class(command, parent=ctx, info_name=name)
            parser = command.make_parser(own)
            single = [copy.copy(p) for p in command.params if isinstance(p, TyperOption) and not p.multiple]
            for option in single:
                option.multiple = True
                option.add_to_parser(parser, own)
            given = parser.parse_args(list(rest))[0]
            for option in single:
                if isinstance(values := given.get(option.name or ""), list) and len(set(values)) > 1:
                    own.fail(f"{option.opts[0]} is given more than once, and takes one value")
        return name, command, rest


def new_app(help_text: str) -> typer.Typer:
    """Returns a group of commands."""
    return typer.Typer(
        cls=_Commands,
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def unwind_on_signals() -> None:
    """Lets cleanups run when the terminal closes, or the process is told to end."""
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))


@contextmanager
def connect(address: str) -> Iterator[Client]:
    unwind_on_signals()
    try:
        with Client(address, **credentials()) as client:
            yield client
    except errors.WarmturnError as error:
        if type(error) is errors.UnavailableError:
            hint = "start one with `warmturn-server serve`, or set --address, or WARMTURN_CA if it has TLS"
            fail(f"there is no server at {address}, or it went away: {hint}\n({error})")
        fail(f"{error}: set WARMTURN_API_KEY" if isinstance(error, errors.UnauthenticatedError) else str(error))
    except UnicodeDecodeError as error:
        fail(f"standard input is not UTF-8 text: {error}")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has all that it wants
            raise typer.Exit(141) from None
        fail(f"cannot write the reply: {error.strerror}")


def credentials() -> dict[str, Any]:
    """From variables, which keeps the key out of process lists."""
    return {"api_key": os.environ.get("WARMTURN_API_KEY"), "tls": _tls()}


def _tls() -> Tls | bool:
    names = ("CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")
    values = [os.environ.get(f"WARMTURN_{name}") or None for name in names]
    return any(values) and Tls(None if values[0] == "public" else values[0], *values[1:])


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {terminal.harmless(message)}", err=True)
    raise typer.Exit(1)

"""The `migrate` command, which copies sessions between stores."""

import logging
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from warmturn_server.cli.options import option
from warmturn_server.errors import StartupError
from warmturn_server.sessions import migration
from warmturn_server.sessions.migration import Result
from warmturn_server.sessions.store.interface import SessionKey, StoreError
from warmturn_server.sessions.store.opening import open_store, sqlite_path

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10

AllowDataLossOption = Annotated[bool, option("allow-data-loss", "Use a store that could lose finished turns.")]


def migrate(
    source_url: Annotated[
        str, option("from", "The store to copy, as for --store. It keeps its sessions.", metavar="URL")
    ],
    target_url: Annotated[str, option("to", "The store to copy into.", metavar="URL")],
    from_password: Annotated[str | None, option("from-password", "Prefer the variable.", metavar="TEXT")] = None,
    to_password: Annotated[str | None, option("to-password", "Prefer the variable.", metavar="TEXT")] = None,
    allow_data_loss: AllowDataLossOption = False,
) -> None:
    """Copies all sessions to another store. Stop the servers first. It can be run again after a crash."""
    if not (source_url and target_url):
        raise StartupError("--from and --to must each name a store")
    if (path := sqlite_path(source_url)) and not path.is_file():
        raise StartupError(f"--from names {path}, which is not a file")
    reported_at = time.monotonic()

    def report(key: SessionKey, result: Result) -> None:
        nonlocal reported_at
        if result is Result.CONFLICT:
            log.error("the target has another session %s of tenant %s, which is left as it is", key.id, key.tenant)
        elif time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            log.info("at session %s of tenant %s", key.id, key.tenant)

    with (
        closing(open_store(source_url, Path(), password=from_password, flag="--from", allows_data_loss=True)) as source,
        closing(
            open_store(target_url, Path(), password=to_password, flag="--to", allows_data_loss=allow_data_loss)
        ) as target,
    ):
        try:
            counts = migration.migrate(source, target, report)
        except StoreError as error:
            raise StartupError(f"a store failed ({error.cause}): run this again to go on") from error
    typer.echo(f"Copied {counts[Result.COPIED]} sessions, and {counts[Result.ALREADY_THERE]} were there already.")
    if counts[Result.CONFLICT]:
        raise StartupError(
            f"{counts[Result.CONFLICT]} sessions were not copied, since the target has others of their ids"
        )

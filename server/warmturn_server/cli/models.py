"""The `models` commands, which show and free the compile cache."""

import shutil
import time
from datetime import datetime
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from warmturn._command import new_app
from warmturn_server.cli.options import DataDirOption, data_dir_or_default, time_option
from warmturn_server.errors import StartupError
from warmturn_server.models.compiler.compile_cache import CachedModel, list_cached

app = new_app("Shows and frees the models that are compiled.")


@app.command("list")
def list_models(data_dir: DataDirOption = None) -> None:
    """Lists the compiled models in the data directory."""
    table = Table("Model", "Revision", "For", "Size", "Last started", "Fingerprint", box=None, pad_edge=False)
    try:
        for cached in list_cached(data_dir_or_default(data_dir)):
            target = f"{cached.target.device} {cached.target.precision}" if cached.target else ""
            used = "in use" if cached.is_in_use() else f"{datetime.fromtimestamp(cached.used_at):%Y-%m-%d %H:%M}"
            revision = cached.identity.revision[:12] if cached.identity else ""
            table.add_row(_name(cached), revision, target, f"{cached.size / 1e6:,.1f} MB", used, cached.folder.name)
    except OSError as error:
        raise StartupError(f"cannot read the compiled models: {error}") from error
    Console(width=1000, markup=False, emoji=False).print(table)


@app.command()
def prune(
    unused_for: Annotated[float, time_option("unused-for", "Keep those that started more recently, such as 30d.")] = 0,
    data_dir: DataDirOption = None,
) -> None:
    """Removes the compiled models that no server is using. One that is needed again is compiled again."""
    data_dir, freed = data_dir_or_default(data_dir), 0
    try:
        for cached in list_cached(data_dir):
            if time.time() - cached.used_at >= unused_for and not cached.is_in_use(or_else_remove=True):
                typer.echo(f"Removed {_name(cached)} ({cached.folder.name})")
                freed += cached.size
        if not list_cached(data_dir):  # the tokenizers of GGUF files and adapters
            shutil.rmtree(data_dir / "text", ignore_errors=True)
    except OSError as error:
        raise StartupError(f"cannot prune {data_dir}: {error}") from error
    typer.echo(f"Freed {freed / 1e6:,.1f} MB.")


def _name(cached: CachedModel) -> str:
    return cached.identity.name if cached.identity else "(incomplete)"

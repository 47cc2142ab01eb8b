"""Progress bars on standard error."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

Advance = Callable[[int], None]

shows_bars = True  # or else a line in the log


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Advance]:
    """Shows a bar, and yields a function that advances it. Without a terminal it is printed once, when full."""
    if not shows_bars:
        logging.getLogger(__name__).info("%s", label)
    columns = (TextColumn(label, markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not shows_bars) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.advance(task, done)
        progress.update(task, completed=total)

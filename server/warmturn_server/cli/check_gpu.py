"""The `check-gpu` command."""

import math
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from warmturn_server.errors import StartupError
from warmturn_server.gpu_check.random_models import SHAPES
from warmturn_server.gpu_check.report import Report
from warmturn_server.startup import placement
from warmturn_server.util import progress

_MODEL_HELP = f"What to time: a model as for serve, or random weights in the shape of {', '.join(SHAPES)}."


def check_gpu(
    model: Annotated[str | None, typer.Option(help=f"{_MODEL_HELP} Default: llama-8b, if it fits.")] = None,
    report: Annotated[Path, typer.Option(help="Where to write the results.")] = Path("gpu-check.md"),
    minutes: Annotated[float | None, typer.Option(min=0, help="Skip the steps that would start later.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Take each kind of step once, on tiny models.")] = False,
) -> None:
    """Measures this GPU, and checks every architecture and precision on it against the CPU.

    Exits 1 if a step fails or is skipped.
    """
    from warmturn_server.gpu_check.run import GpuCheck  # it imports the client, which `serve` does not need

    for variable in [name for name in os.environ if name.startswith("WARMTURN_")]:
        del os.environ[variable]  # or the servers under test would use the real store
    gpu, progress.shows_bars = placement.require_gpu("check-gpu"), False
    try:
        results = Report(report, math.inf if minutes is None else 60 * minutes)
    except OSError as error:
        raise StartupError(f"cannot write --report: {error}") from error
    with tempfile.TemporaryDirectory() as scratch:
        GpuCheck(results, gpu, Path(scratch), is_quick=quick).run(model)
    typer.echo(f"The report is in {report}.")
    raise typer.Exit(0 if results.has_passed else 1)

"""Writes a compiled model, with its tokenizer and template, as a folder that needs nothing else."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import VISION_GRAPH, FloatType, Layout, Target, graph_name
from warmturn_server.models.compiler import manifest
from warmturn_server.models.compiler.build import build, scratch
from warmturn_server.models.files import TEXT_FILES, move_files, write_files
from warmturn_server.models.formats.checkpoint import Checkpoint

# Inside the folder, which may be a mount point that nothing can be renamed onto.
_STAGING = ".warmturn-partial"
_OPTIONAL_FILES = {
    *TEXT_FILES,
    VISION_GRAPH,
    *(graph_name(layout, kv_type) for layout in Layout for kv_type in FloatType),
}


def check_usable(folder: Path) -> None:
    """Raises unless the folder is new, empty, or an earlier compile, whole or interrupted."""
    try:
        names = set(os.listdir(folder)) - {"lost+found"} if folder.exists() else set()  # noqa: PTH208
    except OSError as error:
        raise StartupError(f"cannot use --output {folder}: {error.strerror}") from error
    if names and _STAGING not in names and not manifest.is_in(folder):
        raise StartupError(f"--output {folder} is not empty, and is not a compiled model: choose another folder")


def write(
    checkpoint: Checkpoint,
    target: Target,
    fingerprint: str,
    identity: manifest.Identity,
    text_files: Mapping[str, bytes],
    folder: Path,
) -> int:
    """Compiles into `folder`, and returns the bytes written. An earlier model there stays whole until then."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder), scratch(folder / _STAGING) as staging:
            model = build(checkpoint, target, fingerprint, staging)
            write_files(text_files, staging)
            manifest.write(model, identity)
            for stale in (manifest.FILE_NAME, *_OPTIONAL_FILES):
                (folder / stale).unlink(missing_ok=True)
            return move_files(staging, folder, last=manifest.FILE_NAME)
    except OSError as error:
        raise StartupError(f"cannot write the compiled model to {folder}: {error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, so that no lock file is left in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

"""Compiles a checkpoint once, and keeps the result in the data directory."""

import logging
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import CompiledModel, Target
from warmturn_server.models.compiler import fingerprint, manifest
from warmturn_server.models.compiler.build import build, scratch
from warmturn_server.models.formats.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def compile_cached(checkpoint: Checkpoint, target: Target, data_dir: Path) -> CompiledModel:
    """Returns the compiled model, compiling it if need be. One process builds it, and it appears only whole."""
    name = fingerprint.of_checkpoint(checkpoint, target, data_dir)
    folder = data_dir / "models" / name
    try:
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _acquire(FileLock(folder.with_suffix(".lock"))):
                if not _is_whole(folder):
                    _compile_atomically(checkpoint, target, folder)
    except OSError as error:
        raise StartupError(f"cannot write the compiled model under {data_dir} (see --data-dir): {error}") from error
    return manifest.read(folder)[0]


def _acquire(lock: FileLock) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process that is compiling")
        return lock.acquire()


def _is_whole(folder: Path) -> bool:
    try:
        manifest.read(folder)
    except StartupError:
        return False
    return True


def _compile_atomically(checkpoint: Checkpoint, target: Target, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # if it is there, it is damaged
    with scratch(folder.with_suffix(".partial")) as partial:
        manifest.write(build(checkpoint, target, folder.name, partial), checkpoint.folder.name)
        partial.rename(folder)

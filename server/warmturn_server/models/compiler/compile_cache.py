"""Compiles a checkpoint once, keeps the result in the data directory, and prunes what is kept there."""

import fcntl
import logging
import os
import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from warmturn_server.errors import StartupError
from warmturn_server.models.compiled_model import CompiledModel, Target
from warmturn_server.models.compiler import fingerprint, manifest
from warmturn_server.models.compiler.build import build, scratch
from warmturn_server.models.formats.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_FOLDER_NAME = re.compile(r"[0-9a-f]{32}(\.partial)?")


def compile_cached(
    checkpoint: Checkpoint, target: Target, data_dir: Path, identity: manifest.Identity
) -> CompiledModel:
    """Returns the compiled model, compiling it if need be. One process builds it, and it appears only whole."""
    name = fingerprint.of_checkpoint(checkpoint, target, data_dir)
    folder = data_dir / "models" / name
    try:
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _acquire(FileLock(folder.with_suffix(".lock"))):
                if not _is_whole(folder):
                    _compile_atomically(checkpoint, target, folder, identity)
    except OSError as error:
        raise StartupError(f"cannot write the compiled model under {data_dir} (see --data-dir): {error}") from error
    return manifest.read(folder)[0]


def mark_in_use(folder: Path) -> None:
    """Keeps a compiled model from being pruned for as long as this process lives, and notes the time."""
    with suppress(OSError):  # the data directory may be read-only
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        folder.touch()


@dataclass(frozen=True)
class CachedModel:
    """A folder in the compile cache. One that is damaged or half written has no identity or target."""

    folder: Path
    identity: manifest.Identity | None
    target: Target | None
    size: int
    used_at: float  # when a process last started with it

    def is_in_use(self, *, or_else_remove: bool = False) -> bool:
        """Returns whether a process is running or compiling it."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            with FileLock(self.folder.with_suffix(".lock")).acquire(blocking=False):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if or_else_remove:
                    shutil.rmtree(self.folder)
        except (BlockingIOError, Timeout):
            return True
        finally:
            os.close(descriptor)
        return False


def list_cached(data_dir: Path) -> list[CachedModel]:
    """Returns the compiled models in a data directory, the most recently used first."""
    found = []
    for folder in data_dir.glob("models/*"):
        if _FOLDER_NAME.fullmatch(folder.name) and folder.is_dir():
            model, identity = manifest.read(folder) if _is_whole(folder) else (None, None)
            size = sum(path.stat().st_size for path in folder.iterdir())
            found.append(CachedModel(folder, identity, model.target if model else None, size, folder.stat().st_mtime))
    return sorted(found, key=lambda cached: -cached.used_at)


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


def _compile_atomically(checkpoint: Checkpoint, target: Target, folder: Path, identity: manifest.Identity) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # if it is there, it is damaged
    with scratch(folder.with_suffix(".partial")) as partial:
        manifest.write(build(checkpoint, target, folder.name, partial), identity)
        partial.rename(folder)

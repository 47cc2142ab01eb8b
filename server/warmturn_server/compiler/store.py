"""Compiles a checkpoint once, and keeps the result on disk."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from warmturn_server.compiled_model import CompiledModel, Layout, Target, graph_name
from warmturn_server.compiler import architectures, weights
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.compiler.fingerprint import fingerprint
from warmturn_server.compiler.layers import Layers
from warmturn_server.errors import StartupError
from warmturn_server.progress import byte_progress

log = logging.getLogger(__name__)

_FILE_SIZES = "sizes.json"


def compile_cached(checkpoint: Checkpoint, target: Target, data_dir: Path) -> CompiledModel:
    """A folder appears under its final name only when whole, and one process at a time builds it."""
    architecture = architectures.for_config(checkpoint.config)
    with _reporting_disk_errors(data_dir):
        name = fingerprint(checkpoint, target, data_dir / "digests")
        folder = data_dir / "models" / name
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _acquire(FileLock(folder.with_suffix(".lock"))):
                if not _is_whole(folder):
                    _compile_atomically(checkpoint, architecture, target, folder)
    return CompiledModel(folder, target, architecture.shape, name)


@contextmanager
def compile_temporarily(checkpoint: Checkpoint, target: Target, data_dir: Path) -> Iterator[CompiledModel]:
    architecture = architectures.for_config(checkpoint.config)
    # One fixed name, so that the next use removes what a killed one left.
    folder = data_dir / "temporary"
    with _reporting_disk_errors(data_dir), _acquire(FileLock(folder.with_suffix(".lock"))), _scratch(folder):
        _compile(checkpoint, architecture, target, folder)
        yield CompiledModel(folder, target, architecture.shape, fingerprint="")


@contextmanager
def _scratch(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _reporting_disk_errors(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write the compiled model under {data_dir} (see --data-dir): {error}") from error


def _acquire(lock: FileLock) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process that is compiling")
        return lock.acquire()


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _FILE_SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


def _compile_atomically(
    checkpoint: Checkpoint, architecture: architectures.Architecture, target: Target, folder: Path
) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)  # if it is there, it is damaged
    with _scratch(partial):
        _compile(checkpoint, architecture, target, partial)
        (partial / _FILE_SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in partial.iterdir()}))
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(folder)


def _compile(checkpoint: Checkpoint, architecture: architectures.Architecture, target: Target, folder: Path) -> None:
    """Graphs are small beside the weights, so every layout and cache type gets its own at once."""
    total = sum(path.stat().st_size for path in checkpoint.weight_files)
    with (
        (folder / weights.FILE_NAME).open("wb") as file,
        byte_progress(f"Compiling for {target.device}, {target.precision}", total) as advance,
    ):
        weight_file = weights.WeightFile(file, advance)
        for layout in Layout:
            for kv_type in target.kv_types(layout):
                layers = Layers(checkpoint, weight_file, target, layout, kv_type)
                architecture.build(layers)
                (folder / graph_name(layout, kv_type)).write_bytes(layers.graph.serialize())

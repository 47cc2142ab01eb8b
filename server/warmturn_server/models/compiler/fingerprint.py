"""Hashes everything that decides a compiled model's contents."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from warmturn_server.models.compiled_model import Target
from warmturn_server.models.formats.checkpoint import Checkpoint
from warmturn_server.util.progress import byte_progress

# Raise it whenever the same checkpoint would compile to different graphs or weights. That outdates all saved caches.
COMPILER_VERSION = 7


def of_checkpoint(checkpoint: Checkpoint, target: Target, data_dir: Path) -> str:
    """Returns the fingerprint of a checkpoint's compiled model."""
    return fingerprint(checkpoint.weight_files, checkpoint.config.values, target, data_dir)


def fingerprint(files: Iterable[Path], config: object, target: Target, data_dir: Path) -> str:
    """Returns a hash of the weight files, the configuration, the target and the compiler's version."""
    weights = [file_digest(path, data_dir) for path in files]
    return _digest([COMPILER_VERSION, target.device, target.precision, config, weights])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path, data_dir: Path) -> str:
    """Returns a file's SHA-256. It is remembered until the file changes, since reading gigabytes is slow."""
    status = path.stat()
    identity = [os.fspath(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = data_dir / "digests" / _digest(identity)
    digest = hashlib.sha256()
    # A memo of another length is half written.
    with suppress(OSError):
        if len(known := memo.read_bytes()) == digest.digest_size:
            return known.hex()
    with path.open("rb") as file, byte_progress(f"Reading {path.name}", status.st_size) as advance:
        while piece := file.read(1 << 22):
            digest.update(piece)
            advance(len(piece))
    with suppress(OSError):  # without it, the next start is only slower
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(digest.digest())
    return digest.hexdigest()

"""Names a compiled model by everything that decides its contents."""

import hashlib
import json
import os
from pathlib import Path

from warmturn_server.compiled_model import Target
from warmturn_server.compiler.checkpoint import Checkpoint
from warmturn_server.progress import byte_progress

# Raise it whenever the same checkpoint would compile to different files.
COMPILER_VERSION = 1


def fingerprint(checkpoint: Checkpoint, target: Target, memo_folder: Path) -> str:
    weights = [_file_digest(path, memo_folder) for path in checkpoint.weight_files]
    return _digest([COMPILER_VERSION, target.device, target.precision, checkpoint.config.values, weights])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _file_digest(path: Path, memo_folder: Path) -> str:
    """Reading gigabytes at each start is slow, so the digest is kept until the file changes."""
    status = path.stat()
    identity = [os.fspath(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = memo_folder / _digest(identity)
    digest = hashlib.sha256()
    # A memo of another length is half written.
    if memo.exists() and len(known := memo.read_bytes()) == digest.digest_size:
        return known.hex()
    with path.open("rb") as file, byte_progress(f"Reading {path.name}", status.st_size) as advance:
        while piece := file.read(1 << 22):
            digest.update(piece)
            advance(len(piece))
    memo_folder.mkdir(parents=True, exist_ok=True)
    memo.write_bytes(digest.digest())
    return digest.hexdigest()

"""Reads the small files of a model folder, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from warmturn_server.errors import StartupError

Json = dict[str, Any]


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in {path.parent}")


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    refuse_lfs_pointer(path, content)
    try:
        # Windows tools write UTF-16 and byte order marks; JSON's detection of those suits any text.
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> Json:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content

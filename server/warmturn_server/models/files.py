"""Reads the small files of a model folder, with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any

from warmturn_server.errors import StartupError

Json = dict[str, Any]

GENAI_CONFIG = "genai_config.json"
TEMPLATE_FILE = "chat_template.jinja"
# All that is ever read beside the weights.
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    GENAI_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE_FILE,
)


def no_tokenizer(model: str) -> StartupError:
    """Returns the error for a model without tokenizer.json."""
    return StartupError(
        f"{model} has no tokenizer.json; transformers' AutoTokenizer can save one from tokenizer.model or vocab.json"
    )


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """Raises if a file that starts like this is a Git LFS pointer."""
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in {path.parent}")


def user_path(text: str) -> Path:
    """Returns a path with ~ expanded, since no shell has done that for an environment variable."""
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises for an unknown user)


def checked_size(path: Path) -> int:
    """Returns the size of a large file, after checking that it is readable and not an LFS pointer."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        return path.stat().st_size
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """Returns a text file's content, with Unix line ends."""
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
    """Returns a file's JSON object. An `optional` file that is missing gives an empty one."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_section(path: Path, key: str) -> Json:
    """Returns one object from an optional JSON file."""
    section = read_json(path, optional=True).get(key) or {}
    if not isinstance(section, dict):
        raise StartupError(f"{path}: {key} must be an object")
    return section

"""Reads the small files of a model folder, with errors that name the file."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warmturn_server.errors import StartupError

Json = dict[str, Any]

GENAI_CONFIG = "genai_config.json"
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
# sentence-transformers' files
MODULES_FILE, POOLING_CONFIG = "modules.json", "1_Pooling/config.json"
SENTENCE_CONFIG, ENCODER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"
# All that is ever read beside the weights.
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    GENAI_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE_FILE,
    PROCESSOR_TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    *(PREPROCESSOR_CONFIG, PROCESSOR_CONFIG),
    *(MODULES_FILE, POOLING_CONFIG, SENTENCE_CONFIG, ENCODER_CONFIG),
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


def read_json_value(path: Path) -> object:
    """Returns a file's JSON value, of any type."""
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> Json:
    """Returns a file's JSON object. An `optional` file that is missing gives an empty one."""
    if optional and not path.exists():
        return {}
    if not isinstance(content := read_json_value(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_section(path: Path, key: str) -> Json:
    """Returns one object from an optional JSON file."""
    section = read_json(path, optional=True).get(key) or {}
    if not isinstance(section, dict):
        raise StartupError(f"{path}: {key} must be an object")
    return section


def read_text_files(folder: Path) -> dict[str, bytes]:
    """Returns those of `TEXT_FILES` that a folder has."""
    return {name: read_text(folder / name).encode() for name in TEXT_FILES if (folder / name).exists()}


def write_files(contents: Mapping[str, bytes], folder: Path) -> None:
    """Writes files by their paths in a folder."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def keep_text_files(contents: Mapping[str, bytes], data_dir: Path) -> Path:
    """Returns a folder with these files, for a model that has none of its own. It is named by their content."""
    digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in sorted(contents.items())]
    folder = data_dir / "text" / hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
    try:
        if not all((folder / name).is_file() and (folder / name).read_bytes() == contents[name] for name in contents):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as partial:
                write_files(contents, Path(partial))
                move_files(Path(partial), folder)
    except OSError as error:
        raise StartupError(f"cannot write under {data_dir} (see --data-dir): {error}") from error
    return folder


def move_files(source: Path, folder: Path, last: str = "") -> int:
    """Moves every file from one folder to another, each atomically, and returns their total size."""
    total = 0
    for path in sorted(filter(Path.is_file, source.rglob("*")), key=lambda path: path.name == last):
        (target := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        total += path.replace(target).stat().st_size
    return total

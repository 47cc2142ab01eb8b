"""Finds a model's files, downloading them from the Hugging Face Hub if need be."""

import errno
import logging
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors as hub_errors

from warmturn_server.compiler import architectures, manifest
from warmturn_server.compiler.checkpoint import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.compiler.config import Config
from warmturn_server.compiler.export import Export, choose_file, text_folder
from warmturn_server.errors import StartupError, quoted
from warmturn_server.model_files import TEXT_FILES, no_tokenizer, read_json

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10
_DEEPEST_FOLDER = 3  # in which an ONNX file is looked for


@dataclass(frozen=True)
class Location:
    folder: Path  # that of the tokenizer and the configuration
    export: Export | None = None


def local_folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113  (pathlib's raises for a name that is too long)
        choice = f", with --onnx-file {path.name}" if path.suffix == ".onnx" else ""
        raise StartupError(f"--model {model} is a file: give the folder that holds the model{choice}")
    return path if model and os.path.isdir(path) else None  # noqa: PTH112


def locate(model: str, onnx_file: str | None = None) -> Location:
    if folder := local_folder(model):
        try:
            return _gather(model, folder, _list_files(folder), onnx_file, fetch=lambda names: None)
        except OSError as error:
            raise StartupError(f"cannot read {folder}: {error}") from error
    try:
        return _download(model, onnx_file)
    except StartupError:
        raise
    except hub_errors.HFValidationError as error:
        raise StartupError(f"--model {quoted(model)} is neither a folder nor a Hub id such as owner/name") from error
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the Hub, then set HF_TOKEN") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartupError(f"{model} is neither a folder nor a Hub model (for a private one, set HF_TOKEN)") from error
    except Exception as error:  # the library lets its HTTP client's own exceptions through
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            cache = huggingface_hub.constants.HF_HUB_CACHE
            raise StartupError(f"cannot store {model} in {cache} (see HF_HOME): {error.strerror}") from error
        raise StartupError(f"{model} is not a folder, and downloading it from the Hub failed: {error}") from error


def _download(model: str, onnx_file: str | None) -> Location:
    cached = _cached_snapshot(model)
    try:
        info = huggingface_hub.model_info(model, timeout=_PATIENCE_SECONDS if cached else 6 * _PATIENCE_SECONDS)
    except Exception as error:
        if not cached:
            raise
        log.warning("using the cached copy of %s, since the Hub gave no answer about it: %s", model, error)
        try:
            return _gather(model, cached, _list_files(cached), onnx_file, fetch=lambda names: None)
        except StartupError as lack:
            raise StartupError(
                f"the Hub gave no answer, and the cached copy of {model} is incomplete: {lack}"
            ) from error
    offered = {file.rfilename for file in info.siblings or ()}
    # The revision is held from the first file on. Asking for that one by branch records it for offline starts.
    first = min((name for name in offered if PurePosixPath(name).name in TEXT_FILES), key=len, default=None)
    if first is None:
        raise no_safetensors(model, sorted(offered))
    root = Path(huggingface_hub.hf_hub_download(model, first)).parents[first.count("/")]

    def fetch(names: Iterable[str]) -> None:
        for name in names:
            if name in offered and not (root / name).exists():
                log.info("downloading %s of %s", name, model)
                huggingface_hub.hf_hub_download(model, name, revision=root.name)

    return _gather(model, root, offered, onnx_file, fetch)


def _cached_snapshot(model: str) -> Path | None:
    try:
        return Path(huggingface_hub.snapshot_download(model, local_files_only=True, allow_patterns=[]))
    except hub_errors.LocalEntryNotFoundError:
        return None


def _gather(
    model: str, root: Path, names: Collection[str], onnx_file: str | None, fetch: Callable[[Iterable[str]], None]
) -> Location:
    """Decides what kind of model this is. Small files come first, so that a refusal precedes the weights."""
    if manifest.FILE_NAME in names:
        if onnx_file:
            raise StartupError(f"--onnx-file does not apply: {model} is a compiled model")
        fetch(sorted(names))
        return Location(root)
    is_checkpoint = not onnx_file and (SINGLE_FILE in names or SHARD_INDEX in names)
    graph = None if is_checkpoint else choose_file(model, names, onnx_file)
    if not is_checkpoint and graph is None:
        raise no_safetensors(model, sorted(names))
    subfolder = text_folder(graph, names) if graph else PurePosixPath()
    if is_checkpoint:
        fetch(["config.json"])
        architectures.for_config(Config(read_json(root / "config.json")))
    if str(subfolder / "tokenizer.json") not in names:
        raise no_tokenizer(model)
    fetch(str(subfolder / name) for name in TEXT_FILES)
    if graph is None:
        fetch([SHARD_INDEX])
        fetch([SINGLE_FILE] if SHARD_INDEX not in names else _shards_or_single(root, names))
        return Location(root)
    fetch([graph])
    found = Export(root / graph, root / subfolder)
    fetch(str(PurePosixPath(graph).parent / name) for name in found.data_files)
    found.require_data_files()
    return Location(root / subfolder, found)


def _shards_or_single(root: Path, names: Collection[str]) -> list[str]:
    """An index may have outlived its shards."""
    return [name for name in shard_names(root / SHARD_INDEX) if name in names] or [SINGLE_FILE]


def _list_files(root: Path) -> set[str]:
    patterns = ("*/" * depth + "*" for depth in range(_DEEPEST_FOLDER + 1))
    paths = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return {path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts)}

"""Finds a model's files, downloading them from the Hugging Face Hub if need be."""

import errno
import logging
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors as hub_errors

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models import architectures
from warmturn_server.models.compiled_model import REFERENCE_GRAPH, WEIGHTS_FILE
from warmturn_server.models.compiler import manifest
from warmturn_server.models.config import Config
from warmturn_server.models.files import TEXT_FILES, no_tokenizer, read_json, user_path
from warmturn_server.models.formats.checkpoint import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.models.onnx_import import Export, choose_file, text_folder

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10
_DEEPEST_FOLDER = 3  # in which an ONNX file is looked for


@dataclass(frozen=True)
class Location:
    """Where a model's files are on this machine, and what kind of model they hold."""

    folder: Path  # that of the tokenizer and the configuration
    export: Export | None = None
    is_compiled: bool = False


def local_folder(model: str) -> Path | None:
    """Returns the folder that `--model` names, or None if it names none."""
    path = user_path(model)
    if os.path.isfile(path):  # noqa: PTH113  (pathlib's raises for a name that is too long)
        choice = f", with --onnx-file {path.name}" if path.suffix == ".onnx" else ""
        raise StartupError(f"--model {model} is a file: give the folder that holds the model's tokenizer.json{choice}")
    return path if model and os.path.isdir(path) else None  # noqa: PTH112


def locate(model: str, onnx_file: str | None = None) -> Location:
    """Finds a model in a folder or on the Hub, and downloads the files that it needs."""
    if folder := local_folder(model):
        try:
            return _identify_local(model, folder, onnx_file)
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


def _identify_local(model: str, folder: Path, onnx_file: str | None) -> Location:
    # A mistaken folder, such as a home directory, must not be searched to its depths.
    is_repository = any((folder / name).exists() for name in ("config.json", "tokenizer.json", "README.md"))
    root, names = folder.resolve(), _list_files(folder, _DEEPEST_FOLDER if is_repository or onnx_file else 0)
    names |= {f"{path.parent.name}/{path.name}" for path in folder.glob(f"*/{manifest.FILE_NAME}")}
    if onnx_file and onnx_file not in names:  # it may be a path from the working directory
        typed = Path(onnx_file).parent.resolve() / Path(onnx_file).name
        onnx_file = str(typed.relative_to(root)) if typed.is_relative_to(root) and typed.exists() else onnx_file
    if not any(name.endswith("tokenizer.json") for name in names) and (root.parent / "tokenizer.json").exists():
        raise StartupError(f"{model} has no tokenizer.json, but the folder above it does: use --model {root.parent}")
    return _identify(model, folder, names, onnx_file, fetch=lambda names: None)


def _download(model: str, onnx_file: str | None) -> Location:
    cached = _cached_snapshot(model)
    try:
        info = huggingface_hub.model_info(model, timeout=_PATIENCE_SECONDS if cached else 6 * _PATIENCE_SECONDS)
    except Exception as error:
        if not cached:
            raise
        log.warning("using the cached copy of %s, since the Hub gave no answer about it: %s", model, error)
        try:
            return _identify(model, cached, _list_files(cached, _DEEPEST_FOLDER), onnx_file, fetch=lambda names: None)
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

    return _identify(model, root, offered, onnx_file, fetch)


def _cached_snapshot(model: str) -> Path | None:
    try:
        return Path(huggingface_hub.snapshot_download(model, local_files_only=True, allow_patterns=[]))
    except hub_errors.LocalEntryNotFoundError:
        return None


def _list_files(root: Path, deepest: int) -> set[str]:
    patterns = ("*/" * depth + "*" for depth in range(deepest + 1))
    paths = (path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return {path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts)}


def _identify(
    model: str, root: Path, names: Collection[str], onnx_file: str | None, fetch: Callable[[Iterable[str]], None]
) -> Location:
    """Tells from its file names what kind of model `root` holds, and has `fetch` bring the files that it needs.

    Small files come first, so that an unsupported model is refused before its weights are downloaded.
    """
    has_safetensors = SINGLE_FILE in names or SHARD_INDEX in names
    if manifest.FILE_NAME in names and not has_safetensors:
        if onnx_file:
            raise StartupError(f"--onnx-file does not apply: {model} is a compiled model")
        fetch(sorted(names))
        return Location(root, is_compiled=True)

    def fetch_text_files(subfolder: PurePosixPath) -> None:
        if str(subfolder / "tokenizer.json") not in names:
            raise no_tokenizer(model)
        fetch(str(subfolder / name) for name in TEXT_FILES)

    if has_safetensors and not onnx_file:
        fetch(["config.json"])
        architectures.for_config(Config(read_json(root / "config.json")))
        fetch_text_files(PurePosixPath())
        fetch([SHARD_INDEX])
        shards = shard_names(root / SHARD_INDEX) if SHARD_INDEX in names else []
        fetch([name for name in shards if name in names] or [SINGLE_FILE])  # an index may have outlived its shards
        return Location(root)

    if not onnx_file:
        _refuse_misplaced_compile(model, names)
    if (graph := choose_file(model, names, onnx_file)) is None:
        raise no_safetensors(model, sorted(names))
    fetch_text_files(subfolder := text_folder(graph, names))
    fetch([graph])
    found = Export(root / graph, root / subfolder)
    fetch(str(PurePosixPath(graph).parent / name) for name in found.data_files)
    found.require_data_files()
    return Location(root / subfolder, found)


def _refuse_misplaced_compile(model: str, names: Collection[str]) -> None:
    """Raises for a broken or nested compiled folder, whose graphs would pass for exports."""
    if {REFERENCE_GRAPH, WEIGHTS_FILE} <= set(names):
        raise StartupError(f"{model} is a compiled model that lacks {manifest.FILE_NAME}: copy or compile it again")
    if inner := sorted(str(path.parent) for path in map(PurePosixPath, names) if path.name == manifest.FILE_NAME):
        raise StartupError(f"{model} is not a model, but holds compiled ones: {', '.join(inner)}")

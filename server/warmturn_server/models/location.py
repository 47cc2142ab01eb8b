"""Tells from the names of its files what kind of model a folder or a repository holds."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from warmturn_server.errors import StartupError
from warmturn_server.models import architectures
from warmturn_server.models.compiled_model import REFERENCE_GRAPH, WEIGHTS_FILE
from warmturn_server.models.compiler import manifest
from warmturn_server.models.config import Config
from warmturn_server.models.files import TEXT_FILES, no_tokenizer, read_json
from warmturn_server.models.formats.checkpoint import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.models.onnx_import import Export, choose_file, text_folder


@dataclass(frozen=True)
class Location:
    folder: Path  # that of the tokenizer and the configuration
    export: Export | None = None
    is_compiled: bool = False


def gather(
    model: str, root: Path, names: Collection[str], onnx_file: str | None, fetch: Callable[[Iterable[str]], None]
) -> Location:
    """`fetch` brings files into `root`. Small files come first, so that a refusal precedes the weights."""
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
    """Our own graphs are no exports to choose among."""
    if {REFERENCE_GRAPH, WEIGHTS_FILE} <= set(names):
        raise StartupError(f"{model} is a compiled model that lacks {manifest.FILE_NAME}: copy or compile it again")
    if inner := sorted(str(path.parent) for path in map(PurePosixPath, names) if path.name == manifest.FILE_NAME):
        raise StartupError(f"{model} is not a model, but holds compiled ones: {', '.join(inner)}")

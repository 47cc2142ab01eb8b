"""Finds a model or an adapter, in a folder or on the Hugging Face Hub, and tells from its files what kind it is."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models import architectures, draft_heads
from warmturn_server.models.compiled_model import REFERENCE_GRAPH, WEIGHTS_FILE
from warmturn_server.models.compiler import manifest
from warmturn_server.models.config import Config
from warmturn_server.models.downloads import DEEPEST_FOLDER, Repository, from_hub, list_files
from warmturn_server.models.files import TEXT_FILES, no_tokenizer, read_json, user_path
from warmturn_server.models.formats.gguf import projector
from warmturn_server.models.formats.gguf.header import has_magic, part_names, read_type
from warmturn_server.models.formats.gguf.lora import GgufAdapter
from warmturn_server.models.formats.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from warmturn_server.models.formats.safetensors_files import SHARD_INDEX, SINGLE_FILE, no_safetensors, shard_names
from warmturn_server.models.onnx_import import Export, choose_file, text_folder

_WEIGHT_TYPE = re.compile(r"q\d|f16|f32|fp\d")


@dataclass(frozen=True)
class Location:
    """Where a model's files are on this machine, and what kind of model they hold."""

    folder: Path  # that of the tokenizer and the configuration
    export: Export | None = None
    is_compiled: bool = False
    gguf: Path | None = None
    adapter: Adapter | None = None
    lacks_base: bool = False  # it is only an adapter
    commit: str = ""
    projector: Path | None = None  # the GGUF file of its vision encoder
    is_head: bool = False  # it drafts from another model's hidden states


def local_path(model: str) -> Path | None:
    """Returns the folder or the GGUF file that `--model` names, or None if it names neither."""
    path = user_path(model)
    # pathlib's raises for a name that is too long.
    if os.path.isfile(path) and not (_is_gguf(path.name) or has_magic(path)):  # noqa: PTH113
        choice = f", with --onnx-file {path.name}" if path.suffix == ".onnx" else ""
        raise StartupError(f"{model} is a file: give the folder that holds it{choice}, or a GGUF file")
    return path if model and os.path.exists(path) else None  # noqa: PTH110


def locate(
    model: str, onnx_file: str | None = None, *, gguf_file: str | None = None, revision: str | None = None
) -> Location:
    """Finds a model, and downloads the files that it needs."""
    if onnx_file and gguf_file:
        raise StartupError("--onnx-file and --gguf-file are both set: give one of them")
    path = local_path(model)
    if not path and _is_gguf(model) and (model.count("/") != 1 or user_path(model).parent.is_dir()):
        raise StartupError(f"there is no file {model}; for one on the Hub, give --model OWNER/NAME and --gguf-file")
    if path and path.is_file():
        if onnx_file or gguf_file or revision:
            raise StartupError(f"{model} is a file, so --onnx-file, --gguf-file and --revision do not apply")
        own = projector.choose(path.name, (beside.name for beside in path.parent.glob("*")))
        return Location(path.parent, gguf=path, projector=path.with_name(own) if own else None)
    if path and (typed := onnx_file or gguf_file) and (Path(typed).is_absolute() or not (path / typed).exists()):
        # It was typed from the working directory, as a shell completes it.
        whole, root = Path(typed).parent.resolve() / Path(typed).name, path.resolve()
        if whole.is_relative_to(root) and whole.exists():
            onnx_file, gguf_file = (given and str(whole.relative_to(root)) for given in (onnx_file, gguf_file))
    identify = partial(_identify, onnx_file=onnx_file, gguf_file=gguf_file)
    return _find(model, revision, identify, searches_deep=bool(onnx_file or gguf_file))


def locate_adapter(name: str) -> Adapter | GgufAdapter:
    """Finds an adapter, and downloads its files."""

    def identify(files: Repository) -> Location:
        if ADAPTER_CONFIG in files.names or not (names := _gguf_files(files, "adapter")):
            return Location(files.root, adapter=_fetch_adapter(files))
        if len(names) > 1:
            raise StartupError(f"{name} has several GGUF files, so give --adapter the path of one: {', '.join(names)}")
        files.fetch(names)
        return Location(files.root, gguf=files.root / names[0])

    if (path := local_path(name)) and path.is_file():
        return GgufAdapter(path)
    location = _find(name, None, identify)
    adapter = GgufAdapter(location.gguf) if location.gguf else location.adapter
    assert adapter is not None
    return adapter


def _find(
    name: str, revision: str | None, identify: Callable[[Repository], Location], *, searches_deep: bool = False
) -> Location:
    if not (folder := local_path(name)):
        return from_hub(name, revision, lambda files: replace(identify(files), commit=files.commit))
    if revision:
        raise StartupError(f"--revision applies only to a Hub id, and {name} is a folder")
    try:
        # A mistaken folder, such as a home directory, must not be searched to its depths.
        is_repository = any((folder / own).exists() for own in ("config.json", "tokenizer.json", "README.md"))
        names = list_files(folder, DEEPEST_FOLDER if is_repository or searches_deep else 0)
        names |= {f"{path.parent.name}/{path.name}" for path in folder.glob(f"*/{manifest.FILE_NAME}")}
        is_whole = any(own.endswith(("tokenizer.json", ADAPTER_CONFIG)) or _is_gguf(own) for own in names)
        if not is_whole and ((above := folder.resolve().parent) / "tokenizer.json").exists():
            raise StartupError(f"{name} has no tokenizer.json, but the folder above it does: use --model {above}")
        return identify(Repository(name, folder, names))
    except OSError as error:
        raise StartupError(f"cannot read {folder}: {error}") from error


def _identify(files: Repository, onnx_file: str | None, gguf_file: str | None) -> Location:
    """Small files come first, so that an unsupported model is refused before its weights are downloaded."""
    model, root, names, fetch = files.name, files.root, files.names, files.fetch
    has_safetensors, is_chosen = SINGLE_FILE in names or SHARD_INDEX in names, bool(onnx_file or gguf_file)
    if manifest.FILE_NAME in names and not has_safetensors:
        if is_chosen:
            raise StartupError(f"--{'onnx' if onnx_file else 'gguf'}-file does not apply: {model} is a compiled model")
        fetch(sorted(names))
        return Location(root, is_compiled=True)

    def fetch_text_files(subfolder: PurePosixPath) -> None:
        if str(subfolder / "tokenizer.json") not in names:
            raise no_tokenizer(model)
        fetch(str(subfolder / name) for name in TEXT_FILES)

    adapter = _fetch_adapter(files) if ADAPTER_CONFIG in names and not is_chosen else None
    if has_safetensors and not is_chosen:
        fetch(["config.json"])
        if not (is_head := draft_heads.is_head(config := Config(read_json(root / "config.json")))):
            architectures.for_config(config)
            fetch_text_files(PurePosixPath())
        fetch([SHARD_INDEX])
        shards = shard_names(root / SHARD_INDEX) if SHARD_INDEX in names else []
        fetch([name for name in shards if name in names] or [SINGLE_FILE])  # an index may have outlived its shards
        return Location(root, adapter=adapter, is_head=is_head)
    if adapter:
        return Location(root, adapter=adapter, lacks_base=True)

    if not is_chosen:
        _refuse_misplaced_compile(files)
    if gguf_file or (graph := choose_file(model, names, onnx_file)) is None:
        fetch(parts := part_names(_choose_gguf(files, gguf_file)))
        fetch(filter(None, [own := projector.choose(parts[0], names)]))
        return Location(root, gguf=root / parts[0], projector=root / own if own else None)
    fetch_text_files(subfolder := text_folder(graph, names))
    fetch([graph])
    found = Export(root / graph, root / subfolder)
    fetch(str(PurePosixPath(graph).parent / name) for name in found.data_files)
    found.require_data_files()
    return Location(root / subfolder, found)


def _fetch_adapter(files: Repository) -> Adapter:
    if ADAPTER_CONFIG not in files.names:
        raise StartupError(f"{files.name} has no {ADAPTER_CONFIG} and no GGUF adapter, so it is not an adapter")
    files.fetch([ADAPTER_CONFIG])
    adapter = Adapter(files.root)
    if ADAPTER_WEIGHTS not in files.names:
        raise StartupError(f"{files.name} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}; pickles are never loaded")
    files.fetch([*TEXT_FILES, ADAPTER_WEIGHTS])
    return adapter


def _choose_gguf(files: Repository, wanted: str | None) -> str:
    """Returns the file with this path, or else the only one whose name has it in it, such as Q4_K_M."""
    if wanted and wanted in files.names and _is_gguf(wanted):
        return wanted
    models = _gguf_files(files, "model", "adapter")  # an adapter beside its base must not be left out unnoticed
    if not models and not wanted:
        raise no_safetensors(files.name, sorted(files.names))
    matches = [name for name in models if (wanted or "").lower() in name.lower()]
    if len(matches) != 1:
        problem = f"no GGUF file like {quoted(wanted)}" if not matches else "several GGUF files"
        raise StartupError(f"{files.name} has {problem}; --gguf-file can choose from: {', '.join(matches or models)}")
    return matches[0]


def _gguf_files(files: Repository, *types: str) -> list[str]:
    """Returns the GGUF files of these types, with a split one under the name of its first part."""
    names = [name for name in files.names if _is_gguf(name) or ("/" not in name and has_magic(files.root / name))]
    firsts = {part_names(name)[0] for name in names}
    return sorted(name for name in firsts if _gguf_type(files.root / name) in (*types, None))


def _gguf_type(path: Path) -> str | None:
    """Returns what a file holds, or None if that is not known. One that is not downloaded goes by its name."""
    try:
        return read_type(path)
    except StartupError:
        name = path.name.lower()
        is_imatrix = "imatrix" in name and not _WEIGHT_TYPE.search(name)  # a model that was made with one may say so
        return "mmproj" if "mmproj" in name else "imatrix" if is_imatrix else None


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _refuse_misplaced_compile(files: Repository) -> None:
    """Raises for a broken or nested compiled folder, whose graphs would pass for exports."""
    model, names = files.name, files.names
    if {REFERENCE_GRAPH, WEIGHTS_FILE} <= set(names):
        raise StartupError(f"{model} is a compiled model that lacks {manifest.FILE_NAME}: copy or compile it again")
    if inner := sorted(str(path.parent) for path in map(PurePosixPath, names) if path.name == manifest.FILE_NAME):
        raise StartupError(f"{model} is not a model, but holds compiled ones: {', '.join(inner)}")

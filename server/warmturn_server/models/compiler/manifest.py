"""warmturn.json, which describes a compiled folder and shows that it is whole."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import msgspec

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.compiled_model import CompiledModel, Device, ModelShape, Precision, Target
from warmturn_server.models.files import checked_size, read_json

FILE_NAME = "warmturn.json"
# Raise it when older servers could not run a new folder. Folders of every earlier version must keep working.
FORMAT_VERSION = 3
# The text files beside them may be edited, so their sizes are not held.
_BINARY_SUFFIXES = (".onnx", ".bin")


class Identity(NamedTuple):
    """What a model is called, and the commit that it was downloaded at if it came from the Hub."""

    name: str
    revision: str = ""


def write(model: CompiledModel, identity: Identity) -> None:
    """Writes the manifest and flushes the whole folder to disk. Call it last."""
    files = sorted(path for path in model.folder.iterdir() if path.suffix in _BINARY_SUFFIXES)
    manifest = {
        "format_version": FORMAT_VERSION,
        **identity._asdict(),
        **asdict(model.target),
        "fingerprint": model.fingerprint,
        "shape": asdict(model.shape),
        "file_sizes": {path.name: path.stat().st_size for path in files},
    }
    (model.folder / FILE_NAME).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in filter(Path.is_file, model.folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def is_in(folder: Path) -> bool:
    """Returns whether `folder` has a manifest of any version, and not just a file of that name."""
    try:
        return {"format_version", "fingerprint"} <= read_json(folder / FILE_NAME).keys()
    except StartupError:
        return False


def read(folder: Path) -> tuple[CompiledModel, Identity]:
    """Checks a compiled folder against its manifest, and returns the model and what it was compiled from."""
    path = folder / FILE_NAME
    manifest = read_json(path)
    try:
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise StartupError(
                f"{folder} is in format {version}, and this server reads up to {FORMAT_VERSION}: "
                "upgrade warmturn, or compile the model again"
            )
        target = Target(Device(manifest["device"]), Precision(manifest["precision"]))
        shape = msgspec.convert(manifest["shape"], ModelShape)
        for name, expected in manifest["file_sizes"].items():
            if (size := checked_size(folder / name)) != expected:
                raise StartupError(
                    f"{folder / name} has {size} bytes instead of {expected}: copy or compile the model again"
                )
        identity = Identity(str(manifest["name"]), str(manifest.get("revision", "")))
        return CompiledModel(folder, target, shape, str(manifest["fingerprint"])), identity
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"{path} is damaged ({quoted(error)}): compile the model again") from error
